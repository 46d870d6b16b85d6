"""Sorting and searching along the last axis. NaN counts as the greatest, and ties keep their order.

A kernel sorts a row that fits a tile. A longer one is cut into *runs*, which are then merged: an
element's place is the number of elements that go before it, found by a search in each run.
"""

import math

from tilec.graph.model import indexing, maths, reductions, views
from tilec.graph.model.maths import add, apply, sub, where
from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import ceiling
from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.ops.tiling import cdiv

LONGEST_RUN, MERGED_AT_ONCE = 2048, 16
LONGEST_ROW = 2**30  # Positions have 32 bits, and must hold those of a row's padding too.


def last_value(dtype: DType, descending: bool) -> float:
    """Nothing goes after it, so it can pad a row."""
    least, greatest = (-math.inf, math.nan) if dtype.is_float else dtype.limits
    return least if descending else greatest


def first(x: Node, count: int | None, descending: bool) -> tuple[Node, Node]:
    """So many of the first elements of each row in this order, or all; and their positions."""
    *leading, length = x.shape
    shape = (*leading, length if count is None else count)
    if not math.prod(shape):
        return x.owner.full(0, shape, x.dtype), x.owner.full(0, shape, dtypes.int32)
    if length > LONGEST_ROW:
        x.owner.refuse(f"a row to be sorted may have {LONGEST_ROW} elements, but this has more")
    rows = views.reshape(x, (math.prod(leading), length))
    rows = maths.cast(rows, dtypes.int32) if x.dtype is dtypes.bool_ else rows
    values, positions = (views.reshape(y, shape) for y in _first(rows, count, descending))
    return maths.cast(values, x.dtype), positions


def _first(x: Node, count: int | None, descending: bool) -> tuple[Node, Node]:
    rows, length = x.shape
    if length <= LONGEST_RUN:
        shape = rows, length if count is None else count
        values = x.owner.add("sort", "sort", [x], shape, x.dtype, descending=descending)
        return values, maths.result(values, "positions", shape, dtypes.int32)
    is_few = count is not None and count <= LONGEST_RUN // 4
    runs = _in_runs(x, LONGEST_RUN, last_value(x.dtype, descending))
    values, positions = first(runs, count if is_few else None, descending)
    starts = maths.mul(maths.iota(x.owner, positions.shape, 1), LONGEST_RUN)
    values, positions = (views.reshape(y, (rows, -1)) for y in (values, add(positions, starts)))
    if is_few:
        values, chosen = _first(values, count, descending)
        return values, take(positions, chosen)
    run = LONGEST_RUN
    while run < length:
        together = min(cdiv(ceiling(length), run), MERGED_AT_ONCE)
        values, positions = _merged(values, positions, run, together, descending)
        run *= together
    kept = slice(length if count is None else count)
    return views.slice_(values, 1, kept), views.slice_(positions, 1, kept)


def _in_runs(x: Node, run: int, fill: float) -> Node:
    count = cdiv(x.shape[1], run)
    padded = views.pad(x, [(0, 0), (0, count * run - x.shape[1])], fill)
    return views.reshape(padded, (x.shape[0], count, run))


def _merged(x: Node, labels: Node, run: int, together: int, descending: bool) -> tuple[Node, Node]:
    """Each so many sorted runs become one, and `labels` move with their elements."""
    rows, fill = x.shape[0], last_value(x.dtype, descending)
    x, labels = _in_runs(x, run * together, fill), _in_runs(labels, run * together, 0)
    runs = views.reshape(x, (-1, together, run))
    shape = runs.shape[0], together, together * run  # Each run meets each element.
    sought = views.broadcast(views.reshape(x, (shape[0], 1, shape[2])), shape)
    other, number = (maths.iota(x.owner, shape, axis) for axis in (1, 2))
    own = apply("floordiv", number, run)
    before = maths.cast(search(runs, sought, apply("lt", other, own), descending), number.dtype)
    before = where(apply("eq", other, own), apply("mod", number, run), before)
    places = views.reshape(reductions.sum_out(before, [1]), x.shape)
    everywhere = [*(maths.iota(x.owner, x.shape, axis) for axis in (0, 1)), places]

    def moved(y: Node) -> Node:
        empty = y.owner.full(0, y.shape, y.dtype)
        found = indexing.scatter(empty, everywhere, y, accumulate=False, unique=True)
        return views.reshape(found, (rows, -1))

    return moved(x), moved(labels)


def take(x: Node, positions: Node) -> Node:
    """Along the last axis."""
    chosen = [*[None] * (x.ndim - 1), positions]
    return indexing.lookup(x, indexing.positions_for(x, "take", chosen, positions.shape))


def _is_less(a: Node, b: Node) -> Node:
    less = apply("lt", a, b)
    if not a.dtype.is_float:
        return less
    return apply("or", less, apply("and", maths.is_nan(b), apply("eq", a, a)))


def search(table: Node, x: Node, after_ties: Node | bool, descending: bool = False) -> Node:
    """How many elements of each sorted row of `table` go before each element of that row of `x`."""
    length = table.shape[-1]
    bits = ceiling(length).bit_length() if x.size else 0
    found = x.owner.full(0, x.shape, dtypes.int32 if bits < 31 else dtypes.int64)
    ties = (
        after_ties if isinstance(after_ties, Node) else x.owner.full(after_ties, (), dtypes.bool_)
    )
    for bit in reversed(range(bits)):
        tried = apply("minimum", add(found, 1 << bit), length)
        entry = take(table, sub(tried, 1))
        a, b = (x, entry) if descending else (entry, x)
        found = where(where(ties, apply("not", _is_less(b, a)), _is_less(a, b)), tried, found)
    return found
