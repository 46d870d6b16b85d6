"""`autotune`, over a stand-in GPU whose clock the tests set."""

import copy
import pickle
import shutil
from pathlib import Path
from typing import Annotated
from unittest import mock

import jax
import numpy as np
import pytest
import torch

import tilec as ct
from tests.stand_in import GpuArray
from tests.stand_in.libraries import LIBRARIES, posing
from tilec.runtime import cache, launching, variants
from tilec.runtime.cuda import driver
from tilec.tune import exhaustive_search, ranking


@ct.kernel
def increment(x, TILE: ct.Constant[int], by=1.0):
    ct.static_assert(TILE > 16, "the tile is too small")
    ct.store(x, ct.bid(0), ct.load(x, ct.bid(0), TILE) + by)


CONFIGS = [{"TILE": 16}, {"TILE": 32}, {"TILE": 128, "occupancy": 2}, {"TILE": 256}]


def tuned(key=None, configs=CONFIGS, **options):
    return ct.autotune(configs, key, **options)(increment)


def grid_for(n):
    return lambda config: (ct.cdiv(n, config["TILE"]),)


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("tilec.runtime.timing.MIN_RUNS", 2)
    monkeypatch.setattr("tilec.runtime.timing.MAX_RUNS", 2)


@pytest.fixture
def gpu(stand_in, monkeypatch):
    """A launch is the faster, the nearer it is to two blocks."""
    gpu = stand_in("80")
    monkeypatch.setattr(driver, "seconds_between", lambda *_: 1e-6 * (1 + abs(blocks(gpu)[-1] - 2)))
    return gpu


def blocks(gpu):
    return [launch["grid"][0] for launch in gpu.seen("launch")]


@pytest.fixture
def searches():
    with mock.patch.object(ranking, "rank", wraps=ranking.rank) as spy:
        yield spy


def test_the_fastest_runs_once_and_a_failure_keeps_its_reason(gpu, searches):
    kernel, x = tuned(), gpu.array(np.zeros(250, np.float32))
    ct.launch(None, grid_for(250), kernel, (x,))
    assert set(blocks(gpu)) == {8, 2, 1} and blocks(gpu)[-1] == 2 and (x.host == 1).all()
    result = kernel.tune(None, grid_for(250), (x, 5.0))
    assert [m.config for m in result.successes] == [CONFIGS[2], CONFIGS[3], CONFIGS[1]]
    ((config, kind, message),) = result.failures
    assert (config, kind) == (CONFIGS[0], ct.TileStaticAssertionError) and "too small" in message
    ct.bind(None, grid_for(250), kernel, (x, 5.0))()
    assert searches.call_count == 1 and (x.host == 6).all()

    gpu.events.clear()  # As in another process.
    assert tuned().tune(None, grid_for(250), (x,)) == result and not blocks(gpu)


@pytest.mark.parametrize(
    ("key", "expected"),
    [(None, 2), ("x", 2), ([], 1), (["by"], 3), (lambda x, by: [len(x) > 100, by > 0, x.dtype], 2)],
)
def test_sizes_fall_into_buckets(searches, key, expected):
    kernel = tuned(key)
    for n, by in (256, 3), (129, 4), (200, 5), (257, 8), (400, 0):
        with ct.device("interpreter"):
            ct.launch(None, grid_for(n), kernel, (x := np.zeros(n, np.float32), by))
        assert (x == by).all()
    assert searches.call_count == expected
    with ct.device("interpreter"):
        ct.launch(None, grid_for(256), kernel, (np.zeros(256), 3))
    assert searches.call_count == expected + 1


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_warm_launch_checks_and_chooses_nothing(gpu, monkeypatch, library):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    gpu.simulate, kernel = False, tuned(configs=CONFIGS[2:])
    x, y = (LIBRARIES[library](gpu.array(np.zeros(256, np.float32)).host) for _ in range(2))
    ct.launch(None, grid_for(256), kernel, (x, 1.0))
    gpu.events.clear()
    with mock.patch.object(launching, "prepare", side_effect=AssertionError):
        ct.launch(None, grid_for(256), kernel, (y, 2.0))
    assert blocks(gpu) == [2]


@ct.kernel
def rows(x, ORDER: ct.Constant[str], TILE: ct.Constant[int] = 256):
    """In the order "F", a block takes a column, and wastes most of each sector."""
    index = ct.bid(0), 0
    ct.store(x, index, ct.load(x, index, (1, TILE), order=ORDER) + 1, order=ORDER)


def test_the_model_prunes_and_with_no_gpu_decides(gpu):
    gpu.simulate = False
    kernel = ct.autotune([{"ORDER": "F"}, {"ORDER": "C"}], timed=1)(rows)
    x = gpu.array(np.zeros((256, 256), np.float32))
    meta = torch.empty(256, 256, device="meta")
    best = ct.compile(kernel, (meta,), "sm_80", grid=(256,))
    assert best.ptx == ct.compile(rows, (meta, "C"), "sm_80").ptx and not blocks(gpu)
    with ct.device("sim:sm_80"):
        assert kernel.tune(None, (256,), (x,)).best.estimated and not blocks(gpu)
    result = kernel.tune(None, (256,), (x,))
    assert [(m.config["ORDER"], m.estimated) for m in result.successes] == [("C", False)]
    assert result.pruned[0].config["ORDER"] == "F" and "1 pruned" in str(result)
    assert len(blocks(gpu)) == 1 + result.best.num_samples  # One warms up.


def test_another_size_of_the_bucket_passes_over_a_winner_that_refuses_it(searches):
    @ct.autotune([{"TILE": 8}, {"TILE": 4}])
    @ct.kernel
    def fill(x: Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(0,))], TILE: ct.Constant):
        ct.static_assert(x.shape[0] % TILE == 0)
        ct.store(x, ct.bid(0), ct.full(TILE, TILE, x.dtype), check_bounds=False)

    with ct.device("interpreter"):
        for n, tile in (16, 8), (0, 8), (12, 4):
            ct.launch(None, grid_for(n), fill, (x := np.zeros(n),))
            assert (x == tile).all()
        with pytest.raises(ct.TileStaticAssertionError) as caught:
            ct.launch(None, grid_for(13), fill, (np.zeros(13),))
    assert searches.call_count == 1 and "All 2 configurations" in caught.value.__notes__[0]


def test_a_search_that_met_a_passing_failure_is_not_stored(gpu, searches):
    def grid(config):
        if config["TILE"] == 128 and searches.call_count < 2:
            raise MemoryError
        return grid_for(256)(config)

    x = gpu.array(np.zeros(256, np.float32))
    winners = [tuned().tune(None, grid, (x,)).best.config["TILE"] for _ in range(2)]
    assert winners == [256, 128]


def test_a_stored_ranking_of_format_1_is_found_by_another_compiler(gpu, monkeypatch, tmp_path):
    shutil.copytree(Path(__file__).parent / "ranking_format_1", tmp_path / "cache")
    monkeypatch.setattr(cache, "compiler_digest", lambda: "a later release")
    x = gpu.array(np.zeros(200, np.float32))
    with mock.patch.object(variants, "_generate", side_effect=AssertionError):
        result = tuned().tune(None, grid_for(200), (x,))
    assert result.best.config == CONFIGS[2] and len(result.failures) == 1 and not blocks(gpu)


def test_clusters_of_different_sizes_are_timed_apart(gpu):
    x = gpu.array(np.zeros(256, np.float32))
    space = [{"num_ctas": 1}, {"num_ctas": 2}]
    exhaustive_search(space, None, lambda _: (2,), increment, lambda _: (x, 128), dict, quiet=True)
    assert len(cache.entries(["tuning"])) == 2


@pytest.mark.long
def test_wrong_configurations_fail_by_name_and_touch_nothing_outside_the_array(gpu):
    tiles = [-32, 32.5, "32", None, 2**40, 64, 128]
    grids = {64: (-1,), 128: (1000,)}  # The last has far more blocks than the array needs.
    kernel = tuned(configs=[{"TILE": tile} for tile in tiles], timed=None)
    memory = gpu.array(np.zeros(300, np.float32)).host
    x = GpuArray(memory[100:200])

    def grid(config):
        return grids.get(config["TILE"], (1,))

    ct.launch(None, grid, kernel, (x,))
    assert memory.tolist() == [0] * 100 + [1] * 100 + [0] * 100
    failures = kernel.tune(None, grid, (x,)).failures
    assert [config["TILE"] for config, _, _ in failures] == tiles[:-1]
    assert all(issubclass(kind, ct.TileError) and message for _, kind, message in failures)


def launch_with(key):
    ct.launch(None, (1,), tuned(key), (np.ones(1),))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ct.autotune(increment), "takes a list of configurations"),
        (lambda: ct.autotune(CONFIGS)(increment._pyfunc), "goes over @tilec.kernel"),
        (lambda: tuned(configs=[]), "no configuration"),
        (lambda: tuned(configs=[128]), "is a dict"),
        (lambda: tuned(configs=[{"num_warps": 4}]), "'num_warps', which is no parameter or hint"),
        (lambda: tuned(configs=[{"TILE": 32}, {"by": 2}]), "lacks TILE"),
        (lambda: tuned(configs=[{"occupancy": 0}]), "occupancy must be"),
        (lambda: tuned("TILE"), "key has 'TILE', but increment is launched with x, by"),
        (
            lambda: tuned(lambda x: x.shape),
            r"key takes \(x\), but increment is launched with x, by",
        ),
        (lambda: launch_with(key=lambda x, by: (n for n in x.shape)), "key returned a generator"),
        (lambda: launch_with(key=lambda x, by: (1, {"n": len(x)})), "key returned a dict"),
        (lambda: tuned(timed=0), "timed must be"),
        (lambda: tuned()(1), "tilec.launch"),
        (lambda: ct.launch(None, (1,), tuned(), (1, 2, 3)), r"takes 1 to 2 arguments \(x, by\)"),
        (lambda: ct.launch(None, (1,), tuned(), np.ones(1)), "must be a tuple"),
        (lambda: ct.launch(None, (1,), tuned(), ({},)), "argument 'x'"),
        (lambda: ct.launch(None, lambda _: 1, tuned(), (np.ones(1),)), "the grid must be"),
        (lambda: ct.compile(tuned(), (np.ones(1),)), "needs grid="),
        (lambda: ct.compile_adjoint(tuned(), (), wrt="x", grid=(1,)), r"pass its \.kernel"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError, ct.TileArgumentError), match=message):
        mistake()


@ct.autotune([{"TILE": 32}, {"TILE": 128}], key="x")
@ct.kernel
def by_block(x, TILE: ct.Constant[int], out):
    """Its result shows the configuration, as random numbers may."""
    ct.store(out, ct.bid(0), ct.load(x, ct.bid(0), TILE) ** 2 * (ct.bid(0) + 1))


def dims(x, tile):
    return ct.cdiv(len(x), tile)


X = np.arange(256, dtype=np.float32)
FACTORS = X // 128 + 1


def test_under_torch(gpu, searches):
    op = ct.torch.torch_kernel(by_block, launch_dims=dims)
    assert copy.deepcopy(op) is op and pickle.loads(pickle.dumps(op)) is op
    x = torch.tensor(X, requires_grad=True)
    with posing(gpu, lambda _: 0):
        (y,) = op(x)
        with ct.device("interpreter"):  # Which would choose another.
            (gradient,) = torch.autograd.grad(y.sum(), x)
    assert (
        y.tolist() == (X**2 * FACTORS).tolist() and gradient.tolist() == (2 * X * FACTORS).tolist()
    )
    traced = torch.compile(lambda x: op(x)[0].sum(), fullgraph=True, backend="aot_eager")
    assert torch.equal(torch.autograd.grad(traced(x[:200]), x)[0][:200], gradient[:200])
    assert searches.call_count == 1


def test_under_jax_a_trace_takes_the_estimates_until_there_are_timings(gpu):
    unsearched = ct.autotune(by_block.configs, "x")(by_block.kernel)
    f = ct.jax.jax_kernel(unsearched, launch_dims=dims)
    jax.make_jaxpr(jax.grad(lambda x: f(x)[0].sum()))(X)
    assert not blocks(gpu)
    assert (f(X)[0] == X**2 * FACTORS).all() and set(blocks(gpu)) == {8, 2}
    gpu.events.clear()
    gradient = jax.jit(jax.grad(lambda x: f(x)[0].sum()))(X[:200])
    assert (gradient == (2 * X * FACTORS)[:200]).all() and set(blocks(gpu)) == {2}


@pytest.mark.long
def test_a_plain_launch_runs_between_two_graphs():
    @torch.compile(backend="eager")
    def squares(x):
        ct.launch(None, grid_for(32), by_block, (x + 1, out := torch.empty_like(x)))
        return out

    with ct.device("interpreter"):
        assert squares(torch.ones(32)).tolist() == [4] * 32


def test_outputs_cannot_follow_the_configuration():
    op = ct.torch.torch_kernel(by_block, launch_dims=dims, output_dims=dims)
    with pytest.raises(ct.TileArgumentError, match="depend on its configuration"):
        op(torch.ones(256))
