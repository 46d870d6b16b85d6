"""Finds, for each load, the stores of the same block that it may see.

Stores to one address form a `Site`. The sites of an array are the leaves of a tree, whose every
node knows the box that holds all below it. A load passes over each node that is out of its reach,
so n updates of n tiles take n log n comparisons.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from tilec.autodiff.errors import refuse
from tilec.autodiff.footprints import Box, Footprints, hull
from tilec.ir import ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.core import Effect, Op, Value
from tilec.ir.ops.memory import is_window, tile_shape
from tilec.ir.types import ArrayType

MAX_SITES = 8  # That a load chooses among, where `recording` can do without the choice.

# Stores, in program order, of which each overwrites all that the others wrote in the same trip.
Site = tuple[Op, ...]


@dataclass(frozen=True)
class _Node:
    array: Value | None  # None if the stores go through several views.
    box: Box
    first: Op
    loops: frozenset[Op]  # Those around any of the stores.
    children: Sequence[_Node] = ()
    site: Site = ()


def visible_sites(
    arrays: Arrays, footprints: Footprints
) -> tuple[dict[Op, list[Site]], set[Value]]:
    """The sites for each load that may see any, and the arrays that are to be recorded instead.

    What cannot be forwarded to its load is refused.
    """
    hazards, writes = _Hazards(footprints), defaultdict(list)
    for op in arrays.writes:
        for region in arrays.regions(op["array"]):
            writes[region].append(op)
    trees, seen = {region: hazards.tree(stores) for region, stores in writes.items()}, {}
    recordable, recorded = _recordable(arrays, hazards), set[Value]()
    for load in arrays.accesses:
        roots = arrays.roots.get(load["array"], frozenset())
        if load.kind.effect is Effect.READ and recorded.isdisjoint(roots):
            regions = arrays.regions(load["array"]) & trees.keys()
            sites = {site[0]: site for r in regions for site in hazards.search(load, trees[r])}
            if len(sites) > MAX_SITES and roots <= recordable:
                recorded |= roots
            elif sites:
                seen[load] = [sites[op] for op in sorted(sites, key=hazards.order.__getitem__)]
    seen = {
        op: found for op, found in seen.items() if recorded.isdisjoint(arrays.roots[op["array"]])
    }
    for load, found in seen.items():
        for site in found:
            hazards.check_forwardable(load, site[0])
    return seen, recorded


def _recordable(arrays: Arrays, hazards: _Hazards) -> set[Value]:
    """The array parameters whose stores can be repeated exactly, and whose loads can be kept.

    A load can be if it runs once at most, or if its loops begin after the last store.
    """
    found = {x for roots in arrays.roots.values() for x in roots if isinstance(x.type, ArrayType)}
    ends = {
        root: hazards.order[stores[-1]] for root, stores in arrays.by_root(arrays.writes).items()
    }
    for op in arrays.accesses:
        roots = arrays.roots.get(op["array"], frozenset())
        if op.kind.effect is Effect.READ:
            loops = hazards.flow.loops_around(op)
            fits = not loops or all(ends.get(x, -1) < hazards.order[loops[-1]] for x in roots)
        else:
            fits = not op.results and hazards.footprints.is_distinct(op)
        if not fits or len(roots) > 1:
            found -= roots
    return found


class _Hazards:
    def __init__(self, footprints: Footprints) -> None:
        self.footprints, self.flow = footprints, footprints.flow
        self.order = {op: i for i, op in enumerate(self.flow.ops)}

    def _moves_in(self, store: Op, loop: Op) -> bool:
        data = 1 if is_window(store) else 2  # The position of the operand that is stored.
        address = [x for i, x in enumerate(store.operands) if i != data]
        return not self.footprints.is_steady(address, loop)

    def _address(self, store: Op) -> Hashable:
        spans = self.footprints.spans(store)
        if store.results or None in spans:
            return store
        mask = None if is_window(store) else store["mask"].constant or store["mask"]
        loops = [loop for loop in self.flow.loops_around(store) if self._moves_in(store, loop)]
        window = tile_shape(store), store.attrs.get("steps")
        return store["array"], mask, window, *loops, *(span and span.key for span in spans)

    def tree(self, stores: list[Op]) -> _Node:
        sites, groups = defaultdict(list), defaultdict(list)
        for store in stores:
            sites[self._address(store)].append(store)
        for site in sites.values():
            loops = frozenset(loop for op in site for loop in self.flow.loops_around(op))
            box, array = self.footprints.box(site[0]), site[0]["array"]
            alike = array, *(edge and frozenset(edge.terms.items()) for edge in box)
            groups[alike].append(_Node(array, box, site[0], loops, site=tuple(site)))
        for leaves in groups.values():
            leaves.sort(key=lambda leaf: [edge.low for edge in leaf.box if edge])
        return self._join([self._join(leaves) for leaves in groups.values()])

    def _join(self, nodes: list[_Node]) -> _Node:
        if len(nodes) == 1:
            return nodes[0]
        a, b = self._join(nodes[: len(nodes) // 2]), self._join(nodes[len(nodes) // 2 :])
        array = a.array if a.array is b.array else None
        first = min(a.first, b.first, key=self.order.__getitem__)
        return _Node(array, hull([a.box, b.box]) if array else [], first, a.loops | b.loops, (a, b))

    def search(self, load: Op, node: _Node) -> Iterator[Site]:
        if node.site:
            precedes = any(self._precedes(store, load) for store in node.site)
        else:
            precedes = self.order[node.first] < self.order[load]
        loops = [loop for loop in self.flow.loops_around(load) if loop in node.loops]
        if not all(
            self._apart(node, load, loop) for loop in ([None, *loops] if precedes else loops)
        ):
            yield from [node.site] if node.site else ()
            for child in node.children:
                yield from self.search(load, child)

    def _precedes(self, store: Op, load: Op) -> bool:
        """Whether the store can run first, within one trip of the loops around both."""
        flow = self.flow
        if self.order[store] > self.order[load]:
            return False
        sides = {flow.parent.get(op): flow.block_of[op] for op in (store, *flow.around(store))}
        return not any(
            (owner := flow.parent.get(op)) in sides
            and owner is not None
            and owner.kind is ops.if_
            and sides[owner] is not flow.block_of[op]
            for op in (load, *flow.around(load))
        )

    def _apart(self, node: _Node, load: Op, loop: Op | None) -> bool:
        if node.site:
            return self._misses(node.first, load, loop)
        footprints = self.footprints
        same = self._is_same_array(node.array, load, loop)
        return same and footprints.boxes_apart(node.box, footprints.box(load), loop)

    def _is_same_array(self, array: Value | None, load: Op, loop: Op | None) -> bool:
        own = load["array"]
        return array is own and (loop is None or self.footprints.is_steady([own], loop))

    def _misses(self, store: Op, load: Op, loop: Op | None, trips: int = 1) -> bool:
        same = self._is_same_array(store["array"], load, loop)
        return same and self.footprints.apart(store, load, loop, trips)

    def check_forwardable(self, load: Op, store: Op) -> None:
        grid = self.footprints.grid_of(store)
        fits = not store.results and grid is not None and grid == self.footprints.grid_of(load)
        loops = self.flow.loops_around(store)
        if not fits or not all(self._latest_suffices(load, store, loop) for loop in loops):
            where = f":\n{store.loc.excerpt()}\nThe load is here:" if store.loc else ""
            reason = f"a load may read what the same block has written before{where}"
            raise refuse(load, reason, "keep the value in a variable, or split the kernel in two")

    def _latest_suffices(self, load: Op, store: Op, loop: Op) -> bool:
        if not self.footprints.is_steady([store["array"]], loop):
            return False
        if not self._moves_in(store, loop):
            return True
        # A load above the store may read the trip before, as a recurrence does.
        follows = self.order[load] < self.order[store] and loop is self.flow.loops_around(store)[0]
        return loop in self.flow.around(load) and self._misses(store, load, loop, 1 + follows)
