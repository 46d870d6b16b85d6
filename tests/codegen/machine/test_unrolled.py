"""Products that are unrolled, in a loop or with none, stay pipelined and in flight."""

import re

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import machine_kernel, run, whole_numbers
from tilec.codegen.schedule.candidates import candidates

Int = ct.Constant[int]


def steps(a, b, acc, first, count):
    for i in ct.static_iter(range(count)):
        acc = ct.mma(
            ct.load(a, (0, first + i), (64, 64)), ct.load(b, (first + i, 0), (64, 64)), acc
        )
    return acc


@ct.kernel
def with_no_loop(a, b, out):
    ct.store(out, (0, 0), steps(a, b, ct.zeros((64, 64), ct.float32), 0, 9))


@ct.kernel
def in_a_loop(a, b, out):
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(0, a.shape[1] // 64, 3):
        acc = steps(a, b, acc, k, 3)
    ct.store(out, (0, 0), acc)


@ct.kernel
def in_a_while_loop(a, b, out):
    acc, k = ct.zeros((64, 64), ct.float32), 0
    while k < a.shape[1] // 64:
        acc, k = steps(a, b, acc, k, 3), k + 3
    ct.store(out, (0, 0), acc)


def multiply(kernel, sm):
    a, b, out = whole_numbers(64, 576), whole_numbers(576, 64), whole_numbers(64, 64, dtype="f4")
    compiled, _ = run(kernel, a, b, out, sm=sm, seed=1)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b)
    return compiled


@pytest.mark.parametrize("kernel", [with_no_loop, in_a_loop])
def test_only_the_last_wgmma_is_waited_for_alone(kernel):
    compiled = multiply(kernel, 90)
    assert compiled.ptx.count("wgmma.wait_group.sync.aligned 0") == 1
    assert not compiled.assembly.notes


def test_copies_stay_in_flight_beside_each_product():
    ptx = multiply(with_no_loop, 80).ptx
    assert "wait_all" not in ptx and "0" not in re.findall(r"cp.async.wait_group (\d)", ptx)


@pytest.mark.long
@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("kernel", [with_no_loop, in_a_loop, in_a_while_loop])
def test_every_depth(kernel, sm):
    listed = candidates(machine_kernel(multiply(kernel, sm)).info)
    shapes = ([(x.producer, len(x.fills), x.stages) for x in one.pipelines[:1]] for one in listed)
    for shape, number in {str(x): i for i, x in reversed(list(enumerate(shapes)))}.items():
        if re.search(r" [2345]\)", shape):
            multiply(kernel.replace_hints(schedule=number), sm)
