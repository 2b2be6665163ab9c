"""compressed-tensors, as LLM Compressor writes it: signed codes [outputs, inputs], and `weight_scale`.

Codes are in `weight`, a byte each, or in `weight_packed`: offset to be unsigned, in int32 words along the inputs, from
the lowest bits up. `weight_zero_point` is then packed too, but along the outputs.

FP4 codes are in `weight_packed` too, as bytes. NVFP4's scales are divided by `weight_global_scale`.
"""

from typing import NamedTuple

import torch

from ...formats import MXFP4, NVFP4, CodedMatrix, Group
from ..config import Config
from ..safetensors import SafeTensors
from ..tensors import ALL
from .codes import checked_group, fp8_matrix, group_count, integer_matrix, read_order, read_scales, unpacked, word_count
from .fp4 import mxfp4_matrix, nvfp4_matrix
from .fp8 import block_of, skip_input_scales
from .scheme import ModulePattern, Scheme, choice

_FORMATS = ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", None]
_FORMATS += ["mxfp4-pack-quantized", "nvfp4-pack-quantized"]
_FP4_GROUPS = {"group": MXFP4.group, "tensor_group": NVFP4.group}  # by strategy


class _QuantArgs(NamedTuple):
    """The quantisation arguments of one entry of `config_groups`."""

    floating: bool
    bits: int
    block_rows: int | None  # rows that share a scale; None for all
    group: Group
    symmetric: bool
    act_order: bool
    float_inputs: bool

    @classmethod
    def of(cls, settings: Config) -> "_QuantArgs":
        choice(settings, "format", _FORMATS)
        weights = settings.section("weights")
        floating = choice(weights, "type", ["int", "float"], "int") == "float"
        bits = choice(weights, "num_bits", [4, 8], 8)
        fp4 = floating and bits == 4
        strategy = choice(weights, "strategy", list(_FP4_GROUPS) if fp4 else ["tensor", "channel", "group", "block"])
        block_rows: int | None = None if strategy == "tensor" else 1
        group: Group = "row"
        if fp4:
            group = choice(weights, "group_size", [_FP4_GROUPS[strategy]])
        elif strategy == "group":
            group = checked_group(weights, "group_size", weights.values.get("group_size"))
        elif strategy == "block":
            block_rows, group = block_of(weights, "block_structure")
        symmetric = choice(weights, "symmetric", [True] if floating else [True, False], True)
        act_order = weights.values.get("actorder") in ("group", "dynamic", True)
        if floating and act_order:
            raise ValueError(f"actorder in {weights.origin} reorders float codes, which is not supported")
        float_inputs = settings.section("input_activations").text("type", "float") != "int"
        return cls(
            floating=floating,
            bits=bits,
            block_rows=block_rows,
            group=group,
            symmetric=symmetric,
            act_order=act_order,
            float_inputs=float_inputs,
        )


def _unsigned(files: SafeTensors, name: str, shape: tuple[int, int], bits: int) -> torch.Tensor:
    codes = files.raw(name, shape, [torch.int8]).view(torch.uint8) + (1 << bits - 1)
    if int(codes.max()) >> bits:
        raise files.fault(name, f"holds values that do not fit in {bits} bits")
    return codes


def _zeros(files: SafeTensors, name: str, shape: tuple[int, int], bits: int) -> torch.Tensor:
    if files.entry(name).dtype != torch.int32:
        return _unsigned(files, name, shape, bits)
    return unpacked(files.raw(name, (word_count(shape[0], bits), shape[1])).T, bits)[:, : shape[0]].T


def _integer_codes(files: SafeTensors, name: str, shape: tuple[int, int], bits: int) -> torch.Tensor:
    if f"{name}_packed" not in files:
        return _unsigned(files, name, shape, bits)
    if (stated := files.raw(f"{name}_shape", (2,), [torch.int32, torch.int64]).tolist()) != list(shape):
        raise files.fault(f"{name}_shape", f"is {stated}, but config.json implies {list(shape)}")
    words = files.raw(f"{name}_packed", (shape[0], word_count(shape[1], bits)), [torch.int32])
    return unpacked(words, bits)[:, : shape[1]]


def _fp4_matrix(files: SafeTensors, name: str, shape: tuple[int, int], group: Group) -> CodedMatrix:
    if group == MXFP4.group:
        return mxfp4_matrix(files, f"{name}_packed", f"{name}_scale", shape)
    factor = 1 / read_scales(files, f"{name}_global_scale", ()).float()
    if not factor.isfinite():
        raise files.fault(f"{name}_global_scale", "is zero, or too small to divide by")
    return nvfp4_matrix(files, f"{name}_packed", f"{name}_scale", shape, factor)


class CompressedTensors(Scheme):
    def __init__(self, settings: Config) -> None:
        choice(settings, "format", _FORMATS)
        choice(settings.section("sparsity_config"), "format", ["dense", None])
        if settings.section("transform_config").values:
            raise ValueError(f"{settings.origin} has a transform_config, which is not supported")
        groups = settings.section("config_groups")
        self._args_by_target = {
            target: _QuantArgs.of(group)
            for group in map(groups.section, groups.values)
            if "weights" in group
            for target in group.items("targets", str)
        }
        self._patterns = {
            target: ModulePattern(groups, target[3:]) for target in self._args_by_target if target.startswith("re:")
        }

    def _args_for(self, files: SafeTensors, module: str) -> _QuantArgs:
        """Returns a module's arguments. A target is its name, a matching expression or its class, in that order."""
        matching = [target for target, modules in self._patterns.items() if modules.matches(module)]
        for target in (module, *sorted(matching), "Embedding" if module.endswith("embed_tokens") else "Linear"):
            if target in self._args_by_target:
                return self._args_by_target[target]
        raise files.fault(f"{module}.weight_scale", "belongs to no target of the config_groups in config.json")

    def is_coded(self, files: SafeTensors, name: str) -> bool:
        return f"{name}_packed" in files or f"{name}_scale" in files

    def codes(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> CodedMatrix:
        module = name.removesuffix(".weight")
        out_features, in_features = shape
        args = self._args_for(files, module)
        skip_input_scales(files, module)
        if args.floating and args.bits == 4:
            return _fp4_matrix(files, name, shape, args.group)
        block_rows = args.block_rows or out_features
        blocks = -(-out_features // block_rows), group_count(in_features, args.group)
        scales = read_scales(files, f"{name}_scale", blocks)
        if args.floating:
            return fp8_matrix(files.raw(name, shape, [torch.float8_e4m3fn]), scales, block_rows, args.group)
        block_of_row = torch.arange(out_features) // block_rows
        zeros = None
        if not args.symmetric or f"{name}_zero_point" in files:
            zeros = _zeros(files, f"{name}_zero_point", blocks, args.bits)[block_of_row]
            if args.symmetric and (zeros != 1 << args.bits - 1).any():
                raise files.fault(f"{name}_zero_point", "is not zero, but config.json says that weights are symmetric")
        order = read_order(files, f"{name}_g_idx", in_features, args.group, args.act_order)
        codes = _integer_codes(files, name, shape, args.bits)
        zeros = None if args.symmetric else zeros
        return integer_matrix(codes, args.bits, args.group, scales[block_of_row], zeros, order, args.float_inputs)

    def codes_in_stack(
        self, files: SafeTensors, name: str, shape: tuple[int, int, int], index: int, rows: slice
    ) -> CodedMatrix:
        """Granite 4.0's FP8 experts stay in their stacks, and so do their scales."""
        module = name.removesuffix(".weight")
        args = self._args_for(files, module)
        if not args.floating or args.bits != 8:
            return super().codes_in_stack(files, name, shape, index, rows)
        skip_input_scales(files, module)
        count, out_features, in_features = shape
        block_rows = args.block_rows or out_features
        blocks = count, -(-out_features // block_rows), group_count(in_features, args.group)
        scales = read_scales(files, f"{name}_scale", blocks)[index]
        codes = files.raw(name, shape, [torch.float8_e4m3fn], index)
        return fp8_matrix(codes, scales, block_rows, args.group)[rows, ALL]
