import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tilec.codegen.layout.linear import Layout, rank, span
from tilec.ir.bits import permuted_bits, stretched_bits

quick = settings(max_examples=60, derandomize=True, database=None, deadline=None)
columns = st.lists(st.integers(0, 255), min_size=8, max_size=8).map(tuple)
shapes = st.lists(st.sampled_from([1, 2, 4, 8]), min_size=1, max_size=4).map(tuple)


def matrix(layout):
    return np.array([[column >> row & 1 for column in layout.columns] for row in range(8)])


@quick
@given(columns, columns)
def test_composition_is_the_matrix_product(first, second):
    first, second = Layout(first), Layout(second)
    assert (matrix(first.then(second)) == matrix(second) @ matrix(first) % 2).all()


@quick
@given(columns)
def test_rank_counts_the_images(found):
    assert 1 << rank(found) == len({Layout(found)(x) for x in range(256)})


@quick
@given(st.permutations([0, 0, 0, 1, 2, 4, 8, 16, 32, 64]))
def test_the_threads_hold_every_element_equally_often(bits):
    layout = Layout(tuple(bits[:6]))
    held = [layout(thread) | key for thread in range(64) for key in layout.registers(128)]
    assert set(np.bincount(held, minlength=128)) == {1 << layout.copies.bit_count()}


@quick
@given(shapes, st.data())
def test_permuted_bits_agree_with_numpy(shape, data):
    axes = tuple(data.draw(st.permutations(range(len(shape)))))
    numbers = np.arange(np.prod(shape)).reshape(shape)
    assert list(span(permuted_bits(shape, axes))) == numbers.transpose(axes).ravel().tolist()


@quick
@given(shapes, st.data())
def test_stretched_bits_agree_with_numpy(shape, data):
    small = tuple(data.draw(st.sampled_from([1, n])) for n in shape)
    numbers = np.broadcast_to(np.arange(np.prod(small)).reshape(small), shape)
    assert list(span(stretched_bits(small, shape))) == numbers.ravel().tolist()
