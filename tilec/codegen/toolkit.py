"""Finds the two files that tilec needs from CUDA: libdevice and `ptxas`."""

import functools
import importlib.util
import os
import shutil
from pathlib import Path


@functools.cache
def _roots() -> tuple[Path, ...]:
    """Toolkit folders, best first. The wheel's `ptxas` reaches back to sm_50; newer ones do not."""
    spec = importlib.util.find_spec("nvidia")
    roots = [Path(p, "cuda_nvcc") for p in spec.submodule_search_locations or ()] if spec else []
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    if on_path := shutil.which("ptxas"):
        roots.append(Path(on_path).resolve().parent.parent)
    return (*roots, Path("/usr/local/cuda"))


def find_ptxas() -> Path | None:
    found = (shutil.which("ptxas", path=root / "bin") for root in _roots())
    return next((Path(path) for path in found if path), None)


def find_libdevice() -> Path | None:
    found = (root / "nvvm" / "libdevice" / "libdevice.10.bc" for root in _roots())
    return next((path for path in found if path.is_file()), None)
