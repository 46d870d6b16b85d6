"""Makes `import cuda.tile` give tilec.

`cuda` is a namespace package, which Python puts together from every folder on its path. The folder
`path` beside this file adds a `cuda.tile` that stands for tilec, and leaves the rest of `cuda` as
it is. So a process that inherits the path gets tilec too, and pays nothing until it asks for it.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

NAME = "cuda.tile"
SUBMODULES = ("compilation", "jax", "tune")
FOLDER = str(Path(__file__).with_name("path"))


def replace_cutile() -> None:
    """From now on, `cuda.tile` and its submodules `compilation`, `jax` and `tune` are tilec's.

    Call it before anything imports `cuda.tile`, which need not be installed. The rest of `cuda`,
    such as `cuda.bindings`, is unchanged. It adds a folder to `sys.path` and to `PYTHONPATH`, so it
    holds in child processes too. Calling it again does nothing.

    Raises:
        ImportError: cuTile has been imported already.

    Example:
        ```python
        ct.replace_cutile()

        import cuda.tile

        assert cuda.tile is ct
        ```
    """
    tilec = sys.modules["tilec"]
    if (found := sys.modules.get(NAME)) not in (None, tilec):
        raise ImportError(
            f"cuTile is already imported, from {getattr(found, '__file__', found)}, and modules "
            "that hold it would go on using it. Call tilec.replace_cutile() before any import of "
            "cuda.tile, or start the program with `tilec run`.",
            name=NAME,
        )
    if FOLDER not in sys.path:
        sys.path.insert(1, FOLDER)  # The first is the program's own folder.
    inherited = [x for x in os.environ.get("PYTHONPATH", "").split(os.pathsep) if x != FOLDER]
    os.environ["PYTHONPATH"] = os.pathsep.join([FOLDER, *(inherited if any(inherited) else ())])
    stand_in()


def stand_in() -> None:
    """What importing the stand-in does."""
    sys.modules[NAME] = vars(importlib.import_module("cuda"))["tile"] = sys.modules["tilec"]
    if not any(isinstance(finder, _Submodules) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Submodules())


class _Submodules:
    """Finds and loads them. Python itself would run tilec's files again, under the new names."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        if package != NAME and not package.startswith(f"{NAME}."):
            return None
        if package != NAME or last not in SUBMODULES:
            public = ", ".join(SUBMODULES)
            message = f"tilec stands in for {NAME} and its {public}, but has no {name}"
            raise ModuleNotFoundError(message, name=name)
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = importlib.import_module(f"tilec{name.removeprefix(NAME)}")
