"""Raises every extent to a power of two, so that layouts can work on the bits of element numbers.

The elements that this adds are *padding*, and may hold anything. So each op that could show them
is told its true `extents`, or gets its operands masked:

    x = load(a, shape=(96,))        x = load(a, shape=(128,), extents=(96,))
    s = reduce(x, add)              s = reduce(where(iota < 96, x, -0.0), add)

Most masks fold away in the lowering, where whole registers lie past the end. An op that changes
which elements are neighbours, such as a reshape of 4x6 to 24, becomes a `take`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.flow import combiner_of
from tilec.ir.bits import is_power_of_two, padded, padded_shape, rounded_up
from tilec.ir.build import replaced
from tilec.ir.core import Block, Builder, Kernel, Op, OpDef, Value, build_block
from tilec.ir.numerics import cleared
from tilec.ir.ops.memory import tile_shape
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.passes.pieces import Shape, Source, keeps_axes, print_by_elements, tile_type
from tilec.ir.rewrite import Rewriter
from tilec.ir.types import TileType, Type

DEPTH_BYTES = 32  # The most that one tensor-core instruction takes along K.


def pad_tiles(kernel: Kernel, *, trims: bool = True) -> Kernel:
    """Unless it `trims`, no op gets `extents`, so the result is tile IR like any other."""
    if not any(map(_needs_padding, kernel.body.walk())):
        return kernel
    return eliminate_dead_code(_Padder(kernel, trims).run(kernel))


def identity_of(op: Op) -> float | None:
    """The number that changes no result of a reduction or a scan, if its combiner is one op."""
    kind, dtype = combiner_of(op), op.operands[0].dtype
    if kind in (ops.minimum, ops.maximum) and dtype.is_float:
        losing = math.inf if kind is ops.minimum else -math.inf
        return losing if op.blocks[0].ops[0].attrs["propagate_nan"] else math.nan
    if kind is ops.add and dtype.is_float:
        return 0.0 if op.blocks[0].ops[0].attrs["rounding"] == "rm" else -0.0
    if kind in (ops.minimum, ops.maximum, ops.and_):
        least, most = dtype.limits
        return {ops.minimum: most, ops.maximum: least}.get(kind, -1 if dtype.is_signed else most)
    return {ops.add: 0, ops.or_: 0, ops.xor: 0, ops.mul: 1}.get(kind) if kind else None


def _needs_padding(op: Op) -> bool:
    tiles = (x.type for x in (*op.operands, *op.results) if isinstance(x.type, TileType))
    return not all(is_power_of_two(x.size) for x in tiles)


def _padded_type(type: Type) -> Type:
    return type.padded if isinstance(type, TileType) else type


def _below(shape: Shape, axis: int, extent: int) -> Value:
    """Whether each element's position along an axis is below an extent."""
    line = replaced((1,) * len(shape), axis, shape[axis])
    return build.broadcast(build.reshape(ops.iota(size=shape[axis]) < extent, line), shape)


def _masked(x: Value, extents: Shape, fill: float) -> Value:
    """With `fill` beyond these extents."""
    for axis, extent in enumerate(extents):
        if extent < x.shape[axis]:
            x = ops.where(_below(x.shape, axis, extent), x, build.full(fill, x.dtype, x.shape))
    return x


def _depth(product: Op) -> int:
    """The K that instructions cover. Both operands must be zero from the true K up to it."""
    a = product["a"]
    return rounded_up(a.shape[-1], DEPTH_BYTES // a.dtype.itemsize)


def _zeroing_load(operand: Value) -> Op | None:
    """The load behind an operand, if that can give zeros in all its padding at no cost."""
    while (op := operand.producer) and operand.dtype is not dtypes.float8_e8m0fnu:
        if op.kind in (ops.load, ops.gather):
            fill = op.attrs["padding"] if op.kind is ops.load else op["padding"].constant
            return op if repr(fill) in ("0", "0.0") else None
        keeps_padding = op.kind is ops.reshape and keeps_axes(op)
        if not (keeps_padding or op.kind in (ops.permute, ops.cast)):
            break
        operand = op["x"]
    return None


def _groups(before: Shape, after: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Cuts a reshape into runs of axes that have the same elements on both sides."""
    before, after = (tuple(n for n in shape if n > 1) for shape in (before, after))
    while before:
        i = j = 1
        while (left := math.prod(before[:i])) != (right := math.prod(after[:j])):
            i, j = i + (left < right), j + (left > right)
        yield before[:i], after[:j]
        before, after = before[i:], after[j:]


def _sources(before: Shape, after: Shape) -> Value:
    """For each element of a padded tile of shape `after`, its place in one of shape `before`."""
    room = padded_shape(after)
    number = build.positions(room, 0)  # Among the true elements.
    for axis, extent in enumerate(after[1:], 1):
        number = number * extent + build.positions(room, axis)
    place = number
    for axis, extent in enumerate(before[1:], 1):  # Add the padding of the rows before it.
        if gap := padded(extent) - extent:
            skipped = gap * math.prod(padded_shape(before[axis + 1 :]))
            place += number // math.prod(before[axis:]) * skipped
    return place


class _Padder(Rewriter):
    """A rule is given the op, whose types have the true shapes, and the padded operands."""

    def __init__(self, kernel: Kernel, trims: bool) -> None:
        super().__init__()
        self.trims = trims
        products = (op for op in kernel.body.walk() if op.kind is ops.mma)
        uneven = (op for op in products if self._covered(op) > op["a"].shape[-1])
        self.zeroing = {_zeroing_load(op[name]) for op in uneven for name in "ab"} - {None}

    def block(self, old: Block) -> Block:
        new = Block([Value(_padded_type(x.type)) for x in old.args])
        with Builder(new):
            new.results = self.inline(old, new.args)
        return new

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        rule = _RULES.get(op.kind) if _needs_padding(op) else None
        return (rule or _Padder.plain)(self, op, *operands)

    def plain(self, op: Op, *operands: Value, **changes: Any) -> list[Value]:
        """For an op that takes no true element from padding."""
        attrs = op.attrs | changes
        for name, pad in (("shape", padded_shape), ("size", padded), ("type", _padded_type)):
            if name in attrs and op.kind is not ops.scratch:
                attrs[name] = pad(attrs[name])
        return op.kind.emit(*operands, blocks=list(map(self.block, op.blocks)), **attrs).results

    # Memory and output

    def window(self, op: Op, array: Value, *rest: Value) -> list[Value]:
        extents = tile_shape(op)
        if self.trims and op.attrs["steps"] == extents and op not in self.zeroing:
            return self.plain(op, array, *rest, extents=extents)
        shape, index = padded_shape(extents), rest[len(rest) - len(op.rest) :]
        indices = build.window_indices(array, index, op.attrs["steps"], shape)
        kind = ops.gather if op.results else ops.scatter
        tile = build.full(op.attrs["padding"], array.dtype, shape) if op.results else rest[0]
        operands = array, build.full(True, dtypes.bool_, shape), tile, *indices
        return self._by_elements(op, kind, extents, *operands)

    def indexed(self, op: Op, *operands: Value) -> list[Value]:
        return self._by_elements(op, op.kind, op["mask"].shape, *operands)

    def _by_elements(
        self, op: Op, kind: OpDef, extents: Shape, array: Value, mask: Value, *rest: Value
    ) -> list[Value]:
        if op in self.zeroing or not self.trims:
            for axis in (axis for axis, n in enumerate(extents) if n < mask.shape[axis]):
                mask &= _below(mask.shape, axis, extents[axis])
            extents = tuple(rounded_up(n, DEPTH_BYTES) for n in extents)
        attrs = {name: op.attrs[name] for name in kind.attributes}
        attrs["extents"] = extents if self.trims else None
        return kind.emit(array, mask, *rest, **attrs).results

    def assertion(self, op: Op, condition: Value) -> list[Value]:
        return self.plain(op, _masked(condition, op["condition"].shape, True))

    def print(self, op: Op, *tiles: Value) -> list[Value]:
        def source(old: Value, new: Value) -> Source:
            return Source(
                tile_type(old), lambda index, shape: ops.extract(new, *index, shape=shape)
            )

        print_by_elements(op, list(map(source, op.operands, tiles)))
        return []

    # Ops that combine elements

    def _covered(self, product: Op) -> int:
        return _depth(product) if self.trims else padded(product["a"].shape[-1])

    def product(self, op: Op, a: Value, b: Value, acc: Value, *scales: Value) -> list[Value]:
        (m, n), k = op.result.shape[-2:], op["a"].shape[-1]
        if k < self._covered(op):  # Zeros on one side would not do: 0 x NaN is NaN.
            a = a if _zeroing_load(op["a"]) else _masked(a, (*a.shape[:-1], k), 0)
            b = b if _zeroing_load(op["b"]) else _masked(b, (*b.shape[:-2], k, b.shape[-1]), 0)
        # A scale may be NaN, and a negative one stops the kernel.
        pairs = zip(scales, op.rest, strict=True)
        scales = tuple(x if x.constant else _masked(x, old.shape, 1) for x, old in pairs)
        extents = (math.prod(op.result.shape[:-2]), m, n, _depth(op)) if self.trims else None
        return self.plain(op, a, b, acc, *scales, extents=extents)

    def combine(self, op: Op, *tiles: Value) -> list[Value]:
        axis, shape = op.attrs["axis"], tiles[0].shape
        extent = op.operands[0].shape[axis]
        if extent == shape[axis] or (op.kind is ops.scan and not op.attrs["reverse"]):
            return self.plain(op, *tiles)
        if (identity := identity_of(op)) is not None:
            return self.plain(op, _masked(tiles[0], replaced(shape, axis, extent), identity))

        def skipping(*args: Value) -> list[Value]:
            """Each side says whether it has any true element."""
            (*left, has_left), (*right, has_right) = args[: len(args) // 2], args[len(args) // 2 :]
            both = self.inline(op.blocks[0], [*left, *right])
            choices = zip(both, left, right, strict=True)
            found = (ops.where(has_right, ops.where(has_left, x, b), a) for x, a, b in choices)
            return [*found, has_left | has_right]

        tiles = (*tiles, _below(shape, axis, extent))
        combiner = build_block([TileType(x.dtype) for x in tiles] * 2, skipping)
        return op.kind.emit(*tiles, blocks=[combiner], **op.attrs).results[:-1]

    def scatter_add(self, op: Op, x: Value, index: Value) -> list[Value]:
        return self.plain(op, x, _masked(index, op["index"].shape, -1))

    # Ops that move elements

    def reshape(self, op: Op, x: Value) -> list[Value]:
        """A run of axes moves nothing if only the first on each side has padding."""
        groups = list(_groups(op["x"].shape, op.result.shape))
        x = build.reshape(x, [math.prod(padded_shape(before)) for before, _ in groups])
        for axis, (before, after) in enumerate(groups):
            if not all(map(is_power_of_two, before[1:] + after[1:])):
                size = math.prod(padded_shape(after))
                line = build.reshape(
                    _sources(before, after), replaced([1] * len(groups), axis, size)
                )
                x = ops.take(x, build.broadcast(line, replaced(x.shape, axis, size)), axis=axis)
        return [build.reshape(x, padded_shape(op.result.shape))]

    def cat(self, op: Op, x: Value, y: Value) -> list[Value]:
        axis, shape = op.attrs["axis"], padded_shape(op.result.shape)
        middle = op["x"].shape[axis]
        if y.constant is not None:
            y = build.full(y.constant, y.dtype, shape)
        elif middle % y.shape[axis]:  # Otherwise one of its repeats lies in the right place.
            y = ops.take(y, build.positions(shape, axis) - middle, axis=axis)
        x, y = (build.repeated(side, axis, shape[axis]) for side in (x, y))
        return [ops.where(_below(shape, axis, middle), x, y)]

    def extract(self, op: Op, x: Value, *index: Value) -> list[Value]:
        for axis, (i, n) in enumerate(zip(index, op.result.shape, strict=True)):
            whole, room, start = op["x"].shape[axis], padded(n), i.constant
            is_inside = start is not None and 0 <= start * n <= whole - n
            if is_inside and start * n % room == 0:
                x = build.sliced(x, axis, range(start * n, start * n + room))
                continue
            wide, shape = build.cast(i, dtypes.int64), replaced(x.shape, axis, room)
            exists = (wide >= 0) & (wide < -(-whole // n))
            first = ops.where(exists, build.cast(i, dtypes.int32) * n, build.full(whole))
            places = build.broadcast(first, shape) + build.positions(shape, axis)
            x = build.part(x, axis, i, n) if n == room else ops.take(x, places, axis=axis)
            if not is_inside:
                x = ops.where(places < whole, x, build.full(cleared(x.dtype), x.dtype, x.shape))
        return [x]


_RULES: dict[OpDef, Callable[..., list[Value]]] = {
    **dict.fromkeys((ops.load, ops.store), _Padder.window),
    **dict.fromkeys((ops.gather, ops.scatter, ops.atomic, ops.atomic_cas), _Padder.indexed),
    **dict.fromkeys((ops.reduce, ops.scan), _Padder.combine),
    ops.assert_: _Padder.assertion,
    ops.print_: _Padder.print,
    ops.mma: _Padder.product,
    ops.scatter_add: _Padder.scatter_add,
    ops.reshape: _Padder.reshape,
    ops.cat: _Padder.cat,
    ops.extract: _Padder.extract,
}
