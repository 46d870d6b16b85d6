"""Recognises a gather of the patches of a convolution, which TMA's im2col mode can copy.

The array is (images, *axes, channels). The tile has a row for each of some consecutive positions of
a filter, which goes along the last axis first, and from the end of one image on to the next:

    row = i * 128 + arange(128)[:, None]
    Q = (x.shape[1] - 1) // 2 + 1  # Positions along the axis, from its extent and the stride.
    gather(x, (row // Q, row % Q * 2 - 1 + tap % 3, channel))

What is added to a position must be the same for all rows, and have a small known range. Its least
value is the map's lower *corner*, and the rest is the instruction's *offset*.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilec.codegen.target import IM2COL_BITS, IM2COL_STRIDE
from tilec.ir import dtypes, ops
from tilec.ir.analysis.affine import REARRANGE
from tilec.ir.analysis.contiguity import source_bits
from tilec.ir.bits import bits_of, log2
from tilec.ir.core import Op, Value
from tilec.ir.types import TileType

MOST_STEPS = 256  # Back through one index. Values that are used twice would make that exponential.
Bits = tuple[int, ...]  # For each bit of the gathered tile: the bit of a value that it is, or 0.


@dataclass(frozen=True)
class Term:
    """Terms are equal if they are computed alike, whatever views lie between their ops."""

    kind: str  # "iota", "floordiv", "mod", "extent" or "other".
    parts: tuple[object, ...]
    is_uniform: bool
    value: Value = field(compare=False)


@dataclass(frozen=True)
class Linear:
    """A sum of multiples of terms, and a number."""

    terms: tuple[tuple[Term, int], ...] = ()  # With their factors.
    constant: int = 0

    def plus(self, other: Linear, factor: int = 1) -> Linear:
        factors = Counter(dict(self.terms))
        factors.update({term: factor * n for term, n in other.terms})
        terms = tuple((term, n) for term, n in factors.items() if n)
        return Linear(terms, self.constant + factor * other.constant)

    def split(self) -> tuple[Term | None, int, Linear]:
        """Its one term that differs within the tile, that term's factor, and all the rest."""
        varying = [pair for pair in self.terms if not pair[0].is_uniform]
        if len(varying) != 1:
            return None, 0, self
        return *varying[0], Linear(tuple(x for x in self.terms if x[0].is_uniform), self.constant)


@dataclass(frozen=True)
class Patches:
    rows: tuple[int, ...]  # The bits of the tile that count the rows, from the lowest.
    # For each axis between the first and the last, as `TensorMapRecipe` has them.
    windows: tuple[tuple[int, int, int], ...]
    offsets: tuple[Linear, ...]


def find_patches(op: Op) -> Patches | None:
    if op.kind is not ops.gather or len(op.rest) not in IM2COL_BITS:
        return None
    every = tuple(bits_of((1 << sum(map(log2, op.result.shape))) - 1))
    images, *positions = (_sum(x, every, iter(range(MOST_STEPS, 0, -1))) for x in op.rest[:-1])
    limit, windows, offsets = 1 << IM2COL_BITS[len(op.rest)], [], []
    outer, factor, _ = images.split()
    if factor != 1:
        return None
    # Each axis takes the remainder of the number whose quotient the axis before it has.
    for axis, position in enumerate(positions, 1):
        digit, stride, added = position.split()
        if not (outer and digit and (outer.kind, digit.kind) == ("floordiv", "mod")):
            return None
        number, count = digit.parts
        assert isinstance(number, Linear) and isinstance(count, Linear)
        extra, reach = _extra_positions(count, op["array"], axis, stride), _range(added)
        if outer.parts != digit.parts or extra is None or reach is None:
            return None
        lower, upper = reach[0], reach[0] + extra
        fits = all(-limit <= 2 * corner < limit for corner in (lower, upper))
        if not (fits and reach[1] - lower < limit and 0 < stride <= IM2COL_STRIDE):
            return None
        windows.append((lower, upper, stride))
        offsets.append(Linear(added.terms, added.constant - lower))
        outer, factor, start = number.split()
        if factor != 1 or (axis < len(positions) and start != Linear()):
            return None
    if not outer or outer.kind != "iota":
        return None
    # From a multiple of its size, the numbers of a tile's rows cannot wrap round.
    size = outer.value.shape[0]
    if any(n % size for n in (start.constant, *dict(start.terms).values())):
        return None
    rows = tuple(every[outer.parts.index(bit)] for bit in bits_of(size - 1))
    return Patches(rows, tuple(windows), tuple(offsets))


def _sum(x: Value, bits: Bits, steps: Iterator[int]) -> Linear:
    op, zero = x.producer, Linear()
    term = Term("other", (x, bits), not any(bits), x)
    if op and isinstance(x.type, TileType) and x.dtype is dtypes.int32 and next(steps, 0):
        kind = op.kind.base
        if x.constant is not None:
            return Linear((), int(x.constant))
        if kind in REARRANGE:
            sources = source_bits(op)
            return _sum(op["x"], tuple(bit and sources[log2(bit)] for bit in bits), steps)
        if kind in (ops.add, ops.sub, ops.mul, ops.shl, ops.floordiv, ops.mod):
            a, b = (_sum(y, bits, steps) for y in op.operands)
            if kind in (ops.add, ops.sub):
                return a.plus(b, 1 if kind is ops.add else -1)
            if kind is ops.mul and not (a.terms and b.terms):
                return zero.plus(a, b.constant) if a.terms else zero.plus(b, a.constant)
            if kind is ops.shl and not b.terms and b.constant in range(31):
                return zero.plus(a, 1 << b.constant)
            if kind in (ops.floordiv, ops.mod):
                is_uniform = all(inner.is_uniform for inner, _ in a.terms + b.terms)
                term = Term(kind.name, (a, b), is_uniform, x)
        elif kind is ops.iota and any(bits):
            term = Term("iota", bits, False, x)
        elif kind is ops.extent:
            term = Term("extent", (op["array"], op.attrs["axis"]), True, x)
    return Linear(((term, 1),))


def _extra_positions(count: Linear, array: Value, axis: int, stride: int) -> int | None:
    """The e for which `count` is `(extent + e - 1) // stride + 1`."""
    if len(count.terms) != 1:
        return None
    ((term, factor),) = count.terms
    if factor == 1 and stride == 1 and (term.kind, term.parts) == ("extent", (array, axis)):
        return count.constant
    if factor == 1 and term.kind == "floordiv" and term.parts[1] == Linear((), stride):
        assert isinstance(term.parts[0], Linear)
        added = _extra_positions(term.parts[0], array, axis, 1)
        return None if added is None else added + (count.constant - 1) * stride + 1
    return None


def _range(x: Linear) -> tuple[int, int] | None:
    """The least and the greatest value, if remainders by constants bound it."""
    low = high = x.constant
    for term, factor in x.terms:
        if term.kind not in ("floordiv", "mod"):
            return None
        number, divisor = term.parts
        assert isinstance(number, Linear) and isinstance(divisor, Linear)
        if divisor.terms or divisor.constant < 1:
            return None
        if term.kind == "mod":
            ends = 0, divisor.constant - 1
        elif inner := _range(number):
            ends = inner[0] // divisor.constant, inner[1] // divisor.constant
        else:
            return None
        low, high = low + min(n * factor for n in ends), high + max(n * factor for n in ends)
    return (low, high) if low >= dtypes.int32.limits[0] and high <= dtypes.int32.limits[1] else None
