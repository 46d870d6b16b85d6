"""Errors of a launch, as opposed to errors in a kernel's source."""

from tilec.ir.errors import TileError


class TileArgumentError(TileError, TypeError, ValueError):
    """A launch was given an argument, grid, stream or setting that it cannot use."""


class TileDriverError(TileError, RuntimeError):
    """The CUDA driver is missing, or refused a call."""


def bad_argument(name: str, problem: str, hint: str | None = None) -> TileArgumentError:
    return TileArgumentError(f"argument '{name}' {problem}", hint=hint)
