"""A GGUF file's RoPE settings, as the `rope_parameters` of a config.json."""

import math
from typing import Any

from .keys import Keys

DIVISORS = "rope_freqs.weight"
_LONG = "rope_factors_long.weight"
_SHORT = "rope_factors_short.weight"


def _yarn(keys: Keys) -> dict[str, Any]:
    if keys.get("rope.scaling.yarn_ext_factor") not in (None, 1, -1):  # -1 leaves it to llama.cpp, which takes 1
        raise keys.refuse("rope.scaling.yarn_ext_factor")
    return {
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length"),
        "attention_factor": keys.get("rope.scaling.yarn_attn_factor"),
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow"),
        "truncate": keys.flag("rope.scaling.yarn_truncate", True),
    }


def _longrope(keys: Keys, rotary_dim: int) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "long_factor": keys.factors(_LONG, rotary_dim // 2),
        "short_factor": keys.factors(_SHORT, rotary_dim // 2),
        "original_max_position_embeddings": keys.count("rope.scaling.original_context_length"),
        "attention_factor": keys.positive("rope.scaling.attn_factor", 1),
    }


def rope_parameters(keys: Keys, head_dim: int, *, partial: bool = True) -> dict[str, Any]:
    """Returns the settings for heads of `head_dim`. Only if `partial` may the file rotate fewer channels than that."""
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", 10000)}
    rotary_dim = keys.count("rope.dimension_count") if keys.get("rope.dimension_count") else head_dim
    if rotary_dim > head_dim or (rotary_dim < head_dim and not partial):
        raise keys.refuse("rope.dimension_count")
    if rotary_dim < head_dim:  # the quotient is rounded up, since its product with `head_dim` will be rounded down
        rope["partial_rotary_factor"] = math.nextafter(rotary_dim / head_dim, 1)
    if isinstance(sections := keys.get("rope.dimension_sections"), list):
        rope["mrope_section"] = sections[:3]  # the file pads them to four
    if _LONG in keys.entries:
        return rope | _longrope(keys, rotary_dim)
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear")
    kind = keys.get("rope.scaling.type") or ("linear" if factor else "none")
    if kind not in ("none", "linear", "yarn"):
        raise keys.refuse("rope.scaling.type")
    if keys.get("rope.scaling.attn_factor") not in (None, 1):
        raise keys.refuse("rope.scaling.attn_factor")
    if kind != "none":
        rope |= {"rope_type": kind, "factor": factor or 1.0}
    if kind == "yarn":
        rope |= _yarn(keys)
    if DIVISORS in keys.entries:
        rope["frequency_divisors"] = keys.factors(DIVISORS, rotary_dim // 2)
    return rope
