"""What rotary position embedding turns by: frequencies, positions, and the tables of cos and sin made from both."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch

from ._checks import (
    FLOAT32,
    FLOATS,
    INDICES,
    INT32_MAX,
    check,
    check_apart,
    check_choice,
    check_count,
    check_range,
    check_writable,
    number,
    output_matrix,
)

_Scaled = tuple[torch.Tensor, float]  # frequencies, and the factor on cos and sin


def _geometric(width: int, base: float | torch.Tensor) -> torch.Tensor:
    """In float32 and in this order of operations, since those are the roundings that models were trained with."""
    device = base.device if isinstance(base, torch.Tensor) else "cpu"
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)


def _ntk_power(width: int) -> float:
    """Multiplying the base by a factor to this power divides the slowest frequency by that factor."""
    return width / max(width - 2, 1)  # a single pair has frequency 1 whatever the base


def _blend(frequencies: torch.Tensor, factor: float, kept: torch.Tensor) -> torch.Tensor:
    return (1 - kept) * frequencies / factor + kept * frequencies


def _ramp_ends(
    width: int, base: float, original_length: int, beta_fast: float, beta_slow: float, truncate: bool
) -> tuple[float, float]:
    """The pairs that make `beta_fast` and `beta_slow` turns within the original length."""
    low, high = (
        width // 2 * math.log(original_length / (2 * math.pi * turns)) / math.log(base)
        for turns in (beta_fast, beta_slow)
    )
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, width - 1)


def _falling_ramp(width: int, start: float, span: float) -> torch.Tensor:
    return (1 - (torch.arange(width // 2, dtype=torch.float32, device="cpu") - start) / span).clamp(0, 1)


def _unscaled(width: int, base: float) -> _Scaled:
    return _geometric(width, base), 1.0


def _linear(width: int, base: float, *, factor: float) -> _Scaled:
    return _geometric(width, base) / factor, 1.0


def _ntk(width: int, base: float, *, factor: float) -> _Scaled:
    return _geometric(width, base * factor ** _ntk_power(width)), 1.0


def _dynamic(width: int, base: float, *, factor: float, original_length: int, length: int) -> _Scaled:
    return _ntk(width, base, factor=1 + factor * max(length / original_length - 1, 0))


def _llama3(
    width: int,
    base: float,
    *,
    factor: float,
    original_length: int,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
) -> _Scaled:
    frequencies = _geometric(width, base)
    turns = original_length * frequencies / (2 * math.pi)
    kept = (turns - low_freq_factor) / max(high_freq_factor - low_freq_factor, 1e-30)  # Llama 4 makes them equal
    return _blend(frequencies, factor, kept.clamp(0, 1)), 1.0


def _yarn(
    width: int,
    base: float,
    *,
    factor: float,
    original_length: int,
    beta_fast: float = 32,
    beta_slow: float = 1,
    truncate: bool = True,
    mscale: float = 1,
    mscale_all_dim: float = 0,
) -> _Scaled:
    low, high = _ramp_ends(width, base, original_length, beta_fast, beta_slow, truncate)
    kept = _falling_ramp(width, low, high - low or 0.001)
    wanted, in_softmax = (1 + 0.1 * weight * math.log(max(factor, 1)) for weight in (mscale, mscale_all_dim))
    return _blend(_geometric(width, base), factor, kept), wanted / in_softmax


def _ggml_yarn(
    width: int,
    base: float,
    *,
    factor: float,
    original_length: int,
    beta_fast: float = 32,
    beta_slow: float = 1,
    ext_factor: float = 1,
) -> _Scaled:
    """Besides `ext_factor`, it differs from `_yarn` where the ramp's ends cross and where the factor is below 1."""
    low, high = _ramp_ends(width, base, original_length, beta_fast, beta_slow, truncate=True)
    kept = ext_factor * _falling_ramp(width, low, max(high - low, 0.001))
    return _blend(_geometric(width, base), factor, kept), 1 + 0.1 * math.log(factor) if ext_factor else 1.0


# A function's keywords are the options that its scaling accepts, and those without a default are required.
_SCALINGS: dict[str | None, Callable[..., _Scaled]] = {
    None: _unscaled,
    "linear": _linear,
    "ntk": _ntk,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "ggml_yarn": _ggml_yarn,
}


def _checked_base(base: Any) -> float:
    if number("base", base) <= 1:
        raise ValueError(f"base must be above 1, not {base}")
    return float(base)


def _checked_option(name: str, value: Any) -> Any:
    if name in ("original_length", "length"):
        check_count(name, value, INT32_MAX)
    elif name == "truncate":
        check_choice(name, value, (True, False))
    else:
        return number(name, value, 0, strictly=name not in ("mscale", "mscale_all_dim", "ext_factor"))
    return value


def rope_frequencies(
    width: int,
    base: float = 10000.0,
    *,
    scaling: Literal["linear", "ntk", "dynamic", "llama3", "yarn", "ggml_yarn"] | None = None,
    factor: float | None = None,
    original_length: int | None = None,
    length: int | None = None,
    low_freq_factor: float | None = None,
    high_freq_factor: float | None = None,
    beta_fast: float | None = None,
    beta_slow: float | None = None,
    truncate: bool | None = None,
    mscale: float | None = None,
    mscale_all_dim: float | None = None,
    ext_factor: float | None = None,
    device: torch.device | str = "cpu",
) -> tuple[torch.Tensor, float]:
    """(frequencies, scale) for `rope_tables`: float32 [width / 2], and the factor on cos and sin.

    Unscaled, pair i has frequency `base ** (-2i / width)`. Every `scaling` needs `factor`, by which the context grows,
    and the last four need `original_length`, the context in training. An option of another scaling is refused.
    Defaults are in parentheses.

    linear: divides every frequency by `factor`.
    ntk: multiplies the base by `factor ** (width / (width - 2))`.
    dynamic: ntk by `1 + factor * (length / original_length - 1)`, for a sequence whose `length` is past the original.
    llama3: linear for pairs that make fewer than `low_freq_factor` (1) turns within the original length, unscaled for
        those that make more than `high_freq_factor` (4), and a blend between.
    yarn: likewise with `beta_slow` (1) and `beta_fast` (32) turns; the blend follows the pair's index, between ends
        that are rounded outwards if `truncate` (true). With m(w) = `1 + 0.1 * w * ln(max(factor, 1))`, the scale is
        m(`mscale`) / m(`mscale_all_dim`), by default m(1) / m(0).
    ggml_yarn: ggml's form, with `beta_slow`, `beta_fast` and `ext_factor` (1), which multiplies the unscaled share of
        the blend. The scale is `1 + 0.1 * ln(factor)`, or 1 if `ext_factor` is 0.
    """
    check_count("width", width, INT32_MAX)
    if width % 2:
        raise ValueError(f"width must be even, not {width}")
    base = _checked_base(base)
    check_choice("scaling", scaling, list(_SCALINGS))
    options = {
        "factor": factor,
        "original_length": original_length,
        "length": length,
        "low_freq_factor": low_freq_factor,
        "high_freq_factor": high_freq_factor,
        "beta_fast": beta_fast,
        "beta_slow": beta_slow,
        "truncate": truncate,
        "mscale": mscale,
        "mscale_all_dim": mscale_all_dim,
        "ext_factor": ext_factor,
    }
    accepted = inspect.signature(_SCALINGS[scaling]).parameters
    for name, value in options.items():
        if value is not None and name not in accepted:
            raise ValueError(f"{name} does not apply when scaling is {scaling!r}")
        if value is None and name in accepted and accepted[name].default is inspect.Parameter.empty:
            raise ValueError(f"{name} is needed when scaling is {scaling!r}")
    given = {name: _checked_option(name, value) for name, value in options.items() if value is not None}
    frequencies, scale = _SCALINGS[scaling](width, base, **given)
    return frequencies.to(device), scale  # made on the CPU, so that every device gets the same bits


def _axis_of_each_pair(sections: Any, pairs: int, interleave: bool) -> list[int]:
    if not isinstance(sections, list | tuple) or any(type(size) is not int for size in sections):
        raise TypeError(f"sections must be a list or tuple of integers, not {sections!r}")
    if not sections or min(sections) < 0 or sum(sections) != pairs:
        raise ValueError(f"sections must be counts that add up to the {pairs} frequencies, not {sections}")
    if not interleave:
        return [axis for axis, size in enumerate(sections) for _ in range(size)]
    if len(sections) not in (3, 4):
        raise ValueError(f"interleave_sections needs 3 or 4 sections, not {len(sections)}")
    spare = 3 if len(sections) == 4 else 0
    return [pair % 3 if pair // 3 < sections[pair % 3] else spare for pair in range(pairs)]


def _cos_and_sin(angles: torch.Tensor) -> list[torch.Tensor]:
    if angles.device.type != "cpu":
        return [angles.cos(), angles.sin()]
    if torch.compiler.is_compiling():
        return [angles.double().cos(), angles.double().sin()]
    # NumPy keeps to one thread; torch's would hang in a forked child
    return [torch.from_numpy(wave(angles.double().numpy(force=True))) for wave in (np.cos, np.sin)]


def rope_tables(
    positions: torch.Tensor,
    frequencies: torch.Tensor,
    *,
    interleaved: bool = False,
    scale: float = 1.0,
    sections: Sequence[int] | None = None,
    interleave_sections: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Float32 (cos, sin), each [P, 2 * pairs] and times `scale`, for `positions` [P] and `frequencies` [pairs].

    Angles are float32 products, as in the training of the common models, so `frequencies` must be float32.

    Positions [B, P], frequencies [B, pairs] or both give a table for each sequence, [B, P, 2 * pairs], for the
    `tables` of `rope`.

    sections: how many pairs follow each axis of multi-axis positions, which then have a first dimension of that many
    axes. The axes take consecutive runs of pairs (Qwen2-VL). With `interleave_sections` (Qwen3-VL), pair i follows axis
    `i % 3` if `i // 3` is below that axis's count; other pairs follow the fourth axis if there is one, else the first.
    """
    check("positions", positions, INDICES)
    check("frequencies", frequencies, FLOAT32, device=positions.device)
    if frequencies.ndim not in (1, 2):
        raise ValueError(f"frequencies must have shape [pairs] or [B, pairs], not {list(frequencies.shape)}")
    scale = number("scale", scale)
    if sections is None:
        if interleave_sections:
            raise ValueError("interleave_sections does not apply without sections")
        if positions.ndim not in (1, 2):
            raise ValueError(f"positions must have shape [P] or [B, P], not {list(positions.shape)}")
        by_pair = positions[..., None]
    else:
        axes, count = _axis_of_each_pair(sections, frequencies.shape[-1], interleave_sections), len(sections)
        if positions.ndim not in (2, 3) or len(positions) != count:
            raise ValueError(f"positions must have shape [{count}, P] or [{count}, B, P], not {list(positions.shape)}")
        by_pair = positions.movedim(0, -1)[..., axes]
    if by_pair.ndim == 3 and frequencies.ndim == 2 and len(by_pair) != len(frequencies):
        raise ValueError(f"frequencies has {len(frequencies)} sequences, but positions has {len(by_pair)}")

    angles = by_pair.float() * frequencies.detach().unsqueeze(-2)
    halves = [(wave * scale).float() for wave in _cos_and_sin(angles)]
    cos, sin = (half.repeat_interleave(2, -1) if interleaved else half.tile(2) for half in halves)
    return cos, sin


def update_rope_tables(
    cos: torch.Tensor,
    sin: torch.Tensor,
    alphas: torch.Tensor,
    lengths: torch.Tensor,
    *,
    original_length: int,
    base: float = 10000.0,
    interleaved: bool = False,
) -> None:
    """Dynamic NTK in steps: rewrites in place the tables, and `alphas`, of the sequences whose factor has changed.

    A sequence's NTK factor, alpha, is 1 while its length is at most `original_length`, 3 up to twice that, 7 up to four
    times, and so on.

    cos, sin: floats [B, P, R], for positions 0 to P - 1. They may be the two halves of one [B, P, 2 * R].
    alphas: float32 [B], the factor that each table holds. 0 marks a table that is yet to be filled.
    lengths: [B].
    """
    check("cos", cos, FLOATS, (None, None, None))
    (batch, size, width), device = cos.shape, cos.device
    if width == 0 or width % 2:
        raise ValueError(f"cos has {width} columns; it needs a positive even number")
    check("sin", sin, FLOATS, cos.shape, device)
    check("alphas", alphas, FLOAT32, (batch,), device)
    check("lengths", lengths, INDICES, (batch,), device)
    check_count("original_length", original_length, INT32_MAX)
    base = _checked_base(base)
    check_writable("cos", cos)
    check_writable("sin", sin)
    check_writable("alphas", alphas, any_strides=True)
    check_apart("cos", output_matrix("cos", cos), sin=output_matrix("sin", sin))
    check_apart("alphas", alphas, cos=cos, sin=sin)

    # An exponent counts the doublings exactly, where a rounded logarithm could miss a length just past a step.
    doublings = torch.frexp(((lengths.clamp(min=1) - 1) // original_length).double()).exponent
    wanted = (2 ** (doublings.double() + 1) - 1).float()
    stale = wanted != alphas
    if torch.compiler.is_compiling():  # no shape in a graph may depend on values, so every table is worked out
        chosen = torch.arange(batch, device=device)
    else:
        check_range("lengths", lengths, 0, INT32_MAX)
        chosen = stale.nonzero()[:, 0]
    bases = (base * wanted[chosen, None].double() ** _ntk_power(width)).float()
    fresh = rope_tables(torch.arange(size, device=device), _geometric(width, bases), interleaved=interleaved)
    for table, new in zip((cos, sin), fresh, strict=True):
        table[chosen] = torch.where(stale[chosen, None, None], new.to(table.dtype), table[chosen])
    alphas.copy_(wanted)


def _segment_positions(name: str, segment: Any) -> torch.Tensor:
    if type(segment) is int:
        if segment < 0:
            raise ValueError(f"{name} must be at least 0, not {segment}")
        return torch.arange(segment, device="cpu").expand(3, -1)
    if not isinstance(segment, list | tuple) or len(segment) not in (3, 4):
        raise TypeError(f"{name} must be an integer, (t, h, w) or (t, h, w, time step), not {segment!r}")
    for extent in segment[:3]:
        check_count(f"an extent of {name}", extent, INT32_MAX)
    time_step = number(f"the time step of {name}", segment[3], 0) if len(segment) == 4 else 1
    frames, rows, columns = (torch.arange(extent, device="cpu") for extent in segment[:3])
    return torch.cartesian_prod((frames.float() * time_step).long(), rows, columns).T


def multimodal_positions(
    segments: Sequence[int | tuple[int, int, int] | tuple[int, int, int, float]], *, device: torch.device | str = "cpu"
) -> torch.Tensor:
    """Int64 [3, tokens]: the (t, h, w) positions of a sequence, for `rope_tables` with `sections`.

    A segment is a number of text tokens, whose three positions are equal, or the (t, h, w) grid of the tokens of an
    image or a video, after its patches are merged. A fourth number spaces the frames: frame f is at time
    `floor(f * time step)`. Each segment starts one past the largest position before it, as does generated text.
    """
    if not isinstance(segments, list | tuple):
        raise TypeError(f"segments must be a list or tuple, not {type(segments).__name__}")
    parts, start = [torch.empty(3, 0, dtype=torch.int64, device="cpu")], 0
    for index, segment in enumerate(segments):
        part = start + _segment_positions(f"segments[{index}]", segment)
        if part.numel():
            parts.append(part)
            start = int(part.max()) + 1
    return torch.cat(parts, 1).to(device)
