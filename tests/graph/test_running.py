"""How compiled graphs run: on a GPU's driver, in each of torch's modes, and in a second process."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import tilec as ct
from tests.stand_in.libraries import posing
from tilec.graph.backend.segment import Segment
from tilec.ops import tuner
from tilec.runtime import launching
from tilec.torch import torch_kernel

long = pytest.mark.long


@pytest.fixture
def gpu(stand_in):
    torch.compiler.reset()
    return stand_in("90")


def segment_of(function, *args, **options):
    """The function that runs the graph, and its inputs. torch could not trace tensors that pose."""
    with (
        ct.device("interpreter"),
        mock.patch.object(Segment, "run", autospec=True, side_effect=Segment.run) as run,
    ):
        torch.compile(function, backend="tilec", **options)(*args)
    (segment, *values), _ = run.call_args
    return segment.run, values


def step(x, w, cache):
    cache[:, x.shape[0] : x.shape[0] + 1] = x[:1].T
    return (x[1:] @ w).softmax(0)


@long
def test_a_new_size_launches_what_the_checked_path_would(gpu):
    def inputs(rows):
        return (
            torch.randn(rows, 64).half(),
            torch.randn(64, 64).half() / 8,
            torch.zeros(64, 128).half(),
        )

    first = inputs(21)
    torch._dynamo.mark_dynamic(first[0], 0)
    run, values = segment_of(step, *first)
    places = [next((i for i, x in enumerate(first) if x is value), None) for value in values]
    for rows in (21, 64, 33, 100):
        ours = inputs(rows)
        theirs, given = [x.clone() for x in ours], [rows if i is None else ours[i] for i in places]
        wanted = step(*theirs)
        with (
            posing(gpu, lambda _: 0),
            mock.patch.object(launching, "prepare", wraps=launching.prepare) as checked,
        ):
            (found,) = run(*given)
        torch.testing.assert_close((found, ours[2]), (wanted, theirs[2]), atol=2e-3, rtol=1e-2)
        assert checked.called == (rows == 21)
    assert len(gpu.seen("load")) == len(gpu.seen("launch")) // 4


def test_reduce_overhead_replays_a_graph_for_addresses_that_it_has_seen(gpu):
    def accumulate(total, x):
        total.add_(x.cumsum(0).flip(0))

    total, x, other = torch.zeros(40), torch.ones(40), torch.ones(40)
    run, values = segment_of(accumulate, total, x, mode="reduce-overhead")
    total.zero_()
    wanted, scratch = torch.zeros(40), torch.empty(1, 256, dtype=torch.uint8)
    for turn, source in enumerate([x, x, x, x, other, x]):
        accumulate(wanted, source.normal_())
        gpu.events.clear()
        # A GPU's allocator would give the same block again.
        with (
            posing(gpu, lambda _: 0),
            mock.patch.object(torch.Tensor, "new_empty_strided", lambda *_: scratch),
        ):
            run(*(source if value is x else value for value in values))
        torch.testing.assert_close(total, wanted)
        counts = [len(gpu.seen(call)) for call in ("launch", "end capture", "replay")]
        assert counts == {0: [2, 0, 0], 1: [2, 1, 1], 4: [2, 0, 0]}.get(turn, [0, 0, 1])


@long
def test_a_replay_keeps_no_stale_size_position_or_seed(gpu):
    def draw(x, position):
        x.copy_(torch.rand(x.shape) + position)

    memory, seed = torch.zeros(64), torch.zeros((), dtype=torch.int64)
    first = torch.zeros(21)
    run, values = segment_of(draw, first, 5, mode="reduce-overhead", dynamic=True)
    drawn = set()
    for length, position in [(21, 5)] * 3 + [(30, 5)] * 3 + [(30, 7)] * 3 + [(21, 5)]:
        x = memory.zero_()[:length]
        given = [x if value is first else {21: length, 5: position}[value] for value in values]
        # A GPU's allocator would give the seed the same address again.
        with (
            posing(gpu, lambda _: 0),
            mock.patch.object(torch, "randint", lambda *_, **__: seed.random_()),
        ):
            run(*given)
        assert memory.floor().tolist() == [position] * length + [0] * (64 - length)
        drawn.add(x[0].item())
    assert len(drawn) == 10 and len(gpu.seen("replay")) == 7


@long
def test_max_autotune_keeps_the_fastest_tile(compile_strictly, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path))
    timed = []
    monkeypatch.setattr(tuner, "microseconds", lambda x: timed.append(x) or abs(len(timed) - 2))
    a, b = torch.randn(2, 100, 100).half().unbind()
    for _ in range(2):
        torch.compiler.reset()
        with mock.patch.object(launching, "launch", wraps=launching.launch) as launch:
            found = torch.compile(lambda a, b: a @ b, backend="tilec", mode="max-autotune")(a, b)
        torch.testing.assert_close(found, a @ b, atol=2e-2, rtol=1e-2)
        assert launch.call_args.args[2].name == timed[1].kernel.name and len(timed) == 6


@long
def test_max_autotune_times_nothing_that_zeros_would_fail_or_cut_short(
    compile_strictly, monkeypatch
):
    def function(a, table, places, ends):
        # Only a product of few rows takes in a lookup and its assertion.
        return a[:32] @ a + table.gather(0, places - 1), torch._grouped_mm(a, a[None], ends)

    monkeypatch.setattr(tuner, "microseconds", mock.Mock(side_effect=AssertionError))
    a, ends = torch.ones(128, 128).bfloat16(), torch.tensor([128], dtype=torch.int32)
    found = compile_strictly(function, tune=True)(a, a * 2, torch.ones(32, 128, dtype=int), ends)
    assert (found[0] == 130).all() and (found[1] == 128).all()


@ct.kernel
def append(cache, position, row, old):
    at = ct.load(position, 0, ()), 0
    ct.store(old, 0, ct.load(cache, at, (1, 8)).reshape(8))
    ct.store(cache, at, ct.load(row, 0, 8)[None, :])


@pytest.mark.parametrize("how", ["eager", "compiled", pytest.param("launch", marks=long)])
def test_a_kernel_writes_its_argument_in_place(compile_strictly, how):
    op = torch_kernel(
        append, 2, launch_dims=1, output_dims=8, in_out_argnames="cache", in_place=True
    )

    def twice(cache, position, row):
        before = cache[3] + 1
        for i in range(2):
            if how == "launch":
                ct.launch(None, (1,), append, (cache, position + i, row * 2, old := row * 0))
            else:
                same, old = op(cache, position + i, row * 2)
                assert same is cache
        return before, old, cache[:5].sum()

    cache, row = torch.randn(512, 16)[:, ::2], torch.randn(8)
    wanted, function = cache.clone(), twice if how == "eager" else compile_strictly(twice)
    results = wanted[3] + 1, wanted[4].clone(), wanted[:3].sum() + 4 * row.sum()
    wanted[3:5] = row * 2
    torch.testing.assert_close(function(cache, torch.tensor([3]), row), results)
    assert torch.equal(cache, wanted)
    with torch.profiler.profile(record_shapes=True) as profile:
        function(cache, torch.tensor([3]), row)
    assert not [
        x for x in profile.events() if x.name == "aten::copy_" and [512, 8] in x.input_shapes
    ]


PROGRAM = """
import sys, torch, tilec as ct
from tilec.torch import torch_kernel

@ct.kernel
def square(x, out):
    ct.store(out, 0, ct.load(x, 0, 32) ** 2)

op = torch_kernel(square, launch_dims=1)
function = torch.compile(lambda x: op(x * 2)[0].softmax(0)[0], backend="tilec", dynamic=True)
function(torch.randn(int(sys.argv[1]), requires_grad=True)).backward()
print("tilec.codegen.driver" in sys.modules)
"""


@long
def test_a_second_process_compiles_nothing(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    names = os.environ | {"TILEC_CACHE_DIR": str(tmp_path / "cache"), "TILEC_DEVICE": "sim:sm_80"}
    runs = [
        subprocess.check_output(
            [sys.executable, script, n], env=names | {"PYTHONHASHSEED": n}, text=True
        )
        for n in ("21", "23")
    ]
    assert runs == ["True\n", "False\n"]
