"""FP8 E4M3 as DeepSeek-V3 stores it: `weight`, and `weight_scale_inv`, a factor for each block.

Without a block size in the config, `weight_scale` or `weight_scale_inv` is one factor for the whole matrix.
"""

import reprlib
from collections.abc import Sequence

import torch

from ...formats import CodedMatrix, Group
from .. import limits
from ..config import Config
from ..safetensors import SafeTensors
from ..tensors import ALL
from .codes import checked_group, fp8_matrix, group_count, read_scales
from .scheme import Scheme, choice

_INPUT_SCALES = ".input_scale", ".input_zero_point", ".input_global_scale", ".activation_scale", "_activation_scale"


def block_of(settings: Config, key: str) -> tuple[int, Group]:
    block = settings.items(key, int)
    if len(block) != 2 or not 0 < block[0] <= limits.COUNT:
        found = reprlib.repr(block)
        raise ValueError(f"{key} in {settings.origin} must be a number of rows and one of columns, not {found}")
    return block[0], checked_group(settings, key, block[1])


def skip_input_scales(files: SafeTensors, module: str) -> None:
    """Skips static activation scales, since inputs here stay floats or get a dynamic scale for each token."""
    for suffix in _INPUT_SCALES:
        files.mark_read(module + suffix)


class BlockFP8(Scheme):
    def __init__(self, settings: Config) -> None:
        choice(settings, "fmt", ["e4m3"], "e4m3")
        self._block = block_of(settings, "weight_block_size") if "weight_block_size" in settings else None

    def is_coded(self, files: SafeTensors, name: str) -> bool:
        return name in files and (files.entry(name).dtype == torch.float8_e4m3fn or f"{name}_scale_inv" in files)

    def _read(self, files: SafeTensors, name: str, shape: Sequence[int], index: int | None) -> CodedMatrix:
        *stack, out_features, in_features = shape
        codes = files.raw(name, shape, [torch.float8_e4m3fn], index)
        block_rows, group = self._block or (out_features, "row")
        suffix = "_scale" if f"{name}_scale" in files else "_scale_inv"
        scales = read_scales(
            files, name + suffix, (*stack, -(-out_features // block_rows), group_count(in_features, group))
        )
        skip_input_scales(files, name.removesuffix(".weight"))
        return fp8_matrix(codes, scales if index is None else scales[index], block_rows, group)

    def codes(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> CodedMatrix:
        return self._read(files, name, shape, None)

    def codes_in_stack(
        self, files: SafeTensors, name: str, shape: tuple[int, int, int], index: int, rows: slice
    ) -> CodedMatrix:
        return self._read(files, name, shape, index)[rows, ALL]

    def transposed_codes_in_stack(
        self, files: SafeTensors, name: str, shape: tuple[int, int, int], index: int
    ) -> CodedMatrix:
        """Qwen3-VL's experts are stored so, with their scales transposed too. Square blocks read the same both ways."""
        if self._block is None or self._block[0] != self._block[1]:
            return super().transposed_codes_in_stack(files, name, shape, index)
        size, group = self._block
        stored = self._read(files, name, shape, index)
        return fp8_matrix(stored.codes.T.contiguous(), stored.scales[::size].T, size, group)
