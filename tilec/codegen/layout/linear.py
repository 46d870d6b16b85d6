"""The one layout type: a linear map over GF(2), from the bits of one number to those of another.

A *thread layout* maps a thread's id to the number of its first element (see `tilec.ir.bits`).
Each column is one bit of the tile, or 0 where threads hold copies. The tile's other bits are the
*register bits*: a thread holds every combination of them.

In a tile of 8 rows and 16 columns, bits 1 to 8 count the columns and 16 to 64 the rows. With
`Layout((4, 8, 16, 32, 64))`, bits 1 and 2 are left to the registers, and the lanes of a warp hold:

    columns    0-3    4-7    8-11   12-15
    row 0       0      1      2      3       lane 3 has elements 4 ^ 8 = 12 to 15
    row 1       4      5      6      7
    ...
    row 7      28     29     30     31

A *shared layout* maps an element's number to its byte offset. A swizzle is a column with two bits.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilec.ir.bits import bits_of, log2

LANE_BITS = 5


@dataclass(frozen=True)
class Layout:
    columns: tuple[int, ...]  # The image of each input bit, lowest first.

    def __call__(self, number: int) -> int:
        result = 0
        for column in self.columns:
            if number & 1:
                result ^= column
            number >>= 1
            if not number:
                break
        return result

    def then(self, other: Layout) -> Layout:
        return Layout(tuple(map(other, self.columns)))

    def inverse(self, size: int) -> Layout:
        """For a map that moves single bits, onto numbers below `size`. Unreached bits go to 0."""
        source = {column: 1 << i for i, column in enumerate(self.columns)}
        return Layout(tuple(source.get(bit, 0) for bit in bits_of(size - 1)))

    def without(self, mask: int) -> Layout:
        return Layout(tuple(column & ~mask for column in self.columns))

    @functools.cached_property
    def mask(self) -> int:
        """Every bit that an image may have."""
        return functools.reduce(int.__or__, self.columns, 0)

    @property
    def lanes(self) -> tuple[int, ...]:
        return self.columns[:LANE_BITS]

    @property
    def copies(self) -> int:
        """The bits of the thread id that make no difference."""
        return sum(1 << i for i, column in enumerate(self.columns) if not column)

    def register_mask(self, size: int) -> int:
        return (size - 1) & ~self.mask

    def registers(self, size: int) -> tuple[int, ...]:
        """What a thread adds to its first element's number to get each of its elements."""
        return span(tuple(bits_of(self.register_mask(size))))


@functools.lru_cache(maxsize=4096)
def span(bits: tuple[int, ...]) -> tuple[int, ...]:
    """Every combination of `bits`, counting with the first as the fastest."""
    found = [0]
    for bit in bits:
        found += [x | bit for x in found]
    return tuple(found)


def rank(vectors: Iterable[int]) -> int:
    basis: list[int] = []
    for vector in vectors:
        for known in basis:
            vector = min(vector, vector ^ known)
        if vector:
            basis.append(vector)
    return len(basis)


def dense_layout(size: int, unit: int = 1) -> Layout:
    """For elements that lie `unit` apart, in the order of their numbers."""
    return Layout(tuple(bit * unit for bit in bits_of(size - 1)))


def thread_layout(bits: Sequence[int], threads: int) -> Layout:
    """Give the threads the first of `bits`. Threads that are left over hold copies."""
    count = log2(threads)
    return Layout((*bits[:count], *[0] * (count - len(bits))))


def in_every_thread(threads: int) -> Layout:
    """The layout of a scalar, or of a tile of which each thread holds a whole copy."""
    return thread_layout((), threads)
