import subprocess
import sys

import pytest

import tilec as ct
from tilec.cli import main
from tilec.cli.sample import samples
from tilec.cli.single_file import self_contained


def test_the_list_describes_each_sample(capsys):
    assert main(["sample"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 9 and any(
        line.startswith("matmul  ") and "tensor" in line for line in lines
    )


def test_an_unknown_sample_lists_the_choices(capsys):
    assert main(["sample", "harness"]) == 1
    assert "matmul" in capsys.readouterr().err


def test_a_sample_says_where_it_ran(capsys):
    with ct.device("interpreter"):
        assert main(["sample", "transpose"]) == 0
    assert capsys.readouterr().out == "transpose of 200x136: matches NumPy, on interpreter\n"


@pytest.mark.parametrize("name", samples())
def test_a_saved_sample_needs_no_neighbour(name):
    text, scope = self_contained(samples()[name]), {"__name__": name}
    exec(compile(text, name, "exec"), scope)
    assert not any(f"from {other} import" in text for other in [*samples(), "harness"])
    assert "tilec.ops" not in text
    assert "@ct.kernel" in text
    assert callable(scope["main"]) and text.count("def main") == 1


def test_a_saved_sample_runs_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_DEVICE", "interpreter")
    assert main(["sample", "persistent_matmul", "--save", str(tmp_path / "mine.py")]) == 0
    assert b"matches NumPy" in subprocess.check_output([sys.executable, "mine.py"], cwd=tmp_path)
    text = (tmp_path / "mine.py").read_text()
    assert "def banded_tile" in text and "def matmul" not in text


def test_check_notices_a_change_and_save_loses_none(tmp_path):
    file = tmp_path / "mine.py"
    save = ["sample", "matmul", "--save", str(file)]
    assert main([*save, "--check"]) == 1 and not file.exists()
    assert main(save) == main([*save, "--check"]) == 0
    file.write_text(edited := file.read_text() + "# mine\n")
    assert main([*save, "--check"]) == main(save) == 1 and file.read_text() == edited
    assert main([*save, "--force"]) == main([*save, "--check"]) == 0
