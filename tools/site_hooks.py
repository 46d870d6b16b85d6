"""MkDocs hooks. The pages are written for the repository, and these fit them to a site."""

import re
from pathlib import Path

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
BESIDE_DOCS = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
# mkdocstrings reads the source, where a package hides a function of the same name.
HIDDEN = {"tilec.ops.attention": "tilec.ops.attention.functions.attention"}


def on_files(files, config):
    for source, page in BESIDE_DOCS.items():
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(text, page, **_):
    for source, target in BESIDE_DOCS.items():
        text = re.sub(rf"\]\((\.\./)?{source}", f"]({target}", text)
    if "/" not in page.file.src_uri:  # A link to the source has nowhere to lead.
        text = re.sub(r"\[([^]]*)\]\(\.\./[^)]*\)", r"\1", text)
    text = re.sub(r"^```text \w+", "```text", text, flags=re.M)  # The word is for a test.
    if page.file.src_uri == "api.md":
        text = re.sub(r"^## (tilec\S*)\n.*?(?=^## |\Z)", _linked, text, flags=re.M | re.S)
    return re.sub(r"^::: (\S+)", lambda x: f"::: {HIDDEN.get(x[1], x[1])}", text, flags=re.M)


def on_page_content(html, page, **_):
    if "doc-module" in html:
        raise PluginError(f"{page.file.src_uri} shows a module for a function: add it to HIDDEN")
    return html


def _linked(section):
    """Each name that has an entry leads to it."""
    pages = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/reference/*.md"))

    def link(name):
        path = f"{section[1]}.{name[1]}"
        return f"[{name[0]}][{HIDDEN.get(path, path)}]" if f"::: {path}\n" in pages else name[0]

    return re.sub(r"`(\w+)`", link, section[0])
