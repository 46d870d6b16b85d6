"""`tilec run` and `replace_cutile`, against what `python` does with the same program."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tilec.cli import main

ROOT = Path(__file__).parents[2]
PLAIN = """
import sys
print(sys.argv, __name__, sys.path[0], __spec__ and __spec__.name)
if "raise" in sys.argv:
    raise KeyError(1)
sys.exit(7)
"""
FOR_CUTILE = """
import multiprocessing, subprocess, sys
import numpy as np
import cuda.tile as ct
import cuda.tile.compilation as aot
from cuda import tile
from cuda.tile.tune import exhaustive_search

@ct.kernel
def fill(x):
    ct.store(x, 0, ct.arange(4, dtype=ct.int32))

def work():
    ct.launch(None, (1,), fill, (x := np.zeros(4, np.int32),))
    return ct.__name__, x.tolist()

if __name__ == "__main__":
    import tilec
    from cuda.bindings import driver
    assert tile is tilec and aot is tilec.compilation and driver.CUresult.CUDA_SUCCESS == 0
    assert exhaustive_search is tilec.tune.exhaustive_search and "jax" not in sys.modules
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(work))
    try:
        import cuda.tile._compile
    except ModuleNotFoundError as error:
        print(error)
"""


def python(*args, cwd, **more):
    env = os.environ | {"PYTHONPATH": str(ROOT), "TILEC_DEVICE": "interpreter"} | more
    done = subprocess.run([sys.executable, *args], cwd=cwd, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    "command",
    [
        "folder/plain.py -m --help -- --version",
        "-m folder.plain raise -h",
        pytest.param("folder/plain.py -- raise", marks=pytest.mark.long),
        pytest.param("missing.py", marks=pytest.mark.long),
    ],
)
def test_a_program_runs_as_under_python(tmp_path, command):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/plain.py").write_text(PLAIN)
    expected = python(*command.split(), cwd=tmp_path)
    assert expected[0] and python("-m", "tilec", "run", *command.split(), cwd=tmp_path) == expected


def test_cutile_is_tilec_there_and_in_a_child(tmp_path):
    (tmp_path / "main.py").write_text(FOR_CUTILE)
    status, printed, errors = python("-m", "tilec", "run", "main.py", cwd=tmp_path)
    assert status == 0, errors
    assert printed.startswith("('tilec', [0, 1, 2, 3])\n") and "no cuda.tile._compile" in printed


def test_the_manual_s_example_needs_no_package_named_cuda(tmp_path):
    (example,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/porting.md").read_text(), re.S)
    hide = "import sys, tilec; sys.modules.pop('cuda', None); sys.path[1:] = []\n"
    check = "import cuda; tilec.replace_cutile(); print(len(cuda.__path__), len(sys.path))"
    assert python("-c", hide + example + check, cwd=tmp_path) == (0, "1 2\n", "")


def test_it_is_too_late_once_cutile_is_imported(monkeypatch):
    import tilec

    monkeypatch.setitem(sys.modules, "cuda.tile", re)
    before = list(sys.path), dict(os.environ)
    with pytest.raises(ImportError, match=r"already imported, from .*re.*tilec run"):
        tilec.replace_cutile()
    assert (sys.path, os.environ) == before


def test_a_program_must_be_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "-m"])
    assert "name a script" in capsys.readouterr().err
