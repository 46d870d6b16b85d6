"""Matrix multiplication on tensor cores.

The kernel says only which tiles to multiply: the compiler picks the warps, the instructions and the
pipeline that loads the next tiles during the current product.
"""

import numpy as np

import tilec as ct

# The sizes are m, n and k. A problem that fills a GPU would take the simulator hours.
ON_GPU, ON_CPU = (4096, 4096, 4096), (200, 176, 272)
BAND = 16  # Rows of tiles that are worked on together.


def banded_tile(number, rows, cols):
    """The tile with this number, counting down the columns of each band.

    Blocks that run together then read the same few rows of A and columns of B, which stay in L2.
    """
    top = number // (BAND * cols) * BAND
    height, within = min(rows - top, BAND), number - top * cols
    return top + within % height, within // height


@ct.kernel
def matmul(a, b, out, TM: ct.Constant[int], TN: ct.Constant[int], TK: ct.Constant[int]):
    i, j = banded_tile(ct.bid(0), ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN))
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        # Past the end of an array a tile holds zeros, which add nothing.
        left = ct.load(a, (i, k), (TM, TK))
        right = ct.load(b, (k, j), (TK, TN))
        acc = ct.mma(left, right, acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


def configure(a, b, out, tm=128, tn=256, tk=64):
    """The grid and the arguments of a launch."""
    # One block for each tile of the result. No size has to be a multiple of the tile's.
    return (ct.cdiv(out.shape[0], tm) * ct.cdiv(out.shape[1], tn),), (a, b, out, tm, tn, tk)


def main(m, n, k):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((m, k), np.float32).astype(np.float16)
    b = rng.standard_normal((k, n), np.float32).astype(np.float16)
    out = np.full((m, n), np.nan, np.float16)

    grid, args = configure(a, b, out)
    ct.launch(None, grid, matmul, args)

    expected = a.astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_allclose(out, expected, rtol=1e-2, atol=1e-2)
    print(f"matmul {m}x{n}x{k}: matches NumPy, on {ct.current_device().name}")
    if ct.current_device().name == "cuda":
        seconds = ct.benchmark(None, grid, matmul, args)
        print(f"  {seconds * 1e6:.1f} us, {2 * m * n * k / seconds / 1e12:.1f} TFLOP/s")


if __name__ == "__main__":
    main(*(ON_GPU if ct.current_device().name == "cuda" else ON_CPU))
