"""Attention in Triton on heads of WIDTH, in tiles of the next power of two, D.

A descriptor pads with zeros by itself. Pointers need a mask on every access.
"""

import triton
import triton.language as tl

from benchmarks.twins.attention import attention_forms, causal, reweigh, start_softmax
from benchmarks.twins.calls import LOG2_E, POINTERS, SPECIALISED, Call, Const, Forms
from tests.workloads import Workload


@triton.jit
def window(x, start, n, ROWS: Const, D: Const, WIDTH: Const):
    """Pointers and their mask. Without `n`, the rows are known to exist."""
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, D)[None, :]
    inside = cols < WIDTH
    if n is not None:
        inside = inside & (rows < n - start)
    return x + start * WIDTH + (rows * WIDTH + cols), inside


@triton.jit
def attend(query, k, v, peak, total, acc, start, n, scale, visible, TN: Const, WIDTH: Const):
    D: Const = query.shape[1]
    scores = tl.dot(query, tl.load(*window(k, start, n, TN, D, WIDTH), 0.0).T)
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    weights, peak, total, acc = reweigh(scores, scale, peak, total, acc)
    return peak, total, tl.dot(weights, tl.load(*window(v, start, n, TN, D, WIDTH), 0.0), acc)


@triton.jit
def masked(q, k, v, out, n, scale, TM: Const, TN: Const, D: Const, WIDTH: Const):
    top, base = tl.program_id(0) * TM, tl.program_id(1).to(tl.int64) * n * WIDTH
    query, k, v = tl.load(*window(q + base, top, n, TM, D, WIDTH), 0.0), k + base, v + base
    peak, total, acc = start_softmax(TM, D)
    scale *= LOG2_E
    for start in range(0, top, TN):
        peak, total, acc = attend(
            query, k, v, peak, total, acc, start, None, scale, None, TN, WIDTH
        )
    for start in range(top, tl.minimum(top + TM, n), TN):
        visible = start + tl.arange(0, TN)[None, :] <= top + tl.arange(0, TM)[:, None]
        peak, total, acc = attend(
            query, k, v, peak, total, acc, start, n, scale, visible, TN, WIDTH
        )
    pointers, inside = window(out + base, top, n, TM, D, WIDTH)
    tl.store(pointers, acc * (1.0 / total)[:, None], inside)


@triton.jit
def described(x, n, ROWS: Const, D: Const, WIDTH: Const):
    x += tl.program_id(1).to(tl.int64) * n * WIDTH
    return tl.make_tensor_descriptor(x, [n, WIDTH], [WIDTH, 1], [ROWS, D])


@triton.jit
def specialised(q, k, v, out, n, scale, TM: Const, TN: Const, D: Const, WIDTH: Const):
    q, out = described(q, n, TM, D, WIDTH), described(out, n, TM, D, WIDTH)
    k, v = described(k, n, TN, D, WIDTH), described(v, n, TN, D, WIDTH)
    top = tl.program_id(0) * TM
    result = causal(q.load([top, 0]), k, v, 0, top, n, scale * LOG2_E, TN, True)
    out.store([top, 0], result.to(tl.float16))


def padded_forms(work: Workload) -> Forms:
    _, n, width = work.out.shape
    args = (*work.inputs, work.out, n, *work.scalars, *work.tiles, width)
    own = {POINTERS: Call(masked, *args), SPECIALISED: Call(specialised, *args)}
    return attention_forms(work) | own
