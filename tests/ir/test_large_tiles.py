"""What the random kernels seldom or never reach."""

import functools

import numpy as np
import pytest

from tests.ir.helpers import count, load, outputs, store, trace, transformed
from tilec.ir import build, dtypes, ops
from tilec.ir.build import full
from tilec.ir.core import build_block
from tilec.ir.passes.large_tiles import split_large_tiles
from tilec.ir.types import TileType

i32, f16, f32 = np.int32, np.float16, np.float32
finely = functools.partial(split_large_tiles, limit_bytes=128)


def test_a_kernel_of_small_tiles_is_left_alone():
    kernel = trace(lambda x: store(x, (0,), load(x, (1,), (32768,))), np.zeros(4, f32))
    assert split_large_tiles(kernel) is kernel


def test_the_largest_tile_needs_few_ops_and_here_no_scratch():
    def body(x, out):
        shape = (4096, 4096)
        store(out, (0, 0), load(x, (0, 0), shape) * 2 + build.positions(shape, 0))

    x = np.arange(5000 * 70, dtype=i32).reshape(5000, 70)
    after = transformed(split_large_tiles, body, x, np.zeros_like(x))
    assert count(after, ops.scratch) == 0 and len(list(after.body.walk())) < 50


def test_a_long_kernel_reuses_its_scratch():
    def body(x):
        tile = load(x, (0,), (256,))
        for i in range(20):
            tile = tile * tile + i
        store(x, (0,), tile)

    assert count(transformed(finely, body, np.arange(256, dtype=i32)), ops.scratch) == 2


def test_an_array_is_read_whole_before_it_is_written():
    def body(x):
        store(x, (0, 0), ops.permute(load(x, (0, 0), (16, 16)), axes=(1, 0)))

    transformed(finely, body, np.arange(15 * 16, dtype=i32).reshape(15, 16))


@pytest.mark.parametrize("step", [1, 3, 24, 64, 96])
@pytest.mark.parametrize("index", [-(2**31), -40, -1, 0, 1, 2**26, 2**31 - 1])
def test_windows_with_any_step_and_far_indices(step, index):
    def body(x, out, at):
        tile = ops.load(x, at, shape=(64,), steps=(step,), padding=-1)
        store(out, (0,), tile)
        ops.store.emit(x, tile + 1, at, steps=(step,))

    transformed(finely, body, np.arange(150, dtype=i32), np.zeros(64, i32), index)


@pytest.mark.parametrize("index", [-1, 1, 2])
def test_an_extract_out_of_range_gives_zeros(index):
    def body(x, out, at):
        store(out, (0,), ops.extract(load(x, (0,), (128,)), at, shape=(64,)))

    transformed(finely, body, np.arange(128, dtype=i32), np.ones(64, i32), index)


def test_carried_tiles_that_trade_places():
    def body(x, n):
        def trip(i, a, b):
            return [ops.permute(b, axes=(1, 0)), a + b]

        start = [load(x, (i, 0), (8, 8)) for i in range(2)]
        for i, tile in enumerate(build.loop(full(0), n, start, trip)):
            store(x, (i, 0), tile)

    transformed(finely, body, np.arange(128, dtype=i32).reshape(16, 8), 3)


def test_a_reverse_scan_of_two_tiles_keeps_its_order():
    def body(x, n):
        def compose(a, b, c, d):  # Two maps t -> a * t + b, in turn.
            return [a * c, b * c + d + n * 0]

        combiner = build_block([TileType(dtypes.int32)] * 4, compose)
        tiles = [load(x, (i, 0), (2, 64)) for i in range(2)]
        for i, tile in enumerate(
            ops.scan.emit(*tiles, blocks=[combiner], axis=1, reverse=True).results
        ):
            store(x, (i, 0), tile)

    transformed(finely, body, np.arange(1, 513, 2, dtype=i32).reshape(4, 64), 1)


def test_deep_operands_are_cut_while_the_accumulator_stays_in_registers():
    def body(a, b, out):
        left, right = load(a, (0, 0), (128, 256)), load(b, (0, 0), (256, 128))
        store(out, (0, 0), ops.mma(left, right, full(1, dtypes.float32, (128, 128))))

    a, b = np.random.default_rng(0).integers(-3, 4, (2, 250, 250)).astype(f16)
    after = transformed(split_large_tiles, body, a, b, np.zeros((128, 128), f32))
    (product,) = (op for op in after.body.walk() if op.kind is ops.mma)
    assert product.operands[0].shape == (128, 32) and count(after, ops.scratch) == 0


def test_printing(capsys):
    def body():
        tile = build.reshape(ops.iota(size=64), (2, 32))
        ops.print_.emit(tile, full(7), texts=("<", " ", ">\n"), formats=("%d", "%3d"))

    kernel = trace(body)
    outputs(kernel, ())
    whole = capsys.readouterr().out
    outputs(finely(kernel), ())
    assert capsys.readouterr().out == whole


def test_a_load_is_not_put_off_until_after_a_release():
    """From then on, another grid may overwrite the array."""

    def body(x, flag, out):
        tile = load(x, (0,), (64,))
        ops.store.emit(flag, full(1, shape=(1,)), full(0), steps=(1,), order="release", scope="sys")
        store(out, (0,), tile)

    after = transformed(finely, body, np.arange(64, dtype=i32), np.zeros(1, i32), np.zeros(64, i32))
    x, flag, _ = after.body.args
    order = [op.operands[0] for op in after.body.walk() if op.kind in (ops.load, ops.store)]
    assert order.index(x) < order.index(flag)


def test_a_part_outside_a_tile_of_scales_has_cleared_bits():
    def body(x):
        scales = ops.bitcast(load(x, (0,), (512,)), dtype=dtypes.float8_e8m0fnu)
        outside = ops.extract(scales, ops.bid(axis=0) + 2, shape=(256,))
        store(x, (0,), ops.bitcast(outside, dtype=dtypes.uint8))

    transformed(finely, body, np.full(512, 7, np.uint8))
