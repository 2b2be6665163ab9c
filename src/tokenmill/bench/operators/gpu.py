"""The benchmarks that run on a GPU, at sizes that fill one and do not fit its cache."""

from collections.abc import Sequence

_DECODES = [(8, 131072, 4, 128), (512, 4096, 4, 128)]  # each KV head counts as a sequence
_PRODUCTS = [(1, 8192, 28672), (4096, 4096, 14336)]

SHAPES: dict[str, Sequence[tuple[int, ...]]] = {
    "gated_unit": [(16384, 14336)],
    "layer_norm": [(32768, 8192)],
    "rms_norm": [(32768, 4096)],
    "quantize_rows": [(32768, 8192)],
    "hadamard": [(65536, 3584, 128)],
    "rope": [(32768, 32, 128, 128)],
    "attention": [(2048, 2048, 32, 128), (16384, 16384, 32, 128)],
    **{f"decode_{kind}": _DECODES for kind in ("float", "int8", "int4", "mixed")},
    "mla_attention": [(64, 1, 16384, 16, 512), (64, 1, 16384, 128, 512)],
    "merge_attention": [(32768, 32, 128)],
    **dict.fromkeys(("linear_q8_0", "linear_q4_0", "linear_weight_only"), _PRODUCTS),
    "linear_smoothquant": [(32, 8192, 28672), (4096, 4096, 14336)],  # torch's int8 product needs over 16 rows
    "route": [(32768, 160, 6, 8)],
    "combine_experts": [(8192, 8192)],
    "fused_moe": [(72, 8192, 1024, 32, 5), (4096, 8192, 1024, 32, 5)],
    "causal_conv": [(16, 2048, 8192)],
    "gated_delta_rule": [(256, 1, 32, 128), (1, 2048, 32, 128)],
}
