"""Finds the fences and waits that others imply.

Each protocol orders its own accesses, and knows of no other pipeline. Where one does the work of
another, the rule is always the same: on every path between an op and what it *guards*, some op
that *covers* for it lies in between.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tilec.codegen.machine import ops as machine
from tilec.codegen.machine.paths import follow_paths
from tilec.codegen.machine.types import pipeline_of, shared_type
from tilec.codegen.schedule.schedule import Pipeline, Schedule
from tilec.ir.core import Kernel, Op, OpDef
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

        def step(op: Op, is_exposed: bool) -> bool:
            """`is_exposed`: whether the path comes here from a guarded op, with no cover."""
            if is_exposed:
                needed.add(op)
            return self.guards(op) or (is_exposed and not self.covers(op))

        follow_paths(kernel, False, step, backwards=self.looks_ahead)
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
# Ops that must find the warp's earlier loads and stores of tensor memory ended.
_SIGNALS = (machine.mbarrier_arrive, machine.arrive_at_peers, machine.tensor_fence_before)
_AFTER_STORES = _any_of(*_SIGNALS, machine.from_tensor, machine.update_sum)
# Lanes that have met since they last used a load's stage need not meet again to release it.
_READ_EARLIER = _Rule(
    lambda op: op.kind is machine.warp_sync and op.attrs["ends_reads"],
    lambda op: op.kind is machine.mbarrier_wait or any(map(shared_type, op.operands)),
    _any_of(machine.warp_sync),
    looks_ahead=False,
)
_REPEATS = [
    _Rule(_any_of(kind), guards, _any_of(kind), looks_ahead)
    for kind, guards, looks_ahead in [
        (machine.tensor_fence_before, _TENSOR_ACCESS, False),
        (machine.tensor_fence_after, _TENSOR_ACCESS, True),
        (machine.tensor_wait_stores, _AFTER_STORES, True),
        (machine.warp_sync, _may_access_memory, False),
    ]
]


def _awaits_loads(op: Op) -> bool:
    return op.kind is machine.from_tensor or (op.kind is machine.update_sum and op.attrs["scales"])


def _follows_loads(op: Op) -> bool:
    return (op.kind in _SIGNALS or _TENSOR_ACCESS(op)) and not _awaits_loads(op)


_LOADED_LATER = _Rule(_any_of(machine.from_tensor), _follows_loads, _awaits_loads, looks_ahead=True)


def drop_repeats(kernel: Kernel) -> Kernel:
    """In place, once every access has its place: a fence or wait that another covers for."""
    blocks = kernel.body.with_inner()
    for rule in [_READ_EARLIER, *_REPEATS]:  # One at a time: what has gone can cover for nothing.
        repeats = rule.implied(kernel)
        for block in blocks:
            block.ops = [op for op in block.ops if op not in repeats]
    return _mark(kernel, [_LOADED_LATER])
