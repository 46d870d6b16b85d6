"""Attention in training and prefill: windowed, packed, its gradient, and the linear kind."""

import math
from itertools import pairwise

import numpy as np

from tests.workloads import (
    LOG2_E,
    ZERO,
    Int,
    Workload,
    attend,
    attention_reference,
    cdiv,
    ct,
    empties,
    empty,
    softmax_reference,
    table,
)

LOWEST = -1e30  # Finite, so that a row which sees no key of its first block gives no NaN.


def start_softmax(rows: Int, D: Int):
    """The state of `attend` and `fold` before any key."""
    column = ct.zeros((rows, 1), ct.float32)
    return ct.full((rows, 1), LOWEST, ct.float32), column, ct.zeros((rows, D), ct.float32)


def fold(state, scores, values, scale):
    """Fold a block of scores into the running (row maximum, row sum, weighted values)."""
    peak, total, acc = state
    new_peak = ct.maximum(peak, ct.max(scores, axis=1, keepdims=True) * scale)
    weights = ct.exp2(scores * scale - new_peak, flush_to_zero=True)
    decay = ct.exp2(peak - new_peak, flush_to_zero=True)
    acc = ct.mma(weights.astype(values.dtype), values, acc * decay)
    return new_peak, total * decay + ct.sum(weights, axis=1, keepdims=True), acc


def rows_of(x, head, i, ROWS: Int, D: Int):
    return ct.load(x, (head, i, 0), (1, ROWS, D), padding_mode=ZERO).reshape((ROWS, D))


def store_rows(x, head, i, tile) -> None:
    ct.store(x, (head, i, 0), tile.astype(x.dtype)[None, :, :])


def times_transposed(a, b):
    return ct.mma(a, ct.transpose(b), ct.zeros((a.shape[0], b.shape[0]), ct.float32))


@ct.kernel
def windowed_attention(q, k, v, out, scale, window, TM: Int, TN: Int, D: Int) -> None:
    """A query sees the last `window` keys, up to its own. Groups of heads share their keys."""
    i, head = ct.bid(0), ct.bid(1)
    shared, scale = head // (q.shape[0] // k.shape[0]), scale * LOG2_E
    query, state = rows_of(q, head, i, TM, D), start_softmax(TM, D)
    rows = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]
    first, end = max(i * TM - window + 1, 0), min(i * TM + TM, k.shape[1])
    for j in range(first // TN, ct.cdiv(end, TN)):
        cols = j * TN + ct.arange(TN, dtype=ct.int32)[None, :]
        visible = (cols <= rows) & (cols > rows - window)
        state = attend(query, k, v, state, shared, j, scale, visible, TN, D)
    _, total, acc = state
    store_rows(out, head, i, acc * (1.0 / total))


def windowed_reference(q, k, v, scale: float, window: int) -> np.ndarray:
    k, v = (x.repeat(len(q) // len(k), axis=0) for x in (k, v))
    visible = np.tri(q.shape[1], dtype=bool) & ~np.tri(q.shape[1], k=-window, dtype=bool)
    return softmax_reference(np.where(visible, q @ k.swapaxes(1, 2) * scale, -np.inf)) @ v


def windowed_workload(heads: int = 8, length: int = 592, window: int = 272) -> Workload:
    tm, _, d = tiles = 128, 64, 64
    q, k, v, out = empties(*((n, length, d) for n in (heads, heads // 4, heads // 4, heads)))
    grid, flops = (cdiv(length, tm), heads), 4 * heads * d * (length - window // 2) * window
    return Workload(
        windowed_attention,
        (q, k, v),
        out,
        tiles,
        grid,
        windowed_reference,
        (d**-0.5, window),
        flops,
    )


def tokens_of(x, head, i, ROWS: Int, D: Int):
    return ct.load(x, (i, head, 0), (ROWS, 1, D), padding_mode=ZERO).reshape((ROWS, D))


@ct.kernel
def packed_attention(q, k, v, bounds, out, scale, TM: Int, TN: Int, D: Int) -> None:
    """Causal attention over sequences that lie end to end in (tokens, heads, D) arrays."""
    i, head, sequence = ct.bid(0), ct.bid(1), ct.bid(2)
    start, stop = ct.load(bounds, (sequence,), ()), ct.load(bounds, (sequence + 1,), ())
    if i * TM >= stop - start:
        return
    keys, values = k.slice(0, start, stop), v.slice(0, start, stop)
    query, state = tokens_of(q.slice(0, start, stop), head, i, TM, D), start_softmax(TM, D)
    diagonal, scale = i * (TM // TN), scale * LOG2_E
    for j in range(diagonal):
        scores = times_transposed(query, tokens_of(keys, head, j, TN, D))
        state = fold(state, scores, tokens_of(values, head, j, TN, D), scale)
    rows = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]
    for j in range(diagonal, min(diagonal + TM // TN, ct.cdiv(stop - start, TN))):
        scores = times_transposed(query, tokens_of(keys, head, j, TN, D))
        visible = j * TN + ct.arange(TN, dtype=ct.int32)[None, :] <= rows
        scores = ct.where(visible, scores, -math.inf)
        state = fold(state, scores, tokens_of(values, head, j, TN, D), scale)
    _, total, acc = state
    result = (acc * (1.0 / total)).astype(out.dtype).reshape((TM, 1, D))
    ct.store(out.slice(0, start, stop), (i, head, 0), result)


def packed_reference(q, k, v, bounds, scale: float) -> np.ndarray:
    q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
    parts = (slice(*pair) for pair in pairwise(bounds))
    results = [attention_reference(q[:, s], k[:, s], v[:, s], scale) for s in parts]
    return np.concatenate(results, axis=1).swapaxes(0, 1)


def packed_workload(lengths: tuple[int, ...] = (301, 17, 130), heads: int = 2) -> Workload:
    tm, _, d = tiles = 128, 64, 128
    q, k, v, out = empties(*[(sum(lengths), heads, d)] * 4)
    inputs, flops = (
        (q, k, v, table(np.cumsum([0, *lengths]))),
        2 * heads * d * sum(n * n for n in lengths),
    )
    grid = cdiv(max(lengths), tm), heads, len(lengths)
    return Workload(packed_attention, inputs, out, tiles, grid, packed_reference, (d**-0.5,), flops)


def statistic(x, head, i, ROWS: Int):
    return ct.load(x, (head, i), (1, ROWS), padding_mode=ZERO)


def score_gradient(scores, dweights, lse, delta, scale, visible):
    """The softmax's weights, and the gradient of its input."""
    weights = ct.exp2(scores * (scale * LOG2_E) - lse, flush_to_zero=True)
    if visible is not None:
        weights = ct.where(visible, weights, 0.0)
    return weights, weights * (dweights - delta)


def add_queries(sums, keys, values, q, dout, lse, delta, head, j, scale, visible, TN: Int, D: Int):
    """Add query block j to (dk, dv). The scores are transposed, so that each row is a key's."""
    query, grad = rows_of(q, head, j, TN, D), rows_of(dout, head, j, TN, D)
    scores, dweights = times_transposed(keys, query), times_transposed(values, grad)
    levels, deltas = statistic(lse, head, j, TN), statistic(delta, head, j, TN)
    weights, dscores = score_gradient(scores, dweights, levels, deltas, scale, visible)
    dk, dv = sums
    dv = ct.mma(weights.astype(q.dtype), grad, dv)
    return ct.mma(dscores.astype(q.dtype), query, dk), dv


def add_keys(acc, query, grad, levels, deltas, k, v, head, j, scale, visible, TN: Int, D: Int):
    keys, values = rows_of(k, head, j, TN, D), rows_of(v, head, j, TN, D)
    scores, dweights = times_transposed(query, keys), times_transposed(grad, values)
    _, dscores = score_gradient(scores, dweights, levels, deltas, scale, visible)
    return ct.mma(dscores.astype(k.dtype), keys, acc)


@ct.kernel
def attention_backward(
    q, k, v, dout, lse, delta, dq, dk, dv, scale, TM: Int, TN: Int, D: Int
) -> None:
    """The gradients of causal attention, with no atomics.

    `lse` is the base-2 log of each query's sum of weights, and `delta` is sum(out * dout). A block
    takes TM keys with the queries after them, and then TM queries with the keys before them.
    """
    i, head = ct.bid(0), ct.bid(1)
    diagonal, end = i * (TM // TN), ct.cdiv(q.shape[1], TN)
    after = min(diagonal + TM // TN, end)
    own, steps = i * TM + ct.arange(TM, dtype=ct.int32)[:, None], ct.arange(TN, dtype=ct.int32)

    keys, values = rows_of(k, head, i, TM, D), rows_of(v, head, i, TM, D)
    sums = ct.zeros((TM, D), ct.float32), ct.zeros((TM, D), ct.float32)
    for j in range(diagonal, after):
        visible = own <= j * TN + steps[None, :]
        sums = add_queries(sums, keys, values, q, dout, lse, delta, head, j, scale, visible, TN, D)
    for j in range(after, end):
        sums = add_queries(sums, keys, values, q, dout, lse, delta, head, j, scale, None, TN, D)
    store_rows(dk, head, i, sums[0] * scale)
    store_rows(dv, head, i, sums[1])

    query, grad = rows_of(q, head, i, TM, D), rows_of(dout, head, i, TM, D)
    levels = statistic(lse, head, i, TM).reshape((TM, 1))
    deltas = statistic(delta, head, i, TM).reshape((TM, 1))
    acc = ct.zeros((TM, D), ct.float32)
    for j in range(diagonal):
        acc = add_keys(acc, query, grad, levels, deltas, k, v, head, j, scale, None, TN, D)
    for j in range(diagonal, after):
        visible = j * TN + steps[None, :] <= own
        acc = add_keys(acc, query, grad, levels, deltas, k, v, head, j, scale, visible, TN, D)
    store_rows(dq, head, i, acc * scale)


def causal_scores(q: np.ndarray, k: np.ndarray, scale: float) -> np.ndarray:
    return np.where(np.tri(q.shape[-2], dtype=bool), q @ k.swapaxes(-1, -2) * scale, -np.inf)


def save_statistics(q, k, v, dout, lse, delta, scale: float) -> None:
    for head in range(len(q)):
        query, keys, values, grad = (x[head].astype(np.float32) for x in (q, k, v, dout))
        weights = np.exp(causal_scores(query, keys, scale))
        lse[head] = np.log2(weights.sum(axis=1))
        delta[head] = (weights @ values * grad).sum(axis=1) / weights.sum(axis=1)


def backward_reference(q, k, v, dout, lse, delta, scale: float) -> tuple[np.ndarray, ...]:
    weights, dweights = softmax_reference(causal_scores(q, k, scale)), dout @ v.swapaxes(1, 2)
    dscores = weights * (dweights - (weights * dweights).sum(axis=2, keepdims=True)) * scale
    return dscores @ k, dscores.swapaxes(1, 2) @ q, weights.swapaxes(1, 2) @ dout


def backward_workload(heads: int = 2, length: int = 336) -> Workload:
    tm, _, d = tiles = 128, 64, 128
    shape, grid = (heads, length, d), (cdiv(length, tm), heads)
    inputs = *empties(*[shape] * 4), *empties(shape[:2], shape[:2], dtype=np.float32)
    # The problem needs five products, each half masked, though this kernel does seven.
    rest = {"scalars": (d**-0.5,), "flops": 5 * heads * length**2 * d, "adjust": save_statistics}
    out = empties(*[shape] * 3)
    return Workload(attention_backward, inputs, out, tiles, grid, backward_reference, **rest)


@ct.kernel
def linear_attention(q, k, v, gates, out, scale, CHUNK: Int, TV: Int, D: Int) -> None:
    """Each token scales the state by 2**gate, adds outer(k, v) to it, and reads it with q.

    A block keeps TV columns of one head's state, and takes the tokens a chunk at a time.
    """
    part, head = ct.bid(0), ct.bid(1)
    order = ct.arange(CHUNK, dtype=ct.int32)
    state = ct.zeros((D, TV), ct.float32)
    for c in range(ct.cdiv(q.shape[1], CHUNK)):
        query, keys = rows_of(q, head, c, CHUNK, D), rows_of(k, head, c, CHUNK, D)
        values = ct.load(v, (head, c, part), (1, CHUNK, TV), padding_mode=ZERO).reshape((CHUNK, TV))
        gate = statistic(gates, head, c, CHUNK).reshape((CHUNK,))
        so_far, whole = ct.cumsum(gate, axis=0), ct.sum(gate, axis=0)
        decay = ct.exp2(so_far[:, None] - so_far[None, :], flush_to_zero=True)
        weights = ct.where(
            order[None, :] <= order[:, None], times_transposed(query, keys) * decay, 0.0
        )
        earlier = ct.mma(query, state.astype(q.dtype), ct.zeros((CHUNK, TV), ct.float32))
        earlier = earlier * ct.exp2(so_far, flush_to_zero=True)[:, None]
        result = ct.mma(weights.astype(v.dtype), values, earlier) * scale
        ct.store(out, (head, c, part), result.astype(out.dtype)[None, :, :])
        faded = values * ct.exp2(whole - so_far, flush_to_zero=True)[:, None]
        state = state * ct.exp2(whole, flush_to_zero=True)
        state = ct.mma(ct.transpose(keys), faded.astype(v.dtype), state)


def linear_reference(q, k, v, gates, scale: float) -> np.ndarray:
    state, out = np.zeros((len(q), q.shape[2], v.shape[2])), np.empty_like(v)
    for t in range(q.shape[1]):
        state = state * 2 ** gates[:, t, None, None] + k[:, t, :, None] * v[:, t, None, :]
        out[:, t] = np.einsum("hd,hdv->hv", q[:, t], state) * scale
    return out


def make_gates_decay(q, k, v, gates, scale: float) -> None:
    gates[...] = -np.abs(gates) / 32


def linear_workload(heads: int = 2, length: int = 336) -> Workload:
    chunk, tv, d = tiles = 64, 64, 128
    q, k, v, out = empties(*[(heads, length, d)] * 4)
    inputs, flops = (q, k, v, empty(heads, length, dtype=np.float32)), 2 * q.size * (2 * d + chunk)
    rest = {"scalars": (1 / d,), "flops": flops, "adjust": make_gates_decay}
    return Workload(
        linear_attention, inputs, out, tiles, (d // tv, heads), linear_reference, **rest
    )
