"""Batched matrix multiplication: a third axis of the grid picks the matrix.

A tile has as many axes as its array. Dropping a unit axis is free, as it folds into the load.
"""

import numpy as np

import tilec as ct

# The sizes are the batch, m, n and k. A problem that fills a GPU would take the simulator hours.
ON_GPU, ON_CPU = (32, 1024, 1024, 1024), (3, 136, 96, 144)


@ct.kernel
def matmul(a, b, out, TM: ct.Constant[int], TN: ct.Constant[int], TK: ct.Constant[int]):
    i, j, batch = ct.bid(0), ct.bid(1), ct.bid(2)
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[2], TK)):
        left = ct.load(a, (batch, i, k), (1, TM, TK))
        right = ct.load(b, (batch, k, j), (1, TK, TN))
        acc = ct.mma(left.reshape((TM, TK)), right.reshape((TK, TN)), acc)
    ct.store(out, (batch, i, j), acc.astype(out.dtype).reshape((1, TM, TN)))


def configure(a, b, out, tm=128, tn=128, tk=64):
    """The grid and the arguments of a launch."""
    batch, m, n = out.shape
    return (ct.cdiv(m, tm), ct.cdiv(n, tn), batch), (a, b, out, tm, tn, tk)


def main(batch, m, n, k):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((batch, m, k), np.float32).astype(np.float16)
    b = rng.standard_normal((batch, k, n), np.float32).astype(np.float16)
    out = np.full((batch, m, n), np.nan, np.float16)

    grid, args = configure(a, b, out)
    ct.launch(None, grid, matmul, args)

    expected = a.astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_allclose(out, expected, rtol=1e-2, atol=1e-2)
    print(f"{batch} matmuls of {m}x{n}x{k}: matches NumPy, on {ct.current_device().name}")
    if ct.current_device().name == "cuda":
        seconds = ct.benchmark(None, grid, matmul, args)
        print(f"  {seconds * 1e6:.1f} us, {2 * out.size * k / seconds / 1e12:.1f} TFLOP/s")


if __name__ == "__main__":
    main(*(ON_GPU if ct.current_device().name == "cuda" else ON_CPU))
