"""Pipelines for the loops of a kernel without products, deep enough to keep memory busy."""

from dataclasses import replace

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.streams import (
    MOST_AHEAD,
    has_many_blocks,
    padding_of,
    streams_of,
    trip_count,
)
from tilec.codegen.program import GridSize
from tilec.codegen.schedule import copies, pipelines
from tilec.codegen.schedule.boxes import layout_for
from tilec.codegen.schedule.schedule import Pipeline, StageTile
from tilec.ir.core import Op

BYTES_IN_FLIGHT = 32 * 1024  # On each SM. With less, DRAM's latency bounds the rate.
SHARERS = 4  # The blocks that an SM is taken to have, if the grid has more than SMs.


def stream_tiles(info: KernelInfo) -> pipelines.Tiles:
    loads = (op for streams in streams_of(info) for op in streams.copied)
    return {op: _tile(info, op) for op in loads if _copy_bytes(info, op) >= 4}


def _copy_bytes(info: KernelInfo, load: Op) -> int:
    return info.accesses[load].itemsize << len(copies.copy_bits(info.accesses[load]))


def _tile(info: KernelInfo, load: Op) -> StageTile:
    layout = layout_for(info.accesses[load])
    return StageTile(load.result.dtype, layout, padding=padding_of(load))


def stream_pipelines(info: KernelInfo, tiles: pipelines.Tiles) -> tuple[Pipeline, ...]:
    """One for each loop."""
    found = pipelines.in_the_same_warps(info, tiles, ahead=True)
    return tuple(replace(x, stages=1 + _ahead(info, x), protocol="groups") for x in found)


def _ahead(info: KernelInfo, pipeline: Pipeline) -> int:
    """By how many iterations the copies lead. A block alone on its SM must fetch enough itself."""
    loop = info.flow.parent[pipeline.loads[0]]
    wanted = BYTES_IN_FLIGHT // (SHARERS if has_many_blocks(info, loop) else 1)
    if info.options.grid_size is not GridSize.LARGE:
        wanted *= 2  # No other block wants the memory, and a busy DRAM answers later.
    hinted = max((op.attrs["latency"] or 0) - 1 for op in pipeline.loads)
    enough = max(round(wanted / pipeline.stage_bytes), hinted)
    room = info.target.chip.shared_bytes(info.options.occupancy or 1) // pipeline.stage_bytes - 2
    trips = trip_count(loop) or MOST_AHEAD
    return max(min(enough, room, trips, MOST_AHEAD), 1)
