"""Integer expressions that say which element of an array is meant.

An `Index` is a constant plus multiples of atoms, and knows its least and greatest value. It is
simplified as it is built, so that views which undo each other leave no arithmetic behind:

    ravel(unravel(i, (4, 6)), (4, 6)) == i

Any of its numbers may be a `Size`, and only what surely holds of that simplifies an index.
Equal indices have equal values. The converse may fail, which costs a fusion but never a result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tilec.graph.model.sizes import (
    divides,
    example,
    known_divisor,
    surely_equal,
    surely_less,
    typical,
)


class _Expression:
    """Compared by its text. Its value is always within `low` and `high`."""

    text: str
    low: int
    high: int

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Expression) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


class Variable(_Expression):
    def __init__(self, name: str, extent: int) -> None:
        self.text, self.low, self.high = name, 0, extent - 1


class Digit(_Expression):
    """`of // place % base`, or just the quotient if there is no base."""

    def __init__(self, of: Index, place: int, base: int | None) -> None:
        self.of, self.place, self.base = of, place, base
        self.low, self.high = (0, base - 1) if base else (of.low // place, of.high // place)
        inner = of.text if of.atom else f"({of})"
        quotient = f"{inner} // {place}" if place > 1 else inner
        self.text = f"({quotient} % {base})" if base else f"({quotient})"


class Lookup(_Expression):
    """An element of a node, which holds positions below `extent`."""

    def __init__(self, node: Any, at: Position, extent: int) -> None:
        self.node, self.at, self.low, self.high = node, at, 0, extent - 1
        self.text = f"node{node.number:09}{list(at)}"


Atom = Variable | Digit | Lookup


class Index(_Expression):
    def __init__(self, constant: int = 0, terms: Mapping[Atom, int] | None = None) -> None:
        self.constant = constant
        pairs = sorted((terms or {}).items(), key=lambda t: (-abs(typical(t[1])), t[0].text))
        self.terms = dict(pairs)
        ends = [(x.high * k, x.low * k) if k < 0 else (x.low * k, x.high * k) for x, k in pairs]
        self.low, self.high = (constant + sum(end[side] for end in ends) for side in (0, 1))
        parts = [atom.text if k == 1 else f"{atom} * {k}" for atom, k in self.terms.items()]
        self.text = " + ".join([*parts, str(constant)] if constant or not parts else parts)

    @property
    def atom(self) -> Atom | None:
        """The one atom that this is, if it is no more than that."""
        is_bare = self.constant == 0 and list(self.terms.values()) == [1]
        return next(iter(self.terms)) if is_bare else None

    @functools.cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset(variables_of(self.terms))

    def is_within(self, extent: int) -> bool:
        return surely_less(-1, self.low) and surely_less(self.high, extent)

    def stays_within(self, extent: int) -> bool:
        """The same, but where the example's sizes make it so, a guard keeps it so."""
        holds = example(self.low) >= 0 and example(self.high) < example(extent)
        return holds and self.low >= 0 and self.high < extent

    def __add__(self, other: Index | int) -> Index:
        return total([self, other if isinstance(other, Index) else Index(other)])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        terms = {atom: k * factor for atom, k in self.terms.items() if factor}
        return Index(self.constant * factor, terms)

    def __floordiv__(self, divisor: int) -> Index:
        return self._divide(divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return self._divide(divisor)[1]

    def _split(self, factor: int) -> tuple[Index, Index]:
        """`(whole, rest)` such that this is `whole * factor + rest`."""
        whole = {atom: k // factor for atom, k in self.terms.items() if divides(factor, k)}
        rest = Index(self.constant, {a: k for a, k in self.terms.items() if a not in whole})
        carry = rest.low // factor
        return Index(carry, whole), Index(self.constant - carry * factor, rest.terms)

    def _divide(self, divisor: int) -> tuple[Index, Index]:
        whole, rest = self._split(divisor)
        if surely_less(rest.high, divisor):
            return whole, rest
        # In (8 * a + b) // 32 with b below 8, b cannot change the quotient.
        factors = dict.fromkeys(_common_factor(k, divisor) for k in rest.terms.values())
        for factor in sorted((x for x in factors if surely_less(1, x)), key=typical)[::-1]:
            upper, lower = rest._split(factor)
            if surely_less(lower.high, factor):
                quotient, remainder = upper._divide(divisor // factor)
                return whole + quotient, remainder * factor + lower
        inner = rest.atom
        if isinstance(inner, Digit) and divides(divisor, inner.base or 0):
            upper = _digit(inner.of, inner.place * divisor, inner.base and inner.base // divisor)
            return whole + upper, _digit(inner.of, inner.place, divisor)
        return whole + _digit(rest, divisor, None), _digit(rest, 1, divisor)

    def substitute(self, values: Mapping[Atom, Index]) -> Index:
        """With an index in place of each variable in `values`, all at once."""
        if self.variables.isdisjoint(values):
            return self
        terms = (_substitute(atom, values) * k for atom, k in self.terms.items())
        return total([Index(self.constant), *terms])


Position = tuple[Index, ...]  # An index for each axis.


def _common_factor(k: int, divisor: int) -> int:
    if surely_less(0, k) and divides(k, divisor):
        return k
    return math.gcd(known_divisor(k), known_divisor(divisor))


def of_atom(atom: Atom) -> Index:
    return Index(atom.low) if surely_less(atom.high, atom.low + 1) else Index(0, {atom: 1})


def variable(name: str, extent: int) -> Index:
    """It runs from 0 to `extent - 1`; so with an extent of 1, it is the constant 0."""
    return of_atom(Variable(name, extent))


def coordinates(shape: Sequence[int]) -> Position:
    """The position of any element of an array, as the variables i0, i1, ..."""
    return tuple(variable(f"i{axis}", n) for axis, n in enumerate(shape))


def bind(position: Sequence[Index]) -> dict[Atom, Index]:
    """The substitution of `position` for `coordinates`."""
    return {Variable(f"i{axis}", 0): index for axis, index in enumerate(position)}


def variables_of(atoms: Iterable[Atom]) -> Iterator[Variable]:
    for atom in atoms:
        if isinstance(atom, Variable):
            yield atom
        else:
            for inner in (atom.of,) if isinstance(atom, Digit) else atom.at:
                yield from inner.variables


def _substitute(atom: Atom, values: Mapping[Atom, Index]) -> Index:
    if isinstance(atom, Variable):
        return values.get(atom) or of_atom(atom)
    if isinstance(atom, Lookup):
        at = tuple(index.substitute(values) for index in atom.at)
        return of_atom(Lookup(atom.node, at, atom.high + 1))
    quotient = atom.of.substitute(values) // atom.place
    return quotient % atom.base if atom.base else quotient


def _digit(of: Index, place: int, base: int | None) -> Index:
    if base and of.is_within(place * base):
        base = None
    if base == 1:
        return Index()
    return of if place == 1 and not base else of_atom(Digit(of, place, base))


def total(indices: Iterable[Index]) -> Index:
    """The sum, with neighbouring digits of one number joined again."""
    constant, terms = 0, dict[Atom, int]()
    for index in indices:
        constant += index.constant
        for atom, k in index.terms.items():
            terms[atom] = terms.get(atom, 0) + k
    terms = {atom: k for atom, k in terms.items() if k}
    digits = [atom for atom in terms if isinstance(atom, Digit)]
    for low in digits:
        for high in digits if low.base else ():
            assert low.base
            adjacent = high.of == low.of and surely_equal(high.place, low.place * low.base)
            if adjacent and surely_equal(terms[high], terms[low] * low.base):
                joined = _digit(low.of, low.place, high.base and high.base * low.base)
                del terms[high]
                factor = terms.pop(low)
                return total([Index(constant, terms), joined * factor])
    return Index(constant, terms)


def offset(position: Sequence[Index], strides: Sequence[int]) -> Index:
    return total(index * stride for index, stride in zip(position, strides, strict=True))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many places in memory an array covers, from its first element to its last."""
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def ravel(position: Sequence[Index], shape: Sequence[int]) -> Index:
    """The number of an element in row-major order."""
    return offset(position, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def unravel(number: Index, shape: Sequence[int]) -> Position:
    """The inverse of `ravel`."""
    found = []
    for n in shape[:0:-1]:
        number, digit = number._divide(max(n, 1))
        found.append(digit)
    return (number, *found[::-1]) if shape else ()


def reshaped(position: Position, shape: Sequence[int], target: Sequence[int]) -> Position:
    """The same element of the same array, reshaped. Axes that do not mix stay apart."""
    found = [Index()] * len(target)
    own, other = ([axis for axis, n in enumerate(s) if n != 1] for s in (shape, target))
    while own and 0 not in shape:
        left, right = [own.pop(0)], [other.pop(0)]
        while gap := math.prod(shape[a] for a in left) - math.prod(target[a] for a in right):
            (left if gap < 0 else right).append((own if gap < 0 else other).pop(0))
        number = ravel([position[a] for a in left], [shape[a] for a in left])
        for axis, index in zip(right, unravel(number, [target[a] for a in right]), strict=True):
            found[axis] = index
    return tuple(found)
