"""Ops that move elements along one axis. An `index` is an int32 tile of positions on it."""

import numpy as np

from tilec.ir import dtypes
from tilec.ir.bits import is_power_of_two
from tilec.ir.core import Op, OpDef
from tilec.ir.numerics import Array, bits
from tilec.ir.ops.rules import require, tile
from tilec.ir.types import TileType


def _check_index(op: Op, indexed: tuple[int, ...]) -> tuple[int, ...]:
    """On every other axis, the tile that is indexed has the index's extent, or 1."""
    index, axis = tile(op, op["index"]), op.attrs["axis"]
    require(index.dtype is dtypes.int32, op, "an int32 index")
    require(len(index.shape) == len(indexed) > axis, op, f"tiles of one rank, with an axis {axis}")
    pairs = enumerate(zip(indexed, index.shape, strict=True))
    require(all(i == axis or n in (1, m) for i, (n, m) in pairs), op, "shapes that go together")
    return index.shape


def _infer_flip(op: Op) -> TileType:
    x = tile(op, op["x"])
    require(is_power_of_two(x.shape[op.attrs["axis"]]), op, "a power of two along its axis")
    return x


def _infer_take(op: Op) -> TileType:
    x = tile(op, op["x"])
    return TileType(x.dtype, _check_index(op, x.shape))


def _infer_scatter_add(op: Op) -> TileType:
    x = tile(op, op["x"])
    require(_check_index(op, op.attrs["shape"]) == x.shape, op, "an index for each element")
    require(x.dtype.bitwidth >= 32 and not x.dtype.restricted, op, "numbers of 32 or 64 bits")
    return TileType(x.dtype, op.attrs["shape"])


def _take(op: Op, x: Array, index: Array) -> Array:
    axis = op.attrs["axis"]
    return np.take_along_axis(bits(x), index % x.shape[axis], axis).view(x.dtype)


def _scatter_add(op: Op, x: Array, index: Array) -> Array:
    axis, shape = op.attrs["axis"], op.attrs["shape"]
    inside = (index >= 0) & (index < shape[axis])
    places = [line % n for line, n in zip(inside.nonzero(), shape, strict=True)]
    places[axis] = index[inside]
    total = np.zeros(shape, x.dtype)
    with np.errstate(all="ignore"):
        np.add.at(total, tuple(places), x[inside])
    return total


flip = OpDef("flip(x; axis)", _infer_flip, lambda op, x: np.flip(x, op.attrs["axis"]))
# The element of `x` at each index. One that is outside the axis gives any value.
take = OpDef("take(x, index; axis)", _infer_take, _take)
# The reverse of `take`: each element of `x` is added, in any order, to a tile of zeros at its
# index. One whose index is outside the axis is left out.
scatter_add = OpDef("scatter_add(x, index; axis, shape)", _infer_scatter_add, _scatter_add)
