"""From the items of a request, and the stored responses that it names, to a `ChatRequest`."""

import functools
from collections.abc import Callable

import pydantic_core
from pydantic import TypeAdapter

from ... import chat, limits
from ...structured_output import Grammar, JsonSchema
from ..errors import invalid
from ..schemas import ANY_OBJECT, Object
from ..turns import Content, Turns, image_part, text_part
from . import schemas
from .schemas import Item, ResponseBody
from .store import Stored
from .tools import Offer, flat_name, tool_choice_of

_ITEMS = TypeAdapter(list[Item])


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An item's id holds its response's, so that a reference to it needs no index of its own."""
    return f"{prefix}_{response_id.partition('_')[2]}_{index}"


def _content(content: schemas.Content, name: str) -> Content:
    if isinstance(content, str):
        return content
    return [
        text_part(part.text)
        if isinstance(part, schemas.Text)
        else image_part(part.image_url, f"{name}[{index}]", part.detail)
        for index, part in enumerate(content)
    ]


def _output_of(stored: Stored) -> list[Item]:
    return _ITEMS.validate_python(pydantic_core.from_json(stored.response)["output"])


def _add(turns: Turns, item: Item, name: str) -> None:
    match item:
        case schemas.Message():
            turns.say("system" if item.role == "developer" else item.role, _content(item.content, f"{name}.content"))
        case schemas.FunctionCall():
            turns.call(item.call_id, flat_name(item), item.arguments)
        case schemas.CustomCall():
            turns.call(item.call_id, flat_name(item), {"input": item.input})
        case schemas.CallOutput():
            turns.result(item.call_id, _content(item.output, f"{name}.output"))
        case schemas.Reasoning():
            turns.reason("\n".join(part.text for part in item.content or item.summary))


def read_turns(body: ResponseBody, find: Callable[[str], Stored | None]) -> Turns:
    """Returns the conversation without the instructions, which do not carry over to the next response."""
    turns = Turns()
    if body.previous_response_id is not None:
        if (previous := find(body.previous_response_id)) is None:
            message = f"the response {body.previous_response_id!r} is not stored, or no longer"
            raise invalid("previous_response_id", message, "previous_response_not_found")
        turns.messages = pydantic_core.from_json(previous.conversation)
        for item in _output_of(previous):
            _add(turns, item, "previous_response_id")

    @functools.cache
    def items_of(response_id: str) -> dict[str, Item]:
        stored = find(response_id)
        return {(item.model_extra or {})["id"]: item for item in _output_of(stored)} if stored else {}

    if isinstance(body.input, str):
        turns.say("user", body.input)
        return turns
    referred = set()
    for index, item in enumerate(body.input):
        if isinstance(item, schemas.Reference):
            found = items_of(f"resp_{item.id.partition('_')[2].partition('_')[0]}").get(item.id)
            if found is None or item.id in referred:  # or a small body could stand for a huge one
                raise invalid("input", f"the item {item.id!r} is not stored, or is named twice")
            referred.add(item.id)
            item = found
        _add(turns, item, f"input[{index}]")
    return turns


def to_store(turns: Turns) -> bytes:
    if len(conversation := pydantic_core.to_json(turns.messages)) > limits.STORED_RESPONSE_BYTES:
        message = f"the conversation has more than {limits.STORED_RESPONSE_BYTES} bytes, so it cannot be stored"
        raise invalid("store", message)
    return conversation


def _constraint(form: schemas.TextFormat) -> Grammar | None:
    if (form.definition is None) == (form.type == "json_schema"):
        raise invalid("text", "the format json_schema needs a schema, and the others take none")
    definition: Object = ANY_OBJECT if form.definition is None else form.definition
    return None if form.type == "text" else Grammar.of_schema(JsonSchema(definition, "text.format", form.strict))


def read_chat(body: ResponseBody, turns: Turns, offers: list[Offer]) -> chat.ChatRequest:
    instructed = Turns()
    if body.instructions:
        instructed.say("system", body.instructions)
    for message in turns.messages:
        instructed.add(message)
    return chat.ChatRequest(
        messages=instructed.for_chat(),
        tools=[offer.for_chat() for offer in offers],
        tool_choice=tool_choice_of(body),
        constraint=_constraint(body.text.format),
        reasoning_effort=body.reasoning.effort,
    )
