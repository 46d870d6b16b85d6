"""Finds the packed word that a few bits were taken from, so that they can be used where they lie.

`(word >> 12) & 15` is the field of 4 bits that starts at bit 12 of `word`. Converting it needs
neither the shift nor the mask, and one `prmt` brings two such fields into the halves of a word.
"""

from dataclasses import dataclass, replace

from tilec.codegen.thread.code import INTEGER_BITS, Reg
from tilec.codegen.thread.integers import known_divisor, split_constant
from tilec.codegen.thread.packing import pack, unpack


@dataclass(frozen=True)
class Field:
    """So many bits from `start` of `word >> skipped`, with those in `flips` inverted."""

    word: Reg
    start: int
    width: int
    flips: int = 0
    skipped: Reg | None = None

    def settled(self) -> "Field":
        """With nothing left to skip at run time."""
        return replace(self, word=self.word >> self.skipped, skipped=None) if self.skipped else self

    def moved_down(self, count: int) -> "Field":
        return replace(self, word=self.word >> count, start=self.start - count)


def low_bits(x: Reg, width: int) -> Field:
    """Where the lowest bits of an integer came from. The word has 32 bits."""
    field = Field(x, 0, width)
    while field.skipped is None and (source := _source(field)):
        field = source
    if field.word.type != "i32":
        field = field.settled()
    if field.start + width > 32:
        field = field.moved_down(32 if field.start >= 32 else field.start)
    return replace(field, word=x.scope.emitter.resize(field.word, "i32", signed=False))


def _source(field: Field) -> Field | None:
    """The same bits, in the operand of the instruction that made their word."""
    x, start, ones = field.word, field.start, (1 << field.width) - 1
    if x.op == "element" and x.args[0].op == "bitcast" and x.args[0].args[0].type == "i32":
        return replace(field, word=x.args[0].args[0], start=start + INTEGER_BITS[x.type] * x.value)
    if x.op not in ("zext", "sext", "trunc", "and", "xor", "mul", "lshr", "ashr"):
        return None
    inner, last = replace(field, word=x.args[0]), x.args[-1]
    room = INTEGER_BITS[inner.word.type] - start - field.width
    if x.op in ("lshr", "ashr"):
        varying, fixed = split_constant(last)
        is_inside = last.high <= room and fixed >= 0 and (not varying or varying.low >= 0)
        is_inside &= not varying or varying.high + fixed <= room
        return replace(inner, start=start + fixed, skipped=varying) if is_inside else None
    if len(x.args) == 1:
        return inner if room >= 0 else None
    if not last.is_constant:
        return None
    if x.op == "mul":
        count = last.value.bit_length() - 1
        is_shift = last.value > 0 and last.value.bit_count() == 1
        return replace(inner, start=start - count) if is_shift and count <= start else None
    mask = (last.value >> start) & ones
    if x.op == "xor":
        return replace(inner, flips=field.flips ^ mask)
    return inner if mask == ones else None


def side_by_side(fields: list[Field], room: int, twice: bool = False) -> tuple[Reg, list[int]]:
    """A word with one field in each half, within the lowest `room` bits, and where each starts.

    With `twice`, each field's byte fills its half. No other bit of the word has a meaning.
    """
    f, placed = fields[0].word.scope.emitter, []
    for field in fields:
        if field.skipped and known_divisor(field.skipped) % 8:
            field = field.settled()
        fits = field.start % 8 + field.width <= room
        placed.append(field if fits else field.moved_down(field.start % 8))
    (low, high), starts = placed, [x.start % 8 for x in placed]
    in_place = low.word is high.word and (low.start // 8, high.start // 8) == (0, 2)
    if in_place and not (twice or low.skipped or high.skipped):
        return low.word, starts
    selector = f.i32(0)
    for half, x in enumerate(placed):  # The second word's bytes are numbered from 4.
        byte = (x.skipped >> 3 if x.skipped else f.i32(0)) + (x.start // 8 + 4 * half)
        selector += (byte * 0x11 + (0 if twice else 0x10)) << (8 * half)
    return _permute(low.word, high.word, selector), starts


def two_bytes(x: Reg, y: Reg) -> Reg:
    """As an i16. It costs nothing if they are the same half of a word already."""
    f, (low, high) = x.scope.emitter, (low_bits(z, 8).settled() for z in (x, y))
    if low.flips or high.flips or low.start % 8 or high.start % 8:
        return pack([x, y])[0]
    if low.word is high.word and (low.start, high.start) in ((0, 8), (16, 24)):
        return unpack([low.word], "i16", 2)[low.start // 16]
    selector = f.i32(low.start // 8 | (4 + high.start // 8) << 4)
    return f.resize(_permute(low.word, high.word, selector), "i16", signed=False)


def _permute(low: Reg, high: Reg, selector: Reg) -> Reg:
    return low.scope.emitter.compute("i32", "prmt.b32 $0, $1, $2, $3;", low, high, selector)


def masked_xor(x: Reg, mask: int, bits: int) -> Reg:
    """`(x & mask) ^ bits`. Left to itself, ptxas would take an instruction for each number."""
    f = x.scope.emitter
    return f.compute("i32", "lop3.b32 $0, $1, $2, $3, 0x6a;", x, f.i32(mask), f.i32(bits))
