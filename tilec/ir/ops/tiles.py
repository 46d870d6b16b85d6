"""Ops that make tiles, rearrange them, or combine their elements."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilec.ir import dtypes, numerics
from tilec.ir.core import Op, OpDef
from tilec.ir.numerics import Array
from tilec.ir.ops.rules import is_index, require, tile
from tilec.ir.types import ArrayType, ListType, TileType, Type


def _infer_constant(op: Op) -> TileType:
    found: TileType = op.attrs["type"]
    python = {"bool": bool, "float": float}.get(found.dtype.kind, int)
    op.attrs["value"] = value = python(op.attrs["value"])
    if python is float and value and math.isfinite(value):
        op.attrs["value"] = float(numerics.convert(value, found.dtype))
    return found


def _infer_broadcast(op: Op) -> TileType:
    x, shape = tile(op, op["x"]), op.attrs["shape"]
    fits = len(x.shape) == len(shape) and all(
        n in (1, m) for n, m in zip(x.shape, shape, strict=True)
    )
    require(fits, op, f"a shape that stretches to {shape}")
    return TileType(x.dtype, shape)


def _infer_reshape(op: Op) -> TileType:
    x, shape = tile(op, op["x"]), op.attrs["shape"]
    require(x.size == math.prod(shape), op, f"as many elements as {shape}")
    return TileType(x.dtype, shape)


def _infer_permute(op: Op) -> TileType:
    x, axes = tile(op, op["x"]), op.attrs["axes"]
    require(sorted(axes) == list(range(len(x.shape))), op, f"one axis for each of {axes}")
    return TileType(x.dtype, tuple(x.shape[axis] for axis in axes))


def _infer_cat(op: Op) -> TileType:
    (x, y), axis = (tile(op, v) for v in op.operands), op.attrs["axis"]
    others = [(v.dtype, len(v.shape), v.shape[:axis], v.shape[axis + 1 :]) for v in (x, y)]
    require(others[0] == others[1], op, f"two tiles that differ only along axis {axis}")
    return TileType(x.dtype, (*x.shape[:axis], x.shape[axis] + y.shape[axis], *x.shape[axis + 1 :]))


def _infer_extract(op: Op) -> TileType:
    x, index, shape = tile(op, op["x"]), op.rest, op.attrs["shape"]
    require(len(index) == len(shape) == len(x.shape), op, "an index and an extent for each axis")
    require(all(map(is_index, index)), op, "integer scalars as indices")
    require(all(n <= m for n, m in zip(shape, x.shape, strict=True)), op, f"at least {shape}")
    return TileType(x.dtype, shape)


def _infer_scan(op: Op) -> list[TileType]:
    types, (combiner,) = [tile(op, x) for x in op.operands], op.blocks
    require(len({t.shape for t in types}) == 1, op, "tiles of one shape")
    require(0 <= op.attrs["axis"] < len(types[0].shape), op, f"an axis {op.attrs['axis']}")
    scalars: list[Type] = [TileType(t.dtype) for t in types]
    takes, gives = [x.type for x in combiner.args], [x.type for x in combiner.results]
    require(takes == scalars * 2 and gives == scalars, op, "a combiner of the same dtypes")
    return types


def _infer_reduce(op: Op) -> list[TileType]:
    types = _infer_scan(op)
    shape = tuple(1 if i == op.attrs["axis"] else n for i, n in enumerate(types[0].shape))
    return [TileType(t.dtype, shape) for t in types]


# The accumulators that each type of input allows. The first is the one that `matmul` uses.
MMA_ACCUMULATORS = {
    dtypes.float16: (dtypes.float16, dtypes.float32),
    dtypes.float8_e4m3fn: (dtypes.float16, dtypes.float32),
    dtypes.float8_e5m2: (dtypes.float16, dtypes.float32),
    dtypes.bfloat16: (dtypes.float32,),
    dtypes.tfloat32: (dtypes.float32,),
    dtypes.float32: (dtypes.float32,),
    dtypes.float64: (dtypes.float64,),
    dtypes.int8: (dtypes.int32,),
    dtypes.uint8: (dtypes.int32,),
}
MMA_MIXTURES = ({dtypes.int8, dtypes.uint8}, {dtypes.float8_e4m3fn, dtypes.float8_e5m2})
# How many elements may share a scale, by the dtypes of the elements and the scale. A uint8 is two
# 4-bit floats, the lower first.
SCALE_BLOCKS = {
    (dtypes.float8_e4m3fn, dtypes.float8_e8m0fnu): (32,),
    (dtypes.float8_e5m2, dtypes.float8_e8m0fnu): (32,),
    (dtypes.float4_e2m1fn, dtypes.float8_e8m0fnu): (16, 32),
    (dtypes.float4_e2m1fn, dtypes.float8_e4m3fn): (16,),
    (dtypes.float4_e2m1fn, dtypes.float8_e5m3fnu): (16,),
    (dtypes.uint8, dtypes.float8_e8m0fnu): (16,),
    (dtypes.uint8, dtypes.float8_e4m3fn): (8,),
}


def _check_scales(op: Op, a: TileType, b: TileType, acc: TileType) -> None:
    require(len(op.rest) == 2, op, "no scales, or those of both operands")
    (*batch, m, k), n, (of_a, of_b) = a.shape, b.shape[-1], (tile(op, x) for x in op.rest)
    counts = [k / size for size in SCALE_BLOCKS.get((a.dtype, of_a.dtype), ())]
    require(of_a.shape in [(*batch, m, count) for count in counts], op, "scales that suit A")
    require(of_b.shape in [(*batch, count, n) for count in counts], op, "scales that suit B")
    alike = (a.dtype, of_a.dtype, acc.dtype) == (b.dtype, of_b.dtype, dtypes.float32)
    require(alike, op, "dtypes that go together")


def _infer_mma(op: Op) -> TileType:
    a, b, acc = (tile(op, x) for x in op.operands[:3])
    require(len(a.shape) == len(b.shape) == len(acc.shape) in (2, 3), op, "rank 2 or rank 3")
    *batch, m, n = acc.shape
    k = a.shape[-1]
    require((a.shape, b.shape) == ((*batch, m, k), (*batch, k, n)), op, "shapes MxK, KxN and MxN")
    if op.rest:
        _check_scales(op, a, b, acc)
        return acc
    same = a.dtype is b.dtype or {a.dtype, b.dtype} in MMA_MIXTURES
    require(same and acc.dtype in MMA_ACCUMULATORS.get(a.dtype, ()), op, "dtypes that go together")
    return acc


def _constant(op: Op) -> Array:
    found = op.attrs["type"]
    value = np.array(op.attrs["value"], found.dtype.numpy)
    return np.broadcast_to(value, found.shape) if found.shape else value


def _undefined(op: Op) -> Any:
    found = op.attrs["type"]
    if isinstance(found, ListType):
        return []
    shape = (0,) * found.ndim if isinstance(found, ArrayType) else found.shape
    return np.zeros(shape, found.dtype.numpy)


def _extract(op: Op, x: Array, *index: Array) -> Array:
    shape = op.attrs["shape"]
    starts = [int(i) * n for i, n in zip(index, shape, strict=True)]
    found = np.zeros(shape, x.dtype)
    if all(0 <= start < n for start, n in zip(starts, x.shape, strict=True)):
        part = x[tuple(slice(at, at + n) for at, n in zip(starts, shape, strict=True))]
        found[tuple(map(slice, part.shape))] = part
    return found


Combiner = Callable[..., Sequence[Array]]


def _reduce(op: Op, *tiles: Array, combine: Combiner) -> list[Array]:
    rows = [np.moveaxis(x, op.attrs["axis"], 0) for x in tiles]
    while paired := len(rows[0]) // 2 * 2:
        pairs = combine(*(x[:paired:2] for x in rows), *(x[1::2] for x in rows))
        rows = [np.concatenate([pair, x[paired:]]) for pair, x in zip(pairs, rows, strict=True)]
    return [np.moveaxis(x, 0, op.attrs["axis"]) for x in rows]


def _scan(op: Op, *tiles: Array, combine: Combiner) -> list[Array]:
    direction = -1 if op.attrs["reverse"] else 1
    rows = [np.moveaxis(x, op.attrs["axis"], 0)[::direction] for x in tiles]
    for level in range((len(rows[0]) - 1).bit_length()):
        gap = 1 << level
        tails = combine(*(x[:-gap] for x in rows), *(x[gap:] for x in rows))
        rows = [np.concatenate([x[:gap], tail]) for x, tail in zip(rows, tails, strict=True)]
    return [np.moveaxis(x[::direction], 0, op.attrs["axis"]) for x in rows]


def _times_scales(x: Array, scales: Array, axis: int) -> Array:
    if x.dtype == np.uint8:
        halves = np.stack([x & 15, x >> 4], axis).view(dtypes.float4_e2m1fn.numpy)
        x = halves.reshape(*(2 * n if i == x.ndim + axis else n for i, n in enumerate(x.shape)))
    spread = np.repeat(scales.astype(np.float64), x.shape[axis] // scales.shape[axis], axis)
    return numerics.convert(x.astype(np.float64) * spread, dtypes.bfloat16)


def _mma(op: Op, a: Array, b: Array, acc: Array, *scales: Array) -> Array:
    with np.errstate(all="ignore"):
        if scales:
            a, b = _times_scales(a, scales[0], -1), _times_scales(b, scales[1], -2)
        # Sums of products of bytes stay far below 2**53, so float64 is exact for them.
        total = a.astype(np.float64) @ b.astype(np.float64) + acc.astype(np.float64)
    dtype = dtypes.FROM_NUMPY[acc.dtype]
    return numerics.convert(total.astype(np.int64) if dtype.is_integer else total, dtype)


# The value is a Python number. A float is rounded to the dtype.
constant = OpDef("constant(; type, value)", _infer_constant, _constant)
# Stands for a value, of any type, on a path that never reads it.
undefined = OpDef("undefined(; type)", lambda op: op.attrs["type"], _undefined)
# 0, 1, ..., size - 1.
iota = OpDef(
    "iota(; size)",
    lambda op: TileType(dtypes.int32, (op.attrs["size"],)),
    lambda op: np.arange(op.attrs["size"], dtype=np.int32),
)

# To a shape of the operand's rank.
broadcast = OpDef(
    "broadcast(x; shape)", _infer_broadcast, lambda op, x: np.broadcast_to(x, op.attrs["shape"])
)
reshape = OpDef("reshape(x; shape)", _infer_reshape, lambda op, x: np.reshape(x, op.attrs["shape"]))
permute = OpDef("permute(x; axes)", _infer_permute, lambda op, x: np.transpose(x, op.attrs["axes"]))
cat = OpDef("cat(x, y; axis)", _infer_cat, lambda op, *xs: np.concatenate(xs, op.attrs["axis"]))
# The index counts sub-tiles. What lies outside `x` reads as zeros.
extract = OpDef("extract(x, *index; shape)", _infer_extract, _extract)

# Both take a block of pure scalar ops from (*left, *right) to their combination.
# `reduce` combines in any order, and leaves `axis` with an extent of 1. `scan` is inclusive, and
# `left` is what comes earlier in its direction. `evaluate` is also given `combine`, which
# runs the block on whole arrays.
reduce = OpDef("reduce(*tiles; axis)", _infer_reduce, _reduce)
scan = OpDef("scan(*tiles; axis)", _infer_scan, _scan, defaults={"reverse": False})

# a @ b + acc. With `fast`, sums of 8-bit floats may keep fewer digits. Outside its loop, the result
# would hold many registers throughout.
# With `scales`, each run along K of A and of B is first multiplied by its own.
# Only `passes.padding` sets `extents`: the batch, M, N and K that matter.
mma = OpDef(
    "mma(a, b, acc, *scales)",
    _infer_mma,
    _mma,
    pinned=True,
    defaults={"fast": False, "extents": None},
)
