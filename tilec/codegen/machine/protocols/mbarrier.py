"""A producer fills the stages, by TMA or `cp.async`, and mbarriers pass them to and fro.

Each stage has two. `full` completes when the copies have landed, and `empty` when every consumer
warp has released the stage. A wait names a phase, which flips each time that a cursor wraps round.

    producer    wait empty; copy; arrive at full, which counts TMA's bytes too
    consumer    wait full; read; arrive at empty

With multicast, each producer writes a share of the stage in every block. So `empty` counts the
consumers of them all, and a producer ends by waiting for the last of these: its block must not exit
while they may still signal it. A consumer must not release a stage in another block before that
block has seen it empty, which its share of the stage proves. If a block may have no share to send,
its producer arrives at the other's `full` instead.
"""

from functools import partial
from typing import Any

from tilec.codegen.analysis.cluster import likeness
from tilec.codegen.layout.shared import Buffer
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.protocols.stages import Stages, in_first_block, in_one_thread
from tilec.codegen.schedule.schedule import Job, Pipeline, Schedule
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Block, Builder, Op, Value

MBARRIER_BYTES = 8


class Mbarriers(Stages):
    def __init__(self, pipeline: Pipeline, schedule: Schedule, consumers: set[Job]) -> None:
        super().__init__(pipeline, schedule, unit=pipeline.stage_bytes)
        self.consumers, self.in_pairs = consumers, pipeline.in_pairs
        self.buffer.from_start = True
        size = 2 * pipeline.stages * MBARRIER_BYTES  # The `full` ones, then the `empty` ones.
        self.mbarriers = Buffer(size, MBARRIER_BYTES, from_start=True, to_end=True)
        self.by_threads, self.by_tma = (x in pipeline.methods for x in ("cp.async", "TMA"))
        self.greets = pipeline.is_refilled and not all(
            any(
                x.multicast == pipeline.multicast and not likeness(op)
                for op, x in fill.tiles.items()
            )
            for fill in pipeline.fills
            if pipeline.multicast
        )
        self.tma_loads = Block()  # Those of the stage being filled.

    def arrivals(self) -> tuple[int, ...]:
        """What completes each mbarrier."""
        pipeline, partition = self.pipeline, self.schedule.partition
        threads = partition(pipeline.producer).threads if self.by_threads else 0
        blocks = 1 << pipeline.multicast.bit_count()
        full = [threads + self.by_tma + self.greets * (blocks - 1)] * pipeline.stages
        releases = sum(1 if job == "mma" else partition(job).warps for job in self.consumers)
        empty = [releases * blocks] * pipeline.stages
        return (*full, *empty) if pipeline.is_refilled else tuple(full)

    def start(self, job: Job) -> None:
        self.job = job
        is_producer, zero = job == self.pipeline.producer, build.full(0)
        # A fresh mbarrier passes a wait for phase 1, so the producer finds every stage empty.
        self.cursors = {"phase": build.full(int(is_producer))}
        self.cursors |= {"fill": zero} if is_producer else {"read": zero, "held": zero}

    def expand(self, op: Op, operands: list[Value]) -> list[Value]:
        # A thread that no mbarrier counts could fall a whole phase behind, so it must not wait.
        if self.job == "mma" and op.kind in (machine.acquire, machine.wait):
            in_one_thread(partial(super().expand, op, operands))
            return []
        return super().expand(op, operands)

    def _full(self, cursor: str) -> Value:
        return machine.address(buffer=self.mbarriers) + self.index(cursor) * MBARRIER_BYTES

    def _empty(self, cursor: str) -> Value:
        return self._full(cursor) + self.pipeline.stages * MBARRIER_BYTES

    def _step(self, cursor: str) -> None:
        wraps, phase = self.advance(cursor), self.cursors["phase"]
        self.cursors["phase"] = ops.where(wraps, phase ^ 1, phase)

    def _await_empty(self) -> None:
        machine.mbarrier_wait.emit(self._empty("fill"), self.cursors["phase"])

    def acquire(self, op: Op) -> None:
        if self.pipeline.is_refilled and self.by_threads:  # Otherwise the one thread of TMA waits.
            self._await_empty()

    def copy_window(self, op: Op, *operands: Value) -> None:
        machine.cp_async.emit(self.locate(op, *operands))

    copy_gather = copy_window

    def copy_box(self, op: Op, array: Value, enabled: Value, offset: Value, *corner: Value) -> None:
        target = machine.address(buffer=self.buffer) + self.index("fill") * self.unit + offset
        full = self._full("fill")
        attrs = {name: op.attrs[name] for name in ("map", "multicast", "eviction")}
        with Builder(self.tma_loads):
            machine.tma_load.emit(
                array, enabled, target, full, *corner, in_pairs=self.in_pairs, **attrs
            )

    def commit(self, op: Op) -> None:
        if self.by_threads:
            machine.cp_async_arrive.emit(self._full("fill"))
        if self.by_tma:
            in_one_thread(partial(self._issue_tma_loads, op.attrs["tma_bytes"]))
        self._step("fill")

    def _issue_tma_loads(self, size: int) -> None:
        if self.pipeline.is_refilled and not self.by_threads:
            self._await_empty()
        loads, self.tma_loads = self.tma_loads.ops, Block()
        full = self._full("fill")
        if self.in_pairs:  # The first block's mbarrier counts the bytes of both.
            in_first_block(lambda: machine.mbarrier_expect.emit(full, bytes=2 * size))
        else:
            machine.mbarrier_expect.emit(full, bytes=size)
        Builder.current().block.ops += loads
        if self.greets:
            machine.arrive_at_others.emit(full, ranks=self.pipeline.multicast)

    def wait(self, op: Op) -> None:
        self.wait_again(op)
        if self.job == "compute":
            self.idle(op)
        self.fence_copies()

    def idle(self, op: Op) -> None:
        self.touch(self.owner, writes=False, finishes=True)

    def after_products(self, mbarrier: Value) -> None:
        to_both = self.in_pairs or bool(self.pipeline.multicast)
        attrs: dict[str, Any] = {"in_pairs": self.in_pairs, "to_both": to_both}
        in_one_thread(partial(machine.tcgen05_commit.emit, mbarrier, **attrs))

    def wait_again(self, op: Op) -> None:
        machine.mbarrier_wait.emit(self._full("read"), self.cursors["phase"])

    def _arrive(self, empty: Value, enabled: Value | None = None) -> None:
        """One lane arrives for its warp, once all the lanes have finished reading."""
        if self.job == "mma":
            self.after_products(empty)
            return
        if self.is_read_by_lanes:
            machine.warp_sync.emit()
            if self.by_tma:
                machine.proxy_fence.emit()
        enabled = enabled or build.full(True, dtypes.bool_)
        if ranks := self.pipeline.multicast:
            machine.arrive_at_peers.emit(empty, enabled, ranks=ranks)
        else:
            machine.mbarrier_arrive.emit(empty, enabled)

    def drain(self) -> None:
        if (self.pipeline.multicast or self.in_pairs) and self.pipeline.is_refilled:
            for _ in range(self.pipeline.stages):
                in_one_thread(self._await_empty)
                self._step("fill")

    def release(self, op: Op) -> None:
        if self.pipeline.is_refilled:
            self._arrive(self._empty("read"))
        self._step("read")

    def release_previous(self, op: Op) -> None:
        held = self.cursors["held"]  # The address of its `empty` mbarrier, which is never 0.
        self._arrive(held, ops.ne(held, build.full(0)))
        self.hold(op)

    def hold(self, op: Op) -> None:
        self.cursors["held"] = self._empty("read")
        self._step("read")

    def release_last(self, op: Op) -> None:
        self._arrive(self.cursors["held"])
        self.cursors["held"] = build.full(0)
        self.touch(self.owner, writes=False, finishes=True)
