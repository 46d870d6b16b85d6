"""Spells out reductions and scans as trees of whole-tile ops, whose rules then give the gradient.

That is exact for any combiner, and never divides, so a product with zeros in it is no special case.
Sums and extremes have shorter rules of their own, and stay as they are.
"""

import math
from collections.abc import Sequence

from tilec.autodiff.activity import Activity
from tilec.autodiff.numbers import only
from tilec.autodiff.rules import has_short_rule
from tilec.ir import build, ops
from tilec.ir.bits import is_power_of_two, log2, padded
from tilec.ir.build import part
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.passes.pieces import combine_tiles
from tilec.ir.rewrite import Rewriter


def expand_combiners(kernel: Kernel, activity: Activity) -> Kernel:
    return _Expander(activity).run(kernel)


def in_fixed_order(kernel: Kernel) -> Kernel:
    """Without sums of floats by atomics, whose rounding depends on the order of the warps."""
    return _Orderer().run(kernel)


class _Orderer(Rewriter):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind is not ops.scatter_add or not op.result.dtype.is_float:
            return self.clone(op, operands).results
        axis, shape = op.attrs["axis"], op.result.shape
        before, after = op["x"].shape[: axis + 1], op["x"].shape[axis + 1 :]
        pairs = (*before, shape[axis], *after)  # Each term against each sum.
        x, index = (
            build.broadcast(build.reshape(v, (*before, 1, *after)), pairs) for v in operands
        )
        total = only(ops.eq(index, build.positions(pairs, axis + 1)), x)
        for i, n in enumerate((*shape[:axis], 1, *shape[axis:])):
            total = build.reduce(total, i, ops.add) if pairs[i] > n else total
        return [build.reshape(total, shape)]


class _Expander(Rewriter):
    def __init__(self, activity: Activity) -> None:
        super().__init__()
        self.activity = activity

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        combines = op.kind is ops.reduce or op.kind is ops.scan
        if not combines or has_short_rule(op) or not any(x in self.activity for x in op.results):
            return self.clone(op, operands).results
        return self._reduce(op, operands) if op.kind is ops.reduce else self._scan(op, operands)

    def _reduce(self, op: Op, tiles: list[Value]) -> list[Value]:
        axis = op.attrs["axis"]
        if not is_power_of_two(extent := tiles[0].shape[axis]):
            sides = range(padded(extent) // 2), range(padded(extent) // 2, extent)
            parts = ([build.sliced(x, axis, side) for x in tiles] for side in sides)
            totals = [total for own in parts for total in self._reduce(op, own)]
            return combine_tiles(self.block(op.blocks[0]), totals)
        while half := tiles[0].shape[axis] // 2:
            halves = [part(x, axis, side, half) for side in (0, 1) for x in tiles]
            tiles = combine_tiles(self.block(op.blocks[0]), halves)
        return tiles

    def _scan(self, op: Op, tiles: list[Value]) -> list[Value]:
        """Join neighbouring scanned runs, by folding the end of one into all of the next."""
        axis, shape, first = op.attrs["axis"], tiles[0].shape, int(op.attrs["reverse"])
        if missing := padded(shape[axis]) - shape[axis]:  # Zeros go where the scan ends.
            zeros = (build.full(0, x.dtype, build.replaced(shape, axis, missing)) for x in tiles)
            sides = zip(zeros, tiles, strict=True) if first else zip(tiles, zeros, strict=True)
            longer = self._scan(op, [ops.cat(*pair, axis=axis) for pair in sides])
            kept = range(first * missing, first * missing + shape[axis])
            return [build.sliced(x, axis, kept) for x in longer]
        inner = math.prod(shape[axis + 1 :])
        for level in range(log2(shape[axis])):
            run = 1 << level
            pairs = [
                build.reshape(x, (math.prod(shape) // (2 * run * inner), 2, run, inner))
                for x in tiles
            ]
            early, late = ([part(x, 1, side) for x in pairs] for side in (first, 1 - first))
            ends = [build.broadcast(part(x, 2, 0 if first else run - 1), x.shape) for x in early]
            late = combine_tiles(self.block(op.blocks[0]), ends + late)
            halves = zip(late, early, strict=True) if first else zip(early, late, strict=True)
            tiles = [build.reshape(ops.cat(a, b, axis=1), shape) for a, b in halves]
        return tiles
