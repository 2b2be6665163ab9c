"""A GGUF file's tensors, under the names and in the layouts that transformers gives them."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...formats import CodedMatrix, Stored
from ..config import Config
from ..tensors import Tensors
from .architectures import ROPE_DIVISORS, Architecture, Entries
from .container import Entry

_OUTER = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{
        f"ffn_{part}{suffix}": f"mlp.{owner}{part}_proj"
        for part in ("gate", "up", "down")
        for suffix, owner in (("", ""), ("_exps", "experts.{}."), ("_shexp", "shared_expert."))
    },
}
_HEADS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}
_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(\w+)\.(weight|bias)")
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)\.(weight|bias)")


class _Source(NamedTuple):
    entry: Entry
    expert: int | None = None
    heads: int | None = None  # if each one's rows are interleaved


def _deinterleaved(rows: torch.Tensor, heads: int) -> torch.Tensor:
    return torch.unflatten(rows, 0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


class GgufTensors(Tensors):
    def __init__(self, entries: Entries, architecture: Architecture, config: Config) -> None:
        self._origin = config.origin
        self._norm_offset = architecture.norm_offset
        self._modules = _MODULES | dict(architecture.modules)
        self._sources: dict[str, _Source] = {}
        self._read: set[str] = set()
        for entry in entries.values():
            if entry.name in _OUTER:
                self._sources[_OUTER[entry.name]] = _Source(entry)
            elif entry.name != ROPE_DIVISORS:
                self._add_to_layer(entry, architecture, config)
            up = entries.get(entry.name.replace("ffn_gate", "ffn_up"), entry)
            if up.type != entry.type:  # one kernel multiplies both
                raise ValueError(f"{entry} is {entry.type.name}, so {up.name} must be too, but it is {up.type.name}")

    def _add_to_layer(self, entry: Entry, architecture: Architecture, config: Config) -> None:
        found = _IN_LAYER.fullmatch(entry.name)
        layers = config.count("num_hidden_layers")
        if not found or found[2] not in self._modules or int(found[1]) >= layers:
            raise ValueError(f"{entry} has no place in a {architecture.model_type} model of {layers} layers")
        layer, module, kind = found.groups()
        name = f"model.layers.{layer}.{self._modules[module]}.{kind}"
        if "{}" not in name:
            heads = config.count(_HEADS[module]) if architecture.interleaves and module in _HEADS else None
            self._sources[name] = _Source(entry, heads=heads)
            return
        experts = config.count("num_experts" if "num_experts" in config else "num_local_experts", 1)
        if entry.shape[:-2] != (experts,):
            raise ValueError(f"{entry} has shape {list(entry.shape)}, but the metadata promises {experts} experts")
        self._sources |= {name.format(expert): _Source(entry=entry, expert=expert) for expert in range(experts)}

    def _name_in_file(self, name: str) -> str:
        if not (found := _LAYER.fullmatch(name)):
            return next((theirs for theirs, ours in _OUTER.items() if ours == name), name)
        wanted = re.sub(r"\.\d+\.", ".{}.", found[2])
        module = next((theirs for theirs, ours in reversed(self._modules.items()) if ours == wanted), wanted)
        return f"blk.{found[1]}.{module}.{found[3]}"

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def unread(self) -> list[str]:
        return sorted({source.entry.name for source in self._sources.values()} - self._read)

    def _stored(self, name: str, shape: Sequence[int]) -> Stored:
        """Reads a tensor as it is stored, and checks it. A vector comes as one row."""
        if name not in self._sources:
            raise ValueError(f"{self._origin} lacks the tensor {self._name_in_file(name)}")
        entry, expert, _ = self._sources[name]
        implied = [*entry.shape[: expert is not None], *shape]
        if _squeezed(entry.shape) != _squeezed(implied) or entry.shape[-1] != shape[-1]:
            raise ValueError(f"{entry} has shape {list(entry.shape)}, but the metadata implies {implied}")
        self._read.add(entry.name)
        rows = math.prod(shape[:-1])
        stored = entry.read((expert or 0) * rows, rows)
        floats = [stored] if isinstance(stored, torch.Tensor) else stored.parts[1:]
        if not all(bound.isfinite() for part in floats for bound in part.aminmax()):
            raise ValueError(f"{entry} holds NaN or infinity")
        return stored

    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        stored = self._stored(name, shape)
        heads = self._sources[name].heads
        values = (stored if isinstance(stored, torch.Tensor) else stored.packed().dequantize()).reshape(shape)
        if self._norm_offset and name.endswith("norm.weight"):
            return values.float() - self._norm_offset
        return _deinterleaved(values, heads) if heads else values

    def matrix(self, name: str, shape: tuple[int, int]) -> Stored:
        stored = self._stored(name, shape)
        heads = self._sources[name].heads
        if not heads:
            return stored
        if isinstance(stored, torch.Tensor):
            return _deinterleaved(stored, heads)
        return CodedMatrix(stored.format, *(_deinterleaved(part, heads) for part in stored.parts))
