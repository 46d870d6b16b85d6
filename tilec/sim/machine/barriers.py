"""Whatever makes a warp wait for others: barriers, mbarriers and the register pool.

Each object stands for one barrier in all the blocks of a batch, so its state is in arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilec.sim.blocks import Blocks
from tilec.sim.checks.clocks import CP_ASYNC, Clocks, Signal
from tilec.sim.checks.phases import Phases
from tilec.sim.errors import SimError, Site
from tilec.sim.lanes import WARP, Array, Lanes

MBARRIER_LIMIT = 2**20 - 1  # for both the arrival count and the pending bytes


@dataclass
class Waiter:
    site: Site
    lanes: Lanes
    wake: Callable[[Lanes], None]
    give_up: Callable[[Lanes], None] | None = None  # for a wait that may time out


class Waitable:
    def __init__(self, blocks: Blocks, clocks: Clocks | None):
        self.blocks, self.clocks = blocks, clocks
        self.waiters: list[Waiter] = []

    def per_block(self, warp: Array, amounts: Array | None = None, shift: int = 0) -> Array:
        """Sum amounts, or count entries, by the block of each warp or the one at a shift."""
        return np.bincount(self.blocks.of(warp, shift), amounts, self.blocks.total).astype(np.int64)

    def wake(self, chosen: Array, acquire: object = None) -> None:
        """Wake the waiters in the chosen blocks or warps, and pass them a table of clocks."""
        waiters, self.waiters = self.waiters, []
        for waiter in waiters:
            woken = waiter.lanes
            if not chosen.all():
                threads = chosen.repeat(len(woken.mask) // len(chosen))
                woken, waiter.lanes = woken.where(threads), woken.where(threads, False)
                if waiter.lanes:
                    self.waiters.append(waiter)
            if woken:
                if self.clocks and acquire:
                    self.clocks.acquire_from(acquire, woken.warps)
                waiter.wake(woken)


class Barrier(Waitable):
    """One of a block's sixteen numbered barriers. It counts whole warps."""

    def __init__(self, blocks: Blocks, clocks: Clocks | None):
        super().__init__(blocks, clocks)
        self.arrived = np.zeros(blocks.total, np.int64)
        self.expected = np.zeros(blocks.total, np.int64)  # 0 stands for all the live warps
        self.votes = np.zeros((2, blocks.total), np.int64)  # of `bar.red`: against, and for

    def arrive(self, lanes: Lanes, expected: Array | int) -> None:
        arrivals = self.per_block(lanes.warps)
        if (self.expected != expected)[(self.arrived > 0) & (arrivals > 0)].any():
            raise SimError("warps meet at one barrier with different thread counts")
        self.expected = np.where(arrivals > 0, expected, self.expected)
        self.arrived += arrivals
        if self.clocks:
            self.clocks.release_to(self, lanes.warps)

    def settle(self, live: Lanes) -> None:
        """Release the blocks in which everyone has arrived."""
        needed = np.where(self.expected, self.expected, self.per_block(live.warps))
        if (self.arrived > needed)[self.expected > 0].any():
            raise SimError("more threads arrive at the barrier than its thread count")
        done = (self.arrived >= needed) & (self.arrived > 0)
        if not done.any():
            return
        if self.clocks and len(live.warps) < self.clocks.warp_count:
            awaits_all = done & (self.expected == 0)
            exited = (live.ballots == 0) & awaits_all.repeat(self.blocks.warps)
            self.clocks.release_to(self, exited.nonzero()[0])
        self.wake(done, acquire=self)
        self.arrived[done] = self.votes[:, done] = 0
        if self.clocks:
            self.clocks.table(self, self.blocks.total)[done] = 0


class ClusterBarrier(Waitable):
    """A cluster's one barrier. It counts threads, and those that have exited are not awaited."""

    def __init__(self, blocks: Blocks, clocks: Clocks | None):
        super().__init__(blocks, clocks)
        # By thread: whether it has arrived in this phase; whether a wait is to follow an arrival.
        self.arrived, self.due = np.zeros((2, blocks.total * blocks.warps * WARP), bool)
        self.completed = (self, "completed")

    def arrive(self, lanes: Lanes, release: bool) -> None:
        if lanes.pick(self.due).any():
            raise SimError("a thread arrives at the cluster barrier again, with no wait between")
        self.arrived |= lanes.mask
        self.due |= lanes.mask
        if self.clocks:
            self.clocks.release_to(self, lanes.warps, Signal(release, wide=True, shift=None))

    def wait(self, waiter: Waiter) -> None:
        if not waiter.lanes.pick(self.due).all():
            raise SimError("deadlock: a thread waits at the cluster barrier but has not arrived")
        self.due &= ~waiter.lanes.mask
        go_on = waiter.wake

        def wake(lanes: Lanes) -> None:
            if self.clocks:
                self.clocks.acquire_wide(lanes.warps)
            go_on(lanes)

        waiter.wake = wake
        self.waiters.append(waiter)
        self.wake(~self.arrived, acquire=self.completed)

    def settle(self, live: Lanes) -> None:
        blocks, arrived = self.blocks, self.arrived.reshape(self.blocks.clusters, -1)
        done = arrived.any(1) & (arrived >= live.mask.reshape(arrived.shape)).all(1)
        if not done.any():
            return
        if self.clocks:
            exited = ~self.arrived.reshape(-1, WARP).any(1) & done.repeat(blocks.cluster_warps)
            if exited.any():
                self.clocks.release_to(self, exited.nonzero()[0], Signal(wide=True, shift=None))
            rows, clocks = done.repeat(blocks.per_cluster), self.clocks.table(self, blocks.total)
            self.clocks.table(self.completed, blocks.total)[rows] = clocks[rows]
        arrived[done] = False
        self.wake(done, acquire=self.completed)


class Mbarrier(Waitable):
    """The mbarrier at one shared address. A phase ends when no arrival and no byte is pending.

    A `shift` says that the lanes act on the mbarrier of another block of their cluster.
    """

    def __init__(self, blocks: Blocks, clocks: Clocks | None):
        super().__init__(blocks, clocks)
        self.count, self.pending, self.bytes, self.phase = np.zeros((4, blocks.total), np.int64)
        self._init_stamp, self._init_warp = np.zeros((2, blocks.total), np.int64)
        self.completed = (self, "completed")  # names the clocks of the phases that have ended
        self.phases = Phases(clocks, self) if clocks else None

    def initialise(self, site: Site, lanes: Lanes, count: Array) -> None:
        if count.min() < 1 or count.max() > MBARRIER_LIMIT:
            raise SimError("an mbarrier's arrival count must be from 1 to 2^20 - 1")
        block, warp = self.blocks.of(lanes.warp), lanes.warp % self.blocks.cluster_warps
        self.count[block] = self.pending[block] = count
        self.bytes[block] = self.phase[block] = 0
        if self.clocks:
            self._init_stamp[block], self._init_warp[block] = self.clocks.tick(site), warp
            for name in (self, self.completed):
                self.clocks.table(name, self.blocks.total)[block] = 0
        if self.phases:
            self.phases.forget(block)

    def check_initialised(self, site: Site, lanes: Lanes, shift: int) -> None:
        block = self.blocks.of(lanes.warps, shift)
        if not self.count[block].all():
            raise SimError("the mbarrier has not been initialised; is a barrier missing?")
        if self.clocks:
            stamp = self._init_stamp[block]
            early = ~self.clocks.knows_of_init(lanes.warps, self._init_warp[block], stamp)
            if early.any():
                missing = "fence.mbarrier_init and a cluster barrier" if shift else "a barrier"
                raise SimError(
                    f"race on an mbarrier: {site} in {self.blocks.name(lanes.warps[early][0])} is "
                    f"unordered with {self.clocks.site_of(stamp[early][0])}; "
                    f"it needs {missing} between them"
                )

    def expect(self, lanes: Lanes, amounts: Array, shift: int) -> None:
        self.bytes += self.per_block(lanes.warp, amounts, shift)
        if np.abs(self.bytes).max() > MBARRIER_LIMIT:
            raise SimError("an mbarrier's pending bytes must stay within 2^20 - 1")

    def arrive(self, site: Site, lanes: Lanes, counts: Array | None, how: Signal) -> None:
        if self.phases:
            self.phases.arrive(site, lanes.warps, how.shift or 0)
        self.pending -= self.per_block(lanes.warp, counts, how.shift or 0)
        if self.pending.min() < 0:
            raise SimError("more arrivals at the mbarrier in one phase than its count")
        if self.clocks:
            self.clocks.release_to(self, lanes.warps, how, by=lanes)
        self.settle()

    def track_cp_async(self, lanes: Lanes) -> None:
        """Make the current phase cover the lanes' earlier `cp.async` copies."""
        if self.clocks:
            self.clocks.release_to(self, lanes.warps, also=CP_ASYNC)

    def complete_copy(self, lanes: Lanes, size: int, shift: int, receiver: int) -> None:
        """Each lane's copy has delivered `size` bytes, to the block at the shift `receiver`."""
        self.expect(lanes, np.full(lanes.count, -size), shift)
        if clocks := self.clocks:
            agents = clocks.agents(self, lanes.warps, shift)
            clocks.owe(self.blocks.of(lanes.warps, receiver), agents)
            clocks.release_to(self, lanes.warps, Signal(shift=shift))
            blocks = self.blocks.of(lanes.warps, shift)
            clocks.table(self, self.blocks.total)[blocks, :, agents] = clocks.now
        self.settle()

    def settle(self) -> None:
        done = (self.pending == 0) & (self.bytes == 0) & (self.count > 0)
        if done.any():
            self.phase += done
            self.pending[done] = self.count[done]
            if self.clocks:
                clocks = self.clocks.table(self, self.blocks.total)
                self.clocks.table(self.completed, self.blocks.total)[done] = clocks[done]
            if self.phases:
                self.phases.end(done)
            self.wake(done, acquire=self.completed)


class RegisterPool(Waitable):
    """The registers that `setmaxnreg` moves between a block's warps, counted per thread."""

    def __init__(self, blocks: Blocks, initial: int):
        super().__init__(blocks, None)
        self.held = np.full(blocks.total * blocks.warps, initial)
        self.wanted = self.held.copy()
        self.capacity = initial * blocks.warps

    def request(self, lanes: Lanes, count: int, increase: bool) -> None:
        held = self.held[lanes.warps]
        if (held > count).any() if increase else (held < count).any():
            verb = "inc cannot lower" if increase else "dec cannot raise"
            raise SimError(f"setmaxnreg.{verb} the register count, here to {count}")
        self.wanted[lanes.warps] = count

    def settle(self) -> None:
        np.minimum(self.held, self.wanted, out=self.held)
        held, wanted = (x.reshape(self.blocks.total, -1) for x in (self.held, self.wanted))
        for warp in np.flatnonzero((wanted > held).any(0)):
            fits = held.sum(1) + wanted[:, warp] - held[:, warp] <= self.capacity
            held[fits, warp] = wanted[fits, warp]
        self.wake(self.held == self.wanted)

    def check_not_overdrawn(self) -> None:
        for waiter in self.waiters:
            wanted = self.wanted.reshape(self.blocks.total, -1).sum(1).max()
            raise SimError(
                f"the register pool is overdrawn: setmaxnreg asks for {wanted * WARP} registers "
                f"in all, but .maxnreg gives the block {self.capacity * WARP}"
            ).at(waiter.site)
