"""Arrays, and the ops that read and write them.

Every access tests its bounds: what lies outside the array reads as padding and is not written.
`check_bounds=False` is a promise that nothing does. `order` is "weak", "relaxed", "acquire",
"release" or "acq_rel", and `scope` is "none", "block", "cluster", "device" or "sys".
Only `passes.padding` sets `extents`. The access then leaves out the tile's elements beyond them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from tilec.ir import dtypes
from tilec.ir.core import Effect, Op, OpDef
from tilec.ir.errors import TileRuntimeError
from tilec.ir.numerics import Array, bits
from tilec.ir.ops import elementwise
from tilec.ir.ops.rules import array, is_index, require, tile
from tilec.ir.types import ArrayType, ListType, TileType

ACCESS = {"check_bounds": True, "latency": None, "order": "weak", "scope": "none", "extents": None}
ACCESS |= {"eviction": None}  # A hint to the L2 cache: "evict_first" or "evict_last".
TILED = ACCESS | {"allow_tma": True}
ATOMIC = {"check_bounds": True, "order": "acq_rel", "scope": "device", "extents": None}


def _infer_slice(op: Op) -> ArrayType:
    bound = TileType(array(op).index_dtype)
    require([x.type for x in op.operands[1:]] == [bound, bound], op, f"two bounds of {bound}")
    return array(op)


def _infer_list_item(op: Op) -> ArrayType:
    items, index = op.operands
    require(isinstance(items.type, ListType) and is_index(index), op, "a list and an index")
    assert isinstance(items.type, ListType)
    return items.type.element


def _extent(op: Op, x: Array) -> Array:
    return np.array(x.shape[op.attrs["axis"]], op.result.dtype.numpy)


def _stride(op: Op, x: Array) -> Array:
    return np.array(x.strides[op.attrs["axis"]] // x.itemsize).astype(op.result.dtype.numpy)


def _slice(op: Op, x: Array, start: Array, stop: Array) -> Array:
    part = slice(max(int(start), 0), max(int(stop), 0))
    return np.asarray(x[(slice(None),) * op.attrs["axis"] + (part,)])


def _flatten(op: Op, x: Array) -> Array:
    last = sum((n - 1) * step for n, step in zip(x.shape, x.strides, strict=True)) // x.itemsize
    return as_strided(bits(x), (last + 1 if x.size else 0,), (x.itemsize,)).view(x.dtype)


def _infer_strided(op: Op) -> ArrayType:
    bound = TileType(op.attrs["dtype"])
    fits = len(op.rest) % 2 == 0 and all(x.type == bound for x in op.rest)
    require(fits, op, f"an extent and a stride of {bound} for each axis")
    return replace(array(op), ndim=len(op.rest) // 2, index_dtype=bound.dtype)


def _strided(op: Op, x: Array, *sizes: Array) -> Array:
    numbers, rank = list(map(int, sizes)), len(sizes) // 2
    shape, strides = tuple(numbers[:rank]), tuple(numbers[rank:])
    whole = owner = x
    while (owner := getattr(owner, "base", None)) is not None:  # type: ignore[assignment]
        whole = owner if isinstance(owner, np.ndarray) else whole
    room = (byte_bounds(whole)[1] - x.ctypes.data) // x.itemsize
    last = sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if min(numbers, default=0) < 0 or (0 not in shape and last >= room):
        raise TileRuntimeError(
            f"an array of shape {shape} and strides {strides} does not lie within the "
            f"{room} elements that follow its pointer"
        )
    return as_strided(bits(x), shape, [step * x.itemsize for step in strides]).view(x.dtype)


def _garbage(shape: tuple[int, ...], dtype: dtypes.DType) -> Array:
    """An array whose values stand out if they are read: NaN, for most floats."""
    x = np.empty(shape, dtype.numpy)
    bits(x)[...] = 1 if dtype is dtypes.bool_ else (1 << (dtype.bitwidth - 1)) - 1
    return x


def _list_item(op: Op, items: Sequence[Array], index: Array) -> Array:
    if not 0 <= int(index) < len(items):
        raise TileRuntimeError(f"index {index} is outside a list of {len(items)} arrays")
    return items[int(index)]


extent = OpDef("extent(array; axis)", lambda op: TileType(array(op).index_dtype), _extent)
stride = OpDef("stride(array; axis)", lambda op: TileType(array(op).index_dtype), _stride)
# Those elements from `start` up to `stop` that exist.
slice_ = OpDef("slice(array, start, stop; axis)", _infer_slice, _slice, pinned=True)
# The memory from an array's base to its last element, as one axis with a stride of 1.
flatten = OpDef(
    "flatten(array)", lambda op: replace(array(op), ndim=1, index_dtype=dtypes.int64), _flatten
)
# Other extents, followed by other strides, from the same base. They are never negative, and keep
# within the argument that `array` is a view of. `dtype` is theirs.
strided = OpDef("strided(array, *sizes; dtype)", _infer_strided, _strided, pinned=True)
list_length = OpDef(
    "list_length(list)", lambda op: TileType(dtypes.int32), lambda op, x: np.int32(len(x))
)
list_item = OpDef("list_item(list, index)", _infer_list_item, _list_item, pinned=True)  # May trap.
# A dense, row-major array that is private to the block and starts with no values. It stands only
# at the top level of a kernel. Its effect keeps any two of them apart.
scratch = OpDef(
    "scratch(; dtype, shape)",
    lambda op: ArrayType(op.attrs["dtype"], len(op.attrs["shape"])),
    lambda op: _garbage(op.attrs["shape"], op.attrs["dtype"]),
    Effect.OTHER,
)


def _check_window(op: Op, shape: tuple[int, ...]) -> None:
    ranks = {array(op).ndim, len(op.rest), len(shape), len(op.attrs["steps"])}
    require(len(ranks) == 1, op, "an index, an extent and a step for each axis")
    require(all(map(is_index, op.rest)), op, "integer scalars as indices")


def _infer_load(op: Op) -> TileType:
    _check_window(op, op.attrs["shape"])
    # Only the code generator makes a load that `rounds`.
    dtype = dtypes.tfloat32 if op.attrs.get("rounds") else array(op).dtype
    return TileType(dtype, op.attrs["shape"])


def _infer_store(op: Op) -> list[TileType]:
    value = tile(op, op["tile"])
    _check_window(op, value.shape)
    require(value.dtype is array(op).dtype, op, "a tile of the array's dtype")
    return []


def _window(op: Op, x: Array, index: Sequence[Array], shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Subscripts that select the part of a window that is inside `x`: from `x`, and from a tile."""
    in_array, in_tile = [], []
    for i, step, size, limit in zip(index, op.attrs["steps"], shape, x.shape, strict=True):
        start = int(i) * step
        low, high = max(start, 0), min(start + size, limit)
        if high - low < size and not op.attrs["check_bounds"]:
            raise _outside(f"the tile of shape {shape} at index {tuple(map(int, index))}", x)
        in_array.append(slice(low, high) if low < high else slice(0))
        in_tile.append(slice(low - start, high - start) if low < high else slice(0))
    return (*in_array, ...), (*in_tile, ...)


def _outside(what: str, x: Array) -> TileRuntimeError:
    return TileRuntimeError(
        f"{what} reaches outside an array of shape {x.shape}, and bounds are not checked"
    )


def _load(op: Op, x: Array, *index: Array) -> Array:
    in_array, in_tile = _window(op, x, index, op.attrs["shape"])
    result = np.full(op.attrs["shape"], op.attrs["padding"], x.dtype)
    result[in_tile] = x[in_array]
    return result


def _store(op: Op, x: Array, value: Array, *index: Array) -> None:
    in_array, in_tile = _window(op, x, index, value.shape)
    x[in_array] = np.asarray(value)[in_tile]


# A window, in the array's own axis order, that starts at element `index * steps`. The product
# never wraps. The padding is a number.
load = OpDef(
    "load(array, *index; shape, steps)",
    _infer_load,
    _load,
    Effect.READ,
    defaults=TILED | {"padding": 0},
)
store = OpDef(
    "store(array, tile, *index; steps)", _infer_store, _store, Effect.WRITE, defaults=TILED
)


def _infer_indexed(op: Op) -> TileType:
    mask, *values = (tile(op, op[name]) for name in op.kind.operands[1:])
    element, indices = TileType(array(op).dtype, mask.shape), [tile(op, x) for x in op.rest]
    require(mask.dtype is dtypes.bool_ and set(values) == {element}, op, str(element))
    require(len(indices) == array(op).ndim, op, "an index for each axis")
    require(all(i.dtype.is_integer and i.shape == mask.shape for i in indices), op, "one shape")
    return element


def _infer_scatter(op: Op) -> list[TileType]:
    _infer_indexed(op)
    return []


def _select(op: Op, x: Array, mask: Array, indices: Sequence[Array]) -> tuple[Array, Any]:
    """Which elements take part, and their subscript into `x[None]`, which has a rank to index."""
    active = np.asarray(mask)
    for index, limit in zip(indices, x.shape, strict=True):
        inside = (index >= 0) & (index < limit)
        if not op.attrs["check_bounds"] and np.any(stray := mask & ~inside):
            raise _outside(f"index {tuple(int(np.asarray(i)[stray][0]) for i in indices)}", x)
        active = active & inside
    chosen = [np.asarray(index)[active].astype(np.int64) for index in indices]
    return active, (np.zeros(np.count_nonzero(active), np.int64), *chosen)


def _gather(op: Op, x: Array, mask: Array, padding: Array, *indices: Array) -> Array:
    active, where = _select(op, x, mask, indices)
    result = np.array(padding)
    result[active] = x[None][where]
    return result


def _scatter(op: Op, x: Array, mask: Array, value: Array, *indices: Array) -> None:
    active, where = _select(op, x, mask, indices)
    x[None][where] = np.asarray(value)[active]


def _update(op: Op, operands: Sequence[Array], count: int, combine: Callable[..., Array]) -> Array:
    """Replace elements by `combine(old, *values)`, in rounds in which no address repeats."""
    x, mask, *rest = (np.asarray(operand) for operand in operands)
    active, where = _select(op, x, mask, rest[count:])
    values = [value[active] for value in rest[:count]]
    address = np.array((0, *x.strides)) @ np.stack(where)
    order = np.argsort(address, kind="stable")
    turn = np.arange(order.size) - np.searchsorted(address[order], address[order])
    old = np.empty_like(values[0])
    for group in np.split(order[np.argsort(turn)], np.cumsum(np.bincount(turn))[:-1]):
        place = tuple(i[group] for i in where)
        old[group] = x[None][place]
        x[None][place] = combine(old[group], *(value[group] for value in values))
    result = rest[0].copy()
    result[active] = old
    return result


_COMBINE = {
    "add": elementwise.add,
    "min": elementwise.minimum,
    "max": elementwise.maximum,
    "and": elementwise.and_,
    "or": elementwise.or_,
    "xor": elementwise.xor,
}


def _atomic(op: Op, *operands: Array) -> Array:
    if op.attrs["combine"] == "xchg":
        return _update(op, operands, 1, lambda old, new: new)
    kind = _COMBINE[op.attrs["combine"]]
    flushes = kind is elementwise.add  # As a GPU's float32 atomics do.
    step = Op(kind, [], kind.defaults | {"ftz": flushes}, [], op.loc)
    return _update(op, operands, 1, step.evaluate)


def _atomic_cas(op: Op, *operands: Array) -> Array:
    def swap(old: Array, expected: Array, desired: Array) -> Array:
        return np.where(bits(old) == bits(expected), desired, old)

    return _update(op, operands, 2, swap)


def is_window(op: Op) -> bool:
    return op.kind is load or op.kind is store


def tile_shape(access: Op) -> tuple[int, ...]:
    return (access.result if access.results else access["tile"]).shape


def touched(op: Op, operands: Sequence[Array]) -> bytes:
    """The present contents of the elements that an op is about to write."""
    x = operands[0]
    if op.kind is store:
        return bytes(x[_window(op, x, operands[2:], operands[1].shape)[0]].tobytes())
    _, where = _select(op, x, operands[1], operands[len(operands) - x.ndim :])
    return bytes(x[None][where].tobytes())


# All the tiles of one of these have one shape. Indices count elements; a negative one is outside.
gather = OpDef(
    "gather(array, mask, padding, *index)", _infer_indexed, _gather, Effect.READ, defaults=ACCESS
)
scatter = OpDef(
    "scatter(array, mask, tile, *index)", _infer_scatter, _scatter, Effect.WRITE, defaults=ACCESS
)
# `combine` is "add", "min", "max", "and", "or", "xor" or "xchg". Gives the old values, and `tile`
# where nothing was updated. Float "min" and "max" skip NaN.
atomic = OpDef(
    "atomic(array, mask, tile, *index; combine)",
    _infer_indexed,
    _atomic,
    Effect.READ | Effect.WRITE,
    defaults=ATOMIC,
)
# Compares bits. Gives `expected` where masked off.
atomic_cas = OpDef(
    "atomic_cas(array, mask, expected, desired, *index)",
    _infer_indexed,
    _atomic_cas,
    Effect.READ | Effect.WRITE,
    defaults=ATOMIC,
)
