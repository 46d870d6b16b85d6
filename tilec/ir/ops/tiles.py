"""Ops that make tiles, rearrange them, or combine their elements."""

import math

from tilec.ir import dtypes
from tilec.ir.core import Op, OpDef
from tilec.ir.ops.rules import is_index, require, tile
from tilec.ir.types import TileType, Type


def _infer_constant(op: Op) -> TileType:
    found: TileType = op.attrs["type"]
    python = {"bool": bool, "float": float}.get(found.dtype.kind, int)
    op.attrs["value"] = python(op.attrs["value"])
    return found


def _infer_broadcast(op: Op) -> TileType:
    x, shape = tile(op, op.operands[0]), op.attrs["shape"]
    fits = len(x.shape) == len(shape) and all(
        n in (1, m) for n, m in zip(x.shape, shape, strict=True)
    )
    require(fits, op, f"a shape that stretches to {shape}")
    return TileType(x.dtype, shape)


def _infer_reshape(op: Op) -> TileType:
    x, shape = tile(op, op.operands[0]), op.attrs["shape"]
    require(x.size == math.prod(shape), op, f"as many elements as {shape}")
    return TileType(x.dtype, shape)


def _infer_permute(op: Op) -> TileType:
    x, axes = tile(op, op.operands[0]), op.attrs["axes"]
    require(sorted(axes) == list(range(len(x.shape))), op, f"one axis for each of {axes}")
    return TileType(x.dtype, tuple(x.shape[axis] for axis in axes))


def _infer_cat(op: Op) -> TileType:
    x, y = (tile(op, v) for v in op.operands)
    require(x == y, op, "two tiles of one type")
    return TileType(x.dtype, tuple(n << (i == op.attrs["axis"]) for i, n in enumerate(x.shape)))


def _infer_extract(op: Op) -> TileType:
    x, index, shape = tile(op, op.operands[0]), op.operands[1:], op.attrs["shape"]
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


def _infer_mma(op: Op) -> TileType:
    a, b, acc = (tile(op, x) for x in op.operands)
    require(len(a.shape) == len(b.shape) == len(acc.shape) in (2, 3), op, "rank 2 or rank 3")
    *batch, m, n = acc.shape
    k = a.shape[-1]
    require((a.shape, b.shape) == ((*batch, m, k), (*batch, k, n)), op, "shapes MxK, KxN and MxN")
    same = a.dtype is b.dtype or {a.dtype, b.dtype} == {dtypes.int8, dtypes.uint8}
    require(same and acc.dtype in MMA_ACCUMULATORS.get(a.dtype, ()), op, "dtypes that go together")
    return acc


# Attributes: type, and value, a Python number that the dtype holds exactly.
constant = OpDef("constant", _infer_constant)
# Stands for a value, of any `type`, on a path that never reads it.
undefined = OpDef("undefined", lambda op: op.attrs["type"])
# 0, 1, ..., size - 1.
iota = OpDef("iota", lambda op: TileType(dtypes.int32, (op.attrs["size"],)))

broadcast = OpDef("broadcast", _infer_broadcast)  # Attribute: shape, of the operand's rank.
reshape = OpDef("reshape", _infer_reshape)  # Attribute: shape.
permute = OpDef("permute", _infer_permute)  # Attribute: axes.
cat = OpDef("cat", _infer_cat)  # Attribute: axis.
# (x, *index), attribute shape. The index counts sub-tiles; one out of range gives zeros.
extract = OpDef("extract", _infer_extract)

# Both take several tiles and a block of pure scalar ops from (*left, *right) to their combination.
# `reduce` combines in any order, and leaves `axis` with an extent of 1. `scan` is inclusive, and
# `left` is what comes earlier in its direction.
reduce = OpDef("reduce", _infer_reduce)
scan = OpDef("scan", _infer_scan, defaults={"reverse": False})

mma = OpDef("mma", _infer_mma)  # (a, b, acc) gives a @ b + acc.
