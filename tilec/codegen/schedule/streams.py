"""Pipelines for the loops of a kernel without products, deep enough to keep memory busy."""

from dataclasses import replace

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.streams import MOST_AHEAD, padding_of, streams_of, trip_count
from tilec.codegen.schedule import copies, pipelines
from tilec.codegen.schedule.boxes import layout_for
from tilec.codegen.schedule.schedule import Pipeline, StageTile
from tilec.ir.core import Op

BYTES_IN_FLIGHT = 32 * 1024  # On each SM. With less, DRAM's latency bounds the rate.


def stream_tiles(info: KernelInfo) -> pipelines.Tiles:
    loads = (op for streams in streams_of(info) for op in streams.copied)
    return {op: _tile(info, op) for op in loads if _copy_bytes(info, op) >= 4}


def _copy_bytes(info: KernelInfo, load: Op) -> int:
    return info.accesses[load].itemsize << len(copies.copy_bits(info.accesses[load]))


def _tile(info: KernelInfo, load: Op) -> StageTile:
    layout = layout_for(info.accesses[load])
    return StageTile(load.result.dtype, layout, padding=padding_of(load))


def stream_pipelines(info: KernelInfo, tiles: pipelines.Tiles) -> tuple[Pipeline, ...]:
    """One for each loop. An SM may have only one block, so that alone must fetch enough.

    Several loops are passes over a row, and so are short. Only other blocks can hide the wait at
    the start of each, so their pipelines leave shared memory for more of those.
    """
    found = pipelines.in_the_same_warps(info, tiles, ahead=True)
    wanted = BYTES_IN_FLIGHT // len(found)
    return tuple(replace(x, stages=1 + _ahead(info, x, wanted), protocol="groups") for x in found)


def _ahead(info: KernelInfo, pipeline: Pipeline, wanted: int) -> int:
    """By how many iterations the copies lead."""
    hinted = max((op.attrs["latency"] or 0) - 1 for op in pipeline.loads)
    enough = max(round(wanted / pipeline.stage_bytes), hinted)
    room = info.target.chip.shared_bytes(info.options.occupancy or 1) // pipeline.stage_bytes - 2
    trips = trip_count(info.flow.parent[pipeline.loads[0]]) or MOST_AHEAD
    return max(min(enough, room, trips, MOST_AHEAD), 1)
