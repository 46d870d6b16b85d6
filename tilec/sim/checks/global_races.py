"""Races in global memory between the threads of one block, or of one cluster.

Accesses are logged with the clocks of their time, and compared when the batch ends or the log is
full. They also go on to the check between clusters.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from tilec.sim.checks.access_log import LOG_LIMIT, Cells, Pieces, RegionLogs
from tilec.sim.checks.block_races import BlockRaces
from tilec.sim.checks.clocks import THREADS, Clocks, remedy
from tilec.sim.errors import SimError
from tilec.sim.lanes import WARP, Array


class _Entry(NamedTuple):
    pieces: Pieces
    stamp: int
    clocks: Array
    kind: Hashable
    shift: int


class GlobalRaces(RegionLogs):
    def __init__(self, clocks: Clocks, blocks: BlockRaces | None, first_cluster: int):
        super().__init__()
        self.clocks, self.blocks, self.first_cluster = clocks, blocks, first_cluster

    def record(self, region: int, pieces: Pieces, kind: Hashable = THREADS, shift: int = 0) -> None:
        """Log pieces at offsets from the address `region`. `shift` is that of an mbarrier."""
        if self.blocks:
            self.blocks.record(region, self.first_cluster, pieces)
        self.clocks.column(kind)
        stamp, known = self.clocks.tick(pieces.site), self.clocks.snapshot()
        log = self._logs[region]
        if not log or log[-1].clocks is not known:
            self._sizes[region] += known.size // 4
        self._append(region, _Entry(pieces, stamp, known, kind, shift))
        if self._sizes[region] > LOG_LIMIT:
            self._check_region(region)

    def _compare(self, region: int, log: list[_Entry]) -> None:
        comparison, blocks = _Comparison(self.clocks, region, log), self.clocks.blocks
        comparison.check(blocks.warps, weak=(None,))
        if blocks.per_cluster > 1:
            comparison.check(blocks.cluster_warps, weak=(None, "cta"))


class _Comparison:
    def __init__(self, clocks: Clocks, region: int, log: list[_Entry]):
        self.clocks, self.region, self.log = clocks, region, log
        self.cells = Cells([entry.pieces for entry in log])
        self.warp = self.cells.thread >> 5

    def check(self, team: int, weak: tuple[str | None, ...]) -> None:
        """Compare within each `team` of warps, for which the scopes `weak` are too narrow."""
        cells, clocks, log = self.cells, self.clocks, self.log
        key = ((self.warp // team) << 48) + cells.offset
        first, second = cells.conflicts(key, [e.pieces.site.scope not in weak for e in log])
        if team > clocks.blocks.warps:
            apart = clocks.blocks.of(self.warp[first]) != clocks.blocks.of(self.warp[second])
            first, second = first[apart], second[apart]
        if not len(first):
            return
        stale = cells.of_entries([".nc." in e.pieces.site.opcode for e in log], second)
        if stale.any():
            write, read = (cells.pieces_of(side[stale][0]).site for side in (first, second))
            message = f"{read} reads through the non-coherent cache what {write} wrote"
            raise SimError(message).at(read)
        columns, writes = [clocks.columns[e.kind] for e in log], [e.pieces.writes for e in log]
        column = cells.of_entries(columns, first)
        per_warp = cells.of_entries([isinstance(e.kind, str) for e in log], first)
        rank = clocks.blocks.rank(self.warp[first]) + cells.of_entries(
            [e.shift for e in log], first
        )
        place = np.where(per_warp, self.warp[first] % clocks.team, rank % clocks.blocks.per_cluster)
        agent = column + place
        same_kind = column == cells.of_entries(columns, second)
        # Of two stores by one warp either may win, as a scatter with equal indices expects.
        both_write = cells.of_entries(writes, first) & cells.of_entries(writes, second)
        same_thread = cells.thread[first] == cells.thread[second]
        in_order = np.where(column == 0, same_thread | both_write, same_kind)
        in_order &= self.warp[first] == self.warp[second]
        first, second, agent = first[~in_order], second[~in_order], agent[~in_order]
        racing = self._unordered(first, second, agent)
        # Copies of one store that agree on the value are harmless, and Triton's roles make them.
        racing = racing[~cells.agree(first[racing], second[racing])]
        if len(racing):
            raise self._race(first[racing[0]], second[racing[0]], int(agent[racing[0]]))

    def _unordered(self, first: Array, second: Array, agent: Array) -> Array:
        """The positions of the pairs whose second access did not know of the first."""
        stamp = self.cells.of_entries([e.stamp for e in self.log], first)
        by_entry = np.argsort(self.cells.entry[second], kind="stable")
        later, starts = np.unique(self.cells.entry[second][by_entry], return_index=True)
        found = [by_entry[:0]]
        for index, pairs in zip(later, np.split(by_entry, starts[1:]), strict=False):
            known = self.log[index].clocks
            known = np.pad(known, ((0, 0), (0, self.clocks.width - known.shape[1])))
            found.append(pairs[stamp[pairs] > known[self.warp[second[pairs]], agent[pairs]]])
        return np.concatenate(found)

    def _race(self, first: int, second: int, agent: int) -> SimError:
        one, other = self.cells.pieces_of(first), self.cells.pieces_of(second)
        kind, who = self.clocks.describe(agent)
        if kind == THREADS and self.warp[first] == self.warp[second]:
            who = f"lane {self.cells.thread[first] % WARP} of the same warp"
        blocks, missing = self.clocks.blocks, remedy(kind)
        if blocks.of(self.warp[first]) != blocks.of(self.warp[second]):
            missing = missing.replace("a barrier", "a release and an acquire at cluster scope")
        return SimError(
            f"race in global memory: {other.site} in {blocks.name(self.warp[second])} "
            f"{'writes' if other.writes else 'reads'} address "
            f"{self.region + int(self.cells.offset[second]):#x}, unordered with the "
            f"{'write' if one.writes else 'read'} by {one.site} in {who}; "
            f"it needs {missing} between them"
        ).at(other.site)
