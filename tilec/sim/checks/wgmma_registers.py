"""Hazards on the registers that `wgmma` uses while other instructions go on.

An accumulator may not be touched, nor an A register written, until `wgmma.wait_group` has covered
the product; and any other use of either needs `wgmma.fence` before the next product. A plain `mov`
is no use of a register, since ptxas coalesces it: the copy inherits the state of the original.
But a copy of an A register may be overwritten, as that leaves the original as it is.
"""

import numpy as np

from tilec.sim.checks.clocks import WGMMA, Clocks
from tilec.sim.errors import SimError, Site
from tilec.sim.lanes import Array

_ACCUMULATING, _READING, _USED = range(3)


class WgmmaRegisters:
    def __init__(self, clocks: Clocks, registers: int):
        self.clocks = clocks
        # For each register and warp: the stamps of its last product as D, as A, and its last use.
        self.stamps = np.zeros((3, registers, clocks.warp_count), np.int64)
        self.fenced = np.full(clocks.warp_count, -1, np.int64)

    def fence(self, warps: Array) -> None:
        self.fenced[warps] = self.clocks.now

    def issue(self, site: Site, warps: Array, accumulators: list[int], a: list[int]) -> None:
        if (self.fenced[warps] < 0).any():
            raise SimError("the warp's first wgmma needs a wgmma.fence before it")
        used = self.stamps[_USED, accumulators + a][:, warps]
        late = used[used > self.fenced[warps]]
        if len(late):
            raise SimError(
                f"{site} takes a register that {self.clocks.site_of(late[0])} used, "
                "with no wgmma.fence between them"
            )
        self._check_idle(site, warps, _ACCUMULATING, a)
        stamp = self.clocks.tick(site)
        self.stamps[_ACCUMULATING, accumulators, warps[:, None]] = stamp
        if a:
            self.stamps[_READING, a, warps[:, None]] = stamp

    def use(self, site: Site, warps: Array, reads: list[int], writes: list[int]) -> None:
        self._check_idle(site, warps, _ACCUMULATING, reads + writes)
        if writes:
            self._check_idle(site, warps, _READING, writes)
        stamp = self.clocks.tick(site)
        for register in reads + writes:
            self.stamps[_USED, register, warps] = stamp

    def copy(self, warps: Array, target: int, source: int) -> None:
        self.stamps[:, target, warps] = self.stamps[:, source, warps]
        if target != source:
            self.stamps[_READING, target, warps] = 0

    def _check_idle(self, site: Site, warps: Array, role: int, registers: list[int]) -> None:
        issued = self.stamps[role].take(registers, axis=0).take(warps, axis=1)
        busy = issued > self.clocks.completed(WGMMA, warps)
        if busy.any():
            what = "uses an accumulator" if role == _ACCUMULATING else "overwrites an A register"
            raise SimError(
                f"{site} {what} of {self.clocks.site_of(issued[busy][0])}, which may still be "
                "running; it needs wgmma.commit_group and wgmma.wait_group between them"
            )
