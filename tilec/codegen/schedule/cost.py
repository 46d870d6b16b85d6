"""The price of a schedule. It ranks the candidates of one kernel, and is not a time."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.layout.atoms import WGMMA
from tilec.codegen.schedule.schedule import Pipeline, Schedule
from tilec.codegen.schedule.warps import legal_warps, usual_warps

USUAL_DEPTH, GREATEST_DEPTH = 4, 8
LEAST_DEPTH = 3  # That hides a load's latency. With more blocks asked for, 2 will do.


class Feeding(IntEnum):
    """Who copies the products' operands, best first."""

    PRODUCER = 0
    SAME_WARPS = 1
    THROUGH_REGISTERS = 2
    IDLE_PRODUCER = 3  # One whose warps and registers cost more than it saves.


class Cost(NamedTuple):
    """Lower is better, and each field outweighs all those after it."""

    without_wgmma: bool
    unusual_warps: int  # 1 for more than usual, and 2 for fewer.
    feeding: Feeding
    in_step: bool
    without_multicast: bool
    exposed_latency: int  # The stages that are missing from `LEAST_DEPTH`.
    fewer_tma_stores: int
    fewer_blocks: int
    needless_depth: int  # It holds shared memory that the L1 cache would have.
    missing_depth: int


def cost(info: KernelInfo, schedule: Schedule) -> Cost:
    families, warps = schedule.families, schedule.partition("compute").warps
    legal = legal_warps(families, has_producer=len(schedule.partitions) > 1)
    usual = usual_warps(info, families, schedule.live_words, legal)
    wanted, depth = wanted_depth(schedule.pipelines), schedule.depth
    enough = LEAST_DEPTH - 1 if info.options.occupancy else LEAST_DEPTH
    return Cost(
        without_wgmma=WGMMA not in families,
        unusual_warps=0 if warps == usual else 1 if warps > usual else 2,
        feeding=feeding(info, schedule),
        in_step=not schedule.takes_turns,
        without_multicast=not any(x.multicast for x in schedule.pipelines),
        exposed_latency=max(enough - depth, 0) if info.products else 0,
        fewer_tma_stores=-len(schedule.tma_stores),
        fewer_blocks=-schedule.blocks_per_sm,
        needless_depth=max(depth - wanted, 0),
        missing_depth=max(wanted - depth, 0),
    )


def wanted_depth(pipelines: Iterable[Pipeline]) -> int:
    """A load's `latency` hint may ask for more than usual."""
    hints = (op.attrs["latency"] or 0 for pipeline in pipelines for op in pipeline.loads)
    return min(max([USUAL_DEPTH, *hints]), GREATEST_DEPTH)


def feeding(info: KernelInfo, schedule: Schedule) -> Feeding:
    if len(schedule.partitions) == 1:
        return Feeding.SAME_WARPS if schedule.pipelines else Feeding.THROUGH_REGISTERS
    loads = [op for pipeline in schedule.pipelines for op in pipeline.loads]
    repeats = len(loads) > 4 or any(map(info.flow.loops_around, loads))
    # Beside `mma.sync` a producer that gathers would take more registers than it saves.
    gathers = any("cp.async" in pipeline.methods for pipeline in schedule.pipelines)
    pays = repeats and (WGMMA in schedule.families or not gathers)
    return Feeding.PRODUCER if pays else Feeding.IDLE_PRODUCER
