"""Finds the files that tilec needs from CUDA: libdevice, `ptxas` and `nvdisasm`."""

import functools
import importlib.util
import os
import shutil
from pathlib import Path


@functools.cache
def _roots() -> tuple[Path, ...]:
    """Toolkit folders. The wheel of CUDA 12 is first, as its libdevice reaches back to sm_50."""
    spec = importlib.util.find_spec("nvidia")
    packages = spec.submodule_search_locations or () if spec else ()
    roots = [Path(package, wheel) for wheel in ("cuda_nvcc", "cu13") for package in packages]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    if on_path := shutil.which("ptxas"):
        roots.append(Path(on_path).resolve().parent.parent)
    return (*roots, Path("/usr/local/cuda"))


def find_assemblers() -> list[Path]:
    """Every `ptxas` that is installed."""
    found = (shutil.which("ptxas", path=root / "bin") for root in _roots())
    return list(dict.fromkeys(Path(path).resolve() for path in found if path))


def find_disassembler() -> Path | None:
    found = (shutil.which("nvdisasm", path=root / "bin") for root in _roots())
    return next((Path(path) for path in found if path), None)


def find_libdevice() -> Path | None:
    found = (root / "nvvm" / "libdevice" / "libdevice.10.bc" for root in _roots())
    return next((path for path in found if path.is_file()), None)
