"""What the clocks must know besides, once the blocks of a cluster reach into each other.

Any signal between blocks orders reads and asynchronous work. Three things need more, and each has
columns of its own, one per warp, which travel with the rest of a clock:

- An ordinary write is seen by another block only through a release and an acquire at cluster
  scope. The release fills `OFFERED`, and the acquire moves that into `VISIBLE`.
- A block is known to have started, and its mbarriers to be ready, through `INITIALISED`. It is 1
  from the start, `fence.mbarrier_init` advances it, and even a relaxed arrival passes it on.
- A block must outlive what others do to it. `TOUCHED` holds the last such deed of each warp.
  Arrivals of a narrower scope may overtake each other, so a wait for one says nothing of those at
  another mbarrier. The table `SENT` keeps them for the warp's next release at cluster scope.
"""

from collections.abc import Hashable

import numpy as np

from tilec.sim.blocks import Blocks
from tilec.sim.checks.clocks import AT_FENCE, ORDERED, THREADS, Arrivals, Clocks, Signal
from tilec.sim.errors import SimError, Site
from tilec.sim.lanes import Array

OFFERED, VISIBLE, INITIALISED, TOUCHED = "offered", "visible", "initialised", "touched"
SENT = "sent"


class ClusterClocks(Clocks):
    def __init__(self, blocks: Blocks):
        super().__init__(blocks)
        for kind in (OFFERED, VISIBLE, INITIALISED, TOUCHED):
            self.column(kind)
        warps = np.arange(self.warp_count)
        self.known[warps, ORDERED, self.agents(INITIALISED, warps)] = 1
        self._neighbours = blocks.rank(warps)[:, None] == blocks.rank(warps[: self.team])

    def signal(self, warps: Array, how: Signal, also: str | None = None) -> Array:
        clocks = super().signal(warps, how, also)
        offered, visible = self.part(clocks, OFFERED), self.part(clocks, VISIBLE)
        if not how.release:
            self.part(clocks, INITIALISED)[:] = self.part(self.known, INITIALISED)[warps]
        elif how.wide:
            offered[:] = np.where(self._neighbours[warps], self.part(clocks, THREADS), visible)
            np.maximum(clocks, self.table(SENT, self.warp_count)[warps], out=clocks)
        else:
            offered[:] = self.part(self.table(AT_FENCE, self.warp_count), OFFERED)[warps]
        if how.shift != 0:
            visible[:] = 0
        if how.shift:  # whoever sees an arrival knows that it is over
            rows, agents = np.arange(len(warps)), self.agents(TOUCHED, warps)
            clocks[rows, ORDERED, agents] = self.known[warps, ORDERED, agents]
        return clocks

    def acquire_wide(self, warps: Array) -> None:
        visible, offered = self.part(self.known, VISIBLE), self.part(self.known, OFFERED)
        visible[warps] = np.maximum(visible[warps], offered[warps])
        self._snapshot = None

    def seen(self, warp: Array, agent: Array) -> Array:
        """The stamp up to which a warp sees an agent's writes, if they are ordered before it."""
        owner = self.owners[agent]
        foreign = (owner >= 0) & ~self._neighbours[warp, owner]
        return np.where(foreign, self.part(self.known, VISIBLE)[warp, owner], self.now)

    def snapshot(self) -> Array:
        if self._snapshot is None:
            seen = self.seen(np.arange(self.warp_count)[:, None], np.arange(self.width))
            self._snapshot = np.minimum(super().snapshot(), seen)
        return self._snapshot

    def fence_mbarrier_init(self, warps: Array) -> None:
        self.known[warps, ORDERED, self.agents(INITIALISED, warps)] = self.now

    def knows_of_init(self, warps: Array, initialiser: Array, stamp: Array) -> Array:
        fenced = stamp <= self.part(self.known, INITIALISED)[warps, initialiser]
        ordered = super().knows_of_init(warps, initialiser, stamp)
        return fenced | (ordered & (stamp <= self.seen(warps, initialiser)))

    def check_started(self, site: Site, warps: Array, ranks: Array) -> None:
        heard = self.part(self.known, INITIALISED)[warps]
        heard = heard.reshape(len(warps), -1, self.blocks.warps)[np.arange(len(warps)), ranks]
        if (unheard := ~heard.any(1)).any():
            raise SimError(
                f"{site} in {self.blocks.name(warps[unheard][0])} reaches the block of rank "
                f"{ranks[unheard][0]}, which may not have started; it needs a cluster barrier first"
            )

    def touch(self, site: Site, warps: Array, shift: int) -> None:
        """The warps reach into the block at a shift from theirs."""
        targets = self.blocks.of(warps, shift)
        self.check_started(site, warps, targets % self.blocks.per_cluster)
        self.owe(targets, self.advance(TOUCHED, site, warps))

    def send_arrival(self, mbarrier: Hashable, warps: Array, shift: int) -> None:
        """The warps arrive at an mbarrier of the block at a shift from theirs."""
        targets, agents = (
            self.blocks.of(warps, shift),
            self.agents(Arrivals(mbarrier), warps, shift),
        )
        self.owe(targets, agents)
        self.table(mbarrier, self.blocks.total)[targets, ORDERED, agents] = self.now
        self.table(SENT, self.warp_count)[warps, ORDERED, agents] = self.now
