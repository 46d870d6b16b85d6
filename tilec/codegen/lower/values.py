"""What one thread holds for a value of machine IR."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from tilec.codegen.layout.linear import Layout
from tilec.codegen.layout.shared import Buffer
from tilec.codegen.layout.trim import UNTRIMMED, Trim
from tilec.codegen.thread.code import Reg
from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.ir.types import ArrayFacts, ArrayType

FLOAT_TYPES = {
    dtypes.float16: "half",
    dtypes.bfloat16: "bfloat",
    dtypes.float32: "float",
    dtypes.tfloat32: "float",
    dtypes.float64: "double",
}


def register_type(dtype: DType) -> str:
    """Floats of 8 bits or fewer are held as their bits."""
    if dtype is dtypes.bool_:
        return "i1"
    return FLOAT_TYPES.get(dtype) or f"i{8 * dtype.itemsize}"


@dataclass(frozen=True)
class Fragment:
    """A thread's part of a tile. Each key is what the register bits add to an element's number."""

    layout: Layout
    size: int
    regs: dict[int, Reg]
    trim: Trim = field(default=UNTRIMMED, kw_only=True)  # The keys beyond it hold zeros.

    @property
    def type(self) -> str:
        return next(iter(self.regs.values())).type


@dataclass(frozen=True)
class SharedTile:
    """A tile at `offset + stage * unit` in a buffer. `owner` is as in `Touch`."""

    buffer: Buffer
    layout: Layout
    type: str
    offset: int = 0
    stage: Reg | None = None
    unit: int = 1
    owner: Hashable = None
    trim: Trim = field(default=UNTRIMMED, kw_only=True)  # Of byte offsets.

    @property
    def size(self) -> int:
        return 1 << len(self.layout.columns)


@dataclass(frozen=True)
class ArrayRef:
    type: ArrayType
    facts: ArrayFacts
    base: Reg
    extents: tuple[Reg, ...]
    strides: tuple[Reg, ...]

    @property
    def fields(self) -> list[Reg]:
        return [self.base, *self.extents, *self.strides]


@dataclass(frozen=True)
class ListRef:
    table: Reg
    length: Reg

    @property
    def fields(self) -> list[Reg]:
        return [self.table, self.length]
