"""Check tilec's values on a real GPU, then time it beside the libraries and the peers.

    python benchmarks/gpu_check.py

It needs only tilec and torch; Triton and cuTile are timed too if they are installed. Each workload
is checked at opt_level 0 to 3 with bounded waits, and then timed at the highest level that passed.
Every case has its own process and a time limit, so a hang or a fault costs that case alone. The
exit status is 1 unless all of tilec's cases pass.
"""

import argparse
import contextlib
import importlib.util
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

if not __package__:  # Run as a file.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

# The workloads are imported late, as each child must first choose the module that compiles them.
from benchmarks.rows import MODULES, family, stored_settings

Result = dict[str, Any]
LEVELS = (0, 1, 2, 3)
FORMAT = 1  # Of the JSON file.


@dataclass(frozen=True)
class Case:
    step: str  # "probe", "check" or "time".
    workload: str = ""
    compiler: str = "tilec"  # A row's label, or "library" for torch's own call.
    opt_level: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        level = "" if self.opt_level is None else f" at opt_level {self.opt_level}"
        return f"{self.step} {self.workload} with {self.compiler}{level}"


class Machine:
    """The GPU as a child process meets it. The tests put a stand-in here."""

    torch_device = "cuda"

    def opened(self, case: Case) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


def probe(machine: Machine) -> Result:
    import torch

    import tilec
    from tilec.runtime.cuda import driver

    gpu = driver.default_gpu()
    torch.zeros(1, device=machine.torch_device)  # A CPU build of torch fails here.
    versions = {"tilec": tilec.__version__, "torch": str(torch.__version__)}
    return {"gpu": gpu.name, "sm": gpu.sm} | versions


def perform(case: Case, options: argparse.Namespace, machine: Machine) -> Result:
    if case.step == "probe":
        return probe(machine)
    from benchmarks import gpu_cases

    if case.step == "check":
        return gpu_cases.check_example(case.workload)
    sizes = options.size, options.runs, machine.torch_device
    return gpu_cases.time_problem(case.workload, case.compiler, case.settings, *sizes)


def child(case: Case, options: argparse.Namespace, machine: Machine, parent: Connection) -> None:
    os.environ["TILE_LANG"] = "cuda.tile" if family(case.compiler) == "cutile" else "tilec"
    os.environ["TILEC_DEVICE"] = "cuda"
    os.environ["TILEC_MAX_OPT_LEVEL"] = str(case.opt_level or 0)
    # A bounded wait adds instructions, so what is timed has none.
    os.environ["TILEC_BOUNDED_WAITS"] = "1" if case.step == "check" else "0"
    try:
        with machine.opened(case):
            result = {"status": "ok"} | perform(case, options, machine)
    except Exception as error:
        status = "wrong" if isinstance(error, AssertionError) else "fault"
        detail = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        result = {"status": status, "detail": detail, "traceback": traceback.format_exc()}
    parent.send(result)


class Runner:
    """Runs cases one at a time, and saves the results after each."""

    def __init__(self, options: argparse.Namespace, machine: Machine) -> None:
        self.options, self.machine = options, machine
        self.results: list[Result] = []
        self.deadline = time.monotonic() + options.budget
        # The children fork from a server that has imported torch but never touches the GPU.
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["torch", "tilec"])

    def run(self, case: Case) -> Result:
        print(case, end=": ", file=sys.stderr, flush=True)  # First, in case the machine goes down.
        if time.monotonic() < self.deadline:
            result = self._in_child(case)
        else:
            result = {"status": "not run", "detail": "--budget was spent"}
        print(result["status"], result.get("detail", ""), file=sys.stderr)
        self.results.append(asdict(case) | result)
        saved = {"format": FORMAT, "size": self.options.size, "cases": self.results}
        self.options.json.write_text(json.dumps(saved, indent=1) + "\n")
        return result

    def _in_child(self, case: Case) -> Result:
        answers, end = self.processes.Pipe(duplex=False)
        process = self.processes.Process(target=child, args=(case, self.options, self.machine, end))
        process.start()
        end.close()
        try:
            if answers.poll(self.options.limit):
                return answers.recv()
            return {"status": "hang", "detail": f"no answer in {self.options.limit:g} s"}
        except EOFError:
            process.join(self.options.limit)
            return {"status": "crash", "detail": f"exit status {process.exitcode}"}
        finally:
            process.kill()  # The driver stops the kernels of a process that dies.
            process.join(self.options.limit)


def installed(label: str) -> bool:
    return importlib.util.find_spec(MODULES[family(label)]) is not None


def climb(runner: Runner, names: Sequence[str], sm: int) -> None:
    """tilec's cases come first, so that a spent budget costs only the comparisons."""
    passed = {}
    for level in runner.options.levels:
        for name in names:
            if runner.run(Case("check", name, opt_level=level))["status"] == "ok":
                passed[name] = max(level, passed.get(name, 0))
    timed = [name for name in names if name in passed and (sm >= 89 or "fp8" not in name)]
    for name in timed:
        runner.run(Case("time", name, opt_level=passed[name]))
        runner.run(Case("time", name, "library"))
    for name in timed if runner.options.peers else ():
        for label, settings in stored_settings(name, 90 if sm >= 90 else 80).items():
            if label != "tilec" and installed(label):
                runner.run(Case("time", name, label, settings=settings))


def show(results: list[Result], names: Sequence[str], levels: Sequence[int]) -> None:
    checks = Table("Workload", *(f"opt_level {n}" for n in levels), box=None)
    times = Table("Workload", "By", "Microseconds", "Rate", "tilec's time over it", box=None)
    for name in names:
        cases = [result for result in results if result["workload"] == name]
        checks.add_row(name, *(case["status"] for case in cases if case["step"] == "check"))
        timed = [case for case in cases if case["step"] == "time"]
        for case in timed:
            by = case.get("library", case["compiler"])
            by += "" if case["opt_level"] is None else f", opt_level {case['opt_level']}"
            if case["status"] != "ok":
                times.add_row(name, by, case["status"])
                continue
            ours = timed[0].get("seconds")
            ratio = f"{ours / case['seconds']:.2f}" if ours else ""
            rate = f"{case['rate']:.1f} {case['unit']}"
            times.add_row(name, by, f"{case['seconds'] * 1e6:.1f}", rate, ratio)
    Console(width=100).print(checks, "", times)


def parse(argv: Sequence[str] | None, workloads: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=workloads, default=workloads, metavar="WORKLOAD")
    add("--levels", nargs="+", type=int, choices=LEVELS, default=LEVELS)
    add("--size", type=int, default=4096, help="a timed matrix's side (default: 4096)")
    add("--runs", type=int, default=30, help="timed runs of each case (default: 30)")
    add("--limit", type=float, default=45, help="seconds for one case (default: 45)")
    add("--budget", type=float, default=540, help="start no case after so many seconds (540)")
    add("--no-peers", dest="peers", action="store_false", help="leave out Triton and cuTile")
    add("--json", type=Path, default=Path("gpu_check.json"), help="(default: gpu_check.json)")
    options = parser.parse_args(argv)
    if options.size < 128 or options.size % 128 or options.runs < 1:
        parser.error("--size must be a positive multiple of 128, and --runs at least 1")
    return options


def main(argv: Sequence[str] | None = None, machine: Machine | None = None) -> int:
    from benchmarks.workloads import ALL

    options = parse(argv, list(ALL))
    runner = Runner(options, machine or Machine())
    found = runner.run(Case("probe", "the GPU"))
    if found["status"] != "ok":
        print("gpu_check needs an NVIDIA GPU and a CUDA build of torch", file=sys.stderr)
        return 1
    climb(runner, options.only, found["sm"])
    print(f"{found['gpu']} (sm_{found['sm']}), tilec {found['tilec']}, torch {found['torch']}\n")
    show(runner.results, options.only, options.levels)
    return int(any(r["status"] != "ok" for r in runner.results if r["compiler"] == "tilec"))


if __name__ == "__main__":
    sys.exit(main())
