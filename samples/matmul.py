"""Matrix multiplication on tensor cores.

The kernel is that of `tilec.ops.matmul`. It says only which tiles to multiply: the compiler picks
the warps, the instructions and the pipeline that loads the next tiles during the current product.
"""

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct
from tilec.ops.kernels.matmul import matmul


def main():
    m, n, k = size(gpu=(4096, 4096, 4096), cpu=(200, 176, 272))
    tm, tn, tk = 128, 128, 64
    a, b, out = noise(m, k), noise(k, n), blank(m, n)

    # One block for each tile of the result. No size has to be a multiple of the tile's.
    grid, persistent = (ct.cdiv(m, tm) * ct.cdiv(n, tn),), False
    args = a, b, out, (tm, tn, tk), ct.float16, persistent
    ct.launch(None, grid, matmul, args)

    check(f"matmul {m}x{n}x{k}", out, a.astype(np.float32) @ b.astype(np.float32), tolerance=1e-2)
    print_rate(grid, matmul, args, flops=2 * m * n * k)


if __name__ == "__main__":
    main()
