"""Whatever the text, only `SimError` comes out, soon, and in bounded memory."""

import contextlib
import random

import pytest

from tests.mutation import OutOfTime, cpu_limit, memory_limit, mutated_text
from tests.sim import test_checks, test_clusters, test_launch_control, test_tensor_memory
from tests.sim.kernels import kernel, run, words
from tests.sim.reference import stored_cases
from tilec.sim import SimError, run_ptx


def outcome(action):
    try:
        with cpu_limit(2):
            action()
    except SimError:
        return "refused"
    except OutOfTime:  # Damage can make a loop count to 2^32.
        return "slow"
    return "ran"


def check(outcomes):
    assert outcomes.count("slow") <= len(outcomes) / 50
    assert outcomes.count("ran") > len(outcomes) / 50 < outcomes.count("refused")


def campaign(quick, long):
    return [range(quick), pytest.param(range(quick, long), marks=pytest.mark.long)]


def damaged_reference(seed):
    rng = random.Random(seed)
    case = stored_cases.build(rng.choice(sorted(stored_cases.CASES)))
    case.ptx = mutated_text(rng, case.ptx)
    case.run()


def damaged_hazard(seed):
    rng = random.Random(seed)
    before, synchronisation, after, _ = rng.choice(list(test_checks.HAZARDS.values()))
    test_checks.run_hazard(mutated_text(rng, before + synchronisation + after), 0)


def damaged_blackwell(seed):
    rng = random.Random(seed)
    before, needed, _, after, _ = rng.choice(list(test_clusters.HAZARDS.values()))
    pair = test_tensor_memory.PAIR.replace("cta_group::1", "cta_group::2")
    launch, body = rng.choice(
        [
            (test_clusters.run_cluster, before + needed + after),
            (test_tensor_memory.launch, test_tensor_memory.CORRECT),
            (lambda x: test_tensor_memory.launch(x, blocks=2, cluster=(2,)), pair),
            (lambda x: run(x, words(), words(), threads=1, blocks=4), test_launch_control.WORKER),
        ]
    )
    launch(mutated_text(rng, body.replace(";", ";\n")))


@pytest.mark.parametrize("seeds", campaign(60, 1500))
def test_damaged_clusters_and_tensor_memory(seeds):
    check([outcome(lambda seed=seed: damaged_blackwell(seed)) for seed in seeds])


@pytest.mark.parametrize("seeds", campaign(40, 800))
def test_damaged_ptx_of_other_compilers(seeds):
    check([outcome(lambda seed=seed: damaged_reference(seed)) for seed in seeds])


@pytest.mark.parametrize("seeds", campaign(500, 10000))
def test_damaged_synchronisation(seeds):
    check([outcome(lambda seed=seed: damaged_hazard(seed)) for seed in seeds])


MANY, DIGITS = 100_000, "9" * 5000
CALLS = "".join(f".func f{i} {{ call f{i + 1}; call f{i + 1}; }}" for i in range(60))
POINTERS = "".join(f".global .u64 v{i} = v{i + 1};" for i in range(2000))
# The kernel's body, and what stands before the kernel.
HOSTILE = {
    "braces": ("{" * MANY + "mov.u32 %r0, %t;" + "}" * MANY, ""),
    "comments": ("/* " * MANY, ""),
    "strings": ('\\"' * MANY, ""),
    "brackets": ("add.u32 " + "[," * MANY + ";", ""),
    "modifiers": ("ld" + ".ca" * MANY + ".u32 %r0, [%d0];", ""),
    "negations": ("not.pred %p0, " + "!" * MANY + "%p0;", ""),
    "spaces": ("", ".func" + " " * MANY + "( {"),
    "long type": ("", ".global ." + "a" * MANY + "+;"),
    "long line number": (f".loc 1 {DIGITS} 1", f'.file {DIGITS} "x"'),
    "long count": (f".reg .b32 %x<{DIGITS}>;", ""),
    "many registers": (f".reg .b32 %x<{2**60}>; mov.u32 %x{2**59}, 1;", ""),
    "many axes": ("", ".global .b8 x" + "[999999999]" * MANY + ";"),
    "huge variable": ("mov.u64 %d0, x;", f".global .b8 x[{2**50}];"),
    "huge alignment": ("mov.u64 %d0, x;", f".global .align {2**50} .b8 x[1];"),
    "huge stack": (f".local .b8 x[{2**64}]; .local .b8 y[1]; mov.u32 %r0, y;", ""),
    "huge shared": (f".shared .b8 x[{2**64}]; mov.u32 %r0, x; mov.u32 %r0, smem;", ""),
    "chain of pointers": ("mov.u64 %d0, v0;", POINTERS + ".global .u64 v2000 = v0+-1;"),
    "doubling calls": ("call f0;", CALLS + ".func f60 { }"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_ptx(name):
    body, module = HOSTILE[name]
    ptx = kernel(body, 1, module=module)
    with cpu_limit(10), memory_limit(200), contextlib.suppress(SimError):
        run_ptx(ptx, grid=(1,), block=(32,), args=[words()])
