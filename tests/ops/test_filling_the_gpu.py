"""Plans for an H100 keep its SMs at work, and read no more than they must."""

import gc
import math
import time

import tilec as ct
from tests.ops.helpers import long
from tilec.ops.attention import plan_attention
from tilec.ops.plan import GpuModel, OpCall
from tilec.ops.products import plan_matmul
from tilec.ops.rowwise import plan_norm, plan_softmax
from tilec.runtime.estimates import read_cubin
from tilec.runtime.refs import Ref, dense_strides
from tilec.speed.paths import Paths

H100 = GpuModel("H100", 90, 132)


def plan(planner, *shapes, transposed=(), **options):
    inputs = tuple(
        Ref(i, ct.float16, shape, dense_strides(shape, (1, 0) if i in transposed else None))
        for i, shape in enumerate(shapes)
    )
    return OpCall(planner, inputs, tuple(options.items()), H100).plan()


def main_launch(*args, **options):
    """The blocks and the machine code of the first launch."""
    launch = plan(*args, **options).launches[0]
    compiled = ct.compile(launch.kernel, launch.args, "sm_90", grid=launch.grid)
    binary = read_cubin(compiled.cubin, compiled.threads, compiled.shared_bytes)
    return math.prod(launch.grid) * compiled.program.split, binary


def test_decoding_one_long_sequence_fills_the_gpu():
    cache = (1, 8, 32768, 128)
    blocks, _ = main_launch(plan_attention, (1, 32, 1, 128), cache, cache, causal=False, scale=None)
    assert blocks >= 0.9 * H100.multiprocessors


def test_softmax_of_a_few_long_rows_fills_the_gpu():
    blocks, binary = main_launch(plan_softmax, (8, 131072), axis=-1)
    assert blocks * binary.threads // 32 >= 256


def test_a_row_that_fits_in_one_sm_is_read_once():
    arguments = plan_norm, (2048, 32768), (32768,), (32768,)
    assert len(plan(*arguments, eps=1e-5, centre=True).launches) == 1
    paths = Paths(main_launch(*arguments, eps=1e-5, centre=True)[1].program)
    loops = [loop for _, loop in paths.loops.values()]
    assert sum(any(x.name in ("LDG", "UTMALDG") for x in loop.code) for loop in loops) <= 1


def test_an_awkward_count_of_tiles_keeps_wide_tiles_and_full_waves():
    """144 tiles of 128x256 waste a wave. Tiles of 128x64 ask L2 for over twice what it gives."""
    blocks, binary = main_launch(plan_matmul, (2048, 4096), (4096, 2304), transposed=[1])
    signs = "HGMMA.64x128", "HGMMA.64x192", "HGMMA.64x256", "MULTICAST"
    assert any(sign in x.op for sign in signs for x in binary.program.code)
    assert blocks / (H100.multiprocessors * math.ceil(blocks / H100.multiprocessors)) >= 0.85


def test_heads_rows_and_tiles_are_not_padded_to_powers_of_two():
    (launch,) = plan(plan_attention, *[(4, 16, 2048, 80)] * 3, causal=True, scale=None).launches
    assert {launch.args[9].features, launch.args[9].values} == {80}
    (launch,) = plan(plan_softmax, (4096, 12288), axis=-1).launches
    assert (1, 12288, 1) in launch.args
    (launch,) = plan(plan_matmul, (200, 4096), (4096, 28672), transposed=[1]).launches
    assert launch.args[3][0] == 208


def test_a_launch_that_adds_up_parts_starts_early_and_waits_first():
    first, second = plan(plan_matmul, (3, 40000), (40000, 24)).launches
    assert second.starts_early and not first.starts_early
    ptx = ct.compile(second.kernel, second.args, "sm_90").ptx
    assert ptx.index("griddepcontrol.wait") < ptx.index("ld.global") and ".nc" not in ptx


@long
def test_planning_a_new_shape_costs_far_less_than_a_compilation():
    gc.collect()  # Or a full collection of what earlier tests left may fall within the timing.
    start = time.process_time()
    plans = [plan(plan_matmul, (rows, 4096), (4096, 6144)) for rows in range(1, 4000, 97)]
    planning, launch = (time.process_time() - start) / len(plans), plans[-1].launches[0]
    start = time.process_time()
    assert ct.compile(launch.kernel.replace_hints(occupancy=1), launch.args, "sm_90").cubin
    assert planning < (time.process_time() - start) / 10
