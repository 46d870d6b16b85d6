"""tilec compiles tile kernels written in Python to PTX."""

from tilec.runtime import (
    CompiledKernel,
    TileArgumentError,
    TileDriverError,
    benchmark,
    bind,
    compile,
    compiler_timeout,
    current_device,
    device,
    launch,
)

__all__ = [
    "CompiledKernel",
    "TileArgumentError",
    "TileDriverError",
    "benchmark",
    "bind",
    "compile",
    "compiler_timeout",
    "current_device",
    "device",
    "launch",
]
