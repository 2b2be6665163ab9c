"""The engine's options, checked."""

import json
import os
import re
from dataclasses import asdict, dataclass
from typing import Any, Self

from ..cache import PAGE_SIZE, PRECISIONS
from ..decoding import Speculation
from ..decoding.params import check_flag, check_integer, check_number
from ..formats import QUANTIZATIONS
from ..runtime.settings import MAX_THREADS

REBALANCE_TOKENS = 65536
_MOST = 1 << 16


def check_device(device: str, threads: int | None) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise ValueError(f"device must be one of auto, cpu, cuda and cuda:N, not {device!r}")
    if threads is not None and device.startswith("cuda"):
        raise ValueError("threads is for the CPU, so it does not combine with a GPU")
    return device


@dataclass(frozen=True)
class EngineConfig:
    """As `LLM` documents them."""

    quant: str | None
    kv_cache: str
    threads: int | None
    device: str
    max_context: int | None
    cache_tokens: int | None
    step_tokens: int
    max_sequences: int
    prefix_cache: bool
    trust_remote_code: bool
    speculate: Speculation | None
    tensor_parallel: int
    expert_parallel: int
    redundant_experts: int
    rebalance_tokens: int | None

    @property
    def ranks(self) -> int:
        return int(max(self.tensor_parallel, self.expert_parallel))

    def to_json(self) -> dict[str, Any]:
        """As JSON holds them, without paths or NumPy's integers."""
        text = json.dumps(asdict(self), default=lambda x: os.fspath(x) if isinstance(x, os.PathLike) else int(x))
        return dict(json.loads(text))

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        nested: dict[str, Any] = {"speculate": values["speculate"] and Speculation(**values["speculate"])}
        return cls(**values | nested)

    def __post_init__(self) -> None:
        check_device(self.device, self.threads)
        for name, choices in (("quant", [*QUANTIZATIONS, None]), ("kv_cache", [*PRECISIONS])):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {getattr(self, name)!r}")
        for name in ("prefix_cache", "trust_remote_code"):
            check_flag(name, getattr(self, name))
        if not isinstance(self.speculate, Speculation | None):
            raise TypeError(f"speculate must be the name of a method, or a Speculation, not {self.speculate!r}")
        check_number("threads", self.threads, 1, MAX_THREADS, whole=True)
        check_number("max_context", self.max_context, 1, whole=True)
        check_number("cache_tokens", self.cache_tokens, 1, 2**31 - PAGE_SIZE, whole=True)
        for name in ("step_tokens", "max_sequences", "tensor_parallel", "expert_parallel"):
            check_integer(name, getattr(self, name), 1, _MOST)
        check_integer("redundant_experts", self.redundant_experts, 0, _MOST)
        check_number("rebalance_tokens", self.rebalance_tokens, 1, whole=True)
        if {self.tensor_parallel, self.expert_parallel} - {1, self.ranks}:
            raise ValueError(
                "tensor_parallel and expert_parallel divide the same ranks, so if both are above 1 they must be equal"
            )
        if self.expert_parallel == 1 and (
            self.redundant_experts or self.rebalance_tokens not in (None, REBALANCE_TOKENS)
        ):
            raise ValueError("redundant_experts and rebalance_tokens need expert_parallel")
