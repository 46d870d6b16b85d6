"""The Python examples of each page run in order, its links lead somewhere, and it lists the API."""

import importlib
import re
from pathlib import Path

import pytest

from tests.frontend.helpers import define

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    for example in EXAMPLE.findall(page.read_text()):
        define(example, scope)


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
