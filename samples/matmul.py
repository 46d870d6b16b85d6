"""Matrix multiplication on tensor cores.

The kernel says only which tiles to multiply. The compiler picks the warps, the instructions and
the pipeline that loads the next tiles during the current product.
"""

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct

BAND = 8  # Rows of output tiles that are worked on together.


def banded_tile(number, rows, cols):
    """The tile with this number, counting down each band's columns.

    Blocks that run together then read the same few rows of A and columns of B, which stay in L2.
    """
    top = number // (BAND * cols) * BAND
    height = min(rows - top, BAND)
    within = number - top * cols
    return top + within % height, within // height


def product_tile(a, b, i, j, TM, TN, TK):
    """Tile (i, j) of a @ b, summed in float32."""
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        acc = ct.mma(ct.load(a, (i, k), (TM, TK)), ct.load(b, (k, j), (TK, TN)), acc)
    return acc


@ct.kernel
def matmul(a, b, out, TM: ct.Constant[int], TN: ct.Constant[int], TK: ct.Constant[int]):
    i, j = banded_tile(ct.bid(0), ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN))
    ct.store(out, (i, j), product_tile(a, b, i, j, TM, TN, TK).astype(out.dtype))


def main():
    m, n, k = size(gpu=(4096, 4096, 4096), cpu=(200, 176, 272))
    tm, tn, tk = 128, 128, 64
    a, b, out = noise(m, k), noise(k, n), blank(m, n)

    grid, args = (ct.cdiv(m, tm) * ct.cdiv(n, tn),), (a, b, out, tm, tn, tk)
    ct.launch(None, grid, matmul, args)

    check(f"matmul {m}x{n}x{k}", out, a.astype(np.float32) @ b.astype(np.float32), tolerance=1e-2)
    print_rate(grid, matmul, args, flops=2 * m * n * k)


if __name__ == "__main__":
    main()
