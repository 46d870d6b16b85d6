"""Layouts of tiles in shared memory, and the instructions that move them to and from registers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from tilec.codegen.layout.linear import LANE_BITS, Layout, rank
from tilec.ir.bits import axis_bits, bits_of, log2

VECTOR_BYTES = 16
BANK_BYTES = 128  # What shared memory serves at once: 32 banks of 4 bytes.


def swizzle(address: int, width: int) -> int:
    """The hardware's swizzle for rows of `width` bytes. It is its own inverse."""
    return address ^ (address >> 7 & max(width // 16, 1) - 1) << 4


@dataclass(frozen=True)
class Strips:
    """The arrangement that TMA writes and `wgmma` reads, which suits `ldmatrix` too.

    The last of `axes` is contiguous. It is cut into strips of at most 128 bytes, and each strip
    holds all the rows, swizzled.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    itemsize: int

    @staticmethod
    def along(axis: int, shape: tuple[int, ...], itemsize: int) -> Strips:
        return Strips(shape, (*(i for i in range(len(shape)) if i != axis), axis), itemsize)

    @property
    def width(self) -> int:
        return min(self.shape[self.axes[-1]] * self.itemsize, BANK_BYTES)

    @functools.cached_property
    def order(self) -> tuple[int, ...]:
        """The tile's bits, from the lowest address bit up."""
        inner, cut = axis_bits(self.shape, self.axes[-1]), log2(self.width // self.itemsize)
        rows = (bit for axis in reversed(self.axes[:-1]) for bit in axis_bits(self.shape, axis))
        return (*inner[:cut], *rows, *inner[cut:])

    @functools.cached_property
    def layout(self) -> Layout:
        offsets = {bit: self.itemsize << i for i, bit in enumerate(self.order)}
        return Layout(tuple(swizzle(offsets[bit], self.width) for bit in sorted(offsets)))

    @property
    def bytes(self) -> int:
        return self.itemsize << len(self.order)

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
        return 1 << rank(offsets) - rank(offset % BANK_BYTES for offset in offsets)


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
    addresses = Layout((*rows, *[*extra, 0, 0][:2], *layout.columns[LANE_BITS:]))
    matrix = Transfer(form, (*word, *extra), addresses, VECTOR_BYTES)
    return matrix if len(matrix.bits) > len(best.bits) else best


def exchange_layout(
    source: Layout,
    target: Layout,
    size: int,
    itemsize: int,
    rounds: int,
    matrices: tuple[bool, bool],
) -> Layout:
    """The cheapest shared layout through which to pass a tile from one thread layout to another.

    The bits in `rounds` take no memory. `matrices` says whether `stmatrix` and `ldmatrix` exist.
    """
    bits = bits_of(size - 1 & ~rounds)
    sides = [(side, [bit for bit in bits if not bit & side.mask]) for side in (source, target)]
    count = log2(VECTOR_BYTES // itemsize)
    starts = [[bit for bit in sides[0][1] if bit in sides[1][1]][:count]]
    for side, spare in sides:
        starts += [spare[:count], [*spare[: max(count - 2, 0)], *side.lanes[:2]], [*side.lanes[2:]]]

    def transfers(shared: Layout) -> list[Transfer]:
        return [
            plan_transfer(side, shared, itemsize, spare, allowed)
            for (side, spare), allowed in zip(sides, matrices, strict=True)
        ]

    def spread(inner: list[int]) -> Layout:
        # Fix the contiguous bits, see which bits each side then varies at once, and bank those.
        write, read = transfers(_banked(inner, (), (), bits, size, itemsize))
        return _banked(inner, write.wave, read.wave, bits, size, itemsize)

    def cost(shared: Layout) -> int:
        total = 0
        for move, (_, spare) in zip(transfers(shared), sides, strict=True):
            waves = max(itemsize << len(move.bits) >> 2, 1) * move.conflict_degree(shared)
            total += (1 + waves) << len(spare) - len(move.bits)
        return total

    legal = [inner for inner in starts if all(inner) and len(inner) <= count]
    return min(map(spread, legal), key=cost)


def _banked(
    inner: list[int],
    written: Sequence[int],
    read: Sequence[int],
    bits: list[int],
    size: int,
    itemsize: int,
) -> Layout:
    """The writer's bits choose the bank. Each reader's bit that does not, flips one that does."""
    order = list(dict.fromkeys(bit for bit in (*inner, *written, *read, *bits) if bit))
    offsets = {bit: itemsize << i for i, bit in enumerate(order)}
    banks = [bit for bit in order[len(inner) :] if 4 <= offsets[bit] < BANK_BYTES]
    idle = [bit for bit in banks if bit not in read]
    for bit in read:
        if bit and offsets[bit] >= BANK_BYTES and idle:
            offsets[bit] |= offsets[idle.pop(0)]
    return Layout(tuple(offsets.get(bit, 0) for bit in bits_of(size - 1)))
