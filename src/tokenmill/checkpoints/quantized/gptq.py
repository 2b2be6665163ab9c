"""GPTQ and AWQ. Both hold the transposed matrix as unsigned codes in int32 words, from the lowest bits up.

           qweight                      qzeros                        scales
    GPTQ   [inputs / per word, outputs]  [groups, outputs / per word]  [groups, outputs]
    AWQ    [inputs, outputs / 8]         [groups, outputs / 8]         [groups, outputs]

GPTQ's `g_idx` gives each input's group. An AWQ word holds its outputs in the order 0, 2, 4, 6, 1, 3, 5, 7.
"""

from typing import NamedTuple

import torch

from ...formats import CodedMatrix, Group
from ..config import Config
from ..safetensors import SafeTensors
from .codes import checked_group, group_count, integer_matrix, read_order, read_scales, unpacked, word_count
from .scheme import ModulePattern, Scheme, choice

_ONES = {4: 0x11111111, 8: 0x01010101}  # a word with 1 in each field
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of each output in its word


class _Int32Packed(Scheme):
    def is_coded(self, files: SafeTensors, name: str) -> bool:
        return name.endswith(".weight") and f"{name.removesuffix('.weight')}.qweight" in files


class _QuantArgs(NamedTuple):
    bits: int
    group: Group
    symmetric: bool
    act_order: bool

    @classmethod
    def of(cls, settings: Config) -> "_QuantArgs":
        group = checked_group(settings, "group_size", settings.values.get("group_size", 128))
        return cls(
            bits=choice(settings, "bits", [4, 8]),
            group=group,
            symmetric=settings.flag("sym", True),
            act_order=settings.flag("desc_act", False),
        )


class GPTQ(_Int32Packed):
    def __init__(self, settings: Config) -> None:
        key = "checkpoint_format" if "checkpoint_format" in settings else "format"
        self._zeros_less_one = choice(settings, key, ["gptq", "gptq_v2"], "gptq") == "gptq"
        choice(settings, "is_marlin_format", [False], False)
        choice(settings, "pack_dtype", ["int32"], "int32")
        if settings.values.get("rotation") or settings.values.get("adapter"):
            raise ValueError(f"{settings.origin} asks for a rotation or an adapter, which is not supported")
        self._args = _QuantArgs.of(settings)
        dynamic = settings.section("dynamic")
        # GPTQModel changes the settings of modules that match "+:expression", and skips those that match "-:".
        self._exceptions = [
            (
                ModulePattern(dynamic, key.removeprefix("+:")),
                _QuantArgs.of(Config(settings.values | dynamic.section(key).values, dynamic.origin)),
            )
            for key in dynamic.values
            if not key.startswith("-:")
        ]

    def codes(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> CodedMatrix:
        module = name.removesuffix(".weight")
        out_features, in_features = shape
        matching = (args for modules, args in self._exceptions if modules.matches(module))
        bits, group, symmetric, act_order = next(matching, self._args)
        groups = group_count(in_features, group)
        words = files.raw(f"{module}.qweight", (word_count(in_features, bits), out_features), [torch.int32])
        zero_words = files.raw(f"{module}.qzeros", (groups, word_count(out_features, bits)), [torch.int32])
        # Version 1 subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
        zeros = unpacked(zero_words + _ONES[bits] * self._zeros_less_one, bits)[:, :out_features].T
        if symmetric and (zeros != 1 << bits - 1).any():
            raise files.fault(
                f"{module}.qzeros", "is not symmetric: `sym` or `checkpoint_format` in config.json is wrong"
            )
        order = read_order(files, f"{module}.g_idx", in_features, group, act_order)
        scales = read_scales(files, f"{module}.scales", (groups, out_features)).T
        return integer_matrix(
            unpacked(words.T, bits)[:, :in_features], bits, group, scales, None if symmetric else zeros, order
        )


class AWQ(_Int32Packed):
    def __init__(self, settings: Config) -> None:
        choice(settings, "bits", [4], 4)
        choice(settings, "version", ["gemm"], "gemm")
        choice(settings, "format", ["gemm"], "gemm")
        choice(settings, "backend", ["autoawq", "auto"], "auto")
        choice(settings, "zero_point", [True], True)
        self._group = checked_group(settings, "group_size", settings.values.get("group_size", 128))

    def codes(self, files: SafeTensors, name: str, shape: tuple[int, int]) -> CodedMatrix:
        module = name.removesuffix(".weight")
        out_features, in_features = shape
        groups = group_count(in_features, self._group)

        def by_output(part: str, count: int) -> torch.Tensor:
            fields = unpacked(files.raw(f"{module}.{part}", (count, word_count(out_features, 4)), [torch.int32]), 4)
            return fields.view(count, -1, 8)[..., _AWQ_PLACES].flatten(1)[:, :out_features].T

        codes = by_output("qweight", in_features)
        zeros = by_output("qzeros", groups)
        return integer_matrix(
            codes, 4, self._group, read_scales(files, f"{module}.scales", (groups, out_features)).T, zeros
        )
