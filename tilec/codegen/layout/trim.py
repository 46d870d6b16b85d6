"""Which part of a padded tile matters, in the bits of its element numbers.

A row of 192 is padded to 256. Its bits 1 to 32 are *whole*: they never lead from an element into
the padding. Bits 64 and 128 are *cut*. If those two are register bits, a thread simply has nothing
to do for a quarter of its registers:

    bits 64 and 128    00    10    01    11
    columns            0-63  64-   128-  padding

So layouts give threads the whole bits first. A cut bit in a thread's id takes a test at run time.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from tilec.codegen.layout.linear import Layout, span
from tilec.ir.bits import axis_bits, bits_of, lowest_bit

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Trim:
    """A number matters if `number & mask < limit`, for the mask and limit of each padded axis."""

    axes: tuple[tuple[int, int], ...] = ()

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(shape: Shape, extents: Shape | None) -> Trim:
        axes = enumerate(zip(shape, extents or shape, strict=True))
        return Trim(
            tuple(
                (sum(axis_bits(shape, axis)), n * math.prod(shape[axis + 1 :]))
                for axis, (room, n) in axes
                if n < room
            )
        )

    def __bool__(self) -> bool:
        return bool(self.axes)

    @functools.cached_property
    def cut(self) -> int:
        return sum(mask & -lowest_bit(limit) for mask, limit in self.axes)

    def keeps(self, number: int) -> bool:
        """If not, neither does it keep the number with any further bits, such as a thread's."""
        return all(number & mask < limit for mask, limit in self.axes)

    def kept(self, bits: int) -> list[int]:
        """Of the combinations of these bits."""
        return list(filter(self.keeps, span(tuple(bits_of(bits)))))

    def then(self, moved: Layout) -> Trim:
        """For other numbers, in which the cut bits of each axis stay apart and in order."""
        return Trim(tuple((moved(mask & self.cut), moved(limit)) for mask, limit in self.axes))


UNTRIMMED = Trim()
