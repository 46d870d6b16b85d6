"""Sizes are run-time values: their algebra against Python's integers, and the plans they save."""

import operator
import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import tilec
from tilec.graph.backend.partition import partition
from tilec.graph.backend.segment import BackendOptions
from tilec.graph.model import sizes
from tilec.runtime import variants


def test_sizes_keep_their_values_bounds_and_comparisons():
    rng = random.Random(0)
    arithmetic = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, max]
    served = 0
    for _ in range(150):
        owner, points = sizes.Sizes(), [(35, 48), *((rng.randint(2, 128), 32) for _ in range(6))]
        symbols = owner.symbol(35), owner.symbol(48, multiple=16)
        pool = [(x, [point[i] for point in points]) for i, x in enumerate(symbols)]
        for _ in range(6):
            k = rng.choice([-3, 1, 2, 16, 64])
            (x, a), (y, b) = rng.choices([*pool, (k, [k] * len(points))], k=2)
            function = rng.choice([*arithmetic, lambda x, y: int(x <= y)])
            if 0 not in b:
                pool.append((function(x, y), list(map(function, a, b))))
        for i, point in enumerate(points):
            if owner.holds()(*point):
                served += 1
                for x, values in pool:
                    low, high = sizes.bounds(x)
                    assert low <= owner.values([x])(*point)[0] == values[i] <= high, x
    assert served > 600


def test_slices_are_python_s():
    ends = [None, -9, -2, 0, 3, 9]
    for part in (slice(a, b, step) for a in ends for b in ends for step in (1, 2, -1, -3)):
        start, step, length = sizes.sliced(7, part)
        assert [start + i * step for i in range(length)] == list(range(7)[part])


def decode(q, keys, new, position):
    keys = torch.cat([keys, new], 2)
    mixed = F.scaled_dot_product_attention(q, keys, keys) + position
    return keys, mixed, (keys[0, 0] @ q[0, 0, 0]).softmax(0) @ keys[0, 1]


@pytest.mark.long
def test_a_new_length_needs_no_new_plan_and_no_new_code(compile_strictly, monkeypatch):
    compiled, generated, counts = compile_strictly(decode), [], []
    program = variants.Variant._find_or_generate
    monkeypatch.setattr(
        variants.Variant, "_find_or_generate", lambda *xs: generated.append(1) or program(*xs)
    )
    for length in (20, 21, 31, 32, 63, 64, 100):
        args = *(torch.randn(1, 2, n, 16) for n in (1, length, 1)), length
        with tilec.device("sim:sm_80"):
            torch.testing.assert_close(compiled(*args), decode(*args))
        counts.append((len(compile_strictly.plans), len(generated)))
    assert counts[1][0] == 2 and set(counts[1:]) == {counts[1]}


def test_a_cache_position_needs_no_new_plan(compile_strictly):
    def write(cache, row, position):
        cache[:, position : position + 1] = row
        return cache.index_copy(1, torch.arange(position, position + 1), -row)

    compiled, (cache, twin) = compile_strictly(write), torch.zeros(2, 2, 16, 4).clone().unbind()
    for position in range(2, 14):
        row = torch.randn(2, 1, 4)
        found, wanted = compiled(cache, row, position), write(twin, row, position)
        torch.testing.assert_close((found, cache), (wanted, twin))
    assert len(compile_strictly.plans) == 2


@pytest.mark.long
@pytest.mark.parametrize(("lengths", "plans"), [((32, 48, 128), 1), ((32, 33, 48, 2000, 3001), 3)])
def test_plans_go_by_classes_of_size_and_alignment(compile_strictly, lengths, plans):
    compiled = compile_strictly(lambda x: x.softmax(0), dynamic=True)
    for length in lengths:
        x = torch.randn(length)
        torch.testing.assert_close(compiled(x), x.softmax(0))
    assert len(compile_strictly.plans) == plans
    assert "extent_divisors=(16,)" in compile_strictly.plans[0].kernels[0].compiled.ir


@pytest.mark.long
def test_a_plan_that_ignores_the_stride_of_a_unit_axis_serves_no_longer_one():
    def function(x, at):
        return torch.special.i0(x[1:])[at] + x[0]

    at = torch.tensor([-1])
    module = make_fx(function, tracing_mode="symbolic")(torch.randn(5, 6), at)
    with pytest.warns(UserWarning, match="i0"):
        run = partition(module, BackendOptions())
    for rows in (2, 5):
        with tilec.device("interpreter"):
            torch.testing.assert_close(run(x := torch.randn(rows, 6), at), function(x, at))


@pytest.mark.long
def test_a_size_may_leave_a_slice_empty(compile_strictly):
    def function(x):
        rest = x[: len(x) - 3]
        places = torch.searchsorted(rest[:, 0].sort().values, x[:, 0].contiguous())
        return rest.sum(0), rest.T @ rest, places, torch.cat([rest, x])

    compiled = compile_strictly(function, dynamic=True)
    for rows in (5, 3, 4, 6):
        torch.testing.assert_close(compiled(x := torch.randn(rows, 2)), function(x))


@pytest.mark.long
def test_a_larger_size_may_take_offsets_past_32_bits(compile_strictly):
    memory = torch.empty(2**32 + 2**27, dtype=torch.uint8)  # Only a few pages are ever touched.
    compiled = compile_strictly(lambda x: x.flip(0) + x, dynamic=True)
    for rows in (9, 65):
        x = memory.as_strided((rows, 3), (2**26, 1)).random_(100)
        with tilec.device("sim:sm_80"):
            assert torch.equal(compiled(x), x.flip(0) + x)


@pytest.mark.long
def test_positions_past_32_bits(compile_strictly):
    def function(x, at):
        long_axis = x[:, None].expand(3, 2**30).flatten()
        return long_axis[at], torch.searchsorted(long_axis, x, right=True)

    with tilec.device("interpreter"):
        args = torch.tensor([1, 2, 3], dtype=torch.int8), torch.tensor([-1, 0], dtype=torch.int32)
        chosen, places = compile_strictly(function)(*args)
    assert chosen.tolist() == [3, 1] and places.tolist() == [2**30, 2**31, 3 * 2**30]
