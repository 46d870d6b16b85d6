"""Compile each workload with cuTile, Triton and tilec, and print every row with its counts.

    python -m benchmarks.compare
    python -m benchmarks.compare --compiler tilec --only decode --arch sm_90
    python -m benchmarks.compare --only tf32 --arch sm_90 --cubins FOLDER

No GPU is needed, but the `peers` extra is. The peers' settings are in peers.json.
"""

import argparse
import json
import sys
from collections.abc import Collection
from pathlib import Path

from benchmarks import page
from benchmarks.builds import MODULES, build, family
from benchmarks.rows import Row, instruction_count, measure, stored_settings
from benchmarks.workloads import CASES, EVERY

LEGEND = """\
us, bound, peak: the estimated time, what bounds it, and the share of the tensor or DRAM peak
cpu_s: CPU seconds from source to cubin, child processes included
threads, regs, stack, smem_kb, blocks: a block's resources, and how many fit on an SM
count: instructions per MFLOP in the hot loop, but for the tensor cores'; or else per KB moved
fly_kb: KB of loads in flight on an SM, for a kernel without a loop
loop, mma: all and tensor-core instructions of a warp, in one trip through the hot loop
bar, mbar, wait, spill: barriers, mbarrier waits, wgmma waits and local accesses in that loop
producer: instructions in a separate copy loop, which join `count` only if it gathers
memory: widths of global accesses in bits, and the instructions that move data"""
LOOP_COLUMNS = {
    "loop": "instructions",
    "mma": "mma",
    "bar": "barriers",
    "mbar": "mbarrier_waits",
    "wait": "mma_waits",
    "spill": "spill_accesses",
}


def collect(
    cases: list[tuple[str, int]], compilers: Collection[str] = MODULES, cubins: Path | None = None
) -> list[Row]:
    rows = []
    for name, sm in cases:
        for label, settings in stored_settings(name, sm).items():
            if family(label) in compilers:
                built = build(label, name, sm, settings)
                rows.append(measure(label, name, sm, settings, built))
                if cubins:
                    (cubins / f"{name}.sm_{sm}.{label}.cubin").write_bytes(built.cubin)
        print(f"{name} sm_{sm}", file=sys.stderr)
    return rows


def cells(row: Row) -> dict[str, str]:
    shown = {key: row[key] for key in ("workload", "arch", "compiler")}
    shown["settings"] = " ".join(f"{key}={value}" for key, value in row["settings"].items())
    if "error" in row:
        return shown | {"bound": "FAILED: " + row["error"].splitlines()[0][:80]}
    count, loop = instruction_count(row), row["loop"]
    widths = {op: op + "." + "/".join(map(str, bits)) for op, bits in row["global_bits"].items()}
    shown |= {
        "us": f"{row['microseconds']:.1f}",
        "bound": row["bound"],
        "peak": f"{row['share']:.2f}",
        "cpu_s": f"{row['compile_s']:.2f}",
        "threads": row["threads"],
        "regs": row["registers"],
        "stack": row["stack_bytes"],
        "smem_kb": round(row["shared_bytes"] / 1024),
        "blocks": row["blocks_per_sm"],
        "count": f"{count:.1f}" if count else "",
        "fly_kb": (row["bytes_in_flight"] or 0) // 1024 or "",
        **{title: loop[key] if loop else "" for title, key in LOOP_COLUMNS.items()},
        "producer": row["producer_loop"] or "",
        "memory": " ".join([*widths.values(), *(f for f in row["features"] if f not in widths)]),
    }
    return {key: str(value) for key, value in shown.items()}


def table(rows: list[Row]) -> str:
    body = [cells(row) for row in rows]
    titles = [key for key in max(body, key=len) if any(line.get(key) for line in body)]
    return page.table(titles, ([line.get(key, "") for key in titles] for line in body))


def add_case_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", metavar="NAME", nargs="+", default=[""], help="workloads, or parts of their names"
    )
    targets = dict.fromkeys(f"sm_{sm}" for _, sm in CASES)
    parser.add_argument("--arch", choices=targets, help="default: all")


def chosen_cases(options: argparse.Namespace) -> list[tuple[str, int]]:
    cases = [
        (name, sm)
        for name, sm in CASES
        if any(part in name for part in options.only) and options.arch in (None, f"sm_{sm}")
    ]
    return cases or sys.exit(f"no such workload for this target; there are {', '.join(EVERY)}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=LEGEND, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_case_options(parser)
    parser.add_argument("--compiler", choices=MODULES, help="default: all")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--cubins", type=Path, metavar="FOLDER", help="also save each row's cubin")
    options = parser.parse_args()
    if options.cubins:
        options.cubins.mkdir(parents=True, exist_ok=True)
    compilers = [options.compiler] if options.compiler else MODULES
    rows = collect(chosen_cases(options), compilers, options.cubins)
    print(json.dumps(rows, indent=2) if options.json else table(rows))
    return any("error" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
