"""A block that is alone on its SM must keep memory busy by itself."""

import functools

import numpy as np
import pytest

import tilec as ct
from benchmarks import sass
from tests.peers import import_peer
from tests.workloads import ZERO, Int, empty


@ct.kernel
def centred_column_sums(x, y, centred, sums, ROWS: Int):
    acc = ct.zeros((1, 4096), ct.float32)
    for i in range(ct.bid(0) * ROWS, (ct.bid(0) + 1) * ROWS):
        row = ct.load(x, (i, 0), (1, 4096)).astype(ct.float32)
        row *= ct.load(y, (i, 0), (1, 4096)).astype(ct.float32)
        acc += row
        ct.store(centred, (i, 0), (row - ct.sum(row) * (1 / 4096)).astype(centred.dtype))
    ct.store(sums, (ct.bid(0), 0), acc)


@ct.kernel
def row_energy(x, out):
    acc = ct.zeros((1, 2048), ct.float32)
    for j in range(ct.cdiv(x.shape[1], 2048)):
        piece = ct.load(x, (ct.bid(0), j), (1, 2048), padding_mode=ZERO).astype(ct.float32)
        acc += piece * piece
    ct.store(out, (ct.bid(0),), ct.sum(acc, 1))


def build(kernel, *args, sm=90, blocks=64):
    """The compiled kernel, its instructions, and those of its one loop."""
    import_peer("triton")
    compiled = ct.compile(kernel, args, arch=f"sm_{sm}", grid=(blocks,))
    program = sass.disassemble(compiled.cubin)
    (body,) = program.loops()
    return compiled, program.code, [program.code[i] for i in sorted(body)]


@functools.cache
def column_sums(sm):
    squares, sums = (empty(4096, 4096) for _ in range(3)), empty(132, 4096, dtype=np.float32)
    return build(centred_column_sums, *squares, sums, 31, sm=sm, blocks=132)


def energy(length, rows=64):
    return build(row_energy, empty(rows, length), empty(rows, dtype=np.float32), blocks=rows)


def loads_come_first(loop):
    """Whether each load of an iteration starts before its arithmetic does."""
    loads = [i for i, x in enumerate(loop) if x.name in ("LDG", "LDGSTS")]
    return max(loads) < min(i for i, x in enumerate(loop) if x.name in ("FADD", "FMUL", "FFMA"))


def bytes_in_flight(compiled, loop):
    """A wait leaves some groups of copies pending, and the iteration adds its own."""
    (wait,) = (x for x in loop if x.op == "DEPBAR.LE")
    each = sum(x.bits // 8 for x in loop if x.name == "LDGSTS") * compiled.threads
    return (int(wait.operands.split()[-1], 16) + 1) * each


@pytest.mark.parametrize("sm", [pytest.param(80, marks=pytest.mark.long), 90])
def test_a_loop_over_rows_keeps_32_kb_in_flight(sm):
    compiled, _, loop = column_sums(sm)
    assert bytes_in_flight(compiled, loop) >= 32 * 1024
    assert max(i for i, x in enumerate(loop) if x.name == "LDGSTS") < len(loop) / 2


def test_without_asynchronous_copies_the_next_row_is_asked_for_first():
    assert loads_come_first(column_sums(75)[2])


@pytest.mark.parametrize("sm", [75, 90])
def test_one_float32_store_does_not_narrow_the_loads_in_a_loop(sm):
    widths = sass.global_bits(column_sums(sm)[1])
    assert all(bits == [128] for bits in widths.values()), widths


def test_a_block_that_walks_along_a_row_is_not_one_waiting_warp():
    compiled, _, loop = energy(8192)
    assert compiled.threads >= 128 and bytes_in_flight(compiled, loop) >= 28 * 1024


@pytest.mark.long
def test_many_short_rows_leave_room_for_many_blocks():
    compiled, _, loop = energy(8192, rows=4096)
    assert bytes_in_flight(compiled, loop) == 8 * 1024 and compiled.shared_bytes < 13 * 1024


def test_rows_that_are_not_aligned_are_not_waited_for_to_be_packed():
    _, _, loop = energy(50257)
    assert loads_come_first(loop) and not any(x.name == "PRMT" for x in loop)
