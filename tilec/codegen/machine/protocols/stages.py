"""What all the protocols have in common: a pipeline's buffer, its cursors, and `cp.async`."""

from collections.abc import Callable, Hashable, Sequence

from tilec.codegen.layout.shared import Buffer
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.types import SharedType
from tilec.codegen.schedule.copies import copy_bits
from tilec.codegen.schedule.schedule import CopyMethod, Pipeline, Schedule
from tilec.ir import build, ops
from tilec.ir.core import Block, Builder, Op, OpDef, Value


def in_one_thread(code: Callable[[], object], *, of_each_warp: bool = False) -> None:
    with Builder(block := Block()):
        code()
    machine.elect.emit(blocks=[block], of_each_warp=of_each_warp)


def in_first_block(code: Callable[[], object]) -> None:
    """Of a cluster."""
    is_first = ops.eq(machine.rank(), build.full(0))
    with Builder(block := Block()):
        code()
    ops.if_.emit(is_first, blocks=[block, Block()])


class Stages:
    """A protocol has a method for each `pipeline.*` op, which takes the op and its operands."""

    def __init__(self, pipeline: Pipeline, schedule: Schedule, unit: int = 1) -> None:
        self.pipeline, self.schedule = pipeline, schedule
        self.unit = unit  # The bytes that a cursor's step of 1 stands for.
        self.buffer = Buffer(pipeline.bytes, pipeline.alignment)
        self.owner: Hashable = pipeline  # The protocol orders its own accesses.
        self.cursors: dict[str, Value] = {}
        # What copied the tiles that lanes have read so far, and those that any asynchronous
        # product reads. A proxy fence is needed only where the copy and the read differ in proxy.
        self.read_by_lanes: set[CopyMethod] = set()
        self.read_by_products: set[CopyMethod] = set()

    def expand(self, op: Op, operands: list[Value]) -> list[Value]:
        result = getattr(self, op.kind.name.removeprefix("pipeline."))(op, *operands)
        return [result] if op.results else []

    def index(self, cursor: str) -> Value:
        return self.cursors[cursor] if self.pipeline.stages > 1 else build.full(0)

    def advance(self, cursor: str) -> Value:
        """Move a cursor to the next stage. Returns whether it has wrapped round."""
        step = self.pipeline.stage_bytes // self.unit
        following = self.index(cursor) + step
        wraps = ops.eq(following, build.full(self.pipeline.stages * step))
        if self.pipeline.stages > 1:
            self.cursors[cursor] = ops.where(wraps, build.full(0), following)
        return wraps

    def touch(self, owner: Hashable, *, writes: bool, finishes: bool = False) -> None:
        machine.touch.emit(buffer=self.buffer, writes=writes, owner=owner, finishes=finishes)

    def tile(self, op: Op, cursor: str = "read") -> Value:
        if tile := op.attrs.get("tile"):
            offset, type = tile.offset, SharedType.of(tile.dtype, tile.swizzled, self.pipeline)
        else:
            offset, type = 0, op.attrs["type"]
        where = {"buffer": self.buffer, "offset": offset, "unit": self.unit, "owner": self.owner}
        return machine.stage(self.index(cursor), type=type, **where)

    def copy_window(self, op: Op, *operands: Value) -> None:
        self.copy(self._locate(machine.locate_window, op, operands))

    def copy_gather(self, op: Op, *operands: Value) -> None:
        self.copy(self._locate(machine.locate_gather, op, operands))

    def copy(self, addresses: Value) -> None:
        machine.cp_async.emit(addresses)

    def _locate(self, kind: OpDef, op: Op, operands: Sequence[Value]) -> Value:
        access, vector = op.attrs["access"], copy_bits(op.attrs["access"])
        threads = self.schedule.partition(self.pipeline.producer).threads
        return kind(
            self.tile(op, "fill"),
            *operands,
            access=access,
            check_bounds=op.attrs["check_bounds"],
            layout=access.in_vectors(len(vector), threads),
            vector=vector,
            padding=op.attrs["tile"].padding,
        )

    def fence_copies(self) -> None:
        """After a wait: let asynchronous products see what `cp.async` wrote."""
        if "cp.async" in self.read_by_products:
            machine.proxy_fence.emit()
