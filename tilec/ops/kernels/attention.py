"""Fused attention over (batch, heads, length, features) arrays, and its gradients.

The matrix of scores never reaches memory. Each block takes a tile of queries through the keys,
and keeps a running maximum and sum for each row, so that the softmax needs only one pass. The
gradients compute the scores again, and normalise them by each row's last maximum and sum.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import (
    Flag,
    Index,
    Int,
    Pieces,
    accumulator,
    exp2,
    load_matrix,
    split_k_range,
    store_matrix,
    take_turns,
    unravel,
)
from tilec.ops.kernels.running_softmax import RunningSoftmax, log_of, running_softmax


@dataclass(frozen=True)
class Heads:
    features: int  # A power of two that covers a query or a key.
    values: int  # And one that covers a value.
    scale: float
    causal: bool


def dots(a: ct.Tile, b: ct.Tile) -> ct.Tile:
    """Each row of `a` times each row of `b`."""
    return ct.mma(a, ct.transpose(b), ct.zeros((a.shape[0], b.shape[0]), accumulator(a.dtype)))


def serving(head: Any, heads: ct.Array, shared: ct.Array) -> Any:
    """The head of `shared` that serves this one of `heads`, along with its neighbours."""
    return head // (heads.shape[1] // shared.shape[1])


def query_block(number: Any, q: ct.Array, k: ct.Array, v: ct.Array, TM: int) -> Index:
    """The batch, the heads of q, k and v, and the tile. The slowest tiles come first."""
    tiles = ct.cdiv(q.shape[2], TM)
    batch, head, i = unravel(number, (*q.shape[:2], tiles))
    return batch, head, serving(head, q, k), serving(head, q, v), tiles - 1 - i


def load_column(array: ct.Array, index: Index, rows: int) -> ct.Tile:
    return ct.load(array, index, (1, 1, rows)).reshape((rows, 1))


def store_column(array: ct.Array, index: Index, column: ct.Tile) -> None:
    ct.store(array, index, column.reshape((*ct.static_eval((1,) * (array.ndim - 1)), -1)))


def keys_seen(i: Any, length: Any, causal: bool, TM: int) -> Index:
    """Every query of tile i sees the keys before the first of these, and none from the second."""
    return (min(i * TM, length), min((i + 1) * TM, length)) if causal else (length, length)


def hide_unseen(scores: ct.Tile, i: Any, j: Any, length: Any, causal: bool, fill: float) -> ct.Tile:
    TM, TN = scores.shape
    rows = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]
    cols = j * TN + ct.arange(TN, dtype=ct.int32)[None, :]
    return ct.where(cols <= (ct.minimum(rows, length - 1) if causal else length - 1), scores, fill)


@dataclass(frozen=True)
class Context:
    """What the queries of one head attend to. Each function takes the number of a tile of keys."""

    keys: Pieces
    values: Pieces
    length: Any
    causal: bool
    change_scores: Callable[[ct.Tile, int], ct.Tile] | None = None  # Before any are hidden.
    is_split: bool = False  # Whether axis 1 of the grid shares out the keys.


def attend(
    query: ct.Tile, i: Any, context: Context, softmax: RunningSoftmax, TN: int, width: int
) -> Index:
    """The main loop: tile i of the result, and each of its rows' total and peak."""
    TM = query.shape[0]
    shared, end = keys_seen(i, context.length, context.causal, TM)
    state, acc = softmax.start(TM), ct.zeros((TM, width), accumulator(query.dtype))
    first, stop = split_k_range(ct.cdiv(end, TN)) if context.is_split else (0, ct.cdiv(end, TN))
    for j in range(first, stop):
        scores = dots(query, context.keys(j)) * softmax.sign
        if context.change_scores is not None:
            scores = context.change_scores(scores, j)
        if j >= shared // TN:
            scores = hide_unseen(scores, i, j, context.length, context.causal, -math.inf)

        # When a row's maximum rises, all that was summed so far shrinks by the same factor.
        state, weights, decay = softmax.step(state, scores)
        values = context.values(j)
        acc = ct.mma(weights.astype(values.dtype), values, acc * decay)
    factor, total = softmax.finish(state)
    return acc * factor, total, state[0]


@ct.kernel
def attention(
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    out: ct.Array,
    log_totals: ct.Array,
    peaks: ct.Array,
    H: ct.Constant[Heads],
    TM: Int,
    TN: Int,
    PERSISTENT: Flag,
) -> None:
    """A tile has TM queries of one head.

    `log_totals` and `peaks` are (batch, heads, length), and are for the gradients. If the three
    results have one more axis in front, axis 1 of the grid splits the keys. Each range's results go
    there for `join_ranges`, with totals in place of their logarithms.
    """

    def one_tile(number: Any) -> None:
        batch, head, key_head, value_head, i = query_block(number, q, k, v, TM)
        query = load_matrix(q, (batch, head, i, 0), TM, H.features)
        context = Context(
            lambda j: load_matrix(k, (batch, key_head, j, 0), TN, H.features),
            lambda j: load_matrix(v, (batch, value_head, j, 0), TN, H.values),
            k.shape[2],
            H.causal,
            is_split=out.ndim > q.ndim,
        )
        softmax = ct.static_eval(running_softmax(H.scale, q.dtype))
        result, total, peak = attend(query, i, context, softmax, TN, H.values)
        place = (ct.bid(1), batch, head, i) if context.is_split else (batch, head, i)
        store_matrix(out, (*place, 0), result)
        store_column(log_totals, place, total if context.is_split else log_of(total))
        store_column(peaks, place, peak)

    take_turns(q.shape[0] * q.shape[1] * ct.cdiv(q.shape[2], TM), PERSISTENT, one_tile)


@ct.kernel(num_worker_warps=4)
def join_ranges(
    parts: ct.Array,
    part_totals: ct.Array,
    part_peaks: ct.Array,
    out: ct.Array,
    log_totals: ct.Array,
    peaks: ct.Array,
    RATE: ct.Constant[float],
    RANGES: Int,
    WIDTH: Int,
) -> None:
    """One block for each WIDTH features of a query. `parts` is (ranges, queries, features)."""
    row, j, column = ct.bid(0), ct.bid(1), (RANGES, 1)
    values = ct.load(parts, (0, row, j), (RANGES, 1, WIDTH)).reshape((RANGES, WIDTH))
    tops = ct.load(part_peaks, (0, row), column, padding_mode=ct.PaddingMode.NEG_INF)
    peak = ct.max(tops)
    weights = ct.load(part_totals, (0, row), column) * exp2((tops - peak) * RATE)
    total = ct.sum(weights)
    shares = weights * ct.where(total == 0, 0, 1 / total)
    store_matrix(out, (row, j), ct.sum(values * shares, axis=0, keepdims=True))
    if j == 0:
        ct.store(log_totals, (row,), log_of(total).reshape((1,)))
        ct.store(peaks, (row,), peak.reshape((1,)))


@ct.kernel
def row_dots(a: ct.Array, b: ct.Array, out: ct.Array, WIDTH: Int, TM: Int) -> None:
    """Each row of `a` times the same row of `b`, rounded as the gradients' own products are.

    They subtract `grad . out` from `grad . value`. For a query that takes one value whole, that
    must leave nothing, or large keys would blow the rounding error up into a gradient.
    """
    index = unravel(ct.bid(0), (*a.shape[:2], ct.cdiv(a.shape[2], TM)))
    left, right = load_matrix(a, (*index, 0), TM, WIDTH), load_matrix(b, (*index, 0), TM, WIDTH)
    lanes = ct.arange(TM, dtype=ct.int32)
    diagonal = ct.where(lanes[:, None] == lanes[None, :], dots(left, right), 0)
    store_column(out, index, ct.sum(diagonal, axis=1, keepdims=True))


@ct.kernel
def query_gradient(
    grad: ct.Array,
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    log_totals: ct.Array,
    peaks: ct.Array,
    deltas: ct.Array,
    dq: ct.Array,
    H: ct.Constant[Heads],
    TM: Int,
    TN: Int,
) -> None:
    """`deltas` has each query's `grad . out`."""
    batch, head, key_head, value_head, i = query_block(ct.bid(0), q, k, v, TM)
    here, softmax = (batch, head, i, 0), ct.static_eval(running_softmax(H.scale, q.dtype))
    query, d_out = load_matrix(q, here, TM, H.features), load_matrix(grad, here, TM, H.values)
    peak, log_total = load_column(peaks, here[:3], TM), load_column(log_totals, here[:3], TM)
    delta = load_column(deltas, here[:3], TM)
    shared, end = keys_seen(i, k.shape[2], H.causal, TM)

    acc = ct.zeros((TM, H.features), deltas.dtype)
    for j in range(ct.cdiv(end, TN)):
        keys = load_matrix(k, (batch, key_head, j, 0), TN, H.features)
        values = load_matrix(v, (batch, value_head, j, 0), TN, H.values)
        weights = softmax.weights(dots(query, keys) * softmax.sign, peak, log_total)
        if j >= shared // TN:
            weights = hide_unseen(weights, i, j, k.shape[2], H.causal, 0)
        to_scores = weights * (dots(d_out, values) - delta)
        acc = ct.mma(to_scores.astype(k.dtype), keys, acc)
    store_matrix(dq, here, acc * H.scale)


@ct.kernel
def key_value_gradients(
    grad: ct.Array,
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    log_totals: ct.Array,
    peaks: ct.Array,
    deltas: ct.Array,
    dk: ct.Array,
    dv: ct.Array,
    H: ct.Constant[Heads],
    TM: Int,
    TN: Int,
    RAGGED: Flag,
) -> None:
    """A block takes TN keys through the queries of every head that uses them.

    The scores are transposed, with a row for each key. The row of a key past the end is not stored.
    `dk` and `dv` have a head for each pair of a head of `k` and one of `v` that work together.
    """
    batch, pair, j = unravel(ct.bid(0), (*dk.shape[:2], ct.cdiv(k.shape[2], TN)))
    here, group = (batch, pair, j, 0), q.shape[1] // dk.shape[1]
    keys = load_matrix(k, (batch, serving(pair, dk, k), j, 0), TN, H.features)
    values = load_matrix(v, (batch, serving(pair, dv, v), j, 0), TN, H.values)
    softmax = ct.static_eval(running_softmax(H.scale, q.dtype))
    rows = j * TN + ct.arange(TN, dtype=ct.int32)[:, None]

    to_keys = ct.zeros((TN, H.features), deltas.dtype)
    to_values = ct.zeros((TN, H.values), deltas.dtype)
    for head in range(pair * group, (pair + 1) * group):
        for i in range(j * TN // TM if H.causal else 0, ct.cdiv(q.shape[2], TM)):
            query = load_matrix(q, (batch, head, i, 0), TM, H.features)
            d_out = load_matrix(grad, (batch, head, i, 0), TM, H.values)
            peak = load_matrix(peaks, (batch, head, i), 1, TM)
            log_total = load_matrix(log_totals, (batch, head, i), 1, TM)
            weights = softmax.weights(dots(keys, query) * softmax.sign, peak, log_total)
            cols = i * TM + ct.arange(TM, dtype=ct.int32)[None, :]
            if H.causal and i < ct.cdiv((j + 1) * TN, TM):
                weights = ct.where(rows <= cols, weights, 0)
            if RAGGED and i >= q.shape[2] // TM:  # A query of zeros times an infinite key is NaN.
                weights = ct.where(cols < q.shape[2], weights, 0)
            to_values = ct.mma(weights.astype(v.dtype), d_out, to_values)
            delta = load_matrix(deltas, (batch, head, i), 1, TM)
            to_scores = weights * (dots(values, d_out) - delta)
            to_keys = ct.mma(to_scores.astype(q.dtype), query, to_keys)
    store_matrix(dk, here, to_keys * H.scale)
    store_matrix(dv, here, to_values)
