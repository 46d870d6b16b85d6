"""Short compositions of ops, for code that writes IR."""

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


def inserted(x: Value, index: Sequence[Value], piece: Value) -> Value:
    """`x`, with `piece` in place of the part that `extract` would take at `index`."""
    # Each axis splits in two, (which part, where in it), so that the piece repeats by broadcast.
    pairs = [(-(-whole // n), n) for whole, n in zip(x.shape, piece.shape, strict=True)]
    alone = [m for _, n in pairs for m in (1, n)]
    repeated = broadcast(reshape(piece, alone), [m for pair in pairs for m in pair])
    inside = full(True, bool_, x.shape)
    for axis, (i, n) in enumerate(zip(index, piece.shape, strict=True)):
        place = positions(x.shape, axis)
        which = cast(place >> log2(n) if is_power_of_two(n) else place // n, i.dtype)
        inside &= ops.eq(which, broadcast(i, x.shape))
    repeated = reshape(repeated, [count * n for count, n in pairs])
    for axis, n in enumerate(x.shape):
        repeated = sliced(repeated, axis, range(n))
    return ops.where(inside, repeated, x)


def window_indices(
    array: Value, index: Sequence[Value], steps: Sequence[int], shape: Sequence[int]
) -> list[Value]:
    """Those with which a gather reaches the elements of a load's window."""
    assert isinstance(array.type, ArrayType)
    indices = []
    for axis, (i, step) in enumerate(zip(index, steps, strict=True)):
        # A sum that passes 2**31 turns negative, which is outside an int32 array as well.
        dtype = int32 if step == 1 and i.dtype is int32 is array.type.index_dtype else int64
        start = cast(i, dtype)
        if i.dtype.bitwidth == 64:
            far = 2**62 // step
            start = cast(ops.minimum(i, full(far, i.dtype)), dtype)
            start = ops.maximum(start, full(-far, dtype))
        indices.append(broadcast(start * step, shape) + cast(positions(shape, axis), dtype))
    return indices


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


def branch(
    condition: Value,
    then: Callable[[], Sequence[Value]],
    otherwise: Callable[[], Sequence[Value]] = tuple,
) -> list[Value]:
    blocks = [build_block([], then), build_block([], otherwise)]
    return ops.if_.emit(condition, blocks=blocks).results
