import zlib

import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

from tests.random_kernels import check
from tests.random_kernels.generate import FAMILIES, generate

# Each target and each opt_level once.
MAIN_TARGETS = [("sim:sm_50", 0), ("sim:sm_75", 1), ("sim:sm_80", 2), ("sim:sm_90", 3)]
OTHER_TARGETS = [("sim:sm_50", 3), ("sim:sm_75", 3), *(("sim:sm_80", n) for n in (0, 1, 3))]
OTHER_TARGETS += [("sim:sm_90", n) for n in range(3)]


def campaign(family, targets, count, assemble=False):
    # A smaller seed is no simpler a kernel, so `--shrink` does the shrinking.
    @settings(
        max_examples=count, derandomize=True, database=None, deadline=None, phases=[Phase.generate]
    )
    @given(st.integers(0, 2**20))
    def run(drawn):
        seed = drawn + zlib.crc32(repr(targets).encode())  # Each target gets its own kernels.
        note(f"python -m tests.random_kernels --family {family} --seeds {seed} --shrink")
        check.check(generate(family, seed), targets, assemble)

    run()


@pytest.mark.parametrize("count", [25, pytest.param(500, marks=pytest.mark.long)])
@pytest.mark.parametrize("family", FAMILIES)
def test_interpreter(family, count):
    campaign(family, [("interpreter", None)], count)


@pytest.mark.parametrize("target", MAIN_TARGETS, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_simulator(family, target):
    campaign(family, [target], {"mma": 12, "large": 1}.get(family, 4))


@pytest.mark.parametrize("target", MAIN_TARGETS, ids=str)
@pytest.mark.parametrize("family", ["mixed", "mma"])
def test_ptxas(family, target):
    """The first kernel of `test_simulator` again."""
    campaign(family, [target], 1, assemble=True)


@pytest.mark.long
@pytest.mark.parametrize("target", MAIN_TARGETS + OTHER_TARGETS, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_simulator_at_length(family, target):
    campaign(family, [target], {"mma": 200, "large": 10}.get(family, 60), assemble=True)


def test_a_seed_always_gives_the_same_kernel():
    first, second = (generate("mixed", 5) for _ in range(2))
    assert str(first) == str(second)
    assert [x.tobytes() for x in check.expected_memory(first)] == [
        x.tobytes() for x in check.expected_memory(second)
    ]


def test_a_wrong_value_is_found_and_its_kernel_shrunk(monkeypatch):
    program = next(p for s in range(99) if "ct.cumsum" in (p := generate("reductions", s)).source)
    monkeypatch.setattr(check.model, "cumsum", lambda x, axis, reverse: x * 0)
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
