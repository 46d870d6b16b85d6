"""Matrix multiplication.

The kernel says only which tiles to multiply. The compiler picks the warps, the instructions and
the pipeline that loads the next tiles during the current product.
"""

from dataclasses import dataclass, field
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import (
    DType,
    Flag,
    Index,
    Int,
    Number,
    Shape,
    accumulator,
    store_matrix,
    sum_of_products,
    take_turns,
    unravel,
)
from tilec.ops.kernels.quantised import Blocks, Quantised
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


@dataclass(frozen=True)
class Extras:
    """The result is `a @ b * factor + bias`, for the numbers that `a` and `b` stand for."""

    a: Quantised = field(default_factory=Quantised)
    b: Quantised = field(default_factory=Quantised)
    factor: Number | None = None
    bias: Blocks | None = None


def product_tile(
    a: ct.Array,
    b: ct.Array,
    extras: Extras,
    index: Index,
    steps: Index,
    tile: tuple[int, ...],
    dtype: ct.DType,
    has_bias: Any = True,
) -> Any:
    """The tile of the result at `index`, summed over a range of steps along K.

    A scale that stays the same along K is applied once, at the end. One that changes is applied to
    its operand, or between operands of 8 bits, which could not hold it, to each step's product.
    """
    batch, (i, j), (TM, TN, TK) = index[:-2], index[-2:], tile
    changes, is_narrow = (extras.a.varies_along(1), extras.b.varies_along(0)), a.dtype.bitwidth == 8
    wide, converted = accumulator(dtype), ct.float32 if dtype == ct.tfloat32 else dtype

    def operands(k: int) -> Index:
        left = extras.a.load(a, (*batch, i, k), (TM, TK), converted, changes[0] and not is_narrow)
        return left, extras.b.load(
            b, (*batch, k, j), (TK, TN), converted, changes[1] and not is_narrow
        )

    def scales(k: int, changing: bool) -> Any:
        found: Any = 1
        if extras.a.scales is not None and changes[0] == changing:
            found *= extras.a.scales.tile((*batch, i, k), (TM, TK)).astype(wide)
        if extras.b.scales is not None and changes[1] == changing:
            found *= extras.b.scales.tile((*batch, k, j), (TK, TN)).astype(wide)
        return found

    by_step = (lambda k: scales(k, True)) if is_narrow and (changes[0] or changes[1]) else None
    acc = sum_of_products(operands, steps, (TM, TN), dtype, by_step)
    acc = acc * (scales(0, False) * (1 if extras.factor is None else extras.factor.of(wide)))
    if extras.bias is None:
        return acc
    return acc + ct.where(has_bias, extras.bias.tile(index, (TM, TN)).astype(wide), 0)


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
    a: ct.Array,
    b: ct.Array,
    out: ct.Array,
    TILE: Shape,
    DTYPE: DType,
    PERSISTENT: Flag,
    extras: Extras,
) -> None:
    """Leading axes are a batch, and TILE is (M, N, K)."""

    def one_tile(number: Any) -> None:
        index, steps = locate(number, out, TILE), ct.cdiv(a.shape[-1], TILE[2])
        store_matrix(out, index, product_tile(a, b, extras, index, (0, steps), TILE, DTYPE))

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
    extras: Extras,
) -> None:
    """The same, but the last tiles, or ALL, are each summed in several ranges along K.

    Those sums go to `parts`, which is (ranges, tiles, rows, columns), for `add_parts`.
    """
    if ALL:
        ct.grid_dependency_control_launch_dependents()
    (ranges, last), steps = parts.shape[:2], ct.cdiv(a.shape[-1], TILE[2])
    whole, each = 0 if ALL else count_tiles(out, TILE) - last, ct.cdiv(steps, ranges)

    def one_turn(turn: Any, is_part: Any) -> None:
        part, late = unravel(max(turn - whole, 0), (ranges, last))
        index = locate(min(turn, whole) + late, out, TILE)
        stop = min((part + 1) * each, steps) if is_part else steps
        acc = product_tile(a, b, extras, index, (part * each, stop), TILE, DTYPE, part == 0)
        if is_part:  # For TMA, such wide sums would take the shared memory of several stages.
            ct.store(
                parts,
                (part, late, 0, 0),
                acc.astype(parts.dtype)[None, None, :, :],
                allow_tma=False,
            )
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
    ct.grid_dependency_control_wait()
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
