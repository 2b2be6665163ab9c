"""Llama, and Mistral and Mixtral, which are stored under its name."""

from collections.abc import Mapping
from typing import ClassVar

from ..architecture import Architecture, Table, mlp_tensors
from ..keys import Keys


class Llama(Architecture):
    names = ("llama",)
    model_type = "llama"
    interleaves = True


class Mixtral(Llama):
    model_type = "mixtral"

    counts: ClassVar[Mapping[str, str]] = {
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
    }
    tensors: ClassVar[Table] = {
        "ffn_gate_inp": "block_sparse_moe.gate",
        **mlp_tensors("block_sparse_moe.experts.{}", "_exps"),
    }

    def matches(self, keys: Keys) -> bool:
        return bool(keys.get("expert_count"))
