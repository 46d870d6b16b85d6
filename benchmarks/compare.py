"""Compile each workload with cuTile, Triton and tilec, and compare the machine code.

    python -m benchmarks.compare
    python -m benchmarks.compare --compiler tilec --only decode --arch sm_90

No GPU is needed, but the `peers` extra is. The peers' settings are in peer_settings.json.
"""

import argparse
import importlib
import json
import statistics
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from rich.console import Console
from rich.progress import track

from benchmarks.rows import MODULES, Row, family, measure_afresh, stored_settings
from benchmarks.workloads import ALL, CASES

LEGEND = """\
thr, regs, stack, smemKB: threads per block, registers, stack (spill) bytes, shared memory
blk/SM: blocks that fit on one A100 or H100 SM; instr: instructions in the cubin
cpu_s: CPU seconds from source to cubin, child processes included, after one other compile
wi/KB: estimated warp-instructions per block per KB moved (loop-free kernels)
flyKB: KB of loads in flight per SM (loop-free kernels)
loop, mma: all and tensor-core instructions per warp in one trip through the hot loop
MFLOP: tensor work per warp per trip; other/MF: non-tensor warp-instructions per MFLOP
bar, mbar, wait, spill: barriers, mbarrier waits, HGMMA waits and local accesses in that loop
prod: instructions in a separate copy loop, counted in other/MF only if it gathers
memory: widths of global accesses in bits, and the data-movement instructions in use"""


def collect(cases: list[tuple[str, int]], compilers: Collection[str] = MODULES) -> list[Row]:
    wanted = [
        (label, name, sm, settings)
        for name, sm in cases
        for label, settings in stored_settings(name, sm).items()
        if family(label) in compilers
    ]
    # Each row counts only its own process's CPU time, so two may run at once.
    with ThreadPoolExecutor(2) as pool:
        rows = pool.map(lambda row: measure_afresh(*row), wanted)
        console = Console(stderr=True)
        return list(track(rows, "Compiling", len(wanted), console=console, transient=True))


def cells(row: Row) -> dict[str, str]:
    shown = {key: row[key] for key in ("arch", "workload", "compiler")}
    if "error" in row:
        return shown | {"memory": "FAILED: " + row["error"].splitlines()[-1][:80]}
    shown |= {
        "thr": row["threads"],
        "regs": row["registers"],
        "stack": row["stack_bytes"],
        "smemKB": f"{row['shared_bytes'] / 1024:.1f}",
        "blk/SM": row["blocks_per_sm"],
        "instr": row["instructions"],
        "cpu_s": f"{row['compile_s']:.2f}",
    }
    if loop := row["loop"]:
        shown |= {
            "loop": loop["instructions"],
            "mma": loop["mma"],
            "MFLOP": f"{loop['flops'] / 1e6:.2f}",
            "other/MF": round(loop["other_per_mflop"]),
            "bar": loop["barriers"],
            "mbar": loop["mbarrier_waits"],
            "wait": loop["mma_waits"],
            "spill": loop["spill_accesses"],
            "prod": row["producer_loop"],
        }
    elif row["warp_instructions_per_kb"]:
        shown["wi/KB"] = f"{row['warp_instructions_per_kb']:.1f}"
        shown["flyKB"] = row["bytes_in_flight"] // 1024
    widths = {op: op + "." + "/".join(map(str, bits)) for op, bits in row["global_bits"].items()}
    shown["memory"] = " ".join([*widths.values(), *(f for f in row["features"] if f not in widths)])
    return {key: str(value) for key, value in shown.items()}


def table(rows: list[Row]) -> str:
    body = [cells(row) for row in rows]
    keys = sorted(dict.fromkeys(key for line in body for key in line), key="memory".__eq__)
    grid = [keys, *([line.get(key, "-") for key in keys] for line in body)]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    text = ("arch", "workload", "compiler", "memory")
    pads = [str.ljust if key in text else str.rjust for key in keys]
    return "\n".join(
        "  ".join(pad(c, w) for pad, c, w in zip(pads, line, widths, strict=True)).rstrip()
        for line in grid
    )


def startup(family: str, rows: list[Row]) -> str:
    good = [row for row in rows if row["compiler"].startswith(family) and "error" not in row]
    if not good:
        return f"{family}: nothing compiled"
    module = importlib.import_module(MODULES[family])
    load, first = (statistics.median(r[k] for r in good) for k in ("import_s", "first_compile_s"))
    return (
        f"{family} {getattr(module, '__version__', '?')}: import {load:.2f} s, "
        f"first small kernel in a process {first:.2f} s (median CPU time)"
    )


def describe(rows: list[Row]) -> str:
    """The streaming kernels' table, the others', and what each compiler costs to start."""
    streaming = {name for name in {row["workload"] for row in rows} if ALL[name]().block_bytes}
    parts = [[r for r in rows if (r["workload"] in streaming) == kind] for kind in (True, False)]
    compilers = dict.fromkeys(family(row["compiler"]) for row in rows)
    costs = "\n".join(startup(compiler, rows) for compiler in compilers)
    return "\n\n".join([*(table(part) for part in parts if part), costs])


def add_case_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", metavar="NAME", default="", help="a workload, or its prefix")
    parser.add_argument("--arch", choices=("sm_80", "sm_90"), help="default: both")


def chosen_cases(options: argparse.Namespace) -> list[tuple[str, int]]:
    cases = [
        (name, sm)
        for name, sm in CASES
        if name.startswith(options.only) and options.arch in (None, f"sm_{sm}")
    ]
    return cases or sys.exit(f"no such workload for this target; there are {', '.join(ALL)}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=LEGEND, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_case_options(parser)
    parser.add_argument("--compiler", choices=MODULES, help="default: all")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    options = parser.parse_args()
    rows = collect(chosen_cases(options), [options.compiler] if options.compiler else MODULES)
    print(json.dumps(rows, indent=2) if options.json else describe(rows))
    return any("error" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
