"""What generation returns."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    token_ids: list[int]  # with the token that stopped it
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    logprobs: list[float] | None  # one for each of `token_ids`
    prompt_logprobs: list[float | None] | None  # one for each prompt token; None for the first


class Chunk(str):
    """The text that one step added to one prompt's output. It is empty while text is held back."""

    prompt_index: int
    token_ids: list[int]
    logprobs: list[float] | None
    completion: Completion | None  # on a prompt's last chunk

    @property
    def text(self) -> str:
        return str(self)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completion.finish_reason if self.completion else None
