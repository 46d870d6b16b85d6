"""Other compilers' PTX gives NumPy's results, and fails once a synchronisation is deleted."""

import re

import pytest

from tests.peers import NO_TRITON, has_triton
from tests.sim import kernels
from tests.sim.drops import try_drops
from tests.sim.reference import stored_cases
from tilec.runtime import ptxas
from tilec.sim import SimError

# Triton takes a second for each case, so only these of Blackwell's are among the quick tests.
QUICK, LONG = {"tmem_shapes", "tc_nvfp4_pair", "stealing_cluster"}, set()
BUILDERS = dict.fromkeys(stored_cases.CASES, stored_cases.build)
if has_triton():
    from tests.sim.reference import blackwell_cases, triton_cases

    BUILDERS |= dict.fromkeys(triton_cases.CASES, triton_cases.build)
    BUILDERS |= dict.fromkeys(blackwell_cases.CASES, blackwell_cases.build)
    LONG = blackwell_cases.CASES.keys() - QUICK


def build(name):
    if name not in BUILDERS:
        pytest.skip(NO_TRITON)
    return BUILDERS[name](name)


def marked(names):
    return [pytest.param(x, marks=[pytest.mark.long] if x in LONG else []) for x in names]


@pytest.mark.parametrize("name", marked(BUILDERS | {"add": None}))
def test_case_matches_numpy(name):
    case = build(name)
    case.run(check=name != "wgmma_f16_accumulator")
    assert case.error() <= case.tolerance


def test_triton_unpacks_f16_accumulators_before_its_wait():
    """ptxas finds the same hazard in this PTX, and injects a wait with the note C7517."""
    with pytest.raises(SimError, match="uses an accumulator"):
        build("wgmma_f16_accumulator").run()


@pytest.mark.parametrize("options", [{"seed": 1}, {"seed": 2}, {"check": False}], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        *stored_cases.CASES,
        "cumsum",
        "atomics",
        "mma_f16",
        "specialised_ring",
        "attention_sm90",
        *marked(sorted(LONG)),
    ],
)
def test_result_does_not_depend_on_schedule_or_checks(name, options):
    case = build(name)
    case.run(**options)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize(
    ("pattern", "replacement", "block"),
    [
        (r"fence\.proxy\.tensormap[^;]*;", "", 0),
        (r"(?<=generic\.acquire\.)sys", "gpu", 0),
        (r"(?=fence\.proxy\.tensormap)", ".reg .pred %q; setp.ne.u32 %q, %ctaid.x, 2; @%q ", 2),
    ],
    ids=["no fence", "too narrow a scope", "only in other blocks"],
)
def test_a_map_in_global_memory_must_be_acquired(pattern, replacement, block):
    case = build("nvcc_map_in_memory")
    case.ptx = re.sub(pattern, replacement, case.ptx)
    with pytest.raises(SimError, match=f"block {block} uses a tensor map .* not acquired"):
        case.run()


def copy_kernel(last_operand):
    return f"""
    mov.pred %p0, 0; mov.pred %p1, 1;
    cp.async.ca.shared.global [%mine], [%at0], 4, {last_operand};
    cp.async.wait_all; ld.shared.u32 %r0, [%mine]; st.global.u32 [%at1], %r0;"""


def test_ptxas_and_the_simulator_read_ignore_src_alike():
    """Triton and CuTe do not emit it, but ptxas shows which source size each value means."""

    def machine_code(operand):
        ptx = kernels.kernel(copy_kernel(operand), 2)
        return ptxas.assemble(ptx, "sm_90a", flags=()).cubin

    def copied(operand):
        out = kernels.words() + 1
        kernels.run(copy_kernel(operand), kernels.words() + 7, out)
        return set(out.tolist())

    assert machine_code("%p1") == machine_code(0) != machine_code(4) == machine_code("%p0")
    assert copied("%p1") == copied(0) == {0} and copied("%p0") == copied(4) == {7}


@pytest.mark.parametrize(
    ("name", "redundant"),
    [
        ("nvcc_gathered_ring", []),
        ("softmax", []),
        ("cluster_nvcc", []),
        # The fences come before any access to tensor memory, and the warp only reconverges.
        (
            "tc_fenced",
            [
                "tcgen05.fence::before_thread_sync",
                "tcgen05.fence::after_thread_sync",
                "bar.warp.sync",
            ],
        ),
        # The first group then merges with the second, and one wait covers both.
        ("wgmma_kmajor_64", ["cp.async.commit_group"]),
    ],
)
def test_deleting_a_synchronisation_fails_the_run(name, redundant):
    case = build(name)
    caught, missed = try_drops(case.ptx, [case.launch])
    assert caught and [drop.name for drop in missed] == redundant
