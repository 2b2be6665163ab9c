"""RoPE, alone and fused with a decode step's write to the KV cache."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...formats import Cache
from ...ops.internal import FLOATS, INDICES, check, check_range, check_writable, guarded, number
from ._arguments import refuse, renaming_errors, token_view
from ._layouts import cache_rows, cache_slots, coded_cache
from ._lengths import check_bound, check_fits, indices, lengths_of, tokens_of


@guarded
def apply_rotary(
    input: Tensor,
    sin_cache: Tensor,
    cos_cache: Tensor,
    position_ids: Tensor | None,
    cu_seqlens: Tensor | None,
    interleaved: bool,
    discrete: bool,
    dynamic_ntk: bool,
    max_seqlen: int,
) -> Tensor:
    """Rotates the first R channels of `input`, [B, S, H, D] or packed [T, H, D], in place, and returns it.

    The tables are [P, R], or [B, P, R] with `dynamic_ntk`. `position_ids` holds each token's position if `discrete`,
    else each sequence's first.
    """
    check("input", input, FLOATS, (None,) * (4 if cu_seqlens is None else 3))
    check_writable("input", input)
    device = input.device
    if cu_seqlens is None:
        lengths = torch.full(input.shape[:1], input.shape[1], device=device)
    else:
        lengths = lengths_of("cu_seqlens", cu_seqlens, len(input), device)
    check_bound("max_seqlen", max_seqlen, lengths)
    check("cos_cache", cos_cache, FLOATS, (len(lengths), None, None) if dynamic_ntk else (None, None), device)
    sequence, positions = tokens_of(lengths)
    if discrete:
        by_sequence = cu_seqlens is None and getattr(position_ids, "ndim", 1) == 2
        check("position_ids", position_ids, INDICES, input.shape[:2] if by_sequence else positions.shape, device)
        positions = position_ids.flatten()  # type: ignore[union-attr]
    elif position_ids is not None:
        positions += indices("position_ids", position_ids, len(lengths), device)[sequence]
    check_range("position_ids", positions, 0, cos_cache.shape[-2] - 1)

    tokens = token_view(input, 2)
    runs = input.unbind() if tokens is None else [tokens]  # sequences that are unevenly spaced go one by one
    with renaming_errors(x="input", cos="cos_cache", sin="sin_cache"):
        for index, x in enumerate(runs):
            own = slice(index * len(x), (index + 1) * len(x))
            tables = sequence[own] if dynamic_ntk else None
            ops.rope(x, cos_cache, sin_cache, positions[own], interleaved=interleaved, tables=tables)
    return input


def _step_slots(part: str, cache: Cache, batch: int, slots: Any, ids: Tensor | None, offsets: Any) -> Tensor:
    """Returns the slot of each sequence's new token in the "hp" or "lp" cache."""
    pages, _, length, _ = cache.shape
    device = cache.device
    if slots is not None:
        refuse(f"with slot_mapping_{part}", **{f"cache_bs_id_{part}": ids, f"cache_seq_offsets_{part}": offsets})
        return cache_slots(f"slot_mapping_{part}", slots, batch, cache, device)
    rows = cache_rows(f"cache_bs_id_{part}", ids, batch, pages, device)
    positions = indices(f"cache_seq_offsets_{part}", offsets, batch, device)
    kept = (rows >= 0) & (positions >= 0)
    check_fits(f"cache_seq_offsets_{part}", positions[kept] + 1, f"k_cache_{part}", length)
    return torch.where(kept, rows * length + positions, -1)


@guarded
def fused_rope(
    qkv: Tensor,
    k_cache_hp: Tensor,
    v_cache_hp: Tensor,
    sin_cache: Tensor,
    cos_cache: Tensor,
    position_id: Tensor,
    gamma: Tensor,
    beta: Tensor,
    k_cache_lp: Tensor | None = None,
    v_cache_lp: Tensor | None = None,
    cache_bs_id_hp: Tensor | None = None,
    cache_seq_offsets_hp: Tensor | None = None,
    cache_bs_id_lp: Tensor | None = None,
    cache_seq_offsets_lp: Tensor | None = None,
    k_scale_hp: Tensor | None = None,
    v_scale_hp: Tensor | None = None,
    k_scale_lp: Tensor | None = None,
    v_scale_lp: Tensor | None = None,
    slot_mapping_hp: Tensor | None = None,
    slot_mapping_lp: Tensor | None = None,
    eps: float = 1e-5,
) -> None:
    """Rotates q in `qkv` [B, 1, Hq + 2 Hkv, D] in place, and caches v and the layer norm of the rotated k.

    The hp caches hold floats, or int8 with scales [Hkv, D]. The lp caches hold int4, and their scales are written.
    """
    check("qkv", qkv, FLOATS, (None, 1, None, None))
    batch, _, heads, head_dim = qkv.shape
    device = qkv.device
    keys: Cache = k_cache_hp
    values: Cache = v_cache_hp
    if k_scale_hp is None and v_scale_hp is None:
        check("k_cache_hp", k_cache_hp, (qkv.dtype,), (None, None, None, head_dim), device)
        check("v_cache_hp", v_cache_hp, (qkv.dtype,), k_cache_hp.shape, device)
    else:
        keys = coded_cache("k_cache_hp", k_cache_hp, "k_scale_hp", k_scale_hp, "channel")
        values = coded_cache("v_cache_hp", v_cache_hp, "v_scale_hp", v_scale_hp, "channel")
    kv_heads = keys.shape[1]
    if heads <= 2 * kv_heads:
        raise ValueError(f"qkv has {heads} heads, which leaves none for q beside twice the {kv_heads} of k_cache_hp")
    slots = _step_slots("hp", keys, batch, slot_mapping_hp, cache_bs_id_hp, cache_seq_offsets_hp)

    also = None
    if k_cache_lp is None and v_cache_lp is None:
        refuse("without the lp caches", k_scale_lp=k_scale_lp, v_scale_lp=v_scale_lp, slot_mapping_lp=slot_mapping_lp)
        refuse("without the lp caches", cache_bs_id_lp=cache_bs_id_lp, cache_seq_offsets_lp=cache_seq_offsets_lp)
    elif k_scale_hp is None:
        raise ValueError("k_cache_lp and v_cache_lp need k_scale_hp and v_scale_hp")
    else:
        low_keys = coded_cache("k_cache_lp", k_cache_lp, "k_scale_lp", k_scale_lp, "group", "token", nibbles=-1)
        low_values = coded_cache("v_cache_lp", v_cache_lp, "v_scale_lp", v_scale_lp, "group", "token", nibbles=-2)
        if low_keys.shape[1::2] != (kv_heads, head_dim) or low_values.shape != low_keys.shape:
            raise ValueError(
                f"k_cache_lp and v_cache_lp must hold the same tokens, as {kv_heads} heads of {head_dim} int4"
            )
        low_slots = _step_slots("lp", low_keys, batch, slot_mapping_lp, cache_bs_id_lp, cache_seq_offsets_lp)
        also = low_keys, low_values, low_slots

    check("cos_cache", cos_cache, FLOATS, (None, head_dim), device)
    check("gamma", gamma, FLOATS, (head_dim,), device)
    check("beta", beta, FLOATS, (head_dim,), device)
    norm = ops.Norm(gamma, beta, number("eps", eps, 0), centered=True)
    q, k, v = qkv[:, 0].split([heads - 2 * kv_heads, kv_heads, kv_heads], 1)
    with renaming_errors(
        q="qkv",
        slots="the cache positions",
        cos="cos_cache",
        sin="sin_cache",
        positions="position_id",
        k_cache="k_cache_hp",
        v_cache="v_cache_hp",
    ):
        ops.rope_write_kv(
            q, k, v, cos_cache, sin_cache, position_id, keys, values, slots, k_norm=norm, norm_last=True, also=also
        )
