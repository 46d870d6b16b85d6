"""How an integer tile changes from element to element, and what divides it.

This is what lets a gather use wide accesses. For `bid * 1024 + arange(1024)` the steps are
1, 2, 4, ..., 512 and the rest is a multiple of 1024, so any aligned run is contiguous. All
equations hold modulo the width of the type, so wrapping does not break them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilec.ir import ops
from tilec.ir.analysis.aliasing import Arrays, divisor_of
from tilec.ir.analysis.flow import is_loop, merges, unstretched
from tilec.ir.bits import log2, permuted_bits, stretched_bits
from tilec.ir.core import Block, Kernel, Op, Value
from tilec.ir.types import TileType

# Divisors are powers of two up to this, which divides the range of every integer type.
LARGEST = 128


@dataclass(frozen=True)
class Pattern:
    """An element equals a rest, plus `steps[i]` for each bit i that is set in its number.

    The rest is a multiple of `divisor`, and varies only with the bits whose step is None. For
    floats and bools the only step is 0, which says that the value ignores the bit.
    """

    steps: tuple[int | None, ...]
    divisor: int = 1

    def keeping(self, steps: Sequence[int | None]) -> "Pattern":
        """Forget the steps that `steps` does not repeat; they become part of the rest."""
        pairs = list(zip(self.steps, steps, strict=True))
        lost = (own for own, other in pairs if own is not None and own != other)
        kept = tuple(own if own == other else None for own, other in pairs)
        return Pattern(kept, math.gcd(self.divisor, *lost))

    @property
    def common_divisor(self) -> int:
        """Divides every element."""
        return math.gcd(self.divisor, *filter(None, self.steps))

    def run(self, limit: int = LARGEST) -> list[int]:
        """Positions of the bits that count 1, 2, 4, ... up from a multiple of the run's length."""
        found: list[int] = []
        while (2 << len(found)) <= limit and (1 << len(found)) in self.steps:
            longer = [*found, self.steps.index(1 << len(found))]
            others = (step for i, step in enumerate(self.steps) if step and i not in longer)
            if math.gcd(self.divisor, *others) % (1 << len(longer)):
                break
            found = longer
        return found


def _unknown(value: Value) -> Pattern:
    size = value.type.size if isinstance(value.type, TileType) else 1
    return Pattern((None,) * log2(size))


def _opaque(*xs: Pattern, divisor: int = 1) -> Pattern:
    """Any function of the operands ignores the bits that they all ignore."""
    columns = zip(*(x.steps for x in xs), strict=True)
    return Pattern(tuple(0 if set(c) == {0} else None for c in columns), math.gcd(divisor, LARGEST))


def _scaled(x: Pattern, factor: int) -> Pattern:
    steps = tuple(None if step is None else step * factor for step in x.steps)
    return Pattern(steps, math.gcd(x.divisor * factor, LARGEST))


def _sum(x: Pattern, y: Pattern) -> Pattern:
    pairs = list(zip(x.steps, y.steps, strict=True))
    steps = tuple(None if a is None or b is None else a + b for a, b in pairs)
    lost = (a or b or 0 for a, b in pairs if a is None or b is None)
    return Pattern(steps, math.gcd(x.divisor, y.divisor, *lost))


def _product(op: Op, x: Pattern, y: Pattern) -> Pattern:
    for factor, other in zip(op.operands, (y, x), strict=True):
        if factor.constant is not None:
            return _scaled(other, factor.constant)
    return _opaque(x, y, divisor=x.common_divisor * y.common_divisor)


def _shifted(op: Op, x: Pattern, y: Pattern) -> Pattern:
    count = op["y"].constant
    return _scaled(x, 1 << count) if count in range(op.result.dtype.bitwidth) else _opaque(x, y)


def _run_within(x: Pattern, y: Pattern) -> list[int]:
    """The bits of a run of `x` that neither `y` nor a multiple of it can cut."""
    found = x.run(y.common_divisor)
    return found if all(y.steps[i] == 0 for i in found) else []


def _same_across_run(x: Pattern, y: Pattern) -> Pattern:
    """For `x < y` and `x // y`."""
    run = _run_within(x, y)
    return Pattern(tuple(0 if i in run else s for i, s in enumerate(_opaque(x, y).steps)))


def _never_negative(value: Value) -> bool:
    value = unstretched(value)
    is_extent = value.producer is not None and value.producer.kind is ops.extent
    return is_extent or not value.dtype.is_signed or (value.constant or 0) > 0


def _quotient(op: Op, x: Pattern, y: Pattern) -> Pattern:
    return _same_across_run(x, y) if _never_negative(op["y"]) else _opaque(x, y)


def _remainder(op: Op, x: Pattern, y: Pattern) -> Pattern:
    """For a positive divisor."""
    run = _run_within(x, y)
    steps = (x.steps[i] if i in run else s for i, s in enumerate(_opaque(x, y).steps))
    return Pattern(tuple(steps), 1 << len(run))


def _converted(op: Op, x: Pattern) -> Pattern:
    # Widening moves the point where values wrap, and only an aligned run never crosses it.
    run = x.run()
    return x.keeping([step if i in run else 0 for i, step in enumerate(x.steps)])


def _chosen(op: Op, *xs: Pattern) -> Pattern:
    """For a result that is one of the last two operands."""
    return _opaque(*xs, divisor=math.gcd(xs[-2].common_divisor, xs[-1].common_divisor))


def _assumed(op: Op, x: Pattern, *_: Pattern) -> Pattern:
    known = math.lcm(x.divisor, op.attrs["divisor"])
    return Pattern(x.steps, math.gcd(known, LARGEST))


INTEGER_RULES: dict[object, Callable[..., Pattern]] = {
    ops.add: lambda op, x, y: _sum(x, y),
    ops.sub: lambda op, x, y: _sum(x, _scaled(y, -1)),
    ops.neg: lambda op, x: _scaled(x, -1),
    ops.mul: _product,
    ops.shl: _shifted,
    ops.floordiv: _quotient,
    ops.mod: _remainder,
    ops.lt: lambda op, x, y: _same_across_run(x, y),
    ops.le: lambda op, x, y: _same_across_run(y, x),
    ops.minimum: _chosen,
    ops.maximum: _chosen,
    ops.where: _chosen,
    ops.cast: _converted,
    ops.assume: _assumed,
}


class Patterns:
    """The pattern of every tile of a kernel; loops are iterated until nothing changes."""

    def __init__(self, kernel: Kernel, arrays: Arrays) -> None:
        self._arrays = arrays
        self._found: dict[Value, Pattern] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._sweep(kernel.body)

    def __getitem__(self, value: Value) -> Pattern:
        return self._found.get(value) or _unknown(value)

    def _sweep(self, block: Block) -> None:
        for op in block.ops:
            if not op.blocks and len(op.results) == 1:
                self._found[op.result] = self._rule(op)
            if op.kind is ops.for_:
                start, _, step = (self[x].divisor for x in op.operands[:3])
                self._found[op.blocks[0].args[0]] = Pattern((), math.gcd(start, step))
            if is_loop(op):  # Hope that the initial patterns hold on every trip.
                for names, sources in merges(op):
                    self._merge(names, sources[:1])
            for inner in op.blocks:
                self._sweep(inner)
            for names, sources in merges(op):
                self._changed |= self._merge(names, sources) and is_loop(op)

    def _merge(self, names: list[Value], sources: list[Value]) -> bool:
        """Weaken a variable's pattern to cover `sources`; say whether it changed."""
        before = merged = self._found.get(names[0], self[sources[0]])
        for other in map(self.__getitem__, sources):
            mine, theirs = merged.keeping(other.steps), other.keeping(merged.steps)
            merged = Pattern(mine.steps, math.gcd(mine.divisor, theirs.divisor))
        self._found.update(dict.fromkeys(names, merged))
        return merged != before

    def _is_positive(self, value: Value) -> bool:
        value = unstretched(value)
        if value.producer and value.producer.kind is ops.extent:
            return self._arrays.facts_of(value.producer["array"]).nonempty
        return (value.constant or 0) > 0

    def _rule(self, op: Op) -> Pattern:
        result = op.result
        if not isinstance(result.type, TileType):
            return Pattern(())
        count, xs = log2(result.type.size), [self[x] for x in op.operands]
        if op.kind.elementwise:
            exact = (
                op.operands[-1 if op.kind is ops.where else 0].dtype.is_integer
                and not result.dtype.is_float
            )
            to_bool = op.kind is ops.cast and not result.dtype.is_integer
            rule = INTEGER_RULES.get(op.kind.base) if exact and not to_bool else None
            if op.kind is ops.mod and not self._is_positive(op["y"]):
                rule = None
            return rule(op, *xs) if rule else _opaque(*xs)
        match op.kind.name:
            case "constant":
                value = result.constant if result.dtype.is_integer else 1
                return Pattern((0,) * count, math.gcd(value, LARGEST))
            case "iota":
                return Pattern(tuple(1 << i for i in range(count)), LARGEST)
            case "reshape":
                return xs[0]
            case "permute" | "broadcast":
                steps = (xs[0].steps[log2(bit)] if bit else 0 for bit in source_bits(op))
                return Pattern(tuple(steps), xs[0].divisor)
            case "gather" if op.attrs["order"] == "weak":
                return _opaque(*xs[1:])
            case "extent" | "stride" as name:
                facts, axis = self._arrays.facts_of(op["array"]), op.attrs["axis"]
                fixed, divisors = getattr(facts, name + "s"), getattr(facts, name + "_divisors")
                return Pattern((), math.gcd(divisor_of(fixed[axis], divisors[axis]), LARGEST))
        return _unknown(result)


def source_bits(op: Op) -> tuple[int, ...]:
    """For each bit of the result of a reshape, permute or broadcast: its operand's bit, or 0."""
    shape = op["x"].shape
    if op.kind is ops.permute:
        return permuted_bits(shape, op.attrs["axes"])
    return stretched_bits(shape, op.result.shape if op.kind is ops.broadcast else shape)
