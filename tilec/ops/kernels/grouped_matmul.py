"""Products whose rows, or whose sums along K, fall into groups that only the device knows.

Every array has a batch axis in front, which has the groups or else has extent 1.
"""

from dataclasses import replace

import tilec as ct
from tilec.ops.kernels import segments
from tilec.ops.kernels.common import DType, Int, Shape, load_matrix, store_matrix, unravel, widened
from tilec.ops.kernels.matmul import BAND_ROWS, Extras, banded_tile, locate, product_tile
from tilec.ops.kernels.rows import fold_pieces


@ct.kernel
def grouped_rows(
    a: ct.Array,
    b: ct.Array,
    out: ct.Array,
    TILE: Shape,
    DTYPE: DType,
    extras: Extras,
    ends: ct.Array,
) -> None:
    """Each group of the rows of `a` has its own `b`. The rows after the last group give zeros."""
    down = segments.count_tiles(ends.shape[0], a.shape[1], TILE[0])
    row, j = banded_tile(ct.bid(0), down, ct.cdiv(out.shape[2], TILE[1]), BAND_ROWS // TILE[0])
    group, i = segments.find_tile(ends, row, a.shape[1], TILE[0])
    rows, scales = segments.segment(ends, group, a.shape[1]), extras.a.scales
    if scales is not None and scales.sides[0]:
        scales = replace(scales, values=rows.of(scales.values, 1))
    own, is_real = replace(extras, a=replace(extras.a, scales=scales)), group < ends.shape[0]
    steps = ct.where(is_real and i * TILE[0] < rows.length, ct.cdiv(a.shape[2], TILE[2]), 0)
    result = product_tile(rows.of(a, 1), b, own, (group, i, j), (0, steps), TILE, DTYPE)
    store_matrix(rows.of(out, 1), (0, i, j), ct.where(is_real, result, 0))


@ct.kernel
def grouped_sums(
    a: ct.Array,
    b: ct.Array,
    out: ct.Array,
    TILE: Shape,
    DTYPE: DType,
    extras: Extras,
    ends: ct.Array,
) -> None:
    """Each group along K gives its own result."""
    index = locate(ct.bid(0), out, TILE)
    own = segments.segment(ends, index[0], a.shape[2])
    steps = 0, ct.cdiv(own.length, TILE[2])
    store_matrix(
        out, index, product_tile(own.of(a, 2), own.of(b, 1), extras, index, steps, TILE, DTYPE)
    )


@ct.kernel
def add_groups(x: ct.Array, ends: ct.Array, out: ct.Array, ROWS: Int, COLUMNS: Int) -> None:
    """`out[group]` is the sum of that group's rows of the matrix `x`."""
    group, j = unravel(ct.bid(0), (ends.shape[0], ct.cdiv(x.shape[1], COLUMNS)))
    own = segments.segment(ends, group, x.shape[0])

    def piece(i: int) -> ct.Tile:
        return widened(load_matrix(own.of(x, 0), (i, j), ROWS, COLUMNS))

    total = fold_pieces(piece, ct.cdiv(own.length, ROWS), ct.add)
    store_matrix(out, (group, j), ct.sum(total, axis=0, keepdims=True))
