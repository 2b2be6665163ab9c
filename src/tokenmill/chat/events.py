"""The events that a reply is made of. They belong to no protocol: each API words them in its own way."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True, kw_only=True)
class CallDelta:
    """A piece of a tool call. The pieces' `arguments`, joined, are a JSON object unless the call was cut short."""

    index: int
    arguments: str
    name: str | None = None  # this and `id` are on a call's first piece
    id: str | None = None


@dataclass(frozen=True)
class End:
    finish_reason: Literal["stop", "length", "tool_calls"]


Event: TypeAlias = TextDelta | ReasoningDelta | CallDelta | End


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class Reply(NamedTuple):
    """A reply's events, put together. Its calls have the form that an assistant's message takes."""

    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    finish_reason: str | None

    @classmethod
    def from_events(cls, events: Iterable[Event]) -> Self:
        content = []
        reasoning = []
        calls: dict[int, list[CallDelta]] = {}
        finish_reason = None
        for event in events:
            match event:
                case TextDelta():
                    content.append(event.text)
                case ReasoningDelta():
                    reasoning.append(event.text)
                case CallDelta():
                    calls.setdefault(event.index, []).append(event)
                case End():
                    finish_reason = event.finish_reason
        return cls(
            content="".join(content),
            reasoning="".join(reasoning),
            tool_calls=[_whole_call(pieces) for pieces in calls.values()],
            finish_reason=finish_reason,
        )


def _whole_call(pieces: list[CallDelta]) -> dict[str, Any]:
    function = {"name": pieces[0].name, "arguments": "".join(piece.arguments for piece in pieces)}
    return {"id": pieces[0].id, "type": "function", "function": function}
