"""What a search found."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Measurement(Generic[T]):
    """The time of one configuration.

    Attributes:
        config: The configuration.
        mean_us: The mean microseconds of a launch. It is infinite where there is not even an
            estimate, as on the interpreter.
        num_samples: How many runs were timed, which is 0 for an estimate.
        error_margin_us: Half of a 95% confidence interval of the mean.
    """

    config: T
    mean_us: float
    num_samples: int
    error_margin_us: float

    @property
    def estimated(self) -> bool:
        """True if nothing was timed, and `mean_us` is a model's figure that serves only to rank."""
        return self.num_samples == 0


@dataclass(frozen=True, kw_only=True)
class TuningResult(Generic[T]):
    """What a search found. Printing it shows its `summary`.

    Attributes:
        best: The fastest configuration, and its time.
        successes: All that ran, fastest first.
        failures: For each of the others, the configuration, the error's class and its message.
    """

    best: Measurement[T]
    successes: Sequence[Measurement[T]]
    failures: Sequence[tuple[T, type[BaseException], str]]

    def summary(self, *, top_k: int = 10, bottom_k: int = 2) -> str:
        """Show the result as text.

        Args:
            top_k: How many of the fastest configurations to list.
            bottom_k: How many of the slowest.

        Returns:
            A table of those, and a line for each failure.

        Example:
            ```python
            fast = ct.tune.Measurement(config=128, mean_us=9.5, num_samples=20, error_margin_us=0.1)
            result = ct.tune.TuningResult(best=fast, successes=[fast], failures=[])
            assert "9.50 +/- 0.10" in result.summary()
            ```
        """
        from rich.console import Console  # Late, as `import tilec` loads this module.
        from rich.table import Column, Table
        from rich.text import Text

        estimated = self.best.estimated
        time = Column("estimate (us)" if estimated else "time (us)", justify="right")
        table = Table(Column("rank", justify="right"), time, "configuration", box=None)
        ranked = sorted(self.successes, key=lambda measurement: measurement.mean_us)
        for rank, m in enumerate(ranked):
            if rank < top_k or rank >= len(ranked) - bottom_k:
                margin = "" if estimated else f" +/- {m.error_margin_us:.2f}"
                figure = "unknown" if m.mean_us == math.inf else f"{m.mean_us:.2f}{margin}"
                table.add_row(str(rank + 1), figure, Text(str(m.config)))
            elif rank == top_k:
                table.add_row("...")
        Console(file=(page := io.StringIO()), width=120, color_system=None).print(table)

        lines = [f"{len(self.successes)} succeeded, {len(self.failures)} failed"]
        if estimated:
            lines.append("No GPU was used: these are estimates by a model, not timings.")
        lines += [line.rstrip() for line in page.getvalue().splitlines()]
        for config, kind, message in self.failures:
            lines.append(
                f"failed: {config}: {kind.__name__}: {next(iter(message.splitlines()), '')}"
            )
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.summary()


@dataclass(frozen=True, kw_only=True)
class PrunedResult(TuningResult[T]):
    """`pruned` has the estimates of the configurations that were not worth timing."""

    pruned: Sequence[Measurement[T]]

    def summary(self, *, top_k: int = 10, bottom_k: int = 2) -> str:
        note = f"\n{len(self.pruned)} pruned by their estimates" if self.pruned else ""
        return super().summary(top_k=top_k, bottom_k=bottom_k) + note
