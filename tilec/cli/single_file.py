"""Makes one self-contained file of a script that imports names from its neighbours.

`from harness import noise` gives way to the definition of `noise`, after all that it needs in
turn. Definitions keep their text and comments, and what the script never reaches is left out.
"""

import ast
import sys
from pathlib import Path


class _Script:
    def __init__(self, path: Path) -> None:
        self.path, self.lines = path, path.read_text("utf-8").splitlines()
        self.tree = ast.parse("\n".join(self.lines))

    def text(self, node: ast.stmt) -> str:
        """A top-level statement, with its decorators and the comments directly above it."""
        first = min(n.lineno for n in (node, *getattr(node, "decorator_list", ()))) - 1
        while first and self.lines[first - 1].startswith("#"):
            first -= 1
        return "\n".join(self.lines[first : node.end_lineno])

    def neighbour(self, node: ast.stmt) -> Path | None:
        if not isinstance(node, ast.ImportFrom):
            return None
        path = self.path.parent / f"{node.module}.py"
        return path if path.exists() else None


def _defined(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _used(node: ast.stmt) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _needed(script: _Script, names: set[str]) -> tuple[list[ast.stmt], set[str]]:
    """The statements that define `names` and whatever those use, and all the names involved."""
    while True:
        kept = [node for node in script.tree.body if _defined(node) & names]
        reached = names.union(*map(_used, kept))
        if reached == names:
            return kept, names
        names = reached


def self_contained(path: Path) -> str:
    imports: dict[str, str] = {}  # The text of each import, and its top-level package.
    pieces: dict[str, None] = {}  # An ordered set: two neighbours may need the same helper.

    def add(script: _Script, nodes: list[ast.stmt], names: set[str] | None) -> None:
        for node in nodes:
            if neighbour := script.neighbour(node):
                other = _Script(neighbour)
                add(other, *_needed(other, _defined(node) & (names or _defined(node))))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None) or node.names[0].name
                imports[script.text(node)] = module.partition(".")[0]
            else:
                pieces[script.text(node)] = None

    script = _Script(path)
    docstring, *body = script.tree.body
    add(script, body, None)
    groups: dict[tuple[bool, bool], list[str]] = {}
    for text, package in sorted(imports.items(), key=lambda x: (x[0].startswith("from"), x[0])):
        rank = package not in sys.stdlib_module_names, package == "tilec"
        groups.setdefault(rank, []).append(text)
    head = [script.text(docstring), *("\n".join(groups[rank]) for rank in sorted(groups))]
    return "\n\n\n".join(["\n\n".join(head), *pieces]) + "\n"
