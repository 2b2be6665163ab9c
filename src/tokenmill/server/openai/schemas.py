"""The bodies of requests: OpenAI's fields, and the extras of vLLM and llama-server."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from ... import limits
from ...chat.tools import NO_PARAMETERS
from ..schemas import Body, CacheSalt, Detail, Effort, Ids, Items, Object, Part, Penalty, Schema, Stop, Stops, ToolName
from .unsupported import UNSUPPORTED

Alternatives = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Choices = Annotated[Items[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=limits.CHOICES)]


class OpenAIBody(Body):
    unsupported = UNSUPPORTED


class NamedSchema(Part):
    definition: Object = Field(alias="schema")
    strict: bool = True  # so that only a request that says so has part of its schema left out


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: Object | None = Field(default=None, alias="schema")  # where llama-server takes it


class StructuredOutputs(Part):
    unsupported = UNSUPPORTED

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class StreamOptions(Part):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(OpenAIBody):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=limits.SAMPLES)
    best_of: int | None = None
    max_tokens: int | None = Field(
        None, ge=-1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=limits.LOGIT_BIASES, fail_fast=True
    )
    seed: int | None = None
    stop: Stop | Stops = []
    stop_token_ids: Ids = Field([], max_length=limits.STOP_TOKEN_IDS)
    ignore_eos: bool = False
    cache_salt: CacheSalt = ""
    thinking_budget: int | None = Field(
        None, validation_alias=AliasChoices("thinking_budget", "thinking_token_budget", "reasoning_max_tokens")
    )
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = Field(None, validation_alias=AliasChoices("guided_json", "json_schema"))
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = Field(None, validation_alias=AliasChoices("guided_grammar", "grammar"))

    @property
    def sequences(self) -> int:
        return self.n


class CompletionBody(GenerationBody):
    prompt: str | Ids | Items[str | Ids]
    suffix: str = ""
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return [*self.prompt] if several else [self.prompt]

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.n


class TextPart(Part):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class ImageUrl(Part):
    url: str
    detail: Detail = "auto"


class ImagePart(Part):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(lambda given: {"url": given} if isinstance(given, str) else given)]


class FunctionCall(Part):
    name: str
    arguments: str | Object = ""


class ToolCall(Part):
    id: str = ""
    function: FunctionCall


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Items[ToolCall] = []
    function_call: FunctionCall | None = None  # the older form of one tool call
    tool_call_id: str | None = None


class Function(Part):
    name: ToolName
    description: str = ""
    parameters: Object = NO_PARAMETERS
    strict: bool = False


class Tool(Part):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Part):
    mode: Literal["auto", "required"]
    tools: Items[Tool] = Field(min_length=1)


class ToolSubset(Part):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Conversation(OpenAIBody):
    messages: Items[Message] = Field([], max_length=limits.MESSAGES)
    tools: Items[Tool] = Field([], max_length=limits.TOOLS)
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Object = {}


class ChatBody(Conversation, GenerationBody):
    prompt_field = "messages"

    messages: Items[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    tool_choice: Literal["none", "auto", "required"] | Tool | ToolSubset = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class TokenizeBody(Conversation):
    task = None

    prompt: str | None = None  # vLLM's name, for which special tokens are added by default
    content: str | None = None  # llama-server's, for which they are not
    add_special_tokens: bool | None = Field(None, validation_alias=AliasChoices("add_special_tokens", "add_special"))
    return_token_strs: bool = False
    with_pieces: bool = False


class DetokenizeBody(OpenAIBody):
    task = None

    tokens: Ids
