"""Tells a batch that works from one that waits, and from one that will never end.

A batch pauses after some dozens of trips of its loops, and each block's state is hashed. Turns
differ in length, so a cycle of any period is noticed soon after its first lap. A block that is back
in an earlier state is

- *endless* if its batch read no global memory in between, for then nothing can free it;
- *parked* if global memory did not change in between. It may go on once another block writes.

Blocks that both read and change memory have no such proof. For them, `repeats` counts the pauses
in a row at which the whole batch, with the sum of its own changes to memory, was as once before.

The blocks of a cluster can free each other, so they count as one here.
"""

import numpy as np

from tilec.sim.lanes import Array
from tilec.sim.machine.batch import Batch

_MOST_STATES = 1 << 18  # with more, all are forgotten, so that a long run does not fill memory


class Progress:
    def __init__(self, batch: Batch):
        self.batch, self.host = batch, batch.launch.host
        self._count = batch.blocks.clusters
        self.endless: int | None = None  # such a block
        self.repeats = 0
        self._reads = self._digest = 0  # the batch's own share of the host's two counts
        self._before = 0, 0
        self._parked_at = np.full(self._count, -1)  # the host's `changes`, by block
        self._block_states: dict[int, tuple[int, int]] = {}  # to the reads and changes by then
        self._batch_states: set[int] = set()

    @property
    def live_clusters(self) -> Array:
        return self.batch.threads.live.ballots.reshape(self._count, -1).any(1).nonzero()[0]

    @property
    def parked(self) -> bool:
        return bool((self._parked_at[self.live_clusters] == self.host.changes).all())

    def start_turn(self) -> None:
        self._before = self.host.reads, self.host.digest

    def end_turn(self) -> None:
        host = self.host
        self._reads += host.reads - self._before[0]
        self._digest = (self._digest + host.digest - self._before[1]) % 2**64
        host.watched = True
        if len(self._block_states) > _MOST_STATES:
            self._block_states.clear()
            self._batch_states.clear()

        places = self._places()
        states, looping = self._states(places), (places.reshape(self._count, -1) >= 0).any(1)
        for block, state in states.items():
            reads, changes = self._block_states.get(state, (None, None))
            self._block_states[state] = self._reads, host.changes
            if reads == self._reads and looping[block]:  # one that only waits has no loop to blame
                self.endless = block
            if changes == host.changes:
                self._parked_at[block] = changes
        whole = hash((self._digest, *states.values()))
        self.repeats = self.repeats + 1 if whole in self._batch_states else 0
        self._batch_states.add(whole)

    def _states(self, places: Array) -> dict[int, int]:
        batch = self.batch
        uniform = hash(tuple(x.tobytes() if len(x) == 1 else b"" for x in batch.registers))
        arrays = [x for x in batch.registers if len(x) > 1]
        arrays += [places, batch.shared.bytes, batch.local.bytes, batch.cluster_barrier.arrived]
        if batch.uses_tensor_memory:
            arrays.append(batch.tensor.words)
        for barrier in batch.mbarriers.values():
            arrays += [barrier.phase & 1, barrier.pending, barrier.bytes]
        rows = np.hstack(
            [np.ascontiguousarray(x).view(np.uint8).reshape(self._count, -1) for x in arrays]
        )
        return {int(b): hash((int(b), uniform, rows[b].tobytes())) for b in self.live_clusters}

    def _places(self) -> Array:
        """For each thread, the basic block that it runs next, or a negative code if it cannot."""
        threads = self.batch.threads
        places = np.full(self.batch.size, -1, np.int32)
        for number, lanes in threads.ready.items():
            places[lanes.mask] = number
        for number, lanes in threads.converging.items():
            places[lanes.mask] = -2 - 2 * number
        for waitable in self.batch.waitables():
            for waiter in waitable.waiters:
                places[waiter.lanes.mask] = -1 - 2 * waiter.site.line
        return places
