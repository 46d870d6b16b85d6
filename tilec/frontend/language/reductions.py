"""Reductions and scans. The order in which elements are combined is not specified."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from tilec.frontend.language import checks
from tilec.frontend.language.enums import Mode
from tilec.frontend.language.promotion import (
    arithmetic_operand,
    broadcast_together,
    cast,
    cast_implicitly,
)
from tilec.frontend.language.shapes import reshape
from tilec.frontend.language.tile import Shape, Tile, number_of
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Block, Builder, OpDef, Value, build_block
from tilec.ir.errors import TileSyntaxError
from tilec.ir.types import TileType

Axes = Shape | None

# Calls a function of the kernel with a list of arguments. The evaluator supplies it.
INLINE: ContextVar[Callable[[Any, Sequence[Any]], Any]] = ContextVar("inline")


def _numbers(x: Any, name: str) -> Tile:
    a = checks.tile(arithmetic_operand(x, name))
    return cast(a, dtypes.int32) if a.dtype is dtypes.bool_ else a


def _drop_axes(x: Value, shape: Sequence[int], axes: Sequence[int], keepdims: Any) -> Tile:
    """Give a reduction's result its shape, from that of the input."""
    keep = checks.flag(keepdims, "keepdims")
    extents = [1 if i in axes else n for i, n in enumerate(shape) if keep or i not in axes]
    return Tile(build.reshape(x, extents))


def _is_operand(axis: Any) -> bool:
    return isinstance(axis, float) or (isinstance(axis, Tile) and number_of(axis) is None)


def _reduce(
    name: str,
    op: OpDef,
    x: Any,
    axis: Axes,
    keepdims: bool,
    mode: Mode,
    flush_to_zero: bool,
    propagate_nan: bool = False,
) -> Tile:
    a = _numbers(x, name)
    if op in (ops.minimum, ops.maximum) and _is_operand(axis):
        checks.refuse("axis", "a constant integer", axis, f"tilec.{op} compares two operands")
    axes = tuple(range(a.ndim)) if axis is None else checks.axes(axis, a.ndim, "axis")
    attrs = checks.float_options(name, a.dtype, mode, flush_to_zero)
    if checks.flag(propagate_nan, "propagate_nan") and a.dtype.is_float:
        attrs["propagate_nan"] = True
    value = a.ir
    for i in sorted(axes):
        value = build.reduce(value, i, partial(op, **attrs))
    return _drop_axes(value, a.shape, axes, keepdims)


def sum(
    x: Tile,
    /,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    rounding_mode: Mode = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The sum of the elements, in an order that is not specified.

    It is kept in the dtype of `x`, so narrow integers wrap and float16 loses accuracy. Convert them
    first.

    Args:
        x: A tile. Bools count as int32.
        axis: An axis, a tuple of axes, or None for all. A negative one counts from the last.
        keepdims: Keep each reduced axis, with extent 1, so that the result broadcasts with `x`.
        rounding_mode: For floats: `RN`, `RZ`, `RM` or `RP`. By default it rounds to the nearest.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        The sums. With no `axis` it is a scalar.

    Example in a kernel:
        ```python
        x = ct.astile(((1, 2), (3, 4)), dtype=ct.int32)
        print(ct.sum(x), ct.sum(x > 1), ct.sum(x, 1, keepdims=True))  # 10 3 [[3], [7]]
        ```
    """
    return _reduce("sum", ops.add, x, axis, keepdims, rounding_mode, flush_to_zero)


def prod(
    x: Tile,
    /,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    rounding_mode: Mode = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The product of the elements, in an order that is not specified. Integers wrap.

    Args:
        x: A tile. Bools count as int32.
        axis: An axis, a tuple of axes, or None for all. A negative one counts from the last.
        keepdims: Keep each reduced axis, with extent 1, so that the result broadcasts with `x`.
        rounding_mode: For floats: `RN`, `RZ`, `RM` or `RP`. By default it rounds to the nearest.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        The products, in the dtype of `x`. With no `axis` it is a scalar.

    Example in a kernel:
        ```python
        x = ct.astile(((1, 2), (3, 4)), dtype=ct.int32)
        print(ct.prod(x), ct.prod(x, 0))  # 24 [3, 8]
        ```
    """
    return _reduce("prod", ops.mul, x, axis, keepdims, rounding_mode, flush_to_zero)


def min(
    x: Tile,
    /,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    flush_to_zero: bool = False,
    propagate_nan: bool = False,
) -> Tile:
    """The least element. `minimum` compares two operands.

    A tile that hangs over the end of its array is padded with zeros, which count. Load floats with
    `PaddingMode.POS_INF` to keep them out.

    Args:
        x: A tile. Bools count as int32.
        axis: An axis, a tuple of axes, or None for all. A negative one counts from the last.
        keepdims: Keep each reduced axis, with extent 1, so that the result broadcasts with `x`.
        flush_to_zero: For float32: subnormal operands and results become zero.
        propagate_nan: Give NaN if any element is NaN. By default that takes all of them.

    Returns:
        The least values, in the dtype of `x`. With no `axis` it is a scalar.

    Example in a kernel:
        ```python
        x = ct.astile(((1, 2), (float("nan"), 4)), dtype=ct.float32)
        print(ct.min(x, 1), ct.min(x, 1, propagate_nan=True))  # [1, 4] [1, nan]
        ```
    """
    return _reduce("min", ops.minimum, x, axis, keepdims, None, flush_to_zero, propagate_nan)


def max(
    x: Tile,
    /,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    flush_to_zero: bool = False,
    propagate_nan: bool = False,
) -> Tile:
    """The greatest element. `maximum` compares two operands.

    A tile that hangs over the end of its array is padded with zeros, which count. Load floats with
    `PaddingMode.NEG_INF` to keep them out.

    Args:
        x: A tile. Bools count as int32.
        axis: An axis, a tuple of axes, or None for all. A negative one counts from the last.
        keepdims: Keep each reduced axis, with extent 1, so that the result broadcasts with `x`.
        flush_to_zero: For float32: subnormal operands and results become zero.
        propagate_nan: Give NaN if any element is NaN. By default that takes all of them.

    Returns:
        The greatest values, in the dtype of `x`. With no `axis` it is a scalar.

    Example in a kernel:
        ```python
        x = ct.astile(((1, 2), (float("nan"), 4)), dtype=ct.float32)
        print(ct.max(x, 1), ct.max(x, 1, propagate_nan=True))  # [2, 4] [2, nan]
        ```
    """
    return _reduce("max", ops.maximum, x, axis, keepdims, None, flush_to_zero, propagate_nan)


def _find(name: str, x: Any, axis: int | None, keepdims: bool, propagate_nan: bool) -> Tile:
    a = _numbers(x, name)
    nan_wins = checks.flag(propagate_nan, "propagate_nan")
    axes = tuple(range(a.ndim)) if axis is None else (checks.axis(axis, a.ndim),)
    values, along = (reshape(a, -1).ir, 0) if axis is None else (a.ir, axes[0])

    def combine(p: Value, i: Value, q: Value, j: Value) -> list[Value]:
        better, tied = p < q if name == "argmin" else p > q, ops.eq(p, q)
        if a.dtype.is_float:
            p_nan, q_nan = ops.ne(p, p), ops.ne(q, q)
            better |= p_nan & ~q_nan if nan_wins else q_nan & ~p_nan
            tied |= p_nan & q_nan
        first = better | (tied & (i < j))
        return [ops.where(first, p, q), ops.where(first, i, j)]

    combiner = build_block([TileType(a.dtype), TileType(dtypes.int32)] * 2, combine)
    positions = build.positions(values.shape, along)
    _, found = ops.reduce.emit(values, positions, blocks=[combiner], axis=along).results
    return _drop_axes(found, a.shape, axes, keepdims)


def argmin(
    x: Tile, /, axis: int | None = None, *, keepdims: bool = False, propagate_nan: bool = False
) -> Tile:
    """The position of the least element. Of equal ones, the first wins.

    Args:
        x: A tile.
        axis: One axis, or None to count through all of `x` in row-major order.
        keepdims: Keep each reduced axis, with extent 1, so that the result broadcasts with `x`.
        propagate_nan: Let the first NaN win. By default NaN loses to every number.

    Returns:
        The positions, as int32.

    Example in a kernel:
        ```python
        x = ct.astile(((5, 1, 1), (0, 7, 2)), dtype=ct.int32)
        print(ct.argmin(x, 1), ct.argmin(x))  # [1, 0] 3
        ```
    """
    return _find("argmin", x, axis, keepdims, propagate_nan)


def argmax(
    x: Tile, /, axis: int | None = None, *, keepdims: bool = False, propagate_nan: bool = False
) -> Tile:
    """The position of the greatest element. Of equal ones, the first wins.

    Args:
        x: A tile.
        axis: One axis, or None to count through all of `x` in row-major order.
        keepdims: Keep each reduced axis, with extent 1, so that the result broadcasts with `x`.
        propagate_nan: Let the first NaN win. By default NaN loses to every number.

    Returns:
        The positions, as int32.

    Example in a kernel:
        ```python
        x = ct.astile((3, float("nan"), 3), dtype=ct.float32)
        print(ct.argmax(x), ct.argmax(x, propagate_nan=True))  # 0 1
        ```
    """
    return _find("argmax", x, axis, keepdims, propagate_nan)


def _scan(name: str, op: OpDef, x: Any, axis: int, reverse: bool, mode: Mode, ftz: bool) -> Tile:
    a = _numbers(x, name)
    attrs = checks.float_options(name, a.dtype, mode, ftz)
    combiner = build_block([TileType(a.dtype)] * 2, lambda p, q: [op(p, q, **attrs)])
    along, backwards = checks.axis(axis, a.ndim), checks.flag(reverse, "reverse")
    return Tile(ops.scan.emit(a.ir, blocks=[combiner], axis=along, reverse=backwards).result)


def cumsum(
    x: Tile,
    /,
    axis: int = 0,
    *,
    reverse: bool = False,
    rounding_mode: Mode = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The running sums, each of which includes its own element.

    They are kept in the dtype of `x`, and floats may round otherwise than in a loop.

    Args:
        x: A tile. Bools count as int32.
        axis: A constant. By default it is the first, and the tile is never flattened.
        reverse: Sum from the end.
        rounding_mode: For floats: `RN`, `RZ`, `RM` or `RP`. By default it rounds to the nearest.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        A tile with the shape of `x`.

    Example in a kernel:
        ```python
        x = ct.astile((1, 2, 3), dtype=ct.int32)
        print(ct.cumsum(x), ct.cumsum(x, reverse=True))  # [1, 3, 6] [6, 5, 3]
        ```
    """
    return _scan("cumsum", ops.add, x, axis, reverse, rounding_mode, flush_to_zero)


def cumprod(
    x: Tile,
    /,
    axis: int = 0,
    *,
    reverse: bool = False,
    rounding_mode: Mode = None,
    flush_to_zero: bool = False,
) -> Tile:
    """The running products, each of which includes its own element.

    They are kept in the dtype of `x`, and floats may round otherwise than in a loop.

    Args:
        x: A tile. Bools count as int32.
        axis: A constant. By default it is the first, and the tile is never flattened.
        reverse: Multiply from the end.
        rounding_mode: For floats: `RN`, `RZ`, `RM` or `RP`. By default it rounds to the nearest.
        flush_to_zero: For float32: subnormal operands and results become zero.

    Returns:
        A tile with the shape of `x`.

    Example in a kernel:
        ```python
        print(ct.cumprod(ct.arange(4, dtype=ct.int32, start=1)))  # [1, 2, 6, 24]
        ```
    """
    return _scan("cumprod", ops.mul, x, axis, reverse, rounding_mode, flush_to_zero)


def _custom(x: Any, func: Any, identity: Any) -> tuple[list[Tile], Block]:
    """The inputs of `reduce` or `scan`, and the block that combines their elements."""
    several = isinstance(x, tuple)
    tiles = broadcast_together(*(checks.tile(item) for item in checks.items(x)))
    if not tiles:
        checks.refuse("x", "at least one tile", x)

    def like_x(value: Any, what: str) -> tuple[Any, ...]:
        if isinstance(value, tuple) != several or len(checks.items(value)) != len(tiles):
            checks.refuse(
                what, f"a tuple of {len(tiles)} scalars" if several else "a scalar", value
            )
        return tuple(checks.scalar(item, what) for item in checks.items(value))

    # Padding is skipped, not filled with the identity, so a wrong one does no harm.
    for item in like_x(identity, "identity"):
        if number_of(item) is None:
            checks.refuse("identity", "a constant", item)

    def combine(*scalars: Value) -> list[Value]:
        what = "the result of func"
        results = like_x(INLINE.get()(func, [Tile(s) for s in scalars]), what)
        return [cast_implicitly(r, t.dtype, what).ir for r, t in zip(results, tiles, strict=True)]

    return tiles, _purify(build_block([TileType(t.dtype) for t in tiles] * 2, combine))


def _purify(combiner: Block) -> Block:
    """Leave only scalar arithmetic in a combiner, by moving out what ignores its arguments."""
    varying, pure = set(combiner.args), Block(combiner.args, [], combiner.results)
    for op in combiner.ops:
        depends = not varying.isdisjoint(op.operands)
        only_looks = not op.results  # As a breakpoint does.
        on_scalars = only_looks or (op.kind.elementwise and not op.result.shape)
        if op.blocks or op.kind.effect or (depends and not on_scalars):
            raise TileSyntaxError(
                f"the func of a reduce or a scan may only compute with scalars, not use {op.kind}",
                op.loc,
                hint="choose with tilec.where" if op.kind is ops.if_ else None,
            )
        if depends:
            varying.update(op.results)
        (pure if depends else Builder.current().block).ops.append(op)
    return pure


def reduce(x: Any, /, axis: int, func: Any, identity: Any, *, keepdims: bool = False) -> Any:
    """Combine the elements along an axis with a function of your own.

    Args:
        x: A tile, or a tuple of N tiles that broadcast together.
        axis: A constant. A negative one counts from the last.
        func: An associative and commutative function of two scalars. For a tuple, it takes two
            groups of N scalars and returns a tuple of N. It may read outer scalars, but not branch
            at run time or touch memory: choose with `where`.
        identity: The constant that `func` leaves any value unchanged by, or a tuple of N.
        keepdims: Keep each reduced axis, with extent 1, so that the result broadcasts with `x`.

    Returns:
        A tile with the dtype of `x`, or a tuple of them.

    Example in a kernel:
        ```python
        flags = ct.astile((1, 4, 5), dtype=ct.int32)
        print(ct.reduce(flags, 0, lambda a, b: a | b, 0))  # 5
        ```
    """
    tiles, combiner = _custom(x, func, identity)
    along = checks.axis(axis, tiles[0].ndim)
    op = ops.reduce.emit(*(t.ir for t in tiles), blocks=[combiner], axis=along)
    results = tuple(_drop_axes(r, tiles[0].shape, [along], keepdims) for r in op.results)
    return results if isinstance(x, tuple) else results[0]


def scan(x: Any, /, axis: int, func: Any, identity: Any, *, reverse: bool = False) -> Any:
    """The running results of a function of your own, each of which includes its own element.

    Args:
        x: A tile, or a tuple of N tiles that broadcast together.
        axis: A constant. A negative one counts from the last.
        func: As for `reduce`, but it need not be commutative. Its first arguments stand for the
            elements that the scan meets first.
        identity: The constant that `func` leaves any value unchanged by, or a tuple of N.
        reverse: Scan from the end.

    Returns:
        A tile with the shape and the dtype of `x`, or a tuple of them.

    Example in a kernel:
        ```python
        # h[t] = 0.5 * h[t - 1] + x[t], as a scan over pairs of a factor and a sum.
        pairs = ct.full(3, 0.5, ct.float32), ct.astile((4, 0, 1), dtype=ct.float32)
        _, h = ct.scan(pairs, 0, lambda a, b, c, d: (a * c, b * c + d), (1, 0))
        print(h)  # [4, 2, 2]
        ```
    """
    tiles, combiner = _custom(x, func, identity)
    along, backwards = checks.axis(axis, tiles[0].ndim), checks.flag(reverse, "reverse")
    op = ops.scan.emit(*(t.ir for t in tiles), blocks=[combiner], axis=along, reverse=backwards)
    return tuple(map(Tile, op.results)) if isinstance(x, tuple) else Tile(op.result)
