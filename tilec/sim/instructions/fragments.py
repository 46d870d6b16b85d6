"""How tensor-core operands are spread over a warp's registers.

With `g = lane // 4` and `t = lane % 4`, and a *word* being one register's worth of K:

    A, register r   row g + 8 * (r % 2), word t + 4 * (r // 2)
    B, register r   column g, word t + 4 * r
    D, register r   row g + 8 * (r // 2 % 2), column 8 * (r // 4) + 2 * t + r % 2

Each of these is a reshape and a transpose of an array with a row per register. Products are summed
in float64 and rounded once, which is more exact than the hardware.
"""

import functools

import ml_dtypes
import numpy as np

from tilec.sim.lanes import WARP, Array
from tilec.sim.ptx.floats import FORMATS

_NARROW = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
}
_OF_BLOCKS = {  # the types that only block scaling has
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
    "ue4m3": ml_dtypes.float8_e4m3fn,
}
ELEMENT_BYTES = {name: np.dtype(t).itemsize for name, t in _NARROW.items()} | {"tf32": 4, "f64": 8}
ACCUMULATORS = {
    "f16": ("f32", "f16"),
    "bf16": ("f32",),
    "tf32": ("f32",),
    "e4m3": ("f32", "f16"),
    "e5m2": ("f32", "f16"),
    "s8": ("s32",),
    "u8": ("s32",),
    "f64": ("f64",),
}


def compatible(a: str, b: str, d: str) -> bool:
    """Only the 8-bit types mix, and only within their kind."""
    mixed = ELEMENT_BYTES[a] == ELEMENT_BYTES[b] == 1
    return (a == b or mixed) and d in ACCUMULATORS[a] and d in ACCUMULATORS[b]


@functools.cache
def _value_table(name: str) -> Array:
    dtype = np.dtype((_NARROW | _OF_BLOCKS)[name])
    codes = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    if name == "e2m1":  # two to a byte, the low half first
        codes = np.stack([codes & 15, codes >> 4], 1)
    table = codes.view(dtype).astype(np.float64)
    return np.abs(table) if name == "ue4m3" else table


def values(data: Array, name: str) -> Array:
    """Read the last axis of contiguous data as elements of a type."""
    if name == "f64":
        return data.view(np.float64)
    if name == "tf32":  # the low 13 bits are ignored
        return (data.view(np.uint32) & 0xFFFFE000).view(np.float32).astype(np.float64)
    codes = data.view(f"u{ELEMENT_BYTES.get(name, 1)}")
    return _value_table(name).take(codes, axis=0).reshape(*data.shape[:-1], -1)


def scaled(matrix: Array, scales: Array, name: str) -> Array:
    """Multiply equal parts of each row by the row's scales, which are a byte each."""
    parts = matrix.reshape(*scales.shape, -1) * values(scales, name)[..., None]
    return parts.reshape(matrix.shape)


def rounded(total: Array, d: str, saturate: bool) -> Array:
    """The bits of sums, as an accumulator of type `d` keeps them."""
    if d != "s32":
        return FORMATS[d].encode(total)
    total = np.clip(total, -(2**31), 2**31 - 1) if saturate else total
    return total.astype(np.int64).astype(np.uint32)


def operand(registers: Array, rows: int, name: str) -> Array:
    """A, or the transpose of B, indexed by warp, row and K."""
    warps = registers.shape[1] // WARP
    words = registers.reshape(-1, rows // 8, warps, 8, 4).transpose(2, 1, 3, 0, 4)
    return values(np.ascontiguousarray(words).reshape(warps, rows, -1), name)


def accumulate(product: Array, registers: Array, c: str, d: str, saturate: bool = False) -> Array:
    """Add a product, indexed by warp, row and column, to registers of type `c`, giving `d`."""
    warps, rows, columns = product.shape
    # Axes: column block, row block, column in a pair, warp, g, t.
    terms = product.reshape(warps, rows // 8, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    if c == "f16":
        halves = values(registers, "f16").reshape(columns // 8, rows // 8, warps, 8, 4, 2)
        old = halves.transpose(0, 1, 5, 2, 3, 4)
    else:
        old = registers.view(np.int32 if c == "s32" else FORMATS[c].dtype).reshape(terms.shape)
    total = np.ascontiguousarray(terms)
    total += old
    if d == "f16":
        bits = FORMATS["f16x2"].encode(total.transpose(0, 1, 3, 4, 5, 2))
    else:
        bits = rounded(total, d, saturate)
    return bits.reshape(-1, warps * WARP)
