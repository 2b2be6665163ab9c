"""Structured output: constraints on what is generated, as masks over the vocabulary.

llguidance does the parsing. It is native code, in which a grammar can overflow the stack, fill the memory or run for
minutes without a way to stop it. So each constraint has a process of its own, with limits, and the engine only
exchanges tokens and masks with it. These processes import this package, which therefore imports no torch.
"""

from .fork_server import Vocabulary
from .grammar import Grammar, JsonSchema, MemberSyntax
from .matcher import Cancelled, Constraint, GrammarCompiler, Matcher, wait_for_masks
from .members import ValueKind, lark_string, lark_text, member_kind

__all__ = [
    "Cancelled",
    "Constraint",
    "Grammar",
    "GrammarCompiler",
    "JsonSchema",
    "Matcher",
    "MemberSyntax",
    "ValueKind",
    "Vocabulary",
    "lark_string",
    "lark_text",
    "member_kind",
    "wait_for_masks",
]
