"""The checkpoints that `tokenmill quantize` writes. docs/quantization.md defines them.

Files of every version must load for good: a change to what any tensor means needs a new `VERSION`.
"""

import torch
from torch.nn.functional import pad

from ...formats import CodedMatrix, WeightFormat
from ...formats.input_transform import InputTransform, transform_of, with_input_transform
from ..config import Config
from ..safetensors import SafeTensors
from .codes import group_count, read_scales, unpacked
from .scheme import Scheme

METHOD = "tokenmill"
VERSION = 2
# Of the files of weights. Version 1 has "model", in which transformers looks, and makes up what it cannot find.
STEM = "tokenmill"

# How weights are coded, and what inputs are rounded to. Spelt out, so that no change elsewhere can alter them.
FORMATS = {
    "q8_0": (WeightFormat(dtype=torch.float16, bits=8, group=32), torch.int8),
    "q4_0": (WeightFormat(dtype=torch.float16, bits=4, group=32), torch.int8),
    "w8a8": (WeightFormat(dtype=torch.float32, bits=8, group="row"), torch.int8),
    "w4a8": (WeightFormat(dtype=torch.float32, bits=4, group="row"), torch.int8),
    "w4afp8": (WeightFormat(dtype=torch.float32, bits=4, group="row"), torch.float8_e4m3fn),
}


def encoded(name: str, matrix: CodedMatrix) -> dict[str, torch.Tensor]:
    """Returns the tensors that store `matrix` in the place of the float matrix `name`."""
    transform = transform_of(matrix)
    codes = matrix.codes
    [kind] = [kind for kind, known in FORMATS.items() if known == (matrix.format, transform.dtype)]
    if matrix.format.bits == 4:
        codes = pad(codes, (0, codes.shape[1] % 2), value=matrix.format.zero)
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    parts = {kind: codes, "scales": matrix.scales}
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
        kinds = [kind for kind in FORMATS if f"{name}.{kind}" in files]
        out_features, in_features = shape
        if len(kinds) != 1:
            part = kinds[-1] if kinds else "scales"
            raise files.fault(f"{name}.{part}", f"needs codes in exactly one of {', '.join(FORMATS)}")
        format, dtype = FORMATS[kinds[0]]
        assert format.group is not None
        codes_name = f"{name}.{kinds[0]}"
        if format.bits == 4:
            pairs = files.raw(codes_name, (out_features, -(-in_features // 2)), [torch.uint8])
            codes = unpacked(pairs, 4)[:, :in_features]
        else:
            codes = files.raw(codes_name, shape, [torch.int8])
        scales = read_scales(
            files, f"{name}.scales", (out_features, group_count(in_features, format.group)), [format.dtype]
        )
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
            CodedMatrix(format, codes, scales),
            InputTransform(order=None, rotation=rotation, smooth=smooth, dtype=dtype),
        )
