"""Layer normalisation: reductions over a row that is read from memory only once.

The kernel is that of `tilec.ops.layer_norm` and `tilec.ops.rms_norm`.
"""

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct
from tilec.ops.kernels.norm import norm


def main():
    rows, n = size(gpu=(16384, 4096), cpu=(12, 1000))
    x, gain, bias, out, epsilon = noise(rows, n), noise(n), noise(n), blank(rows, n), 1e-5

    # A tile's sides are powers of two. This one covers a whole row, which then stays in registers.
    tile, centre = (1, 1 << (n - 1).bit_length()), True
    grid, args = (rows,), (x, gain, bias, out, epsilon, centre, tile)
    ct.launch(None, grid, norm, args)

    wide = x.astype(np.float32)
    normal = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + epsilon)
    check(f"layer norm of {rows}x{n}", out, normal * gain + bias, tolerance=2e-3)
    print_rate(grid, norm, args, bytes_moved=2 * x.nbytes)


if __name__ == "__main__":
    main()
