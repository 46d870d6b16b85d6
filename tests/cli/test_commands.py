import pytest

from tilec.cli import main
from tilec.runtime import cache

KERNELS = """
import tilec as ct
from sizes import TILE

@ct.kernel
def scale(x, out, factor, tile: ct.Constant[int]):
    ct.store(out, (0, 0), ct.load(x, (0, 0), (tile, tile)) * factor)

@ct.kernel
def broken(x):
    ct.load(x, (0,), (0,))

if __name__ == "__main__":
    raise SystemExit("compiling must not run the script")
"""
SCALE = ["kernels.py:scale", "bf16[64,64].T", "bf16[64, 64]", "2", "TILE"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "sizes.py").write_text("TILE = 32")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("ir", "strides=(1, None)"),
        ("llvm", "define"),
        ("ptx", ".target sm_86"),
        ("report", "spills"),
    ],
)
def test_compile_shows_each_stage(capsys, stage, expected):
    assert main(["compile", *SCALE, "--arch", "sm_86", "--emit", stage]) == 0
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["missing.py"], "missing.py"),
        (["sizes.py"], "defines no kernel"),
        (["kernels.py"], "choose from kernels.py:scale, kernels.py:broken"),
        (["kernels.py:scale"], "takes 4 arguments (x, out, factor, tile)"),
        (["kernels.py:broken", "half[4]"], "cannot read the argument 'half[4]'"),
        (["kernels.py:broken", "f32[4]"], "line 11"),
        ([*SCALE, "--arch", "sm_20"], "choose from sm_50"),
    ],
)
def test_compile_explains_a_mistake(capsys, arguments, expected):
    assert main(["compile", *arguments]) == 1
    assert expected in capsys.readouterr().err


def test_info_lists_the_gpus_and_tools(stand_in, capsys):
    stand_in("80,90")
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("GPU 1", "Fake sm_90", "CUDA 13.0", "ptxas"))


def test_cache_shows_and_clears(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path))
    for flags, kernels, results in [
        ([], 1, 1),
        (["--clear", "compiled"], 0, 1),
        (["--clear", "tuning"], 1, 0),
        (["--clear"], 0, 0),
    ]:
        for kind in ("program", "tuning"):
            cache.write(kind, cache.digest(), b"")
        assert main(["cache", *flags]) == 0
        shown = capsys.readouterr().out
        assert f"compiled kernels: {kernels}" in shown and f"tuning results: {results}" in shown
    assert (tmp_path / "kernels.py").exists()
