"""Causal attention, with its tile sizes chosen by `autotune`.

The first launch searches. On a GPU the candidates are timed, and the result is kept on disk for the
next run. Without one, they are ranked by an estimate. The `fmha` sample explains the kernel.
"""

import math

import numpy as np

import tilec as ct

# The sizes are heads, their length and their features.
# A problem that fills a GPU would take the simulator hours.
ON_GPU, ON_CPU = (32, 2048, 128), (1, 136, 64)
Int = ct.Constant[int]
LOG2_E = math.log2(math.e)


def rows_of(x, head, i, ROWS: Int, D: Int):
    return ct.load(x, (head, i, 0), (1, ROWS, D))[0]


# There is a search for each size of `q`, counted in powers of two.
@ct.autotune([{"TM": 64, "TN": 64}, {"TM": 128, "TN": 64}, {"TM": 128, "TN": 128}], key="q")
@ct.kernel
def attention(q, k, v, out, scale, D: Int, TM: Int, TN: Int):
    """The arrays are (heads, length, D), all of one length, and the scale is positive."""
    i, head = ct.num_blocks(0) - 1 - ct.bid(0), ct.bid(1)  # The slowest tiles start first.
    query, rate, length = rows_of(q, head, i, TM, D), scale * LOG2_E, k.shape[1]
    rows = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]

    peak, total = ct.full((TM, 1), -math.inf, ct.float32), ct.zeros((TM, 1), ct.float32)
    acc = ct.zeros((TM, D), ct.float32)
    for j in range(ct.cdiv(min((i + 1) * TM, length), TN)):
        keys = ct.transpose(rows_of(k, head, j, TN, D))
        scores = ct.mma(query, keys, ct.zeros((TM, TN), ct.float32))
        cols = j * TN + ct.arange(TN, dtype=ct.int32)[None, :]
        scores = ct.where(cols <= rows, scores, -math.inf)

        higher = ct.maximum(peak, ct.max(scores, axis=1, keepdims=True) * rate)
        weights = ct.exp2(scores * rate - higher, flush_to_zero=True)
        decay = ct.exp2(peak - higher, flush_to_zero=True)
        peak, total = higher, total * decay + ct.sum(weights, axis=1, keepdims=True)
        acc = ct.mma(weights.astype(v.dtype), rows_of(v, head, j, TN, D), acc * decay)
    ct.store(out, (head, i, 0), (acc * (1 / total)).astype(out.dtype)[None])


def reference(q, k, v):
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    scores[..., ~np.tri(q.shape[-2], dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ v / weights.sum(axis=-1, keepdims=True)


def configure(q, k, v, out):
    """The grid, as a function of the configuration, and the arguments that are not tuned."""
    heads, length, d = q.shape
    return lambda config: (ct.cdiv(length, config["TM"]), heads), (q, k, v, out, d**-0.5, d)


def main(heads, length, d):
    shape = 3, heads, length, d
    q, k, v = np.random.default_rng(0).standard_normal(shape, np.float32).astype(np.float16)
    out = np.full_like(q, np.nan)

    grid, args = configure(q, k, v, out)
    ct.launch(None, grid, attention, args)

    np.testing.assert_allclose(out, reference(q, k, v), rtol=3e-3, atol=3e-3)
    print(attention.tune(None, grid, args))  # This recalls the search that the launch made.
    print(f"tuned causal attention: matches NumPy, on {ct.current_device().name}")
    if ct.current_device().name == "cuda":
        seconds = ct.benchmark(None, grid, attention, args)
        print(f"  {seconds * 1e6:.1f} us, {2 * q.size * length / seconds / 1e12:.1f} TFLOP/s")


if __name__ == "__main__":
    main(*(ON_GPU if ct.current_device().name == "cuda" else ON_CPU))
