"""The body of a request for a response."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, field_validator

from ... import limits
from ...chat.tools import NO_PARAMETERS
from ..schemas import Body, CacheSalt, Detail, Effort, Items, Object, Part, Penalty, ToolName


class Text(Part):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class Image(Part):
    type: Literal["input_image"]
    image_url: str
    detail: Detail = "auto"


Content = str | Items[Annotated[Text | Image, Field(discriminator="type")]]


class Message(Part):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class FunctionCall(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""


class CustomCall(Part):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str = ""


class CallOutput(Part):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class Reasoning(Part):
    type: Literal["reasoning"]
    content: Items[Text] = []
    summary: Items[Text] = []


class Reference(Part):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "message" if "role" in item else "item_reference"}
    return item


Item = Annotated[
    Message | FunctionCall | CustomCall | CallOutput | Reasoning | Reference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


class FunctionTool(Part):
    type: Literal["function"]
    name: ToolName
    description: str = ""
    parameters: Object = NO_PARAMETERS
    strict: bool = False


class CustomTool(Part):
    """It takes one free text."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: Object = {}


class Namespace(Part):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(max_length=limits.TOOLS)


class CachedSearch(Part):
    """Codex offers by default a search of only those pages that the server has cached. This one has none."""

    type: Literal["web_search"]
    external_web_access: bool = Field(default=True, validate_default=True)

    @field_validator("external_web_access")
    @classmethod
    def _refuse_the_web(cls, wanted: bool) -> bool:
        if wanted:
            raise ValueError('this server does not search the web; in Codex, set web_search = "disabled"')
        return wanted


Tool = Annotated[FunctionTool | CustomTool | Namespace | CachedSearch, Field(discriminator="type")]


class NamedTool(Part):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class ToolSubset(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedTool] = Field(min_length=1)


class TextFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    definition: Object | None = Field(default=None, alias="schema")
    strict: bool = True  # so that only a request that says so has part of its schema left out


class TextConfig(Part):
    format: TextFormat = TextFormat(type="text")


class ReasoningConfig(Part):
    effort: Effort | None = None


class ResponseBody(Body):
    prompt_field = "input"
    unsupported = {
        "background": [False],
        "context_management": [[]],
        "conversation": [],
        "prompt": [],
        "top_logprobs": [0],
        "truncation": ["disabled"],
    }

    input: str | Annotated[Items[Item], Field(max_length=limits.MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    include: Items[str] = []
    metadata: dict[str, str] = {}
    tools: Items[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | ToolSubset = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # this and the rest are not OpenAI's
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    seed: int | None = None
    cache_salt: CacheSalt = ""

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, names: list[str]) -> list[str]:
        if "message.output_text.logprobs" in names:
            raise ValueError("log-probabilities come only from /v1/chat/completions")
        return names
