"""One row of the comparison: a workload, built by one compiler for one target, and estimated.

One model reads every compiler's cubin. The trips and the traffic come from the workload's source.
"""

import functools
import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import sass
from benchmarks.builds import Build, Settings, family
from benchmarks.workloads import padded, real
from tilec.codegen.timing import Estimate
from tilec.runtime import estimates
from tilec.speed.sass import Binary

Row = dict[str, Any]

PEERS_FILE = Path(__file__).with_name("peers.json")


def stored_peers(name: str, sm: int) -> dict[str, Row]:
    """By label: the best settings that `sweep` found, with their time and bound."""
    return json.loads(PEERS_FILE.read_text()).get(f"{name} sm_{sm}", {})


def stored_settings(name: str, sm: int) -> dict[str, Settings]:
    """The label and settings of each row. tilec has none."""
    return {label: row["settings"] for label, row in stored_peers(name, sm).items()} | {"tilec": {}}


def is_comparable(row: Row) -> bool:
    """Triton's exp and division are approximate, so its exact softmax does less work."""
    return (family(row["compiler"]), row["workload"]) != ("triton", "softmax")


@functools.cache
def problem(name: str, sm: int) -> Any:
    """As the peers solve it."""
    work = padded(real(name, sm))
    return estimates.problem_of(work.kernel, work.grid, work.args)


@functools.lru_cache(4)
def read(built: Build) -> Binary:
    return estimates.read_cubin(built.cubin, built.threads, built.dynamic_shared)


def estimate(name: str, sm: int, built: Build) -> Estimate:
    launch = built.threads, built.dynamic_shared, built.cluster or read(built).cluster
    return estimates.estimate_cubin(built.cubin, problem(name, sm), *launch)


def estimate_tilec(name: str, sm: int) -> Estimate:
    """As `estimate`, on the grid that tilec launches, which may split or gather the given one."""
    work = real(name, sm)
    return estimates.estimate_launch(work.kernel, work.grid, work.args, f"sm_{sm}")


def counts(built: Build) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(built.cubin)
        return asdict(sass.analyse(cubin, built.threads, built.dynamic_shared))


def streaming_counts(name: str, sm: int, row: Row) -> Row:
    work, issued = real(name, sm), row["warp_instructions"]
    if not (work.block_bytes and issued):
        return {"warp_instructions_per_kb": None, "bytes_in_flight": None}
    # An asynchronous copy needs no registers, so all of a block's input counts as in flight.
    copied = {"UTMALDG", "LDGSTS"} & set(row["features"])
    loaded = min(row["loads_in_flight"] * row["threads"], work.read_bytes)
    return {
        "warp_instructions_per_kb": issued * 1024 / work.block_bytes,
        "bytes_in_flight": (work.read_bytes if copied else loaded) * row["blocks_per_sm"],
    }


def instruction_count(row: Row) -> float | None:
    """Other instructions per MFLOP in the hot loop, or instructions per KB moved."""
    return row["loop"]["other_per_mflop"] if row["loop"] else row["warp_instructions_per_kb"]


def measure(label: str, name: str, sm: int, settings: Settings, built: Build) -> Row:
    """The row, which has an "error" if it did not build."""
    row = {"workload": name, "arch": f"sm_{sm}", "compiler": label, "settings": settings}
    if built.error:
        return row | {"error": built.error}
    found = estimate_tilec(name, sm) if label == "tilec" else estimate(name, sm, built)
    row |= asdict(found) | counts(built) | {"compile_s": built.compile_s}
    return row | streaming_counts(name, sm, row)
