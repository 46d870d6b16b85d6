"""Checks the arrays of a product, and views them all as matrices with batch axes of one rank."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.ops import checks
from tilec.ops.kernels.common import as_number
from tilec.ops.kernels.matmul import Extras
from tilec.ops.kernels.quantised import Blocks, Quantised
from tilec.ops.plan import Builder
from tilec.ops.tiling import cdiv, cover
from tilec.runtime import TileArgumentError
from tilec.runtime.libraries import read_dtype
from tilec.runtime.refs import Ref

INT8 = dtypes.int8, dtypes.uint8
PACKED = (*INT8, dtypes.int32, dtypes.uint32)
SCALES = (*checks.FLOATS, *checks.FLOAT8, dtypes.float8_e8m0fnu)
LEAST_SCALED_STEP = 32  # Along K, of the tensor cores' products of 8 bits.


class Inputs(NamedTuple):
    """As the user gave them."""

    a: Ref
    b: Ref
    bias: Ref | None = None
    scale_a: Ref | None = None
    scale_b: Ref | None = None
    zero_point: Ref | None = None
    offs: Ref | None = None

    @property
    def name(self) -> str:
        return "grouped_matmul" if self.offs else "matmul"


@dataclass(frozen=True)
class Settings:
    """The planners' keywords."""

    tf32: bool = False
    out_dtype: Any = None
    factor: float | None = None
    zero: int | None = None
    weight_bits: int | None = None
    block_size: int | None = None


@dataclass(frozen=True)
class Operands:
    a: Ref
    b: Ref
    extras: Extras
    matrices: tuple[int, ...]  # The result's shape, with the rank of the operands,
    shape: tuple[int, ...]  # and as the user gets it.
    dtype: DType


def operands_of(builder: Builder, given: Inputs, settings: Settings) -> Operands:
    name, (a, b) = given.name, given[:2]
    bits = _check_dtypes(given, settings)
    sizes = f"a is {a.shape} and b is {b.shape}"
    if not a.ndim or not b.ndim:
        raise TileArgumentError(f"{name} needs at least one axis on each side, but {sizes}")
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    (m, k), n = left.shape[-2:], right.shape[-1]
    if (packed := cdiv(k, b.dtype.bitwidth // bits if bits else 1)) != right.shape[-2]:
        need = (
            f"{packed} rows of {b.dtype} for {k} of 4-bit weights"
            if bits
            else "equal inner extents"
        )
        raise TileArgumentError(f"{name} needs {need}, but {sizes}")
    if given.offs:
        batch = _check_groups(builder, given, bits)
    else:
        try:
            batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        except ValueError:
            raise TileArgumentError(f"matmul cannot broadcast the batches: {sizes}") from None
    shape = *batch, *[m] * (a.ndim > 1), *[n] * (b.ndim > 1)
    matrices = (1, m, n) if given.offs and not batch else (*batch, m, n)
    left, right = (x[(None,) * (len(matrices) - x.ndim)] for x in (left, right))

    blocks = functools.partial(_blocks, name, settings.block_size)
    of_a, of_b = left.shape, (*right.shape[:-2], k, n)
    zero = (8 if bits else 0) if settings.zero is None else settings.zero
    extras = Extras(
        Quantised(blocks("scale_a", given.scale_a, of_a)),
        Quantised(
            blocks("scale_b", given.scale_b, of_b),
            blocks("zero_point", given.zero_point, of_b),
            zero,
            bits,
        ),
        None if settings.factor is None else as_number(settings.factor),
        _bias(given, shape, matrices),
    )
    _check_blocks(given, extras)
    return Operands(left, right, extras, matrices, shape, _result_dtype(given, settings))


def _check_dtypes(given: Inputs, settings: Settings) -> int:
    """Gives the bits of a packed weight, or 0."""
    name, (a, b) = given.name, given[:2]
    kinds, bits = {x and x.dtype for x in (a, b)}, settings.weight_bits
    if bits not in (None, 4, 8):
        raise TileArgumentError(f"weight_bits must be 4 or 8, not {bits}")
    is_activation = a.dtype in checks.FLOATS and a.dtype is not dtypes.float64
    weights = PACKED if bits == 4 else INT8 + checks.FLOAT8
    has_weights = is_activation and b and b.dtype in weights
    are_alike = kinds <= set(INT8) or kinds <= set(checks.FLOAT8)
    are_alike |= len(kinds) == 1 and a.dtype in checks.FLOATS
    if bits and not has_weights:
        need = f"a of float16, bfloat16 or float32, and b of {', '.join(map(str, weights))}"
        need = f"{need} for weights of {bits} bits"
    elif not (has_weights or are_alike):
        need = "floats of one dtype, two arrays of 8 bits, or floats with weights of 8 bits"
    elif (given.zero_point or settings.zero is not None) and not (
        has_weights and b.dtype.is_integer
    ):
        need = "floats with integer weights for a zero_point"
    else:
        need = ""
    if need:
        raise TileArgumentError(f"{name} needs {need}, but a is {a.dtype} and b is {b and b.dtype}")
    if not -128 <= (settings.zero or 0) < 256:
        raise TileArgumentError(f"zero_point must be from -128 to 255, not {settings.zero}")
    legal = checks.FLOATS, SCALES, SCALES, checks.FLOATS + checks.INTEGERS, checks.INDICES
    for label, x, choices in zip(given._fields[2:], given[2:], legal, strict=True):
        if x:
            checks.one_dtype(name, choices, **{label: x})
    return 4 if bits == 4 else 0


def _result_dtype(given: Inputs, settings: Settings) -> DType:
    a, b, bias, *scales = given[:5]
    is_scaled = any(scales) or settings.factor is not None
    is_integer = a.dtype.is_integer and not (is_scaled or bias)
    if settings.out_dtype is None:
        is_kept = a.dtype.itemsize > 1 or (
            a.dtype is b.dtype and a.dtype.is_float and not is_scaled
        )
        return a.dtype if is_kept else dtypes.int32 if is_integer else dtypes.float32
    dtype, legal = read_dtype(settings.out_dtype), checks.FLOATS + checks.FLOAT8
    if dtype not in legal and not (is_integer and dtype is dtypes.int32):
        raise TileArgumentError(
            f"out_dtype must be a float, or int32 for integers with no scale or bias, not {dtype}"
        )
    return dtype


def _check_groups(builder: Builder, given: Inputs, bits: int) -> tuple[int, ...]:
    """Gives the result's batch."""
    a, b, offs = given.a, given.b, given.offs
    assert offs
    if (
        a.ndim != 2
        or b.ndim not in (2, 3)
        or offs.ndim != 1
        or b.shape[:-2] not in ((), offs.shape)
    ):
        raise TileArgumentError(
            "grouped_matmul needs a matrix a, a vector offs, and b of (groups, k, n) or (k, n), "
            f"but a is {a.shape}, b is {b.shape} and offs is {offs.shape}"
        )
    if b.ndim == 2 and (bits or any(given[2:6])):
        raise TileArgumentError(
            "groups along k take no bias, scales, zero points or packed weights"
        )
    builder.require(functools.partial(checks.rising, "offs", a.shape[3 - b.ndim]), offs)
    return offs.shape if b.ndim == 2 else ()


def _bias(given: Inputs, shape: tuple[int, ...], matrices: tuple[int, ...]) -> Blocks | None:
    if not (bias := given.bias):
        return None
    if given.offs:
        checks.broadcasts(given.name, "bias", bias, (given.offs.size, shape[1]))
        view: Any = bias[(None,) * (2 - bias.ndim)][:, None]
    else:
        checks.broadcasts(given.name, "bias", bias, shape)
        view = bias[(None,) * (len(shape) - bias.ndim)]
        view = view[None].move(0, -1) if given.b.ndim == 1 else view
        view = view[None].move(0, -2) if given.a.ndim == 1 else view
    return Blocks(view, tuple(int(n > 1) for n in view.shape[-2:]))


def _blocks(name: str, size: int | None, label: str, x: Ref | None, whole: Any) -> Blocks | None:
    """For an operand of the shape `whole`."""
    if not x:
        return None
    view: Any = x[:, None] if x.ndim == 1 and label == "scale_a" else x
    view = view[(None,) * (len(whole) - view.ndim)]
    problem = f"{name} cannot cut an operand of {whole} into blocks for a {label} of {x.shape}"
    batches = zip(view.shape[:-2], whole, strict=False)
    if view.ndim > len(whole) or any(n not in (1, extent) for n, extent in batches):
        raise TileArgumentError(problem)
    if x.ndim == 1 and x.size not in (1, whole[-2 if label == "scale_a" else -1]):
        raise TileArgumentError(problem, hint="a vector scales the rows of a, or the columns of b")
    sides = []
    for count, extent in zip(view.shape[-2:], whole[-2:], strict=True):
        guesses = {size} if size else {extent // (count or 1), cover(cdiv(extent, count or 1))}
        fitting = {n for n in guesses if n and cdiv(extent, n) == count}
        fitting = {0} if count == 1 else {1} if count == extent else fitting
        if len(fitting) != 1:
            options = " or ".join(map(str, sorted(fitting)))
            raise TileArgumentError(
                problem, hint=f"pass block_size: {options}" if fitting else None
            )
        sides.append(fitting.pop())
    return Blocks(view, tuple(sides))


def scaled_depths(extras: Extras) -> list[int]:
    """The sides along K of the blocks of scales that change along it."""
    pairs = (extras.a.scales, 1), (extras.b.scales, 0)
    return [x.sides[axis] for x, axis in pairs if x and x.sides[axis]]


def _check_blocks(given: Inputs, extras: Extras) -> None:
    depth = math.gcd(*scaled_depths(extras))
    if given.a.dtype.itemsize == 1 and depth % LEAST_SCALED_STEP:
        raise TileArgumentError(
            f"with operands of 8 bits, a block along k must be a multiple of {LEAST_SCALED_STEP}, "
            f"not {depth}"
        )
    if given.offs and extras.a.scales and extras.a.scales.sides[0] > 1:
        raise TileArgumentError("in grouped_matmul, a block of scale_a cannot span several rows")


def fewest_axes(a: Ref, b: Ref, out: Ref, extras: Extras) -> tuple[Ref, Ref, Ref, Extras]:
    """Fold the batch into the rows if all of it shares one `b`, or else into one axis."""
    count, m = math.prod(out.shape[:-2]), out.shape[-2]

    def as_rows(x: Ref) -> Ref | None:
        rows = math.prod(x.shape[:-1])
        return x.try_reshape(rows, x.shape[-1]) if rows in (1, count * m) else None

    def as_matrix(x: Ref) -> Ref | None:
        return x.reshape(*x.shape[-2:]) if math.prod(x.shape[:-2]) == 1 else None

    def as_batch(x: Ref) -> Ref | None:
        members = math.prod(x.shape[:-2])
        return x.try_reshape(members, *x.shape[-2:]) if members in (1, count) else None

    for by_row, by_column in (as_rows, as_matrix), (as_batch, as_batch):
        views = by_row(a), by_column(b), by_row(out), _viewed(extras, by_row, by_column)
        if views[0] and views[1] and views[2] and views[3]:
            return views[0], views[1], views[2], views[3]
    return a, b, out, extras


def _viewed(
    extras: Extras, by_row: Callable[..., Any], by_column: Callable[..., Any]
) -> Extras | None:
    old = extras.a.scales, extras.bias, extras.b.scales, extras.b.zeros
    new: list[Any] = []
    for x, view in zip(old, (by_row, by_row, by_column, by_column), strict=True):
        if x and not (values := view(x.values)):
            return None
        # Rows that had one number for each member of the batch now have one each.
        new.append(x and Blocks(values, (x.sides[0] or int(values.shape[-2] > 1), x.sides[1])))
    b = replace(extras.b, scales=new[2], zeros=new[3])
    return Extras(Quantised(new[0]), b, extras.factor, new[1])
