"""A repeated launch skips the checked path, and still sends the driver the very same launch."""

import contextlib
import gc
import random
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated
from unittest import mock

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import tilec as ct
from tests.stand_in.libraries import LIBRARIES, as_cuda_tensor
from tilec.runtime import launching
from tilec.runtime.cuda import driver, exports, warm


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


def test_a_kernel_that_loops_has_a_launcher_for_each_size_of_grid(stand_in, checked):
    @ct.kernel
    def count(out, n):
        total = 0
        for i in range(n):
            total += i
        ct.store(out, (ct.bid(0),), total)

    gpu = stand_in("80")  # It has 3 SMs.
    out = gpu.array(np.zeros(8, np.int32))
    for x, y, sizes in [(1, 1, 1), (2, 1, 2), (1, 3, 2), (2, 2, 3), (8, 1, 3), (1, 1, 3)]:
        ct.launch(None, (x, y), count, (out, 5))
        assert checked.call_count == sizes
    assert out.host.tolist() == [10] * 8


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


@dataclass(frozen=True)
class Add:
    n: int

    def apply(self, x):
        return x + self.n


@dataclass(frozen=True)
class Multiply:
    n: int

    def apply(self, x):
        return x * self.n


def test_nested_dataclasses_with_the_same_fields_stay_apart(stand_in):
    @ct.kernel
    def applied(out, steps):
        ct.store(out, (0,), steps[0].apply(10))

    out = stand_in("80").array(np.zeros(1, np.int32))
    for step in (Add(3), Multiply(3), Add(4), Multiply(4)):
        ct.launch(None, (1,), applied, (out, (step,)))
        assert out.host[0] == step.apply(10)


def test_a_warm_kernel_notices_a_name_that_is_given_a_new_value(stand_in, checked):
    @ct.kernel
    def put(out):
        ct.store(out, (0,), value)

    out = stand_in("80").array(np.zeros(1, np.int32))
    for value in (2, 2, 3, 3, 2):
        ct.launch(None, (1,), put, (out,))
        assert out.host[0] == value
    assert checked.call_count == 3


def test_a_warm_kernel_takes_the_same_grids_and_argument_lists(stand_in):
    gpu = stand_in("80", simulate=False)
    out = gpu.array(np.zeros(1, np.int32))
    for blocks in (2, 3):
        ct.launch(None, (n for n in (blocks, 5)), mark, (out, 1))
        assert gpu.seen("launch")[-1]["grid"] == [blocks, 5, 1]
    with pytest.raises(ct.TileArgumentError, match="must be a tuple"):
        ct.launch(None, (1,), mark, {out: 0, 1: 0})


def test_a_bound_launch_keeps_a_tensor_s_memory_when_its_data_is_replaced():
    out = torch.zeros(1, dtype=torch.int32)
    storage = StorageWeakRef(out.untyped_storage())
    with ct.device("interpreter"):
        start = ct.bind(None, (1,), mark, (out, 9))
    out.data = out.data.to(torch.int64)
    assert not storage.expired()
    del start
    assert storage.expired()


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


@pytest.mark.parametrize("library", LIBRARIES)
def test_no_launch_leaks_a_reference_whether_it_is_warm_refused_or_fails(stand_in, library):
    gpu, wrap = stand_in("80", simulate=False), LIBRARIES[library]
    x, out = (wrap(gpu.array(np.zeros(16, np.float32)).host) for _ in range(2))
    stream, factor, shift = gpu.stream(), float("0.5"), Shift(10**6, True)

    def counts_after(launches):
        for _ in range(launches):
            for grid, status in [([1], 0), ([-1], 0), ([1], 1)]:
                gpu.refuse["launch"] = status
                with contextlib.suppress(ct.TileError):
                    ct.launch(stream, grid, shifted, (x, out, (shift, factor), 3))
        exports.release_finished()
        for array in (x, out):
            getattr(array, "streams", []).clear()  # The stand-in's own record.
        gc.collect()
        return list(map(sys.getrefcount, (x, out, stream, factor, shift, shift.by, type(x))))

    assert counts_after(2) == counts_after(20)


def test_a_warm_launch_reports_the_driver_s_refusal_and_leaves_the_context(stand_in, checked):
    gpu = stand_in("80")
    out = gpu.array(np.zeros(1, np.int32))
    ct.launch(None, (1,), mark, (out, 1))
    gpu.refuse["launch"] = 700
    with pytest.raises(ct.TileDriverError, match=r"launching mark.*ILLEGAL_ADDRESS"):
        ct.launch(None, (1,), mark, (out, 2))
    assert checked.call_count == 1 and not int(driver.call("cuCtxGetCurrent"))


def test_an_interrupt_during_a_warm_launch_is_not_swallowed(stand_in):
    class Interrupted:
        interrupts = 0

        @property
        def __cuda_array_interface__(self):
            if self.interrupts:
                self.interrupts -= 1
                raise KeyboardInterrupt
            return memory.__cuda_array_interface__

    memory, out = stand_in("80").array(np.zeros(1, np.int32)), Interrupted()
    ct.launch(None, (1,), mark, (out, 1))
    out.interrupts = 1
    with pytest.raises(KeyboardInterrupt):
        ct.launch(None, (1,), mark, (out, 2))
    assert memory.host[0] == 1


NONSENSE = [None, -1, 2**70, 1.5, "x", (), (None,), (-1,), (2**70, 1), [1], (1,) * 5000, {}]


@pytest.mark.parametrize("entry", ["data", "shape", "strides", "typestr", "stream", "mask", 7])
def test_a_damaged_interface_meets_the_same_end_warm_as_cold(stand_in, entry):
    gpu = stand_in("80", simulate=False)
    out = gpu.array(np.zeros(1, np.int32))
    sound = out.__cuda_array_interface__

    def outcome(start):
        gpu.events.clear()
        try:
            start(None, (1,), mark, (out, 1))
        except ct.TileError as error:
            return str(error)
        return gpu.seen("launch")

    ct.launch(None, (1,), mark, (out, 1))
    name = "".join([*entry]) if isinstance(entry, str) else entry  # It is not interned.
    others = {key: value for key, value in sound.items() if key != entry}
    for interface in [others, *(others | {name: x} for x in NONSENSE), None, [*sound.items()]]:
        out.__cuda_array_interface__ = interface
        assert outcome(ct.launch) == outcome(lambda *args: ct.bind(*args)()), interface


def test_a_warm_launch_refuses_tensors_that_are_not_what_their_memory_says(stand_in):
    gpu = stand_in("80")
    out = as_cuda_tensor(gpu.array(np.zeros(1, np.int32)).host)
    ct.launch(0, (1,), mark, (out, 1))
    torch._C._set_neg(out, True)
    for other in (out, torch.zeros(1).int().to_sparse(), torch.empty(1, device="meta").int()):
        with pytest.raises(ct.TileArgumentError):
            ct.launch(0, (1,), mark, (other, 2))
    assert len(gpu.seen("launch")) == 1


def test_a_subclass_that_reports_another_shape_misleads_no_other_tensor(stand_in):
    class Shorter(torch.Tensor):
        shape = (3,)

    gpu = stand_in("80", simulate=False)
    memory = gpu.array(np.zeros(777, np.int32)).host
    plain, odd = as_cuda_tensor(memory), as_cuda_tensor(memory)
    odd.__class__ = Shorter
    for out in (odd, odd, plain, plain):
        ct.launch(0, (1,), mark, (out, 1))
        assert gpu.seen("launch")[-1]["params"][1] == struct.pack("i", out.shape[0]).hex()


def test_a_warm_launch_with_a_workspace_takes_a_new_grid(stand_in, checked):
    @ct.kernel
    def centred(x, out):
        row = ct.load(x, (ct.bid(0), 0), (1, 2**16))
        ct.store(out, (ct.bid(0), 0), row - ct.max(row))

    gpu = stand_in("80")
    x = gpu.array(np.arange(2 * 2**16, dtype=np.float32).reshape(2, -1))
    for rows in (1, 2):
        out = gpu.array(np.zeros_like(x.host))
        ct.launch(None, (rows,), centred, (x, out))
        assert out.host[:, 0].tolist() == [1 - 2**16] * rows + [0] * (2 - rows)
    assert checked.call_count == 1 and ct.compile(centred, (x, out)).program.workspace_bytes


def test_each_gpu_gets_the_launches_of_its_own_arrays(stand_in, checked):
    gpu = stand_in("80,90")
    outs = [gpu.array(np.zeros(1, np.int32), ordinal) for ordinal in (0, 1)]
    for out in outs * 2:
        ct.launch(None, (1,), mark, (out, 1))
    assert [x["device"] for x in gpu.seen("launch")] == [0, 1] * 2 and checked.call_count == 2


def test_launches_stay_right_when_every_memo_is_too_small(stand_in, monkeypatch):
    for limit in ("MAX_FORMS", "MAX_LAUNCHERS", "MAX_GEOMETRIES"):
        monkeypatch.setattr(warm, limit, 2)
    gpu = stand_in("80", simulate=False)
    memory, rng = gpu.array(np.zeros(20_000, np.int32)), random.Random(0)
    for size in [rng.randrange(1, 20_000) for _ in range(100)]:
        value = rng.choice([int, np.int32, np.int64])(size)
        ct.launch(None, (1,), mark, (memory[:size], value))
        sent = bytes.fromhex("".join(gpu.seen("launch")[-1]["params"]))
        assert sent == struct.pack("Qiii", memory.host.ctypes.data, size, 1, size)
        if rng.random() < 0.03:
            gc.collect()


@ct.kernel
def product(a, b, out):
    total = ct.zeros((64, 64), ct.float32)
    for k in range(ct.num_tiles(a, 1, (64, 64))):
        total = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(b, (k, 0), (64, 64)), total)
    ct.store(out, (0, 0), total)


def test_a_launch_on_numbered_buffers_follows_their_addresses_and_the_stream(stand_in):
    gpu, rng = stand_in("90"), np.random.default_rng(0)

    def buffers():
        both = gpu.array(rng.integers(-3, 4, (2, 128, 128)).astype(np.float16))
        return both, gpu.array(np.zeros((64, 64), np.float32))

    both, out = buffers()
    places = [(1, 0), (1, both.host[0].nbytes), (0, 0)]
    start = launching.bind_to_buffers(None, (1,), product, (both[0], both[1], out), places)
    assert not gpu.seen("launch")
    for stream in (1, gpu.stream()):
        both, out = (x.host for x in buffers())
        start(stream, (out.ctypes.data, both.ctypes.data))
        assert gpu.seen("launch")[-1]["stream"] == stream
        assert (out == both[0, :64].astype(np.float32) @ both[1, :, :64]).all()
    assert "tensormap" in "".join(gpu._modules.values())
    with pytest.raises(IndexError):
        start(1, ())
    assert launching.bind_to_buffers(None, (1,), mark, (np.zeros(1, np.int32), 1), [(0, 0)]) is None
