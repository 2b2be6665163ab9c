"""The bodies of Ollama's requests."""

from typing import Any, Literal

from pydantic import AliasChoices, Field

from ... import limits
from ..schemas import Body, CacheSalt, Effort, Ids, Items, Object, Part, Penalty, Stop, Stops, Texts


class Options(Part):
    """Those that say how to load a model, such as num_ctx and num_gpu, are the operator's to choose."""

    unsupported = {"mirostat": [0], "tfs_z": [1], "typical_p": [1], "penalize_newline": [True]}

    num_predict: int = -1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int = -1
    stop: Stop | Stops = []
    repeat_penalty: float | None = None
    repeat_last_n: int = -1
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0


class GenerationBody(Body):
    unsupported = {"logprobs": [False], "top_logprobs": [0], "template": [""]}

    stream: bool = True
    format: Literal["", "json"] | Object = ""
    think: bool | Effort | None = None
    options: Options = Options()
    keep_alive: Any = None
    cache_salt: CacheSalt = ""


class Function(Part):
    name: str
    arguments: Object | str = {}


class ToolCall(Part):
    id: str = ""
    function: Function


class Message(Part):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    images: Items[str] = []
    tool_calls: Items[ToolCall] = []
    tool_name: str = ""
    tool_call_id: str = ""


class ChatBody(GenerationBody):
    prompt_field = "messages"

    messages: Items[Message] = Field([], max_length=limits.MESSAGES)
    tools: Items[Object] = Field([], max_length=limits.TOOLS)


class GenerateBody(GenerationBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Items[str] = []
    raw: bool = False
    context: Ids = []


class EmbedBody(Body):
    task = "embed"
    prompt_field = "input"

    input: str | Texts = []
    truncate: bool = True
    dimensions: int | None = None
    cache_salt: CacheSalt = ""


class EmbeddingsBody(Body):
    """That of the older route, which takes one text."""

    task = "embed"

    prompt: str


class ShowBody(Body):
    model: str = Field("", validation_alias=AliasChoices("model", "name"))
