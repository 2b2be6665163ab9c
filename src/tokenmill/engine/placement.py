"""Where a model runs, and in which types."""

import contextlib
import errno
import os
from collections.abc import Iterator

import torch

from ..cache import PRECISIONS, Precision
from ..checkpoints import Config
from ..host import attainable_memory, available_memory, free_address_space
from ..kernels import triton_kernels
from ..layers import Placement
from ..runtime.devices import is_gpu
from ..runtime.memory import CPU

_NAMED_TYPES = ("f16", "bf16", "f32")


def find_device(name: str, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    """The ranks of a machine take consecutive GPUs, from the one named."""
    if name in ("auto", "cpu"):
        return CPU
    if not torch.cuda.is_available():
        cause = "torch finds no GPU" if torch.version.cuda else "this build of torch has no CUDA"
        raise ValueError(f"device is {name!r}, but {cause}")
    first = int(name.partition(":")[2] or (torch.cuda.current_device() if local_ranks == 1 else 0))
    index = first + local_rank
    count = torch.cuda.device_count()
    if first + local_ranks > count:
        wanted = f"{name!r} for {local_ranks} ranks" if local_ranks > 1 else repr(name)
        raise ValueError(f"device is {wanted}, but the GPUs are numbered 0 to {count - 1}")
    try:
        triton_kernels().runtime.hardware(device := torch.device("cuda", index))  # which refuses an old GPU
    except ImportError as error:
        raise ValueError(str(error)) from None
    return device


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        mappable = free_address_space()  # a cache is mapped whole, however little of it is touched
        return available_memory() if mappable is None else min(available_memory(), mappable)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def room_for_weights(device: torch.device, local_ranks: int) -> int:
    """The most bytes that one of this machine's ranks could load."""
    if device.type == "cuda":
        return free_memory(device)
    share = attainable_memory() // local_ranks
    mappable = free_address_space()
    return share if mappable is None else min(share, mappable)


@contextlib.contextmanager
def explaining_exhaustion(name: str, advice: str) -> Iterator[None]:
    """Turns the OSError or RuntimeError of an allocation that was refused into a MemoryError."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        signs = os.strerror(errno.ENOMEM), "can't start new thread"
        if not (any(sign in str(error) for sign in signs) or isinstance(error, torch.OutOfMemoryError)):
            raise
        limited = "" if free_address_space() is None else " in the address space that this process may use (ulimit -v)"
        raise MemoryError(f"{name} and its buffers do not fit in memory{limited}; {advice}") from error


def choose_types(device: torch.device, kv_cache: str, config: Config) -> tuple[Placement, Precision]:
    """On a GPU, activations have the type of the cache's floats, so that attention takes both as they are."""
    precision = PRECISIONS[kv_cache]
    placement = Placement(device, fp8_cache=precision.is_fp8)
    if not is_gpu(device):
        return placement, precision
    if kv_cache not in _NAMED_TYPES and "float16" not in (config.values.get(key) for key in ("dtype", "torch_dtype")):
        precision = precision._replace(dtype=torch.bfloat16)
    return placement._replace(activation_dtype=None if precision.dtype == torch.float32 else precision.dtype), precision
