"""Show the devices and tools that tilec finds on this machine."""

import argparse
import platform

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilec.codegen import toolkit
from tilec.codegen.target import SUPPORTED
from tilec.runtime import cache, current_device, ptxas
from tilec.runtime.cuda import driver
from tilec.version import __version__


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no options."""


def run(options: argparse.Namespace) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in (_devices() | _tools()).items():
        table.add_row(label, Text(text))
    Console().print(table)


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _devices() -> dict[str, str]:
    rows = {
        "tilec": f"{__version__}, on Python {platform.python_version()}",
        "device": current_device().name,
    }
    if not driver.gpus():
        return rows | {"GPU": f"none: {driver.absence()}"}
    for gpu in driver.gpus():
        rows[f"GPU {gpu.ordinal}"] = (
            f"{gpu.name}, sm_{gpu.sm}, {gpu.multiprocessors} multiprocessors, "
            f"{gpu.max_shared_bytes // 1024} KiB of shared memory per block"
        )
    return rows | {"driver": f"CUDA {_dotted(driver.version())}"}


def _tools() -> dict[str, str]:
    from llvmlite import binding

    missing = "not found; install the package nvidia-cuda-nvcc-cu12"
    release = ptxas.release()
    return {
        "targets": " ".join(f"sm_{sm}" for sm in SUPPORTED),
        "LLVM": _dotted(binding.llvm_version_info),
        "ptxas": f"{_dotted(release)}, at {toolkit.find_ptxas()}" if release else missing,
        "libdevice": str(toolkit.find_libdevice() or missing),
        "cache": str(cache.folder() or "off"),
    }
