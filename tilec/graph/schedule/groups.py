"""The forward half of fusion: each anchor gathers the nodes that follow from it.

An *anchor* is a node that needs a kernel built round it, such as a product or a reduction. That
kernel visits a domain, and a *member* is a node that it computes at one position, its *home*, for
each point of the domain. A node joins the last group that it depends on, if it needs that group's
members only at their homes. So groups run in the order in which they were made.

    relu(x @ w + b)                     product: matmul, add, maximum
    exp(x - max(x)) / sum(exp(...))     rows: max, sub, exp, sum, div
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tilec.graph.model.index import (
    Index,
    Position,
    Variable,
    bind,
    coordinates,
    reshaped,
    unravel,
    variable,
)
from tilec.graph.model.nodes import Node, Shape
from tilec.graph.model.sizes import surely_equal
from tilec.graph.schedule.layouts import Layouts

PRODUCTS = ("product", "attention", "query gradient", "key gradient")
ANCHORS = (*PRODUCTS, "reduce", "scan", "sort", "scatter")
ELEMENTWISE = ("apply", "copy", "random")
# These bound the size of a kernel and of its parameters, and keep the time of fusion linear.
MOST_MEMBERS, MOST_OUTSIDERS, LONGEST_SEARCH, LONGEST_POSITION = 256, 32, 96, 600

Use = tuple[Node, Position]


@dataclass(eq=False)
class Group:
    """The work of one kernel."""

    kind: str  # That of its anchors, or "map" if it has none.
    rank: tuple[int, ...]  # Kernels run in the order of their ranks.
    shape: Shape  # Of the domain.
    position: Position  # Any point of the domain, in the kernel's own variables.
    anchors: list[Node] = field(default_factory=list)
    homes: dict[Node, Position] = field(default_factory=dict)
    rows: dict[Node, Position] = field(default_factory=dict)  # Where each reduction reads.
    outsiders: int = 0  # Roughly how many arrays it reads.
    # The backward half fills these in.
    stores: dict[Node, Position] = field(default_factory=dict)
    loads: dict[Node, set[Position]] = field(default_factory=dict)
    computes: set[Node] = field(default_factory=set)


def is_intricate(position: Position) -> bool:
    return sum(len(index.text) for index in position) > LONGEST_POSITION


def row_position(shape: Shape, axes: Sequence[int], order: Sequence[int]) -> Position:
    """The element in column c of row r, where a row runs along `axes`."""
    found: dict[int, Index] = {}
    for name, reduced in (("r", False), ("c", True)):
        own = [axis for axis in order if (axis in axes) == reduced]
        extents = [shape[axis] for axis in own]
        found |= dict(zip(own, unravel(variable(name, math.prod(extents)), extents), strict=True))
    return tuple(found[axis] for axis in range(len(shape)))


def result_position(node: Node) -> Position:
    """It shares its anchor's variables, but for a last axis that is one of its own."""
    at = coordinates(node.shape)
    if node.label not in ("keys", "values"):
        return at
    # Even with one element, so that no node needs both this and the anchor.
    return (*at[:-1], Index(0, {Variable(node.label, node.shape[-1]): 1}))


def names_in(position: Sequence[Index]) -> set[str]:
    return {x.text for index in position for x in index.variables}


class Grouping:
    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node], layouts: Layouts) -> None:
        self._layouts, self._outputs = layouts, set(outputs)
        self.groups: list[Group] = []
        self.level: dict[Node, int] = {}  # The last group that a node depends on, or -1.
        self.home: dict[Node, Position] = {}  # Of members, and of views that only rearrange one.
        self.in_loops: set[Node] = set()  # Those that follow from a main loop's tile.
        self._latest_rows: dict[tuple[Shape, Shape], int] = {}
        for node in nodes:
            self.level[node] = max((self.level[x] for x in node.operands if node.size), default=-1)
            if not node.size:
                continue
            is_inner = node.kind not in ANCHORS and not self.in_loops.isdisjoint(node.operands)
            if is_inner or node.kind == "tile":
                self.in_loops.add(node)
            elif node.kind == "reduce":
                self._place_reduction(node)
            elif node.kind in ANCHORS:
                self._start(node, node.shape, coordinates(node.shape))
                self._admit(node, len(self.groups) - 1, coordinates(node.shape))
            elif node.kind == "result":
                self._admit(node, self.level[node], result_position(node))
            elif node.kind == "view":
                self._follow_view(node)
            elif node.kind in ELEMENTWISE and self._is_open(self.level[node]):
                self._try_to_join(node)

    def group_of(self, node: Node) -> Group | None:
        """The group of which `node` is a member."""
        level = self.level[node]
        return self.groups[level] if level >= 0 and node in self.groups[level].homes else None

    def _start(self, node: Node, shape: Shape, position: Position) -> None:
        self.groups.append(Group(node.kind, (len(self.groups),), shape, position))

    def _admit(self, node: Node, level: int, home: Position) -> None:
        group = self.groups[level]
        self.level[node] = level
        self.home[node] = group.homes[node] = home
        if node.kind in ANCHORS:
            group.anchors.append(node)
        group.outsiders += sum(self.level[x] < level and x.kind != "full" for x in node.operands)

    def _is_open(self, level: int) -> bool:
        if level < 0:
            return False
        group = self.groups[level]
        has_room = len(group.homes) < MOST_MEMBERS and group.outsiders < MOST_OUTSIDERS
        return has_room and group.kind != "scatter"

    def _follow_view(self, node: Node) -> None:
        (x,), inverse = node.operands, node.attrs["mapping"].inverse
        if inverse is not None and x in self.home:
            values = bind(self.home[x])
            home = tuple(index.substitute(values) for index in inverse)
            if not is_intricate(home):
                self.home[node], level = home, self.level[node]
                is_wanted = node in self._outputs and self._is_open(level)
                if is_wanted and self._is_at_hand(node.reads(home), level):
                    self._admit(node, level, home)

    def _candidates(self, nodes: Sequence[Node], level: int) -> list[Position]:
        """Positions in these nodes, of one shape, that visit each element exactly once."""
        group, shape = self.groups[level], nodes[0].shape
        found = [self.home[x] for x in nodes if x in self.home and self.level[x] == level]
        if surely_equal(math.prod(shape), math.prod(group.shape)):
            found.append(reshaped(group.position, group.shape, shape))
        return found

    def _is_at_hand(self, uses: list[Use], level: int) -> bool:
        """Whether the group can compute these elements from its members at their homes."""
        homes = self.groups[level].homes
        for _ in range(LONGEST_SEARCH):
            if not uses:
                return True
            node, at = uses.pop()
            if is_intricate(at) or (node in homes and homes[node] != at):
                return False
            if self.level[node] == level and node not in homes:
                uses += node.reads(at)
        return False

    def _try_to_join(self, node: Node) -> None:
        level = self.level[node]
        for home in self._candidates(node.operands, level):
            if self._is_at_hand(node.reads(home), level):
                self._admit(node, level, home)
                return

    def _place_reduction(self, node: Node) -> None:
        (x,), axes = node.operands, node.attrs["axes"]
        # Reductions of one shape share a kernel even if neither needs the other.
        level = max(self.level[node], self._latest_rows.get((x.shape, axes), -1))
        at = self._rows_within(node, level) if self._is_open(level) else None
        if at is None:
            level, at = len(self.groups), row_position(x.shape, axes, self._layouts.order(x))
            self._start(node, x.shape, at)
        self._latest_rows[x.shape, axes], self.groups[level].rows[node] = level, at
        home = tuple(Index() if axis in axes else index for axis, index in enumerate(at))
        self._admit(node, level, home)

    def _rows_within(self, node: Node, level: int) -> Position | None:
        """Where a group would read the operand, if its rows are those of this reduction."""
        group, (x,), axes = self.groups[level], node.operands, node.attrs["axes"]
        pairs = (x.size, math.prod(group.shape)), (node.size, group.anchors[0].size)
        same_sizes = all(surely_equal(*pair) for pair in pairs)
        if group.kind != "reduce" or not same_sizes:
            return None
        for at in self._candidates([x], level):
            along = names_in([at[axis] for axis in axes])
            across = names_in([index for axis, index in enumerate(at) if axis not in axes])
            if along <= {"c"} and across <= {"r"} and self._is_at_hand([(x, at)], level):
                return at
        return None
