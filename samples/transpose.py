"""Matrix transposition.

Both the load and the store touch whole rows of memory. The compiler turns the tile round between
them, through shared memory.
"""

import numpy as np

import tilec as ct

# The sizes are rows and columns. A problem that fills a GPU would take the simulator hours.
ON_GPU, ON_CPU = (8192, 8192), (200, 136)


@ct.kernel
def transpose(x, out, TILE: ct.Constant[int]):
    i, j = ct.bid(0), ct.bid(1)
    ct.store(out, (j, i), ct.transpose(ct.load(x, (i, j), (TILE, TILE))))


def configure(x, out, tile=64):
    """The grid and the arguments of a launch."""
    return (ct.cdiv(x.shape[0], tile), ct.cdiv(x.shape[1], tile)), (x, out, tile)


def main(m, n):
    x = np.random.default_rng(0).standard_normal((m, n), np.float32).astype(np.float16)
    out = np.full((n, m), np.nan, np.float16)

    grid, args = configure(x, out)
    ct.launch(None, grid, transpose, args)

    np.testing.assert_array_equal(out, x.T)
    print(f"transpose of {m}x{n}: matches NumPy, on {ct.current_device().name}")
    if ct.current_device().name == "cuda":
        seconds = ct.benchmark(None, grid, transpose, args)
        print(f"  {seconds * 1e6:.1f} us, {2 * x.nbytes / seconds / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main(*(ON_GPU if ct.current_device().name == "cuda" else ON_CPU))
