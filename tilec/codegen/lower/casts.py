"""Conversions between dtypes, each with a single rounding, on any target."""

from dataclasses import dataclass

import numpy as np

from tilec.codegen.lower import quantised
from tilec.codegen.lower.values import register_type
from tilec.codegen.target import UsedFeatures
from tilec.codegen.thread.code import Reg
from tilec.codegen.thread.fields import two_bytes
from tilec.codegen.thread.integers import Emitter
from tilec.codegen.thread.packing import as_integer, bitcast, unpack
from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileUnsupportedFeatureError

FLOAT8_NAMES = {dtypes.float8_e4m3fn: "e4m3", dtypes.float8_e5m2: "e5m2"}
SIGNED_BYTES = (*FLOAT8_NAMES, dtypes.float4_e2m1fn)
COMMON_FLOATS = (dtypes.float16, dtypes.bfloat16, dtypes.float32)
INFINITY, MAGNITUDE = 0x7F800000, 0x7FFFFFFF


@dataclass(frozen=True)
class Format:
    """A float that is narrower than float32. The numbers are bit patterns without the sign."""

    exponent: int
    mantissa: int
    largest: int
    nan: int | None
    saturates: bool = True
    signed: bool = True

    @property
    def rebias(self) -> int:
        return 127 - ((1 << (self.exponent - 1)) - 1)


FORMATS = {
    "tfloat32": Format(8, 10, 0x3FBFF, 0x3FFFF, saturates=False),
    "bfloat16": Format(8, 7, 0x7F7F, 0x7FFF, saturates=False),
    "float16": Format(5, 10, 0x7BFF, 0x7FFF, saturates=False),
    "float8_e4m3fn": Format(4, 3, 0x7E, 0x7F),
    "float8_e5m2": Format(5, 2, 0x7B, 0x7F),
    "float8_e5m3fnu": Format(5, 3, 0xFE, 0xFF, signed=False),
    "float8_e8m0fnu": Format(8, 0, 0xFE, 0xFF, signed=False),
    "float4_e2m1fn": Format(2, 1, 0x7, None),
}


def constant(f: Emitter, dtype: DType, value: float) -> Reg:
    type = register_type(dtype)
    if dtype.is_float and type == "i8":
        return f.const(type, np.array(value, dtype.numpy).view(np.uint8).item())
    return f.const(type, value)


def ptx_name(dtype: DType) -> str:
    return {"int": "s", "uint": "u", "float": "f"}[dtype.kind] + str(dtype.bitwidth)


def cast(
    features: UsedFeatures, xs: list[Reg], source: DType, to: DType, rounding: str | None = None
) -> list[Reg]:
    """Convert one element, or two, which some instructions take together."""
    f = xs[0].scope.emitter
    if source is to:
        return xs
    if to in COMMON_FLOATS and (exact := _from_small_integers(features, xs, source, to, rounding)):
        return exact
    if source.is_float and source is not dtypes.float64:
        xs, source = _widen(features, xs, source, to)
        if source is to:
            return xs
    if to is dtypes.bool_:
        return [nonzero(x) for x in xs]
    if not to.is_float:
        if source.is_float:
            return [_truncate(x, source, to, rounding or "rz") for x in xs]
        return [f.resize(x, register_type(to), signed=source.is_signed) for x in xs]
    rounding = rounding or "rn"
    if to in (dtypes.float32, dtypes.float64):
        return [_to_wide_float(x, source, to, rounding) for x in xs]
    return _narrow(features, [_to_odd_float32(x, source, to) for x in xs], to, rounding)


def _from_small_integers(
    features: UsedFeatures, xs: list[Reg], source: DType, to: DType, rounding: str | None
) -> list[Reg] | None:
    """For integers that float32 holds exactly, or floats that were made from such."""
    f = xs[0].scope.emitter
    if source.is_float:
        known = [x for x in map(quantised.integer_of, xs) if x]
    elif source.bitwidth < 32:
        known = [f.resize(x, "i32", signed=source.is_signed) for x in xs]
    else:
        known = [x for x in xs if source.is_signed or x.low >= 0]
    if len(known) < len(xs) or source is dtypes.bool_ or any(x.is_constant for x in known):
        return None
    if exact := quantised.from_integers(features, known, register_type(to)):
        return exact
    if source.is_float or to is dtypes.float32:
        return None
    wide = quantised.from_integers(features, known, "float")
    return wide and _narrow(features, wide, to, rounding or "rn")


def nonzero(x: Reg) -> Reg:
    f = x.scope.emitter
    if x.type[0] == "i":
        return f.compare("ne", x, 0)
    return f.pure("i1", "fcmp", f"fcmp une {x.type} {{}}, 0.0", x)


def extend(x: Reg, type: str) -> Reg:
    f = x.scope.emitter
    if x.is_constant:
        return f.const(type, x.value)
    return f.pure(type, "fpext", f"fpext {x.type} {{}} to {type}", x)


def _widen(
    features: UsedFeatures, xs: list[Reg], source: DType, to: DType
) -> tuple[list[Reg], DType]:
    """To float32, or to a 16-bit float if that is the aim and lies on the way. All are exact."""
    f = xs[0].scope.emitter
    if source in FLOAT8_NAMES and features.use("float8 conversion"):
        code = f"cvt.rn.f16x2.{FLOAT8_NAMES[source]}x2 $0, $1;"
        xs = unpack([f.compute("i32", code, two_bytes(xs[0], xs[-1]))], "half", 2)[: len(xs)]
    elif source in SIGNED_BYTES and len(xs) > 1 and features.has("packed float16"):
        format, is_direct = FORMATS[source.name], source is not dtypes.float8_e5m2
        is_direct &= to is dtypes.bfloat16 and features.has("packed bfloat16")
        type = "bfloat" if is_direct else "half"
        xs = quantised.from_narrow_floats(xs, format.exponent, format.mantissa, type)
    elif source is dtypes.float8_e5m2:  # It is the upper byte of a float16.
        xs = [bitcast(f.resize(x, "i16", signed=False) << 8, "half") for x in xs]
    elif xs[0].type == "i8":
        xs = [_decode(f.resize(x, "i32", signed=False), FORMATS[source.name]) for x in xs]
    if to.itemsize == 2 and xs[0].type == register_type(to):
        return xs, to
    return [x if x.type == "float" else extend(x, "float") for x in xs], dtypes.float32


def _decode(code: Reg, format: Format) -> Reg:
    f, bits = code.scope.emitter, format.exponent + format.mantissa
    magnitude = code & ((1 << bits) - 1)
    if format.mantissa == 0:  # It has no zero: its least code is a float32 subnormal.
        value = f.extreme("umax", magnitude << 23, 1 << 22)
    else:  # Scaling by the difference of the biases also normalises subnormals.
        raw = bitcast(magnitude << (23 - format.mantissa), "float")
        scale = f.const("float", 2.0**format.rebias)
        value = as_integer(f.pure("float", "fmul", "fmul float {}, {}", raw, scale))
    if format.nan is not None:
        value = f.select(f.compare("ne", magnitude, format.nan), value, MAGNITUDE)
    return bitcast(value | ((code >> bits) << 31) if format.signed else value, "float")


def _truncate(x: Reg, source: DType, to: DType, rounding: str) -> Reg:
    """What is out of range gives the nearest limit, and NaN gives 0."""
    f = x.scope.emitter
    if rounding == "ra":
        x, rounding = _half_away(x), "rz"
    code = f"cvt.{rounding}i.{ptx_name(to)}.{ptx_name(source)} $0, $1;"
    whole = f.compute("i64" if to.bitwidth == 64 else "i32", code, x)
    if 64 in (source.bitwidth, to.bitwidth):  # Then the instruction turns NaN into the top bit.
        whole = f.select(f.pure("i1", "fcmp", f"fcmp ord {x.type} {{}}, 0.0", x), whole, 0)
    return f.resize(whole, register_type(to), signed=False)


def _half_away(x: Reg) -> Reg:
    """Add a half away from zero, never rounding up, so that truncating the sum is exact."""
    f, name = x.scope.emitter, "f32" if x.type == "float" else "f64"
    half = f.call(x.type, f"llvm.copysign.{name}", f.const(x.type, 0.5), x)
    return f.compute(x.type, f"add.rz.{name} $0, $1, $2;", x, half)


def _to_wide_float(x: Reg, source: DType, to: DType, rounding: str) -> Reg:
    f, type = x.scope.emitter, register_type(to)
    if source is dtypes.float32:
        return extend(x, type)
    if source is dtypes.bool_:
        return f.select(x, f.const(type, 1.0), f.const(type, 0.0))
    if source.bitwidth < to.bitwidth:  # Exact.
        rounding = "rn"
    if rounding == "ra":
        raise TileUnsupportedFeatureError(
            f"no GPU rounds {source} to {to} with ties away from zero"
        )
    if source.bitwidth < 32:
        x, source = f.resize(x, "i32", signed=source.is_signed), dtypes.int32
    return f.compute(type, f"cvt.{rounding}.{ptx_name(to)}.{ptx_name(source)} $0, $1;", x)


def _to_odd_float32(x: Reg, source: DType, to: DType) -> Reg:
    """Truncate, and set the last bit if any was lost: a second, coarser rounding is then right."""
    if source is dtypes.float32:
        return x
    f, near = x.scope.emitter, _to_wide_float(x, source, dtypes.float32, "rz")
    if source.bitwidth < 32:
        return near
    if source.is_integer:  # It loses a bit only past 2**24, where a short exponent has overflowed.
        is_exact = quantised.is_small(x) and (source.is_signed or x.low >= 0)
        if is_exact or FORMATS[to.name].exponent <= 5:
            return near
    if source.is_float:
        lost = f.pure("i1", "fcmp", "fcmp une double {}, {}", extend(near, "double"), x)
    else:
        lost = f.compare("ne", _truncate(near, dtypes.float32, source, "rz"), x)
    return bitcast(as_integer(near) | f.resize(lost, "i32", signed=False), "float")


def _narrow(features: UsedFeatures, xs: list[Reg], to: DType, rounding: str) -> list[Reg]:
    f, type, count = xs[0].scope.emitter, register_type(to), len(xs)
    if (
        type in ("half", "bfloat")
        and rounding in ("rn", "rz")
        and features.use("paired conversion")
    ):
        name = "f16x2" if type == "half" else "bf16x2"
        word = f.compute("i32", f"cvt.{rounding}.{name}.f32 $0, $2, $1;", xs[0], xs[-1])
        return unpack([word], type, 2)[:count]
    if type == "half" and rounding != "ra":
        return [bitcast(f.compute("i16", f"cvt.{rounding}.f16.f32 $0, $1;", x), type) for x in xs]
    if to is dtypes.tfloat32 and rounding == "rn":
        return [_to_tfloat32(features, x) for x in xs]
    if to in FLOAT8_NAMES and rounding == "rn" and features.use("float8 conversion"):
        code = f"cvt.rn.satfinite.{FLOAT8_NAMES[to]}x2.f32 $0, $2, $1;"
        return unpack([f.compute("i16", code, xs[0], xs[-1])], type, 2)[:count]
    codes = [_encode(as_integer(x), FORMATS[to.name], rounding) for x in xs]
    if to is dtypes.tfloat32:
        return [bitcast(code << 13, type) for code in codes]
    return [bitcast(f.resize(code, f"i{8 * to.itemsize}", signed=False), type) for code in codes]


def _to_tfloat32(features: UsedFeatures, x: Reg) -> Reg:
    f, bits = x.scope.emitter, as_integer(x)
    if features.use("tfloat32 conversion"):
        return bitcast(f.compute("i32", "cvt.rn.tf32.f32 $0, $1;", x), "float")
    # The last bit that is kept breaks a tie. As a carry, it joins the sum in one instruction.
    carry = "shl.b32 t, $1, 18;\nadd.cc.u32 t, t, 0x80000000;"
    code = f"{{\n.reg .b32 t;\n{carry}\naddc.u32 $0, $1, 0xfff;\n}}"
    rounded = bitcast(f.compute("i32", code, bits) & -0x2000, "float")
    # That may turn a NaN into a number. The product brings it back, and is too small to do more.
    return f.call("float", "llvm.fma.f32", x, f.const("float", 2.0**-100), rounded)


def _encode(bits: Reg, format: Format, rounding: str) -> Reg:
    """Round the bits of a float32 to a narrower format, in integer arithmetic."""
    f, magnitude = bits.scope.emitter, bits & MAGNITUDE
    negative = f.compare("slt", bits, 0) & format.signed
    digits, dropped = magnitude, f.i32(23 - format.mantissa)
    if format.mantissa == 0:
        doubled = f.extreme("umax", magnitude, 1 << 22) * 2 - (1 << 23)
        digits = f.select(f.compare("ult", magnitude, 1 << 23), doubled, magnitude)
        rounding = "ra" if rounding == "rn" else rounding
    elif format.rebias:
        # Below the format's least normal exponent, the leading one moves into the mantissa.
        exponent = f.extreme("umax", magnitude >> 23, 1)
        least = f.extreme("umin", exponent, format.rebias + 1)
        digits = magnitude - ((least - 1) << 23)
        dropped = f.extreme("umin", dropped + (format.rebias + 1) - least, 26)
    unit = f.i32(1) << dropped
    outwards = {"rp": ~negative, "rm": negative, "rz": ~f.true}.get(rounding, f.true)
    if rounding in ("rn", "ra"):
        extra = (unit >> 1) + (((digits >> dropped) & 1) - 1 if rounding == "rn" else 0)
    else:
        extra = f.select(outwards, unit - 1, 0)
    overflows = (outwards | f.compare("eq", magnitude, INFINITY)) & (not format.saturates)
    limit = f.resize(overflows, "i32", signed=False) + format.largest
    code = f.extreme("umin", (digits + extra) >> dropped, limit)
    if format.signed:
        code |= (bits >> 31) << (format.exponent + format.mantissa)
    return f.select(f.compare("ule", magnitude, INFINITY), code, format.nan or format.largest)
