"""The grammars that feed the parser of tool calls."""

import shutil

import pytest
import tokenizers

from tokenmill.chat.tool_grammar import Function, optional_calls
from tokenmill.checkpoints import Tokenizer
from tokenmill.decoding import Grammars

from ..chat.test_tool_parser import HERMES
from ..engine.tiny import EOS, VOCABULARY
from ..structured_output.judging import judge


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
    tokenizer = Tokenizer(marked)
    schema = {"properties": {"x": {"type": "integer"}}, "required": ["x"]}
    grammar = optional_calls([Function("f", schema, strict=True)], True, None, tokenizer.marker_ids)
    allows = judge(Grammars(tokenizer, VOCABULARY, [EOS]).compile(grammar), tokenizer)

    assert allows("Just prose, with {braces}.")
    tagged = "<tool_call>\n@\n</tool_call>"
    for frame in ("@", tagged, f"Well.\n{tagged}\n{tagged}"):
        assert allows(frame.replace("@", '{"name": "f", "arguments": {"x": 1}}')), frame
        assert not allows(frame.replace("@", '{"name": "f", "arguments": {"x": "1"}}')), frame
