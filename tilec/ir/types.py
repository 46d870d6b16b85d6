"""The types of IR values, and what a launch may promise about an array."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilec.ir.bits import padded_shape
from tilec.ir.dtypes import DType, int32


@dataclass(frozen=True)
class TileType:
    """Every extent is positive. A scalar is a tile of shape ()."""

    dtype: DType
    shape: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def padded(self) -> TileType:
        """With each extent raised to a power of two, as code generation holds it."""
        return TileType(self.dtype, padded_shape(self.shape))

    def __str__(self) -> str:
        return self.dtype.short + (f"[{'x'.join(map(str, self.shape))}]" if self.shape else "")


@dataclass(frozen=True)
class ArrayType:
    """A strided array in global memory; its extents and strides have `index_dtype`."""

    dtype: DType
    ndim: int
    index_dtype: DType = int32

    def __str__(self) -> str:
        return f"array<{self.dtype.short}, {self.ndim}, {self.index_dtype.short}>"


@dataclass(frozen=True)
class ListType:
    """A list of arrays of one type, indexed at run time."""

    element: ArrayType

    def __str__(self) -> str:
        return f"list<{self.element}>"


Type = TileType | ArrayType | ListType


@dataclass(frozen=True)
class ArrayFacts:
    """What holds for an array argument, or for every array of a list. Tuples go by axis.

    Strides count elements and are never negative.
    """

    extents: tuple[int | None, ...]  # The value, where it is fixed.
    extent_divisors: tuple[int, ...]
    strides: tuple[int | None, ...]
    stride_divisors: tuple[int, ...]
    alignment: int  # Of the base address, in bytes.
    # Arguments that share a group may overlap. With none, an argument overlaps no other.
    alias_groups: tuple[int, ...] = ()
    self_overlap: bool = False  # Two indices, or two arrays of the list, may share an address.
    small: bool = False  # Every element lies less than 2**31 bytes past the base.
    nonempty: bool = False  # Every extent and every stride is at least 1.

    @staticmethod
    def unknown(array: ArrayType) -> ArrayFacts:
        nothing, ones = (None,) * array.ndim, (1,) * array.ndim
        return ArrayFacts(nothing, ones, nothing, ones, array.dtype.itemsize)
