"""Which memory an array value may stand for, and what is known about it."""

import math
from collections.abc import Iterable
from dataclasses import replace

from tilec.ir.analysis.flow import merges
from tilec.ir.core import Effect, Kernel, Op, Value
from tilec.ir.types import ArrayFacts, TileType


class Arrays:
    """Follows arrays through slices, lists and control flow.

    An array's `roots` are the parameters and scratch arrays that it may be a view of. Its
    `regions` name memory: two arrays may overlap only if they have a region in common.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.facts: dict[Value, ArrayFacts] = {}
        self.roots: dict[Value, frozenset[Value]] = {}
        for value, param in zip(kernel.body.args, kernel.params, strict=True):
            if param.facts is not None:
                self.facts[value], self.roots[value] = param.facts, frozenset([value])
        everything = list(kernel.body.walk())
        derived = [
            op for op in everything if any(not isinstance(x.type, TileType) for x in op.results)
        ]
        while sum(self._visit(op) for op in derived):
            pass
        self.accesses = [op for op in everything if op.kind.effect & (Effect.READ | Effect.WRITE)]
        self.writes = [op for op in self.accesses if op.kind.effect & Effect.WRITE]
        self._written = self.regions_of(self.writes)

    def regions(self, array: Value) -> frozenset[object]:
        roots = self.roots.get(array, ())
        return frozenset(r for root in roots for r in self.facts[root].alias_groups or [root])

    def regions_of(self, accesses: Iterable[Op]) -> set[object]:
        return {region for op in accesses for region in self.regions(op.operands[0])}

    def by_root(self, accesses: Iterable[Op]) -> dict[Value, list[Op]]:
        """For each root, those of the accesses that may reach it."""
        found: dict[Value, list[Op]] = {}
        for op in accesses:
            for root in self.roots.get(op.operands[0], ()):
                found.setdefault(root, []).append(op)
        return found

    def views_of(self, roots: Iterable[Value]) -> set[Value]:
        """These, and every array that may be a view of one."""
        wanted = set(roots)
        return {x for x, own in self.roots.items() if not wanted.isdisjoint(own)}

    def is_written(self, array: Value) -> bool:
        return not self._written.isdisjoint(self.regions(array))

    def facts_of(self, array: Value) -> ArrayFacts:
        return self.facts.get(array) or ArrayFacts.unknown(array.type)  # type: ignore[arg-type]

    def _visit(self, op: Op) -> bool:
        """Update what is known of an op's arrays; say whether anything changed."""
        changed = False
        for names, sources in merges(op):
            for source in filter(self.facts.__contains__, sources):
                for name in names:
                    changed |= self._join(name, self.facts[source], self.roots[source])
        if op.kind.name == "scratch":
            changed |= self._join(op.result, _dense(op), frozenset([op.result]))
        elif not op.blocks and op.operands and (source := op.operands[0]) in self.facts:
            changed |= self._join(op.result, _view(op, self.facts[source]), self.roots[source])
        return changed

    def _join(self, value: Value, facts: ArrayFacts, roots: frozenset[Value]) -> bool:
        before = self.facts.get(value), self.roots.get(value)
        self.facts[value] = _common(self.facts.get(value, facts), facts)
        self.roots[value] = self.roots.get(value, roots) | roots
        return before != (self.facts[value], self.roots[value])


def divisor_of(fixed: int | None, divisor: int) -> int:
    """What divides an extent or a stride. Zero stands for "everything", as it does in `gcd`."""
    return divisor if fixed is None else fixed


def _view(op: Op, facts: ArrayFacts) -> ArrayFacts:
    if op.kind.name == "flatten":
        return replace(
            facts, extents=(None,), extent_divisors=(1,), strides=(1,), stride_divisors=(1,)
        )
    if op.kind.name == "strided":
        return _strided(op, facts)
    if op.kind.name != "slice":
        return facts
    axis, (array, start, stop) = op.attrs["axis"], op.operands
    first, last = multiple_of(start), multiple_of(stop)
    stride = divisor_of(facts.strides[axis], facts.stride_divisors[axis])
    extents, divisors = list(facts.extents), list(facts.extent_divisors)
    end = divisor_of(extents[axis], divisors[axis])  # The slice may be cut short there.
    extents[axis], divisors[axis] = None, math.gcd(first, last, end, 16)
    return replace(
        facts,
        extents=tuple(extents),
        extent_divisors=tuple(divisors),
        alignment=math.gcd(facts.alignment, first * stride * array.dtype.itemsize),
        nonempty=False,
    )


def _strided(op: Op, facts: ArrayFacts) -> ArrayFacts:
    extents, strides = op.rest[: len(op.rest) // 2], op.rest[len(op.rest) // 2 :]
    return ArrayFacts(
        tuple(x.constant for x in extents),
        tuple(math.gcd(multiple_of(x), 16) for x in extents),
        tuple(x.constant for x in strides),
        tuple(math.gcd(multiple_of(x), 16) for x in strides),
        facts.alignment,
        self_overlap=not _nests(list(zip(extents, strides, strict=True))),
    )


def _nests(axes: list[tuple[Value, Value]]) -> bool:
    """Whether each stride is seen to step over all that the smaller ones reach.

    Beyond constants, it sees that a stride which is the extent of a dense axis does.
    """
    known = sorted((x for x in axes if x[1].constant is not None), key=lambda x: x[1].constant)
    reach: int | Value | None = 1
    for extent, stride in known + [x for x in axes if x[1].constant is None]:
        step = stride.constant
        if stride is not reach and not (isinstance(reach, int) and (step or 0) >= reach):
            return False
        reach = extent.constant and step and extent.constant * step
        reach = reach or (extent if step == 1 else None)
    return True


def multiple_of(bound: Value, depth: int = 6) -> int:
    """A power of two that divides a slice bound, from the few ops that made it."""
    op = bound.producer
    if op is None or depth == 0 or not bound.dtype.is_integer:
        return 1
    if bound.constant is not None:
        return math.gcd(bound.constant, 128)
    name = op.kind.base.name
    if name not in ("add", "sub", "minimum", "maximum", "mul", "cast", "assume"):
        return 1
    parts = [multiple_of(x, depth - 1) for x in op.operands]
    if name == "assume":
        return math.gcd(math.lcm(op.attrs["divisor"], *parts), 128)
    return math.gcd(math.prod(parts), 128) if name == "mul" else math.gcd(*parts)


def _dense(op: Op) -> ArrayFacts:
    shape = op.attrs["shape"]
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return ArrayFacts(shape, shape, strides, strides, 16, small=True, nonempty=True)


def _common(a: ArrayFacts, b: ArrayFacts) -> ArrayFacts:
    """What holds for both."""

    def agreed(xs: tuple[int | None, ...], ys: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return tuple(x if x == y else None for x, y in zip(xs, ys, strict=True))

    def shared(field: str) -> tuple[int, ...]:
        xs, ys = (
            map(divisor_of, getattr(f, field + "s"), getattr(f, field + "_divisors"))
            for f in (a, b)
        )
        return tuple(math.gcd(x, y) or 16 for x, y in zip(xs, ys, strict=True))

    if a == b:
        return a
    return ArrayFacts(
        agreed(a.extents, b.extents),
        shared("extent"),
        agreed(a.strides, b.strides),
        shared("stride"),
        math.gcd(a.alignment, b.alignment),
        self_overlap=a.self_overlap or b.self_overlap,
        small=a.small and b.small,
    )


def written_params(kernel: Kernel) -> set[int]:
    """The positions of the arrays and lists that the kernel may write through."""
    arrays = Arrays(kernel)
    roots = arrays.by_root(arrays.writes)
    return {i for i, value in enumerate(kernel.body.args) if value in roots}
