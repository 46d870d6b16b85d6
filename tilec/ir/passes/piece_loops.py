"""The ops on large tiles that have no recipe for one piece, each as a loop over all the pieces.

A rule takes the op, the `Scratch` and the operands, and gives a source for each result.
"""

import math
from collections.abc import Callable, Sequence

from tilec.ir import build, ops
from tilec.ir.build import full, replaced
from tilec.ir.core import Op, OpDef, Value
from tilec.ir.dtypes import bool_
from tilec.ir.passes.pieces import (
    Index,
    Shape,
    Source,
    combine_tiles,
    counts,
    for_each,
    origin,
    piece_shape,
    pieces,
    put,
    stored,
    tile_type,
    unravel,
    window,
)
from tilec.ir.passes.scratch import Scratch
from tilec.ir.rewrite import Rewriter


def _reshape(op: Op, scratch: Scratch, x: Source) -> list[Source]:
    """A run of elements in row-major order is a piece of both shapes."""
    found = tile_type(op.result)
    array = scratch.allocate(found)
    before, after = (piece_shape(t.shape, scratch.elements) for t in (x.type, found))

    def move(number: Index) -> None:
        piece = x.piece(unravel(number[0], counts(x.type.shape, before)), before)
        put(array, unravel(number[0], counts(found.shape, after)), build.reshape(piece, after))

    for_each((found.size // math.prod(after),), move)
    return [stored(array, found)]


def _store(op: Op, scratch: Scratch, array: Value, x: Source, *at: Value) -> list[Source]:
    def write(index: Index, shape: Shape) -> None:
        starts, attrs = window(op, array, at, x.type.shape, index, shape)
        ops.store.emit(array, x.piece(index, shape), *starts, **attrs)

    scratch.each_piece(x.type.shape, write)
    return []


def _consume(op: Op, scratch: Scratch, *inputs: Source | Value) -> list[Source]:
    whole = op.operands[-1].shape
    scratch.each_piece(whole, lambda i, shape: op.kind.emit(*pieces(inputs, i, shape), **op.attrs))
    return []


def combine(op: Op, scratch: Scratch, inputs: Sequence[Source], new: Rewriter) -> list[Source]:
    """Reduce or scan each piece, and join that to what the pieces before it gave."""
    axis, scans = op.attrs["axis"], op.kind is ops.scan
    shape = piece_shape(op.operands[0].shape, scratch.elements)
    limits, backwards = counts(op.operands[0].shape, shape), op.attrs.get("reverse")
    arrays = [scratch.allocate(tile_type(x)) for x in op.results]

    def advance(line: Index, step: Value, *carried: Value) -> list[Value]:
        index = replaced(line, axis, limits[axis] - 1 - step if backwards else step)
        parts = new.copy(op, pieces(inputs, index, shape)).results
        if carried:
            parts = combine_tiles(new.block(op.blocks[0]), [*carried, *parts])
        if not scans:
            return parts
        for array, part in zip(arrays, parts, strict=True):
            put(array, index, part)
        end = replaced(origin(shape), axis, full(0 if backwards else shape[axis] - 1))
        return [ops.extract(part, *end, shape=replaced(shape, axis, 1)) for part in parts]

    def along(line: Index) -> None:
        first = advance(line, full(0))
        totals = build.loop(full(1), full(limits[axis]), first, lambda *xs: advance(line, *xs))
        if not scans:
            for array, total in zip(arrays, totals, strict=True):
                put(array, line, total)

    for_each(replaced(limits, axis, 1), along)
    return [stored(array, tile_type(x)) for x, array in zip(op.results, arrays, strict=True)]


def _take(op: Op, scratch: Scratch, x: Source, chosen: Source) -> list[Source]:
    """Each piece gathers from scratch memory."""
    axis = op.attrs["axis"]
    array = x.array or scratch.save(x).array
    assert array is not None

    def piece(index: Index, shape: Shape) -> Value:
        places = [
            (build.positions(shape, i) + build.broadcast(index[i] * shape[i], shape)) & (n - 1)
            for i, n in enumerate(x.type.shape)
        ]
        places[axis] = chosen.piece(index, shape)
        return ops.gather(array, full(True, bool_, shape), full(0, array.dtype, shape), *places)

    return [scratch.save(Source(tile_type(op.result), piece))]


def _scatter_add(op: Op, scratch: Scratch, x: Source, chosen: Source) -> list[Source]:
    """Each piece of the result adds up what falls into it, from every piece that may."""
    axis, found = op.attrs["axis"], tile_type(op.result)
    array, terms = scratch.allocate(found), x.type.shape
    widest = piece_shape(tuple(map(max, terms, found.shape)), scratch.elements)
    before, after = (tuple(map(min, widest, whole)) for whole in (terms, found.shape))
    is_summed = [i == axis or n == 1 for i, n in enumerate(found.shape)]
    limits = tuple(n if s else 1 for n, s in zip(counts(terms, before), is_summed, strict=True))

    def add_up(index: Index) -> None:
        def step(number: Value, total: Value) -> list[Value]:
            choices = zip(unravel(number, limits), index, is_summed, strict=True)
            at = [moving if summed else fixed for moving, fixed, summed in choices]
            within = chosen.piece(at, before) - build.broadcast(index[axis] * after[axis], before)
            return [total + ops.scatter_add(x.piece(at, before), within, axis=axis, shape=after)]

        zeros = full(0, found.dtype, after)
        put(array, index, *build.loop(full(0), full(math.prod(limits)), [zeros], step))

    for_each(counts(found.shape, after), add_up)
    return [stored(array, found)]


def product(scratch: Scratch, a: Source, b: Source, index: Index, initial: Value) -> Value:
    """The piece of `a @ b` at an index, added to `initial`, which has its shape."""
    (*outer, row, column), (*batch, m, n), depth = index, initial.shape, a.type.shape[-1]
    k = min(depth, max(scratch.elements // (math.prod(batch) * max(m, n)), 1))

    def step(i: Value, total: Value) -> list[Value]:
        left = a.piece([*outer, row, i], (*batch, m, k))
        return [ops.mma(left, b.piece([*outer, i, column], (*batch, k, n)), total)]

    return build.loop(full(0), full(depth // k), [initial], step)[0]


def _mma(op: Op, scratch: Scratch, a: Source, b: Source, acc: Source) -> list[Source]:
    def piece(index: Index, shape: Shape) -> Value:
        return product(scratch, a, b, index, acc.piece(index, shape))

    return [scratch.save(Source(acc.type, piece))]


RULES: dict[OpDef, Callable[..., list[Source]]] = {
    ops.reshape: _reshape,
    ops.store: _store,
    ops.scatter: _consume,
    ops.assert_: _consume,
    ops.take: _take,
    ops.scatter_add: _scatter_add,
    ops.mma: _mma,
}
