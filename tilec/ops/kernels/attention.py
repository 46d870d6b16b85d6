"""Fused attention over (batch, heads, length, features) arrays, and its gradients.

The matrix of scores never reaches memory. Each block takes a tile of queries through the keys,
and keeps a running maximum and sum for each row, so that the softmax needs only one pass. The
gradients compute the scores again, and normalise them by the logs of those sums.
"""

import math
from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import (
    LOG2_E,
    Index,
    Int,
    accumulator,
    exp2,
    load_matrix,
    store_matrix,
    unravel,
    widened,
)


@dataclass(frozen=True)
class Heads:
    features: int  # A power of two that covers a query or a key.
    values: int  # And one that covers a value.
    scale: float
    causal: bool


def dots(a: ct.Tile, b: ct.Tile) -> ct.Tile:
    """Each row of `a` times each row of `b`."""
    return ct.mma(a, ct.transpose(b), ct.zeros((a.shape[0], b.shape[0]), accumulator(a.dtype)))


def query_block(q: ct.Array, k: ct.Array, TM: int) -> Index:
    """This block's batch, head, head of keys, and tile. The slowest tiles come first."""
    tiles = ct.cdiv(q.shape[2], TM)
    batch, head, i = unravel(ct.bid(0), (*q.shape[:2], tiles))
    return batch, head, head // (q.shape[1] // k.shape[1]), tiles - 1 - i


def keys_seen(i: Any, length: Any, causal: bool, TM: int) -> Index:
    """Every query of tile i sees the keys before the first of these, and none from the second."""
    return (min(i * TM, length), min((i + 1) * TM, length)) if causal else (length, length)


def hide_unseen(scores: ct.Tile, i: Any, j: Any, length: Any, causal: bool, fill: float) -> ct.Tile:
    TM, TN = scores.shape
    rows = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]
    cols = j * TN + ct.arange(TN, dtype=ct.int32)[None, :]
    return ct.where(cols <= (ct.minimum(rows, length - 1) if causal else length - 1), scores, fill)


@ct.kernel
def attention(
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    out: ct.Array,
    log_sums: ct.Array,
    H: ct.Constant[Heads],
    TM: Int,
    TN: Int,
) -> None:
    """One block for each TM queries of each head. `log_sums` is (batch, heads, length)."""
    batch, head, key_head, i = query_block(q, k, TM)
    query = load_matrix(q, (batch, head, i, 0), TM, H.features)
    shared, end = keys_seen(i, k.shape[2], H.causal, TM)
    # A positive scale keeps the order of the scores, so it can wait, and fuse with a subtraction.
    early, late = (1, H.scale * LOG2_E) if H.scale > 0 else (H.scale, LOG2_E)

    peak: Any = ct.full((TM, 1), -math.inf, log_sums.dtype)
    total = ct.zeros((TM, 1), log_sums.dtype)
    acc = ct.zeros((TM, H.values), log_sums.dtype)
    for j in range(ct.cdiv(end, TN)):
        scores = dots(query, load_matrix(k, (batch, key_head, j, 0), TN, H.features)) * early
        if j >= shared // TN:
            scores = hide_unseen(scores, i, j, k.shape[2], H.causal, -math.inf)

        # When a row's maximum rises, all that was summed so far shrinks by the same factor.
        new_peak = ct.maximum(peak, ct.max(scores, axis=1, keepdims=True) * late)
        weights, decay = exp2(scores * late - new_peak), exp2(peak - new_peak)
        peak, total = new_peak, total * decay + ct.sum(weights, axis=1, keepdims=True)

        values = load_matrix(v, (batch, key_head, j, 0), TN, H.values)
        acc = ct.mma(weights.astype(v.dtype), values, acc * decay)
    store_matrix(out, (batch, head, i, 0), acc * ct.where(end > 0, 1 / total, 0))
    ct.store(log_sums, (batch, head, i), ((peak + ct.log2(total)) / LOG2_E).reshape((1, 1, TM)))


@ct.kernel
def query_gradient(
    grad: ct.Array,
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    log_sums: ct.Array,
    drifts: ct.Array,
    out: ct.Array,
    dq: ct.Array,
    H: ct.Constant[Heads],
    TM: Int,
    TN: Int,
) -> None:
    """It also leaves each query's `grad . out` in `drifts`, for `key_value_gradients`."""
    batch, head, key_head, i = query_block(q, k, TM)
    here = (batch, head, i, 0)
    query, pull = load_matrix(q, here, TM, H.features), load_matrix(grad, here, TM, H.values)
    result = load_matrix(out, here, TM, H.values)
    drift = ct.sum(widened(pull) * widened(result), axis=1, keepdims=True)
    ct.store(drifts, here[:3], drift.reshape((1, 1, TM)))
    level = ct.load(log_sums, here[:3], (1, 1, TM)).reshape((TM, 1)) * LOG2_E
    shared, end = keys_seen(i, k.shape[2], H.causal, TM)

    acc = ct.zeros((TM, H.features), drifts.dtype)
    for j in range(ct.cdiv(end, TN)):
        keys = load_matrix(k, (batch, key_head, j, 0), TN, H.features)
        values = load_matrix(v, (batch, key_head, j, 0), TN, H.values)
        weights = exp2(dots(query, keys) * (H.scale * LOG2_E) - level)
        if j >= shared // TN:
            weights = hide_unseen(weights, i, j, k.shape[2], H.causal, 0)
        to_scores = weights * (dots(pull, values) - drift)
        acc = ct.mma(to_scores.astype(k.dtype), keys, acc)
    store_matrix(dq, here, acc * H.scale)


@ct.kernel
def key_value_gradients(
    grad: ct.Array,
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    log_sums: ct.Array,
    drifts: ct.Array,
    dk: ct.Array,
    dv: ct.Array,
    H: ct.Constant[Heads],
    TM: Int,
    TN: Int,
) -> None:
    """A block takes TN keys through the queries of every head that uses them.

    The scores are transposed, with a row for each key. A query past the end has no gradient, so it
    adds nothing, and the row of a key past the end is not stored.
    """
    batch, key_head, j = unravel(ct.bid(0), (*k.shape[:2], ct.cdiv(k.shape[2], TN)))
    here, group = (batch, key_head, j, 0), q.shape[1] // k.shape[1]
    keys, values = load_matrix(k, here, TN, H.features), load_matrix(v, here, TN, H.values)
    rows = j * TN + ct.arange(TN, dtype=ct.int32)[:, None]

    to_keys = ct.zeros((TN, H.features), drifts.dtype)
    to_values = ct.zeros((TN, H.values), drifts.dtype)
    for head in range(key_head * group, (key_head + 1) * group):
        for i in range(j * TN // TM if H.causal else 0, ct.cdiv(q.shape[2], TM)):
            query = load_matrix(q, (batch, head, i, 0), TM, H.features)
            pull = load_matrix(grad, (batch, head, i, 0), TM, H.values)
            level = load_matrix(log_sums, (batch, head, i), 1, TM) * LOG2_E
            weights = exp2(dots(keys, query) * (H.scale * LOG2_E) - level)
            if H.causal and i < ct.cdiv((j + 1) * TN, TM):
                cols = i * TM + ct.arange(TM, dtype=ct.int32)[None, :]
                weights = ct.where(rows <= cols, weights, 0)
            to_values = ct.mma(weights.astype(v.dtype), pull, to_values)
            drift = load_matrix(drifts, (batch, head, i), 1, TM)
            to_scores = weights * (dots(values, pull) - drift)
            to_keys = ct.mma(to_scores.astype(q.dtype), query, to_keys)
    store_matrix(dk, here, to_keys * H.scale)
    store_matrix(dv, here, to_values)
