"""Gives a loop of chained products more trips with smaller tiles, if its adjoint would spill.

The adjoint holds the tile that passes between the products, its gradient, and one product of each.
If the loop only sums over an axis of that tile, such as attention's keys, a stand-in takes that
axis in pieces.
"""

import math
from collections.abc import Callable, Sequence

from tilec.autodiff.chains import Chains
from tilec.autodiff.loops import trip_count
from tilec.autodiff.standins import reroute
from tilec.ir import build, ops
from tilec.ir.analysis.flow import combiner_of, made_by, nested, reads
from tilec.ir.bits import log2
from tilec.ir.core import Effect, Kernel, Op, Value
from tilec.ir.passes.cutting import Cutter
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.passes.dimensions import Dimension, Dimensions
from tilec.ir.rewrite import Rewriter

# Of the tiles with that axis that the adjoint needs: 128 registers in each of 256 threads.
MOST_ELEMENTS = 32768
LEAST_PIECE = 16  # What one instruction takes along K.
_KEEPS_A_TILE = ops.div, ops.tanh, ops.erf  # For its derivative, beside those of the products.


def halve_loops(kernel: Kernel, find_chains: Callable[[Kernel], Chains]) -> Kernel:
    if not any(op.kind is ops.mma for op in kernel.body.walk()):
        return kernel
    spread = eliminate_dead_code(_Spreader().run(kernel))
    dimensions, chains = Dimensions(spread), find_chains(spread)
    loops = (op for op in spread.body.walk() if op.kind is ops.for_)
    cuts = {loop: cut for loop in loops if (cut := _choose(loop, dimensions, chains))}
    return _Halver(dimensions, cuts).run(spread) if cuts else kernel


class _Spreader(Rewriter):
    """Repeats a broadcast for each use, as a shared one would tie unrelated axes together."""

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        sources = [made_by(ops.broadcast, x) for x in operands]
        pairs = zip(operands, sources, strict=True)
        return self.clone(op, [build.broadcast(y, x.shape) if y else x for x, y in pairs]).results


def _choose(loop: Op, dimensions: Dimensions, chains: Chains) -> tuple[Dimension, int] | None:
    """A dimension, and into how many pieces to cut it."""
    products = [op for op in loop.blocks[0].walk() if op in chains.products]
    tiles = [x for op in products for x in (op["a"], op["b"], op.result)]
    tiles += [op.result for op in loop.blocks[0].walk() if op.kind in _KEEPS_A_TILE]
    for op in products:
        depth = dimensions.joined_by(op)
        if depth is None or chains.computed.isdisjoint(op.operands[:2]):
            continue
        size = sum(math.prod(x.shape) for x in tiles if depth in dimensions.of(x))
        wanted = 1 << (max(size - 1, 0) // MOST_ELEMENTS).bit_length()
        count = math.gcd(
            wanted, max(op["a"].shape[-1] // LEAST_PIECE, 1), dimensions.most_pieces[depth]
        )
        if count > 1 and _only_sums(loop, dimensions, depth):
            return depth, count
    return None


def _only_sums(loop: Op, dimensions: Dimensions, depth: Dimension) -> bool:
    """Whether all that a trip does is to add sums over a dimension to the loop's variables."""
    (body,) = loop.blocks
    inside = {x for op in body.walk() for x in op.results}
    inside.update(x for op in body.walk() for block in op.blocks for x in block.args)
    outside = (x for x in reads(loop) if x not in inside and x not in dimensions.free)
    writes = any(op.kind.effect & ~Effect.READ for op in nested(loop))
    if writes or any(depth in dimensions.of(x) for x in outside):
        return False
    # Each sum, and the variable that it was added to. With None, it holds this trip's terms alone.
    sums: dict[Value, Value | None] = {x: x for x in body.args[1:]}
    for op in body.ops:
        joins = any(dimensions.joined_by(inner) == depth for inner in nested(op))
        if not joins and sums.keys().isdisjoint(reads(op)):
            continue
        if joins and op.kind is ops.mma and sums.keys().isdisjoint(op.operands[:2]):
            terms = [] if op["acc"].constant == 0 else [op["acc"]]
        elif joins and op.kind is ops.reduce and combiner_of(op) is ops.add:
            terms = []
        elif op.kind in (ops.add, ops.cast, ops.reshape):
            terms = op.operands
        else:
            return False
        variables = [sums.get(x) for x in terms if sums.get(x)]
        if len(variables) > 1 or any(x not in sums for x in terms):
            return False
        sums[op.result] = variables[0] if variables else None
    return all(sums.get(x) is arg for x, arg in zip(body.results, body.args[1:], strict=True))


class _Halver(Rewriter):
    def __init__(self, dimensions: Dimensions, cuts: dict[Op, tuple[Dimension, int]]) -> None:
        super().__init__()
        self.dimensions, self.cuts = dimensions, cuts

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        results = self.clone(op, operands).results
        if op not in self.cuts:
            return results
        (depth, count), (start, stop, step, *initial) = self.cuts[op], operands

        def trip(t: Value, *variables: Value) -> list[Value]:
            piece = _Piece(self.dimensions, depth, count, t & (count - 1))
            piece.values = self.values.copy()
            index = start + build.cast(t >> log2(count), start.dtype) * step
            return piece.inline(op.blocks[0], [index, *variables])

        sums = build.loop(build.full(0), trip_count(start, stop, step) * count, initial, trip)
        return list(map(reroute, results, sums))


class _Piece(Cutter):
    def __init__(self, dimensions: Dimensions, depth: Dimension, count: int, number: Value) -> None:
        super().__init__(dimensions, {depth: count}, held=1)
        self.number = number

    def position(self, dimension: Dimension, number: int) -> Value:
        return self.number
