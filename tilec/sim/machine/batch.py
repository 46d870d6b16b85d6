"""A batch: some blocks of the grid that execute together, with all their state."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilec.sim.blocks import RANK_SHIFT, Blocks
from tilec.sim.checks.block_races import WIDE_SCOPES, BlockRaces
from tilec.sim.checks.clocks import Clocks
from tilec.sim.checks.cluster_clocks import ClusterClocks
from tilec.sim.checks.global_races import GlobalRaces
from tilec.sim.checks.tensor_races import TensorRaces
from tilec.sim.checks.wgmma_registers import WgmmaRegisters
from tilec.sim.counters import Meter
from tilec.sim.errors import Site
from tilec.sim.lanes import WARP, Array, Lanes
from tilec.sim.machine.barriers import Barrier, ClusterBarrier, Mbarrier, RegisterPool, Waitable
from tilec.sim.machine.host_memory import HostMemory
from tilec.sim.machine.spaces import GenericSpace, GlobalSpace, LocalSpace, SharedSpace
from tilec.sim.machine.tensor_memory import TensorMemory
from tilec.sim.machine.threads import Threads

Dim3 = tuple[int, int, int]


@dataclass
class Launch:
    """What all the batches of one run have in common."""

    sm: int  # of the `.target`
    grid: Dim3
    block: Dim3
    cluster: Dim3
    dynamic_shared_bytes: int
    shared_bytes: int
    local_bytes: int
    max_registers: int | None
    wgmma_registers: int  # how many registers the wgmma check follows
    opcodes: frozenset[str]  # the first two parts of each, such as `tcgen05.mma`
    registers: list[Array]  # constants, addresses of variables, and a filler for the others
    shared_addresses: list[int]  # the slots among those that need the rank of their block
    parameters: Array
    constants: list[Array]  # the bytes of the parameters, and of each `.const` variable
    host: HostMemory
    meter: Meter
    check: bool
    shuffle: np.random.Generator | None
    block_races: BlockRaces | None = None
    claimed: int = 0  # clusters that have started, or been cancelled

    def __post_init__(self) -> None:
        if self.check and math.prod(self.clusters) > 1:
            ranks = math.prod(self.cluster)
            threads, noun = ranks * self.warps_per_block * WARP, "cluster" if ranks > 1 else "block"
            self.block_races = BlockRaces(self.clusters, threads, noun)

    @property
    def warps_per_block(self) -> int:
        return -(-math.prod(self.block) // WARP)

    @property
    def clusters(self) -> Dim3:
        """The grid, counted in clusters."""
        x, y, z = (n // size for n, size in zip(self.grid, self.cluster, strict=True))
        return x, y, z

    def claim(self, most: int) -> range:
        """Take the next clusters of the grid, to run them or to cancel them."""
        first, self.claimed = self.claimed, min(self.claimed + most, math.prod(self.clusters))
        return range(first, self.claimed)

    def block_index(self, cluster: Array, rank: Array, axis: int) -> Array:
        """`%ctaid`, from the number of a cluster and a rank in it."""
        first = _coordinate(cluster, self.clusters, axis) * self.cluster[axis]
        return first + _coordinate(rank, self.cluster, axis)


class Batch:
    def __init__(self, launch: Launch, clusters: range):
        ranks, warps = math.prod(launch.cluster), launch.warps_per_block
        self.launch, self.first_cluster = launch, clusters.start
        self.blocks = blocks = Blocks(len(clusters) * ranks, warps, ranks)
        self.size = blocks.total * warps * WARP
        self.registers = launch.registers.copy()
        for slot in launch.shared_addresses if ranks > 1 else ():
            address = self.registers[slot]
            self.registers[slot] = address + (self.rank() << RANK_SHIFT).astype(address.dtype)
        self.threads = Threads(self.thread_in_block() < math.prod(launch.block), launch.shuffle)

        # The instruction that is executing, its threads, and the basic block after it.
        self.site = Site(0, "launch")
        self.lanes = self.threads.live
        self.following = 0

        kind = ClusterClocks if ranks > 1 else Clocks
        self.clocks = clocks = kind(blocks) if launch.check else None
        self.wgmma = WgmmaRegisters(clocks, launch.wgmma_registers) if clocks else None
        races = GlobalRaces(clocks, launch.block_races, clusters.start) if clocks else None
        self.global_ = GlobalSpace(launch.host, launch.meter, races)
        self.shared = SharedSpace(blocks, launch.shared_bytes, launch.meter, clocks)
        self.local = LocalSpace(blocks.total * warps, launch.local_bytes)
        named = {"global": self.global_, "shared": self.shared, "local": self.local}
        # Constants and the kernel's parameters are host arrays, like global memory.
        self.spaces = named | dict.fromkeys(("const", "param"), self.global_)
        self.spaces["cluster"] = self.shared.of_cluster()
        self.spaces["generic"] = GenericSpace(named | {"shared": self.spaces["cluster"]})

        self.uses_tensor_memory = any(x.startswith("tcgen05") for x in launch.opcodes)
        if self.uses_tensor_memory:
            fenced = any(x.startswith("tcgen05.fence") for x in launch.opcodes)
            self.tensor = TensorMemory(blocks, TensorRaces(clocks, fenced) if clocks else None)

        self.barriers: dict[int, Barrier] = {}
        self.mbarriers: dict[int, Mbarrier] = {}
        self.cluster_barrier = ClusterBarrier(blocks, clocks)
        self.pool = RegisterPool(blocks, launch.max_registers or 0)
        self.acquired_maps: set[tuple[int, int]] = set()  # a block, and a tensor map's address
        self.refused = np.zeros(blocks.total, bool)  # whether a block has seen `try_cancel` fail

    def thread_in_block(self) -> Array:
        return np.tile(np.arange(self.blocks.warps * WARP), self.blocks.total)

    def rank(self) -> Array:
        """Each thread's `%cluster_ctarank`."""
        ranks = self.blocks.per_cluster
        return self.blocks.rank(np.arange(self.size) // WARP) if ranks > 1 else np.zeros(1, int)

    def cluster(self) -> Array:
        """The number of each thread's cluster in the grid."""
        return self.per_thread(self.first_cluster + np.arange(self.blocks.clusters))

    def block_position(self, block: int) -> tuple[int, ...]:
        """The `%ctaid` of one of the batch's blocks."""
        cluster, rank = np.divmod([block], self.blocks.per_cluster)
        index = (self.launch.block_index(self.first_cluster + cluster, rank, n) for n in range(3))
        return tuple(int(x[0]) for x in index)

    def per_thread(self, values: Array) -> Array:
        """From a value for each block, or for each cluster."""
        return values.repeat(self.size // len(values))

    def by_block(self, lanes: Lanes, values: Array) -> set[tuple[int, int]]:
        """Pair each thread's value with its block."""
        blocks = self.blocks.of(lanes.warp)
        return set(zip(blocks.tolist(), values.tolist(), strict=True))

    def waitables(self) -> list[Waitable]:
        return [*self.barriers.values(), *self.mbarriers.values(), self.cluster_barrier, self.pool]

    def check_end(self) -> None:
        """Every thread has exited."""
        if self.uses_tensor_memory:
            self.tensor.check_all_freed()
        if self.clocks and self.global_.races:
            self.clocks.check_nothing_owed()
            self.global_.races.check()

    def sync_lanes(self) -> None:
        if self.clocks:
            self.clocks.sync_lanes(self.lanes.warps)

    def fence(self, scope: str | None, *, acquire: bool, release: bool) -> None:
        if self.clocks:
            self.clocks.fence(self.lanes.warps, acquire, release, wide=scope != "cta")
        if self.launch.block_races and scope in WIDE_SCOPES:
            clusters = self.first_cluster + self.lanes.warps // self.blocks.cluster_warps
            self.launch.block_races.fence(clusters, acquire=acquire, release=release)

    def pick(self, slot: int) -> Array:
        """A register's value in each active thread."""
        return self.lanes.pick(self.registers[slot])

    def pick_all(self, slots: list[int]) -> Array:
        return self.lanes.pick_all([self.registers[slot] for slot in slots])

    def full(self, slot: int) -> Array:
        """A register's value in every thread, active or not."""
        value = self.registers[slot]
        return value.repeat(self.size) if len(value) == 1 else value

    def put_all(self, slots: list[int], values: Array) -> None:
        """Set registers from a row each, with a value for each active thread."""
        for slot, row in zip(slots, self.lanes.spread(values), strict=True):
            self.registers[slot] = row

    def assign(self, slot: int, value: Array, lanes: Lanes) -> None:
        """Set a register in some threads only, outside the run of a basic block."""
        self.registers[slot] = np.where(lanes.mask, value, self.registers[slot])


Step = Callable[[Batch], None]
"""The action of an instruction. It may leave anything in the inactive threads of its results."""


def _coordinate(index: Array, shape: Dim3, axis: int) -> Array:
    if shape[axis] == 1:
        return np.zeros(1, np.int64)
    return index // math.prod(shape[:axis]) % shape[axis]


def _axis_registers(axis: int) -> dict[str, Callable[[Batch], Array | int]]:
    name = "xyz"[axis]
    return {
        f"%tid.{name}": lambda b: _coordinate(b.thread_in_block(), b.launch.block, axis),
        f"%ntid.{name}": lambda b: b.launch.block[axis],
        f"%ctaid.{name}": lambda b: b.launch.block_index(b.cluster(), b.rank(), axis),
        f"%nctaid.{name}": lambda b: b.launch.grid[axis],
        f"%clusterid.{name}": lambda b: _coordinate(b.cluster(), b.launch.clusters, axis),
        f"%nclusterid.{name}": lambda b: b.launch.clusters[axis],
        f"%cluster_ctaid.{name}": lambda b: _coordinate(b.rank(), b.launch.cluster, axis),
        f"%cluster_nctaid.{name}": lambda b: b.launch.cluster[axis],
    }


def _lane_bit(batch: Batch) -> Array:
    return 1 << (np.arange(batch.size) % WARP)


SPECIAL_REGISTERS: dict[str, Callable[[Batch], Array | int]] = {
    **_axis_registers(0),
    **_axis_registers(1),
    **_axis_registers(2),
    "%cluster_ctarank": Batch.rank,
    "%cluster_nctarank": lambda b: b.blocks.per_cluster,
    "%laneid": lambda b: np.arange(b.size) % WARP,
    "%warpid": lambda b: b.thread_in_block() // WARP,
    "%lanemask_eq": _lane_bit,
    "%lanemask_lt": lambda b: _lane_bit(b) - 1,
    "%lanemask_le": lambda b: 2 * _lane_bit(b) - 1,
    "%lanemask_ge": lambda b: -_lane_bit(b),
    "%lanemask_gt": lambda b: -2 * _lane_bit(b),
    "%dynamic_smem_size": lambda b: b.launch.dynamic_shared_bytes,
    "%globaltimer_hi": lambda b: 0,  # it counts 4.3 seconds, and no time passes here
    "WARP_SZ": lambda b: WARP,
}
