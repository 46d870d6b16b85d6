"""The simulator's one error, and the places in the PTX that it names."""

from __future__ import annotations

from dataclasses import dataclass

Source = tuple[str, int, int]
"""A file, line and column, from the `.file` and `.loc` directives."""


@dataclass(slots=True, eq=False)
class Site:
    """One instruction of the PTX text."""

    line: int
    opcode: str
    source: Source | None = None
    scope: str | None = None  # of a strong access: atomic, volatile, relaxed, acquire or release

    def __str__(self) -> str:
        origin = f" ({self.source[0]}:{self.source[1]})" if self.source else ""
        return f"`{self.opcode}` at PTX line {self.line}{origin}"


class SimError(Exception):
    """PTX that cannot be read, a launch that does not fit it, or a fault while it runs.

    Attributes:
        message: What happened.
        ptx_line: The line of the PTX, or None.
        source: The file, line and column of the `.loc` directive in force, or None.
    """

    def __init__(self, message: str, ptx_line: int | None = None, source: Source | None = None):
        super().__init__(message)
        self.message = message
        self.ptx_line = ptx_line
        self.source = source

    def at(self, site: Site) -> SimError:
        """Blame `site`, unless a line is already known."""
        if self.ptx_line is None:
            self.ptx_line, self.source = site.line, site.source
        return self

    def __str__(self) -> str:
        if self.ptx_line is None:
            return self.message
        origin = f" ({self.source[0]}:{self.source[1]})" if self.source else ""
        return f"PTX line {self.ptx_line}{origin}: {self.message}"
