"""Whether every use of an mbarrier meets the same phase under every schedule.

An arrival names no phase and a wait names only a parity, so the order of the warps must do the
rest. With phase `n` in progress, on a GPU:

- an arrival that is not ordered after the end of `n - 1` may be counted in it;
- a wait for `n - 1` that is not ordered after the end of `n - 2` may pass while that is going on;
- a wait for `n - 1` that is not ordered before the end of `n` may come after it, and hang.

Each use advances the warp's own column of `USES`. To know of the end of a phase is to know of all
its arrivals and copies. Lanes that wait together may leave apart, so one that arrives alone vouches
for their wait only if they have converged since.
"""

from collections.abc import Hashable

import numpy as np

from tilec.sim.checks.clocks import ORDERED, USES, Clocks
from tilec.sim.errors import SimError, Site
from tilec.sim.lanes import Array, Lanes


class Phases:
    def __init__(self, clocks: Clocks, mbarrier: Hashable):
        self.clocks, self.mbarrier = clocks, mbarrier
        clocks.column(USES)
        # By block: the stamps that ended the last phase and the one before, and of their copies.
        self._ended = np.zeros((2, clocks.blocks.total, clocks.team + 1), np.int64)
        self._waits = np.zeros(clocks.warp_count, np.int64)  # each warp's last

    def forget(self, blocks: Array) -> None:
        self._ended[:, blocks] = self._waits.reshape(self.clocks.blocks.total, -1)[blocks] = 0

    def arrive(self, site: Site, warps: Array, shift: int) -> None:
        self._check_after(site, warps, shift, 0, "may be counted in the phase before")
        self.clocks.advance(USES, site, warps)

    def start_wait(self, site: Site, warps: Array, blocked: bool) -> None:
        """A wait that is `blocked` is for the phase in progress, and any other for the last."""
        self._check_after(site, warps, 0, 0 if blocked else 1, "may pass a phase too early")

    def finish_wait(self, site: Site, lanes: Lanes) -> None:
        self.clocks.waited(site, lanes)
        self._waits[lanes.warps] = self.clocks.now

    def end(self, done: Array) -> None:
        clocks, blocks = self.clocks, done.nonzero()[0]
        heard = self._view(clocks.table(self.mbarrier, len(done)), blocks, blocks)
        self._ended[1, blocks], self._ended[0, blocks] = self._ended[0, blocks], heard
        warps = blocks[:, None] * clocks.blocks.warps + np.arange(clocks.blocks.warps)
        late = self._waits[warps] > np.take_along_axis(heard, warps % clocks.team, 1)
        if late.any():
            warp = warps[late][0]
            raise SimError(
                f"race on an mbarrier: its next phase may end before "
                f"{clocks.site_of(self._waits[warp])} in {clocks.blocks.name(warp)} has seen the "
                "last one, and then that wait hangs; each of its lanes must come before an arrival"
            )

    def _view(self, table: Array, rows: Array, blocks: Array) -> Array:
        """From each row of clocks: the uses, and the copies that signal a block's mbarrier."""
        clocks, view = self.clocks, np.zeros((len(rows), self.clocks.team + 1), np.int64)
        view[:, :-1] = clocks.part(table, USES)[rows]
        if self.mbarrier in clocks.columns:
            copies = clocks.columns[self.mbarrier] + blocks % clocks.blocks.per_cluster
            view[:, -1] = table[rows, ORDERED, copies]
        return view

    def _check_after(self, site: Site, warps: Array, shift: int, age: int, danger: str) -> None:
        clocks, blocks = self.clocks, self.clocks.blocks.of(warps, shift)
        ended = self._ended[age, blocks]
        unknown = ended > self._view(clocks.known, warps, blocks)
        if unknown.any():
            warp = warps[unknown.any(1)][0]
            raise SimError(
                f"race on an mbarrier: {site} in {clocks.blocks.name(warp)} "
                f"{danger}, as it is unordered with {clocks.site_of(ended[unknown][0])}"
            )
