"""Checks machine IR after a pass: tile IR's own rules, and those of the machine's types."""

from tilec.codegen.analysis.values import VIEWS, to_operand
from tilec.codegen.layout.linear import Layout
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.allocate import lifetimes
from tilec.codegen.machine.layouts import operand_layout
from tilec.codegen.machine.types import RegisterType, SharedType, is_unplaced, shared_type
from tilec.codegen.schedule.schedule import Schedule
from tilec.ir.analysis.flow import merges
from tilec.ir.bits import log2
from tilec.ir.core import Block, Kernel, Op, Value
from tilec.ir.types import TileType
from tilec.ir.verify import Verifier, check

TAKE_SHARED_TILES = {
    *machine.PRODUCTS,
    *(machine.from_shared, machine.view, machine.wgmma_wait),
    *(machine.locate_window, machine.locate_gather, machine.tma_store),
    *(machine.write_stage, machine.tcgen05_mma),
}


def verify(after: str, kernel: Kernel, schedule: Schedule) -> None:
    """Raise `TileInternalError` unless `kernel` is as the pass of this name should leave it."""
    _MachineVerifier(after, schedule).block(kernel.body, None)
    spans = lifetimes(kernel) if after == "allocate" else {}
    for a, (first, last) in spans.items():
        rivals = (b for b, (start, end) in spans.items() if start <= last and first <= end)
        is_apart = not any(a.overlaps(b) for b in rivals if b is not a)
        check(is_apart and a.offset % a.alignment == 0, None, "a buffer is misplaced")


def _layout(value: Value) -> Layout | None:
    return value.type.layout if isinstance(value.type, RegisterType) else None


def _without_layouts(values: list[Value]) -> list[Value]:
    return [Value(TileType(x.dtype, x.shape), x.producer) if _layout(x) else x for x in values]


class _MachineVerifier(Verifier):
    def __init__(self, after: str, schedule: Schedule) -> None:
        super().__init__()
        self.is_placed = after in ("placing", "repeats", "batches", "turns", "allocate")
        self.is_expanded = self.is_placed or after == "protocols"
        self.schedule, self.threads = schedule, schedule.threads

    def block(self, block: Block, owner: Op | None) -> None:
        if owner and owner.kind is machine.specialise:
            self.threads = self.schedule.partitions[owner.blocks.index(block)].threads
        super().block(block, owner)

    def op(self, op: Op) -> None:
        blocks = [
            Block(_without_layouts(x.args), x.ops, _without_layouts(x.results)) for x in op.blocks
        ]
        operands, results = _without_layouts(op.operands), _without_layouts(op.results)
        super().op(Op(op.kind, operands, op.attrs, blocks, op.loc, results))
        takes_shared = any(map(shared_type, op.operands))
        check(op.kind in TAKE_SHARED_TILES or not takes_shared, op, "it cannot read shared memory")
        if pipeline := op.attrs.get("pipeline"):
            check(pipeline in self.schedule.all_pipelines, op, "its pipeline is not the schedule's")
            check(not self.is_expanded, op, "its protocol has not been spelt out")
        if op.kind in machine.PRODUCTS:
            operands = [op[name] for name in op.attrs["choice"].family.from_shared]
            check(all(map(shared_type, operands)), op, "an operand must be in shared memory")
        if self.is_placed:
            self._layouts(op)

    def _layouts(self, op: Op) -> None:
        values = [*op.operands, *op.results]
        check(not any(map(is_unplaced, values)), op, "a tile has no layout")
        layouts = set(filter(None, map(_layout, values)))
        widths = {len(layout.columns) for layout in layouts}
        check(widths <= {log2(self.threads)}, op, "a layout is for another number of threads")
        if op.kind.elementwise or "access" in op.attrs or op.kind is machine.scan:
            check(len(layouts) <= 1, op, "its tiles differ in layout")
        for names, sources in merges(op):
            check(len(set(map(_layout, names + sources))) == 1, op, "a variable changes its layout")
        if op.kind.base in VIEWS and (source := _layout(op["x"])) and (own := _layout(op.result)):
            check(own.then(to_operand(op)) == source, op, "a view would have to move data")
        if op.kind in machine.PRODUCTS:
            wanted = [operand_layout(op, "a"), operand_layout(op, "b")]
            total = op.attrs["choice"].accumulator
            wanted += [
                total,
                *(operand_layout(op, x) for x in ("of_a", "of_b")[: len(op.rest)]),
                total,
            ]
            for value, layout in zip(values, wanted, strict=True):
                check(_layout(value) in (None, layout), op, "the instruction needs another layout")
        if op.kind is machine.view and isinstance(op.result.type, SharedType):
            check(shared_type(op["x"]), op, "a view would have to move data")
