"""The state spaces as a batch sees them. Every access is checked and counted here.

An access is a set of lanes, an int64 address for each, and a size; data is a row of bytes per lane.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from tilec.sim.blocks import RANK_SHIFT, Blocks
from tilec.sim.checks.access_log import Pieces
from tilec.sim.checks.clocks import THREADS, Clocks
from tilec.sim.checks.global_races import GlobalRaces
from tilec.sim.checks.shared_races import Access, SharedRaces
from tilec.sim.counters import Meter
from tilec.sim.errors import SimError, Site
from tilec.sim.lanes import WARP, Array, Lanes
from tilec.sim.machine.host_memory import (
    HostMemory,
    Region,
    Rows,
    check_alignment,
    read_pieces,
    write_pieces,
)
from tilec.sim.ptx.types import round_up

WINDOW_SHIFT = 56
WINDOWS = {"global": 0, "shared": 1 << WINDOW_SHIFT, "local": 2 << WINDOW_SHIFT}
"""What `cvta` adds to make a generic address. No host address comes near the two windows."""

Update = Callable[[Array, Array, Array], tuple[Array, Array, Array]]
"""An atomic: from the threads, their locations and the bytes there, to the bytes seen, the bytes
left, and the order in which the threads took effect."""

UNWRITTEN = 0xFF  # reads as NaN in every float type, and as -1


class Space(ABC):
    @abstractmethod
    def load(self, site: Site, lanes: Lanes, address: Array, size: int) -> Array: ...

    @abstractmethod
    def store(self, site: Site, lanes: Lanes, address: Array, data: Array) -> None: ...

    def update(self, site: Site, lanes: Lanes, address: Array, size: int, how: Update) -> Array:
        raise SimError("atomics work only on global and shared memory")


class GlobalSpace(Space):
    def __init__(self, host: HostMemory, meter: Meter, races: GlobalRaces | None):
        self.host, self.meter, self.races = host, meter, races

    def load(
        self,
        site: Site,
        lanes: Lanes,
        address: Array,
        size: int,
        kind: Hashable = THREADS,
        used: Array | None = None,
    ) -> Array:
        """`used` limits each lane to the first bytes of its piece; the others read as zero."""
        data = np.empty((len(address), size), np.uint8)
        for region, rows, offset in self._locate(site, lanes, address, size, False, used):
            data[rows] = region.read(offset, size)
            if self.races and region.writable:
                whole = slice(None) if used is None else used[rows] == size
                pieces = Pieces(site, lanes.index[rows][whole], offset[whole], size, False)
                self.races.record(region.base, pieces, kind)
        if used is not None:
            data[np.arange(size) >= used[:, None]] = 0
        return data

    def store(self, site: Site, lanes: Lanes, address: Array, data: Array) -> None:
        size = data.shape[1]
        for region, rows, offset in self._locate(site, lanes, address, size, True):
            self.host.write(region, offset, data[rows])
            if self.races:
                thread = lanes.index[rows]
                self.races.record(region.base, Pieces(site, thread, offset, size, True, data[rows]))

    def update(self, site: Site, lanes: Lanes, address: Array, size: int, how: Update) -> Array:
        seen = np.empty((len(address), size), np.uint8)
        self.host.reads += 1
        for region, rows, offset in self._locate(site, lanes, address, size, True):
            thread = lanes.index[rows]
            seen[rows], left, order = how(thread, offset, region.read(offset, size))
            self.host.write(region, offset, left)
            if self.races:
                pieces = Pieces(site, thread[order], offset[order], size, True)
                self.races.record(region.base, pieces)
        return seen

    def _locate(
        self,
        site: Site,
        lanes: Lanes,
        address: Array,
        size: int,
        writing: bool,
        used: Array | None = None,
    ) -> list[tuple[Region, Rows, Array]]:
        check_alignment(address, size, "global")
        parts = list(self.host.locate(address, size if used is None else used, writing))
        if not site.opcode.startswith(("ld.const", "ld.param")):
            self.meter.global_access(site, lanes, as_allocated(parts[0][0], address), size)
        return [(region, rows, address[rows] - region.base) for region, rows in parts]


def as_allocated(region: Region, address: Array) -> Array:
    """Addresses for counting sectors: a GPU aligns an array to a sector, NumPy to half of one."""
    return address - (region.start & 16)


class SharedSpace(Space):
    """`.shared::cta`: the addresses that it takes must be the block's own."""

    def __init__(self, blocks: Blocks, size: int, meter: Meter, clocks: Clocks | None):
        self.blocks, self.size, self.meter = blocks, size, meter
        self.stride = max(round_up(size, 32), 32)
        self.bytes = np.full(blocks.total * self.stride, UNWRITTEN, np.uint8)
        self._block_start = np.arange(blocks.total).repeat(blocks.warps) * self.stride
        self.races = SharedRaces(clocks, self.stride) if clocks else None
        self._remote = False

    def of_cluster(self) -> Space:
        """`.shared::cluster`: the same memory, with the addresses of every rank."""
        window = copy.copy(self)
        window._remote = True
        return window

    def resolve(self, warp: Array, address: Array, remote: bool) -> tuple[int | Array, Array]:
        """Take the rank off addresses: the shift of each one's block, and the place in it."""
        ranks = self.blocks.per_cluster
        if ranks == 1:
            return 0, address
        rank, own = address >> RANK_SHIFT, self.blocks.rank(warp)
        wrong = (rank < 0) | (rank >= ranks) if remote else rank != own
        if wrong.any():
            why = f"the cluster has {ranks} blocks" if remote else "it must be the block's own"
            raise SimError(
                f"{self.blocks.name(warp[wrong][0])} uses the shared address "
                f"{address[wrong][0]:#x}, which is in rank {rank[wrong][0]}, but {why}"
            )
        return (rank - own) % ranks if remote else 0, address - (rank << RANK_SHIFT)

    def offsets(self, warp: Array, address: Array, size: int, shift: int | Array = 0) -> Array:
        """Check places in a block, and turn them into offsets into the whole batch's memory."""
        check_alignment(address, size, "shared")
        if int(address.view(np.uint64).max()) + size > self.size:
            bad = address[(address < 0) | (address + size > self.size)][0]
            raise SimError(
                f"shared access out of bounds: {size} bytes at address {bad}, "
                f"but the block has {self.size} bytes"
            )
        if self.blocks.per_cluster > 1:
            return self.blocks.of(warp, shift) * self.stride + address
        return self._block_start.take(warp) + address

    def load(self, site: Site, lanes: Lanes, address: Array, size: int) -> Array:
        return self.read(self._access(site, lanes, address, size, THREADS))

    def store(
        self, site: Site, lanes: Lanes, address: Array, data: Array, kind: Hashable = THREADS
    ) -> None:
        self.write(self._access(site, lanes, address, data.shape[1], kind), data)

    def update(self, site: Site, lanes: Lanes, address: Array, size: int, how: Update) -> Array:
        access = self._access(site, lanes, address, size, THREADS)
        seen, left, _ = how(lanes.index, access.offset, self.read(access))
        self.write(access, left)
        return seen

    def read(self, access: Access) -> Array:
        if self.races:
            self.races.read(access)
        return read_pieces(self.bytes, access.offset, access.size)

    def write(self, access: Access, data: Array) -> None:
        def held() -> Array:
            return read_pieces(self.bytes, access.offset, access.size)

        if self.races:
            self.races.write(access, lambda: np.asarray((held() == data).all(1)))
        write_pieces(self.bytes, access.offset, data)
        if self.races and not access.site.scope and held().tobytes() != data.tobytes():
            address = access.offset[(held() != data).any(1)][0] % self.stride
            raise SimError(
                f"race in shared memory: two threads of {access.site} "
                f"write different values to shared address {address}"
            )

    def _access(self, site: Site, lanes: Lanes, at: Array, size: int, kind: Hashable) -> Access:
        shift, at = self.resolve(lanes.warp, at, self._remote)
        offset = self.offsets(lanes.warp, at, size, shift)
        self.meter.shared_access(site, lanes, at, size)
        return Access(site, lanes.warp, lanes.lane, offset, size, kind)


class LocalSpace(Space):
    """Each thread's own bytes: its `.local` variables and the parameters of its calls."""

    def __init__(self, warps: int, size: int):
        self.size, self.stride = size, round_up(size, 32)
        self.bytes = np.full(warps * WARP * self.stride, UNWRITTEN, np.uint8)

    def load(self, site: Site, lanes: Lanes, address: Array, size: int) -> Array:
        return read_pieces(self.bytes, self._offsets(lanes, address, size), size)

    def store(self, site: Site, lanes: Lanes, address: Array, data: Array) -> None:
        write_pieces(self.bytes, self._offsets(lanes, address, data.shape[1]), data)

    def _offsets(self, lanes: Lanes, address: Array, size: int) -> Array:
        check_alignment(address, size, "local")
        if int(address.view(np.uint64).max()) + size > self.size:
            raise SimError(f"local access out of bounds: a thread has {self.size} bytes")
        return lanes.index * self.stride + address


class GenericSpace(Space):
    """Sends each lane to the space whose window holds its address."""

    def __init__(self, spaces: dict[str, Space]):
        self._spaces = spaces

    def load(self, site: Site, lanes: Lanes, address: Array, size: int) -> Array:
        data = np.empty((len(address), size), np.uint8)
        for space, rows, part, at in self._route(lanes, address):
            data[rows] = space.load(site, part, at, size)
        return data

    def store(self, site: Site, lanes: Lanes, address: Array, data: Array) -> None:
        for space, rows, part, at in self._route(lanes, address):
            space.store(site, part, at, data[rows])

    def update(self, site: Site, lanes: Lanes, address: Array, size: int, how: Update) -> Array:
        seen = np.empty((len(address), size), np.uint8)
        for space, rows, part, at in self._route(lanes, address):
            seen[rows] = space.update(site, part, at, size, how)
        return seen

    def _route(self, lanes: Lanes, address: Array) -> Iterator[tuple[Space, Array, Lanes, Array]]:
        window = (address >> WINDOW_SHIFT) << WINDOW_SHIFT
        window[(window != WINDOWS["shared"]) & (window != WINDOWS["local"])] = WINDOWS["global"]
        for name, start in WINDOWS.items():
            rows = window == start
            if rows.any():
                yield self._spaces[name], rows, lanes.select(rows), address[rows] - start
