"""Run batches to their end, or to the point where they cannot get there.

One batch runs at a time. If it polls memory for long, it may be waiting for a block outside it, so
it steps aside, and more batches of the grid start, up to as many blocks as a GPU could hold.
"""

import math
from collections.abc import Callable, Iterator

from tilec.sim.lanes import WARP
from tilec.sim.machine.batch import Batch, Launch
from tilec.sim.program import Program
from tilec.sim.runner import Runner

BATCH_THREADS = 8192  # enough to hide NumPy's overhead, and few enough to stay in the CPU's cache
BATCH_MEMORY = 4 << 20  # shared and local bytes
_TRY_CANCEL = "clusterlaunchcontrol.try_cancel"
_PATIENCE = 8  # turns, for batches that change memory and so might yet free one another


def run_grid(program: Program, launch: Launch, resident: int | None) -> list[int]:
    """Execute every block, and return how many warps went through each basic block."""
    ranks = math.prod(launch.cluster)
    threads = ranks * launch.warps_per_block * WARP
    memory = ranks * launch.shared_bytes + threads * launch.local_bytes
    per_batch = max(min(BATCH_THREADS // threads, BATCH_MEMORY // max(memory, 1)), 1)  # clusters
    executed = [0] * len(program.blocks)

    def start(batches: int, room: int) -> Iterator[Runner]:
        for _ in range(batches):
            if not (clusters := launch.claim(min(per_batch, room))):
                return
            room -= len(clusters)
            yield Runner(program, Batch(launch, clusters), executed)

    running: list[Runner] = []
    try:
        _schedule(launch, running, start, resident)
    except KeyboardInterrupt as interrupt:
        busy = [runner for runner in running if not runner.progress.parked] or running
        if busy:
            interrupt.add_note(busy[-1].whereabouts())
        raise
    if launch.block_races:
        launch.block_races.check()
    return executed


def _schedule(
    launch: Launch,
    running: list[Runner],
    start: Callable[[int, int], Iterator[Runner]],
    resident: int | None,
) -> None:
    capacity = resident or _most_resident(launch)
    if resident or _TRY_CANCEL in launch.opcodes:  # all start before any can take another's place
        running += start(capacity, capacity)
    quiet, still = 0, True  # rounds since a batch ended; whether the last left memory alone
    while True:
        stuck = all(runner.progress.parked or runner.progress.repeats for runner in running)
        wanted = max(len(running), 1) if stuck else _wanted_by_pollers(running, quiet, still)
        room = capacity - sum(len(x.progress.live_clusters) for x in running)
        newcomers = list(start(wanted, room))
        running[:0] = newcomers
        if not running:
            return
        if stuck and not newcomers:
            patience = _PATIENCE if len(running) > 1 else 1
            if all(x.progress.parked or x.progress.repeats >= patience for x in running):
                raise running[0].endless_loop(crowded=bool(launch.claim(1)))
        changes, count = launch.host.changes, len(running)
        running[:] = [x for x in running if x.progress.parked or x.take_turn(count)]
        quiet, still = quiet + 1 if len(running) == count else 0, changes == launch.host.changes


def _wanted_by_pollers(running: list[Runner], quiet: int, still: bool) -> int:
    """How many batches to start for those that may be waiting, though they count as they do."""
    if quiet.bit_count() != 1 or not all(x.polled or x.progress.parked for x in running):
        return 0
    return len(running) if still or quiet >= _PATIENCE else 0


def _most_resident(launch: Launch) -> int:
    """More clusters than any GPU runs at once: 256 multiprocessors with the largest limits.

    A kernel that takes over other clusters' work gets a third of its grid, so that it has to.
    """
    if _TRY_CANCEL in launch.opcodes:
        return min(-(-math.prod(launch.clusters) // 3), 256)
    by_memory = 228 * 1024 // max(launch.shared_bytes, 1)
    return 256 * min(32, 64 // launch.warps_per_block, by_memory) // math.prod(launch.cluster)
