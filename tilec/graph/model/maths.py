"""Element-wise ops, and the arrays that need no operand. Nothing here promotes a dtype."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tilec.graph.model import views
from tilec.graph.model.nodes import Node, Nodes
from tilec.graph.model.sizes import Size, pinned
from tilec.ir import dtypes
from tilec.ir.core import OPS, Op, Value
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileError
from tilec.ir.types import TileType
from tilec.ops.kernels.common import accumulator

Operand = Node | float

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
