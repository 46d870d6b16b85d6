"""A gather of a convolution's patches goes by TMA's im2col, and one that only looks like it not."""

from unittest import mock

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import run, whole_numbers
from tilec.runtime.cuda import driver

ROWS, CHANNELS, long = 64, 16, pytest.mark.long


def convolution(taps, strides, gaps, pads, extras, change=lambda counts, index: index):
    """With the axes of its image innermost first, as `row` is taken apart."""
    axes, size = tuple(range(len(taps))), int(np.prod(taps))

    def counts(x):
        return tuple(
            (x.shape[-2 - d] + extras[d] - 1) // strides[d] + 1 for d in ct.static_iter(axes)
        )

    def indices(x, i, step):
        row = i * ROWS + ct.arange(ROWS, dtype=ct.int32)[:, None]
        tap, index = step % size, (ct.arange(CHANNELS, dtype=ct.int32)[None, :],)
        for d in ct.static_iter(axes):
            place = row % counts(x)[d] * strides[d] - pads[d] + tap % taps[d] * gaps[d]
            row, tap, index = row // counts(x)[d], tap // taps[d], (place, *index)
        return change(counts(x), (row, *index))

    @ct.kernel
    def kernel(x, w, out):
        acc = ct.zeros((ROWS, 16), ct.float32)
        for step in range(w.shape[0] // CHANNELS):
            patches = ct.gather(x, indices(x, ct.bid(0), step))
            acc = ct.mma(patches, ct.load(w, (step, 0), (CHANNELS, 16)), acc)
        ct.store(out, (ct.bid(0), 0), acc)

    return kernel, size


def uses_im2col(kernel, size, image):
    """The interpreter is the oracle. The last tile's rows run past the last image."""
    x, w = whole_numbers(3, *image, CHANNELS), whole_numbers(size * CHANNELS, 16, seed=1)
    found, expected = (whole_numbers(4 * ROWS, 16, dtype=np.float32) for _ in range(2))
    compiled, _ = run(kernel, x, w, found, grid=(4,))
    with ct.device("interpreter"):
        ct.launch(None, (4,), kernel, (x, w, expected))
    assert (found == expected).all() and expected.any()
    return ".im2col" in compiled.ptx


@pytest.mark.parametrize(
    ("image", "window"),
    [
        ((7, 9), ((3, 2), (1, 2), (1, 2), (1, 0), (0, -2))),
        pytest.param((50,), ((4,), (3,), (-2,), (-5,), (4,)), marks=long),
        pytest.param((16, 8), ((3, 3), (1, 1), (1, 1), (1, 1), (0, 0)), marks=long),
        pytest.param(
            (3, 2, 9), ((2, 3, 2), (2, 1, 1), (1, 1, 1), (0, 1, 1), (-1, 0, 1)), marks=long
        ),
    ],
)
def test_patches_are_copied_by_im2col(image, window):
    assert uses_im2col(*convolution(*window), image)


def other_image(counts, index):
    return 2 * index[0], *index[1:]


def swapped_axes(counts, index):
    return index[0], index[2], index[1], index[3]


def moving_channels(counts, index):
    return *index[:3], index[3] + index[0] * 8


def unbounded_offset(counts, index):
    return index[0], index[1] + counts[0] // 4, *index[2:]


@pytest.mark.parametrize(
    "change",
    [
        swapped_axes,
        *(pytest.param(x, marks=long) for x in (other_image, moving_channels, unbounded_offset)),
    ],
)
def test_other_gathers_are_not(change):
    assert not uses_im2col(*convolution((2, 2), (1, 1), (1, 1), (1, 1), (0, 0), change), (7, 9))


@long
@pytest.mark.parametrize(
    "window",
    [((2, 1), (9, 1), (1, 1), (0, 0), (0, 0)), ((2, 1), (1, 1), (130, 1), (130, 0), (0, 0))],
)
def test_a_stride_or_a_corner_past_the_limits_is_gathered(window):
    assert not uses_im2col(*convolution(*window), (3, 20))


def test_the_driver_is_given_the_same_map(stand_in):
    kernel, size = convolution((3, 2), (1, 2), (1, 2), (1, 0), (0, -2))
    x, w = whole_numbers(3, 7, 9, CHANNELS), whole_numbers(size * CHANNELS, 16, seed=1)
    found, expected = (whole_numbers(4 * ROWS, 16, dtype=np.float32) for _ in range(2))
    with ct.device("interpreter"):
        ct.launch(None, (4,), kernel, (x, w, expected))
    stand_in("90")
    with mock.patch.object(driver, "entry_point", wraps=driver.entry_point) as asked:
        ct.launch(None, (4,), kernel, (x, w, found))
    assert "cuTensorMapEncodeIm2col" in [call.args[0] for call in asked.call_args_list]
    assert (found == expected).all()


def test_an_index_that_reuses_its_values_many_times_still_compiles():
    def scrambled(counts, index):
        image = index[0]
        for _ in ct.static_iter(range(40)):
            image = (image + image // 2 + 1) % 3
        return image, *index[1:]

    assert not uses_im2col(*convolution((3,), (1,), (1,), (1,), (0,), scrambled), (50,))
