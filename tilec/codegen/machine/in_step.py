"""Leaves out a pipeline's releases and acquires where other pipelines keep its two sides in step.

A release tells the producer that a stage is free. But any later commit by the consumer says that
too, once the producer waits for it. In attention, the warps read the scores and then hand over the
weights. So the warp that multiplies, which waits for the weights, knows that the scores are free:

    compute    wait scores; read;  ...  write; commit weights
    mma                                        wait weights; product;  ...  fill the scores again

This holds for the pipelines between those two partitions. Their commits and waits always remain.
"""

from typing import NamedTuple

from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.paths import follow_paths
from tilec.codegen.schedule.schedule import Pipeline, TensorPlan
from tilec.ir.core import Kernel, Op, OpDef

# What the consumer must have done with a stage, and what the producer may then do with it again.
# A commit that came before the last one's wait would put the mbarrier a whole phase ahead.
ORDERS = [(machine.release, machine.stage_to_fill), (machine.wait, machine.commit)]


class _Lag(NamedTuple):
    """Counts of the stages that the consumer has finished, in program order."""

    unheard: int = 0  # Those that the producer does not yet know of.
    # For each pipeline whose commit is on its way to the producer: those finished since.
    since: frozenset[tuple[Pipeline, int]] = frozenset()
    acquire: Op | None = None  # The last one, if it would have had news.


def _needed_acquires(
    kernel: Kernel, own: Pipeline, signals: list[Pipeline], done: OpDef, reuse: OpDef
) -> set[Op]:
    needed, stages = set[Op](), own.stages

    def step(op: Op, lag: _Lag) -> _Lag:
        pipeline = op.attrs.get("pipeline")
        if pipeline is own and op.kind is done:
            since = frozenset((x, min(count + 1, stages)) for x, count in lag.since)
            return _Lag(min(lag.unheard + 1, stages), since)
        if pipeline is own and op.kind is machine.acquire and lag.unheard == stages:
            return lag._replace(acquire=op)
        if pipeline is own and op.kind is reuse and lag.unheard == stages:
            assert lag.acquire is not None
            needed.add(lag.acquire)
            return _Lag(stages - 1, lag.since)
        if pipeline in signals and op.kind is machine.commit:
            return lag._replace(since=lag.since | {(pipeline, 0)})
        if pipeline in signals and op.kind is machine.wait:
            on_their_way = dict(lag.since)
            unheard = min(lag.unheard, on_their_way.pop(pipeline, stages))
            acquire = lag.acquire if unheard == stages else None
            return _Lag(unheard, frozenset(on_their_way.items()), acquire)
        return lag

    follow_paths(kernel, _Lag(), step)
    return needed


def drop_releases(kernel: Kernel, plan: TensorPlan) -> Kernel:
    """In place, while one program still shows the order of every partition's work."""
    for pipeline in plan.pipelines:
        # One in shared memory has no fences for tensor memory.
        others = (x for x in plan.pipelines if x.column is not None)
        signals = [x for x in others if x.producer == pipeline.consumer]
        if not (signals and pipeline.is_refilled):
            continue
        needed = {x for pair in ORDERS for x in _needed_acquires(kernel, pipeline, signals, *pair)}
        # An acquire pairs with a release some stages back, so all remain or none. But a rescaled
        # sum is acquired just after each release, and such a pair can go by itself.
        if pipeline.keeps_its_sum or not needed:
            _keep_only(kernel, pipeline, needed)
    return kernel


def _keep_only(kernel: Kernel, pipeline: Pipeline, acquires: set[Op]) -> None:
    for block in kernel.body.with_inner():
        kept = []
        for op, following in zip(block.ops, [*block.ops[1:], None], strict=False):
            if op.attrs.get("pipeline") is pipeline:
                if op.kind is machine.acquire and op not in acquires:
                    continue
                if op.kind is machine.release and following not in acquires:
                    op.kind, op.attrs = machine.leave, {"pipeline": pipeline}
            kept.append(op)
        block.ops = kept
