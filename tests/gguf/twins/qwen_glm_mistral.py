"""Qwen3.5, Qwen3-Next and Qwen3-VL, GLM-4.5 and 4.7-Flash, and Mistral 3 and 4. Those with an MTP head keep it."""

import json

from ...engine.families import write_wrapper
from ...engine.families.qwen_glm_mistral import FAMILIES, store_inputs_first
from ...engine.test_mtp import write_with_head
from ...engine.tiny import edit_json
from ..twin import QUANTIZABLE, Twin

_Q8_0 = ("--outtype", "q8_0")
_FEW_EXPERTS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
_SHORT = {"num_hidden_layers": 2}  # a recurrent layer, and one with attention
_WIDE_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": 32}


def _with_head(folder, family, **changes):
    write_with_head(folder, family, trained=False, **changes)


def _flash(folder, family, **changes):
    """transformers does not save this key of the published config, which the converter reads."""
    _with_head(folder, family, **changes)
    edit_json(folder / "config.json", first_k_dense_replace=1)


def _qwen3_vl(folder, family):
    write_wrapper(folder, family, original=False)
    store_inputs_first(folder)


def _mistral4(folder, family):
    """The file does not hold beta, so it must be the published one."""
    write_wrapper(folder, family)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    text["rope_parameters"]["llama_4_scaling_beta"] = 0.1
    edit_json(folder / "config.json", text_config=text)


TWINS = {
    "qwen35-q8_0": Twin("qwen3_5_text", QUANTIZABLE | _SHORT | _WIDE_HEADS, _Q8_0, write=_with_head),
    "qwen35moe": Twin("qwen3_5_moe_text", _SHORT | {"num_experts": 3}, write=_with_head),
    "qwen3next": Twin("qwen3_next", _SHORT | {"num_experts": 3}, write=_with_head),
    "qwen3vl": Twin("qwen3_vl_text", write=_qwen3_vl, exhaustive=True),
    "qwen3vlmoe": Twin("qwen3_vl_moe_text", write=_qwen3_vl, exhaustive=True),
    "glm4moe": Twin("glm4_moe", _FEW_EXPERTS, write=_with_head),
    "glm-flash": Twin("glm4_moe_lite", _FEW_EXPERTS, write=_flash),
    "ministral3": Twin("ministral3", FAMILIES["ministral3"] | {"sliding_window": None}),
    "mistral4": Twin("mistral4", write=_mistral4),
}
