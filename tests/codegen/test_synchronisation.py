"""The barriers, waits and fences that the compiler emits are needed, and the simulator knows it.

Each kind of schedule gets a small kernel whose trip count is an argument. With any one instruction
dropped from its PTX, some run must fail, unless the kind's row says why none can. Most kernels go
through several tiles, so that a first acquire and a last release matter too.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import Int, grids_as, machine_kernel, whole_numbers
from tests.sim.drops import try_drops
from tilec import sim
from tilec.codegen.program import GridSize
from tilec.codegen.schedule import candidates
from tilec.codegen.schedule.explain import form, summary

F32 = ct.float32
TRIPS = (7, 0, 1, 2, 3)  # The first goes twice round three stages, and notices most drops.


def product(a, b, i, j, trips, m, n):
    acc = ct.zeros((m, n), F32)
    for k in range(trips):
        acc = ct.mma(ct.load(a, (i, k), (m, 32)), ct.load(b, (k, j), (32, n)), acc)
    return acc


def one_tile(a, b, out, trips, M: Int, N: Int):
    i, j = ct.bid(0), ct.bid(1)
    ct.store(out, (i, j), product(a, b, i, j, trips, M, N))


def many_tiles(a, b, out, trips, M: Int, N: Int):
    for i in range(ct.cdiv(trips, 2)):
        ct.store(out, (i, 0), product(a, b, i, 0, (trips + i) % 4, M, N))


def greatest_tile(a, b, out, trips, M: Int, N: Int):
    top = ct.zeros((M, N), F32)
    for i in range(ct.cdiv(trips, 2)):
        top = ct.maximum(top, product(a, b, i, 0, (trips + i) % 4, M, N))
    ct.store(out, (0, 0), top)


def fixed_operand(a, b, out, trips, M: Int, N: Int):
    fixed, acc = ct.load(a, (0, 0), (M, 32)), ct.zeros((M, N), F32)
    for j in range(trips):
        acc = ct.mma(fixed, ct.load(b, (j, 0), (32, N)), acc)
    ct.store(out, (0, 0), ct.mma(fixed, ct.ones((32, N), a.dtype), acc))


def row_sums(a, b, out, trips, M: Int, N: Int):
    for i in range(trips):
        ct.store(out, (i, 0), ct.sum(ct.load(a, (i, 0), (M, N)).astype(F32), 1, keepdims=True))


def attention(a, b, out, trips, M: Int, N: Int):
    for i in range(3 if trips < 2 else 1):
        query, acc = ct.load(a, (i, 0), (M, 32)), ct.zeros((M, N), F32)
        for j in range(trips):
            scores = ct.mma(query, ct.load(b, (0, j), (32, N)), ct.zeros((M, N), F32))
            top = ct.max(scores, 1, keepdims=True)
            weights = ct.exp2(scores - top).astype(a.dtype)
            acc = ct.mma(weights, ct.load(a, (j, 0), (N, N)), acc * top)
        ct.store(out, (i, 0), acc)


def chained(a, b, out, trips, M: Int, N: Int):
    """Either product can run without the other, whose pipelines would imply its own."""
    for i in range(3):
        weights, acc = product(a, b, i, 0, trips % 2, M, N), ct.zeros((M, N), F32)
        for j in range(trips // 2):
            acc = ct.mma((weights + j).astype(a.dtype), ct.load(b, (j, 0), (N, N)), acc)
        ct.store(out, (i, 0), acc)


def computed_b(a, b, out, trips, M: Int, N: Int):
    for i in range(3):
        acc = ct.zeros((M, N), F32)
        for j in range(trips):
            steps = ct.arange(N, dtype=ct.int32) + j
            ramp = ct.broadcast_to(steps.astype(a.dtype), (32, N))
            acc = ct.mma(ct.load(a, (i, j), (M, 32)), ramp, acc)
        ct.store(out, (i, 0), acc)


def rescaled(a, b, out, trips, M: Int, N: Int):
    for i in range(2):
        acc = ct.zeros((M, N), F32)
        for k in range(trips):
            acc *= ct.load(b, (0, k), (M, 1)).astype(F32)
            acc = ct.mma(ct.load(a, (i, k), (M, 16)), ct.load(b, (k, 0), (16, N)), acc)
        ct.store(out, (i, 0), acc)


def rescaled_weights(a, b, out, trips, M: Int, N: Int):
    """The weights vouch for each rescaling, but nothing does for the start of a sum."""
    for i in range(3):
        acc = ct.zeros((M, N), F32)
        for k in range(trips):
            factor = ct.load(b, (0, k), (M, 1))
            weights = ct.broadcast_to(factor, (M, 16)) + ct.arange(16, dtype=a.dtype)
            acc = ct.mma(weights, ct.load(b, (k, 0), (16, N)), acc * factor.astype(F32))
        ct.store(out, (i, 0), acc)


def scaled(a, b, out, trips, M: Int, N: Int):
    acc = ct.zeros((M, N), F32)
    for k in range(trips):
        x, y = ct.load(a, (0, k), (M, 128)), ct.load(a, (1, k), (N, 128))
        of_x, of_y = ct.load(b, (0, k), (M, 4)), ct.load(b, (1, k), (N, 4))
        acc = ct.mma_scaled(x, of_x, y.transpose(), of_y.transpose(), acc)
    ct.store(out, (0, 0), acc)


def listed(a, b, out, trips, M: Int, N: Int):
    for i in range(ct.cdiv(trips, 3)):
        ct.store(out[i], (0, 0), product(a[i], b[i], 0, 0, trips, M, N))


def summed_by_the_last(a, b, out, trips, M: Int, N: Int):
    """Each block leaves a tile, and counts itself in `b`. The last to do so reads them all."""
    blocks = ct.num_blocks(0)
    ct.store(out, (ct.bid(0), 0), ct.load(a, (trips, 0), (M, N)).astype(F32))
    if ct.atomic_add(b, (0, 0), 1) % blocks == blocks - 1:
        total = ct.zeros((M, N), F32)
        for i in range(blocks):
            total += ct.load(out, (i, 0), (M, N))
        ct.store(out, (0, 0), total)


BEFORE, AFTER = "tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync"
WAIT = "mbarrier.try_wait"

# These order no access. One keeps ptxas from lifting the next wait, and one takes up the last turn.
TURNS = [WAIT, "bar.sync"]
# A GPU may need these, but no access shows it.
INIT = ["fence.mbarrier_init"]  # For TMA and `tcgen05.commit`; a full barrier follows it.
EXIT = ["cp.async.wait_all"]  # Before a thread exits whose copies have yet to arrive.
ALLOCATION = [*INIT, BEFORE]  # The manual's fence before the barrier after `tcgen05.alloc`.
FIRST_USE = [*ALLOCATION, AFTER]  # And the one after it, where no later one covers for it.
DRAIN = [WAIT]  # For a stage's last commit. The simulator lets a later commit vouch for it.
# Before a store reuses a stage that lanes have read. The simulator takes `tcgen05.commit` for a
# release, which would order the two, but that instruction has no `.release`.
REUSE = ["bar.sync"]


@dataclass
class Kind:
    kernel: object
    tile: tuple[int, int]
    sm: int
    schedule: str  # A pattern for its line among the candidates.
    excused: list[str] = field(default_factory=list)  # Just these drops go unnoticed.
    hints: dict = field(default_factory=dict)
    shows: str = ""  # In the PTX or a remark, for what that line does not say.
    grid: tuple[int, ...] = (1,)
    width: int = 256  # Of A. TMA cannot copy rows that are no multiple of 16 bytes.
    dtypes: tuple = (np.float16, np.float16)
    in_lists: bool = False


PRODUCER = "4 warps to compute, 4 warps to load, 3 stages by"
TCGEN05 = "tcgen05, 4 warps to compute.* 2 stages by TMA.*"
STORE, NO_STORE = "1 TMA store", r"\d blocks? per SM"
SMALL, IN_TWO = (64, 64), {"num_ctas": 2}
KINDS = {
    "no pipeline": Kind(one_tile, SMALL, 75, r"mma.sync, 4 warps to compute, \d block"),
    "single stage": Kind(one_tile, SMALL, 80, "4 warps to compute, 1 stage by cp.async"),
    "multistage": Kind(one_tile, SMALL, 80, "4 warps to compute, 3 stages by cp.async"),
    "multistage in one warp": Kind(
        fixed_operand, (16, 32), 80, "1 warp to compute.* 3 stages", hints={"num_worker_warps": 1}
    ),
    "multistage over tiles": Kind(many_tiles, SMALL, 80, "4 warps to compute, 3 stages"),
    "multistage wgmma": Kind(one_tile, SMALL, 90, f"wgmma.* 3 stages by cp.async, {NO_STORE}"),
    "stream": Kind(row_sums, (4, 256), 80, r"^4 warps to compute, \d stages by cp.async"),
    "producer with TMA": Kind(many_tiles, SMALL, 90, f"wgmma, {PRODUCER} TMA, {NO_STORE}", INIT),
    "producer with cp.async": Kind(
        many_tiles, SMALL, 90, f"wgmma, {PRODUCER} TMA and cp.async", INIT + EXIT, width=252
    ),
    "TMA store": Kind(greatest_tile, SMALL, 90, f"wgmma, {PRODUCER} TMA, {STORE}", INIT),
    "TMA store in a loop": Kind(many_tiles, SMALL, 90, f"wgmma, {PRODUCER} TMA, {STORE}", INIT),
    "turns": Kind(attention, (128, 64), 90, "wgmma.* 2 stages by TMA, taking turns", INIT + TURNS),
    "persistent": Kind(
        one_tile, SMALL, 90, f"persistent, wgmma, {PRODUCER} TMA", INIT, {"num_ctas": 1}, grid=(5,)
    ),
    "neighbours": Kind(
        one_tile, SMALL, 90, f"a neighbour, wgmma, {PRODUCER} TMA, multicast", grid=(3, 3)
    ),
    "multicast": Kind(
        many_tiles, (128, 64), 90, f"split in 2, wgmma, {PRODUCER} TMA, multicast", hints=IN_TWO
    ),
    "reduction in a cluster": Kind(
        row_sums, (1, 256), 90, f"2 warps to compute, {NO_STORE}", hints=IN_TWO, shows="st.async"
    ),
    "tcgen05": Kind(many_tiles, (128, 32), 100, TCGEN05 + STORE, ALLOCATION),
    "tcgen05 with one tile": Kind(one_tile, (128, 32), 100, TCGEN05 + STORE, FIRST_USE),
    "tcgen05 with multicast": Kind(
        many_tiles, (256, 32), 100, f"{TCGEN05}multicast.*{STORE}", ALLOCATION + DRAIN, IN_TWO
    ),
    "tcgen05 in a pair": Kind(
        many_tiles, (256, 32), 100, f"{TCGEN05}pairs, {STORE}", ALLOCATION + DRAIN * 2, IN_TWO
    ),
    "tcgen05 with scales": Kind(
        scaled,
        (128, 128),
        100,
        "tcgen05, 4 warps to compute.* 3 stages",
        ALLOCATION + EXIT + REUSE,
        shows="block_scale",
        dtypes=(ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu),
    ),
    "tcgen05 chained": Kind(
        chained, (128, 32), 100, TCGEN05 + STORE, ALLOCATION, shows="tcgen05.st"
    ),
    "tcgen05 with a computed B": Kind(computed_b, (128, 32), 100, TCGEN05 + STORE, ALLOCATION),
    "tcgen05 rescaled": Kind(
        rescaled, (128, 64), 100, TCGEN05 + STORE, FIRST_USE, shows="rescaled in"
    ),
    "tcgen05 rescaled with a computed A": Kind(
        rescaled_weights, (128, 64), 100, TCGEN05 + STORE, FIRST_USE, shows="rescaled in"
    ),
    "tcgen05 in turns": Kind(
        attention, (256, 64), 100, "tcgen05.* 2 stages by TMA.*turns", [*FIRST_USE, "bar.sync"]
    ),
    "sm_120": Kind(many_tiles, SMALL, 120, f"mma.sync, {PRODUCER} TMA", INIT),
    "lists": Kind(
        listed, SMALL, 90, f"wgmma, {PRODUCER} TMA, {STORE}", INIT, shows="tensormap", in_lists=True
    ),
    **{
        f"atomics on sm_{sm}": Kind(
            summed_by_the_last,
            (4, 128),
            sm,
            r"compute, \d+ block",
            shows=fence,
            grid=(3,),
            dtypes=("f2", "i4"),
        )
        for sm, fence in [(50, "membar"), (90, "fence.acq_rel")]
    },
}
QUICK = {
    *("multistage in one warp", "TMA store in a loop", "reduction in a cluster", "sm_120"),
    *("turns", "tcgen05 rescaled", "atomics on sm_90"),
}


def launches_of(kind):
    """The PTX, and a launch for each trip count, each with its own order of the warps."""
    a = whole_numbers(256, kind.width, dtype=kind.dtypes[0])
    b, out = whole_numbers(256, 256, dtype=kind.dtypes[1]), whole_numbers(1024, 256, dtype="f4")
    if b.dtype == np.int32:
        b[:] = 0  # It counts.
    arrays = [[x.copy() for _ in range(3)] if kind.in_lists else x for x in (a, b, out)]
    kernel = ct.kernel(kind.kernel, **kind.hints)
    arguments = [(*arrays, n, *kind.tile) for n in TRIPS]
    size = GridSize.WHOLE if kind.grid == (1,) else GridSize.LARGE
    with (
        ct.device(f"sim:sm_{kind.sm}"),
        grids_as(size),
        mock.patch.object(candidates, "has_registers", return_value=False),  # Sums are rescaled.
        mock.patch.object(sim, "run_ptx") as run,
    ):
        lines = ct.compile(kernel, arguments[0], grid=kind.grid).schedules
        number = [bool(re.search(kind.schedule, line)) for line in lines].index(True)
        kernel = kernel.replace_hints(schedule=number)
        for args in arguments:
            ct.launch(None, kind.grid, kernel, args)
        compiled = ct.compile(kernel, arguments[0], grid=kind.grid)
        chosen = machine_kernel(compiled)
    assert form(chosen.info) + summary(chosen.schedule) == lines[number]
    assert kind.shows in compiled.ptx + "".join(x.text for x in compiled.program.remarks)
    assert {call.args for call in run.call_args_list} == {(compiled.ptx,)}
    return compiled.ptx, [x.kwargs | {"seed": seed} for seed, x in enumerate(run.call_args_list)]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.long) for x in KINDS]
)
def test_every_drop_is_caught_or_excused(name):
    caught, missed = try_drops(*launches_of(KINDS[name]))
    assert caught
    assert Counter(drop.name for drop in missed) == Counter(KINDS[name].excused), missed
