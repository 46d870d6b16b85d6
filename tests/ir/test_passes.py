import dataclasses
import itertools

import numpy as np
import pytest

from tests.ir.helpers import count, load, store, trace, transformed
from tilec.ir import build, dtypes, ops
from tilec.ir.build import full
from tilec.ir.core import Param, build_block
from tilec.ir.passes import PASSES, optimise
from tilec.ir.text import to_text

i32, f32 = np.int32, np.float32
FLOATS = [0.0, -0.0, 1.0, -1.0, float("inf"), float("nan"), 2.0**-140, 3.5]
BINARY = {
    dtypes.float32: "add sub mul div mod minimum maximum lt le eq ne",
    dtypes.int8: "add sub mul floordiv cdiv mod and_ or_ xor minimum maximum lt le eq ne",
    dtypes.uint32: "add sub mul floordiv mod and_ or_ xor shl shr lt le",
    dtypes.bool_: "and_ or_ xor lt le eq ne",
}
VALUES = {
    dtypes.float32: FLOATS,
    dtypes.int8: [0, 1, -1, 2, -128, 127, 7, -7],
    dtypes.uint32: [0, 1, 2**32 - 1, 2, 31, 7, 2**31, 3],
    dtypes.bool_: [False, True] * 4,
}


@pytest.mark.parametrize(
    ("dtype", "name"), [(dtype, name) for dtype in BINARY for name in BINARY[dtype].split()]
)
def test_identities_and_constants_change_no_bit(dtype, name):
    kind, values = getattr(ops, name), VALUES[dtype]
    options = [{}, {"ftz": True}, {"rounding": "rm"}] if "rounding" in kind.defaults else [{}]

    def body(x, out):
        tiles = [load(x, (0,), (8,)), *(full(v, dtype, (8,)) for v in values)]
        for row, (a, b, attrs) in enumerate(itertools.product(tiles, tiles, options)):
            store(out, (row,), build.cast(kind(a, b, **attrs), dtype))

    x = np.array(values, dtype.numpy)
    after = transformed(optimise, body, x, np.zeros(8 * 81 * 3, dtype.numpy))
    assert count(after, kind) <= 17 * len(options)


def test_scalar_work_is_done_once():
    def body(out, n):
        rows = build.positions((4, 8), 0) + build.broadcast(n, (4, 8)) * 4
        store(out, (0, 0), ops.permute(rows * 2, axes=(1, 0)))

    after = transformed(optimise, body, np.zeros((8, 4), i32), 3)
    sizes = [op.result.type.size for op in after.body.walk() if op.kind.elementwise]
    assert sizes == [1, 4, 4] and count(after, ops.permute) == 0


def test_shape_ops_merge():
    def body(x, out):
        tile = ops.permute(
            ops.permute(load(x, (0, 0, 0), (2, 4, 8)), axes=(1, 2, 0)), axes=(0, 2, 1)
        )
        store(out, (0,), ops.reshape(ops.reshape(tile, shape=(8, 8)), shape=(64,)))

    after = transformed(optimise, body, np.arange(64).reshape(2, 4, 8), np.zeros(64, int))
    assert count(after, ops.permute) == count(after, ops.reshape) == 1


def test_facts_fix_extents_and_branches():
    def body(x):
        view = ops.slice_(x, full(0), full(1), axis=0)
        wide = ops.extent(view, axis=1) > 4
        build.branch(wide, lambda: store(x, (0, 0), full(1, shape=(1, 1))) or ())

    def with_facts(kernel):
        facts = dataclasses.replace(kernel.params[0].facts, extents=(None, 8))
        return optimise(dataclasses.replace(kernel, params=[Param("x", facts)]))

    after = transformed(with_facts, body, np.zeros((2, 8), i32))
    assert count(after, ops.if_) == count(after, ops.extent) == 0


def loops(x, out, n):
    def outer(i, total, unused, steady):
        def inner(j, partial):
            invariant = build.broadcast(n * n + i * steady, (4,))
            return [partial + load(x, (j,), (4,)) * invariant]

        (total,) = build.loop(full(0), n, [total], inner)
        sides = (lambda: [total + 1, unused * 3], lambda: [total, unused])
        return [*build.branch(i < 1, *sides), steady]

    start = [full(0, shape=(4,)), load(x, (1,), (4,)), full(5)]
    total, _, _ = build.loop(full(0), n, start, outer)
    types = [n.type] * 2
    test, step = (lambda i, k: [i < n]), (lambda i, k: [i + 2, k * k])
    blocks = [build_block(types, test), build_block(types, step)]
    last, _ = ops.while_.emit(full(0), n, blocks=blocks).results
    store(out, (0,), total + build.broadcast(last, (4,)))


@pytest.mark.parametrize("n", [0, 1, 3])
@pytest.mark.parametrize("step", PASSES)
def test_each_pass_keeps_results_and_its_input(step, n):
    def checked(kernel):
        text, after = to_text(kernel), step(kernel)
        assert to_text(kernel) == text
        return after

    transformed(checked, loops, np.arange(16, dtype=i32), np.zeros(4, i32), n)


def test_dead_values_go_and_invariants_rise():
    after = transformed(optimise, loops, np.arange(16, dtype=i32), np.zeros(4, i32), 3)
    assert all(len(op.results) == 1 for op in after.body.walk() if op.blocks)
    outer = next(op for op in after.body.ops if op.kind is ops.for_).blocks[0]
    inner = next(op for op in outer.ops if op.kind is ops.for_).blocks[0]
    assert [op.kind for op in inner.ops] == [ops.load, ops.mul, ops.add]
    assert sum(op.kind is ops.mul for op in after.body.ops) == 1


def test_effects_stay_and_do_not_merge():
    def body(x):
        before = load(x, (0,), (4,))
        store(x, (0,), before + 1)
        store(x, (1,), load(x, (0,), (4,)) + before)
        load(x, (0,), (4,))
        load(x, (0,), (4,), order="acquire", scope="device")

    assert count(transformed(optimise, body, np.arange(8, dtype=i32)), ops.load) == 3


def test_what_may_fault_stays_in_its_loop():
    def body(x, n):
        def trip(i):
            view = ops.slice_(x, full(0), ops.assume(n + 99, divisor=16), axis=0)
            store(view, (0,), full(1, shape=(4,)))
            return []

        build.loop(full(0), n, [], trip)

    transformed(optimise, body, np.zeros(4, i32), 0)


def test_equal_reductions_merge():
    def body(x):
        tile = load(x, (0,), (4,))
        for i, combine in enumerate([ops.add, ops.add, ops.maximum]):
            store(x, (i,), build.reduce(tile, 0, combine))

    assert count(transformed(optimise, body, np.arange(4, dtype=i32)), ops.reduce) == 2


def test_a_long_chain_needs_no_recursion():
    def body(x):
        tile = load(x, (0,), (4,))
        for i in range(3000):
            tile = tile * 3 + i
        store(x, (0,), tile)

    assert count(optimise(trace(body, np.zeros(4, i32))), ops.mul) == 3000
