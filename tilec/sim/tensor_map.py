"""Tensor maps: the host's description of an array and a box, for TMA copies.

The hardware's 128 bytes are opaque, so the simulator has its own encoding, which holds the same
facts and obeys the limits of `cuTensorMapEncodeTiled`.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilec.sim.errors import SimError
from tilec.sim.lanes import Array

MAP_BYTES = 128
MAX_RANK = 5
UNIT = 16  # TMA moves whole 16-byte units
_MAGIC = b"tensrmap"
_LAYOUT = struct.Struct("<8sQ3H2x5Q5Q5H14x")


class Tensor(NamedTuple):
    """A decoded map. Axes are innermost first, as PTX coordinates are; strides are in bytes."""

    address: int
    itemsize: int
    swizzle: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.itemsize

    def units(self, corners: Array) -> tuple[Array, Array]:
        """By box and unit: the address, and how many of its bytes are inside the array."""
        if (corners[0] * self.itemsize % UNIT).any():
            raise SimError("a TMA box must start at a multiple of 16 bytes in its row")
        if self.box[0] * self.itemsize < self.swizzle:
            raise SimError(
                "a box narrower than its swizzle is not supported: no case fixes its layout"
            )
        column = corners[0, :, None] * self.itemsize
        column = column + np.arange(0, self.box[0] * self.itemsize, UNIT)
        used = np.clip(self.extents[0] * self.itemsize - column, 0, UNIT) * (column >= 0)
        address = self.address + column
        for axis in range(1, len(self.box)):
            index = (corners[axis, :, None] + np.arange(self.box[axis]))[:, :, None]
            inside = (index >= 0) & (index < self.extents[axis])
            address = (index * self.strides[axis] + address[:, None]).reshape(len(index), -1)
            used = (inside * used[:, None]).reshape(len(index), -1)
        return address, used


class TensorMap:
    """A kernel argument that lets TMA copy boxes of `array`.

    `box` has one size per axis, in the array's order. `swizzle` is the width in bytes of the
    shared-memory swizzle: 0, 32, 64 or 128. `bytes(map)` gives the parameter's raw bytes.
    """

    def __init__(self, array: Array, box: Sequence[int], swizzle: int = 0):
        self.array, self.box, self.swizzle = array, tuple(map(int, box)), swizzle
        if problem := self._problem():
            raise SimError(
                f"no tensor map for shape {array.shape}, byte strides {array.strides}, "
                f"box {self.box} and swizzle {swizzle}: {problem}"
            )

    def _problem(self) -> str | None:
        array, box = self.array, self.box
        if not 1 <= array.ndim <= MAX_RANK or len(box) != array.ndim:
            return "the array and the box must have the same rank, from 1 to 5"
        # The stride of an axis of extent 1 is never used, and NumPy leaves it arbitrary.
        outer = [s for s, n in zip(array.strides[:-1], array.shape, strict=False) if n > 1]
        row = box[-1] * array.itemsize
        rules = {
            "the swizzle must be 0, 32, 64 or 128": self.swizzle in (0, 32, 64, 128),
            "elements must have 1, 2, 4 or 8 bytes": array.itemsize in (1, 2, 4, 8),
            "extents must be from 1 to 2^31": all(1 <= n <= 2**31 for n in array.shape),
            "the array must start at a multiple of 16 bytes": array.ctypes.data % 16 == 0,
            "the last axis must be contiguous": array.shape[-1] == 1
            or array.strides[-1] == array.itemsize,
            "strides must be multiples of 16 bytes, from 0 and below 2^40": all(
                s % 16 == 0 and 0 <= s < 2**40 for s in outer
            ),
            "box sizes must be from 1 to 256": all(1 <= n <= 256 for n in box),
            "a row of the box must be a multiple of 16 bytes": row % 16 == 0,
            "a row of the box must not be wider than the swizzle": row <= (self.swizzle or row),
        }
        return next((rule for rule, holds in rules.items() if not holds), None)

    def __bytes__(self) -> bytes:
        array = self.array
        strides = [s * (n > 1) for s, n in zip(array.strides, array.shape, strict=True)]
        padding = [0] * (MAX_RANK - array.ndim)
        axes = [n for row in (array.shape, strides, self.box) for n in (*row[::-1], *padding)]
        header = _MAGIC, array.ctypes.data, array.ndim, array.itemsize, self.swizzle
        return _LAYOUT.pack(*header, *axes)


def decode_map(data: bytes) -> Tensor:
    magic, address, rank, itemsize, swizzle, *axes = _LAYOUT.unpack(data)
    if magic != _MAGIC:
        raise SimError("the descriptor operand does not point at a tensor map")
    extents, strides, box = (tuple(axes[i * MAX_RANK :][:rank]) for i in range(3))
    return Tensor(address, itemsize, swizzle, extents, strides, box)


def swizzled(address: Array, width: int | Array) -> Array:
    """Where TMA and wgmma keep a shared address: bits from 7 up permute the 16-byte units.

    A width of 16 bytes is no swizzle.
    """
    return address ^ ((address >> 3) & (width - 16))
