"""SmolLM3, OLMo, Phi, Gemma 4 and Muse Glimmer."""

from ...engine.families import FAMILIES, write_family
from ...engine.families.dense import as_published
from ..twin import QUANTIZABLE, Twin

_PHI = {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": None, "sliding_window": 21}
_Q8_0 = ("--outtype", "q8_0")


def _published(folder, family, **settings):
    return as_published(write_family(folder, family, **settings))


TWINS = {
    "smollm3": Twin("smollm3", {"num_hidden_layers": 4, "pad_token_id": None}),
    "olmo2": Twin("olmo2", exhaustive=True),
    "olmo3": Twin("olmo3", FAMILIES["olmo3"]),
    "phi3": Twin("phi3", FAMILIES["phi3"]),
    "phi3-q8_0": Twin("phi3", QUANTIZABLE | _PHI, _Q8_0, exhaustive=True),
    "gemma4": Twin("gemma4_text", write=_published),
    "gemma4-q8_0": Twin("gemma4_text", QUANTIZABLE, ("--fuse-qkv", *_Q8_0), write=_published, exhaustive=True),
    "gemma4-experts": Twin("gemma4_text:experts", write=write_family),
    "muse-glimmer": Twin("muse_glimmer_text", {"post_norm_eps": 1e-8}, write=write_family),
}
