"""Search for the peers' best settings on the further workloads, and store them.

    python -m benchmarks.sweep [--only NAME] [--arch sm_90]

Each of Triton's forms, and cuTile, is searched one setting at a time, until no change to a single
setting lowers the count that the comparison uses. Settings that do not fit on the GPU are dropped.
One of the first ten workloads is searched only if `--only` names it.
"""

import argparse
import json
import math

from benchmarks.compare import add_case_options, chosen_cases
from benchmarks.rows import SETTINGS_FILE, Settings, figure, measure_afresh
from benchmarks.triton_calls import POINTERS, SPECIALISED, forms
from benchmarks.workloads import ALL, FURTHER

Space = dict[str, tuple[object, ...]]  # Each search starts from the first values; None is unset.


def spaces(name: str, sm: int) -> dict[str, Space]:
    work = ALL[name]()
    streaming, few_rows = bool(work.block_bytes), work.tiles[0] < 64
    warps = (4, 1, 2, 8) if streaming or few_rows else (8, 4)
    found: dict[str, Space] = {
        "cutile-tuned": {
            "num_worker_warps": (None, *(n for n in warps if n != 4)),
            "occupancy": (None, 4, 16) if streaming else (None, 1, 2),
            "allow_tma": (None, False) if sm >= 90 else (None,),
            "latency": (None, 2, 10),
        }
    }
    for label in forms(name, work) if sm >= 90 else [POINTERS]:
        found[label] = {
            # A specialised kernel asks for one warp group, and the compiler adds two more.
            "num_warps": (4,) if label == SPECIALISED else warps,
            "num_stages": (1,) if streaming else (3, 2, 4),
        }
        if name == "persistent_matmul" and label != SPECIALISED:
            found[label]["flatten"] = (None, True)
    return found


def search(label: str, name: str, sm: int, space: Space) -> Settings | None:
    """The best settings found, or None if nothing builds and fits."""
    costs: dict[str, float] = {}

    def given(point: Settings) -> Settings:
        return {key: value for key, value in point.items() if value is not None}

    def cost(point: Settings) -> float:
        if (key := json.dumps(given(point))) not in costs:
            row = measure_afresh(label, name, sm, given(point), warm=False)
            fits = "error" not in row and row["blocks_per_sm"]
            costs[key] = (figure(row) if fits else None) or math.inf
            print(f"{name} sm_{sm} {label} {key}: {costs[key]:.1f}", flush=True)
        return costs[key]

    best, previous = {key: values[0] for key, values in space.items()}, None
    while best != previous:
        previous = best
        for key, values in space.items():
            best = min([best, *(best | {key: value} for value in values)], key=cost)
    return given(best) if cost(best) < math.inf else None


def store(case: str, winners: dict[str, Settings]) -> None:
    stored = json.loads(SETTINGS_FILE.read_text()) | {case: winners}
    lines = (f"  {json.dumps(key)}: {json.dumps(rows)}" for key, rows in stored.items())
    SETTINGS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_case_options(parser)
    options = parser.parse_args()
    for name, sm in chosen_cases(options):
        if name in FURTHER or options.only:
            found = {label: search(label, name, sm, s) for label, s in spaces(name, sm).items()}
            store(f"{name} sm_{sm}", {"cutile": {}} | {k: v for k, v in found.items() if v})


if __name__ == "__main__":
    main()
