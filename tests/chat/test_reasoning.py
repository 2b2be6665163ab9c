"""The parser that tells reasoning from the answer."""

import pytest

from tokenmill.chat.reasoning import ReasoningParser


@pytest.mark.parametrize(
    ("place", "text", "expected"),
    [
        ("before", "\n<think>\na </b \n</think>\n\nc <think> ", ("a </b", "c <think> ")),
        ("before", " <thin ice", ("", " <thin ice")),
        ("before", "<thi", ("", "<thi")),
        ("before", "<think></think>a", ("", "a")),
        ("inside", "a</think>b</think>", ("a", "b</think>")),
        ("inside", " cut </thi", ("cut </thi", "")),
        ("after", " <think>a</think>", ("", " <think>a</think>")),
    ],
)
def test_the_split_does_not_depend_on_how_text_arrives(place, text, expected):
    for size in range(1, len(text) + 1):
        parser = ReasoningParser(place)
        parts = [parser.feed(text[i : i + size], last=i + size >= len(text)) for i in range(0, len(text), size)]
        assert tuple(map("".join, zip(*parts, strict=True))) == expected
