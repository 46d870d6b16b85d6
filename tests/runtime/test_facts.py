"""Each fact is checked against the addresses of the array's elements, listed one by one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilec.runtime.arrays import view_of
from tilec.runtime.facts import alias_groups, facts_of
from tilec.runtime.parameters import host_buffer

MEMORY = host_buffer(1 << 20)


def array(shape, dtype=np.float16, offset=0, strides=None):
    size = np.dtype(dtype).itemsize
    strides = strides and tuple(step * size for step in strides)
    return np.ndarray(shape, dtype, MEMORY, offset * size, strides)


def facts(*arrays):
    return facts_of([view_of(x, "x") for x in arrays])


@st.composite
def strided_arrays(draw):
    axes = st.tuples(st.sampled_from([0, 1, 2, 3, 4, 8, 16, 24]), st.integers(0, 48))
    shape, strides = zip(*draw(st.lists(axes, min_size=1, max_size=3)), strict=True)
    dtype = draw(st.sampled_from([np.uint8, np.float16, np.float32, np.int64]))
    return array(shape, dtype, draw(st.integers(0, 16)), strides)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(strided_arrays())
def test_every_fact_is_true(x):
    view = view_of(x, "x")
    known = facts_of([view])
    offsets = np.tensordot(x.strides, np.indices(x.shape), 1).ravel()
    assert (
        np.tensordot(view.strides, np.indices(x.shape), 1).ravel() * x.itemsize == offsets
    ).all()
    assert not x.size or x.ctypes.data % known.alignment == 0
    assert known.self_overlap or len(set(offsets)) == x.size
    assert not known.nonempty or (x.size and min(view.strides) > 0)
    for axis in range(x.ndim):
        assert known.extents[axis] in (None, x.shape[axis])
        assert known.strides[axis] in (None, view.strides[axis])
        assert x.shape[axis] % known.extent_divisors[axis] == 0
        assert view.strides[axis] % known.stride_divisors[axis] == 0


def test_a_dense_matrix_has_all_that_wide_accesses_need():
    known = facts(array((272, 72)))
    assert (known.alignment, known.strides, known.stride_divisors[0]) == (16, (None, 1), 8)
    assert known.extent_divisors == (16, 8)
    assert known.small and known.nonempty and not known.self_overlap


def test_many_sizes_share_few_variants():
    assert len({facts(array((n, 64), np.float32)) for n in range(2, 300)}) == 2
    assert len({facts(array((n,), np.float32)) for n in range(2, 300)}) == 4


def test_an_added_axis_costs_no_fact():
    assert facts(array((32, 64))[None]) == facts(array((1, 32, 64)))


@pytest.mark.parametrize(("rows", "small"), [(2**15, True), (2**15 + 1, False)])
def test_small_ends_at_two_gigabytes(rows, small):
    huge = np.lib.stride_tricks.as_strided(MEMORY, (rows, 2**16), (2**16, 1))
    assert facts(huge).small is small


def test_a_list_has_the_facts_of_its_weakest_array():
    first, second = array((16, 32)), array((16, 20), offset=516)
    known = facts(first, second)
    assert (known.alignment, known.extent_divisors, known.self_overlap) == (8, (16, 4), False)
    assert facts(first, first[8:]).self_overlap


def test_equal_bases_share_a_group():
    x, y, empty = (view_of(a, "") for a in (array((4,)), array((4,), offset=4), array((0,))))
    arguments = [[x], [y], [], [x, y], [empty], [empty]]
    assert alias_groups(arguments) == [(0,), (1,), (), (0, 1), (), ()]
