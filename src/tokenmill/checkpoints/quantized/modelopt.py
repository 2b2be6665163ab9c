"""NVIDIA ModelOpt's layout: codes in `weight`, whose dtype tells NVFP4 from FP8, and `weight_scale`.

NVFP4's factor for the tensor is `weight_scale_2`. FP8 has one scale for the tensor, or one for each row.
"""

import math

import torch

from ...formats import NVFP4, CodedMatrix
from ..config import Config
from ..safetensors import SafeTensors
from .codes import fp8_matrix, read_scales
from .fp4 import nvfp4_matrix
from .fp8 import skip_input_scales
from .scheme import Scheme, choice

_ALGORITHMS = ["nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token"]


class ModelOpt(Scheme):
    def __init__(self, settings: Config) -> None:
        settings = settings.section("quantization") if "quantization" in settings else settings
        parts = [settings]
        if choice(settings, "quant_algo", [*_ALGORITHMS, "mixed_precision"]) == "mixed_precision":
            layers = settings.section("quantized_layers")
            parts = [layers.section(module) for module in layers.values]
        for part in parts:
            if "nvfp4" in choice(part, "quant_algo", _ALGORITHMS):
                choice(part, "group_size", [NVFP4.group, None])

    def is_coded(self, files: SafeTensors, name: str) -> bool:
        return f"{name}_scale" in files

    def codes(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> CodedMatrix:
        module = name.removesuffix(".weight")
        if f"{module}.pre_quant_scale" in files:
            raise files.fault(f"{module}.pre_quant_scale", "scales the inputs, which is not supported")
        skip_input_scales(files, module)
        if files.entry(name).dtype == torch.uint8:
            return nvfp4_matrix(files, name, f"{name}_scale", shape, read_scales(files, f"{name}_scale_2", ()))
        by_row = math.prod(files.entry(f"{name}_scale").shape) > 1
        scales = read_scales(files, f"{name}_scale", (shape[0] if by_row else 1,))
        codes = files.raw(name, shape, [torch.float8_e4m3fn])
        return fp8_matrix(codes, scales[:, None], 1 if by_row else shape[0], "row")
