"""Batched matrix multiplication, with the same kernel as for one matrix.

A kernel is compiled for the ranks of its arrays, so one source serves any number of batch axes.
"""

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct
from tilec.ops.kernels.matmul import matmul


def main():
    batch, m, n, k = size(gpu=(32, 1024, 1024, 1024), cpu=(3, 136, 96, 144))
    tm, tn, tk = 128, 128, 64
    a, b, out = noise(batch, m, k), noise(batch, k, n), blank(batch, m, n)

    grid, persistent = (batch * ct.cdiv(m, tm) * ct.cdiv(n, tn),), False
    args = a, b, out, (tm, tn, tk), ct.float16, persistent
    ct.launch(None, grid, matmul, args)

    expected = a.astype(np.float32) @ b.astype(np.float32)
    check(f"{batch} matmuls of {m}x{n}x{k}", out, expected, tolerance=1e-2)
    print_rate(grid, matmul, args, flops=2 * batch * m * n * k)


if __name__ == "__main__":
    main()
