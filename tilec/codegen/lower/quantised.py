"""Exact conversions of small integers, and of floats of 8 bits or fewer, by their bit patterns.

The float16 1024 is 0x6400, and its last bit is worth 1. So `0x6400 | n` is 1024 + n, and one
subtraction gives n, less its zero point. Two at a time, that is a `prmt`, a `lop3` and a `sub`,
where `cvt` would run at a quarter of the rate, after a shift and a mask for each.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilec.codegen.target import UsedFeatures
from tilec.codegen.thread.code import LIMITS, Reg
from tilec.codegen.thread.fields import Field, low_bits, masked_xor, side_by_side
from tilec.codegen.thread.integers import split_constant
from tilec.codegen.thread.packing import elements_of, unpack, vector

# The bits of the mantissa, and the exponent's bias.
LAYOUTS = {"half": (10, 15), "bfloat": (7, 127), "float": (23, 127)}
NEEDS = {"half": "packed float16", "bfloat": "packed bfloat16", "float": "packed conversion"}


@dataclass(frozen=True)
class _Sum:
    """An integer as `field + offset - minus`, with the field read as unsigned."""

    field: Field
    offset: int
    minus: Reg | None


def _holds(type: str, *bounds: int) -> bool:
    return LIMITS[type][0] <= min(bounds) and max(bounds) <= LIMITS[type][1]


def _plain(x: Reg) -> Reg:
    """`x`, without the changes of width that keep its value."""
    while x.op in ("sext", "zext", "trunc"):
        inner = x.args[0]
        if (x.op == "zext" and inner.low < 0) or not _holds(x.type, inner.low, inner.high):
            break
        x = inner
    return x


def _as_sum(x: Reg, may_subtract: bool) -> _Sum | None:
    f, x, minus = x.scope.emitter, _plain(x), None
    base, offset = split_constant(x)
    if base is None or not _holds(x.type, base.low + offset, base.high + offset):
        base, offset = x, 0
    if may_subtract and base.op == "sub" and not base.args[0].is_constant:
        a, b = base.args
        if _holds(x.type, a.low - b.high, a.high - b.low) and is_small(b):
            base, minus = a, f.resize(b, "i32", signed=True)
    if not is_small(base):
        return None
    if base.low >= 0:
        return _Sum(low_bits(base, max(base.high.bit_length(), 1)), offset, minus)
    sign = 1 << max(base.high, ~base.low).bit_length()  # To flip it adds as much.
    field = low_bits(base, sign.bit_length())
    return _Sum(replace(field, flips=field.flips ^ sign), offset - sign, minus)


def is_small(x: Reg, mantissa: int = 23) -> bool:
    """Whether a float with so long a mantissa holds every value of a signed integer."""
    return max(-x.low, x.high) <= 2 << mantissa


def from_integers(features: UsedFeatures, xs: list[Reg], type: str) -> list[Reg] | None:
    """One or two signed integers as floats of `type`, or None where `cvt` is the better way."""
    mantissa = LAYOUTS[type][0]
    if not features.has(NEEDS[type]) or not all(is_small(x, mantissa) for x in xs):
        return None
    if type == "float":
        singles = [_biased(features, [x], type, only_packed=True) for x in xs]
        found = [x[0] for x in singles if x] if all(singles) else None
    else:
        found = _biased(features, [xs[0], xs[-1]], type) or _signed_bytes(xs, type)
    if found:
        xs[0].scope.emitter.integers.update(zip(found, xs, strict=False))
    return found and found[: len(xs)]


def _biased(
    features: UsedFeatures, xs: list[Reg], type: str, only_packed: bool = False
) -> list[Reg] | None:
    f, (mantissa, bias) = xs[0].scope.emitter, LAYOUTS[type]
    for may_subtract in (True, False):
        found = (_as_sum(x, may_subtract) for x in xs)
        sums = [x for x in found if x and x.field.width <= mantissa]
        if len(sums) < len(xs):
            continue
        if only_packed and sums[0].field.word is split_constant(xs[0])[0]:
            return None
        word, starts = _in_mantissas([x.field for x in sums], mantissa)
        mask = bits = 0
        excess = []
        for half, (x, start) in enumerate(zip(sums, starts, strict=True)):
            power = mantissa - start  # With this exponent, the field's last bit is worth 1.
            mask |= ((1 << x.field.width) - 1) << start << (16 * half)
            bits |= ((bias + power) << mantissa | x.field.flips << start) << (16 * half)
            excess.append((x.minus or f.i32(0)) + ((1 << power) - x.offset))
        if subtrahend := _exactly(features, excess, type):
            raw = unpack([masked_xor(word, mask, bits)], type, len(xs))
            return _arithmetic("fsub", raw, subtrahend)
    return None


def _in_mantissas(fields: list[Field], mantissa: int) -> tuple[Reg, list[int]]:
    if len(fields) == 2:
        return side_by_side(fields, mantissa)
    field = fields[0].settled()
    if field.start + field.width > mantissa:
        field = field.moved_down(16 if field.start >= 16 else field.start)
    return field.word, [field.start]


def _exactly(features: UsedFeatures, xs: list[Reg], type: str) -> list[Reg] | None:
    """Zero points. Many elements share each, and the builder converts it once."""
    if not all(is_small(x, LAYOUTS[type][0]) for x in xs):
        return None
    if all(x.is_constant for x in xs):
        return [x.scope.emitter.const(type, float(x.value)) for x in xs]
    return _biased(features, xs, type)


def _arithmetic(name: str, xs: list[Reg], ys: list[Reg]) -> list[Reg]:
    x, y = (xs[0], ys[0]) if len(xs) == 1 else (vector(xs), vector(ys))
    result = x.scope.emitter.pure(x.type, name, f"{name} {x.type} {{}}, {{}}", x, y)
    return [result] if len(xs) == 1 else elements_of(result)


def _signed_bytes(xs: list[Reg], type: str) -> list[Reg] | None:
    """bfloat16 has room for seven bits. The eighth, in an exponent, is 128 or 256 to subtract."""
    if type != "bfloat" or not all(_holds("i8", x.low, x.high) for x in xs):
        return None
    fields = [low_bits(x, 8) for x in (xs[0], xs[-1])]
    word, flips = side_by_side(fields, 8)[0], fields[0].flips | fields[1].flips << 16
    parts = (masked_xor(word, m, 0x43004300 | (flips & m)) for m in (0x007F007F, 0x00800080))
    return _arithmetic("fsub", *(unpack([x], type, 2) for x in parts))


def shifted_integers(features: UsedFeatures, name: str, *rows: Sequence[Reg]) -> list[Reg] | None:
    """`x + y` or `x - y` for each row, if x was an integer, and y is a zero point.

    The conversion of x has a subtraction already, which takes this one in.
    """
    f, type, found = rows[0][0].scope.emitter, rows[0][0].type, []
    for x, y in rows:
        if (a := integer_of(x)) is None:
            return None
        is_whole = y.is_constant and abs(y.value) < 2**24 and y.value == int(y.value)
        b = f.i32(int(y.value)) if is_whole else integer_of(y)
        if b is None or (name == "add" and not is_whole):
            return None
        found.append(a + b if name == "add" else a - b)
    return from_integers(features, found, type)


def integer_of(x: Reg) -> Reg | None:
    """The int32 that a float was converted from, exactly."""
    f = x.scope.emitter
    found = f.integers.get(x)
    return f.resize(found, "i32", signed=True) if found and found.scope.is_open else None


def from_narrow_floats(xs: list[Reg], exponent: int, mantissa: int, type: str) -> list[Reg]:
    """e4m3, e2m1 or, only to float16, e5m2. The bits move into place, and a product rebiases."""
    f, (room, bias), both = xs[0].scope.emitter, LAYOUTS[type], 0x10001
    bits, count = exponent + mantissa, room - mantissa
    fields = [low_bits(x, bits + 1) for x in (xs[0], xs[-1])]
    if any(x.flips for x in fields):
        fields = [Field(f.resize(x, "i32", signed=False), 0, bits + 1) for x in (xs[0], xs[-1])]
    word, _ = side_by_side(fields, bits + 1, twice=bits == 7)
    if exponent == 5:  # It is the upper byte of a float16.
        return unpack([word & (0xFF00 * both)], type, 2)[: len(xs)]
    magnitude = (word & (((1 << bits) - 1) * both)) << count
    if bits == 7:  # Only NaN, which is all ones, carries out. That fills the exponent.
        carry = 1 << (bits + count)
        magnitude += ((magnitude + (both << count)) & (carry * both)) * (0x8000 // carry - 1)
        joined = magnitude | (word & (0x8000 * both))
    else:
        joined = magnitude + ((word & (both << bits)) << (15 - bits))
    scale = [f.const(type, 2.0 ** (bias + 1 - (1 << (exponent - 1))))] * 2
    return _arithmetic("fmul", unpack([joined], type, 2), scale)[: len(xs)]
