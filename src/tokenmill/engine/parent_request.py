"""What the samples of one prompt, and all those of one call, have in common."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .. import limits
from ..cache import SequenceImages
from ..decoding import LogitBias, SamplingParams, Score
from ..images import PromptImage
from .outputs import Chunk
from .sequence import SequenceGroup

if TYPE_CHECKING:
    from .admission import Prompt


class RequestGroup(SequenceGroup):
    """All samples of one call or HTTP request. Their reader counts the chunks that it has dealt with in `read`."""

    def __init__(self, deliver: Callable[[Chunk], None], client: Hashable = None) -> None:
        super().__init__(client)
        self.read = 0
        self._delivered = 0
        self._deliver = deliver

    @property
    def paused(self) -> bool:
        return self._delivered - self.read >= limits.UNREAD_CHUNKS

    def deliver(self, chunk: Chunk) -> None:
        self._delivered += 1
        self._deliver(chunk)


@dataclass(frozen=True, kw_only=True)
class ParentRequest:
    """What the samples of one prompt have in common."""

    index: int
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_ids: frozenset[int]
    logit_bias: LogitBias | None
    source: "Prompt"
    client_salt: str
    cache_salt: Hashable  # that with the adapter
    group: RequestGroup
    adapter: int = 0  # this and the next two as in `SequenceState`
    token_types: Sequence[int] = ()
    indivisible: Sequence[range] = ()
    images: Sequence[PromptImage] = ()
    spans: SequenceImages | None = None
    pooled: range = range(0)  # the positions whose hidden states a pooler needs
    prompt_scores: list[Score] = field(default_factory=list)  # from the second token on; the first sample finds them
