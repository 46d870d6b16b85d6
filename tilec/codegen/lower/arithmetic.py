"""What each elementwise op does to one element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilec.codegen.lower.casts import cast, ptx_name
from tilec.codegen.target import UsedFeatures
from tilec.codegen.thread.code import INTEGER_BITS, LIMITS, Reg
from tilec.codegen.thread.integers import split_constant, within
from tilec.codegen.thread.packing import as_integer, bitcast
from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileUnsupportedFeatureError

# LLVM does these on 16-bit floats, and on pairs of them. Without `contract` it fuses nothing, so
# every thread that holds a copy of a value rounds it alike.
NATIVE = {"add": "fadd", "sub": "fsub", "mul": "fmul", "neg": "fneg"}
INTRINSICS = {"fma": "fma", "abs": "fabs"}
PREDICATES = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
SUFFIXES = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}
DIRECTED = ("rz", "rm", "rp")
LOG2_E = float.fromhex("0x1.715476p+0")  # As a float32.
LOG2_E_REST = float(np.float32(math.log2(math.e) - LOG2_E))


def integer_op(name: str, dtype: DType, x: Reg, *rest: Reg) -> Reg:
    f, sign = x.scope.emitter, "s" if dtype.is_signed else "u"
    zero, y = f.const(x.type, 0), rest[0] if rest else x
    rules: dict[str, Callable[[], Reg]] = {
        "add": lambda: x + y,
        "sub": lambda: x - y,
        "mul": lambda: x * y,
        "neg": lambda: zero - x,
        "abs": lambda: f.extreme("smax", x, zero - x) if dtype.is_signed else x,
        "floordiv": lambda: f.divide(x, y, signed=dtype.is_signed)[0],
        "mod": lambda: f.divide(x, y, signed=dtype.is_signed)[1],
        "cdiv": lambda: _ceiling_quotient(x, y, dtype.is_signed),
        "minimum": lambda: f.extreme(sign + "min", x, y),
        "maximum": lambda: f.extreme(sign + "max", x, y),
        "and": lambda: (y.is_constant and y.value == 1 and _position_bit(x, 0)) or x & y,
        "or": lambda: x | y,
        "xor": lambda: _other_term(x, y) or x ^ y,
        "not": lambda: ~x,
        "popcount": lambda: _population_count(x),
        "shl": lambda: x << y,
        "shr": lambda: f.shift("ashr" if dtype.is_signed else "lshr", x, y),
    }
    if name in rules:
        return rules[name]()
    return f.compare(name if name in ("eq", "ne") else sign + name, x, y)


def _position_bit(x: Reg, n: int) -> Reg | None:
    """Bit `n` of `x`, if that comes from an element's position by shifts and xors.

    It is then a constant, or the same for many of a thread's elements. A sorting network would
    otherwise keep a register for each.
    """
    f, (first, key) = x.scope.emitter, split_constant(x)
    if first is None:
        return f.like(x, (key >> n) & 1)
    if first in f.first_elements and not key & f.first_elements[first]:
        return (first >> n) & 1 if (f.first_elements[first] >> n) & 1 else f.like(x, (key >> n) & 1)
    if x.op in ("ashr", "lshr") and x.args[1].is_constant and x.args[0].low >= 0:
        return _position_bit(x.args[0], n + x.args[1].value)
    if x.op == "xor" and not any(term.op == "xor" for term in x.args):
        a, b = (_position_bit(term, n) for term in x.args)
        return a and b and a ^ b
    return None


def _other_term(x: Reg, both: Reg) -> Reg | None:
    """`x ^ both`, if `both` is `x ^ y`."""
    return both.args[both.args[0] is x] if both.op == "xor" and x in both.args else None


def _population_count(x: Reg) -> Reg:
    f = x.scope.emitter
    word = x if x.type == "i64" else f.resize(x, "i32", signed=False)
    return within(f.compute("i32", f"popc.b{word.type[1:]} $0, $1;", word), 0, INTEGER_BITS[x.type])


def _ceiling_quotient(x: Reg, y: Reg, signed: bool) -> Reg:
    f = x.scope.emitter
    if x.low >= 0 and y.is_constant and y.value > 0:  # As unsigned, the sum cannot overflow.
        quotient = f.divide(x + (y.value - 1), y, signed=False)[0]
        return within(quotient, 0, -(-x.high // y.value))
    quotient, remainder = f.divide(x, y, signed=signed)
    return quotient + f.resize(f.compare("ne", remainder, 0), x.type, signed=False)


def is_native(name: str, attrs: dict[str, Any]) -> bool:
    plain = attrs.get("rounding") in (None, "rn") and not attrs.get("ftz")
    return plain and (name in NATIVE or name in INTRINSICS)


def lacks_fma(features: UsedFeatures, name: str, dtype: DType, attrs: dict[str, Any]) -> bool:
    """Whether an FMA must round once, and LLVM would round it to float32 first."""
    is_strict = name == "fma" and attrs["rounding"] == "rn" and dtype.bitwidth == 16
    return is_strict and not features.has(f"{dtype} fma")


def _narrow_fma(features: UsedFeatures, dtype: DType, *xs: Reg) -> Reg:
    """Of the two float32 values round the true one, the odd one rounds as the true one does."""
    f, wide = xs[0].scope.emitter, [cast(features, [x], dtype, dtypes.float32)[0] for x in xs]
    down, up = (f.compute("float", f"fma.{x}.f32 $0, $1, $2, $3;", *wide) for x in ("rm", "rp"))
    odd = f.select(f.compare("ne", as_integer(down) & 1, 0), down, up)
    return cast(features, [odd], dtypes.float32, dtype)[0]


def order_key(x: Reg) -> Reg:
    f, bits = x.scope.emitter, as_integer(x)
    least, greatest = LIMITS[bits.type]
    key = f.select(f.compare("slt", bits, 0), f.const(bits.type, least) - bits, bits)
    return f.select(compare_floats("uno", x, x), f.const(bits.type, greatest), key)


def _with_sign(x: Reg, signed: Reg) -> Reg:
    size, sign = as_integer(x), as_integer(signed)
    least, greatest = LIMITS[size.type]
    return bitcast((size & greatest) | (sign & least), x.type)


def native_op(name: str, *xs: Reg) -> Reg:
    f, type = xs[0].scope.emitter, xs[0].type
    if name in NATIVE:
        return f.pure(type, name, f"{NATIVE[name]} {type} " + ", ".join(["{}"] * len(xs)), *xs)
    suffix = SUFFIXES.get(type) or "v2" + SUFFIXES[type[5:-1]]
    return f.call(type, f"llvm.{INTRINSICS[name]}.{suffix}", *xs)


def compare_floats(predicate: str, x: Reg, y: Reg) -> Reg:
    return x.scope.emitter.pure("i1", "fcmp", f"fcmp {predicate} {x.type} {{}}, {{}}", x, y)


def float_op(
    features: UsedFeatures, name: str, dtype: DType, attrs: dict[str, Any], *xs: Reg
) -> Reg:
    rounding = attrs.get("rounding")
    if name in PREDICATES:
        return compare_floats(PREDICATES[name], *xs)
    if name == "copysign":
        return _with_sign(*xs)
    if lacks_fma(features, name, dtype, attrs):
        return _narrow_fma(features, dtype, *xs)
    if is_native(name, attrs):
        return native_op(name, *xs)
    if rounding == "ra":
        raise TileUnsupportedFeatureError(f"no GPU rounds `{name}` with ties away from zero")
    if dtype.bitwidth == 16:
        wide = [cast(features, [x], dtype, dtypes.float32)[0] for x in xs]
        result = float_op(features, name, dtypes.float32, attrs, *wide)
        back = rounding if rounding in DIRECTED else None
        return cast(features, [result], dtypes.float32, dtype, back)[0]

    f, type, suffix = xs[0].scope.emitter, xs[0].type, ptx_name(dtype)
    ftz = ".ftz" if attrs.get("ftz") and type == "float" else ""

    def instruction(opcode: str, *operands: Reg) -> Reg:
        listed = ", ".join(f"${i}" for i in range(len(operands) + 1))
        return f.compute(type, f"{opcode}.{suffix} {listed};", *operands)

    if name == "div" and xs[0].is_constant and xs[0].value == 1 and rounding != "full":
        name, xs = "rcp", xs[1:]
    if name in ("add", "sub", "mul", "fma", "div", "rcp", "sqrt"):
        return instruction(f"{name}.{rounding or 'rn'}{ftz}", *xs)
    if name in ("floor", "ceil", "trunc", "rint"):
        return f.call(type, f"llvm.{name}.{suffix}", *xs)
    if name in ("minimum", "maximum"):
        if attrs["propagate_nan"] and type == "float" and features.use("NaN-keeping minimum"):
            return instruction(f"{name[:3]}{ftz}.NaN", *xs)
        result = f.call(type, f"llvm.nvvm.f{name[:3]}{ftz}.{type[0]}", *xs)
        unordered = compare_floats("uno", *xs) & attrs["propagate_nan"]
        return f.select(unordered, f.const(type, math.nan), result)
    if name == "mod":
        return _float_remainder(*xs)
    if type == "float" and name in ("exp2", "rsqrt"):
        return instruction(f"{'ex2' if name == 'exp2' else name}.approx{ftz}", *xs)
    if type == "float" and rounding == "approx":
        if name == "exp":
            return instruction("ex2.approx", native_op("mul", xs[0], f.const(type, LOG2_E)))
        if name == "tanh" and features.use("approximate tanh"):
            return instruction("tanh.approx", *xs)
    if type == "float" and name == "exp":
        return _exponential(*xs)
    return _library(name, *xs)


def _exponential(x: Reg) -> Reg:
    """As 2**n * 2**r, with n the whole number nearest to x * log2(e) that an exponent can hold.

    It is too short and too common for a call. The error is that of `ex2`, on an r below a half.
    """
    f = x.scope.emitter

    def fma(a: Reg, b: float, c: Reg | float) -> Reg:
        return native_op("fma", a, f.const("float", b), c if isinstance(c, Reg) else number(c))

    def number(value: float) -> Reg:
        return f.const("float", float(np.float32(value)))

    # Saturating clamps n to -126..127 at no cost, and adding 2**23 rounds it to the lowest bits.
    code, slope, start = "fma.rn.sat.f32 $0, $1, $2, $3;", number(LOG2_E / 253), number(126 / 253)
    biased = fma(f.compute("float", code, x, slope, start), 253, 2**23 + 1)
    minus_n = native_op("sub", number(2**23 + 127), biased)
    rest = fma(x, LOG2_E_REST, fma(x, LOG2_E, minus_n))
    power = bitcast(as_integer(biased) << 23, "float")
    return native_op("mul", f.compute("float", "ex2.approx.ftz.f32 $0, $1;", rest), power)


def _library(name: str, *xs: Reg) -> Reg:
    f, type = xs[0].scope.emitter, xs[0].type
    symbol = f"__nv_{name}f" if type == "float" else f"__nv_{name}"
    f.declarations[symbol] = f"declare {type} @{symbol}({', '.join(x.type for x in xs)})"
    f.libdevice[symbol] = f.libdevice.get(symbol, 0) + 1
    return f.call(type, symbol, *xs)


def _float_remainder(x: Reg, y: Reg) -> Reg:
    """`fmod` is exact but has the dividend's sign; the result takes the divisor's, even if zero."""
    f, rest = x.scope.emitter, _library("fmod", x, y)
    differ = f.compare("slt", as_integer(rest) ^ as_integer(y), 0)
    wraps = differ & compare_floats("une", rest, f.const(x.type, 0.0))
    chosen = f.select(wraps, native_op("add", rest, y), rest)
    return f.call(x.type, f"llvm.copysign.{SUFFIXES[x.type]}", chosen, y)
