"""Gives the variables of a kernel their values, and turns indices into tile IR.

A variable is either a scalar, or is cut into tiles along one of a tile's two dimensions:

    m = m.block * 128 + m.lane

Every value is a scalar or has two dimensions, and has an extent of 1 along those that it does not
depend on. The last tile may reach past a variable's extent; what is computed there is never stored.
A block may also have only a *part* of an axis, whose tiles count from that part's start.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilec.graph.model.index import Atom, Digit, Index, Lookup, Variable, total, variable
from tilec.graph.model.nodes import Guard
from tilec.graph.model.sizes import Size, bounds, known_divisor, surely_less
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Value
from tilec.ir.types import TileType
from tilec.ops.tiling import cdiv


@dataclass(frozen=True)
class Axis:
    """A variable that is cut into tiles of `size`, along dimension `dim` of a tile."""

    name: str
    extent: int
    size: int = 1
    dim: int = 0

    @property
    def variable(self) -> Variable:
        return Variable(self.name, self.extent)

    @property
    def index(self) -> Index:
        return variable(self.name, self.extent)

    @property
    def count(self) -> int:
        return cdiv(self.extent, self.size)

    @property
    def guard(self) -> Guard:
        """Holds for the lanes that are within the extent, even if that is 1."""
        return Index(0, {self.variable: 1}), self.extent


class Part(NamedTuple):
    start: Value
    length: Value


def together(*values: Value) -> list[Value]:
    shape = np.broadcast_shapes(*(x.shape for x in values))
    return [build.broadcast(x, shape) for x in values]


def combine(kind: Callable[..., Value], *values: Value, **attrs: Any) -> Value:
    """An element-wise op, with broadcasting."""
    return kind(*together(*values), **attrs)


def choose(mask: Value | None, x: Value, fill: float) -> Value:
    return x if mask is None else combine(ops.where, mask, x, build.full(fill, x.dtype))


def index_dtype(*limits: int) -> dtypes.DType:
    return dtypes.int32 if all(-(2**31) < n < 2**31 for n in limits) else dtypes.int64


class Scalars:
    """A kernel's integer parameters: one for each size that it needs."""

    def __init__(self) -> None:
        self.arguments: dict[str, tuple[Size, Value]] = {}

    def __call__(self, n: int, dtype: dtypes.DType | None = None) -> Value:
        """The code says what divides the size and how small it can be, for the compiler's sake."""
        if not isinstance(n, Size):
            return build.full(n, dtype or index_dtype(n))
        factor, own = known_divisor(n), index_dtype(n)
        part: Any = n // factor
        _, value = self.arguments.setdefault(f"{part} {own}", (part, Value(TileType(own))))
        if surely_less(-1, part):
            value = ops.maximum(value, build.full(min(bounds(part)[0], 1), own))
        return build.cast(value * factor if factor > 1 else value, dtype or own)


class Scope:
    """What is known at one place in a kernel. A loop's body has a scope `within` the outer one."""

    def __init__(self, scalars: Scalars) -> None:
        self.scalar = scalars
        self.axes: dict[Atom, Axis] = {}
        self.blocks: dict[Axis, Value] = {}
        self.parts: dict[Axis, Part] = {}
        self.known: ChainMap[Any, Value] = ChainMap()  # Of atoms, and of elements of nodes.

    def within(self, *bindings: tuple[Axis, Value | None]) -> Scope:
        """A scope in which each axis is at the tile with the given number, or at its only one."""
        inner = Scope(self.scalar)
        inner.axes, inner.blocks, inner.parts = dict(self.axes), dict(self.blocks), dict(self.parts)
        inner.known = self.known.new_child()
        for axis, block in bindings:
            assert block is not None or axis.extent <= axis.size, f"{axis} has several tiles"
            inner.axes[axis.variable], inner.blocks[axis] = axis, block or build.full(0)
            line = (axis.size, 1) if axis.dim == 0 else (1, axis.size)
            inner.known[Variable(f"{axis.name}.block", 0)] = inner.blocks[axis]
            lanes = build.reshape(ops.iota(size=axis.size), line)
            inner.known[Variable(f"{axis.name}.lane", 0)] = lanes
        return inner

    def narrowed(self, part: Part, *axes: Axis) -> Scope:
        """A scope that has only this part of each axis. It lies within their extent."""
        inner = self.within()
        for axis in axes:
            inner.parts[axis], inner.known[Variable(f"{axis.name}.start", 0)] = part, part.start
        return inner

    def tiled(self, indices: Iterable[Index]) -> list[Axis]:
        """The axes along which these indices vary within a tile."""
        used = {x for index in indices for x in index.variables}
        return [axis for x, axis in self.axes.items() if x in used and axis.size > 1]

    def _refine(self, index: Index) -> Index:
        """In blocks and lanes. So `k // 64` becomes a scalar if a tile has 64 values of k."""
        terms = [Index(index.constant)]
        for atom, factor in index.terms.items():
            if isinstance(atom, Digit):
                part = self._refine(atom.of) // atom.place
                part = part % atom.base if atom.base else part
            elif isinstance(atom, Lookup):
                part = variable(atom.text, atom.high + 1)
            else:
                axis = self.axes[atom]
                block = variable(f"{axis.name}.block", axis.count)
                part = block * axis.size + variable(f"{axis.name}.lane", axis.size)
                part += variable(f"{axis.name}.start", axis.extent + 1) if axis in self.parts else 0
            terms.append(part * factor)
        return total(terms)

    def index(self, index: Index) -> Value:
        return self._evaluate(self._refine(index))

    def _evaluate(self, index: Index) -> Value:
        reach = sum(abs(k) * _magnitude(atom) for atom, k in index.terms.items())
        dtype = index_dtype(reach + _magnitude(Index(index.constant)))
        terms = [
            combine(ops.mul, build.cast(self._atom(atom), dtype), self.scalar(k, dtype))
            for atom, k in index.terms.items()
        ]
        # Scalars and lines are added up first, so that little work is done for each element.
        by_shape: dict[tuple[int, ...], Value] = {(): self.scalar(index.constant, dtype)}
        for term in terms:
            by_shape[term.shape] = by_shape[term.shape] + term if term.shape in by_shape else term
        return functools.reduce(functools.partial(combine, ops.add), by_shape.values())

    def _atom(self, atom: Atom) -> Value:
        if atom not in self.known:
            assert isinstance(atom, Digit), f"{atom} has no value"
            found = self._evaluate(atom.of)
            if atom.place > 1:
                found = self._with(ops.floordiv, found, atom.place)
            self.known[atom] = self._with(ops.mod, found, atom.base) if atom.base else found
        return self.known[atom]

    def _with(self, kind: Callable[..., Value], x: Value, n: int) -> Value:
        dtype = index_dtype(x.dtype.limits[1], n)
        return combine(kind, build.cast(x, dtype), self.scalar(n, dtype))

    def mask(self, guards: Sequence[Guard]) -> Value | None:
        """Where all the guards hold, or None if they always do."""
        tests, parts = [], {axis.guard: part for axis, part in self.parts.items()}
        for index, limit in dict.fromkeys(guards):
            if part := parts.get((index, limit)):
                place = self.index(index)
                tests.append(
                    combine(ops.lt, place, build.cast(part.start + part.length, place.dtype))
                )
            elif not (refined := self._refine(index)).is_within(limit):
                value = self._evaluate(refined)
                if not surely_less(-1, refined.low):
                    tests.append(value >= 0)
                if not surely_less(refined.high, limit):
                    tests.append(self._with(ops.lt, value, limit))
        return functools.reduce(functools.partial(combine, ops.and_), tests) if tests else None


def _magnitude(x: Atom | Index) -> int:
    """At least its absolute value."""
    return x.high if surely_less(-1, x.low) else abs(x.low) + abs(x.high)
