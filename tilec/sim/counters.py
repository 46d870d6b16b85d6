"""What a run cost: instructions, global-memory sectors and shared-memory bank conflicts."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from tilec.sim.errors import Site
from tilec.sim.lanes import WARP, Array, Lanes

SECTOR_BYTES = 32
BANK_BYTES = 4
WAVEFRONT_BYTES = 128  # 32 banks
Key = TypeVar("Key")


@dataclass
class Counts:
    """The cost of some instructions, summed over all the warps that executed them."""

    instructions: int = 0
    """Instructions issued, one per warp, whether or not a predicate turned them off."""
    sectors: int = 0
    """32-byte sectors of global memory that were read or written."""
    least_sectors: int = 0
    """The sectors that the same bytes would have needed if each warp's were contiguous."""
    bank_conflicts: int = 0
    """Shared-memory wavefronts beyond those that an access of that width always takes."""

    def add(self, other: Counts) -> None:
        self.instructions += other.instructions
        self.sectors += other.sectors
        self.least_sectors += other.least_sectors
        self.bank_conflicts += other.bank_conflicts


class Counters(Counts):
    """The `Counts` of a whole run, with the same figures by opcode, PTX line and source line.

    `run_ptx` returns them, and a simulated `device` keeps those of its latest launch.
    """

    def __init__(self, executed: list[tuple[list[Site], int]], traffic: dict[Site, Counts]):
        super().__init__(sum(len(sites) * warps for sites, warps in executed))
        for counts in traffic.values():
            self.add(counts)
        self._executed, self._traffic = executed, traffic

    @cached_property
    def by_opcode(self) -> Counter[str]:
        """Instructions by their whole opcode, such as `ld.global.v4.b32`."""
        grouped = self._group(lambda site: site.opcode)
        return Counter({opcode: counts.instructions for opcode, counts in grouped.items()})

    @cached_property
    def by_ptx_line(self) -> dict[int, Counts]:
        """The counts of each line of the PTX that ran."""
        return self._group(lambda site: site.line)

    @cached_property
    def by_source_line(self) -> dict[tuple[str, int], Counts]:
        """By file and line, for the instructions that have a `.loc`."""
        grouped = self._group(lambda site: site.source[:2] if site.source else None)
        return {line: counts for line, counts in grouped.items() if line}

    def count(self, prefix: str) -> int:
        r"""How many instructions of one kind were issued, at one for each warp.

        Args:
            prefix: Whole parts from the start of an opcode, such as "ld.global".

        Returns:
            Their number, which is 0 if there were none.

        Example:
            ```python
            ptx = ".version 8.0\n.target sm_80\n.entry k() { bar.sync 0; ret; }"
            assert ct.sim.run_ptx(ptx, grid=(3,), block=(64,), args=[]).count("bar") == 6
            ```
        """
        return sum(n for op, n in self.by_opcode.items() if f"{op}.".startswith(f"{prefix}."))

    def _group(self, key: Callable[[Site], Key]) -> dict[Key, Counts]:
        groups: dict[Key, Counts] = defaultdict(Counts)
        for sites, warps in self._executed:
            for site in sites:
                groups[key(site)].instructions += warps
        for site, counts in self._traffic.items():
            groups[key(site)].add(counts)
        return dict(groups)


class Meter:
    """Counts memory traffic. Address patterns repeat, so the cost of each is remembered."""

    def __init__(self) -> None:
        self.traffic: dict[Site, Counts] = defaultdict(Counts)
        self._costs: dict[tuple[object, ...], tuple[int, ...]] = {}

    def global_access(self, site: Site, lanes: Lanes, address: Array, size: int) -> None:
        moved, least = self._cost(_sectors, lanes, address, size)
        self.sectors(site, moved, least)

    def sectors(self, site: Site, moved: int, least: int) -> None:
        counts = self.traffic[site]
        counts.sectors += moved
        counts.least_sectors += least

    def shared_access(self, site: Site, lanes: Lanes, address: Array, size: int) -> None:
        (conflicts,) = self._cost(_bank_conflicts, lanes, address.astype(np.int32), size)
        self.traffic[site].bank_conflicts += conflicts

    def _cost(
        self, rule: Callable[[Array, int], tuple[int, ...]], lanes: Lanes, address: Array, size: int
    ) -> tuple[int, ...]:
        # Moving all addresses by whole sectors changes neither cost.
        pattern = address - (address[0] & -SECTOR_BYTES)
        key = (rule, size, lanes.ballots.tobytes(), pattern.tobytes())
        if key not in self._costs:
            if len(self._costs) > 512:
                self._costs.clear()
            padded = np.full(len(lanes.mask), -1, address.dtype)
            padded[lanes.index] = address
            self._costs[key] = rule(padded, size)
        return self._costs[key]


def _distinct(rows: Array) -> Array:
    """Mark the first of each value in sorted rows. Idle lanes are negative, and never marked."""
    first: Array = rows >= 0
    first[:, 1:] &= rows[:, 1:] != rows[:, :-1]
    return first


def _sectors(address: Array, size: int) -> tuple[int, int]:
    rows = np.sort(address.reshape(-1, WARP))
    touched_bytes = _distinct(rows).sum(1) * size
    least = (touched_bytes + SECTOR_BYTES - 1) // SECTOR_BYTES
    return int(np.count_nonzero(_distinct(rows // SECTOR_BYTES))), int(least.sum())


def _bank_conflicts(address: Array, size: int) -> tuple[int]:
    """A warp is served in phases of 128 bytes. A phase repeats for each word that a bank owes."""
    width = max(size, BANK_BYTES)
    per_phase = WAVEFRONT_BYTES // width
    units = np.sort((address // width).reshape(-1, per_phase))
    bank = units % per_phase + per_phase * np.arange(len(units))[:, None]
    demand = np.bincount(bank[_distinct(units)], minlength=units.size).reshape(units.shape)
    return (int(np.maximum(demand.max(1) - 1, 0).sum()),)
