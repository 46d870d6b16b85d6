"""Ops that work element by element. Operands have one shape: nothing broadcasts or promotes.

`rounding` is None (the default), "rn", "rz", "rm", "rp", "ra", "approx" or "full", and `ftz`
flushes float32 subnormals to zero. "ra" is to nearest, with ties away from zero. Integer arithmetic
wraps. As in NumPy, an integer divided by zero gives 0, and a shift by a count outside the width
shifts every bit out.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilec.ir import dtypes, numerics
from tilec.ir.core import Op, OpDef
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileRuntimeError
from tilec.ir.numerics import Array
from tilec.ir.ops.rules import require, tile
from tilec.ir.types import TileType

FLOAT = ("float",)
INTEGER = ("int", "uint")
NUMBER = (*INTEGER, *FLOAT)
BITS = ("bool", *INTEGER)
ANY = ("bool", *NUMBER)
ROUNDED: dict[str, Any] = {"rounding": None, "ftz": False}


# The sign of an op's true value less its rounded result r, for the directed rounding modes.
_EXCESS: dict[str, Callable[..., Any]] = {
    "add": lambda r, x, y: x + y - r,
    "sub": lambda r, x, y: x - y - r,
    "mul": lambda r, x, y: x * y - r,
    "div": lambda r, x, y: x / y - r,
    "sqrt": lambda r, x: x - r * r,
}


def _evaluate(function: Callable[..., Any], op: Op, *operands: Any) -> Array:
    """Apply `function` as the op's attributes say. 16-bit floats are computed on as float32."""
    values = [np.asarray(x) for x in operands]
    dtype, attrs = values[0].dtype, op.attrs
    if attrs.get("ftz"):
        values = [numerics.flush(x) for x in values]
    half = dtypes.FROM_NUMPY[dtype] in (dtypes.float16, dtypes.bfloat16)
    options = [attrs["propagate_nan"]] if "propagate_nan" in attrs else []
    with np.errstate(all="ignore"):
        wide = [x.astype(np.float32) for x in values] if half else values
        result = np.asarray(function(*(values if function is numerics.fma else wide), *options))
        if half and result.dtype == np.float32:
            result = result.astype(dtype)
        mode, name = attrs.get("rounding"), op.kind.name
        if mode in numerics.DIRECTED and name in _EXCESS and (half or dtype.kind == "f"):
            result = numerics.round_directed(result, values, _EXCESS[name], mode)
            if mode == "rm" and name in ("add", "sub"):  # Here what cancels gives -0.0.
                zero = np.asarray(-function(-wide[0], -wide[1])).astype(dtype)
                result = np.where(result == 0, zero, result)
    return numerics.flush(result) if attrs.get("ftz") else result


def _define(
    name: str,
    function: Callable[..., Any],
    arity: int,
    kinds: tuple[str, ...],
    result: DType | None = None,
    **defaults: Any,
) -> OpDef:
    count, category = f"{arity} operands of one type", " or ".join(kinds) + " operands"

    def infer(op: Op) -> TileType:
        first = tile(op, op["x"])
        require([x.type for x in op.operands] == [first] * arity, op, count)
        require(first.dtype.kind in kinds and not first.dtype.restricted, op, category)
        return TileType(result, first.shape) if result else first

    declaration, evaluate = f"{name}({', '.join('xyz'[:arity])})", partial(_evaluate, function)
    return OpDef(declaration, infer, evaluate, elementwise=True, defaults=defaults)


# The ops for which a target may be a few units in the last place from `evaluate`.
APPROXIMATE: set[OpDef] = set()


def _maths(name: str, function: Callable[..., Any], arity: int = 1, **defaults: Any) -> OpDef:
    def accurate(*values: Array) -> Array:
        return np.asarray(function(*(x.astype(np.float64) for x in values)), values[0].dtype)

    kind = _define(name, accurate, arity, FLOAT, **defaults)
    APPROXIMATE.add(kind)
    return kind


def _cdiv(x: Array, y: Array) -> Any:
    return x // y + (x % y != 0).astype(x.dtype)


def _popcount(x: Array) -> Any:
    return np.bitwise_count(x).astype(np.int32)


def _extreme(greatest: bool, x: Array, y: Array, propagate_nan: bool) -> Array:
    first = x > y if greatest else x < y
    if x.dtype.kind == "f":
        first |= (x == y) & (np.signbit(x) != greatest)  # -0.0 is below 0.0.
        first |= np.isnan(x if propagate_nan else y)
    return np.where(first, x, y)


add = _define("add", np.add, 2, NUMBER, **ROUNDED)
sub = _define("sub", np.subtract, 2, NUMBER, **ROUNDED)
mul = _define("mul", np.multiply, 2, NUMBER, **ROUNDED)
div = _define("div", np.divide, 2, FLOAT, **ROUNDED)
# x * y + z. With a `rounding` it is rounded once, even where that takes several instructions.
fma = _define("fma", numerics.fma, 3, FLOAT, **ROUNDED)
floordiv = _define("floordiv", np.floor_divide, 2, INTEGER)  # Rounds down.
cdiv = _define("cdiv", _cdiv, 2, INTEGER)  # Rounds up.
mod = _define("mod", np.mod, 2, NUMBER)  # Takes the divisor's sign.
neg = _define("neg", np.negative, 1, NUMBER)
abs_ = _define("abs", np.abs, 1, NUMBER)
copysign = _define("copysign", np.copysign, 2, FLOAT)
minimum = _define("minimum", partial(_extreme, False), 2, NUMBER, ftz=False, propagate_nan=False)
maximum = _define("maximum", partial(_extreme, True), 2, NUMBER, ftz=False, propagate_nan=False)

and_ = _define("and", np.bitwise_and, 2, BITS)
or_ = _define("or", np.bitwise_or, 2, BITS)
xor = _define("xor", np.bitwise_xor, 2, BITS)
not_ = _define("not", np.invert, 1, BITS)
shl = _define("shl", np.left_shift, 2, INTEGER)
shr = _define("shr", np.right_shift, 2, INTEGER)  # Arithmetic if signed.
popcount = _define("popcount", _popcount, 1, ("uint",), dtypes.int32)

lt = _define("lt", np.less, 2, ANY, dtypes.bool_)
le = _define("le", np.less_equal, 2, ANY, dtypes.bool_)
eq = _define("eq", np.equal, 2, ANY, dtypes.bool_)
ne = _define("ne", np.not_equal, 2, ANY, dtypes.bool_)

floor = _define("floor", np.floor, 1, FLOAT)
ceil = _define("ceil", np.ceil, 1, FLOAT)
trunc = _define("trunc", np.trunc, 1, FLOAT)
rint = _define("rint", np.rint, 1, FLOAT)  # Ties go to the even number.
sqrt = _define("sqrt", np.sqrt, 1, FLOAT, **ROUNDED)
rsqrt = _maths("rsqrt", lambda x: 1 / np.sqrt(x), ftz=False)
exp = _maths("exp", np.exp, rounding=None)
exp2 = _maths("exp2", np.exp2, ftz=False)
expm1 = _maths("expm1", np.expm1)
log = _maths("log", np.log)
log2 = _maths("log2", np.log2)
log1p = _maths("log1p", np.log1p)
sin = _maths("sin", np.sin)
cos = _maths("cos", np.cos)
tan = _maths("tan", np.tan)
sinh = _maths("sinh", np.sinh)
cosh = _maths("cosh", np.cosh)
tanh = _maths("tanh", np.tanh, rounding=None)
erf = _maths("erf", np.vectorize(math.erf, [np.float64]))
pow_ = _maths("pow", np.float_power, 2)
atan2 = _maths("atan2", np.arctan2, 2)


def _infer_where(op: Op) -> TileType:
    condition, x, y = (tile(op, v) for v in op.operands)
    require(x == y and condition == TileType(dtypes.bool_, x.shape), op, "a mask and equal types")
    return x


def _infer_cast(op: Op) -> TileType:
    return TileType(op.attrs["dtype"], tile(op, op["x"]).shape)


def _infer_bitcast(op: Op) -> TileType:
    source, target = op["x"].dtype, op.attrs["dtype"]
    # A 4-bit float trades places with the low half of a byte.
    legal = source.itemsize == target.itemsize and dtypes.bool_ not in (source, target)
    require(legal, op, f"a number as wide as {target}")
    return _infer_cast(op)


def _infer_assume(op: Op) -> TileType:
    require(op["x"].dtype.is_integer, op, "an integer")
    return tile(op, op["x"])


def _cast(op: Op, x: Array) -> Array:
    return numerics.convert(x, op.attrs["dtype"], op.attrs["rounding"])


def _bitcast(op: Op, x: Array) -> Any:
    raw, target = numerics.bits(np.asarray(x)), op.attrs["dtype"]
    return np.asarray(raw & 15 if target.bitwidth == 4 else raw).view(target.numpy)


def _infer_order_key(op: Op) -> TileType:
    x = tile(op, op["x"])
    require(x.dtype.is_float and not x.dtype.restricted, op, "a float")
    return TileType(dtypes.SIGNED[x.dtype.bitwidth], x.shape)


def _order_key(op: Op, x: Array) -> Array:
    x, dtype = np.asarray(x), op.result.dtype
    bits, greatest = x.view(dtype.numpy), dtype.numpy.type(dtype.limits[1])
    with np.errstate(all="ignore"):
        return np.where(x != x, greatest, np.where(bits < 0, -(bits & greatest), bits))


def _assume(op: Op, x: Array) -> Array:
    divisor, values = op.attrs["divisor"], np.ravel(x).astype(object)
    if (broken := values[values % divisor != 0]).size:
        raise TileRuntimeError(f"{broken[0]} is assumed to be a multiple of {divisor}, but is not")
    return x


where = OpDef(
    "where(condition, x, y)", _infer_where, lambda op, *xs: np.where(*xs), elementwise=True
)
# Floats truncate to integers and narrow to nearest even, with one rounding. To 8 or 4 bits, what
# is too large saturates.
cast = OpDef("cast(x; dtype)", _infer_cast, _cast, elementwise=True, defaults={"rounding": None})
bitcast = OpDef("bitcast(x; dtype)", _infer_bitcast, _bitcast, elementwise=True)
# An integer that compares as the float sorts: both zeros are equal, and every NaN is the greatest.
order_key = OpDef("order_key(x)", _infer_order_key, _order_key, elementwise=True)
# The operand, promised to be a multiple of `divisor`. A loop with no trips promises nothing.
assume = OpDef("assume(x; divisor)", _infer_assume, _assume, elementwise=True, pinned=True)
