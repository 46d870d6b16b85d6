"""Where a tile lies in tensor memory: 128 lanes, each of 512 columns of 32 bits.

An address is `lane << 16 | column`. A row of the tile is a lane, and its words are columns. With
instructions of 128 rows, an accumulator of 256 x 64 lies as

                 columns 0-63    64-127
    lanes 0-127    rows 0-127    rows 128-255

An instruction of 64 rows uses only the first 16 lanes of each 32.
"""

from tilec.codegen.layout.atoms import Product
from tilec.codegen.layout.linear import Layout
from tilec.ir.bits import log2

LANE = 1 << 16
LANES_OF_ROWS = {64: (1, 2, 4, 8, 32, 64), 128: (1, 2, 4, 8, 16, 32, 64)}


def columns_of(shape: tuple[int, ...], itemsize: int, rows: int) -> int:
    """For instructions of so many rows."""
    return shape[-1] * itemsize // 4 * (shape[-2] // rows)


def tensor_layout(shape: tuple[int, ...], itemsize: int, rows: int) -> Layout:
    """From an element's number to the address of its word."""
    words = shape[-1] * itemsize // 4
    along = [(itemsize << i) // 4 for i in range(log2(shape[-1]))]
    further = [words << i for i in range(log2(shape[-2] // rows))]
    return Layout((*along, *(lane * LANE for lane in LANES_OF_ROWS[rows]), *further))


def scale_layout(rows: tuple[int, ...], depth: tuple[int, ...]) -> Layout:
    """For scales, given the bits of their rows and along K. Four in a row make a word, and the rows
    go down 32 lanes and then across. The other three quarters of the lanes hold copies.
    """
    places = {bit: LANE << i for i, bit in enumerate(rows[:5])}
    places |= {bit: 1 << i for i, bit in enumerate([*rows[5:], *depth[2:]])}
    return Layout(tuple(places.get(1 << i, 0) for i in range(len(rows) + len(depth))))


def scale_bits(product: Product, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return product.along(name, "m" if name == "of_a" else "n"), product.along(name, "k")
