"""A schedule in words: what was chosen, and what was declined, each with its reason."""

from collections.abc import Iterator

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.products import atoms_for_dtype
from tilec.codegen.analysis.values import through_views, viewed
from tilec.codegen.layout.atoms import TCGEN05, Product
from tilec.codegen.program import Remark, counted
from tilec.codegen.schedule import copies
from tilec.codegen.schedule.boxes import boxes_for
from tilec.codegen.schedule.schedule import Schedule
from tilec.ir import dtypes
from tilec.ir.core import Op

NO_FASTER = "no schedule with it both fits and is estimated to be faster"
NO_SCALED_INSTRUCTION = (
    "the instructions for them need Blackwell, mxfp8, mxfp4 or nvfp4, and on sm_100 "
    "M >= 128 and an N of 128 or 256"
)


def remark(text: str, op: Op | None = None, *, declined: bool = False) -> Remark:
    loc = op.loc if op else None
    return Remark(text, loc.filename if loc else None, loc.line if loc else None, declined)


def summary(schedule: Schedule) -> str:
    """One line, to tell a kernel's candidates apart."""
    parts = sorted(family.name for family in schedule.families)
    parts += [f"{counted(x.warps, 'warp')} to {x.job}" for x in schedule.partitions]
    for x in schedule.pipelines:
        parts.append(f"{counted(x.stages, 'stage')} by {' and '.join(sorted(x.methods))}")
    if any(x.multicast for x in schedule.pipelines):
        parts.append("multicast")
    if schedule.tensor:
        pairs = " in pairs" if schedule.tensor.in_pairs else ""
        parts.append(f"{schedule.tensor.columns} columns{pairs}")
    if schedule.takes_turns:
        parts.append("taking turns")
    if schedule.tma_stores:
        parts.append(counted(len(schedule.tma_stores), "TMA store"))
    return ", ".join(dict.fromkeys([*parts, f"{counted(schedule.blocks_per_sm, 'block')} per SM"]))


def form(info: KernelInfo) -> str:
    """Words to go before a summary, where forms of a kernel compete."""
    words = "persistent, " if info.is_persistent else ""
    if info.split.are_neighbours:
        return f"{words}with a neighbour, "
    return f"{words}split in {info.split.blocks}, " if info.split.blocks > 1 else words


def explain(info: KernelInfo, schedule: Schedule) -> Iterator[Remark]:
    blocks = info.split.blocks
    if info.is_persistent:
        yield remark("persistent: each launched block runs many blocks of the grid in turn")
    if info.split.are_neighbours and schedule.cluster > 1:
        yield remark("neighbours form clusters of 2, and fetch a tile once if both need it")
    elif blocks > 1 and not info.split.are_neighbours:
        how = ", as a cluster" if schedule.cluster > 1 else ""
        yield remark(f"{blocks} blocks share the tiles of each block of the grid{how}")
    if info.split.obstacle:
        asked = f"num_ctas is {info.options.num_ctas}"
        yield remark(f"{asked}, but the kernel gets {blocks}: {info.split.obstacle}", declined=True)
    for op in info.products:
        yield from _product(info, schedule, op)
    compute, hinted = schedule.partition("compute"), info.options.num_worker_warps
    registers = -(-schedule.live_words // compute.threads)
    reason = f"the live tiles take {registers} registers per thread"
    reason = f"num_worker_warps is {hinted}, and {reason}" if hinted else reason
    yield remark(f"{counted(compute.warps, 'warp')}: {reason}")
    if plan := schedule.tensor:
        yield remark(f"one warp multiplies, in {plan.columns} columns of tensor memory")
    if schedule.rescales:
        yield remark("sums are rescaled in tensor memory, which spares their registers")
    if schedule.tensor and schedule.tensor.in_pairs:
        yield remark("the two blocks do each product together, and hold half of its B each")
    if schedule.takes_turns:
        unit = "special functions" if schedule.tensor else "tensor cores"
        yield remark(f"two warpgroups take turns at the {unit}")
    if schedule.pipelines and info.products:
        resident = counted(schedule.blocks_per_sm, "block")
        yield remark(f"the pipelines leave room for {resident} on an SM")
    for op in () if info.products else (op for x in schedule.pipelines for op in x.loads):
        stages = counted(schedule.staged[op][0].stages, "stage")
        yield remark(f"copied by cp.async into a pipeline of {stages}", op)
    if info.target.has("cp.async"):
        yield from _loads(info, schedule)
    for op in copies.result_stores(info) if schedule.reads_by_async_proxy else ():
        if op in schedule.tma_stores:
            yield remark("stored by TMA", op)
        else:
            why = copies.store_obstacle(info, op) or NO_FASTER
            yield remark(f"no TMA store: {why}", op, declined=True)


def _product(info: KernelInfo, schedule: Schedule, op: Op) -> Iterator[Remark]:
    atom, target, dtype = schedule.products[op].atom, info.target, op["a"].dtype
    listed, depth = atoms_for_dtype(target, op), op["a"].shape[-1]
    fastest = next((x.family for x in listed if x.family.async_proxy and x.depth <= depth), None)
    if fastest and not any(x.family is fastest for x in info.atoms[op]):
        sizes = "M >= 64, N >= 16" if fastest is TCGEN05 else "an M of 64, 128 and so on, N >= 8"
        needs = f"{sizes}, one dtype and no batch"
        yield remark(f"no {fastest.name}: it needs {needs}", op, declined=True)
    elif fastest is TCGEN05 and not schedule.tensor:
        obstacle = info.producer_obstacle(op)
        why = f"this product {obstacle}" if obstacle else NO_FASTER
        yield remark(f"no tcgen05: {why}", op, declined=True)
    if atom:
        yield remark(f"product by {atom.family.name} {atom.shape}", op)
        yield from _turned_operands(schedule, op)
        return
    if listed:
        reason = f"K is {depth}, and they need {min(x.depth for x in listed)}"
    elif dtype is dtypes.float32:
        reason = "float32 is multiplied exactly; cast the operands to tfloat32 to allow them"
    else:
        reason = f"none for {dtype} on sm_{target.sm} at opt_level {target.opt_level}"
    yield remark(f"no tensor cores: {reason}", op, declined=True)


def _turned_operands(schedule: Schedule, op: Op) -> Iterator[Remark]:
    for name in "ab":
        (root, views), dtype = through_views(op[name]), op[name].dtype
        lies_either_way = dtype.itemsize == 2 or (dtype.itemsize == 1 and schedule.tensor)
        if not lies_either_way and root.producer in schedule.staged:
            _, tile = schedule.staged[root.producer]
            step = viewed(tile.swizzled.layout, views)(Product(op).along(name, "k")[0])
            if step != dtype.itemsize:
                text = f"no direct read of {name.upper()}: tensor cores take {dtype} only along K"
                yield remark(f"{text}; store it with K contiguous", op, declined=True)


def _loads(info: KernelInfo, schedule: Schedule) -> Iterator[Remark]:
    for op in copies.operand_loads(info):
        possible = copies.stage_tile(info, op, by_tma=info.target.has("tma"))
        if isinstance(possible, str):
            yield remark(f"not pipelined: {possible}", op, declined=True)
            continue
        if op in schedule.staged:
            yield _copied(schedule, op)
        else:
            yield remark(f"not pipelined: {NO_FASTER}", op, declined=True)
        if not info.target.has("warp specialisation"):
            continue
        if obstacle := info.producer_obstacle(op):
            yield remark(f"no producer warpgroup: this load {obstacle}", op, declined=True)
        elif isinstance(cause := boxes_for(info, op), str):
            yield remark(f"no TMA: {cause}", op, declined=True)


def _copied(schedule: Schedule, load: Op) -> Remark:
    pipeline, tile = schedule.staged[load]
    how = f"{tile.method}, from a producer," if pipeline.producer == "load" else tile.method
    if tile.multicast:
        how += f" and multicast to {1 << tile.multicast.bit_count()} blocks,"
    return remark(f"copied by {how} into a pipeline of {counted(pipeline.stages, 'stage')}", load)
