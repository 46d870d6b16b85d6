"""Moving a tile's elements to places that other tiles, or their own positions, name."""

from typing import Any

from tilec.frontend.language import checks
from tilec.frontend.language.promotion import (
    arithmetic_operand,
    broadcast,
    cast,
    common_shape,
)
from tilec.frontend.language.shapes import reshape
from tilec.frontend.language.tile import Operand, Shape, Tile
from tilec.ir import build, dtypes, ops
from tilec.ir.bits import is_power_of_two
from tilec.ir.build import replaced
from tilec.ir.core import Value


def flip(x: Tile, /, axis: Shape | None = None) -> Tile:
    """The elements in reverse order.

    Args:
        x: A tile.
        axis: An axis, a tuple of axes, or None for all. A negative one counts from the last.

    Returns:
        A tile with the shape and the dtype of `x`.

    Example in a kernel:
        ```python
        x = ct.arange(4, dtype=ct.int32).reshape((2, 2))
        print(ct.flip(x, 1), ct.flip(x))  # [[1, 0], [3, 2]] [[3, 2], [1, 0]]
        ```
    """
    a = checks.tile(x)
    value = a.ir
    for i in range(a.ndim) if axis is None else checks.axes(axis, a.ndim, "axis"):
        if not is_power_of_two(a.shape[i]):
            value = ops.take(value, a.shape[i] - 1 - build.positions(a.shape, i), axis=i)
        elif a.shape[i] > 1:
            value = ops.flip(value, axis=i)
    return Tile(value)


def _positions(indices: Any, what: str, extent: int) -> Value:
    """Integers as int32, in which those that are outside `-extent..extent` stay outside."""
    index = checks.tile(indices, what)
    if not index.dtype.is_integer:
        checks.refuse(what, "of an integer dtype", index)
    value, (low, high) = index.ir, index.dtype.limits
    if high >= 2**31:
        value = ops.minimum(value, build.full(extent, index.dtype, index.shape))
    if low < -(2**31):
        value = ops.maximum(value, build.full(-extent - 1, index.dtype, index.shape))
    return build.cast(value, dtypes.int32)


def take_along_axis(x: Tile, /, indices: Tile, axis: int | None = -1) -> Tile:
    """For each of `indices`, the element of `x` at that position along `axis`.

    A negative index counts from the end, and one that is still outside gives zero.

    Args:
        x: A tile.
        indices: An integer tile of the rank of `x`. The two broadcast on every axis but `axis`.
        axis: A constant. With None, the indices may have any shape and count through `x` in
            row-major order, which makes `x` a lookup table.

    Returns:
        Elements of `x`, as many along `axis` as there are indices.

    Example in a kernel:
        ```python
        table = ct.astile((10, 20, 30), dtype=ct.int32)
        chosen = ct.astile((1, 1, -1, 7), dtype=ct.int32)
        print(ct.take_along_axis(table, chosen))  # [20, 20, 30, 0]
        ```
    """
    table, chosen = checks.tile(x), checks.tile(indices, "indices")
    if axis is None:
        table, axis = reshape(table, (*(1,) * (chosen.ndim - 1), -1)), -1
        if not chosen.ndim:
            return reshape(take_along_axis(table, reshape(chosen, 1)), ())
    along = checks.axis(axis, table.ndim)
    if chosen.ndim != table.ndim:
        hint = "add axes with indices[:, None], or look up in all of x with axis=None"
        checks.refuse("indices", f"of rank {table.ndim}, as x is", chosen, hint)
    extent, index = table.shape[along], _positions(chosen, "indices", table.shape[along])
    others = common_shape(*(replaced(t.shape, along, 1) for t in (table, chosen)))
    shape = replaced(others, along, chosen.shape[along])
    if chosen.dtype.is_signed:
        index = ops.where(index < 0, index + extent, index)
    inside = broadcast(Tile(build.cast(index, dtypes.uint32) < extent), shape)
    found = ops.take(table.ir, build.broadcast(index, shape), axis=along)
    return Tile(ops.where(inside.ir, found, broadcast(cast(0, table.dtype), shape).ir))


def bincount(x: Tile, /, weights: Operand | None = None, minlength: int | None = None) -> Tile:
    """How often each of 0 to `minlength - 1` occurs in `x`.

    Values outside that range are not counted, so mask an element by making it -1.

    Args:
        x: An integer or bool tile of any shape.
        weights: What each element adds to its bin, in place of 1. They broadcast to `x`. Floats are
            added in an order that may change from run to run.
        minlength: The number of bins. A tile's shape is constant, so it is needed, and is exact.

    Returns:
        A vector of int32, or of the dtype of `weights`; bools count as int32.

    Example in a kernel:
        ```python
        x = ct.astile((2, 0, 2, -1, 9), dtype=ct.int32)
        print(ct.bincount(x, minlength=3), ct.bincount(x, 0.5, 3))  # [1, 0, 2] [0.5, 0, 1]
        ```
    """
    if minlength is None:
        checks.refuse("minlength", "a constant integer", None, "give the number of bins")
    (count,) = checks.shape((minlength,), "minlength")
    values = checks.tile(x)
    values = cast(values, dtypes.int32) if values.dtype is dtypes.bool_ else values
    values = values if values.ndim else reshape(values, 1)
    terms = checks.tile(arithmetic_operand(1 if weights is None else weights, "bincount"))
    dtype = dtypes.int32 if terms.dtype is dtypes.bool_ else terms.dtype
    if terms.dtype.bitwidth < 32:
        terms = cast(terms, dtypes.float32 if dtype.is_float else dtypes.int32)
    terms, shape = broadcast(terms, values.shape, "weights"), (*(1,) * (values.ndim - 1), count)
    index = _positions(values, "x", count)
    total = ops.scatter_add(terms.ir, index, axis=values.ndim - 1, shape=shape)
    return cast(reshape(Tile(total), count), dtype)
