"""Makes every load read an array's first contents, so that a replay needs none of the stores.

A store that a later load may see keeps a *record* of its latest run: whether it ran, where, and
the value. Records are carried through branches and loops, and the load chooses among them:

    store(a, i, x); y = load(a, j)    becomes    y = where(i == j, x, load(a, j))

That is right if the two tiles coincide or are disjoint, and if every earlier run of the store was
overwritten by the latest or is out of the load's reach. Anything else is refused.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilec.autodiff.activity import written_value
from tilec.autodiff.errors import refuse
from tilec.autodiff.footprints import Footprints, indices, is_window, tile_shape
from tilec.autodiff.memory import reached
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.analysis.flow import nested
from tilec.ir.core import Block, Builder, Effect, Kernel, Op, Value, build_block
from tilec.ir.rewrite import Rewriter


def move_writes_out_of_tests(kernel: Kernel) -> Kernel:
    """Make a `while` whose test writes memory carry the test's result instead."""
    return _Rotator().run(kernel)


class _Rotator(Rewriter):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind is not ops.while_:
            return self.clone(op, operands).results
        test, body = op.blocks
        if not any(Effect.WRITE in inner.kind.effect for inner in test.walk()):
            return self.clone(op, operands).results

        def tested(carried: Sequence[Value]) -> list[Value]:
            return [*self.inline(test, carried), *carried]

        first = tested(operands)
        types = [x.type for x in first]
        blocks = [
            build_block(types, lambda going, *carried: [going]),
            build_block(types, lambda going, *carried: tested(self.inline(body, carried))),
        ]
        return ops.while_.emit(*first, blocks=blocks).results[1:]


def forward_stores(kernel: Kernel) -> Kernel:
    arrays, footprints = Arrays(kernel), Footprints(kernel)
    hazards, seen = _Hazards(footprints), {}
    for op in arrays.accesses:
        _check_private(op, arrays, footprints)
    for load in arrays.accesses:
        if load.kind.effect is Effect.READ:
            region = arrays.regions(load.operands[0])
            rivals = [op for op in arrays.writes if region & arrays.regions(op.operands[0])]
            if visible := [op for op in rivals if hazards.may_see(load, op)]:
                seen[load] = visible
    for load, stores in seen.items():
        for store in stores:
            hazards.check_forwardable(load, store)
    return _Forwarder(seen, footprints).run(kernel) if seen else kernel


def _check_private(op: Op, arrays: Arrays, footprints: Footprints) -> None:
    """Refuse what lets one block see another's writes, whose order a replay cannot repeat."""
    if op.kind.effect is Effect.READ:
        if op.attrs["order"] != "weak" and arrays.is_written(op.operands[0]):
            raise refuse(op, "this load may see the stores of other blocks, in an unknown order")
    elif op.results and footprints.flow.users[op.result]:
        raise refuse(op, "the result of this atomic depends on the order in which blocks run")


class _Hazards:
    def __init__(self, footprints: Footprints) -> None:
        self.footprints, self.flow = footprints, footprints.flow
        self.order = {op: i for i, op in enumerate(self.flow.ops)}

    def _shared_loops(self, load: Op, store: Op) -> list[Op]:
        return [op for op in self.flow.loops_around(store) if op in self.flow.around(load)]

    def _precedes(self, store: Op, load: Op) -> bool:
        """Whether the store can run first, within one trip of the loops around both."""
        flow = self.flow
        sides = {flow.parent.get(op): flow.block_of[op] for op in (store, *flow.around(store))}
        exclusive = any(
            (owner := flow.parent.get(op)) in sides
            and owner is not None
            and owner.kind is ops.if_
            and sides[owner] is not flow.block_of[op]
            for op in (load, *flow.around(load))
        )
        return self.order[store] < self.order[load] and not exclusive

    def _apart(self, store: Op, load: Op, loop: Op | None = None, trips: int = 1) -> bool:
        array, footprints = store.operands[0], self.footprints
        same = array is load.operands[0] and (loop is None or footprints.is_steady([array], loop))
        return same and footprints.apart(store, load, loop, trips)

    def may_see(self, load: Op, store: Op) -> bool:
        if self._precedes(store, load) and not self._apart(store, load):
            return True
        return not all(self._apart(store, load, loop) for loop in self._shared_loops(load, store))

    def check_forwardable(self, load: Op, store: Op) -> None:
        grid = self.footprints.grid_of(store)
        fits = not store.results and grid is not None and grid == self.footprints.grid_of(load)
        loops = self.flow.loops_around(store)
        if not fits or not all(self._latest_suffices(load, store, loop) for loop in loops):
            where = f":\n{store.loc.excerpt()}\nThe load is here:" if store.loc else ""
            reason = f"a load may read what the same block has written before{where}"
            raise refuse(load, reason, "keep the value in a variable, or split the kernel in two")

    def _latest_suffices(self, load: Op, store: Op, loop: Op) -> bool:
        if not self.footprints.is_steady(store.operands[:1], loop):
            return False
        address = [x for x in store.operands if x is not written_value(store)]
        if self.footprints.is_steady([*address, *indices(store, store.operands)], loop):
            return True
        # A load above the store may read the trip before, as a recurrence does.
        follows = self.order[load] < self.order[store] and loop is self.flow.loops_around(store)[0]
        return loop in self.flow.around(load) and self._apart(store, load, loop, 1 + follows)


@dataclass(frozen=True)
class _Record:
    """A window has scalars for `valid` and `index`, and a scatter has tiles."""

    valid: Value
    value: Value
    index: Sequence[Value]

    def matches(self, index: Sequence[Value]) -> Value:
        found = self.valid
        for a, b in zip(self.index, index, strict=True):
            found &= ops.eq(build.cast(a, dtypes.int64), build.cast(b, dtypes.int64))
        return found


class _Forwarder(Rewriter):
    def __init__(self, seen: dict[Op, list[Op]], footprints: Footprints) -> None:
        super().__init__()
        self.seen = seen
        self.grids = {op: footprints.grid_of(op) for stores in seen.values() for op in stores}
        self.records: dict[Op, _Record] = {}

    def run(self, kernel: Kernel) -> Kernel:
        def body(*args: Value) -> list[Value]:
            for store in self.grids:
                parts = written_value(store), *indices(store, store.operands)
                value, *index = (build.full(0, x.dtype, x.shape) for x in parts)
                never = build.full(False, dtypes.bool_, () if is_window(store) else value.shape)
                self.records[store] = _Record(never, value, index)
            return self.inline(kernel.body, args)

        with Builder(Block(), next(iter(self.grids)).loc):
            new = build_block([x.type for x in kernel.body.args], body)
        return Kernel(kernel.name, kernel.params, new)

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.blocks and (stores := [inner for inner in nested(op) if inner in self.grids]):
            return self._carry_records(op, operands, stores)
        results = self.clone(op, operands).results
        if op in self.grids:
            self._record(op, operands)
        if op in self.seen:
            (value,), inside = results, reached(op, operands)
            for store in self.seen[op]:
                record = self.records[store]
                hit = build.broadcast(record.matches(indices(op, operands)), tile_shape(op))
                value = ops.where(hit & inside, record.value, value)
            return [value]
        return results

    def _record(self, store: Op, operands: list[Value]) -> None:
        valid = build.full(True, dtypes.bool_) if is_window(store) else operands[1]
        new = _Record(valid, self[written_value(store)], indices(store, operands))
        for other, old in self.records.items():  # At most one record holds each element.
            if self.grids[other] == self.grids[store]:
                kept = old.valid & ~new.matches(old.index)
                self.records[other] = _Record(kept, old.value, old.index)
        self.records[store] = new

    def _carry_records(self, op: Op, operands: list[Value], stores: list[Op]) -> Sequence[Value]:
        grids = {self.grids[store] for store in stores}
        changed = [store for store, grid in self.grids.items() if grid in grids]

        def flat() -> list[Value]:
            records = [self.records[store] for store in changed]
            return [x for r in records for x in (r.valid, r.value, *r.index)]

        def restore(values: Sequence[Value]) -> None:
            rest = iter(values)
            for store in changed:
                valid, value = next(rest), next(rest)
                index = [next(rest) for _ in self.records[store].index]
                self.records[store] = _Record(valid, value, index)

        before, is_branch, blocks = flat(), op.kind is ops.if_, []
        for old in op.blocks:
            extra = before if is_branch else [Value(x.type) for x in before]
            args = [Value(x.type) for x in old.args]
            blocks.append(new := Block(args if is_branch else args + extra))
            restore(extra)
            with Builder(new):
                new.results = self.inline(old, args)
            if is_branch or old is op.blocks[-1]:
                new.results += flat()
        results = op.kind.emit(*operands, *([] if is_branch else before), blocks=blocks).results
        restore(results[len(op.results) :])
        return results[: len(op.results)]
