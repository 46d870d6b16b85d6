"""What all memory accesses share: checking their options, and emitting them on an IR array."""

import math
from collections.abc import Sequence
from typing import Any

from tilec.frontend.language import checks
from tilec.frontend.language.constants import holds
from tilec.frontend.language.enums import MemoryOrder, MemoryScope, PaddingMode
from tilec.frontend.language.promotion import broadcast, broadcast_together, cast_implicitly
from tilec.frontend.language.tile import Tile
from tilec.ir import dtypes, ops
from tilec.ir.core import OpDef, Value
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileTypeError, TileValueError
from tilec.ir.numerics import cleared
from tilec.ir.types import ArrayType

_FLOAT_PADDING = {
    PaddingMode.NEG_ZERO: -0.0,
    PaddingMode.NAN: math.nan,
    PaddingMode.POS_INF: math.inf,
    PaddingMode.NEG_INF: -math.inf,
}
_ORDERS = {
    "a load": ("WEAK", "RELAXED", "ACQUIRE"),
    "a store": ("WEAK", "RELAXED", "RELEASE"),
    "an atomic": ("RELAXED", "ACQUIRE", "RELEASE", "ACQ_REL"),
}
_EVICTION_POLICIES = ("evict_first", "evict_last")
_WORDS = (dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64)
_WORDS_AND_FLOATS = (*_WORDS, dtypes.float32, dtypes.float64)
_ATOMIC_DTYPES = {
    "add": (*_WORDS_AND_FLOATS, dtypes.float16, dtypes.bfloat16),
    **dict.fromkeys(("min", "max", "xchg", "cas"), _WORDS_AND_FLOATS),
    **dict.fromkeys(("and", "or", "xor"), _WORDS),
}


def padding(mode: Any, dtype: DType) -> float:
    number = _FLOAT_PADDING.get(checks.instance(mode, PaddingMode, "padding_mode"))
    if number is not None and not (dtype.is_float and holds(dtype, number)):
        raise TileTypeError(f"{mode} needs the value {number}, which {dtype} does not have")
    return cleared(dtype) if number is None else number


def options(
    check_bounds: Any = True,
    latency: Any = None,
    allow_tma: Any = None,
    eviction_policy: Any = None,
) -> dict[str, Any]:
    """The IR attributes for the options of an access."""
    attrs: dict[str, Any] = {"check_bounds": checks.flag(check_bounds, "check_bounds")}
    if latency is not None:
        attrs["latency"] = checks.integer(latency, "latency")
        if not 1 <= attrs["latency"] <= 10:
            raise TileValueError(f"latency must be from 1 to 10, not {attrs['latency']}")
    if eviction_policy is not None:
        if not isinstance(eviction_policy, str) or eviction_policy not in _EVICTION_POLICIES:
            checks.refuse("eviction_policy", '"evict_first", "evict_last" or None', eviction_policy)
        attrs["eviction"] = eviction_policy
    if allow_tma is not None:
        attrs["allow_tma"] = checks.flag(allow_tma, "allow_tma")
    return attrs


def ordering(access: str, memory_order: Any, memory_scope: Any) -> dict[str, Any]:
    order = checks.instance(memory_order, MemoryOrder, "memory_order")
    scope = checks.instance(memory_scope, MemoryScope, "memory_scope")
    if order.name not in _ORDERS[access]:
        checks.refuse(f"the memory_order of {access}", " or ".join(_ORDERS[access]), order)
    if (order is MemoryOrder.WEAK) != (scope is MemoryScope.NONE):
        raise TileTypeError(
            f"{order} does not go with {scope}",
            hint="WEAK takes no scope, and every other order needs one",
        )
    return {"order": order.value, "scope": scope.value}


def element_indices(array: Value, indices: Any) -> list[Tile]:
    """An integer tile for each axis of the array, all of one shape."""
    assert isinstance(array.type, ArrayType)
    entries = checks.one_per_axis(checks.items(indices), array.type.ndim, "indices")
    tiles = [checks.tile(entry, "each index") for entry in entries]
    for index in tiles:
        if not index.dtype.is_integer:
            checks.refuse("each index", "of an integer dtype", index)
    return broadcast_together(*tiles)


def indexed(
    op: OpDef, array: Value, indices: Any, mask: Any, values: dict[str, Any], **attrs: Any
) -> list[Value]:
    """Emit a gather, a scatter or an atomic. `values` are its data operands, by their names."""
    index = element_indices(array, indices)
    shape = index[0].shape if index else ()
    guard = checks.tile(True if mask is None else mask, "mask")
    if guard.dtype is not dtypes.bool_:
        checks.refuse("mask", "of dtype bool_", guard)
    data = [broadcast(cast_implicitly(x, array.dtype, n), shape, n) for n, x in values.items()]
    operands = [broadcast(guard, shape, "mask"), *data, *index]
    return op.emit(array, *(x.ir for x in operands), **attrs).results


def atomic(
    combine: str, array: Value, indices: Any, mask: Any, values: Sequence[Any], **attrs: Any
) -> Tile:
    legal = _ATOMIC_DTYPES[combine]
    if array.dtype not in legal:
        names = ", ".join(map(str, legal))
        raise TileTypeError(f"an atomic {combine} works on {names}, but not on {array.dtype}")
    if combine == "cas":
        pair = {"expected": values[0], "desired": values[1]}
        return Tile(indexed(ops.atomic_cas, array, indices, mask, pair, **attrs)[0])
    (update,) = values
    if legal == _WORDS and isinstance(update, Tile) and update.dtype is not array.dtype:
        checks.refuse(f"the update of an atomic {combine}", f"of dtype {array.dtype}", update)
    attrs["combine"] = combine
    return Tile(indexed(ops.atomic, array, indices, mask, {"update": update}, **attrs)[0])
