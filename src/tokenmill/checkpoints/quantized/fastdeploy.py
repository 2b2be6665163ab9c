"""FastDeploy's W4A8 and W4AFP8 experts, as they are before it permutes them for its GPU kernels.

An expert has `up_gate_proj`, with the gate first, and `down_proj`. Each of them has

    quant_weight      int8 [inputs / 2, outputs]: codes in two's complement, the even input in the low half of a byte
    weight_scale      [outputs]: the value of the code 7
    activation_scale  the input that becomes 127 in int8, or 448 in FP8

`down_proj` takes its inputs through a Hadamard matrix of ones and minus ones. Other tensors are floats. They are as in
transformers or, if the names start with `ernie.`, as in Paddle: transposed, with fused projections.
"""

import re
from collections.abc import Sequence

import torch

from ...formats import CodedMatrix, WeightFormat
from ...formats.input_transform import InputTransform, with_input_transform
from ..config import Config
from ..safetensors import SafeTensors
from .codes import read_scales, unpacked
from .scheme import Scheme, choice

_INPUTS = {"w4a8": (torch.int8, 127.0), "w4afp8": (torch.float8_e4m3fn, 448.0)}
_FORMAT = WeightFormat(dtype=torch.float32, bits=4, group="row")
_LEAST_STEP = 1e-30  # so that its reciprocal, times the rotation's factor, is still a float32
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "up_gate_proj": ["gate_proj", "up_proj"]}
_EXPERT = re.compile(r"(.*\.experts\.\d+)\.(gate|up|down)_proj\.weight")


def _in_paddle(files: SafeTensors) -> bool:
    return "ernie.embed_tokens.weight" in files


def _renamed(files: SafeTensors, name: str) -> str:
    return re.sub(r"^model\.", "ernie.", name) if _in_paddle(files) else name


def _stored_name(files: SafeTensors, name: str) -> tuple[str, list[str], int]:
    """Returns the stored tensor that holds `name`, the projections that are fused in it, and the index of `name`."""
    name = _renamed(files, name)
    for fused, parts in _FUSED.items():
        for index, part in enumerate(parts):
            if (
                name not in files
                and f".{part}." in name
                and (stored := name.replace(f".{part}.", f".{fused}.")) in files
            ):
                return stored, parts, index
    return name, [name], 0


class FastDeploy(Scheme):
    def __init__(self, settings: Config, model: Config) -> None:
        heads = model.count("num_attention_heads")
        self._query_heads = heads // model.count("num_key_value_heads", heads)  # for each head of keys
        key = "moe_quant_type" if "moe_quant_type" in settings else "quantization"
        self._dtype, self._top = _INPUTS[choice(settings, key, list(_INPUTS))]
        if settings.flag("is_permuted", True):
            raise ValueError(
                f"{settings.origin} must set is_permuted to false: weights laid out for a GPU are not read"
            )
        choice(settings, "moe_dynamic_quant", [False], False)
        self._block = settings.count("hadamard_block_size", 128)
        if self._block & self._block - 1:
            raise ValueError(f"hadamard_block_size in {settings.origin} must be a power of two, not {self._block}")

    def _module(self, files: SafeTensors, name: str) -> str | None:
        if expert := _EXPERT.fullmatch(_renamed(files, name)):
            return f"{expert[1]}.{'down' if expert[2] == 'down' else 'up_gate'}_proj"
        return None

    def is_coded(self, files: SafeTensors, name: str) -> bool:
        return f"{self._module(files, name)}.quant_weight" in files

    def codes(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> CodedMatrix:
        module = self._module(files, name)
        out_features, in_features = shape
        down = name.endswith("down_proj.weight")
        outputs = out_features if down else 2 * out_features
        own = slice(out_features, None) if "up_proj" in name else slice(out_features)
        pairs = files.raw(f"{module}.quant_weight", (-(-in_features // 2), outputs), [torch.int8, torch.uint8])
        if down and in_features % self._block:
            raise files.fault(
                f"{module}.quant_weight", f"has {in_features} inputs, but hadamard_block_size is {self._block}"
            )
        step = float(read_scales(files, f"{module}.activation_scale", ())) / self._top
        if step < _LEAST_STEP:
            raise files.fault(f"{module}.activation_scale", "is not positive, or too small to divide by")
        scales = read_scales(files, f"{module}.weight_scale", (outputs,))[own, None].float() * (step / 7)
        matrix = CodedMatrix(_FORMAT, unpacked(pairs[:, own].T, 4)[:, :in_features] ^ 8, scales)
        smooth = torch.full((in_features,), (self._block**0.5 if down else 1.0) / step)  # our rotation is orthonormal
        return with_input_transform(
            matrix,
            InputTransform(order=None, rotation=self._block * down, smooth=smooth, dtype=self._dtype, static=True),
        )

    def has_floats(self, files: SafeTensors, name: str) -> bool:
        return _stored_name(files, name)[0] in files

    def row_reader(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> None:
        """Floats may be stored under other names, or transposed, and so are read whole."""

    def locate_floats(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> None:
        """For the same reason, they are not packed straight from the file."""

    def floats(self, files: SafeTensors, name: str, shape: Sequence[int]) -> torch.Tensor:
        if (packed := _stored_name(files, name.removesuffix("weight") + "quant_weight")[0]) in files:
            raise files.fault(packed, "is quantised, but only routed experts are read so from FastDeploy's checkpoints")
        stored, parts, index = _stored_name(files, name)
        transposed = (
            _in_paddle(files) and len(shape) == 2 and stored.endswith(".weight") and "embed_tokens" not in stored
        )
        sizes = [self._query_heads if part == "q_proj" else 1 for part in parts]  # in units of the last part
        unit = shape[0] // sizes[index]
        outputs = unit * sum(sizes)
        start = unit * sum(sizes[:index])
        whole = files.read(stored, (shape[1], outputs)).T if transposed else files.read(stored, (outputs, *shape[1:]))
        return whole[start : start + shape[0]].contiguous()
