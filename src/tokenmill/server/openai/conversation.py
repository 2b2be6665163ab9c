"""From the fields of OpenAI's chat request to a `ChatRequest`."""

from dataclasses import replace

from ... import chat
from ..schemas import Object
from ..turns import text_part
from .sampling import grammar_for
from .schemas import ChatBody, Conversation, ImagePart, Message, TextPart, Tool, ToolCall, ToolSubset

_ROLES = {"developer": "system", "function": "tool"}


def read_conversation(body: Conversation) -> chat.ChatRequest:
    """Reads the fields that decide the prompt."""
    return chat.ChatRequest(
        messages=[_message(message) for message in body.messages],
        tools=[_tool(tool) for tool in body.tools],
        reasoning_effort=body.reasoning_effort,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs=body.chat_template_kwargs,
    )


def read_chat(body: ChatBody) -> chat.ChatRequest:
    return replace(read_conversation(body), tool_choice=_tool_choice(body), constraint=grammar_for(body))


def _tool(tool: Tool) -> chat.Tool:
    own = tool.function
    return chat.Tool(name=own.name, description=own.description, parameters=own.parameters, strict=own.strict)


def _tool_choice(body: ChatBody) -> chat.ToolChoice:
    choice = body.tool_choice
    if isinstance(choice, Tool):
        return chat.ToolChoice(mode="required", names=[choice.function.name], parallel=False)
    if isinstance(choice, ToolSubset):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return chat.ToolChoice(mode=choice.allowed_tools.mode, names=names, parallel=body.parallel_tool_calls)
    return chat.ToolChoice(mode=choice, parallel=body.parallel_tool_calls)


def _call(call: ToolCall) -> Object:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _part(part: TextPart | ImagePart) -> Object:
    return text_part(part.text) if isinstance(part, TextPart) else part.model_dump(include={"type", "image_url"})


def _message(message: Message) -> Object:
    content = message.content
    calls = [ToolCall(function=message.function_call)] if message.function_call else message.tool_calls
    return {
        "role": _ROLES.get(message.role, message.role),
        "content": [*map(_part, content)] if isinstance(content, list) else content,
        **message.model_dump(include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True),
        "tool_calls": [_call(call) for call in calls],
    }
