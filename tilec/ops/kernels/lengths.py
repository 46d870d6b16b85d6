"""Checks the offsets, lengths and page numbers that only the device knows.

An assertion is a call, and `ptxas` serialises every `wgmma` of a kernel that makes one. So the
checks are a launch of their own, or a part of another one that has no products.
"""

from dataclasses import dataclass
from typing import Any

import tilec as ct
from tilec.ops.kernels.common import Flag, Held, Shape, along, unravel

Count = ct.ScalarInt64[int]


def read(array: ct.Array, index: Any, mask: Any = None) -> Any:
    return ct.gather(array, index, mask=mask).astype(ct.int64)


@dataclass(frozen=True)
class Offsets:
    """The ends of segments, which share out so many `rows`."""

    name: ct.Constant[str]
    values: Held
    rows: Count
    has_zero: Flag  # Whether a zero comes before the first end.

    def checked_lengths(self, segments: ct.Tile) -> Any:
        if self.has_zero:
            ct.assert_(read(self.values, 0) == 0, f"{self.name} must begin with 0")
        place = segments + 1 if self.has_zero else segments
        start, end = read(self.values, place - 1), read(self.values, place)
        is_right = (place >= self.values.shape[0]) | ((start <= end) & (end <= self.rows))
        ct.assert_(is_right, f"{self.name} must rise from 0 to at most the number of rows")
        return end - start


@dataclass(frozen=True)
class UsedKeys:
    """Of each sequence. `most` is the limit where no offsets give one."""

    counts: Held
    most: Count


@dataclass(frozen=True)
class PageTable:
    """For a cache of so many `pages`, with `size` keys in each."""

    entries: Held
    pages: Count
    size: Count


@dataclass(frozen=True)
class Checks:
    """A tile has segments down it, and each one's pages along it."""

    rows: Offsets | None
    keys: Offsets | None
    used: UsedKeys | None
    table: PageTable | None
    tile: Shape
    down: int  # The numbers of tiles.
    across: int

    def run(self, block: Any, blocks: Any) -> None:
        """This block's share."""
        for number in range(block, self.down * self.across, blocks):
            self.check_tile(*unravel(number, (self.down, self.across)))

    def check_tile(self, i: Any, j: Any) -> None:
        segments, used, table = along(0, i, self.tile), self.used, self.table
        if self.rows is not None:
            self.rows.checked_lengths(segments)
        room = None if self.keys is None else self.keys.checked_lengths(segments)
        if used is None:
            return
        count = read(used.counts, segments)
        fits = (count >= 0) & (count <= (used.most if room is None else room))
        is_absent = segments >= used.counts.shape[0]
        ct.assert_(fits | is_absent, "seqused_k must be from 0 to the keys that there is room for")
        if table is not None:
            places = along(1, j, self.tile)
            is_read = places * table.size < count
            page = read(table.entries, (segments, places), is_read)
            is_page = (page >= 0) & (page < table.pages)
            ct.assert_(is_page | ~is_read, "block_table names a page that the cache lacks")


@ct.kernel(num_worker_warps=4)
def check_lengths(checks: Checks) -> None:
    checks.run(ct.bid(0), ct.num_blocks(0))
