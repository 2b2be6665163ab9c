"""What generation returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Completion:
    """One sample's whole output."""

    text: str  # as the model wrote it, with any reasoning and calls
    token_ids: list[int]  # with the token that stopped it
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    logprobs: list[float] | None  # one for each of `token_ids`
    prompt_logprobs: list[float | None] | None  # one for each prompt token; None for the first
    top_logprobs: list[dict[int, float]] | None  # as `logprobs`: the best tokens at each place, best first
    prompt_top_logprobs: list[dict[int, float] | None] | None
    reasoning_tokens: int  # of `token_ids`, that lie in a reasoning block
    stop_reason: str | None = None  # the stop string that ended it
    # How the work was arranged, which does not make two completions differ.
    prompt_index: int = field(compare=False)
    sample_index: int = field(compare=False)
    cached_tokens: int = field(compare=False)  # of the prompt, that were found in the cache and not computed
    drafted_tokens: int = field(compare=False)  # that speculation guessed
    accepted_tokens: int = field(compare=False)  # that it guessed right
    # `text`, parsed, if the prompt was a conversation. Calls have random ids, and OpenAI's form.
    content: str | None = field(default=None, compare=False)
    reasoning: str | None = field(default=None, compare=False)
    tool_calls: list[dict[str, Any]] = field(default_factory=list, compare=False)


class Chunk(str):
    """The text that one step added to one sample's output. It is empty while text is held back."""

    prompt_index: int
    sample_index: int
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    prompt_logprobs: list[float | None] | None  # these two on a sample's first chunk
    prompt_top_logprobs: list[dict[int, float] | None] | None
    completion: Completion | None  # on its last
    _error: Exception | None  # instead of a completion. `LLM` raises it
    _pooled: Any = None  # the float32 embedding or score, from a model that pools

    @property
    def text(self) -> str:
        return str(self)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completion.finish_reason if self.completion else None
