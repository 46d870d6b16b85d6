"""The Python examples of each page run in order, its links lead somewhere, and it lists the API."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.frontend.helpers import define

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    for example in EXAMPLE.findall(page.read_text()):
        define(example, scope)


def test_the_architectures_excerpts_are_real():
    page = (ROOT / "docs/architecture.md").read_text()
    compiled = define(EXAMPLE.search(page)[1])["compiled"]
    stages = {"ir": compiled.ir, "llvm": compiled.llvm_ir, "ptx": compiled.ptx}
    stages |= compiled.machine_ir | {"schedules": "\n".join(compiled.schedules)}
    excerpts = dict(re.findall(r"^```text (\w+)\n(.*?)^```", page, re.M | re.S))
    assert set(stages) - set(excerpts) == {"placing"}
    for stage, excerpt in excerpts.items():
        lines = (" ".join(line.split()) for line in stages[stage].splitlines())
        for shown in excerpt.splitlines():
            start = " ".join(shown.removesuffix("...").split())
            assert not start or any(line.startswith(start) for line in lines), (stage, shown)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", EXAMPLE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    text = re.sub(r"`[^`\n]*`", "", EXAMPLE.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_public_names_are_the_listed_ones():
    sections = re.findall(
        r"^## (tilec\S*)\n(.*?)(?=^## |\Z)", (ROOT / "docs/api.md").read_text(), re.M | re.S
    )
    listed = {module: set(re.findall(r"`(\w+)`", text)) for module, text in sections}
    package = importlib.import_module("tilec")
    assert set(listed) == {"tilec", *(f"tilec.{name}" for name in package._SUBPACKAGES)}
    for module, names in listed.items():
        assert names == set(importlib.import_module(module).__all__), module


TYPED_KERNEL = """
@ct.function
def gelu(v: ct.Tile) -> ct.Tile:
    return 0.5 * v * (1 + ct.erf(v * 0.7))

@ct.kernel(occupancy=ct.ByTarget(sm_90=2, default=1))
def typed(x: ct.Array, n: int, TILE: ct.Constant[int]) -> None:
    acc = ct.zeros((TILE, TILE), np.float32)
    i, j = divmod(ct.bid(0), n)
    for k in range(x.shape[0]):
        t = ct.load(x, (i, k), (TILE, TILE))
        acc += ct.maximum(gelu(t), 0).astype(ct.float32) @ t
    ct.store(x, (i, j), ct.where((acc > 0) & ~(acc == 1), -acc, ct.float32(1)))

ct.launch(None, (1,), typed.replace_hints(opt_level=1), (ct.ops.matmul(a, b), 1, 4))
ct.laod
"""


@pytest.mark.long
def test_a_type_checker_finds_only_the_slip_in_a_users_file(tmp_path):
    examples = EXAMPLE.findall((ROOT / "docs/tutorial.md").read_text())
    (user_file := tmp_path / "user.py").write_text("\n".join([*examples, TYPED_KERNEL]))
    # A user's settings, not the project's strict ones.
    options = ["--config-file=", "--check-untyped-defs", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *options, "--cache-dir", tmp_path, user_file]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    errors = re.findall(r"error: (.*)", done.stdout)
    assert len(errors) == 1 and "laod" in errors[0], done.stdout
