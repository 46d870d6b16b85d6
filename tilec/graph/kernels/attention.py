"""The templates of attention and of its gradients: loaders and score changes for the main loops."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tilec as ct
from tilec.frontend.language.tile import Tile, as_builtin
from tilec.frontend.translate import inline
from tilec.graph.kernels.blocks import Grid, Settings, block_numbers, cover, loop, share_out
from tilec.graph.kernels.scope import Axis, Scope, choose
from tilec.graph.kernels.writer import Writer
from tilec.graph.model.index import Index, Position
from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import pinned, typical, typical_count
from tilec.graph.schedule.groups import names_in
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Value
from tilec.ops.kernels import dropout
from tilec.ops.kernels.attention_loops import Place, Scores, add_gradients, attend, row_products
from tilec.ops.kernels.bands import Band, Listed
from tilec.ops.kernels.running_softmax import running_softmax
from tilec.ops.tiles import attention as tiles


def _whole_head(x: Node) -> int:
    """The side of the one tile that holds all of a head's features."""
    return cover(pinned(x.shape[3]), 16)


class _Head:
    """What all three kernels know of their anchor. Its operands go by name."""

    def __init__(self, writer: Writer, settings: Settings) -> None:
        (self.node,), self.writer = writer.group.anchors, writer
        self.given = dict(zip(self.node.attrs["names"], self.node.operands, strict=True))
        self.dtype, q, k = settings.operand(self.node), self.given["q"], self.given["k"]
        self.batch, self.heads, self.m = q.shape[:3]
        self.key_heads, self.n = k.shape[1:3]
        self.group = self.heads // self.key_heads
        self.features, self.width = (_whole_head(self.given[x]) for x in "qv")

    def fit(self, tile: tuple[int, int]) -> tuple[int, int]:
        """A tile of queries by keys lies within one listed block."""
        sides = self.node.attrs.get("block", tile)
        return math.gcd(tile[0], sides[0]), math.gcd(tile[1], sides[1])

    def matrix(self, scope: Scope, name: str, head: Position, rows: Axis, number: Value) -> Value:
        x = self.given[name]
        columns = Axis("e", x.shape[3], _whole_head(x), 1)
        inner = scope.within((rows, number), (columns, None))
        return build.cast(self.writer.operand(inner, x, head, rows, columns), self.dtype)

    def statistics(
        self, scope: Scope, head: Position, rows: Axis, number: Value, last: str = "delta"
    ) -> tuple[Value, ...]:
        inner, at = scope.within((rows, number)), (*head, rows.index, Index())
        shape = (1, rows.size) if rows.dim else (rows.size, 1)
        nodes = (self.given[x] for x in ("peak", "log_total", last))
        return tuple(build.broadcast(self.writer.value(inner, x, at), shape) for x in nodes)

    def scores(self, outer: Scope, head: Position, queries: Axis, keys: Axis) -> Scores:
        """The block's own side is the axis along dimension 0, which `outer` has bound."""
        given, attrs, writer = self.given, self.node.attrs, self.writer
        at, results = (*head, queries.index, keys.index), writer.results()
        other = keys if keys.dim else queries

        def within(place: Place, **tiles: Value) -> Scope:
            scope = outer.within((other, (place.j if keys.dim else place.i).ir))
            scope.known.update({(given[x], at): tile for x, tile in tiles.items() if x in given})
            return scope

        def change(scores: Value, place: Place) -> Value:
            found = writer.value(within(place, scores=scores), given["changed"], at)
            return build.broadcast(found, scores.shape)

        def pull_back(gradient: Value, scores: Value, place: Place) -> Value:
            scope = within(place, scores=scores, d_changed=gradient)
            if "keys" in results:
                scope.known[results["keys"], writer.group.homes[results["keys"]]] = gradient
                _store(writer, scope, lambda names: "keys" in names)
            found = writer.value(scope, given["d_scores"], at) if "d_scores" in given else gradient
            return build.broadcast(found, scores.shape)

        is_changed = "changed" in given
        softmax = running_softmax(1 if is_changed else attrs["scale"], given["q"].dtype, is_changed)
        m, n = (Tile(writer.scalars(extent)) for extent in (self.m, self.n))
        return Scores(
            softmax,
            Band(m, n, high=0 if attrs["causal"] else None),
            as_builtin(change) if is_changed else None,
            as_builtin(pull_back),
            self._kept(outer, head) if "seed" in given else None,
            self._listed(outer, head, queries, keys) if "tiles" in given else None,
        )

    def _kept(self, scope: Scope, head: Position) -> Any:
        seed = self.writer.value(scope, self.given["seed"], ())
        key = tuple(Tile(build.cast(x, dtypes.uint32)) for x in (seed, seed >> 32))
        rule = dropout.Dropout(None, round(self.node.attrs["dropout"] * dropout.LEVELS))  # type: ignore[arg-type]
        numbers = tuple(Tile(scope.index(index)) for index in head)

        def kept(place: Place) -> Value:
            where = (place.i, place.j), (place.queries, place.keys)
            found: Value = inline(dropout.Dropout.kept, rule, key, numbers, *where).ir
            return ops.permute(found, axes=(1, 0)) if place.is_transposed else found

        return as_builtin(kept)

    def _listed(self, outer: Scope, head: Position, queries: Axis, keys: Axis) -> Listed:
        sides = zip((queries, keys), self.node.attrs["block"], strict=True)
        (own, height), (other, width) = sorted(sides, key=lambda pair: pair[0].dim)
        row, each = outer.blocks[own] // (height // own.size), width // other.size

        def entry(name: str, number: Value) -> Value:
            table = self.given[name]
            axes = Axis("row", table.shape[2]), Axis("entry", table.shape[3])
            scope = outer.within(*zip(axes, (row, number), strict=True))
            return build.reshape(
                self.writer.value(scope, table, (*head, *(x.index for x in axes))), ()
            )

        def before(j: Value) -> Value:
            here, after = (entry("before", j // each + step) * each for step in (0, 1))
            return ops.minimum(here + j % each, after)

        return Listed(
            as_builtin(before), as_builtin(lambda n: entry("tiles", n // each) * each + n % each)
        )

    def gradient_tile(self) -> tuple[int, int]:
        """A block's own side, and the step along the other. Two sums leave room for short steps."""
        width = max(self.features, self.width)
        own, step = (128, 64 if width <= 64 else 32) if self.dtype.itemsize == 2 else (64, 32)
        lengths = typical(self.m), typical(self.n)
        if self.node.kind == "key gradient":
            return self.fit(tiles.fit_scores((step, own), *lengths, width, self.dtype))
        return self.fit(tiles.fit_scores((own, max(step, own // 2)), *lengths, width, self.dtype))

    def add_gradients(
        self,
        sums: Sequence[Value],
        own: Sequence[Value],
        i: Value,
        others: Callable[[Value], Sequence[Value]],
        side: int,
        statistics: Callable[[Value], Sequence[Value]],
        rules: Scores,
    ) -> list[Value]:
        """The main loop of that name, on values of tile IR."""
        totals, pair = (tuple(map(Tile, xs)) for xs in (sums, own))
        loaders = as_builtin(others), side, as_builtin(statistics)
        gain = self.node.attrs.get("gain")
        return [x.ir for x in inline(add_gradients, totals, pair, Tile(i), *loaders, rules, gain)]

    def finish(self, scope: Scope, result: Value, name: str | None = None) -> None:
        """Store what follows from the anchor, or else from the further result with this name."""
        group, node = self.writer.group, self.writer.results().get(name or "", self.node)
        inner = scope.within((Axis(name or "i3", node.shape[3], result.shape[1], 1), None))
        inner.known[node, group.homes[node]] = result
        own_axes = {name} if name else set()
        _store(self.writer, inner, lambda names: names & {"keys", "values"} == own_axes)


def _store(writer: Writer, scope: Scope, is_wanted: Callable[[set[str]], bool]) -> None:
    for node, at in reversed(writer.group.stores.items()):
        if is_wanted(names_in(at)):
            writer.store(scope, node, at)


def write_attention(writer: Writer, settings: Settings) -> Grid:
    own = _Head(writer, settings)
    ranges, count = own.node.attrs["ranges"], typical_count(own.batch)
    heads = count * typical(own.heads) * ranges, count * typical(own.key_heads) * ranges
    sizes = typical_count(own.m), typical(own.n) // ranges, own.features, own.width
    problem = tiles.Attention(*heads, *sizes, own.dtype, own.node.attrs["causal"])
    tm, tn = own.fit(settings.choose(tiles.likeliest_tiles(problem, settings.target)))
    batch, head, rows = Axis("b", own.batch), Axis("i1", own.heads), Axis("i2", own.m, tm)
    b, h, i = block_numbers(writer, own.batch, own.heads, rows.count)
    if own.node.attrs["causal"]:  # The slowest come first.
        i = writer.scalars(rows.count - 1) - i
    member = b + ct.bid(1).ir * writer.scalars(own.batch) if ranges > 1 else b
    bindings = (batch, b), (Axis("i0", own.node.shape[0]), member), (head, h), (rows, i)
    outer, at = Scope(writer.scalars).within(*bindings), (batch.index, head.index)

    shared, down = (batch.index, head.index // own.group), Axis("keys", own.n, tn)
    loaders = (as_builtin(functools.partial(own.matrix, outer, x, shared, down)) for x in "kv")
    rules = own.scores(outer, at, rows, Axis("keys", own.n, tn, 1))
    if "is_wanted" in own.given:  # A tile with no such row sees no keys.
        flags = writer.value(outer, own.given["is_wanted"], (*at, rows.index, Index()))
        flags = build.cast(choose(outer.mask([rows.guard]), flags, False), dtypes.int32)
        is_wanted = build.reshape(build.reduce(build.broadcast(flags, (tm, 1)), 0, ops.or_), ())
        keys = Tile(writer.scalars(own.n) * is_wanted)
        rules = replace(rules, band=replace(rules.band, columns=keys))
    query = Tile(own.matrix(outer, "q", at, rows, i))
    result, total, peak = inline(attend, query, Tile(i), *loaders, rules, tn, own.width, ranges > 1)
    for name, node in writer.results().items():
        outer.known[node, writer.group.homes[node]] = (peak if name == "peak" else total).ir
    own.finish(outer, result.ir)
    return own.batch * own.heads * rows.count, ranges


def write_query_gradient(writer: Writer, settings: Settings) -> Grid:
    own = _Head(writer, settings)
    tm, tn = own.gradient_tile()
    batch, head, rows = Axis("i0", own.batch), Axis("i1", own.heads), Axis("i2", own.m, tm)
    outer, blocks = share_out(writer, batch, head, rows)
    at, i = (batch.index, head.index), outer.blocks[rows]
    shared, down = (batch.index, head.index // own.group), Axis("keys", own.n, tn)
    pair = tuple(own.matrix(outer, x, at, rows, i) for x in ("q", "grad"))
    peak, log_total, pull = own.statistics(outer, at, rows, i, "d_log_sum_exp")
    out = own.matrix(outer, "out", at, rows, i)
    held = peak, log_total, inline(row_products, Tile(pair[1]), Tile(out)).ir - pull
    if delta := writer.results().get("delta"):
        outer.known[delta, writer.group.homes[delta]] = held[2]

    def others(j: Value) -> tuple[Value, ...]:
        return tuple(own.matrix(outer, x, shared, down, j) for x in "kv")

    rules = own.scores(outer, at, rows, Axis("keys", own.n, tn, 1))
    zeros = [build.full(0, own.node.dtype, pair[0].shape)]
    own.finish(outer, own.add_gradients(zeros, pair, i, others, tn, lambda _: held, rules)[0])
    return blocks


def write_key_gradient(writer: Writer, settings: Settings) -> Grid:
    """A block takes its keys through the queries of every head that uses them."""
    own = _Head(writer, settings)
    tm, tn = own.gradient_tile()
    batch, head, keys = Axis("i0", own.batch), Axis("i1", own.key_heads), Axis("i2", own.n, tn)
    outer, blocks = share_out(writer, batch, head, keys)
    j, members = outer.blocks[keys], Axis("g", own.group)
    pair = tuple(own.matrix(outer, x, (batch.index, head.index), keys, j) for x in "kv")
    at = batch.index, head.index * own.group + members.index
    down, across = (Axis("queries", own.m, tm, dim) for dim in (0, 1))

    def add_head(number: Value, *sums: Value) -> list[Value]:
        scope = outer.within((members, number))

        def others(i: Value) -> tuple[Value, ...]:
            return tuple(own.matrix(scope, x, at, down, i) for x in ("q", "grad"))

        statistics = functools.partial(own.statistics, scope, at, across)
        rules = own.scores(scope, at, across, keys)
        return own.add_gradients(sums, pair, j, others, tm, statistics, rules)

    dk, dv = loop(outer, members, [build.full(0, own.node.dtype, x.shape) for x in pair], add_head)
    own.finish(outer, dk)
    if "values" in writer.results():
        own.finish(outer, dv, "values")
    return blocks
