"""Measure every figure that tilec is held to, and print it beside its bar.

    python -m benchmarks.figures [--write]
    python -m benchmarks.figures --quick [--only NAME ...] [--arch sm_90]

Times on a GPU are the model's estimates. The exit status is 1 if a bar is missed. It needs the
`peers` extra and a C compiler, but no GPU. With --quick, only tilec compiles, and its times are set
against those that `benchmarks.sweep` stored.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, astuple, dataclass
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

from benchmarks import compare, hot_loops, ops_speed, page, planner
from benchmarks.bars import Bar, bars_table
from benchmarks.builds import build_afresh
from benchmarks.rows import Row, estimate_tilec, instruction_count, is_comparable, stored_peers
from benchmarks.workloads import CASES, SUITES

LAUNCH = "from benchmarks.launch_cost import *; import json; print(json.dumps(measure()))"


@dataclass(frozen=True)
class Limits:
    """For the mean and for the worst row of a ratio. None is no bar."""

    mean: float | None
    worst: float | None


FIRST, *BLACKWELL, HEADS = SUITES
TIME = {FIRST: Limits(0.95, 1.05), HEADS: Limits(None, 0.9)} | dict.fromkeys(
    BLACKWELL, Limits(1, 1.1)
)
COMPILE_TIME = {FIRST: Limits(0.7, 1)} | dict.fromkeys(BLACKWELL, Limits(0.7, None))
# cuBLAS's published TFLOP/s on 16-bit products of 8192 x 8192: with K = 4096 on a B200 (Triton's
# Gluon tutorial 14), and with K = 8192 on an RTX 5090 (gau-nernst/learn-cuda).
CUBLAS = {100: 1432, 120: 202.9}


@dataclass(frozen=True)
class Ratio:
    """tilec's row for one workload on one target, and the peer's that is best by one measure."""

    ours: Row
    theirs: Row
    value: float

    @property
    def case(self) -> str:
        return case_of(self.ours)


def case_of(row: Row) -> str:
    return f"{row['workload']} {row['arch']}"


def ratios(rows: list[Row], measure: Callable[[Row], float | None]) -> list[Ratio]:
    """A ratio for each case in which tilec and a peer have this measure."""
    found = []
    for _, group in groupby(rows, case_of):
        measured = {row["compiler"]: row for row in group if measure(row)}
        if (ours := measured.pop("tilec", None)) and measured:
            theirs = min(measured.values(), key=measure)
            found.append(Ratio(ours, theirs, measure(ours) / measure(theirs)))
    return found


def time(row: Row) -> float | None:
    return row["microseconds"] if is_comparable(row) else None


def instructions(row: Row) -> float | None:
    return instruction_count(row) if is_comparable(row) else None


def compile_time(row: Row) -> float:
    return row["compile_s"]


def within(suite: str, found: list[Ratio]) -> list[Ratio]:
    cases = {f"{name} sm_{sm}" for name, sm in SUITES[suite]}
    return [ratio for ratio in found if ratio.case in cases]


def ratio_bars(measure: str, found: list[Ratio], limits: dict[str, Limits]) -> Iterator[Bar]:
    for suite in (x for x in SUITES if x in limits):
        mean, worst = astuple(limits[suite])
        values = [ratio.value for ratio in within(suite, found)]
        if values and mean:
            yield Bar(f"{measure}, {suite}: mean", geometric_mean(values), mean)
        if values and worst:
            yield Bar(f"{measure}, {suite}: worst row", max(values), worst)


def past_the_worst(found: list[Ratio], limits: dict[str, Limits]) -> list[Ratio]:
    bars = {suite: x.worst for suite, x in limits.items() if x.worst}
    return [r for suite, bar in bars.items() for r in within(suite, found) if r.value > bar]


def model_bars() -> list[Bar]:
    from benchmarks.calibration import results

    error, in_order = results.figures()
    return [
        Bar("The model on published timings that it was not fitted to: mean error", error, 0.15),
        Bar("Of their pairs that differ by 10%, the share in order", in_order, 0.9, at_least=True),
        Bar(
            "Kernels planned within 5% of their best candidate",
            planner.figure(),
            0.9,
            at_least=True,
        ),
    ]


def time_bars(rows: list[Row]) -> list[Bar]:
    return [*ratio_bars("Time over the best peer's", ratios(rows, time), TIME)]


def compile_bars(rows: list[Row]) -> list[Bar]:
    return [
        *ratio_bars("Compile time over the best peer's", ratios(rows, compile_time), COMPILE_TIME)
    ]


def blackwell_bars(sm: int) -> list[Bar]:
    case, title = ops_speed.matmul("square", 8192, 8192, 8192), f"sm_{sm}"
    rate = case.flops / ops_speed.measure(case, sm).microseconds / 1e6
    found = [hot_loops.faults(*case) for case in SUITES[title]]
    return [
        Bar(f"`ops.matmul` of 8192³, {title}: estimated TFLOP/s", rate, CUBLAS[sm], at_least=True),
        Bar(f"Workloads that spill in a hot loop, {title}", sum(x.spills > 0 for x in found), 0),
        Bar(
            f"Workloads with bank conflicts there, {title}",
            sum(x.bank_conflicts > 0 for x in found),
            0,
        ),
    ]


def full_rows() -> list[Row]:
    """A cached compile was timed under another load, so each case's quickest is timed again."""
    rows = []
    for name, sm in CASES:
        *peers, ours = compare.collect([(name, sm)])
        if failed := [row for row in (*peers, ours) if "error" in row]:
            sys.exit(compare.table(failed))
        best = min(peers, key=compile_time)
        best["compile_s"] = build_afresh(best["compiler"], name, sm, best["settings"]).compile_s
        rows += [*peers, ours]
    return rows


def quick_rows(cases: list[tuple[str, int]]) -> list[Row]:
    rows = []
    for name, sm in cases:
        by_label = stored_peers(name, sm) | {"tilec": asdict(estimate_tilec(name, sm))}
        case = {"workload": name, "arch": f"sm_{sm}"}
        rows += [case | {"compiler": label} | row for label, row in by_label.items()]
    return rows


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


def times_table(found: list[Ratio]) -> str:
    titles = "Workload", "Ratio", "tilec, µs", "Its bound", "Best peer", "Its µs", "Its bound"
    lines = [
        (
            *(r.case, f"{r.value:.2f}", f"{r.ours['microseconds']:.1f}", r.ours["bound"]),
            *(r.theirs["compiler"], f"{r.theirs['microseconds']:.1f}", r.theirs["bound"]),
        )
        for r in found
    ]
    return page.table(titles, lines)


def losses(rows: list[Row]) -> str:
    """The rows that miss the bars for the worst row."""
    slower = past_the_worst(ratios(rows, time), TIME)
    later = [
        f"{r.case} ({r.value:.1f})"
        for r in past_the_worst(ratios(rows, compile_time), COMPILE_TIME)
    ]
    table = times_table(sorted(slower, key=lambda r: -r.value)) if slower else "No row is slower."
    return table + (f"\n\nA peer compiles these sooner: {', '.join(later)}." if later else "")


def diagnosis(rows: list[Row]) -> str:
    mean = geometric_mean(ratio.value for ratio in within(FIRST, ratios(rows, instructions)))
    return f"On {FIRST}, tilec's counts are {mean:.2f} of the leanest of these rows, in the mean."


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="also update docs/performance.*")
    mode.add_argument("--quick", action="store_true", help="only the times against the peers'")
    compare.add_case_options(parser)
    options = parser.parse_args()
    cases = compare.chosen_cases(options)
    if options.quick:
        rows = quick_rows(cases)
        print(times_table(ratios(rows, time)), bars_table(bars := time_bars(rows)), sep="\n\n")
        return not all(bar.met for bar in bars)
    if cases != CASES:
        parser.error("--only and --arch need --quick")
    rows, launches = full_rows(), launch_times()
    bars = [*model_bars(), *time_bars(rows), *(Bar(*x) for x in ops_speed.bars())]
    bars += [bar for sm in CUBLAS for bar in blackwell_bars(sm)]
    bars += [*compile_bars(rows), *launch_bars(launches)]
    parts = {
        "losses": losses(rows),
        "counts": diagnosis(rows),
        "launches": page.table(("Case", "µs"), [(k, f"{us:.2f}") for k, us in launches.items()]),
        "bars": bars_table(bars),
    }
    print(times_table(ratios(rows, time)), *parts.values(), sep="\n\n")
    if options.write:
        chart = {ratio.case: ratio.value for ratio in ratios(rows, time)}
        page.write(parts, chart, [compare.cells(row) for row in rows])
    return not all(bar.met for bar in bars)


if __name__ == "__main__":
    sys.exit(main())
