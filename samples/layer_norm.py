"""Layer normalisation: reductions over a row that is read from memory only once."""

import numpy as np

import tilec as ct

# The sizes are rows and columns. A problem that fills a GPU would take the simulator hours.
ON_GPU, ON_CPU = (16384, 4096), (12, 1000)
EPSILON = 1e-5


@ct.kernel
def norm(x, gain, bias, out, epsilon, WIDTH: ct.Constant[int]):
    row, n = ct.bid(0), x.shape[1]
    values = ct.load(x, (row, 0), (1, WIDTH)).astype(ct.float32)
    # The zeros past the row's end add nothing to the mean, but must be kept out of the variance.
    inside = ct.arange(WIDTH, dtype=ct.int32) < n
    centred = ct.where(inside, values - ct.sum(values) / n, 0.0)
    normal = centred * ct.rsqrt(ct.sum(centred * centred) / n + epsilon)
    result = normal * ct.load(gain, (0,), (WIDTH,)) + ct.load(bias, (0,), (WIDTH,))
    ct.store(out, (row, 0), result.astype(out.dtype))


def configure(x, gain, bias, out):
    """The grid and the arguments of a launch."""
    width = 1 << (x.shape[1] - 1).bit_length()  # A whole row, which then stays in registers.
    return (len(x),), (x, gain, bias, out, EPSILON, width)


def main(rows, n):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, n), np.float32).astype(np.float16)
    gain, bias = rng.standard_normal((2, n), np.float32).astype(np.float16)
    out = np.full((rows, n), np.nan, np.float16)

    grid, args = configure(x, gain, bias, out)
    ct.launch(None, grid, norm, args)

    wide = x.astype(np.float32)
    normal = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + EPSILON)
    np.testing.assert_allclose(out, normal * gain + bias, rtol=2e-3, atol=2e-3)
    print(f"layer norm of {rows}x{n}: matches NumPy, on {ct.current_device().name}")
    if ct.current_device().name == "cuda":
        seconds = ct.benchmark(None, grid, norm, args)
        print(f"  {seconds * 1e6:.1f} us, {2 * x.nbytes / seconds / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main(*(ON_GPU if ct.current_device().name == "cuda" else ON_CPU))
