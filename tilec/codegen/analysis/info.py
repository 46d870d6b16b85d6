"""`KernelInfo`: a kernel in tile IR with its analyses, for one target."""

from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

from tilec.codegen.analysis.cluster import Split, all_gather, likeness, rank_bit, user_grid
from tilec.codegen.analysis.demand import Demand, product_needs
from tilec.codegen.analysis.order import acquires, holds_loads_back, releases, waits_for_grids
from tilec.codegen.analysis.products import atoms_of
from tilec.codegen.analysis.slices import LoopSlice
from tilec.codegen.analysis.values import (
    VIEWS,
    bytes_of,
    rematerialised_tiles,
    size_of,
    through_views,
)
from tilec.codegen.layout.access import ACCESSES, Access, describe_access
from tilec.codegen.layout.atoms import Atom
from tilec.codegen.program import Options
from tilec.codegen.target import Target
from tilec.ir import dtypes, ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.analysis.contiguity import Patterns
from tilec.ir.analysis.flow import Flow, controls, is_loop, nested
from tilec.ir.core import Effect, Kernel, Op, Value

Shape = tuple[int, ...]


class KernelInfo:
    def __init__(self, kernel: Kernel, options: Options, split: Split | None = None) -> None:
        self.kernel, self.options, self.split = kernel, options, split or Split()
        self.target = Target(options.sm, options.opt_level)
        self.flow, self.arrays = Flow(kernel.body), Arrays(kernel)
        everything = self.flow.ops
        self.position = {op: i for i, op in enumerate(everything)}
        self.rematerialised = rematerialised_tiles(everything)
        self.products = [op for op in everything if op.kind is ops.mma]
        self.is_persistent = any(op.kind is user_grid for op in everything)
        self.gathers = [op for op in everything if op.kind is all_gather]
        self.product_numbers = {op: i for i, op in enumerate(self.products)}
        repeatable = waits_for_grids(kernel)
        holds = (op for op in everything if holds_loads_back(op) and op not in repeatable)
        self._first_hold = next(holds, None)  # A producer cannot pass it.
        self._releases = [i for i, op in enumerate(everything) if releases(op)]
        # If so, others may write the arrays that this kernel only reads.
        self.has_order = bool(self._releases) or any(map(acquires, everything))

    # These four are only for a kernel whose tiles have been padded.

    @cached_property
    def atoms(self) -> dict[Op, list[Atom]]:
        return atoms_of(self.target, self.products)

    @cached_property
    def patterns(self) -> Patterns:
        return Patterns(self.kernel, self.arrays)

    @cached_property
    def accesses(self) -> dict[Op, Access]:
        found = {}
        for op in (op for op in self.flow.ops if op.kind in ACCESSES):
            facts = self.arrays.facts_of(op["array"])
            access = describe_access(op, facts, self.patterns, self.target)
            needed = self.demand[op.result] if op.results and access.extents else access.extents
            found[op] = replace(access, needed=needed) if needed else access
        return found

    @cached_property
    def demand(self) -> Demand:
        def of_product(_: Demand, op: Op) -> dict[Value, Shape] | None:
            """Whichever instruction is chosen, none covers more than the first."""
            if op.kind is not ops.mma:
                return None
            return product_needs(op, next(iter(self.atoms[op]), None))

        return Demand(self.flow, of_product)

    def end_of(self, op: Op) -> int:
        """The position of the last op inside `op`, or its own."""
        while inner := [block.ops[-1] for block in op.blocks if block.ops]:
            op = inner[-1]
        return self.position[op]

    def feeding(self, value: Value) -> list[Value]:
        """`value`, and the tiles that reach it through views and elementwise ops alone."""
        found, seen = [value], {value}
        for item in found:
            op = item.producer
            if op and (op.kind.elementwise or op.kind in VIEWS) and item not in self.rematerialised:
                found += [x for x in dict.fromkeys(op.operands) if x not in seen]
                seen.update(op.operands)
        return found

    def is_dequantised(self, operand: Value) -> bool:
        """Whether a product's operand is computed from loads that are each smaller than it."""
        found = self.feeding(operand)
        sources = [x for x in found if x.producer in self.accesses]
        is_computed = through_views(operand)[0] not in sources
        if any(x.producer in self.product_numbers for x in found):
            return False
        return is_computed and 0 < 2 * max(map(bytes_of, sources), default=0) <= bytes_of(operand)

    def is_worth_converting_once(self, operand: Value) -> bool:
        """Whether an operand comes from loads by several instructions for each element."""
        cast = through_views(operand)[0].producer
        if operand.dtype is not dtypes.tfloat32 or cast is None or cast.kind is not ops.cast:
            return self.is_dequantised(operand)
        is_loaded = through_views(cast["x"])[0].producer in self.accesses
        return is_loaded and not self.target.has("tfloat32 conversion")

    def real_users(self, value: Value) -> list[Op]:
        """The ops that use `value` or a view of it."""
        found, pending = [], [value]
        while pending:
            for op in self.flow.users[pending.pop()]:
                if op.kind in VIEWS:
                    pending.append(op.result)
                else:
                    found.append(op)
        return found

    def deciders(self, op: Op) -> list[Value]:
        """The values that decide where an access goes, and whether it or a product runs."""
        place = [] if op.kind is ops.mma else op.operands
        return [*place, *(x for outer in self.flow.around(op) for x in controls(outer))]

    @cached_property
    def largest_tile(self) -> int:
        tiles = (x for op in self.flow.ops for x in (*op.operands, *op.results))
        return max(map(size_of, tiles), default=1)

    @cached_property
    def needs_whole_rows(self) -> set[Shape]:
        """The shapes of products that feed a row reduction or another's A, and of that other."""
        shapes: set[Shape] = set()
        # For each value, the shapes of the products that reach it by views and elementwise ops.
        fed_by: defaultdict[Value, frozenset[Shape]] = defaultdict(frozenset)
        for op in self.flow.ops:
            by_rows = op.kind is ops.reduce and op.attrs["axis"] == len(op.rest[0].shape) - 1
            if (by_rows or op.kind is ops.mma) and fed_by[op.operands[0]]:
                shapes |= {*fed_by[op.operands[0]], op.results[0].shape}
            if op.kind is ops.mma:
                fed_by[op.result] = frozenset([op.result.shape])
            elif op.kind.elementwise or op.kind in VIEWS:
                fed_by[op.result] = frozenset().union(*(fed_by[x] for x in op.operands))
        return shapes

    def is_released_before_use(self, load: Op) -> bool:
        """Whether a release may run between a load and the first op that needs its tile."""
        start = self.position[load]
        end = min((self.position[op] for op in self.real_users(load.result)), default=start)
        return bisect(self._releases, start) < bisect_left(self._releases, end)

    def can_be_repeated(self, made_by: Iterable[Op]) -> bool:
        """Whether these ops may run again, early or in other warps, with the same results."""
        for op in made_by:
            if op.kind in (ops.mma, all_gather) or op.kind.effect & ~Effect.READ:
                return False
            combines = op.kind in (ops.reduce, ops.scan, ops.scatter_add)
            if combines and any(x.dtype.is_float for x in op.operands):
                return False  # In another layout it would round differently.
            if op.kind.effect and not self.reads_fixed_memory(op):
                return False
        return True

    def reads_fixed_memory(self, load: Op) -> bool:
        return load.attrs["order"] == "weak" and not self.arrays.is_written(load["array"])

    def producer_obstacle(self, load: Op) -> str | None:
        """Why other warps cannot find out, by themselves, when and where this load happens."""
        for op, outer in pairwise([load, *self.flow.around(load)]):
            if outer.kind is ops.while_ and self.flow.block_of[op] is outer.blocks[0]:
                return "is in a loop's condition"  # That carries nothing on, not even a cursor.
        # In a loop, what stands after the load also runs before it.
        latest = self.end_of([load, *self.flow.loops_around(load)][-1])
        if self._first_hold is not None and self.position[self._first_hold] <= latest:
            return "follows an acquire or an assertion"
        if not self.can_be_repeated(self._makers(self.deciders(load))):
            return "depends on a product, a float sum or written memory"
        return None

    def loop_of(self, op: Op) -> Op | None:
        """The loop in whose very body an op stands."""
        loop = self.flow.parent.get(op)
        return (
            loop if loop and is_loop(loop) and self.flow.block_of[op] is loop.blocks[-1] else None
        )

    def can_start_early(self, load: Op) -> bool:
        """Whether the same warps can start this load before the products that come first."""
        if self.loop_of(load):
            return self.can_run_ahead(load)
        makers, parent = self._makers(load.operands), self.flow.parent.get(load)
        is_plain = not any(op.blocks for op in makers) and not (parent and is_loop(parent))
        return is_plain and not self._holds_loads_back and self.can_be_repeated(makers)

    @cached_property
    def _holds_loads_back(self) -> bool:
        return any(map(holds_loads_back, self.flow.ops))

    def can_run_ahead(self, load: Op) -> bool:
        """Whether the same warps can start this load some iterations early."""
        if (loop := self.loop_of(load)) is None:
            return False
        needed = LoopSlice(loop, load.operands).ops
        return self.can_be_repeated(needed) and not any(map(holds_loads_back, nested(loop)))

    def alike_ranks(self, load: Op) -> int:
        """The bits of a block's rank that change nothing about a load, or may not."""
        if self.split.are_neighbours:
            return int(likeness(load) is not None)
        used = {op.attrs["bit"] for op in self._makers(self.deciders(load)) if op.kind is rank_bit}
        return self.split.blocks - 1 - sum(used)

    def _makers(self, values: list[Value]) -> set[Op]:
        return {x.producer for x in self.flow.sources(values) if x.producer is not None}
