"""The arithmetic from rows to bars, the SASS reader on worked listings, and the page."""

import csv
import math
import shutil
from xml.etree import ElementTree

import pytest

from benchmarks import builds, figures, page, sass
from benchmarks.bars import bars_table
from benchmarks.rows import stored_settings
from benchmarks.workloads import CASES
from tests.peers import import_peer


def row(workload, compiler, microseconds, compile_s=0.2):
    names = {"workload": workload, "arch": "sm_90", "compiler": compiler, "bound": "DRAM"}
    return names | {"microseconds": microseconds, "compile_s": compile_s}


def test_bars_compare_with_the_best_peer_by_each_measure():
    rows = [
        row("softmax", "cutile", 200),
        row("softmax", "triton", 100, 0.05),  # Its time is not of the same arithmetic.
        row("softmax", "tilec", 100, 0.1),
        row("matmul_128x256", "cutile", 900),
        row("matmul_128x256", "triton-ws", 100, 1.0),
        row("matmul_128x256", "tilec", 128, 0.025),
    ]
    bars = figures.time_bars(rows) + figures.compile_bars(rows)
    assert [bar.figure for bar in bars] == pytest.approx([0.8, 1.28, 0.5, 2])
    assert [bar.met for bar in bars] == [True, False, True, False]
    assert bars_table(bars).count("MISSED") == 2
    slower, later = figures.losses(rows).split("\n\n")
    assert "triton-ws" in slower and "softmax" not in slower and "softmax sm_90 (2.0)" in later


def test_each_suite_has_its_own_mean_and_bars():
    times = {"sm_90": 50, "sm_100": 108}
    rows = [
        row("add", compiler, us) | {"arch": arch}
        for arch, ours in times.items()
        for compiler, us in (("cutile", 100), ("tilec", ours))
    ]
    found = [(bar.figure, bar.met) for bar in figures.time_bars(rows)]
    assert found == [(0.5, True), (0.5, True), (pytest.approx(1.08), False), (1.08, True)]


def test_every_case_has_rows_from_both_peers():
    for name, sm in CASES:
        assert {*map(builds.family, stored_settings(name, sm))} == {"cutile", "triton", "tilec"}


def test_the_search_returns_to_a_setting_after_another_has_changed():
    import_peer("triton")
    from benchmarks.sweep import descend

    times = {(3, 4): 12, (2, 4): 10, (4, 4): 11, (2, 8): 9, (3, 8): math.inf, (4, 8): 7}
    priced = []

    def cost(point):
        priced.append((point["stages"], point.get("warps", 4)))
        return times[priced[-1]]

    assert descend({"stages": (3, 2, 4), "warps": (None, 8)}, cost) == {"stages": 4, "warps": 8}
    assert sorted(priced) == sorted(times)


def test_a_peer_s_cache_key_follows_the_functions_that_its_kernel_calls(monkeypatch):
    import_peer("triton")
    from benchmarks.twins import attention

    def key(name):
        return repr(builds.recipe("triton", name, 90, {})[1])

    before = key("attention_128x64"), key("matmul_128x128")
    assert key("attention_128x128") != before[0]
    monkeypatch.setattr(attention, "reweigh", attention.score_gradient)
    assert key("attention_128x64") != before[0] and key("matmul_128x128") == before[1]


def program(text):
    lines = (line.strip() for line in text.strip().splitlines())
    return sass.Program("\n".join(x if x.endswith(":") else f"/*0000*/ {x} ;" for x in lines))


def test_the_hot_loop_is_the_inner_one_and_a_copy_loop_is_apart():
    code = program("""
        .L_copy:
        LDGSTS.E.128 [R1], [R2.64]
        @P0 BRA `(.L_copy)
        .L_tile:
        MOV R4, RZ
        .L_step:
        QGMMA.64x128x32.F32.E4M3.E4M3 R24, gdesc[UR4], R24, gsb0
        LDL R3, [R1]
        @P1 BRA `(.L_step)
        @P2 BRA `(.L_tile)
        EXIT
    """)
    loop = sass.describe(code.hot_loop())
    assert (loop.instructions, loop.flops, loop.spill_accesses) == (3, 2 * 16 * 128 * 32, 1)
    assert code.copy_loops("LDGSTS") == [2]


def test_a_load_is_in_flight_until_it_is_used():
    code = program("""
        LDG.E.128 R4, desc[UR4][R2.64]
        LDG.E.64 R8, desc[UR4][R2.64+0x10]
        FADD R0, R7, R7
        LDG.E R10, desc[UR4][R2.64+0x20]
        EXIT
    """)
    assert sass.loads_in_flight(code) == 24


def test_writing_replaces_only_the_generated_parts(tmp_path):
    file, rows = tmp_path / "performance.md", [{"workload": "add", "bound": "L2, then DRAM"}]
    shutil.copy(page.DOCS / file.name, file)
    for text in ("first figures", r"second \1 figures"):
        parts = dict.fromkeys(("bars", "losses", "launches", "counts"), text)
        page.write(parts, {"add sm_80": 0.5, "add sm_90": 1.25}, rows, tmp_path)
    written = file.read_text()
    assert written.count(text) == 4 and "first figures" not in written and "## Method" in written
    bars = ElementTree.parse(tmp_path / "performance.svg").findall("{*}rect")[1:]
    assert [float(bar.get("width")) / page.UNIT for bar in bars] == [0.5, 1.25]
    assert [*csv.DictReader((tmp_path / "performance.csv").read_text().splitlines())] == rows
