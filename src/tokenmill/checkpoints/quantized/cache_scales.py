"""The scales with which a checkpoint was calibrated for an FP8 KV cache. A stored key is the key over its scale."""

from collections.abc import Sequence

import torch

from ..config import Config
from ..safetensors import SafeTensors
from .codes import read_scales

# Within a layer's attention: LLM Compressor's and vLLM's names, ModelOpt's, AutoFP8's, and one scale for both.
_NAMES = (
    ("k_scale", "v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
    ("kv_scale", "kv_scale"),
)


def is_for_8_bits(settings: Config) -> bool:
    """Scales for a 4-bit cache have the same names, and would clip FP8."""
    scheme = settings.values.get("kv_cache_scheme") or settings.values.get("kv_cache_quant_algo")
    return scheme.get("num_bits", 8) == 8 if isinstance(scheme, dict) else "FP4" not in str(scheme)


def _read(files: SafeTensors, name: str, heads: int) -> torch.Tensor:
    shape = files.entry(name).shape
    scales = read_scales(files, name, shape).float().flatten()
    if len(scales) not in (1, heads):
        raise files.fault(name, f"has shape {list(shape)}, but must be one scale, or one for each of {heads} KV heads")
    if not (scales >= torch.finfo().tiny).all():
        raise files.fault(name, "is not positive, or too small to divide by")
    return scales.expand(heads)


def read_cache_scales(
    files: SafeTensors, attention: str, heads: int, spellings: Sequence[tuple[str, str]] = _NAMES
) -> torch.Tensor | None:
    """Returns float32 [2, heads], for the keys and the values of the module `attention`, if it has any."""
    for names in spellings:
        if any(f"{attention}.{name}" in files for name in names):
            return torch.stack([_read(files, f"{attention}.{name}", heads) for name in names])
    return None
