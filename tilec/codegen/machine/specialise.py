"""Warp specialisation: one partition fills the pipelines, one may multiply, and one does the rest.

All are copies of the one kernel, so they take the same branches and count the same iterations. Each
goes through the pipelines in program order, and a pipeline's fills never overlap in that order. So
whatever one waits for comes earlier in another's copy: they cannot deadlock.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from tilec.codegen.analysis.order import waits_for_grids
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.types import pipeline_of
from tilec.codegen.schedule.schedule import Job, Pipeline, Schedule
from tilec.ir import ops
from tilec.ir.core import Block, Builder, Effect, Kernel, Op, Value, build_block
from tilec.ir.rewrite import Rewriter

# The ops that have no pipeline, and yet are not for the warps that compute.
JOBS = {machine.promise_below: "load", machine.tcgen05_mma: "mma"}


def specialise(kernel: Kernel, schedule: Schedule) -> Kernel:
    """Each partition is left with dead code, for the next pass to remove."""
    body = Block([Value(x.type) for x in kernel.body.args])
    with Builder(body):
        blocks = [
            build_block([], partial(_Copy(kernel, partition.job).inline, kernel.body, body.args))
            for partition in schedule.partitions
        ]
        entry = schedule.entry_registers if schedule.trades_registers else None
        machine.specialise.emit(
            blocks=blocks, partitions=schedule.partitions, entry_registers=entry
        )
    return Kernel(kernel.name, kernel.params, body)


class _Copy(Rewriter):
    def __init__(self, kernel: Kernel, job: Job) -> None:
        super().__init__()
        self.job, self.grid_waits = job, waits_for_grids(kernel)
        self.readers = defaultdict[Pipeline | None, set[str]](set)
        for op in kernel.body.walk():
            for x in () if op.kind in (machine.view, machine.write_stage) else op.operands:
                self.readers[pipeline_of(x)].add(JOBS.get(op.kind, "compute"))

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if self._is_mine(op):
            return self.clone(op, operands).results
        return [ops.undefined(type=x.type) for x in op.results]

    def _is_mine(self, op: Op) -> bool:
        if (pipeline := op.attrs.get("pipeline")) and op.kind is not machine.idle:
            if op.kind in machine.FILLING:
                return bool(self.job == pipeline.producer)
            return self.job in (self.readers[pipeline] or {pipeline.consumer})
        weak = op.attrs.get("order", "weak") == "weak"
        is_quiet = weak and op.kind.effect in (Effect.NONE, Effect.READ)
        return is_quiet or op in self.grid_waits or self.job == JOBS.get(op.kind, "compute")
