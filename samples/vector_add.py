"""Vector addition: the smallest complete kernel."""

import numpy as np

import tilec as ct

# The sizes are lengths. A problem that fills a GPU would take the simulator hours.
ON_GPU, ON_CPU = (50_000_000,), (10_000,)


@ct.kernel
def vector_add(x, y, out, TILE: ct.Constant[int]):
    # Each block of the grid owns one tile. The part of the last tile that hangs over the end of
    # the arrays loads as zeros and is not stored.
    i = ct.bid(0)
    total = ct.load(x, (i,), (TILE,)) + ct.load(y, (i,), (TILE,))
    ct.store(out, (i,), total)


def configure(x, y, out, tile=1024):
    """The grid and the arguments of a launch."""
    return (ct.cdiv(len(x), tile),), (x, y, out, tile)


def main(n):
    x, y = np.random.default_rng(0).standard_normal((2, n), np.float32)
    out = np.full(n, np.nan, np.float32)  # An element that the kernel leaves out fails the check.

    grid, args = configure(x, y, out)
    ct.launch(None, grid, vector_add, args)

    np.testing.assert_array_equal(out, x + y)
    print(f"vector add of {n} elements: matches NumPy, on {ct.current_device().name}")
    if ct.current_device().name == "cuda":
        seconds = ct.benchmark(None, grid, vector_add, args)
        print(f"  {seconds * 1e6:.1f} us, {3 * out.nbytes / seconds / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main(*(ON_GPU if ct.current_device().name == "cuda" else ON_CPU))
