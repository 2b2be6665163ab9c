"""The depthwise causal convolution (causal conv1d). A program takes some channels of one sequence."""

import torch
import triton
import triton.language as tl

from .activation import activated
from .runtime import View, launch, load, next_power_of_two, plans_to_run, store, view
from .sequences import Carry, carry_of, load_state, span_of, store_state

_CHANNELS = 64
_TOKENS = 32


@triton.jit
def _inputs(
    x: View, carry: Carry, first: tl.tensor, tokens: tl.tensor, channels: tl.tensor, mask: tl.tensor, TAPS: tl.constexpr
) -> tl.tensor:
    """Loads inputs at `tokens`, which count from the sequence's first. Those before it come from the state."""
    sequence = tl.program_id(0)
    earlier = load_state(carry, sequence, (tokens + TAPS - 1, channels), mask & (tokens < 0))
    return earlier + load(x, (sequence, first + tokens, channels), mask & (tokens >= 0))


@triton.jit
def _causal_conv(
    x: View,
    weight: View,
    bias: View | None,
    width: tl.tensor,
    carry: Carry,
    out: View,
    ACTIVATION: tl.constexpr,
    TAPS: tl.constexpr,
    KEPT: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    first, length = span_of(carry, sequence)
    col_mask = channels < width
    kept = tl.arange(0, KEPT)[:, None]
    state = _inputs(x, carry, first, length - (TAPS - 1) + kept, channels, col_mask & (kept < TAPS - 1), TAPS)
    blocks = tl.cdiv(length, TOKENS)
    for block in range(blocks):  # from the last token back, since the output may replace the input
        tokens = (blocks - 1 - block) * TOKENS + tl.arange(0, TOKENS)[:, None]
        y = tl.zeros((TOKENS, CHANNELS), tl.float32)
        mask = col_mask & (tokens < length)
        for tap in tl.static_range(TAPS):
            inputs = _inputs(x, carry, first, tokens - (TAPS - 1) + tap, channels, mask, TAPS)
            y += inputs * load(weight, (channels, tap), col_mask)
        if bias is not None:
            y += load(bias, (channels,), col_mask)
        tl.debug_barrier()
        store(out, (sequence, first + tokens, channels), activated(y, ACTIVATION), mask)
    tl.debug_barrier()  # the new state may replace the old
    store_state(carry, sequence, (kept, channels), state, col_mask & (kept < TAPS - 1))


def causal_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    starts: torch.Tensor | None,
    slots: torch.Tensor | None,
    fresh: torch.Tensor | None,
    state: torch.Tensor | None,
    state_out: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    width, taps = weight.shape
    sequences, carry = carry_of(out, starts, slots, fresh, state, state_out)
    tensors = view(x, 3), view(weight), view(bias), width, carry, view(out, 3)
    decode, prefill = (1, 4 * _CHANNELS), (_TOKENS, _CHANNELS)
    for tokens, channels in plans_to_run(decode if x.numel() <= sequences * width else prefill, [decode, prefill]):
        constants = activation or "", taps, next_power_of_two(taps - 1), tokens, channels
        launch(_causal_conv, (sequences, -(-width // channels)), *tensors, *constants, stages=1)
