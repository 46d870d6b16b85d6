"""Rows that lie end to end in *segments* of any lengths: packed sequences, or groups of tokens.

`ends` has each segment's end, and only the device need know them. Rows after the last end make one
more segment. Segment s starts at tile number `start // side + s`, which leaves room for its ragged
last tile, so the host can count the tiles. With 5, 0 and 4 rows out of 10, in tiles of 4:

    ends      5     5  9     (10)
    segment   0  0  1  2  2  3
    tile      0  1  0  0  1  0        some of which are empty

`lengths` has their checks. Even wrong ones would cause no access outside an array.
"""

from dataclasses import dataclass
from typing import Any

import tilec as ct


@dataclass(frozen=True)
class Span:
    """A range of an axis. With no `start`, it is the whole axis."""

    length: Any
    start: Any = None

    def of(self, array: ct.Array, axis: int) -> ct.Array:
        if self.start is None:
            return array
        return array.slice(axis % array.ndim, self.start, self.start + self.length)

    def first(self, count: Any) -> "Span":
        return Span(min(max(count, 0), self.length), 0 if self.start is None else self.start)


def read_count(array: ct.Array, index: Any, most: Any, absent: Any = 0) -> Any:
    """An element, brought within 0 and `most`, and with its dtype."""
    count = ct.where(index < array.shape[0], ct.gather(array, index), absent)
    return ct.astype(ct.minimum(ct.maximum(count, 0), most), most.dtype)


def segment(ends: ct.Array, number: Any, rows: Any) -> Span:
    start = read_count(ends, number - 1, rows)
    return Span(max(read_count(ends, number, rows, rows) - start, 0), start)


def count_tiles(segments: Any, rows: Any, side: int) -> Any:
    return rows // side + segments + 1


def find_tile(ends: ct.Array, number: Any, rows: Any, side: int) -> tuple[Any, Any]:
    """The segment of the tile with this number, and its place among that segment's tiles."""
    high: Any = ends.shape[0].astype(ct.int32)
    low = first = 0
    while low < high:
        middle = (low + high + 1) // 2
        there = (read_count(ends, middle - 1, rows) // side + middle).astype(ct.int32)
        low, high, first = (middle, high, there) if there <= number else (low, middle - 1, first)
    return low, number - first
