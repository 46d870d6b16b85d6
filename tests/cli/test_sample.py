import subprocess
import sys

import tilec as ct
from tilec.cli import main
from tilec.cli.sample import samples


def test_the_list_describes_each_sample(capsys):
    assert main(["sample"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == list(samples())
    assert any(line.startswith("matmul  ") and "tensor" in line for line in lines)


def test_an_unknown_sample_lists_the_choices(capsys):
    assert main(["sample", "frameworks"]) == 1
    assert "matmul" in capsys.readouterr().err


def test_a_sample_says_where_it_ran(capsys):
    with ct.device("interpreter"):
        assert main(["sample", "transpose"]) == 0
    assert capsys.readouterr().out == "transpose of 200x136: matches NumPy, on interpreter\n"


def test_a_saved_sample_runs_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEC_DEVICE", "interpreter")
    assert main(["sample", "persistent_matmul", "--save", str(tmp_path / "mine.py")]) == 0
    assert b"matches NumPy" in subprocess.check_output([sys.executable, "mine.py"], cwd=tmp_path)
    assert (tmp_path / "mine.py").read_text() == samples()["persistent_matmul"].read_text()


def test_check_notices_a_change_and_save_loses_none(tmp_path):
    file = tmp_path / "mine.py"
    save = ["sample", "matmul", "--save", str(file)]
    assert main([*save, "--check"]) == 1 and not file.exists()
    assert main(save) == main([*save, "--check"]) == 0
    file.write_text(edited := file.read_text() + "# mine\n")
    assert main([*save, "--check"]) == main(save) == 1 and file.read_text() == edited
    assert main([*save, "--force"]) == main([*save, "--check"]) == 0
