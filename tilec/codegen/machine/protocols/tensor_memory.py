"""Tensor memory: its allocation, and the pipelines to and from the warp that multiplies.

They have mbarriers as those of a producer do. But the warp that multiplies signals by
`tcgen05.commit`, which arrives when its products have ended, and fences order tensor memory.

    mma        wait empty; fence; products; commit to full
    compute    wait full; fence; tcgen05.ld; tcgen05.wait::ld; fence; arrive at empty

In a pair, the first block multiplies for both. So it has the mbarriers on which that warp waits.
"""

from typing import Any

from tilec.codegen.layout.shared import Buffer
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.protocols.mbarrier import Mbarriers, mbarrier_buffer
from tilec.codegen.machine.protocols.stages import in_one_thread
from tilec.codegen.schedule.schedule import Pipeline, Schedule, TensorPlan
from tilec.ir import build
from tilec.ir.core import Op, Value


class Allocation:
    def __init__(self, plan: TensorPlan) -> None:
        self.attrs: dict[str, Any] = {"columns": plan.columns, "in_pairs": plan.in_pairs}
        self.in_pairs = plan.in_pairs
        self.slot = Buffer(4, from_start=True, to_end=True)  # The address is written there.
        self.mbarriers = mbarrier_buffer(1)

    def arrivals(self) -> tuple[int, ...]:
        return (1,)

    def allocate(self) -> None:
        """A barrier must follow, and then `read_address`."""
        if self.in_pairs:
            machine.cluster_arrive.emit()
            machine.cluster_wait.emit()
        machine.tensor_allocate.emit(buffer=self.slot, **self.attrs)
        machine.tensor_fence_before.emit()

    def read_address(self) -> None:
        machine.tensor_fence_after.emit()
        self.address = machine.tensor_address(buffer=self.slot)

    def await_commits(self) -> None:
        """The block must not exit while a commit of its own has yet to arrive."""
        mbarrier = machine.address(buffer=self.mbarriers)

        def last_commit() -> None:
            machine.tcgen05_commit.emit(mbarrier, in_pairs=self.in_pairs, to_both=False)
            machine.mbarrier_wait.emit(mbarrier, build.full(0))

        in_one_thread(last_commit)

    def free(self) -> None:
        machine.tensor_fence_before.emit()
        if self.in_pairs:
            machine.cluster_arrive.emit(relaxed=False)
            machine.cluster_wait.emit()
        else:
            machine.barrier.emit()
        machine.tensor_fence_after.emit()
        machine.tensor_free.emit(self.address, **self.attrs)


class Transfers(Mbarriers):
    """Sums on their way to the warps that compute, or operands on their way from them."""

    def __init__(self, pipeline: Pipeline, schedule: Schedule, allocation: Allocation) -> None:
        super().__init__(pipeline, schedule, {pipeline.consumer})
        self.allocation, self.in_shared = allocation, pipeline.column is None
        self.in_pairs = allocation.in_pairs

    def _counts(self) -> tuple[int, int]:
        warps = self.schedule.partition("compute").warps * (2 if self.in_pairs else 1)
        return (1, warps) if self.pipeline.producer == "mma" else (warps, 1)

    def expand(self, op: Op, operands: list[Value]) -> list[Value]:
        results = super().expand(op, operands)
        # The phase is that of `empty`, and not every commit of a rescaled sum has an acquire.
        if op.kind is (machine.acquire if self.pipeline.keeps_its_sum else machine.commit):
            self._step("fill")
        return results

    def acquire(self, op: Op) -> None:
        if self.pipeline.is_refilled:
            self._await_empty()
            self._fence_after()

    def wait(self, op: Op) -> None:
        self.wait_again(op)
        self._fence_after()

    def _fence_after(self) -> None:
        if self.job == "mma" or not self.in_shared:
            machine.tensor_fence_after.emit()

    def tile(self, op: Op, cursor: str = "read") -> Value:
        if self.pipeline.column is None:
            return super().tile(op, cursor)
        first = self.pipeline.column + op.attrs["column"]
        column = self.index(cursor) * self.pipeline.stage_bytes + first
        return machine.tensor_tile(self.allocation.address + column, type=op.attrs["type"])

    def tile_to_fill(self, op: Op) -> Value:
        return self.tile(op, "fill")

    def commit(self, op: Op) -> None:
        self._arrive(op, self._full("fill"))

    def leave(self, op: Op) -> None:
        self._step("read")

    def _finish_accesses(self, op: Op) -> None:
        if op.attrs.get("is_implied"):  # And the lanes have converged, to await their stores.
            return
        (machine.proxy_fence if self.in_shared else machine.tensor_fence_before).emit()
        machine.warp_sync.emit()

    def _arrive_in_one_lane(self, mbarrier: Value, enabled: Value) -> None:
        if self.in_pairs:
            machine.arrive_at_peers.emit(mbarrier, enabled, ranks=1, only_first=True)
        else:
            machine.mbarrier_arrive.emit(mbarrier, enabled)

    def drain(self) -> None:
        """The warps that load have no part in these pipelines."""
