"""Short compositions of ops, for code that writes IR."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tilec.ir import ops
from tilec.ir.bits import is_power_of_two, log2, lowest_bit, padded
from tilec.ir.core import Value, build_block
from tilec.ir.dtypes import DType, bool_, int32, int64
from tilec.ir.types import ArrayType, TileType

MOST_PIECES = 64  # Of a slice that is put together from aligned parts.


def full(value: float, dtype: DType = int32, shape: tuple[int, ...] = ()) -> Value:
    return ops.constant(value=value, type=TileType(dtype, shape))


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else ops.cast(x, dtype=dtype)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return x if x.shape == tuple(shape) else ops.reshape(x, shape=tuple(shape))


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    """Stretch `x` as NumPy would, adding leading axes."""
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == tuple(shape) else ops.broadcast(x, shape=tuple(shape))


def positions(shape: Sequence[int], axis: int) -> Value:
    """A tile in which each element holds its own coordinate along `axis`."""
    line = [n if i == axis else 1 for i, n in enumerate(shape)]
    return broadcast(reshape(ops.iota(size=shape[axis]), line), shape)


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def part(x: Value, axis: int, number: Value | int, extent: int = 1) -> Value:
    """Part `number` of `x`, cut along one axis."""
    index = replaced([0] * len(x.shape), axis, number)
    at = [i if isinstance(i, Value) else full(i) for i in index]
    return ops.extract(x, *at, shape=replaced(x.shape, axis, extent))


def sliced(x: Value, axis: int, wanted: range) -> Value:
    """The elements at these positions along one axis. Aligned parts are the cheapest to take."""
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    start, count = wanted.start, len(wanted)
    step, room = wanted.step if count > 1 else 1, padded(count)
    if step > 1 and is_power_of_two(step) and extent % step == 0:
        phase = part(reshape(x, (*before, extent // step, step, *after)), axis + 1, start % step)
        rows = range(start // step, start // step + count)
        return sliced(reshape(phase, (*before, extent // step, *after)), axis, rows)
    if step == 1 and start % count == 0:
        return x if count == extent else part(x, axis, start // count, count)
    if step == 1 and start % room == 0:
        return part(part(x, axis, start // room, room), axis, 0, count)
    if step == 1 and count == room and count // lowest_bit(start) <= MOST_PIECES:
        halves = wanted[: count // 2], wanted[count // 2 :]
        return ops.cat(*(sliced(x, axis, half) for half in halves), axis=axis)
    return ops.take(x, positions(replaced(x.shape, axis, count), axis) * step + start, axis=axis)


def joined(parts: Sequence[Value], axis: int) -> Value:
    """End to end, as a tree of pairs. A first half of a power of two is the cheapest to join."""
    if len(parts) == 1:
        return parts[0]
    ends = list(itertools.accumulate(x.shape[axis] for x in parts))
    half = padded(ends[-1]) // 2
    cut = ends.index(half) + 1 if half in ends else len(parts) // 2
    return ops.cat(joined(parts[:cut], axis), joined(parts[cut:], axis), axis=axis)


def repeated(x: Value, axis: int, extent: int) -> Value:
    """`x` again and again along one axis, as far as `extent`."""
    if (count := -(-extent // x.shape[axis])) > 1:
        once = (*x.shape[:axis], 1, *x.shape[axis:])
        copies = broadcast(reshape(x, once), replaced(once, axis, count))
        x = reshape(copies, replaced(x.shape, axis, count * x.shape[axis]))
    return sliced(x, axis, range(extent))


def inserted(x: Value, index: Sequence[Value], piece: Value) -> Value:
    """`x`, with `piece` in place of the part that `extract` would take at `index`."""
    inside, everywhere = full(True, bool_, x.shape), piece
    for axis, (i, n) in enumerate(zip(index, piece.shape, strict=True)):
        place = positions(x.shape, axis)
        which = cast(place >> log2(n) if is_power_of_two(n) else place // n, i.dtype)
        inside &= ops.eq(which, broadcast(i, x.shape))
        everywhere = repeated(everywhere, axis, x.shape[axis])
    return ops.where(inside, everywhere, x)


def window_start(array: Value, index: Value, step: int) -> Value:
    """A window's first coordinate along one axis. If that is outside the array, it stays so."""
    assert isinstance(array.type, ArrayType)
    # A sum that passes 2**31 turns negative, which is outside an int32 array as well.
    dtype = int32 if step == 1 and index.dtype is int32 is array.type.index_dtype else int64
    if index.dtype.bitwidth < 64:
        return cast(index, dtype) * step
    far = 2**62 // step
    below = cast(ops.minimum(index, full(far, index.dtype)), dtype)
    return ops.maximum(below, full(-far, dtype)) * step


def window_indices(
    array: Value, index: Sequence[Value], steps: Sequence[int], shape: Sequence[int]
) -> list[Value]:
    """Those with which a gather reaches the elements of a load's window."""
    starts = (window_start(array, i, step) for i, step in zip(index, steps, strict=True))
    return [
        broadcast(start, shape) + cast(positions(shape, axis), start.dtype)
        for axis, start in enumerate(starts)
    ]


def reduce(x: Value, axis: int, combine: Callable[[Value, Value], Value]) -> Value:
    combiner = build_block([TileType(x.dtype)] * 2, lambda a, b: [combine(a, b)])
    return ops.reduce.emit(x, blocks=[combiner], axis=axis).result


def loop(
    start: Value, stop: Value, carried: Sequence[Value], body: Callable[..., Sequence[Value]]
) -> list[Value]:
    """A `for` with a step of 1; `body` takes the index and the carried values."""
    step = full(1, start.dtype)
    block = build_block([start.type, *(x.type for x in carried)], body)
    return ops.for_.emit(start, stop, step, *carried, blocks=[block]).results


def repeat_while(
    carried: Sequence[Value], test: Callable[..., Value], body: Callable[..., Sequence[Value]]
) -> list[Value]:
    types = [x.type for x in carried]
    blocks = [build_block(types, lambda *xs: [test(*xs)]), build_block(types, body)]
    return ops.while_.emit(*carried, blocks=blocks).results


def branch(
    condition: Value,
    then: Callable[[], Sequence[Value]],
    otherwise: Callable[[], Sequence[Value]] = tuple,
) -> list[Value]:
    blocks = [build_block([], then), build_block([], otherwise)]
    return ops.if_.emit(condition, blocks=blocks).results
