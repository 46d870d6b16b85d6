"""Gives every tile in registers its layout, and makes each change of layout an op.

Each op asks for its operands in the layouts that it needs. A tile that has another is converted. A
view, a rematerialised tile or a tile in shared memory is made or read anew, just before its use.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilec.codegen.analysis.demand import Demand, product_needs
from tilec.codegen.analysis.values import VIEWS, bytes_of, rematerialised_tiles, size_of, to_operand
from tilec.codegen.layout import exchange, indexing
from tilec.codegen.layout.access import Access, in_row_major
from tilec.codegen.layout.linear import LANE_BITS, Layout, in_every_thread
from tilec.codegen.layout.shared import VECTOR_BYTES, Buffer
from tilec.codegen.layout.trim import Trim
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.layouts import advise_layouts, operand_layout, reduced
from tilec.codegen.machine.types import RegisterType, is_unplaced, shared_type
from tilec.ir import ops
from tilec.ir.analysis.flow import Flow, controls
from tilec.ir.bits import axis_bits, log2, lowest_bit
from tilec.ir.core import Block, Builder, Kernel, Op, OpDef, Value
from tilec.ir.rewrite import twin
from tilec.ir.types import TileType, Type

Layouts = Sequence[Layout | None]  # None for whatever is not a tile in registers.


def place_tiles(kernel: Kernel, threads: int) -> Kernel:
    return Kernel(kernel.name, kernel.params, _Placer(kernel.body, threads, {}).block(kernel.body))


def _needed_by(demand: Demand, op: Op) -> dict[Value, tuple[int, ...]] | None:
    """Of padded tiles, for the ops that machine IR adds."""
    if op.kind in machine.PRODUCTS:
        return product_needs(op, op.attrs["choice"].atom)
    if op.kind in (machine.to_shared, machine.write_stage):
        return {op["x"]: op.attrs["swizzled"].extents or op["x"].shape}
    if op.kind is machine.from_tensor:
        return {op.result: op.attrs["extents"] or op.result.shape}
    if op.kind is machine.wgmma_wait:
        return {x: demand.so_far(result) for x, result in zip(op.rest, op.results, strict=False)}
    return None


class _Placer:
    """For the code of one partition. `values` maps the values that are made where they stand."""

    def __init__(self, body: Block, threads: int, values: dict[Value, Value]) -> None:
        self.threads, self.values, self.flow = threads, values, Flow(body)
        read = (op.result for op in self.flow.ops if op.kind is machine.from_shared)
        read = (x for x in read if size_of(x) > 1)
        self.on_demand = rematerialised_tiles(self.flow.ops).union(filter(is_unplaced, read))
        is_divided = any(op.kind is machine.specialise for op in body.ops)
        self.advice = {} if is_divided else advise_layouts(self.flow, threads, self.on_demand)
        self.demand = Demand(self.flow, _needed_by)
        self.made: dict[tuple[Value, Layout], Value] = {}  # In the blocks that are open.

    def _typed(self, old: Value, layout: Layout | None) -> Type:
        if layout is None or size_of(old) == 1:
            return old.type
        trim = Trim.of(old.shape, self.demand[old])
        return RegisterType(old.dtype, old.shape, layout=layout, trim=trim)

    def block(self, old: Block, variables: Sequence[Value] = ()) -> Block:
        """Its results are left in the layouts of `variables`, if it has any."""
        new = Block([Value(self._typed(x, self.advice.get(x))) for x in old.args])
        self.values.update(zip(old.args, new.args, strict=True))
        outside = len(self.made)
        with Builder(new) as builder:
            for op in old.ops:
                builder.loc = op.loc
                is_view = op.kind in VIEWS and size_of(op.result) > 1
                if not is_view and self.on_demand.isdisjoint(op.results):
                    self.values.update(zip(op.results, self._place(op), strict=True))
            layouts = [self.advice.get(x) for x in variables] or [None] * len(old.results)
            new.results = list(map(self.get, old.results, layouts))
        while len(self.made) > outside:
            self.made.popitem()
        return new

    def _place(self, op: Op) -> Sequence[Value]:
        if op.kind is machine.specialise:
            pairs = zip(op.blocks, op.attrs["partitions"], strict=True)
            blocks = [_Placer(old, x.threads, self.values).block(old) for old, x in pairs]
            return self._append(op, [], [], blocks).results
        if op.kind in machine.GLOBAL.values():
            return self._access(op)
        takes, gives = self._needs(op)
        operands = list(map(self.get, op.operands, takes))
        variables = [op.results if controls(op) else () for _ in op.blocks]
        if op.kind is ops.while_:
            variables[0] = ()
        new = self._append(op, operands, gives, list(map(self.block, op.blocks, variables)))
        if op.kind in machine.BUFFERED:
            new.kind, new.attrs["buffers"] = machine.BUFFERED[op.kind], _buffers(new)
        if op.kind in machine.INDEXING:
            new.kind, new.attrs["buffers"] = machine.INDEXING[op.kind], indexing.buffers(op, takes)
        return new.results

    def _needs(self, op: Op) -> tuple[Layouts, Layouts]:
        """The layouts of an op's operands and of its results."""
        count, advised = len(op.operands), [self.advice.get(x) for x in op.results]
        if op.kind in machine.PRODUCTS:
            factors = [operand_layout(op, x) if is_unplaced(op[x]) else None for x in "ab"]
            scales = [operand_layout(op, x) for x in ("of_a", "of_b")[: len(op.rest)]]
            total = op.attrs["choice"].accumulator
            return [*factors, total, *scales], [total]
        if controls(op):
            return [None] * len(op.kind.operands) + advised[: len(op.rest)], advised
        if op.kind in (ops.reduce, ops.scan):
            layout = self._any_layout(op.rest + op.results if op.kind is ops.scan else op.rest)
            result = layout if op.kind is ops.scan else layout.then(reduced(op))
            return [layout] * count, [result] * count
        if op.kind in machine.INDEXING:
            result = self._any_layout(op.results)
            if op.kind is ops.scatter_add:
                return [self._any_layout(op.operands)] * 2, [result]
            return [self._any_layout([op["x"]]), result][-count:], [result]
        if op.kind is machine.to_shared:
            chosen = op.attrs["layout"] or self._own_layout([op["x"]])
            return [chosen or self._for_writing(op)], [None]
        if op.kind is machine.write_stage:
            return [None, self._own_layout([op["x"]]) or self._for_writing(op)], []
        if op.kind in (*machine.TENSOR_MOVES, machine.scales_to_tensor):
            return [None, op.attrs["layout"]], [op.attrs["layout"]]
        if op.kind is machine.locate_gather:
            return [op.attrs["layout"]] * count, [None]
        if op.kind.elementwise:
            return advised * count, advised
        own = [self._any_layout([x]) if is_unplaced(x) else None for x in op.operands]
        return own, own[: len(advised)] if op.kind is machine.wgmma_wait else advised

    def _own_layout(self, values: Sequence[Value]) -> Layout | None:
        """The layout of the first of `values` that has one."""
        for value in values:
            if size_of(value) == 1 and isinstance(value.type, TileType):
                return in_every_thread(self.threads)
            if (held := self.values.get(value)) and isinstance(held.type, RegisterType):
                return held.type.layout
            if value in self.advice:
                return self.advice[value]
        return None

    def _any_layout(self, values: Sequence[Value]) -> Layout:
        return self._own_layout(values) or in_row_major(values[0].type).coalesced(self.threads, 0)

    def _for_writing(self, op: Op) -> Layout:
        """For a tile on its way to shared memory that has no layout of its own."""
        swizzled, maker = op.attrs["swizzled"], op["x"].producer
        order = rows = swizzled.order
        count = min(log2(VECTOR_BYTES // swizzled.itemsize), len(order))
        if maker and maker.kind is machine.from_shared and (source := shared_type(maker["x"])):
            # A tile that is being turned is read along its old rows, in pieces of the new ones.
            rows = sorted(order, key=lambda bit: lowest_bit(source.layout(bit)) or 2**30)
        access = Access(swizzled.shape, order, len(order), count, swizzled.itemsize)
        return access.coalesced(self.threads, sum(rows[:count]))

    def _access(self, op: Op) -> Sequence[Value]:
        """In the layout of the tiles around it, unless that would waste the memory system."""
        access: Access = op.attrs["access"]
        tiles = {machine.load: [], machine.store: op.operands[1:2]}.get(op.kind, op.operands[1:])
        own = self._own_layout(op.results + tiles)
        if own is not None and (
            own.copies or access.suits(own, is_atomic=op.kind is machine.atomic)
        ):
            layout = own
        else:
            layout = access.coalesced(self.threads, own and own.register_mask(access.size))
        new = self._append(op, [self.get(x, layout) for x in op.operands], [layout])
        if not new.results:
            return []
        result, is_read = new.result, op.kind in (machine.load, machine.gather)
        # An atomic or ordered access is made by only the first of the threads that hold copies.
        is_made_once = not is_read or op.attrs["order"] != "weak"
        if is_made_once and layout.copies and self.flow.users[op.result]:
            result = self._exchanged(result, layout, layout)
        advised = self.advice.get(op.result)
        return [self._converted(result, advised) if is_read and advised else result]

    def get(self, value: Value, layout: Layout | None) -> Value:
        """A value, in `layout` if it is a tile. No recursion: an expression may be very deep."""
        if layout is None or not is_unplaced(value):
            return self.values[value]
        pending = [(value, layout)]
        while pending:
            x, wanted = key = pending.pop()
            if key in self.made:
                continue
            inner, sources = self._sources(x, wanted)
            if missing := [(y, inner) for y in sources if (y, inner) not in self.made]:
                pending += [key, *missing]
            else:
                self.made[key] = self._make(x, wanted, [self.made[y, inner] for y in sources])
        return self.made[value, layout]

    def _sources(self, x: Value, layout: Layout) -> tuple[Layout, list[Value]]:
        """What `x` is made from, and in which layout."""
        op = x.producer
        is_view = op is not None and op.kind.base in VIEWS and size_of(x) > 1
        if op is None or not (is_view or x in self.on_demand):
            return layout, []
        return layout.then(to_operand(op)) if is_view else layout, op.operands

    def _make(self, x: Value, layout: Layout, sources: list[Value]) -> Value:
        op, held = x.producer, self.values.get(x)
        if held and not sources:
            if shared_type(x):
                read = machine.from_shared(held)
                read.type = RegisterType(x.dtype, x.shape, layout=layout)
                return read
            return self._converted(held, layout) if size_of(x) > 1 else held
        assert op is not None
        if op.kind is machine.from_shared:
            return sources[0]
        new = self._append(op, sources, [layout])
        if op.kind is machine.view:  # It now renumbers registers.
            new.result.type = RegisterType(x.dtype, x.shape, layout=layout)
            new.attrs["type"] = TileType(x.dtype, x.shape)
        return new.result

    def _converted(self, x: Value, target: Layout) -> Value:
        assert isinstance(x.type, RegisterType)
        source = exchange.after_selects(x.type.layout, target, size_of(x))
        if source != x.type.layout:
            x = self._step(machine.select, x, source)
        if source == target:
            return x
        if exchange.can_shuffle(source, target, size_of(x)):
            return self._step(machine.shuffle, x, target)
        return self._exchanged(x, source, target)

    def _exchanged(self, x: Value, source: Layout, target: Layout) -> Value:
        buffer = exchange.exchange_buffer(source, target, size_of(x), x.dtype.itemsize)
        return self._step(machine.exchange, x, target, buffer=buffer)

    def _step(self, kind: OpDef, x: Value, layout: Layout, **attrs: object) -> Value:
        result = kind(x, **attrs)
        result.type = replace(x.type, layout=layout) if isinstance(x.type, RegisterType) else x.type
        return result

    def _append(
        self, op: Op, operands: list[Value], gives: Layouts, blocks: list[Block] | None = None
    ) -> Op:
        new = twin(op, operands, blocks or [])
        for result, old, layout in zip(new.results, op.results, gives, strict=False):
            result.type = self._typed(old, layout)
        Builder.current().block.ops.append(new)
        return new


def _buffers(op: Op) -> tuple[Buffer, ...]:
    """For a print, one for each tile. Otherwise one for each operand in each step across warps."""
    tiles = [x for x in op.rest if isinstance(x.type, RegisterType)]
    if op.kind is ops.print_ or not tiles:
        return tuple(Buffer(bytes_of(x)) for x in tiles)
    assert isinstance(tiles[0].type, RegisterType)
    layout, size = tiles[0].type.layout, size_of(tiles[0])
    axis = sum(axis_bits(tiles[0].shape, op.attrs["axis"]))
    warps = [bit for bit in sorted(layout.columns[LANE_BITS:]) if bit & axis]
    steps = [(bit, axis & (bit - 1)) for bit in warps]
    if op.kind is ops.reduce and warps:
        steps = [(sum(warps), axis & ~sum(warps))]
    found = []
    for bits, finished in steps:
        kept, source, target = exchange.across_warps(layout, size, bits, finished)
        left = 1 << len(kept.columns)
        found += [exchange.exchange_buffer(source, target, left, x.dtype.itemsize) for x in tiles]
    return tuple(found)
