"""Vector clocks: which earlier accesses each warp is ordered after.

Asynchronous work is done at issue, so a missing wait leaves the numbers right, and only these
clocks reveal it. An *agent* is whatever accesses memory within a cluster, which is one block unless
the kernel says otherwise: a warp, one of a warp's asynchronous queues, or the TMA loads that signal
one mbarrier. An access gets a *stamp*, the batch's time plus the lane.
It is ordered before a warp if its stamp is at most that warp's clock for its agent. A warp's clock
for itself is the last time that its lanes synchronised.

Every clock has two planes. `ORDERED` is as above. `FENCED` counts only what has also passed a
`fence.proxy.async` on its way, which TMA and wgmma need after an ordinary access.

A lane that signals alone speaks for its warp only up to the time when the lanes last met. What it
has done since then travels in the columns `ALONE`.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilec.sim.blocks import Blocks
from tilec.sim.errors import SimError, Site
from tilec.sim.lanes import WARP, Array, Lanes

ORDERED, FENCED = 0, 1
THREADS, CP_ASYNC, WGMMA = "threads", "cp.async", "wgmma"
TCGEN05 = "tcgen05"  # its products and copies
ALLOCATOR = "tcgen05.alloc"  # it writes an address, which needs no proxy fence
BULK_READ, BULK_WRITE = "TMA store's read", "TMA store's write"
MAX_GROUPS = 64  # the most that a `wait_group` may leave pending
USES = "uses of mbarriers"  # columns that even a relaxed arrival passes on; see `phases`
ALONE = "alone"  # columns that hold only for the lanes in `Clocks.signallers`
AT_FENCE = "at fence"  # the table of what each warp had to release at its last fence
AWAITED = "awaited"  # the table of what a lane has waited for, and its warp learns when they meet
_FLAG_BUCKETS = 17


class Signal(NamedTuple):
    """How an arrival passes on what its warp knows."""

    release: bool = True  # or it is relaxed, and passes on only what a fence has released
    wide: bool = False  # its scope is the cluster, or more
    shift: int | None = 0  # of the block that it goes to; None for every block of the cluster


RELEASE = Signal()


@dataclass(frozen=True)
class Arrivals:
    """The kind of agent that stands for other blocks' arrivals at one mbarrier."""

    mbarrier: Hashable


class Clocks:
    def __init__(self, blocks: Blocks):
        self.blocks, self.team = blocks, blocks.cluster_warps
        self.warp_count = blocks.total * blocks.warps
        self.sites = [Site(0, "launch")]  # the instruction behind each time
        self.now = WARP - 1  # the last stamp handed out
        self.width = self.team
        self.owners = np.arange(self.team)  # each agent's warp in its cluster; -1 if it has none
        self.columns: dict[Hashable, int] = {THREADS: 0}
        self._tables: dict[Hashable, Array] = {}
        self.known = self.table(THREADS, self.warp_count)
        self.awaited = self.table(AWAITED, self.warp_count)
        self.signallers = np.zeros(self.warp_count, np.uint32)  # the lanes that signalled alone
        # By warp: the lanes that have waited on an mbarrier since it converged, and from when.
        self._waiters = np.zeros(self.warp_count, np.uint32)
        self._waiting_since = np.zeros(self.warp_count, np.int64)
        self.of_lanes = [THREADS]  # the kinds of work that each lane passes on for itself
        self._queues: dict[str, _Queue] = {}
        self._snapshot: Array | None = None

    def tick(self, site: Site) -> int:
        """Start an access, and return the stamp of its lane 0."""
        self.mark(site)
        return self.now - (WARP - 1)

    def mark(self, site: Site) -> None:
        """Give a time of its own to something that is no access."""
        self.sites.append(site)
        self.now += WARP

    def site_of(self, stamp: int) -> Site:
        return self.sites[stamp // WARP]

    def table(self, name: Hashable, rows: int) -> Array:
        """Clocks, indexed by row, plane and agent. A new agent replaces every table."""
        if name not in self._tables:
            self._tables[name] = np.zeros((rows, 2, self.width), np.int64)
        return self._tables[name]

    def column(self, kind: Hashable) -> int:
        """The first of a kind's agents. A name has one per warp, and an mbarrier one per block."""
        if kind not in self.columns:
            self.columns[kind] = self.width
            by_warp = isinstance(kind, str)
            owners = np.arange(self.team) if by_warp else np.full(self.blocks.per_cluster, -1)
            self.owners = np.concatenate([self.owners, owners])
            self.width = len(self.owners)
            for name, old in self._tables.items():
                self._tables[name] = np.zeros((len(old), 2, self.width), np.int64)
                self._tables[name][:, :, : old.shape[2]] = old
            self.known, self.awaited = self._tables[THREADS], self._tables[AWAITED]
            self._snapshot = None
        return self.columns[kind]

    def agents(self, kind: Hashable, warps: Array, shift: int = 0) -> Array:
        """Who acts for each warp. `shift` says which block's mbarrier is meant."""
        if isinstance(kind, str):
            return self.column(kind) + warps % self.team
        return self.column(kind) + self.blocks.rank(warps, shift)

    def part(self, clocks: Array, kind: Hashable) -> Array:
        """A view of the `ORDERED` columns of a kind that has one for each warp."""
        return clocks[:, ORDERED, self.columns[kind] :][:, : self.team]

    def advance(self, kind: str, site: Site, warps: Array) -> Array:
        """Move each warp's own column of a kind to a new time, and return those agents."""
        self.mark(site)
        agents = self.agents(kind, warps)
        self.known[warps, ORDERED, agents] = self.now
        return agents

    def describe(self, agent: int) -> tuple[Hashable, str]:
        """An agent's kind, and its name in a message."""
        kind, first = [entry for entry in self.columns.items() if entry[1] <= agent][-1]
        return kind, self.blocks.name(agent - first) if isinstance(kind, str) else "the TMA unit"

    def snapshot(self) -> Array:
        """The warps' `ORDERED` clocks as they are now, for a check that is made later."""
        if self._snapshot is None:
            self._snapshot = np.maximum(self.known[:, ORDERED], self.awaited[:, ORDERED])
            if ALONE in self.columns:  # in global memory, any lane speaks for its warp
                threads = self._snapshot[:, : self.team]
                np.maximum(threads, self.part(self.known, ALONE), out=threads)
        return self._snapshot

    def sync_lanes(self, warps: Array) -> None:
        """The lanes of each warp meet, as at `bar.warp.sync`."""
        self.known[warps], self._snapshot = self.release(warps), None

    def waited(self, site: Site, lanes: Lanes) -> None:
        """The lanes have passed a wait on an mbarrier, though on a GPU not all at once."""
        self._waiting_since[self._waiters == 0] = self.now
        self._waiters |= lanes.ballots
        self.advance(USES, site, lanes.warps)

    def converge(self, warps: Array) -> None:
        """An instruction awaits every lane. It orders no memory, but all have left their waits."""
        self._waiters[warps] = 0

    def release(self, warps: Array, also: str | None = None) -> Array:
        """What each warp passes on when it signals: all it knows, and all it has done."""
        rows, queue = np.arange(len(warps)), self.agents(also, warps) if also else None
        clocks = np.maximum(self.known[warps], self.awaited[warps])
        clocks[rows, ORDERED, warps % self.team] = self.now
        if queue is not None:
            clocks[rows, ORDERED, queue] = self.now
        return clocks

    def signal(self, warps: Array, how: Signal, also: str | None = None) -> Array:
        """What each warp's arrival carries."""
        if how.release:
            return self.release(warps, also)
        clocks = self.table(AT_FENCE, self.warp_count)[warps]
        if USES in self.columns:
            self.part(clocks, USES)[:] = self.part(self.known, USES)[warps]
        return clocks

    def _without_other_lanes(self, released: Array, by: Lanes) -> None:
        """Take out of a signal what the rest of each warp has done since its lanes met."""
        rows, warps = np.arange(len(by.warps)), by.warps
        self.signallers |= by.ballots
        released[rows, :, self.agents(ALONE, warps)] = released[rows, :, warps % self.team]
        met = self.known[warps, ORDERED, warps % self.team]
        for kind in self.of_lanes:
            own = rows, slice(None), self.agents(kind, warps)
            released[own] = np.minimum(released[own], met[:, None])
        if (behind := (self._waiters & ~by.ballots)[warps] != 0).any():
            own = rows[behind], slice(None), self.agents(USES, warps[behind])
            released[own] = self._waiting_since[warps[behind], None]

    def heard_alone(self, warp: Array, agent: Array, stamp: Array, plane: int) -> Array:
        """Which accesses were by a lane that has signalled alone since, and the warp has heard."""
        if ALONE not in self.columns:
            return np.zeros(len(warp), bool)
        other = agent % self.team
        has_signalled = (self.signallers[warp - warp % self.team + other] >> (stamp % WARP)) & 1
        heard = self.known[warp, plane, self.columns[ALONE] + other]
        return (agent < self.team) & (has_signalled == 1) & (stamp <= heard)

    def release_to(
        self,
        name: Hashable,
        warps: Array,
        how: Signal = RELEASE,
        also: str | None = None,
        by: Lanes | None = None,
    ) -> None:
        """Merge the signals of warps, or `by` some of their lanes, into a row for each block."""
        alone = by if by and how.release and not by.whole_warps else None
        if alone:
            self.column(ALONE)
        blocks, released = self.blocks, self.signal(warps, how, also)
        if alone:
            self._without_other_lanes(released, alone)
        clocks = np.zeros_like(self.known)
        clocks[warps] = released
        table = self.table(name, blocks.total).reshape(blocks.clusters, -1, 2, self.width)
        merged = clocks.reshape(*table.shape[:2], -1, 2, self.width).max(2)
        if how.shift is None:
            merged = merged.max(1, keepdims=True)
        elif how.shift:
            merged = np.roll(merged, how.shift, 1)
        np.maximum(table, merged, out=table)

    def acquire(self, warps: Array, clocks: Array) -> None:
        self.known[warps] = np.maximum(self.known[warps], clocks)
        self._snapshot = None

    def acquire_from(self, name: Hashable, warps: Array) -> None:
        self.acquire(warps, self.table(name, self.blocks.total)[warps // self.blocks.warps])

    def acquire_wide(self, warps: Array) -> None:
        """Finish an acquire at cluster scope. With one block, that adds nothing."""

    def knows_of_init(self, warps: Array, initialiser: Array, stamp: Array) -> Array:
        """Whether each warp is ordered after the `mbarrier.init` by a warp of its cluster."""
        ordered = stamp <= self.known[warps, ORDERED, initialiser]
        ordered |= warps % self.team == initialiser
        if ordered.all():
            return ordered
        return ordered | self.heard_alone(warps, initialiser, stamp, ORDERED)

    def fence_proxy(self, warps: Array) -> None:
        self.known[warps, FENCED] = self.release(warps)[:, ORDERED]

    # Groups of asynchronous work. PTX keeps them per thread, and the clocks per warp.

    def queue(self, kind: str) -> _Queue:
        if kind not in self._queues:
            self._queues[kind] = _Queue(self.warp_count)
        return self._queues[kind]

    def commit(self, kind: str, warps: Array) -> None:
        queue = self.queue(kind)
        queue.commit_times[warps, queue.commits[warps] % (MAX_GROUPS + 1)] = self.now
        queue.commits[warps] += 1

    def wait(self, kind: str, warps: Array, pending: int) -> None:
        """Complete all groups but the latest `pending`."""
        queue, agents = self.queue(kind), self.agents(kind, warps)
        time = queue.commit_times[warps, (queue.commits[warps] - 1 - pending) % (MAX_GROUPS + 1)]
        time = np.maximum(time, self.completed(kind, warps))
        # A warp waits for `wgmma` as one. Any other wait covers only the thread's own work.
        (self.known if kind == WGMMA else self.awaited)[warps, ORDERED, agents] = time
        self._snapshot = None

    def completed(self, kind: str, warps: Array) -> Array:
        """The time up to which each warp has awaited its own queue."""
        own = warps, ORDERED, self.agents(kind, warps)
        return np.maximum(self.known[own], self.awaited[own])

    def finish(self, kind: str, warps: Array) -> None:
        """What the warps' agents of this kind have done is over, as every proxy sees it."""
        agents = self.agents(kind, warps)
        self.known[warps, :, agents] = self.now
        self._snapshot = None

    def check_exit(self, warps: Array) -> None:
        if BULK_READ in self._queues:
            issued = self._queues[BULK_READ].last_issue[warps]
            late = issued[issued > self.completed(BULK_READ, warps)]
            if len(late):
                raise SimError(
                    f"the warp exits while {self.site_of(late[0])} may still read shared memory; "
                    "commit it and await it with cp.async.bulk.wait_group"
                )

    def owe(self, blocks: Array, agents: Array) -> None:
        """These blocks may not end before what the agents have done so far is over."""
        self.table("owed", self.blocks.total)[blocks, ORDERED, agents] = self.now

    def check_nothing_owed(self) -> None:
        """A block's shared memory passes to another when it ends, so nothing may reach it late."""
        if "owed" not in self._tables:
            return
        owed = self._tables["owed"][:, ORDERED]
        late = owed > self.known[:, ORDERED].reshape(self.blocks.total, -1, self.width).max(1)
        if late.any():
            agent = late.any(0).nonzero()[0][-1]
            block = late[:, agent].argmax()
            site, (kind, who) = self.site_of(owed[block, agent]), self.describe(agent)
            if isinstance(kind, Arrivals) or (isinstance(kind, str) and kind != TCGEN05):
                source = f" in {who}" if isinstance(kind, str) else ""
                raise SimError(
                    f"the block of rank {block % self.blocks.per_cluster} exits while {site}"
                    f"{source} may still reach it; it needs a cluster barrier before its end"
                ).at(site)
            message = f"the block ends while {site} may still write shared memory"
            raise SimError(f"{message}; it needs {remedy(kind)}").at(site)

    # Flags in memory. A strong write publishes what its warp knew at its last fence, and a strong
    # read observes that, to take effect at the next fence. Addresses that share a bucket count as
    # one flag, which can hide a race but never invent one.

    def fence(self, warps: Array, acquire: bool, release: bool, wide: bool) -> None:
        if acquire:
            self.acquire(warps, self.table("observed", self.warp_count)[warps])
            if wide:
                self.acquire_wide(warps)
        if release:
            self.table(AT_FENCE, self.warp_count)[warps] = self.signal(warps, Signal(wide=wide))

    def publish(self, lanes: Lanes, address: Array) -> None:
        if AT_FENCE in self._tables:
            warps, flags = self._flags(lanes, address)
            table = self.table("flags", self.blocks.clusters * _FLAG_BUCKETS)
            np.maximum.at(table, flags, self._tables[AT_FENCE][warps])

    def observe(self, lanes: Lanes, address: Array) -> None:
        if "flags" in self._tables:
            warps, flags = self._flags(lanes, address)
            table = self.table("observed", self.warp_count)
            np.maximum.at(table, warps, self._tables["flags"][flags])

    def _flags(self, lanes: Lanes, address: Array) -> tuple[Array, Array]:
        pairs = np.unique(lanes.warp * _FLAG_BUCKETS + address % _FLAG_BUCKETS)
        warps, bucket = np.divmod(pairs, _FLAG_BUCKETS)
        return warps, warps // self.team * _FLAG_BUCKETS + bucket


class _Queue:
    def __init__(self, warps: int):
        self.commits = np.zeros(warps, np.int64)
        self.commit_times = np.zeros((warps, MAX_GROUPS + 1), np.int64)  # a ring
        self.last_issue = np.zeros(warps, np.int64)


def remedy(kind: Hashable) -> str:
    """What would order a later access after one by an agent of this kind."""
    waits: dict[Hashable, str] = {
        CP_ASYNC: "cp.async.wait_group and then a barrier",
        WGMMA: "wgmma.wait_group and then a barrier",
        TCGEN05: "tcgen05.commit and a wait on its mbarrier",
        BULK_READ: "cp.async.bulk.wait_group and then a barrier",
        BULK_WRITE: "cp.async.bulk.wait_group without .read and then a barrier",
    }
    return waits.get(
        kind, "a barrier" if isinstance(kind, str) else "a wait on the copy's mbarrier"
    )
