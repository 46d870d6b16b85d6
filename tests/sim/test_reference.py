"""Other compilers' PTX gives NumPy's results, and fails once a synchronisation is deleted."""

import importlib.util
import re

import pytest

from tests.sim.reference import stored_cases
from tilec.sim import SimError

BUILDERS = dict.fromkeys(stored_cases.CASES, stored_cases.build)
if importlib.util.find_spec("triton"):
    from tests.sim.reference import triton_cases

    BUILDERS |= dict.fromkeys(triton_cases.CASES, triton_cases.build)


def build(name):
    if name not in BUILDERS:
        pytest.skip("triton is not installed; it conflicts with torch's CUDA build")
    return BUILDERS[name](name)


@pytest.mark.parametrize("name", list(BUILDERS | {"add": None}))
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
    [*stored_cases.CASES, "cumsum", "atomics", "mma_f16", "specialised_ring", "attention_sm90"],
)
def test_result_does_not_depend_on_schedule_or_checks(name, options):
    case = build(name)
    case.run(**options)
    assert case.error() <= case.tolerance


SYNCHRONISATION = re.compile(
    r"\b(bar\.sync|barrier\.sync|fence\.proxy|wgmma\.(fence|commit|wait)|mbarrier\.arrive"
    r"|cp\.async(\.bulk)?\.(commit|wait)|cp\.async\.mbarrier|mbarrier\.try_wait)[^;]*;"
)


def without(ptx, match):
    """Delete one instruction. A deleted `try_wait` reports success at once."""
    filler = f"mov.pred {match[0].split()[1]} 1;" if "try_wait" in match[0] else "nanosleep.u32 0;"
    return ptx[: match.start()] + filler + ptx[match.end() :]


def survivors(name):
    ptx, missed = build(name).ptx, []
    for match in SYNCHRONISATION.finditer(ptx):
        case = build(name)
        case.ptx = without(ptx, match)
        try:
            case.run()
        except SimError:
            continue
        missed.append(" ".join(match[0].split()))
    return missed


@pytest.mark.parametrize(
    ("name", "redundant"),
    [
        ("nvcc_gathered_ring", []),
        ("softmax", []),
        # The first group then merges with the second, and one wait covers both.
        ("wgmma_kmajor_64", ["cp.async.commit_group;"]),
    ],
)
def test_deleting_a_synchronisation_fails_the_run(name, redundant):
    assert survivors(name) == redundant
