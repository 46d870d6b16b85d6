"""A figure beside the bar that it is held to."""

from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks import page


@dataclass(frozen=True)
class Bar:
    measure: str
    figure: float
    bar: float
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.figure >= self.bar if self.at_least else self.figure <= self.bar


def bars_table(bars: Iterable[Bar]) -> str:
    lines = [
        (
            bar.measure,
            f"{bar.figure:.0f}" if bar.figure >= 100 or not bar.bar else f"{bar.figure:.3f}",
            f"{bar.bar:g} or {'more' if bar.at_least else 'less'}" if bar.bar else "none",
            "met" if bar.met else "MISSED",
        )
        for bar in bars
    ]
    return page.table(("Measure", "Figure", "Bar", "Result"), lines)
