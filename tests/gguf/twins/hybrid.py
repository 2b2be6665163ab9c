"""Granite, LFM2 and Nemotron-H."""

from ...engine.published import write_granite_4, write_nemotron
from ..twin import QUANTIZABLE, Twin

_Q8_0 = ("--outtype", "q8_0")
_GRANITE = QUANTIZABLE | {
    "head_dim": 16,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_GRANITE_4 = _GRANITE | {
    "layer_types": ["mamba", "attention"],
    "shared_intermediate_size": 32,
    "num_local_experts": 3,
    "mamba_n_heads": 4,
    "mamba_d_state": 20,
    "position_embedding_type": "nope",
}
_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
_ONLY_ATTENTION = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
_LFM2 = {"layer_types": ["conv", "full_attention"], "head_dim": 12}
_LFM2_EXPERTS = {"num_dense_layers": 1, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 37}
_NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 32, "ssm_state_size": 20, "n_groups": 3}
_NEMOTRON_3 = _NEMOTRON | {
    "hybrid_override_pattern": "M*E",
    "n_routed_experts": 5,
    "moe_intermediate_size": 37,
    "moe_shared_expert_intermediate_size": 43,
    "moe_latent_size": 40,
    "routed_scaling_factor": 1.7,
    "num_nextn_predict_layers": 1,
}


def _granite_4(settings, flags=(), exhaustive=True):
    return Twin("granitemoehybrid", _GRANITE_4 | settings, flags, write=write_granite_4, exhaustive=exhaustive)


TWINS = {
    "granite": Twin("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}, exhaustive=True),
    "granitemoe": Twin("granitemoe", _GRANITE | {"num_local_experts": 3}, exhaustive=True),
    "granitehybrid": _granite_4({}, exhaustive=False),
    "granitehybrid-dense-q8_0": _granite_4(_DENSE | {"mamba_n_groups": 2}, _Q8_0),
    "granite4-attention": _granite_4(_DENSE | _ONLY_ATTENTION),
    "granite4-attention-experts": _granite_4(_ONLY_ATTENTION),
    "lfm2": Twin("lfm2", _LFM2 | {"block_multiple_of": 20}),
    "lfm2moe": Twin("lfm2_moe", _LFM2 | _LFM2_EXPERTS),
    "nemotron_h": Twin("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M*-"}, write=write_nemotron),
    "nemotron_h_moe": Twin("nemotron_h", _NEMOTRON_3, write=write_nemotron),
}
