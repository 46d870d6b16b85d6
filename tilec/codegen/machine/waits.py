"""Places the waits for `wgmma`, as late as they can go.

A product is waited for before the first use of its result, other than as the next product's
accumulator. The stages that it reads are released after that wait. A loop that only accumulates
leaves its products in flight from one iteration to the next, and releases each stage one late.
So does a run of products that has been unrolled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from tilec.codegen.analysis.values import through_views
from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.types import pipeline_of, shared_type
from tilec.codegen.schedule.schedule import Pipeline
from tilec.ir import build, ops
from tilec.ir.analysis.flow import Flow, controls
from tilec.ir.core import Block, Kernel, Op, Value, build_block
from tilec.ir.rewrite import Rewriter


def place_waits(kernel: Kernel) -> Kernel:
    return _Waiter(Flow(kernel.body)).run(kernel)


def _tiles_read(product: Op) -> list[Value]:
    """Its operands in shared memory."""
    return [through_views(product[name])[0] for name in "ab" if shared_type(product[name])]


def _is_deep(pipeline: Pipeline | None) -> bool:
    """Whether its consumer can wait for one stage while it holds another."""
    return pipeline is not None and pipeline.protocol == "mbarrier" and pipeline.stages > 1


def _next_value(block: Block, value: Value) -> Value | None:
    """What takes the place of `value`, if the block is a loop's and carries it."""
    carried = block.args[-len(block.results) :] if block.results else []
    return block.results[carried.index(value)] if value in carried else None


@dataclass
class _Flight:
    result: Value | None  # None once the next product has taken it over.
    tiles: list[Value]
    successor: Value | None  # The next iteration's A, if this one's is carried in registers.
    releases: list[Pipeline] = field(default_factory=list)
    holds: list[Pipeline] = field(default_factory=list)  # As those, but they have stepped on.


class _Waiter(Rewriter):
    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self.flow = flow
        self.flights: list[_Flight] = []
        # In a loop whose products stay in flight: for each release, those since the one before.
        self.late: dict[Op, int] = {}

    def inline(self, old: Block, args: Sequence[Value]) -> list[Value]:
        outer, self.flights = self.flights, []
        super().inline(old, args)
        self._land(len(self.flights))
        self.flights = outer
        return [self[x] for x in old.results]

    def _land(self, count: int) -> None:
        """Wait for the oldest `count` products."""
        if not count:
            return
        landed, self.flights = self.flights[:count], self.flights[count:]
        results = [flight.result for flight in landed if flight.result]
        tiles = [tile for flight in landed for tile in flight.tiles]
        wait = machine.wgmma_wait.emit(
            *(self[x] for x in (*results, *tiles)),
            pending=len(self.flights),
            copied=tuple(i for i, x in enumerate(results) if self._changes_variable(x)),
        )
        self.values.update(zip(results, wait.results, strict=True))
        for flight in landed:
            for pipeline in flight.releases:
                machine.release.emit(pipeline=pipeline)
            for pipeline in flight.holds:
                machine.release_last.emit(pipeline=pipeline)

    def _changes_variable(self, result: Value) -> bool:
        """Whether a loop carries a sum on in another variable than the one that it came in.

        That takes a copy, which ptxas would place before the wait unless the lowering pins it.
        """
        start = result
        while start.producer and start.producer.kind in machine.PRODUCTS:
            start = start.producer["acc"]
        assert result.producer is not None
        block = self.flow.block_of[result.producer]
        return result in block.results and _next_value(block, start) not in (None, result)

    def _continues(self, op: Op) -> bool:
        """Whether a `wgmma` can take its accumulator while that is still in flight."""
        before = op["acc"].producer
        alike = before is None or before.attrs.get("choice") == op.attrs["choice"]
        return alike and self.flow.users[op["acc"]] == [op]

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind is machine.release and op in self.late:
            machine.wgmma_wait.emit(pending=self.late[op])
            machine.release_previous.emit(pipeline=op.attrs["pipeline"])
            return []
        if op.kind is machine.release and self._puts_off(op.attrs["pipeline"]):
            return []
        if op.kind in (machine.wait, machine.stage_tile):
            self._step_on(op.attrs["pipeline"])
        if op.kind is machine.wgmma and self._continues(op):
            for flight in self.flights:
                flight.result = None if flight.result is op["acc"] else flight.result
        self._land_before(op)
        operands = [self[x] for x in op.operands]
        if op.kind is ops.for_ and (chains := self._chains(op.blocks[0])):
            return self._overlapped(op, operands, chains)
        new = self.clone(op, operands)
        if op.kind is machine.wgmma:
            successor = _next_value(self.flow.block_of[op], op["a"])
            self.flights.append(_Flight(op.result, _tiles_read(op), successor))
        return new.results

    def _puts_off(self, pipeline: Pipeline) -> bool:
        """Whether a release must wait for a product, which will then do it."""
        readers = [x for x in self.flights if pipeline in map(pipeline_of, x.tiles)]
        if readers:
            readers[-1].releases.append(pipeline)
        return bool(readers)

    def _step_on(self, pipeline: Pipeline) -> None:
        """Go to the next stage with the last one still being read, if nothing needs the result."""
        if not (self.flights and _is_deep(pipeline) and pipeline in self.flights[-1].releases):
            return
        last = self.flights[-1]
        user = self.flow.users[last.result][0] if last.result else None
        adds = user and user.kind is machine.wgmma and user["acc"] is last.result
        if user and adds and self._continues(user) and len(last.tiles) == 2:
            holders = [i + 1 for i, x in enumerate(self.flights) if pipeline in x.holds]
            self._land(max(holders, default=0))
            machine.hold.emit(pipeline=pipeline)
            last.releases.remove(pipeline)
            last.holds.append(pipeline)

    def _land_before(self, op: Op) -> None:
        pipeline = op.attrs.get("pipeline")
        blocking = [
            i + 1
            for i, flight in enumerate(self.flights)
            if controls(op) or flight.result in op.operands or pipeline in flight.releases
        ]
        if op.kind in (machine.acquire, machine.to_shared):
            blocking.append(len(self.flights) - 1)  # Each one in flight holds shared memory.
        self._land(max([0, *blocking]))
        for i, flight in enumerate(self.flights):
            if flight.successor in op.results:  # Then it can take the same registers.
                waited = [x for x in flight.releases if x.protocol == "mbarrier"]
                if waited:  # Or ptxas would lift the wait above the work before it.
                    machine.wait_again.emit(pipeline=waited[0])
                self._land(i + 1)
                break

    def _chains(self, body: Block) -> list[int]:
        """The carried accumulators, if all the loop's products do nothing but add to them."""
        products, carried = {op for op in body.ops if op.kind is machine.wgmma}, []
        if not all(shared_type(op["a"]) for op in products):
            return []  # The next iteration would overwrite the registers that hold A.
        for tile in (tile for op in products for tile in _tiles_read(op)):
            if self._is_made_in(body, tile) and not _is_deep(pipeline_of(tile)):
                return []
        for i, (value, end) in enumerate(zip(body.args[1:], body.results, strict=True)):
            chain = []
            while (users := self.flow.users[value]) and users[0] in products and value is not end:
                if users[0]["acc"] is not value or not self._continues(users[0]):
                    return []
                chain.append(users[0])
                value = users[0].result
            if chain and value is end and len(users) == 1:
                products -= set(chain)
                carried.append(i)
        return [] if products or any(map(controls, body.ops)) else carried

    def _releases(self, body: Block, pipeline: Pipeline) -> list[Op]:
        return [
            x for x in body.ops if x.kind is machine.release and x.attrs["pipeline"] is pipeline
        ]

    def _is_made_in(self, block: Block, value: Value) -> bool:
        return value.producer is not None and self.flow.block_of[value.producer] is block

    def _overlapped(self, op: Op, operands: list[Value], chains: list[int]) -> list[Value]:
        body = op.blocks[0]
        products = [x for x in body.ops if x.kind is machine.wgmma]
        tiles = dict.fromkeys(tile for x in products for tile in _tiles_read(x))
        fixed = [self[tile] for tile in tiles if not self._is_made_in(body, tile)]
        held = [x for x in dict.fromkeys(map(pipeline_of, tiles)) if x and self._releases(body, x)]
        started = dict(zip(body.ops, accumulate(x in products for x in body.ops), strict=True))
        for releases in (self._releases(body, pipeline) for pipeline in held):
            before = started[releases[-1]] - len(products)  # In the iteration before.
            for release in releases:
                self.late[release], before = started[release] - before, started[release]

        def iteration(*args: Value) -> list[Value]:
            results = Rewriter.inline(self, body, args)
            self.flights = []
            if not held:
                machine.wgmma_wait.emit(pending=len(products))
            return results

        def whole_loop() -> list[Value]:
            block = build_block([x.type for x in body.args], iteration)
            results = list(ops.for_.emit(*operands, blocks=[block]).results)
            wait = machine.wgmma_wait.emit(*(results[i] for i in chains), *fixed, pending=0)
            for i, landed in zip(chains, wait.results, strict=True):
                results[i] = landed
            for pipeline in held:
                machine.release_last.emit(pipeline=pipeline)
            return results

        # The last wait comes before the paths join: a join may copy registers that are in flight.
        start, stop, _, *first = operands
        return build.branch(start < stop, whole_loop, lambda: first)
