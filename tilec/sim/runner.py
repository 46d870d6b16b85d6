"""Executes one batch, a turn at a time, and reports threads that wait for ever."""

from collections import Counter

import numpy as np

from tilec.sim.errors import SimError, Site
from tilec.sim.instructions.decoding import Instruction, Together
from tilec.sim.lanes import WARP, Array, Lanes
from tilec.sim.machine.batch import SPECIAL_REGISTERS, Batch
from tilec.sim.program import BasicBlock, Program, restore_inactive
from tilec.sim.progress import Progress

_SHUFFLED_TURNS = 8  # under a random schedule no state would repeat, so it ends after these
_TIMEOUTS = 8  # how often a `try_wait` fails with nothing else to run, before that is a deadlock


class Runner:
    def __init__(self, program: Program, batch: Batch, executed: list[int]):
        self.blocks, self.batch, self.executed = program.blocks, batch, executed
        for name, register in program.file.specials.items():
            value = SPECIAL_REGISTERS[name](batch)
            batch.registers[register.slot] = np.atleast_1d(value).astype(np.uint32)
        self.progress = Progress(batch)
        self.polled = False  # in its last turn
        self._turns = 0
        # The basic blocks of this turn and of the one before, each with its threads.
        self._trail: list[tuple[int, Lanes]] = []
        self._last_trail: list[tuple[int, Lanes]] = []
        self._timeouts: Counter[int] = Counter()  # by the phases that had ended

    def take_turn(self, batches: int) -> bool:
        """Run for some trips of a loop. False if the batch has ended."""
        batch, threads = self.batch, self.batch.threads
        pause_at = threads.start_turn(batches)
        self.progress.start_turn()
        try:
            while threads.live and threads.trips < pause_at:
                while group := threads.next():
                    self._run_block(*group)
                if not threads.deferred and threads.live:
                    self._time_out()
                threads.start_round()
            if threads.live:
                self._pause()
            else:
                batch.check_end()
        except SimError as error:
            raise error.at(batch.site) from None
        return bool(threads.live)

    def whereabouts(self) -> str:
        end = self._loop_end()
        loop = f", in the loop that ends with {end}" if end else ""
        return f"The simulator was executing {self.batch.site}{loop}."

    def _run_block(self, number: int, lanes: Lanes) -> None:
        batch, block, threads = self.batch, self.blocks[number], self.batch.threads
        if block.meeting and not (lanes := self._converge(number, block.meeting, lanes)):
            return
        self._trail.append((number, lanes))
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
            if batch.blocks.warps % 4:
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
        if not ((here.pick(members) >> here.lane) & 1).all():
            raise SimError("a thread executes the instruction but is not in its member mask")
        return np.asarray(((absent & members) != 0) & here.mask)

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

    def _pause(self) -> None:
        threads = self.batch.threads
        self.polled, threads.polls = threads.polls > 0, 0
        self._last_trail, self._trail = self._trail, []
        self._turns += 1
        if self._turns == _SHUFFLED_TURNS:
            threads.stop_shuffling()
        self.progress.end_turn()
        if self.progress.endless is not None:
            raise self.endless_loop()

    def _loop_end(self) -> Site | None:
        """The last instruction of the text that ran in the last turn, in the endless block if any.

        Unlike a loop's first, it cannot have inherited its source line from before the loop.
        """
        blocks = slice(None) if self.progress.endless is None else self.progress.endless
        sites = (
            site
            for number, lanes in self._last_trail
            if lanes.ballots.reshape(self.batch.blocks.clusters, -1)[blocks].any()
            for site in self.blocks[number].sites[-1:]
        )
        return max(sites, key=lambda site: site.line, default=None)

    def endless_loop(self, crowded: bool = False) -> SimError:
        loop = self._loop_end() or self.batch.site
        message = f"deadlock: the loop that ends with {loop} repeats an earlier state"
        if waiting := self._waiting():
            message += f"; others wait at {_list(waiting)}"
        if crowded:
            message += "; so many blocks do this that no GPU would have room to start the rest"
        return SimError(message).at(loop)


def _list(sites: list[Site]) -> str:
    return ", ".join(map(str, sites))
