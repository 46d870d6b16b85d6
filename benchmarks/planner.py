"""How near the planner's choice comes to its best candidate, when each is compiled and estimated.

    python -m benchmarks.planner [--random N] [NAME ...]

The planner prices a schedule from tile IR and guessed trips. This reads each candidate's machine
code, with the true trips. To compile them all would take hours, so the rivals are the cheapest
of each kind, and the next few in price.
"""

import argparse
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tilec as ct
from benchmarks import workloads
from tests.random_kernels.check import define, materialise
from tests.random_kernels.generate import generate

BAR = 1.05
NEXT_IN_PRICE, KINDS = 2, 4
RANDOM_KERNELS = 20
FIRST_SEED = 20  # The seeds before it shaped the planner's guesses.


@dataclass(frozen=True)
class Trial:
    name: str
    times: dict[str, float]  # By schedule, the planner's choice first.

    @property
    def ratio(self) -> float:
        return next(iter(self.times.values())) / min(self.times.values())


def _kind(line: str) -> str:
    """A schedule's form, instructions, warps and blocks."""
    return re.sub(r"\d+ stages? by|, \d+ TMA stores?|, taking turns", "", line)


def rivals(lines: Sequence[str]) -> list[int]:
    firsts = {_kind(line): number for number, line in reversed(list(enumerate(lines)))}
    numbers = {*range(min(1 + NEXT_IN_PRICE, len(lines))), *sorted(firsts.values())[:KINDS]}
    return sorted(numbers)


def trial(name: str, kernel: Any, grid: Sequence[int], args: Sequence[Any], sm: int) -> Trial:
    def build(number: int) -> Any:
        return ct.compile(kernel.replace_hints(schedule=number), args, f"sm_{sm}", grid=grid)

    lines = build(0).schedules
    times = {lines[number]: build(number).estimate.microseconds for number in rivals(lines)}
    return Trial(f"{name} sm_{sm}", times)


def workload_trials(names: Sequence[str] = ()) -> Iterator[Trial]:
    for name, sm in itertools.product(names or workloads.MAKERS, (80, 90)):
        work = workloads.real(name, sm)
        if work.flops and (name, sm) != ("fp8_matmul", 80):
            yield trial(name, work.kernel, work.grid, work.args, sm)


def random_trials(count: int) -> Iterator[Trial]:
    """Without their hints, which would overrule the price. They are small, and so is their time."""
    for seed in range(FIRST_SEED, FIRST_SEED + count):
        program, sm = generate("mma", seed), (80, 90)[seed % 2]
        hints = dict.fromkeys(("occupancy", "num_worker_warps", "num_ctas"))
        kernel = define(program, ct=ct).replace_hints(opt_level=3, **hints)
        yield trial(f"random {seed}", kernel, program.grid, materialise(program)[0], sm)


def figure(random: int = RANDOM_KERNELS) -> float:
    """The share of the workloads and random kernels with products that are within the bar."""
    trials = itertools.chain(workload_trials(), random_trials(random))
    return statistics.fmean(x.ratio <= BAR for x in trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="workloads; by default, all")
    parser.add_argument("--random", type=int, default=RANDOM_KERNELS, metavar="N")
    options = parser.parse_args()
    for trials in (workload_trials(options.names), random_trials(options.random)):
        within = []
        for x in trials:
            (chosen, time), best = (
                next(iter(x.times.items())),
                min(x.times, key=x.times.__getitem__),
            )
            print(f"{x.name:28}{time:9.1f} us  {x.ratio:.3f}  {chosen}", flush=True)
            within.append(x.ratio <= BAR)
            if not within[-1]:
                print(f"{'The best is':>47}  {best}")
        print(f"Within {BAR}: {sum(within)} of {len(within)}")


if __name__ == "__main__":
    main()
