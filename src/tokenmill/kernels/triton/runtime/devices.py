"""What the launchers know of the GPU."""

import functools
import os
import shutil
from typing import Any, NamedTuple

import torch


class Hardware(NamedTuple):
    capability: int  # 80 for sm_80
    num_sms: int
    shared_bytes: int  # that one program may use


H100 = Hardware(capability=90, num_sms=132, shared_bytes=227 << 10)


@functools.cache
def _described(device: torch.device) -> Hardware:
    found: Any = torch.cuda.get_device_properties(device)
    if found.major < 8:
        raise ValueError(f"{found.name} has compute capability {found.major}.{found.minor}; the kernels need 8.0")
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise ValueError("Triton builds its launchers with a C compiler: install gcc or clang, or name one in CC")
    return Hardware(
        capability=10 * found.major + found.minor,
        num_sms=found.multi_processor_count,
        shared_bytes=found.shared_memory_per_block_optin,
    )


def hardware(device: torch.device) -> Hardware:
    """Describes the GPU. Triton's interpreter, which runs on tensors in host memory, counts as an H100."""
    return _described(device) if device.type == "cuda" else H100
