"""The counters, on access patterns whose cost is known."""

import numpy as np
import pytest

from tests.sim.kernels import run, words

VECTORS = {4: "b32 {}, %t", 8: "v2.b32 {}, {{%t, %t}}", 16: "v4.b32 {}, {{%t, %t, %t, %t}}"}
FILL = "".join(f"st.shared.u32 [%mine+{row}], 0;" for row in range(0, 4096, 128))


@pytest.mark.parametrize(
    ("size", "stride", "conflicts"),
    [
        (4, 4, 0),
        (4, 8, 1),
        (4, 128, 31),
        (4, 132, 0),
        (8, 8, 0),
        (8, 16, 2),
        (16, 16, 0),
        (16, 32, 4),
        (16, 128, 28),
        (16, 144, 0),
    ],
)
def test_bank_conflicts(size, stride, conflicts):
    body = f"mul.lo.u32 %r0, %t, {stride}; st.shared.{VECTORS[size].format('[%r0]')};"
    assert run(body, blocks=3).bank_conflicts == 6 * conflicts


def test_a_broadcast_and_bytes_of_one_word_do_not_conflict():
    body = "st.shared.u8 [%t], %t; bar.sync 0; ld.shared.u32 %r0, [smem];"
    assert run(body).bank_conflicts == 0


@pytest.mark.parametrize(("stride", "conflicts"), [(16, 0), (64, 3), (128, 7)])
@pytest.mark.parametrize(
    ("instruction", "phases"),
    [
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r1, %r2}, [%r0]", 2),
        ("stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r0], {%t}", 1),
        ("cp.async.cg.shared.global [%r0], [%arg0], 16", 4),
    ],
)
def test_rows_of_16_bytes_conflict_in_phases_of_eight(instruction, phases, stride, conflicts):
    body = f"{FILL} bar.sync 0; mul.lo.u32 %r0, %t, {stride}; {instruction};"
    assert run(body, words(), threads=32).bank_conflicts == phases * conflicts


@pytest.mark.parametrize(
    ("size", "stride", "start", "moved", "least"),
    [
        (4, 4, 0, 4, 4),
        (4, 4, 4, 5, 4),
        (4, 8, 0, 8, 4),
        (4, 64, 0, 32, 4),
        (16, 16, 0, 16, 16),
        (16, 32, 0, 32, 16),
        (4, 0, 0, 1, 1),
    ],
)
@pytest.mark.parametrize("skip", [0, 16])
def test_sectors(size, stride, start, moved, least, skip):
    store = VECTORS[size].format(f"[%d0+{start}]")
    body = f"mad.wide.u32 %d0, %t, {stride}, %arg0; st.global.{store};"
    counters = run(body, np.zeros(4096, np.uint8)[skip:], threads=32)
    assert (counters.sectors, counters.least_sectors) == (moved, least)


def test_instructions_are_counted_per_warp_and_attributed_to_lines():
    body = """.loc 1 5 1
        @%thread0 ld.global.u32 %r0, [%at0];
        @!%warp0 bra END;
        .loc 1 6 1
        ld.global.u32 %r0, [%at0]; popc.b32 %r0, %r0;
        .loc 1 0 0
        END:"""
    counters = run(body, words(), blocks=2, module='.file 1 "k.py"')
    assert counters.by_opcode["popc.b32"] == 2
    assert counters.count("ld.global") == 6
    first, second = counters.by_source_line["k.py", 5], counters.by_source_line["k.py", 6]
    assert (first.instructions, first.sectors) == (8, 2)
    assert (second.instructions, second.sectors) == (4, 8)
    assert counters.instructions == sum(c.instructions for c in counters.by_ptx_line.values())
