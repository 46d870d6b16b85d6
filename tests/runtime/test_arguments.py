"""Every argument is either handled rightly or refused by name, before anything is written."""

import enum
import itertools
import time
from dataclasses import dataclass, field
from fractions import Fraction
from types import SimpleNamespace
from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import tilec as ct


@pytest.fixture(autouse=True)
def interpreter():
    with ct.device("interpreter"):
        yield


@ct.kernel
def copy(source, out):
    ct.store(out, (0,), ct.load(source, (0,), (8,)).astype(out.dtype))


@ct.kernel
def fill(out, value):
    ct.store(out, (0,), ct.astype(value, out.dtype))


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDlpack:
    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@dataclass
class Mutable:
    n: int


@dataclass(frozen=True)
class Unset:
    n: int = field(init=False)


class Unhashable(str):
    __hash__ = None


class Colour(enum.IntEnum):
    RED = 1


def read_only(array):
    array.flags.writeable = False
    return array


def shrunk(tensor):
    tensor.untyped_storage().resize_(8)
    return tensor


def doubled(times):
    """Few objects, but 2^times numbers."""
    return (half := doubled(times - 1), half) if times else 1


COUNT = np.arange(16, dtype=np.float32)
SOURCES = {
    "strided": COUNT[::2],
    "read-only": read_only(COUNT[::2].copy()),
    "bfloat16": COUNT[::2].astype(ml_dtypes.bfloat16),
    "torch": torch.arange(16.0)[::2],
    "torch bfloat16 with grad": torch.arange(0, 16.0, 2, dtype=torch.bfloat16, requires_grad=True),
    "dlpack": OnlyDlpack(COUNT[::2]),
    "dlpack bfloat16": OnlyDlpack(torch.arange(-4, 16.0, dtype=torch.bfloat16)[4::2]),
    "old dlpack": OldDlpack(torch.arange(16)[::2]),
}


@pytest.mark.parametrize("name", SOURCES)
def test_arrays_of_any_library_are_read(name):
    ct.launch(None, (1,), copy, (SOURCES[name], out := np.zeros(8, np.float32)))
    assert out.tolist() == list(range(0, 16, 2))


@pytest.mark.parametrize("wrap", [torch.from_numpy, OnlyDlpack, OldDlpack])
def test_arrays_of_any_library_are_written_in_place(wrap):
    memory = np.full(16, -1, np.float32)
    ct.launch(None, (1,), copy, (COUNT, wrap(memory[1::2])))
    assert memory[1::2].tolist() == list(range(8)) and (memory[::2] == -1).all()


def test_zero_strides_and_empty_arrays_are_legal():
    ct.launch(None, (1,), copy, (np.broadcast_to(np.float32(3), 8), out := np.zeros(8)))
    assert (out == 3).all()
    ct.launch(None, (1,), copy, (torch.empty(0), out))
    assert (out == 0).all()


REFUSED = {
    "byte-swapped": COUNT.astype(">f4"),
    "misaligned": np.zeros(40, np.uint8)[1:33].view(np.float32),
    "negative stride on axis 0": COUNT[::-1],
    "splits its elements": np.zeros(8, [("x", "f4"), ("y", "u1")])["x"],
    "dtype complex64": COUNT.astype(np.complex64),
    "dtype object": COUNT.astype(object),
    "masked": np.ma.masked_equal(COUNT, 1),
    "sparse": torch.ones(8).to_sparse(),
    "device 'meta'": torch.ones(8, device="meta"),
    "negated": torch.ones(8, dtype=torch.complex64).conj().imag,
    "DLPack": OnlyDlpack(COUNT.astype(np.complex64)),
    "IndexedWithInt64": np.broadcast_to(np.float32(0), 2**31),
    "empty list": [],
    "rank 1": [COUNT, COUNT.reshape(4, 4)],
    "must be an array": [COUNT, 1],
    "ScalarInt64": 2**31,
    "tilec.Constant": "text",
    "compile time": Colour.RED,
    "frozen": Mutable(1),
    "type dict": {},
    "type complex": 1j,
    "type timedelta64": np.timedelta64(5, "s"),
    "a huge integer": 10**5000,
    "too large to convert": Fraction(10**400),
    "end of its storage": shrunk(torch.ones(8)),
    "no memory of its own": torch.nn.UninitializedParameter(),
    "elements but no memory": FakeTensorMode().from_tensor(torch.ones(8)),
    "no attribute 'n'": Unset(),
    "nested more than 64 deep": doubled(65),
    "past 65536 members": doubled(60),
}


@pytest.mark.filterwarnings("ignore:.*FakeTensor")
@pytest.mark.parametrize("problem", REFUSED)
def test_a_bad_argument_is_named(problem):
    out = np.full(8, -1.0)
    with pytest.raises(ct.TileArgumentError, match=rf"(?s)^argument 'source.*{problem}"):
        ct.launch(None, (1,), copy, (REFUSED[problem], out))
    assert (out == -1).all()


@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDlpack])
def test_a_store_into_a_read_only_array_is_refused(wrap):
    with pytest.raises(ct.TileArgumentError, match="'out' is read-only"):
        ct.launch(None, (1,), copy, (COUNT, wrap(read_only(np.zeros(8)))))


def test_overlap_is_legal_only_from_the_same_base_or_between_the_elements():
    x = np.arange(16.0)
    ct.launch(None, (1,), copy, (x[::2], x))
    assert x[:8].tolist() == list(range(0, 16, 2))
    ct.launch(None, (1,), copy, (x[::2], x[1::2]))
    assert (x[::2] == x[1::2]).all()
    with pytest.raises(ct.TileArgumentError, match=r"'out' is written, and overlaps .* 'source'"):
        ct.launch(None, (1,), copy, (x[:8], x[1:]))


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (True, 1),
        (-(2**31), -(2**31)),
        (np.uint8(200), 200),
        (0.1, float(np.float32(0.1))),
        (ml_dtypes.bfloat16(1.5), 1.5),
        (np.inf, np.inf),
    ],
)
def test_scalars_are_bool_int32_or_float32(value, stored):
    ct.launch(None, (1,), fill, (out := np.zeros(1), value))
    assert out[0] == stored


@pytest.mark.parametrize(
    ("stream", "grid", "kernel", "args", "message"),
    [
        (None, (1,), copy, (COUNT,), r"takes 2 arguments \(source, out\), but the launch passes 1"),
        (None, (1,), copy, COUNT, "must be a tuple, not a value of type ndarray"),
        (None, (1,), copy._pyfunc, (), "@tilec.kernel"),
        (None, 4, copy, (), "one to three integers, not 4"),
        (None, (1.5,), copy, (), "one to three integers"),
        (None, (1, 1, 1, 1), copy, (), "one to three integers"),
        (None, {4, 2}, copy, (), "one to three integers"),
        (None, itertools.count(), copy, (), "one to three integers"),
        (None, (10**5000,), copy, (), "axis 0 of the grid is a huge integer"),
        (None, (2**31,), copy, (), "axis 0 of the grid is 2147483648"),
        (None, (-1,), copy, (), "axis 0 of the grid is -1"),
        (None, (1, 65536), copy, (), "axis 1 of the grid is 65536"),
        (SimpleNamespace(__cuda_stream__=3), (1,), copy, (), "is not a CUDA stream"),
        ((1,), None, copy, (), r"\(1,\) is not a CUDA stream"),
    ],
)
def test_a_malformed_launch_is_explained(stream, grid, kernel, args, message):
    with pytest.raises(ct.TileArgumentError, match=message):
        ct.launch(stream, grid, kernel, args)


def test_too_many_parameters_are_refused_before_the_kernel_is_read():
    with pytest.raises(ct.TileArgumentError, match="take 24016 bytes, but a launch can pass 4064"):
        ct.launch(None, (1,), fill, (np.zeros(1), (1,) * 6_000))


def test_long_lists_are_checked_for_overlap_in_linear_time():
    @ct.kernel
    def first(sources, outs):
        ct.store(outs[0], (0,), ct.load(sources[0], (0,), (2,)))

    memory = np.arange(20_000.0)
    sources, outs = list(memory.reshape(-1, 2)[::2]), list(memory.reshape(-1, 2)[1::2])
    started = time.process_time()
    ct.launch(None, (1,), first, (sources, outs))
    assert memory[:4].tolist() == [0, 1, 0, 1] and time.process_time() - started < 10
    with pytest.raises(ct.TileArgumentError, match=r"'outs\[4\]' is .* 'sources\[5000\]'"):
        ct.launch(None, (1,), first, ([*sources, memory[19:20]], outs))


def test_an_empty_grid_runs_nothing():
    ct.launch(None, (3, 0), fill, (out := np.zeros(1), 5))
    assert out[0] == 0


Static = Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(1,))]


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (ct.Constant[int], COUNT, "marked Constant"),
        (ct.Constant, Unhashable(), "marked Constant"),
        (ct.ScalarInt64, COUNT, "is an array, which its annotation"),
        (ct.IndexedWithInt64, 3, "is a number, which its annotation"),
        (Static, COUNT, "names axis 1, but it has rank 1"),
        (tuple[int, ct.Constant[int]], (1, 2, 3), "2 members, but has 3"),
    ],
)
def test_an_argument_that_contradicts_its_annotation_is_a_type_error(annotation, value, message):
    @ct.kernel
    def nothing(x: annotation):
        pass

    with pytest.raises(TypeError, match=f"argument 'x' .*{message}"):
        ct.launch(None, (1,), nothing, (value,))


def test_constants_that_compare_equal_stay_apart():
    @ct.kernel
    def put(out, x: ct.Constant):
        ct.store(out, (0,), ct.full((), x, ct.float64))

    for zero, negative in [(0.0, False), (-0.0, True), (0, False)]:
        ct.launch(None, (1,), put, (out := np.ones(1), zero))
        assert np.signbit(out[0]) == negative
