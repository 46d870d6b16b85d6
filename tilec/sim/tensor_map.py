"""Tensor maps: the host's description of an array and a box, for TMA copies.

The hardware's 128 bytes are opaque, so the simulator has its own encoding, which holds the same
facts and obeys the limits of `cuTensorMapEncodeTiled` and `cuTensorMapEncodeIm2col`.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilec.sim.errors import SimError
from tilec.sim.lanes import Array
from tilec.sim.ptx.floats import FORMATS
from tilec.sim.ptx.types import BITS

MAP_BYTES = 128
MAX_RANK = 5
UNIT = 16  # TMA and the tensor cores move whole 16-byte units of shared memory
WINDOW_BITS = {3: 16, 4: 8, 5: 5}  # of im2col's corners and offsets, by the array's rank
_MAGIC = b"tensrmap"
_LAYOUT = struct.Struct("<8sQ4s3B?5I5Q5H3h3h3h16x")
_TYPES = {FORMATS[t].dtype: t for t in ("f16", "bf16", "f32", "f64")}
_TYPES |= {np.dtype(np.int32): "s32", np.dtype(np.int64): "s64"}


class Window(NamedTuple):
    """Where a filter's first tap may lie on an axis: from `lower` to `extent - 1 + upper`."""

    lower: int
    upper: int
    step: int


class Tensor(NamedTuple):
    """A decoded map. Axes are innermost first, as PTX coordinates are; strides are in bytes."""

    address: int
    type: str
    swizzle: int
    padded_fp4: bool  # if so, `extents` and `box` count bytes, and coordinates count halves of one
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]  # for im2col: channels and pixels
    windows: tuple[Window, ...]  # for im2col

    @property
    def itemsize(self) -> int:
        return BITS[self.type] // 8


class TensorMap:
    """A kernel argument that lets TMA copy boxes of an array. `bytes(map)` gives its raw bytes.

    Args:
        array: The tensor. A reduction takes its type from it.
        box: One size per axis, in the array's order.
        swizzle: The width in bytes of the shared-memory swizzle: 0, 32, 64 or 128.
        padded_fp4: Each byte holds two elements, which the box and the coordinates count, and every
            8 bytes land in a slot of 16.
        rounds: The map has the type TFLOAT32: a load rounds float32 elements to nearest even.
        im2col: As for `cuTensorMapEncodeIm2col`: the corners `lower` and `upper` and the strides
            `steps`, each with a number for every axis between the first and the last. The box is
            then (pixels, channels).
        shape: In place of the array's own, for a map that no NumPy view describes.
        strides: Likewise, in bytes.

    Raises:
        SimError: The driver's `cuTensorMapEncodeTiled` would refuse it.

    Example:
        ```python
        tiles = ct.sim.TensorMap(np.zeros((256, 256), np.float16), (128, 64), swizzle=128)
        assert len(bytes(tiles)) == 128
        ```
    """

    def __init__(
        self,
        array: Array,
        box: Sequence[int],
        swizzle: int = 0,
        *,
        padded_fp4: bool = False,
        rounds: bool = False,
        im2col: Mapping[str, Sequence[int]] | None = None,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
    ):
        self.shape, self.strides = tuple(shape or array.shape), tuple(strides or array.strides)
        self.array, self.box, self.swizzle = array, tuple(map(int, box)), swizzle
        self.padded_fp4, self.rounds, self.im2col = padded_fp4, rounds, im2col
        if problem := self._rank_problem() or self._problem():
            raise SimError(
                f"no tensor map for shape {self.shape}, byte strides {self.strides}, "
                f"box {self.box} and swizzle {swizzle}: {problem}"
            )

    def _windows(self) -> list[Window]:
        rows = [self.im2col[key] for key in ("lower", "upper", "steps")] if self.im2col else []
        return [Window(*map(int, axis)) for axis in zip(*rows, strict=True)]

    def _rank_problem(self) -> str | None:
        rank = len(self.shape)
        if self.im2col is None:
            fits = 1 <= rank <= MAX_RANK and len(self.box) == rank
            return None if fits else "the array and the box must have the same rank, from 1 to 5"
        if rank not in WINDOW_BITS or len(self.box) != 2:
            return "im2col takes an array of rank 3 to 5, and a box of pixels and channels"
        lengths = {key: len(row) for key, row in self.im2col.items()}
        if lengths != dict.fromkeys(("lower", "upper", "steps"), rank - 2):
            return f"im2col takes `lower`, `upper` and `steps`, with {rank - 2} numbers each"
        return None

    def _problem(self) -> str | None:
        array, box = self.array, self.box
        # The stride of an axis of extent 1 is never used, and NumPy leaves it arbitrary.
        outer = [s for s, n in zip(self.strides[:-1], self.shape, strict=False) if n > 1]
        row, align = box[-1] * array.itemsize, 32 if self.padded_fp4 else 16
        sizes = box[1:] if self.im2col else box
        rules = {
            "the swizzle must be 0, 32, 64 or 128": self.swizzle in (0, 32, 64, 128),
            "elements must have 1, 2, 4 or 8 bytes": array.itemsize in (1, 2, 4, 8),
            "only float32 can be rounded": array.dtype == np.float32 or not self.rounds,
            "extents must be from 1 to 2^31": all(1 <= n <= 2**31 for n in self.shape),
            f"the array must start at a multiple of {align} bytes": array.ctypes.data % align == 0,
            "the last axis must be contiguous": self.shape[-1] == 1
            or self.strides[-1] == array.itemsize,
            f"strides must be multiples of {align} bytes, from 0 and below 2^40": all(
                s % align == 0 and 0 <= s < 2**40 for s in outer
            ),
            "box sizes must be from 1 to 256": all(1 <= n <= 256 for n in sizes),
            "a row of the box must be a multiple of 16 bytes": row % 16 == 0,
            "a row of the box must not be wider than the swizzle": row <= (self.swizzle or row),
        }
        if self.padded_fp4:
            rules |= {
                "padded fp4 needs an array of bytes": array.itemsize == 1,
                "padded fp4 needs a box 128 elements wide": box[-1] == 128,
                "padded fp4 needs rows that are multiples of 64 bytes": self.shape[-1] % 64 == 0,
            }
        if windows := self._windows():
            limit = 1 << (WINDOW_BITS[len(self.shape)] - 1)
            rules |= {
                "the box must have from 1 to 1024 pixels": 1 <= box[0] <= 1024,
                f"the corners must be from {-limit} to {limit - 1}": all(
                    -limit <= corner < limit for window in windows for corner in window[:2]
                ),
                "the steps must be from 1 to 8": all(1 <= x.step <= 8 for x in windows),
                "the corners must enclose a pixel": all(
                    x.lower < n + x.upper for x, n in zip(windows, self.shape[1:], strict=False)
                ),
            }
        return next((rule for rule, holds in rules.items() if not holds), None)

    def __bytes__(self) -> bytes:
        array, windows = self.array, self._windows()
        strides = [s * (n > 1) for s, n in zip(self.strides, self.shape, strict=True)]
        box = (*self.box[:-1], self.box[-1] // 2) if self.padded_fp4 else self.box
        rows = (self.shape, strides, box)
        axes = [n for row in rows for n in (*row[::-1], *[0] * MAX_RANK)[:MAX_RANK]]
        corners = [n for window in windows[::-1] for n in window] + [0] * (9 - 3 * len(windows))
        name = (
            "tf32" if self.rounds else _TYPES.get(array.dtype, f"u{8 * array.itemsize}")
        ).encode()
        counts = len(self.shape), len(windows), self.swizzle, self.padded_fp4
        return _LAYOUT.pack(_MAGIC, array.ctypes.data, name, *counts, *axes, *corners)


def decode_map(data: bytes) -> Tensor:
    magic, address, name, rank, spatial, swizzle, padded, *axes = _LAYOUT.unpack(data)
    if magic != _MAGIC:
        raise SimError("the descriptor operand does not point at a tensor map")
    extents, strides, box = (tuple(axes[i * MAX_RANK :][:rank]) for i in range(3))
    windows = tuple(Window(*axes[3 * (MAX_RANK + i) :][:3]) for i in range(spatial))
    name, box = name.rstrip(b"\0").decode(), box[:2] if windows else box
    return Tensor(address, name, swizzle, padded, extents, strides, box, windows)


def swizzled(address: Array, width: int | Array) -> Array:
    """Where TMA and wgmma keep a shared address: bits from 7 up permute the 16-byte units.

    A width of 16 bytes is no swizzle.
    """
    return address ^ ((address >> 3) & (width - 16))
