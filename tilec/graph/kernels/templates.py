"""One template for each kind of kernel. It cuts the domain into tiles, computes its anchors, and
leaves all else to the `Writer`. It returns the number of blocks.

Products and attention run the main loops of `tilec.ops`, with loaders that the `Writer` supplies.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import tilec as ct
from tilec.frontend.language.tile import Tile, as_builtin
from tilec.frontend.translate import inline
from tilec.graph.kernels.scope import Axis, Scope, choose, combine
from tilec.graph.kernels.writer import Writer
from tilec.graph.model.index import Index, Variable, bind, offset, unravel
from tilec.graph.model.maths import identity
from tilec.graph.model.nodes import Node
from tilec.graph.model.orders import last_value
from tilec.graph.model.sizes import ceiling, divides, surely_equal, typical, typical_count
from tilec.graph.schedule.groups import Group, names_in
from tilec.graph.schedule.layouts import order_of, step_along
from tilec.ir import build, ops
from tilec.ir.core import OPS, Value, build_block
from tilec.ir.dtypes import DType
from tilec.ir.types import TileType
from tilec.ops import tiling
from tilec.ops.kernels import common
from tilec.ops.kernels.attention_loops import Place, Scores, attend
from tilec.ops.kernels.bands import Band
from tilec.ops.kernels.matmul import BAND_ROWS
from tilec.ops.kernels.running_softmax import running_softmax
from tilec.ops.plan import GpuModel
from tilec.ops.tiles import attention, products

# Elements of a tile: for plain work, for a whole row at most, and for a piece of a longer row.
PLAIN_TILE, LARGEST_ROW, ROW_PIECE = 1024, 8192, 4096
SORTED_TILE = 512
SHORT_WINDOW = 64  # Up to so many scattered elements are reduced one by one, not as a tile.


@dataclass(frozen=True)
class Settings:
    target: GpuModel
    tf32: frozenset[str]  # The labels of the products that may round float32 operands.

    def operand(self, node: Node) -> DType:
        allowed = node.label in self.tf32 and self.target.has("mma")
        return tiling.operand_dtype(node.operands[0].dtype, allowed, self.target)


def cover(n: int, least: int = 1, most: int = 2**62) -> int:
    """The side of a tile for an extent that may vary."""
    return tiling.cover(typical(n), least, most)


def _block_numbers(writer: Writer, *counts: int) -> list[Value]:
    """This block's coordinates in a grid with these extents."""
    extents = tuple(Tile(writer.scalars(n)) for n in counts)
    return [x.ir for x in inline(common.unravel, ct.bid(0), extents)]


def _share_out(writer: Writer, *axes: Axis) -> tuple[Scope, int]:
    """The scope of one block, where there is a block for each tile of these axes."""
    counts = [axis.count for axis in axes]
    numbers = _block_numbers(writer, *counts)
    return Scope(writer.scalars).within(*zip(axes, numbers, strict=True)), math.prod(counts)


def _loop(
    scope: Scope, axis: Axis, carried: list[Value], body: Callable[..., list[Value]]
) -> list[Value]:
    """`body` takes the number of a tile of `axis`, and the carried values."""
    if surely_equal(axis.count, 1):
        return body(build.full(0), *carried)
    return build.loop(build.full(0), scope.scalar(axis.count), carried, body)


def _addresses(writer: Writer) -> list[Index]:
    """Those of the kernel's loads, from the largest arrays first."""
    loads = sorted(
        writer.group.loads.items(), key=lambda item: (-typical(item[0].size), item[0].number)
    )
    ordered = [(node, at) for node, places in loads for at in sorted(places, key=str)]
    return [offset(at, writer.refs[node].strides) for node, at in ordered]


def write_map(writer: Writer, settings: Settings) -> int:
    shape, stores = writer.group.shape, list(writer.group.stores)
    order = [axis for axis in order_of(shape, writer.refs[stores[0]].strides) if shape[axis] > 1]
    variables = {axis: Variable(f"i{axis}", 0) for axis in order}
    addresses = _addresses(writer)
    addresses += [offset(writer.group.position, writer.refs[x].strides) for x in stores]
    across = [
        axis
        for address in addresses
        if len(address.variables) >= len(order) > 1
        and step_along(address, variables[order[-1]]) > 1
        for axis in order[:-1]
        if step_along(address, variables[axis]) == 1
    ]
    # If an array is contiguous along another axis than the result, a tile takes some of both.
    parts = [[], [], order]
    if across:
        parts = [[a for a in order[:-1] if a != across[0]], across[:1], order[-1:]]
    outer, rows, columns = (math.prod(shape[axis] for axis in part) for part in parts)
    size = PLAIN_TILE * (2 if across or stores[0].dtype.itemsize < 4 else 1)
    width = cover(columns, most=size // cover(rows, most=32))
    height = cover(rows, most=size // width)
    axes = Axis("z", outer), Axis("y", rows, height), Axis("x", columns, width, 1)
    at = [Index()] * len(shape)
    for part, own in zip(parts, axes, strict=True):
        for axis, index in zip(part, unravel(own.index, [shape[a] for a in part]), strict=True):
            at[axis] = index
    scope, blocks = _share_out(writer, *axes)
    for node in reversed(stores):  # A store in place may overwrite what another value needs.
        if writer.refs[node].buffer in {writer.refs[x].buffer for x in writer.group.loads}:
            for other in reversed(stores):
                writer.value(scope, other, tuple(at))
        writer.store(scope, node, tuple(at))
    return blocks


def _combiner(node: Node) -> Callable[[Value, Value], Value]:
    name = node.attrs["combine"]
    return OPS[name] if name in ("add", "mul") else functools.partial(OPS[name], propagate_nan=True)


def _identity(node: Node) -> float:
    return identity(node.attrs["combine"], node.dtype)


def _row_axes(writer: Writer, rows: int, length: int) -> tuple[Axis, Axis]:
    r, c = Variable("r", rows), Variable("c", length)
    address = next((x for x in _addresses(writer) if c in x.variables), Index(0, {c: 1}))
    stores_rows = any("c" in names_in(at) for at in writer.group.stores.values())
    if (
        address.terms.get(c) != 1
        and typical(length) <= SHORT_WINDOW
        and typical(rows) >= 256
        and not stores_rows
    ):
        return Axis("r", rows, cover(rows, most=PLAIN_TILE // 2)), Axis("c", length, 1, 1)
    is_across = step_along(address, r) == 1 and step_along(address, c) != 1
    height = cover(rows, most=32) if is_across else 1
    width = cover(length) if cover(length) * height <= LARGEST_ROW else ROW_PIECE // height
    height = cover(rows, height, max(PLAIN_TILE // width, height))
    return Axis("r", rows, height), Axis("c", length, width, 1)


def _passes(group: Group) -> list[list[Node]]:
    """The kernel's reductions, in batches that each need only the results of earlier batches."""
    depth: dict[Node, int] = {}
    batches: dict[int, list[Node]] = {}
    for node in sorted(group.computes, key=lambda node: node.number):
        depth[node] = max((depth.get(x, 0) for x in node.operands), default=0)
        if node in group.anchors:
            batches.setdefault(depth[node], []).append(node)
            depth[node] += 1
    return list(batches.values())


def write_rows(writer: Writer, settings: Settings) -> int:
    """A row that fits a tile is read once. A longer one is read again for each pass."""
    group = writer.group
    first = group.anchors[0]
    length = math.prod(first.operands[0].shape[axis] for axis in first.attrs["axes"])
    rows, columns = _row_axes(writer, first.size, length)
    outer, blocks = _share_out(writer, rows)
    if surely_equal(columns.count, 1):
        outer = outer.within((columns, None))

    def piece(number: Value) -> Scope:
        return outer if surely_equal(columns.count, 1) else outer.within((columns, number))

    def step(nodes: list[Node], number: Value, *partials: Value) -> list[Value]:
        scope, found = piece(number), []
        for node, partial in zip(nodes, partials, strict=True):
            x = writer.value(scope, node.operands[0], group.rows[node])
            x = choose(scope.mask([columns.guard]), x, _identity(node))
            x = build.broadcast(x, partial.shape)
            found.append(x if surely_equal(columns.count, 1) else _combiner(node)(partial, x))
        return found

    def store(scope: Scope, whole_rows: bool) -> list[Value]:
        for node, at in reversed(group.stores.items()):
            if ("c" in names_in(at)) == whole_rows:
                writer.store(scope, node, at)
        return []

    for nodes in _passes(group):
        start = [build.full(_identity(x), x.dtype, (rows.size, columns.size)) for x in nodes]
        partials = _loop(outer, columns, start, functools.partial(step, nodes))
        for node, partial in zip(nodes, partials, strict=True):
            outer.known[node, group.homes[node]] = build.reduce(partial, 1, _combiner(node))
    store(outer, False)
    _loop(outer, columns, [], lambda number: store(piece(number), True))
    return blocks


def _finish(writer: Writer, scope: Scope, result: Value) -> None:
    """The epilogue of a kernel with one anchor, whose variables are that node's coordinates."""
    scope.known[writer.group.anchors[0], writer.group.position] = result
    for node, at in reversed(writer.group.stores.items()):
        writer.store(scope, node, at)


def write_scan(writer: Writer, settings: Settings) -> int:
    (node,), at = writer.group.anchors, writer.group.position
    *leading, length = node.shape
    width = cover(length, most=ROW_PIECE)
    height = cover(math.prod(leading[-1:]), most=max(PLAIN_TILE // width, 1))
    *batch, rows = [Axis(f"i{axis}", n) for axis, n in enumerate(leading)] or [Axis("z", 1)]
    outer, blocks = _share_out(writer, *batch, replace(rows, size=height))
    columns = Axis(f"i{len(leading)}", length, width, 1)
    join, nothing = _combiner(node), _identity(node)

    def step(number: Value, before: Value) -> list[Value]:
        scope = outer.within((columns, number))
        x = build.broadcast(writer.value(scope, node.operands[0], at), (height, width))
        combiner = build_block([TileType(node.dtype)] * 2, lambda a, b: [join(a, b)])
        running = ops.scan.emit(x, blocks=[combiner], axis=1).result
        _finish(writer, scope, combine(join, before, running))
        return [join(before, build.reduce(x, 1, join))]

    _loop(outer, columns, [build.full(nothing, node.dtype, (height, 1))], step)
    return blocks


def write_sort(writer: Writer, settings: Settings) -> int:
    (node,), at = writer.group.anchors, writer.group.position
    (x,), descending = node.operands, node.attrs["descending"]
    width = tiling.cover(ceiling(x.shape[1]))
    rows = Axis("i0", x.shape[0], cover(x.shape[0], most=max(SORTED_TILE // width, 1)))
    columns = Axis("c", x.shape[1], width, 1)
    kept = Axis("i1", node.shape[1], min(ceiling(node.shape[1]), width), 1)
    outer, blocks = _share_out(writer, rows)
    scope = outer.within((columns, None))
    tile = writer.value(scope, x, (rows.index, columns.index))
    tile = choose(scope.mask([columns.guard]), tile, last_value(x.dtype, descending))
    found = ct.topk(Tile(build.broadcast(tile, (rows.size, width))), kept.size, 1, descending)
    scope = outer.within((kept, None))
    for positions in writer.results().values():
        scope.known[positions, at] = found[1].ir
    _finish(writer, scope, found[0].ir)
    return blocks


def write_scatter(writer: Writer, settings: Settings) -> int:
    (node,) = writer.group.anchors
    _, values, *choosers = node.operands
    elements = Axis("x", values.size, cover(values.size, most=PLAIN_TILE), 1)
    scope, blocks = _share_out(writer, elements)
    at = unravel(elements.index, values.shape)
    chosen = [
        at[x.attrs["axis"]] if x.kind == "iota" else writer.check_positions(scope, x, at, n)
        for x, n in zip(choosers, node.attrs["extents"], strict=True)
    ]
    target = tuple(index.substitute(bind(chosen)) for index in node.attrs["target"])
    tile = build.broadcast(writer.value(scope, values, at), (1, elements.size))
    operands = writer.indexed(scope, node, target, [elements.guard], tile)
    if node.attrs["accumulate"]:
        ops.atomic(*operands, combine="add", order="relaxed", check_bounds=False)
    elif node.attrs["unique"]:
        ops.scatter.emit(*operands, check_bounds=False)
    else:  # Positions may repeat, and only a strong write may meet another.
        ops.scatter.emit(*operands, order="relaxed", scope="device", check_bounds=False)
    return blocks


def write_product(writer: Writer, settings: Settings) -> int:
    (node,), dtype = writer.group.anchors, settings.operand(writer.group.anchors[0])
    (a, b), (count, m, n) = node.operands, node.shape
    extents = typical_count(m), typical(n), typical(a.shape[2])
    # An operand may be computed on the way in, so nothing says that a pipeline can copy it.
    product = products.Product(*extents, typical_count(count), dtype, aligned=False)
    tm, tn, tk = products.best_tile(product, settings.target)
    batch, rows, columns = Axis("i0", count), Axis("i1", m, tm), Axis("i2", n, tn, 1)
    across, down = Axis("k", a.shape[2], tk, 1), Axis("k", a.shape[2], tk, 0)
    # As in `banded_tile`, but bands of one height need no division by a variable.
    band = max(height for height in range(1, BAND_ROWS // tm + 1) if divides(height, rows.count))
    z, top, j, i = _block_numbers(writer, count, rows.count // band, columns.count, band)
    scope = Scope(writer.scalars).within((batch, z), (rows, top * band + i), (columns, j))

    @as_builtin
    def operands(k: Value) -> tuple[Value, Value]:
        left = writer.operand(scope.within((across, k)), a, [batch.index], rows, across)
        return left, writer.operand(scope.within((down, k)), b, [batch.index], down, columns)

    acc = inline(
        common.sum_of_products, operands, (0, Tile(writer.scalars(across.count))), (tm, tn), dtype
    )
    _finish(writer, scope, acc.ir)
    return count * rows.count * columns.count


def write_attention(writer: Writer, settings: Settings) -> int:
    (node,), dtype = writer.group.anchors, settings.operand(writer.group.anchors[0])
    (q, k, v, *bias), scale, at = node.operands, node.attrs["scale"], writer.group.position
    features = Axis("e", q.shape[3], cover(q.shape[3], 16), 1)
    values = Axis("i3", v.shape[3], cover(v.shape[3], 16), 1)
    heads, sizes = q.shape[0] * q.shape[1], (q.shape[2], k.shape[2], features.size, values.size)
    problem = attention.Attention(heads, heads, *sizes, dtype, node.attrs["causal"])
    tm, tn = attention.best_tile(problem, settings.target)
    rows = Axis("i2", q.shape[2], tm)
    across, down = (Axis("n", k.shape[2], tn, dim) for dim in (1, 0))
    outer, blocks = _share_out(writer, Axis("i0", q.shape[0]), Axis("i1", q.shape[1]), rows)

    def load(x: Node, along: Axis, columns: Axis, number: Value) -> Value:
        scope = outer.within((along, number), (columns, None))
        return build.cast(writer.operand(scope, x, at[:2], along, columns), dtype)

    def add_bias(scores: Value, place: Place) -> Value:
        scope = outer.within((across, place.j.ir))
        added = writer.value(scope, bias[0], (*at[:3], across.index))
        return combine(ops.add, (Tile(scores) * scale).ir, added)

    # A bias is added to scaled scores. Without one, the scale is left to the softmax.
    softmax = running_softmax(1 if bias else scale, q.dtype, biased=bool(bias))
    band = Band(q.shape[2], k.shape[2], high=0 if node.attrs["causal"] else None)
    rules = Scores(softmax, band, as_builtin(add_bias) if bias else None)
    keys = as_builtin(functools.partial(load, k, down, features))
    loaders = keys, as_builtin(functools.partial(load, v, down, values))
    query, i = Tile(load(q, rows, features, outer.blocks[rows])), Tile(outer.blocks[rows])
    result, *_ = inline(attend, query, i, *loaders, rules, tn, values.size)
    _finish(writer, outer.within((values, None)), result.ir)
    return blocks


TEMPLATES = {
    "map": write_map,
    "reduce": write_rows,
    "scan": write_scan,
    "sort": write_sort,
    "scatter": write_scatter,
    "product": write_product,
    "attention": write_attention,
}
