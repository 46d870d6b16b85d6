"""Gradients through overwrites, repeated writes, views, and values that are read back."""

import numpy as np
import pytest

import tilec as ct
from tests.autodiff.harness import Problem, check, normal
from tilec.autodiff import TileGradientError
from tilec.ir import ops

DEVICES = pytest.mark.parametrize("device", ["interpreter", "sim:sm_90"])


@ct.kernel
def overwrite(x, out):
    i = ct.bid(0)
    ct.store(out, i, ct.exp(ct.load(x, i, 8)))
    ct.store(out, 2 * i, ct.sin(ct.load(x, 0, 4)))


@ct.kernel
def every_block_writes_the_same(x, out):
    ct.store(out, 0, ct.load(x, 0, 8) ** 2)


@ct.kernel
def in_place(x, w):
    for j in range(ct.num_tiles(x, 1, (1, 4))):
        ct.store(x, (ct.bid(0), j), ct.load(x, (ct.bid(0), j), (1, 4)) ** 2 * ct.load(w, j, 4))


@ct.kernel
def in_place_by_elements(x, w):
    for start in range(0, x.shape[1], 4):
        j = start + ct.arange(4, dtype=ct.int32)
        ct.scatter(x, (ct.bid(0), j), ct.gather(x, (ct.bid(0), j)) ** 2 * ct.gather(w, j))


@ct.kernel
def in_place_persistent(x, w):
    columns = ct.num_tiles(x, 1, (1, 4))
    for tile in range(ct.bid(0), x.shape[0] * columns, ct.num_blocks(0)):
        at = tile // columns, tile % columns
        ct.store(x, at, ct.load(x, at, (1, 4)) ** 2 * ct.load(w, at[1], 4))


@ct.kernel
def accumulate_in_memory(x, out):
    for j in range(x.shape[1]):
        ct.store(
            out, ct.bid(0), ct.sin(ct.load(out, ct.bid(0), 1)) * ct.load(x, (ct.bid(0), j), ())
        )


@ct.kernel
def recurrence_in_memory(x, w):
    for t in range(1, x.shape[1]):
        before = ct.load(x, (ct.bid(0), t - 1), ())
        ct.store(x, (ct.bid(0), t), ct.tanh(before * ct.load(w, t, ()) + 1))


@ct.kernel
def histogram(x, out):
    i = ct.bid(0) * 8 + ct.arange(8, dtype=ct.int32)
    ct.atomic_add(out, i % 3, ct.gather(x, i // 2) ** 2)
    ct.atomic_add(out, 4, ct.sum(ct.gather(x, i)))


@ct.kernel
def raw_memory(x, out):
    i = ct.arange(8, dtype=ct.int32)
    values = x.get_raw_memory().load_offset(ct.bid(0) * x.strides[0] + i, mask=i < x.shape[1])
    ct.store(out, ct.bid(0), ct.sum(values * values))


@ct.kernel
def overlapping_windows(x, out):
    window = x.tiled_view(4, traversal_steps=2).load(ct.bid(0))
    ct.store(out, ct.bid(0), ct.prod(window + 1))


def bump(counter):
    value = ct.load(counter, ct.bid(0), ())
    ct.store(counter, ct.bid(0), value * value + 1)
    return value < 20


@ct.kernel
def store_in_a_condition(counter, out):
    while bump(counter):
        ct.atomic_add(out, 0, ct.log(ct.load(counter, ct.bid(0), ())))


@DEVICES
@pytest.mark.parametrize(
    ("kernel", "shapes"),
    [
        (overwrite, [(20,), (30,)]),
        (every_block_writes_the_same, [(7,), (9,)]),
        (in_place, [(3, 10), (10,)]),
        (in_place_by_elements, [(3, 10), (10,)]),
        (in_place_persistent, [(4, 10), (10,)]),
        (accumulate_in_memory, [(3, 5), (4,)]),
        (recurrence_in_memory, [(3, 6), (6,)]),
        (histogram, [(20,), (5,)]),
        (raw_memory, [(3, 5), (3,)]),
        (overlapping_windows, [(7,), (3,)]),
        (store_in_a_condition, [(3,), (1,)]),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_against_central_differences(kernel, shapes, device):
    args = [normal(*shape) for shape in shapes]
    check(kernel, (3,), *args, device=device)
    Problem(kernel, (3,), args, wrt=[0]).check()


@DEVICES
def test_lists_and_arrays_that_a_loop_carries(device):
    @ct.kernel
    def kernel(many, a, b, out):
        total, first, second = ct.ones(4, ct.float64), a, b
        for i in range(len(many)):
            total = ct.sin(total * ct.load(many[i], 0, 4) + ct.load(first, 0, 4))
            first, second = second, first
        ct.store(out, 0, total)

    args = [normal(n) for n in (3, 4, 5)], normal(6), normal(7), normal(8)
    check(kernel, (1,), *args, device=device)
    Problem(kernel, (1,), args, wrt=[1]).check()


def test_an_index_that_is_read_back():
    @ct.kernel
    def kernel(x, best, out):
        ct.store(best, 0, ct.argmax(ct.load(x, 0, 8)))
        ct.store(out, 0, ct.load(x, ct.load(best, 0, ()), ()) ** 2)

    check(kernel, (1,), np.array([0, 1, 5, 2.0]), np.zeros(1, np.int32), normal(1))


@pytest.mark.parametrize(
    "device", ["interpreter", pytest.param("sim:sm_80", marks=pytest.mark.long)]
)
@pytest.mark.parametrize("by_elements", [False, True])
def test_a_load_sees_the_newest_store_wherever_that_stands(by_elements, device):
    """All three stores reach tile 0, and the bits of `plan` say which of them run in each trip."""

    def put(x, at, y, lanes):
        if by_elements:
            i = ct.arange(4, dtype=ct.int32)
            ct.scatter(x, 4 * at + i, y, mask=i < lanes)
        else:
            ct.store(x, at, y)

    def get(x):
        return ct.gather(x, ct.arange(4, dtype=ct.int32)) if by_elements else ct.load(x, 0, 4)

    @ct.kernel
    def kernel(x, out, plan, a, b, c):
        y = ct.load(out, 0, 4)
        for t in range(plan.shape[0]):
            bits = ct.load(plan, t, ())
            y = ct.sin(y + get(x))
            if bits & 1:
                put(x, a, y * 2, 2)
            left = bits & 6
            while left > 0:
                y = ct.cos(y * get(x))
                if left == 4:
                    put(x, b, y * 3, 3)
                left -= 2
            if bits & 8:
                put(x, c, y * 5, 4)
        ct.store(out, 0, y * get(x))

    plan = np.int32([0, 8, 1, 0, 4, 1, 6, 13, 2, 5, 9, 4, 1])
    problem = Problem(kernel, (1,), (normal(7), normal(4), plan, 0, 0, 0))
    problem.check(device)
    problem.check(device, tape_bytes=0)


def test_indices_that_wrap_may_repeat():
    @ct.kernel
    def kernel(x, out):
        ct.store(out, 0, ct.gather(x, ct.arange(8, dtype=ct.int32) * (1 << 30)) ** 2)

    check(kernel, (1,), normal(4), normal(8))


def kinds(kernel, grid, *args):
    derived = Problem(kernel, grid, args, wrt=[0]).adjoint()
    return [op.attrs.get("combine", op.kind) for op in derived.kernel.body.walk() if op.kind.effect]


def test_atomics_are_used_only_where_blocks_may_meet():
    @ct.kernel
    def by_tiles(x, out):
        ct.store(out, ct.bid(0), 2 * ct.load(x, ct.bid(0), 8))

    @ct.kernel
    def by_elements(x, out):
        i = ct.bid(0) * 8 + ct.arange(8, dtype=ct.int32)
        ct.scatter(out, i, 2 * ct.gather(x, i))

    args = normal(16), normal(16)
    assert kinds(by_tiles, (2,), *args) == [ops.load, ops.load, ops.store]
    assert kinds(by_elements, (2,), *args) == [ops.gather, ops.gather, ops.scatter]
    assert kinds(by_tiles, (2, 2), *args) == [ops.load, ops.load, "add"]  # The claims come first.


@ct.kernel
def second_pass(x, out):
    for j in range(ct.num_tiles(x, 0, 4)):
        ct.store(out, j, ct.exp(ct.load(x, j, 4)))  # first
    for j in range(ct.num_tiles(x, 0, 4)):
        ct.store(out, j, ct.load(out, j, 4) ** 2)  # second


@ct.kernel
def other_shape(x, out):
    ct.store(out, 0, ct.load(x, 0, 4))  # first
    ct.store(x, 0, ct.load(out, 0, 8))  # second


@ct.kernel
def sum_read_back(x, out):
    ct.atomic_add(out, 0, ct.load(x, 0, ()))  # first
    ct.store(x, 1, ct.load(out, 0, ()))  # second


@pytest.mark.parametrize("kernel", [second_pass, other_shape, sum_read_back])
def test_what_cannot_be_replayed_is_refused_with_both_lines(kernel):
    with pytest.raises(TileGradientError, match=r"(?s)# first.*# second.*backward="):
        check(kernel, (1,), normal(8), normal(9))


@ct.kernel
def maximum(x, out):
    ct.atomic_max(out, 0, ct.load(x, 0, ()))  # here


@ct.kernel
def ticket(x, out):
    ct.store(x, 0, ct.atomic_add(out, 0, 1))  # here


@ct.kernel
def acquire(x, out):
    order, scope = ct.MemoryOrder.ACQUIRE, ct.MemoryScope.DEVICE
    ct.store(x, 1, ct.load(x, 0, (), memory_order=order, memory_scope=scope))  # here


@pytest.mark.parametrize("kernel", [maximum, ticket, acquire])
def test_what_depends_on_the_order_of_blocks_is_refused(kernel):
    with pytest.raises(TileGradientError, match="# here"):
        check(kernel, (1,), normal(8), normal(9))


def test_compile_adjoint():
    args = normal(3, 10), normal(10)
    compiled = ct.compile_adjoint(in_place, args, wrt=["w"], grid=(3,), arch="sm_80")
    assert "grad_w" in compiled.ir and compiled.ptx.count("global.add.f64") > 0
    alone = ct.compile_adjoint(in_place, args, wrt="w", grid=(1,), arch="sm_80")
    assert "global.add.f64" not in alone.ptx
    with pytest.raises(ct.TileArgumentError, match=r"'y'.*x, w"):
        ct.compile_adjoint(in_place, args, wrt=["y"], grid=(3,))


def test_a_written_array_may_not_be_passed_twice():
    x = normal(8)
    with pytest.raises(TileGradientError, match="shares memory"):
        check(overwrite, (1,), x, x)


@pytest.mark.parametrize("index", [2**62, -(2**63)])
def test_a_tile_so_far_outside_that_its_offset_wraps_has_no_gradient(index):
    @ct.kernel
    def kernel(x, out, i: ct.ScalarInt64):
        ct.store(out, ct.bid(0), ct.load(x, i, 4) * 2)

    check(kernel, (2,), normal(4), normal(8), index)
