"""Rotary position tables, from a checkpoint's settings."""

import math
from collections.abc import Callable

import torch

from .. import ops
from ..checkpoints import Config
from ..formats.memory import large_zeros

_CHUNK = 64  # positions filled at a time; always the same ones together, so an entry's bits do not depend on the order

# (settings, unscaled frequencies, base, context) -> (frequencies, factor on cos and sin)
Scaling = Callable[[Config, torch.Tensor, float, int], tuple[torch.Tensor, float]]


def _unscaled(rope: Config, frequencies: torch.Tensor, base: float, context: int) -> tuple[torch.Tensor, float]:
    return frequencies, 1.0


def _linear(rope: Config, frequencies: torch.Tensor, base: float, context: int) -> tuple[torch.Tensor, float]:
    return frequencies / rope.positive("factor"), 1.0


def _blend(frequencies: torch.Tensor, factor: float, kept: torch.Tensor) -> torch.Tensor:
    kept = kept.clamp(0, 1)
    return (1 - kept) * frequencies / factor + kept * frequencies


def _llama3(rope: Config, frequencies: torch.Tensor, base: float, context: int) -> tuple[torch.Tensor, float]:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    turns = rope.count("original_max_position_embeddings", context) * frequencies / (2 * math.pi)
    return _blend(frequencies, rope.positive("factor"), (turns - low) / max(high - low, 1e-30)), 1.0


def _yarn(rope: Config, frequencies: torch.Tensor, base: float, context: int) -> tuple[torch.Tensor, float]:
    pairs, original = len(frequencies), rope.count("original_max_position_embeddings", context)
    factor = rope.positive("factor", context / original)
    low, high = (
        pairs * math.log(original / (2 * math.pi * turns)) / math.log(base)
        for turns in (rope.positive("beta_fast", 32), rope.positive("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = 1 - (torch.arange(pairs, dtype=torch.float32) - low) / (high - low or 0.001)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    scale = magnitude(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        scale = magnitude(rope.positive("mscale")) / magnitude(rope.positive("mscale_all_dim"))
    return _blend(frequencies, factor, kept), rope.positive("attention_factor", scale)


# Dynamic NTK changes the base only past max_position_embeddings, which is where the context ends.
_SCALINGS: dict[str, Scaling] = {
    "default": _unscaled,
    "linear": _linear,
    "dynamic": _unscaled,
    "llama3": _llama3,
    "yarn": _yarn,
}


def _settings(config: Config, layer_type: str) -> Config:
    """Checkpoints keep them in `rope_scaling` or in `rope_parameters`, which may have a section per type of layer."""
    rope = (
        config.section("rope_scaling") if config.section("rope_scaling").values else config.section("rope_parameters")
    )
    if any(isinstance(value, dict) for value in rope.values.values()):
        if layer_type not in rope:
            raise ValueError(f"{rope.origin} lacks {layer_type}")
        rope = rope.section(layer_type)
    shared = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    return Config(shared | rope.values, rope.origin if rope.values else config.origin)


class Rotary:
    """Tables [context, head size] that are filled, and so take memory, only as far as sequences have reached."""

    def __init__(self, config: Config, head_size: int, context: int, layer_type: str = "full_attention") -> None:
        rope = _settings(config, layer_type)
        kind = rope.text("rope_type", rope.text("type", "default"))
        if kind not in _SCALINGS:
            raise ValueError(f"{rope.origin} asks for the RoPE type {kind!r}; known are {', '.join(_SCALINGS)}")
        if kind == "default" and "factor" in rope and "rope_type" not in rope and "type" not in rope:
            raise ValueError(f"{rope.origin} has a factor but lacks rope_type")
        width, base = int(head_size * rope.positive("partial_rotary_factor", 1)), rope.positive("rope_theta", 10000)
        if width % 2 or not 0 < width <= head_size or base <= 1:
            raise ValueError(f"{rope.origin}: cannot rotate {width} of {head_size} channels with base {base:g}")
        unscaled = 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
        self._frequencies, self._scale = _SCALINGS[kind](rope, unscaled, base, context)
        self.cos, self.sin = (large_zeros((context, width), torch.float32) for _ in range(2))
        self._filled = 0

    def reach(self, length: int) -> None:
        while self._filled < length:
            start, stop = self._filled, min(self._filled + _CHUNK, len(self.cos))
            if start == stop:
                raise ValueError(f"{length} positions are more than the context of {stop}")
            tables = ops.rope_tables(torch.arange(start, stop), self._frequencies, scale=self._scale)
            self.cos[start:stop], self.sin[start:stop] = tables
            self._filled = stop
