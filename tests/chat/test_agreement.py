"""Whatever a syntax's grammar lets a model write, its parser reads as calls that satisfy the schema."""

import random
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

from tokenmill.chat import Tool, ToolChoice
from tokenmill.decoding.grammar import forbidden_tokens

from .syntaxes import SYNTAXES
from .test_formats import calls_of, compiled, encoder_of, parse, prepare

Short = Annotated[str, Field(max_length=4)]


class Stop(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    name: Short
    then: "Stop | None" = None


class Trip(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    pier: Annotated[str, Field(min_length=1, max_length=5)]
    note: Short | None = None
    deck: Literal["upper", "1", "true"] = "1"
    seats: Annotated[int, Field(ge=1, le=9)]
    code: Annotated[str, Field(pattern="^[0-9]{2}$")] = "00"
    either: Literal[3] | Short = 3
    paid: bool = False
    stops: Annotated[list[Stop], Field(max_length=2)] = []


TOOLS = [Tool(name=name, parameters=Trip.model_json_schema(), strict=True) for name in ("ferry", "ferry.back")]


def random_reply(encoder, start, draw):
    """Prefers the characters that a parser could trip over, and a short reply."""
    tokenizer = encoder.tokenizer
    weights = np.array(
        [30.0 if tokenizer.token_bytes(token) in b"\n <>\"'\\,:{}]" else 1.0 for token in range(tokenizer.vocab_size)]
    )
    weights[tokenizer.special_id("eos_token")] = 100.0
    matcher = start.deep_copy()
    ids = []
    while not matcher.is_stopped():
        allowed = np.flatnonzero(~forbidden_tokens(matcher.compute_bitmask(), tokenizer.vocab_size))
        ids += draw.choices(allowed.tolist(), weights[allowed])
        assert matcher.consume_token(ids[-1])
    return tokenizer.decode(ids)


@pytest.mark.parametrize("replies", [1, pytest.param(30, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", SYNTAXES)
def test_random_calls_under_the_grammar_satisfy_the_schema(name, replies):
    encoder = encoder_of(name)
    prompt = prepare(encoder, TOOLS, tool_choice=ToolChoice(mode="required"))
    start = compiled(encoder, prompt)
    draw = random.Random(replies)
    for _ in range(replies):
        text = random_reply(encoder, start, draw)
        reply = parse(prompt, [text])
        assert reply.tool_calls, text
        assert not reply.content, text
        for tool, arguments in calls_of(reply, str):
            assert tool in ("ferry", "ferry.back"), text
            Trip.model_validate_json(arguments)
