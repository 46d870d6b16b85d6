"""Sets of threads.

The threads of a batch of blocks are numbered consecutively, each block padded to whole warps, so
thread `i` is lane `i % 32` of warp `i // 32`. A register is an array with one element per thread,
or with a single element if all threads agree. Neither registers nor sets change in place.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array. Its dtype is chosen by the PTX, which NumPy's annotations cannot follow."""

WARP = 32


class Lanes:
    """The threads that execute an instruction together."""

    def __init__(self, mask: Array):
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self.everyone = self.count == len(mask)
        self._last_subset: tuple[Array, bool, Lanes] | None = None

    def __bool__(self) -> bool:
        return self.count > 0

    def __or__(self, other: Lanes) -> Lanes:
        return Lanes(self.mask | other.mask)

    @cached_property
    def index(self) -> Array:
        return self.mask.nonzero()[0]

    @cached_property
    def warp(self) -> Array:
        """The warp of each thread."""
        return self.index >> 5

    @cached_property
    def lane(self) -> Array:
        """The position of each thread in its warp."""
        return self.index & 31

    @cached_property
    def ballots(self) -> Array:
        """For every warp of the batch, a bit for each of its threads in this set."""
        return ballot(self.mask)

    @cached_property
    def warps(self) -> Array:
        """The warps that have a thread in this set, each once."""
        return self.ballots.nonzero()[0]

    @cached_property
    def whole_warps(self) -> bool:
        return 0 < self.count == WARP * len(self.warps)

    def where(self, predicate: Array, value: bool = True) -> Lanes:
        """The threads in which a predicate register has `value`."""
        last = self._last_subset
        if last and last[0] is predicate and last[1] == value:
            return last[2]
        subset = Lanes(self.mask & predicate if value else self.mask > predicate)
        if subset.count == self.count:
            return self
        self._last_subset = predicate, value, subset
        return subset

    def select(self, chosen: Array) -> Lanes:
        """A subset, given one boolean for each thread of this set."""
        return self.where(self.spread(chosen))

    def split(self, values: Array) -> Iterator[tuple[int, Lanes]]:
        """Divide the set by an integer per thread, which is nearly always the same in all."""
        if (values == values[0]).all():
            yield int(values[0]), self
        else:
            for value in np.unique(values):
                yield int(value), self.select(values == value)

    def pick(self, register: Array) -> Array:
        """A register's value in each thread of this set."""
        if len(register) == 1:
            return register.repeat(self.count)
        if self.everyone:
            return register
        if self.whole_warps:
            return register.reshape(-1, WARP).take(self.warps, axis=0).ravel()
        return register.take(self.index)

    def pick_all(self, registers: list[Array]) -> Array:
        """Several registers of one width, a row each."""
        rows = np.concatenate([self.pick(register) for register in registers])
        return rows.reshape(len(registers), self.count)

    def spread(self, values: Array) -> Array:
        """Undo `pick` or `pick_all`. Threads outside the set get zero."""
        if self.everyone:
            return np.ascontiguousarray(values)
        registers = np.zeros((*values.shape[:-1], len(self.mask)), values.dtype)
        if self.whole_warps:
            by_warp = (*values.shape[:-1], -1, WARP)
            registers.reshape(by_warp)[..., self.warps, :] = values.reshape(by_warp)
        else:
            registers[..., self.index] = values
        return registers


def ballot(mask: Array) -> Array:
    """Pack one boolean per thread into one 32-bit word per warp."""
    return np.packbits(mask, bitorder="little").view(np.uint32)
