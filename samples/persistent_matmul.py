"""Persistent matrix multiplication: a few long-lived blocks share out all the output tiles.

A block that moves on to another tile pays no start-up cost, and can load that tile's operands
while it stores the last one's result.
"""

import numpy as np
from harness import blank, check, noise, print_rate, size
from matmul import banded_tile

import tilec as ct


@ct.kernel
def persistent_matmul(a, b, out, TM: ct.Constant[int], TN: ct.Constant[int], TK: ct.Constant[int]):
    rows, cols = ct.cdiv(out.shape[0], TM), ct.cdiv(out.shape[1], TN)
    for number in range(ct.bid(0), rows * cols, ct.num_blocks(0)):
        i, j = banded_tile(number, rows, cols)
        acc = ct.zeros((TM, TN), ct.float32)
        for k in range(ct.cdiv(a.shape[1], TK)):
            left = ct.load(a, (i, k), (TM, TK), padding_mode=ct.PaddingMode.ZERO)
            right = ct.load(b, (k, j), (TK, TN), padding_mode=ct.PaddingMode.ZERO)
            acc = ct.mma(left, right, acc)
        ct.store(out, (i, j), acc.astype(out.dtype))


def main():
    m, n, k = size(gpu=(4096, 4096, 4096), cpu=(328, 176, 144))
    a, b, out = noise(m, k), noise(k, n), blank(m, n)

    grid, args = (ct.current_device().multiprocessors,), (a, b, out, 128, 128, 64)
    ct.launch(None, grid, persistent_matmul, args)

    expected = a.astype(np.float32) @ b.astype(np.float32)
    check(f"persistent matmul {m}x{n}x{k}", out, expected, tolerance=1e-2)
    print_rate(grid, persistent_matmul, args, flops=2 * m * n * k)


if __name__ == "__main__":
    main()
