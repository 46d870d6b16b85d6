"""How TMA covers a tile: in *boxes*, one for each instruction. Or why it cannot.

A box is a rectangle of the array, and lands in one piece of shared memory. So it takes the tile's
bits in the order of shared memory, for as long as they count through the array's axes, innermost
first. 128 keys of 128 halves, gathered from pages of 16 rows, have the bits

    c0 ... c5    r0 ... r3    r4 r5 r6     c6
    columns      rows         the page     columns again, in the second strip
    `-- one box, 16 x 64 --'

and take 16 boxes. The gather's indices are then needed only at the first element of each page.

In im2col mode, a box has one row for each patch of a convolution: see `analysis.patches`.
"""

import math
from dataclasses import dataclass, field, replace

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.patches import Linear, Patches, find_patches
from tilec.codegen.analysis.values import size_of
from tilec.codegen.layout.access import WINDOWS, Access
from tilec.codegen.layout.linear import Layout
from tilec.codegen.layout.shared import BANK_BYTES, NARROWEST_STRIP, VECTOR_BYTES, SwizzledLayout
from tilec.codegen.program import TensorMapRecipe
from tilec.codegen.target import TMA_AXES, TMA_BOX
from tilec.ir import dtypes, ops
from tilec.ir.analysis.aliasing import divisor_of, multiple_of
from tilec.ir.bits import axis_bits, bits_of, log2, lowest_bit
from tilec.ir.core import Op, Value
from tilec.ir.passes.pieces import has_recipe
from tilec.ir.types import ArrayType

# One thread finds and issues every box, so it must have few of them, and each must be worth it.
MOST_ANCHORS, MOST_INDEX_OPS, LEAST_BOX_BYTES = 16, 256, 1024
MOST_PADDED_BOXES = 64
Move = tuple[int, int]  # An axis of the array, and a distance along it.


@dataclass(frozen=True)
class Boxes:
    swizzled: SwizzledLayout
    map: TensorMapRecipe
    inside: int  # The mask of the tile's bits that vary within a box.
    # Where each bit of the tile leads. With None, only the gather's indices can tell.
    moves: tuple[Move | None, ...] = field(repr=False)
    # If several blocks or warps share the copy: from the number of one to the corner of its share.
    shares: Layout
    offsets: tuple[Linear, ...] = ()  # Of im2col, for each of the map's windows.

    @property
    def bytes(self) -> int:
        """That land in one block's stage. A box that holds only padding is left out."""
        beyond = sum(self.swizzled.order) & ~self.inside
        count = len(self.swizzled.trim.kept(beyond))
        return count * math.prod(self.map.box) * self.swizzled.itemsize

    def shared_out(self, shares: Layout) -> "Boxes | None":
        """With boxes that are small enough to lie within a share, if they are still worth it."""
        order = self.swizzled.order
        inside = self.inside & sum(order[: min(map(order.index, bits_of(shares.mask)))])
        if self.offsets or any(self.moves[log2(bit)] is None for bit in bits_of(shares.mask)):
            return None
        if self.swizzled.itemsize << inside.bit_count() < LEAST_BOX_BYTES:
            return None
        if shares.mask & self.swizzled.trim.cut:
            return None
        box = _box(self.swizzled, self.map.axes, self.moves, inside)
        return replace(self, map=replace(self.map, box=box), inside=inside, shares=shares)

    def halved(self, bit: int) -> "Boxes | None":
        """For a pair of blocks, of which the second holds the elements that have this `bit`."""
        swizzled = replace(self.swizzled, absent=bit)
        is_top = any(axis_bits(swizzled.shape, i)[-1:] == (bit,) for i in swizzled.axes)
        if (
            not is_top
            or bit & swizzled.trim.cut
            or self.moves[log2(bit)] is None
            or swizzled.width < 2 * VECTOR_BYTES
        ):
            return None
        inside = _inside_a_box(swizzled, self.map.axes, self.moves)
        box = _box(swizzled, self.map.axes, self.moves, inside)
        recipe = replace(self.map, box=box, swizzle=swizzled.width)
        return Boxes(swizzled, recipe, inside, self.moves, shares=Layout((bit,)))


def layout_for(access: Access) -> SwizzledLayout:
    """Shared memory that is contiguous along the same axis as the array."""
    shape, first = access.shape, next(iter(access.order), 0)
    axis = next((axis for axis in range(len(shape)) if first in axis_bits(shape, axis)), 0)
    layout = SwizzledLayout.along(axis, shape, access.itemsize)
    return layout.holding(access.needed) if access.needed else layout


def before_slicing(array: Value) -> tuple[Value, list[Op]]:
    """The whole array, which a tensor map describes, and the slices that lead from it."""
    slices = []
    while array.producer and array.producer.kind is ops.slice_:
        slices.append(array.producer)
        array = array.producer["array"]
    return array, slices


def boxes_for(info: KernelInfo, op: Op) -> Boxes | str:
    if obstacle := _array_obstacle(info, op):
        return obstacle
    (whole, slices), layout = before_slicing(op["array"]), layout_for(info.accesses[op])
    facts, moves = info.arrays.facts_of(op["array"]), _moves(info, op)
    first = moves[log2(layout.order[0])]
    if first is None or first[1] != 1 or facts.strides[first[0]] != 1:
        return "the tile is not contiguous along any axis"
    inner, strides = first[0], list(map(divisor_of, facts.strides, facts.stride_divisors))
    axes = (*(axis for axis in range(len(strides)) if axis != inner), inner)
    inside = _inside_a_box(layout, axes, moves)
    box, patches = _box(layout, axes, moves, inside), _patches(info, op, layout, moves)
    if patches:
        inside = sum(layout.order[: log2(box[-1])]) + sum(patches.rows)
        box = (*[1] * (len(axes) - 2), 1 << len(patches.rows), box[-1])
        moves = tuple(None if 1 << i in patches.rows else move for i, move in enumerate(moves))
    if box[-1] * layout.itemsize < max(layout.width, VECTOR_BYTES):
        return f"a row of the tile has only {box[-1] * layout.itemsize} contiguous bytes"
    if info.arrays.facts_of(whole).alignment % VECTOR_BYTES:
        return "the array's address is not a multiple of 16 bytes"
    if any(strides[axis] * layout.itemsize % VECTOR_BYTES for axis in axes[:-1]):
        return "the row stride is not a multiple of 16 bytes"
    if facts.alignment % VECTOR_BYTES:
        return "the slice is not known to start at a multiple of 16 bytes"
    if op.kind in WINDOWS and (obstacle := _padding_obstacle(op, layout, inner, inside)):
        return obstacle
    size = layout.itemsize * math.prod(box)
    if size < min(layout.bytes, BANK_BYTES):
        return f"a box of the tile has only {size} bytes"
    irregular = sum(1 << i for i, move in enumerate(moves) if move is None)
    anchors = 1 if patches else len(layout.trim.kept(irregular))
    if op.kind not in WINDOWS and (obstacle := _gather_obstacle(info, op, inner, anchors, size)):
        return obstacle
    cut = {x.attrs["axis"] for x in slices if _cuts_a_box(op, x, box[axes.index(x.attrs["axis"])])}
    if cut and (obstacle := _ragged_obstacle(info, op, cut, inner)):
        return obstacle
    param = info.kernel.body.args.index(_argument_behind(whole))
    swizzle = layout.width if layout.width > VECTOR_BYTES else 0
    windows, offsets = (patches.windows, patches.offsets) if patches else ((), ())
    rounds = bool(op.attrs.get("rounds"))
    recipe = TensorMapRecipe(param, axes, box, swizzle, min(cut, default=None), windows, rounds)
    return Boxes(layout, recipe, inside, moves, Layout(()), offsets)


def _padding_obstacle(window: Op, layout: SwizzledLayout, inner: int, inside: int) -> str | None:
    """A load may run on into its padding, and a store may not."""
    if (extents := window.attrs["extents"]) is None:
        return None
    if extents[inner] * layout.itemsize % VECTOR_BYTES:
        return "the tile's rows are not a multiple of 16 bytes"
    if not window.results and (layout.extents or layout.shape) != extents:
        return f"the tile's rows are not a multiple of {NARROWEST_STRIP} bytes"
    if len(layout.trim.kept(sum(layout.order) & ~inside)) > MOST_PADDED_BOXES:
        return f"its extents would take more than {MOST_PADDED_BOXES} boxes"
    return None


def _patches(
    info: KernelInfo, op: Op, layout: SwizzledLayout, moves: tuple[Move | None, ...]
) -> Patches | None:
    """Those whose rows lie in order in shared memory, and differ in nothing but their place."""
    patches = find_patches(op)
    if not patches or not op.attrs["check_bounds"] or before_slicing(op["array"])[1]:
        return None
    strip, inner = log2(layout.width // layout.itemsize), len(op.rest) - 1
    rows = layout.order[strip : strip + len(patches.rows)]
    columns = [moves[log2(bit)] for bit in layout.order if bit not in rows]
    others = [info.patterns[x].steps[log2(bit)] for x in (op["mask"], op.rest[-1]) for bit in rows]
    is_plain = columns == [(inner, 1 << i) for i in range(len(columns))] and set(others) == {0}
    is_plain &= not sum(rows) & layout.trim.cut
    return patches if is_plain and rows == patches.rows and 1 << len(rows) <= TMA_BOX else None


def _argument_behind(array: Value) -> Value:
    """The list that an array is taken from, or else the array."""
    op = array.producer
    return op["list"] if op and op.kind is ops.list_item else array


def _array_obstacle(info: KernelInfo, op: Op) -> str | None:
    whole, _ = before_slicing(op["array"])
    assert isinstance(whole.type, ArrayType)
    facts = info.arrays.facts_of(whole)
    if not op.attrs.get("allow_tma", True):
        return "allow_tma is False"
    if not info.options.tensor_maps:
        return "the launcher passes no tensor maps"
    if _argument_behind(whole) not in info.kernel.body.args:
        causes = {
            "flatten": "flattened",
            "strided": "made from a pointer",
            "scratch": "a workspace",
        }
        maker = whole.producer.kind.name if whole.producer else ""
        return f"the array is {causes.get(maker, 'chosen by a branch or a loop')}"
    if not facts.nonempty:
        return "the array has an extent or a stride of 0"
    if whole.type.ndim > TMA_AXES:
        return f"the array has more than {TMA_AXES} axes"
    if not facts.small and whole.type.index_dtype is not dtypes.int32:
        return "the array has 64-bit extents"
    return None


def _moves(info: KernelInfo, op: Op) -> tuple[Move | None, ...]:
    """Each bit that moves one index by a power of two of its own, and leaves the mask as it is."""
    shape = info.accesses[op].shape
    if op.kind in WINDOWS:
        axes = reversed(list(enumerate(shape)))
        return tuple((axis, 1 << i) for axis, n in axes for i in range(log2(n)))
    found: list[Move | None] = []
    for mask, *steps in zip(*(info.patterns[x].steps for x in (op["mask"], *op.rest)), strict=True):
        moved = [(axis, step or 0) for axis, step in enumerate(steps) if step != 0]
        is_plain = mask == 0 and len(moved) == 1 and moved[0][1] in bits_of(2**24 - 1)
        found.append(moved[0] if is_plain and moved[0] not in found else None)
    return tuple(found)


def _inside_a_box(
    layout: SwizzledLayout, axes: tuple[int, ...], moves: tuple[Move | None, ...]
) -> int:
    inside, last = 0, (axes[-1], 0)
    for bit in layout.order:
        if (move := moves[log2(bit)]) is None:
            break
        axis, step = move
        goes_on = step == max(2 * last[1], 1) and axis == last[0]
        turns = step == 1 and axes.index(axis) < axes.index(last[0])
        most = layout.width // layout.itemsize if axis == axes[-1] else TMA_BOX
        if not (goes_on or turns) or step >= most:
            break
        inside, last = inside | bit, move
    # A box ends with its first padded axis: with all of it, or else before its first cut bit.
    order = layout.order
    for mask, _ in layout.trim.axes:
        bits = bits_of(mask)
        if inside & mask & layout.trim.cut:
            own = [moves[log2(bit)] for bit in bits]
            is_one_axis = own[0] and own == [(own[0][0], 1 << i) for i in range(len(bits))]
            end = order.index(bits[-1]) + 1
            if not is_one_axis or mask & ~inside:
                end = order.index(lowest_bit(mask & layout.trim.cut))
            inside &= sum(order[:end])
    return inside


def _box(
    layout: SwizzledLayout, axes: tuple[int, ...], moves: tuple[Move | None, ...], inside: int
) -> tuple[int, ...]:
    along = (sum(1 << i for i, x in enumerate(moves) if x and x[0] == axis) for axis in axes)
    return tuple(len(layout.trim.kept(bits & inside)) for bits in along)


def _gather_obstacle(
    info: KernelInfo, op: Op, inner: int, anchors: int, box_bytes: int
) -> str | None:
    if anchors > MOST_ANCHORS or box_bytes < LEAST_BOX_BYTES:
        return f"its indices or its mask are regular over only {box_bytes} bytes at a time"
    if any(x.dtype not in (dtypes.int32, dtypes.int64) for x in op.rest):
        return "its indices are neither int32 nor int64"
    if op.result.dtype.itemsize << len(info.patterns[op.rest[inner]].run()) < VECTOR_BYTES:
        return "its rows are not known to start at multiples of 16 bytes"
    pending, count = [op["mask"], *op.rest], 0
    while pending:
        if size_of(x := pending.pop()) > 1:
            if not (x.producer and has_recipe(x.producer)) or (count := count + 1) > MOST_INDEX_OPS:
                return "its indices cannot be computed for one element alone"
            pending += x.producer.operands
    return None


def _cuts_a_box(access: Op, piece: Op, extent: int) -> bool:
    """Whether a box may lie partly inside a slice, and partly in the rest of the array."""
    if extent == 1 or not access.attrs["check_bounds"]:
        return False
    bounds = (multiple_of(piece[name]) for name in ("start", "stop"))
    if access.kind not in WINDOWS:
        return True
    return any(n % extent for n in (*bounds, access.attrs["steps"][piece.attrs["axis"]]))


def _ragged_obstacle(info: KernelInfo, op: Op, cut: set[int], inner: int) -> str | None:
    facts = info.arrays.facts_of(op["array"])
    if op.kind not in WINDOWS:
        return "it is a gather that may start before its slice"
    if inner in cut:
        return "its slice may end within a row of the tile"
    if len(cut) > 1:
        return "its slice may cut the tile along two axes"
    if len(facts.strides) + 2 > TMA_AXES:
        return f"a slice needs two more axes in the tensor map, which has at most {TMA_AXES}"
    return None if facts.small else "it is a slice of an array that spans over 2 GiB"
