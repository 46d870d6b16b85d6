"""Checks the arrays of a product, and views them all as matrices with batch axes of one rank."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.ops import checks
from tilec.ops.kernels.common import as_number
from tilec.ops.kernels.matmul import Extras
from tilec.ops.kernels.quantised import Blocks, Quantised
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


def operands_of(given: Inputs, settings: Settings) -> Operands:
    name, (a, b) = given.name, given[:2]
    bits = _check_dtypes(given, settings)
    sizes = f"a is {a.shape} and b is {b.shape}"
    if not a.ndim or not b.ndim:
        raise TileArgumentError(f"{name} needs at least one axis on each side, but {sizes}")
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    (m, k), n = left.shape[-2:], right.shape[-1]
    packed = cdiv(k, b.dtype.bitwidth // bits) if bits else k
    if packed != right.shape[-2]:
        rows = f"{packed} rows of {b.dtype} for {k} of 4-bit weights"
        raise TileArgumentError(
            f"{name} needs {rows if bits else 'equal inner extents'}, but {sizes}"
        )
    if given.offs:
        batch = _check_groups(given, bits)
    else:
        try:
            batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        except ValueError:
            raise TileArgumentError(f"matmul cannot broadcast the batches: {sizes}") from None
    shape = *batch, *[m] * (a.ndim > 1), *[n] * (b.ndim > 1)
    matrices = (1, m, n) if given.offs and not batch else (*batch, m, n)
    left, right = (x[(None,) * (len(matrices) - x.ndim)] for x in (left, right))

    of_b, size = (*right.shape[:-2], k, n), settings.block_size
    zero = (8 if bits else 0) if settings.zero is None else settings.zero
    scale_a = _blocks(given, "scale_a", left.shape, size)
    scale_b = _blocks(given, "scale_b", of_b, size)
    zeros = _blocks(given, "zero_point", of_b, size)
    extras = Extras(
        Quantised(scale_a),
        Quantised(scale_b, zeros, zero, bits),
        None if settings.factor is None else as_number(settings.factor),
        _bias(given, shape),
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
    has_zero = given.zero_point or settings.zero is not None
    if bits and not has_weights:
        need = f"a of float16, bfloat16 or float32, and b of {', '.join(map(str, weights))}"
        need = f"{need} for weights of {bits} bits"
    elif not (has_weights or are_alike):
        need = "floats of one dtype, two arrays of 8 bits, or floats with weights of 8 bits"
    elif has_zero and not (has_weights and b.dtype.is_integer):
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
        is_plain_float = a.dtype is b.dtype and a.dtype.is_float and not is_scaled
        if a.dtype.itemsize > 1 or is_plain_float:
            return a.dtype
        return dtypes.int32 if is_integer else dtypes.float32
    dtype, legal = read_dtype(settings.out_dtype), checks.FLOATS + checks.FLOAT8
    if dtype not in legal and not (is_integer and dtype is dtypes.int32):
        raise TileArgumentError(
            f"out_dtype must be a float, or int32 for integers with no scale or bias, not {dtype}"
        )
    return dtype


def _check_groups(given: Inputs, bits: int) -> tuple[int, ...]:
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
    return offs.shape if b.ndim == 2 else ()


def _bias(given: Inputs, shape: tuple[int, ...]) -> Blocks | None:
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


def _as_matrices(given: Inputs, label: str, x: Ref, whole: tuple[int, ...]) -> Ref:
    """Gives a scale or a zero point its two last axes, for an operand of the shape `whole`."""
    is_left = label == "scale_a"
    operand = given.a if is_left else given.b
    length = whole[-2] if is_left else whole[-1]
    problem = f"{given.name} cannot apply a {label} of {x.shape} to an operand of {operand.shape}"
    if x.ndim == 1:
        if x.size not in (1, length):
            hint = "a vector scales the rows of a, or the columns of b"
            raise TileArgumentError(problem, hint=hint)
        return x[:, None] if is_left else x[None]
    if x.ndim == 2 and given.offs and not is_left:  # As in torch, and as the bias.
        checks.broadcasts(given.name, label, x, (whole[0], length))
        return x[:, None]
    # Where axes are missing, a vector for each member of the batch could pass for blocks.
    pairs = zip(x.shape[::-1][:2], whole[::-1], strict=False)
    if x.ndim < operand.ndim and any(n not in (1, extent) for n, extent in pairs):
        spelt = f"{label}[..., None]" if is_left else f"{label}[..., None, :]"
        hint = (
            f"blocks need as many axes as their operand; for a vector in each member, pass {spelt}"
        )
        raise TileArgumentError(problem, hint=hint)
    return x


def _blocks(given: Inputs, label: str, whole: tuple[int, ...], size: int | None) -> Blocks | None:
    """For an operand of the shape `whole`."""
    if not (x := getattr(given, label)):
        return None
    view = _as_matrices(given, label, x, whole)
    view = view[(None,) * (len(whole) - view.ndim)]
    problem = (
        f"{given.name} cannot cut an operand of {whole} into blocks for a {label} of {x.shape}"
    )
    batches = zip(view.shape[:-2], whole, strict=False)
    if view.ndim > len(whole) or any(n not in (1, extent) for n, extent in batches):
        raise TileArgumentError(problem)
    sides = []
    for count, extent in zip(view.shape[-2:], whole[-2:], strict=True):
        fitting = _sides(count, extent, size)
        if len(fitting) != 1:
            options = " or ".join(map(str, sorted(fitting)))
            raise TileArgumentError(
                problem, hint=f"pass block_size: {options}" if fitting else None
            )
        sides.append(fitting.pop())
    return Blocks(view, tuple(sides))


def _sides(count: int, extent: int, size: int | None) -> set[int]:
    """The sides with which so many blocks could cover an axis. 0 stands for the whole of it."""
    if count == 1:
        return {0}
    if count == extent:
        return {1}
    guesses = {size} if size else {extent // (count or 1), cover(cdiv(extent, count or 1))}
    return {n for n in guesses if n and cdiv(extent, n) == count}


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
