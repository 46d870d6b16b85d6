"""Decoding, in Triton. Warp specialisation needs `wgmma`, and so more queries than these have."""

import triton
import triton.language as tl

from benchmarks.twins.attention import (
    attend,
    load_rows,
    matrix,
    reweigh,
    start_softmax,
    store_rows,
    three_forms,
)
from benchmarks.twins.calls import (
    LOG2_E,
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
def decode(q, k, v, out, n, m, scale, TM: Const, TN: Const, D: Const, SPLIT: Const):
    head, whole, scale = tl.program_id(0), n // TN * TN, scale * LOG2_E
    q, out = matrix(q, head, m, TM, D, SPLIT), matrix(out, head, m, TM, D, SPLIT)
    k, v = matrix(k, head, n, TN, D, SPLIT), matrix(v, head, n, TN, D, SPLIT)
    query = load_rows(q, head, 0, m, TM, D)
    peak, total, acc = start_softmax(TM, D)
    for start in range(0, whole, TN):
        peak, total, acc = attend(query, k, v, peak, total, acc, head, start, None, scale, None, TN)
    if whole < n:
        visible = whole + tl.arange(0, TN)[None, :] < n
        peak, total, acc = attend(query, k, v, peak, total, acc, head, whole, n, scale, visible, TN)
    store_rows(out, head, 0, m, acc * (1.0 / total)[:, None])


def decode_forms(work: Workload) -> Forms:
    forms = three_forms(decode, work, work.out.shape[1])
    del forms[SPECIALISED]
    return forms


@triton.jit
def latent(
    q,
    caches,
    pages,
    lengths,
    out,
    lse,
    most,
    scale,
    HEADS: Const,
    PAGE: Const,
    D: Const,
    ROTARY: Const,
):
    """`caches` is the cache twice: for its first D features, and for the rest."""
    sequence, part, heads = tl.program_id(0), tl.program_id(1), tl.arange(0, HEADS)
    WIDTH: Const = D + ROTARY
    query = load_rows(q, 0, sequence * HEADS, None, HEADS, D, WIDTH)
    rotary = load_rows(q + D, 0, sequence * HEADS, None, HEADS, ROTARY, WIDTH)
    length, scale = tl.load(lengths + sequence), scale * LOG2_E
    count = tl.cdiv(length, PAGE)
    share = tl.cdiv(count, tl.num_programs(1))
    peak, total, acc = start_softmax(HEADS, D)
    for j in range(part * share, tl.minimum(part * share + share, count)):
        page = tl.load(pages + sequence * most + j)
        if isinstance(caches[0], tl.tensor_descriptor):
            values = caches[0].load([page, 0, 0]).reshape(PAGE, D)
            keys = caches[1].load([page, 0, D]).reshape(PAGE, ROTARY)
        else:
            values = load_rows(caches[0], 0, page * PAGE, None, PAGE, D, WIDTH)
            keys = load_rows(caches[1] + D, 0, page * PAGE, None, PAGE, ROTARY, WIDTH)
        scores = tl.dot(rotary, keys.T, tl.dot(query, values.T))
        scores = tl.where(j * PAGE + tl.arange(0, PAGE)[None, :] < length, scores, -float("inf"))
        weights, peak, total, acc = reweigh(scores, scale, peak, total, acc)
        acc = tl.dot(weights, values, acc)
    first = (sequence * tl.num_programs(1) + part) * HEADS
    store_rows(out, 0, first, first + HEADS, acc * (1.0 / total)[:, None])
    tl.store(lse + first + heads, peak + tl.log2(total))


def latent_forms(work: Workload) -> Forms:
    (q, cache, pages, lengths), (_, page, d, rotary) = work.inputs, work.tiles
    rest = (pages, lengths, *work.out, pages.shape[1], *work.scalars, *work.tiles)
    descriptors = Descriptor(cache, (1, page, d)), Descriptor(cache, (1, page, rotary))
    return {
        POINTERS: Call(latent, q, (cache, cache), *rest),
        TMA: Call(latent, q, descriptors, *rest),
    }
