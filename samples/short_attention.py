"""Attention over short sequences, in tiles whose extents are not powers of two.

A vision transformer has, say, 197 tokens and heads of 80 features. One tile of just that shape
holds all the keys, so there is no loop and no mask. The compiler pads it, and keeps the padding
out of the maximum, the sum and the products.
"""

import math

import numpy as np

import tilec as ct

# The sizes are heads, their length and their features.
# A problem that fills a GPU would take the simulator hours.
ON_GPU, ON_CPU = (1024, 197, 80), (2, 37, 48)
Int = ct.Constant[int]
LOG2_E = math.log2(math.e)


# With no loop, only another block can hide the wait for the loads. How many fit depends on the GPU.
@ct.autotune([{"TM": 64}, {"TM": 128}])
@ct.kernel
def attention(q, k, v, out, scale, LENGTH: Int, D: Int, TM: Int):
    """The arrays are (heads, LENGTH, D), and the scale is positive."""
    i, head = ct.bid(0), ct.bid(1)
    query = ct.load(q, (head, i, 0), (1, TM, D))[0]
    keys = ct.load(k, (head, 0, 0), (1, LENGTH, D))[0]
    values = ct.load(v, (head, 0, 0), (1, LENGTH, D))[0]

    scores = ct.mma(query, ct.transpose(keys), ct.zeros((TM, LENGTH), ct.float32))
    rate = scale * LOG2_E
    peak = ct.max(scores, axis=1, keepdims=True) * rate
    weights = ct.exp2(scores * rate - peak, flush_to_zero=True)
    total = ct.sum(weights, axis=1, keepdims=True)
    acc = ct.mma(weights.astype(v.dtype), values, ct.zeros((TM, D), ct.float32))
    ct.store(out, (head, i, 0), (acc * (1 / total)).astype(out.dtype)[None])


def reference(q, k, v):
    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ v / weights.sum(axis=-1, keepdims=True)


def configure(q, k, v, out):
    """The grid, as a function of the configuration, and the arguments that are not tuned."""
    heads, length, d = q.shape
    args = q, k, v, out, d**-0.5, length, d
    return lambda config: (ct.cdiv(length, config["TM"]), heads), args


def main(heads, length, d):
    shape = 3, heads, length, d
    q, k, v = np.random.default_rng(0).standard_normal(shape, np.float32).astype(np.float16)
    out = np.full_like(q, np.nan)

    grid, args = configure(q, k, v, out)
    ct.launch(None, grid, attention, args)

    np.testing.assert_allclose(out, reference(q, k, v), rtol=3e-3, atol=3e-3)
    print(f"attention, {heads} heads of {length}x{d}: matches NumPy, on {ct.current_device().name}")
    if ct.current_device().name == "cuda":
        seconds = ct.benchmark(None, grid, attention, args)
        print(f"  {seconds * 1e6:.1f} us, {4 * q.size * length / seconds / 1e12:.1f} TFLOP/s")


if __name__ == "__main__":
    main(*(ON_GPU if ct.current_device().name == "cuda" else ON_CPU))
