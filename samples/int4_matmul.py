"""A matrix product with 4-bit weights, as in serving a quantised model.

With few rows, the time goes into reading the weights, and these are a quarter of the size. They are
unpacked in registers, on their way to the tensor cores.
"""

import numpy as np

import tilec as ct

# The sizes are m, n and k. A problem that fills a GPU would take the simulator hours.
ON_GPU, ON_CPU = (16, 28672, 4096), (10, 144, 384)
GROUP = 128  # The weights along k that share a scale.
Int = ct.Constant[int]


@ct.kernel
def int4_matmul(a, packed, scales, out, TM: Int, TN: Int, GROUP: Int):
    """`packed` is (k / 8, n), and `scales` is (k / GROUP, n).

    Each int32 holds eight weights along k, the first in its lowest bits, with 8 added to each.
    """
    i, j = ct.bid(0), ct.bid(1)
    shifts = 4 * ct.arange(8, dtype=ct.int32)[None, :, None]
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], GROUP)):
        words = ct.load(packed, (k, j), (GROUP // 8, TN))
        nibbles = ((words[:, None, :] >> shifts) & 15).reshape((GROUP, TN))
        weights = (nibbles - 8).astype(a.dtype) * ct.load(scales, (k, j), (1, TN))
        acc = ct.mma(ct.load(a, (i, k), (TM, GROUP)), weights, acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


def configure(a, packed, scales, out, tm=16, tn=128):
    """The grid and the arguments of a launch."""
    grid = ct.cdiv(out.shape[0], tm), ct.cdiv(out.shape[1], tn)
    return grid, (a, packed, scales, out, tm, tn, GROUP)


def main(m, n, k):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((m, k), np.float32).astype(np.float16)
    nibbles = rng.integers(0, 16, (k, n), np.int8)
    packed = sum(nibbles[i::8].astype(np.int32) << 4 * i for i in range(8))
    scales = rng.uniform(0.01, 0.1, (k // GROUP, n)).astype(np.float16)
    out = np.full((m, n), np.nan, np.float16)

    grid, args = configure(a, packed, scales, out)
    ct.launch(None, grid, int4_matmul, args)

    weights = (nibbles - 8) * scales.repeat(GROUP, axis=0)
    expected = a.astype(np.float32) @ weights.astype(np.float32)
    np.testing.assert_allclose(out, expected, rtol=1e-2, atol=1e-2)
    print(f"4-bit matmul {m}x{n}x{k}: matches NumPy, on {ct.current_device().name}")
    if ct.current_device().name == "cuda":
        seconds = ct.benchmark(None, grid, int4_matmul, args)
        print(f"  {seconds * 1e6:.1f} us, {packed.nbytes / seconds / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main(*(ON_GPU if ct.current_device().name == "cuda" else ON_CPU))
