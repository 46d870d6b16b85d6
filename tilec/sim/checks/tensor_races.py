"""Races in tensor memory, and reads of columns that nothing wrote.

Every `tcgen05` access is asynchronous, so each warp is three agents here: its products and copies,
which a commit finishes, its loads, and its stores. Every access covers whole *cells* of 16 lanes by
one column. A cell remembers its last write, and its last read by each class of readers.

The manual wants `tcgen05.fence::before_thread_sync` before a signal and `::after_thread_sync` after
a wait, and lets a copy overtake a product. A kernel with any such fence is held to all of that. One
with none, as Triton writes them, is excused the fences, and its copies stay behind its products.
"""

from typing import NamedTuple

import numpy as np

from tilec.sim.checks.clocks import ORDERED, TCGEN05, Clocks, remedy
from tilec.sim.errors import SimError, Site
from tilec.sim.lanes import Array, Lanes

LANES, COLUMNS, CELL_LANES = 128, 512, 16
LOADS, STORES = "tcgen05.ld", "tcgen05.st"
_KINDS = TCGEN05, LOADS, STORES
COPY, OPERAND = -1, -2  # the chains of a `tcgen05.cp`, and of what a product only reads


class Touch(NamedTuple):
    """One instruction's cells, a row for each warp. No two rows have a cell in common."""

    site: Site
    kind: str
    warps: Array
    cells: Array
    # Accumulators with the same positive number are written in the order of issue.
    chain: Array | int = 0


class TensorRaces:
    def __init__(self, clocks: Clocks, fenced: bool):
        self.clocks, self.fenced = clocks, fenced
        self._first = min(clocks.column(kind) for kind in _KINDS)
        clocks.of_lanes += [LOADS, STORES]
        self._columns = slice(self._first, self._first + len(_KINDS) * clocks.team)
        self._cells = clocks.blocks.total * LANES // CELL_LANES * COLUMNS
        # By cell: the stamp, the agent and the chain.
        self._written = np.zeros((3, self._cells), np.int64)
        self._reads: dict[tuple[str, int], Array] = {}
        # By warp: what it knew at its last fence, its own awaited work, and who issues products.
        self._at_fence = np.zeros((clocks.warp_count, len(_KINDS) * clocks.team), np.int64)
        self._awaited = np.zeros_like(self._at_fence)
        self._issuer = np.full(clocks.warp_count, -1)

    def wait(self, kind: str, warps: Array) -> None:
        self._awaited[warps, self._agents(kind, warps)] = self.clocks.now
        if not self.fenced:
            self.fence_before(warps)

    def fence_before(self, warps: Array) -> None:
        known = self._known()
        known[warps] = np.maximum(known[warps], self._awaited[warps])

    def fence_after(self, warps: Array) -> None:
        self._at_fence[warps] = self._known()[warps]

    def issue(self, lanes: Lanes) -> None:
        self._issuer[lanes.warp] = lanes.lane

    def issued_by(self, lanes: Lanes) -> Array:
        """Which lanes' commits cover their warp's products: a commit follows its own thread's."""
        issuer = self._issuer[lanes.warp]
        return (issuer == lanes.lane) | (issuer < 0)

    def read(self, touch: Touch) -> None:
        self._check(touch, "reads", self._written, "write")
        self.check_written(touch)
        # Warps four apart share lanes, and any warp may issue products.
        place = int(touch.warps[0] % self.clocks.blocks.warps)
        key = touch.kind, place // 4 if touch.kind == LOADS else place
        if key not in self._reads:
            self._reads[key] = np.zeros_like(self._written)
        self._record(touch, self._reads[key])

    def write(self, touch: Touch) -> None:
        self.check_idle(touch, "writes")
        self._record(touch, self._written)

    def check_written(self, touch: Touch) -> None:
        if not (stamps := self._written[0].take(touch.cells)).all():
            row, column = np.argwhere(stamps == 0)[0]
            subject = self._subject(touch, row, column, "reads")
            raise SimError(f"{subject}, which nothing has written")

    def check_idle(self, touch: Touch, verb: str) -> None:
        self._check(touch, verb, self._written, "write")
        for reads in self._reads.values():
            self._check(touch, verb, reads, "read")

    def forget(self, cells: Array) -> None:
        for table in (self._written, *self._reads.values()):
            table[:, cells] = 0

    def _known(self) -> Array:
        return self.clocks.known[:, ORDERED, self._columns]

    def _agents(self, kind: str, warps: Array) -> Array:
        return self.clocks.agents(kind, warps) - self._first

    def _record(self, touch: Touch, table: Array) -> None:
        table[0, touch.cells] = self.clocks.tick(touch.site)
        table[1, touch.cells] = self._agents(touch.kind, touch.warps)[:, None]
        table[2, touch.cells] = np.reshape(touch.chain, (-1, 1))

    def _check(self, touch: Touch, verb: str, table: Array, earlier: str) -> None:
        warps, (stamp, agent) = touch.warps, table[:2].take(touch.cells, axis=1)
        view = (self._at_fence if self.fenced else self._known())[warps]
        unordered = stamp > np.take_along_axis(np.maximum(view, self._awaited[warps]), agent, 1)
        if touch.kind == TCGEN05 and unordered.any():
            before, now = table[2].take(touch.cells), np.reshape(touch.chain, (-1, 1))
            in_order = ((before == COPY) & (now != COPY)) | ((before == now) & (now > 0))
            if not self.fenced:
                in_order |= now == COPY
            unordered &= ~in_order | (agent != self._agents(TCGEN05, warps)[:, None])
        if not unordered.any():
            return
        row, column = np.argwhere(unordered)[0]
        time, culprit = stamp[row, column], agent[row, column]
        kind, who = self.clocks.describe(self._first + culprit)
        missing = remedy(kind) if kind == TCGEN05 else f"tcgen05.wait::{str(kind)[-2:]}"
        if time <= self._known()[warps[row], culprit]:
            missing = "tcgen05.fence::after_thread_sync"
        elif kind != TCGEN05 and culprit != self._agents(str(kind), warps[row]):
            missing += ", tcgen05.fence::before_thread_sync" if self.fenced else ""
            missing += " and then a barrier"
        raise SimError(
            f"race in tensor memory: {self._subject(touch, row, column, verb)}, unordered with the "
            f"{earlier} by {self.clocks.site_of(time)} in {who}; it needs {missing} between them"
        )

    def _subject(self, touch: Touch, row: int, column: int, verb: str) -> str:
        group, place = divmod(touch.cells[row, column], COLUMNS)
        where = f"column {place} from lane {group * CELL_LANES % LANES}"
        return f"{touch.site} in {self.clocks.blocks.name(touch.warps[row])} {verb} {where}"
