"""tilec works outside the checkout, installed from a wheel or from a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    env = os.environ | {"PYTHONPATH": "", "TILEC_DEVICE": "sim:sm_80"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_the_project(folder):
    for name in ("tilec", "samples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(project):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=project)  # By way of the sdist.
    return next(project.glob("dist/*.whl"))


def git_url(project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *step, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("source", [wheel, pytest.param(git_url, marks=pytest.mark.long)])
def test_a_sample_runs_from_an_installation(tmp_path, source):
    requirement = source(project := copy_of_the_project(tmp_path / "project"))
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    # The dependencies are borrowed. A folder added this way does not bring its editable tilec.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", "--no-compile", *offline, requirement, cwd=tmp_path)
    shutil.rmtree(project)

    assert str(packages) in run(python, "-c", "import tilec; print(tilec.__file__)", cwd=tmp_path)
    printed = run(tmp_path / "venv/bin/tilec", "sample", "matmul", cwd=tmp_path)
    assert "matches NumPy, on sim:sm_80" in printed
