"""Schedules a graph, so that an input's new value goes straight into its memory where it can.

That is safe if no kernel reads the old value after the write, or during it at another position.
If one does, the part that it reads is first set aside. Failing that, the new value is a temporary,
and a last kernel copies it.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilec.graph.model import maths
from tilec.graph.model.index import coordinates
from tilec.graph.model.nodes import Node, Shape, needed_for
from tilec.graph.model.sizes import typical
from tilec.graph.schedule.fusion import MOST_ARRAYS, Demands, behind_views, fuse
from tilec.graph.schedule.groups import Group
from tilec.graph.schedule.layouts import Layouts
from tilec.runtime.refs import dense_strides


@dataclass(frozen=True)
class Schedule:
    nodes: list[Node]
    layouts: Layouts
    kernels: list[Group]
    hosts: dict[Node, Node]  # The input in whose memory a node lies.


def schedule(
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    updates: Mapping[Node, Node],
    strides: Mapping[Node, Shape],
) -> Schedule:
    """`strides` has those of the inputs and outputs. No new value is another's, or an output."""
    nodes = needed_for([*inputs, *outputs, *updates.values()])
    fixed = {**strides, **{x: dense_strides(x.shape) for x in nodes if x.kind == "constant"}}
    late, early, taken = set[Node](), set[Node](), {*outputs, *updates.values()}
    lines = {x: _tenants(x, value, taken) for x, value in updates.items()}
    while True:
        direct = {x: line for x, line in lines.items() if x not in late}
        hosts = {node: x for x, line in direct.items() for node in line}
        kept = {
            after
            for line in direct.values()
            for before, after in itertools.pairwise(line)
            if after.kind == "copy" and after.operands[0] is before and after is not line[-1]
        }
        layouts = Layouts(nodes, fixed | {node: fixed[x] for node, x in hosts.items()})
        results = [*outputs, *updates.values(), *(x for x in hosts if x.kind == "scatter")]
        kernels = fuse(nodes, Demands(results, kept, early), layouts)
        clashes = list(_clashes(kernels, direct, kept))
        if not clashes:
            break
        parts = [(x, _parts_read(kernel, node) - early) for x, node, kernel in clashes]
        late.update(x for x, own in parts if not own)
        early.update(*(own for _, own in parts))
    copiers: dict[str, Group] = {}  # Inputs of one shape share a kernel.
    for x in sorted(late, key=lambda node: node.number):
        final, at = maths.copy(updates[x]), coordinates(x.shape)
        if not (group := copiers.get(repr(x.shape))) or 2 * len(group.stores) >= MOST_ARRAYS:
            kernels.append(group := Group("map", (), x.shape, at))
            copiers[repr(x.shape)] = group
        group.stores[final], group.loads[updates[x]], hosts[final] = at, {at}, x
        group.computes.add(final)
    return Schedule(nodes, layouts, kernels, hosts)


def _tenants(x: Node, value: Node, taken: set[Node]) -> list[Node]:
    """The nodes that lie in the memory of `x` one after another, from itself to its new value."""
    line = [value]
    while line[-1].kind == "scatter":
        line.append(copy := line[-1].operands[0])
        if copy.operands[0].kind != "scatter" or copy.operands[0] in taken:
            break
        taken.add(copy.operands[0])
        line.append(copy.operands[0])
    return [x, *line[::-1]]


def _clashes(
    kernels: Sequence[Group], lines: Mapping[Node, list[Node]], kept: set[Node]
) -> Iterator[tuple[Node, Node, Group]]:
    """Each input, a node in its memory, and a kernel that reads that after it is overwritten."""
    stored_at = {node: i for i, kernel in enumerate(kernels) for node in kernel.stores}
    ends = {
        before: (x, after)
        for x, line in lines.items()
        for before, after in itertools.pairwise(node for node in line if node not in kept)
        if after.kind != "scatter" or before is not after.operands[0]
    }
    for i, kernel in enumerate(kernels):
        for node in kernel.loads.keys() & ends.keys():
            x, heir = ends[node]
            is_in_step = kernel.kind == "map" and kernel.loads[node] == {kernel.stores.get(heir)}
            if i >= stored_at[heir] and not is_in_step:
                yield x, node, kernel


def _parts_read(kernel: Group, whole: Node) -> set[Node]:
    """The smaller nodes by which a kernel first selects from `whole`."""
    return {
        node
        for node in kernel.computes
        if node.kind in ("view", "lookup")
        and behind_views(node.operands[0]) is whole
        and 2 * typical(node.size) <= typical(whole.size)
        and (node.kind == "lookup" or not _is_only_viewed(kernel, node))
    }


def _is_only_viewed(kernel: Group, node: Node) -> bool:
    users = [x for x in kernel.computes if node in x.operands]
    is_table = (x.kind == "view" or (x.kind == "lookup" and x.operands[0] is node) for x in users)
    return node not in kernel.stores and all(is_table)
