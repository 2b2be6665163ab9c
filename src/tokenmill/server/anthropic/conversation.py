"""From the fields of Anthropic's request to a `ChatRequest`."""

from collections.abc import Sequence

from ... import chat
from ...chat.history import to_json
from ...structured_output import Grammar, JsonSchema
from ..errors import invalid
from ..schemas import Object
from ..turns import Turns, image_part, text_part
from .schemas import (
    Base64Source,
    CountBody,
    Document,
    Message,
    Shown,
    Text,
    Thinking,
    ToolReference,
    ToolResult,
    ToolUse,
)

# Claude Code starts its system prompt with this line. It differs in each request, so no prefix would ever be cached.
_BILLING_LINE = "x-anthropic-billing-header:"


def _part(block: Shown, name: str, unseen: dict[str, chat.Tool]) -> Object:
    """A deferred tool is taken out of `unseen` and defined at its first reference, so that references add no more."""
    if isinstance(block, Text):
        return text_part(block.text)
    if isinstance(block, ToolReference):
        tool = unseen.pop(block.tool_name, None)
        definition = f"\n{to_json(tool.for_template())}" if tool else ""
        return text_part(f"You may call {block.tool_name}.{definition}")
    if isinstance(block, Document):
        return text_part("\n".join(filter(None, [block.title, block.context, block.source.data])))
    source = block.source
    return image_part(
        f"data:{source.media_type};base64,{source.data}" if isinstance(source, Base64Source) else source.url, name
    )


def _parts(content: str | Sequence[Shown], name: str, unseen: dict[str, chat.Tool]) -> list[Object]:
    if isinstance(content, str):
        return [text_part(content)]
    return [_part(block, f"{name}[{index}]", unseen) for index, block in enumerate(content)]


def _add(turns: Turns, message: Message, name: str, unseen: dict[str, chat.Tool]) -> None:
    """The results in a user's message become messages of their own, ahead of the rest of it."""
    if isinstance(message.content, str):
        turns.say(message.role, message.content)
        return
    said = []
    for index, block in enumerate(message.content):
        place = f"{name}.content[{index}]"
        if isinstance(block, Thinking):
            turns.reason(block.thinking)
        elif isinstance(block, ToolUse):
            turns.call(block.id, block.name, block.input)
        elif isinstance(block, ToolResult):
            result = _parts(block.content, f"{place}.content", unseen)
            turns.result(block.tool_use_id, [text_part("Error:")] * block.is_error + result)
        else:
            said.append(_part(block, place, unseen))
    if said or not message.content:
        turns.say(message.role, said)


def _tools(body: CountBody) -> list[chat.Tool]:
    if body.tools and all(tool.defer_loading for tool in body.tools):
        raise invalid("tools", "every tool has defer_loading, so the model has none to search with")
    return [
        chat.Tool(
            name=tool.name,
            description=tool.description,
            parameters=tool.input_schema,
            strict=tool.strict,
            deferred=tool.defer_loading,
        )
        for tool in body.tools
    ]


def _tool_choice(body: CountBody) -> chat.ToolChoice:
    choice = body.tool_choice
    if choice.type == "tool":
        return chat.ToolChoice(mode="required", names=[choice.name], parallel=False)
    mode = "required" if choice.type == "any" else choice.type
    return chat.ToolChoice(mode=mode, parallel=not choice.disable_parallel_tool_use)


def read_chat(body: CountBody) -> chat.ChatRequest:
    """As at Anthropic, a model reasons only if it is asked to, and continues a final message of its own."""
    turns = Turns()
    tools = _tools(body)
    unseen = {tool.name: tool for tool in tools if tool.deferred}
    instructions = _parts(body.system, "system", unseen)
    system = [part for part in instructions if part["text"] and not part["text"].startswith(_BILLING_LINE)]
    if system:
        turns.say("system", system)
    for index, message in enumerate(body.messages):
        _add(turns, message, f"messages[{index}]", unseen)
    thinks = body.thinking.type != "disabled"
    form = body.output_config.format or body.output_format
    return chat.ChatRequest(
        messages=turns.for_chat(),
        tools=tools,
        tool_choice=_tool_choice(body),
        constraint=Grammar.of_schema(JsonSchema(form.definition, "output_config")) if form else None,
        reasoning_effort=(body.output_config.effort or "medium") if thinks else "none",
        continue_final_message=body.messages[-1].role == "assistant",
    )
