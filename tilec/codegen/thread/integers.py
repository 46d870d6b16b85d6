"""Integer arithmetic for a thread's program, with folding and ranges.

Constants are kept outermost: `(a + 1) + (b + 2)` becomes `(a + b) + 3`. So the elements that a
thread holds share one sum, and their offsets end up as immediates of the accesses.
"""

import math
import operator
from collections.abc import Iterable
from itertools import groupby

from tilec.codegen.thread.code import INTEGER_BITS, LIMITS, Barrier, Reg, Scope
from tilec.codegen.thread.function import Function

ORDERS = {"lt": operator.lt, "le": operator.le}
# LLVM takes more than linear time over a chain of integer operations, so a copy cuts long ones.
LONGEST_CHAIN = 16
BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def split_constant(x: Reg) -> tuple[Reg | None, int]:
    """`x` as a register, if any, plus a number."""
    if x.is_constant:
        return None, x.value
    if x.op == "add" and x.args[1].is_constant:
        return x.args[0], x.args[1].value
    return x, 0


def known_divisor(x: Reg, reach: int = 6) -> int:
    """A power of two that divides `x`, from the few instructions that made it."""
    if x.is_constant:
        return math.gcd(x.value, 2**16)
    if x.op not in ("add", "sub", "or", "xor", "and", "mul") or not reach:
        return 1
    divisors = [known_divisor(y, reach - 1) for y in x.args]
    return (
        math.prod(divisors) if x.op == "mul" else max(divisors) if x.op == "and" else min(divisors)
    )


def _like_terms(x: Reg, y: Reg) -> Reg | None:
    """`x + y` as one product, if both are multiples of one register."""
    (a, m), (b, n) = (
        (z.args[0], z.args[1].value) if z.op == "mul" and z.args[1].is_constant else (z, 1)
        for z in (x, y)
    )
    return a * (m + n) if a is b else None


def _depth(x: Reg) -> int:
    return x.scope.depth


def within(x: Reg, *bounds: int) -> Reg:
    """Record that `x` lies between the least and the greatest bound, unless they wrap.

    Registers are shared, so that must hold wherever `x` exists, and not just under some condition.
    """
    low, high = min(bounds), max(bounds)
    least, greatest = LIMITS[x.type]
    if least <= low and high <= greatest and not x.is_constant:
        x.low, x.high = max(x.low, low), min(x.high, high)
    return x


class Emitter(Function):
    def __init__(self, threads: int) -> None:
        super().__init__(Scope(self, Barrier(threads)))
        self._chains: dict[Reg, int] = {}  # How many operations in a row lead to each result.
        self.integers: dict[Reg, Reg] = {}  # For a float, the integer that it is known to equal.
        self.first_elements: dict[Reg, int] = {}  # Of an `iota`, with the bits that each may have.

    def i32(self, value: int) -> Reg:
        return self.const("i32", value)

    @property
    def true(self) -> Reg:
        return self.const("i1", 1)

    def like(self, x: Reg, y: Reg | int) -> Reg:
        """`y`, which must have the type of `x` or be a number."""
        if not isinstance(y, Reg):
            return self.const(x.type, y)
        assert x.type == y.type, (x, y)
        return y

    def _binary(self, op: str, x: Reg, y: Reg) -> Reg:
        result = self.pure(x.type, op, f"{op} {x.type} {{}}, {{}}", x, y)
        self._chains[result] = length = 1 + max(self._chains.get(z, 0) for z in (x, y))
        if length < LONGEST_CHAIN or x.type not in ("i16", "i32", "i64") or y.is_constant:
            return result
        return self.compute(x.type, f"mov.b{x.type[1:]} $0, $1;", result)

    def _offset(self, x: Reg | None, offset: int, type: str) -> Reg:
        constant = self.const(type, offset)
        if x is None:
            return constant
        if constant.value == 0:
            return x
        total = self._binary("add", x, constant)
        return within(total, x.low + constant.value, x.high + constant.value)

    def add(self, x: Reg, other: Reg | int) -> Reg:
        y = self.like(x, other)
        (a, m), (b, n) = split_constant(x), split_constant(y)
        if a is not None and b is not None and (multiple := _like_terms(a, b)):
            return multiple + (m + n)
        if a is not None and b is not None:
            a = within(self._binary("add", a, b), a.low + b.low, a.high + b.high)
        return within(self._offset(a or b, m + n, x.type), x.low + y.low, x.high + y.high)

    def sub(self, x: Reg, other: Reg | int) -> Reg:
        y = self.like(x, other)
        (a, m), (b, n) = split_constant(x), split_constant(y)
        if a is b:
            a = None
        elif b is not None:
            a = a or self.const(x.type, 0)
            a = within(self._binary("sub", a, b), a.low - b.high, a.high - b.low)
        return within(self._offset(a, m - n, x.type), x.low - y.high, x.high - y.low)

    def mul(self, x: Reg, other: Reg | int) -> Reg:
        y = self.like(x, other)
        if x.is_constant:
            x, y = y, x
        base, offset = split_constant(x)
        if y.is_constant and (base is None or offset):
            product = self._offset(base and base * y, offset * y.value, x.type)
        elif y.is_constant and y.value in (0, 1):
            return x if y.value else y
        else:
            product = self._binary("mul", x, y)
        return within(product, *(a * b for a in (x.low, x.high) for b in (y.low, y.high)))

    def total(self, terms: Iterable[Reg], type: str = "i32") -> Reg:
        """Add the terms level by level, so that the invariant part leaves the loop."""
        zero = self.const(type, 0)
        levels = groupby(sorted(terms, key=_depth), key=_depth)
        return sum((sum(level, zero) for _, level in levels), zero)

    def rejoin(self, terms: list[Reg]) -> Reg:
        """A sum just as it is grouped, with no constant drawn out of its terms."""
        return terms[0] if len(terms) == 1 else self._binary("add", *terms)

    def bitwise(self, op: str, x: Reg, other: Reg | int) -> Reg:
        y = self.like(x, other)
        if x.is_constant:
            x, y = y, x
        if x.is_constant:
            return self.const(x.type, BITWISE[op](x.value, y.value))
        ones = self.const(x.type, -1)
        if y.is_constant and (y.value == 0 or (y is ones and op != "xor")):
            return y if (y.value == 0) == (op == "and") and op != "xor" else x
        if x is y and op != "xor":
            return x
        result = self._binary(op, x, y)
        if op == "and" and (highs := [z.high for z in (x, y) if z.low >= 0]):
            return within(result, 0, min(highs))
        if min(x.low, y.low) >= 0:
            return within(result, 0, (1 << max(x.high, y.high).bit_length()) - 1)
        return result

    def all_of(self, conditions: Iterable[Reg]) -> Reg:
        result = self.true
        for condition in sorted(dict.fromkeys(conditions), key=_depth):
            result = result & condition
        return result

    def shift(self, op: str, x: Reg, other: Reg | int) -> Reg:
        """`op` is "shl", "lshr" or "ashr". A count outside the width shifts every bit out."""
        count, bits = self.like(x, other), INTEGER_BITS[x.type]
        fits = 0 <= count.low <= count.high < bits
        if not count.is_constant:
            return self._binary(op, x, count) if fits else self._shift_by_any(op, x, count)
        if not fits and op != "ashr":
            return self.like(x, 0)
        n: int = count.value if fits else bits - 1
        if op == "shl" or n == 0:
            return x * (1 << n)
        low, high = (x.low, x.high) if op == "ashr" else self._unsigned_range(x)
        if low >> n == high >> n:
            return self.const(x.type, low >> n)
        return within(self._binary(op, x, self.like(x, n)), low >> n, high >> n)

    def _shift_by_any(self, op: str, x: Reg, count: Reg) -> Reg:
        """PTX clamps a count to the width by itself, whereas to LLVM it would be poison."""
        type = "i64" if x.type == "i64" else "i32"
        if count.type == "i64":  # PTX takes a count of 32 bits.
            count = self.extreme("umin", count, 64)
        name = {"shl": "shl.b", "lshr": "shr.u", "ashr": "shr.s"}[op] + type[1:]
        wide = self.resize(x, type, signed=op == "ashr")
        moved = self.compute(
            type, f"{name} $0, $1, $2;", wide, self.resize(count, "i32", signed=False)
        )
        return self.resize(moved, x.type, signed=False)

    def _unsigned_range(self, x: Reg) -> tuple[int, int]:
        span = 1 << INTEGER_BITS[x.type]
        return (x.low % span, x.high % span) if x.low >= 0 or x.high < 0 else (0, span - 1)

    def compare(self, op: str, x: Reg, other: Reg | int) -> Reg:
        """`op` is "eq", "ne", "slt", "sle", "ult" or "ule"."""
        y = self.like(x, other)
        if op[0] == "u":
            (a, b), (c, d) = self._unsigned_range(x), self._unsigned_range(y)
        else:
            a, b, c, d = x.low, x.high, y.low, y.high
        if order := ORDERS.get(op[1:]):
            if order(b, c) or not order(a, d):
                return self.const("i1", order(b, c))
        elif b < c or d < a or a == b == c == d or x is y:
            return self.const("i1", (a == c) == (op == "eq") if x is not y else op == "eq")
        base, offset = split_constant(x)
        positive = base is not None and min(base.low, x.low, y.low) >= 0
        if order and base and offset > 0 and positive and not y.is_constant:
            # A thread's elements then share one difference, and each compares it with a number.
            return self.compare("s" + op[1:], self.like(x, offset), y - base)
        return self.pure("i1", "icmp", f"icmp {op} {x.type} {{}}, {{}}", x, y)

    def select(self, condition: Reg, x: Reg, other: Reg | int) -> Reg:
        y = self.like(x, other)
        if condition.is_constant or x is y:
            return x if condition.value or x is y else y
        text = f"select i1 {{}}, {x.type} {{}}, {x.type} {{}}"
        chosen = self.pure(x.type, "select", text, condition, x, y)
        return within(chosen, x.low, x.high, y.low, y.high) if x.type in LIMITS else chosen

    def extreme(self, op: str, x: Reg, other: Reg | int) -> Reg:
        """`op` is "smin", "smax", "umin" or "umax"."""
        y, pick = self.like(x, other), min if op[1:] == "min" else max
        for a, b in ((x, y), (y, x)):
            if self.compare(op[0] + "le", a, b) is self.true:
                return a if pick is min else b
        result = self.call(x.type, f"llvm.{op}.{x.type}", x, y)
        if op[0] == "s" or min(x.low, y.low) >= 0:
            return within(result, pick(x.low, y.low), pick(x.high, y.high))
        return within(result, 0, y.high) if op == "umin" and y.low >= 0 else result

    def resize(self, x: Reg, type: str, *, signed: bool) -> Reg:
        if x.type == type:
            return x
        low, high = (x.low, x.high) if signed or x.type == "i1" else self._unsigned_range(x)
        if x.is_constant:
            return self.const(type, low)
        if x.op in ("sext", "zext") and x.args[0].type == type:
            return x.args[0]
        whole = x.args[0] if x.op == "trunc" and not signed else x
        if whole.type == type and 0 <= whole.low <= whole.high < 1 << INTEGER_BITS[x.type]:
            return whole
        narrows = INTEGER_BITS[type] < INTEGER_BITS[x.type]
        op = "trunc" if narrows else "sext" if signed and x.type != "i1" else "zext"
        return within(self.pure(type, op, f"{op} {x.type} {{}} to {type}", x), low, high)

    def divide(self, x: Reg, other: Reg | int, *, signed: bool) -> tuple[Reg, Reg]:
        """The quotient rounded down, and the remainder with the divisor's sign; by 0, zeros."""
        y = self.like(x, other)
        if y.is_constant and y.value == 0:
            return y, y
        if y.is_constant and y.value > 0 and y.value.bit_count() == 1:
            count = y.value.bit_length() - 1
            return self.shift("ashr" if signed else "lshr", x, count), x & (y.value - 1)
        if x.is_constant and y.is_constant and (signed or min(x.value, y.value) >= 0):
            return self.like(x, x.value // y.value), self.like(x, x.value % y.value)
        if y.low <= 0 <= y.high:  # Divide 0 by 1 instead.
            nonzero = self.compare("ne", y, 0)
            x = self.select(nonzero, x, 0)
            y = self.extreme("umax", y, 1)
        if not signed or min(x.low, y.low) >= 0:
            quotient = self._binary("udiv", x, y)
            remainder = self._binary("sub", x, self._binary("mul", quotient, y))
            if y.low > 0:
                within(quotient, 0, self._unsigned_range(x)[1] // y.low)
                within(remainder, 0, y.high - 1)
            return quotient, remainder
        quotient = self._binary("sdiv", x, y)
        remainder = x - quotient * y
        differ = self.compare("slt", remainder if y.low >= 0 else remainder ^ y, 0)
        adjust = differ if y.low >= 0 else differ & self.compare("ne", remainder, 0)
        lowered = quotient - self.resize(adjust, x.type, signed=False)
        return lowered, remainder + self.select(adjust, y, 0)

    def wide_mad(self, x: Reg, factor: int, base: Reg) -> Reg:
        """The 64-bit `base + x * factor`, for a signed `x` of 32 or 64 bits."""
        if x.type == "i32" and not x.is_constant and 0 < factor < 1 << 31:
            return self.compute(
                "i64", f"mad.wide.{'s' if x.low < 0 else 'u'}32 $0, $1, {factor}, $2;", x, base
            )
        return base + self.resize(x, "i64", signed=True) * factor

    def opaque(self, x: Reg) -> Reg:
        """`x`, in a form that ptxas cannot take apart and compute again for each use."""
        zero = self.compute("i32", "mov.u32 $0, %dynamic_smem_size;") >> 31
        return x ^ self.resize(zero, x.type, signed=False)

    def special(self, name: str, limit: int) -> Reg:
        """A special register, such as "tid.x", that is less than `limit`."""
        return within(self.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}"), 0, limit - 1)
