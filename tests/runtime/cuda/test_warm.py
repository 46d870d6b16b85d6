"""A repeated launch skips the checked path, and still sends the driver the very same launch."""

import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated
from unittest import mock

import numpy as np
import pytest
import torch

import tilec as ct
from tests.stand_in import GpuArray
from tests.stand_in.libraries import DlpackArray, as_cuda_tensor
from tilec.runtime import launching

LIBRARIES = {"interface": GpuArray, "dlpack": DlpackArray, "torch": as_cuda_tensor}


@dataclass(frozen=True)
class Shift:
    by: int
    twice: ct.Constant[bool]


@ct.kernel
def shifted(x, out, extra, scale: ct.Constant):
    shift, factor = extra
    amount = shift.by * 2 if shift.twice else shift.by
    tile = ct.load(x, (0,), (1024,))  # Large enough for alignment to change the code.
    ct.store(out, (0,), (tile * factor * scale + amount).astype(out.dtype))


@ct.kernel
def mark(out, value):
    ct.store(out, (0,), value)


@pytest.fixture
def checked():
    """Counts the launches that take the checked path."""
    with mock.patch.object(launching, "prepare", wraps=launching.prepare) as prepare:
        yield prepare


@pytest.mark.parametrize("library", LIBRARIES)
def test_new_addresses_and_scalars_take_the_short_way(stand_in, checked, library):
    gpu, wrap = stand_in("80"), LIBRARIES[library]
    stream = gpu.stream()
    for n in range(4):
        x, out = (gpu.array(np.arange(16, dtype=np.float32) + n).host for _ in range(2))
        ct.launch(stream, (1,), shifted, (wrap(x), wrap(out), (Shift(n, True), n / 2), 3))
        assert (out == x * (n / 2) * 3 + 2 * n).all()
    assert checked.call_count == 1


def test_new_shapes_and_grids_take_it_too_unless_an_extent_is_static(stand_in, checked):
    Static = Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(1,))]

    @ct.kernel
    def sizes(x: Static, y, out):
        ct.store(out, (ct.bid(0),), x.shape[1] * 1000 + y.shape[0])

    gpu = stand_in("80")
    memory, out = gpu.array(np.zeros((2, 64), np.int32)), gpu.array(np.zeros(4, np.int32))
    for blocks, (fixed, free) in enumerate([(16, 16), (16, 48), (32, 32), (32, 64)], 1):
        ct.launch(None, (blocks,), sizes, (memory[:, :fixed], memory[1, :free], out))
        assert out.host.tolist() == [fixed * 1000 + free] * blocks + [0] * (4 - blocks)
    assert checked.call_count == 2


# Each respect in which launches may differ, with the usual choice first. An array is given by
# its first element, size and step in one buffer.
CHOICES = {
    "x": [(0, 16, 1), (1, 16, 1), (64, 16, 1), (0, 32, 1), (0, 15, 1), (0, 1, 1), (0, 0, 1)],
    "out": [(64, 16, 1), (66, 16, 1), (64, 16, 2), (64, 16, 4), (64, 0, 1)],
    "dtype": [np.float32, np.int32],
    "shift": [
        Shift(1, True),
        Shift(5, True),
        Shift(1, False),
        Shift(1.0, True),
        Shift(2**31, True),
    ],
    "factor": [1.0, 1, True, 1e300],
    "scale": [0.0, -0.0, 0, 1.0],
    "grid": [(1,), (2,), (1, 2), [3], (0,), (-1,), (1, 2**16)],
    "overlap": [False, True],
    "own_stream": [True, False],
    "writable": [True, False],
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_short_way_agrees_with_the_checked_path(stand_in, monkeypatch, library):
    monkeypatch.setattr("tilec.runtime.ptxas.release", lambda: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    gpu, wrap = stand_in("90", simulate=False), LIBRARIES[library]
    memory, stream = gpu.array(np.zeros(128, np.float32)).host, gpu.stream()

    def outcome(start, case):
        x, out = (
            memory.view(case["dtype"])[first::step][:size]
            for first, size, step in (case["x"], case["out"])
        )
        out.flags.writeable = case["writable"] or library == "torch"
        args = (wrap(x), wrap(out), (case["shift"], case["factor"]), case["scale"])
        gpu.events.clear()
        try:
            where = stream if case["own_stream"] else None
            start(where, case["grid"], shifted, args, programmatic_dependent_launch=case["overlap"])
        except ct.TileArgumentError as error:
            return str(error)
        launches = gpu.seen("launch")
        for launch in launches:  # An empty array's address means nothing.
            for slot, array in ((0, x), (3, out)):
                launch["params"][slot] *= bool(array.size)
        return launches

    usual = {respect: choices[0] for respect, choices in CHOICES.items()}
    for respect, choices in CHOICES.items():
        for choice in choices[1:]:
            for case in (usual, usual | {respect: choice}):
                expected = outcome(lambda *args, **options: ct.bind(*args, **options)(), case)
                assert outcome(ct.launch, case) == expected == outcome(ct.launch, case), case


def test_eight_threads_never_mix_their_parameters(stand_in):
    gpu = stand_in("80", simulate=False)
    arrays = [gpu.array(np.zeros(1, np.int32)) for _ in range(8)]

    def work(number):
        for _ in range(300):
            ct.launch(None, (1,), mark, (arrays[number], number))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    sent = [bytes.fromhex("".join(launch["params"])) for launch in gpu.seen("launch")]
    expected = [struct.pack("Qiii", x.host.ctypes.data, 1, 1, n) for n, x in enumerate(arrays)]
    assert sorted(sent) == sorted(expected * 300) and len(gpu.seen("load")) == 1


def test_a_remembered_launch_keeps_no_array_alive(stand_in):
    out = stand_in("80").array(np.zeros(1, np.int32))
    before = sys.getrefcount(out)
    for value in (1, 2):
        ct.launch(None, (1,), mark, (out, value))
    assert sys.getrefcount(out) == before and out.host[0] == 2


def test_choosing_a_device_is_noticed_by_a_warm_kernel(stand_in):
    gpu = stand_in("80")
    out = gpu.array(np.zeros(1, np.int32))
    ct.launch(None, (1,), mark, (out, 1))
    with ct.device("interpreter"):
        ct.launch(None, (1,), mark, (out, 2))
    assert out.host[0] == 2 and len(gpu.seen("launch")) == 1


def test_a_bound_launch_works_from_any_thread(stand_in):
    gpu = stand_in("80")
    out = gpu.array(np.zeros(1, np.int32))
    start = ct.bind(None, (1,), mark, (out, 9))
    assert out.host[0] == 0
    with ThreadPoolExecutor(1) as pool:
        pool.submit(start).result()
    assert out.host[0] == 9 and len(gpu.seen("launch")) == 1
