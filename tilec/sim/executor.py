"""Run batches to their end, and notice when they cannot get there.

One batch runs at a time. If it polls memory for long, it may be waiting for a block outside it, so
it steps aside, and another batch of the grid starts when none of the running ones makes progress.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tilec.sim.errors import SimError, Site
from tilec.sim.instructions.decoding import Instruction, Together
from tilec.sim.lanes import WARP, Array, Lanes
from tilec.sim.machine.batch import SPECIAL_REGISTERS, Batch, Launch
from tilec.sim.machine.threads import TRIPS_PER_TURN
from tilec.sim.program import BasicBlock, Program, restore_inactive

BATCH_THREADS = 8192  # enough to hide NumPy's overhead, and few enough to stay in the CPU's cache
BATCH_MEMORY = 4 << 20  # shared and local bytes
_SHUFFLED_PAUSES = 8  # under a random schedule no state would repeat, so it ends after these
_TIMEOUTS = 8  # how often a `try_wait` fails with nothing else to run, before that is a deadlock


class _Pause(enum.Enum):
    WORKING = enum.auto()
    WAITING = enum.auto()  # since its last pause it polled, and global memory holds nothing new
    REPEATING = enum.auto()  # its whole state, and global memory, are as at an earlier pause


def run_grid(program: Program, launch: Launch) -> list[int]:
    """Execute every block, and return how many warps went through each basic block."""
    threads = launch.warps_per_block * WARP
    memory = launch.shared_bytes + threads * launch.local_bytes
    per_batch = max(min(BATCH_THREADS // threads, BATCH_MEMORY // max(memory, 1)), 1)
    total, executed = math.prod(launch.grid), [0] * len(program.blocks)
    runners = (
        _Runner(program, Batch(launch, first, min(per_batch, total - first)), executed)
        for first in range(0, total, per_batch)
    )
    running: list[_Runner] = []
    seen: set[int] = set()  # states of all the running batches together
    pauses: list[_Pause | None] = []
    while True:
        if all(pause in (_Pause.WAITING, _Pause.REPEATING) for pause in pauses):
            # Batches that only repeat themselves double, so a large grid gets to its end soon.
            repeating = pauses.count(_Pause.REPEATING)
            newcomers = list(itertools.islice(runners, 1 + repeating))
            running[:0] = newcomers
            if not running:
                return executed
            if not newcomers and repeating == len(running):
                state = hash(tuple(runner.state for runner in running))
                if state in seen or len(running) == 1:
                    raise running[0].endless_loop()
                seen.add(state)
        pauses = [next(runner.progress, None) for runner in running]
        running = [runner for runner, pause in zip(running, pauses, strict=True) if pause]


class _Runner:
    def __init__(self, program: Program, batch: Batch, executed: list[int]):
        self.blocks, self.batch, self.executed = program.blocks, batch, executed
        for name, register in program.file.specials.items():
            value = SPECIAL_REGISTERS[name](batch)
            batch.registers[register.slot] = np.atleast_1d(value).astype(np.uint32)
        self.progress = self._run()
        self.state = 0  # of the batch and global memory, at the last pause that took it
        self._states: set[int] = set()
        self._digests: set[int] = set()  # of global memory, at the pauses so far
        self._pauses = 0
        # The last instruction of the text that ran between the last two pauses. Unlike a loop's
        # first, it cannot have inherited its source line from before the loop.
        self._loop_end: Site | None = None
        self._visited: set[int] = set()
        self._timeouts: Counter[int] = Counter()  # by the phases that had ended

    def _run(self) -> Iterator[_Pause]:
        batch, threads = self.batch, self.batch.threads
        pause_at = TRIPS_PER_TURN
        try:
            while threads.live:
                while group := threads.next():
                    self._run_block(*group)
                if not threads.deferred and threads.live:
                    self._time_out()
                threads.start_round()
                if threads.trips >= pause_at and threads.live:
                    pause_at = threads.trips + TRIPS_PER_TURN
                    yield self._pause()
            if batch.global_.races:
                batch.global_.races.check()
        except SimError as error:
            raise error.at(batch.site) from None
        except KeyboardInterrupt as interrupt:
            loop = f", in the loop that ends with {self._loop_end}" if self._loop_end else ""
            interrupt.add_note(f"The simulator was executing {batch.site}{loop}.")
            raise

    def _run_block(self, number: int, lanes: Lanes) -> None:
        batch, block, threads = self.batch, self.blocks[number], self.batch.threads
        if block.meeting and not (lanes := self._converge(number, block.meeting, lanes)):
            return
        self._visited.add(number)
        self.executed[number] += len(lanes.warps)
        batch.lanes, batch.following = lanes, number + 1
        partial = lanes.count < threads.live.count
        old = [batch.registers[slot] for slot in block.outputs] if partial else []
        for site, step in block.steps:
            batch.site = site
            step(batch)
        if old:
            restore_inactive(batch, block.outputs, old)
        self._transfer(block, lanes)

    def _transfer(self, block: BasicBlock, lanes: Lanes) -> None:
        batch = self.batch
        if block.transfer is None:
            batch.threads.resume(batch.following, lanes)
            return
        batch.site, step, guard = block.transfer
        if guard:
            predicate, value = batch.registers[guard[0]], guard[1]
            batch.lanes = lanes.where(predicate, value)
            if batch.lanes is not lanes:
                rest = lanes.where(predicate, not value) if batch.lanes else lanes
                batch.threads.resume(batch.following, rest)
        if batch.lanes:
            step(batch)

    def _converge(self, number: int, meeting: Instruction, lanes: Lanes) -> Lanes:
        """Hold back the threads whose partners have not come yet, and return the others."""
        batch, threads = self.batch, self.batch.threads
        batch.site = meeting.site
        if number in threads.converging:
            lanes |= threads.converging.pop(number)
        if meeting.together == Together.WARPGROUP:
            if batch.warps_per_block % 4:
                raise SimError("wgmma needs a block of whole warpgroups")
            missing = (~lanes.ballots).reshape(-1, 4).any(1).repeat(4 * WARP)
        elif lanes.whole_warps and meeting.members is None:
            return lanes
        else:
            missing = self._missing_partners(meeting, lanes)
        if held := lanes.where(missing):
            threads.converging[number] = held
            return lanes.where(missing, False)
        return lanes

    def _missing_partners(self, meeting: Instruction, lanes: Lanes) -> Array:
        threads = self.batch.threads
        if meeting.together == Together.MEMBERS:
            partners = threads.live.ballots
        elif meeting.name in ("bar", "barrier"):
            partners = threads.existing.ballots
        else:
            partners = ~np.zeros(1, np.uint32)
        absent = (partners & ~lanes.ballots).repeat(WARP)
        if meeting.members is None:
            return np.asarray(absent != 0)
        members, here = self.batch.registers[meeting.members], lanes
        if meeting.guard:
            here = lanes.where(self.batch.registers[meeting.guard[0]], meeting.guard[1])
        if not (here.pick(members) >> here.lane & 1).all():
            raise SimError("a thread executes the instruction but is not in its member mask")
        return np.asarray((absent & members != 0) & here.mask)

    def _time_out(self) -> None:
        """Nothing can run. Let waits that may fail do so; otherwise report the deadlock."""
        batch = self.batch
        phases = sum(int(barrier.phase.sum()) for barrier in batch.mbarriers.values())
        self._timeouts[phases] += 1
        if self._timeouts[phases] <= _TIMEOUTS:
            for barrier in batch.mbarriers.values():
                waiters, barrier.waiters = barrier.waiters, []
                for waiter in waiters:
                    if waiter.give_up:
                        waiter.give_up(waiter.lanes)
            if batch.threads.ready:
                batch.threads.deferred = batch.threads.ready
                return
        batch.pool.check_not_overdrawn()
        waiting = self._waiting()
        if not any(barrier.waiters for barrier in batch.mbarriers.values()):
            for number in batch.threads.converging:
                if meeting := self.blocks[number].meeting:
                    team = "warpgroup" if meeting.together == Together.WARPGROUP else "warp"
                    message = f"`{meeting.opcode}` is reached by only part of a {team}"
                    raise SimError(f"{message}; threads wait at {_list(waiting)}").at(meeting.site)
        raise SimError(f"deadlock: threads wait at {_list(waiting)}").at(waiting[0])

    def _waiting(self) -> list[Site]:
        meetings = (self.blocks[number].meeting for number in self.batch.threads.converging)
        sites = [waiter.site for barrier in self.batch.waitables() for waiter in barrier.waiters]
        return list(dict.fromkeys(sites + [meeting.site for meeting in meetings if meeting]))

    def _pause(self) -> _Pause:
        batch, host = self.batch, self.batch.launch.host
        host.watched = True
        polled, batch.threads.polls = batch.threads.polls > 0, 0
        sites = (site for number in self._visited for site in self.blocks[number].sites[-1:])
        self._loop_end = max(sites, key=lambda site: site.line, default=None)
        self._visited.clear()
        self._pauses += 1
        if self._pauses == _SHUFFLED_PAUSES:
            batch.threads.stop_shuffling()
        if host.digest not in self._digests:
            self._digests.add(host.digest)
            return _Pause.WORKING
        self.state = hash((host.digest, *batch.threads.ready, *map(hash, self._state())))
        if self.state in self._states:
            return _Pause.REPEATING
        self._states.add(self.state)
        return _Pause.WAITING if polled else _Pause.WORKING

    def _state(self) -> Iterator[bytes]:
        batch = self.batch
        arrays = [*batch.registers, batch.shared.bytes, batch.local.bytes]
        arrays += [lanes.ballots for lanes in (batch.threads.live, *batch.threads.ready.values())]
        for barrier in batch.mbarriers.values():
            arrays += [barrier.phase & 1, barrier.pending, barrier.bytes]
        return (array.tobytes() for array in arrays)

    def endless_loop(self) -> SimError:
        loop = self._loop_end or self.batch.site
        waiting = f"; others wait at {_list(self._waiting())}" if self._waiting() else ""
        message = f"deadlock: the loop that ends with {loop} repeats an earlier state{waiting}"
        return SimError(message).at(loop)


def _list(sites: list[Site]) -> str:
    return ", ".join(map(str, sites))
