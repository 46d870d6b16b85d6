"""The published results beside the model's estimates, and the fit of its constants to half."""

import functools
import itertools
import math
import statistics
import tomllib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tilec.codegen.target import CARDS, Card
from tilec.codegen.timing import FITTED, Fitted, estimate

H100_TFLOPS = 989
NAMED_CARDS = {
    "A100": CARDS[80],
    "H100": CARDS[90],
    "B200": CARDS[100],
    "RTX 5090": CARDS[120],
    "GH200": replace(CARDS[90], name="GH200", mhz=1980, dram_gb_s=4023),
}


@dataclass(frozen=True, eq=False)
class Result:
    series: str
    label: str
    published: float
    unit: str
    is_held_out: bool | None  # None if it is in neither half.
    card: Card
    form: str
    settings: dict[str, Any]

    @functools.cached_property
    def launches(self) -> Any:
        from benchmarks.calibration import launches

        return getattr(launches, self.form)(self.card, **self.settings)

    def estimated(self, fitted: Fitted = FITTED, card: Card | None = None) -> float:
        """In the source's unit."""
        us = sum(estimate(x, card or self.card, fitted).microseconds for x in self.launches.works)
        rates = {"TFLOP/s": self.launches.flops / us / 1e6, "GB/s": self.launches.bytes / us / 1e3}
        return rates.get(self.unit, us)

    def error(self, fitted: Fitted = FITTED, card: Card | None = None) -> float:
        """Of the time: above 0 if the estimate is too slow."""
        ratio = self.estimated(fitted, card) / self.published
        return (ratio if self.unit == "us" else 1 / ratio) - 1


@functools.cache
def published() -> list[Result]:
    found: list[Result] = []
    for series in tomllib.loads(Path(__file__).with_name("published.toml").read_text())["series"]:
        card = NAMED_CARDS[series["card"]]
        if "cublas" in series:
            card = replace(card, sustained_share=series["cublas"] / H100_TFLOPS)
        for row in series["results"]:
            settings = row if "form" in row else series.get("common", {}) | row
            label, value = settings.pop("label"), settings.pop("value")
            form = settings.pop("form", series["form"])
            is_odd = None if series.get("apart") else len(found) % 2 == 1
            found.append(
                Result(series["name"], label, value, series["unit"], is_odd, card, form, settings)
            )
    return found


def half(held_out: bool | None) -> list[Result]:
    return [x for x in published() if x.is_held_out == held_out]


def mean_error(results: Sequence[Result], own_cards: bool = True) -> float:
    """Without `own_cards`, no source's card is told its power by that source's cuBLAS."""
    cards = [x.card if own_cards else NAMED_CARDS[x.card.name] for x in results]
    return statistics.fmean(abs(x.error(card=c)) for x, c in zip(results, cards, strict=True))


def ordered_pairs(results: Sequence[Result]) -> tuple[int, int]:
    """Of the pairs in one series that differ by over 10%: those in the right order, and all."""
    estimated = {x: x.estimated() for x in results}
    pairs = [
        estimated[a] > estimated[b]
        for a, b in itertools.permutations(results, 2)
        if a.series == b.series and a.published > 1.1 * b.published
    ]
    return sum(pairs), len(pairs)


def figures() -> tuple[float, float]:
    """On the results that were held out: the mean error, and the share of pairs in order."""
    right, pairs = ordered_pairs(half(held_out=True))
    return mean_error(half(held_out=True)), right / pairs


def fit() -> Fitted:
    """Scale one constant at a time, in ever smaller steps, while that lowers the error."""

    def loss(fitted: Fitted) -> float:
        if fitted.dram_share > 1 or fitted.tensor_issue > 1:
            return math.inf
        return sum(abs(math.log1p(x.error(fitted))) for x in half(held_out=False))

    best, least = FITTED, loss(FITTED)
    for step in (2, 1.4, 1.15, 1.05, 1.01):
        before = math.inf
        while least < before - 1e-3:
            before = least
            for name, factor in itertools.product(asdict(best), (step, 1 / step)):
                tried = replace(best, **{name: getattr(best, name) * factor})
                if (found := loss(tried)) < least:
                    best, least = tried, found
    return best
