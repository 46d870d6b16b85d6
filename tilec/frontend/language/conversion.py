"""Changing a tile's dtype, by value or by bits."""

import math

from tilec.frontend.language import checks
from tilec.frontend.language.constants import holds
from tilec.frontend.language.enums import RoundingMode
from tilec.frontend.language.promotion import cast, dtype_of
from tilec.frontend.language.tile import DTypeLike, Operand, Tile, describe
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Value
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileTypeError

# The modes for a conversion that has to round, by its target. Other targets have only RN.
_MODES = {
    dtypes.float32: ("RN", "RZ", "RM", "RP"),
    dtypes.tfloat32: ("RN", "RZ", "RA"),
    dtypes.float16: ("RN", "RZ"),
    dtypes.bfloat16: ("RN", "RZ"),
    dtypes.float8_e8m0fnu: ("RZ", "RP"),
}


def _is_lossless(source: DType, target: DType) -> bool:
    info = source.finfo
    hardest = (info.smallest_subnormal, 1.0 + float(info.eps), info.min, info.max)
    return source is target or all(holds(target, float(x)) for x in hardest)


def astype(x: Operand, dtype: DTypeLike, /, *, rounding_mode: RoundingMode | None = None) -> Tile:
    """Convert each element to another dtype.

    | Conversion | Rule |
    |---|---|
    | Integer to integer | The low bits are kept. |
    | Float to integer | Toward zero. Out of range it gives the nearest limit, and NaN gives 0. |
    | To a float | To the nearest, with ties to even. Floats of 8 or 4 bits saturate. |
    | To bool | Whatever is not zero is true. |

    A constant float that no integer of the dtype stands for is an error.

    Args:
        x: A tile or a number.
        dtype: A dtype of tilec, NumPy or PyTorch.
        rounding_mode: Only between floats. Besides `RN`, float32 takes `RZ`, `RM` and `RP`;
            tfloat32 `RZ` and `RA`; and float16 and bfloat16 `RZ`. float8_e8m0fnu needs `RZ` or
            `RP`. A conversion that loses nothing takes any of these.

    Returns:
        A tile of `dtype` with the shape of `x`.

    Example in a kernel:
        ```python
        x = ct.astile((-1.7, 500, float("nan")), dtype=ct.float32)
        print(ct.astype(x, ct.int8))  # [-1, 127, 0]
        print(x.astype(ct.float8_e4m3fn))  # [-1.75, 448, nan]
        ```
    """
    a, target = checks.operand(x, "x"), checks.dtype(dtype)
    source = dtype_of(a)
    between_floats = source.is_float and target.is_float
    if rounding_mode is None and not (between_floats and target is dtypes.float8_e8m0fnu):
        return cast(a, target)
    mode = RoundingMode.RN if rounding_mode is None else rounding_mode
    checks.instance(mode, RoundingMode, "rounding_mode")
    if not between_floats:
        raise TileTypeError(f"rounding_mode is for floats, but this converts {source} to {target}")
    lossless = _is_lossless(source, target)
    modes = ("RN", "RZ", "RM", "RP", "RA") if lossless else _MODES.get(target, ("RN",))
    if mode.name not in modes:
        what = f"the rounding_mode from {source} to {target}"
        checks.refuse(what, f"one of {', '.join(modes)}", mode)
    is_default = mode is RoundingMode.RN and target is not dtypes.tfloat32
    exact = lossless and isinstance(a, Tile)  # A loose float has more bits than its dtype.
    return cast(a, target, None if exact or is_default else mode.name.lower())


def _reinterpret(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else ops.bitcast(x, dtype=dtype)


def _not_bool(dtype: DType, name: str) -> DType:
    if dtype is dtypes.bool_:
        raise TileTypeError(f"{name} does not work on bools, whose bits are not defined")
    return dtype


def bitcast(x: Operand, /, dtype: DTypeLike) -> Tile:
    """The same bits, read as another dtype.

    Args:
        x: A tile, not of bools. A loose number counts as int32 or float32.
        dtype: One of the same width. `pack_to_bytes` and `unpack_from_bytes` change the width.

    Returns:
        A tile of `dtype` with the shape of `x`.

    Example in a kernel:
        ```python
        bits = ct.bitcast(ct.float32(1), ct.uint32)
        print(f"{bits:x}")  # 3f800000
        ```
    """
    a, target = checks.tile(x), checks.dtype(dtype)
    if _not_bool(a.dtype, "bitcast").bitwidth != _not_bool(target, "bitcast").bitwidth:
        raise TileTypeError(
            f"bitcast needs equal widths, but {a.dtype} has {a.dtype.bitwidth} bits "
            f"and {target} has {target.bitwidth}",
            hint="pack_to_bytes and unpack_from_bytes regroup bits",
        )
    return Tile(_reinterpret(a.ir, target))


def _regroup(x: Tile, target: DType) -> Tile:
    """Read a tile's bits, lowest first, as a vector of `target`."""
    old, new = x.dtype.bitwidth, target.bitwidth
    if x.type.size * old % new:
        raise TileTypeError(f"{describe(x)} does not hold a whole number of {target} elements")
    word, parts = dtypes.UNSIGNED[max(old, new, 8)], max(old, new) // min(old, new)
    bits = build.cast(_reinterpret(x.ir, dtypes.UNSIGNED[max(old, 8)]), word)
    if old != new:
        shape = (x.type.size if old > new else x.type.size // parts, parts)
        shifts = build.cast(build.positions(shape, 1) * min(old, new), word)
        if old > new:
            words = build.broadcast(build.reshape(bits, (shape[0], 1)), shape)
            bits = (words >> shifts) & ((1 << new) - 1)
        else:
            bits = build.reduce(build.reshape(bits, shape) << shifts, 1, ops.or_)
    bits = build.cast(bits, dtypes.UNSIGNED[max(new, 8)])
    return Tile(_reinterpret(build.reshape(bits, (math.prod(bits.shape),)), target))


def pack_to_bytes(x: Tile, /) -> Tile:
    """The bytes of a tile, in row-major, little-endian order.

    Args:
        x: A tile of any shape, not of bools. Two 4-bit floats share a byte, the first in its low
            half, so their number must be even.

    Returns:
        A vector of uint8.

    Example in a kernel:
        ```python
        print(ct.pack_to_bytes(ct.astile((1, 258), dtype=ct.uint16)))  # [1, 0, 2, 1]
        ```
    """
    a = checks.tile(x)
    _not_bool(a.dtype, "pack_to_bytes")
    return _regroup(a, dtypes.uint8)


def unpack_from_bytes(x: Tile, /, dtype: DTypeLike) -> Tile:
    """The elements whose bytes are `x`. It undoes `pack_to_bytes`.

    Args:
        x: A vector of uint8, which holds a whole number of elements. Reshape a wider tile to -1
            first.
        dtype: Any but bool. For `float4_e2m1fn`, each byte gives two elements, the low half first.

    Returns:
        A vector of `dtype`.

    Example in a kernel:
        ```python
        pairs = ct.astile((0x21, 0xF7), dtype=ct.uint8)
        print(ct.unpack_from_bytes(pairs, ct.float4_e2m1fn))  # [0.5, 1, 6, -6]
        ```
    """
    a = checks.tile(x)
    if a.dtype is not dtypes.uint8 or a.ndim != 1:
        checks.refuse("x", "a 1-D tile of uint8", a)
    return _regroup(a, _not_bool(checks.dtype(dtype), "unpack_from_bytes"))
