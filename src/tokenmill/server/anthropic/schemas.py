"""The bodies of Anthropic's requests."""

from typing import Annotated, Literal

from pydantic import Field

from ... import limits
from ..schemas import Body, CacheSalt, Effort, Items, Object, Part, Stops, ToolName


class Text(Part):
    type: Literal["text"]
    text: str


class Base64Source(Part):
    type: Literal["base64"]
    media_type: str
    data: str


class UrlSource(Part):
    type: Literal["url"]
    url: str


class Image(Part):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")


class TextSource(Part):
    type: Literal["text"]
    data: str


class Document(Part):
    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""


class ToolUse(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object = {}


class ToolReference(Part):
    """It is what a client's own search for tools has found."""

    type: Literal["tool_reference"]
    tool_name: str


Shown = Text | Image | Document | ToolReference


class ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[Shown, Field(discriminator="type")]] = ""
    is_error: bool = False


class Thinking(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


ContentBlock = Annotated[Text | Image | Document | ToolUse | ToolResult | Thinking, Field(discriminator="type")]


class Message(Part):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]


class Tool(Part):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Object
    strict: bool = False
    defer_loading: bool = False


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputFormat(Part):
    type: Literal["json_schema"]
    definition: Object = Field(alias="schema")


class OutputConfig(Part):
    format: OutputFormat | None = None
    effort: Effort | None = None


class CountBody(Body):
    prompt_field = "messages"
    unsupported = {"mcp_servers": [[]], "container": []}

    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    system: str | Items[Text] = ""
    tools: Items[Tool] = Field([], max_length=limits.TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=0)
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: Stops = []
    seed: int | None = None  # this and the next are not Anthropic's
    cache_salt: CacheSalt = ""
