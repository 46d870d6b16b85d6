"""Groups the staged loads into pipelines, and gives those their stages."""

from collections import Counter
from dataclasses import replace
from functools import reduce

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.pressure import peak
from tilec.codegen.analysis.values import through_views
from tilec.codegen.schedule.schedule import Fill, Job, Pipeline, StageTile
from tilec.ir.analysis.flow import is_loop
from tilec.ir.core import Block, Op

Tiles = dict[Op, StageTile]


def from_a_producer(info: KernelInfo, tiles: Tiles) -> list[Pipeline]:
    """Loads with the same first reader fill a stage together.

    A producer's pipelines last the whole kernel, so fills that never overlap take turns in one.
    """
    groups: dict[tuple[Op, bool], Tiles] = {}
    dequantised = _dequantised_loads(info)
    for load, tile in tiles.items():
        reader = dequantised.get(load) or _readers(info, [load])[0]
        groups.setdefault((_started_with(info, reader), tile.in_pairs), {})[load] = tile
    found: list[Pipeline] = []
    for group in groups.values():
        own = _pipeline(info, group, "load", streams=False)
        (fill,), waits_once = own.fills, not any(map(is_loop, _readers(info, list(group))))
        for i, earlier in enumerate(found):
            is_idle = info.end_of(earlier.fills[-1].last) < info.position[fill.loads[0]]
            if is_idle and (earlier.methods, earlier.in_pairs) == (own.methods, own.in_pairs):
                found[i] = _joined(earlier, own, replace(fill, streams=waits_once))
                break
        else:
            streams = own.is_refilled and waits_once
            found.append(replace(own, fills=(replace(fill, streams=streams),)))
    return found


def in_the_same_warps(info: KernelInfo, tiles: Tiles, *, ahead: bool) -> list[Pipeline]:
    """All that runs `ahead` in a loop is one pipeline. Any other first reader has its own."""
    groups: dict[Op | Block, Tiles] = {}
    for load, tile in tiles.items():
        is_early = ahead and info.can_run_ahead(load)
        key = info.flow.block_of[load] if is_early else _readers(info, [load])[0]
        groups.setdefault(key, {})[load] = tile
    return [
        _pipeline(info, group, "compute", streams=isinstance(key, Block))
        for key, group in groups.items()
    ]


def in_turn(info: KernelInfo, tiles: Tiles) -> list[Pipeline]:
    """As `in_the_same_warps`, but a block's products take a stage each, if they do not overlap.

    Stages are then smaller, and products that are unrolled have a pipeline too.
    """
    by_block: dict[Block, list[Tiles]] = {}
    ends: dict[Block, int] = {}
    for load in filter(info.can_start_early, tiles):
        block, readers = info.flow.block_of[load], _readers(info, [load])
        if any(map(is_loop, readers)):
            continue
        if info.position[load] > ends.get(block, -1):
            by_block.setdefault(block, []).append({})
        by_block[block][-1][load] = tiles[load]
        ends[block] = max(ends.get(block, -1), info.end_of(readers[-1]))
    found = []
    for groups in (groups for groups in by_block.values() if len(groups) > 1):
        first, *others = (_pipeline(info, x, "compute", streams=True) for x in groups)
        found.append(reduce(lambda x, y: _joined(x, y, y.fills[0]), others, first))
    taken = {load for pipeline in found for load in pipeline.loads}
    rest = {load: tile for load, tile in tiles.items() if load not in taken}
    return found and [*found, *in_the_same_warps(info, rest, ahead=True)]


def _readers(info: KernelInfo, loads: list[Op]) -> list[Op]:
    """The ops beside these loads that read their tiles, or hold ops that do, in order."""
    flow, block = info.flow, info.flow.block_of[loads[0]]
    users = (user for load in loads for user in info.real_users(load.result))
    found = (next(x for x in (op, *flow.around(op)) if flow.block_of[x] is block) for op in users)
    return sorted(found, key=info.position.__getitem__)


def _dequantised_loads(info: KernelInfo) -> dict[Op, Op]:
    """With the first product of each. They are small, so they share its other operand's stage."""
    found, block_of = dict[Op, Op](), info.flow.block_of
    for op, operand in ((op, op[name]) for op in info.products for name in "ab"):
        for x in info.feeding(operand) if info.is_dequantised(operand) else ():
            if x.producer in info.accesses and block_of[x.producer] is block_of[op]:
                found.setdefault(x.producer, op)
    return found


def _started_with(info: KernelInfo, reader: Op) -> Op:
    """A product whose A the last iteration left for it starts right after the one before it.

    One stage and one wait then serve both. `prepare.overlap` makes such loops.
    """
    block, number = info.flow.block_of[reader], info.product_numbers.get(reader)
    if not number or through_views(reader["a"])[0] not in block.args:
        return reader
    before = info.products[number - 1]
    uses = (info.position[user] for user in info.flow.users[before.result])
    is_unused = all(position > info.position[reader] for position in uses)
    return before if is_unused and info.flow.block_of[before] is block else reader


def _aligned(size: int, alignment: int) -> int:
    return size + -size % alignment


def _pipeline(info: KernelInfo, tiles: Tiles, producer: Job, *, streams: bool) -> Pipeline:
    """Of one stage, which holds these tiles one after the other."""
    alignment, placed, end = max(tile.swizzled.alignment for tile in tiles.values()), {}, 0
    for load, tile in tiles.items():
        placed[load] = replace(tile, offset=end)
        end += _aligned(tile.swizzled.bytes, alignment)
    loads = list(tiles)
    readers = _readers(info, loads)
    return Pipeline(
        "mbarrier" if producer == "load" else "barrier",
        producer,
        "compute",
        methods=frozenset(tile.method for tile in tiles.values()),
        stage_bytes=end,
        alignment=alignment,
        is_refilled=bool(info.flow.loops_around(loads[0])),
        fills=(Fill(placed, readers[0], readers[-1], streams),),
    )


def _joined(earlier: Pipeline, later: Pipeline, fill: Fill) -> Pipeline:
    alignment = max(earlier.alignment, later.alignment)
    size = _aligned(max(earlier.stage_bytes, later.stage_bytes), alignment)
    fills = (*earlier.fills, fill)
    return replace(earlier, stage_bytes=size, alignment=alignment, is_refilled=True, fills=fills)


def deepened(info: KernelInfo, pipeline: Pipeline, depth: int) -> Pipeline:
    """With so many stages, if it can use them."""
    loads = [fill.loads[0] for fill in pipeline.fills if fill.streams]
    if not loads:
        return pipeline
    repeats = any(map(info.flow.loops_around, loads))
    # Without a producer, one stage is always idle.
    most = len(pipeline.fills) + (pipeline.protocol == "barrier")
    stages = depth if repeats else min(depth, most)
    runs_ahead = pipeline.protocol == "barrier" and stages > 1
    return replace(pipeline, stages=stages, protocol="groups" if runs_ahead else pipeline.protocol)


def pipeline_bytes(info: KernelInfo, pipelines: tuple[Pipeline, ...]) -> int:
    """The most shared memory that the pipelines hold at one time."""
    changes: Counter[int] = Counter()
    for pipeline in pipelines:
        fill = pipeline.fills[0]
        if pipeline.producer != pipeline.consumer:  # It may be filled at any time before its use.
            start, end = 0, pipeline.fills[-1].last
        elif fill.streams and (loop := info.loop_of(fill.first)):
            start, end = info.position[loop], loop
        else:
            start, end = info.position[fill.loads[-1]], pipeline.fills[-1].last
        changes[start] += pipeline.bytes
        changes[info.end_of(end) + 1] -= pipeline.bytes
    return peak(changes)
