"""Trips and traffic, against counts by hand, by the interpreter and by a simulated cache."""

import math
from collections import OrderedDict

import numpy as np
import pytest

import tilec as ct
from tests.random_kernels.check import define, materialise
from tests.random_kernels.generate import generate
from tests.workloads import attention, grouped_tile
from tilec.ir import ops
from tilec.runtime.estimates import problem_of
from tilec.runtime.refs import Ref


def arrays(*shapes, dtype=ct.float16):
    return [Ref.dense(number, dtype, shape) for number, shape in enumerate(shapes)]


def test_causal_attention_has_uneven_blocks():
    found = problem_of(attention, (128, 16), (*arrays(*[(16, 16384, 128)] * 4), 0.1, 128, 128, 128))
    assert found.total("flops") == pytest.approx(129 / 2 * 4 * 128**3)
    assert found.lengths[127] / found.lengths[63] == pytest.approx(2, rel=0.02)
    assert found.trace.least_bytes() == pytest.approx(4 * 16 * 16384 * 128 * 2, rel=0.02)


@ct.kernel
def segments(x, bounds, out):
    first, end = ct.load(bounds, ct.bid(0), ()).item(), ct.load(bounds, ct.bid(0) + 1, ()).item()
    mine, total = x.slice(0, first, end), ct.zeros((16, 64), ct.float32)
    at = 0
    while at * 16 < mine.shape[0]:
        total += ct.load(mine, (at, 0), (16, 64))
        at += 1
    ct.store(out, (ct.bid(0), 0), total)


def test_values_that_steer_are_read_if_they_can_be():
    x, table, out = arrays((1000, 64), (4,), (48, 64), dtype=ct.float32)
    found = problem_of(segments, (3,), (x, np.array([0, 40, 40, 1000], np.int32), out))
    (loop,) = found.body.inner
    assert (3 * loop.trips, 3 * loop.read) == pytest.approx((3 + 0 + 60, 1000 * 64 * 4))
    assert not found.guessed
    assert problem_of(segments, (3,), (x, Ref.dense(1, ct.int32, table.shape), out)).guessed


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_loop_across_the_whole_of_its_type(dtype):
    @ct.kernel
    def sweep(bounds, out):
        first, end, step = bounds[0], bounds[1], bounds[2]
        for i in range(ct.load(first, 0, ()), ct.load(end, 0, ()), ct.load(step, 0, ())):
            ct.store(out, 0, i)

    limits = np.iinfo(dtype)
    bounds = limits.min, limits.max, limits.max // 5
    args = tuple(np.array([x], dtype) for x in bounds), np.zeros(1, dtype)
    assert problem_of(sweep, (1,), args).body.inner[0].trips == len(range(*bounds))


@pytest.mark.parametrize(("step", "bytes_each"), [(1, 4), (2, 8), (8, 32), (100, 32)])
def test_a_strided_access_moves_whole_sectors(step, bytes_each):
    @ct.kernel
    def spread(x, y, out, step):
        at = ct.bid(0) * 256 + ct.arange(256, dtype=ct.int32)
        ct.store(out, ct.bid(0), ct.gather(x, at * step) + ct.load(y, ct.bid(0), 256))

    x, y, out = arrays((2**24 * step,), (2**24 * step,), (2**24,), dtype=ct.float32)
    found = problem_of(spread, (2**16,), (x, y[::step], out, step))
    assert found.total("read") == pytest.approx(2 * 256 * bytes_each, rel=0.01)


@ct.kernel
def product(a, b, out, GROUPED: ct.Constant[bool]):
    i, j = grouped_tile(ct.bid(0), 32, 32) if GROUPED else (ct.bid(0) // 32, ct.bid(0) % 32)
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(16):
        acc = ct.mma(ct.load(a, (i, k), (64, 64)), ct.load(b, (k, j), (64, 64)), acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


@pytest.mark.parametrize("tiles_held", [64, 400, 4000])
@pytest.mark.parametrize("grouped", [False, True])
def test_misses_agree_with_a_cache_that_keeps_what_was_used_last(grouped, tiles_held):
    cache, misses = OrderedDict(), 0
    for wave in range(0, 1024, 64):
        blocks = range(wave, wave + 64)
        places = [grouped_tile(n, 32, 32) if grouped else divmod(n, 32) for n in blocks]
        loads = (x for k in range(16) for i, j in places for x in (("a", i, k), ("b", k, j)))
        for tile in [*loads, *places]:
            misses += cache.pop(tile, None) is None
            cache[tile] = True
            if len(cache) > tiles_held:
                cache.popitem(last=False)
    args = *arrays((2048, 1024), (1024, 2048), (2048, 2048)), grouped
    found = problem_of(product, (1024,), args).dram_bytes(64, 8192 * tiles_held)
    assert found == pytest.approx(8192 * misses, rel=0.1)


@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param(range(6, 300), marks=pytest.mark.long)], ids=str
)
def test_the_flops_of_random_kernels_are_the_interpreters(seeds, monkeypatch):
    flops, multiply, exact = [], ops.mma.evaluate, 0

    def counting(op, a, b, acc, *scales):
        flops.append(2 * acc.size * a.shape[-1])
        return multiply(op, a, b, acc, *scales)

    monkeypatch.setattr(ops.mma, "evaluate", counting)
    for seed in seeds:
        program = generate("mma", seed)
        kernel, (args, _) = define(program, ct=ct), materialise(program)
        found = problem_of(kernel, program.grid, args)
        flops.clear()
        with ct.device("interpreter"):
            ct.launch(None, program.grid, kernel, args)
        exact += math.isclose(found.total("flops") * found.blocks, sum(flops))
    # The rest branch on sums, or have products that the optimiser finds unused.
    assert exact >= 0.8 * len(seeds)
