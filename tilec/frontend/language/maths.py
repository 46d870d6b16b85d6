"""Roots, exponentials, logarithms and the like. Most take integers as float32."""

from typing import Any

from tilec.frontend.language import checks
from tilec.frontend.language.enums import Mode
from tilec.frontend.language.promotion import (
    apply,
    arithmetic_operand,
    arithmetic_pair,
    cast,
    dtype_of,
)
from tilec.frontend.language.tile import Operand, Result, Tile, describe
from tilec.ir import dtypes, ops
from tilec.ir.core import OpDef
from tilec.ir.errors import TileTypeError


def _function(
    op: OpDef, x: Any, mode: Mode = None, flush_to_zero: bool = False, modes: str = "FULL APPROX"
) -> Operand:
    a = arithmetic_operand(x, op.name)
    dtype = dtype_of(a) if dtype_of(a).is_float else dtypes.float32
    return apply(op, dtype, a, **checks.float_options(op.name, dtype, mode, flush_to_zero, modes))


def sqrt(x: Operand, /, *, rounding_mode: Mode = None, flush_to_zero: bool = False) -> Result:
    """The square root. That of a negative number is NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.
        rounding_mode: `RN`, `RZ`, `RM` or `RP`, which round correctly; by default to the nearest.
            For float32, `APPROX` is quicker and may err in the last bits.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.sqrt(ct.astile((9, 0, -1), dtype=ct.float32)))  # [3, 0, nan]
        ```
    """
    return _function(ops.sqrt, x, rounding_mode, flush_to_zero, "RN RZ RM RP APPROX")


def rsqrt(x: Operand, /, *, flush_to_zero: bool = False) -> Result:
    """`1 / sqrt(x)`, which is quicker than dividing and may err in the last bits.

    Zero gives an infinity, and a negative number NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.rsqrt(ct.astile((4, 0, -1), dtype=ct.float32)))  # [0.5, inf, nan]
        ```
    """
    return _function(ops.rsqrt, x, None, flush_to_zero)


def exp(x: Operand, /, *, rounding_mode: Mode = None) -> Result:
    """`e ** x`. A result too large for the dtype is infinite, and `-inf` gives 0.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.
        rounding_mode: For float32: `APPROX` is quicker and less accurate than the default, `FULL`.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        x = ct.astile((1, 100, float("-inf")), dtype=ct.float32)
        print(ct.exp(x))  # [2.71828, inf, 0]
        ```
    """
    return _function(ops.exp, x, rounding_mode)


def exp2(x: Operand, /, *, flush_to_zero: bool = False) -> Result:
    """`2 ** x`. A result too large for the dtype is infinite, and `-inf` gives 0.

    For float32 with `flush_to_zero`, this is one instruction. So a softmax is quickest with
    `log2(e)` folded into its scale.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.exp2(ct.astile((3, -1), dtype=ct.float32)))  # [8, 0.5]
        ```
    """
    return _function(ops.exp2, x, None, flush_to_zero)


def expm1(x: Operand, /) -> Result:
    """`exp(x) - 1`, without the loss of accuracy near zero.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        x = ct.astile((1e-9,), dtype=ct.float32)
        print(ct.expm1(x) * 1e9, (ct.exp(x) - 1) * 1e9)  # [1] [0]
        ```
    """
    return _function(ops.expm1, x)


def log(x: Operand, /) -> Result:
    """The natural logarithm. Zero gives `-inf`, and a negative number NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.log(ct.astile((10, 0, -1), dtype=ct.float32)))  # [2.30259, -inf, nan]
        ```
    """
    return _function(ops.log, x)


def log2(x: Operand, /) -> Result:
    """The logarithm to base 2. Zero gives `-inf`, and a negative number NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.log2(ct.astile((8, 0.5, 0), dtype=ct.float32)))  # [3, -1, -inf]
        ```
    """
    return _function(ops.log2, x)


def log1p(x: Operand, /) -> Result:
    """`log(1 + x)`, without the loss of accuracy near zero. -1 gives `-inf`, and less NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        x = ct.astile((1e-9,), dtype=ct.float32)
        print(ct.log1p(x) * 1e9, ct.log(1 + x) * 1e9)  # [1] [0]
        ```
    """
    return _function(ops.log1p, x)


def sin(x: Operand, /) -> Result:
    """The sine of an angle in radians, however large. An infinity gives NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.sin(ct.arange(2, dtype=ct.float32)))  # [0, 0.84147]
        ```
    """
    return _function(ops.sin, x)


def cos(x: Operand, /) -> Result:
    """The cosine of an angle in radians, however large. An infinity gives NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.cos(ct.arange(2, dtype=ct.float32)))  # [1, 0.5403]
        ```
    """
    return _function(ops.cos, x)


def tan(x: Operand, /) -> Result:
    """The tangent of an angle in radians, however large. An infinity gives NaN.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.tan(ct.arange(2, dtype=ct.float32)))  # [0, 1.55741]
        ```
    """
    return _function(ops.tan, x)


def sinh(x: Operand, /) -> Result:
    """The hyperbolic sine. A result too large for the dtype is infinite.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.sinh(ct.astile((1, -100), dtype=ct.float32)))  # [1.1752, -inf]
        ```
    """
    return _function(ops.sinh, x)


def cosh(x: Operand, /) -> Result:
    """The hyperbolic cosine. A result too large for the dtype is infinite.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.cosh(ct.astile((1, -100), dtype=ct.float32)))  # [1.54308, inf]
        ```
    """
    return _function(ops.cosh, x)


def tanh(x: Operand, /, *, rounding_mode: Mode = None) -> Result:
    """The hyperbolic tangent, which runs from -1 to 1.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.
        rounding_mode: For float32: `APPROX` is quicker than the default, `FULL`, and has about the
            accuracy of float16.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.tanh(ct.astile((1, -100), dtype=ct.float32)))  # [0.76159, -1]
        ```
    """
    return _function(ops.tanh, x, rounding_mode)


def erf(x: Operand, /) -> Result:
    """The error function, which runs from -1 to 1.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        x = ct.astile((1, -1), dtype=ct.float32)
        gelu = 0.5 * x * (1 + ct.erf(x * 0.5**0.5))
        print(gelu)  # [0.84134, -0.15866]
        ```
    """
    return _function(ops.erf, x)


def sigmoid(x: Operand, /) -> Result:
    """`1 / (1 + exp(-x))`, which runs from 0 to 1.

    A 16-bit float is computed as float32 and rounded once.

    Args:
        x: A tile or a number. Integers and bools are taken as float32.

    Returns:
        Floats with the shape of `x`, and its dtype if that is a float.

    Example in a kernel:
        ```python
        print(ct.sigmoid(ct.astile((0, 200, -200), dtype=ct.float32)))  # [0.5, 1, 0]
        ```
    """
    a = arithmetic_operand(x, "sigmoid")
    dtype = dtype_of(a) if dtype_of(a).is_float else dtypes.float32
    wide = dtype if dtype is dtypes.float64 else dtypes.float32
    decay = apply(ops.exp, wide, apply(ops.neg, wide, a))
    result = apply(ops.div, wide, 1.0, apply(ops.add, wide, 1.0, decay))
    return cast(result, dtype) if isinstance(result, Tile) else result


def atan2(x1: Operand, x2: Operand, /) -> Result:
    """The angle of the point `(x2, x1)`, in radians from -π to π.

    Args:
        x1: The point's y: a tile or a number.
        x2: Its x. The two broadcast, and at least one must be a float.

    Returns:
        The angles, in the common dtype. The origin gives 0 or π, by the signs of its zeros.

    Example in a kernel:
        ```python
        print(ct.atan2(1, ct.astile((1, -1), dtype=ct.float32)))  # [0.7854, 2.35619]
        ```
    """
    a, b, dtype = arithmetic_pair(x1, x2, "atan2")
    if not dtype.is_float:
        raise TileTypeError(f"atan2 needs floats, not {describe(a)} and {describe(b)}")
    return apply(ops.atan2, dtype, a, b)
