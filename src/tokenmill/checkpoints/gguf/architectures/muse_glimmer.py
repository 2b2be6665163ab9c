"""Muse Glimmer's text model."""

from typing import ClassVar

from ..architecture import Architecture, Settings, Table, layer_types
from ..keys import Keys
from .gemma3 import Gemma3


class MuseGlimmer(Architecture):
    names = ("muse-glimmer",)
    model_type = "muse_glimmer_text"
    interleaves = True
    norm_offset = 1.0
    plain_norms = ("output_norm",)

    tensors: ClassVar[Table] = {
        **Gemma3.tensors,
        "attn_gate": "self_attn.gate_proj",
        "attn_q_norm": None,
        "attn_k_norm": None,
    }

    def _qk_scale_factor(self, keys: Keys, head_dim: int) -> float:
        """The model's head norms have no weights. The file gives them constant ones, which hold the queries' factor."""
        factor = 1.0
        for norm in ("attn_q_norm", "attn_k_norm"):
            tensors = (f"blk.{layer}.{norm}.weight" for layer in range(keys.num_layers))
            weights = {weight for tensor in tensors for weight in keys.factors(tensor, head_dim)}
            if len(weights) > 1:
                raise ValueError(f"{norm} in {keys.origin} must hold one value, in all channels and layers")
            factor *= weights.pop()
        return factor

    def settings(self, keys: Keys) -> Settings:
        usual = super().settings(keys)
        base = keys.positive("rope.freq_base_swa", usual["rope_parameters"]["rope_theta"])
        sliding = keys.sliding_layers(4)
        return usual | {
            "sliding_window": keys.count("attention.sliding_window"),
            "layer_types": layer_types(sliding),
            "rope_parameters": usual["rope_parameters"] | {"rope_theta": base},
            "layer_rope_theta": [base if slides else 0 for slides in sliding],
            "qk_scale_factor": self._qk_scale_factor(keys, usual["head_dim"]),
            "output_multiplier": keys.positive("logit_scale"),
            "final_logit_softcapping": keys.get("final_logit_softcapping"),
        }
