"""The price of a schedule: the time of a launch, by the same model that reads machine code."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from tilec.codegen import timing
from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.values import through_views
from tilec.codegen.layout.atoms import FMA, Family
from tilec.codegen.program import GridSize
from tilec.codegen.schedule.schedule import Pipeline, Schedule
from tilec.codegen.schedule.warps import legal_warps, usual_warps
from tilec.codegen.schedule.work import Sketch
from tilec.ir.core import Op

USUAL_DEPTH, GREATEST_DEPTH = 4, 8
FAR_DEPTH = 6  # Where operands come from DRAM, or a trip takes several stages.
# The model has mean latencies and guessed trips. Where it sees next to no difference, these shares
# of the time decide for what stands more kinds of launch.
WITHOUT_WGMMA, UNUSUAL_WARPS, ONE_BLOCK, PLAIN_STORES = 0.05, 0.015, 0.01, 0.04
WITHOUT_PIPELINES, WITHOUT_TMA, MISSING_STAGE, FURTHER_STAGE = 0.1, 0.04, 0.005, 0.002
OTHER_FORM = 0.01


class Cost(NamedTuple):
    """Lower is better, also between the forms of one kernel. A hint outweighs any time."""

    is_last_resort: bool  # Its warps, instructions or copies are plainly not the best.
    missing_blocks: int
    missing_stages: int
    microseconds: float  # For a grid of the size in `Options`, with the doubts above.


class Prices:
    """Prices the schedules of one form of a kernel, and keeps what they have in common."""

    def __init__(self, info: KernelInfo) -> None:
        self.info, self.sketch = info, Sketch(info)
        # `mma.sync` can be faster only where `wgmma` must first bring its B to shared memory.
        chosen = [op for op in info.products if _takes_wgmma(info, op)]
        self.suits_wgmma = bool(chosen) and all(_is_b_copied(info, op) for op in chosen)

    def is_last_resort(self, families: Collection[Family], has_usual_warps: bool) -> bool:
        # Without tensor cores the time is memory's, and `usual_warps` knows more of what serves it.
        keeps_warps = self.info.options.num_worker_warps or not set(families) - {FMA}
        if keeps_warps and not has_usual_warps:
            return True
        return self.suits_wgmma and not any(family.async_proxy for family in families)

    def cost(
        self, schedule: Schedule, is_last_resort: bool, *, at_best_depth: bool = False
    ) -> Cost:
        """With `at_best_depth`, it is not charged for stages that it could do without."""
        doubts = self._doubts(schedule, at_best_depth)
        microseconds = timing.time_of(self.sketch.work(schedule), self.info.target.card)
        return Cost(
            is_last_resort=is_last_resort,
            missing_blocks=max((self.info.options.occupancy or 0) - schedule.blocks_per_sm, 0),
            missing_stages=max(self.sketch.hinted_depth - schedule.depth, 0),
            microseconds=microseconds * (1 + doubts),
        )

    def _doubts(self, schedule: Schedule, at_best_depth: bool) -> float:
        info, has_producer = self.info, len(schedule.partitions) > 1
        is_large = info.options.grid_size is GridSize.LARGE
        legal = legal_warps(schedule.families, has_producer=has_producer)
        usual = usual_warps(info, schedule.families, schedule.live_words, legal)
        warps = schedule.partition("compute").warps
        refilled = [x for x in schedule.pipelines if x.is_refilled]
        wanted = wanted_depth(schedule.pipelines)
        if has_producer and not is_large:  # Its stages cost nothing while a block has its SM.
            wanted = GREATEST_DEPTH
        elif info.products and (self.sketch.reuse == 1 or any(x.fills[1:] for x in refilled)):
            wanted = max(wanted, FAR_DEPTH)
        further = 0 if at_best_depth else max(schedule.depth - wanted, 0)
        return (
            WITHOUT_WGMMA * (not schedule.reads_by_async_proxy)
            + UNUSUAL_WARPS * (warps != usual if is_large else warps <= usual)
            + ONE_BLOCK / (schedule.blocks_per_sm if is_large else 1)
            + WITHOUT_PIPELINES * (not refilled)
            + WITHOUT_TMA * (not any("TMA" in x.methods for x in refilled))
            + MISSING_STAGE * max(wanted - schedule.depth, 0) * bool(refilled)
            + FURTHER_STAGE * further  # It takes memory from the L1 cache.
            + PLAIN_STORES * (not schedule.tma_stores)
            + OTHER_FORM * (info.is_persistent + (info.split.blocks > 1))
        )


def _takes_wgmma(info: KernelInfo, op: Op) -> bool:
    return any(atom.family.async_proxy for atom in info.atoms[op])


def _is_b_copied(info: KernelInfo, op: Op) -> bool:
    """Only a tile of 16-bit floats may lie either way round."""
    return op["b"].dtype.itemsize == 2 and through_views(op["b"])[0].producer in info.accesses


def wanted_depth(pipelines: Iterable[Pipeline]) -> int:
    """A load's `latency` hint may ask for more than usual."""
    hints = (op.attrs["latency"] or 0 for pipeline in pipelines for op in pipeline.loads)
    return min(max([USUAL_DEPTH, *hints]), GREATEST_DEPTH)
