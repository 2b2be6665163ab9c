"""RoPE's tables of cos and sin, and other tables by position, from a checkpoint's settings."""

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import ops
from ..checkpoints import Config, limits
from ..runtime.memory import CPU, large_zeros, round_up

_CHUNK = 64  # positions filled at a time; always the same ones together, so an entry's bits do not depend on the order
UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor")  # settings that hold under every scaling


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


def _proportional(rope: Config, context: int) -> dict[str, Any]:
    return {"scaling": "linear", "factor": rope.positive("factor", 1)}


# Each reads the options of `ops.rope_frequencies`. Dynamic NTK changes the base only past max_position_embeddings,
# which is where the context ends.
_SCALINGS = {
    "default": _unscaled,
    "mrope": _unscaled,
    "linear": _linear,
    "dynamic": _unscaled,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _unscaled,
    "proportional": _proportional,
}


def _divided(frequencies: torch.Tensor, rope: Config, key: str) -> torch.Tensor:
    """Divides each frequency by its entry in the list `key`."""
    listed = rope.values.get(key)
    if not isinstance(listed, list) or len(listed) != len(frequencies):
        raise ValueError(f"{key} in {rope.origin} must be {len(frequencies)} positive numbers")
    return frequencies / frequencies.new_tensor([Config({key: entry}, rope.origin).positive(key) for entry in listed])


def _longrope_scale(rope: Config, context: int, original: int) -> float:
    """Returns LongRoPE's factor on cos and sin, which is the same for both of its tables."""
    factor = rope.positive("factor", context / original)
    return rope.positive("attention_factor", math.sqrt(1 + math.log(max(factor, 1), max(original, 2))))


def _settings(config: Config, layer_type: str) -> Config:
    """Finds RoPE's settings in `rope_scaling` or `rope_parameters`, which may have a section per type of layer."""
    rope = (
        config.section("rope_scaling") if config.section("rope_scaling").values else config.section("rope_parameters")
    )
    if any(isinstance(value, dict) for value in rope.values.values()):
        if layer_type not in rope:
            raise ValueError(f"{rope.origin} lacks {layer_type}")
        rope = rope.section(layer_type)
    # Model cards tell users to add `rope_scaling` to a config that may keep its base in `rope_parameters`.
    saved = config.section("rope_parameters")
    base = config.values | (saved.section(layer_type) if layer_type in saved else saved).values
    shared = {key: base.get(key) for key in UNSCALED_KEYS}
    return Config(shared | rope.values, rope.origin if rope.values else config.origin)


def local_settings(config: Config, base: float) -> Config:
    """Returns RoPE's settings for the layers with a window: their own section, or else `base` with no scaling."""
    own = config.section("rope_parameters").section("sliding_attention")
    return Config({"rope_theta": base, "rope_parameters": own.values}, config.origin)


def _kind_of(rope: Config) -> str:
    return rope.text("rope_type", rope.text("type", "default"))


class Contexts(NamedTuple):
    default: int
    longest: int


def stretched_contexts(rope: Config, stated: int) -> Contexts:
    """Returns the contexts that RoPE's scaling gives a model whose `max_position_embeddings` is `stated`.

    That may be the length before the scaling or after it. Where the original length is not given beside it, the
    product with the factor is therefore allowed, but is not the default.
    """
    if _kind_of(rope) not in ("yarn", "linear"):
        return Contexts(default=stated, longest=stated)
    original = rope.count("original_max_position_embeddings", stated)
    longest = min(max(stated, int(original * rope.positive("factor", 1))), limits.COUNT)
    return Contexts(default=longest if "original_max_position_embeddings" in rope else stated, longest=longest)


class PositionTable(abc.ABC):
    """Tables with a row for each position. They are filled, and so take memory, only as far as sequences reach."""

    def __init__(self, context: int, count: int, width: int) -> None:
        self._context = context
        self._count = count
        self._width = width
        self._filled = 0
        self.device = CPU

    def _allocated(self) -> Sequence[torch.Tensor]:
        return large_zeros((self._count, self._context, self._width), torch.float32, self.device).unbind()

    @functools.cached_property
    def tables(self) -> Sequence[torch.Tensor]:
        return self._allocated()

    def resize(self, context: int) -> None:
        """Makes empty tables on `device`, for at least so many positions."""
        self._context = round_up(context, _CHUNK)  # so that an entry's bits do not depend on the context
        self._filled = 0
        self.tables = self._allocated()

    @abc.abstractmethod
    def _rows(self, positions: torch.Tensor) -> Sequence[torch.Tensor]:
        """Computes each table's rows for these `positions`, on the CPU."""

    def reach(self, length: int) -> None:
        """Fills the tables up to this `length`."""
        if length > self._context:
            raise ValueError(f"{length} positions are more than the context of {self._context}")
        while self._filled < length:
            stop = min(self._filled + _CHUNK, self._context)
            for table, rows in zip(self.tables, self._rows(torch.arange(self._filled, stop)), strict=True):
                table[self._filled : stop].copy_(rows, non_blocking=True)
            self._filled = stop


class Rotary(PositionTable):
    """Rotary position embedding (RoPE), unscaled or with linear, Llama 3, YaRN or LongRoPE scaling.

    LongRoPE has frequencies for its original context, which is the default, and others for a longer one. The context
    that the model is loaded with chooses between them, so that a token's result never depends on a sequence's length.

    Proportional RoPE pairs channels and spaces frequencies over the whole head, but turns only the fastest pairs.
    """

    def __init__(
        self,
        config: Config,
        head_dim: int,
        context: int,
        layer_type: str = "full_attention",
        interleaved: bool = False,
    ) -> None:
        self.settings = rope = _settings(config, layer_type)
        self.kind = kind = _kind_of(rope)
        if kind not in _SCALINGS:
            raise ValueError(f"{rope.origin} asks for the RoPE type {kind!r}; known are {', '.join(_SCALINGS)}")
        if kind == "default" and "factor" in rope and "rope_type" not in rope and "type" not in rope:
            raise ValueError(f"{rope.origin} has a factor but lacks rope_type")
        share = rope.positive("partial_rotary_factor", 1)
        rotary_dim = head_dim if kind == "proportional" and share <= 1 else int(head_dim * share)
        self.base = base = rope.positive("rope_theta", 10000)
        if rotary_dim % 2 or not 0 < rotary_dim <= head_dim or base <= 1:
            raise ValueError(f"{rope.origin}: cannot rotate {rotary_dim} of {head_dim} channels with base {base:g}")
        scaling = _SCALINGS[kind](rope, context)
        try:
            self._frequencies, scale = ops.rope_frequencies(rotary_dim, base, **scaling)
        except ValueError as error:
            raise ValueError(f"{rope.origin}: {error}") from None
        self.contexts = stretched_contexts(rope, context)
        if "frequency_divisors" in rope:  # how a GGUF file keeps Llama 3's scaling, and proportional RoPE
            self._frequencies = _divided(self._frequencies, rope, "frequency_divisors")
        if kind == "proportional":
            self._frequencies[int(share * head_dim // 2) :] = 0
        self._scale = rope.positive("attention_factor", scale) if kind == "yarn" else scale
        self._short = self._long = self._frequencies
        if kind == "longrope":
            original = rope.count("original_max_position_embeddings", context)
            self.contexts = Contexts(default=min(original, context), longest=context)
            self._long = _divided(self._frequencies, rope, "long_factor")
            self._short = self._frequencies = _divided(self._frequencies, rope, "short_factor")
            self._scale = _longrope_scale(rope, context, original)
        super().__init__(context, count=2, width=rotary_dim)
        self.interleaved = interleaved
        self.pairs = rotary_dim // 2
        self.axes: Sequence[int] = ()  # for M-RoPE: which of time, row and column each pair of channels follows

    def resize(self, context: int) -> None:
        self._frequencies = self._long if context > self.contexts.default else self._short
        super().resize(context)

    @property
    def cos(self) -> torch.Tensor:
        return self.tables[0]

    @property
    def sin(self) -> torch.Tensor:
        return self.tables[1]

    def rotation(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns M-RoPE's cos and sin for `positions` [3, tokens], and each token's row in them.

        They are picked from the tables, so a token of text has the same bits as in a step without images.
        """
        axes = torch.tensor(self.axes, device=positions.device)
        rows = positions[axes.repeat_interleave(2) if self.interleaved else axes.tile(2)].T.long()
        tokens = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        return self.cos.gather(0, rows), self.sin.gather(0, rows), tokens

    def _rows(self, positions: torch.Tensor) -> Sequence[torch.Tensor]:
        return ops.rope_tables(positions, self._frequencies, scale=self._scale, interleaved=self.interleaved)


class QueryScales(PositionTable):
    """Attention temperature tuning: queries are multiplied by 1 + strength * log(1 + (position + shift) // period)."""

    def __init__(self, context: int, period: int, strength: float, shift: int = 1) -> None:
        super().__init__(context, count=1, width=1)
        self._period = period
        self._strength = strength
        self._shift = shift

    def _rows(self, positions: torch.Tensor) -> Sequence[torch.Tensor]:
        return [1 + self._strength * torch.log1p((positions[:, None] + self._shift) // self._period)]

    def apply(self, q: torch.Tensor, positions: torch.Tensor) -> None:
        """Scales `q` [tokens, channels] in place."""
        ops.mul(q, ops.gather(self.tables[0], positions), out=q)
