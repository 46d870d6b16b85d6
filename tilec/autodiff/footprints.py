"""Proves that two accesses to one array touch different elements.

Along each axis of the array, an access covers a `Span`: a sum of scalar terms, plus a bounded part
that depends on the position in the tile. `gather(x, bid(0) * 128 + arange(128))` and
`load(x, bid(0), 128)` both have the span `128 * bid + [0, 128)`.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tilec.autodiff.activity import downstream
from tilec.ir import ops
from tilec.ir.analysis.flow import Flow, is_loop, nested
from tilec.ir.core import Kernel, Op, OpDef, Value
from tilec.ir.ops.memory import is_window, tile_shape

T = TypeVar("T")
# A scalar, or a loop, which stands for the number of its trip.
Atom = Value | Op


def _sum(a: dict[T, int], b: dict[T, int]) -> dict[T, int]:
    return {key: n for key in a | b if (n := a.get(key, 0) + b.get(key, 0))}


@dataclass(frozen=True)
class Span:
    """`offset`, plus each atom and each coordinate in the tile times its factor."""

    offset: int = 0
    terms: dict[Atom, int] = field(default_factory=dict)
    lanes: dict[int, int] = field(default_factory=dict)  # By the axis of the tile.

    def __add__(self, other: "Span") -> "Span":
        terms, lanes = _sum(self.terms, other.terms), _sum(self.lanes, other.lanes)
        return Span(self.offset + other.offset, terms, lanes)

    def __mul__(self, factor: int) -> "Span":
        terms = {atom: n * factor for atom, n in self.terms.items()}
        lanes = {axis: n * factor for axis, n in self.lanes.items()}
        return Span(self.offset * factor) + Span(0, terms, lanes)

    def bounds(self, shape: Sequence[int]) -> tuple[int, int]:
        """The first element and the one past the last, apart from the terms."""
        reaches = [n * (shape[axis] - 1) for axis, n in self.lanes.items()]
        low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
        return self.offset + low, self.offset + high + 1

    @property
    def key(self) -> Hashable:
        return self.offset, frozenset(self.terms.items()), frozenset(self.lanes.items())

    def reveals_lanes(self, shape: Sequence[int]) -> bool:
        """Whether each factor steps over all that the smaller ones reach."""
        reach = 0
        for step, extent in sorted((abs(n), shape[axis]) for axis, n in self.lanes.items()):
            if step <= reach:
                return False
            reach += step * (extent - 1)
        return True


@dataclass(frozen=True)
class Edge:
    """Along one axis, the elements from `low` up to `high`, each plus the terms."""

    terms: dict[Atom, int]
    low: int
    high: int


Box = list[Edge | None]  # None where the index is not understood.


def hull(boxes: Sequence[Box]) -> Box:
    """A box that holds them all."""
    found: Box = []
    for column in zip(*boxes, strict=True):
        edges = [edge for edge in column if edge and column[0] and edge.terms == column[0].terms]
        if len(edges) < len(column):
            found.append(None)
        else:
            low, high = min(edge.low for edge in edges), max(edge.high for edge in edges)
            found.append(Edge(edges[0].terms, low, high))
    return found


def indices(op: Op, operands: Sequence[Value]) -> Sequence[Value]:
    """Those of an access's `operands` that index the array."""
    return operands[len(op.kind.operands) :]


def increment(loop: Op, channel: int) -> int | None:
    """The constant that each trip adds to a carried integer. `channel` counts from the end."""
    current, step = loop.blocks[-1].args[channel], loop.blocks[-1].results[channel].producer
    if step is None or step.kind not in (ops.add, ops.sub) or not current.dtype.is_integer:
        return None
    a, b = step.operands
    if step.kind is ops.add and b is current:
        a, b = b, a
    if a is not current or b.constant is None or current.dtype.bitwidth < 32:
        return None
    return int(b.constant if step.kind is ops.add else -b.constant)


class Footprints:
    def __init__(self, kernel: Kernel) -> None:
        self.flow = Flow(kernel.body)
        self._spans: dict[Value, Span | None] = {}
        self._inner: dict[Op, set[Value]] = {}  # What may change from trip to trip of a loop.
        self._counters: dict[Op, Atom] = {}  # For each loop, an atom that rises with every trip.
        self._counted: dict[Value, Op] = {}  # The loops whose own index is that atom.
        for op in self.flow.ops:  # In program order, so that no chain of ops recurses.
            if is_loop(op):
                self._enter(op)
            elif len(op.results) == 1 and op.kind in _AFFINE and op.result.dtype.is_integer:
                span = self._affine(op)
                is_exact = span and not _wraps(span, op.result)
                self._spans[op.result] = span if is_exact else _atom(op.result)
        uses = [(x, y) for y, inputs in self.flow.inputs.items() for x in inputs]
        self._changing = downstream((x for inner in self._inner.values() for x in inner), uses)
        own = [
            x for op in self.flow.ops if op.kind is ops.bid or op.kind.effect for x in op.results
        ]
        self._varying = self._changing | downstream(own, uses)  # In time, or from block to block.
        self._sources: dict[Value, set[Value]] = {}
        self._boxes: dict[Op, Box] = {}

    def _span(self, value: Value) -> Span | None:
        return self._spans.get(value) or _atom(value)

    def _enter(self, loop: Op) -> None:
        within = list(nested(loop))
        self._inner[loop] = {x for op in within if is_loop(op) for b in op.blocks for x in b.args}
        self._inner[loop] |= {x for op in within if op.kind.effect for x in op.results}
        self._counters[loop], body = loop, loop.blocks[-1]
        steps = [
            (body.args[i], loop.operands[i], increment(loop, i))
            for i in range(-len(loop.results), 0)
        ]
        if loop.kind is ops.for_ and loop["step"].constant is None:
            self._counters[loop], self._counted[body.args[0]] = body.args[0], loop
        elif loop.kind is ops.for_:
            steps.append((body.args[0], loop["start"], loop["step"].constant))
        for value, first, step in steps:
            if step and (start := self._span(first)):
                self._spans[value] = start + Span(0, {loop: step})

    def _affine(self, op: Op) -> Span | None:
        if op.result.dtype.bitwidth < 32:  # Narrow integers may well wrap.
            return None
        if op.kind is ops.constant:
            return Span(op.attrs["value"])
        if op.kind is ops.iota:
            return Span(lanes={0: 1})
        source = op.operands[0]
        if not source.dtype.is_integer or source.dtype.bitwidth > op.result.dtype.bitwidth:
            return None
        a, b = self._span(source), self._span(op.operands[-1])
        if a is None or b is None:
            return None
        if op.kind is ops.add or op.kind is ops.sub:
            return a + b * (1 if op.kind is ops.add else -1)
        if op.kind is ops.mul:
            if b == Span(b.offset):
                return a * b.offset
            return b * a.offset if a == Span(a.offset) else None
        if op.kind is ops.reshape and a.lanes:
            old, new = (
                [(i, n) for i, n in enumerate(x.shape) if n > 1] for x in (source, op.result)
            )
            if [n for _, n in old] != [n for _, n in new]:
                return None
            moved = {i: j for (i, _), (j, _) in zip(old, new, strict=True)}
            return replace(a, lanes={moved[i]: n for i, n in a.lanes.items() if i in moved})
        return a

    def spans(self, access: Op) -> list[Span | None]:
        """One for each axis of the array, or None where the index is not understood."""
        found = [self._span(index) for index in access.rest]
        if not is_window(access):
            return found
        steps, shape = access.attrs["steps"], tile_shape(access)
        return [
            span and span * steps[axis] + Span(lanes={axis: 1} if shape[axis] > 1 else {})
            for axis, span in enumerate(found)
        ]

    def box(self, access: Op) -> Box:
        if access not in self._boxes:
            shape = tile_shape(access)
            self._boxes[access] = [
                Edge(x.terms, *x.bounds(shape)) if x else None for x in self.spans(access)
            ]
        return self._boxes[access]

    def crowded_axes(self, access: Op) -> list[int]:
        """Two elements of the tile can share an address only if they differ along one of these."""
        shape = tile_shape(access)
        spans = [span for span in self.spans(access) if span and span.reveals_lanes(shape)]
        return [i for i, n in enumerate(shape) if n > 1 and not any(i in x.lanes for x in spans)]

    def is_distinct(self, access: Op) -> bool:
        return not self.crowded_axes(access)

    def is_steady(self, atoms: Sequence[Atom], loop: Op) -> bool:
        """Whether `atoms` are the same in every trip of `loop`."""
        return not any(self._changes_in(atom, loop) for atom in atoms)

    def _changes_in(self, atom: Atom, loop: Op) -> bool:
        if isinstance(atom, Op):
            return atom is loop or loop in self.flow.around(atom)
        if atom in self._changing and atom not in self._sources:
            self._sources[atom] = self.flow.sources([atom])
        return not self._inner[loop].isdisjoint(self._sources.get(atom, ()))

    def apart(self, earlier: Op, later: Op, loop: Op | None = None, trips: int = 1) -> bool:
        """Whether `later` misses what `earlier` touched `trips` or more trips of `loop` before.

        With no loop, both run in the same trip of every loop that holds them both.
        """
        if loop and self._unravels_counter(earlier, later, loop):
            return True
        return self.boxes_apart(self.box(earlier), self.box(later), loop, trips)

    def boxes_apart(self, earlier: Box, later: Box, loop: Op | None, trips: int = 1) -> bool:
        for a, b in zip(earlier, later, strict=True):
            if a is None or b is None or a.terms != b.terms:
                continue
            rest = dict(a.terms)
            step = rest.pop(self._counters[loop], 0) if loop else 0
            if loop and not self.is_steady(list(rest), loop):
                continue
            below, above = a.high - step * trips <= b.low, a.low - step * trips >= b.high
            if (below and step >= 0) or (above and step <= 0):
                return True
        return False

    def _unravels_counter(self, earlier: Op, later: Op, loop: Op) -> bool:
        """Whether both take the tile at `(t // n, t % n)`, where `t` differs in every trip."""
        index = earlier.rest
        same = index == later.rest and is_window(earlier) and is_window(later)
        windows = {(tile_shape(op), op.attrs.get("steps")) for op in (earlier, later)}
        if not same or windows != {(tile_shape(earlier), tile_shape(earlier))}:
            return False
        quotients, remainders = (_divisions(index, kind) for kind in (ops.floordiv, ops.mod))
        for number, divisor in quotients & remainders:
            terms = dict((self._span(number) or Span()).terms)
            if terms.pop(self._counters[loop], 0) and self.is_steady([*terms, divisor], loop):
                return True
        return False

    def axes_apart(self, accesses: Sequence[Op]) -> set[int]:
        """The axes of the grid along which two blocks that touch one element cannot differ."""
        equal: set[Atom] = set()  # In any two accesses that touch one element.
        for edge in filter(None, hull(list(map(self.box, accesses)))):
            equal |= self._revealed(edge.terms, edge.high - edge.low)
        while True:
            quotients, remainders = (_divisions(equal, kind) for kind in (ops.floordiv, ops.mod))
            spans = [self._span(x) for x, by in quotients & remainders if by not in self._varying]
            more = {atom for span in spans if span for atom in self._revealed(span.terms, 1)}
            if more <= equal:
                return {axis for atom in equal if (axis := self._grid_axis(atom)) is not None}
            equal |= more

    def _revealed(self, terms: dict[Atom, int], width: int) -> set[Atom]:
        """The one atom that varies, if its step is at least the width of all the rest."""
        steps = {}
        for atom, step in terms.items():
            bounds = [x.constant for x in atom.operands[:3]] if isinstance(atom, Op) else []
            if isinstance(atom, Op) and atom.kind is ops.for_ and None not in bounds and bounds[2]:
                width += abs(step) * len(range(*bounds)[1:])
            elif isinstance(atom, Op) or atom in self._varying:
                steps[atom] = abs(step)
        return set(steps) if len(steps) == 1 and width <= min(steps.values()) else set()

    def _grid_axis(self, atom: Atom) -> int | None:
        """If `atom` is `bid(axis)`, or counts from there in steps of `num_blocks(axis)`."""
        if isinstance(atom, Op):
            return None
        if loop := self._counted.get(atom):
            axis = _axis_of(loop["start"], ops.bid)
            return axis if axis == _axis_of(loop["step"], ops.num_blocks) else None
        return _axis_of(atom, ops.bid)

    def grid_of(self, access: Op) -> Hashable | None:
        """Accesses with equal grids can meet only at equal positions in their tiles."""
        shape, key = tile_shape(access), []
        for span in self.spans(access):
            if span is None:
                return None
            low, high = span.bounds(shape)
            width = high - low
            shifts = frozenset((atom, n % width) for atom, n in span.terms.items() if n % width)
            if any(isinstance(atom, Op) or atom in self._changing for atom, _ in shifts):
                return None
            key.append((frozenset(span.lanes.items()), shifts, span.offset % width))
        steps = access.attrs.get("steps")
        return (access["array"], shape, steps, *key) if self.is_distinct(access) else None


_AFFINE = {
    *(ops.constant, ops.iota, ops.add, ops.sub, ops.mul),
    *(ops.cast, ops.assume, ops.reshape, ops.broadcast),
}


def _divisions(atoms: Iterable[Atom], kind: OpDef) -> set[tuple[Value, ...]]:
    """The operands of those that are results of this kind of op."""
    makers = [x.producer for x in atoms if isinstance(x, Value)]
    return {tuple(op.operands) for op in makers if op and op.kind is kind}


def _axis_of(x: Value, kind: OpDef) -> int | None:
    return x.producer.attrs["axis"] if x.producer and x.producer.kind is kind else None


def _wraps(span: Span, value: Value) -> bool:
    """Whether the lanes reach so far that the dtype may make two of them equal."""
    low, high = span.bounds(value.shape)
    return high - low > (1 << value.dtype.bitwidth)


def _atom(value: Value) -> Span | None:
    return None if value.shape else Span(0, {value: 1})
