"""Each transformation of tile IR, held to the NumPy model on random kernels."""

import functools

import pytest

import tilec
from tests.random_kernels.check import define, difference, expected_memory, materialise
from tests.random_kernels.generate import family_of, generate
from tilec import frontend
from tilec.ir import interpreter, ops, serialise
from tilec.ir.passes import PASSES
from tilec.ir.passes.large_tiles import split_large_tiles
from tilec.ir.text import to_text
from tilec.ir.types import TileType
from tilec.ir.verify import verify
from tilec.runtime.arguments import read_arguments

CAMPAIGNS = [range(20), pytest.param(range(20, 1500), marks=pytest.mark.long)]


def tile_bytes(x):
    return x.type.size * x.dtype.itemsize if isinstance(x.type, TileType) else 0


def largest_tile(kernel):
    return max((tile_bytes(x) for op in kernel.body.walk() for x in op.results), default=0)


def split_finely(kernel, divisor):
    limit = max(largest_tile(kernel) // divisor, 32)
    after = split_large_tiles(kernel, limit)
    assert largest_tile(after) <= limit
    products = [op for op in after.body.walk() if op.kind is ops.mma]
    assert all(sum(map(tile_bytes, op.operands[:2])) <= limit * 3 / 4 for op in products)
    return after


def round_trip(kernel):
    loaded = serialise.loads(serialise.dumps(kernel))
    assert to_text(loaded, locations=True) == to_text(kernel, locations=True)
    return loaded


def check_steps(seed, steps, family=None):
    program = generate(family or family_of(seed), seed)
    function, expected = define(program, ct=tilec), expected_memory(program)
    kernel = frontend.build_ir(function, read_arguments(function, materialise(program)[0]).specs)
    for step in steps:
        verify(kernel := step(kernel))
        args, memory = materialise(program)
        interpreter.run(kernel, program.grid, args)
        problem = difference(memory, expected)
        assert problem is None, f"seed {seed}, after {step}: {problem}\n{program}"


@pytest.mark.parametrize("seeds", CAMPAIGNS)
def test_every_pass(seeds):
    for seed in seeds:
        check_steps(seed, [round_trip, *PASSES])


@pytest.mark.parametrize("seeds", CAMPAIGNS)
def test_large_tiles(seeds):
    for seed in seeds:
        check_steps(seed, [functools.partial(split_finely, divisor=2 + seed % 3)])


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 200), marks=pytest.mark.long)])
def test_large_tiles_at_the_real_limit(seeds):
    for seed in seeds:
        check_steps(seed, [split_large_tiles], "large")
