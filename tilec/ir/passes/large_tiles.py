"""Removes every tile that is too large for registers, by turning its ops into loops over pieces.

A large value becomes a `Source` (see `pieces`). It is recomputed where it is used if it is used
once, or if it comes only from constants, iotas and arrays that the kernel never writes. Otherwise
it is written to a scratch array. Each scratch array has one writer, so a source stays valid for
as long as its value is in scope; only a loop overwrites what it carries, as its body ends.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tilec.ir import build, ops
from tilec.ir.bits import log2
from tilec.ir.build import full, replaced
from tilec.ir.core import Block, Builder, Effect, Kernel, Op, Value, build_block
from tilec.ir.dtypes import bool_
from tilec.ir.passes import optimise
from tilec.ir.passes.padding import pad_tiles
from tilec.ir.passes.pieces import (
    Index,
    Shape,
    Source,
    combine_tiles,
    counts,
    for_each,
    has_axes,
    has_recipe,
    piece_shape,
    pieces,
    print_by_elements,
    put,
    recipe,
    stored,
    unravel,
    window,
)
from tilec.ir.passes.scales import apply_scales
from tilec.ir.rewrite import Rewriter
from tilec.ir.types import TileType

_DEAREST_RECIPE = 32


def split_large_tiles(
    kernel: Kernel, limit_bytes: int = 128 * 1024, operand_bytes: int | None = None
) -> Kernel:
    """Leave no tile above the limit, and no `mma` whose operands take over `operand_bytes`.

    Those are three quarters of the limit by default, and pieces take a quarter at most. A kernel
    that has neither is returned as it is.
    """
    splitter = _Splitter(limit_bytes, operand_bytes or limit_bytes * 3 // 4)
    if not any(map(splitter.concerns, kernel.body.walk())):
        return kernel
    kernel = pad_tiles(apply_scales(kernel), trims=False)
    splitter.survey(kernel)
    new = splitter.run(kernel)
    new.body.ops[:0] = _reuse_scratch(splitter.allocations.ops, new.body)
    return optimise(new)


def _reuse_scratch(allocations: list[Op], body: Block) -> list[Op]:
    """Let a scratch array stand for later ones of its type, and return those that remain.

    An array is in use from the first top-level op that mentions it to the last.
    """
    users: dict[Value, list[tuple[int, Op]]] = {op.result: [] for op in allocations}
    for time, outer in enumerate(body.ops):
        for op in Block(ops=[outer]).walk():
            if op.operands and op.operands[0] in users:
                users[op.operands[0]].append((time, op))
    busy_until: dict[Op, int] = {}
    for wanted in sorted(allocations, key=lambda op: users[op.result][0][0]):
        uses = users[wanted.result]
        idle = (op for op, end in busy_until.items() if end < uses[0][0])
        chosen = next((op for op in idle if op.attrs == wanted.attrs), wanted)
        busy_until[chosen] = uses[-1][0]
        for _, op in uses:
            op.operands[0] = chosen.result
    return list(busy_until)


def _bytes(x: Value) -> int:
    return x.type.size * x.dtype.itemsize if isinstance(x.type, TileType) else 0


def _tile_type(x: Value) -> TileType:
    return TileType(x.dtype, x.shape)


def _zeros(shape: Shape) -> list[Value]:
    return [full(0)] * len(shape)


class _Splitter(Rewriter):
    """`self.sources` translates large values, and `self.values` all others."""

    def __init__(self, limit: int, operand_limit: int) -> None:
        super().__init__()
        self.limit, self.operand_limit = limit, operand_limit
        self.elements = 1 << log2(max(limit // 32, 1))  # Of a piece, at 8 bytes each.
        self.side = 1 << (log2(self.elements) // 2)
        self.allocations = Block()
        self.sources: dict[Value, Source] = {}
        self.uses: Counter[Value] = Counter()
        self.read_only: set[Value] = set()
        self.recomputed: dict[Value, int] = {}  # What can be made from nothing, and at what cost.

    def large(self, x: Value) -> bool:
        return isinstance(x.type, TileType) and x.type.padded.size * x.dtype.itemsize > self.limit

    def concerns(self, op: Op) -> bool:
        if op.kind is ops.mma and _bytes(op["a"]) + _bytes(op["b"]) > self.operand_limit:
            return True
        return any(map(self.large, op.operands)) or any(map(self.large, op.results))

    def survey(self, kernel: Kernel) -> None:
        params = zip(kernel.body.args, kernel.params, strict=True)
        self.read_only = {x for x, param in params if param.facts and not param.facts.alias_groups}
        for op in kernel.body.walk():
            used = [*op.operands, *(x for block in op.blocks for x in block.results)]
            self.uses.update(used)
            if op.kind not in (ops.load, ops.gather, ops.extent, ops.stride):
                self.read_only.difference_update(used)
            if op.attrs.get("order", "weak") != "weak" or op.kind is ops.grid_dependency:
                self.read_only.clear()  # Another grid may write an array, before or after this.
        for op in kernel.body.walk():
            if self.repeatable(op):
                costs = [
                    self.recomputed.get(x, _DEAREST_RECIPE) for x in op.operands if has_axes(x)
                ]
                if sum(costs) < _DEAREST_RECIPE:
                    self.recomputed[op.result] = sum(costs) + 1

    def repeatable(self, op: Op) -> bool:
        """Whether a piece of the result may be computed later, and more than once."""
        if op.kind.effect is Effect.READ:
            return op["array"] in self.read_only and op.attrs["order"] == "weak"
        return has_recipe(op) and not op.kind.effect

    # Moving between values, sources and scratch arrays

    def scratch(self, found: TileType) -> Value:
        with Builder(self.allocations):
            return ops.scratch(dtype=found.dtype, shape=found.shape)

    def each_piece(self, shape: Shape, action: Callable[[Index, Shape], object]) -> None:
        piece = piece_shape(shape, self.elements, side=self.side)
        for_each(counts(shape, piece), lambda index: action(index, piece))

    def fill(self, array: Value, source: Source) -> Source:
        self.each_piece(source.type.shape, lambda i, shape: put(array, i, source.piece(i, shape)))
        return stored(array, source.type)

    def save(self, source: Source) -> Source:
        return self.fill(self.scratch(source.type), source)

    def source(self, old: Value) -> Source:
        if old in self.sources:
            return self.sources[old]
        if old in self.recomputed and old.producer:
            return recipe(old.producer, self.inputs(old.producer))
        value, home, spilled = self[old], Builder.current().block, list[Source]()

        def piece(index: Index, shape: Shape) -> Value:
            if shape == value.shape:
                return value
            if not spilled:
                spilled.append(stored(array := self.scratch(_tile_type(old)), _tile_type(old)))
                # A loop joins its block only once it is built, so this comes before the loop.
                with Builder(home):
                    put(array, _zeros(value.shape), value)
            return spilled[0].piece(index, shape)

        return Source(_tile_type(old), piece)

    def inputs(self, op: Op) -> list[Any]:
        return [self.source(x) if has_axes(x) else self[x] for x in op.operands]

    def define(self, old: Value, source: Source) -> None:
        if self.large(old):
            self.sources[old] = source
            return
        if source.array is None and source.type.size > self.elements:
            source = self.save(source)
        self.values[old] = source.piece(_zeros(old.shape), old.shape)

    # Ops

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not self.concerns(op):
            return self.clone(op, operands).results
        if has_recipe(op):
            self.compute(op)
        else:
            {
                ops.reshape: self.reshape,
                ops.store: self.store,
                ops.scatter: self.consume,
                ops.assert_: self.consume,
                ops.print_: self.print,
                ops.reduce: self.combine,
                ops.scan: self.combine,
                ops.take: self.take,
                ops.scatter_add: self.scatter_add,
                ops.mma: self.mma,
                ops.if_: self.branch,
                ops.for_: self.loop,
                ops.while_: self.loop,
            }[op.kind](op)
        return [self[x] for x in op.results]

    def compute(self, op: Op) -> None:
        source = recipe(op, self.inputs(op))
        if not self.uses[op.result]:
            self.each_piece(op.result.shape, source.piece)
            return
        once = self.uses[op.result] == 1 or op.kind in (ops.broadcast, ops.reshape, ops.permute)
        deferred = once and self.repeatable(op) and source.cost <= _DEAREST_RECIPE
        self.define(
            op.result, source if deferred or op.result in self.recomputed else self.save(source)
        )

    def reshape(self, op: Op) -> None:
        """A run of elements in row-major order is a piece of both shapes."""
        (x,), found = self.inputs(op), _tile_type(op.result)
        array = self.scratch(found)
        before, after = (piece_shape(t.shape, self.elements) for t in (x.type, found))

        def move(number: Index) -> None:
            piece = x.piece(unravel(number[0], counts(x.type.shape, before)), before)
            put(array, unravel(number[0], counts(found.shape, after)), build.reshape(piece, after))

        for_each((found.size // math.prod(after),), move)
        self.define(op.result, stored(array, found))

    def store(self, op: Op) -> None:
        array, x, *at = self.inputs(op)

        def write(index: Index, shape: Shape) -> None:
            starts, attrs = window(op, array, at, x.type.shape, index, shape)
            ops.store.emit(array, x.piece(index, shape), *starts, **attrs)

        self.each_piece(x.type.shape, write)

    def consume(self, op: Op) -> None:
        inputs, whole = self.inputs(op), op.operands[-1].shape
        self.each_piece(whole, lambda i, shape: op.kind.emit(*pieces(inputs, i, shape), **op.attrs))

    def print(self, op: Op) -> None:
        print_by_elements(op, list(map(self.source, op.operands)))

    def combine(self, op: Op) -> None:
        """Reduce or scan each piece, and join that to what the pieces before it gave."""
        inputs, axis, scans = self.inputs(op), op.attrs["axis"], op.kind is ops.scan
        shape = piece_shape(op.operands[0].shape, self.elements)
        limits, backwards = counts(op.operands[0].shape, shape), op.attrs.get("reverse")
        arrays = [self.scratch(_tile_type(x)) for x in op.results]

        def advance(line: Index, step: Value, *carried: Value) -> list[Value]:
            index = replaced(line, axis, limits[axis] - 1 - step if backwards else step)
            parts = self.copy(op, pieces(inputs, index, shape)).results
            if carried:
                parts = combine_tiles(self.block(op.blocks[0]), [*carried, *parts])
            if not scans:
                return parts
            for array, part in zip(arrays, parts, strict=True):
                put(array, index, part)
            end = replaced(_zeros(shape), axis, full(0 if backwards else shape[axis] - 1))
            return [ops.extract(part, *end, shape=replaced(shape, axis, 1)) for part in parts]

        def along(line: Index) -> None:
            first = advance(line, full(0))
            totals = build.loop(full(1), full(limits[axis]), first, lambda *xs: advance(line, *xs))
            if not scans:
                for array, total in zip(arrays, totals, strict=True):
                    put(array, line, total)

        for_each(replaced(limits, axis, 1), along)
        for x, array in zip(op.results, arrays, strict=True):
            self.define(x, stored(array, _tile_type(x)))

    def take(self, op: Op) -> None:
        """Each piece gathers from scratch memory."""
        (x, chosen), axis = self.inputs(op), op.attrs["axis"]
        array = x.array or self.save(x).array
        assert array is not None

        def piece(index: Index, shape: Shape) -> Value:
            places = [
                (build.positions(shape, i) + build.broadcast(index[i] * shape[i], shape)) & (n - 1)
                for i, n in enumerate(x.type.shape)
            ]
            places[axis] = chosen.piece(index, shape)
            return ops.gather(array, full(True, bool_, shape), full(0, array.dtype, shape), *places)

        self.define(op.result, self.save(Source(_tile_type(op.result), piece)))

    def scatter_add(self, op: Op) -> None:
        """Each piece of the result adds up what falls into it, from every piece that may."""
        (x, chosen), axis, found = self.inputs(op), op.attrs["axis"], _tile_type(op.result)
        array, terms = self.scratch(found), x.type.shape
        widest = piece_shape(tuple(map(max, terms, found.shape)), self.elements)
        before, after = (tuple(map(min, widest, whole)) for whole in (terms, found.shape))
        is_summed = [i == axis or n == 1 for i, n in enumerate(found.shape)]
        limits = tuple(n if s else 1 for n, s in zip(counts(terms, before), is_summed, strict=True))

        def add_up(index: Index) -> None:
            def step(number: Value, total: Value) -> list[Value]:
                choices = zip(unravel(number, limits), index, is_summed, strict=True)
                at = [moving if summed else fixed for moving, fixed, summed in choices]
                within = chosen.piece(at, before) - build.broadcast(
                    index[axis] * after[axis], before
                )
                return [
                    total + ops.scatter_add(x.piece(at, before), within, axis=axis, shape=after)
                ]

            zeros = full(0, found.dtype, after)
            put(array, index, *build.loop(full(0), full(math.prod(limits)), [zeros], step))

        for_each(counts(found.shape, after), add_up)
        self.define(op.result, stored(array, found))

    def mma(self, op: Op) -> None:
        (a, b, acc), found = self.inputs(op), _tile_type(op.result)
        depth = a.type.shape[-1]
        # An accumulator that fits stays in registers, and only K is cut.
        longest = max(found.shape[-2:]) * math.prod(found.shape[:-2])
        whole = longest <= self.elements and not self.large(op.result)
        shape = found.shape if whole else piece_shape(found.shape, self.elements, side=self.side)
        *batch, m, n = shape
        k = min(depth, max(self.elements // (math.prod(batch) * max(m, n)), 1))

        def product(index: Index, initial: Value) -> Value:
            *outer, row, column = index

            def step(i: Value, total: Value) -> list[Value]:
                left = a.piece([*outer, row, i], (*batch, m, k))
                return [ops.mma(left, b.piece([*outer, i, column], (*batch, k, n)), total)]

            return build.loop(full(0), full(depth // k), [initial], step)[0]

        if whole:
            self.values[op.result] = product(_zeros(shape), self[op["acc"]])
            return
        array = self.scratch(found)
        for_each(
            counts(found.shape, shape), lambda i: put(array, i, product(i, acc.piece(i, shape)))
        )
        self.define(op.result, stored(array, found))

    def homes(self, op: Op) -> dict[int, Value]:
        """A scratch array for each large result, by its position."""
        return {i: self.scratch(_tile_type(x)) for i, x in enumerate(op.results) if self.large(x)}

    def bind(self, olds: Sequence[Value], homes: dict[int, Value], small: Sequence[Value]) -> None:
        self.values.update(zip((x for x in olds if not self.large(x)), small, strict=True))
        self.sources.update({olds[i]: stored(x, _tile_type(olds[i])) for i, x in homes.items()})

    def hand_over(
        self, olds: Sequence[Value], homes: dict[int, Value], in_use: bool = False
    ) -> list[Value]:
        """Write the large values to their homes, and return the rest."""
        moves = []
        for i, home in homes.items():
            source = self.source(olds[i])
            if source.array is home:
                continue
            # Whatever may read a home is set aside before any home changes.
            apart = olds[i] in self.recomputed or (
                source.array and source.array not in homes.values()
            )
            moves.append((home, self.save(source) if in_use and not apart else source))
        for home, source in moves:
            self.fill(home, source)
        return [self[x] for x in olds if not self.large(x)]

    def branch(self, op: Op) -> None:
        homes = self.homes(op)

        def side(old: Block) -> list[Value]:
            self.ops(old.ops)
            return self.hand_over(old.results, homes)

        then, otherwise = op.blocks
        results = build.branch(self[op["condition"]], lambda: side(then), lambda: side(otherwise))
        self.bind(op.results, homes, results)

    def loop(self, op: Op) -> None:
        homes, first = self.homes(op), len(op.operands) - len(op.results)
        initial = self.hand_over(op.operands[first:], homes)

        def copy(old: Block) -> Block:
            own = len(old.args) - len(op.results)  # The index, in a `for`.

            def body(*args: Value) -> list[Value]:
                self.bind(old.args[:own], {}, args[:own])
                self.bind(old.args[own:], homes, args[own:])
                self.ops(old.ops)
                return self.hand_over(old.results, homes if old is op.blocks[-1] else {}, True)

            return build_block([x.type for x in old.args if not self.large(x)], body)

        bounds, blocks = [self[x] for x in op.operands[:first]], [copy(x) for x in op.blocks]
        self.bind(op.results, homes, op.kind.emit(*bounds, *initial, blocks=blocks).results)
