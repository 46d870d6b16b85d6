"""The disk cache saves work, and whatever state it is in, it changes no result."""

import ctypes
import os
import random
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilec as ct
from tests.stand_in import StandIn
from tilec.runtime import cache, ptxas

KEY = cache.digest("key")
SCRIPT = """
import sys, numpy as np, tilec as ct
from helper import value

@ct.kernel
def k(out):
    ct.store(out, 0, value())

ct.launch(None, (1,), k, (out := np.zeros(1, np.int32),))
print(out[0], "llvmlite.binding" in sys.modules)
"""
# Each process launches the same kernels in its own order, and damages and prunes what all share.
RACER = """
import contextlib, random, sys, numpy as np, tilec as ct
from tilec.runtime import cache

def fill(out, value: ct.Constant):
    ct.store(out, 0, value)

rng, cache.MAX_BYTES = random.Random(sys.argv[1]), 2**15
for _ in range(100):
    value = rng.randrange(12)
    ct.launch(None, (1,), ct.kernel(fill), (out := np.full(1, -1, np.int32), value))
    assert out[0] == value
    for path in cache.entries(["program"]):
        if rng.random() < 0.05:
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                file.seek(rng.randrange(300))
                file.write(rng.randbytes(1))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fill(out, value: ct.Constant):
    ct.store(out, 0, value)


@pytest.fixture
def launches_rightly(stand_in):
    """Runs a kernel as a new process would: from the cache, or else from its source."""

    def check(value=7):
        with StandIn("80"):
            ct.launch(None, (1,), ct.kernel(fill), (out := np.zeros(1, np.int32), value))
        assert out[0] == value

    return check


@pytest.mark.parametrize("rounds", [4, pytest.param(200, marks=pytest.mark.long)])
def test_a_damaged_cache_changes_no_result_and_is_mended(folder, launches_rightly, rounds):
    launches_rightly()
    rng, intact = random.Random(rounds), {path: path.read_bytes() for path in folder.iterdir()}
    assert sorted(path.suffix for path in intact) == [".cubin", ".program"]
    for _ in range(rounds):
        for path, contents in intact.items():
            damaged, at = bytearray(contents), rng.randrange(len(contents))
            damaged[at] ^= rng.randrange(1, 256)
            path.write_bytes(rng.choice([damaged, damaged, contents[:at], contents + b"\0"]))
        launches_rightly()
        assert all(cache.read(path.suffix[1:], path.stem) for path in intact)


def test_a_read_only_cache_is_read_and_fails_no_launch(folder, launches_rightly):
    def unprivileged():
        if os.geteuid() == 0:  # Root ignores permissions, until this thread gives that power up.
            header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            assert ctypes.CDLL(None).capset(header, nothing) == 0
        with pytest.raises(PermissionError):
            (folder / "probe").touch()
        assert all(cache.read(path.suffix[1:], path.stem) for path in stored)
        launches_rightly(7)
        launches_rightly(8)
        cache.prune(0)

    launches_rightly(7)
    stored = set(folder.iterdir())
    folder.chmod(0o555)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(unprivileged).result()
    finally:
        folder.chmod(0o755)
    assert set(folder.iterdir()) == stored


def test_a_full_disk_fails_no_launch_and_leaves_nothing_behind(folder, launches_rightly):
    """The folder for temporary files is full too, so `ptxas` cannot run."""
    launches_rightly(7)
    stored, limits = set(folder.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        launches_rightly(8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(folder.iterdir()) == stored


@pytest.mark.parametrize("kept", [0, 1024, -1])
def test_a_cubin_that_ptxas_cut_short_is_never_kept(folder, monkeypatch, kept):
    def run_out_of_room(tool, arguments, scratch, limit):
        log, cubin = run(tool, arguments, scratch), Path(scratch, "kernel.cubin")
        cubin.write_bytes(cubin.read_bytes()[:kept])
        return log

    run, compiled = ptxas._run, ct.compile(ct.kernel(fill), (np.zeros(1, np.int32), 7), "sm_80")
    assert ptxas.installed()  # They are asked for their versions only once.
    monkeypatch.setattr(ptxas, "_run", run_out_of_room)
    with pytest.raises(ct.TileError, match="cut short"):
        compiled.report()
    assert not cache.entries(["cubin"])


@pytest.mark.long
def test_clearing_leaves_nothing_of_a_report(folder):
    @ct.kernel
    def clear(x):
        ct.store(x, 0, ct.zeros(4, x.dtype))

    ct.compile(clear, (np.ones(4, np.float32),), "sm_80").report()
    assert any(folder.glob("*.sass"))
    cache.clear(cache.DISPOSABLE)
    assert not any(folder.iterdir())


def test_the_size_is_bounded_and_tuning_results_outlast_everything(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2**21)
    cache.write("tuning", KEY, b"a day of timings")
    os.utime(folder / f"{KEY}.tuning", (0, 0))
    rng = random.Random(0)
    for n in range(400):
        cache.write(("program", "cubin", "estimate")[n % 3], cache.digest(n), rng.randbytes(16_000))
        assert sum(entry.stat().st_size for entry in os.scandir(folder)) <= cache.MAX_BYTES
    assert cache.read("cubin", cache.digest(397)) and not cache.read("program", cache.digest(0))
    assert cache.read("tuning", KEY) == b"a day of timings"


def test_a_home_folder_is_expanded_and_a_missing_one_turns_the_cache_off(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TILEC_CACHE_DIR", "~/kernels")
    assert cache.folder() == tmp_path / "kernels"
    for name in ("TILEC_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert cache.folder() is None


def test_any_changed_or_missing_byte_is_a_miss(folder):
    cache.write("program", KEY, b"contents")
    assert cache.read("program", KEY) == b"contents"
    (path,) = folder.iterdir()
    intact = path.read_bytes()
    for i in range(len(intact)):
        for damaged in (intact[:i], intact[:i] + bytes([intact[i] ^ 1]) + intact[i + 1 :]):
            path.write_bytes(damaged)
            assert cache.read("program", KEY) is None


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.write("program", KEY, b"contents")
    (folder / f"{KEY}.program").rename(folder / f"{cache.digest('other')}.program")
    assert cache.read("program", cache.digest("other")) is None


def test_a_folder_that_cannot_be_written_is_only_empty(folder):
    folder.write_text("a file is in the way")
    cache.write("program", KEY, b"contents")
    assert cache.read("program", KEY) is None


def test_off_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEC_CACHE_DIR", "off")
    cache.write("program", KEY, b"contents")
    assert cache.read("program", KEY) is None and not list(tmp_path.iterdir())


def test_pruning_drops_the_least_recently_used_and_spares_other_files(folder):
    keys = [cache.digest(n) for n in range(4)]
    for age, key in enumerate(keys):
        cache.write("cubin", key, os.urandom(10_000))
        os.utime(folder / f"{key}.cubin", (age, age))
    (folder / "notes.cubin").write_text("the user's")
    cache.read("cubin", keys[0])
    cache.prune(25_000)
    assert {path.stem for path in folder.iterdir()} == {keys[0], keys[3], "notes"}


@pytest.mark.parametrize("racers", [2, pytest.param(8, marks=pytest.mark.long)])
def test_processes_share_programs_but_never_stale_ones(tmp_path, racers):
    def run(value, count=1):
        (tmp_path / "helper.py").write_text(f"def value():\n    return {value}\n")
        command, env = [sys.executable, "-B", "main.py"], os.environ | {"TILEC_DEVICE": "sim"}
        started = [
            subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)
            for _ in range(count)
        ]
        return [process.communicate()[0].split() for process in started]

    (tmp_path / "main.py").write_text(SCRIPT)
    assert [value for value, _ in run(5, racers)] == ["5"] * racers
    assert run(5) == [["5", "False"]]  # A hit does not even load LLVM.
    assert run(6) == [["6", "True"]]


@pytest.mark.long
def test_eight_processes_write_damage_and_prune_one_cache(tmp_path):
    (tmp_path / "main.py").write_text(RACER)
    env = os.environ | {"TILEC_DEVICE": "sim"}
    commands = ([sys.executable, "main.py", str(n)] for n in range(8))
    started = [subprocess.Popen(command, cwd=tmp_path, env=env) for command in commands]
    assert [process.wait() for process in started] == [0] * 8
