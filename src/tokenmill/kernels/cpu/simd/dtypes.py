"""Element types of vectors and pointers."""

from dataclasses import dataclass
from typing import Literal

from llvmlite import ir


@dataclass(frozen=True)
class DType:
    name: str
    kind: Literal["float", "signed", "unsigned"]
    bits: int

    def __repr__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def llvm(self) -> ir.Type:
        """Floats narrower than 32 bits are only ever stored, so they travel as integers."""
        if self.kind == "float" and self.bits >= 32:
            return ir.FloatType() if self.bits == 32 else ir.DoubleType()
        return ir.IntType(self.bits)


F64 = DType("float64", "float", 64)
F32 = DType("float32", "float", 32)
F16 = DType("float16", "float", 16)
BF16 = DType("bfloat16", "float", 16)
F8 = DType("float8_e4m3fn", "float", 8)
I64 = DType("int64", "signed", 64)
I32 = DType("int32", "signed", 32)
I16 = DType("int16", "signed", 16)
I8 = DType("int8", "signed", 8)
U64 = DType("uint64", "unsigned", 64)
U32 = DType("uint32", "unsigned", 32)
U16 = DType("uint16", "unsigned", 16)
U8 = DType("uint8", "unsigned", 8)
MASK = DType("bool", "unsigned", 1)

# Torch and Numba spell these names as we do. A torch bool takes a byte.
BY_NAME = {dtype.name: dtype for dtype in (F64, F32, F16, BF16, F8, I64, I32, I16, I8, U64, U32, U16, U8)}
BY_NAME["bool"] = U8
