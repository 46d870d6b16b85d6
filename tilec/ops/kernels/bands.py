"""Which tiles of a matrix of scores a block must visit, and which of those need a mask.

A *band* is what a causal mask or a sliding window leaves. Along a row of tiles, a *walk* skips the
hidden ones. It takes those that the band covers first, so that their loop has no mask:

    tile      0  1  2  3  4  5  6
    covered   .  /  #  #  #  /  .
    step         4  0  1  2  3
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import Held, Index, Shape, broadcast_index, unravel


@dataclass(frozen=True)
class Walk:
    steps: Any
    plain: Any  # So many of the first steps need no mask.
    tile: Callable[[Any], Any]  # That of a step.


@dataclass(frozen=True)
class Listed:
    """The tiles of one row in which a mask leaves anything, as `list_tiles` finds them."""

    before: Callable[[Any], Any]  # How many lie before a tile.
    tile: Callable[[Any], Any]  # The n-th.


@dataclass(frozen=True)
class Band:
    """Row r sees the columns from `r + low` to `r + high` that exist. None is no limit."""

    rows: Any
    columns: Any
    low: Any = None
    high: Any = None
    period: Any = None  # If the rows of several heads lie end to end, so many for each.
    # Whether the rows past the end see nothing. Otherwise their results must be thrown away.
    hides_rows: bool = False

    def transposed(self) -> "Band":
        low = None if self.high is None else -self.high
        high = None if self.low is None else -self.low
        return Band(self.columns, self.rows, low, high, hides_rows=True)

    def holds(self, i: Any, j: Any, shape: tuple[int, ...]) -> Any:
        rows = i * shape[0] + ct.arange(shape[0], dtype=ct.int32)[:, None]
        columns = j * shape[1] + ct.arange(shape[1], dtype=ct.int32)[None, :]
        own = rows if self.period is None else rows % self.period
        last = self.columns - 1
        if self.high is not None:
            last = ct.minimum(own + self.high, last)
        if self.hides_rows:
            last = ct.where(rows < self.rows, last, -1)
        if self.low is None:
            return columns <= last
        return (columns <= last) & (columns >= own + self.low)

    def walk(self, i: Any, shape: tuple[int, ...], listed: Listed | None = None) -> Walk:
        height, width = shape
        top = i * height if self.period is None else 0
        bottom = (min(top + height, self.rows) if self.period is None else self.period) - 1

        def place(tile: Any) -> Any:
            return tile if listed is None else listed.before(tile)

        def edge(column: Any) -> Any:
            return min(max(column, 0), self.columns)

        # Some row sees the columns up to `end`, and all see those up to `shared`.
        end = self.columns if self.high is None else edge(bottom + self.high + 1)
        shared = self.columns if self.high is None else edge(top + self.high + 1)
        end = ct.where(i * height < self.rows, end, 0)
        if self.hides_rows:
            shared = ct.where(top + height <= self.rows, shared, 0)
        stop, plain = place(ct.cdiv(end, width)), place(shared // width)
        if self.low is None:
            return Walk(stop, plain, (lambda n: n) if listed is None else listed.tile)
        first = min(place(edge(top + self.low) // width), stop)
        start = min(place(ct.cdiv(edge(bottom + self.low), width)), stop)

        def tile(n: Any) -> Any:
            turned = start + n - ct.where(start + n < stop, 0, stop - first)
            return turned if listed is None else listed.tile(turned)

        return Walk(stop - first, plain - start, tile)


@dataclass(frozen=True)
class TileLists:
    """Each is (batch, heads, rows of tiles, columns of tiles + 1), and may be broadcast."""

    before: Held
    tiles: Held

    def row(self, index: Index) -> Listed:
        at = broadcast_index(index, self.tiles)
        return Listed(
            lambda j: ct.load(self.before, (*at, j), ()),
            lambda n: ct.load(self.tiles, (*at, n), ()),
        )


@ct.kernel
def list_tiles(mask: ct.Array, lists: TileLists, TILE: Shape) -> None:
    """A block takes a row of tiles. TILE is (rows, tiles side by side, columns)."""
    at, (rows, count, columns) = unravel(ct.bid(0), lists.tiles.shape[:3]), TILE
    found: Any = 0
    shape = 1, 1, rows, count * columns
    for j in range(ct.cdiv(lists.tiles.shape[3], count)):
        if mask.dtype == ct.bool_:
            is_seen = ct.load(mask, (*at, j), shape)
        else:
            added = ct.load(mask, (*at, j), shape, padding_mode=ct.PaddingMode.NEG_INF)
            is_seen = added != -math.inf
        kept = ct.max(is_seen.astype(ct.int32).reshape(TILE), axis=(0, 2))
        before = found + ct.cumsum(kept, 0) - kept
        tiles = j * count + ct.arange(count, dtype=ct.int32)
        ct.scatter(lists.before, (*at, tiles), before)
        ct.scatter(lists.tiles, (*at, before), tiles, mask=kept != 0)
        found += ct.sum(kept)
