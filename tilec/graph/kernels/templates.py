"""One template for each kind of kernel. It cuts the domain into tiles, computes its anchors, and
leaves all else to the `Writer`. It returns the number of blocks.

Reductions, products and attention run the main loops of `tilec.ops`, with the `Writer`'s loaders.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import tilec as ct
from tilec.frontend.language.tile import Tile, as_builtin
from tilec.frontend.translate import inline
from tilec.graph.kernels import attention, products
from tilec.graph.kernels.blocks import Grid, Settings, cover, finish, loop, share_out
from tilec.graph.kernels.scope import Axis, Scope, choose, combine
from tilec.graph.kernels.writer import Writer
from tilec.graph.model import orders
from tilec.graph.model.index import Index, Variable, bind, offset, unravel
from tilec.graph.model.nodes import Node
from tilec.graph.model.reductions import identity
from tilec.graph.model.sizes import ceiling, surely_equal, typical
from tilec.graph.schedule.groups import Group, names_in
from tilec.graph.schedule.layouts import order_of, step_along
from tilec.ir import build, ops
from tilec.ir.core import OPS, Value, build_block
from tilec.ir.types import TileType
from tilec.ops.kernels.rows import reduce_rows

# Elements of a tile: for plain work, for a whole row at most, and for a piece of a longer row.
PLAIN_TILE, LARGEST_ROW, ROW_PIECE = 1024, 8192, 4096
SORTED_TILE = 512
MANY_ROWS = 2**16  # With fewer, too few loads would be in flight if each waited for the last.
SHORT_WINDOW = 64  # Up to so many scattered elements are reduced one by one, not as a tile.


def _addresses(writer: Writer) -> list[Index]:
    """Those of the kernel's loads, from the largest arrays first."""
    loads = sorted(
        writer.group.loads.items(), key=lambda item: (-typical(item[0].size), item[0].number)
    )
    ordered = [(node, at) for node, places in loads for at in sorted(places, key=str)]
    return [offset(at, writer.refs[node].strides) for node, at in ordered]


def write_map(writer: Writer, settings: Settings) -> Grid:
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
    scope, blocks = share_out(writer, *axes)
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
    is_across = step_along(address, r) == 1 and step_along(address, c) != 1
    enough = MANY_ROWS if is_across else 256
    stores_rows = any("c" in names_in(at) for at in writer.group.stores.values())
    if (
        address.terms.get(c) != 1
        and typical(length) <= SHORT_WINDOW
        and typical(rows) >= enough
        and not stores_rows
    ):
        return Axis("r", rows, cover(rows, most=PLAIN_TILE // 2)), Axis("c", length, 1, 1)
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


def write_rows(writer: Writer, settings: Settings) -> Grid:
    """A row that fits a tile is read once. A longer one is read again for each pass."""
    group = writer.group
    first = group.anchors[0]
    length = math.prod(first.operands[0].shape[axis] for axis in first.attrs["axes"])
    rows, columns = _row_axes(writer, first.size, length)
    outer, blocks = share_out(writer, rows)
    if surely_equal(columns.count, 1):
        outer = outer.within((columns, None))

    def piece(number: Value) -> Scope:
        return outer if surely_equal(columns.count, 1) else outer.within((columns, number))

    def terms(nodes: list[Node], number: Value | int) -> tuple[Value, ...]:
        scope = piece(number if isinstance(number, Value) else build.full(number))
        inside, shape = scope.mask([columns.guard]), (rows.size, columns.size)
        values = (writer.value(scope, x.operands[0], group.rows[x]) for x in nodes)
        pairs = zip(values, map(_identity, nodes), strict=True)
        return tuple(build.broadcast(choose(inside, *pair), shape) for pair in pairs)

    def store(scope: Scope, whole_rows: bool) -> list[Value]:
        for node, at in reversed(group.stores.items()):
            if ("c" in names_in(at)) == whole_rows:
                writer.store(scope, node, at)
        return []

    for nodes in _passes(group):
        count = 1 if surely_equal(columns.count, 1) else Tile(writer.scalars(columns.count))
        rules = tuple(as_builtin(_combiner(x)) for x in nodes), tuple(map(_identity, nodes))
        totals = inline(reduce_rows, as_builtin(functools.partial(terms, nodes)), count, *rules)
        for node, total in zip(nodes, totals, strict=True):
            outer.known[node, group.homes[node]] = total.ir
    store(outer, False)
    loop(outer, columns, [], lambda number: store(piece(number), True))
    return blocks


def write_scan(writer: Writer, settings: Settings) -> Grid:
    (node,), at = writer.group.anchors, writer.group.position
    *leading, length = node.shape
    width = cover(length, most=ROW_PIECE)
    height = cover(math.prod(leading[-1:]), most=max(PLAIN_TILE // width, 1))
    *batch, rows = [Axis(f"i{axis}", n) for axis, n in enumerate(leading)] or [Axis("z", 1)]
    outer, blocks = share_out(writer, *batch, replace(rows, size=height))
    columns = Axis(f"i{len(leading)}", length, width, 1)
    join, nothing = _combiner(node), _identity(node)

    def step(number: Value, before: Value) -> list[Value]:
        scope = outer.within((columns, number))
        x = build.broadcast(writer.value(scope, node.operands[0], at), (height, width))
        combiner = build_block([TileType(node.dtype)] * 2, lambda a, b: [join(a, b)])
        running = ops.scan.emit(x, blocks=[combiner], axis=1).result
        finish(writer, scope, combine(join, before, running))
        return [join(before, build.reduce(x, 1, join))]

    loop(outer, columns, [build.full(nothing, node.dtype, (height, 1))], step)
    return blocks


def write_sort(writer: Writer, settings: Settings) -> Grid:
    (node,), at = writer.group.anchors, writer.group.position
    (x,), descending = node.operands, node.attrs["descending"]
    width = cover(ceiling(x.shape[1]), most=orders.LONGEST_RUN)
    rows = Axis("i0", x.shape[0], cover(x.shape[0], most=max(SORTED_TILE // width, 1)))
    columns = Axis("c", x.shape[1], width, 1)
    kept = Axis("i1", node.shape[1], min(ceiling(node.shape[1]), width), 1)
    outer, blocks = share_out(writer, rows)
    scope = outer.within((columns, None))
    tile = writer.value(scope, x, (rows.index, columns.index))
    tile = choose(scope.mask([columns.guard]), tile, orders.last_value(x.dtype, descending))
    found = ct.topk(Tile(build.broadcast(tile, (rows.size, width))), kept.size, 1, descending)
    scope = outer.within((kept, None))
    for positions in writer.results().values():
        scope.known[positions, at] = found[1].ir
    finish(writer, scope, found[0].ir)
    return blocks


def write_scatter(writer: Writer, settings: Settings) -> Grid:
    (node,) = writer.group.anchors
    _, values, *choosers = node.operands
    elements = Axis("x", values.size, cover(values.size, most=PLAIN_TILE), 1)
    scope, blocks = share_out(writer, elements)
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


TEMPLATES: dict[str, Callable[[Writer, Settings], Grid]] = {
    "map": write_map,
    "reduce": write_rows,
    "scan": write_scan,
    "sort": write_sort,
    "scatter": write_scatter,
    "product": products.write_product,
    "attention": attention.write_attention,
    "query gradient": attention.write_query_gradient,
    "key gradient": attention.write_key_gradient,
}
