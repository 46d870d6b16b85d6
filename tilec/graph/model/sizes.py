"""Integers that are known only when a plan runs: lengths, positions, and what follows from them.

A `Size` is a polynomial in *symbols*, and stands wherever an int does. A graph is built for one
example of each symbol, and serves all values that pass its *guards*:

    n = sizes.symbol(35)        guard: 2 <= s0 <= 128, the symbol's class
    (n * 64 + 63) // (n + 1)    63, by algebra
    n < 200                     True, by the bounds
    n < 40                      True; guard: s0 - 40 < 0
    range(n)                    guard: s0 == 35

So code that knows nothing of symbols stays right, and at worst needs a plan for each value. There
is one exception, or else a length would need a new plan whenever it met a constant: that two sizes
*differ* is guarded only against -1, 0 and 1. No result may rest on any other difference.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

# A class is what lies above one of these and up to the next. Tiles are chosen for its top.
CLASSES = (-(2**63) - 1, -1, 0, 1, 128, 1024, 8192, 2**31 - 1, 2**63 - 1)
LARGEST_TYPICAL, FEW = 2**16, 16
LONGEST_DIVISION = 16


@dataclass(frozen=True, order=True)
class _Factor:
    """A symbol, or a quotient that algebra cannot remove. Its text is Python."""

    text: str
    example: int = field(compare=False)
    typical: int = field(compare=False)
    low: int = field(compare=False)
    high: int = field(compare=False)


Terms = dict[tuple[_Factor, ...], int]  # The coefficient of each sorted product.


class Sizes:
    """The symbols of one graph, and the guards under which its plan holds."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.guards: dict[str, None] = {}  # In order, so that a divisor is checked before its use.

    def symbol(self, example: int, multiple: int = 1) -> int:
        """A new one, which takes the plan's next number. That is always a `multiple`."""
        self.names.append(name := f"s{len(self.names)}")
        below, top = next(x for x in itertools.pairwise(CLASSES) if example <= x[1])
        self.guards[f"{below} < {name} <= {top}"] = None
        if multiple > 1:
            self.guards[f"{name} % {multiple} == 0"] = None
            name = f"({name} // {multiple})"
        low, high = below // multiple + 1, top // multiple
        usual = min(high, LARGEST_TYPICAL // multiple)
        factor = _Factor(name, example // multiple, usual, low, high)
        return example if low == high else Size(self, {(factor,): multiple})

    def holds(self) -> Callable[..., bool]:
        """A function of the symbols' values."""
        return self._function(" and ".join(self.guards) or "True")

    def values(self, sizes: Iterable[Any]) -> Callable[..., tuple[Any, ...]]:
        """A function from the symbols' values to those of `sizes`, or of tuples of them."""
        return self._function(f"({''.join(f'{x!r}, ' for x in sizes)})")

    def _function(self, body: str) -> Callable[..., Any]:
        # Each step of a model evaluates these. Their text holds only numbers and symbols.
        return eval(f"lambda {', '.join(self.names)}: {body}", {})  # type: ignore[no-any-return]


class Size(int if TYPE_CHECKING else object):  # type: ignore[misc]
    __array_ufunc__ = None  # NumPy's scalars leave their operators to this class.

    def __init__(self, owner: Sizes, terms: Terms) -> None:
        self.owner, self.terms = owner, dict(sorted(terms.items(), key=_degree, reverse=True))
        products = (
            " * ".join([*(x.text for x in factors), *([str(k)] if k != 1 or not factors else [])])
            for factors, k in self.terms.items()
        )
        self.text = f"({' + '.join(products)})"

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def values(self, which: str) -> list[int]:
        """Of each term."""
        pick = operator.attrgetter(which)
        return [k * math.prod(map(pick, factors)) for factors, k in self.terms.items()]

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        """With each factor measured from its least value, so that `n * m - n` is not negative."""
        shifted: Terms = {}
        for factors, k in self.terms.items():
            for choice in itertools.product((False, True), repeat=len(factors)):
                kept = tuple(itertools.compress(factors, choice))
                lows = (x.low for x, is_kept in zip(factors, choice, strict=True) if not is_kept)
                shifted[kept] = shifted.get(kept, 0) + k * math.prod(lows)
        start = shifted.pop((), 0)
        moves = [k * math.prod(x.high - x.low for x in kept) for kept, k in shifted.items()]
        return start + sum(n for n in moves if n < 0), start + sum(n for n in moves if n > 0)

    def _made(self, terms: Iterable[tuple[tuple[_Factor, ...], int]]) -> int:
        sums: Terms = {}
        for factors, k in terms:
            sums[factors] = sums.get(factors, 0) + k
        sums = {factors: k for factors, k in sums.items() if k}
        return Size(self.owner, sums) if any(sums) else sums.get((), 0)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, int | Size):
            return pinned(self) + other
        return self._made([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int | Size):
            return pinned(self) * other
        pairs = itertools.product(self.terms.items(), _terms(other).items())
        return self._made((tuple(sorted(x + y)), j * k) for (x, j), (y, k) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return self._quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __pow__(self, other: Any) -> Any:
        is_small = isinstance(other, int) and 0 <= other <= 4
        return math.prod([self] * other) if is_small else pinned(self) ** pinned(other)

    def _quotient(self, a: Any, b: Any) -> Any:
        if not (isinstance(a, int | Size) and isinstance(b, int | Size)) or not b > 0:
            return pinned(a) // pinned(b)
        whole, rest = _long_division(self, a, b)
        ends = [x // max(y, 1) for x in bounds(rest) for y in bounds(b)]
        for carry in (min(ends), 0, -1):
            if surely_less(carry * b - 1, rest) and surely_less(rest, (carry + 1) * b):
                return whole + carry
        values = (pick(rest) // max(pick(b), 1) for pick in (example, typical))
        factor = _Factor(f"({rest!r} // {b!r})", *values, min(ends), max(ends))  # type: ignore[call-arg]
        return whole + Size(self.owner, {(factor,): 1})

    def _guarded(self, test: str, result: bool) -> bool:
        self.owner.guards[test if result else f"not {test}"] = None
        return result

    def __lt__(self, other: Any) -> bool:
        if not isinstance(other, int | Size):  # A float.
            return other > 0 if math.isinf(other) else bool(pinned(self) < other)
        low, high = bounds(gap := self - other)
        return high < 0 or (low < 0 and self._guarded(f"{gap!r} < 0", example(gap) < 0))

    def __le__(self, other: Any) -> bool:
        return self < other + 1 if isinstance(other, int | Size) else self < other or self == other

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, int | Size):
            return isinstance(other, float) and other.is_integer() and self == int(other)
        low, high = bounds(gap := self - other)
        if low == high or not low <= 0 <= high:
            return low == 0
        matters = example(gap) == 0 or (isinstance(other, int) and abs(other) <= 1)
        return matters and self._guarded(f"{gap!r} == 0", example(gap) == 0)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self._guarded(f"{self!r} == {example(self)}", True)
        return int(example(self))

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __truediv__(self, other: Any) -> Any:
        return pinned(self) / pinned(other)

    def __rtruediv__(self, other: Any) -> Any:
        return other / pinned(self)

    def __rpow__(self, other: Any) -> Any:
        return other ** pinned(self)


def _degree(term: tuple[tuple[_Factor, ...], int]) -> Any:
    return len(term[0]), term[0]


def _terms(n: int) -> Terms:
    return n.terms if isinstance(n, Size) else {(): n}


def _long_division(like: Size, a: int, b: int) -> tuple[int, int]:
    """`(whole, rest)` such that `a` is `whole * b + rest`."""
    whole, (leading, coefficient) = 0, next(iter(_terms(b).items()))
    for _ in range(LONGEST_DIVISION):
        for factors, k in _terms(a).items():
            left = list((Counter(factors) - Counter(leading)).elements())
            if k and k % coefficient == 0 and len(left) + len(leading) == len(factors):
                step = like._made([(tuple(left), k // coefficient)])
                whole, a = whole + step, a - step * b
                break
        else:
            break
    return whole, a


def pinned(x: Any) -> Any:
    """A size as an int, under a guard that it keeps this value."""
    return int(x) if isinstance(x, Size) else x


def example(n: Any) -> Any:
    """The value for which the graph was built. No code may depend on it."""
    return sum(n.values("example")) if isinstance(n, Size) else n


def typical(n: int) -> int:
    """The value at the top of its symbols' classes, for a choice that bears only on speed."""
    if not isinstance(n, Size):
        return n
    # A difference of two symbols is as large as either.
    sign = -1 if example(n) < 0 else 1
    return sum(term for term in n.values("typical") if term * sign > 0) or sign


def typical_count(n: int) -> int:
    """The same for a batch, where a few make a class of their own."""
    return min(typical(n), FEW) if isinstance(n, Size) and n <= FEW else typical(n)


def ceiling(n: int) -> int:
    """An int that is never less, and seldom far more."""
    top = max(typical(n), 1)
    while isinstance(n, Size) and n > top:
        top *= FEW
    return top if isinstance(n, Size) else n


def bounds(n: int) -> tuple[int, int]:
    return n.bounds if isinstance(n, Size) else (n, n)


# These add no guard, so False only means that nothing is known.


def surely_less(a: int, b: int) -> bool:
    return bounds(a - b)[1] < 0


def surely_equal(a: int, b: int) -> bool:
    return bounds(a - b) == (0, 0)


def divides(divisor: int, n: int) -> bool:
    return surely_equal(n % divisor, 0)


def known_divisor(n: int) -> int:
    """The greatest int that surely divides `n`."""
    return math.gcd(*_terms(n).values())


def sliced(extent: int, part: slice) -> tuple[int, int, int]:
    """The start, the step and the length of `range(extent)[part]`."""
    step = 1 if part.step is None else operator.index(part.step)
    least, most = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(given: Any, default: int) -> int:
        if given is None:
            return default
        n = given if isinstance(given, Size) else operator.index(given)
        return max(n + extent, least) if n < 0 else most if n > most else n

    first, last = (least, most) if step > 0 else (most, least)
    start, stop = clamped(part.start, first), clamped(part.stop, last)
    span = stop - start if step > 0 else start - stop
    return start, step, (span + abs(step) - 1) // abs(step) if span > 0 else 0


def broadcast_shapes(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """By NumPy's rule, or None if they do not fit together."""
    found = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        found.append(next((n for n in extents if n != 1), 1))
        if any(n != 1 and n != found[-1] for n in extents):
            return None
    return tuple(found[::-1])
