"""Tiles that are handled a piece at a time, as the pass in `large_tiles` does.

A `Source` stands for a tile that never exists whole. Asked for the piece of some shape at an
index, which counts such pieces, it emits the ops that give it. A source reads scratch memory, or
recomputes: the piece of `x + y` is the sum of the pieces of `x` and `y`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilec.ir import build, ops
from tilec.ir.bits import is_power_of_two, log2
from tilec.ir.build import full, replaced
from tilec.ir.core import Block, Op, OpDef, Value
from tilec.ir.dtypes import bool_, int32, int64
from tilec.ir.numerics import cleared
from tilec.ir.rewrite import Rewriter
from tilec.ir.types import ArrayType, TileType

Shape = tuple[int, ...]
Index = Sequence[Value]
Piece = Callable[[Index, Shape], Value]


@dataclass(frozen=True)
class Source:
    type: TileType
    piece: Piece
    cost: int = 1  # About how many ops a piece takes.
    array: Value | None = None  # The scratch array that holds the tile, if one does.


def tile_type(x: Value) -> TileType:
    return TileType(x.dtype, x.shape)


def origin(shape: Shape) -> list[Value]:
    """The index of the first piece."""
    return [full(0)] * len(shape)


def stored(array: Value, found: TileType) -> Source:
    return Source(found, partial(get, array), array=array)


def get(array: Value, index: Index, shape: Shape) -> Value:
    return ops.load(array, *index, shape=shape, steps=shape, check_bounds=False)


def put(array: Value, index: Index, piece: Value) -> None:
    ops.store.emit(array, piece, *index, steps=piece.shape, check_bounds=False)


def piece_shape(shape: Shape, elements: int, *, side: int = 1) -> Shape:
    """Gives each axis up to `side` elements, and what is left to the last axes."""
    piece = [1] * len(shape)
    for most in (side, elements):
        for axis in reversed(range(len(shape))):
            room = elements // math.prod(piece) * piece[axis]
            piece[axis] = min(shape[axis], most, room)
    return tuple(piece)


def counts(shape: Shape, piece: Shape) -> Shape:
    return tuple(n // m for n, m in zip(shape, piece, strict=True))


def unravel(number: Value, limits: Shape) -> list[Value]:
    """The row-major index of piece `number`."""
    strides = (math.prod(limits[axis + 1 :]) for axis in range(len(limits)))
    return [(number >> log2(step)) & (n - 1) for n, step in zip(limits, strides, strict=True)]


def for_each(limits: Shape, action: Callable[[list[Value]], object]) -> None:
    def trip(number: Value) -> list[Value]:
        action(unravel(number, limits))
        return []

    build.loop(full(0), full(math.prod(limits)), [], trip)


def has_axes(x: Value) -> bool:
    return isinstance(x.type, TileType) and bool(x.shape)


def combine_tiles(combiner: Block, args: Sequence[Value]) -> list[Value]:
    """Run a combiner, which is written for scalars, on tiles that broadcast to the last."""
    lifter = _Lifter(args[-1].shape)
    return lifter.stretch(lifter.inline(combiner, lifter.stretch(args)))


class _Lifter(Rewriter):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def stretch(self, values: Sequence[Value]) -> list[Value]:
        return [build.broadcast(x, self.shape) for x in values]

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not any(map(has_axes, operands)):
            return super().visit(op, operands)
        # Any other op on scalars, such as a reshape, changes nothing.
        return super().visit(op, self.stretch(operands)) if op.kind.elementwise else operands[:1]


def print_by_elements(op: Op, tiles: Sequence[Source]) -> None:
    """Do a `print` in loops that take one element at a time from each of its tiles."""

    def text(words: str) -> list[Value]:
        return ops.print_.emit(texts=(words,), formats=()).results

    def rows(x: Source, index: list[Value], conversion: str) -> list[Value]:
        if len(index) == len(x.type.shape):
            element = build.reshape(x.piece(index, (1,) * len(index)), ())
            return ops.print_.emit(element, texts=("", ""), formats=(conversion,)).results

        def row(i: Value) -> list[Value]:
            build.branch(i > 0, lambda: text(", "))
            return rows(x, [*index, i], conversion)

        text("[")
        build.loop(full(0), full(x.type.shape[len(index)]), [], row)
        return text("]")

    first, *texts = op.attrs["texts"]
    text(first)
    for x, conversion, after in zip(tiles, op.attrs["formats"], texts, strict=True):
        rows(x, [], conversion)
        text(after)


def window(op: Op, array: Value, at: Index, whole: Shape, index: Index, piece: Shape) -> Any:
    """The index and attributes with which a load or store reaches one piece of its window."""
    assert isinstance(array.type, ArrayType)
    starts, steps = list(at), list(op.attrs["steps"])
    for axis, (start, step) in enumerate(zip(at, op.attrs["steps"], strict=True)):
        if piece[axis] < whole[axis]:
            unit = steps[axis] = math.gcd(step, piece[axis])
            narrow = unit > 1 and start.dtype is int32 and array.type.index_dtype is int32
            dtype, reach = (int32, 2**31) if narrow else (int64, 2**62)
            # Clamping leaves a window that is outside outside, and keeps the product from wrapping.
            start = ops.maximum(build.cast(start, dtype), full(-whole[axis] // step, dtype))
            start = ops.minimum(start, full(-(-reach // step), dtype))
            within = build.cast(index[axis], dtype) * (piece[axis] // unit)
            starts[axis] = start * (step // unit) + within
    return starts, op.attrs | {"steps": tuple(steps)}


# Each recipe takes an op, a piece's index and shape, and the op's operands: a source for each
# tile that is not a scalar, and values for the rest.


def _pointwise(op: Op, index: Index, shape: Shape, *operands: Source | Value) -> Value:
    return op.kind(*pieces(operands, index, shape), **op.attrs)


def pieces(operands: Sequence[Source | Value], index: Index, shape: Shape) -> list[Value]:
    return [x.piece(index, shape) if isinstance(x, Source) else x for x in operands]


def _filled(op: Op, index: Index, shape: Shape) -> Value:
    return op.kind(**op.attrs | {"type": TileType(op.result.dtype, shape)})


def _iota(op: Op, index: Index, shape: Shape) -> Value:
    return ops.iota(size=shape[0]) + build.broadcast(index[0] * shape[0], shape)


def _broadcast(op: Op, index: Index, shape: Shape, x: Source) -> Value:
    inner = [i if n > 1 else full(0) for i, n in zip(index, x.type.shape, strict=True)]
    return build.broadcast(x.piece(inner, tuple(map(min, shape, x.type.shape))), shape)


def keeps_axes(op: Op) -> bool:
    """Whether a reshape only adds and removes axes of one element."""
    before, after = ([n for n in x.shape if n > 1] for x in (op["x"], op.result))
    return before == after


def _reshape(op: Op, index: Index, shape: Shape, x: Source | Value) -> Value:
    if isinstance(x, Value):
        return build.reshape(x, shape)
    real = ((i, m) for i, m, n in zip(index, shape, op.result.shape, strict=True) if n > 1)
    inner = [next(real) if n > 1 else (full(0), 1) for n in x.type.shape]
    return build.reshape(x.piece([i for i, _ in inner], tuple(m for _, m in inner)), shape)


def _permute(op: Op, index: Index, shape: Shape, x: Source) -> Value:
    back = [op.attrs["axes"].index(axis) for axis in range(len(shape))]
    return ops.permute(x.piece([index[a] for a in back], tuple(shape[a] for a in back)), **op.attrs)


def _cat(op: Op, index: Index, shape: Shape, x: Source, y: Source) -> Value:
    axis = op.attrs["axis"]
    half = x.type.shape[axis] // shape[axis]
    if not half:
        return ops.cat(*pieces([x, y], index, replaced(shape, axis, shape[axis] // 2)), axis=axis)
    sides = pieces([x, y], replaced(index, axis, index[axis] & (half - 1)), shape)
    return ops.where(build.broadcast(index[axis] < half, shape), *sides)


def _extract(op: Op, index: Index, shape: Shape, x: Source, *at: Value) -> Value:
    inside, inner = full(True, bool_), []
    limits, ratios = counts(x.type.shape, op.result.shape), counts(op.result.shape, shape)
    for start, i, limit, ratio in zip(at, index, limits, ratios, strict=True):
        wide = build.cast(start, int64)
        inside &= (wide >= 0) & (wide < limit)
        inner.append((build.cast(start, int32) & (limit - 1)) * ratio + i)
    zeros = full(cleared(x.type.dtype), x.type.dtype, shape)
    return ops.where(build.broadcast(inside, shape), x.piece(inner, shape), zeros)


def _flip(op: Op, index: Index, shape: Shape, x: Source) -> Value:
    axis = op.attrs["axis"]
    last = counts(x.type.shape, shape)[axis] - 1
    return ops.flip(x.piece(replaced(index, axis, last - index[axis]), shape), axis=axis)


def _load(op: Op, index: Index, shape: Shape, array: Value, *at: Value) -> Value:
    starts, attrs = window(op, array, at, op.result.shape, index, shape)
    return ops.load(array, *starts, **attrs | {"shape": shape})


_RECIPES: dict[OpDef, Callable[..., Value]] = {
    ops.constant: _filled,
    ops.undefined: _filled,
    ops.iota: _iota,
    ops.broadcast: _broadcast,
    ops.reshape: _reshape,
    ops.permute: _permute,
    ops.cat: _cat,
    ops.extract: _extract,
    ops.flip: _flip,
    ops.load: _load,
    ops.gather: _pointwise,
    ops.atomic: _pointwise,
    ops.atomic_cas: _pointwise,
}


def has_recipe(op: Op) -> bool:
    if op.kind is ops.cat or op.kind is ops.extract:
        return all(is_power_of_two(math.prod(x.shape)) for x in (*op.operands, op.result))
    return op.kind.elementwise or (
        op.kind in _RECIPES and (op.kind is not ops.reshape or keeps_axes(op))
    )


def recipe(op: Op, operands: Sequence[Source | Value]) -> Source:
    """The source that does `op` anew for each piece."""
    make = _RECIPES.get(op.kind, _pointwise)
    cost = 1 + sum(x.cost for x in operands if isinstance(x, Source))
    found = tile_type(op.result)
    return Source(found, lambda index, shape: make(op, index, shape, *operands), cost)


def recomputed(x: Value, new: Rewriter) -> Source | Value:
    """The source that redoes all that `x` comes from, as far back as scalars."""
    if not has_axes(x):
        return new[x]
    if math.prod(x.shape) == 1 or x.producer is None:
        return Source(tile_type(x), lambda index, shape: new[x])
    return recipe(x.producer, [recomputed(y, new) for y in x.producer.operands])
