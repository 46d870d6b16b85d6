"""Races in global memory between blocks.

A clock for every pair of blocks would be too large, and most kernels have no conflict between
blocks at all. So accesses, fences and flags are only logged. Where two blocks do conflict, the log
is replayed to see whether the later one had heard of the earlier access, by this route:

    access, release fence, strong write of a flag -> strong read of the flag, acquire fence, access

A block counts as one agent here: what one of its threads has done or heard, all have. If the
kernel has clusters, then a whole cluster is what this file calls a block.
"""

import enum
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilec.sim.checks.access_log import ENTRY_COST, LOG_LIMIT, Cells, Pieces, RegionLogs
from tilec.sim.errors import SimError, Site
from tilec.sim.lanes import Array

WIDE_SCOPES = ("gpu", "sys")


class _Entry(NamedTuple):
    time: int
    first_block: int  # of the batch, from which `pieces` numbers its threads
    pieces: Pieces


class _Action(enum.IntEnum):
    """What happens in the replay. Those of one time take effect in this order."""

    ASK = 0  # the later access of a pair
    ACCESS = 1  # the earlier one
    FLAG = 2
    RELEASE = 3
    ACQUIRE = 4


class _Event(NamedTuple):
    time: int
    action: _Action
    blocks: Array
    details: Array | None = None  # for each block: a flag's address, or an access's number
    site: Site | None = None


class BlockRaces(RegionLogs):
    def __init__(self, grid: Sequence[int], threads_per_block: int, noun: str):
        super().__init__()
        self.grid, self.threads_per_block, self.noun = grid, threads_per_block, noun
        self._time = 0
        self._events: list[_Event] = []
        self._event_size = 0

    def record(self, region: int, first_block: int, pieces: Pieces) -> None:
        """Atomics must list their threads in the order in which they took effect."""
        self._time += 1
        self._append(region, _Entry(self._time, first_block, pieces))
        if pieces.site.scope in WIDE_SCOPES:
            blocks = first_block + pieces.thread // self.threads_per_block
            self._log(_Event(self._time, _Action.FLAG, blocks, region + pieces.offset, pieces.site))
        if self._sizes[region] > LOG_LIMIT:
            self._check_region(region)

    def fence(self, blocks: Array, *, acquire: bool, release: bool) -> None:
        for action, wanted in ((_Action.ACQUIRE, acquire), (_Action.RELEASE, release)):
            if wanted:
                self._time += 1
                self._log(_Event(self._time, action, blocks))

    def check(self) -> None:
        """Compare what is logged, and forget it. Earlier events order no later pair."""
        super().check()
        self._events, self._event_size = [], 0

    def _log(self, event: _Event) -> None:
        self._events.append(event)
        self._event_size += len(event.blocks) + ENTRY_COST
        if self._event_size > LOG_LIMIT:
            self.check()

    def _compare(self, region: int, log: list[_Entry]) -> None:
        cells, sites = Cells([entry.pieces for entry in log]), [e.pieces.site for e in log]
        first, second = cells.conflicts(cells.offset, [x.scope in WIDE_SCOPES for x in sites])
        block = cells.of_entries([e.first_block for e in log])
        block += cells.thread // self.threads_per_block
        apart = block[first] != block[second]
        first, second = first[apart], second[apart]
        differ = ~cells.agree(first, second)
        first, second = first[differ], second[differ]
        if not len(first):
            return
        time = cells.of_entries([e.time for e in log])
        # Nothing makes the non-coherent cache see a write.
        stale = cells.of_entries([".nc." in site.opcode for site in sites], second).nonzero()[0]
        earlier, later = ((time[side], block[side]) for side in (first, second))
        pair = stale[0] if len(stale) else _unordered_pair(self._events, earlier, later)
        if pair is not None:
            one, other = cells.pieces_of(first[pair]), cells.pieces_of(second[pair])
            address = region + int(cells.offset[second[pair]])
            raise self._race(one, other, address, block[first[pair]], block[second[pair]])

    def _race(self, one: Pieces, other: Pieces, address: int, *blocks: int) -> SimError:
        earlier, later = (
            tuple(map(int, np.unravel_index(block, self.grid, order="F"))) for block in blocks
        )
        return SimError(
            f"race between blocks: {other.site} in {self.noun} {later} "
            f"{'writes' if other.writes else 'reads'} address {address:#x}, unordered with the "
            f"{'write' if one.writes else 'read'} by {one.site} in {self.noun} {earlier}; "
            "both must be atomic, or have a release and an acquire between them, at device scope"
        ).at(other.site)


def _unordered_pair(
    events: list[_Event], earlier: tuple[Array, Array], later: tuple[Array, Array]
) -> int | None:
    """The first pair of accesses, each a time and a block, that `events` do not order."""
    accesses, number = np.unique(np.stack(earlier), axis=1, return_inverse=True)
    questions, pairs = np.unique(np.stack([*later, number]), axis=1, return_index=True)
    script = [
        *events,
        *_by_time(_Action.ACCESS, accesses[0], accesses[1], np.arange(accesses.shape[1])),
        *_by_time(_Action.ASK, questions[0], questions[1], np.stack([questions[2], pairs], 1)),
    ]
    return _Replay().run(sorted(script, key=lambda event: event[:2]))


def _by_time(action: _Action, time: Array, blocks: Array, details: Array) -> list[_Event]:
    """For columns that are sorted by time."""
    times, starts = np.unique(time, return_index=True)
    parts = zip(times, np.split(blocks, starts[1:]), np.split(details, starts[1:]), strict=True)
    return [_Event(int(at), action, these, their) for at, these, their in parts]


class _Replay:
    """What has been heard of is a set of accesses, kept as the bits of an integer."""

    def __init__(self) -> None:
        # By block: what it is ordered after; as of its last release; what awaits its next acquire.
        self.known: dict[int, int] = defaultdict(int)
        self.released: dict[int, int] = defaultdict(int)
        self.observed: dict[int, int] = defaultdict(int)
        # By flag: what its writers had released, and those writes themselves.
        self.carried: dict[int, int] = defaultdict(int)
        self.written: dict[int, int] = defaultdict(int)
        self.latest: dict[int, tuple[int, int]] = {}  # by block: its last access's time and bit

    def run(self, script: list[_Event]) -> int | None:
        for time, action, blocks, details, site in script:
            if details is None:
                for block in set(blocks.tolist()):
                    if action is _Action.ACQUIRE:
                        self.known[block] |= self.observed[block]
                    else:
                        self.released[block] = self.known[block]
                continue
            for block, detail in zip(blocks.tolist(), details.tolist(), strict=True):
                if site:
                    self._flag(time, block, detail, site)
                elif action is _Action.ACCESS:
                    self.known[block] |= 1 << detail
                    self.latest[block] = time, 1 << detail
                elif not (self.known[block] >> detail[0]) & 1:
                    return int(detail[1])
        return None

    def _flag(self, time: int, block: int, address: int, site: Site) -> None:
        if site.opcode.startswith(("ld", "atom")):
            self.observed[block] |= self.carried[address]
            self.known[block] |= self.written[address]  # to see a write is to come after it
        if not site.opcode.startswith("ld"):
            self.carried[address] |= self.released[block]
            at, bit = self.latest.get(block, (0, 0))
            if at == time:
                self.written[address] |= bit
