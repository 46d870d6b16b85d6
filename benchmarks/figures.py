"""Measure every figure that tilec is held to, and print it beside its bar.

    python -m benchmarks.figures [--write]

A ratio is tilec's figure over the best of the peers' rows, from the same run. The exit status is 1
if a bar is missed. It needs the `peers` extra and a C compiler, but no GPU.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

from benchmarks import compare, page
from benchmarks.rows import Row, family, figure
from benchmarks.workloads import CASES, FURTHER

LAUNCH = "from benchmarks.launch_cost import *; import json; print(json.dumps(measure()))"


@dataclass(frozen=True)
class Ratio:
    """One measure of one workload on one target."""

    case: str
    ours: float
    best: float
    peer: str

    @property
    def value(self) -> float:
        return self.ours / self.best


@dataclass(frozen=True)
class Bar:
    measure: str
    figure: float
    bar: float
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.figure >= self.bar if self.at_least else self.figure <= self.bar


def ratios(
    rows: list[Row], measure: Callable[[Row], float | None], best: Callable = min
) -> list[Ratio]:
    """A ratio for each case in which tilec and a peer have this measure."""
    found = []
    for case, group in groupby(rows, lambda row: f"{row['workload']} {row['arch']}"):
        figures = {row["compiler"]: x for row in group if (x := measure(row))}
        if (ours := figures.pop("tilec", None)) and figures:
            peer = best(figures, key=figures.get)
            found.append(Ratio(case, ours, figures[peer], peer))
    return found


def instructions(row: Row) -> float | None:
    # Triton's exp and division are approximate, so its exact softmax does less work.
    unlike = row["workload"] == "softmax" and family(row["compiler"]) == "triton"
    return None if unlike else figure(row)


def tma_producer(row: Row) -> int:
    return 0 if row["producer_gathers"] else row["producer_loop"]


def counted_bars(rows: list[Row]) -> list[Bar]:
    ten = [row for row in rows if row["workload"] not in FURTHER]
    ours = [row for row in rows if row["compiler"] == "tilec"]

    def values(
        among: list[Row], measure: Callable = instructions, best: Callable = min
    ) -> list[float]:
        return [ratio.value for ratio in ratios(among, measure, best)]

    tensor = values([row for row in ten if row["loop"]])
    streaming = values([row for row in ten if not row["loop"]])
    further = values([row for row in rows if row["workload"] in FURTHER])
    spills = sum(row["loop"]["spill_accesses"] for row in ours if row["loop"])
    stack = sum(row["stack_bytes"] for row in ours if row["arch"] == "sm_90")
    compiles = values(ten, lambda row: row["compile_s"])
    in_flight = values(rows, lambda row: row["bytes_in_flight"], max)
    return [
        Bar("Other instructions per MFLOP in the hot loop: mean", geometric_mean(tensor), 0.8),
        Bar("Other instructions per MFLOP in the hot loop: worst row", max(tensor), 1),
        Bar("Instructions per KB moved: worst row", max(streaming), 1),
        Bar("Either count on the five further workloads: worst row", max(further), 1),
        Bar("Spill accesses in hot loops", spills, 0),
        Bar("Bytes of stack on sm_90", stack, 0),
        Bar("CPU time from source to cubin: mean", geometric_mean(compiles), 0.7),
        Bar("Length of a TMA producer's loop: worst row", max(values(rows, tma_producer)), 1),
        Bar("Bytes in flight per SM: worst row", min(in_flight), 1, at_least=True),
    ]


def launch_times() -> dict[str, float]:
    """From a process of its own, because Triton must be imported before torch there."""
    command, root = [sys.executable, "-c", LAUNCH], Path(__file__).parent.parent
    return json.loads(subprocess.check_output(command, cwd=root).splitlines()[-1])


def launch_bars(times: dict[str, float]) -> list[Bar]:
    from benchmarks.launch_cost import BARS

    return [
        Bar(f"Host time: {ours} over {theirs}", times[ours] / times[theirs], bar)
        for (ours, theirs), bar in BARS.items()
    ]


def bars_table(bars: list[Bar]) -> str:
    lines = [
        (
            bar.measure,
            f"{bar.figure:.3f}" if bar.bar else f"{bar.figure:.0f}",
            f"{bar.bar:.2f} or {'more' if bar.at_least else 'less'}" if bar.bar else "0",
            "met" if bar.met else "MISSED",
        )
        for bar in bars
    ]
    return page.table(("Measure", "Figure", "Bar", "Result"), lines)


def ratios_table(rows: list[Row]) -> str:
    columns = {
        "Compile time": ratios(rows, lambda row: row["compile_s"]),
        "Producer": ratios(rows, tma_producer),
        "In flight": ratios(rows, lambda row: row["bytes_in_flight"], max),
    }
    cells = [{ratio.case: f"{ratio.value:.2f}" for ratio in column} for column in columns.values()]
    lines = [
        (
            *(r.case, f"{r.ours:.1f}", f"{r.best:.1f}", r.peer, f"{r.value:.3f}"),
            *(column.get(r.case, "") for column in cells),
        )
        for r in ratios(rows, instructions)
    ]
    return page.table(("Workload", "tilec", "Best peer", "Its row", "Ratio", *columns), lines)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--write", action="store_true", help="also update docs/performance.md")
    options = parser.parse_args()
    rows = compare.collect(CASES)
    if failed := [row for row in rows if "error" in row]:
        sys.exit(compare.table(failed))
    times = launch_times()
    bars = counted_bars(rows) + launch_bars(times)
    launches = [(name, f"{microseconds:.2f}") for name, microseconds in times.items()]
    parts = {
        "rows": f"```text\n{compare.describe(rows)}\n\n{compare.LEGEND}\n```",
        "ratios": ratios_table(rows),
        "launches": page.table(("Case", "Microseconds"), launches),
        "bars": bars_table(bars),
    }
    print(*parts.values(), sep="\n\n")
    if options.write:
        page.write(parts, {ratio.case: ratio.value for ratio in ratios(rows, instructions)})
    return not all(bar.met for bar in bars)


if __name__ == "__main__":
    sys.exit(main())
