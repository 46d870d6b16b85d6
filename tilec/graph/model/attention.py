"""Attention and its gradients, on arrays of (batch, heads, length, features). No score is stored.

What happens to a score before the softmax is given as ordinary element-wise nodes, which start
from a "tile" node. That stands for the tile of scores that the main loop holds, so such nodes are
only ever computed inside it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilec.graph.model import maths, orders, products, reductions, views
from tilec.graph.model.index import coordinates, variable
from tilec.graph.model.maths import add, apply, mul, sub, where
from tilec.graph.model.nodes import Node, Shape
from tilec.graph.model.sizes import broadcast_shapes, typical, typical_count
from tilec.ir import dtypes
from tilec.ops.kernels.common import LOG2_E, accumulator
from tilec.ops.kernels.running_softmax import LONGEST_HEAD
from tilec.ops.tiling import cdiv

# With fewer tiles of queries, blocks share out the keys in ranges of at least that many.
FEW_TILES, SHORTEST_RANGE, USUAL_TILE = 128, 256, 64
LARGEST_SAVED = 1024  # The log of a row's sum that is still exact enough for 16-bit weights.
MASK_BLOCK, LEAST_LISTED_KEYS = 128, 1024  # A shorter loop cannot pay for finding hidden blocks.


class Blocks(NamedTuple):
    """Which blocks of scores are not wholly hidden. Any but the last axis may be broadcast."""

    are_seen: Node
    shape: tuple[int, int]  # The queries and the keys of one.


@dataclass(frozen=True)
class Rules:
    scale: float
    causal: bool = False  # Whether query i sees only keys 0 to i.
    change: Callable[[Node], Node] | None = None  # Of the scaled scores.
    # From the scaled scores and the gradient of the changed ones, to that of the former.
    pull_back: Callable[[Node, Node], Node] | None = None
    blocks: Blocks | None = None
    dropout: float = 0
    seed: Node | None = None

    @property
    def gain(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0

    def with_bias(self, bias: Node | None) -> "Rules":
        if bias is None:
            return self
        if not bias.dtype.is_float:
            hint = "for a mask, use where(mask, 0, -inf)"
            bias.owner.refuse(f"attention needs a bias of floats, not {bias.dtype}", hint)
        blocks = _blocks_of(views.reshape(bias, (1, 1, 1, 1, *bias.shape)[-max(bias.ndim, 4) :]))
        return replace(self, change=lambda x: add(x, maths.cast(bias, x.dtype)), blocks=blocks)

    def without_band(self) -> "Rules":
        """The same weights, but every tile is visited."""

        def change(scores: Node) -> Node:
            scores = self.change(scores) if self.change else scores
            rows, columns = (maths.iota(scores.owner, scores.shape, axis) for axis in (-2, -1))
            return where(apply("le", columns, rows), scores, -math.inf) if self.causal else scores

        return replace(self, causal=False, change=change, blocks=None)


class Attended(NamedTuple):
    result: Node
    # These have one column. A row that sees nothing has a total of 0.
    peak: Node  # The highest score, once it is scaled and changed.
    total: Node  # Of `exp(score - peak)`.

    @property
    def log_sum_exp(self) -> Node:
        return add(self.peak, apply("log", self.total))


def _blocks_of(bias: Node) -> Blocks | None:
    """For a mask that the heads share. Any other bias seldom hides anything."""
    if bias.ndim != 4 or typical(bias.shape[3]) < LEAST_LISTED_KEYS:
        return None
    for axis in range(2):
        if _run_of(bias, axis) == bias.shape[axis]:
            bias = views.slice_(bias, axis, slice(1))
    if bias.shape[1] != 1:
        return None
    rows = 1 if bias.shape[2] == 1 else MASK_BLOCK
    counts = cdiv(bias.shape[2], rows), cdiv(bias.shape[3], MASK_BLOCK)
    widths = (0, counts[0] * rows - bias.shape[2]), (0, counts[1] * MASK_BLOCK - bias.shape[3])
    seen = views.pad(apply("ne", bias, -math.inf), [(0, 0), (0, 0), *widths], False)
    seen = views.reshape(seen, (*bias.shape[:2], counts[0], rows, counts[1], MASK_BLOCK))
    seen = views.squeeze(reductions.reduce(seen, "maximum", [3, 5]), [3, 5])
    return Blocks(seen, (MASK_BLOCK, MASK_BLOCK))


def _run_of(x: Node, axis: int) -> int:
    """How many neighbours along an axis are the same memory, as keys are that a model repeats."""

    def is_repeated(run: int) -> bool:
        node, at = x, list(coordinates(x.shape))
        at[axis] = variable("head", x.shape[axis] // run) * run + (copy := variable("copy", run))
        while node.kind == "view" and not node.attrs["mapping"].guards:
            ((node, at[:]),) = node.reads(tuple(at))
        return all(index.variables.isdisjoint(copy.variables) for index in at)

    extent = x.shape[axis]
    runs = [n for n in range(2, extent + 1) if extent % n == 0] if isinstance(extent, int) else []
    return max(filter(is_repeated, runs), default=1)


def _lists(blocks: Blocks, shape: Shape, is_transposed: bool) -> dict[str, Node]:
    """For each row of blocks, how many seen ones lie before each block, and which is the n-th."""
    counts = (cdiv(n, side) for n, side in zip(shape[2:], blocks.shape, strict=True))
    seen = views.broadcast(blocks.are_seen, (*blocks.are_seen.shape[:2], *counts))
    seen = maths.cast(views.swap(seen) if is_transposed else seen, dtypes.int32)
    before = reductions.scan(views.pad(seen, [(0, 0)] * 3 + [(1, 1)]), "add", -1)
    found = {"before": before, "tiles": orders.first(seen, None, True)[1]}
    return {name: views.broadcast(x, (*shape[:2], *x.shape[2:])) for name, x in found.items()}


def _anchor(kind: str, rules: Rules, shape: Shape, arrays: dict[str, Node], **attrs: Any) -> Node:
    q, k = arrays["q"], arrays["k"]
    scores, wide = (*q.shape[:3], k.shape[2]), accumulator(q.dtype)
    if rules.change:
        scaled = mul(tile := q.owner.add("tile", "scores", (), scores, wide), rules.scale)
        changed = views.broadcast(maths.cast(rules.change(scaled), wide), scores)
        arrays |= {"scores": tile, "changed": changed}
        if rules.pull_back and kind != "attention":
            gradient = q.owner.add("tile", "d_changed", (), scores, wide, of="gradient")
            pulled = views.broadcast(maths.cast(rules.pull_back(scaled, gradient), wide), scores)
            arrays |= {"d_changed": gradient, "d_scores": pulled}
    if rules.blocks:
        arrays |= _lists(rules.blocks, scores, kind == "key gradient")
        attrs["block"] = rules.blocks.shape
    if rules.dropout:
        assert rules.seed
        arrays["seed"], attrs["dropout"], attrs["gain"] = rules.seed, rules.dropout, rules.gain
    attrs |= {"names": tuple(arrays), "causal": rules.causal, "scale": rules.scale}
    return q.owner.add(kind, "attention", list(arrays.values()), shape, wide, **attrs)


def _fitted(q: Node, k: Node, v: Node) -> tuple[Node, Node, Node]:
    """With one batch, and with the same heads for keys and values."""
    if not (q.size and k.size and v.size):
        q.owner.refuse("attention needs arrays that are not empty")
    if max(int(q.shape[3]), int(v.shape[3])) > LONGEST_HEAD:
        q.owner.refuse(f"attention needs at most {LONGEST_HEAD} features in a head")
    share_evenly = not any(q.shape[1] % x.shape[1] for x in (k, v))
    if q.shape[3] != k.shape[3] or k.shape[2] != v.shape[2] or not share_evenly:
        q.owner.refuse(f"attention cannot match the shapes {q.shape}, {k.shape} and {v.shape}")
    if k.shape[1] != v.shape[1]:
        k, v = (shared_heads(x, q) for x in (k, v))
    heads = k.shape[1] if k.shape[1] != 1 else v.shape[1]
    k, v = (views.broadcast(x, (q.shape[0], heads, *x.shape[2:])) for x in (k, v))
    return q, k, v


def attend(q: Node, k: Node, v: Node, rules: Rules) -> Attended:
    """Each head of `k` and `v` serves a run of the heads of `q`."""
    q, k, v = _fitted(q, k, v)
    if (run := math.gcd(_run_of(k, 1), _run_of(v, 1))) > 1:
        k, v = (views.slice_(x, 1, slice(None, None, run)) for x in (k, v))
    (batch, heads, m, _), group = q.shape, q.shape[1] // k.shape[1]
    lists_by_head = rules.blocks and rules.blocks.are_seen.shape[1] != 1
    if group == 1 or rules.causal or rules.dropout or m != 1 or lists_by_head:
        return _in_ranges(q, k, v, rules)

    # In decoding, the heads that share keys are the rows of one tile, which reads those once.
    def change(scores: Node) -> Node:
        assert rules.change
        by_head = views.reshape(scores, (batch, heads, 1, k.shape[2]))
        return views.reshape(views.broadcast(rules.change(by_head), by_head.shape), scores.shape)

    rows = views.reshape(q, (batch, k.shape[1], group, q.shape[3]))
    found = _in_ranges(rows, k, v, replace(rules, change=rules.change and change))
    return Attended(*(views.reshape(x, (batch, heads, 1, x.shape[3])) for x in found))


def _in_ranges(q: Node, k: Node, v: Node, rules: Rules) -> Attended:
    (batch, heads, m, _), n = q.shape, typical(k.shape[2])
    tiles = typical_count(batch) * typical(heads) * cdiv(typical_count(m), USUAL_TILE)
    is_split = 0 < tiles < FEW_TILES and n >= 4 * SHORTEST_RANGE and not rules.causal
    ranges = min(2 * FEW_TILES // tiles, n // SHORTEST_RANGE) if is_split else 1
    rows = ranges * batch, heads, m
    node = _anchor("attention", rules, (*rows, v.shape[3]), {"q": q, "k": k, "v": v}, ranges=ranges)
    peak, total = (maths.result(node, name, (*rows, 1), node.dtype) for name in ("peak", "total"))
    # The kernel leaves the scale to its softmax, where that is free.
    rate = 1 if rules.change else abs(rules.scale) or 1
    if ranges > 1:
        node, peaks, totals = (
            views.reshape(x, (ranges, batch, *x.shape[1:])) for x in (node, peak, total)
        )
        peak = reductions.reduce(peaks, "maximum", [0])
        weights = mul(totals, apply("exp", mul(sub(peaks, peak), rate)))
        total = reductions.reduce(weights, "add", [0])
        node = _joined(node, peaks, totals, rate)
        peak, total = (views.squeeze(x, [0]) for x in (peak, total))
    peak = where(apply("eq", total, 0), -math.inf, mul(peak, rate))
    return Attended(node if rules.gain == 1 else mul(node, rules.gain), peak, total)


def _joined(parts: Node, peaks: Node, totals: Node, rate: float) -> Node:
    """Each feature finds its row's weights again, so that the whole join is one kernel."""
    peaks, totals = (views.broadcast(x, parts.shape) for x in (peaks, totals))
    weights = mul(
        totals, apply("exp", mul(sub(peaks, reductions.reduce(peaks, "maximum", [0])), rate))
    )
    total, summed = (reductions.sum_out(x, [0]) for x in (weights, mul(parts, weights)))
    return where(apply("eq", total, 0), 0, maths.div(summed, total))


def gradients(
    grad: Node,
    arrays: tuple[Node, Node, Node],
    out: Node,
    log_sum_exp: Node,
    rules: Rules,
    d_log_sum_exp: Node | None = None,
) -> tuple[Node, Node, Node, Node]:
    """Those of q, k, v, and of the changed scores. The last is whole only `without_band`."""
    q, k, v = _fitted(*arrays)
    rows, wide = (*q.shape[:3], 1), accumulator(q.dtype)
    given = {"q": q, "k": k, "v": v, "grad": maths.cast(grad, q.dtype)}
    statistics = _statistics(q, k, maths.cast(log_sum_exp, wide), rules)
    pull = d_log_sum_exp or q.owner.full(0, rows, wide)
    own = {"out": maths.cast(out, q.dtype), "d_log_sum_exp": maths.cast(pull, wide)}
    dq = _anchor("query gradient", rules, q.shape, given | own | statistics)
    statistics["delta"] = maths.result(dq, "delta", rows, wide)
    dk = _anchor("key gradient", rules, k.shape, given | statistics)
    dv = maths.result(dk, "values", v.shape, dk.dtype)
    d_changed = maths.result(dq, "keys", (*q.shape[:3], k.shape[2]), dq.dtype)
    dk, dv = mul(dk, rules.scale), dv if rules.gain == 1 else mul(dv, rules.gain)
    return mul(dq, rules.scale), _unshared(dk, arrays[1]), _unshared(dv, arrays[2]), d_changed


def _statistics(q: Node, k: Node, saved: Node, rules: Rules) -> dict[str, Node]:
    """Each row's peak and the logarithm of its total, as the main loops take them.

    torch saves only their sum, which has too few digits for both where scores are large. Tiles
    with such a row go through the keys again, and the others end at once.
    """
    limit = LARGEST_SAVED if q.dtype.bitwidth == 16 else LARGEST_SAVED / 64
    is_coarse = apply("not", apply("lt", apply("abs", saved), limit))
    arrays = {"q": q, "k": k, "v": views.slice_(k, 3, slice(1)), "is_wanted": is_coarse}
    again = _anchor("attention", replace(rules, dropout=0), saved.shape, arrays, ranges=1)
    peak, total = (maths.result(again, x, saved.shape, saved.dtype) for x in ("peak", "total"))
    is_found, saved = apply("ne", total, 0), where(is_coarse, 0, saved)
    usual: Any = (saved, 0) if rules.change else (0, mul(saved, LOG2_E))
    found = zip(("peak", "log_total"), (peak, apply("log2", total)), usual, strict=True)
    return {name: where(is_found, x, y) for name, x, y in found}


def _unshared(gradient: Node, x: Node) -> Node:
    """Summed over the members of the batch and the heads for which `x` was repeated."""
    by_run = views.reshape(
        gradient, (-1, x.shape[0], x.shape[1], gradient.shape[1] // x.shape[1], *x.shape[2:])
    )
    return reductions.sum_out(by_run, [0, 3])


def shared_heads(x: Node, q: Node) -> Node:
    """Keys or values with a head for each of the queries', if a run of those shares each one."""
    if x.ndim < 3 or q.ndim < 3 or x.shape[-3] <= 1 or q.shape[-3] % x.shape[-3]:
        return x
    return views.repeat(x, x.ndim - 3, q.shape[-3] // x.shape[-3])


def attention(q: Node, k: Node, v: Node, bias: Node | None, causal: bool, scale: float) -> Node:
    """`softmax(q @ k.mT * scale + bias) @ v`, for any shapes (..., heads, length, features)."""
    ranked = min(q.ndim, k.ndim, v.ndim) >= 2
    if not ranked or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        q.owner.refuse(f"attention cannot match the shapes {q.shape}, {k.shape} and {v.shape}")
    if not (q.dtype is k.dtype is v.dtype and q.dtype.is_float and not q.dtype.restricted):
        q.owner.refuse(f"attention does not take {q.dtype}, {k.dtype} and {v.dtype}")
    k, v = shared_heads(k, q), shared_heads(v, q)
    batch, m, (n, width) = products.common_batch("attention", [q, k, v]), q.shape[-2], v.shape[-2:]
    if bias and broadcast_shapes([bias.shape, scores_shape := (*batch, m, n)]) != scores_shape:
        q.owner.refuse(
            f"attention cannot add a bias of shape {bias.shape} to {scores_shape} scores"
        )
    if not n or not math.prod((*batch, m, width)):
        return q.owner.full(0, (*batch, m, width), accumulator(q.dtype))

    def by_head(x: Node, *matrix: int) -> Node:
        heads = math.prod(batch[:-1]), math.prod(batch[-1:])
        return views.reshape(views.broadcast(x, (*batch, *matrix)), (*heads, *matrix))

    q, k, v = (by_head(x, *x.shape[-2:]) for x in (q, k, v))
    rules = Rules(scale, causal).with_bias(bias and by_head(bias, m, n))
    if 0 < q.shape[3] <= LONGEST_HEAD and width <= LONGEST_HEAD:
        return views.reshape(attend(q, k, v, rules).result, (*batch, m, width))
    change: Any = rules.without_band().change
    scores = change(mul(products.matmul(q, views.swap(k)), scale))
    is_hidden = apply("eq", reductions.reduce(scores, "maximum", [-1]), -math.inf)
    weights = maths.cast(where(is_hidden, 0, reductions.softmax(scores, -1)), v.dtype)
    return views.reshape(products.matmul(weights, v), (*batch, m, width))
