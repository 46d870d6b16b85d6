"""Sorting, as a bitonic network of reshapes, reductions and comparisons."""

import math

from tilec.frontend.language import checks
from tilec.frontend.language.arithmetic import positive
from tilec.frontend.language.promotion import arithmetic_operand, cast
from tilec.frontend.language.tile import Tile
from tilec.ir import build, dtypes, ops
from tilec.ir.bits import padded
from tilec.ir.build import replaced
from tilec.ir.core import Value


def sort(x: Tile, /, axis: int = -1, *, descending: bool = False) -> Tile:
    """The elements in order. NaN counts as the greatest, as in NumPy.

    `argsort` gives the positions, and `topk` only the first few, which costs less.

    Args:
        x: A tile.
        axis: A constant. A negative one counts from the last.
        descending: Put the greatest first.

    Returns:
        A tile with the shape and the dtype of `x`.

    Example in a kernel:
        ```python
        x = ct.astile((3, float("nan"), 1), dtype=ct.float32)
        print(ct.sort(x), ct.sort(x, descending=True))  # [1, 3, nan] [nan, 3, 1]
        ```
    """
    a = checks.tile(arithmetic_operand(x, "sort"))
    along, falling = checks.axis(axis, a.ndim), checks.flag(descending, "descending")
    whole = checks.tile(positive(a)).ir
    least, greatest = (-math.inf, math.nan) if a.dtype.is_float else whole.dtype.limits
    for i, extent in enumerate(a.shape):  # The network needs powers of two.
        if missing := padded(extent) - extent:
            shape = replaced(whole.shape, i, missing)
            last = build.full(least if falling else greatest, whole.dtype, shape)
            whole = ops.cat(whole, last, axis=i)
    found = (_sort_floats if a.dtype.is_float else _bitonic_sort)(whole, along, falling)
    if found.shape != a.shape:
        found = ops.extract(found, *[build.full(0)] * a.ndim, shape=a.shape)
    return cast(Tile(found), a.dtype)


def _sort_floats(x: Value, axis: int, descending: bool) -> Value:
    def flip_negatives(bits: Value) -> Value:
        """Makes a float's bits compare as the float does, and is its own inverse."""
        return bits ^ ((bits >> (bits.dtype.bitwidth - 1)) & bits.dtype.limits[1])

    bits = ops.bitcast(x, dtype=dtypes.SIGNED[x.dtype.bitwidth])
    bits = ops.where(ops.ne(x, x), bits & bits.dtype.limits[1], bits)  # NaN loses its sign.
    keys = _bitonic_sort(flip_negatives(bits), axis, descending)
    return ops.bitcast(flip_negatives(keys), dtype=x.dtype)


def _bitonic_sort(keys: Value, axis: int, descending: bool) -> Value:
    shape = keys.shape
    position, inner = build.positions(shape, axis), math.prod(shape[axis + 1 :])
    for stage in range(1, shape[axis].bit_length()):
        for bit in reversed(range(stage)):
            # The partner differs in one bit of its position. The xor of a pair reveals it.
            pairs = (math.prod(shape) // (inner << (bit + 1)), 2, inner << bit)
            both = build.reduce(build.reshape(keys, pairs), 1, ops.xor)
            partner = keys ^ build.reshape(build.broadcast(both, pairs), shape)
            side = ((position >> bit) ^ (position >> stage)) & 1
            greater = ops.ne(side, build.full(descending, dtypes.int32, shape))
            keys = ops.where(greater, ops.maximum(keys, partner), ops.minimum(keys, partner))
    return keys
