"""A `Schedule` says how the warps of a block run a kernel. The later steps only carry it out.

The matmul of the README, on sm_90:

    partitions   compute: warps 0-3, 216 registers; load: warps 4-7, 40 registers
    pipelines    3 stages of 32 KiB, from load to compute, by mbarriers; A and B come by TMA
    products     wgmma m64nNk16
    tma_stores   the result
    2 blocks on each SM
"""

from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_
from typing import Literal

from tilec.codegen.analysis.sums import Sum
from tilec.codegen.layout.atoms import FMA, Atom, Family
from tilec.codegen.layout.linear import Layout
from tilec.codegen.layout.shared import SwizzledLayout
from tilec.codegen.schedule.boxes import Boxes
from tilec.codegen.target import WARP
from tilec.ir.core import Op, Value
from tilec.ir.dtypes import DType

Job = Literal["compute", "load", "mma"]
CopyMethod = Literal["TMA", "cp.async"]
# How a stage passes from its producer to its consumer. Each has a file in `machine/protocols`.
Protocol = Literal["barrier", "groups", "mbarrier"]


@dataclass(frozen=True)
class Partition:
    """Warps that do one job. Their number is a power of two, and divides `first_warp`."""

    job: Job
    first_warp: int
    warps: int
    registers: int  # The most for each thread.
    barrier: int = 0  # The named barrier at which they meet.

    @property
    def threads(self) -> int:
        return WARP * self.warps


@dataclass(frozen=True)
class MmaChoice:
    atom: Atom | None  # None for FMA.
    accumulator: Layout

    @property
    def family(self) -> Family:
        return self.atom.family if self.atom else FMA


@dataclass(frozen=True)
class StageTile:
    """A load that goes straight to shared memory, at `offset` in each stage of its pipeline."""

    dtype: DType
    swizzled: SwizzledLayout
    boxes: Boxes | None = None  # If TMA copies it.
    offset: int = 0
    padding: float = 0  # Only a pipeline that its readers fill can have another.
    in_pairs: bool = False  # Whether the first block of a pair awaits it for both.

    @property
    def method(self) -> CopyMethod:
        return "TMA" if self.boxes else "cp.async"

    @property
    def multicast(self) -> int:
        """The bits of the rank in which the blocks that share this copy differ."""
        columns = self.boxes.shares.columns if self.boxes and not self.swizzled.absent else ()
        return sum(1 << i for i, column in enumerate(columns) if column)


@dataclass(frozen=True, eq=False)
class Fill:
    """Loads of one block that fill a stage together. `first` and `last` are ops that read it."""

    tiles: dict[Op, StageTile]
    first: Op
    last: Op
    streams: bool  # Whether more stages let its loads run ahead.

    @cached_property
    def loads(self) -> list[Op]:
        return list(self.tiles)


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Stages in shared memory, which a producer fills and a consumer reads, each in turn."""

    protocol: Protocol
    producer: Job
    consumer: Job
    methods: frozenset[CopyMethod]
    stage_bytes: int
    alignment: int
    is_refilled: bool  # Whether a stage may be filled more than once.
    fills: tuple[Fill, ...] = field(repr=False)  # They never overlap in the program.
    stages: int = 1
    # Its first, if it lies in tensor memory. `stage_bytes` then counts columns.
    column: int | None = None
    keeps_its_sum: bool = False  # Its consumer holds its one stage at first, and after each sum.

    @property
    def bytes(self) -> int:
        """Of shared memory."""
        return self.stages * self.stage_bytes if self.column is None else 0

    @cached_property
    def multicast(self) -> int:
        """The bits of the rank in which the blocks that fill each other's stages differ."""
        return reduce(or_, (x.multicast for fill in self.fills for x in fill.tiles.values()), 0)

    @cached_property
    def in_pairs(self) -> bool:
        return any(tile.in_pairs for fill in self.fills for tile in fill.tiles.values())

    @cached_property
    def loads(self) -> list[Op]:
        return [op for fill in self.fills for op in fill.tiles]


@dataclass(frozen=True, eq=False)
class Total:
    """A sum in tensor memory. It is read just before `reader`, or else at the end of its block."""

    sum: Sum
    reader: Op | None
    choice: MmaChoice


@dataclass(frozen=True, eq=False)
class Handoff:
    """An operand that the warps compute, and hand over from before `first` until after `last`."""

    tile: Value
    users: tuple[tuple[Op, str], ...]  # Each product, and its name for the operand.
    first: Op
    last: Op
    swizzled: SwizzledLayout | None  # None in tensor memory.
    column: int = 0  # There, within a stage that it shares with others that live just as long.


@dataclass(frozen=True, eq=False)
class TensorPlan:
    pipelines: tuple[Pipeline, ...]
    totals: tuple[tuple[Total, Pipeline], ...]
    handoffs: tuple[tuple[Handoff, Pipeline], ...]
    columns: int
    in_pairs: bool  # Whether the two blocks of a cluster do each product together.


@dataclass(frozen=True, eq=False)
class Schedule:
    partitions: tuple[Partition, ...]  # In the order of their warps.
    products: dict[Op, MmaChoice]
    pipelines: tuple[Pipeline, ...]
    depth: int  # For how many iterations a pipeline that streams has stages.
    live_words: int  # The most 32-bit words of tiles that the block holds in registers.
    tma_stores: frozenset[Op] = frozenset()
    blocks_per_sm: int = 1
    # With several partitions, the registers that each thread has until they take their shares.
    entry_registers: int | None = None
    cluster: int = 1  # Its blocks, which lie along x.
    takes_turns: bool = False  # Whether two warpgroups start their products one after the other.
    rescales: bool = False  # Whether a sum stays in tensor memory even where a loop rescales it.
    tensor: TensorPlan | None = None  # With `tcgen05`.

    @property
    def all_pipelines(self) -> tuple[Pipeline, ...]:
        """Those of the loads, and those to and from the warp that multiplies."""
        return self.pipelines + (self.tensor.pipelines if self.tensor else ())

    @property
    def threads(self) -> int:
        return sum(partition.threads for partition in self.partitions)

    @property
    def trades_registers(self) -> bool:
        """Whether `setmaxnreg` is needed. Two warpgroups alone can have all that they may use."""
        entry = self.entry_registers
        return entry is not None and any(x.registers > entry for x in self.partitions)

    @property
    def reads_by_async_proxy(self) -> bool:
        return any(family.async_proxy for family in self.families)

    @cached_property
    def families(self) -> set[Family]:
        return {choice.family for choice in self.products.values()}

    @cached_property
    def staged(self) -> dict[Op | None, tuple[Pipeline, StageTile]]:
        """Where each load that goes straight to shared memory lands."""
        fills = ((pipeline, fill) for pipeline in self.pipelines for fill in pipeline.fills)
        return {op: (pipeline, x) for pipeline, fill in fills for op, x in fill.tiles.items()}

    def partition(self, job: Job) -> Partition:
        return next(partition for partition in self.partitions if partition.job == job)
