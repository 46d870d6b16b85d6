"""Sums of products of values, for proofs that some terms cancel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from tilec.ir import ops
from tilec.ir.analysis.flow import unstretched
from tilec.ir.core import Value

Powers = frozenset[tuple[Value, int]]


class Polynomial:
    """Terms that agree to `tolerance` cancel: `ln 2` times `log2 e` is not quite 1 once rounded."""

    def __init__(self, terms: Iterable[tuple[Powers, float]] = (), tolerance: float = 0) -> None:
        self.terms: dict[Powers, float] = {}
        self.tolerance = tolerance
        for powers, factor in terms:
            total = self.terms.pop(powers, 0) + factor
            if abs(total) > tolerance * abs(factor):
                self.terms[powers] = total

    @classmethod
    def of(cls, x: Value | float, tolerance: float = 0) -> Polynomial:
        term = (frozenset([(x, 1)]), 1.0) if isinstance(x, Value) else (frozenset(), x)
        return cls([term], tolerance)

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __neg__(self) -> Polynomial:
        return self * Polynomial.of(-1)

    def __add__(self, other: Polynomial) -> Polynomial:
        terms = [*self.terms.items(), *other.terms.items()]
        return Polynomial(terms, max(self.tolerance, other.tolerance))

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        terms = (
            (_powers([*mine, *theirs]), a * b)
            for mine, a in self.terms.items()
            for theirs, b in other.terms.items()
        )
        return Polynomial(terms, max(self.tolerance, other.tolerance))

    def inverse(self) -> Polynomial:
        """Of a single term."""
        ((powers, factor),) = self.terms.items()
        return Polynomial([(_powers((x, -n) for x, n in powers), 1 / factor)], self.tolerance)

    def renamed(self, name: Callable[[Value], Value]) -> Polynomial:
        terms = ((_powers((name(x), n) for x, n in p), a) for p, a in self.terms.items())
        return Polynomial(terms, self.tolerance)

    @property
    def values(self) -> set[Value]:
        return {x for powers in self.terms for x, _ in powers}


def _powers(factors: Iterable[tuple[Value, int]]) -> Powers:
    total: Counter[Value] = Counter()
    for x, n in factors:
        total[x] += n
    return frozenset((x, n) for x, n in total.items() if n)


def as_term(x: Value, depth: int = 8) -> Polynomial | None:
    """A tile that is filled with one number, as a product of scalars."""
    x = unstretched(x)
    op = x.producer
    if x.constant is not None:
        return Polynomial.of(x.constant) if 0 < abs(x.constant) < float("inf") else None
    if any(n > 1 for n in x.shape):
        return None
    if op and op.kind in (ops.mul, ops.div) and depth:
        a, b = (as_term(y, depth - 1) for y in op.operands)
        if a and b:
            return a * (b if op.kind is ops.mul else b.inverse())
    return Polynomial.of(x)
