"""The disk cache saves work, and whatever state it is in, it changes no result."""

import os
import subprocess
import sys

import pytest

from tilec.runtime import cache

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


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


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
        cache.write("cubin", key, os.urandom(1000))
        os.utime(folder / f"{key}.cubin", (age, age))
    (folder / "notes.cubin").write_text("the user's")
    cache.read("cubin", keys[0])
    cache.prune(2500)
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
