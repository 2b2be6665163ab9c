"""Blocks of each type as ggml's quantiser writes them, with a digest of the floats that ggml reads from them.

To renew the fixture: python -m tests.gguf.ggml_blocks PATH/libggml-base.so
"""

import ctypes
import hashlib
import sys
from pathlib import Path

import numpy as np

from tokenmill.checkpoints.gguf.blocks import TYPES

FIXTURE = Path(__file__).with_name("ggml_blocks.npz")
ROWS = 4
WIDTH = 512
QUANTIZED = {kind.name: number for number, kind in TYPES.items() if kind.format.bits}


def digest(values):
    """Zeros count as equal, whatever their sign."""
    return hashlib.sha256((np.asarray(values, np.float32) + np.float32(0)).tobytes()).hexdigest()


def _address(array):
    return ctypes.c_void_p(array.ctypes.data)


def written_by_ggml(library, name, values):
    kind = TYPES[QUANTIZED[name]]
    rows, width = values.shape
    data = np.zeros(values.size // kind.block * kind.layout.itemsize, np.uint8)
    importance = np.linspace(0.5, 2, width, dtype=np.float32)
    sizes = map(ctypes.c_int64, (0, rows, width))
    library.ggml_quantize_chunk(QUANTIZED[name], _address(values), _address(data), *sizes, _address(importance))
    return data


def read_by_ggml(library, name, data, count):
    values = np.empty(count, np.float32)
    dequantize = getattr(library, f"dequantize_row_{name.lower().replace('_k', '_K')}")
    dequantize(_address(data), _address(values), ctypes.c_int64(count))
    return values


def main(path):
    library = ctypes.CDLL(path)
    values = np.random.default_rng(0).standard_t(4, (ROWS, WIDTH)).astype(np.float32)
    values *= np.float32([[1], [0.02], [3e-5], [1]])  # the third row has subnormal scales
    values[3, :96] = 0
    blocks = {name: written_by_ggml(library, name, values) for name in QUANTIZED}
    digests = {f"{name}.sha256": digest(read_by_ggml(library, name, blocks[name], values.size)) for name in blocks}
    np.savez_compressed(FIXTURE, **blocks, **digests)


if __name__ == "__main__":
    main(sys.argv[1])
