"""Matrix multiplication.

The kernel says only which tiles to multiply. The compiler picks the warps, the instructions and
the pipeline that loads the next tiles during the current product.
"""

from typing import Any

import tilec as ct
from tilec.ops.kernels.common import (
    DType,
    Flag,
    Index,
    Int,
    Shape,
    load_matrix,
    store_matrix,
    sum_of_products,
    take_turns,
    unravel,
)
from tilec.ops.kernels.rows import sum_of_parts

# Of the result, that are worked on together. A wave of large tiles is then about square.
BAND_ROWS = 2048


def banded_tile(number: Any, rows: Any, cols: Any, band: int) -> Index:
    """The tile with this number, counting down the columns of each `band` of rows of tiles.

    Blocks that run together then read the same few rows of A and columns of B, which stay in L2.
    """
    top = number // (band * cols) * band
    height = min(rows - top, band)
    within = number - top * cols
    return top + within % height, within // height


def broadcast_index(batch: Index, array: ct.Array) -> Index:
    """On an axis of extent 1, every member of the batch reads the same matrix."""
    return tuple(min(batch[d], array.shape[d] - 1) for d in ct.static_iter(range(len(batch))))


def product_tile(
    a: ct.Array, b: ct.Array, index: Index, steps: Index, tile: tuple[int, ...], dtype: ct.DType
) -> ct.Tile:
    """The tile of a @ b at `index`, summed over a range of steps along K."""
    batch, (i, j), (TM, TN, TK) = index[:-2], index[-2:], tile

    def operands(k: int) -> Index:
        left = load_matrix(a, (*broadcast_index(batch, a), i, k), TM, TK)
        return left, load_matrix(b, (*broadcast_index(batch, b), k, j), TK, TN)

    return sum_of_products(operands, steps, (TM, TN), dtype)


def count_tiles(out: ct.Array, tile: tuple[int, ...]) -> Any:
    count = ct.cdiv(out.shape[-2], tile[0]) * ct.cdiv(out.shape[-1], tile[1])
    for extent in ct.static_iter(out.shape[:-2]):
        count *= extent
    return count


def locate(number: Any, out: ct.Array, tile: tuple[int, ...]) -> Index:
    """The index of a tile of `out`, whose leading axes are a batch."""
    rows, cols = ct.cdiv(out.shape[-2], tile[0]), ct.cdiv(out.shape[-1], tile[1])
    place = unravel(number, (*out.shape[:-2], rows * cols))
    return *place[:-1], *banded_tile(place[-1], rows, cols, BAND_ROWS // tile[0])


@ct.kernel
def matmul(
    a: ct.Array, b: ct.Array, out: ct.Array, TILE: Shape, DTYPE: DType, PERSISTENT: Flag
) -> None:
    """Leading axes are a batch, and TILE is (M, N, K)."""

    def one_tile(number: Any) -> None:
        index, steps = locate(number, out, TILE), ct.cdiv(a.shape[-1], TILE[2])
        store_matrix(out, index, product_tile(a, b, index, (0, steps), TILE, DTYPE))

    take_turns(count_tiles(out, TILE), PERSISTENT, one_tile)


@ct.kernel
def split_matmul(
    a: ct.Array,
    b: ct.Array,
    out: ct.Array,
    parts: ct.Array,
    TILE: Shape,
    DTYPE: DType,
    PERSISTENT: Flag,
    ALL: Flag,
) -> None:
    """The same, but the last tiles, or ALL, are each summed in several ranges along K.

    Those sums go to `parts`, which is (ranges, tiles, rows, columns), for `add_parts`.
    """
    (ranges, last), steps = parts.shape[:2], ct.cdiv(a.shape[-1], TILE[2])
    whole, each = 0 if ALL else count_tiles(out, TILE) - last, ct.cdiv(steps, ranges)

    def one_turn(turn: Any, is_part: Any) -> None:
        part, late = unravel(max(turn - whole, 0), (ranges, last))
        index = locate(min(turn, whole) + late, out, TILE)
        stop = min((part + 1) * each, steps) if is_part else steps
        acc = product_tile(a, b, index, (part * each, stop), TILE, DTYPE)
        if is_part:  # For TMA, such wide sums would take the shared memory of several stages.
            ct.store(parts, (part, late, 0, 0), acc[None, None, :, :], allow_tma=False)
        else:
            store_matrix(out, index, acc)

    if PERSISTENT and not ALL:
        take_turns(whole, True, lambda turn: one_turn(turn, False))
    if PERSISTENT or ALL:
        take_turns(ranges * last, PERSISTENT, lambda turn: one_turn(whole + turn, True))
    else:
        one_turn(ct.bid(0), ct.bid(0) >= whole)


@ct.kernel(num_worker_warps=4)
def add_parts(parts: ct.Array, out: ct.Array, TILE: Shape, STRIP: Shape, AT_ONCE: Int) -> None:
    """A block finishes a STRIP of one of the last tiles: (ranges side by side, rows, columns)."""
    (ranges, last), (depth, rows, cols) = parts.shape[:2], STRIP
    late, y, x = unravel(ct.bid(0), (last, ct.cdiv(parts.shape[2], rows), TILE[1] // cols))
    total = sum_of_parts(
        lambda n: ct.load(parts, (n, late, y, x), (depth, 1, rows, cols)),
        ct.cdiv(ranges, depth),
        AT_ONCE,
    )
    index = locate(count_tiles(out, TILE) - last + late, out, TILE)
    place = index[-2] * (TILE[0] // rows) + y, index[-1] * (TILE[1] // cols) + x
    store_matrix(out, (*index[:-2], *place), ct.sum(total, axis=0).reshape((rows, cols)))
