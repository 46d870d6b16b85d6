"""Ops that work element by element. Operands have one shape: nothing broadcasts or promotes.

`rounding` is None (the default), "rn", "rz", "rm", "rp", "ra", "approx" or "full", and `ftz`
flushes float32 subnormals to zero. Integer arithmetic wraps.
"""

from collections.abc import Callable
from typing import Any

from tilec.ir import dtypes
from tilec.ir.core import Op, OpDef
from tilec.ir.dtypes import DType
from tilec.ir.ops.rules import require, tile
from tilec.ir.types import TileType

FLOAT = ("float",)
INTEGER = ("int", "uint")
NUMBER = (*INTEGER, *FLOAT)
BITS = ("bool", *INTEGER)
ANY = ("bool", *NUMBER)
ROUNDED: dict[str, Any] = {"rounding": None, "ftz": False}


def _define(
    name: str, arity: int, kinds: tuple[str, ...], result: DType | None = None, **defaults: Any
) -> OpDef:
    def infer(op: Op) -> TileType:
        first = tile(op, op.operands[0])
        same = [x.type for x in op.operands] == [first] * arity
        require(same, op, f"{arity} operands of one type")
        legal = first.dtype.kind in kinds and not first.dtype.restricted
        require(legal, op, " or ".join(kinds) + " operands")
        return TileType(result, first.shape) if result else first

    return OpDef(name, infer, elementwise=True, defaults=defaults)


add = _define("add", 2, NUMBER, **ROUNDED)
sub = _define("sub", 2, NUMBER, **ROUNDED)
mul = _define("mul", 2, NUMBER, **ROUNDED)
div = _define("div", 2, FLOAT, **ROUNDED)
floordiv = _define("floordiv", 2, INTEGER)  # Rounds down.
cdiv = _define("cdiv", 2, INTEGER)  # Rounds up.
mod = _define("mod", 2, NUMBER)  # Takes the divisor's sign.
neg = _define("neg", 1, NUMBER)
abs_ = _define("abs", 1, NUMBER)
minimum = _define("minimum", 2, NUMBER, ftz=False, propagate_nan=False)
maximum = _define("maximum", 2, NUMBER, ftz=False, propagate_nan=False)

and_ = _define("and", 2, BITS)
or_ = _define("or", 2, BITS)
xor = _define("xor", 2, BITS)
not_ = _define("not", 1, BITS)
shl = _define("shl", 2, INTEGER)
shr = _define("shr", 2, INTEGER)  # Arithmetic if signed.

lt = _define("lt", 2, ANY, dtypes.bool_)
le = _define("le", 2, ANY, dtypes.bool_)
eq = _define("eq", 2, ANY, dtypes.bool_)
ne = _define("ne", 2, ANY, dtypes.bool_)

floor = _define("floor", 1, FLOAT)
ceil = _define("ceil", 1, FLOAT)
sqrt = _define("sqrt", 1, FLOAT, **ROUNDED)
rsqrt = _define("rsqrt", 1, FLOAT, ftz=False)
exp = _define("exp", 1, FLOAT, rounding=None)
exp2 = _define("exp2", 1, FLOAT, ftz=False)
expm1 = _define("expm1", 1, FLOAT)
log = _define("log", 1, FLOAT)
log2 = _define("log2", 1, FLOAT)
log1p = _define("log1p", 1, FLOAT)
sin = _define("sin", 1, FLOAT)
cos = _define("cos", 1, FLOAT)
tan = _define("tan", 1, FLOAT)
sinh = _define("sinh", 1, FLOAT)
cosh = _define("cosh", 1, FLOAT)
tanh = _define("tanh", 1, FLOAT, rounding=None)
erf = _define("erf", 1, FLOAT)
pow_ = _define("pow", 2, FLOAT)
atan2 = _define("atan2", 2, FLOAT)


def _infer_where(op: Op) -> TileType:
    condition, x, y = (tile(op, v) for v in op.operands)
    require(x == y and condition == TileType(dtypes.bool_, x.shape), op, "a mask and equal types")
    return x


def _infer_cast(op: Op) -> TileType:
    return TileType(op.attrs["dtype"], tile(op, op.operands[0]).shape)


def _infer_bitcast(op: Op) -> TileType:
    source, target = op.operands[0].dtype, op.attrs["dtype"]
    # A 4-bit float trades places with the low half of a byte.
    legal = source.itemsize == target.itemsize and dtypes.bool_ not in (source, target)
    require(legal, op, f"a number as wide as {target}")
    return _infer_cast(op)


def _infer_assume(op: Op) -> TileType:
    require(op.operands[0].dtype.is_integer, op, "an integer")
    return tile(op, op.operands[0])


def _special(name: str, infer: Callable[[Op], TileType], **defaults: Any) -> OpDef:
    return OpDef(name, infer, elementwise=True, defaults=defaults)


where = _special("where", _infer_where)  # (condition, x, y)
# Attribute: dtype. Floats truncate to integers and narrow to nearest even, with one rounding.
# To tfloat32, ties go away from zero. To 8 or 4 bits, what is too large saturates.
cast = _special("cast", _infer_cast, rounding=None)
bitcast = _special("bitcast", _infer_bitcast)  # Attribute: dtype.
assume = _special("assume", _infer_assume)  # The operand, promised to be a multiple of `divisor`.
