"""Decoding: each sequence's newest token attends to a cache that is kept in pages.

A table lists the pages of each sequence, which may lie anywhere in the cache. The few heads of
queries that share a head of keys are the rows of one tile, so each page is read once.
"""

import math

import numpy as np

import tilec as ct

# The sizes are sequences, the pages of each, key heads, and features.
# A problem that fills a GPU would take the simulator hours.
ON_GPU, ON_CPU = (64, 32, 8, 128), (2, 3, 2, 64)
Int = ct.Constant[int]
LOG2_E = math.log2(math.e)


@ct.kernel
def decode(q, k, v, table, lengths, out, scale, GROUP: Int, PAGE: Int, D: Int):
    """`q` is (sequences, key heads, GROUP, D), and `k` and `v` are (pages, key heads, PAGE, D).

    The scale and every length are positive.
    """
    head, sequence = ct.bid(0), ct.bid(1)
    query = ct.load(q, (sequence, head, 0, 0), (1, 1, GROUP, D))[0, 0]
    length, rate = ct.load(lengths, sequence, ()), scale * LOG2_E

    peak, total = ct.full((GROUP, 1), -math.inf, ct.float32), ct.zeros((GROUP, 1), ct.float32)
    acc = ct.zeros((GROUP, D), ct.float32)
    for j in range(ct.cdiv(length, PAGE)):
        page, left = ct.load(table, (sequence, j), ()), length - j * PAGE
        keys = ct.load(k, (page, head, 0, 0), (1, 1, PAGE, D))[0, 0]
        scores = ct.mma(query, ct.transpose(keys), ct.zeros((GROUP, PAGE), ct.float32))
        scores = ct.where(ct.arange(PAGE, dtype=ct.int32) < left, scores, -math.inf)

        # When a row's maximum rises, all that was summed so far shrinks by the same factor.
        higher = ct.maximum(peak, ct.max(scores, axis=1, keepdims=True) * rate)
        weights = ct.exp2(scores * rate - higher, flush_to_zero=True)
        decay = ct.exp2(peak - higher, flush_to_zero=True)
        peak, total = higher, total * decay + ct.sum(weights, axis=1, keepdims=True)

        # The rest of the last page may hold anything, and 0 * NaN is NaN. Past a slice lie zeros.
        values = ct.load(v.slice(2, 0, left), (page, head, 0, 0), (1, 1, PAGE, D))[0, 0]
        acc = ct.mma(weights.astype(v.dtype), values, acc * decay)
    ct.store(out, (sequence, head, 0, 0), (acc * (1 / total)).astype(out.dtype)[None, None])


def reference(q, k, v, pages, length):
    """For one sequence."""
    k, v = (np.concatenate(x[pages], axis=1)[:, :length].astype(np.float32) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ v / weights.sum(axis=-1, keepdims=True)


def configure(q, k, v, table, lengths, out):
    """The grid and the arguments of a launch."""
    sequences, heads, group, d = q.shape
    return (heads, sequences), (q, k, v, table, lengths, out, d**-0.5, group, k.shape[2], d)


def main(sequences, pages, heads, d, group=4, page=64):
    rng = np.random.default_rng(0)
    q = rng.standard_normal((sequences, heads, group, d), np.float32).astype(np.float16)
    shape = 2, sequences * pages, heads, page, d
    k, v = rng.standard_normal(shape, np.float32).astype(np.float16)
    table = rng.permutation(len(k)).astype(np.int32).reshape(sequences, pages)
    lengths = pages * page - rng.integers(1, page, sequences, np.int32)
    for last, length in zip(table[:, -1], lengths, strict=True):
        k[last, :, length % page :] = v[last, :, length % page :] = np.nan
    out = np.full_like(q, np.nan)

    grid, args = configure(q, k, v, table, lengths, out)
    ct.launch(None, grid, decode, args)

    expected = [reference(q[i], k, v, table[i], lengths[i]) for i in range(sequences)]
    np.testing.assert_allclose(out, expected, rtol=3e-3, atol=3e-3, equal_nan=False)
    print(f"decoding {sequences} paged sequences: matches NumPy, on {ct.current_device().name}")
    if ct.current_device().name == "cuda":
        seconds = ct.benchmark(None, grid, decode, args)
        print(f"  {seconds * 1e6:.1f} us, {2 * k.nbytes / seconds / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main(*(ON_GPU if ct.current_device().name == "cuda" else ON_CPU))
