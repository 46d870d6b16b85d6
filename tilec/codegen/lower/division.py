"""Divides many float32 by one, correctly rounded, with a single reciprocal.

With r the rounded 1 / y and q the rounded x * r, one step of q + (x - q * y) * r by FMAs gives the
rounded x / y (Brisebarre, Muller and Raina, 2004), so long as no step leaves the normal range. Both
operands are first scaled, to put y between 2**30 and 2**31. That holds then for every quotient that
is zero, or from 2**-124 to 2**95. A thread that has another takes `div.rn` for all of its own.
"""

from collections.abc import Sequence
from functools import reduce

from tilec.codegen.lower.arithmetic import compare_floats, native_op
from tilec.codegen.thread.code import Reg
from tilec.codegen.thread.packing import as_integer, bitcast

LEAST_DIVIDENDS = 16  # With fewer, the tests cost more than the reciprocal saves.
DIVIDE = """define internal float @tilec_divide(float %x, float %y) noinline {
  %quotient = call float asm "div.rn.f32 $0, $1, $2;", "=f,f,f"(float %x, float %y)
  ret float %quotient
}"""
ONE, SIGN_AND_EXPONENT = 127 << 23, -(1 << 23)


def divide_all(xs: Sequence[Reg], y: Reg) -> list[Reg]:
    f = y.scope.emitter
    exponent = (as_integer(y) >> 23) & 255
    is_ordinary = f.compare("ult", exponent - 30, 255 - 30)  # The scale then exists.
    # As a number, a float's bits times 2 are its magnitude. One less puts zero above all others.
    least = reduce(lambda a, b: f.extreme("umin", a, b), (as_integer(x) * 2 - 1 for x in xs))
    floor = as_integer(native_op("mul", y, f.const("float", 2.0**-124))) * 2
    magnitudes = (native_op("abs", x) for x in xs)
    greatest = reduce(lambda a, b: f.call("float", "llvm.nvvm.fmax.f", a, b), magnitudes)
    scale = bitcast(f.i32(2 * ONE + (30 << 23)) - (as_integer(y) & SIGN_AND_EXPONENT), "float")
    scaled = native_op("abs", native_op("mul", greatest, scale))
    is_finite = compare_floats("olt", scaled, f.const("float", 2.0**126))
    fits = is_ordinary & is_finite & f.compare("ule", floor, least)
    return f.branch(fits, lambda: _by_reciprocal(xs, y, scale), lambda: _one_by_one(xs, y))


def _by_reciprocal(xs: Sequence[Reg], y: Reg, scale: Reg) -> list[Reg]:
    divisor = native_op("mul", y, scale)
    reciprocal = y.scope.emitter.compute("float", "rcp.rn.f32 $0, $1;", divisor)
    found = []
    for x in (native_op("mul", x, scale) for x in xs):
        guess = native_op("mul", x, reciprocal)
        # In this order of signs, and with a positive divisor, a zero keeps its own.
        excess = native_op("fma", guess, divisor, native_op("neg", x))
        found.append(native_op("fma", excess, native_op("neg", reciprocal), guess))
    return found


def _one_by_one(xs: Sequence[Reg], y: Reg) -> list[Reg]:
    """By calls, as ptxas takes long over each `div.rn`."""
    f = y.scope.emitter
    f.declarations["divide"] = DIVIDE
    text = "call float @tilec_divide(float {}, float {})"
    return [f.pinned("float", text, x, y, effect=False) for x in xs]
