"""From the fields of Ollama's requests to a `ChatRequest` and to `SamplingParams`."""

import collections
from collections.abc import Sequence

from ... import chat
from ...decoding import SamplingParams
from ...structured_output import Grammar, JsonSchema
from ..errors import invalid
from ..schemas import ANY_OBJECT, Object
from ..turns import Turns, image_part, text_part
from .schemas import ChatBody, GenerationBody, Message, Options

_SAME_IN_BOTH = {"temperature", "top_p", "min_p", "stop", "presence_penalty", "frequency_penalty"}


def params_of(options: Options) -> SamplingParams:
    """Here a repetition penalty looks back over the whole sequence, so no other reach can be asked for."""
    options.refuse_unsupported()
    if options.repeat_last_n > 0 and options.repeat_penalty not in (None, 1):
        message = "repeat_last_n is supported only as -1, for the whole context, or 0"
        raise invalid("options", message, "unsupported_parameter")
    return SamplingParams(
        max_tokens=options.num_predict if options.num_predict > 0 else None,
        top_k=options.top_k and max(options.top_k, 0),
        seed=None if options.seed == -1 else options.seed,
        repetition_penalty=options.repeat_penalty if options.repeat_last_n else 1,
        **options.model_dump(include=_SAME_IN_BOTH),
    )


def constraint_of(body: GenerationBody) -> Grammar | None:
    if body.format == "":
        return None
    return Grammar.of_schema(JsonSchema(ANY_OBJECT if isinstance(body.format, str) else body.format, "format"))


def _turns(messages: Sequence[Message], is_chat: bool) -> Turns:
    """Calls need not have ids. A result then belongs to the first open call of its tool, or else to the first one."""
    turns = Turns()
    unanswered: dict[str, collections.deque[str]] = {}  # ids by the name of the tool
    for index, message in enumerate(messages):
        place = f"messages[{index}].images" if is_chat else "images"
        urls = (image if image.startswith("data:") else f"data:;base64,{image}" for image in message.images)
        content = [image_part(url, f"{place}[{number}]") for number, url in enumerate(urls)]
        content.append(text_part(message.content))
        if message.role == "tool":
            name = message.tool_name if message.tool_name in unanswered else next(iter(unanswered), "")
            identity = unanswered[name].popleft() if name else ""
            if name and not unanswered[name]:
                del unanswered[name]
            turns.result(message.tool_call_id or identity, content)
            continue
        turns.say(message.role, content)
        unanswered = {}
        if message.role == "assistant":
            turns.reason(message.thinking)
            for number, call in enumerate(message.tool_calls):
                identity = call.id or f"call_{index}_{number}"
                unanswered.setdefault(call.function.name, collections.deque()).append(identity)
                turns.call(identity, call.function.name, call.function.arguments)
    return turns


def read_chat(body: GenerationBody, messages: Sequence[Message], tools: Sequence[Object] = ()) -> chat.ChatRequest:
    """As in Ollama, a model continues a final message of its own."""
    return chat.ChatRequest(
        messages=_turns(messages, isinstance(body, ChatBody)).for_chat(),
        tools=[chat.Tool.from_dict(tool) for tool in tools],
        constraint=constraint_of(body),
        reasoning_effort=("medium" if body.think else "none") if isinstance(body.think, bool) else body.think,
        continue_final_message=messages[-1].role == "assistant" and not messages[-1].tool_calls,
    )
