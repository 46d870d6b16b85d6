"""Drops each barrier, wait and fence of the samples' PTX in turn, and expects the run to fail.

That shows that the simulator's checks fire, and it lists what the compiler need not emit. The PTX
is that of a sample's own problem. It also runs on other sizes, so that every loop goes round and
every stage of a pipeline is filled again.
"""

import itertools
import re
from collections import Counter
from unittest import mock

import pytest

import tilec as ct
from tests.codegen.helpers import grids_as
from tilec import sim
from tilec.cli.sample import samples
from tilec.cli.scripts import executed
from tilec.codegen.program import GridSize
from tilec.sim import run_ptx

SYNCHRONISATION = re.compile(
    r"\b(bar\.(?:warp\.)?sync|membar|fence\.\w+|wgmma\.(?:fence|commit_group|wait_group)"
    r"|mbarrier\.(?:arrive(?:\.expect_tx)?|try_wait)"
    r"|cp\.async(?:\.bulk)?\.(?:commit_group|wait_group|wait_all|mbarrier))\b[^;]*;"
)
CAUGHT = "race|deadlock|between them|wgmma.fence|exits while|nothing has written|mbarrier"

# The sizes that stand in for a sample's own.
OTHER_SIZES = {
    "matmul": [(72, 48, 832)],
    "batched_matmul": [(2, 72, 96, 832)],
    "persistent_matmul": [(1096, 48, 464)],
    "int4_matmul": [(10, 144, 1664)],
    "scaled_matmul": [(72, 48, 1280)],
    "fmha": [(1, 64, 64), (1, 1160, 64)],
    "autotuned_fmha": [(1, 712, 64)],
    "paged_decoding": [(2, 13, 2, 64)],
}

# The samples, the target, an opcode, the most drops of it that one kernel may survive, and why they
# cannot matter. The counts are bounds, so the compiler is free to move these or leave them out.
NEEDLESS = [
    (".*", 90, "fence.mbarrier_init", 1, "within one block, the barrier after it orders as much"),
    (".*", 90, "bar.warp.sync", 2, "the simulator's lanes run in step, though a GPU's need not"),
    ("(batched_)?matmul|conv.*", 90, "mbarrier.arrive", 1, "no tile follows to refill the stage"),
    ("conv.*|paged.*|short.*", 90, "cp.async.wait_all", 1, "a precaution before a thread exits"),
    ("persistent_matmul", 80, "bar.sync", 1, "only a loop with no trips would need it"),
    (
        "convolution",
        80,
        "bar.sync",
        1,
        "at this depth, the last stage lies past the result's bytes",
    ),
    (".*fmha", 75, "bar.sync", 1, "only a loop with no trips would need it"),
    (".*fmha", 80, "cp.async.wait_group", 1, "the first trip waits for the query's group too"),
    (".*fmha", 80, "cp.async.commit_group", 1, "the masked loop has one trip, so it is empty"),
    (".*fmha", 90, "mbarrier.arrive", 3, "fewer trips follow than the pipeline has stages"),
    (".*fmha", 90, "mbarrier.try_wait", 1, "it only keeps ptxas from lifting the next wait"),
    (".*fmha", 90, "mbarrier.try_wait", 1, "the pipeline's first stage is empty from the start"),
    ("fmha", 90, "bar.sync", 2, "it gives a warpgroup its turn, which orders no access"),
    ("fmha", 90, "wgmma.fence", 1, "the masked loop has one trip, so its scores are fresh"),
    (".*fmha", 90, "wgmma.commit_group", 1, "the masked loop's first group covers this product"),
    (".*fmha", 90, "wgmma.wait_group", 1, "the masked loop's first wait covers this product"),
    ("int4.*|scaled.*", 80, "bar.sync", 1, "the last stages lie past the result's bytes"),
    ("int4.*|scaled.*|paged.*", 90, "fence.proxy", 1, "a precaution: TMA overwrites what was read"),
    ("scaled_matmul", 80, "bar.sync", 2, "each thread reads only the bytes that it copied"),
    ("scaled_matmul", 80, "bar.sync", 1, "another barrier comes before this copy is read"),
    ("short_attention", 75, "bar.sync", 1, "no other warp read the bytes that the values take"),
    ("short_attention", 80, "bar.sync", 1, "no other warp read the bytes that the values take"),
    ("short_attention", 90, "fence.proxy", 1, "the next operand's fence covers this one too"),
    ("paged_decoding", 75, "bar.sync", 3, "the block is one warp, whose lanes read in step"),
    ("paged_decoding", 80, "bar.sync", 2, "the block is one warp, whose lanes wait in step"),
    ("paged_decoding", 80, "cp.async.wait_group", 1, "the first trip waits for the query too"),
    ("paged_decoding", 80, "cp.async.commit_group", 1, "the masked loop has one trip"),
    ("paged_decoding", 90, "bar.warp.sync", 2, "the masked loop repeats the two of any sample"),
    ("paged_decoding", 90, "fence.proxy", 1, "the masked loop repeats the precaution"),
    ("paged_decoding", 90, "mbarrier.arrive", 2, "no page follows the last to refill its stages"),
    ("paged_decoding", 90, "mbarrier.try_wait", 2, "the wait for the values' stage implies it"),
]


def without(ptx, found):
    """A dropped `try_wait` reports success at once."""
    waits = found[1] == "mbarrier.try_wait"
    filler = f"mov.pred {found[0].split()[1]} 1;" if waits else "nanosleep.u32 0;"
    return ptx[: found.start()] + filler + ptx[found.end() :]


def passes(ptx, launch):
    try:
        run_ptx(ptx, **launch)
    except sim.SimError as error:
        assert re.search(CAUGHT, error.message), "the drop itself is bad PTX"
        return False
    return True


def survivors(name, sm):
    """For the PTX of each kernel that a sample launches, the drops that no run noticed."""
    launched, left = [], {}

    def own_ptx(ptx, **launch):
        launched.append(ptx)
        return with_drops(ptx, launch)

    def with_drops(ptx, launch):
        drops = left.get(ptx, SYNCHRONISATION.finditer(ptx))
        left[ptx] = [found for found in drops if passes(without(ptx, found), launch)]
        return run_ptx(ptx, **launch)  # The sample checks this result.

    with (
        executed(samples()[name], name) as sample,
        ct.device(f"sim:sm_{sm}"),
        grids_as(GridSize.WHOLE if sm == 90 else GridSize.LARGE),  # Neither is persistent.
    ):
        if name == "autotuned_fmha":  # Its short tile, as the `fmha` sample has the tall one.
            sample.attention = ct.autotune(sample.attention.configs[:1])(sample.attention.kernel)
        with mock.patch.object(sim, "run_ptx", own_ptx):
            sample.main(*sample.ON_CPU)
        again = itertools.cycle(launched)
        with mock.patch.object(sim, "run_ptx", lambda _, **launch: with_drops(next(again), launch)):
            for sizes in OTHER_SIZES.get(name, ()):
                sample.main(*sizes)
    return left


def cases():
    quick = {("matmul", 80), ("matmul", 90), ("convolution", 90), ("transpose", 75)}
    for case in itertools.product(samples(), (75, 80, 90)):
        yield pytest.param(*case, marks=() if case in quick else pytest.mark.long)


@pytest.mark.parametrize(("name", "sm"), list(cases()))
def test_every_drop_is_caught_or_explained(name, sm):
    allowed = Counter()
    for names, target, opcode, most, _ in NEEDLESS:
        allowed[opcode] += most * bool(target == sm and re.fullmatch(names, name))
    kernels = survivors(name, sm)
    assert kernels
    for ptx, drops in kernels.items():
        unexplained = Counter(found[1] for found in drops) - allowed
        lines = [(ptx.count("\n", 0, found.start()) + 1, found[0]) for found in drops]
        assert not unexplained, f"dropping any of these PTX lines goes unnoticed: {lines}"
