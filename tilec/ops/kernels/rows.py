"""The main loop of every reduction along rows.

A block has a tile of rows, and takes them a *piece* at a time. The caller says how to get a piece,
so it may be loaded or computed. With a constant count of 1 the loop vanishes.

    sums, peaks = reduce_rows(lambda j: (x(j), x(j)), count, (ct.add, ct.maximum), (0, -math.inf))
"""

from collections.abc import Callable
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import Index, Pieces

Join = Callable[[Any, Any], Any]


def fold_pieces(piece: Callable[[int], Any], count: Any, join: Join) -> Any:
    """Join at least one piece, in order. Each is a tile or a tuple of tiles."""
    total = piece(0)
    for j in range(1, count):
        total = join(total, piece(j))
    return total


def reduce_rows(
    terms: Callable[[int], Index], count: Any, joins: tuple[Join, ...], identities: Index
) -> Index:
    """Several reductions along axis 1, which is kept. Warps and blocks meet only once for all.

    `terms(j)` has a tile for each reduction, which holds its identity past the end of a row.
    """
    n = len(joins)

    def join(a: Index, b: Index) -> Index:
        return tuple(joins[i](a[i], b[i]) for i in ct.static_iter(range(n)))

    partial = fold_pieces(terms, count, join)
    return ct.reduce(partial, 1, lambda *x: join(x[:n], x[n:]), identities, keepdims=True)  # type: ignore[no-any-return]


def sum_rows(term: Pieces, count: Any) -> ct.Tile:
    return reduce_rows(lambda j: (term(j),), count, (ct.add,), (0,))[0]  # type: ignore[no-any-return]


def sum_of_parts(part: Pieces, count: Any, at_once: int) -> ct.Tile:
    """The element-wise sum, with so many loads in flight. Parts past the end must read as zeros."""

    def group(n: int) -> ct.Tile:
        total = part(n * at_once)
        for i in ct.static_iter(range(1, at_once)):
            total += part(n * at_once + i)
        return total

    return fold_pieces(group, ct.cdiv(count, at_once), ct.add)  # type: ignore[no-any-return]


def held_if(whole: bool, piece: Pieces) -> Pieces:
    """If one piece is the whole row, read it now and keep it. Otherwise read each when asked."""
    if not whole:
        return piece
    held = piece(0)
    return lambda j: held


def own_pieces(extent: Any, side: int, most: int) -> tuple[Any, Any]:
    """The first and the number of this block's pieces, where axis 1 of the grid has `most` each."""
    first = ct.bid(1) * most
    return first, 1 if most == 1 else min(ct.cdiv(extent, side) - first, most)
