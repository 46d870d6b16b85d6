"""Writes the `tcgen05` products of a schedule into the IR, with the pipelines round them.

While a sum lives in tensor memory, the value that named it says only whether it has begun: the
first product discards what its stage held. Any tile that the sum starts from is added in registers.

A rescaled sum is set to its start instead, so it has always begun. The warps that compute hold its
stage until then. It passes to them and back for each factor, and stays with them at the end.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.sums import RescaledSum
from tilec.codegen.analysis.values import through_views
from tilec.codegen.layout.atoms import TCGEN05, Product
from tilec.codegen.layout.linear import LANE_BITS, thread_layout
from tilec.codegen.layout.tensor_memory import scale_bits, scale_layout, tensor_layout
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.stage import Stager, in_registers, shared_view
from tilec.codegen.machine.types import SharedType, TensorType, pipeline_of
from tilec.codegen.schedule.schedule import Handoff, Pipeline, Schedule, Total
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.flow import nested
from tilec.ir.core import Block, Builder, Op, Value
from tilec.ir.types import TileType

FLAG = TileType(dtypes.bool_)


class TensorStager(Stager):
    def __init__(self, info: KernelInfo, schedule: Schedule) -> None:
        super().__init__(info, schedule)
        assert schedule.tensor is not None
        self.plan = schedule.tensor
        self.totals = {op: pair for pair in self.plan.totals for op in pair[0].sum.products}
        self.flags = {x for total, _ in self.plan.totals for x in total.sum.values}
        # By the op that they come before or after.
        self.starts = defaultdict[Op, list[tuple[Total, Pipeline]]](list)
        self.ends = defaultdict[Op, list[Pipeline]](list)
        self.reads = defaultdict[Op | Block, list[tuple[Total, Pipeline]]](list)
        self.writes = defaultdict[Op, dict[Pipeline, list[Handoff]]](dict)
        for total, pipeline in self.plan.totals:
            one = total.sum
            self.starts[one.first].append((total, pipeline))
            self.ends[one.steps[-1]].append(pipeline)
            self.reads[total.reader or info.flow.block_of[one.first]].append((total, pipeline))
        for handoff, pipeline in self.plan.handoffs:
            self.writes[handoff.first].setdefault(pipeline, []).append(handoff)
            if pipeline not in self.releases[handoff.last]:
                self.releases[handoff.last].append(pipeline)
        kept = [(x.sum, (x, y)) for x, y in self.plan.totals if isinstance(x.sum, RescaledSum)]
        self.always_begun = {x for one, _ in kept for x in one.values}
        self.factors = {op: (*pair, x) for one, pair in kept for op, x in one.factors.items()}
        self.owners = {block: op for op in info.flow.ops for block in op.blocks}
        self.handed: dict[tuple[Op, str], Value] = {}
        self.operands_of = defaultdict[Total, dict[Pipeline, None]](dict)

    def block(self, old: Block) -> Block:
        new = Block([Value(FLAG if x in self.flags else x.type) for x in old.args])
        with Builder(new):
            new.results = self.inline(old, new.args)
        return new

    def inline(self, old: Block, args: Sequence[Value]) -> list[Value]:
        self.values.update(zip(old.args, args, strict=True))
        self.ops(old.ops)
        for pair in self.reads.get(old, ()):
            self._read(*pair)
        results = [in_registers(self[x]) for x in old.results]
        return self._begun(self.owners[old], results) if old in self.owners else results

    def _begun(self, op: Op, given: list[Value]) -> list[Value]:
        """For the values that become the results of a loop or a branch."""
        if self.always_begun.isdisjoint(op.results):
            return given
        pairs = zip(op.results, given, strict=True)
        return [_true() if result in self.always_begun else x for result, x in pairs]

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        for pair in self.reads.get(op, ()):
            self._read(*pair)
        results = super().visit(op, [self[x] for x in op.operands])
        for pipeline in self.ends.get(op, ()):
            machine.commit.emit(pipeline=pipeline)
        return results

    def translate(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        for pipeline, handoffs in self.writes.get(op, {}).items():
            self._hand_over(handoffs, pipeline)
        for total, pipeline in self.starts.get(op, ()):
            if isinstance(total.sum, RescaledSum):
                self._update(total, pipeline, total.sum.start, scales=False)
            else:
                machine.acquire.emit(pipeline=pipeline)
                operands[total.sum.operand] = build.full(False, dtypes.bool_)
        if op in self.factors:
            total, pipeline, factor = self.factors[op]
            _commit_early(pipeline)
            machine.wait.emit(pipeline=pipeline, pending=None)
            self._update(total, pipeline, factor, scales=True)
            return [_true()]
        if op in self.totals:
            return [self._multiply(op, _true() if op.result in self.always_begun else operands[2])]
        if op.kind is ops.for_:
            operands[3:] = self._begun(op, operands[3:])
        if self.flags.isdisjoint(op.results):
            return super().translate(op, operands)
        loop = self.copy(op, list(map(in_registers, operands)))
        results = list(loop.results)
        for i, old in enumerate(op.results):
            # The warps that compute then need not run the loop only to learn this.
            if old in self.flags and op.kind is ops.for_ and loop.blocks[0].results[i].constant:
                results[i] = loop.rest[i] | (loop["start"] < loop["stop"])
        return results

    def _hand_over(self, handoffs: list[Handoff], pipeline: Pipeline) -> None:
        tiles = [in_registers(self[x.tile]) for x in handoffs]
        machine.acquire.emit(pipeline=pipeline)
        types = [self._write(*pair, pipeline) for pair in zip(handoffs, tiles, strict=True)]
        if pipeline.column is not None:
            machine.tensor_wait_stores.emit()
        machine.commit.emit(pipeline=pipeline)
        machine.wait.emit(pipeline=pipeline, pending=None)
        for handoff, type in zip(handoffs, types, strict=True):
            handed = machine.stage_tile(pipeline=pipeline, type=type, column=handoff.column)
            for op, name in handoff.users:
                is_viewed = handoff.swizzled and op[name] is not handoff.tile
                views = through_views(op[name])[1] if is_viewed else []
                self.handed[op, name] = reduce(shared_view, views, handed)

    def _write(self, handoff: Handoff, tile: Value, pipeline: Pipeline) -> TileType:
        """Put an operand in the stage that is being filled. Returns its type there."""
        stage = partial(machine.stage_to_fill, pipeline=pipeline, column=handoff.column)
        product, name = handoff.users[0]
        type: TileType
        if swizzled := handoff.swizzled:
            type = SharedType.of(tile.dtype, swizzled, pipeline)
            machine.write_stage.emit(stage(type=type), tile, swizzled=swizzled)
        elif name != "a":
            rows, depth = scale_bits(Product(product), name)
            type = TensorType(tile.dtype, tile.shape, layout=scale_layout(rows, depth))
            layout = thread_layout(rows[:LANE_BITS], self.schedule.partition("compute").threads)
            machine.scales_to_tensor.emit(stage(type=type), tile, layout=layout)
        else:
            choice = self.schedule.products[product]
            layout = Product(product).operand_layout(choice.atom, "a", choice.accumulator)
            type = _in_tensor_memory(tile, 128)
            machine.to_tensor.emit(stage(type=type), tile, layout=layout)
        return type

    def _multiply(self, op: Op, begun: Value) -> Value:
        (total, pipeline), choice = self.totals[op], self.schedule.products[op]
        assert choice.atom and choice.family is TCGEN05
        a, b = (self.handed.get((op, name)) or self[op[name]] for name in "ab")
        self.operands_of[total].update(dict.fromkeys(filter(None, map(pipeline_of, (a, b)))))
        acc = machine.stage_to_fill(
            pipeline=pipeline, type=_in_tensor_memory(op.result, choice.atom.rows)
        )
        machine.tcgen05_mma.emit(
            a,
            b,
            acc,
            begun,
            *(self.handed[op, x] for x in ("of_a", "of_b")[: len(op.rest)]),
            choice=choice,
            in_pairs=self.plan.in_pairs,
            extents=op.attrs["extents"],
        )
        return _true()

    def _stage_of(self, total: Total, pipeline: Pipeline) -> tuple[Value, dict[str, Any]]:
        """The stage of a sum that the warps hold, and the attributes of an op that moves it."""
        one, choice = total.sum, total.choice
        assert choice.atom is not None
        type = _in_tensor_memory(one.total, choice.atom.rows)
        extents = min(Product(op).extents(choice.atom, "c") for op in one.products)
        attrs = {
            "layout": choice.accumulator,
            "extents": None if extents == type.shape else extents,
        }
        return machine.stage_tile(pipeline=pipeline, type=type), attrs

    def _update(self, total: Total, pipeline: Pipeline, x: Value, *, scales: bool) -> None:
        stage, attrs = self._stage_of(total, pipeline)
        machine.update_sum.emit(stage, in_registers(self[x]), scales=scales, **attrs)
        machine.tensor_wait_stores.emit()
        machine.release.emit(pipeline=pipeline)
        machine.acquire.emit(pipeline=pipeline)

    def _read(self, total: Total, pipeline: Pipeline) -> None:
        machine.wait.emit(pipeline=pipeline, pending=None)
        one, (stage, attrs) = total.sum, self._stage_of(total, pipeline)
        for operands in self.operands_of[total]:
            machine.idle.emit(pipeline=operands)
        read = partial(machine.from_tensor, stage, **attrs)
        if isinstance(one, RescaledSum):
            self.values[one.total] = read()
            return
        if (begun := self[one.total]).constant:
            found = read()
        else:
            zeros = build.full(0, one.total.dtype, one.total.shape)
            (found,) = build.branch(begun, lambda: [read()], lambda: [zeros])
        machine.release.emit(pipeline=pipeline)
        self.values[one.total] = self._added_to(one.first.operands[one.operand], found, begun)

    def _added_to(self, start: Value, products: Value, begun: Value) -> Value:
        maker = start.producer
        if start.constant == 0 and not str(start.constant).startswith("-"):
            return products
        is_private = maker and len(self.info.flow.users[start]) == 1 and start.dtype.is_float
        if (
            maker
            and is_private
            and begun.constant
            and maker.kind is ops.mul
            and maker.attrs["rounding"] is None
        ):
            return ops.fma(
                *(in_registers(self[x]) for x in maker.operands), products, **maker.attrs
            )
        first = in_registers(self[start])
        if begun.constant:
            return first + products
        return ops.where(build.broadcast(begun, first.shape), first + products, first)


def _commit_early(sums: Pipeline) -> None:
    """A commit awaits all the products before it. So it goes ahead of those of other sums."""

    def uses_the_sum(op: Op) -> bool:
        stage = op["acc"].producer if op.kind is machine.tcgen05_mma else op
        return stage is not None and stage.attrs.get("pipeline") is sums

    machine.commit.emit(pipeline=sums)
    earlier = Builder.current().block.ops
    commit, place = earlier.pop(), len(earlier)
    for i in reversed(range(len(earlier))):
        if any(map(uses_the_sum, nested(earlier[i]))):
            break
        if earlier[i].blocks or earlier[i].kind in (machine.wait, machine.tcgen05_mma):
            place = i
    earlier.insert(place, commit)


def _true() -> Value:
    return build.full(True, dtypes.bool_)


def _in_tensor_memory(tile: Value, rows: int) -> TensorType:
    layout = tensor_layout(tile.shape, tile.dtype.itemsize, rows)
    return TensorType(tile.dtype, tile.shape, layout=layout)
