"""Search for each peer's fastest settings under the time model, and store them.

    python -m benchmarks.sweep [--only NAME] [--arch sm_90]

cuTile, and each of Triton's forms, is searched one setting at a time, until no change to a single
setting lowers the estimated time. A first run compiles for half an hour; later ones only estimate.
"""

import argparse
import itertools
import json
import math
from collections.abc import Callable
from dataclasses import replace

from benchmarks.builds import Build, Settings, build
from benchmarks.compare import add_case_options, chosen_cases
from benchmarks.rows import PEERS_FILE, Row, estimate, read
from benchmarks.twins import forms
from benchmarks.twins.calls import SPECIALISED, TMA
from benchmarks.workloads import real

Space = dict[str, tuple[object, ...]]  # Each search starts from the first values; None is unset.
TIE = 0.995  # A change that gains less than this is not followed, which spares its neighbours.
HOPELESS = 1.5  # A value that is this much slower than another of its setting is not tried again.


def spaces(name: str, sm: int) -> dict[str, Space]:
    work = real(name, sm)
    rows = work.tiles[0]
    if work.block_bytes:
        warps, stages, occupancies = (4, 1, 2, 8, 16), (1,), (4, 8, 16)
    elif not work.flops:
        warps, stages, occupancies = (8, 4, 16, 32), (3, 1, 2, 4, 6), (2,)
    else:
        warps = (4, 2, 8) if rows < 64 else (4, 8) if rows == 64 else (8, 4)
        stages, occupancies = (3, 2, 4, 5), (2, 4) if rows <= 64 else (2,)
    clusters = (None, 2) if sm >= 90 and work.flops else (None,)
    found: dict[str, Space] = {
        "cutile-tuned": {
            "num_worker_warps": (None, *(n for n in warps if n != 4)),
            "occupancy": (None, *occupancies),
            "allow_tma": (None, False) if sm >= 90 else (None,),
            "latency": (None, 2, 10),
            "num_ctas": clusters,
        }
    }
    for label in forms(name, work, sm):
        found[label] = {
            "num_stages": stages,
            # A specialised kernel asks for one warpgroup, and the compiler adds two more.
            "num_warps": (4,) if label == SPECIALISED else warps,
            # Two blocks of eight warps fit an SM only with 128 registers.
            "maxnreg": (None, 128) if work.flops and label != SPECIALISED else (None,),
            "num_ctas": clusters if label.startswith(TMA) else (None,),
        }
    return found


def descend(space: Space, cost: Callable[[Settings], float]) -> Settings:
    """The point at which no change to one setting gains. Each point is priced once."""
    costs: dict[str, float] = {}

    def given(point: Settings) -> Settings:
        return {key: value for key, value in point.items() if value is not None}

    def known(point: Settings) -> float:
        if (key := repr(point)) not in costs:
            costs[key] = cost(given(point))
        return costs[key]

    best, previous = {key: values[0] for key, values in space.items()}, None
    left = {key: list(values) for key, values in space.items()}
    # More warps and more blocks exclude each other, so the first two settings compete to go first.
    firsts = (best | {key: value} for key in list(space)[:2] for value in space[key])
    best = min([best, *firsts], key=known)
    while best != previous:
        previous = best
        for key in space:
            times = {value: known(best | {key: value}) for value in left[key]}
            rival = min(times, key=times.__getitem__)
            left[key] = [value for value in times if times[value] <= HOPELESS * times[rival]]
            best = best | {key: rival} if times[rival] < TIE * known(best) else best
    return given(best)


def registers_limit_blocks(built: Build) -> bool:
    """Whether one more block might fit on an SM with 128 registers for each thread."""
    if built.error:
        return False
    binary = read(built)
    return replace(binary, registers=128).blocks_per_sm > binary.blocks_per_sm


def search(label: str, name: str, sm: int, space: Space) -> Row | None:
    """The best row found, or None if nothing builds and fits."""
    rows: list[Row] = []

    def cost(settings: Settings) -> float:
        uncapped = {key: value for key, value in settings.items() if key != "maxnreg"}
        if uncapped != settings and not registers_limit_blocks(build(label, name, sm, uncapped)):
            return math.inf
        built = build(label, name, sm, settings)
        if built.error or not read(built).blocks_per_sm:
            return math.inf
        found = estimate(name, sm, built)
        print(f"{name} sm_{sm} {label} {settings}: {found}", flush=True)
        assert found.share <= 1, "the model has misread this cubin"
        time = round(found.microseconds, 2)
        rows.append({"settings": settings, "microseconds": time, "bound": found.bound})
        return time

    best = descend(space, cost)
    if best.get("num_stages") == max(space.get("num_stages", [0])) > 1:  # Go on while it gains.
        last = cost(best)
        for stages in itertools.count(best["num_stages"] + 1):
            if (time := cost(best | {"num_stages": stages})) >= TIE * last:
                break
            last = time
    return min(rows, key=lambda row: row["microseconds"], default=None)


def store(case: str, winners: dict[str, Row]) -> None:
    """With a line for each row, so that a change reads well as a diff."""
    parts = []
    for key, rows in sorted((json.loads(PEERS_FILE.read_text()) | {case: winners}).items()):
        lines = (f"    {json.dumps(label)}: {json.dumps(row)}" for label, row in rows.items())
        parts.append(f"  {json.dumps(key)}: {{\n" + ",\n".join(lines) + "\n  }")
    PEERS_FILE.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_case_options(parser)
    for name, sm in chosen_cases(parser.parse_args()):
        every = {"cutile": {}} | spaces(name, sm)  # The first is cuTile with no hints.
        found = {label: search(label, name, sm, space) for label, space in every.items()}
        store(f"{name} sm_{sm}", {label: row for label, row in found.items() if row})


if __name__ == "__main__":
    main()
