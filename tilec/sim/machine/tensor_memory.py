"""Tensor memory: 128 lanes by 512 columns of 32 bits. An address is `lane << 16 | column`.

Each block has all of it to itself here. On a GPU other blocks may hold the first columns, so
allocations are handed out from the last, and a kernel that takes its address for 0 fails.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilec.sim.blocks import Blocks
from tilec.sim.checks.clocks import TCGEN05
from tilec.sim.checks.tensor_races import CELL_LANES, COLUMNS, LANES, TensorRaces, Touch
from tilec.sim.errors import SimError, Site
from tilec.sim.lanes import Array

ALL_LANES = range(0, LANES, CELL_LANES)
_SIZES = (32, 64, 128, 256, 512)


class Area(NamedTuple):
    """What each of some warps accesses: `width` columns of 16 lanes from each of `lanes`."""

    warps: Array
    address: Array
    lanes: Sequence[int]  # counted from the address's own
    width: int
    shift: int = 0  # of the block


class _Allocation(NamedTuple):
    start: int
    size: int
    site: Site


class TensorMemory:
    def __init__(self, blocks: Blocks, races: TensorRaces | None):
        self.blocks, self.races = blocks, races
        self.words = np.zeros((blocks.total, len(ALL_LANES), CELL_LANES, COLUMNS), np.uint32)
        self._usable = np.zeros((blocks.total, COLUMNS), bool)
        self._requests: list[list[_Allocation]] = [[] for _ in range(blocks.total)]
        self._held: list[list[_Allocation]] = [[] for _ in range(blocks.total)]
        self.relinquished = np.zeros(blocks.total, bool)
        self._group: int | None = None

    def use_group(self, group: int) -> None:
        if group == 2 and self.blocks.per_cluster % 2:
            raise SimError("cta_group::2 needs clusters of an even number of blocks")
        if self._group not in (None, group):
            raise SimError("a kernel may use only one of cta_group::1 and cta_group::2")
        self._group = group

    def _partners(self, block: int) -> list[int]:
        return [block, block ^ 1][: self._group]

    def allocate(self, site: Site, block: int, size: int) -> int:
        """The blocks of a pair both ask, and the first to do so gets the columns for both."""
        requests, partners = self._requests[block], self._partners(block)
        if size not in _SIZES:
            raise SimError(f"tcgen05.alloc takes a power of two from 32 to 512 columns, not {size}")
        if self.relinquished[block]:
            raise SimError("tcgen05.alloc follows the block's tcgen05.relinquish_alloc_permit")
        if requests and size > requests[-1].size:
            raise SimError(f"tcgen05.alloc asks for {size} columns, more than an earlier one did")
        if ahead := self._requests[partners[-1]][len(requests) :]:
            start = ahead[0].start
            if ahead[0].size != size:
                raise SimError(f"the blocks of a pair allocate {ahead[0].size} and {size} columns")
        else:
            free = np.flatnonzero(~self._usable[block].reshape(-1, size).any(1))
            if not len(free):
                raise SimError(f"deadlock: the block holds too many columns to get {size} more")
            start = int(free[-1]) * size
            for each in partners:
                self._usable[each, start : start + size] = True
                self.words[each, :, :, start : start + size] = 0xFFFFFFFF
                self._held[each].append(_Allocation(start, size, site))
                if self.races:
                    self.races.forget(_all_cells(each, start, size))
        requests.append(_Allocation(start, size, site))
        return start

    def free(self, site: Site, warp: int, start: int, size: int) -> None:
        """The first block of a pair to free columns takes them from both."""
        block = warp // self.blocks.warps
        held, asked = ([x[:2] for x in lists[block]] for lists in (self._held, self._requests))
        if (start, size) not in held or (start, size) not in asked:
            raise SimError(f"the block has not allocated {size} columns at address {start:#x}")
        del self._held[block][held.index((start, size))]
        for each in self._partners(block):
            self._usable[each, start : start + size] = False
            if self.races:
                touch = Touch(site, TCGEN05, np.array([warp]), _all_cells(each, start, size))
                self.races.check_idle(touch, "frees")

    def check_all_freed(self) -> None:
        for held in self._held:
            for _, size, site in held:
                message = f"the block ends without freeing the {size} columns of {site}"
                raise SimError(f"{message}; it needs tcgen05.dealloc").at(site)

    def read(self, site: Site, kind: str, area: Area, chain: int = 0) -> Array:
        """The words, by warp, lane and column."""
        words = self._words(area)
        if self.races:
            self.races.read(self._touch(site, kind, area, chain))
        return words

    def write(
        self, site: Site, kind: str, area: Area, words: Array, chain: Array | int = 0
    ) -> None:
        places = self._places(area)
        if self.races:
            self.races.write(self._touch(site, kind, area, chain))
        for place, rows in zip(places, words, strict=True):
            self.words[place] = rows.reshape(-1, CELL_LANES, area.width)

    def accumulator(self, site: Site, area: Area, kept: Array) -> Array:
        """What a product adds to: zero unless `kept`. Its `write` finds the races."""
        words = self._words(area)
        words[~kept] = 0
        if self.races and kept.any():
            used = area._replace(warps=area.warps[kept], address=area.address[kept])
            self.races.check_written(self._touch(site, TCGEN05, used, 0))
        return words

    def _words(self, area: Area) -> Array:
        return np.stack([self.words[place].reshape(-1, area.width) for place in self._places(area)])

    def _places(self, area: Area) -> list[tuple[int, Array, slice, slice]]:
        places, blocks = [], self.blocks.of(area.warps, area.shift)
        for block, address in zip(blocks.tolist(), area.address.tolist(), strict=True):
            lane, column = divmod(address, 1 << 16)
            columns = slice(column, column + area.width)
            if lane % CELL_LANES or lane + area.lanes[-1] >= LANES:
                raise SimError(f"the access to tensor memory cannot start at lane {lane}")
            if self._usable[block, columns].sum() < area.width:
                raise SimError(
                    f"columns {column} to {columns.stop - 1} of tensor memory are not all allocated"
                )
            places.append((block, np.add(area.lanes, lane) // CELL_LANES, slice(None), columns))
        return places

    def _touch(self, site: Site, kind: str, area: Area, chain: Array | int) -> Touch:
        blocks = self.blocks.of(area.warps, area.shift)
        cells = _cells(blocks, area.address, area.lanes, area.width)
        return Touch(site, kind, area.warps, cells, chain)


def _all_cells(block: int, start: int, size: int) -> Array:
    return _cells(np.array([block]), np.array([start]), ALL_LANES, size)


def _cells(blocks: Array, address: Array, lanes: Sequence[int], width: int) -> Array:
    groups = ((blocks * LANES + (address >> 16))[:, None] + lanes) // CELL_LANES
    first = groups * COLUMNS + (address & 0xFFFF)[:, None]
    return (first[:, :, None] + np.arange(width)).reshape(len(blocks), -1)
