"""The template of products: loaders and an epilogue for `sum_of_products`."""

from dataclasses import replace
from typing import Any

from tilec.frontend.language.tile import Tile, as_builtin
from tilec.frontend.translate import inline
from tilec.graph.kernels.blocks import Grid, Settings, block_numbers, cover, finish
from tilec.graph.kernels.scope import Axis, Scope, choose, combine
from tilec.graph.kernels.writer import Writer
from tilec.graph.model.index import Index
from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import ceiling, divides, typical, typical_count
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Value
from tilec.ops.kernels.common import sum_of_products
from tilec.ops.kernels.matmul import BAND_ROWS
from tilec.ops.tiles import products
from tilec.ops.tiling import cdiv


def _choose_tile(writer: Writer, settings: Settings, node: Node) -> tuple[int, int, int]:
    (a, b, *ends), (count, m, n) = node.operands, node.shape
    extents = {"rows": typical_count(m), "columns": typical(n), "sum": typical(a.shape[2])}
    copies = typical_count(count)
    if ragged := node.attrs.get("ragged"):  # Tiles are chosen for a group of the mean size.
        copies = typical(ends[0].shape[0])
        extents[ragged] = cdiv(extents[ragged], copies)
    rows, columns, length = extents.values()
    aligned = writer.is_plainly_loaded(a) and writer.is_plainly_loaded(b)
    product = products.Product(rows, columns, length, copies, settings.operand(node), aligned)
    tm, tn, tk = settings.choose(products.likeliest_tiles(product, settings.target))
    return tm, tn, tk


def write_product(writer: Writer, settings: Settings) -> Grid:
    (node,) = writer.group.anchors
    (a, b, *ends), (count, m, n), ragged = node.operands, node.shape, node.attrs.get("ragged")
    dtype = settings.operand(node)
    tm, tn, tk = _choose_tile(writer, settings, node)
    batch, rows, columns = Axis("i0", count), Axis("i1", m, tm), Axis("i2", n, tn, 1)
    across, down = Axis("k", a.shape[2], tk, 1), Axis("k", a.shape[2], tk, 0)
    # As in `banded_tile`, but bands of one height need no division by a variable.
    band = max(height for height in range(1, BAND_ROWS // tm + 1) if divides(height, rows.count))
    z, top, j, i = block_numbers(writer, count, rows.count // band, columns.count, band)
    outer = Scope(writer.scalars).within((batch, z), (rows, top * band + i), (columns, j))

    def summed(scope: Scope, members: Any, steps: Any, span: Any = None) -> Value:
        """Only the terms within `span` count, if there is one."""

        def operand(k: Value, x: Node, member: Index, along: Axis, *axes: Axis) -> Value:
            inner = scope.within((along, k))
            tile = writer.operand(inner, x, [member], *axes)
            return choose(span and _is_within(inner, along, *span), tile, 0)

        def operands(k: Value) -> tuple[Value, Value]:
            left = operand(k, a, members[0], across, rows, across)
            return left, operand(k, b, members[1], down, down, columns)

        limits = tuple(map(Tile, steps))
        return inline(sum_of_products, as_builtin(operands), limits, (tm, tn), dtype).ir  # type: ignore[no-any-return]

    whole = build.full(0), writer.scalars(across.count)
    groups = (
        _Groups(writer, outer, ends[0], m if ragged == "rows" else a.shape[2]) if ends else None
    )
    if groups is None:
        acc = summed(outer, [batch.index] * 2, whole)
    elif ragged == "sum":
        start, end = groups.span(z)
        acc = summed(outer, [Index()] * 2, (start // tk, (end + (tk - 1)) // tk), (start, end))
    else:  # A tile takes each group that has some of its rows, and keeps just those.

        def add_group(g: Value, acc: Value) -> list[Value]:
            scope, (start, end) = outer.within((groups.axis, g)), groups.span(g)
            steps = whole[0], ops.where(start < end, whole[1], whole[0])
            found = summed(scope, [Index(), groups.axis.index], steps)
            return [combine(ops.where, _is_within(scope, rows, start, end), found, acc)]

        first = outer.blocks[rows] * tm
        start, stop = groups.meeting(first, first + (tm - 1))
        (acc,) = build.loop(start, stop, [build.full(0, node.dtype, (tm, tn))], add_group)
    finish(writer, outer, acc)
    if groups:
        groups.check()  # Last, as no load may start ahead of an assertion.
    return count * rows.count * columns.count


class _Groups:
    """The ranges into which the vector `ends` cuts an axis of `extent` elements."""

    def __init__(self, writer: Writer, outer: Scope, ends: Node, extent: int) -> None:
        self.writer, self.outer, self.ends, self.extent = writer, outer, ends, extent
        self.axis = Axis("g", ends.shape[0])

    def span(self, group: Value) -> tuple[Value, Value]:
        """Where a group starts and ends, brought within the extent whatever `ends` holds."""

        def end_of(number: Value) -> Value:
            scope = self.outer.within((self.axis, number))
            end = build.reshape(self.writer.value(scope, self.ends, (self.axis.index,)), ())
            return ops.minimum(ops.maximum(end, build.full(0)), self.writer.scalars(self.extent))

        start, end = end_of(ops.maximum(group - 1, build.full(0))), end_of(group)
        return choose(group > 0, start, 0), end

    def _in_one_tile(self) -> tuple[Scope, Axis]:
        axis = replace(self.axis, size=cover(ceiling(self.axis.extent)), dim=1)
        return self.outer.within((axis, None)), axis

    def meeting(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The range of groups that meet the rows from `first` to `last`."""
        scope, axis = self._in_one_tile()
        ends = self.writer.value(scope, self.ends, (axis.index,))
        ends = build.broadcast(choose(scope.mask([axis.guard]), ends, 2**31 - 1), (1, axis.size))
        over = (build.cast(combine(ops.le, ends, row), dtypes.int32) for row in (first, last))
        start, stop = (build.reshape(build.reduce(x, 1, ops.add), ()) for x in over)
        return start, ops.minimum(stop + 1, self.writer.scalars(axis.extent))

    def check(self) -> None:
        scope, axis = self._in_one_tile()
        before = axis.guard[0] - 1
        ends, starts = (self.writer.value(scope, self.ends, (i,)) for i in (axis.index, before))
        starts = choose(scope.mask([(before, axis.extent)]), starts, 0)
        is_inside = combine(ops.le, ends, self.writer.scalars(self.extent))
        is_legal = combine(ops.and_, combine(ops.le, starts, ends), is_inside)
        message = "the ends of the groups must not fall, and must lie within the axis that they cut"
        ops.assert_.emit(choose(scope.mask([axis.guard]), is_legal, True), message=message)


def _is_within(scope: Scope, axis: Axis, start: Value, end: Value) -> Value:
    place = scope.index(axis.guard[0])
    return combine(ops.le, start, place) & combine(ops.lt, place, end)
