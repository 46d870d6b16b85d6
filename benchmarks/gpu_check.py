"""Check tilec's values on a real GPU, then time it beside the libraries and the peers.

    python benchmarks/gpu_check.py

It needs a checkout and torch; Triton and cuTile are timed too if they are installed. Each workload
is checked at opt_level 0 to 3 with bounded waits, and so are a few hundred random kernels. Then
each workload is timed at the highest level that passed. Every case has its own process and a time
limit, so a hang or a fault costs that case alone. The exit status is 1 unless all of tilec's cases
pass.
"""

import argparse
import contextlib
import importlib.util
import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

if not __package__:  # Run as a file.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from benchmarks.builds import MODULES, family
from benchmarks.rows import stored_settings
from benchmarks.workloads import ALL, CASES

Result = dict[str, Any]
LEVELS = (0, 1, 2, 3)
FORMAT = 1  # Of the JSON file.
SEEDS_PER_CASE = 10  # Starting a process on a GPU takes longer than one random kernel does.
SECONDS_TO_STOP = 10  # Kept from the budget, for the last children to die.


@dataclass(frozen=True)
class Case:
    step: str  # "probe", "check", "random" or "time".
    workload: str = ""  # For random kernels, their seeds, such as "20:30".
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
    mode = driver.api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
    is_exclusive = bool(driver.call("cuDeviceGetAttribute", mode, gpu.ordinal))
    return {"gpu": gpu.name, "sm": gpu.sm, "is_exclusive": is_exclusive} | versions


def perform(case: Case, options: argparse.Namespace, machine: Machine) -> Result:
    if case.step == "probe":
        return probe(machine)
    from benchmarks import gpu_cases

    if case.step == "check":
        return gpu_cases.check_example(case.workload)
    if case.step == "random":
        return gpu_cases.check_random_kernels(range(*map(int, case.workload.split(":"))))
    sizes = options.small, options.runs, machine.torch_device
    return gpu_cases.time_problem(case.workload, case.compiler, case.settings, *sizes)


def child(case: Case, options: argparse.Namespace, machine: Machine, parent: Connection) -> None:
    os.environ["TILEC_DEVICE"] = "cuda"
    os.environ["TILEC_MAX_OPT_LEVEL"] = str(
        max(LEVELS) if case.opt_level is None else case.opt_level
    )
    os.environ.setdefault("TILEC_CACHE_DIR", options.cache)
    # A bounded wait adds instructions, so what is timed has none.
    os.environ["TILEC_BOUNDED_WAITS"] = "0" if case.step == "time" else "1"
    try:
        with machine.opened(case):
            result = {"status": "ok"} | perform(case, options, machine)
    except Exception as error:
        status = "wrong" if isinstance(error, AssertionError) else "fault"
        detail = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        result = {"status": status, "detail": detail, "traceback": traceback.format_exc()}
    parent.send(result)


class Runner:
    """Runs each case in a process of its own, and saves the results after each."""

    def __init__(self, options: argparse.Namespace, machine: Machine, started: float) -> None:
        self.options, self.machine = options, machine
        self.results: list[Result] = []
        self.deadline = started + options.budget - SECONDS_TO_STOP
        self._lock = threading.Lock()
        # The children fork from a server that has imported torch but never touches the GPU.
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["torch", "tilec"])

    def run(self, case: Case) -> Result:
        result = self._in_child(case) or {"status": "not run", "detail": "--budget was spent"}
        with self._lock:
            print(f"{case}: {result['status']}", result.get("detail", ""), file=sys.stderr)
            self.results.append(asdict(case) | result)
            saved = {"format": FORMAT, "small": self.options.small, "cases": self.results}
            self.options.json.write_text(json.dumps(saved, indent=1) + "\n")
        return result

    def _in_child(self, case: Case) -> Result | None:
        """None if the budget ends first."""
        if time.monotonic() >= self.deadline:
            return None
        answers, end = self.processes.Pipe(duplex=False)
        process = self.processes.Process(target=child, args=(case, self.options, self.machine, end))
        with self._lock:
            process.start()
        end.close()
        limit, left = self.options.limit, max(self.deadline - time.monotonic(), 0)
        try:
            if answers.poll(min(limit, left)):
                return answers.recv()
            hang = {"status": "hang", "detail": f"no answer in {limit:g} s"}
            return hang if limit <= left else None
        except EOFError:
            process.join(SECONDS_TO_STOP / 4)
            return {"status": "crash", "detail": f"exit status {process.exitcode}"}
        finally:
            process.kill()  # The driver stops the kernels of a process that dies.
            process.join(SECONDS_TO_STOP / 4)


def installed(label: str) -> bool:
    return importlib.util.find_spec(MODULES[family(label)]) is not None


def climb(runner: Runner, names: Sequence[str], sm: int, jobs: int) -> None:
    """tilec's cases come first, so that a spent budget costs only the comparisons."""
    count = runner.options.random
    checks = [Case("check", name, opt_level=n) for n in runner.options.levels for name in names]
    for first in range(0, count, SEEDS_PER_CASE):
        checks.append(Case("random", f"{first}:{min(first + SEEDS_PER_CASE, count)}"))
    passed: dict[str, int] = {}
    # A check spends its time compiling, so several share the GPU. What is timed has it alone.
    with ThreadPoolExecutor(jobs) as pool:
        for case, result in zip(checks, pool.map(runner.run, checks), strict=True):
            if result["status"] == "ok" and case.opt_level is not None:
                passed[case.workload] = max(case.opt_level, passed.get(case.workload, 0))
    timed = [name for name in names if name in passed and (sm >= 89 or "fp8" not in name)]
    for name in timed:
        runner.run(Case("time", name, opt_level=passed[name]))
        runner.run(Case("time", name, "library"))
    for name in timed if runner.options.peers else ():
        for label, settings in stored_settings(
            name, max(x for _, x in CASES if x <= max(sm, 80))
        ).items():
            if label != "tilec" and installed(label):
                runner.run(Case("time", name, label, settings=settings))


def show(results: list[Result], names: Sequence[str], levels: Sequence[int]) -> None:
    checks = Table("Workload", *(f"opt_level {n}" for n in levels), box=None)
    columns = "Workload", "By", "Microseconds", "Estimated", "Bound", "Rate", "tilec's time over it"
    times = Table(*columns, box=None)
    for name in names:
        cases = [result for result in results if result["workload"] == name]
        statuses = {case["opt_level"]: case["status"] for case in cases if case["step"] == "check"}
        checks.add_row(name, *(statuses[level] for level in levels))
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
            model = (f"{case['estimated_us']:.1f}", case["bound"]) if "bound" in case else ("", "")
            times.add_row(name, by, f"{case['seconds'] * 1e6:.1f}", *model, rate, ratio)
    batches = [result for result in results if result["step"] == "random"]
    random = [f"{sum(x.get('kernels', 0) for x in batches)} random kernels gave the right values"]
    random += [f"seeds {x['workload']}: {x['status']}" for x in batches if x["status"] != "ok"]
    Console(width=140).print(checks, "", "\n".join(random), "", times)


def parse(argv: Sequence[str] | None, workloads: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=workloads, default=workloads, metavar="WORKLOAD")
    add("--levels", nargs="+", type=int, choices=LEVELS, default=LEVELS)
    add("--small", action="store_true", help="time the small examples, not the real sizes")
    add("--runs", type=int, default=30, help="timed runs of each case (default: 30)")
    add("--limit", type=float, default=45, help="seconds for one case (default: 45)")
    add("--budget", type=float, default=530, help="seconds for the whole run (default: 530)")
    add("--random", type=int, default=300, help="random kernels to check (default: 300)")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="checks that run at once")
    add("--no-peers", dest="peers", action="store_false", help="leave out Triton and cuTile")
    add("--json", type=Path, default=Path("gpu_check.json"), help="(default: gpu_check.json)")
    options = parser.parse_args(argv)
    if min(options.runs, options.jobs) < 1:
        parser.error("--runs and --jobs must be at least 1")
    return options


def main(argv: Sequence[str] | None = None, machine: Machine | None = None) -> int:
    started = time.monotonic()
    options = parse(argv, list(ALL))
    # The cases share what they compile, and leave nothing in the user's cache.
    with tempfile.TemporaryDirectory(prefix="tilec-gpu-check-") as options.cache:
        runner = Runner(options, machine or Machine(), started)
        found = runner.run(Case("probe", "the GPU"))
        if found["status"] != "ok":
            print("gpu_check needs an NVIDIA GPU and a CUDA build of torch", file=sys.stderr)
            return 1
        climb(runner, options.only, found["sm"], 1 if found["is_exclusive"] else options.jobs)
    print(f"{found['gpu']} (sm_{found['sm']}), tilec {found['tilec']}, torch {found['torch']}\n")
    show(runner.results, options.only, options.levels)
    return int(any(r["status"] != "ok" for r in runner.results if r["compiler"] == "tilec"))


if __name__ == "__main__":
    sys.exit(main())
