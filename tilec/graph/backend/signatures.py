"""Which numbers among a segment's inputs are symbols, and whether a plan serves another call.

A call's *signature* has an entry for each input: a tensor's extents and strides in one tuple, an
integer alone in one, or the text of any other number. torch's tracing says which of these may
vary, and how they are related. Nothing rests on that, as a plan checks every number.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from tilec.graph.model.sizes import Size, Sizes, example, pinned

Signature = tuple[Any, ...]
# A symbol is taken to be a multiple of the first of these that has divided all its values so far.
MULTIPLES = (16, 8, 1)


def signature_of(values: Sequence[Any]) -> Signature:
    """The text of a float tells -0.0 from 0.0, which equality does not."""
    return tuple(
        [
            (*x.shape, *x.stride())
            if isinstance(x, torch.Tensor)
            else (x,)
            if type(x) is int
            else repr(x)
            for x in values
        ]
    )


def _traced(fx_node: Any) -> list[Any]:
    """An entry as torch traced it, with a SymPy expression for each number that may vary."""
    x = fx_node.meta.get("val")
    numbers = (*x.shape, *x.stride()) if isinstance(x, torch.Tensor) else (x,)
    found = [n.node.expr if isinstance(n, torch.SymInt) else None for n in numbers]
    return [None if n is None or n.is_number else n for n in found]


class Pattern:
    """`entries` is a signature with sizes in place of the numbers that may vary."""

    def __init__(
        self, inputs: Sequence[Any], signature: Signature, sizes: Sizes, divisors: dict[Any, int]
    ) -> None:
        """`divisors` remembers what has divided each of torch's expressions, from plan to plan."""
        self._sizes, self._divisors = sizes, divisors
        self._sources: list[tuple[int, int]] = []  # Where each symbol is found.
        self._known: dict[Any, int] = {}
        self.entries = [list(x) if isinstance(x, tuple) else x for x in signature]
        self._traced = [
            (i, j, expression)
            for i, fx_node in enumerate(inputs)
            if isinstance(signature[i], tuple)
            for j, expression in enumerate(_traced(fx_node))
            if expression is not None
        ]
        ignored = {  # The stride of an axis of one element.
            (i, j + len(entry) // 2)
            for i, entry in enumerate(signature)
            if isinstance(entry, tuple)
            for j, n in enumerate(entry[: len(entry) // 2])
            if n == 1
        }
        for i, j, expression in sorted(self._traced, key=lambda x: len(x[2].args) > 0):
            self.entries[i][j] = 0 if (i, j) in ignored else self._size(expression, i, j)
        for i, j in ignored:  # The axis must then keep its one element.
            pinned(self.entries[i][j - len(signature[i]) // 2])
        varying = sorted({i for i, _, _ in self._traced})
        self._fixed = operator.itemgetter(slice(0), *sorted({*range(len(inputs))} - {*varying}))
        self._wanted = self._fixed(signature)
        places = ((i, j) for i in varying for j in range(len(signature[i])))
        self._places = [place for place in places if place not in ignored]

    def _size(self, expression: Any, i: int, j: int) -> int:
        value, found = self.entries[i][j], self._from_known(expression)
        if found is None or example(found) != value:
            divisor = math.gcd(self._divisors.get(expression, 0), value)
            self._divisors[expression] = divisor
            self._sources.append((i, j))
            found = self._sizes.symbol(value, next(n for n in MULTIPLES if divisor % n == 0))
            self._known.setdefault(expression, found)
        return found

    def _from_known(self, expression: Any) -> int | None:
        if expression in self._known or expression.is_Integer:
            return self._known[expression] if expression in self._known else int(expression)
        parts: Any = list(map(self._from_known, expression.args))
        if not parts or any(x is None for x in parts):
            return None
        match type(expression).__name__:
            case "Add":
                return sum(parts)
            case "Mul":
                return math.prod(parts)
            case "Pow" | "PowByNatural" if not isinstance(parts[1], Size) and parts[1] >= 0:
                return parts[0] ** parts[1]  # type: ignore[no-any-return]
            case "FloorDiv" if example(parts[1]):
                return parts[0] // parts[1]  # type: ignore[no-any-return]
            case "Max":
                return max(parts)  # type: ignore[no-any-return]
        return None

    def close(self) -> None:
        """Once the plan is made, and so has all its guards."""
        self._holds = self._sizes.holds()
        self._expected = self._sizes.values(self.entries[i][j] for i, j in self._places)

    def symbols(self, signature: Signature) -> tuple[int, ...] | None:
        """Their values, if the plan serves this call."""
        if self._fixed(signature) != self._wanted:
            return None
        values = tuple([signature[i][j] for i, j in self._sources])
        found = tuple([signature[i][j] for i, j in self._places])
        return values if self._holds(*values) and self._expected(*values) == found else None
