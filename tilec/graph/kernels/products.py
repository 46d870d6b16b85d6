"""The template of products: loaders and an epilogue for `sum_of_products`."""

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


def write_product(writer: Writer, settings: Settings) -> Grid:
    (node,), dtype = writer.group.anchors, settings.operand(writer.group.anchors[0])
    (a, b, *ends), (count, m, n), ragged = node.operands, node.shape, node.attrs.get("ragged")
    extents = {"rows": typical_count(m), "columns": typical(n), "sum": typical(a.shape[2])}
    copies = typical_count(count)
    if ragged:  # Tiles are chosen for a group of the mean size.
        copies = typical(ends[0].shape[0])
        extents[ragged] = cdiv(extents[ragged], copies)
    aligned = writer.is_plainly_loaded(a) and writer.is_plainly_loaded(b)
    product = products.Product(*extents.values(), copies, dtype, aligned)  # type: ignore[call-arg, arg-type]
    tm, tn, tk = settings.choose(products.likeliest_tiles(product, settings.target))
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
    if not ragged:
        acc = summed(outer, [batch.index] * 2, whole)
    elif ragged == "sum":
        start, end = _span(writer, outer, ends[0], z, a.shape[2])
        acc = summed(outer, [Index()] * 2, (start // tk, (end + (tk - 1)) // tk), (start, end))
    else:  # A tile takes each group that has some of its rows, and keeps just those.
        groups = Axis("g", ends[0].shape[0])

        def add_group(g: Value, acc: Value) -> list[Value]:
            scope, (start, end) = outer.within((groups, g)), _span(writer, outer, ends[0], g, m)
            steps = whole[0], ops.where(start < end, whole[1], whole[0])
            found = summed(scope, [Index(), groups.index], steps)
            return [combine(ops.where, _is_within(scope, rows, start, end), found, acc)]

        first = outer.blocks[rows] * tm
        start, stop = _groups_of(writer, outer, ends[0], first, first + (tm - 1))
        (acc,) = build.loop(start, stop, [build.full(0, node.dtype, (tm, tn))], add_group)
    finish(writer, outer, acc)
    return count * rows.count * columns.count


def _span(writer: Writer, outer: Scope, ends: Node, group: Value, extent: int) -> list[Value]:
    """Where a group starts and ends, brought within the extent whatever `ends` holds."""
    axis, found = Axis("g", ends.shape[0]), []
    for number in (ops.maximum(group - 1, build.full(0)), group):
        end = build.reshape(writer.value(outer.within((axis, number)), ends, (axis.index,)), ())
        found.append(ops.minimum(ops.maximum(end, build.full(0)), writer.scalars(extent)))
    return [choose(group > 0, found[0], 0), found[1]]


def _groups_of(writer: Writer, outer: Scope, ends: Node, first: Value, last: Value) -> list[Value]:
    """The range of groups that meet the rows from `first` to `last`."""
    axis = Axis("g", ends.shape[0], cover(ceiling(ends.shape[0])), 1)
    scope = outer.within((axis, None))
    tile = choose(scope.mask([axis.guard]), writer.value(scope, ends, (axis.index,)), 2**31 - 1)
    tile = build.broadcast(tile, (1, axis.size))
    over = (build.cast(combine(ops.le, tile, row), dtypes.int32) for row in (first, last))
    start, stop = (build.reshape(build.reduce(x, 1, ops.add), ()) for x in over)
    return [start, ops.minimum(stop + 1, writer.scalars(ends.shape[0]))]


def _is_within(scope: Scope, axis: Axis, start: Value, end: Value) -> Value:
    place = scope.index(axis.guard[0])
    return combine(ops.le, start, place) & combine(ops.lt, place, end)
