"""What `quant` does to each matrix of a model: which format it gets, and which of its inputs count most.

A K-quant names a mix of formats, as llama.cpp's Q4_K_M does. Loading and `tokenmill quantize` both follow these rules.
"""

import functools
import re
from collections.abc import Mapping

import torch

from ..checkpoints import Tensors
from ..formats import QUANTIZATIONS

# Values and down projections, under transformers' names and under GGUF's. Their errors cost most for their size.
_SENSITIVE = re.compile(
    r"\.(v_proj|qkv_proj|in_proj_qkv|kv_a_proj_with_mqa|c_attn|query_key_value|Wqkv|attn_v|attn_qkv"
    r"|down_proj|(?<!mlp\.)w2|mlp\.c_proj|dense_4h_to_h|output_linear|ffn_down\w*)(\.weight)?$"
)
_ODD_LAYER = re.compile(r"(layers|blk|blocks|\.h)\.\d*[13579]\.")
_FEEDERS = {"gate_proj": 1, "up_proj": 1, "gate_up_proj": 2}  # of a down projection, and the matrices in each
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


def _variances(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each column's sum of squares, and their median. Elementwise steps give the same bits on any threads."""
    squares = (rows.float().square() for rows in matrix.split(_ROWS_AT_ONCE))
    sums = next(squares)
    for more in squares:
        sums[: len(more)] += more
    variances = functools.reduce(torch.add, sums)
    return variances, variances.sort().values[len(variances) // 2]


def sampled_rows(count: int) -> slice:
    """Returns the rows that `importance_of` looks at, in a matrix that has so many."""
    return slice(None, None, -(-count // _SAMPLED_ROWS))


def importance_of(matrix: torch.Tensor) -> torch.Tensor:
    """Estimates, without any text, how much an error costs in each column of `matrix` [rows, width].

    Training leaves small weights where inputs are large, so a column counts by the inverse square of its variance. A
    column of large weights counts by its variance.
    """
    variances, median = _variances(matrix[sampled_rows(len(matrix))])
    quietness = median / variances
    return torch.maximum(variances / median, quietness * quietness).nan_to_num(1).clamp(max=_MOST_IMPORTANCE)


def importance_in_layer(name: str, matrix: torch.Tensor, tensors: Tensors, merged: Mapping[str, int]) -> torch.Tensor:
    """Does what `importance_of` does for the whole dense projection `name`, but also looks at its neighbours.

    The columns of values show the inputs best for queries and keys too, and those of up for the gate. The few massive
    inputs of a down projection come from long rows of gate and up. `merged` has the heights of the matrices that are
    computed together with this one.
    """
    owner, _, module = name.removesuffix(".weight").rpartition(".")
    rows, width = matrix.shape
    if module in ("q_proj", "k_proj") and (values := f"{owner}.v_proj.weight") in merged:
        return importance_of(tensors.read(values, (merged[values], width)))
    if module == "gate_proj" and (up := f"{owner}.up_proj.weight") in tensors:
        return importance_of(tensors.read(up, (rows, width)))
    gain = torch.ones(width)
    for feeder, count in _FEEDERS.items():
        if module == "down_proj" and f"{owner}.{feeder}.weight" in tensors:
            for part in tensors.read(f"{owner}.{feeder}.weight", (count * width, rows)).chunk(count):
                gain *= torch.div(*_variances(part.T))
    return torch.maximum(importance_of(matrix), gain.nan_to_num(1).clamp(max=_MOST_IMPORTANCE))
