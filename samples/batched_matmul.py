"""Batched matrix multiplication: a three-dimensional grid, and tiles with a unit axis."""

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct


@ct.kernel
def batched_matmul(a, b, out, TM: ct.Constant[int], TN: ct.Constant[int], TK: ct.Constant[int]):
    i, j, batch = ct.bid(0), ct.bid(1), ct.bid(2)
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[2], TK)):
        # Dropping the unit axis is free: the compiler folds it into the load.
        left = ct.load(a, (batch, i, k), (1, TM, TK)).reshape((TM, TK))
        right = ct.load(b, (batch, k, j), (1, TK, TN)).reshape((TK, TN))
        acc = ct.mma(left, right, acc)
    ct.store(out, (batch, i, j), acc.astype(out.dtype).reshape((1, TM, TN)))


def main():
    batch, m, n, k = size(gpu=(32, 1024, 1024, 1024), cpu=(3, 136, 96, 144))
    tm, tn, tk = 128, 128, 64
    a, b, out = noise(batch, m, k), noise(batch, k, n), blank(batch, m, n)

    grid, args = (ct.cdiv(m, tm), ct.cdiv(n, tn), batch), (a, b, out, tm, tn, tk)
    ct.launch(None, grid, batched_matmul, args)

    expected = a.astype(np.float32) @ b.astype(np.float32)
    check(f"{batch} matmuls of {m}x{n}x{k}", out, expected, tolerance=1e-2)
    print_rate(grid, batched_matmul, args, flops=2 * batch * m * n * k)


if __name__ == "__main__":
    main()
