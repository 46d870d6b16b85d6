"""Finds the fences and waits that others imply.

Each protocol orders its own accesses, and knows of no other pipeline. Where one does the work of
another, the rule is always the same: on every path between an op and what it *guards*, some op
that *covers* for it lies in between.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.types import pipeline_of
from tilec.codegen.schedule.schedule import Pipeline, Schedule
from tilec.ir.analysis.flow import is_loop
from tilec.ir.core import Block, Kernel, Op, OpDef
from tilec.ir.types import TileType

Test = Callable[[Op], bool]


@dataclass(frozen=True)
class _Rule:
    is_for: Test
    guards: Test
    covers: Test
    looks_ahead: bool  # Whether what an op guards comes after it.

    def implied(self, kernel: Kernel) -> set[Op]:
        needed = set[Op]()

        @cache
        def through(block: Block, is_exposed: bool) -> bool:
            """`is_exposed`: whether some path comes here from a guarded op, with no cover."""
            for op in reversed(block.ops) if self.looks_ahead else block.ops:
                if is_exposed:
                    needed.add(op)
                is_exposed = self.guards(op) or (is_exposed and not self.covers(op))
                if is_loop(op):  # Its blocks may run in any number.
                    is_exposed |= any(through(x, False) for x in op.blocks)
                    for inner in op.blocks:
                        through(inner, is_exposed)
                elif op.blocks:
                    exits = [through(x, is_exposed) for x in op.blocks]
                    is_exposed = any(exits)
            return is_exposed

        through(kernel.body, False)
        return {op for op in kernel.body.walk() if self.is_for(op)} - needed


def _any_of(*kinds: OpDef, on: Pipeline | None = None) -> Test:
    return lambda op: op.kind in kinds and (on is None or op.attrs["pipeline"] is on)


def _set_again(sums: Pipeline) -> _Rule:
    """A sum that comes back to the warps before any product needs only its last release fenced."""
    release = _any_of(machine.release, on=sums)
    return _Rule(release, _any_of(machine.stage_to_fill, on=sums), release, looks_ahead=True)


def _seen_by_the_warps(loads: Pipeline) -> _Rule:
    """Warps that wait for a stage and then hand an operand over have waited for the product too."""
    release = _any_of(machine.release, on=loads)

    def needs_the_stage(op: Op) -> bool:
        is_product = op.kind is machine.tcgen05_mma
        return release(op) or (is_product and loads in map(pipeline_of, op.operands))

    def hands_over(op: Op) -> bool:
        return op.kind is machine.commit and op.attrs["pipeline"].producer == "compute"

    return _Rule(_any_of(machine.wait, on=loads), needs_the_stage, hands_over, looks_ahead=True)


def _left_together(loads: Pipeline) -> _Rule:
    """A `wgmma` awaits every lane of a warp, so one lane may then release what they waited for."""
    waits = _any_of(machine.wait, machine.wait_again, on=loads)
    converges = _any_of(machine.wgmma, machine.wgmma_wait)
    return _Rule(_any_of(*machine.RELEASES, on=loads), waits, converges, looks_ahead=False)


def mark_handovers(kernel: Kernel, schedule: Schedule) -> Kernel:
    """In place, while one program still shows the order of every partition's work."""
    sums = (_set_again(x) for x in schedule.all_pipelines if x.keeps_its_sum)
    return _mark(kernel, [*sums, *map(_seen_by_the_warps, schedule.pipelines)])


def mark_releases(kernel: Kernel, schedule: Schedule) -> Kernel:
    """In place, after the waits for `wgmma` have been put in."""
    return _mark(kernel, [_left_together(x) for x in schedule.pipelines])


def _mark(kernel: Kernel, rules: list[_Rule]) -> Kernel:
    for rule in rules:
        for op in rule.implied(kernel):
            op.attrs["is_implied"] = True
    return kernel


def _may_access_memory(op: Op) -> bool:
    """All but a signal, and arithmetic on scalars."""
    if op.kind in (machine.warp_sync, machine.mbarrier_arrive, machine.arrive_at_peers):
        return False
    types = (x.type for x in (*op.operands, *op.results))
    return bool(op.kind.effect) or any(type(x) is not TileType or x.shape for x in types)


_TENSOR_ACCESS = _any_of(
    *machine.TENSOR_MOVES,
    *(machine.scales_to_tensor, machine.tcgen05_mma, machine.tensor_allocate, machine.tensor_free),
)
_REPEATS = [
    _Rule(_any_of(kind), guards, _any_of(kind), looks_ahead)
    for kind, guards, looks_ahead in [
        (machine.tensor_fence_before, _TENSOR_ACCESS, False),
        (machine.tensor_fence_after, _TENSOR_ACCESS, True),
        (machine.warp_sync, _may_access_memory, False),
    ]
]


def drop_repeats(kernel: Kernel) -> Kernel:
    """In place, once every access has its place: a fence that another of its kind covers for."""
    repeats = {op for rule in _REPEATS for op in rule.implied(kernel)}
    for block in [kernel.body, *(block for op in kernel.body.walk() for block in op.blocks)]:
        block.ops = [op for op in block.ops if op not in repeats]
    return kernel
