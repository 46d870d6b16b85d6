"""The main loops of attention and of its gradients. The matrix of scores never reaches memory.

Forward, a block takes a tile of queries through the keys. It keeps a running maximum and sum for
each row, so that the softmax needs only one pass. The gradients compute the scores again, and
normalise them by each row's last maximum and sum. The caller supplies every load and store.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels.bands import Band, Listed
from tilec.ops.kernels.common import Index, Pieces, accumulator, split_k_range
from tilec.ops.kernels.running_softmax import RunningSoftmax


@dataclass(frozen=True)
class Place:
    """Tile i of the queries by tile j of the keys, which have so many in a tile."""

    i: Any
    j: Any
    queries: int
    keys: int
    is_transposed: bool = False  # Whether the scores have a row for each key.

    def turned(self, tile: ct.Tile) -> ct.Tile:
        """From a row for each query to the way in which the scores lie, or back."""
        return ct.transpose(tile) if self.is_transposed else tile


@dataclass(frozen=True)
class Scores:
    """How one head turns the products of queries and keys into weights."""

    softmax: RunningSoftmax
    band: Band  # With a row for each query.
    change: Callable[[ct.Tile, Place], ct.Tile] | None = None  # Before the softmax and its scale.
    # From the gradient of the changed scores and the unchanged scores, to the latter's gradient.
    pull_back: Callable[[ct.Tile, ct.Tile, Place], ct.Tile] | None = None
    kept: Callable[[Place], ct.Tile] | None = None  # The weights that dropout leaves.
    listed: Listed | None = None  # The only tiles that this block need visit.

    def changed(self, scores: ct.Tile, at: Place) -> ct.Tile:
        return scores if self.change is None else self.change(scores, at)

    def dropped(self, weights: ct.Tile, at: Place) -> ct.Tile:
        return weights if self.kept is None else ct.where(self.kept(at), weights, 0)


def dots(a: ct.Tile, b: ct.Tile) -> ct.Tile:
    """Each row of `a` times each row of `b`."""
    return ct.mma(a, ct.transpose(b), ct.zeros((a.shape[0], b.shape[0]), accumulator(a.dtype)))


def row_products(a: ct.Tile, b: ct.Tile) -> ct.Tile:
    """Each row of `a` times the same row of `b`, as a column, and rounded as `dots` rounds it."""
    lanes = ct.arange(a.shape[0], dtype=ct.int32)
    return ct.sum(ct.where(lanes[:, None] == lanes[None, :], dots(a, b), 0), axis=1, keepdims=True)


def attend(
    query: ct.Tile,
    i: Any,
    keys: Pieces,
    values: Pieces,
    rules: Scores,
    TN: int,
    width: int,
    is_split: bool = False,
) -> Index:
    """Tile i of the result, which is `width` wide, and each of its rows' total and peak.

    `keys` and `values` take the number of a tile. If `is_split`, axis 1 of the grid shares them.
    """
    TM, softmax = query.shape[0], rules.softmax
    walk = rules.band.walk(i, (TM, TN), rules.listed)
    state, acc = softmax.start(TM), ct.zeros((TM, width), accumulator(query.dtype))
    first, stop = split_k_range(walk.steps) if is_split else (0, walk.steps)
    for step in range(first, stop):
        at = Place(i, walk.tile(step), TM, TN)
        scores = rules.changed(dots(query, keys(at.j)) * softmax.sign, at)
        if step >= walk.plain:
            scores = ct.where(rules.band.holds(i, at.j, (TM, TN)), scores, -math.inf)

        # When a row's maximum rises, all that was summed so far shrinks by the same factor.
        state, weights, decay = softmax.step(state, scores)
        tile = values(at.j)
        acc = ct.mma(rules.dropped(weights, at).astype(tile.dtype), tile, acc * decay)
    factor, total = softmax.finish(state)
    return acc * factor, total, state[0]


def add_gradients(
    sums: Index,
    own: Index,
    i: Any,
    others: Callable[[Any], Index],
    side: int,
    statistics: Callable[[Any], Index],
    rules: Scores,
    gain: Any = None,
    send: Callable[[ct.Tile, Place], None] | None = None,
) -> Index:
    """Take tile i of one side of the scores through the tiles of the other, and add to its `sums`.

    The queries' side is the pair (queries, d_out), and has one sum: the queries' gradient. The
    keys' side is (keys, values), and has a sum for each. The caller applies the softmax's scale to
    the first sum, and `gain` to the second.

    Args:
        own: This block's pair of tiles.
        others: Loads a pair of the other side, with so many rows as `side`.
        statistics: For a tile of queries, their peaks, `log_of` their totals, and their deltas,
            which are `d_out . out`. They are columns on the queries' side, and else rows.
        gain: A factor that the result had after the main loop.
        send: Gets the gradient of each tile of scores, narrowed, for the other side's own.
    """
    is_transposed, shape, softmax = len(sums) == 2, (own[0].shape[0], side), rules.softmax
    band = rules.band.transposed() if is_transposed else rules.band
    walk = band.walk(i, shape, rules.listed)
    for step in range(walk.steps):
        j = walk.tile(step)
        at = Place(j, i, side, shape[0], True) if is_transposed else Place(i, j, *shape)
        (first, second), (peak, log_total, delta) = others(j), statistics(at.i)
        scores = dots(own[0], first) * softmax.sign
        weights = softmax.weights(rules.changed(scores, at), peak, log_total)
        if step >= walk.plain:
            weights = ct.where(band.holds(i, j, shape), weights, 0)
        if is_transposed:
            sums = sums[0], ct.mma(rules.dropped(weights, at).astype(second.dtype), second, sums[1])
        d_weights = dots(own[1], second) if gain is None else dots(own[1], second) * gain
        d_scores = weights * (rules.dropped(d_weights, at) - delta)
        if rules.pull_back is not None:
            d_scores = rules.pull_back(d_scores, scores, at)
        narrowed = d_scores.astype(first.dtype)
        sums = ct.mma(narrowed, first, sums[0]), *sums[1:]
        if send is not None:
            send(narrowed, at)
    return sums
