"""Arrays, and the ops that read and write them.

Every access tests its bounds: what lies outside the array reads as padding and is not written.
`check_bounds=False` is a promise that nothing does. `order` is "weak", "relaxed", "acquire",
"release" or "acq_rel", and `scope` is "none", "block", "cluster", "device" or "sys".
"""

from dataclasses import replace

from tilec.ir import dtypes
from tilec.ir.core import Effect, Op, OpDef
from tilec.ir.ops.rules import array, is_index, require, tile
from tilec.ir.types import ArrayType, ListType, TileType

ACCESS = {"check_bounds": True, "latency": None, "order": "weak", "scope": "none"}
TILED = ACCESS | {"allow_tma": True}
ATOMIC = {"check_bounds": True, "order": "acq_rel", "scope": "device"}


def _infer_slice(op: Op) -> ArrayType:
    bound = TileType(array(op).index_dtype)
    require([x.type for x in op.operands[1:]] == [bound, bound], op, f"two bounds of {bound}")
    return array(op)


def _infer_list_item(op: Op) -> ArrayType:
    items, index = op.operands
    require(isinstance(items.type, ListType) and is_index(index), op, "a list and an index")
    assert isinstance(items.type, ListType)
    return items.type.element


extent = OpDef("extent", lambda op: TileType(array(op).index_dtype))  # Attribute: axis.
stride = OpDef("stride", lambda op: TileType(array(op).index_dtype))  # Attribute: axis.
# (array, start, stop), attribute axis, with 0 <= start <= stop <= extent.
slice_ = OpDef("slice", _infer_slice)
# The memory from an array's base to its last element, as one axis with a stride of 1.
flatten = OpDef("flatten", lambda op: replace(array(op), ndim=1, index_dtype=dtypes.int64))
list_length = OpDef("list_length", lambda op: TileType(dtypes.int32))
list_item = OpDef("list_item", _infer_list_item)  # (list, index)


def _check_window(op: Op, first_index: int, shape: tuple[int, ...]) -> None:
    index = op.operands[first_index:]
    ranks = {array(op).ndim, len(index), len(shape), len(op.attrs["steps"])}
    require(len(ranks) == 1, op, "an index, an extent and a step for each axis")
    require(all(map(is_index, index)), op, "integer scalars as indices")


def _infer_load(op: Op) -> TileType:
    _check_window(op, 1, op.attrs["shape"])
    return TileType(array(op).dtype, op.attrs["shape"])


def _infer_store(op: Op) -> list[TileType]:
    value = tile(op, op.operands[1])
    _check_window(op, 2, value.shape)
    require(value.dtype is array(op).dtype, op, "a tile of the array's dtype")
    return []


# A window, in the array's own axis order, that starts at element `index * steps`. The product
# never wraps. Loading is (array, *index) with attributes shape, steps and padding, a number.
load = OpDef("load", _infer_load, effect=Effect.READ, defaults=TILED | {"padding": 0})
store = OpDef("store", _infer_store, effect=Effect.WRITE, defaults=TILED)  # (array, tile, *index)


def _infer_indexed(op: Op, values: int = 1) -> TileType:
    mask, *rest = (tile(op, x) for x in op.operands[1:])
    element, indices = TileType(array(op).dtype, mask.shape), rest[values:]
    require(mask.dtype is dtypes.bool_ and rest[:values] == [element] * values, op, str(element))
    require(len(indices) == array(op).ndim, op, "an index for each axis")
    require(all(i.dtype.is_integer and i.shape == mask.shape for i in indices), op, "one shape")
    return element


def _infer_scatter(op: Op) -> list[TileType]:
    _infer_indexed(op)
    return []


# These take (array, mask, value, *indices), all tiles of one shape. Indices count elements, and
# a negative one is outside. For `gather` the value is the padding.
gather = OpDef("gather", _infer_indexed, effect=Effect.READ, defaults=ACCESS)
scatter = OpDef("scatter", _infer_scatter, effect=Effect.WRITE, defaults=ACCESS)
# Attribute combine: "add", "min", "max", "and", "or", "xor" or "xchg". Gives the old values, and
# `value` where nothing was updated. Float "min" and "max" skip NaN.
atomic = OpDef("atomic", _infer_indexed, effect=Effect.READ | Effect.WRITE, defaults=ATOMIC)
# (array, mask, expected, desired, *indices) compares bits. Gives `expected` where masked off.
atomic_cas = OpDef(
    "atomic_cas",
    lambda op: _infer_indexed(op, 2),
    effect=Effect.READ | Effect.WRITE,
    defaults=ATOMIC,
)
