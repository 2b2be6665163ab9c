"""The grammars that feed the parser of tool calls."""

import shutil

import llguidance
import pytest
import tokenizers

from tokenmill.checkpoints import Tokenizer
from tokenmill.server.schemas import Function
from tokenmill.server.tool_grammar import optional_calls

from ..chat.test_tool_parser import HERMES
from ..engine.tiny import EOS


@pytest.fixture(params=[[], ["<tool_call>", "</tool_call>", "<|python_tag|>"]], ids=["spelt", "special"])
def marked(request, checkpoint, tmp_path):
    """A folder whose tokenizer spells the markers out, or has special tokens for them."""
    shutil.copy(checkpoint / "tokenizer_config.json", tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.add_special_tokens(request.param)
    backend.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_markers_survive_decoding(marked):
    tokenizer = Tokenizer(marked)
    assert tokenizer.decode(tokenizer.encode(f"<|python_tag|>{HERMES}</s>")) == f"<|python_tag|>{HERMES}"


def test_a_strict_tool_may_be_called_only_by_its_schema(marked):
    tokenizer, vocabulary = Tokenizer(marked), llguidance.LLTokenizer(str(marked / "tokenizer.json"), eos_token=EOS)
    schema = {"properties": {"x": {"type": "integer"}}, "required": ["x"]}
    grammar = optional_calls([Function(name="f", parameters=schema, strict=True)], True, None, tokenizer.marker_ids)

    def allows(text):
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(tokenizer.encode(text, add_special_tokens=False)) and matcher.is_accepting()

    assert allows("Just prose, with {braces}.")
    tagged = "<tool_call>\n@\n</tool_call>"
    for frame in ("@", tagged, f"Well.\n{tagged}\n{tagged}"):
        assert allows(frame.replace("@", '{"name": "f", "arguments": {"x": 1}}')), frame
        assert not allows(frame.replace("@", '{"name": "f", "arguments": {"x": "1"}}')), frame
