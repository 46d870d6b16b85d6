"""Spells out each pipeline and each TMA store in the hardware's own ops, one protocol to a file.

A pipeline's *cursors*, such as its stage and its phase, become ordinary values here: branches and
loops carry them as they do the kernel's variables.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from tilec.codegen.analysis.cluster import all_gather
from tilec.codegen.analysis.values import through_views
from tilec.codegen.layout.shared import Buffer
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.protocols import mbarrier, tma
from tilec.codegen.machine.protocols.groups import Background, Groups, OneStage
from tilec.codegen.machine.protocols.mailbox import Mailbox
from tilec.codegen.machine.protocols.stages import Stages, in_first_block, in_one_thread
from tilec.codegen.machine.protocols.tensor_memory import Allocation, Transfers
from tilec.codegen.machine.types import is_unplaced, pipeline_of
from tilec.codegen.schedule.schedule import CopyMethod, Job, Partition, Pipeline, Schedule
from tilec.ir import ops
from tilec.ir.analysis.flow import Flow, controls, nested
from tilec.ir.core import Block, Builder, Kernel, Op, Value, build_block
from tilec.ir.rewrite import Rewriter


def expand_protocols(kernel: Kernel, schedule: Schedule) -> Kernel:
    body = Block([Value(x.type) for x in kernel.body.args])
    expander = _Expander(kernel, schedule)
    with Builder(body):
        expander.initialise()
        expander.partition(kernel.body, body.args)
    return Kernel(kernel.name, kernel.params, body)


def _staged_operands(op: Op) -> Iterator[tuple[Pipeline, CopyMethod]]:
    """For each that a load has put in a stage: its pipeline, and what copied it."""
    for x in op.operands:
        if (pipeline := pipeline_of(x)) and pipeline.fills:
            maker = through_views(x)[0].producer
            assert maker is not None
            yield pipeline, maker.attrs["tile"].method


class _Expander(Rewriter):
    def __init__(self, kernel: Kernel, schedule: Schedule) -> None:
        super().__init__()
        self.flow, self.background = Flow(kernel.body), Background()
        self.allocation = Allocation(schedule.tensor) if schedule.tensor else None
        self.stages = {x: self._protocol(x, schedule) for x in schedule.all_pipelines}
        for op in self.flow.ops:
            if op.kind in (machine.wgmma, machine.tcgen05_mma):
                for pipeline, method in _staged_operands(op):
                    self.stages[pipeline].read_by_products.add(method)
        self.stores_in_loops: list[Op] = []
        self.by_mbarriers = [x for x in self.stages.values() if isinstance(x, mbarrier.Mbarriers)]
        gathers = [op for op in self.flow.ops if op.kind is all_gather]
        self.mailboxes = {
            ranks: Mailbox([op for op in gathers if op.attrs["ranks"] == ranks])
            for ranks in dict.fromkeys(op.attrs["ranks"] for op in gathers)
        }
        self.in_a_cluster = schedule.cluster > 1
        # Until this op nothing needs the other blocks to have started, so loads need not wait.
        self.meeting = [gathers[0], *self.flow.around(gathers[0])][-1] if gathers else None

    def initialise(self) -> None:
        users: list[mbarrier.Mbarriers | Mailbox | Allocation]
        users = [*self.by_mbarriers, *self.mailboxes.values(), *filter(None, [self.allocation])]
        if not users:
            return
        machine.prefetch_maps.emit()
        buffers, counts = tuple(x.mbarriers for x in users), tuple(x.arrivals() for x in users)
        machine.mbarrier_init.emit(buffers=buffers, counts=counts)
        if self.allocation:
            self.allocation.allocate()
        if not self.in_a_cluster:
            machine.barrier.emit()
        else:
            machine.cluster_arrive.emit(relaxed=not self.allocation)
            if self.meeting is None or self.allocation:
                self.meeting = None
                machine.cluster_wait.emit()
        if self.allocation:
            self.allocation.read_address()
        for mailbox in self.mailboxes.values():
            mailbox.start()

    def _protocol(self, pipeline: Pipeline, schedule: Schedule) -> Stages:
        if self.allocation and not pipeline.fills:
            return Transfers(pipeline, schedule, self.allocation)
        if pipeline.protocol == "mbarrier":
            return mbarrier.Mbarriers(pipeline, schedule, self._consumers(pipeline))
        kind = Groups if pipeline.protocol == "groups" else OneStage
        return kind(pipeline, schedule, self.background)

    def _consumers(self, pipeline: Pipeline) -> set[Job]:
        def waits(block: Block) -> bool:
            found = (op for op in block.walk() if op.kind is machine.wait)
            return any(op.attrs["pipeline"] is pipeline for op in found)

        divided = next(op for op in self.flow.ops if op.kind is machine.specialise)
        pairs = zip(divided.attrs["partitions"], divided.blocks, strict=True)
        return {partition.job for partition, block in pairs if waits(block)} or {"compute"}

    def partition(self, old: Block, args: Sequence[Value] = ()) -> list[Value]:
        self.inline(old, args)
        if self.stores_in_loops:
            by_warps = any(op.attrs["layout"] for op in self.stores_in_loops)
            in_one_thread(machine.tma_wait_written.emit, of_each_warp=by_warps)
        self.stores_in_loops = []
        return []

    def inline(self, old: Block, args: Sequence[Value]) -> list[Value]:
        with self.background.of_a_block():
            return super().inline(old, args)

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op is self.meeting:
            machine.cluster_wait.emit()
        if op.kind is machine.specialise:
            return self._specialised(op)
        if op.kind is all_gather:
            return self.mailboxes[op.attrs["ranks"]].gather(op, operands)
        if "pipeline" in op.attrs:
            return self.stages[op.attrs["pipeline"]].expand(op, operands)
        if op.kind is machine.store_later:
            repeats = bool(self.flow.loops_around(op))
            if repeats:
                self.stores_in_loops.append(op)
            tma.store(op, operands[0], lambda x: self.inline(op.blocks[0], [x]), repeats=repeats)
            return []
        if controls(op):
            self.background.issue()
            return self._with_cursors(op, operands)
        if op.kind in (machine.from_shared, machine.mma_sync, machine.mma_fma):
            for pipeline, method in _staged_operands(op):
                self.stages[pipeline].read_by_lanes.add(method)
        if op.kind is machine.tcgen05_mma:
            in_one_thread(partial(self.clone, op, operands))
            return []
        if op.kind in machine.PRODUCTS:
            return [self.background.beside(op, operands)]
        new = self.clone(op, operands)
        if op.kind is machine.to_shared:
            new.attrs["buffer"] = Buffer(op.attrs["swizzled"].bytes, op.attrs["swizzled"].alignment)
        elif op.kind is ops.list_item:
            tma.acquire_maps(new.result, self.flow.users[op.result])
        return new.results

    def _specialised(self, op: Op) -> list[Value]:
        copies_by_threads = any("cp.async" in pipeline.methods for pipeline in self.stages)

        def produce(old: Block) -> None:
            self.partition(old)
            for protocol in self.by_mbarriers:
                protocol.drain()

        def multiply(old: Block) -> None:
            assert self.allocation
            self.partition(old)
            self.allocation.await_commits()

        def run(partition: Partition, old: Block) -> list[Value]:
            for protocol in self.by_mbarriers:
                protocol.start(partition.job)
            has_tiles = any(is_unplaced(x) for inner in old.walk() for x in inner.results)
            if partition.job == "compute":
                self.partition(old)
                if self.allocation:
                    self.allocation.free()
                return []
            copies = partition.job == "load" and copies_by_threads
            code = partial(produce if partition.job == "load" else multiply, old)
            if partition.job == "mma" and self.allocation and self.allocation.in_pairs:
                code = partial(in_first_block, code)
            if copies or has_tiles:
                code()
            else:
                in_one_thread(code)  # Then it needs no predicates.
            if copies:  # A thread must not exit while its copies have yet to arrive.
                machine.cp_async_wait_all.emit()
            return []

        pairs = zip(op.attrs["partitions"], op.blocks, strict=True)
        blocks = [build_block([], partial(run, *pair)) for pair in pairs]
        return machine.specialise.emit(blocks=blocks, **op.attrs).results

    def _with_cursors(self, op: Op, operands: list[Value]) -> list[Value]:
        """A branch or a loop that also carries the cursors of the pipelines that it uses."""
        used = {inner.attrs.get("pipeline") or inner.attrs.get("ranks") for inner in nested(op)}
        owners = [x.cursors for key, x in self.stages.items() if key in used]
        owners += [x.cursors for ranks, x in self.mailboxes.items() if ranks in used]
        cursors = [(values, name) for values in owners for name in values]

        def current() -> list[Value]:
            return [values[name] for values, name in cursors]

        def take(given: Sequence[Value]) -> Sequence[Value]:
            """Set the cursors from the first of `given`, and return the rest."""
            for (values, name), value in zip(cursors, given, strict=False):
                values[name] = value
            return given[len(cursors) :]

        first, count = current(), len(op.kind.operands)
        carried = [] if op.kind is ops.if_ else first
        index = operands[:1] if op.kind is ops.for_ else []

        def body(old: Block, *args: Value) -> list[Value]:
            rest = take(args[len(index) :] if carried else [*first, *args[len(index) :]])
            results = self.inline(old, [*args[: len(index)], *rest])
            is_test = op.kind is ops.while_ and old is op.blocks[0]
            return results if is_test else [*current(), *results]

        types = [x.type for x in (*index, *carried, *operands[count:])]
        blocks = [build_block(types, partial(body, old)) for old in op.blocks]
        new = op.kind.emit(*operands[:count], *carried, *operands[count:], blocks=blocks)
        return list(take(new.results))
