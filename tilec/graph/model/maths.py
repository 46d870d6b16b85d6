"""Element-wise ops, reductions, and ops whose positions are data. Nothing here promotes a dtype."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilec.graph.model import views
from tilec.graph.model.index import coordinates
from tilec.graph.model.nodes import Node, Nodes
from tilec.graph.model.sizes import Size, ceiling, pinned, sliced
from tilec.ir import dtypes
from tilec.ir.core import OPS, Op, Value
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileError
from tilec.ir.types import TileType
from tilec.ops.kernels.common import accumulator
from tilec.ops.kernels.moments import LONGEST_EXACT_SUM
from tilec.ops.tiling import cover

Operand = Node | float

# One block takes a whole row, so a few rows longer than this are reduced in two steps.
LONGEST_ROW, FEW_ROWS, ROW_PIECE = 2**18, 256, 2**14
_FOR_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


def apply(name: str, *operands: Operand) -> Node:
    """An element-wise op of tile IR, with broadcasting. A number takes the others' dtype."""
    like = next(x for x in reversed(operands) if isinstance(x, Node))
    owner = like.owner
    nodes = [x if isinstance(x, Node) else owner.full(x, (), like.dtype) for x in operands]
    nodes = views.broadcast_together(name, nodes)
    name = _FOR_BOOLS.get(name, name) if like.dtype is dtypes.bool_ else name
    attrs = {"propagate_nan": True} if name in ("minimum", "maximum") else {}
    scalars = [Value(TileType(x.dtype)) for x in nodes]
    try:
        result = OPS[name].infer(Op(OPS[name], scalars, {}, [], None))
    except TileError:
        owner.refuse(f"{name} does not take {' and '.join(x.dtype.name for x in nodes)}")
    return owner.add("apply", name, nodes, nodes[0].shape, result.dtype, op=name, **attrs)


add, sub, mul, div = (functools.partial(apply, name) for name in ("add", "sub", "mul", "div"))
where = functools.partial(apply, "where")


def cast(x: Node, dtype: DType) -> Node:
    if x.dtype is dtype:
        return x
    if x.kind == "full" and not isinstance(x.attrs["value"], Size):
        return x.owner.full(x.attrs["value"], x.shape, dtype)
    if dtype is dtypes.bool_:
        return apply("ne", x, 0)
    return _truncated(x, dtype) if x.dtype.is_float and dtype.is_integer else _plain_cast(x, dtype)


def _plain_cast(x: Node, dtype: DType) -> Node:
    return x.owner.add("apply", "cast", [x], x.shape, dtype, op="cast")


def _truncated(x: Node, dtype: DType) -> Node:
    """A float as an integer that may not hold it.

    NumPy and torch convert to a signed integer of 32 or 64 bits, and keep its low bits. Where that
    overflows too, x86 gives the least integer, and a GPU saturates.
    """
    x, on_gpu = widen(x), x.owner.follows == "cuda"
    if on_gpu and dtype.bitwidth >= 32:
        return _plain_cast(x, dtype)
    is_long = dtype.limits[1] >= 2**31 or (dtype is dtypes.uint8 and x.owner.follows != "numpy")
    signed = dtypes.int64 if is_long else dtypes.int32
    found, least = _plain_cast(x, signed), signed.limits[0]
    if not on_gpu:
        found = where(apply("lt", apply("abs", x), -float(least)), found, least)
    if dtype is dtypes.uint64:
        high = where(apply("lt", x, 2.0**64), _plain_cast(x, dtype), 0)
        return where(apply("le", 2.0**63, x), high, cast(found, dtype))
    return cast(found, dtype)


def widen(x: Node) -> Node:
    """A float of fewer than 32 bits, as float32."""
    return cast(x, accumulator(x.dtype)) if x.dtype.is_float else x


def copy(x: Node) -> Node:
    return x.owner.add("copy", "copy", [x], x.shape, x.dtype)


def checked(x: Node, is_legal: Node, message: str) -> Node:
    """`x`, with an assertion about each element that is computed."""
    return x.owner.add(
        "apply", "check", [x, is_legal], x.shape, x.dtype, op="check", message=message
    )


def result(anchor: Node, name: str, shape: Sequence[int], dtype: DType) -> Node:
    """Something else that the kernel of `anchor` finds."""
    return anchor.owner.add("result", name, [anchor], shape, dtype, name=name)


def iota(owner: Nodes, shape: Sequence[int], axis: int = 0) -> Node:
    dtype = dtypes.int32 if shape[axis] < 2**31 else dtypes.int64
    return owner.add("iota", "iota", (), shape, dtype, axis=axis % len(shape))


def uniform(seed: Node, shape: Sequence[int]) -> Node:
    """Random float32 numbers from 0 up to 1, which depend only on the scalar `seed`."""
    offsets = views.reshape(iota(seed.owner, [math.prod(shape)]), shape)
    operands = [views.broadcast(seed, shape), offsets]
    return seed.owner.add("random", "random", operands, shape, dtypes.float32)


def sign(x: Node) -> Node:
    """That of NaN is NaN, and that of either zero is +0."""
    rest = apply("abs", x) if x.dtype.is_float else x
    return where(apply("lt", 0, x), 1, where(apply("lt", x, 0), -1, rest))


def floor(x: Node) -> Node:
    return apply("floor", x) if x.dtype.is_float else x


def ceil(x: Node) -> Node:
    return apply("ceil", x) if x.dtype.is_float else x


def trunc(x: Node) -> Node:
    return where(apply("lt", x, 0), ceil(x), floor(x)) if x.dtype.is_float else x


def rint(x: Node) -> Node:
    """The nearest whole number, with ties to the even one."""
    if not x.dtype.is_float:
        return x
    low = floor(x)
    rest, is_odd = sub(x, low), apply("ne", mul(apply("floor", mul(low, 0.5)), 2), low)
    up = apply("or", apply("lt", 0.5, rest), apply("and", apply("eq", rest, 0.5), is_odd))
    return where(up, apply("ceil", x), low)


def shift(name: str, x: Node, count: Node) -> Node:
    """Tile IR gives no value to a count outside the width, where NumPy shifts every bit out."""
    bits = x.dtype.bitwidth
    is_legal = apply("and", apply("le", 0, count), apply("lt", count, bits))
    emptied = apply(name, apply(name, x, bits - 1), 1)
    return where(is_legal, apply(name, x, where(is_legal, count, 0)), emptied)


def is_nan(x: Node) -> Node:
    return apply("ne", x, x)


def is_infinite(x: Node) -> Node:
    if not x.dtype.is_float:
        return x.owner.full(False, x.shape, dtypes.bool_)
    return apply("eq", apply("abs", x), math.inf)


def log10(x: Node) -> Node:
    """It is exact for a power of ten, so that its floor counts digits."""
    wide = widen(x)
    near = mul(apply("log", wide), 1 / math.log(10))
    whole = floor(add(near, 0.5))
    # `pow` may be off by a last bit, which moves the logarithm by less than that, except at 1.
    gap = apply("abs", sub(apply("pow", 10, whole), wide))
    limits = np.finfo(wide.dtype.numpy)
    is_normal = apply("le", float(limits.smallest_normal), wide)
    is_power = apply("and", is_normal, apply("le", gap, mul(wide, float(limits.eps))))
    return cast(where(apply("and", is_power, apply("ne", whole, 0)), whole, near), x.dtype)


def sigmoid(x: Node) -> Node:
    return div(1, add(apply("exp", apply("neg", x)), 1))


def _divide_integers(name: str, x: Node, y: Node) -> Node:
    """The op "floordiv" or "mod". By zero, NumPy gives zero, and torch on a CPU an error."""
    number = y.attrs["value"] if y.kind == "full" else 0
    if number not in (0, -1) and y.dtype.limits[0] <= number <= y.dtype.limits[1]:
        return apply(name, x, y)
    if x.owner.follows == "cpu":
        x, y = views.broadcast_together(name, [x, y])
        y = checked(y, apply("ne", y, 0), "an integer is divided by zero")
    # The least integer over -1 overflows, where its product with -1 wraps.
    is_special = apply("eq", y, 0)
    if y.dtype.is_signed:
        is_special = apply("or", is_special, apply("eq", y, -1))
    found = apply(name, x, where(is_special, 1, y))
    return found if name == "mod" else where(is_special, mul(x, y), found)


def remainder(x: Node, y: Node) -> Node:
    """It has the sign of `y`."""
    return apply("mod", x, y) if x.dtype.is_float else _divide_integers("mod", x, y)


def fmod(x: Node, y: Node) -> Node:
    """The remainder with the sign of `x`."""
    if not x.dtype.is_float:  # The least integer has no absolute value.
        rest = remainder(x, y)
        signs_differ = apply("xor", apply("lt", x, 0), apply("lt", y, 0))
        return where(apply("and", signs_differ, apply("ne", rest, 0)), sub(rest, y), rest)
    rest = apply("mod", apply("abs", x), apply("abs", y))
    return where(apply("lt", x, 0), apply("neg", rest), where(apply("eq", x, rest), x, rest))


def floor_divide(x: Node, y: Node) -> Node:
    if not x.dtype.is_float:
        return _divide_integers("floordiv", x, y)
    if x.dtype.bitwidth < 32:  # The steps below would each round.
        return cast(floor_divide(widen(x), widen(y)), x.dtype)
    # The rounded quotient can reach a whole number that the true one stays below, as in 1 // 0.1.
    rest, quotient = fmod(x, y), div(x, y)
    below = apply("lt", mul(sign(rest), y), 0)
    whole = rint(sub(div(sub(x, rest), y), cast(below, x.dtype)))
    signed = where(apply("eq", whole, 0), mul(quotient, 0), whole)
    return where(apply("eq", y, 0), quotient, signed)


def power(x: Node, y: Node) -> Node:
    exponent = pinned(y.attrs["value"]) if y.kind == "full" else None
    if exponent in range(5 if x.dtype.is_float else 65):
        x, y = views.broadcast_together("power", [x, y])
        factors = [x] * int(exponent or 0)
        return functools.reduce(mul, factors) if factors else x.owner.full(1, x.shape, x.dtype)
    if exponent == 0.5:  # As in NumPy and torch. `pow` differs at -0 and -inf.
        return apply("sqrt", views.broadcast_together("power", [x, y])[0])
    if not x.dtype.is_float:
        x.owner.refuse("the power of an integer needs a constant exponent from 0 to 64")
    return apply("pow", x, y)


_OPS = "sqrt exp exp2 expm1 log log2 log1p sin cos tan sinh cosh tanh erf maximum minimum"
# The element-wise functions that NumPy and torch name and define alike.
COMMON: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(apply, name) for name in _OPS.split()},
    **{f"bitwise_{name}": functools.partial(apply, name) for name in ("and", "or", "xor")},
    **{f.__name__: f for f in (floor, ceil, trunc, log10, remainder, fmod, floor_divide)},
    "reciprocal": functools.partial(div, 1),
}


def identity(combine: str, dtype: DType) -> float:
    """What changes nothing when it is combined with any value."""
    if combine in ("add", "mul"):
        return int(combine == "mul")
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return low if combine == "maximum" else high


def reduce(x: Node, combine: str, axes: Sequence[int]) -> Node:
    """Combine by "add", "mul", "maximum" or "minimum". The axes stay, with an extent of 1."""
    label = {"add": "sum", "mul": "prod"}.get(combine, combine[:3])
    axes = tuple(sorted(views.axes_of(x, label, axes)))
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    length, nothing = math.prod(x.shape[axis] for axis in axes), identity(combine, x.dtype)
    if length == 0 and combine in ("maximum", "minimum") and x.dtype is not dtypes.bool_:
        x.owner.refuse(f"{label} has no value for an empty axis of shape {x.shape}")
    if length == 1 or not x.size:
        return x if length == 1 else x.owner.full(nothing, shape, x.dtype)
    wide = cast(x, dtypes.int32) if x.dtype is dtypes.bool_ else widen(x)
    if length > LONGEST_ROW and math.prod(shape) < FEW_ROWS:
        rows = views.reshape(views.move(wide, axes, range(-len(axes), 0)), (-1, length))
        padded = views.pad(rows, [(0, 0), (0, -length % ROW_PIECE)], nothing)
        pieces = reduce(views.reshape(padded, (rows.shape[0], -1, ROW_PIECE)), combine, [2])
        return cast(views.reshape(reduce(pieces, combine, [1]), shape), x.dtype)
    result = x.owner.add("reduce", label, [wide], shape, wide.dtype, combine=combine, axes=axes)
    return cast(result, x.dtype)


def sum_out(x: Node, axes: Sequence[int]) -> Node:
    """The sum, without the axes."""
    return views.squeeze(reduce(x, "add", axes), axes)


def count(x: Node, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in views.axes_of(x, "the reduction", axes))


def mean(x: Node, axes: Sequence[int]) -> Node:
    return cast(div(reduce(widen(x), "add", axes), count(x, axes)), x.dtype)


def _freedom(length: int, correction: float) -> float:
    return max(length - (int(correction) if float(correction).is_integer() else correction), 0)


def variance(x: Node, axes: Sequence[int], correction: float = 0) -> Node:
    centred = sub(widen(x), mean(widen(x), axes))
    squares = reduce(mul(centred, centred), "add", axes)
    return cast(div(squares, _freedom(count(x, axes), correction)), x.dtype)


def unit_for_squares(x: Node, axes: Sequence[int]) -> Node:
    """A power of two that brings the largest of a float32 row to between 2^-32 and 2^32.

    There the squares of the row's differences, and their sum, neither overflow nor underflow.
    """
    peak = reduce(apply("abs", x), "maximum", axes)
    unit = x.owner.full(1, peak.shape, x.dtype)
    for limit, factor in ((2.0**32, 2.0**64), (2.0**96, 2.0**120)):
        unit = where(apply("lt", limit, peak), 1 / factor, unit)
        unit = where(apply("lt", peak, 1 / limit), factor, unit)
    return unit


def moments(x: Node, axes: Sequence[int], correction: float) -> tuple[Node, Node, Node]:
    """The standard deviation, the variance and the mean. All are exact for equal elements.

    A plain mean is off by a rounding of their size, and a norm would blow that up. One
    more reduction keeps the squares within float32's range.
    """
    length, source = count(x, axes), x.operands[0] if x.label == "cast" else x
    shrink = (
        1 if source.dtype is dtypes.float16 else 1 / cover(ceiling(length))
    )  # So no sum overflows.
    total = reduce(x if shrink == 1 else mul(x, shrink), "add", axes)
    centre = div(total, mul(x.owner.full(length, (), x.dtype), shrink))
    unit, rest = None, None
    if length and x.dtype is dtypes.float32 and source.dtype is not dtypes.float16:
        unit = unit_for_squares(x, axes)
        x, centre = mul(x, unit), mul(centre, unit)
    if source.dtype not in (dtypes.float16, dtypes.bfloat16) or length > LONGEST_EXACT_SUM:
        rough, step = centre, where(is_infinite(centre), 0, mean(sub(x, centre), axes))
        centre = add(rough, step)
        rest = sub(step, sub(centre, rough))  # What the centre is too coarse to hold.
    centred = sub(x, centre)
    squares = reduce(mul(centred, centred), "add", axes)
    if rest is not None:
        reduced = apply("maximum", sub(squares, mul(mul(rest, rest), length)), 0)
        squares = where(is_infinite(squares), squares, reduced)
    spread = div(squares, _freedom(length, correction))
    if unit is None:
        return apply("sqrt", spread), spread, centre
    size = div(1, unit)
    return mul(apply("sqrt", spread), size), mul(mul(spread, size), size), mul(centre, size)


def first_match(x: Node, extreme: Node, labels: Node, axes: Sequence[int]) -> Node:
    """The least label among the elements that equal `extreme`, or that are NaN if any is."""
    found = apply("or", apply("eq", x, extreme), is_nan(x))
    return reduce(where(found, labels, identity("minimum", labels.dtype)), "minimum", axes)


def arg_extreme(x: Node, combine: str, axis: int) -> Node:
    extreme = reduce(x, combine, [axis])
    return cast(first_match(x, extreme, iota(x.owner, x.shape, axis), [axis]), dtypes.int64)


def softmax(x: Node, axis: int) -> Node:
    powers = apply("exp", sub(widen(x), reduce(widen(x), "maximum", [axis])))
    return cast(mul(powers, div(1, reduce(powers, "add", [axis]))), x.dtype)


def scan(x: Node, combine: str, axis: int) -> Node:
    """The running sum or product."""
    rows, label = widen(views.swap(x, axis, -1)), "cumsum" if combine == "add" else "cumprod"
    result = x.owner.add("scan", label, [rows], rows.shape, rows.dtype, combine=combine)
    return cast(views.swap(result, axis, -1), x.dtype)


def concatenate(xs: Sequence[Node], axis: int) -> Node:
    axis = views.axis_of(xs[0], "concatenate", axis)
    others = [(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in xs]
    if any(own != others[0] for own in others):
        shapes = " and ".join(str(x.shape) for x in xs)
        xs[0].owner.refuse(f"concatenate cannot join the shapes {shapes} along axis {axis}")
    if len(xs) == 1:
        return xs[0]
    # Halving keeps the work for each element low, where many parts take several kernels.
    left, right = concatenate(xs[: len(xs) // 2], axis), concatenate(xs[len(xs) // 2 :], axis)
    cut, extent = left.shape[axis], left.shape[axis] + right.shape[axis]
    if not cut or not right.shape[axis]:
        return left if cut else right
    left, right = views.place(left, axis, extent, 0), views.place(right, axis, extent, cut)
    return where(apply("lt", iota(left.owner, left.shape, axis), cut), left, right)


def from_end(positions: Node, extent: int) -> Node:
    """With negative positions counted from the end, as Python has it."""
    is_narrow = positions.dtype.bitwidth < 32 or extent > positions.dtype.limits[1]
    wide = cast(positions, dtypes.int64) if is_narrow else positions
    return where(apply("lt", wide, 0), add(wide, extent), wide) if wide.dtype.is_signed else wide


def positions_for(x: Node, op: str, chosen: Sequence[Node | None], shape: Any = None) -> list[Node]:
    """For NumPy's `x[chosen]`, where None is a whole axis: the position along each axis of `x`.

    If `shape` is given, an axis with None follows the same axis of that shape instead.
    """
    given = [axis for axis, entry in enumerate(chosen) if entry is not None]
    choosers = views.broadcast_together(op, [entry for entry in chosen if entry is not None])
    if not all(entry.dtype.is_integer for entry in choosers):
        hint = "the shape of a masked selection depends on the data; use where"
        x.owner.refuse(f"{op} needs integers as positions", hint)
    whole = [axis for axis in range(x.ndim) if axis not in given]
    places = {axis: axis for axis in whole}
    if shape is None:
        inner, rest = choosers[0].shape, [x.shape[axis] for axis in whole]
        start = given[0] if given[-1] - given[0] < len(given) else 0
        shape = (*rest[:start], *inner, *rest[start:])
        places = {axis: i if i < start else i + len(inner) for i, axis in enumerate(whole)}
        units = (1,) * (len(rest) - start)
        choosers = [views.broadcast(views.reshape(c, (*inner, *units)), shape) for c in choosers]
    if any(len(shape) <= places[axis] or shape[places[axis]] > x.shape[axis] for axis in whole):
        x.owner.refuse(f"{op} cannot use positions of shape {shape} in shape {x.shape}")
    if math.prod(shape) and not x.size:
        x.owner.refuse(f"{op} has no element to choose in shape {x.shape}")
    # A lookup takes an iota to be in range, so one that the user made goes in disguise.
    found = {
        axis: add(c, 0) if c.kind == "iota" else c for axis, c in zip(given, choosers, strict=True)
    }
    return [found.get(axis) or iota(x.owner, shape, places[axis]) for axis in range(x.ndim)]


def lookup(x: Node, positions: Sequence[Node]) -> Node:
    """A position outside `x` fails an assertion when the plan runs."""
    return x.owner.add("lookup", "lookup", [x, *positions], positions[0].shape, x.dtype)


def scatter(
    x: Node, positions: Sequence[Node], values: Node, *, accumulate: bool, unique: bool = False
) -> Node:
    """`x`, with `values` written or added at the positions. Repeats come in any order."""
    values = views.broadcast(values, positions[0].shape)
    if not values.size:
        return x
    # Atomics need 32 bits on the oldest targets, and sums are more accurate with them anyway.
    wide = accumulator(x.dtype) if x.dtype.is_float else dtypes.int32
    dtype = wide if accumulate and x.dtype.bitwidth < 32 else x.dtype
    operands = [copy(cast(x, dtype)), cast(values, dtype), *positions]
    attrs: dict[str, Any] = {"accumulate": accumulate, "unique": unique}
    attrs |= {"extents": x.shape, "target": coordinates(x.shape)}
    result = x.owner.add("scatter", "scatter", operands, x.shape, dtype, **attrs)
    return cast(result, x.dtype)


def overwrite(x: Node, parts: Sequence[slice], values: Node) -> Node:
    """`x`, with `values` in place of `x[parts]`. There is a slice for each axis."""
    ranges = [sliced(n, part) for n, part in zip(x.shape, parts, strict=True)]
    values = views.reshape(values, [length for _, _, length in ranges])
    inside = x.owner.full(True, values.shape, dtypes.bool_)
    for axis, (start, step, length) in enumerate(ranges):
        if step < 0:
            start, step, values = start + (length - 1) * step, -step, views.flip(values, [axis])
        values, inside = (
            views.place(y, axis, x.shape[axis], start, step) for y in (values, inside)
        )
    return where(inside, values, x)
