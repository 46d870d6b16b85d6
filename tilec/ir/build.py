"""Short compositions of ops, for code that writes IR."""

from collections.abc import Callable, Sequence

from tilec.ir import ops
from tilec.ir.core import Value, build_block
from tilec.ir.dtypes import DType, int32
from tilec.ir.types import TileType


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
