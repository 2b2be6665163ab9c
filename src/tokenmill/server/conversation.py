"""From OpenAI's messages to those that chat templates expect."""

import json
from typing import Any

from .. import limits
from ..chat import ChatEncoder
from .errors import invalid
from .json_text import check_json_size
from .schemas import Conversation, FunctionCall, Message, Object, ToolCall

_ROLES = {"developer": "system", "function": "tool"}


def encode_conversation(body: Conversation, encoder: ChatEncoder, max_tokens: int) -> list[int]:
    _check_arguments(body.messages)
    messages = [_for_template(index, message) for index, message in enumerate(body.messages)]
    tools = [
        {"type": "function", "function": tool.function.model_dump(include={"name", "description", "parameters"})}
        for tool in body.tools
    ]
    variables: Object = {"add_generation_prompt": body.add_generation_prompt}
    if body.reasoning_effort == "none":
        variables |= {"enable_thinking": False, "thinking": False}  # as Qwen's and DeepSeek's templates name it
    elif body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    return encoder.encode(messages, tools, variables | body.chat_template_kwargs, max_tokens=max_tokens)


def _calls(message: Message) -> list[ToolCall]:
    return [ToolCall(function=message.function_call)] if message.function_call else message.tool_calls


def _check_arguments(messages: list[Message]) -> None:
    """Arguments are JSON inside strings, which the check of the body does not look into."""
    given = (call.function.arguments for message in messages for call in _calls(message))
    text = "".join(arguments for arguments in given if isinstance(arguments, str))
    if text.count("[") + text.count("{") > limits.JSON_NODES:
        raise invalid("messages", f"the calls' arguments have more than {limits.JSON_NODES} objects and arrays")
    if text.count(",") >= limits.JSON_ITEMS:
        raise invalid("messages", f"the calls' arguments have more than {limits.JSON_ITEMS} items")


def _for_template(index: int, message: Message) -> Object:
    """Templates test whether a key is there, so none is left empty."""
    content = message.content
    if content is None and message.role != "assistant":
        raise invalid("messages", f"messages.{index}: only the assistant's messages may lack content")
    text = "\n".join(part.text for part in content) if isinstance(content, list) else content or ""
    turn: Object = {"role": _ROLES.get(message.role, message.role), "content": text}
    turn |= message.model_dump(include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True)
    if calls := _calls(message):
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
    """Templates want an object. A call that is cut short or too deep stays text, so that the conversation can go on."""
    if not isinstance(call.arguments, str):
        return call.arguments
    try:
        check_json_size(call.arguments.encode())
        return json.loads(call.arguments or "{}")
    except ValueError:
        return call.arguments
