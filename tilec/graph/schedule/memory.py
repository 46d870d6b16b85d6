"""Gives each stored node its memory. Temporaries whose lifetimes do not meet share a buffer."""

from collections import defaultdict
from collections.abc import Sequence

from tilec.graph.model.nodes import Node
from tilec.graph.model.sizes import Size, surely_less, typical
from tilec.graph.schedule.updates import Schedule
from tilec.ir.dtypes import DType
from tilec.runtime.refs import Ref


def assign_memory(schedule: Schedule, lasting: Sequence[Node]) -> tuple[dict[Node, Ref], list[Ref]]:
    """Where each node lies, and the buffers for temporaries.

    The `lasting` nodes have the first buffers, in order, and those for temporaries follow.
    """
    kernels, layouts = schedule.kernels, schedule.layouts
    refs = {x: Ref(i, x.dtype, x.shape, layouts.strides(x)) for i, x in enumerate(lasting)}
    refs |= {node: refs[host] for node, host in schedule.hosts.items()}
    # A scatter finishes what another kernel began, in the same memory.
    heirs = {x.operands[0]: x for k in kernels for x in k.stores if x.kind == "scatter"}
    last_reader = {x: kernel for kernel in kernels for x in kernel.loads}
    buffers: dict[int, Ref] = {}
    idle: dict[DType, list[int]] = defaultdict(list)

    def take(node: Node) -> int:
        """The smallest idle buffer that is large enough; or else the largest, which grows."""
        size = node.size
        sizes = {n: buffers[n].size for n in idle[node.dtype] if _is_like(buffers[n].size, size)}
        fitting = [number for number in sizes if surely_less(size, sizes[number] + 1)]
        smaller = [number for number in sizes if surely_less(sizes[number], size)]
        if fitting or smaller:
            number = min(fitting or smaller, key=lambda n: abs(typical(sizes[n] - size)))
            idle[node.dtype].remove(number)
        else:
            number = len(lasting) + len(buffers)
        buffers[number] = Ref(number, node.dtype, (sizes[number] if fitting else size,), (1,))
        return number

    for kernel in kernels:
        for node in sorted(kernel.stores, key=lambda node: node.number):
            final = heirs.get(node, node)
            if final not in refs:
                refs[final] = Ref(take(final), final.dtype, final.shape, layouts.strides(final))
            refs[node] = refs[final]
        for node in sorted(kernel.loads, key=lambda node: node.number):
            if last_reader[node] is kernel and node not in heirs and refs[node].buffer in buffers:
                idle[node.dtype].append(refs[node].buffer)
    return refs, sorted(buffers.values(), key=lambda ref: isinstance(ref.size, Size))


def _is_like(a: int, b: int) -> bool:
    """Buffers of fixed size keep to themselves and come first, so that their places are fixed."""
    return isinstance(a, Size) == isinstance(b, Size)
