"""Layer normalisation: reductions over a row that is read from memory only once."""

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct


@ct.kernel
def layer_norm(x, gain, bias, out, epsilon, WIDTH: ct.Constant[int]):
    """WIDTH is a power of two that covers a row."""
    row, n = ct.bid(0), x.shape[1]
    values = ct.load(x, (row, 0), (1, WIDTH)).astype(ct.float32)
    mean = ct.sum(values, axis=1, keepdims=True) / n
    # The zeros past the row's end did not disturb the mean, but would disturb the variance.
    centred = ct.where(ct.arange(WIDTH, dtype=ct.int32) < n, values - mean, 0.0)
    variance = ct.sum(centred * centred, axis=1, keepdims=True) / n
    scale = ct.load(gain, (0,), (WIDTH,)).astype(ct.float32)
    shift = ct.load(bias, (0,), (WIDTH,)).astype(ct.float32)
    ct.store(
        out, (row, 0), (centred * ct.rsqrt(variance + epsilon) * scale + shift).astype(out.dtype)
    )


def main():
    rows, n = size(gpu=(16384, 4096), cpu=(12, 1000))
    x, gain, bias, out, epsilon = noise(rows, n), noise(n), noise(n), blank(rows, n), 1e-5

    grid, args = (rows,), (x, gain, bias, out, epsilon, 1 << (n - 1).bit_length())
    ct.launch(None, grid, layer_norm, args)

    wide = x.astype(np.float32)
    normal = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + epsilon)
    check(f"layer norm of {rows}x{n}", out, normal * gain + bias, tolerance=2e-3)
    print_rate(grid, layer_norm, args, bytes_moved=2 * x.nbytes)


if __name__ == "__main__":
    main()
