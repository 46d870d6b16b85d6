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
from tilec.codegen.schedule.schedule import Fill, Job, Pipeline, Schedule
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Block, Builder, Op, Value

MBARRIER_BYTES = 8


def mbarrier_buffer(count: int) -> Buffer:
    return Buffer(count * MBARRIER_BYTES, MBARRIER_BYTES, from_start=True, to_end=True)


def _always_sends_a_share(pipeline: Pipeline, fill: Fill) -> bool:
    tiles = fill.tiles.items()
    return any(x.multicast == pipeline.multicast and not likeness(load) for load, x in tiles)


class Mbarriers(Stages):
    def __init__(self, pipeline: Pipeline, schedule: Schedule, consumers: set[Job]) -> None:
        super().__init__(pipeline, schedule, unit=pipeline.stage_bytes)
        self.consumers, self.in_pairs = consumers, pipeline.in_pairs
        self.buffer.from_start = True
        self.mbarriers = mbarrier_buffer(2 * pipeline.stages)  # The `full` ones come first.
        self.by_threads, self.by_tma = "cp.async" in pipeline.methods, "TMA" in pipeline.methods
        sends = all(_always_sends_a_share(pipeline, fill) for fill in pipeline.fills)
        # Whether the producer arrives at the other blocks' `full`.
        self.greets = bool(pipeline.multicast) and pipeline.is_refilled and not sends
        self.tma_loads = Block()  # Those of the stage being filled.

    def arrivals(self) -> tuple[int, ...]:
        """What completes each mbarrier."""
        (full, empty), stages = self._counts(), self.pipeline.stages
        return (full,) * stages + ((empty,) * stages if self.pipeline.is_refilled else ())

    def _counts(self) -> tuple[int, int]:
        """Of `full` and of `empty`."""
        partition, blocks = self.schedule.partition, 1 << self.pipeline.multicast.bit_count()
        full = partition(self.pipeline.producer).threads if self.by_threads else 0
        if self.by_tma:
            full += blocks if self.greets else 1
        releases = sum(1 if job == "mma" else partition(job).warps for job in self.consumers)
        return full, releases * blocks

    def start(self, job: Job) -> None:
        self.job = job
        is_producer, zero = job == self.pipeline.producer, build.full(0)
        # A fresh mbarrier passes a wait for phase 1, so the producer finds every stage empty.
        # A consumer that holds the stage at first comes to phase 0 by its release.
        self.cursors = {"phase": build.full(int(is_producer != self.pipeline.keeps_its_sum))}
        self.cursors |= {"fill": zero} if is_producer else {"read": zero, "held": zero}

    def expand(self, op: Op, operands: list[Value]) -> list[Value]:
        if self.job == "mma" and op.kind is machine.wait and self._is_awaited_by_the_warps(op):
            return []
        # A thread that no mbarrier counts could fall a whole phase behind, so it must not wait.
        if self.job == "mma" and op.kind in (machine.acquire, machine.wait):
            in_one_thread(partial(super().expand, op, operands))
            return []
        return super().expand(op, operands)

    def _is_awaited_by_the_warps(self, wait: Op) -> bool:
        needs_more = self.in_pairs or "cp.async" in self.read_by_products  # A peer, or a fence.
        return wait.attrs["is_implied"] and "compute" in self.consumers and not needs_more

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
        if self.job == ("mma" if self.schedule.tensor else "compute"):  # It issues the products.
            self.fence_copies()

    def idle(self, op: Op) -> None:
        if "compute" in self.consumers:
            self.touch(self.owner, writes=False, finishes=True)
        else:  # Only products have read the stages, and each warp has seen them end.
            machine.reserve.emit(buffer=self.buffer)

    def wait_again(self, op: Op) -> None:
        machine.mbarrier_wait.emit(self._full("read"), self.cursors["phase"])

    def _arrive(self, op: Op, mbarrier: Value, enabled: Value | None = None) -> None:
        """One lane arrives for its warp, or `tcgen05.commit` does when the products have ended."""
        if self.job == "mma":
            to_both = self.in_pairs or bool(self.pipeline.multicast)
            attrs: dict[str, Any] = {"in_pairs": self.in_pairs, "to_both": to_both}
            in_one_thread(partial(machine.tcgen05_commit.emit, mbarrier, **attrs))
            return
        self._finish_accesses(op)
        self._arrive_in_one_lane(mbarrier, enabled or build.full(True, dtypes.bool_))

    def _finish_accesses(self, op: Op) -> None:
        # Even a lane that reads nothing must have left its wait, or it could miss the phase.
        if self.read_by_lanes or not op.attrs["is_implied"]:
            machine.warp_sync.emit(ends_reads=True)
        if not self.read_by_lanes:
            return
        # TMA may overwrite what they read. Another fill may have its tiles in other places.
        if "TMA" in self.read_by_lanes or (self.by_tma and len(self.pipeline.fills) > 1):
            machine.proxy_fence.emit()

    def _arrive_in_one_lane(self, mbarrier: Value, enabled: Value) -> None:
        if ranks := self.pipeline.multicast:
            machine.arrive_at_peers.emit(mbarrier, enabled, ranks=ranks)
        else:
            machine.mbarrier_arrive.emit(mbarrier, enabled)

    def drain(self) -> None:
        if (self.pipeline.multicast or self.in_pairs) and self.pipeline.is_refilled:
            for _ in range(self.pipeline.stages):
                in_one_thread(self._await_empty)
                self._step("fill")

    def release(self, op: Op) -> None:
        if self.pipeline.is_refilled:
            self._arrive(op, self._empty("read"))
        self._step("read")

    def release_previous(self, op: Op) -> None:
        held = self.cursors["held"]  # The address of its `empty` mbarrier, which is never 0.
        self._arrive(op, held, ops.ne(held, build.full(0)))
        self.hold(op)

    def hold(self, op: Op) -> None:
        self.cursors["held"] = self._empty("read")
        self._step("read")

    def release_last(self, op: Op) -> None:
        self._arrive(op, self.cursors["held"])
        self.cursors["held"] = build.full(0)
        self.touch(self.owner, writes=False, finishes=True)
