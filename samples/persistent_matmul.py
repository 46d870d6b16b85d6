"""Persistent matrix multiplication: a few long-lived blocks share out all the output tiles.

A block that moves on to another tile pays no start-up cost, and can load that tile's operands
while it stores the last one's result.
"""

import numpy as np

import tilec as ct

# The sizes are m, n and k. A problem that fills a GPU would take the simulator hours.
ON_GPU, ON_CPU = (4096, 4096, 4096), (328, 176, 144)
BAND = 16  # Rows of tiles that are worked on together.


@ct.kernel
def persistent_matmul(a, b, out, TM: ct.Constant[int], TN: ct.Constant[int], TK: ct.Constant[int]):
    rows, cols = ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN)
    for number in range(ct.bid(0), rows * cols, ct.num_blocks(0)):
        # Count down the columns of a band, so that the tiles in use share operands in L2.
        top = number // (BAND * cols) * BAND
        height, within = min(rows - top, BAND), number - top * cols
        i, j = top + within % height, within // height

        acc = ct.zeros((TM, TN), ct.float32)
        for k in range(ct.cdiv(a.shape[1], TK)):
            left = ct.load(a, (i, k), (TM, TK))
            right = ct.load(b, (k, j), (TK, TN))
            acc = ct.mma(left, right, acc)
        ct.store(out, (i, j), acc.astype(out.dtype))


def configure(a, b, out, multiprocessors, tm=128, tn=256, tk=64):
    """The grid and the arguments of a launch."""
    return (multiprocessors,), (a, b, out, tm, tn, tk)


def main(m, n, k):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((m, k), np.float32).astype(np.float16)
    b = rng.standard_normal((k, n), np.float32).astype(np.float16)
    out = np.full((m, n), np.nan, np.float16)

    grid, args = configure(a, b, out, ct.current_device().multiprocessors)
    ct.launch(None, grid, persistent_matmul, args)

    expected = a.astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_allclose(out, expected, rtol=1e-2, atol=1e-2)
    print(f"persistent matmul {m}x{n}x{k}: matches NumPy, on {ct.current_device().name}")
    if ct.current_device().name == "cuda":
        seconds = ct.benchmark(None, grid, persistent_matmul, args)
        print(f"  {seconds * 1e6:.1f} us, {2 * m * n * k / seconds / 1e12:.1f} TFLOP/s")


if __name__ == "__main__":
    main(*(ON_GPU if ct.current_device().name == "cuda" else ON_CPU))
