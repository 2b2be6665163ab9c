"""Makes a transformers model from a checkpoint's tensors, in the types that they are stored in.

We read the files, so transformers has no occasion to open a pickle. The matrices of products are left in the files
until they are packed: the model holds a placeholder of one number for each.
"""

import contextlib
import copy
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from transformers.utils import logging

from ...checkpoints import TensorInfo
from ...checkpoints.safetensors import SafeTensors
from ...checkpoints.tensors import FLOATS
from ..unused import check_unused
from .products import Reader, matrices_of

_MOST_INVENTED = 2  # times the stored numbers. transformers makes up missing tensors before it reports them


class DamagedWeights(ValueError):
    """The fault lies in the files, and not in the architecture."""


class Built(NamedTuple):
    model: Any
    report: dict[str, Any]  # transformers' own
    readers: dict[int, Reader]  # by the address of each placeholder


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The engine has its own progress line, and its own words for missing and unused tensors."""
    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def skeleton_of(model_class: Any, config: Any) -> Any:
    """Builds the model on the meta device, where tensors have shapes and no memory."""
    with torch.device("meta"), _quiet():
        return model_class._from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32)


def _spellings(skeleton: Any, name: str) -> list[str]:
    """Returns the names that a tensor may be stored under: a checkpoint may lack the prefix of the model's body."""
    return [name, name.removeprefix(f"{skeleton.base_model_prefix}.")]


def held(skeleton: Any, stored: Sequence[TensorInfo]) -> list[TensorInfo]:
    """Lists what loading keeps. Matmul weights have their stored type until they are packed; all else is float32."""
    floats = [tensor for tensor in stored if tensor.is_float]
    itemsize = sum(tensor.nbytes for tensor in floats) / max(sum(math.prod(tensor.shape) for tensor in floats), 1)
    names = {tensor.name for tensor in stored}
    products = matrices_of(skeleton)
    tensors = []
    for name, tensor in [*skeleton.named_parameters(), *skeleton.named_buffers()]:
        size = int(tensor.numel() * itemsize) if name in products else tensor.nbytes
        # transformers stacks experts that are stored one by one, so all of those are in memory before any is packed.
        packs_at_once = name in products and (tensor.ndim == 2 or not names.isdisjoint(_spellings(skeleton, name)))
        tensors.append(TensorInfo(name=name, shape=tuple(tensor.shape), nbytes=size, is_float=packs_at_once))
    return tensors


def _recompute_constants(model: Any) -> None:
    """Recomputes buffers that no file holds, such as Gemma's embedding scale, which loading rounded to 16 bits."""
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


class _Slice:
    """transformers takes `[...]` of a stored tensor only if the model has a place for it."""

    def __init__(self, read: Callable[[], torch.Tensor], faults: list[Exception]) -> None:
        self._read = read
        self._faults = faults

    def __getitem__(self, index: Any) -> torch.Tensor:
        try:
            return self._read()[index]
        except (DamagedWeights, OSError, MemoryError) as error:
            self._faults.append(error)  # transformers may catch it, and report something else
            raise


def _read(files: SafeTensors, name: str, dtype: torch.dtype | None, index: int | None = None) -> torch.Tensor:
    try:
        values = files.raw(name, files.entry(name).shape, FLOATS, index)
    except ValueError as error:
        raise DamagedWeights(str(error)) from None
    return values.to(dtype or values.dtype)


def _load(
    skeleton: Any, config: Any, files: SafeTensors, names: list[str], deferred: set[str]
) -> tuple[Built, set[str]]:
    """Also returns the `deferred` tensors whose placeholders transformers changed, which makes the model useless."""
    stored_types = {files.entry(name).dtype for name in names if not name.endswith("inv_freq")}
    dtype: Any = stored_types.pop() if len(stored_types) == 1 else torch.float32
    placeholders = {name: torch.zeros((), dtype=dtype).expand(files.entry(name).shape) for name in deferred}
    faults: list[Exception] = []
    state: dict[str, Any] = {}
    for name in names:
        lazy = _Slice(functools.partial(_read, files, name, None), faults)
        state[files.entry(name).name] = placeholders.get(name, lazy)
    try:
        with _quiet():
            model, report = type(skeleton).from_pretrained(
                None,
                config=config,
                state_dict=state,
                dtype=dtype,
                attn_implementation="eager",
                experts_implementation="eager",
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    finally:
        if faults:
            raise faults[0]
    if dtype != torch.float32:
        _recompute_constants(model)
    intact = {(tensor.data_ptr(), tensor.shape) for tensor in matrices_of(model).values()}
    changed = {name for name, tensor in placeholders.items() if (tensor.data_ptr(), tensor.shape) not in intact}
    readers: dict[int, Reader] = {
        tensor.data_ptr(): functools.partial(_read, files, name, dtype) for name, tensor in placeholders.items()
    }
    return Built(model=model.requires_grad_(False), report=report, readers=readers), changed


def build(skeleton: Any, config: Any, files: SafeTensors, origin: str) -> Built:
    """Loads the model of which `skeleton` is the outline, with transformers' report on its weights for `check`."""
    shapes = {spelt: x.shape for name, x in skeleton.state_dict().items() for spelt in _spellings(skeleton, name)}
    names = [name for name, entry in files.entries.items() if entry.dtype in FLOATS]
    described = sum(parameter.numel() for parameter in skeleton.parameters())
    stored = sum(math.prod(files.entry(name).shape) for name in names)
    if described > _MOST_INVENTED * stored:
        raise DamagedWeights(f"the config of {origin} describes {described} parameters, but its files hold {stored}")
    head = getattr(skeleton.get_output_embeddings(), "weight", None)  # transformers compares it with the embedding
    products = {
        spelt for name, x in matrices_of(skeleton).items() if x is not head for spelt in _spellings(skeleton, name)
    }
    entries = {name: files.entry(name) for name in names}
    deferred = {name for name, entry in entries.items() if entry.name in products and entry.shape == shapes[entry.name]}
    while True:
        built, changed = _load(skeleton, config, files, names, deferred)
        if not changed:
            return built
        deferred -= changed
        del built


def check(built: Built, files: SafeTensors, origin: str) -> None:
    """Refuses missing, misshapen and unused tensors, which transformers would fill with random numbers or drop."""
    model = built.model
    report = built.report
    if report["missing_keys"]:
        raise ValueError(f"{origin} lacks the tensor {min(report['missing_keys'])}")
    if report["mismatched_keys"]:
        name, stored, implied = min(report["mismatched_keys"])
        raise ValueError(f"{name} has shape {list(stored)}, but config.json implies {list(implied)}")
    text = model.config.get_text_config()
    num_layers = getattr(text, "num_hidden_layers", 0)
    mtp_heads = range(num_layers, num_layers + (getattr(text, "num_nextn_predict_layers", None) or 0))
    # Each list of layers, and each module outside those that has weights.
    owners = {
        re.split(r"\.\d+\.", name)[0].removesuffix(".weight").removesuffix(".bias") for name in model.state_dict()
    }
    inside = tuple(f"{spelt}." for owner in owners for spelt in _spellings(model, owner))
    heads = tuple(f"{owner}{index}." for owner in inside for index in mtp_heads)
    unused = [name for name in report["unexpected_keys"] if not (name.startswith(heads) or files.is_redundant(name))]
    check_unused(origin, sorted(unused), lambda name: name.startswith(inside))
