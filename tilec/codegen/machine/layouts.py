"""Gives each tile in registers a thread layout, once.

Ops that work best in one layout are *anchors*. Each floods its layout through the values around
it, and the first to reach a value stays. This is advice, never a matter of correctness: a use that
wants another layout converts.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

from tilec.codegen.layout.access import FIRST_INDEX, in_row_major
from tilec.codegen.layout.atoms import Product
from tilec.codegen.layout.linear import Layout
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.values import VIEWS, free_values, shared_layout, size_of, to_operand
from tilec.ir import ops
from tilec.ir.analysis.flow import Flow, merges
from tilec.ir.bits import stretched_bits
from tilec.ir.core import Op, Value
from tilec.ir.types import TileType


def assign_layouts(flow: Flow, threads: int) -> dict[Value, Layout]:
    graph = _Graph(flow)
    for value, layout in _anchors(flow, threads):
        graph.flood(value, layout)
    return graph.layouts


def reduced(op: Op) -> Layout:
    """From the element numbers of a reduction's operand to those of its result."""
    return Layout(stretched_bits(op.results[0].shape, op.operands[0].shape))


class _Graph:
    def __init__(self, flow: Flow) -> None:
        self.free = free_values(flow.ops)
        self.layouts: dict[Value, Layout] = {}
        # An edge with no map joins values that are best in the very same layout.
        self.edges: defaultdict[Value, list[tuple[Value, Layout | None]]] = defaultdict(list)
        for op in flow.ops:
            self._connect(op)

    def _in_registers(self, value: Value) -> bool:
        return size_of(value) > 1 and value not in self.free and shared_layout(value) is None

    def _join(self, values: list[Value]) -> None:
        held = list(filter(self._in_registers, values))
        for other in held[1:]:
            self.edges[held[0]].append((other, None))
            self.edges[other].append((held[0], None))

    def _connect(self, op: Op) -> None:
        for names, sources in merges(op):
            self._join(names + sources)
        indexed = op.attrs.get("kind", op.kind) in FIRST_INDEX
        if op.kind.elementwise or indexed or op.kind in (ops.scan, ops.reshape):
            self._join(op.operands + op.results)
        elif op.kind is ops.mma:
            self._join([op.operands[2], op.result])
        elif op.kind is machine.mma_wait:
            for pair in zip(op.operands, op.results, strict=True):
                self._join(list(pair))
        elif op.kind is ops.reduce:
            self._join(op.operands)
            for x in op.operands:
                self.edges[x] += [(result, reduced(op)) for result in op.results]
        elif op.kind in VIEWS:
            self.edges[op.result].append((op.operands[0], to_operand(op)))
            if op.kind is ops.permute:
                back = to_operand(op).inverse(size_of(op.result))
                self.edges[op.operands[0]].append((op.result, back))

    def flood(self, start: Value, layout: Layout) -> None:
        queue = deque([(start, layout)])
        while queue:
            value, layout = queue.popleft()
            if value in self.layouts or not self._in_registers(value):
                continue
            self.layouts[value] = layout
            for other, mapping in self.edges[value]:
                if mapping is None:  # First, so that no back edge ever converts.
                    queue.appendleft((other, layout))
                else:
                    queue.append((other, layout.then(mapping)))


def _anchors(flow: Flow, threads: int) -> Iterator[tuple[Value, Layout]]:
    products = [op for op in flow.ops if op.kind is ops.mma]
    products.sort(key=lambda op: (op.attrs["atom"] is None, -len(flow.loops_around(op))))
    for op in products:
        yield op.result, op.attrs["layout"]
    for op in products:
        atom, accumulator = op.attrs["atom"], op.attrs["layout"]
        for name, value in zip("ab", op.operands, strict=False):
            if atom is not None and getattr(atom, name):
                yield value, Product(op).operand_layout(atom, name, accumulator)

    # Then the largest tiles. At each size the widest dtype goes first, and the default last.
    ranked = []
    for op in flow.ops:
        tiles = [x for x in (*op.results, *op.operands) if size_of(x) > 1]
        if "access" in op.attrs:
            prefer = 0 if op.kind is machine.ring_copy else None
            ranked += [(x, -op.attrs["access"].itemsize, op.attrs["access"], prefer) for x in tiles]
            continue
        for x in tiles + [x for block in op.blocks for x in block.args if size_of(x) > 1]:
            assert isinstance(x.type, TileType)
            ranked.append((x, 1, in_row_major(x.type), 0))
    for value, _, access, prefer in sorted(ranked, key=lambda row: (-size_of(row[0]), row[1])):
        yield value, access.coalesced(threads, prefer)
