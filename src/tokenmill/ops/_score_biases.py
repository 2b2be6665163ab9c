"""What is added to attention scores: ALiBi's slopes and the causal mask."""

import math

import torch

from ._checks import FLOATS, INDICES, INT32_MAX, check, check_choice, check_count, check_range, number


def alibi_slopes(
    heads: int,
    *,
    first: int = 0,
    count: int | None = None,
    max_bias: float = 8.0,
    lengths: torch.Tensor | None = None,
    original_length: int | None = None,
    device: torch.device | str | None = None,
) -> torch.Tensor:
    """Returns float32 ALiBi slopes for `count` of a model's `heads`, from `first` on; by default, for all the rest.

    With P the largest power of two that is at most `heads`, head h < P has slope `2 ** (-max_bias * (h + 1) / P)`. The
    others fall between those, at `2 ** (-max_bias * (h - P + 1/2) / P)`.

    `lengths` [B] and `original_length` give the dynamic form, [B, count] on the device of `lengths`: in a sequence that
    is a > 1 times the original length, the slopes of heads h < P are divided by `a ** (h / (heads - 1))`.
    """
    check_count("heads", heads, INT32_MAX)
    check_count("first", first, heads - 1, least=0)
    count = heads - first if count is None else count
    check_count("count", count, heads - first)
    max_bias = number("max_bias", max_bias, 0)
    if (lengths is None) != (original_length is None):
        raise ValueError("give both lengths and original_length, or neither")

    power = 1 << (heads.bit_length() - 1)
    chosen = range(first, first + count)
    slopes = [2 ** (-max_bias * (head + 1 if head < power else head - power + 0.5) / power) for head in chosen]
    if lengths is None or original_length is None:
        return torch.tensor(slopes, dtype=torch.float32, device=device)

    check("lengths", lengths, INDICES, (None,))
    check_count("original_length", original_length, INT32_MAX)
    if device is not None:
        raise ValueError("device does not apply with lengths, whose device the result takes")
    if not torch.compiler.is_compiling():
        check_range("lengths", lengths, 0, INT32_MAX)
    exponents = [head / max(heads - 1, 1) if head < power else 0.0 for head in chosen]
    stretch = (lengths.float()[:, None] / original_length).clamp(min=1)
    return stretch.new_tensor(slopes) / stretch ** stretch.new_tensor(exponents)


def causal_mask(
    lengths: torch.Tensor, size: int, *, dtype: torch.dtype = torch.float32, fill: float = -10000.0
) -> torch.Tensor:
    """Returns an additive mask [B, size, size] for sequences of `lengths` [B] that are padded on the right to `size`.

    Entry [b, i, j] is 0 if `j <= i < lengths[b]`, and otherwise `fill`. So a row of padding holds only `fill`, which
    may be -inf, but a softmax of such a row is then NaN.
    """
    check("lengths", lengths, INDICES, (None,))
    check_count("size", size, INT32_MAX)
    check_choice("dtype", dtype, FLOATS)
    if not (isinstance(fill, float) and fill == -math.inf) and abs(number("fill", fill)) > torch.finfo(dtype).max:
        raise ValueError(f"fill is outside the range of {dtype}: {fill}")
    if not torch.compiler.is_compiling():
        check_range("lengths", lengths, 0, size)
    keys = torch.arange(size, device=lengths.device)
    queries = keys[:, None]
    visible = (keys <= queries) & (queries < lengths[:, None, None])
    return torch.full_like(visible, fill, dtype=dtype).masked_fill_(visible, 0)
