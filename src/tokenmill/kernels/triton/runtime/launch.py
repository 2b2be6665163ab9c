"""Launches a Triton kernel, and counts the launch for the CUDA graph that is being captured."""

from typing import Any

from triton.runtime.errors import OutOfResources

from ....runtime.graphs import count_launch


def next_power_of_two(n: int, at_least: int = 1) -> int:
    return max(1 << max(n - 1, 0).bit_length(), at_least)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 3) -> None:
    if 0 in grid:
        return
    name = kernel.fn.__name__.lstrip("_")
    count_launch(name)
    try:
        kernel[grid](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=True)
    except OutOfResources as error:
        raise ValueError(
            f"these sizes are too large for this GPU: {name} needs {error.required} of {error.name}, not {error.limit}"
        ) from None
