"""Matrix multiplication on tensor cores.

The kernel says only which tiles to multiply: the compiler picks the warps, the instructions and the
pipeline that loads the next tiles during the current product.
"""

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct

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
        left = ct.load(a, (i, k), (TM, TK), padding_mode=ct.PaddingMode.ZERO)
        right = ct.load(b, (k, j), (TK, TN), padding_mode=ct.PaddingMode.ZERO)
        acc = ct.mma(left, right, acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


def main():
    m, n, k = size(gpu=(4096, 4096, 4096), cpu=(200, 176, 272))
    tm, tn, tk = 128, 128, 64
    a, b, out = noise(m, k), noise(k, n), blank(m, n)

    # One block for each tile of the result. No size has to be a multiple of the tile's.
    grid, args = (ct.cdiv(m, tm) * ct.cdiv(n, tn),), (a, b, out, tm, tn, tk)
    ct.launch(None, grid, matmul, args)

    check(f"matmul {m}x{n}x{k}", out, a.astype(np.float32) @ b.astype(np.float32), tolerance=1e-2)
    print_rate(grid, matmul, args, flops=2 * m * n * k)


if __name__ == "__main__":
    main()
