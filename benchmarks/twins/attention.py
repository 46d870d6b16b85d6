"""Attention in training and prefill, in Triton.

One kernel serves a workload's three forms: `matrix`, `load_rows` and `store_rows` take a pointer
or a descriptor alike.
"""

from typing import Any

import triton
import triton.language as tl

from benchmarks.twins.calls import (
    LOG2_E,
    ON_HOST,
    POINTERS,
    SPECIALISED,
    TMA,
    Call,
    Const,
    Descriptor,
    Forms,
)
from tests.workloads import Workload


@triton.jit
def matrix(x, head, n, ROWS: Const, D: Const, SPLIT: Const):
    """One head of a (heads, n, D) array. Warp specialisation needs descriptors built here."""
    if not isinstance(x, tl.tensor_descriptor):
        x += head.to(tl.int64) * n * D
        if SPLIT:
            x = tl.make_tensor_descriptor(x, [n, D], [D, 1], [ROWS, D])
    return x


@triton.jit
def load_rows(x, head, start, n, ROWS: Const, D: Const, ld=None):
    """Without `n`, the rows are known to exist."""
    if isinstance(x, tl.tensor_descriptor):
        if len(x.block_shape) == 2:
            tile = x.load([start, 0])
        else:
            tile = x.load([head, start, 0]).reshape(ROWS, D)
    else:
        rows, stride = tl.arange(0, ROWS)[:, None], D if ld is None else ld
        pointers = x + start * stride + (rows * stride + tl.arange(0, D)[None, :])
        tile = tl.load(pointers) if n is None else tl.load(pointers, rows < n - start, 0.0)
    return tile


@triton.jit
def store_rows(x, head, start, n, tile, ld=None):
    ROWS: Const = tile.shape[0]
    D: Const = tile.shape[1]
    if isinstance(x, tl.tensor_descriptor):
        if len(x.block_shape) == 2:
            x.store([start, 0], tile.to(tl.float16))
        else:
            x.store([head, start, 0], tile.to(tl.float16).reshape(1, ROWS, D))
    else:
        rows = start + tl.arange(0, ROWS)[:, None]
        tl.store(x + rows * (D if ld is None else ld) + tl.arange(0, D)[None, :], tile, rows < n)


@triton.jit
def start_softmax(ROWS: Const, D: Const):
    peak = tl.full((ROWS,), -1e30, tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, D), tl.float32)


@triton.jit
def reweigh(scores, scale, peak, total, acc):
    """One online-softmax step; the caller adds weights @ values to the returned acc."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    return weights.to(tl.float16), new_peak, total, acc * decay[:, None]


@triton.jit
def attend(query, k, v, peak, total, acc, head, start, n, scale, visible, TN: Const, ld=None):
    D: Const = query.shape[1]
    scores = tl.dot(query, load_rows(k, head, start, n, TN, D, ld).T)
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    weights, peak, total, acc = reweigh(scores, scale, peak, total, acc)
    return peak, total, tl.dot(weights, load_rows(v, head, start, n, TN, D, ld), acc)


@triton.jit
def causal(query, k, v, head, top, n, scale, TN: Const, SPLIT: Const, ld=None):
    TM: Const = query.shape[0]
    rows, cols = top + tl.arange(0, TM)[:, None], tl.arange(0, TN)[None, :]
    peak, total, acc = start_softmax(TM, query.shape[1])
    # Triton 3.9 fails to warp-specialise two loops, so that form masks every step.
    if not SPLIT:
        for start in range(0, top, TN):
            peak, total, acc = attend(
                query, k, v, peak, total, acc, head, start, None, scale, None, TN, ld
            )
    for start in tl.range(0 if SPLIT else top, tl.minimum(top + TM, n), TN, warp_specialize=SPLIT):
        visible = start + cols <= rows
        peak, total, acc = attend(
            query, k, v, peak, total, acc, head, start, n, scale, visible, TN, ld
        )
    return acc * (1.0 / total)[:, None]


@triton.jit
def attention(q, k, v, out, n, scale, TM: Const, TN: Const, D: Const, SPLIT: Const):
    top, head = tl.program_id(0) * TM, tl.program_id(1)
    q, out = matrix(q, head, n, TM, D, SPLIT), matrix(out, head, n, TM, D, SPLIT)
    k, v = matrix(k, head, n, TN, D, SPLIT), matrix(v, head, n, TN, D, SPLIT)
    query = load_rows(q, head, top, n, TM, D)
    store_rows(out, head, top, n, causal(query, k, v, head, top, n, scale * LOG2_E, TN, SPLIT))


def three_forms(kernel: Any, work: Workload, *sizes: int) -> Forms:
    """For a kernel whose arrays are q, k, v and out."""
    arrays, (tm, tn, d) = (*work.inputs, work.out), work.tiles
    descriptors = [*map(Descriptor, arrays, [(1, rows, d) for rows in (tm, tn, tn, tm)])]
    rest = (arrays[1].shape[1], *sizes, *work.scalars, *work.tiles)
    return {
        POINTERS: Call(kernel, *arrays, *rest, False),
        TMA: Call(kernel, *descriptors, *rest, False),
        SPECIALISED: Call(kernel, *arrays, *rest, True),
        ON_HOST: Call(kernel, *descriptors, *rest, True),
    }


@triton.jit
def attention_on_host(q, k, v, out, n, scale, TM: Const, TN: Const, D: Const, SPLIT: Const):
    """For sm_100, Triton specialises both loops."""
    top, head, scale = tl.program_id(0) * TM, tl.program_id(1), scale * LOG2_E
    query, rows = load_rows(q, head, top, n, TM, D), top + tl.arange(0, TM)[:, None]
    peak, total, acc = start_softmax(TM, D)
    for start in tl.range(0, top, TN, warp_specialize=SPLIT):
        peak, total, acc = attend(query, k, v, peak, total, acc, head, start, n, scale, None, TN)
    for start in tl.range(top, tl.minimum(top + TM, n), TN, warp_specialize=SPLIT):
        visible = start + tl.arange(0, TN)[None, :] <= rows
        peak, total, acc = attend(query, k, v, peak, total, acc, head, start, n, scale, visible, TN)
    store_rows(out, head, top, n, acc * (1.0 / total)[:, None])


def attention_forms(work: Workload) -> Forms:
    forms = three_forms(attention, work)
    return forms | {ON_HOST: Call(attention_on_host, *forms[ON_HOST].args)}


@triton.jit
def windowed(q, k, v, out, n, group, scale, window, TM: Const, TN: Const, D: Const, SPLIT: Const):
    top, head = tl.program_id(0) * TM, tl.program_id(1)
    shared, scale = head // group, scale * LOG2_E
    q, out = matrix(q, head, n, TM, D, SPLIT), matrix(out, head, n, TM, D, SPLIT)
    k, v = matrix(k, shared, n, TN, D, SPLIT), matrix(v, shared, n, TN, D, SPLIT)
    query, rows = load_rows(q, head, top, n, TM, D), top + tl.arange(0, TM)[:, None]
    peak, total, acc = start_softmax(TM, D)
    first = tl.maximum(top - window + 1, 0) // TN * TN
    for start in tl.range(first, tl.minimum(top + TM, n), TN, warp_specialize=SPLIT):
        cols = start + tl.arange(0, TN)[None, :]
        visible = (cols <= rows) & (cols > rows - window)
        peak, total, acc = attend(
            query, k, v, peak, total, acc, shared, start, n, scale, visible, TN
        )
    store_rows(out, head, top, n, acc * (1.0 / total)[:, None])


def windowed_forms(work: Workload) -> Forms:
    q, k, _ = work.inputs
    return three_forms(windowed, work, len(q) // len(k))


@triton.jit
def packed(
    q, k, v, bounds, out, ld, scale, TM: Const, TN: Const, D: Const, TMA: Const, SPLIT: Const
):
    """A slice's bounds come from memory, so its descriptors are built here."""
    top, head, sequence = tl.program_id(0) * TM, tl.program_id(1), tl.program_id(2)
    start = tl.load(bounds + sequence)
    n, base = tl.load(bounds + sequence + 1) - start, start.to(tl.int64) * ld + head * D
    end = n
    if SPLIT:  # Triton 3.9 fails to warp-specialise a kernel that returns early.
        end = tl.where(top < n, n, 0)
    elif top >= n:
        return
    q, k, v, out = q + base, k + base, v + base, out + base
    if TMA:
        k = tl.make_tensor_descriptor(k, [n, D], [ld, 1], [TN, D])
        v = tl.make_tensor_descriptor(v, [n, D], [ld, 1], [TN, D])
    if SPLIT:
        q = tl.make_tensor_descriptor(q, [n, D], [ld, 1], [TM, D])
        out = tl.make_tensor_descriptor(out, [n, D], [ld, 1], [TM, D])
    query = load_rows(q, head, top, n, TM, D, ld)
    result = causal(query, k, v, head, top, end, scale * LOG2_E, TN, SPLIT, ld)
    store_rows(out, head, top, n, result, ld)


def packed_forms(work: Workload) -> Forms:
    _, heads, d = work.out.shape
    args = (*work.inputs, work.out, heads * d, *work.scalars, *work.tiles)
    return {
        POINTERS: Call(packed, *args, False, False),
        TMA: Call(packed, *args, True, False),
        SPECIALISED: Call(packed, *args, True, True),
    }


@triton.jit
def statistic(x, start, n, ROWS: Const):
    i = start + tl.arange(0, ROWS)
    return tl.load(x + i, i < n, 0.0)


@triton.jit
def score_gradient(scores, dweights, lse, delta, scale, visible):
    weights = tl.exp2(scores * (scale * LOG2_E) - lse)
    if visible is not None:
        weights = tl.where(visible, weights, 0.0)
    return weights.to(tl.float16), (weights * (dweights - delta)).to(tl.float16)


@triton.jit
def add_queries(dk, dv, keys, values, q, dout, lse, delta, head, start, n, scale, visible, TN):
    D: Const = keys.shape[1]
    query, grad = load_rows(q, head, start, n, TN, D), load_rows(dout, head, start, n, TN, D)
    scores, dweights = tl.dot(keys, query.T), tl.dot(values, grad.T)
    levels, deltas = statistic(lse, start, n, TN)[None, :], statistic(delta, start, n, TN)[None, :]
    weights, dscores = score_gradient(scores, dweights, levels, deltas, scale, visible)
    dv = tl.dot(weights, grad, dv)
    return tl.dot(dscores, query, dk), dv


@triton.jit
def add_keys(acc, query, grad, levels, deltas, k, v, head, start, n, scale, visible, TN):
    D: Const = query.shape[1]
    keys, values = load_rows(k, head, start, n, TN, D), load_rows(v, head, start, n, TN, D)
    scores, dweights = tl.dot(query, keys.T), tl.dot(grad, values.T)
    _, dscores = score_gradient(scores, dweights, levels, deltas, scale, visible)
    return tl.dot(dscores, keys, acc)


@triton.jit
def backward(own, stepped, lse, delta, results, n, scale, TM: Const, TN: Const, D: Const):
    """`own` and `stepped` are q, k, v and dout, to be read TM and TN rows at a time."""
    top, head = tl.program_id(0) * TM, tl.program_id(1)
    own = [matrix(x, head, n, TM, D, False) for x in own]
    q, k, v, dout = [matrix(x, head, n, TN, D, False) for x in stepped]
    dq, dk, dv = [matrix(x, head, n, TM, D, False) for x in results]
    lse, delta, after = lse + head * n, delta + head * n, tl.minimum(top + TM, n)
    rows, steps = top + tl.arange(0, TM)[:, None], tl.arange(0, TN)[None, :]

    keys, values = load_rows(own[1], head, top, n, TM, D), load_rows(own[2], head, top, n, TM, D)
    sums = tl.zeros((TM, D), tl.float32), tl.zeros((TM, D), tl.float32)
    for start in range(top, after, TN):
        visible = rows <= start + steps
        sums = add_queries(
            *sums, keys, values, q, dout, lse, delta, head, start, n, scale, visible, TN
        )
    for start in range(after, n, TN):
        sums = add_queries(
            *sums, keys, values, q, dout, lse, delta, head, start, n, scale, None, TN
        )
    store_rows(dk, head, top, n, sums[0] * scale)
    store_rows(dv, head, top, n, sums[1])

    query, grad = load_rows(own[0], head, top, n, TM, D), load_rows(own[3], head, top, n, TM, D)
    levels, deltas = statistic(lse, top, n, TM)[:, None], statistic(delta, top, n, TM)[:, None]
    acc = tl.zeros((TM, D), tl.float32)
    for start in range(0, top, TN):
        acc = add_keys(acc, query, grad, levels, deltas, k, v, head, start, None, scale, None, TN)
    for start in range(top, after, TN):
        visible = start + steps <= rows
        acc = add_keys(acc, query, grad, levels, deltas, k, v, head, start, n, scale, visible, TN)
    store_rows(dq, head, top, n, acc * scale)


def backward_forms(work: Workload) -> Forms:
    """Triton 3.9 warp-specialises no kernel of several loops."""
    (*arrays, lse, delta), (tm, tn, d) = work.inputs, work.tiles
    rest = (lse.shape[1], *work.scalars, *work.tiles)
    own, stepped, results = (
        tuple(Descriptor(x, (1, rows, d)) for x in group)
        for group, rows in ((arrays, tm), (arrays, tn), (work.out, tm))
    )
    return {
        POINTERS: Call(backward, tuple(arrays), tuple(arrays), lse, delta, work.out, *rest),
        TMA: Call(backward, own, stepped, lse, delta, results, *rest),
    }


@triton.jit
def linear(q, k, v, gates, out, n, scale, CHUNK: Const, TV: Const, D: Const):
    left, head, order = tl.program_id(0) * TV, tl.program_id(1), tl.arange(0, CHUNK)
    TMA: Const = isinstance(v, tl.tensor_descriptor)
    q, k = matrix(q, head, n, CHUNK, D, False), matrix(k, head, n, CHUNK, D, False)
    v, out = matrix(v, head, n, CHUNK, D, False), matrix(out, head, n, CHUNK, D, False)
    state = tl.zeros((D, TV), tl.float32)
    for start in range(0, n, CHUNK):
        query, keys = load_rows(q, head, start, n, CHUNK, D), load_rows(k, head, start, n, CHUNK, D)
        if TMA:
            values = v.load([head, start, left]).reshape(CHUNK, TV)
        else:
            values = load_rows(v + left, head, start, n, CHUNK, TV, D)
        gate = statistic(gates + head * n, start, n, CHUNK)
        so_far, whole = tl.cumsum(gate), tl.sum(gate)
        weights = tl.dot(query, keys.T) * tl.exp2(so_far[:, None] - so_far[None, :])
        weights = tl.where(order[None, :] <= order[:, None], weights, 0.0)
        earlier = tl.dot(query, state.to(tl.float16)) * tl.exp2(so_far)[:, None]
        result = tl.dot(weights.to(tl.float16), values, earlier) * scale
        if TMA:
            out.store([head, start, left], result.to(tl.float16).reshape(1, CHUNK, TV))
        else:
            store_rows(out + left, head, start, n, result, D)
        faded = values * tl.exp2(whole - so_far)[:, None]
        state = tl.dot(keys.T, faded.to(tl.float16), state * tl.exp2(whole))


def linear_forms(work: Workload) -> Forms:
    """Warp specialisation needs 128 rows to share between two warpgroups."""
    (q, k, v, gates), (chunk, tv, d) = work.inputs, work.tiles
    rest = (q.shape[1], *work.scalars, *work.tiles)
    blocks = [(1, chunk, width) for width in (d, d, tv, tv)]
    *inputs, out = map(Descriptor, (q, k, v, work.out), blocks)
    return {
        POINTERS: Call(linear, q, k, v, gates, work.out, *rest),
        TMA: Call(linear, *inputs, gates, out, *rest),
    }
