"""The parser that tells reasoning from the answer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.chat.formats import THINK
from tokenmill.chat.reasoning import BlockParser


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
        parser = BlockParser(THINK, place)
        parts = [parser.feed(text[i : i + size], last=i + size >= len(text)) for i in range(0, len(text), size)]
        assert tuple(map("".join, zip(*parts, strict=True))) == expected


def split_whole(place, text):
    if place == "before" and text.lstrip().startswith("<think>"):
        return split_whole("inside", text.lstrip().removeprefix("<think>"))
    if place != "inside":
        return "", text
    reasoning, _, answer = text.partition("</think>")
    return reasoning.strip(), answer.lstrip()


@settings(max_examples=400)
@given(
    st.sampled_from(["before", "inside", "after"]),
    st.lists(st.sampled_from(["<think>", "</think>", "<", "/", "think", ">", " ", "\n", "a", " a ", ""]), max_size=12),
)
def test_any_text_in_any_pieces_splits_as_the_whole_does(place, pieces):
    parser = BlockParser(THINK, place)
    parts = [*(parser.feed(piece, last=False) for piece in pieces), parser.feed("", last=True)]
    assert tuple(map("".join, zip(*parts, strict=True))) == split_whole(place, "".join(pieces))


@pytest.mark.parametrize("start", ["", "<think>a"])
def test_white_space_that_is_held_back_is_not_read_again(start):
    read = []

    class Piece(str):
        def __radd__(self, held):
            read.append(len(held))
            return held + str(self)

    parser = BlockParser(THINK, "before")
    parts = [parser.feed(Piece(piece), last=False) for piece in [start, *" " * 1000, "b"]]
    assert "".join(parts[-1]) == " " * 1000 + "b"
    assert max(read) == 0
