import zlib

import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

from tests.random_kernels import check
from tests.random_kernels.campaign import SEEDS, UNEVEN_SEEDS, case, is_uneven
from tests.random_kernels.generate import FAMILIES, generate

# Each target and each opt_level once.
MAIN_TARGETS = [("sim:sm_50", 0), ("sim:sm_75", 1), ("sim:sm_80", 2), ("sim:sm_90", 3)]


def check_family(family, targets, count, uneven=False):
    # A smaller seed is no simpler a kernel, so `--shrink` does the shrinking.
    @settings(
        max_examples=count, derandomize=True, database=None, deadline=None, phases=[Phase.generate]
    )
    @given(st.integers(0, 2**20))
    def run(drawn):
        seed = drawn + zlib.crc32(repr(targets).encode())  # Each target gets its own kernels.
        options = f"--family {family} --seeds {seed}{' --uneven' if uneven else ''}"
        note(f"python -m tests.random_kernels {options} --shrink")
        check.check(generate(family, seed, uneven), targets)

    run()


@pytest.mark.parametrize("count", [25, pytest.param(500, marks=pytest.mark.long)])
@pytest.mark.parametrize("family", FAMILIES)
def test_interpreter(family, count):
    check_family(family, [("interpreter", None)], count)
    check_family(family, [("interpreter", None)], count // 4, uneven=True)


@pytest.mark.parametrize("target", MAIN_TARGETS, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_simulator(family, target):
    products = 2 if target[1] == 0 else 4  # Without tensor cores they are slow to simulate.
    check_family(family, [target], {"mma": products, "large": 1}.get(family, 3))


@pytest.mark.long
@pytest.mark.parametrize("target", MAIN_TARGETS, ids=str)
def test_more_products_on_the_simulator(target):
    check_family("mma", [target], 12)


QUICK = [range(first, first + 5) for first in range(1, 21, 5)]
QUICK += [UNEVEN_SEEDS[:4], UNEVEN_SEEDS[4:8]]
LONG = [pytest.param(range(n, n + 25), marks=pytest.mark.long) for n in SEEDS[::25]]


@pytest.mark.parametrize("seeds", QUICK + LONG, ids=str)
def test_campaign(seeds):
    """To see one case alone: `python -m tests.random_kernels --spread --assemble --seeds N`."""
    cases = {seed: case(seed) for seed in seeds}
    found = [
        f"seed {seed}, {failure}"
        for seed, (family, target) in cases.items()
        for failure in check.failures(
            generate(family, seed, is_uneven(seed)), [("interpreter", None), target], assemble=True
        )
    ]
    assert not found, "\n".join(found)


def test_a_seed_always_gives_the_same_kernel():
    first, second = (generate("mixed", 5) for _ in range(2))
    assert str(first) == str(second)
    assert [x.tobytes() for x in check.expected_memory(first)] == [
        x.tobytes() for x in check.expected_memory(second)
    ]


def test_a_wrong_value_is_found_and_its_kernel_shrunk(monkeypatch):
    programs = (generate("reductions", seed) for seed in range(99))
    program = next(p for p in programs if "ct.cumsum" in p.source and p.source.count("store") > 2)
    assert not check.failures(program, [("interpreter", None)])
    right = check.model.cumsum
    monkeypatch.setattr(check.model, "cumsum", lambda x, *args, **more: right(x, *args, **more) + 1)
    (failure,) = check.failures(program, [("interpreter", None)])
    assert "wrong" in failure.message
    smaller = check.shrink(program, failure)
    assert "ct.cumsum" in smaller.source and len(smaller.source) < len(program.source)


def test_a_changed_guard_is_found():
    program = generate("elementwise", 0)
    _, memory = check.materialise(program)
    expected = [storage.copy() for _, storage in memory]
    memory[0][1][0] = 2
    assert "guard" in check.difference(memory, expected)
