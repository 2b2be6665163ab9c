"""What `quant` does to each matrix of a model: which format it gets, and which of its inputs count most.

A K-quant names a mix of formats, as llama.cpp's Q4_K_M does. Loading and `tokenmill quantize` both follow these rules.
"""

import functools
import re

import torch

from ..formats import QUANTIZATIONS

# Values and down projections, under transformers' names and under GGUF's. Their errors cost most for their size.
_SENSITIVE = re.compile(
    r"\.(v_proj|qkv_proj|in_proj_qkv|kv_a_proj_with_mqa|down_proj|w2|output_linear|attn_v|attn_qkv|ffn_down\w*)"
    r"(\.weight)?$"
)
_ODD_LAYER = re.compile(r"(layers|blk)\.\d*[13579]\.")
_GUIDES = {"q_proj": "v_proj", "k_proj": "v_proj", "gate_proj": "up_proj"}
_SAMPLED_ROWS = 2048
_ROWS_AT_ONCE = 32
_MOST_IMPORTANCE = 1000.0  # over a median column's, so that a column of zeros does not decide alone


def is_k_quant(quant: str | None) -> bool:
    return quant in QUANTIZATIONS and bool(QUANTIZATIONS[quant].block)


def projection_quant(quant: str | None, name: str) -> str | None:
    """Returns the format of the projection `name`.

    Q4_K_M and Q5_K_M give Q6_K to half of the sensitive matrices. At 4 bits, the same bytes do more as Q5_K for all.
    """
    if quant == "q4_k" and _SENSITIVE.search(name):
        return "q5_k"
    if quant == "q5_k" and _SENSITIVE.search(name) and _ODD_LAYER.search(name):
        return "q6_k"
    return quant


def head_quant(quant: str | None) -> str | None:
    """Returns the format of the head, and of an embedding that is tied to it. Its errors go straight to the logits."""
    return "q6_k" if is_k_quant(quant) else quant and "q8_0"


def embedding_quant(quant: str | None) -> str | None:
    """Returns the format of a table that is only looked up."""
    return quant if is_k_quant(quant) else head_quant(quant)


def guide_of(name: str) -> str:
    """Returns the matrix whose columns best show the inputs of the matrix `name`, if the layer has it.

    That is the value projection for queries and keys, and up for a gate. A routed expert's matrices go by their own.
    """
    owner, _, module = name.removesuffix(".weight").rpartition(".")
    return f"{owner}.{_GUIDES[module]}.weight" if module in _GUIDES and ".experts." not in name else name


def importance_of(guide: torch.Tensor) -> torch.Tensor:
    """Estimates, without any text, how much an error costs in each column of `guide` [rows, width].

    Training leaves small weights where inputs are large, so a column counts by the inverse square of its variance. A
    column of large weights counts by its variance, since those are seldom large without need. All steps are
    elementwise, so the result does not depend on the device or the threads.
    """
    sums = torch.zeros(_ROWS_AT_ONCE, guide.shape[1], device=guide.device)
    for rows in guide[:: -(-len(guide) // _SAMPLED_ROWS)].split(_ROWS_AT_ONCE):
        sums[: len(rows)] += rows.float().square()
    variances = functools.reduce(torch.add, sums)
    median = variances.sort().values[len(variances) // 2]
    quietness = median / variances
    return torch.maximum(variances / median, quietness * quietness).nan_to_num(1).clamp(max=_MOST_IMPORTANCE)
