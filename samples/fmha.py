"""Fused multi-head attention, plain and causal.

Each block takes a tile of queries through the keys, and keeps a running maximum and sum for each
row, so that the softmax needs only one pass.
"""

import math

import numpy as np

import tilec as ct

# The sizes are heads, their length and their features.
# A problem that fills a GPU would take the simulator hours.
ON_GPU, ON_CPU = (32, 2048, 128), (2, 200, 64)
Int = ct.Constant[int]
LOG2_E = math.log2(math.e)


def rows_of(x, head, i, ROWS: Int, D: Int):
    return ct.load(x, (head, i, 0), (1, ROWS, D))[0]


@ct.kernel
def attention(q, k, v, out, scale, CAUSAL: ct.Constant[bool], TM: Int, TN: Int, D: Int):
    """The arrays are (heads, length, D), and the scale is positive."""
    i, head = ct.num_blocks(0) - 1 - ct.bid(0), ct.bid(1)  # The slowest tiles start first.
    query, rate, length = rows_of(q, head, i, TM, D), scale * LOG2_E, k.shape[1]
    rows = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]

    peak, total = ct.full((TM, 1), -math.inf, ct.float32), ct.zeros((TM, 1), ct.float32)
    acc = ct.zeros((TM, D), ct.float32)
    for j in range(ct.cdiv(min((i + 1) * TM, length) if CAUSAL else length, TN)):
        keys = ct.transpose(rows_of(k, head, j, TN, D))
        scores = ct.mma(query, keys, ct.zeros((TM, TN), ct.float32))
        # The compiler splits the loop where this starts to hide keys, so earlier trips skip it.
        cols = j * TN + ct.arange(TN, dtype=ct.int32)[None, :]
        visible = (cols < length) & (cols <= rows) if CAUSAL else cols < length
        scores = ct.where(visible, scores, -math.inf)

        # When a row's maximum rises, all that was summed so far shrinks by the same factor.
        higher = ct.maximum(peak, ct.max(scores, axis=1, keepdims=True) * rate)
        weights = ct.exp2(scores * rate - higher, flush_to_zero=True)
        decay = ct.exp2(peak - higher, flush_to_zero=True)
        peak, total = higher, total * decay + ct.sum(weights, axis=1, keepdims=True)
        acc = ct.mma(weights.astype(v.dtype), rows_of(v, head, j, TN, D), acc * decay)
    ct.store(out, (head, i, 0), (acc * (1 / total)).astype(out.dtype)[None])


def reference(q, k, v, causal):
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores[..., ~np.tri(q.shape[-2], dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ v / weights.sum(axis=-1, keepdims=True)


def configure(q, k, v, out, causal, tm=128, tn=64):
    """The grid and the arguments of a launch."""
    heads, length, d = q.shape
    return (ct.cdiv(length, tm), heads), (q, k, v, out, d**-0.5, causal, tm, tn, d)


def run(heads, length, d, causal):
    shape = 3, heads, length, d
    q, k, v = np.random.default_rng(0).standard_normal(shape, np.float32).astype(np.float16)
    out = np.full_like(q, np.nan)

    grid, args = configure(q, k, v, out, causal)
    ct.launch(None, grid, attention, args)

    np.testing.assert_allclose(out, reference(q, k, v, causal), rtol=3e-3, atol=3e-3)
    title = f"{'causal' if causal else 'full'} attention, {heads} heads of {length}x{d}"
    flops = (2 if causal else 4) * heads * length**2 * d
    print(f"{title}: matches NumPy, on {ct.current_device().name}")
    if ct.current_device().name == "cuda":
        seconds = ct.benchmark(None, grid, attention, args)
        print(f"  {seconds * 1e6:.1f} us, {flops / seconds / 1e12:.1f} TFLOP/s")


def main(heads, length, d):
    run(heads, length, d, causal=False)
    run(heads, length, d, causal=True)


if __name__ == "__main__":
    main(*(ON_GPU if ct.current_device().name == "cuda" else ON_CPU))
