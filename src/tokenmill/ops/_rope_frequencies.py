"""The frequencies of rotary position embedding, and the scalings that lengthen a context."""

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal

import torch

from ._checks import INT32_MAX, check_choice, check_count, number

_Scaled = tuple[torch.Tensor, float]  # frequencies, and the factor on cos and sin


def geometric(width: int, base: float | torch.Tensor) -> torch.Tensor:
    """Returns the unscaled frequencies, in float32 and by this order of operations, as models were trained."""
    device = base.device if isinstance(base, torch.Tensor) else "cpu"
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)


def ntk_power(width: int) -> float:
    """Multiplying the base by a factor to this power divides the slowest frequency by that factor."""
    return width / max(width - 2, 1)  # a single pair has frequency 1 whatever the base


def _blend(frequencies: torch.Tensor, factor: float, kept: torch.Tensor) -> torch.Tensor:
    return (1 - kept) * frequencies / factor + kept * frequencies


def _ramp_ends(
    width: int, base: float, original_length: int, beta_fast: float, beta_slow: float, truncate: bool
) -> tuple[float, float]:
    """Returns the pairs that make `beta_fast` and `beta_slow` turns within the original length."""
    low, high = (
        width // 2 * math.log(original_length / (2 * math.pi * turns)) / math.log(base)
        for turns in (beta_fast, beta_slow)
    )
    if truncate:
        low = math.floor(low)
        high = math.ceil(high)
    return max(low, 0), min(high, width - 1)


def _falling_ramp(width: int, start: float, span: float) -> torch.Tensor:
    return (1 - (torch.arange(width // 2, dtype=torch.float32, device="cpu") - start) / span).clamp(0, 1)


def _unscaled(width: int, base: float) -> _Scaled:
    return geometric(width, base), 1.0


def _linear(width: int, base: float, *, factor: float) -> _Scaled:
    return geometric(width, base) / factor, 1.0


def _ntk(width: int, base: float, *, factor: float) -> _Scaled:
    return geometric(width, base * factor ** ntk_power(width)), 1.0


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
    frequencies = geometric(width, base)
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
    return _blend(geometric(width, base), factor, kept), wanted / in_softmax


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
    return _blend(geometric(width, base), factor, kept), 1 + 0.1 * math.log(factor) if ext_factor else 1.0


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


def checked_base(base: Any) -> float:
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
    """Returns (frequencies, scale) for `rope_tables`: float32 [width / 2], and the factor on cos and sin.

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
    base = checked_base(base)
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
