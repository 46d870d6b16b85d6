"""Writes the plan into the IR: staged loads become uses of rings, and operands reach shared memory.

The result is right as it stands, but nothing in it runs ahead yet.
"""

from collections import defaultdict
from collections.abc import Sequence

from tilec.codegen.layout.atoms import Atom, Product
from tilec.codegen.layout.descriptors import describe_operand
from tilec.codegen.layout.linear import Layout
from tilec.codegen.layout.shared import Strips
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.values import shared_layout, size_of, through_views, viewed
from tilec.codegen.plan.choose import Plan
from tilec.codegen.plan.rings import RingUse
from tilec.codegen.plan.survey import Survey
from tilec.codegen.plan.transport import strips_for
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.passes.cse import merge_common_ops
from tilec.ir.passes.hoist import hoist_invariants
from tilec.ir.rewrite import Rewriter
from tilec.ir.types import TileType


def stage(survey: Survey, plan: Plan) -> Kernel:
    stager = _Stager(survey, plan)
    kernel = stager.run(survey.kernel)
    # An operand that does not change is written once, and read again on each trip.
    return merge_common_ops(hoist_invariants(kernel)) if stager.shared_any else kernel


class _Stager(Rewriter):
    def __init__(self, survey: Survey, plan: Plan) -> None:
        super().__init__()
        self.survey, self.plan, self.shared_any = survey, plan, False
        self.use_of = {load: use for use in plan.uses for load in use.loads}
        self.waits: defaultdict[Op, list[RingUse]] = defaultdict(list)
        self.frees: defaultdict[Op, list[RingUse]] = defaultdict(list)
        for use in plan.uses:
            self.waits[use.first].append(use)
            self.frees[use.last].append(use)

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        for use in self.waits.get(op, ()):
            machine.ring_wait.emit(ring=use.ring)
        if op in self.use_of:
            results = [self._staged_load(op, self.use_of[op])]
        elif op.kind is ops.mma:
            results = [self._product(op)]
        else:
            new = self.clone(op, operands)
            results = new.results
            if op in self.survey.accesses:
                new.attrs["access"] = self.survey.accesses[op]
            if op.kind in (ops.lt, ops.le, ops.floordiv):  # Such as one mask for a whole vector.
                steps = self.survey.patterns[op.result].steps
                new.attrs["ignored_bits"] = sum(1 << i for i, n in enumerate(steps) if n == 0)
            if op in self.plan.tma_stores:
                new.attrs["strips"] = self.plan.tma_stores[op]
        for use in self.frees.get(op, ()):
            machine.ring_free.emit(ring=use.ring)
        return results

    def _staged_load(self, op: Op, use: RingUse) -> Value:
        ring = use.ring
        if op is use.loads[-1]:
            machine.ring_claim.emit(ring=ring)
            for load, member in use.members.items():
                operands = [build.full(True, dtypes.bool_), *(self[x] for x in load.operands)]
                copy = machine.ring_copy.emit(*operands, ring=ring, member=member, **load.attrs)
                copy.attrs |= {"kind": load.kind, "access": self.survey.accesses[load]}
                copy.loc = load.loc
            bulk = sum(m.strips.bytes for m in use.members.values() if m.by_tma)
            machine.ring_commit.emit(ring=ring, tma_bytes=bulk)
        return machine.ring_tile(ring=ring, member=use.members[op])

    def _product(self, op: Op) -> Value:
        atom, layout = self.plan.products[op]
        a, b = (self._operand(op, name, atom, layout) for name in "ab")
        return ops.mma(a, b, self[op.operands[2]], **op.attrs, atom=atom, layout=layout)

    def _operand(self, op: Op, name: str, atom: Atom | None, accumulator: Layout) -> Value:
        old = op.operands["ab".index(name)]
        new, itemsize = self[old], old.dtype.itemsize
        is_async = atom is not None and atom.is_async

        def readable(shared: Layout) -> bool:
            if atom is None or not is_async:
                return True
            return bool(describe_operand(Product(op), atom, name, accumulator, shared, itemsize))

        must_share = atom is None or (is_async and name == "b")
        if (shared := shared_layout(new)) is not None:
            if atom and itemsize != 2 and shared(Product(op).along(name, "k")[0]) != itemsize:
                text = (
                    f"no direct read of {name.upper()}: tensor cores take {old.dtype} only along K"
                )
                self.survey.remark(f"{text}; store it with K contiguous", op, declined=True)
            # An A that `wgmma` cannot read in place passes through registers.
            if readable(shared) or not must_share:
                return new
        elif not must_share and not self._better_shared(op, old):
            return new
        self.shared_any = True
        root, views = through_views(new)
        # 16-bit operands may lie either way round, so they keep the order that they have.
        if shared is None and size_of(root) > 1 and (itemsize == 2 or atom is None):
            strips = self._natural_strips(through_views(old)[0])
            if readable(viewed(strips.layout, views)):
                new = machine.share(root, strips=strips)
                for view in views:
                    new = view.kind(new, **view.attrs)
                return new
        depth_axis = len(new.shape) - 1 - (name == "b")
        return machine.share(new, strips=Strips.along(depth_axis, new.shape, itemsize))

    def _better_shared(self, op: Op, operand: Value) -> bool:
        """For an operand that could stay in registers."""
        flow, root = self.survey.flow, through_views(operand)[0]
        loops = flow.loops_around(op)
        if root in self.survey.free or size_of(root) == 1:
            return False
        if loops and root.producer and loops[0] not in flow.around(root.producer):
            return True  # It would hold its registers through the whole loop.
        return self._source_load(root) is not None

    def _source_load(self, value: Value) -> Op | None:
        """A load through registers that decides the layout of `value`."""
        for source in self.survey.feeding(value):
            op = source.producer
            loaded = op in self.survey.accesses and op not in self.use_of
            if loaded and size_of(source) == size_of(value):
                return op
        return None

    def _natural_strips(self, value: Value) -> Strips:
        assert isinstance(value.type, TileType)
        load = self._source_load(value)
        if load is not None and load.result.shape == value.shape:
            return strips_for(value.type, self.survey.accesses[load])
        axis = max(axis for axis, n in enumerate(value.shape) if n > 1)
        return Strips.along(axis, value.shape, value.dtype.itemsize)
