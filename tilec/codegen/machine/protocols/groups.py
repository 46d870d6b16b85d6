"""The warps that compute also copy, by `cp.async`. They wait for groups of copies, then meet.

cp.async ...; cp.async.commit_group    once for each stage
cp.async.wait_group S - 2; bar.sync    the oldest stage is whole, and the one before it is free
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.protocols.stages import Stages
from tilec.codegen.schedule.schedule import Pipeline, Schedule
from tilec.ir import build
from tilec.ir.core import Block, Builder, Op, Value


class Background:
    """Copies that are put off until the next product has started, so that they issue beside it."""

    def __init__(self) -> None:
        self.block = Block()

    def issue(self) -> None:
        Builder.current().block.ops += self.block.ops
        self.block.ops.clear()

    @contextmanager
    def of_a_block(self) -> Iterator[None]:
        """Copies stay in the block that asked for them."""
        outer, self.block = self.block, Block()
        yield
        self.issue()
        self.block = outer

    def beside(self, product: Op, operands: list[Value]) -> Value:
        (a, b, acc, *scales), attrs = operands, product.attrs
        if product.kind is machine.mma_fma:  # It is a loop.
            self.issue()
        elif product.kind is machine.mma_sync and self.block.ops and attrs["stop"] > 1:
            acc = product.kind(a, b, acc, *scales, **attrs | {"stop": 1})
            attrs = attrs | {"start": 1}
            self.issue()
        result = product.kind(a, b, acc, *scales, **attrs)
        self.issue()
        return result


class OneStage(Stages):
    """Nothing runs ahead, so the barriers that any other buffer gets order its fill and read."""

    def __init__(self, pipeline: Pipeline, schedule: Schedule, background: Background) -> None:
        super().__init__(pipeline, schedule)
        self.background, self.owner = background, None

    def acquire(self, op: Op) -> None:
        self.touch((self.pipeline, "filling"), writes=True)

    def commit(self, op: Op) -> None:
        pass

    def wait(self, op: Op) -> None:
        self.background.issue()
        if op.attrs["pending"] is None:
            machine.cp_async_wait_all.emit()
        else:
            machine.cp_async_wait.emit(pending=op.attrs["pending"])
        self.fence_copies()
        self.touch(None, writes=True, finishes=True)

    def release(self, op: Op) -> None:
        pass


class Groups(Stages):
    def __init__(self, pipeline: Pipeline, schedule: Schedule, background: Background) -> None:
        super().__init__(pipeline, schedule)
        self.background = background

    def open(self, op: Op) -> None:
        if op.attrs["fresh"]:
            self.cursors["read"] = build.full(0)
            self.touch((self.pipeline, "filling"), writes=True)
        # Only the stage behind this one may still be being read, and a prologue stops short of it.
        self.cursors["fill"] = self.cursors["read"]

    def copy(self, addresses: Value) -> None:
        with Builder(self.background.block):
            super().copy(addresses)

    def commit(self, op: Op) -> None:
        with Builder(self.background.block):
            machine.cp_async_commit.emit()
        if op.attrs["in_prologue"] or not self.schedule.products:  # There is none to hide behind.
            self.background.issue()
        self.advance("fill")

    def wait(self, op: Op) -> None:
        self.background.issue()
        machine.cp_async_wait.emit(pending=op.attrs["pending"])
        self.fence_copies()
        machine.barrier.emit()

    def release(self, op: Op) -> None:
        self.cursors["fill"] = self.cursors["read"]
        self.advance("read")

    def close(self, op: Op) -> None:
        """Every copy has been waited for, by the iteration that read it."""
        self.cursors.clear()
        self.touch(self.owner, writes=False, finishes=True)
