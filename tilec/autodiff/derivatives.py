"""The derivative of each elementwise op, times a gradient `g`.

A derivative may be out of range where its product with `g` is not, as `exp(-120)` is in float32. So
it is applied in factors that all lie on one side of 1, and every partial product is between `g` and
the answer. Where they may lie on both sides, `g` is widened first. No factor is taken from the op's
own result, which may have been rounded to 0 or to 1.
"""

import math
from collections.abc import Callable
from typing import Any

from tilec.autodiff.numbers import (
    Number,
    Scaled,
    convert,
    digits,
    like,
    linear,
    masked,
    nonzero,
    only,
    over,
    plus,
    rsqrt,
    times,
)
from tilec.ir import dtypes, ops
from tilec.ir.core import OpDef, Value


def _wide(g: Number) -> Number:
    """The gradient of a float64 op is `Scaled` already."""
    return g if isinstance(g, Scaled) else convert(g, dtypes.float64)


def _as_wide(x: Number, g: Number) -> Number:
    return Scaled.of(x) if isinstance(g, Scaled) else _wide(x)


def _div(g: Number, x: Number, y: Number) -> tuple[Number, Number]:
    return over(g, y), -times(over(_wide(g), y), over(_as_wide(x, g), y))


def _mod(g: Number, x: Value, y: Value) -> tuple[Number, Number]:
    return g, -over(times(_wide(g), plus(_wide(x), -ops.mod(x, y))), y)


def _atan2(g: Number, y: Value, x: Value) -> tuple[Number, Number]:
    size = ops.maximum(ops.abs_(x), ops.abs_(y))
    a, b = x / size, y / size
    g = over(_wide(g), times(_as_wide(size, g), size))
    g = over(g, a * a + b * b)
    return times(g, x), -times(g, y)


def _pow(g: Number, x: Value, y: Value) -> tuple[Number, Number]:
    if y.constant is None:  # It may be of any size, and so may the logarithm.
        g = _wide(g)
    if y.constant is not None and 0.5 <= y.constant <= 2:
        by_x = times(g, ops.pow_(x, y - 1), y)
    else:
        parity = y - ops.floor(y * 0.5) * 2
        sign = ops.where(ops.eq(parity, ops.floor(parity)), parity * 2 - 1, like(math.nan, x))
        root = ops.pow_(ops.abs_(x), (y - 1) * 0.5)
        by_x = masked(nonzero(y), times(g, root, root, ops.where(x < 0, sign * y, y)))
    root = ops.pow_(ops.abs_(x), y * 0.5)
    return by_x, masked(nonzero(x), times(g, root, ops.log(x), root))


def _twice(g: Number, factor: Value, constant: float = 1) -> Number:
    return times(g, factor * constant, factor)


def _sinh(g: Number, x: Value) -> Number:
    cosh, tanh = ops.cosh(x * 0.5), ops.tanh(x * 0.5)
    return times(g, cosh, cosh * (1 + tanh * tanh))


def _cosh(g: Number, x: Value) -> Number:
    half = ops.where(ops.abs_(x) < 1e-8, x, ops.sinh(x * 0.5) * 2)  # Halving may lose a tiny `x`.
    return times(g, half, ops.cosh(x * 0.5))


def _half_rsqrt(x: Number) -> Number:
    return linear(lambda root: root * 0.5, rsqrt(x))


def _abs(g: Number, x: Number) -> Number:
    return linear(lambda g: ops.where(digits(x) < 0, -g, only(digits(x) > 0, g)), g)


# These take twins, and the rest take values in float32 or the forward float64.
ALGEBRAIC = {ops.mul, ops.div, ops.abs_, ops.sqrt, ops.rsqrt, ops.log, ops.log2, ops.log1p}

UNARY: dict[OpDef, Callable[[Number, Any], Number]] = {
    ops.abs_: _abs,
    ops.sqrt: lambda g, x: times(g, _half_rsqrt(x)),
    ops.rsqrt: lambda g, x: -times(g, _half_rsqrt(x), rsqrt(x), rsqrt(x)),
    ops.exp: lambda g, x: _twice(g, ops.exp(x * 0.5)),
    ops.exp2: lambda g, x: _twice(g, ops.exp2(x * 0.5), math.log(2)),
    ops.expm1: lambda g, x: _twice(g, ops.exp(x * 0.5)),
    ops.log: over,
    ops.log2: lambda g, x: linear(lambda g: g * math.log2(math.e), over(g, x)),
    ops.log1p: lambda g, x: over(g, plus(x, like(1, digits(x)))),
    ops.sin: lambda g, x: times(g, ops.cos(x)),
    ops.cos: lambda g, x: times(g, -ops.sin(x)),
    ops.tan: lambda g, x: _twice(g, 1 / ops.cos(x)),
    ops.sinh: _sinh,
    ops.cosh: _cosh,
    ops.tanh: lambda g, x: _twice(g, 1 / ops.cosh(x)),
    ops.erf: lambda g, x: _twice(g, ops.exp(x * x * -0.5), 2 / math.sqrt(math.pi)),
}
BINARY: dict[OpDef, Callable[[Number, Any, Any], tuple[Number, Number]]] = {
    ops.mul: lambda g, x, y: (times(g, y), times(g, x)),
    ops.div: _div,
    ops.mod: _mod,
    ops.pow_: _pow,
    ops.atan2: _atan2,
}


def _narrow_div(g: Value, out: Value, x: Value, y: Value) -> list[Value]:
    inverse = 1 / y  # Of a divisor that is broadcast, it is taken once.
    return [g * inverse, g * inverse * (x * -inverse)]


def _narrow_tanh(g: Value, out: Value, x: Value) -> list[Value]:
    small = ops.exp(ops.abs_(x) * -2)
    return [ops.div(g * small * 4, (1 + small) * (1 + small), rounding="approx")]


# Shorter forms, for where float32's range is enough. They also take the op's result.
NARROW: dict[OpDef, Callable[..., list[Value]]] = {
    ops.exp: lambda g, out, x: [g * out],
    ops.exp2: lambda g, out, x: [g * out * math.log(2)],
    ops.div: _narrow_div,
    ops.tanh: _narrow_tanh,
}
