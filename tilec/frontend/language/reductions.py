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
    """The sum along some axes, or all. It is kept in the dtype of `x`; bools count as int32."""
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
    """The product along some axes, or all. It is kept in the dtype of `x`."""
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
    """The least element along some axes, or all. NaN is skipped unless `propagate_nan` is true."""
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
    """The greatest element along some axes, or all. NaN is skipped unless `propagate_nan` is."""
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
    """The int32 index of the first least element along `axis`, or in row-major order."""
    return _find("argmin", x, axis, keepdims, propagate_nan)


def argmax(
    x: Tile, /, axis: int | None = None, *, keepdims: bool = False, propagate_nan: bool = False
) -> Tile:
    """The int32 index of the first greatest element along `axis`, or in row-major order."""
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
    """The running sums along `axis`, each including its own element."""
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
    """The running products along `axis`, each including its own element."""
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
    """Combine elements along `axis` with `func(a, b)`, which is associative and commutative.

    For a tuple of N tiles, `func` takes two groups of N scalars and returns a tuple of N.
    """
    tiles, combiner = _custom(x, func, identity)
    along = checks.axis(axis, tiles[0].ndim)
    op = ops.reduce.emit(*(t.ir for t in tiles), blocks=[combiner], axis=along)
    results = tuple(_drop_axes(r, tiles[0].shape, [along], keepdims) for r in op.results)
    return results if isinstance(x, tuple) else results[0]


def scan(x: Any, /, axis: int, func: Any, identity: Any, *, reverse: bool = False) -> Any:
    """The running results of an associative `func(earlier, later)`. Tuples work as in `reduce`."""
    tiles, combiner = _custom(x, func, identity)
    along, backwards = checks.axis(axis, tiles[0].ndim), checks.flag(reverse, "reverse")
    op = ops.scan.emit(*(t.ir for t in tiles), blocks=[combiner], axis=along, reverse=backwards)
    return tuple(map(Tile, op.results)) if isinstance(x, tuple) else Tile(op.result)
