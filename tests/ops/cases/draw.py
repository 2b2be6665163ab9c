"""What builders draw their arguments from."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch

from tokenmill import ops

F32, F16, BF16 = DTYPES = torch.float32, torch.float16, torch.bfloat16
F8 = torch.float8_e4m3fn
GUARD = 96  # exact in every dtype


class Draw(random.Random):
    """Seeded sizes and tensors. Seed 0 has no rows, 1 has one, and 2 many. Odd seeds give strided views."""

    def __init__(self, seed):
        super().__init__(seed)
        self.index, self.generator, self.guarded = seed, torch.Generator().manual_seed(seed), []

    def rows(self, many=301):
        return (0, 1, many)[self.index] if self.index < 3 else self.randint(2, 29)

    def width(self):
        return self.choice([1, 3, 15, 16, 33, 64, self.randint(17, 99), self.randint(100, 300), 257])

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)

    def embed(self, values, fill):
        """(the values as a view, the memory around them)"""
        margin = 3 * (self.index % 2)
        shape = (*values.shape[:-1], values.shape[-1] + margin)
        memory = torch.full((torch.Size(shape).numel() + 130,), fill).to(values.dtype)
        return memory[65:-65].view(shape)[..., margin:].copy_(values), memory

    def floats(self, dtype, *shape, scale=1.0):
        """An input amid NaN, which a stray read would spread."""
        return self.embed((self.normal(*shape) * scale).to(dtype), torch.nan)[0]

    def out(self, dtype, *shape):
        """A tensor to be written, amid guard values."""
        view, memory = self.embed(self.normal(*shape).to(dtype), GUARD)
        self.guarded.append((view, memory))
        return view

    def codes(self, kind, *shape):
        """Random bytes of "int8", "int4" or "fp8" codes, amid guard values."""
        values = (self.normal(*shape) * 60).to(F8) if kind == "fp8" else self.integers(-128, 128, *shape).to(torch.int8)
        return self.embed(values, GUARD)

    def quantized(self, kind, *shape, groups=1, dtype=F32, scale=1.0):
        """A `QuantizedTensor` with values of about `scale`."""
        *lead, width = shape
        codes = self.codes(kind, *lead, width // 2 if kind == "int4" else width)[0]
        scales = self.floats(dtype, *lead, groups, scale=scale / (5 if kind == "int4" else 70))
        return ops.QuantizedTensor(codes, scales, nibbles=-1 if kind == "int4" else None)

    def guards_are_intact(self):
        for view, memory in self.guarded:
            rest = memory.float().clone()
            rest.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(GUARD)
            if not (rest == GUARD).all():
                return False
        return True


class Case(NamedTuple):
    operator: str
    label: str
    build: Callable
    core: bool = False  # the core cases reach every kernel, and every tile of the product

    def __str__(self):
        return f"{self.operator}-{self.label}"
