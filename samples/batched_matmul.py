"""Batched matrix multiplication: a third axis of the grid picks the matrix.

A tile has as many axes as its array. Dropping a unit axis is free, as it folds into the load.
"""

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct


@ct.kernel
def matmul(a, b, out, TM: ct.Constant[int], TN: ct.Constant[int], TK: ct.Constant[int]):
    i, j, batch = ct.bid(0), ct.bid(1), ct.bid(2)
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[2], TK)):
        left = ct.load(a, (batch, i, k), (1, TM, TK), padding_mode=ct.PaddingMode.ZERO)
        right = ct.load(b, (batch, k, j), (1, TK, TN), padding_mode=ct.PaddingMode.ZERO)
        acc = ct.mma(left.reshape((TM, TK)), right.reshape((TK, TN)), acc)
    ct.store(out, (batch, i, j), acc.astype(out.dtype).reshape((1, TM, TN)))


def main():
    batch, m, n, k = size(gpu=(32, 1024, 1024, 1024), cpu=(3, 136, 96, 144))
    tm, tn, tk = 128, 128, 64
    a, b, out = noise(batch, m, k), noise(batch, k, n), blank(batch, m, n)

    grid, args = (ct.cdiv(m, tm), ct.cdiv(n, tn), batch), (a, b, out, tm, tn, tk)
    ct.launch(None, grid, matmul, args)

    expected = a.astype(np.float32) @ b.astype(np.float32)
    check(f"{batch} matmuls of {m}x{n}x{k}", out, expected, tolerance=1e-2)
    print_rate(grid, matmul, args, flops=2 * batch * m * n * k)


if __name__ == "__main__":
    main()
