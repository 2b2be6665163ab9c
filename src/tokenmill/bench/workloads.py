"""What is timed."""

import random
import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Workload(NamedTuple):
    name: str
    sequences: int
    prompt: int  # tokens in each
    steps: int  # of decoding, timed after all prompts are in the cache; if 0, the prompt itself is timed

    @property
    def tokens(self) -> int:
        return self.sequences * (self.steps or self.prompt)

    def prompts(self, vocabulary: int) -> list[list[int]]:
        draw = random.Random(0)
        return [[draw.randrange(vocabulary) for _ in range(self.prompt)] for _ in range(self.sequences)]

    def speed(self, start: float, arrivals: Sequence[float]) -> float:
        """Tokens per second, from when the prompts went in and when each token came out."""
        return self.tokens / (arrivals[-1] - (arrivals[self.sequences - 1] if self.steps else start))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("prefill", 1, 512, 0),
        Workload("decode", 1, 16, 64),
        Workload("batch", 16, 16, 32),
        Workload("deep", 1, 4096, 32),
    )
}


def workload_named(name: str) -> Workload:
    """One of `WORKLOADS`, or with another length of prompt, as in "prefill=8192"."""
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
        """Tokens per second in one run."""

    def perplexity(self, text: str, tokens: list[int]) -> float:
        """Of the second half of `tokens`, which begin `text`. That is the part that llama.cpp can report."""
