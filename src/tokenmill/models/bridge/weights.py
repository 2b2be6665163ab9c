"""Makes a transformers model from a checkpoint's tensors, in the types that they are stored in."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import logging

from ...checkpoints import Tensors

_FLOATS = ("F32", "F16", "BF16")


def _views(folder: Path, tensors: Tensors) -> dict[str, torch.Tensor]:
    """We read the files, so transformers has no occasion to open a pickle. Only their headers are read so far."""
    wanted, views = set(tensors.unread()), {}
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as opened:
            for name in wanted.intersection(opened.keys()):
                if (header := opened.get_slice(name)).get_dtype() in _FLOATS:
                    views[name] = tensors.read(name, header.get_shape())
    return views


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The engine has its own progress line, and its own words for missing and unused tensors."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _recompute_constants(model: Any) -> None:
    """Buffers that no file holds, such as Gemma's embedding scale, were rounded to the type of the weights."""
    with torch.device("meta"):
        twin = type(model)(model.config)
    names = [name for name, _ in twin.named_non_persistent_buffers(remove_duplicate=False)]
    rounded = [name for name in names if model.get_buffer(name).dtype in (torch.float16, torch.bfloat16)]
    for name in names:
        _set_buffer(twin, name, model.get_buffer(name).to(twin.get_buffer(name).dtype, copy=True))
    twin.initialize_weights()
    for name in rounded:
        _set_buffer(model, name, twin.get_buffer(name))


def _set_buffer(model: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value)


def build(model_class: Any, config: Any, folder: Path, tensors: Tensors) -> tuple[Any, dict[str, Any]]:
    """The model, whose weights may be views of the files, and transformers' report on them for `check`."""
    views = _views(folder, tensors)
    stored_types = {x.dtype for x in views.values()}
    dtype = stored_types.pop() if len(stored_types) == 1 else torch.float32
    with _quiet():
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=views,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if dtype != torch.float32:
        _recompute_constants(model)
    return model.requires_grad_(False), report


def check(report: dict[str, Any], folder: Path) -> None:
    """transformers fills what it cannot load with random numbers."""
    if report["missing_keys"]:
        raise ValueError(f"{folder} lacks the tensor {min(report['missing_keys'])}")
    if report["mismatched_keys"]:
        name, stored, implied = min(report["mismatched_keys"])
        raise ValueError(f"{name} has shape {list(stored)}, but config.json implies {list(implied)}")
    if unused := report["unexpected_keys"]:
        message = f"the model in config.json does not use {len(unused)} tensors, such as {min(unused)}"
        warnings.warn(message, stacklevel=5)
