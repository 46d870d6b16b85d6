"""Layouts of tiles in shared memory, and the instructions that move them to and from registers.

Shared memory serves 128 bytes at once, from 32 banks. `ldmatrix` reads the same 16 bytes of eight
rows, which would all lie in the same banks. So the 16-byte chunks of each row are swizzled. For a
tile with rows of 64 halves, chunk `c` of row `r` lies at position `c ^ (r % 8)`:

    row 0    0 1 2 3 4 5 6 7
    row 1    1 0 3 2 5 4 7 6       chunk 0 of the eight rows now takes all the banks
    row 2    2 3 0 1 6 7 4 5

As a `Layout`, the lowest row bit has the column 128 | 16: it moves a row down and a chunk across.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from tilec.codegen.layout.linear import LANE_BITS, Layout, rank
from tilec.codegen.layout.trim import Trim
from tilec.ir.bits import axis_bits, bits_of, log2, lowest_bit, rounded_up

VECTOR_BYTES = 16
NARROWEST_STRIP = 32  # In bytes, of those that a matrix descriptor can describe.
BANK_BYTES = 128  # What shared memory serves at once: 32 banks of 4 bytes.


def swizzle(address: int, width: int) -> int:
    """The hardware's swizzle for rows of `width` bytes. It is its own inverse."""
    row, chunks = address // BANK_BYTES, max(width // VECTOR_BYTES, 1)
    return address ^ (row % chunks * VECTOR_BYTES)


@dataclass(eq=False)
class Buffer:
    """A piece of shared memory. The allocator sets `offset`, and may halve `size` to `least`."""

    size: int
    alignment: int = VECTOR_BYTES
    least: int | None = None
    from_start: bool = False  # It is in use from the start of the kernel, by other warps or TMA.
    to_end: bool = False  # Or until the end.
    offset: int = 0

    def overlaps(self, other: Buffer) -> bool:
        return self.offset < other.offset + other.size and other.offset < self.offset + self.size


@dataclass(frozen=True)
class SwizzledLayout:
    """The arrangement that TMA writes and `wgmma` reads, which suits `ldmatrix` too.

    The last of `axes` is contiguous. It is cut into strips of at most 128 bytes, and each strip
    holds all the rows, swizzled. Of a padded tile it holds only the `extents`, in strips that are
    narrow enough to end with them: a row of 96 halves takes three of 64 bytes.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    itemsize: int
    absent: int = 0  # The top bit of an axis, if another block holds the half that has it.
    extents: tuple[int, ...] | None = None

    @staticmethod
    def along(axis: int, shape: tuple[int, ...], itemsize: int) -> SwizzledLayout:
        return SwizzledLayout(shape, (*(i for i in range(len(shape)) if i != axis), axis), itemsize)

    def holding(self, extents: tuple[int, ...]) -> SwizzledLayout:
        inner, unit = self.axes[-1], NARROWEST_STRIP // self.itemsize
        held = tuple(rounded_up(n, unit) if i == inner else n for i, n in enumerate(extents))
        # One vector could span several narrower rows, and some of those might be left out.
        is_whole = held == self.shape or self.shape[inner] < unit
        row = max(held[inner], unit)
        return replace(self, extents=None if is_whole else (*held[:inner], row, *held[inner + 1 :]))

    @property
    def trim(self) -> Trim:
        return Trim.of(self.shape, self.extents)

    @property
    def offset_trim(self) -> Trim:
        """For byte offsets. The swizzle changes none of the bits that it looks at."""
        return self.trim.then(self.unswizzled)

    @property
    def width(self) -> int:
        row = self.itemsize << len(self._bits(self.axes[-1]))
        held = self.itemsize * lowest_bit(self.extents[self.axes[-1]]) if self.extents else row
        return min(row, held, BANK_BYTES)

    def _bits(self, axis: int) -> list[int]:
        return [bit for bit in axis_bits(self.shape, axis) if bit != self.absent]

    @functools.cached_property
    def order(self) -> tuple[int, ...]:
        """The tile's bits, from the lowest address bit up."""
        inner, cut = self._bits(self.axes[-1]), log2(self.width // self.itemsize)
        rows = (bit for axis in reversed(self.axes[:-1]) for bit in self._bits(axis))
        return (*inner[:cut], *rows, *inner[cut:])

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(tuple(swizzle(offset, self.width) for offset in self.unswizzled.columns))

    @functools.cached_property
    def unswizzled(self) -> Layout:
        offsets = {bit: self.itemsize << i for i, bit in enumerate(self.order)}
        return Layout(tuple(offsets.get(bit, 0) for bit in bits_of(math.prod(self.shape) - 1)))

    @property
    def bytes(self) -> int:
        """The last strips, or the last rows of the only one, take no room if they are padding."""
        whole = self.itemsize << len(self.order)
        ends = (limit for mask, limit in self.offset_trim.axes if mask & whole // 2)
        return next(ends, whole)

    @property
    def alignment(self) -> int:
        return max(8 * self.width, BANK_BYTES)  # The swizzle repeats every 8 rows.


@dataclass(frozen=True)
class Transfer:
    """One instruction's worth of a move between a thread layout and a shared layout."""

    form: str  # "vector", "matrix" or "transposed matrix".
    bits: tuple[int, ...]  # The register bits that it covers, in the order of its operands.
    addresses: Layout  # From a thread's id to the element whose address that thread supplies.
    row_bytes: int  # What each of those addresses stands for.

    @property
    def wave(self) -> tuple[int, ...]:
        """The tile bits that vary among the addresses that are served at once."""
        return self.addresses.columns[: min(log2(BANK_BYTES // self.row_bytes), LANE_BITS)]

    def conflict_degree(self, shared: Layout) -> int:
        unit = max(self.row_bytes, 4)
        offsets = [shared(bit) & -unit for bit in self.wave]
        return 1 << (rank(offsets) - rank(offset % BANK_BYTES for offset in offsets))


def _contiguous_bits(shared: Layout, itemsize: int) -> list[int]:
    """The tile bits that count through an aligned 16 bytes, as far as no other bit disturbs."""
    found: list[int] = []
    while (step := itemsize << len(found)) < VECTOR_BYTES:
        users = [i for i, column in enumerate(shared.columns) if column & step]
        if len(users) != 1 or shared.columns[users[0]] != step:
            break
        found.append(1 << users[0])
    return found


def plan_transfer(
    layout: Layout, shared: Layout, itemsize: int, spare: Sequence[int], matrices: bool
) -> Transfer:
    """The widest instruction for the move. `spare` lists the register bits, best first."""
    inner = _contiguous_bits(shared, itemsize)
    run = tuple(takewhile(spare.__contains__, inner))
    best = Transfer("vector", run, layout, itemsize << len(run))
    if not matrices or itemsize > 4 or itemsize << len(inner) < VECTOR_BYTES:
        return best
    lanes, word = layout.lanes, inner[:-2]
    if list(lanes[:2]) == inner[-2:] and all(bit in spare for bit in word):
        form, rows = "matrix", lanes[2:]
    elif itemsize == 2 and list(lanes[2:]) == inner and spare:
        form, word, rows = "transposed matrix", [spare[0]], (spare[0], *lanes[:2])
    else:
        return best
    extra = [bit for bit in spare if bit not in word][:2]
    unused = [0] * (2 - len(extra))  # With fewer than four matrices, the upper lanes' are ignored.
    addresses = Layout((*rows, *extra, *unused, *layout.columns[LANE_BITS:]))
    matrix = Transfer(form, (*word, *extra), addresses, VECTOR_BYTES)
    return matrix if len(matrix.bits) > len(best.bits) else best
