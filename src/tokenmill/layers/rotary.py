"""Rotary position tables, from a checkpoint's settings."""

from typing import Any

import torch

from .. import ops
from ..checkpoints import Config
from ..formats.memory import large_zeros

_CHUNK = 64  # positions filled at a time; always the same ones together, so an entry's bits do not depend on the order


def _unscaled(rope: Config, context: int) -> dict[str, Any]:
    return {}


def _linear(rope: Config, context: int) -> dict[str, Any]:
    return {"scaling": "linear", "factor": rope.positive("factor")}


def _llama3(rope: Config, context: int) -> dict[str, Any]:
    required = {key: rope.positive(key) for key in ("low_freq_factor", "high_freq_factor", "factor")}
    return {"scaling": "llama3", "original_length": rope.count("original_max_position_embeddings", context), **required}


def _yarn(rope: Config, context: int) -> dict[str, Any]:
    original = rope.count("original_max_position_embeddings", context)
    optional = ["beta_fast", "beta_slow"]
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):  # transformers ignores one without the other
        optional += ["mscale", "mscale_all_dim"]
    return {
        "scaling": "yarn",
        "factor": rope.positive("factor", context / original),
        "original_length": original,
        "truncate": rope.flag("truncate", True),
        **{key: rope.positive(key) for key in optional if key in rope},
    }


# Each reads the options of `ops.rope_frequencies`. Dynamic NTK changes the base only past max_position_embeddings,
# which is where the context ends.
_SCALINGS = {"default": _unscaled, "linear": _linear, "dynamic": _unscaled, "llama3": _llama3, "yarn": _yarn}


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
        self._frequencies, scale = ops.rope_frequencies(width, base, **_SCALINGS[kind](rope, context))
        self._scale = rope.positive("attention_factor", scale) if kind == "yarn" else scale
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
