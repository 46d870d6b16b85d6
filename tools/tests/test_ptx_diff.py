"""The comparison of two commits' PTX."""

import shutil
import subprocess
import sys

from tools import ptx_diff

BODY = "mov.u32 %r1, %tid.x;\nmov.u32 %r2, 7;\nsub.s32 %r3, %r1, %r2;\n"


def test_only_what_reaches_the_assembler_counts():
    renamed = ".loc 1 9 4\n" + BODY.replace("%r1", "%r8") + "// a comment\n"
    assert ptx_diff.verdict(BODY, renamed) is None
    first, second, third = BODY.splitlines(True)
    assert ptx_diff.verdict(BODY, second + first + third) == "reordered"
    assert ptx_diff.verdict(BODY, BODY.replace("%r1, %r2;", "%r2, %r1;")) is not None
    assert ptx_diff.verdict(BODY, BODY.replace("7", "8")) == "changed: -1 +1 of 3 lines"


def test_a_change_to_the_compiler_shows(tmp_path):
    for name in ("tilec", "tools", "tests", "benchmarks", "samples"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ptx_diff.ROOT / name, tmp_path / name, ignore=ignore)

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    run("git", "init"), run("git", "add", "tilec")
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Start")
    compare = sys.executable, "-m", "tools.ptx_diff", "--only", "workload matmul_128x128 sm_80"
    assert (found := run(*compare)).stdout == "1 the same\n" and found.returncode == 0
    path = tmp_path / "tilec/codegen/lower/protocols.py"
    path.write_text(path.read_text().replace("cp.async.commit_group;", "cp.async.wait_all;"))
    found = run(*compare, "--show")
    assert "-cp.async.commit_group;\n" in found.stdout and found.returncode == 1
