"""Chat templates, rendered as transformers renders them, but so that only the template makes control tokens."""

import contextlib
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..checkpoints import Tokenizer
from .control import Marks, control_tokens, openings, tags_of
from .sandbox import FUNCTIONS, LimitExceeded, Program

Message = Mapping[str, Any]
Tool = Mapping[str, Any]

_TOOL_INSTRUCTIONS = """You may call these functions:
<tools>
{tools}
</tools>

To call one, reply in this form:
<tool_call>
{{"name": <function name>, "arguments": <JSON object>}}
</tool_call>"""
_RESERVED = FUNCTIONS | {"messages", "tools", "bos_token", "eos_token", "unk_token", "pad_token"}

_QUESTION = {"role": "user", "content": "?"}
_RULE = {"role": "system", "content": "sample_rule"}
_FUNCTION = {"name": "sample_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "sample_call", "arguments": {}}}
_EXCHANGE: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "sample_result", "tool_call_id": _CALL["id"]},
]
_ROLES = "system", "developer", "user", "assistant", "model", "tool", "function", "ipython", "observation"


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _check_unicode(value: Any) -> None:
    """A lone surrogate in a conversation could pass for a mark."""

    def plain(other: Any) -> Any:
        if isinstance(other, Mapping):
            return dict(other)
        return list(other) if isinstance(other, Sequence | set | frozenset) else str(other)

    try:
        json.dumps(value, ensure_ascii=False, skipkeys=True, default=plain).encode()
    except UnicodeEncodeError as error:
        surrogate = ascii(error.object[error.start])
        raise ValueError(f"the conversation is not valid Unicode: it holds the lone surrogate {surrogate}") from None
    except RecursionError:
        raise ValueError("the conversation is nested too deeply") from None


def _with_reasoning_aliases(message: Message) -> Message:
    """Templates read reasoning as `reasoning_content` or as `thinking`, so transformers gives them both."""
    for key in ("reasoning_content", "thinking", "reasoning"):
        if (reasoning := message.get(key)) is not None:
            return {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _with_system_text(messages: list[Message], text: str, role: str) -> list[Message]:
    first, *rest = messages
    if first["role"] == role:
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": role, "content": text}, *messages]


def _calls_as_text(messages: list[Message], marks: Marks) -> list[Message]:
    """Calls and results in the Hermes form. Results become one user turn, since many templates insist on turns."""
    result_form = marks.mark("<tool_response>\n{}\n</tool_response>")
    call_form = marks.mark("<tool_call>\n{}\n</tool_call>")
    plain: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (result_form.format(message["content"]) for message in group)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
            calls = [call_form.format(_to_json(function)) for function in functions]
            plain.append({"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))})
    return plain


class ChatTemplate:
    """Most templates skip in silence what they do not know. So each is tried on a sample, and tools, calls and results
    that it would lose are written into the messages' text.
    """

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._special = tokenizer.special
        # With every tag marked, an unmarked one in a sample's prompt is one that the template builds from parts.
        tags = tags_of(tokenizer)
        literals = self._compile(source, Marks(tags, built={}))
        built = self._unmarked_in_samples()
        texts = "\n".join([*literals, tokenizer.chat_template or "", tokenizer.tool_template or ""])
        control = control_tokens(tokenizer, built | {tag for tag in tags if tag in texts})
        self._compile(source, Marks(control, openings(built, literals)))
        if built and (lost := self._unmarked_in_samples()):
            raise ValueError(f"the chat template makes {min(lost)} in a way that cannot be told from a message's text")
        self._encoder = tokenizer.guarded(control.values())
        self._reply_markers = list(tokenizer.marker_ids)

        self._shows_system = self._shows([_RULE, _QUESTION], None, "sample_rule")
        self._shows_tools = self._shows([_QUESTION], _TOOLS, "sample_tool")
        self._shows_calls = self._shows(_EXCHANGE, _TOOLS, "sample_call", "sample_result")

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None,
        variables: Mapping[str, Any],
        max_tokens: int | None,
    ) -> list[int]:
        """Returns the ids of the prompt that asks for the assistant's turn."""
        if reserved := [name for name in variables if name in _RESERVED or name in self._special]:
            raise ValueError(f"chat_template_kwargs cannot set {reserved[0]}")
        _check_unicode([messages, tools, variables])
        turns = [self._turn(message) for message in messages]
        if not self._shows_calls and any(turn["role"] == "tool" or turn.get("tool_calls") for turn in turns):
            turns = _calls_as_text(turns, self._marks)
        if tools and not self._shows_tools:
            text = self._marks.mark(_TOOL_INSTRUCTIONS).format(tools="\n".join(map(_to_json, tools)))
            turns = _with_system_text(turns, text, "system" if self._shows_system else "user")
        marked = self._run(turns, tools or None, variables)
        locate = functools.partial(self._marks.locate, marked)
        return self._encoder.encode(self._marks.unmark(marked), locate, max_tokens)

    def _turn(self, message: Message) -> Message:
        """The markers of reasoning and calls stay tokens in the assistant's own text, where templates look for them.

        The model wrote them as tokens, and none of them ends its turn or starts another.
        """
        content = message.get("content") or ""
        if message["role"] == "assistant":
            content = self._marks.mark_only(content, self._reply_markers)
        return {**_with_reasoning_aliases(message), "content": content}

    def _compile(self, source: str, marks: Marks) -> list[str]:
        """Makes `source` the program that runs, with these marks. Returns its literals."""
        literals = []

        def rewrite(literal: str) -> str:
            literals.append(literal)
            return marks.mark_literal(literal)

        self._marks = marks
        self._program = Program(source, rewrite)
        special = {name: marks.mark(text) for name, text in self._special.items()}
        self._variables = {"documents": None, "add_generation_prompt": True, **special}
        return literals

    def _run(self, messages: Sequence[Message], tools: Sequence[Tool] | None, variables: Mapping[str, Any]) -> str:
        try:
            return self._program.render({**self._variables, **variables, "messages": messages, "tools": tools})
        except LimitExceeded:
            raise
        except Exception as error:  # a template is a program, and can fail as any
            raise ValueError(f"the chat template rejects these messages: {self._marks.unmark(str(error))}") from None

    def _unmarked_in_samples(self) -> set[str]:
        """Renders each role, tools and reasoning, as far as the template takes them, and returns unmarked tokens."""
        found = set()
        turns = [{"role": role, "content": "sample", "reasoning_content": "sample"} for role in _ROLES]
        conversations = [_EXCHANGE]
        for turn in turns:
            conversations += [[turn, _QUESTION], [_QUESTION, turn]]
        for messages, tools, thinks in itertools.product(conversations, (None, _TOOLS), (False, True)):
            try:
                found |= self._marks.unmarked_tokens(self._run(messages, tools, {"enable_thinking": thinks}))
            except LimitExceeded:
                raise
            except ValueError:
                continue
        return found

    def _shows(self, messages: Sequence[Message], tools: Sequence[Tool] | None, *words: str) -> bool:
        with contextlib.suppress(ValueError):
            prompt = self._run(messages, tools, {})
            return all(word in prompt for word in words)
        return False
