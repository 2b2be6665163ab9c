"""The checkpoints that `tokenmill quantize` writes. docs/quantization.md defines them.

Files of every version must load for good: a change to what any tensor means needs a new `VERSION`.
"""

import functools
from collections.abc import Iterable

import torch
from torch.nn.functional import pad

from ...formats import CodedMatrix, WeightFormat
from ...formats.input_transform import InputTransform, transform_of, with_input_transform
from ..config import Config
from ..safetensors import SafeTensors
from ..tensors import RowReader
from .codes import group_count, read_scales
from .scheme import Scheme

METHOD = "tokenmill"
VERSION = 3
# Of the files of weights. Version 1 has "model", in which transformers looks, and makes up what it cannot find.
STEM = "tokenmill"

# How weights are coded, and what inputs are rounded to. Spelt out, so that no change elsewhere can alter them.
FORMATS = {
    "q8_0": (WeightFormat(dtype=torch.float16, bits=8, group=32), torch.int8),
    "q4_0": (WeightFormat(dtype=torch.float16, bits=4, group=32), torch.int8),
    "w8a8": (WeightFormat(dtype=torch.float32, bits=8, group="row"), torch.int8),
    "w4a8": (WeightFormat(dtype=torch.float32, bits=4, group="row"), torch.int8),
    "w4afp8": (WeightFormat(dtype=torch.float32, bits=4, group="row"), torch.float8_e4m3fn),
    "q4_k": (WeightFormat(dtype=torch.float16, bits=4, group=32, minimum=True, block=256), torch.int8),
    "q5_k": (WeightFormat(dtype=torch.float16, bits=5, group=32, minimum=True, block=256), torch.int8),
    "q6_k": (WeightFormat(dtype=torch.float16, bits=6, group=16, block=256), torch.int8),
}


def version_for(kinds: Iterable[str | None]) -> int:
    """Returns the version to write. The third only adds the K-quants, so older releases can read what has none."""
    return VERSION if any(kind and FORMATS[kind][0].block for kind in kinds) else 2


def _in_bytes(fields: torch.Tensor, bits: int, filler: int = 0) -> torch.Tensor:
    """Packs uint8 `fields` [rows, columns] of so many bits, from each byte's lowest bits up."""
    count = 8 // bits
    fields = pad(fields, (0, -fields.shape[1] % count), value=filler)
    return functools.reduce(torch.bitwise_or, (fields[:, i::count] << i * bits for i in range(count)))


def _read_fields(files: SafeTensors, name: str, shape: tuple[int, int], rows: slice, bits: int) -> torch.Tensor:
    packed = files.raw(name, (shape[0], -(-shape[1] * bits // 8)), [torch.uint8], rows)
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, 2).flatten(1)[:, : shape[1]]


def _read_factors(
    files: SafeTensors, name: str, part: str, shape: tuple[int, int], rows: slice, format: WeightFormat
) -> torch.Tensor:
    """Reads these `rows` of a matrix's "scales" or "minimums", as a `CodedMatrix` has them."""
    assert format.group is not None
    height, columns = shape
    groups = group_count(columns, format.group)
    if not format.block:
        return files.raw(f"{name}.{part}", (height, groups), [format.dtype], rows)
    units = files.raw(f"{name}.{part}", (height, group_count(columns, format.block)), [format.dtype], rows)
    multiples = files.raw(f"{name}.sub_{part}", (height, groups), [torch.int8], rows)
    return torch.stack([units.repeat_interleave(format.groups_per_block, 1)[:, :groups], multiples.to(format.dtype)], 2)


def encoded(name: str, matrix: CodedMatrix) -> dict[str, torch.Tensor]:
    """Returns the tensors that store `matrix` in the place of the float matrix `name`."""
    transform = transform_of(matrix)
    codes = matrix.codes
    [kind] = [kind for kind, known in FORMATS.items() if known == (matrix.format, transform.dtype)]
    format = matrix.format
    parts = {kind: codes if format.bits == 8 else _in_bytes(codes & 15, 4, format.zero & 15)}
    if format.bits in (5, 6):
        parts["high"] = _in_bytes(codes >> 4, format.bits - 4)
    for part, factors in zip(("scales", "minimums"), matrix.parts[1:], strict=False):
        parts[part] = factors[:, :: format.groups_per_block, 0].clone() if format.block else factors
        if format.block:
            parts[f"sub_{part}"] = factors[..., 1].to(torch.int8)
    if transform.rotation:
        parts["rotation"] = torch.tensor(transform.rotation, dtype=torch.int32)
    if transform.smooth is not None:
        parts["smooth"] = transform.smooth.clone()  # matrices share it, which safetensors does not allow
    return {f"{name}.{part}": tensor.contiguous() for part, tensor in parts.items()}


class Native(Scheme):
    def __init__(self, settings: Config) -> None:
        if (version := settings.count("version")) > VERSION:
            raise ValueError(
                f"{settings.origin} has version {version}, but this tokenmill reads up to {VERSION}: update it"
            )

    def is_coded(self, files: SafeTensors, name: str) -> bool:
        return any(f"{name}.{part}" in files for part in ("scales", *FORMATS))

    def codes(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> CodedMatrix:
        return self._rows(files, name, shape, slice(0, shape[0]))

    def row_reader(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> RowReader | None:
        if not self.is_coded(files, name):
            return super().row_reader(files, name, shape)
        return functools.partial(self._rows, files, name, shape)

    def _rows(self, files: SafeTensors, name: str, shape: tuple[int, int], rows: slice) -> CodedMatrix:
        kinds = [kind for kind in FORMATS if f"{name}.{kind}" in files]
        in_features = shape[1]
        if len(kinds) != 1:
            part = kinds[-1] if kinds else "scales"
            raise files.fault(f"{name}.{part}", f"needs codes in exactly one of {', '.join(FORMATS)}")
        format, dtype = FORMATS[kinds[0]]
        codes_name = f"{name}.{kinds[0]}"
        if format.bits == 8:
            codes = files.raw(codes_name, shape, [torch.int8], rows)
        else:
            codes = _read_fields(files, codes_name, shape, rows, 4)
        if format.bits in (5, 6):
            codes = codes | _read_fields(files, f"{name}.high", shape, rows, format.bits - 4) << 4
        scales = _read_factors(files, name, "scales", shape, rows, format)
        minimums = _read_factors(files, name, "minimums", shape, rows, format) if format.minimum else None
        rotation = 0
        smooth = None
        if f"{name}.rotation" in files:
            rotation = int(files.raw(f"{name}.rotation", (), [torch.int32]))
            if rotation < 1 or rotation & rotation - 1 or in_features % rotation:
                raise files.fault(
                    f"{name}.rotation", f"must be a power of two that divides {in_features}, not {rotation}"
                )
        if f"{name}.smooth" in files:
            if dtype != torch.int8:
                raise files.fault(f"{name}.smooth", f"cannot go with {kinds[0]}")
            smooth = read_scales(files, f"{name}.smooth", (in_features,), [torch.float32])
        return with_input_transform(
            CodedMatrix(format, codes, scales, minimums),
            InputTransform(order=None, rotation=rotation, smooth=smooth, dtype=dtype),
        )
