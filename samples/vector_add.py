"""Vector addition: the smallest complete kernel."""

import numpy as np
from harness import blank, check, noise, print_rate, size

import tilec as ct


@ct.kernel
def vector_add(x, y, out, TILE: ct.Constant[int]):
    # Each block of the grid owns one tile. The part of the last tile that hangs over the end of
    # the arrays loads as zeros and is not stored.
    i = ct.bid(0)
    total = ct.load(x, (i,), (TILE,)) + ct.load(y, (i,), (TILE,))
    ct.store(out, (i,), total)


def main():
    n, tile = size(gpu=50_000_000, cpu=10_000), 1024
    x, y = noise(n, dtype=np.float32), noise(n, dtype=np.float32)
    out = blank(n, dtype=np.float32)

    grid, args = (ct.cdiv(n, tile),), (x, y, out, tile)
    ct.launch(None, grid, vector_add, args)

    check(f"vector add of {n} elements", out, x + y, tolerance=0)
    print_rate(grid, vector_add, args, bytes_moved=3 * out.nbytes)


if __name__ == "__main__":
    main()
