"""The workloads of `bench model`, and what an engine must offer to be timed on them."""

import random
import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol

_DRAW = random.Random(0)


class Workload(NamedTuple):
    name: str
    sequences: int
    prompt: int  # tokens in each
    steps: int  # of decoding, timed after all prompts are in the cache; if 0, the prompt itself is timed
    shared: bool = False  # all sequences continue one prompt

    @property
    def tokens(self) -> int:
        return self.sequences * (self.steps or self.prompt)

    @property
    def cached_tokens(self) -> int:
        """The tokens in the cache halfway through the decoding."""
        return (1 if self.shared else self.sequences) * self.prompt + self.sequences * (self.steps // 2)

    def prompts(self, vocab_size: int) -> list[list[int]]:
        """Returns new random prompts, so that no run finds an earlier one's in a prefix cache."""
        prefix = _DRAW.choices(range(vocab_size), k=(self.prompt - 1) * self.shared)
        return [prefix + _DRAW.choices(range(vocab_size), k=self.prompt - len(prefix)) for _ in range(self.sequences)]

    def speed(self, start: float, arrivals: Sequence[float]) -> float:
        """Returns tokens per second, from when the prompts went in and when each token came out."""
        return self.tokens / (arrivals[-1] - (arrivals[self.sequences - 1] if self.steps else start))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(name="prefill", sequences=1, prompt=512, steps=0),
        Workload(name="decode", sequences=1, prompt=16, steps=64),
        Workload(name="batch", sequences=16, prompt=16, steps=32),
        Workload(name="deep", sequences=1, prompt=4096, steps=32),
        Workload(name="shared", sequences=16, prompt=4096, steps=32, shared=True),
    )
}
USUAL_WORKLOADS = ("prefill", "decode", "batch", "deep")


def workload_named(name: str) -> Workload:
    """Returns one of `WORKLOADS`, perhaps with another length of prompt, as in "prefill=8192"."""
    parts = re.fullmatch(r"(\w+)(?:=([1-9][0-9]*))?", name)
    if not parts or parts[1] not in WORKLOADS:
        raise ValueError(f"workload must be one of {', '.join(WORKLOADS)}, perhaps with =TOKENS, not {name!r}")
    usual = WORKLOADS[parts[1]]
    return usual._replace(name=name, prompt=int(parts[2] or usual.prompt))


class Contender(Protocol):
    name: str
    precision: str
    weight_bytes: int  # read by each step

    def speed(self, workload: Workload) -> float:
        """Runs the workload once, and returns tokens per second."""

    def perplexity(self, text: str, tokens: list[int]) -> float:
        """Returns the perplexity of the second half of `tokens`, which begin `text`, as llama.cpp reports it."""
