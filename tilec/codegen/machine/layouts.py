"""Finds the thread layout in which each tile in registers is best kept.

Ops that work best in one layout are *anchors*. Each floods its layout through the values around
it, and the first to reach a value stays. This is advice, never a matter of correctness: `placing`
converts for a use that needs another layout.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

from tilec.codegen.analysis.values import VIEWS, size_of, to_operand
from tilec.codegen.layout.access import Access, in_order_of, in_row_major
from tilec.codegen.layout.atoms import Product
from tilec.codegen.layout.linear import Layout
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.types import is_unplaced, shared_type
from tilec.ir import ops
from tilec.ir.analysis.flow import Flow, merges
from tilec.ir.bits import stretched_bits
from tilec.ir.core import Op, Value
from tilec.ir.types import TileType

WRITES = (machine.to_shared, machine.write_stage)
MOST_PACKED_BITS = 4  # A word has up to 16 parts.


def advise_layouts(flow: Flow, threads: int, on_demand: set[Value]) -> dict[Value, Layout]:
    """`on_demand` are the tiles that each use makes for itself."""
    graph = _Graph(flow, on_demand)
    for value, layout in _anchors(flow, threads):
        graph.flood(value, layout)
    return graph.layouts


def reduced(op: Op) -> Layout:
    """From the element numbers of a reduction's operand to those of its result."""
    return Layout(stretched_bits(op.results[0].shape, op.rest[0].shape))


class _Graph:
    def __init__(self, flow: Flow, on_demand: set[Value]) -> None:
        self.on_demand = on_demand
        self.layouts: dict[Value, Layout] = {}
        # An edge with no map joins values that are best in the very same layout.
        self.edges: defaultdict[Value, list[tuple[Value, Layout | None]]] = defaultdict(list)
        for op in flow.ops:
            self._connect(op)

    def _in_registers(self, value: Value) -> bool:
        return is_unplaced(value) and value not in self.on_demand

    def _join(self, values: list[Value]) -> None:
        held = list(filter(self._in_registers, values))
        for other in held[1:]:
            self.edges[held[0]].append((other, None))
            self.edges[other].append((held[0], None))

    def _connect(self, op: Op) -> None:
        for names, sources in merges(op):
            self._join(names + sources)
        if op.kind.elementwise or "access" in op.attrs or op.kind in (ops.scan, ops.reshape):
            self._join(op.operands + op.results)
        elif op.kind in (ops.flip, ops.take):
            self._join([op.operands[-1], op.result])
        elif op.kind is ops.scatter_add:
            self._join(op.operands)
        elif op.kind in machine.PRODUCTS:
            self._join([op["acc"], op.result])
        elif op.kind is machine.wgmma_wait:
            for pair in zip(op.rest, op.results, strict=False):
                self._join(list(pair))
        elif op.kind is ops.reduce:
            self._join(op.rest)
            for x in op.rest:
                self.edges[x] += [(result, reduced(op)) for result in op.results]
        elif op.kind in VIEWS:
            self.edges[op.result].append((op["x"], to_operand(op)))
            if op.kind is ops.permute:
                self.edges[op["x"]].append((op.result, to_operand(op).inverse(size_of(op.result))))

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
    products = [op for op in flow.ops if op.kind in machine.PRODUCTS]
    products.sort(key=lambda op: (op.kind is machine.mma_fma, -len(flow.loops_around(op))))
    for op in products:
        yield op.result, op.attrs["choice"].accumulator
    for op in flow.ops:
        if op.kind in machine.TENSOR_MOVES:
            yield [*op.operands, *op.results][-1], op.attrs["layout"]
    for op in products:
        for name in "ab":
            if is_unplaced(op[name]):
                yield op[name], operand_layout(op, name)

    for op in flow.ops:
        if op.kind is machine.locate_gather:
            yield from ((x, op.attrs["layout"]) for x in op.operands if is_unplaced(x))
        elif op.kind in WRITES and (turning := _turning_layout(op, threads)):
            yield op["x"], turning
        elif op.kind is machine.write_stage and _is_unpacked(flow, op["x"], threads):
            # Reading its words in vectors, each lane would write to the same banks.
            target = op.attrs["swizzled"]
            yield op["x"], in_order_of(op["x"].type, target.layout).coalesced(threads, 0)

    # Then the largest tiles. At each size, accesses go first: those in the deepest loop, and of
    # those the widest dtype. The default goes last.
    ranked: list[tuple[tuple[int, ...], Value, Access, int | None]] = []
    for op in flow.ops:
        depth, args = len(flow.loops_around(op)), (x for block in op.blocks for x in block.args)
        if packed := _packed_access(op, threads):
            ranked.append(((-size_of(op.result), 1, 0), op.result, packed, 0))
        for x in filter(is_unplaced, (*op.results, *op.operands, *args)):
            assert isinstance(x.type, TileType)
            access, value = op.attrs.get("access"), x
            if op.kind.elementwise and x in op.operands:
                # What is read from shared memory has no layout of its own to pass on.
                access, value = _staged_access(x), op.result
            rank = (-size_of(x), -depth, -access.itemsize) if access else (-size_of(x), 2, 0)
            prefer = None if op.kind in machine.GLOBAL.values() else 0
            ranked.append((rank, value if access else x, access or in_row_major(x.type), prefer))
    for _, value, best, prefer in sorted(ranked, key=lambda row: row[0]):
        yield value, best.coalesced(threads, prefer)


def _turning_layout(write: Op, threads: int) -> Layout | None:
    """For words that are read from shared memory along one axis, and written along another.

    Each thread reads vectors, and the lanes lie along the new rows. Neither then has conflicts.
    """
    maker, target = write["x"].producer, write.attrs["swizzled"]
    operands = maker.operands if maker and maker.kind.elementwise and target.itemsize == 4 else []
    source = next(filter(None, map(_staged_access, operands)), None)
    if source is None or source.order[:1] == target.order[:1]:
        return None
    by_words = Access(target.shape, target.order, len(target.order), 0, target.itemsize)
    return by_words.coalesced(threads, sum(source.order[: source.vector]))


def _source_map(x: Value) -> Layout | None:
    """From the elements of a tile to where they come from, if that is a view or shared memory."""
    maker = x.producer
    if maker and maker.kind is machine.from_shared and (shared := shared_type(maker["x"])):
        return shared.layout
    return to_operand(maker) if maker and maker.kind is ops.broadcast else None


def _packed_access(op: Op, threads: int) -> Access | None:
    """For a shift or a choice that unpacks words: a thread that has a word takes all its parts."""
    unpacks = op.kind in (ops.shr, ops.where) and op.result.dtype.is_integer
    source = _source_map(op["x"]) if unpacks else None
    if source is None or not 0 < source.columns.count(0) <= MOST_PACKED_BITS:
        return None
    words = in_order_of(op["x"].type, source)
    return words if words.size >= threads else None


def _is_unpacked(flow: Flow, x: Value, threads: int) -> bool:
    makers = (y.producer for y in flow.sources([x]) if size_of(y) == size_of(x))
    return any(op and _packed_access(op, threads) for op in makers)


def _staged_access(x: Value) -> Access | None:
    source = _source_map(x)
    return in_order_of(x.type, source) if source and all(source.columns) else None


def operand_layout(product: Op, name: str) -> Layout:
    choice = product.attrs["choice"]
    return Product(product).operand_layout(choice.atom, name, choice.accumulator)
