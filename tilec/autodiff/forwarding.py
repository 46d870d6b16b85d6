"""Makes every load read an array's first contents, so that a replay needs none of the stores.

The stores to one address that a later load may see keep a *record* of the latest: whether it ran,
when, where, and the value. Records are carried through branches and loops, and the load chooses:

    store(a, i, x); y = load(a, j)    becomes    y = where(i == j, x, load(a, j))

That is right if the two tiles coincide or are disjoint, and if every earlier run of the store was
overwritten by the latest or is out of the load's reach. Anything else is refused.

Of several records that match, the load takes the newest. So a store changes no record but its own,
and n stores cost a load n choices.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilec.autodiff.accesses import reached
from tilec.autodiff.activity import written_value
from tilec.autodiff.carrying import carry_more
from tilec.autodiff.errors import refuse
from tilec.autodiff.footprints import Footprints, indices
from tilec.autodiff.hazards import Site, visible_sites
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.analysis.flow import is_loop, nested
from tilec.ir.core import Block, Builder, Effect, Kernel, Op, Value, build_block
from tilec.ir.ops.memory import is_window, tile_shape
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

        def trip(going: Value, *carried: Value) -> list[Value]:
            return tested(self.inline(body, carried))

        return build.repeat_while(tested(operands), lambda going, *_: going, trip)[1:]


def forward_stores(kernel: Kernel) -> tuple[Kernel, list[int]]:
    """Also the positions of the arrays that are left to `recording`."""
    arrays, footprints = Arrays(kernel), Footprints(kernel)
    for op in arrays.accesses:
        _check_private(op, arrays, footprints)
    seen, recorded = visible_sites(arrays, footprints)
    positions = [i for i, x in enumerate(kernel.body.args) if x in recorded]
    return _Forwarder(seen).run(kernel) if seen else kernel, positions


def _check_private(op: Op, arrays: Arrays, footprints: Footprints) -> None:
    """Refuse what lets one block see another's writes, whose order a replay cannot repeat."""
    if op.kind.effect is Effect.READ:
        if op.attrs["order"] != "weak" and arrays.is_written(op["array"]):
            raise refuse(op, "this load may see the stores of other blocks, in an unknown order")
    elif op.results and footprints.flow.users[op.result]:
        raise refuse(op, "the result of this atomic depends on the order in which blocks run")


@dataclass(frozen=True)
class _Record:
    """A window has scalars for `valid` and `index`, and a scatter has tiles."""

    valid: Value
    time: Value
    value: Value
    index: Sequence[Value]

    def matches(self, index: Sequence[Value]) -> Value:
        found = self.valid
        for a, b in zip(self.index, index, strict=True):
            found &= ops.eq(a, b)
        return found


def _wide_index(op: Op, operands: Sequence[Value]) -> list[Value]:
    return [build.cast(x, dtypes.int64) for x in indices(op, operands)]


class _Forwarder(Rewriter):
    """A site goes by its first store.

    A store's time is its number in the program, plus a clock. Only a loop's next trip can lead back
    to a lower number, so the clock moves only there, and by the greatest number.
    """

    def __init__(self, seen: dict[Op, list[Site]]) -> None:
        super().__init__()
        self.seen = {load: [site[0] for site in sites] for load, sites in seen.items()}
        self.sites = {site[0]: site for found in seen.values() for site in found}
        self.site_of = {store: first for first, site in self.sites.items() for store in site}
        self.records: dict[Op, _Record] = {}
        self.stores_passed = 0

    def run(self, kernel: Kernel) -> Kernel:
        def body(*args: Value) -> list[Value]:
            self.clock = build.full(0, dtypes.int64)
            for store in self.sites:
                value = build.full(0, written_value(store).dtype, tile_shape(store))
                shape = () if is_window(store) else value.shape
                index = [build.full(0, dtypes.int64, shape) for _ in store.rest]
                valid = build.full(False, dtypes.bool_, shape)
                self.records[store] = _Record(valid, self.clock, value, index)
            return self.inline(kernel.body, args)

        with Builder(Block(), next(iter(self.sites)).loc):
            new = build_block([x.type for x in kernel.body.args], body)
        return Kernel(kernel.name, kernel.params, new)

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.blocks and (sites := [self.site_of[x] for x in nested(op) if x in self.site_of]):
            return self._carry_records(op, operands, list(dict.fromkeys(sites)))
        results = self.clone(op, operands).results
        if op in self.site_of:
            self._record(op, operands)
        return [self._choose(op, operands, *results)] if op in self.seen else results

    def _record(self, store: Op, operands: list[Value]) -> None:
        self.stores_passed += 1
        valid = build.full(True, dtypes.bool_) if is_window(store) else operands[1]
        time, value = self.clock + self.stores_passed, self[written_value(store)]
        index = _wide_index(store, operands)
        self.records[self.site_of[store]] = _Record(valid, time, value, index)

    def _choose(self, load: Op, operands: list[Value], value: Value) -> Value:
        """What the load sees, where `value` is what it finds among the first contents."""
        index, inside = _wide_index(load, operands), reached(load, operands)
        newest = None  # The time of the record that is chosen so far, or zero.
        for site in self.seen[load]:
            record = self.records[site]
            hit = record.matches(index)
            time = build.broadcast(record.time, hit.shape)
            if newest is None:
                newest = build.full(0, dtypes.int64, hit.shape)
            else:
                hit &= newest < time
            newest = ops.where(hit, time, newest)
            value = ops.where(build.broadcast(hit, value.shape) & inside, record.value, value)
        return value

    def _carry_records(self, op: Op, operands: list[Value], sites: list[Op]) -> Sequence[Value]:
        def flat(clock: Value) -> list[Value]:
            records = [self.records[site] for site in sites]
            return [clock, *(x for r in records for x in (r.valid, r.time, r.value, *r.index))]

        def restore(own: Sequence[Value], values: Sequence[Value]) -> None:
            rest = iter(values)
            self.clock = next(rest)
            for site in sites:
                valid, time, value = next(rest), next(rest), next(rest)
                index = [next(rest) for _ in self.records[site].index]
                self.records[site] = _Record(valid, time, value, index)

        def hand_on(own: Sequence[Value]) -> list[Value]:
            return flat(self.clock + len(self.site_of) if is_loop(op) else self.clock)

        return carry_more(self, op, operands, flat(self.clock), restore, hand_on)
