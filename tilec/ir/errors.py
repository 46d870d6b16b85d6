"""Source locations, and the errors that point at them."""

from __future__ import annotations

import linecache
from dataclasses import dataclass


@dataclass(frozen=True)
class Loc:
    """A span of one source line, and the call that was inlined to reach it."""

    filename: str
    line: int
    col: int = 0
    end_col: int = 0
    function: str = ""
    call_site: Loc | None = None

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"

    def excerpt(self) -> str:
        """The line with carets under the span, as a traceback shows it."""
        head = f'  File "{self.filename}", line {self.line}, in {self.function}'
        text = linecache.getline(self.filename, self.line).rstrip()
        if not text:
            return head
        # Python counts columns in UTF-8 bytes.
        start, end = (len(text.encode()[:n].decode(errors="ignore")) for n in self._span(text))
        indent = len(text) - len(text.lstrip())
        carets = " " * max(start - indent, 0) + "^" * max(end - start, 1)
        return f"{head}\n    {text.lstrip()}\n    {carets}"

    def _span(self, text: str) -> tuple[int, int]:
        return self.col, self.end_col if self.end_col > self.col else len(text.encode())

    def chain(self) -> list[Loc]:
        """The inlined calls that lead here, outermost first."""
        found: list[Loc] = []
        loc: Loc | None = self
        while loc is not None:
            found.append(loc)
            loc = loc.call_site
        return found[::-1]


class TileError(Exception):
    """The base of every error about a kernel or a launch.

    Attributes:
        message: What is wrong, without the lines of source.
        loc: Where, or None. It has the `filename` and the `line`, and the `call_site` that was
            inlined to reach them.
        hint: A remedy, or None.

    Example:
        ```python
        @ct.kernel
        def mismatched():
            ct.zeros(2, ct.int32) + ct.zeros(3, ct.int32)

        try:
            ct.launch(None, (1,), mismatched, ())
        except ct.TileError as error:
            print(error.message)  # the shapes (2,) and (3,) do not broadcast
        ```
    """

    def __init__(self, message: str, loc: Loc | None = None, *, hint: str | None = None) -> None:
        super().__init__(message)
        self.message, self.loc, self.hint = message, loc, hint

    def __str__(self) -> str:
        lines = [self.message]
        if self.loc is not None:
            frames = [loc.excerpt() for loc in self.loc.chain()]
            if len(frames) > 12:
                frames[6:-6] = [f"  ... {len(frames) - 12} more calls ..."]
            lines += frames
        if self.hint:
            lines.append(f"Hint: {self.hint}")
        return "\n".join(lines)


class TileSyntaxError(TileError):
    """Python that a kernel may not use, or a name that is not defined."""


class TileTypeError(TileError):
    """A wrong dtype or shape, or a run-time value where a constant is needed."""


class TileValueError(TileError):
    """A constant outside its legal range, a kernel past a limit, or a damaged exported file."""


class TileRecursionError(TileError):
    """Calls are inlined too deeply, as by a recursion that only a run-time condition ends."""


class TileUnsupportedFeatureError(TileError):
    """A legal kernel that the chosen target cannot run."""


class TileStaticAssertionError(TileError):
    """A failure of `static_assert` or `ensure_constant`, or an `assert` that always fails."""


class TileStaticEvalError(TileError):
    """Compile-time Python was misused, as by touching memory in `static_eval`."""


class StaticException(TileStaticEvalError):
    """Compile-time Python raised an exception, or the compiler reached a `static_exception`."""


class TileRuntimeError(TileError):
    """A running kernel failed an assertion, or the interpreter or the simulator found a fault."""


class TileInternalError(TileError):
    """A fault in tilec itself. A lower `opt_level` may avoid it until it is mended."""


class TileCompilerExecutionError(TileInternalError):
    """An outside tool, such as ptxas, failed."""


class TileCompilerTimeoutError(TileInternalError):
    """A run of `ptxas` took longer than `compiler_timeout` allows."""
