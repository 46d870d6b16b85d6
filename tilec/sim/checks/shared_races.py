"""Races in shared memory, and reads of bytes that nothing wrote.

Each cell remembers its last write, and its last read by each agent. Cells start 16 bytes wide and
split when a narrower access comes, so the copies and `ldmatrix` of a main loop stay cheap.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from tilec.sim.checks.clocks import ALLOCATOR, FENCED, ORDERED, THREADS, Clocks, remedy
from tilec.sim.checks.cluster_clocks import ClusterClocks
from tilec.sim.errors import SimError, Site
from tilec.sim.lanes import WARP, Array


class Access(NamedTuple):
    """Aligned pieces of one size, each with the thread that issued it."""

    site: Site
    warp: Array
    lane: Array
    offset: Array  # into the shared memory of the whole batch
    size: int
    kind: Hashable = THREADS
    async_proxy: bool = False
    signals: int = 0  # the shift of the block whose mbarrier `kind` is


class _Earlier(NamedTuple):
    """Accesses that the clocks do not put before some pieces of a new one."""

    noun: str
    row: Array  # the piece
    stamp: Array
    agent: Array
    needs_fence: Array | bool


class SharedRaces:
    def __init__(self, clocks: Clocks, block_bytes: int):
        self.clocks, self.block_bytes = clocks, block_bytes
        self.cell_bytes = 16
        cells = clocks.blocks.total * block_bytes // self.cell_bytes
        self.written: Array = np.zeros(cells, np.int64)
        self.writer: Array = np.zeros(cells, np.int16)
        # By kind, and the shift from the reader to the cell: a stamp per warp of a block and cell.
        self.reads: dict[tuple[Hashable, int], Array] = {}

    def read(self, access: Access) -> None:
        piece, cells = self._locate(access)
        parts = self._by_shift(access)
        written = self._check_last_write(access, piece, cells, "reads")
        if np.count_nonzero(written) < written.size:
            row = int((written == 0).any(1).argmax())
            raise SimError(f"{self._subject(access, row, 'reads')}, which nothing has written")
        warps, stamp = self.clocks.blocks.warps, self.clocks.tick(access.site) + access.lane
        rows = access.warp % warps * (len(self.written) // cells) + piece
        for shift, part in parts:
            if (access.kind, shift) not in self.reads:
                self.clocks.column(access.kind)
                self.reads[access.kind, shift] = np.zeros((warps, len(self.written)), np.int64)
            _fill(self.reads[access.kind, shift], rows[part], cells, stamp[part])

    def write(self, access: Access, unchanged: Callable[[], Array] | None = None) -> None:
        """`unchanged` says which pieces get the value that they hold already."""
        agents = self.clocks.agents(access.kind, access.warp, access.signals)
        piece, cells = self._locate(access)
        self._by_shift(access)
        self._check_last_write(access, piece, cells, "writes", unchanged)
        for kind, shift in self.reads:
            self._check_reads(access, piece, cells, kind, shift)
        _fill(self.written, piece, cells, self.clocks.tick(access.site) + access.lane)
        _fill(self.writer, piece, cells, agents.astype(np.int16))

    def _check_reads(
        self, access: Access, piece: Array, cells: int, kind: Hashable, shift: int
    ) -> None:
        clocks, blocks, first = self.clocks, self.clocks.blocks, self.clocks.columns[kind]
        stamps = self.reads[kind, shift].reshape(blocks.warps, -1, cells)
        read = stamps.take(piece, axis=1)
        across_proxies = access.async_proxy and kind == THREADS
        # A row for each warp of the cluster, and each block that the readers may be in.
        known = self._known(across_proxies)[:, first : first + clocks.team]
        rank, rows = np.zeros_like(piece), access.warp
        if blocks.per_cluster > 1:
            rank = (access.offset // self.block_bytes - shift) % blocks.per_cluster
            rows = rows * blocks.per_cluster + rank
        unordered = read > known.reshape(-1, blocks.warps).T.take(rows, axis=1)[:, :, None]
        if not unordered.any():
            return
        reader, row, cell = unordered.nonzero()
        needs_fence = np.full(len(row), across_proxies)
        if ALLOCATOR in clocks.columns:  # Triton lets TMA overwrite that address, once it is read
            writer = self.writer[piece[row] * cells + cell] - clocks.columns[ALLOCATOR]
            needs_fence &= (writer < 0) | (writer >= clocks.team)
        readers = first + rank[row] * blocks.warps + reader
        self._judge(access, "writes", _Earlier("read", row, read[unordered], readers, needs_fence))
        if across_proxies:  # the next copy could not tell that these were excused
            stamps[reader, piece[row], cell] = 0

    def _known(self, across_proxies: bool) -> Array:
        """By warp and agent. A warp's own fence does not make its lanes meet, so both count."""
        known = self.clocks.known
        return (
            np.minimum(known[:, ORDERED], known[:, FENCED]) if across_proxies else known[:, ORDERED]
        )

    def _by_shift(self, access: Access) -> list[tuple[int, Array | slice]]:
        """Group the pieces by the block that they are in, and note those in other blocks."""
        clocks, blocks = self.clocks, self.clocks.blocks
        if not isinstance(clocks, ClusterClocks):
            return [(0, slice(None))]
        shifts = (access.offset // self.block_bytes - blocks.of(access.warp)) % blocks.per_cluster
        parts = [(int(shift), shifts == shift) for shift in np.bincount(shifts).nonzero()[0]]
        for shift, part in parts:
            if shift:
                clocks.touch(access.site, np.bincount(access.warp[part]).nonzero()[0], shift)
        return parts

    def _locate(self, access: Access) -> tuple[Array, int]:
        """Each piece's number, and the cells in a piece."""
        if access.size < self.cell_bytes:
            parts, self.cell_bytes = self.cell_bytes // access.size, access.size
            self.written, self.writer = _split(self.written, parts), _split(self.writer, parts)
            self.reads = {key: _split(stamps, parts) for key, stamps in self.reads.items()}
        return access.offset >> (access.size.bit_length() - 1), access.size // self.cell_bytes

    def _check_last_write(
        self,
        access: Access,
        piece: Array,
        cells: int,
        verb: str,
        unchanged: Callable[[], Array] | None = None,
    ) -> Array:
        written = self.written.reshape(-1, cells).take(piece, axis=0)
        writer = self.writer.reshape(-1, cells).take(piece, axis=0)
        clock = access.warp * self.clocks.width
        unordered = written > self._known(access.async_proxy).take(clock[:, None] + writer)
        if isinstance(self.clocks, ClusterClocks) and not access.async_proxy:
            unordered |= written > self.clocks.seen(access.warp[:, None], writer)
        if unordered.any():
            row, stamp = unordered.nonzero()[0], written[unordered]
            earlier = _Earlier("write", row, stamp, writer[unordered], access.async_proxy)
            self._judge(access, verb, earlier, unchanged)
        return written

    def _judge(
        self,
        access: Access,
        verb: str,
        earlier: _Earlier,
        unchanged: Callable[[], Array] | None = None,
    ) -> None:
        """Raise for the first unordered pair of accesses that has no excuse."""
        noun, row, stamp, agent, needs_fence = earlier
        clocks, warp = self.clocks, access.warp[row]
        own_warp = (agent == warp % clocks.team) | (stamp <= clocks.awaited[warp, ORDERED, agent])
        own_thread = own_warp & (stamp % WARP == access.lane[row])
        ordered = own_thread | (stamp <= clocks.known[warp, ORDERED, agent])
        ordered |= clocks.heard_alone(warp, agent, stamp, ORDERED)
        owner = clocks.owners[agent]
        foreign = (owner >= 0) & (clocks.blocks.rank(owner) != clocks.blocks.rank(warp))
        fenced = stamp <= clocks.known[warp, FENCED, agent]
        fenced |= clocks.heard_alone(warp, agent, stamp, FENCED)
        guilty = ~ordered | (needs_fence & ~fenced)
        if isinstance(clocks, ClusterClocks) and noun == "write" and not access.async_proxy:
            guilty |= stamp > clocks.seen(warp, agent)
        if not guilty.any():
            return
        for time in np.unique(stamp[guilty] // WARP):
            site = clocks.sites[time]
            pairs = guilty & (stamp // WARP == time)
            if site.scope and access.site.scope:
                pairs &= foreign & ("cta" in (site.scope, access.site.scope))
            if site is access.site and unchanged:
                pairs &= ~unchanged()[row]
            if not pairs.any():
                continue
            i = int(pairs.argmax())
            kind, who = clocks.describe(int(agent[i]))
            missing = remedy(kind)
            if ordered[i] and access.async_proxy:
                missing = "fence.proxy.async"
            elif ordered[i]:
                missing = "a release and an acquire at cluster scope"
            elif foreign[i]:
                missing = missing.replace("a barrier", "a cluster barrier or a remote arrival")
            elif own_warp[i]:
                who, missing = f"lane {stamp[i] % WARP} of the same warp", "bar.warp.sync"
            raise SimError(
                f"race in shared memory: {self._subject(access, row[i], verb)}, unordered with "
                f"the {noun} by {site} in {who}; it needs {missing} between them"
            )

    def _subject(self, access: Access, row: int, verb: str) -> str:
        blocks, warp = self.clocks.blocks, access.warp[row]
        block, offset = divmod(access.offset[row], self.block_bytes)
        where = f" of rank {block % blocks.per_cluster}" if block != blocks.of(warp) else ""
        return f"{access.site} in {blocks.name(warp)} {verb} shared address {offset}{where}"


def _split(cells: Array, parts: int) -> Array:
    if not cells.any():  # fresh zeros cost nothing until they are touched
        return np.zeros((*cells.shape[:-1], cells.shape[-1] * parts), cells.dtype)
    return cells.repeat(parts, axis=-1)


def _fill(table: Array, rows: Array, cells: int, values: Array) -> None:
    """Set `cells` consecutive entries for each row, as one wide element for speed."""
    wide = f"V{cells * table.itemsize}"
    table.reshape(-1).view(wide).put(
        rows, (values.repeat(cells) if cells > 1 else values).view(wide)
    )
