"""A short loop is not yet a fast one: what the instruction counts leave out.

These read the simulator's counters and the machine code. The disassembler comes with Triton.
"""

import functools
import linecache
import math
import re
from dataclasses import replace

import pytest

import tilec as ct
from benchmarks import sass, workloads
from benchmarks.builds import recipe
from benchmarks.rows import measure, stored_settings
from benchmarks.workloads import ALL
from tests.codegen.helpers import grids_as
from tests.peers import import_peer
from tests.workloads import LOG2_E, WORKLOADS, Int, attend, blank, noise
from tilec.codegen.program import GridSize
from tilec.codegen.target import CHIPS
from tilec.runtime.report import access_widths

# Those whose every access is a wide one, and whose tiles leave registers to spare.
PLAIN = [*WORKLOADS, "silu_and_multiply", "decode_attention", "persistent_matmul"]
PLAIN += ["grouped_matmul", "fp8_matmul"]
CASES = [(name, sm) for name, sm in workloads.CASES if name in PLAIN and sm <= 90]
MATMULS = [(name, sm) for name, sm in CASES if "matmul" in name]
STREAMING = [(name, sm) for name, sm in CASES if ALL[name]().block_bytes]
TENSOR = [case for case in CASES if case not in STREAMING]
ATTENTIONS = ["attention_128x128", "attention_128x64"]


@functools.cache
def compiled(name, sm):
    work = ALL[name]()
    return ct.compile(work.kernel, work.args, arch=f"sm_{sm}")


@functools.cache
def disassemble(kernel):
    return sass.disassemble(kernel.cubin)


def machine_code(name, sm):
    return disassemble(compiled(name, sm))


def simulate(work, sm):
    with ct.device(f"sim:sm_{sm}") as simulator, grids_as(GridSize.WHOLE):
        ct.launch(None, work.grid, work.kernel, work.args)
    return simulator.counters


def rows(name, sm, *peers):
    """tilec's row, and those of the peers' labels and settings."""
    import_peer("triton"), import_peer("cuda.tile")
    ours, *theirs = (
        measure(label, name, sm, settings, recipe(label, name, sm, settings)[0]())
        for label, settings in (("tilec", {}), *peers)
    )
    return ours, theirs


def mostly_long(cases, quick):
    """Peers are slow to compile."""
    return [pytest.param(*c, marks=[] if c in quick else pytest.mark.long) for c in cases]


def last_number(instruction):
    return int(re.findall(r"0x\w+", instruction.operands)[-1], 16)


@pytest.mark.parametrize(("name", "sm"), CASES)
def test_no_bank_conflicts_no_wasted_sectors_and_no_narrow_accesses(name, sm):
    work = ALL[name]()
    counters = simulate(work, sm)
    work.check()
    assert counters.bank_conflicts == 0
    assert counters.sectors == counters.least_sectors > 0
    # Only the fields of a list's arrays, which are scalars, are read in narrower pieces.
    narrow = [line for line, bits in access_widths(compiled(name, sm).ptx).items() if bits < 128]
    assert all("[group]" in linecache.getline(*line) for line in narrow)


@pytest.mark.parametrize(("name", "sm"), CASES)
def test_ptxas_keeps_the_accesses_wide_and_spills_nothing_in_the_hot_loop(name, sm):
    code = machine_code(name, sm)
    widths = sass.global_bits(code.code)
    if name == "grouped_matmul":
        del widths["LDG"]  # The list's table.
    assert all(bits == [128] for bits in widths.values())
    assert widths or any(x.name == "UTMALDG" for x in code.code)
    assert not [x for x in code.hot_loop() if x.name in ("LDL", "STL")]
    assert not compiled(name, sm).assembly.notes
    assert sm == 80 or compiled(name, sm).assembly.stack_bytes == 0


@pytest.mark.parametrize(("name", "sm"), MATMULS)
def test_a_matmul_pipeline_is_deep_enough_and_its_products_stay_in_flight(name, sm):
    (tm, tn, tk), code = ALL[name]().tiles, machine_code(name, sm)
    kernel = compiled(name, sm)
    stages = kernel.shared_bytes // ((tm + tn) * tk * (1 if "fp8" in name else 2))
    blocks, _ = CHIPS[sm].occupancy(kernel.threads, kernel.assembly.registers, kernel.shared_bytes)
    assert stages >= 3 or (stages == 2 and blocks >= 2)  # A second block hides the rest.
    wait = "WARPGROUP.DEPBAR" if sm == 90 else "DEPBAR.LE"
    # On sm_90 a wait leaves a product running. On sm_80 it leaves all but two stages filling: one
    # is read, and one is asked for.
    left = [last_number(x) for x in code.hot_loop() if x.op.startswith(wait)]
    assert left and min(left) >= (1 if sm == 90 else min(stages - 2, 1))
    if sm == 90:  # Each stage has a full and an empty mbarrier.
        assert simulate(replace(ALL[name](), grid=(1,)), sm).count("mbarrier.init") >= 6


@pytest.mark.parametrize(
    ("name", "sm"),
    mostly_long(
        [(name, sm) for name, sm in TENSOR if sm == 90],
        [("persistent_matmul", 90)],
    ),
)
def test_no_work_hides_in_the_producer(request, name, sm):
    if name in ("matmul_128x256", "matmul_128x128", "fp8_matmul"):
        reason = "its loop holds each copy twice, to share it with a neighbour or not, and runs one"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    labels, work = stored_settings(name, sm).keys() & {"triton-ws"}, workloads.real(name, sm)
    alike = [("cutile", {}), *((label, {"num_warps": 4, "num_stages": 2}) for label in labels)]
    # A producer that multicasts has more to do, and of the peers only cuTile's does it.
    if ct.compile(work.kernel, work.args, "sm_90", grid=work.grid).program.cluster > 1:
        alike = [("cutile", {"num_ctas": 2})]
    ours, peers = rows(name, sm, *alike)
    loop = ours["loop"]
    own = (loop["instructions"] - loop["mma"]) * 1e6 / loop["flops"]
    if ours["producer_gathers"]:
        assert loop["other_per_mflop"] > own
    else:
        lengths = [row["producer_loop"] for row in peers if not row["producer_gathers"]]
        assert ours["producer_loop"] <= min(filter(None, lengths))


@pytest.mark.parametrize(("name", "sm"), mostly_long(STREAMING, [("add", 80), ("transpose", 90)]))
def test_a_streaming_kernel_keeps_as_many_bytes_in_flight_as_any_peer(name, sm):
    peers = [("cutile", {"occupancy": 4})]
    if name != "softmax":  # Triton has only the approximate one, which is a workload of its own.
        peers.append(("triton", {"num_warps": 1 if name == "silu_and_multiply" else 4}))
    ours, peers = rows(name, sm, *peers)
    assert ours["bytes_in_flight"] >= max(row["bytes_in_flight"] for row in peers) > 0


def beside_a_product(loop):
    """The instructions of one trip that issue while a `wgmma` group is running."""
    running, found = 0, []
    for x in loop * 2:  # The first trip finds what is in flight at the top.
        if x.op.startswith("WARPGROUP.DEPBAR"):
            running = min(running, last_number(x))
        running += bool(x.flops and "gsb0" in x.operands)  # The last product of a group.
        found.append(x if running else None)
    return [x for x in found[len(loop) :] if x]


@pytest.mark.parametrize("name", ATTENTIONS)
def test_the_softmax_overlaps_a_product(name):
    loop = machine_code(name, 90).hot_loop()
    every, hidden = (
        [x for x in part if x.op == "MUFU.EX2"] for part in (loop, beside_a_product(loop))
    )
    assert len(hidden) == len(every) >= 32


@ct.kernel
def masked_in_every_step(q, k, v, out, TM: Int, TN: Int, D: Int):
    i = ct.bid(0)
    query = ct.load(q, (0, i, 0), (1, TM, D)).reshape((TM, D))
    column = ct.zeros((TM, 1), ct.float32)
    state = column - math.inf, column, ct.zeros((TM, D), ct.float32)
    rows = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]
    for j in range(ct.cdiv((i + 1) * TM, TN)):
        cols = j * TN + ct.arange(TN, dtype=ct.int32)[None, :]
        state = attend(query, k, v, state, 0, j, LOG2_E, cols <= rows, TN, D)
    ct.store(out, (0, i, 0), (state[2] / state[1]).astype(out.dtype).reshape((1, TM, D)))


@pytest.mark.parametrize("sm", [pytest.param(80, marks=pytest.mark.long), 90])
def test_the_causal_mask_costs_nothing_in_the_blocks_that_it_does_not_cut(sm):
    shape = (1, 384, 128)
    work = replace(ALL["attention_128x128"](), kernel=masked_in_every_step, scalars=())
    work = replace(work, inputs=noise(shape, shape, shape), out=blank(*shape))

    kernel = ct.compile(work.kernel, work.args, arch=f"sm_{sm}")
    one, two, three = (simulate(replace(work, grid=(n,)), sm).count("selp") for n in (1, 2, 3))
    # Block i has one step on the diagonal and i before it, so a second difference is one of those.
    assert one >= 128 * 128 / 32 and three - 2 * two + one < one / 8
    # The workload's hot loop is written with no mask at all.
    loops = disassemble(kernel).hot_loop(), machine_code("attention_128x128", sm).hot_loop()
    ours, unmasked = (sum(x.name in ("FSEL", "SEL") for x in loop) for loop in loops)
    assert ours <= unmasked < 16


def test_the_persistent_pipeline_runs_on_across_tiles_on_sm_90():
    code, work = machine_code("persistent_matmul", 90), ALL["persistent_matmul"]()
    loops = [[code.code[i] for i in sorted(body)] for body in code.loops()]
    producer = max((b for b in loops if any(x.name == "UTMALDG" for x in b)), key=len)
    consumer = max((b for b in loops if any(x.flops for x in b)), key=len)
    # Over all its tiles, the producer waits only for a free stage, and never for an epilogue.
    assert len(code.copy_loops("UTMALDG")) >= 2
    assert not [x for x in producer if x.name in ("BAR", "UTMASTG") or "EXCH" in x.op]
    assert sum("TRYWAIT" in x.op for x in producer) == 1
    # The consumer frees a tile's last stage before its epilogue writes anything.
    frees = [i for i, x in enumerate(consumer) if x.op.startswith("SYNCS.ARRIVE")]
    writes = [i for i, x in enumerate(consumer) if x.name in ("STSM", "STS", "STG")]
    assert max(frees) < min(writes)
    # The pipeline is set up once, whether a block has one tile or six.
    one, six = (simulate(replace(work, grid=(n,)), 90).count("mbarrier.init") / n for n in (6, 1))
    assert one == six > 0


def test_the_persistent_pipeline_runs_on_across_tiles_on_sm_80():
    code = machine_code("persistent_matmul", 80)
    tile = max(([code.code[i] for i in sorted(body)] for body in code.loops()), key=len)
    assert any(x.name == "STG" for x in tile)
    # No wait in the loop over tiles drains the pipeline, so copies fly during the epilogue.
    assert min(last_number(x) for x in tile if x.op == "DEPBAR.LE") >= 1
