"""Streams, contexts, copies and failures, through the real bindings over the stand-in driver."""

import os
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import tilec as ct
from tests.stand_in import GpuArray
from tests.stand_in.libraries import DlpackArray, as_cuda_tensor
from tests.workloads import WORKLOADS
from tilec.runtime.cuda import driver
from tilec.runtime.variants import Variant

COUNT = np.arange(16, dtype=np.float32)


@ct.kernel
def double(x, out):
    ct.store(out, (0,), ct.load(x, (0,), (16,)) * 2)


@ct.kernel
def first_of_each(arrays, out):
    ct.store(out, (ct.bid(0),), ct.load(arrays[ct.bid(0)], (0,), (1,)))


def altered_programs(monkeypatch, **changes):
    program = Variant.program
    monkeypatch.setattr(Variant, "program", lambda *args: replace(program(*args), **changes))


def test_host_arrays_go_there_and_back(stand_in):
    gpu, memory = stand_in("80"), np.full(40, -1, np.float32)
    memory[1:33:2] = COUNT
    ct.launch(None, (1,), double, (memory[1:33:2], memory[2:34:2]))
    assert (memory[2:34:2] == 2 * COUNT).all() and (memory[1:33:2] == COUNT).all()
    assert (memory[33:] == -1).all() and len(gpu.seen("launch")) == 1 and not gpu.regions()


def test_host_and_gpu_arrays_mix(stand_in):
    out = stand_in("80").array(COUNT)
    ct.launch(None, (1,), double, (torch.from_numpy(COUNT), out))
    assert (out.host == 2 * COUNT).all()


def test_an_array_passed_twice_is_copied_once(stand_in):
    gpu, x = stand_in("80"), COUNT.copy()
    ct.launch(None, (1,), double, (x, x))
    params = gpu.seen("launch")[0]["params"]
    assert (x == 2 * COUNT).all() and params[0] == params[3]


def test_host_arrays_that_overlap_are_refused_with_a_gpu_too(stand_in):
    gpu, x = stand_in("80"), COUNT.copy()
    with pytest.raises(ct.TileArgumentError, match="'out' is written, and overlaps"):
        ct.launch(None, (1,), double, (x[:-1], x[1:]))
    assert not gpu.seen("launch")


@pytest.mark.parametrize(("capability", "has_pools"), [("80", True), ("52", False)])
def test_a_list_s_table_lasts_for_one_launch(stand_in, capability, has_pools):
    gpu = stand_in(capability)
    arrays, out = [gpu.array(COUNT[n:]) for n in (3, 5, 8)], gpu.array(COUNT[:3])
    for chosen, expected in ((arrays, [3, 5, 8]), (arrays[::-1], [8, 5, 3])):
        ct.launch(None, (3,), first_of_each, (chosen, out))
        assert out.host.tolist() == expected and len(gpu.regions()) == 4
        assert gpu.events[-1]["call"] == ("launch" if has_pools else "sync")


def test_the_table_of_a_list_of_host_tensors_is_on_the_gpu(stand_in):
    stand_in("80")
    tensors, out = [torch.full((4,), float(n)) for n in (3, 5)], torch.zeros(2)
    with mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True):
        ct.launch(None, (2,), first_of_each, (tensors, out))
    assert out.tolist() == [3, 5]


def test_a_large_tile_gets_its_workspace(stand_in):
    @ct.kernel
    def centre(x, out):
        row = ct.load(x, (ct.bid(1), 0), (1, 2**16))
        ct.store(out, (ct.bid(1), 0), row - ct.max(row))

    gpu, x = stand_in("80"), np.random.default_rng(0).integers(0, 999, (5, 2**16), np.int32)
    assert ct.compile(centre, (x, x.copy())).program.workspace_bytes
    ct.launch(None, (1, 5), centre, (x, out := np.zeros_like(x)))
    assert (out == x - x.max(1, keepdims=True)).all() and not gpu.regions()
    assert gpu.seen("launch")[0]["grid"] == [ct.current_device().multiprocessors, 1, 1]


def test_a_cluster_is_launched_for_each_block_of_the_grid(stand_in):
    @ct.kernel(num_ctas=2)
    def top_rows(a, b, out, end):
        rows, acc = a.slice(0, 3, end), ct.zeros((64, 64), ct.float16)
        for k in range(b.shape[0] // 64):
            acc = ct.mma(ct.load(rows, (ct.bid(0), k), (64, 64)), ct.load(b, (k, 0), (64, 64)), acc)
        ct.store(out, (ct.bid(0), 0), acc)

    gpu, ones = stand_in("90"), np.ones((256, 64), np.float16)
    a, b, out = (gpu.array(x) for x in (ones, ones[:64], ones))
    for blocks, end in [(2, 20), (3, 100)]:  # These grids are of one size, so the second is warm.
        ct.launch(None, (blocks,), top_rows, (a, b, out, end))
        assert out.host[: 64 * blocks].sum(0, np.float32).tolist() == [64 * (end - 3)] * 64
    assert [launch["grid"] for launch in gpu.seen("launch")] == [[4, 1, 1], [6, 1, 1]]
    assert len(gpu.seen("tensor_map")) == 3


def test_tensor_maps_follow_the_arrays(stand_in):
    gpu, work = stand_in("90"), WORKLOADS["matmul_128x128"]()
    a, b, out = map(gpu.array, (*work.inputs, work.out))
    other = gpu.array(-a.host)

    def maps_encoded(left):
        gpu.events.clear()
        ct.launch(None, (1,), work.kernel, (left, b, out, *work.tiles))
        expected = left.host[:128].astype(np.float32) @ b.host[:, :128].astype(np.float32)
        np.testing.assert_allclose(out.host[:128, :128], expected, rtol=2e-3, atol=2e-3)
        return [event["address"] for event in gpu.seen("tensor_map")]

    assert a.host.ctypes.data in maps_encoded(a)
    assert set(maps_encoded(other)) == {other.host.ctypes.data}
    assert maps_encoded(a) == []
    assert maps_encoded(a[:144]) == [a.host.ctypes.data]


def test_parameters_may_fill_the_driver_s_room_and_no_more(stand_in):
    @ct.kernel
    def product(a, out, unused):
        acc = ct.zeros((64, 64), ct.float32)
        for k in range(ct.cdiv(a.shape[1], 64)):
            acc = ct.mma(ct.load(a, (0, k), (64, 64)), ct.load(a, (k, 0), (64, 64)), acc)
        ct.store(out, (0, 0), acc)

    gpu = stand_in("90")
    a, out = gpu.array(np.ones((128, 128), np.float16)), gpu.array(np.zeros((64, 64), np.float32))
    for count, has_maps in ((1, True), (251, False)):
        gpu.events.clear()
        out.host[:] = 0
        ct.launch(None, (1,), product, (a, out, (COUNT,) * count))
        assert (out.host == 128).all() and bool(gpu.seen("tensor_map")) == has_maps
    with pytest.raises(ct.TileArgumentError, match="take 4080 bytes"):
        ct.launch(None, (1,), product, (a, out, (COUNT,) * 252))


def test_streams_of_every_kind(stand_in):
    gpu = stand_in("80", simulate=False)
    x, handle = gpu.array(COUNT), gpu.stream()
    streams = [
        handle,
        driver.api().CUstream(handle),
        SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
        SimpleNamespace(cuda_stream=handle),
        SimpleNamespace(ptr=handle),
    ]
    for stream in [*streams, None, 0, 2]:
        ct.launch(stream, (1,), double, (x, x))
    assert [launch["stream"] for launch in gpu.seen("launch")] == [handle] * 5 + [1, 1, 2]


def test_none_means_torch_s_current_stream_and_producers_are_ordered_before_it(
    stand_in, monkeypatch
):
    gpu = stand_in("80", simulate=False)
    x, out = DlpackArray(gpu.array(COUNT).host), as_cuda_tensor(gpu.array(COUNT).host)
    for stream in [gpu.stream()] * 2 + [gpu.stream()]:
        current = {0: stream}.get
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", current, raising=False)
        ct.launch(None, (1,), double, (x, out))
        assert gpu.seen("launch")[-1]["stream"] == x.streams[-1] == stream


@pytest.mark.parametrize("their_gpu", [0, 1])
def test_an_array_s_stream_is_awaited_and_waits_in_turn(stand_in, their_gpu):
    gpu = stand_in("80,80", simulate=False)
    theirs, ours = gpu.stream(their_gpu), gpu.stream()
    x = GpuArray(gpu.array(COUNT).host, stream=theirs)
    for array in (x, x, GpuArray(x.host, stream=ours)):
        ct.launch(ours, (1,), double, (array, array))
    waited = [("record", theirs), ("wait", ours), ("launch", ours)]
    waited += [("record", ours), ("wait", theirs)]
    calls = [(event["call"], event["stream"]) for event in gpu.events if "stream" in event]
    assert calls == [*waited, *waited, ("launch", ours)]


@pytest.mark.parametrize(("capability", "allowed"), [("80", 0), ("90", 1)])
def test_programmatic_dependent_launch_is_asked_for_where_it_exists(stand_in, capability, allowed):
    gpu = stand_in(capability, simulate=False)
    x = gpu.array(COUNT)
    for overlap in (True, False, True):
        ct.launch(None, (1,), double, (x, x), programmatic_dependent_launch=overlap)
    assert [launch["overlap"] for launch in gpu.seen("launch")] == [allowed, 0, allowed]


def test_a_launch_with_memory_from_the_pool_never_starts_early(stand_in, monkeypatch):
    gpu = stand_in("90", simulate=False)
    x = gpu.array(COUNT)
    ct.launch(None, (1,), first_of_each, ([x], x), programmatic_dependent_launch=True)
    altered_programs(monkeypatch, workspace_bytes=256)
    ct.launch(None, (1,), double, (x, x), programmatic_dependent_launch=True)
    assert [launch["overlap"] for launch in gpu.seen("launch")] == [0, 0]


def test_arrays_run_on_their_own_gpu(stand_in):
    gpu = stand_in("90,75")
    here, there = gpu.array(COUNT, 0), gpu.array(COUNT, 1)
    for x in (here, there, here, there):
        ct.launch(None, (1,), double, (x, x))
    assert [launch["device"] for launch in gpu.seen("launch")] == [0, 1, 0, 1]
    assert (there.host == 4 * COUNT).all() and not int(driver.call("cuCtxGetCurrent"))
    with pytest.raises(ct.TileArgumentError, match="'out' is on GPU 1, but 'x' is on GPU 0"):
        ct.launch(None, (1,), double, (here, there))
    with pytest.raises(ct.TileArgumentError, match="stream is on GPU 1"):
        ct.launch(gpu.stream(1), (1,), double, (here, here))


def test_memory_that_cuda_does_not_know_is_refused(stand_in):
    stand_in("80")
    with pytest.raises(ct.TileArgumentError, match="'x' claims to be on a GPU"):
        ct.launch(None, (1,), double, (GpuArray(COUNT), COUNT.copy()))
    with pytest.raises(ct.TileArgumentError, match="'x' claims to be on a GPU"):
        ct.launch(None, (1,), double, (DlpackArray(COUNT, ordinal=3), COUNT.copy()))


def test_asking_for_a_missing_gpu_says_why(stand_in):
    stand_in("")
    with ct.device("cuda"), pytest.raises(ct.TileDriverError, match="CUDA_ERROR_NO_DEVICE"):
        ct.launch(None, (1,), double, (COUNT, COUNT.copy()))


@pytest.mark.parametrize(("capability", "version"), [("80", 11080), ("130", 13000)])
def test_the_driver_gets_ptx_when_it_could_not_use_a_cubin(stand_in, capability, version):
    gpu = stand_in(capability, version)
    ct.launch(None, (1,), double, (COUNT, out := COUNT.copy()))
    assert [load["kind"] for load in gpu.seen("load")] == ["ptx"] and (out == 2 * COUNT).all()


@pytest.mark.parametrize("call", ["allocate", "load", "launch", "sync"])
def test_a_driver_error_carries_the_log_and_leaves_tilec_usable(stand_in, call):
    gpu, out = stand_in("80"), COUNT.copy()
    gpu.refuse[call] = 700
    with pytest.raises(ct.TileDriverError, match=r"(?s)\(700\).*refused by the hook"):
        ct.launch(None, (1,), double, (COUNT, out))
    assert (out == COUNT).all() and not gpu.regions() and not int(driver.call("cuCtxGetCurrent"))
    gpu.refuse.clear()
    ct.launch(None, (1,), double, (COUNT, out))
    assert (out == 2 * COUNT).all()


@pytest.mark.parametrize("version", [12040, 13000])
def test_warm_and_bound_launches_outlive_a_driver_error(stand_in, version):
    gpu = stand_in("80", version)
    x = gpu.array(COUNT)
    bound = ct.bind(gpu.stream(), (1,), double, (x, x))
    for start in (bound, lambda: ct.launch(None, (1,), double, (x, x))):
        start()
        gpu.refuse["launch"] = 701
        with pytest.raises(ct.TileDriverError, match="OUT_OF_RESOURCES") as caught:
            start()
        assert ("log ends with" in str(caught.value)) == (version >= 12090)
        gpu.refuse.clear()
        start()
    assert (x.host == 16 * COUNT).all()


def test_a_function_that_the_driver_lacks_is_named(stand_in):
    x = stand_in("80").array(COUNT)
    missing = RuntimeError('Function "cuEventCreate" not found')
    with (
        mock.patch.object(driver.api(), "cuEventCreate", side_effect=missing),
        pytest.raises(ct.TileDriverError, match=r"(?s)lacks cuEventCreate.*update the driver"),
    ):
        ct.benchmark(None, (1,), double, (x, x))
    assert (x.host == COUNT).all()


def test_large_shared_memory_is_opted_into_or_refused(stand_in, monkeypatch):
    altered_programs(monkeypatch, shared_bytes=100 * 1024)
    gpu = stand_in("80,86", simulate=False)
    ct.launch(gpu.stream(0), (1,), double, (COUNT, COUNT.copy()))
    assert gpu.seen("launch")[0]["shared"] == 100 * 1024
    with pytest.raises(ct.TileUnsupportedFeatureError, match=r"102400 bytes .* allows 101376"):
        ct.launch(gpu.stream(1), (1,), double, (COUNT, COUNT.copy()))


def test_warp_roles_never_start_with_too_few_registers(stand_in, monkeypatch):
    altered_programs(monkeypatch, entry_registers=168)
    gpu = stand_in("90")
    gpu.registers = 160
    with pytest.raises(ct.TileDriverError, match=r"160 registers .* 168"):
        ct.launch(None, (1,), double, (COUNT, COUNT.copy()))
    assert not gpu.seen("launch")


def test_graph_capture_takes_gpu_arrays_and_refuses_the_rest_unharmed(stand_in):
    gpu = stand_in("80")
    x, stream, other = gpu.array(COUNT), gpu.stream(), gpu.stream()
    driver.call("cuStreamBeginCapture", stream, driver.api().CUstreamCaptureMode(0))
    ct.launch(stream, (1,), double, (x, x))
    for kernel, first in ((double, COUNT), (first_of_each, [x])):
        with pytest.raises(ct.TileArgumentError, match="cannot be captured"):
            ct.launch(stream, (1,), kernel, (first, x))
    with pytest.raises(ct.TileArgumentError, match="'x' is pending on a stream outside"):
        ct.launch(stream, (1,), double, (GpuArray(x.host, stream=other), x))
    driver.call("cuStreamEndCapture", stream)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_spawn(stand_in):
    x = stand_in("80").array(COUNT)
    ct.launch(None, (1,), double, (x, x))
    if not (child := os.fork()):
        try:
            ct.launch(None, (1,), double, (x, x))
        except ct.TileDriverError as error:
            os._exit(int("spawn" not in str(error)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_timing_restores_the_arrays_and_frees_its_memory(stand_in, monkeypatch):
    monkeypatch.setattr("tilec.runtime.timing.MAX_RUNS", 5)
    gpu = stand_in("80")
    x = gpu.array(COUNT)
    assert ct.benchmark(None, (1,), double, (x, x)) > 0
    assert (x.host == COUNT).all() and len(gpu.seen("launch")) == 6 and len(gpu.regions()) == 1
