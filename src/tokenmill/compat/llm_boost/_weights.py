"""LlmBoost's parameters, under the names that our models read."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...checkpoints import Tensors

_EMBEDDING = "model.tok_embeddings.embedding_weight"
_INSIDE = ("model.tok_embeddings.", "model.layers.", "model.norm_out.", "lm_head.")
_CACHES = ("key_cache", "value_cache")  # a host may list its caches among its parameters


def is_inside(key: str) -> bool:
    """Whether a parameter of this name has a part in the logits."""
    return key.startswith(_INSIDE) and not key.endswith(_CACHES)


class Parameters(Tensors):
    def __init__(
        self, given: Mapping[str, Any], dtype: torch.dtype, num_layers: int, hidden_size: int, q_size: int, kv_size: int
    ) -> None:
        self._given = given
        self._dtype = dtype
        self._views = dict[str, torch.Tensor]()
        self._used: set[str] = set()
        self.vocab_size = len(self._find(_EMBEDDING))
        self.intermediate_size = len(self._find("model.layers.0.feed_forward.w_gate_hidden.weight")) // 2
        self._views["model.embed_tokens.weight"] = self._shaped(_EMBEDDING, self.vocab_size, hidden_size)
        self._views["model.norm.weight"] = self._shaped("model.norm_out.weight", hidden_size)
        self.head_rows = len(self._find("lm_head.weight"))
        self._views["lm_head.weight"] = self._shaped("lm_head.weight", self.head_rows, hidden_size)
        norms = {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
        qkv = {"self_attn.q_proj": q_size, "self_attn.k_proj": kv_size, "self_attn.v_proj": kv_size}
        projections = {  # the number of inputs, and the outputs of each part in order
            "attention.w_qkv": (hidden_size, qkv),
            "attention.wo": (q_size, {"self_attn.o_proj": hidden_size}),
            "feed_forward.w_gate_hidden": (
                hidden_size,
                {"mlp.gate_proj": self.intermediate_size, "mlp.up_proj": self.intermediate_size},
            ),
            "feed_forward.w2": (self.intermediate_size, {"mlp.down_proj": hidden_size}),
        }
        for layer in (f"model.layers.{index}" for index in range(num_layers)):
            for theirs, ours in norms.items():
                self._views[f"{layer}.{ours}.weight"] = self._shaped(f"{layer}.{theirs}.weight", hidden_size)
            for theirs, (inputs, parts) in projections.items():
                self._split(layer, theirs, "weight", parts, inputs)
                if f"{layer}.{theirs}.bias" in given:
                    self._split(layer, theirs, "bias", parts)

    def _find(self, key: str) -> torch.Tensor:
        if key not in self._given:
            raise ValueError(f"parm_dict lacks {key}")
        tensor = torch.as_tensor(self._given[key]).detach()
        if not tensor.is_floating_point() or not tensor.is_cpu or not tensor.ndim:
            raise ValueError(f"{key} must be an array of floats on the CPU")
        self._used.add(key)
        return tensor

    def _shaped(self, key: str, *shape: int) -> torch.Tensor:
        if (tensor := self._find(key)).shape != shape:
            raise ValueError(f"{key} has shape {list(tensor.shape)}, but the config implies {list(shape)}")
        if tensor.numel() and not torch.stack(tensor.aminmax()).to(self._dtype).isfinite().all():
            raise ValueError(f"{key} holds NaN, infinity or values too large for {self._dtype}")
        return tensor

    def _split(self, layer: str, stacked: str, kind: str, parts: dict[str, int], *inputs: int) -> None:
        pieces = self._shaped(f"{layer}.{stacked}.{kind}", sum(parts.values()), *inputs).split([*parts.values()])
        self._views |= {f"{layer}.{name}.{kind}": piece for name, piece in zip(parts, pieces, strict=True)}

    def has_bias(self, block: str) -> bool:
        return any(f".{block}." in name and name.endswith(".bias") for name in self._views)

    def __contains__(self, name: str) -> bool:
        return name in self._views

    def unread(self) -> list[str]:
        return [key for key in self._given if key not in self._used]

    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """Returns a parameter. A missing bias reads as zeros, since our layers take all of their biases or none."""
        if name.endswith(".bias") and name not in self._views:
            return torch.zeros(tuple(shape))
        return self._views[name].to(self._dtype)
