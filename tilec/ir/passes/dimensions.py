"""Finds the *dimensions* of a kernel: the sets of tile axes that run through the same elements.

In `acc = mma(a, b, acc); store(out, index, acc + bias)` there are three:

    M    axis 0 of a, of acc and of the stored tile
    N    axis 1 of b, of acc, of bias and of the stored tile
    K    axis 1 of a, and axis 0 of b

Cut every axis of one dimension into as many pieces, and each op needs only the matching pieces of
its operands. Only a reduction or a product along that dimension joins them again.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property

from tilec.ir import ops
from tilec.ir.analysis.flow import Flow, controls, merges, reachable
from tilec.ir.bits import FREE_UNIT, is_power_of_two
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.passes.pieces import has_axes, has_recipe

Dimension = int
Axes = tuple[Dimension | None, ...]  # For each axis of a tile; None where its extent is 1.
MOST_RECOMPUTED = 32  # Ops.
WHOLE = "whole"  # Labels an axis that its op needs in one piece.
ALIKE = (ops.load, ops.store, ops.gather, ops.scatter, ops.atomic, ops.atomic_cas, ops.assert_)


class Dimensions:
    """A *free* tile is made from constants, scalars and `iota`. Any piece of it can be made anew,
    so it ties no axes together.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.flow = Flow(kernel.body)
        self.free = _free_tiles(self.flow.ops)
        self._links: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        self._extents: dict[Hashable, int] = {}
        self._labels: dict[Op, list[tuple[Hashable, ...]]] = {}
        for op in self.flow.ops:
            self._connect(op)
        self._dimension: dict[Hashable, Dimension] = {}
        self.most_pieces: list[int] = []  # By dimension. It may be cut in any divisor of this.
        for node in self._extents:
            if node not in self._dimension:
                members = reachable([node], self._links)
                self._dimension.update(dict.fromkeys(members, len(self.most_pieces)))
                self.most_pieces.append(math.gcd(*map(self._extents.__getitem__, members)))
        for axes in (axes for op in self._labels for axes in self.signature(op)):
            for twice in (x for x in axes if x is not None and axes.count(x) > 1):
                self.most_pieces[twice] = 1  # As in x @ x.T, which needs every pair of pieces.

    def of(self, value: Value) -> Axes:
        count = len(value.shape) if has_axes(value) else 0
        return tuple(self._dimension.get((value, axis)) for axis in range(count))

    def signature(self, op: Op) -> list[Axes]:
        """For the operands and then the results of an op that is no branch or loop."""
        unused = [()] * len(op.operands + op.results)
        return [
            tuple(self._dimension.get((op, label)) for label in labels)
            for labels in self._labels.get(op, unused)
        ]

    def accessed_by(self, window: Op) -> Axes:
        """Those of the tile that is loaded or stored."""
        return self.signature(window)[-1 if window.results else 1]

    def joined_by(self, op: Op) -> Dimension | None:
        """The dimension along which an op reduces or multiplies."""
        if op.kind is ops.mma or op.kind is ops.reduce:
            return self.signature(op)[0][op.attrs.get("axis", -1)] if op in self._labels else None
        return None

    def meeting(self, dimensions: Iterable[Dimension]) -> set[Dimension]:
        """These, those that share an op with one of them, and so on."""
        return set(reachable(dimensions, self._neighbours))

    @cached_property
    def _neighbours(self) -> defaultdict[Dimension, list[Dimension]]:
        found: defaultdict[Dimension, list[Dimension]] = defaultdict(list)
        for op in self._labels:
            own = {x for axes in self.signature(op) for x in axes if x is not None}
            for x in own:
                found[x] += own
        return found

    def _link(self, a: Hashable, b: Hashable, pieces: int) -> None:
        for node, other in ((a, b), (b, a)):
            self._links[node].append(other)
            self._extents[node] = math.gcd(self._extents.get(node, pieces), pieces)

    def _connect(self, op: Op) -> None:
        for names, sources in merges(op):
            for x in (x for x in names + sources if _is_divisible(x) and x not in self.free):
                for axis in (axis for axis, n in enumerate(x.shape) if n > 1):
                    self._link((names[0], axis), (x, axis), _most_pieces(x.shape[axis]))
        values = op.operands + op.results
        is_free = any(x in self.free for x in op.results)
        if controls(op) or is_free or not any(map(_is_divisible, values)):
            return
        self._labels[op] = []
        for x, labels in zip(values, _labels(op), strict=True):
            extents = x.shape if has_axes(x) else ()
            own = tuple(label if n > 1 else None for label, n in zip(labels, extents, strict=True))
            self._labels[op].append(own)
            for axis, label in ((i, label) for i, label in enumerate(own) if label is not None):
                member = (op, label) if x in self.free else (x, axis)
                self._link(
                    (op, label), member, 1 if label == WHOLE else _most_pieces(extents[axis])
                )


def _most_pieces(extent: int) -> int:
    """The pieces of an extent that needs padding stay as cheap as the whole, if it was cheap."""
    return extent if is_power_of_two(extent) or extent % FREE_UNIT else extent // FREE_UNIT


def _is_divisible(x: Value) -> bool:
    return has_axes(x) and max(x.shape) > 1


def _free_tiles(everything: list[Op]) -> dict[Value, int]:
    """With the number of ops that each takes."""
    costs: dict[Value, int] = {}
    for op in everything:
        if has_recipe(op) and not op.kind.effect and _is_divisible(op.result):
            cost = 1 + sum(costs.get(x, MOST_RECOMPUTED) for x in op.operands if _is_divisible(x))
            if cost <= MOST_RECOMPUTED:
                costs[op.result] = cost
    return costs


def _labels(op: Op) -> list[tuple[Hashable, ...]]:
    """As in `einsum`: for each operand and result, a label for each axis."""
    shapes = [x.shape if has_axes(x) else () for x in op.operands + op.results]
    rank = max(map(len, shapes))
    labels: list[Hashable] = list(range(rank))
    if op.kind is ops.mma:
        return [
            tuple(letters[-rank:])
            for letters in ("zmk", "zkn", "zmn", *("zmk", "zkn")[: len(op.rest)], "zmn")
        ]
    if op.kind is ops.permute:
        return [tuple(labels), op.attrs["axes"]]
    if op.kind is ops.reshape:  # Two axes match if they begin with the same bit.
        tops = [
            [math.prod(shape[:i]) if n > 1 else 0 for i, n in enumerate(shape)] for shape in shapes
        ]
        return [tuple(x if x in tops[0] and x in tops[1] else WHOLE for x in top) for top in tops]
    if op.kind is ops.scatter_add:  # An axis that is summed must stay whole too.
        labels = [i if n == shapes[0][i] else WHOLE for i, n in enumerate(shapes[-1])]
    if op.kind in (ops.scan, ops.cat, ops.flip, ops.take, ops.scatter_add):
        labels[op.attrs["axis"]] = WHOLE
    elif op.kind is ops.extract:
        whole = (
            i.constant == 0 and n == m
            for i, n, m in zip(op.rest, shapes[0], shapes[-1], strict=True)
        )
        labels = [axis if is_whole else WHOLE for axis, is_whole in enumerate(whole)]
    elif not (op.kind.elementwise or op.kind in (ops.broadcast, ops.reduce, *ALIKE)):
        labels = [WHOLE] * rank
    return [tuple(labels[: len(shape)]) for shape in shapes]
