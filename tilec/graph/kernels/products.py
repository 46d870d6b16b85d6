"""The template of products: loaders and an epilogue for `sum_of_products`."""

from tilec import bid
from tilec.frontend.language.arrays import Array
from tilec.frontend.language.tile import Tile, as_builtin
from tilec.frontend.translate import inline
from tilec.graph.kernels.blocks import Grid, Settings, block_numbers, finish
from tilec.graph.kernels.scope import Axis, Part, Scope, choose
from tilec.graph.kernels.writer import Writer
from tilec.graph.model.index import Index
from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import divides, typical, typical_count
from tilec.ir import build, ops
from tilec.ir.core import Value
from tilec.ops.kernels import segments
from tilec.ops.kernels.common import sum_of_products
from tilec.ops.kernels.matmul import BAND_ROWS, banded_tile
from tilec.ops.tiles import products
from tilec.ops.tiling import cdiv


def _choose_tile(writer: Writer, settings: Settings, node: Node) -> tuple[int, int, int]:
    (a, b, *ends), (count, m, n) = node.operands, node.shape
    extents = {"rows": typical_count(m), "columns": typical(n), "sum": typical(a.shape[2])}
    copies = typical_count(count)
    if ragged := node.attrs.get("ragged"):  # Tiles are chosen for a group of the mean size.
        copies = typical(ends[0].shape[0])
        copies = min(copies, extents["rows"]) if ragged == "rows" else copies
        extents[ragged] = cdiv(extents[ragged], copies)
    rows, columns, length = extents.values()
    aligned = writer.is_plainly_loaded(a) and writer.is_plainly_loaded(b)
    product = products.Product(rows, columns, length, copies, settings.operand(node), aligned)
    tm, tn, tk = settings.choose(products.likeliest_tiles(product, settings.target))
    return tm, tn, tk


def write_product(writer: Writer, settings: Settings) -> Grid:
    (node,) = writer.group.anchors
    (a, b, *ends), (count, m, n), ragged = node.operands, node.shape, node.attrs.get("ragged")
    tm, tn, tk = _choose_tile(writer, settings, node)
    batch, rows, columns = Axis("i0", count), Axis("i1", m, tm), Axis("i2", n, tn, 1)
    across, down = Axis("k", a.shape[2], tk, 1), Axis("k", a.shape[2], tk, 0)
    members, steps = [batch.index] * 2, writer.scalars(across.count)
    if ragged == "rows":
        groups = Axis("g", ends[0].shape[0])
        outer, blocks, has_work = _rows_of_a_group(writer, ends[0], groups, rows, columns)
        members[1], steps = groups.index, choose(has_work, steps, 0)
    else:
        outer, blocks = _in_bands(writer, batch, rows, columns)
    if ragged == "sum":
        part = _part(_as_array(writer, ends[0]), outer.blocks[batch], writer.scalars(across.extent))
        outer, members = outer.narrowed(part, across, down), [Index()] * 2
        steps = ops.cdiv(part.length, build.full(tk, part.length.dtype))

    def operands(k: Value) -> tuple[Value, Value]:
        left = writer.operand(outer.within((across, k)), a, members[:1], rows, across)
        return left, writer.operand(outer.within((down, k)), b, members[1:], down, columns)

    limits, dtype = (Tile(build.full(0, steps.dtype)), Tile(steps)), settings.operand(node)
    finish(writer, outer, inline(sum_of_products, as_builtin(operands), limits, (tm, tn), dtype).ir)
    return blocks


def _in_bands(writer: Writer, batch: Axis, rows: Axis, columns: Axis) -> tuple[Scope, int]:
    """As in `banded_tile`, but bands of one height need no division by a variable."""
    band = max(n for n in range(1, BAND_ROWS // rows.size + 1) if divides(n, rows.count))
    z, top, j, i = block_numbers(writer, batch.count, rows.count // band, columns.count, band)
    scope = Scope(writer.scalars).within((batch, z), (rows, top * band + i), (columns, j))
    return scope, batch.count * rows.count * columns.count


def _rows_of_a_group(
    writer: Writer, ends: Node, groups: Axis, rows: Axis, columns: Axis
) -> tuple[Scope, int, Value]:
    """A block's scope, the number of blocks, and whether this one has anything to multiply."""
    tiles = segments.count_tiles(groups.extent, rows.extent, rows.size)
    counts = (Tile(writer.scalars(n)) for n in (tiles, columns.count))
    number, j = inline(banded_tile, bid(0), *counts, BAND_ROWS // rows.size)
    array, extent = _as_array(writer, ends), writer.scalars(rows.extent)
    group, i = (x.ir for x in inline(segments.find_tile, array, number, Tile(extent), rows.size))
    start, length = _part(array, group, extent)
    has_rows = build.cast(i, length.dtype) * rows.size < length
    is_real = group < writer.scalars(groups.extent)  # The rows after the last group give zeros.
    bindings = (groups, choose(is_real, group, 0)), (rows, i), (columns, j.ir)
    scope = Scope(writer.scalars).within(*bindings)
    part = Part(start, choose(has_rows, length, 0))
    return scope.narrowed(part, rows), tiles * columns.count, has_rows & is_real


def _as_array(writer: Writer, node: Node) -> Array:
    return Array(writer.argument(writer.refs[node]), (None,), (None,))


def _part(ends: Array, group: Value, extent: Value) -> Part:
    span = inline(segments.segment, ends, Tile(group), Tile(extent))
    return Part(span.start.ir, span.length.ir)
