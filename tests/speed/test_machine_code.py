"""Reading machine code: written by hand here, and then as `ptxas` makes it."""

import re

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import matmul
from tilec.codegen import timing
from tilec.codegen.target import CARDS
from tilec.runtime.estimates import problem_of, read_cubin
from tilec.runtime.refs import Ref
from tilec.speed import warp, work
from tilec.speed.paths import Paths
from tilec.speed.sass import Binary, Instruction, Program

H100 = CARDS[90]
PRODUCT = "HGMMA.64x128x16.F32 R24, gdesc[UR4], R24, gsb0"


def program(*lines):
    return Program("\n".join(x if x.endswith(":") else f"/*0000*/ {x} ;" for x in lines))


def instruction(op, operands="", stall=1, sets=7, awaits=()):
    mask = sum(1 << board for board in awaits)
    return Instruction(op, operands, control=stall | sets << 5 | 7 << 8 | mask << 11)


def test_stalls_add_up_and_a_pipe_limits():
    assert warp.time_loop([instruction("FFMA", stall=4)] * 10, H100, 1).latency == 40
    assert warp.time_loop([instruction("LOP3")] * 10, H100, 1).latency == 20
    assert warp.demands([instruction("MUFU.EX2")] * 10, H100, 8)[timing.SPECIAL] == 160


def test_waits_for_memory_are_counted():
    load, use = instruction("LDG.E", sets=0), instruction("FADD", awaits=[0])
    work = [instruction("FFMA", stall=10)] * 100
    assert warp.time_loop([load, use, load, use, *work], H100, 1).waits == 2
    plain, early = (warp.time_loop(x, H100, 1) for x in ([load, use, *work], [use, load, *work]))
    assert plain.waits == early.waits == 1 and plain.apart > 0.9 and early.apart < 0.1


@pytest.mark.parametrize("pending", [0, 1, 3])
def test_copies_run_ahead_by_the_groups_left_pending(pending):
    wait = instruction("DEPBAR.LE", f"SB0, 0x{pending}")
    code = [wait, instruction("LDGSTS.E.128"), instruction("LDGDEPBAR")]
    assert warp.time_loop(code, CARDS[80], 4).waits == 1 / (pending + 1)


def test_a_product_in_flight_hides_the_work_beside_it():
    def latency(pending):
        code = program(PRODUCT, f"WARPGROUP.DEPBAR.LE gsb0, 0x{pending}", *["FADD R0"] * 30).code
        return warp.time_loop(code * 4, H100, 4).latency / 4

    assert latency(0) > 64 + warp.WGMMA_LATENCY + 30 and latency(1) < 85


def test_the_usual_path_passes_by_exits_slow_paths_and_the_producer():
    paths = Paths(program(
        "@P0 EXIT", "@P1 BRA `(.L_copy)",
        ".L_top:", "SYNCS.PHASECHK.TRANS64.TRYWAIT P0", "@!P0 BRA `(.L_top)",
        PRODUCT, "@P2 BRA `(.L_fast)", "CALL.REL.NOINC `($slow)",
        ".L_fast:", "@P3 BRA `(.L_top)", "STG.E.128 [R2], R4", "EXIT",
        ".L_copy:", "SYNCS.PHASECHK.TRANS64.TRYWAIT P0", "UTMALDG.2D [UR4]",
        "@P0 BRA `(.L_copy)", "EXIT",
    ))  # fmt: skip
    (loop,), (producer,) = paths.usual.inner, paths.aside
    assert [x.name for x in loop.code] == ["SYNCS", "BRA", "HGMMA", "BRA", "BRA"]
    assert "STG" in [x.name for x in paths.usual.code] and producer.code[1].name == "UTMALDG"


def product_problem(tiles, grid=(1, 1), size=4096):
    args = [Ref.dense(i, ct.float32 if i == 2 else ct.float16, (size, size)) for i in range(3)]
    return problem_of(matmul, grid, (*args, *tiles)), (*args, *tiles)


@pytest.mark.parametrize(("peeled", "unrolled"), [(0, 1), (1, 1), (0, 4), (4, 2)])
def test_unrolling_and_peeling_keep_the_products(peeled, unrolled):
    code = program(*[PRODUCT] * peeled, ".L_k:", *[PRODUCT] * unrolled, "@P0 BRA `(.L_k)", "EXIT")
    found = work.describe(Binary(code, 90, 128, 128, 0, 0, 0, 1), product_problem((64, 128, 16))[0])
    assert sum(x.trips * x.busy.get(timing.TENSOR, 0) for x in found.stretches) == 256 * 64


@pytest.mark.parametrize("sm", [pytest.param(80, marks=pytest.mark.long), 90])
def test_a_cubin_tells_what_its_compiler_says(sm):
    problem, args = product_problem((128, 128, 64), (32, 32))
    compiled = ct.compile(matmul, args, f"sm_{sm}")
    binary = read_cubin(compiled.cubin, dynamic_shared=compiled.shared_bytes)
    assert (binary.sm, binary.threads) == (sm, compiled.threads)
    assert (binary.registers, binary.stack_bytes) == (compiled.assembly.registers, 0)
    loop = max(work.describe(binary, problem).stretches, key=lambda x: x.trips)
    assert (loop.trips, loop.loaded) == (64, 32768)
    assert loop.busy[timing.TENSOR] == 128 * 128 * 64 / CARDS[sm].tensor_fmas
    # All stages but one are being filled. The compiler may cut K finer than the kernel does.
    stages = int(re.search(r"(\d) stages", compiled.schedules[0])[1])
    stage_bytes = 1 << (compiled.shared_bytes // stages).bit_length() - 1
    assert loop.loaded / loop.waits == pytest.approx((stages - 1) * stage_bytes)


@ct.kernel
def double(x, out):
    ct.store(out, ct.bid(0), 2 * ct.load(x, ct.bid(0), 1024))


@pytest.mark.parametrize("arch", ["sm_61", "sm_90"])
def test_the_report_has_a_time_with_a_grid_or_without(arch):
    args = np.empty(2**26, np.float32), np.empty(2**26, np.float32)
    given, guessed = (ct.compile(double, args, arch, grid=x) for x in ((2**16,), None))
    least = 2**29 / CARDS[int(arch[3:])].dram_gb_s / 1e3
    assert least < given.estimate.microseconds < 1.25 * least
    assert guessed.estimate.microseconds == pytest.approx(given.estimate.microseconds)
    assert "of the peak of DRAM, bound by DRAM" in given.report()
    assert "65536 blocks like the first" in guessed.report()


def test_a_loop_that_only_writes_sums_out_runs_once_for_each_tile():
    args = [np.empty((4096, 4096), np.float16) for _ in range(3)]

    def build(number):
        kernel = matmul.replace_hints(num_ctas=1, schedule=number)
        return ct.compile(kernel, (*args, 128, 256, 64), "sm_100", grid=(32, 16))

    forms = [line.split(",")[0] for line in build(0).schedules]
    looping, plain = (build(forms.index(x)).estimate for x in ("persistent", "tcgen05"))
    assert 0.6 < looping.microseconds / plain.microseconds < 1.1


def test_a_short_loop_that_fills_a_tile_does_not_hide_the_products_around_it():
    fill = ".L_x_1:", "STS [R2], RZ", "@P0 BRA `(.L_x_1)"
    code = program(".L_x_0:", *fill, PRODUCT, "@P1 BRA `(.L_x_0)", "EXIT")
    (loop,) = Paths(code).usual.inner
    assert not loop.inner and [x.name for x in loop.code] == ["STS", "BRA", "HGMMA", "BRA"]
