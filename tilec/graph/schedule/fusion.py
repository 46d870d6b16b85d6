"""The backward half of fusion: what each kernel loads, computes and stores.

Going from the outputs to the inputs, each node knows which kernels use it, and where. A member of
a group is stored if another kernel needs it. Any other node is computed by each kernel that uses
it, unless that would repeat too much work; then it is stored, by a kernel that computes it anyway
or by a new one. A kernel only ever loads what one of a lower rank has stored.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tilec.graph.model.index import Position, coordinates
from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import typical
from tilec.graph.schedule.groups import ANCHORS, PRODUCTS, Group, Grouping, Use, is_intricate
from tilec.graph.schedule.layouts import Layouts

GIVEN = ("input", "constant")
# Computing a node again beats storing it, up to this cost. An op counts 1.
REPEATABLE_COST, LOAD_COST, RANDOM_COST = 16, 6, 100
# For one kernel. LLVM's time grows faster than a kernel's length, and parameters are limited.
MOST_NODES, MOST_ARRAYS = 400, 48
TINY = 64  # Elements, such as a counter's, for which a launch is the whole cost.
TALL = 64  # From so many rows, a product's time is that of the tensor cores.
# Made from so small a share of its bytes, an operand or a mask is never stored.
DEQUANTISED, MASK, MOST_OPERAND_NODES = 3 / 4, 1 / 8, 64


class Demands(NamedTuple):
    outputs: Sequence[Node]
    kept: set[Node]  # Copies that take over the memory of their operand, and so need no kernel.
    early: set[Node]  # To be stored as soon as their operands allow.


def fuse(nodes: Sequence[Node], demands: Demands, layouts: Layouts) -> list[Group]:
    """The kernels, in the order in which they run."""
    return _Fusion(nodes, demands, Grouping(nodes, demands.outputs, layouts)).run()


def behind_views(node: Node) -> Node:
    while node.kind == "view":
        node = node.operands[0]
    return node


def _matrices(node: Node) -> Sequence[Node]:
    """The operands that feed tensor cores, which come first."""
    counts = {"product": 2, "attention": 3, "key gradient": 4, "query gradient": 5}
    return node.operands[: counts[node.kind]]


def _shrinkage(operand: Node) -> float:
    """The bytes from which a little work makes a node, over its own. It may take more than that."""
    top = behind_views(operand)
    found, pending = {top}, [top]
    while pending and len(found) <= MOST_OPERAND_NODES:
        if (node := pending.pop()).kind in ("apply", "view", "lookup"):
            pending += set(node.operands) - found
            found.update(node.operands)
    sources = (x for x in found if x.kind not in ("apply", "view", "lookup", "full", "iota"))
    given, made = (sum(typical(x.size) * x.dtype.itemsize for x in xs) for xs in (sources, [top]))
    return math.inf if pending or not made else given / made


def _is_dequantised(product: Node, operand: Node) -> bool:
    return product.kind == "product" and 0 < _shrinkage(operand) <= DEQUANTISED


class _Fusion:
    def __init__(self, nodes: Sequence[Node], demands: Demands, grouping: Grouping) -> None:
        outputs, self.kept, self.early = demands
        self.nodes, self.grouping = [x for x in nodes if x.size], grouping
        self.maps: list[Group] = []
        self.uses: dict[Node, dict[Group, set[Position]]] = defaultdict(dict)
        self.arrays: dict[Group, int] = defaultdict(int)  # Loads so far, and undecided uses.
        # Tensor cores are fed straight from memory, and a scatter writes into its first operand.
        fed = [
            x
            for n in self.nodes
            if n.kind in PRODUCTS
            for x in _matrices(n)
            if not _is_dequantised(n, x)
        ]
        targets = [node.operands[0] for node in self.nodes if node.kind == "scatter"]
        self.pinned = {
            *outputs,
            *self.early,
            *targets,
            *(n.operands[2] for n in self.nodes if "ragged" in n.attrs),  # Blocks search these.
            *(x for x in map(behind_views, fed) if x.kind != "full"),
        }
        self._release_members()
        self.cost = self._costs()

    def _release_members(self) -> None:
        """Leave to later kernels what they can compute from a member that is stored anyway.

        Without this, a product whose float16 result is normalised would also store it as float32.
        """
        grouping, escapes, derived = self.grouping, set(self.pinned), set[Node]()
        for node in reversed(self.nodes):
            group = grouping.group_of(node)
            for x in map(behind_views, node.operands) if node.kind != "view" else ():
                own = grouping.group_of(x)
                if own and own is not group:
                    escapes.add(x)
            widens = node.label == "cast" and node.dtype.bitwidth > node.operands[0].dtype.bitwidth
            if widens and node in escapes and node not in self.pinned:
                escapes.add(behind_views(node.operands[0]))
        for node in self.nodes:
            group = grouping.group_of(node)
            if group and node.kind == "apply" and node not in self.pinned:
                sources = [behind_views(x) for x in node.operands if x.kind != "full"]
                if all(x in derived or (x in escapes and x in group.homes) for x in sources):
                    derived.add(node)
        for node in derived:
            del grouping.groups[grouping.level[node]].homes[node]

    def _costs(self) -> dict[Node, float]:
        """What computing an element takes, if nothing is stored that need not be."""
        cost: dict[Node, float] = {}
        for node in self.nodes:
            operands = [(x, self._is_in_memory(x)) for x in node.operands if x.size]
            below = sum(LOAD_COST if stored else cost[x] for x, stored in operands)
            if node.label == "broadcast":  # Few elements are loaded, and from the cache.
                below /= 2
            own = {"view": 0, "full": 0, "random": RANDOM_COST}.get(node.kind, 1)
            cost[node] = min(below + own, 2 * RANDOM_COST)
        return cost

    def _is_in_memory(self, node: Node) -> bool:
        return node.kind in GIVEN or node in self.pinned or bool(self.grouping.group_of(node))

    def run(self) -> list[Group]:
        for node in reversed(self.nodes):
            self._decide(node, self.uses.pop(node, {}))
        kernels = [group for group in (*self.grouping.groups, *self.maps) if group.stores]
        return sorted(kernels, key=lambda group: group.rank)

    def _decide(self, node: Node, uses: dict[Group, set[Position]]) -> None:
        level, owner = self.grouping.level[node], self.grouping.group_of(node)
        # What depends on a group can only be stored after that group, which must compute it.
        outside = {group: places for group, places in uses.items() if group.rank != (level,)}
        stored = node.kind in GIVEN or node in self.kept
        if not stored and (node in self.pinned or outside):
            if owner:
                owner.stores[node] = owner.homes[node]
            elif self._is_worth_storing(node, outside):
                owner = self._find_storer(node, outside)
                owner.stores[node] = owner.position
            if owner:
                stored = True
                uses.setdefault(owner, set()).add(owner.stores[node])
                self.arrays[owner] += 2
        for group, places in uses.items():
            if stored and group in outside and group is not owner:
                group.loads[node] = places
                continue
            group.computes.add(node)
            self.arrays[group] -= len(places)
            for at in places:
                for x, inner in self._reads(group, node, at):
                    known = self.uses[x].setdefault(group, set())
                    self.arrays[group] += inner not in known
                    known.add(inner)

    def _reads(self, group: Group, node: Node, at: Position) -> list[Use]:
        if node.kind == "reduce":
            return [(node.operands[0], group.rows[node])]
        if node.kind == "result":
            return [(node.operands[0], group.position)]
        if node.kind in ANCHORS:
            return [(x, coordinates(x.shape)) for x in node.operands]
        return [(x, inner) for x, inner in node.reads(at) if x.kind != "full"]

    def _is_worth_storing(self, node: Node, uses: dict[Group, set[Position]]) -> bool:
        if node in self.pinned:
            return True
        if not node.operands or node in self.grouping.in_loops:
            return False
        if any(is_intricate(at) for places in uses.values() for at in places):
            return True
        if node.kind == "view":
            return False
        if any(group.kind in PRODUCTS[1:] for group in uses):  # One of attention's.
            is_matrix = sum(n != 1 for n in node.shape[-2:]) == 2
            if node.kind == "lookup" and not is_matrix:  # Its assertion would slow the main loop.
                return True
            if is_matrix and _shrinkage(node) <= MASK and not any(map(self._is_full, uses)):
                return False
        # An assertion is a call, and `ptxas` then serialises every `wgmma` of the kernel.
        is_tall = any(x.kind == "product" and typical(x.shape[1]) >= TALL for x in uses)
        if is_tall and node.label in ("lookup", "check") and _shrinkage(node) > DEQUANTISED:
            return True
        is_repeated = sum(map(len, uses.values())) > 1 and self.cost[node] > REPEATABLE_COST
        return is_repeated or any(map(self._is_full, uses))

    def _is_full(self, group: Group) -> bool:
        return len(group.computes) >= MOST_NODES or self.arrays[group] >= MOST_ARRAYS

    def _find_storer(self, node: Node, uses: dict[Group, set[Position]]) -> Group:
        level = self.grouping.level[node]
        if node in self.early:
            candidates = []
        elif uses:  # The first kernel to need it, if that computes each element once.
            first = min(uses, key=lambda group: group.rank)
            fits = first.kind in ("map", "reduce") and uses[first] == {first.position}
            candidates = [first] if fits else []
        else:  # An output that nothing reads can go with another.
            recent = self.maps[-MOST_ARRAYS if typical(node.size) <= TINY else -1 :]
            candidates = [group for group in reversed(recent) if group.rank[0] == level]
        for group in candidates:
            if repr(group.shape) == repr(node.shape) and not self._is_full(group):
                return group
        self.maps.append(Group("map", (level, node.number), node.shape, coordinates(node.shape)))
        return self.maps[-1]
