"""How much of each padded tile its users need: an extent for each axis.

Accesses and products name their true extents. From there the need flows backwards, so that the
whole chain from a load of 96 to a store of 96 is known to leave out the last 32 of its 128. An op
with no rule here needs all of its operands.
"""

import math
from collections.abc import Callable, Iterator

from tilec.codegen.analysis.values import VIEWS, size_of, through_views, to_operand, to_root
from tilec.codegen.layout.atoms import Atom, Product
from tilec.ir import ops
from tilec.ir.analysis.flow import Flow, controls, merges
from tilec.ir.bits import axis_bits, bits_of
from tilec.ir.build import replaced
from tilec.ir.core import Op, Value

Shape = tuple[int, ...]
Needs = Iterator[tuple[Value, Shape]]
# What an op needs, where that is the caller's to say. It may name results, which then stay so.
Rule = Callable[["Demand", Op], dict[Value, Shape] | None]


class Demand:
    def __init__(self, flow: Flow, rule: Rule) -> None:
        self._rule, self._found = rule, dict[Value, Shape]()
        self._fixed: dict[Value, Shape] = {}
        grows = any(op.attrs.get("extents") for op in flow.ops)
        while grows:  # A loop's variables may take several sweeps.
            before = self._found.copy()
            for op in reversed(flow.ops):
                for x, extents in self._needs(op):
                    if size_of(x) > 1:
                        self._found[x] = tuple(map(max, extents, self._found.get(x, extents)))
            grows = before != self._found

    def __getitem__(self, x: Value) -> Shape:
        return self._fixed.get(x) or self._found.get(x) or x.shape

    def so_far(self, x: Value) -> Shape:
        return self._found.get(x) or (1,) * len(x.shape)

    def size(self, x: Value) -> int:
        return math.prod(self[x]) if size_of(x) > 1 else 1

    def bytes(self, x: Value) -> int:
        return self.size(x) * x.dtype.itemsize

    def _needs(self, op: Op) -> Needs:
        tiles = [x for x in op.operands if size_of(x) > 1]
        if (given := self._rule(self, op)) is not None:
            self._fixed |= {x: given[x] for x in op.results if x in given}
            yield from ((x, given.get(x, x.shape)) for x in tiles)
        elif controls(op):
            for names, sources in merges(op):
                for name in (x for x in names if size_of(x) > 1):
                    yield from ((x, self.so_far(name)) for x in names + sources)
        elif op.kind.effect:
            yield from ((x, op.attrs.get("extents") or x.shape) for x in tiles)
        elif op.kind.base in VIEWS and tiles:
            yield op["x"], _before_view(op, self.so_far(op.result))
        elif op.kind.elementwise and tiles:
            extents = self.so_far(op.result)
            chosen = _where_true(op["condition"], extents) if op.kind is ops.where else extents
            yield from ((x, chosen if i == 1 else extents) for i, x in enumerate(tiles))
        elif op.kind in (ops.reduce, ops.scan) and tiles:
            axis = op.attrs["axis"]
            for result in op.results:
                extents = replaced(self.so_far(result), axis, tiles[0].shape[axis])
                yield from ((x, extents) for x in tiles)
        else:
            yield from ((x, x.shape) for x in tiles)


def product_needs(op: Op, atom: Atom | None) -> dict[Value, Shape]:
    """One tile may be several of a product's operands."""
    product, found = Product(op), dict[Value, Shape]()
    for x, name in zip((*op.operands[:3], *op.results), "abcc", strict=False):
        extents = product.extents(atom, name)
        found[x] = tuple(map(max, extents, found.get(x, extents)))
    return found


def _before_view(view: Op, extents: Shape) -> Shape:
    """The extents of a view's operand that hold all the elements within these."""
    shape, source, highest = view.result.shape, to_operand(view), 0
    targets = [sum(axis_bits(view["x"].shape, axis)) for axis in range(len(view["x"].shape))]
    for axis, extent in enumerate(extents):
        bits, last = axis_bits(shape, axis), (extent - 1) * math.prod(shape[axis + 1 :])
        for target in targets:
            own = sum(bit for bit in bits if source(bit) & target)
            # Below the bits that are set in the last element, any combination comes up.
            highest |= source(own if last >> own.bit_length() else last & own)
    return tuple((highest & mask) // (mask & -mask or 1) + 1 for mask in targets)


def _where_true(condition: Value, extents: Shape) -> Shape:
    """Narrower extents, if the condition is `arange(size) < n` along one axis."""
    test, _ = through_views(condition)
    counter = test.producer["x"] if test.producer and test.producer.kind.base is ops.lt else None
    if not (counter and test.producer and counter.producer and counter.producer.kind is ops.iota):
        return extents
    bits, limit = bits_of(size_of(test) - 1), test.producer["y"].constant
    position = to_root(condition)
    for axis, extent in enumerate(extents if limit and limit > 0 else ()):
        if list(map(position, axis_bits(condition.shape, axis))) == bits:
            return replaced(extents, axis, min(extent, limit))
    return extents
