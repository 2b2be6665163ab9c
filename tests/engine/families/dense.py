"""SmolLM3, OLMo, Phi, Gemma 4 and Muse Glimmer."""

FAMILIES = {
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 21, "pad_token_id": None},
}
