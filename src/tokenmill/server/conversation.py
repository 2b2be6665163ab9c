"""From OpenAI's messages to those that chat templates expect."""

import json
from typing import Any

from ..chat import ChatEncoder
from .errors import invalid
from .schemas import Conversation, FunctionCall, Message, Object, ToolCall

_ROLES = {"developer": "system", "function": "tool"}


def encode_conversation(body: Conversation, encoder: ChatEncoder) -> list[int]:
    messages = [_for_template(index, message) for index, message in enumerate(body.messages)]
    tools = [
        {"type": "function", "function": tool.function.model_dump(include={"name", "description", "parameters"})}
        for tool in body.tools
    ]
    variables = {"add_generation_prompt": body.add_generation_prompt} | body.chat_template_kwargs
    return encoder.encode(messages, tools, variables)


def _for_template(index: int, message: Message) -> Object:
    """Templates test whether a key is there, so none is left empty."""
    content = message.content
    if content is None and message.role != "assistant":
        raise invalid("messages", f"messages.{index}: only the assistant's messages may lack content")
    text = "\n".join(part.text for part in content) if isinstance(content, list) else content or ""
    turn: Object = {"role": _ROLES.get(message.role, message.role), "content": text}
    turn |= message.model_dump(include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True)
    if calls := [ToolCall(function=message.function_call)] if message.function_call else message.tool_calls:
        turn["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function.name, "arguments": _arguments(call.function)},
            }
            for call in calls
        ]
    return turn


def _arguments(call: FunctionCall) -> Any:
    """Templates want an object. A call that was cut short stays text, so that the conversation can go on."""
    if not isinstance(call.arguments, str):
        return call.arguments
    try:
        return json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        return call.arguments
