"""Removes every tile that is too large for registers, by turning its ops into loops over pieces.

A large value becomes a `Source` (see `pieces`). It is recomputed where it is used if it is used
once, or if it comes only from constants, iotas and arrays that the kernel never writes. Otherwise
it is written to a scratch array. Each scratch array has one writer, so a source stays valid for
as long as its value is in scope; only a loop overwrites what it carries, as its body ends.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tilec.ir import build, ops
from tilec.ir.analysis.flow import is_loop
from tilec.ir.core import Block, Builder, Effect, Kernel, Op, Value, build_block
from tilec.ir.passes import optimise, piece_loops
from tilec.ir.passes.padding import pad_tiles
from tilec.ir.passes.pieces import (
    Index,
    Shape,
    Source,
    has_axes,
    has_recipe,
    origin,
    print_by_elements,
    put,
    recipe,
    stored,
    tile_type,
)
from tilec.ir.passes.scales import apply_scales
from tilec.ir.passes.scratch import Scratch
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
    splitter.scratch.declare_in(new.body)
    return optimise(new)


def _bytes(x: Value) -> int:
    return x.type.size * x.dtype.itemsize if isinstance(x.type, TileType) else 0


class _Splitter(Rewriter):
    """`self.sources` translates large values, and `self.values` all others."""

    def __init__(self, limit: int, operand_limit: int) -> None:
        super().__init__()
        self.limit, self.operand_limit = limit, operand_limit
        self.scratch = Scratch(limit)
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
                spilled.append(
                    stored(array := self.scratch.allocate(tile_type(old)), tile_type(old))
                )
                # A loop joins its block only once it is built, so this comes before the loop.
                with Builder(home):
                    put(array, origin(value.shape), value)
            return spilled[0].piece(index, shape)

        return Source(tile_type(old), piece)

    def inputs(self, op: Op) -> list[Any]:
        return [self.source(x) if has_axes(x) else self[x] for x in op.operands]

    def define(self, old: Value, source: Source) -> None:
        if self.large(old):
            self.sources[old] = source
            return
        if source.array is None and source.type.size > self.scratch.elements:
            source = self.scratch.save(source)
        self.values[old] = source.piece(origin(old.shape), old.shape)

    # Ops

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not self.concerns(op):
            return self.clone(op, operands).results
        if has_recipe(op):
            self.compute(op)
        elif op.kind is ops.if_:
            self.branch(op)
        elif is_loop(op):
            self.loop(op)
        elif op.kind is ops.print_:
            print_by_elements(op, list(map(self.source, op.operands)))
        elif op.kind is ops.mma and self.holds_accumulator(op):  # Then only K is cut.
            a, b, first = self.source(op["a"]), self.source(op["b"]), origin(op.result.shape)
            return [piece_loops.product(self.scratch, a, b, first, self[op["acc"]])]
        else:
            self.by_pieces(op)
        return [self[x] for x in op.results]

    def compute(self, op: Op) -> None:
        source = recipe(op, self.inputs(op))
        if not self.uses[op.result]:
            self.scratch.each_piece(op.result.shape, source.piece)
            return
        once = self.uses[op.result] == 1 or op.kind in (ops.broadcast, ops.reshape, ops.permute)
        deferred = once and self.repeatable(op) and source.cost <= _DEAREST_RECIPE
        self.define(
            op.result,
            source if deferred or op.result in self.recomputed else self.scratch.save(source),
        )

    def holds_accumulator(self, product: Op) -> bool:
        *batch, m, n = product.result.shape
        is_short = max(m, n) * math.prod(batch) <= self.scratch.elements
        return is_short and not self.large(product.result)

    def by_pieces(self, op: Op) -> None:
        if op.blocks:
            found = piece_loops.combine(op, self.scratch, self.inputs(op), self)
        else:
            found = piece_loops.RULES[op.kind](op, self.scratch, *self.inputs(op))
        for old, source in zip(op.results, found, strict=True):
            self.define(old, source)

    def homes(self, op: Op) -> dict[int, Value]:
        """A scratch array for each large result, by its position."""
        return {
            i: self.scratch.allocate(tile_type(x))
            for i, x in enumerate(op.results)
            if self.large(x)
        }

    def bind(self, olds: Sequence[Value], homes: dict[int, Value], small: Sequence[Value]) -> None:
        self.values.update(zip((x for x in olds if not self.large(x)), small, strict=True))
        self.sources.update({olds[i]: stored(x, tile_type(olds[i])) for i, x in homes.items()})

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
            moves.append((home, self.scratch.save(source) if in_use and not apart else source))
        for home, source in moves:
            self.scratch.fill(home, source)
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
