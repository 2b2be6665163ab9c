"""Choosing each token's experts, and sorting the choices."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops.internal import FLOAT32, FLOATS, INDICES, check, check_choice, check_rows, guarded
from ._arguments import check_integer, check_output, deliver, refuse, renaming_errors


@guarded
def moe_cast_gating(input: Tensor, weight: Tensor) -> Tensor:
    """Returns the router's float32 logits [..., E], for `input` [..., C] and float32 `weight` [E, C]."""
    check("weight", weight, FLOAT32)
    with renaming_errors(x="input"):
        return ops.linear(input, weight, dtype=torch.float32)


def _route(
    input: Tensor, topk: int, groups: tuple[int, int], outputs: tuple[Tensor | None, Tensor | None], **options: Any
) -> tuple[Tensor, Tensor]:
    """`groups` is (how many there are, how many are chosen from), and `outputs` is (weights, experts)."""
    check_integer("num_expert_group", groups[0], -(2**31))
    if groups[0] > 1:
        refuse("with groups of experts", mask=options.get("mask"))
        options |= {"groups": groups[0], "best_groups": groups[1]}
    names = {"groups": "num_expert_group", "best_groups": "topk_group", "scale": "route_scale", "bias": "score_bias"}
    with renaming_errors(top_k="topk", **names):
        weights, experts = ops.route(input.reshape(-1, input.shape[-1]), topk, **options)
    shape = *input.shape[:-1], topk
    check_output("reduce_weight", outputs[0], shape, input.device, FLOAT32)
    check_output("expert_id", outputs[1], shape, input.device, INDICES)
    return deliver(weights.view(shape), outputs[0]), deliver(experts.view(shape), outputs[1])


@guarded
def moe_softmax_topk(
    input: Tensor,
    topk: int,
    normalize: bool = False,
    num_expert_group: int = -1,
    topk_group: int = 0,
    mask: Tensor | None = None,
    normed_by: str = "topk_logit",
    route_scale: float = 1.0,
    reduce_weight: Tensor | None = None,
    expert_id: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (float32 weights, int32 experts), each [..., topk] and best first, from softmax(input) * mask.

    With more than one group of experts, only the `topk_group` groups with the highest maxima are chosen from. The
    weights are multiplied by `route_scale` last. The results overwrite a given `reduce_weight` and `expert_id`.
    """
    check_rows("input", input)
    check_choice("normed_by", normed_by, ("topk_logit", "softmax_logit"))
    options: dict[str, Any] = {"scale": route_scale}
    if normalize:
        options["normalize"] = "chosen" if normed_by == "topk_logit" else "all"
    if mask is not None:
        check("mask", mask, FLOATS, (*[1] * (input.ndim - 2), *input.shape[-2:]), input.device)
        options["mask"] = mask.expand(input.shape).reshape(-1, input.shape[-1])
    return _route(input, topk, (num_expert_group, topk_group), (reduce_weight, expert_id), **options)


@guarded
def moe_sigmoid_topk(
    input: Tensor,
    topk: int,
    normalize: bool = False,
    num_expert_group: int = -1,
    topk_group: int = 0,
    route_scale: float = 1.0,
    score_bias: Tensor | None = None,
    reduce_weight: Tensor | None = None,
    expert_id: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Does what `moe_softmax_topk` does with sigmoid(input), as DeepSeek-V3 routes.

    `score_bias` [E] changes only the ranking. With it, a group ranks as its two best experts together.
    """
    check_rows("input", input)
    options = {"scoring": "sigmoid", "bias": score_bias, "normalize": "chosen" if normalize else None}
    return _route(input, topk, (num_expert_group, topk_group), (reduce_weight, expert_id), scale=route_scale, **options)


@guarded
def moe_gen_idx(expert_id: Tensor, expert_num: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sorts the choices `expert_id` [T, k] by expert.

    Returns each sorted row's token [T * k], each choice's sorted row [T * k], the counts [E] and their sums [E + 1].
    """
    with renaming_errors(experts="expert_id", count="expert_num"):
        tokens, rows, offsets = ops.sort_by_expert(expert_id, expert_num)
    return tokens, rows.flatten(), offsets.diff(), offsets
