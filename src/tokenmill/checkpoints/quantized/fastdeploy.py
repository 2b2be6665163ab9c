"""FastDeploy's checkpoints. A quantised matrix has `quant_weight` and `weight_scale`, in one of these kinds:

    wint8, wint4     int8 [outputs, inputs] or [outputs / 2, inputs], in Paddle's order; a scale for each output
    block_wise_fp8   E4M3, perhaps stored as bytes, [inputs, outputs]; a scale for each block of 128 by 128
    w4a8, w4afp8     only for routed experts: int8 [inputs / 2, outputs], a scale for each output, `activation_scale`

Before the last two are permuted, a byte has an even input in its low half, in two's complement. `weight_scale` is the
value of the code 7, and `activation_scale` the input that becomes 127 in int8, or 448 in FP8. Permuting puts the codes
in Paddle's order, inverts `activation_scale`, and folds it into `weight_scale`. In both forms, `down_proj` takes its
inputs through a Hadamard matrix of ones and minus ones.

Floats are as in transformers or, if the names start with `ernie.`, as in Paddle: transposed. Projections may be fused.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...formats import CodedMatrix, WeightFormat
from ...formats.input_transform import InputTransform, with_input_transform
from ..config import Config
from ..safetensors import PADDLE_EMBEDDING, SafeTensors
from ..tensors import ALL
from . import paddle
from .cache_scales import read_cache_scales
from .codes import fp8_matrix, group_count, integer_matrix, read_scales, unpacked
from .scheme import Scheme, choice

_INPUTS = {"w4a8": (torch.int8, 127.0), "w4afp8": (torch.float8_e4m3fn, 448.0)}
_WEIGHT_ONLY = ["wint8", "wint4", "block_wise_fp8"]
_W4_FORMAT = WeightFormat(dtype=torch.float32, bits=4, group="row")
_BYTES = [torch.int8, torch.uint8]
_FP8_BLOCK = 128
_LEAST_STEP = 1e-30  # so that its reciprocal, times the rotation's factor, is still a float32
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "up_gate_proj": ["gate_proj", "up_proj"]}
_ROUTED = re.compile(r"\.experts\.\d+\.")
_CACHE_PEAKS = ("cachek_matmul.activation_scale", "cachev_matmul.activation_scale")


class _Place(NamedTuple):
    """Where a tensor is: under `name`, as number `part` of the fused projections `parts`."""

    name: str
    parts: list[str]
    part: int


def _renamed(files: SafeTensors, name: str) -> str:
    return re.sub(r"^model\.", "ernie.", name) if PADDLE_EMBEDDING in files else name


def _place(files: SafeTensors, name: str) -> _Place:
    name = _renamed(files, name)
    if name not in files:
        for fused, parts in _FUSED.items():
            for index, part in enumerate(parts):
                if (stored := name.replace(f".{part}.", f".{fused}.")) in files:
                    return _Place(stored, parts, index)
    return _Place(name, [name], 0)


def _place_of_codes(files: SafeTensors, name: str) -> _Place:
    return _place(files, name.removesuffix("weight") + "quant_weight")


def _ordered(files: SafeTensors, module: str, stored_shape: tuple[int, int], shape: tuple[int, int]) -> torch.Tensor:
    """Reads the bytes of a matrix of `shape` that is in Paddle's order."""
    stored = files.raw(f"{module}.quant_weight", stored_shape, _BYTES)
    if shape[0] % 16 or shape[1] % paddle.TILE:
        raise files.fault(
            f"{module}.quant_weight",
            f"has {shape[0]} outputs and {shape[1]} inputs, but permuting needs multiples of 16 and {paddle.TILE}",
        )
    return stored


def _weight_only(files: SafeTensors, module: str, shape: tuple[int, int], bits: int) -> CodedMatrix:
    outputs, inputs = shape
    stored = _ordered(files, module, (outputs * bits // 8, inputs), shape)
    codes = (paddle.wint8_codes if bits == 8 else paddle.wint4_codes)(stored, inputs)
    return integer_matrix(codes, bits, "row", read_scales(files, f"{module}.weight_scale", (outputs,))[:, None], None)


def _block_fp8(files: SafeTensors, module: str, shape: tuple[int, int]) -> CodedMatrix:
    stored = files.raw(f"{module}.quant_weight", shape[::-1], [*_BYTES, torch.float8_e4m3fn]).view(torch.uint8)
    if (stored & 127 == 127).any():
        raise files.fault(f"{module}.quant_weight", "has values that are not finite")
    scales = read_scales(files, f"{module}.weight_scale", [group_count(size, _FP8_BLOCK) for size in shape[::-1]])
    files.mark_read(f"{module}.activation_scale")
    return fp8_matrix(stored.T.contiguous().view(torch.float8_e4m3fn), scales.T, _FP8_BLOCK, _FP8_BLOCK)


class FastDeploy(Scheme):
    def __init__(self, settings: Config, model: Config) -> None:
        heads = model.count("num_attention_heads")
        self._query_heads = heads // model.count("num_key_value_heads", heads)  # for each head of keys
        self._settings = settings
        self._fused: dict[str, CodedMatrix] = {}  # the matrix whose later parts are about to be asked for
        mixed = bool({"moe_quant_type", "dense_quant_type"} & settings.values.keys())
        self._dense_key = "dense_quant_type" if mixed else "quantization"
        self._routed_key = "moe_quant_type" if mixed else "quantization"
        if settings.values.get(self._routed_key):
            kind = choice(settings, self._routed_key, [*_INPUTS, *_WEIGHT_ONLY])
            choice(settings, "image_moe_quant_type", [None, kind])
        if settings.values.get("modules_to_quant"):
            raise ValueError(f"modules_to_quant in {settings.origin} is not supported")
        choice(settings, "moe_dynamic_quant", [False], False)
        # The script that permutes a checkpoint says so at the top of its config, and leaves `settings` alone.
        self._permuted = model.flag("is_permuted", False) or settings.flag("is_permuted", True)
        self._block = settings.count("hadamard_block_size", 128)
        if self._block & self._block - 1:
            raise ValueError(f"hadamard_block_size in {settings.origin} must be a power of two, not {self._block}")

    def _rows(self, place: _Place, own: int) -> tuple[int, slice]:
        """Returns the outputs of the stored tensor, and where among them a part of `own` outputs is."""
        sizes = [self._query_heads if part == "q_proj" else 1 for part in place.parts]  # in units of the last part
        unit = own // sizes[place.part]
        start = unit * sum(sizes[: place.part])
        return unit * sum(sizes), slice(start, start + own)

    def is_coded(self, files: SafeTensors, name: str) -> bool:
        return name.endswith(".weight") and _place_of_codes(files, name).name in files

    def codes(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> CodedMatrix:
        place = _place_of_codes(files, name)
        outputs, rows = self._rows(place, shape[0])
        whole = self._fused.get(place.name) or self._decode(files, place.name, (outputs, shape[1]))
        self._fused = {place.name: whole} if rows.stop < outputs else {}
        return whole[rows, ALL]

    def _decode(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> CodedMatrix:
        module = name.removesuffix(".quant_weight")
        # A checkpoint whose dense layers are floats may name any kind for them, so that kind is checked only here.
        routed = _ROUTED.search(name)
        kinds = [*_INPUTS, *_WEIGHT_ONLY] if routed else _WEIGHT_ONLY
        try:
            kind = choice(self._settings, self._routed_key if routed else self._dense_key, kinds)
        except ValueError as error:
            raise files.fault(name, f"is quantised, but {error}") from None
        if kind in _INPUTS:
            return self._w4(files, module, shape, kind)
        if kind == "block_wise_fp8":
            return _block_fp8(files, module, shape)
        return _weight_only(files, module, shape, 8 if kind == "wint8" else 4)

    def _w4(self, files: SafeTensors, module: str, shape: tuple[int, int], kind: str) -> CodedMatrix:
        outputs, inputs = shape
        dtype, top = _INPUTS[kind]
        stored_shape = -(-inputs // 2), outputs
        peak = read_scales(files, f"{module}.activation_scale", ()).float()
        step = float(1 / peak if self._permuted else peak) / top
        if not _LEAST_STEP <= step <= 1 / _LEAST_STEP:
            raise files.fault(f"{module}.activation_scale", "is not positive, or too small or large to divide by")
        scales = read_scales(files, f"{module}.weight_scale", (outputs,)).float()
        if not self._permuted:
            pairs = files.raw(f"{module}.quant_weight", stored_shape, _BYTES)
            codes, scales = unpacked(pairs.T, 4)[:, :inputs] ^ 8, scales * (step / 7)
        elif kind == "w4a8":  # its kernel reads a code as the high half of a byte
            codes, scales = paddle.w4a8_codes(_ordered(files, module, stored_shape, shape), inputs) ^ 8, scales * 16
        else:  # its kernel reads a code as FP8, which divides it by 512. Negated, its -7 to 8 fit our -8 to 7
            codes = 15 - paddle.w4afp8_codes(_ordered(files, module, stored_shape, shape), inputs)
            scales = paddle.w4afp8_scales(scales) / -512
        rotation = self._block if module.endswith("down_proj") else 0
        if inputs % (rotation or 1):
            raise files.fault(f"{module}.quant_weight", f"has {inputs} inputs, but hadamard_block_size is {rotation}")
        smooth = torch.full((inputs,), (rotation or 1) ** 0.5 / step)  # our rotation is orthonormal
        return with_input_transform(
            CodedMatrix(_W4_FORMAT, codes, scales[:, None]),
            InputTransform(order=None, rotation=rotation, smooth=smooth, dtype=dtype, static=True),
        )

    def cache_scales(self, files: SafeTensors, attention: str, heads: int) -> torch.Tensor | None:
        """The stored values are peaks. Those for each channel, or around a zero point, do not suit an FP8 cache."""
        if self._settings.flag("is_channel_wise", False) or self._settings.flag("has_zero_point", False):
            return None
        peaks = read_cache_scales(files, _renamed(files, attention), heads, [_CACHE_PEAKS])
        return None if peaks is None else peaks / 448

    def has_floats(self, files: SafeTensors, name: str) -> bool:
        return _place(files, name).name in files

    def row_reader(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> None:
        """Floats may be stored under other names, or transposed, and so are read whole."""

    def locate_floats(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> None:
        """For the same reason, they are not packed straight from the file."""

    def floats(self, files: SafeTensors, name: str, shape: Sequence[int]) -> torch.Tensor:
        place = _place(files, name)
        outputs, rows = self._rows(place, shape[0])
        is_linear = len(shape) == 2 and place.name.endswith(".weight") and place.name != PADDLE_EMBEDDING
        if is_linear and PADDLE_EMBEDDING in files:
            return files.read(place.name, (shape[1], outputs)).T[rows].contiguous()
        return files.read(place.name, (outputs, *shape[1:]))[rows].contiguous()
