"""Integer arithmetic and bit manipulation. Functions take and return unsigned bits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilec.sim.instructions.decoding import (
    LOGIC,
    REDUCTIONS,
    Form,
    Instruction,
    Modifiers,
    apply,
    elementwise,
    form,
    rule,
)
from tilec.sim.instructions.floating import extremum_of_three, float_arithmetic
from tilec.sim.machine.batch import Step
from tilec.sim.ptx.floats import FORMATS
from tilec.sim.ptx.types import BITS, UNSIGNED, integer_dtype

Bits = Any
NUMBERS = ("u16", "u32", "u64", "s16", "s32", "s64")
UNTYPED = ("b16", "b32", "b64")


def typed(function: Callable[..., Bits], type_name: str) -> Callable[..., Bits]:
    """Let `function` see signed operands if the type is signed."""
    if type_name[0] != "s":
        return function
    signed, unsigned = integer_dtype(type_name), UNSIGNED[BITS[type_name]]
    return lambda *operands: function(*[x.view(signed) for x in operands]).view(unsigned)


@rule("add", "sub", "mul", "mad", "div", "abs", "neg", "min", "max")
def arithmetic(ins: Instruction) -> Step:
    if not FORMATS.keys().isdisjoint(ins.left):
        three = ins.name in ("min", "max") and len(ins.texts) == 4
        return elementwise(ins, extremum_of_three if three else float_arithmetic)
    if "cc" in ins.left:
        return with_carry(ins)
    return elementwise(ins, multiply if ins.name in ("mul", "mad") else plain_arithmetic)


def _divide(a: Bits, b: Bits) -> Bits:
    """Toward zero. The quotient by zero is unspecified, and the hardware gives all ones."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


@form("rem")
def plain_arithmetic(m: Modifiers) -> Form:
    if m.name in ("add", "min", "max") and (pair := m.take("s16x2", "u16x2")):
        function, half = REDUCTIONS[m.name], (integer_dtype(pair[:3]), 2)

        def on_pairs(a: Bits, b: Bits) -> Bits:
            return function(a.view(half), b.view(half)).ravel().view(np.uint32)

        return Form(on_pairs, "b32", ["b32"] * 2)
    t = m.need(*NUMBERS)
    if m.name in ("abs", "neg"):
        return Form(typed(np.abs, t) if m.name == "abs" else np.negative, t, [t])
    if m.name in ("add", "sub"):
        wrap = np.add if m.name == "add" else np.subtract
        if t == "s32" and m.flag("sat"):
            return Form(typed(lambda a, b: saturate(wrap(a, b, dtype=np.int64)), t), t, [t, t])
        return Form(wrap, t, [t, t])
    chosen = {**REDUCTIONS, "div": _divide, "rem": np.fmod}[m.name]
    if m.name in ("min", "max") and t == "s32" and m.flag("relu"):
        return Form(typed(lambda a, b: np.maximum(chosen(a, b), 0), t), t, [t, t])
    return Form(typed(chosen, t), t, [t, t])


def saturate(wide: Bits) -> Bits:
    return np.clip(wide, -(2**31), 2**31 - 1).astype(np.int32)


def _product(half: str, t: str) -> Callable[[Bits, Bits], Bits]:
    bits = BITS[t]
    if half == "lo":
        return np.multiply
    if bits == 64:
        return lambda a, b: _high_product_64(a, b, signed=t[0] == "s")
    narrow, wide = integer_dtype(t), integer_dtype(f"{t[0]}{2 * bits}")

    def whole(a: Bits, b: Bits) -> Bits:
        return np.multiply(a.view(narrow), b.view(narrow), dtype=wide).view(UNSIGNED[2 * bits])

    return whole if half == "wide" else lambda a, b: (whole(a, b) >> bits).astype(UNSIGNED[bits])


def _high_product_64(a: Bits, b: Bits, signed: bool) -> Bits:
    low = 2**32 - 1
    middle = (a >> 32) * (b & low) + (((a & low) * (b & low)) >> 32)
    high = (a >> 32) * (b >> 32) + (middle >> 32) + (((middle & low) + (a & low) * (b >> 32)) >> 32)
    return high - (a >> 63) * b - (b >> 63) * a if signed else high


def multiply(m: Modifiers) -> Form:
    half, t = m.need("lo", "hi", "wide"), m.need(*NUMBERS)
    if half == "wide" and BITS[t] == 64:
        raise m.unknown()
    product, result = _product(half, t), f"b{2 * BITS[t]}" if half == "wide" else t
    if m.name == "mul":
        return Form(product, result, [t, t])
    return Form(lambda a, b, c: product(a, b) + c, result, [t, t, result])


@form("mul24", "mad24")
def multiply_24(m: Modifiers) -> Form:
    shift, t = 16 if m.need("lo", "hi") == "hi" else 0, m.need("u32", "s32")

    def function(a: Bits, b: Bits, c: Bits = 0) -> Bits:
        product = np.multiply((a << 8) >> 8, (b << 8) >> 8, dtype=np.int64)
        return (product >> shift).astype(a.dtype) + c

    return Form(typed(function, t), t, [t] * (2 if m.name == "mul24" else 3))


@rule("addc", "subc", "madc")
def with_carry(ins: Instruction) -> Step:
    name, t = ins.name[:3], ins.need("u32", "s32", "u64", "s64")
    product = _product(ins.need("lo", "hi"), t) if name == "mad" else None
    target, *texts = ins.operands(4 if product else 3)
    flag = ins.file.hidden("carry", 1)
    carry_in = flag if ins.name.endswith("c") else ins.file.constant(0, 1)
    carry_out = flag if ins.flag("cc") else ins.file.hidden("sink", 1)
    if carry_in == flag:
        ins.reads.append(flag)
    if carry_out == flag:
        ins.writes.append(flag)

    def function(carry: Bits, *operands: Bits) -> tuple[Bits, Bits]:
        a, b = product(*operands[:2]) if product else operands[0], operands[-1]
        if name == "sub":
            return a - b - carry, (a < b) | ((a == b) & carry)
        total = a + b + carry
        return total, (total < a) | ((total == a) & carry)

    sources = [carry_in, *(ins.source(text, t) for text in texts)]
    return apply(function, [ins.target(target, t), carry_out], sources)


@form("sad")
def absolute_difference(m: Modifiers) -> Form:
    t = m.need(*NUMBERS)
    return Form(typed(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, t), t, [t] * 3)


@form("dp4a", "dp2a")
def dot_product(m: Modifiers) -> Form:
    """Of four bytes with four, or of two halves with the low or the high two bytes."""
    count = int(m.name[2])
    start = 2 if count == 2 and m.need("lo", "hi") == "hi" else 0
    first, second = ((integer_dtype(f"{m.need('u32', 's32')[0]}{32 // n}"), n) for n in (count, 4))

    def function(a: Bits, b: Bits, c: Bits) -> Bits:
        factors = b.view(second)[:, start : start + count]
        products = np.multiply(a.view(first), factors, dtype=np.int32)
        return products.sum(1).astype(np.uint32) + c

    return Form(function, "b32", ["b32"] * 3)


@form("and", "or", "xor", "not", "cnot")
def logic(m: Modifiers) -> Form:
    t = m.need("pred", *UNTYPED)
    if m.name.endswith("not"):
        return Form(np.invert if m.name == "not" else lambda a: (a == 0).astype(a.dtype), t, [t])
    return Form(LOGIC[m.name], t, [t, t])


@form("lop3")
def truth_table(m: Modifiers) -> Form:
    def function(a: Bits, b: Bits, c: Bits, table: Bits) -> Bits:
        result = a & b & c & 0
        for row in range(8):
            if (table[0] >> row) & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return Form(function, m.need("b32"), ["b32"] * 4)


@form("shl", "shr")
def shift(m: Modifiers) -> Form:
    """PTX clamps the amount to the width, and NumPy's shifts give the same result."""
    t = m.need(*UNTYPED, *NUMBERS)
    function = np.left_shift if m.name == "shl" else np.right_shift
    if BITS[t] >= 32 and t[0] != "s":
        return Form(function, t, [t, "u32"])
    signed, unsigned = integer_dtype(t), UNSIGNED[BITS[t]]

    def clamped(a: Bits, amount: Bits) -> Bits:
        return function(a.view(signed), np.minimum(amount, 64).astype(signed)).view(unsigned)

    return Form(clamped, t, [t, "u32"])


@form("shf")
def funnel_shift(m: Modifiers) -> Form:
    left, clamp = m.need("l", "r") == "l", m.need("clamp", "wrap") == "clamp"

    def function(low: Bits, high: Bits, amount: Bits) -> Bits:
        n = np.minimum(amount, 32) if clamp else amount & 31
        return (high << n) | (low >> (32 - n)) if left else (high << (32 - n)) | (low >> n)

    return Form(function, m.need("b32"), ["b32"] * 3)


def _low_bits(count: Bits, dtype: Any) -> Bits:
    return ~(~np.zeros(1, dtype) << count)


@form("bfe")
def extract_field(m: Modifiers) -> Form:
    t = m.need("u32", "u64", "s32", "s64")

    def function(a: Bits, start: Bits, length: Bits) -> Bits:
        start, length = start & 255, length & 255
        field = (a >> start) & _low_bits(length, a.dtype)
        if t[0] == "u":
            return field
        top = np.minimum(start + length - 1, BITS[t] - 1)
        sign = ((a >> top) & 1) * (length > 0)
        kept = np.where(start > top, 0, top + 1 - start)
        return field | (-sign & ~_low_bits(kept, a.dtype))

    return Form(function, t, [t, "u32", "u32"])


@form("bfi")
def insert_field(m: Modifiers) -> Form:
    t = m.need("b32", "b64")

    def function(field: Bits, base: Bits, start: Bits, length: Bits) -> Bits:
        mask = _low_bits(length & 255, base.dtype) << (start & 255)
        return (base & ~mask) | ((field << (start & 255)) & mask)

    return Form(function, t, [t, t, "u32", "u32"])


@form("bmsk", "szext")
def mask_or_extend(m: Modifiers) -> Form:
    clamp = m.need("clamp", "wrap") == "clamp"
    t = m.need("b32") if m.name == "bmsk" else m.need("u32", "s32")

    def limit(n: Bits) -> Bits:
        return np.minimum(n, 32) if clamp else n & 31

    def extend(a: Bits, width: Bits) -> Bits:
        spare = (32 - limit(width)).view(integer_dtype(t))
        return ((a.view(spare.dtype) << spare) >> spare).view(np.uint32)

    if m.name == "szext":
        return Form(extend, t, [t, "u32"])
    return Form(lambda start, width: _low_bits(limit(width), np.uint32) << limit(start), t, [t, t])


@form("prmt")
def permute_bytes(m: Modifiers) -> Form:
    def function(low: Bits, high: Bits, selector: Bits) -> Bits:
        both = low | (high.astype(np.uint64) << 32)
        choice = selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
        picked = (both[:, None] >> ((choice & 7) * 8)).astype(np.uint8)
        if (selector & 0x8888).any():  # a choice's top bit asks for the byte's sign
            picked = np.where(choice & 8, -(picked >> 7), picked)
        return picked.view(np.uint32).ravel()

    return Form(function, m.need("b32"), ["b32"] * 3)


def _bit_length(a: Bits) -> Bits:
    for step in (1, 2, 4, 8, 16, 32):
        a = a | (a >> step)
    return np.bitwise_count(a).astype(np.uint32)


_REVERSED_BYTES = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little"))


@form("popc", "clz", "brev")
def whole_word(m: Modifiers) -> Form:
    t = m.need("b32", "b64")
    if m.name == "brev":
        return Form(lambda a: _REVERSED_BYTES[a.byteswap().view(np.uint8)].view(a.dtype), t, [t])
    if m.name == "clz":
        return Form(lambda a: BITS[t] - _bit_length(a), "u32", [t])
    return Form(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", [t])


@form("bfind")
def find_top_bit(m: Modifiers) -> Form:
    as_shift, t = m.flag("shiftamt"), m.need("u32", "u64", "s32", "s64")

    def function(a: Bits) -> Bits:
        length = _bit_length(np.where(a.view(integer_dtype(t)) < 0, ~a, a))
        return np.where(length > 0, BITS[t] - length, length - 1) if as_shift else length - 1

    return Form(function, "u32", [t])
