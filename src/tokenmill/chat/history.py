"""Rewrites of a conversation for templates that cannot take it as it is. None changes the messages that it is given."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from .messages import IMAGE, IMAGES, REASONING_KEYS, Message

Rewrite = Callable[[list[Message]], list[Message]]

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_SILENCE = " "  # what the assistant says where a template insists on a turn that is not empty
_INSTRUCTING = "system", "developer"
_TOOL_USER = {"role": "system", "content": "You are a helpful assistant with some tools."}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _map_calls(messages: list[Message], change: Callable[[Message], Message]) -> list[Message]:
    return [
        {**turn, "tool_calls": [*map(change, turn["tool_calls"])]} if "tool_calls" in turn else turn
        for turn in messages
    ]


def _map_arguments(messages: list[Message], change: Callable[[Any], Any]) -> list[Message]:
    def changed(call: Message) -> Message:
        return {**call, "function": {**call["function"], "arguments": change(call["function"]["arguments"])}}

    return _map_calls(messages, changed)


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters or digits. Any other id becomes a hash of itself."""

    def shorten(given: Any) -> str:
        text = str(given or "")
        return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()[:9]

    return [
        {**turn, "tool_call_id": shorten(turn.get("tool_call_id"))} if turn["role"] == "tool" else turn
        for turn in _map_calls(messages, lambda call: {**call, "id": shorten(call.get("id"))})
    ]


def with_text_arguments(messages: list[Message]) -> list[Message]:
    """DeepSeek's templates join a call's type and its arguments to strings."""
    typed = _map_calls(messages, lambda call: {"type": "function", **call})
    return _map_arguments(typed, lambda arguments: arguments if isinstance(arguments, str) else to_json(arguments))


def with_null_beside_calls(messages: list[Message]) -> list[Message]:
    """Some templates show calls only in a turn whose content is None, so any text gets a turn before them."""
    turns: list[Message] = []
    for turn in messages:
        if "tool_calls" in turn and turn["content"]:
            turns.append({"role": turn["role"], "content": turn["content"]})
        turns.append({**turn, "content": None} if "tool_calls" in turn else turn)
    return turns


def with_preambles_as_reasoning(messages: list[Message]) -> list[Message]:
    """Appends the text that comes before a turn's calls to its reasoning."""

    def moved(turn: Message) -> Message:
        text = "\n\n".join(map(str, filter(None, [turn.get("reasoning_content"), turn["content"]])))
        return {**turn, "content": "", **dict.fromkeys(REASONING_KEYS, text)}

    return [moved(turn) if "tool_calls" in turn and turn["content"] else turn for turn in messages]


def with_reasoning_parts(messages: list[Message]) -> list[Message]:
    """Mistral's templates read reasoning only as a part of the content."""

    def parts(turn: Message) -> list[Message]:
        texts = [{"type": "text", "text": turn["content"]}] if turn["content"] else []
        return [{"type": "thinking", "thinking": turn["reasoning_content"]}, *texts]

    return [
        {**turn, "content": parts(turn)} if turn["role"] == "assistant" and turn.get("reasoning_content") else turn
        for turn in messages
    ]


def with_result_role(messages: list[Message], role: str) -> list[Message]:
    return [{**turn, "role": role} if turn["role"] == "tool" else turn for turn in messages]


def with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Gives each call a turn of its own, followed by its result: the one with its id, or else the next in order."""
    turns: list[Message] = []
    position = 0
    while position < len(messages):
        turn = messages[position]
        position += 1
        calls = turn.get("tool_calls", ())
        if len(calls) < 2:
            turns.append(turn)
            continue
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        if len(places) < len(calls):
            places = {}
        results: list[list[Message]] = [[] for _ in calls]
        first = position
        while position < len(messages) and messages[position]["role"] == "tool":
            in_order = min(position - first, len(calls) - 1)
            results[places.get(str(messages[position].get("tool_call_id")), in_order)].append(messages[position])
            position += 1
        for place, call in enumerate(calls):
            own = {"role": turn["role"], "content": ""} if place else turn
            turns += [{**own, "tool_calls": [call]}, *results[place]]
    return turns


def has_images(turn: Message) -> bool:
    return isinstance(turn["content"], str) and IMAGE in turn["content"]


def with_content_parts(messages: list[Message], *, everywhere: bool = True) -> list[Message]:
    """Templates of models that see images take those as parts of the content, and some read text only as a part."""

    def parts(content: str) -> list[Message]:
        first, *others = ([{"type": "text", "text": text}] * bool(text) for text in IMAGES.split(content)[::2])
        listed = [*first, *(part for after in others for part in ({"type": "image"}, *after))]
        return [*listed] or [{"type": "text", "text": ""}]

    return [
        {**turn, "content": parts(turn["content"])}
        if has_images(turn) or (everywhere and isinstance(turn["content"], str))
        else turn
        for turn in messages
    ]


def with_images_from_user(messages: list[Message]) -> list[Message]:
    """Many templates show no image in a tool's result, so the user shows those after the results."""
    turns: list[Message] = []
    for is_result, neighbours in itertools.groupby(messages, lambda turn: turn["role"] == "tool"):
        group = list(neighbours)
        images = [found[0] for turn in group for found in IMAGES.finditer(turn["content"])] if is_result else []
        if images:
            group = [{**turn, "content": IMAGES.sub("", turn["content"])} for turn in group]
            group.append({"role": "user", "content": "".join(images)})
        turns += group
    return turns


def with_gaps_filled(messages: list[Message]) -> list[Message]:
    """Mends what a model's own replies can leave behind, and a strict template refuses.

    That is arguments that are no object, an empty reply, and a user who speaks before the assistant has answered.
    """
    turns: list[Message] = []
    for turn in _map_arguments(messages, lambda given: given if isinstance(given, Mapping) else {"arguments": given}):
        if turn["role"] == "user" and turns and (turns[-1]["role"] == "tool" or "tool_calls" in turns[-1]):
            turns.append({"role": "assistant", "content": _SILENCE})
        is_empty = turn["role"] == "assistant" and not turn["content"] and "tool_calls" not in turn
        turns.append({**turn, "content": _SILENCE} if is_empty else turn)
    return turns


def with_calls_as_text(
    messages: list[Message], write_calls: Callable[[list[Message]], str], result_form: str | None
) -> list[Message]:
    """Writes calls into their turns' text. With a `result_form`, results become text of the user's.

    Many templates insist that roles alternate, so such a turn is joined with its neighbours of the same role.
    """

    def role_of(turn: Message) -> str:
        return "user" if result_form and turn["role"] == "tool" else str(turn["role"])

    def text_of(turn: Message) -> str:
        if result_form and turn["role"] == "tool":
            return result_form.format(turn["content"])
        functions = [call["function"] for call in turn.get("tool_calls", ())]
        return "\n".join(filter(None, [turn["content"], write_calls(functions) if functions else ""]))

    turns: list[Message] = []
    for role, neighbours in itertools.groupby(messages, role_of):
        group = list(neighbours)
        if any("tool_calls" in turn or turn["role"] != role for turn in group):
            reasoning = {key: group[0][key] for key in REASONING_KEYS if key in group[0]}
            turns.append({"role": role, "content": "\n".join(map(text_of, group)), **reasoning})
        else:
            turns += group
    return turns


def has_instructions(messages: list[Message]) -> bool:
    return any(turn["role"] in _INSTRUCTING for turn in messages)


def with_instructions_from_user(messages: list[Message], *, keep_leading: bool) -> list[Message]:
    """Many templates take one system message, at the start, and no two turns of the user's in a row.

    The others become the user's where they stand. Moving them to the start would spoil every cached prefix.
    """
    leading = [*itertools.takewhile(lambda turn: keep_leading and turn["role"] in _INSTRUCTING, messages)]
    later = [{**turn, "role": "user"} if turn["role"] in _INSTRUCTING else turn for turn in messages[len(leading) :]]

    def joined(group: list[Message]) -> list[Message]:
        return [{**group[0], "content": "\n\n".join(turn["content"] for turn in group)}] if group else []

    turns = joined(leading)
    for is_users, neighbours in itertools.groupby(later, lambda turn: turn["role"] == "user"):
        group = list(neighbours)
        turns += joined(group) if is_users else group
    return turns


def with_system_key(messages: list[Message], key: str, value: str) -> list[Message]:
    """Puts a field on the system message, which is added if there is none."""
    first, *rest = messages if messages[0]["role"] == "system" else [_TOOL_USER, *messages]
    return [{**first, key: value}, *rest]


def with_system_text(messages: list[Message], text: str, role: str) -> list[Message]:
    """Appends `text` to the first turn if that has this role, and otherwise puts a turn with it first."""
    first, *rest = messages
    if first["role"] == role:
        return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": role, "content": text}, *messages]
