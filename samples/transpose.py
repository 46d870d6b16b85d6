"""Matrix transposition.

Both the load and the store touch whole rows of memory. The compiler turns the tile round between
them, through shared memory.
"""

from harness import blank, check, noise, print_rate, size

import tilec as ct


@ct.kernel
def transpose(x, out, TILE: ct.Constant[int]):
    i, j = ct.bid(0), ct.bid(1)
    ct.store(out, (j, i), ct.transpose(ct.load(x, (i, j), (TILE, TILE))))


def main():
    (m, n), tile = size(gpu=(8192, 8192), cpu=(200, 136)), 64
    x, out = noise(m, n), blank(n, m)

    grid, args = (ct.cdiv(m, tile), ct.cdiv(n, tile)), (x, out, tile)
    ct.launch(None, grid, transpose, args)

    check(f"transpose of {m}x{n}", out, x.T, tolerance=0)
    print_rate(grid, transpose, args, bytes_moved=2 * x.nbytes)


if __name__ == "__main__":
    main()
