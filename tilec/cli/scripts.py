"""Runs a Python file as the interpreter would, with its neighbours importable."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType


@contextlib.contextmanager
def executed(path: Path, name: str) -> Iterator[ModuleType]:
    """The file's module, which lasts for the `with` block."""
    code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    module, replaced, arguments = ModuleType(name), sys.modules.get(name), sys.argv
    module.__file__ = str(path)
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    sys.modules[name], sys.argv = module, [str(path)]
    try:
        exec(code, vars(module))
        yield module
    finally:
        sys.path.remove(folder)
        sys.argv = arguments
        del sys.modules[name]
        if replaced:
            sys.modules[name] = replaced
