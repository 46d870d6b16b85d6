"""Constants, `iota` and elementwise ops. Narrow floats are handled in pairs."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from tilec.codegen.analysis.values import size_of
from tilec.codegen.layout.linear import span
from tilec.codegen.lower import arithmetic, division, promises, quantised
from tilec.codegen.lower.arrays import no_array
from tilec.codegen.lower.casts import cast, constant
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.inline import inline_ptx
from tilec.codegen.lower.pairs import paired_first
from tilec.codegen.lower.shared import apply
from tilec.codegen.lower.values import Fragment, register_type
from tilec.codegen.machine import ops as machine
from tilec.codegen.target import UsedFeatures
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.ir import dtypes, ops
from tilec.ir.core import Op
from tilec.ir.types import TileType


@lowers(ops.constant, ops.undefined)
def _constant(cx: Context, op: Op) -> object:
    if not isinstance(op.result.type, TileType):
        return no_array(cx, op.result)
    layout, size = cx.layout_of(op.result), size_of(op.result)
    value = constant(cx.f, op.result.dtype, op.attrs.get("value", 0))
    return Fragment(layout, size, dict.fromkeys(layout.registers(size), value))


@lowers(ops.iota)
def _iota(cx: Context, op: Op) -> Fragment:
    layout, size = cx.layout_of(op.result), size_of(op.result)
    first = apply(layout, cx.thread)
    cx.f.first_elements[first] = layout.mask
    return Fragment(layout, size, {key: first + key for key in layout.registers(size)})


@lowers(*(kind for kind in ops.ALL if kind.elementwise))
def _elementwise(cx: Context, op: Op) -> Fragment:
    layout, operands = cx.layout_of(op.result), list(map(cx.tile, op.operands))
    keys = span(tuple(paired_first(cx, op.result)))
    relevant = ~op.attrs.get("equal_bits", 0)
    rows = [tuple(x.regs[key & relevant] for x in operands) for key in keys]
    pairwise = _pairwise(cx.features, op) if len(keys) > 1 else None
    if pairwise:
        results = [x for pair in zip(rows[::2], rows[1::2], strict=True) for x in pairwise(*pair)]
    else:  # A broadcast operand repeats its rows.
        distinct = _shared_divisors(cx, op, rows) if op.kind is ops.div else {}
        for row in rows:
            distinct[row] = distinct.get(row) or compute(cx.features, op, *row)
        results = [distinct[row] for row in rows]
    return Fragment(layout, operands[0].size, dict(zip(keys, results, strict=True)))


def _shared_divisors(
    cx: Context, op: Op, rows: list[tuple[Reg, ...]]
) -> dict[tuple[Reg, ...], Reg]:
    """The quotients of those rows that have their divisor in common with enough others."""
    features, dtype, found = cx.features, op.result.dtype, dict[tuple[Reg, ...], Reg]()
    is_plain = op.attrs["rounding"] in (None, "rn") and not op.attrs["ftz"]
    if not is_plain or dtype is dtypes.float64 or not features.has("shared reciprocal"):
        return found
    if any(x.kind is machine.wgmma for x in cx.flow.ops):  # A call would serialise those.
        return found
    dividends = defaultdict[Reg, list[Reg]](list)
    for x, y in dict.fromkeys(rows):
        dividends[y].append(x)
    for y, xs in dividends.items():
        is_power = y.is_constant and abs(math.frexp(y.value)[0]) == 0.5  # ptxas multiplies then.
        if len(xs) >= division.LEAST_DIVIDENDS and not len(xs) % 2 and not is_power:
            *wide, divisor = (cast(features, [x], dtype, dtypes.float32)[0] for x in (*xs, y))
            exact = division.divide_all(wide, divisor)
            pairs = (list(pair) for pair in zip(exact[::2], exact[1::2], strict=True))
            narrow = (x for pair in pairs for x in cast(features, pair, dtypes.float32, dtype))
            found.update(zip(((x, y) for x in xs), narrow, strict=True))
    return found


def compute(features: UsedFeatures, op: Op, *xs: Reg) -> Reg:
    """One element of an elementwise op."""
    f, name, dtype = xs[0].scope.emitter, op.kind.base.name, op.operands[0].dtype
    if op.kind is ops.where:
        return f.select(*xs)
    if op.kind.base is ops.assume:
        when = xs[1] if len(xs) > 1 else None  # For `assume_if`.
        promises.multiple(xs[0], op.attrs["divisor"], when, signed=dtype.is_signed)
        return xs[0]
    if op.kind is ops.cast:
        return cast(features, list(xs), dtype, op.result.dtype, op.attrs["rounding"])[0]
    if op.kind is ops.bitcast:
        bits = packing.bitcast(xs[0], register_type(op.result.dtype))
        return bits & 15 if op.result.dtype.bitwidth == 4 else bits
    if op.kind is ops.inline_ptx:
        return inline_ptx(op, xs)
    if op.kind is ops.order_key:
        return arithmetic.order_key(xs[0])
    if folded := _with_zero_point(features, op, xs):
        return folded[0]
    if dtype.is_float:
        return arithmetic.float_op(features, name, dtype, op.attrs, *xs)
    return arithmetic.integer_op(name, dtype, *xs)


Row = Sequence[Reg]


def _with_zero_point(features: UsedFeatures, op: Op, *rows: Row) -> Row | None:
    if op.kind not in (ops.add, ops.sub) or not arithmetic.is_native(op.kind.name, op.attrs):
        return None
    return quantised.shifted_integers(features, op.kind.name, *rows)


def _pairwise(features: UsedFeatures, op: Op) -> Callable[[Row, Row], Row] | None:
    """How to compute two neighbouring elements at once, if there is a way."""
    source, dtype = op.operands[-1].dtype, op.result.dtype

    def converted(a: Row, b: Row) -> Row:
        return cast(features, [*a, *b], source, dtype, op.attrs["rounding"])

    def computed(a: Row, b: Row) -> Row:
        if folded := _with_zero_point(features, op, a, b):
            return folded
        pairs = (packing.vector(pair) for pair in zip(a, b, strict=True))
        return packing.elements_of(arithmetic.native_op(op.kind.base.name, *pairs))

    def chosen(a: Row, b: Row) -> Row:
        if a[0] is not b[0] or a[0].is_constant:
            return [compute(features, op, *row) for row in (a, b)]
        (x,), (y,) = (packing.pack([a[i], b[i]]) for i in (1, 2))
        return packing.unpack([x.scope.emitter.select(a[0], x, y)], a[1].type, 2)

    if op.kind is ops.cast:
        return converted
    if op.kind is ops.where and dtype.itemsize == 2:
        return chosen
    is_half = dtype.is_float and dtype.itemsize == 2
    name = op.kind.base.name
    is_native = is_half and arithmetic.is_native(name, op.attrs)
    return (
        computed
        if is_native and not arithmetic.lacks_fma(features, name, dtype, op.attrs)
        else None
    )
