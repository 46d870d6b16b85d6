"""Attention for a few new queries over a long cache, which memory bounds."""

import math

import numpy as np

from benchmarks.workloads.attention import fold, start_softmax
from tests.workloads import (
    LOG2_E,
    ZERO,
    Int,
    Workload,
    attend,
    cdiv,
    ct,
    empties,
    empty,
    softmax_reference,
    table,
)


@ct.kernel
def decode(q, k, v, out, scale, TM: Int, TN: Int, D: Int) -> None:
    """At most TM queries for each head attend to all of its keys."""
    head, length = ct.bid(0), k.shape[1]
    query = ct.load(q, (head, 0, 0), (1, TM, D), padding_mode=ZERO).reshape((TM, D))
    scale = scale * LOG2_E
    state = start_softmax(TM, D)
    whole = length // TN
    for j in range(whole):
        state = attend(query, k, v, state, head, j, scale, None, TN, D)
    if whole * TN < length:
        cols = whole * TN + ct.arange(TN, dtype=ct.int32)[None, :]
        state = attend(query, k, v, state, head, whole, scale, cols < length, TN, D)
    _, total, acc = state
    ct.store(out, (head, 0, 0), (acc * (1.0 / total)).astype(out.dtype).reshape((1, TM, D)))


def decode_reference(q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float) -> np.ndarray:
    return softmax_reference(q @ k.transpose(0, 2, 1) * scale) @ v


def decode_workload(heads: int = 4, length: int = 592) -> Workload:
    queries, keys = (heads, 16, 128), (heads, length, 128)
    inputs, out, flops = empties(queries, keys, keys), empty(*queries), 4 * 16 * math.prod(keys)
    return Workload(
        decode, inputs, out, (16, 128, 128), (heads,), decode_reference, (128**-0.5,), flops
    )


@ct.kernel
def latent_decode(
    q, cache, pages, lengths, out, lse, scale, HEADS: Int, PAGE: Int, D: Int, ROTARY: Int
) -> None:
    """All heads share a paged cache. A key is D + ROTARY features, and its first D are the value.

    A block takes one part of a sequence's pages, and stores the base-2 log of its sum of weights,
    by which a later kernel can merge the parts.
    """
    sequence, part = ct.bid(0), ct.bid(1)
    query = ct.load(q, (sequence, 0, 0), (1, HEADS, D)).reshape((HEADS, D))
    rotary = ct.load(q, (sequence, 0, D // ROTARY), (1, HEADS, ROTARY)).reshape((HEADS, ROTARY))
    length, scale = ct.load(lengths, (sequence,), ()), scale * LOG2_E
    count = ct.cdiv(length, PAGE)
    share = ct.cdiv(count, ct.num_blocks(1))
    state = start_softmax(HEADS, D)
    for j in range(part * share, min(part * share + share, count)):
        page = ct.load(pages, (sequence, j), ())
        latent = ct.load(cache, (page, 0, 0), (1, PAGE, D)).reshape((PAGE, D))
        keys = ct.load(cache, (page, 0, D // ROTARY), (1, PAGE, ROTARY)).reshape((PAGE, ROTARY))
        scores = ct.mma(query, ct.transpose(latent), ct.zeros((HEADS, PAGE), ct.float32))
        scores = ct.mma(rotary, ct.transpose(keys), scores)
        visible = j * PAGE + ct.arange(PAGE, dtype=ct.int32)[None, :] < length
        state = fold(state, ct.where(visible, scores, -math.inf), latent, scale)
    peak, total, acc = state
    result = (acc * (1.0 / total)).astype(out.dtype)
    ct.store(out, (sequence, part, 0, 0), result.reshape((1, 1, HEADS, D)))
    ct.store(lse, (sequence, part, 0), (peak + ct.log2(total)).reshape((1, 1, HEADS)))


def latent_workload(lengths: tuple[int, ...] = (530, 200), parts: int = 2) -> Workload:
    heads, page, d, rotary = tiles = 16, 64, 512, 64
    batch, counts = len(lengths), [cdiv(length, page) for length in lengths]
    pages = np.zeros((batch, max(counts)), int)
    used = np.arange(max(counts)) < np.array(counts)[:, None]
    pages[used] = np.random.default_rng(1).permutation(sum(counts))

    def reference(q, cache, pages, lengths, scale):
        out, lse = np.empty((batch, parts, heads, d)), np.empty((batch, parts, heads))
        for i, part in np.ndindex(batch, parts):
            share = cdiv(counts[i], parts) * page
            keys = np.vstack(cache[pages[i]])[: lengths[i]][part * share :][:share]
            scores = q[i] @ keys.T * scale
            out[i, part] = softmax_reference(scores) @ keys[:, :d]
            lse[i, part] = np.log2(np.exp(scores).sum(axis=1))
        return out, lse

    arrays = empties((batch, heads, d + rotary), (sum(counts), page, d + rotary))
    inputs, flops = (
        (*arrays, table(pages), table(lengths)),
        2 * heads * sum(lengths) * (2 * d + rotary),
    )
    out = empty(batch, parts, heads, d), empty(batch, parts, heads, dtype=np.float32)
    return Workload(
        latent_decode, inputs, out, tiles, (batch, parts), reference, ((d + rotary) ** -0.5,), flops
    )
