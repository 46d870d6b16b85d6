"""Writes a schedule into the IR: staged loads use their pipelines, and products their instructions.

The result is right as it stands, but nothing in it runs ahead yet.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilec.codegen.analysis.cluster import likeness
from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.values import (
    VIEWS,
    bytes_of,
    size_of,
    through_views,
    to_operand,
    viewed,
)
from tilec.codegen.layout.atoms import FMA, MMA_SYNC, WGMMA, Product
from tilec.codegen.layout.descriptors import describe_operand
from tilec.codegen.layout.linear import LANE_BITS, Layout
from tilec.codegen.layout.shared import SwizzledLayout
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.corners import corners
from tilec.codegen.machine.types import SharedType, shared_type
from tilec.codegen.schedule.boxes import before_slicing, layout_for
from tilec.codegen.schedule.copies import store_boxes
from tilec.codegen.schedule.schedule import Fill, MmaChoice, Pipeline, Schedule, StageTile
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Block, Builder, Kernel, Op, Value, build_block
from tilec.ir.passes.cse import merge_common_ops
from tilec.ir.passes.hoist import hoist_invariants
from tilec.ir.rewrite import Rewriter

MOST_COPIED_BYTES = 128  # In one thread, of an operand that several warps need.


def shared_view(x: Value, view: Op) -> Value:
    assert isinstance(x.type, SharedType)
    bits = to_operand(view)
    type = replace(x.type, shape=view.result.shape, layout=bits.then(x.type.layout))
    return machine.view(x, bits=bits, type=type)


def in_registers(x: Value) -> Value:
    return machine.from_shared(x) if shared_type(x) else x


class Stager(Rewriter):
    def __init__(self, info: KernelInfo, schedule: Schedule) -> None:
        super().__init__()
        self.info, self.schedule, self.wrote_operands = info, schedule, False
        self.fills: dict[Op, Fill] = {}  # By the last of their loads.
        self.waits: defaultdict[Op, list[Pipeline]] = defaultdict(list)
        self.releases: defaultdict[Op, list[Pipeline]] = defaultdict(list)
        listed = [(pipeline, fill) for pipeline in schedule.pipelines for fill in pipeline.fills]
        for pipeline, fill in sorted(listed, key=lambda pair: info.position[pair[1].loads[0]]):
            self.fills[fill.loads[-1]] = fill
            self.waits[fill.first].append(pipeline)
            self.releases[fill.last].append(pipeline)

    def run(self, kernel: Kernel) -> Kernel:
        new = super().run(kernel)
        # An operand that does not change is written once, and read again in each iteration.
        return merge_common_ops(hoist_invariants(new)) if self.wrote_operands else new

    def inline(self, old: Block, args: Sequence[Value]) -> list[Value]:
        return list(map(in_registers, super().inline(old, args)))

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        for pipeline in self.waits.get(op, ()):
            machine.wait.emit(pipeline=pipeline, pending=None)
        results = self.translate(op, operands)
        for pipeline in self.releases.get(op, ()):
            machine.release.emit(pipeline=pipeline)
        return results

    def translate(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.schedule.staged:
            return [self._staged_load(op)]
        if op.kind is ops.mma:
            return [self._product(op)]
        if op.kind in VIEWS and shared_type(operands[0]):
            return [shared_view(operands[0], op)]
        return self._other(op, list(map(in_registers, operands))).results

    def _other(self, op: Op, operands: list[Value]) -> Op:
        info = self.info
        if op in self.schedule.tma_stores:
            return self._tma_store(op)
        new = self.clone(op, operands)
        if op.kind in machine.GLOBAL:
            read_only = not (info.has_order or info.arrays.is_written(op["array"]))
            new.kind = machine.GLOBAL[op.kind]
            new.attrs |= {"access": info.accesses[op], "read_only": read_only}
        elif op.kind in machine.UNIFORM:  # Such as one mask for a whole vector.
            steps = info.patterns[op.result].steps
            if equal_bits := sum(1 << i for i, step in enumerate(steps) if step == 0):
                new.kind, new.attrs["equal_bits"] = machine.UNIFORM[op.kind], equal_bits
        return new

    def _staged_load(self, op: Op) -> Value:
        pipeline, tile = self.schedule.staged[op]
        if fill := self.fills.get(op):
            machine.acquire.emit(pipeline=pipeline)
            for load in fill.loads:
                self._copy(load)
            size = sum(x.boxes.bytes for x in fill.tiles.values() if x.boxes)
            machine.commit.emit(pipeline=pipeline, tma_bytes=size)
        type = SharedType.of(tile.dtype, tile.swizzled, pipeline)
        return machine.stage_tile(pipeline=pipeline, tile=tile, type=type)

    def _copy(self, load: Op) -> None:
        pipeline, tile = self.schedule.staged[load]
        with Builder(Builder.current().block, load.loc):
            if tile.boxes is None:
                self._copy_by_threads(load, pipeline, tile)
                return
            boxes, (whole, _) = tile.boxes, before_slicing(self[load["array"]])

            def copy(enabled: Value, sharer: Callable[[], Value], multicast: int) -> None:
                attrs: dict[str, Any] = {"map": boxes.map, "multicast": multicast}
                attrs["eviction"] = load.attrs["eviction"]
                for box in corners(load, boxes, self, sharer, tile.offset):
                    machine.copy_box.emit(whole, enabled, *box, pipeline=pipeline, **attrs)

            same = likeness(load) if tile.multicast else None
            copy(
                self[same] if same else build.full(True, dtypes.bool_), machine.rank, tile.multicast
            )
            if same:  # Where the neighbour needs another tile, a block fetches both shares itself.
                for share in range(2):
                    copy(~self[same], partial(build.full, share), 0)

    def _tma_store(self, op: Op) -> Op:
        boxes, layout = store_boxes(self.info, self.schedule, op)
        whole, tile = before_slicing(self[op["array"]])[0], in_registers(self[op["tile"]])

        def issue(shared: Value) -> list[Value]:
            for corner in corners(op, boxes, self, machine.warp_number):
                machine.tma_store.emit(
                    whole,
                    shared,
                    *corner,
                    map=boxes.map,
                    by_warps=bool(layout),
                    eviction=op.attrs["eviction"],
                )
            return []

        block = build_block([SharedType.of(tile.dtype, boxes.swizzled)], issue)
        return machine.store_later.emit(
            tile, blocks=[block], swizzled=boxes.swizzled, layout=layout
        )

    def _copy_by_threads(self, load: Op, pipeline: Pipeline, tile: StageTile) -> None:
        is_window = load.kind is ops.load
        operands = load.operands if is_window else [load["array"], load["mask"], *load.rest]
        (machine.copy_window if is_window else machine.copy_gather).emit(
            build.full(True, dtypes.bool_),
            *(self[x] for x in operands),
            pipeline=pipeline,
            tile=tile,
            access=self.info.accesses[load],
            check_bounds=load.attrs["check_bounds"],
        )

    def _product(self, op: Op) -> Value:
        choice = self.schedule.products[op]
        a, b = (self._operand(op, name, choice) for name in "ab")
        acc = in_registers(self[op["acc"]])
        attrs = {"choice": choice, "extents": op.attrs["extents"]}
        if choice.atom and choice.family is MMA_SYNC:
            scales, steps = (in_registers(self[x]) for x in op.rest), Product(op).steps(choice.atom)
            return machine.mma_sync(a, b, acc, *scales, start=0, stop=steps, **attrs)
        return (machine.mma_fma if choice.family is FMA else machine.wgmma)(a, b, acc, **attrs)

    def _operand(self, op: Op, name: str, choice: MmaChoice) -> Value:
        """A or B, in shared memory where it is there already, must be, or is better there."""
        old, new, atom = op[name], self[op[name]], choice.atom
        itemsize, must_share = old.dtype.itemsize, name in choice.family.from_shared

        def is_readable(shared: Layout) -> bool:
            if atom is None or atom.family is not WGMMA:
                return True
            product = Product(op)
            return bool(describe_operand(product, atom, name, choice.accumulator, shared, itemsize))

        if staged := shared_type(new):
            if is_readable(staged.layout):
                return new
            if not must_share:
                return machine.from_shared(new)
        elif not must_share and not self._is_better_shared(op, name, choice):
            return new
        self.wrote_operands, fence = True, self.schedule.reads_by_async_proxy
        root, views = through_views(new)
        # 16-bit operands may lie either way round, so they keep the order that they have.
        if not staged and size_of(root) > 1 and (itemsize == 2 or atom is None):
            source = through_views(old)[0]
            swizzled = self._natural_layout(source).holding(self.info.demand[source])
            if is_readable(viewed(swizzled.layout, views)):
                new = machine.to_shared(root, swizzled=swizzled, fence=fence)
                for view in views:
                    new = shared_view(new, view)
                return new
        depth_axis = len(new.shape) - (2 if name == "b" else 1)
        swizzled = SwizzledLayout.along(depth_axis, new.shape, itemsize).holding(
            self.info.demand[old]
        )
        return machine.to_shared(in_registers(new), swizzled=swizzled, fence=fence)

    def _is_better_shared(self, op: Op, name: str, choice: MmaChoice) -> bool:
        """For an operand that could stay in registers."""
        flow, root = self.info.flow, through_views(op[name])[0]
        loops = flow.loops_around(op)
        if root in self.info.rematerialised or size_of(root) == 1:
            return False
        if loops and root.producer and loops[0] not in flow.around(root.producer):
            return True  # It would hold its registers through the whole loop.
        copies = Product(op).operand_layout(choice.atom, name, choice.accumulator).copies
        if copies >> LANE_BITS and self.info.is_worth_converting_once(op[name]):
            return True  # Several warps would each convert the same elements.
        warps = 1 << (copies >> LANE_BITS).bit_count()
        threads = self.schedule.partition("compute").threads
        if warps > 1 and bytes_of(op[name]) * warps > threads * MOST_COPIED_BYTES:
            return True  # Each warp would hold all of its copy at once.
        return self._source_load(root) is not None

    def _source_load(self, value: Value) -> Op | None:
        """A load through registers that decides the layout of `value`."""
        for source in self.info.feeding(value):
            op = source.producer
            loaded = op in self.info.accesses and op not in self.schedule.staged
            if loaded and size_of(source) == size_of(value):
                return op
        return None

    def _natural_layout(self, value: Value) -> SwizzledLayout:
        load, itemsize = self._source_load(value), value.dtype.itemsize
        if load is not None and load.result.shape == value.shape:
            return replace(layout_for(self.info.accesses[load]), itemsize=itemsize)
        axis = max(axis for axis, n in enumerate(value.shape) if n > 1)
        return SwizzledLayout.along(axis, value.shape, itemsize)
