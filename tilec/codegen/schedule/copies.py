"""Which accesses can go straight through shared memory, by `cp.async` or by TMA, or why not."""

import math
from dataclasses import replace

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.order import releases
from tilec.codegen.analysis.streams import padding_of
from tilec.codegen.analysis.values import bytes_of, size_of, through_views
from tilec.codegen.layout.access import Access
from tilec.codegen.layout.linear import LANE_BITS, Layout
from tilec.codegen.layout.shared import VECTOR_BYTES
from tilec.codegen.schedule.boxes import Boxes, before_slicing, boxes_for, layout_for
from tilec.codegen.schedule.schedule import Schedule, StageTile
from tilec.ir import ops
from tilec.ir.analysis.aliasing import divisor_of
from tilec.ir.analysis.flow import controls
from tilec.ir.bits import bits_of
from tilec.ir.core import Op, Value
from tilec.ir.numerics import cleared

# A load that is broadcast into an operand, such as a row of scales, is not staged below this.
LEAST_STAGED_BYTES = 1024
MOST_SIDE_BYTES = 4096  # Of any other load that shares a loop's pipeline with the operands.
LEAST_TMA_STORE = 1024  # Elements.


def copy_bits(access: Access) -> tuple[int, ...]:
    """The bits that one `cp.async` covers: adjacent in the array and in shared memory."""
    count, in_shared = 0, layout_for(access).order
    while count < access.without_cuts().vector and access.order[count] == in_shared[count]:
        count += 1
    return access.order[:count]


def operand_loads(info: KernelInfo) -> list[Op]:
    """The loads and gathers whose tiles reach a product, in program order."""
    found = set()
    for operand in (x for op in info.products for x in (op["a"], op["b"], *op.rest)):
        for value in info.feeding(operand):
            op = value.producer
            is_loaded = op is not None and op.kind in (ops.load, ops.gather) and size_of(value) > 1
            is_whole = size_of(value) == size_of(operand)
            if op and is_loaded and (is_whole or bytes_of(value) >= LEAST_STAGED_BYTES):
                found.add(op)
    # Scales, and statistics of rows: small, but each iteration would wait for them.
    for op, access in info.accesses.items():
        is_small = access.size > 1 and access.size * access.itemsize <= MOST_SIDE_BYTES
        if op.kind in (ops.load, ops.gather) and is_small and _joins_operands(info, op, found):
            found.add(op)
    # A tile that decides where or whether another is loaded cannot wait in a pipeline itself.
    deciding = info.flow.sources(x for op in found for x in info.deciders(op))
    return sorted((op for op in found if op.result not in deciding), key=info.position.__getitem__)


def _joins_operands(info: KernelInfo, load: Op, operands: set[Op]) -> bool:
    """Whether a load can travel with the operands in its loop, and make none of them slower."""
    block = info.flow.block_of[load]
    if not any(info.flow.block_of[op] is block for op in operands) or not info.can_run_ahead(load):
        return False
    tile = stage_tile(info, load, by_tma=info.target.has("tma"))
    if isinstance(tile, str) or not info.target.has("warp specialisation"):
        return not isinstance(tile, str)
    return tile.method == "TMA" and not info.producer_obstacle(load)


def stage_tile(info: KernelInfo, op: Op, *, by_tma: bool) -> StageTile | str:
    """How a load is copied straight into shared memory, or why it cannot be."""
    access, dtype, padding = info.accesses[op], op.result.dtype, padding_of(op)
    if not info.reads_fixed_memory(op):
        return "the kernel may write this array, or the load has a memory order"
    if info.is_released_before_use(op):
        return "a release follows it, and the copy would still be running"
    if padding != cleared(dtype) or math.copysign(1, padding) < 0:
        return "its padding is not zero"
    if any(through_views(x)[0] is op.result for x in info.flow.block_of[op].results):
        return "its tile is carried out of the block that loads it"
    if by_tma and isinstance(boxes := boxes_for(info, op), Boxes):
        return StageTile(dtype, boxes.swizzled, boxes)
    if (access.itemsize << len(copy_bits(access))) < 4:
        return "no 4 bytes of it are known to be contiguous, aligned and inside the array together"
    return StageTile(dtype, layout_for(access), padding=padding)


def stage_tiles(info: KernelInfo, loads: list[Op], *, by_tma: bool) -> dict[Op, StageTile]:
    answers = {op: stage_tile(info, op, by_tma=by_tma) for op in loads}
    return {op: answer for op, answer in answers.items() if isinstance(answer, StageTile)}


def with_multicast(info: KernelInfo, op: Op, tile: StageTile) -> StageTile:
    """Blocks that load the same tile fetch a share each, by the top bits of its shared layout."""
    boxes, alike = tile.boxes, bits_of(info.alike_ranks(op))
    while boxes and alike:
        whole = [bit for bit in boxes.swizzled.order if not bit & boxes.swizzled.trim.cut]
        top = dict(zip(reversed(alike), reversed(whole), strict=False))
        shares = Layout(tuple(top.get(bit, 0) for bit in bits_of(info.split.blocks - 1)))
        if shared := boxes.shared_out(shares):
            return replace(tile, boxes=shared)
        alike.pop()
    return tile


def result_stores(info: KernelInfo) -> list[Op]:
    """A product's result passes through shared memory in any case, and TMA takes it from there."""
    found = []
    for op, access in info.accesses.items():
        if op.kind is ops.store and access.size >= LEAST_TMA_STORE:
            sources = info.flow.sources([op["tile"]])
            if any(x.result in sources and size_of(x.result) == access.size for x in info.products):
                found.append(op)
    return found


def store_obstacle(info: KernelInfo, op: Op) -> str | None:
    """TMA stores finish late, so nothing else may depend on one."""
    array, arrays, layout = op["array"], info.arrays, layout_for(info.accesses[op])
    facts, inner = arrays.facts_of(array), layout.axes[-1]
    others = (x for x in arrays.accesses if x is not op)
    if any(arrays.regions(x["array"]) & arrays.regions(array) for x in others):
        return "the kernel has another access to this array"
    ordered = (releases(x) or x.kind is ops.grid_dependency for x in info.flow.ops)
    if any(ordered) or op.attrs["order"] != "weak" or facts.self_overlap:
        return "its order matters to a release, or the array overlaps itself"
    # The hardware is reported to write whole 16-byte units past the end of a ragged row.
    row = divisor_of(facts.extents[inner], facts.extent_divisors[inner])
    if row * layout.itemsize % VECTOR_BYTES:
        return "the array's rows are not a multiple of 16 bytes"
    return answer if isinstance(answer := boxes_for(info, op), str) else None


def store_boxes(info: KernelInfo, schedule: Schedule, op: Op) -> tuple[Boxes, Layout | None]:
    """With the layout of the tile, if each warp holds whole boxes in it and can store its own."""
    boxes, product = boxes_for(info, op), _product_behind(info, op["tile"])
    assert isinstance(boxes, Boxes)
    # Tiles of slices may overlap in any way, and then only one thread keeps the stores in order.
    overlaps = before_slicing(op["array"])[1] and info.flow.loops_around(op)
    if product is None or overlaps:
        return boxes, None
    layout = schedule.products[product].accumulator
    warps = Layout(layout.columns[LANE_BITS:])
    own = boxes.shared_out(warps) if warps.mask and not warps.copies else None
    return (own, layout) if own else (boxes, None)


def _product_behind(info: KernelInfo, tile: Value) -> Op | None:
    """A product from which each element of `tile` comes without moving."""
    found = [tile]
    for x in found:
        op = x.producer
        if op and op.kind is ops.mma:
            return op
        if op is None or op.kind.elementwise or op.kind is ops.reshape or controls(op):
            inputs = dict.fromkeys(info.flow.inputs.get(x, ()))
            found += [y for y in inputs if size_of(y) == size_of(tile) and y not in found]
    return None
