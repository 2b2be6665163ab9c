"""gpt-oss."""

_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "truncate": False}

FAMILIES = {
    "gpt_oss": {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "sliding_window": 21,
        "rope_parameters": _YARN | {"rope_theta": 1e4},
    },
}
