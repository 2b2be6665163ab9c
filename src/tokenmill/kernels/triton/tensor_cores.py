"""The tensor-core matmul of two tiles, and the operand types that it takes."""

import torch
import triton
import triton.language as tl

TILE_HEIGHTS = (16, 32, 64, 128)  # rows that a tile of a product may have
TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.int8: tl.int8,
    torch.float8_e4m3fn: tl.float8e4nv,
}


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor | None) -> tl.tensor:
    """Returns a @ b + sums, accumulated in int32 for int8 operands and in float32 for all others."""
    if a.dtype == tl.int8:
        sums = tl.dot(a, b, sums, out_dtype=tl.int32)
    elif a.dtype == tl.float32:
        sums = tl.dot(a, b, sums, input_precision="tf32x3")  # as exact as float32, on the tensor cores
    elif a.dtype == tl.float8e4nv:
        sums = tl.dot(a, b, sums, max_num_imprecise_acc=a.shape[1])  # Hopper sums FP8 in fewer bits, so only a step
    else:
        sums = tl.dot(a, b, sums)
    return sums
