"""Layer normalisation: reductions over a row that is read from memory only once."""

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct


@ct.kernel
def norm(x, gain, bias, out, epsilon, WIDTH: ct.Constant[int]):
    row, n = ct.bid(0), x.shape[1]
    values = ct.load(x, (row, 0), (1, WIDTH), padding_mode=ct.PaddingMode.ZERO).astype(ct.float32)
    inside = ct.arange(WIDTH, dtype=ct.int32) < n
    centred = ct.where(inside, values - ct.sum(values) / n, 0.0)
    normal = centred * ct.rsqrt(ct.sum(centred * centred) / n + epsilon)
    result = normal * ct.load(gain, (0,), (WIDTH,)) + ct.load(bias, (0,), (WIDTH,))
    ct.store(out, (row, 0), result.astype(out.dtype))


def main():
    rows, n = size(gpu=(16384, 4096), cpu=(12, 1000))
    x, gain, bias, out, epsilon = noise(rows, n), noise(n), noise(n), blank(rows, n), 1e-5

    # The tile covers a whole row, which then stays in registers.
    grid, args = (rows,), (x, gain, bias, out, epsilon, 1 << (n - 1).bit_length())
    ct.launch(None, grid, norm, args)

    wide = x.astype(np.float32)
    normal = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + epsilon)
    check(f"layer norm of {rows}x{n}", out, normal * gain + bias, tolerance=2e-3)
    print_rate(grid, norm, args, bytes_moved=2 * x.nbytes)


if __name__ == "__main__":
    main()
