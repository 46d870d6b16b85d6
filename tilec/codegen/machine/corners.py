"""Where each box of a TMA copy starts: in shared memory, and in the tensor map.

A map describes a whole array, but a slice has bounds of its own. A box that lies outside them is
sent to `NOWHERE`. If they may cut a box, the map is ragged: see `TensorMapRecipe`.
"""

from collections.abc import Callable, Iterator

from tilec.codegen.analysis.patches import Linear
from tilec.codegen.layout.access import WINDOWS, Access
from tilec.codegen.layout.linear import Layout
from tilec.codegen.machine import ops as machine
from tilec.codegen.program import RAGGED_EXTENT
from tilec.codegen.schedule.boxes import Boxes, before_slicing
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Block, Builder, Op, Value
from tilec.ir.passes.pieces import pieces, recomputed, unravel
from tilec.ir.rewrite import Rewriter

NOWHERE = -(2**31)  # A coordinate outside every array, with room for a tile after it.


def corners(
    access: Op, boxes: Boxes, new: Rewriter, sharer: Callable[[], Value], offset: int = 0
) -> Iterator[list[Value]]:
    """Each box's place, for a tile at `offset`, then its coordinates, and any offsets of im2col.

    `new` translates the values of the kernel that `access` is in. `sharer` gives the number of this
    block or warp, if it copies only a share.
    """
    array = new[access["array"]]
    swizzled, moves = boxes.swizzled, boxes.moves
    beyond = ((1 << len(moves)) - 1) & ~boxes.inside & ~boxes.shares.mask
    irregular = sum(1 << i for i, move in enumerate(moves) if move is None)
    along = [
        Layout(tuple(move[1] if move and move[0] == axis else 0 for move in moves))
        for axis in range(len(boxes.map.axes))
    ]
    dense = swizzled.unswizzled

    def in_share(start: Value, layout: Layout) -> Value:
        own = boxes.shares.then(layout)
        return start + machine.map_bits(sharer(), layout=own) if own.mask else start

    base = in_share(build.full(offset), dense)
    # A box that runs on into the padding may leave the array, whatever the kernel has promised.
    runs_on = (swizzled.extents or swizzled.shape) != (access.attrs["extents"] or swizzled.shape)
    for first in swizzled.trim.kept(beyond & irregular):
        starts, wanted = _anchor(access, first, new)
        starts = list(map(in_share, starts, along))
        offsets = [_evaluated(x, new) for x in boxes.offsets]
        for axis, added in enumerate(offsets, 1):
            starts[axis] -= added
        for key in swizzled.trim.kept(beyond & ~irregular):
            if not swizzled.trim.keeps(first | key):
                continue
            corner = [_plus(x, layout(key)) for x, layout in zip(starts, along, strict=True)]
            if not access.attrs["check_bounds"] and not runs_on:
                _promise_inside(boxes, array, corner, wanted)
            if not wanted.constant:
                inner = boxes.map.axes[-1]
                corner[inner] = ops.where(wanted, corner[inner], build.full(NOWHERE))
            yield [_plus(base, dense(first | key)), *_in_the_map(boxes, array, corner), *offsets]


def _plus(x: Value, n: int) -> Value:
    return build.full(x.constant + n) if x.constant is not None else x + n if n else x


def _anchor(access: Op, number: int, new: Rewriter) -> tuple[list[Value], Value]:
    """The coordinates of one element of the tile, and whether it is wanted."""
    if access.kind in WINDOWS:
        array, starts = new[access["array"]], []
        for axis, (i, n) in enumerate(zip(access.rest, access.attrs["steps"], strict=True)):
            starts.append(machine.window_start(ops.extent(array, axis=axis), new[i], size=n))
        return starts, build.full(True, dtypes.bool_)
    mask, *indices = (_element(x, number, new) for x in (access["mask"], *access.rest))
    return list(map(_as_coordinate, indices)), mask


def _element(tile: Value, number: int, new: Rewriter) -> Value:
    """Computed anew as a scalar, with any loads that it comes from."""
    with Builder(block := Block()):
        index, ones = unravel(build.full(number), tile.shape), (1,) * len(tile.shape)
        element = build.reshape(pieces([recomputed(tile, new)], index, ones)[0], ())
    for op in block.ops:
        if op.kind in machine.GLOBAL:
            access = Access(op.result.shape, (), 0, 0, op.result.dtype.itemsize)
            op.kind = machine.GLOBAL[op.kind]
            op.attrs |= {"access": access, "read_only": False}
            if op.attrs["extents"]:  # The element may be one of its padding.
                op.attrs |= {"extents": None, "check_bounds": True}
    Builder.current().block.ops += block.ops
    return element


def _evaluated(x: Linear, new: Rewriter) -> Value:
    """Its terms are the same throughout the tile."""
    return sum((_element(term.value, 0, new) * n for term, n in x.terms), build.full(x.constant))


def _as_coordinate(index: Value) -> Value:
    if index.dtype is dtypes.int32:
        return index
    narrow = build.cast(index, dtypes.int32)
    return ops.where(ops.eq(build.cast(narrow, index.dtype), index), narrow, build.full(NOWHERE))


def _promise_inside(boxes: Boxes, array: Value, corner: list[Value], wanted: Value) -> None:
    for axis, n in zip(boxes.map.axes, boxes.map.box, strict=True):
        for end in {0, n - 1}:
            machine.promise_below.emit(corner[axis] + end, ops.extent(array, axis=axis), wanted)


def _in_the_map(boxes: Boxes, array: Value, corner: list[Value]) -> list[Value]:
    """A corner in a slice, as the coordinates of the whole array's map, outermost first."""
    slices, corner, extra = before_slicing(array)[1], list(corner), []
    for axis in {piece.attrs["axis"] for piece in slices}:
        first, length = build.full(0), build.cast(ops.extent(array, axis=axis), dtypes.int32)
        for start in (piece["start"] for piece in slices if piece.attrs["axis"] == axis):
            first += build.cast(ops.maximum(start, build.full(0, start.dtype)), dtypes.int32)
        if axis == boxes.map.ragged_axis:
            corner[axis] += RAGGED_EXTENT - length
            extra = [build.full(RAGGED_EXTENT), first + length]
        else:
            inside = build.cast(corner[axis], dtypes.uint32) < build.cast(length, dtypes.uint32)
            corner[axis] = ops.where(inside, first + corner[axis], build.full(NOWHERE))
    return [*extra, *(corner[axis] for axis in boxes.map.axes)]
