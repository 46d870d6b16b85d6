"""Repeats an access of the forward kernel on another array of the same shape."""

from collections.abc import Sequence

from tilec.autodiff.footprints import indices
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Op, Value
from tilec.ir.ops.memory import is_window, tile_shape
from tilec.ir.types import ArrayType


def elements(op: Op, operands: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
    """The mask and the indices with which a gather would reach the elements of an access."""
    if not is_window(op):
        return operands[1], indices(op, operands)
    shape, found = tile_shape(op), []
    for axis, index in enumerate(indices(op, operands)):
        start = _start(operands[0], index, op.attrs["steps"][axis], shape[axis])
        within = build.cast(build.positions(shape, axis), start.dtype)
        found.append(build.broadcast(start, shape) + within)
    return build.full(True, dtypes.bool_, shape), found


def _start(array: Value, index: Value, step: int, extent: int) -> Value:
    """A window's first coordinate, in 32 bits if that serves: wider ones take many registers."""
    assert isinstance(array.type, ArrayType)
    is_narrow = index.dtype is array.type.index_dtype is dtypes.int32
    if step == 1 or step != extent or not is_narrow:
        return build.window_start(array, index, step)
    # The upper limit wraps round, so both leave the whole window before the array.
    return ops.minimum(ops.maximum(index, build.full(-1)), build.full(-(-(2**31) // step))) * step


def reached(op: Op, operands: Sequence[Value]) -> Value:
    """Which elements of an access are inside the array, and not masked off."""
    mask, positions = elements(op, operands)
    for axis, position in enumerate(positions):
        wide = build.cast(position, dtypes.int64)
        extent = build.cast(ops.extent(operands[0], axis=axis), dtypes.int64)
        mask &= (wide >= 0) & (wide < build.broadcast(extent, wide.shape))
    return mask


def read(op: Op, operands: Sequence[Value], array: Value) -> Value:
    index, shape, checked = indices(op, operands), tile_shape(op), op.attrs["check_bounds"]
    if is_window(op):
        return ops.load(array, *index, shape=shape, steps=op.attrs["steps"], check_bounds=checked)
    zero = build.full(0, array.dtype, shape)
    return ops.gather(array, operands[1], zero, *index, check_bounds=checked)


def write(op: Op, operands: Sequence[Value], array: Value, value: Value) -> None:
    index, checked = indices(op, operands), op.attrs["check_bounds"]
    if is_window(op):
        ops.store.emit(array, value, *index, steps=op.attrs["steps"], check_bounds=checked)
    else:
        ops.scatter.emit(array, operands[1], value, *index, check_bounds=checked)


def atomic(op: Op, operands: Sequence[Value], array: Value, value: Value, combine: str) -> Value:
    mask, positions = elements(op, operands)
    attrs = {"combine": combine, "order": "relaxed", "check_bounds": op.attrs["check_bounds"]}
    return ops.atomic(array, mask, value, *positions, **attrs)


def is_sum(op: Op) -> bool:
    return op.kind is ops.atomic and op.attrs["combine"] == "add"
