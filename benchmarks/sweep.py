"""Search for each peer's fastest settings under the time model, and store them.

    python -m benchmarks.sweep [--only NAME] [--arch sm_90]

cuTile, and each of Triton's forms, is searched one setting at a time, until no change to a single
setting lowers the estimated time. A case that has a relative among those, such as the same workload
on an older target, gets a shorter search from the relative's results. A first run compiles for an
hour; later ones only estimate.
"""

import argparse
import itertools
import json
import math
from collections.abc import Callable
from dataclasses import replace

from benchmarks.builds import Build, Settings, build, family
from benchmarks.compare import add_case_options, chosen_cases
from benchmarks.rows import PEERS_FILE, Row, estimate, problem, read, stored_peers
from benchmarks.twins import forms
from benchmarks.twins.calls import SPECIALISED, TMA
from benchmarks.workloads import ODD_HEADS, SCALED, padded, real
from tilec.codegen.target import CHIPS

Space = dict[str, tuple[object, ...]]  # Each search starts from the first values; None is unset.
TIE = 0.995  # A change that gains less than this is not followed, which spares its neighbours.
HOPELESS = 1.5  # A value that is this much slower than another of its setting is not tried again.
MOST_STAGES = 8  # With which a short search starts.
NEAR_THE_PEAK = 0.85  # A share of it at which a short search ends.


def spaces(name: str, sm: int) -> dict[str, Space]:
    work = padded(real(name, sm))
    rows = work.tiles[0]
    if work.block_bytes:
        warps, stages, occupancies = (4, 1, 2, 8, 16), (1,), (4, 8, 16)
    elif not work.flops:
        warps, stages, occupancies = (8, 4, 16, 32), (3, 1, 2, 4, 6), (2,)
    else:
        warps = (4, 2, 8) if rows < 64 else (4, 8) if rows == 64 else (8, 4)
        stages, occupancies = (3, 2, 4, 5), (2, 4) if rows <= 64 else (2,)
    clusters = (None, 2) if sm in (90, 100) and work.flops else (None,)
    found: dict[str, Space] = {
        "cutile-tuned": {
            "num_worker_warps": (None, *(n for n in warps if n != 4)),
            "occupancy": (None, *occupancies),
            "allow_tma": (None, False) if sm == 90 or (sm > 90 and not work.flops) else (None,),
            "latency": (None, 2, 10) if sm <= 90 else (None, 10),
            "num_ctas": clusters,
        }
    }
    for label in forms(name, work, sm):
        found[label] = {
            "num_stages": stages,
            # On sm_90, a specialised kernel asks for one warpgroup, and the compiler adds two more.
            "num_warps": (4,) if (label, sm) == (SPECIALISED, 90) else warps,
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


class Trials:
    """For one label, the rows of the settings that were tried, if they build and fit."""

    def __init__(self, label: str, name: str, sm: int) -> None:
        self.case, self.rows = (label, name, sm), list[Row]()
        self.share = 0.0  # The most of the card's peak that any has reached.

    def cost(self, settings: Settings) -> float:
        if known := [row for row in self.rows if row["settings"] == settings]:
            return known[0]["microseconds"]
        uncapped = {key: value for key, value in settings.items() if key != "maxnreg"}
        if uncapped != settings and not registers_limit_blocks(build(*self.case, uncapped)):
            return math.inf
        built, (label, name, sm) = build(*self.case, settings), self.case
        if built.error or not read(built).blocks_per_sm:
            return math.inf
        found = estimate(name, sm, built)
        print(f"{name} sm_{sm} {label} {settings}: {found}", flush=True)
        assert found.share <= 1, "the model has misread this cubin"
        time, self.share = round(found.microseconds, 2), max(self.share, found.share)
        self.rows.append({"settings": settings, "microseconds": time, "bound": found.bound})
        return time

    def best(self) -> Row:
        none = {"settings": {}, "microseconds": math.inf}
        return min(self.rows, key=lambda row: row["microseconds"], default=none)


def search(trials: Trials, space: Space) -> None:
    best = descend(space, trials.cost)
    if best.get("num_stages") == max(space.get("num_stages", [0])) > 1:  # Go on while it gains.
        last = trials.cost(best)
        for stages in itertools.count(best["num_stages"] + 1):
            if (time := trials.cost(best | {"num_stages": stages})) >= TIE * last:
                break
            last = time


def relative(name: str, sm: int) -> tuple[str, int] | None:
    if name in ODD_HEADS:
        return "attention_128x64", sm
    return ("fp8_matmul" if name in SCALED else name, 90) if sm > 90 else None


def fitting_stages(name: str, sm: int) -> int:
    """By the tiles of the longest loop, beside those that are loaded once."""
    body = problem(name, sm).body
    loop = max(body.nest(), key=lambda region: region.loaded)
    room = CHIPS[sm].shared_bytes(1) - body.loaded
    return int(min(max(room * loop.trips // loop.loaded, 2), MOST_STAGES))


def search_briefly(every: dict[str, Trials], name: str, sm: int, known: dict[str, Row]) -> None:
    """Each label starts from `known`. The leader, and cuTile on sm_100, then try each change."""
    space, has_products = spaces(name, sm), bool(real(name, sm).flops)
    for label in space:
        trials, start = every[label], known.get(label, known["triton"])["settings"]
        start = {key: value for key, value in start.items() if key not in ("num_ctas", "maxnreg")}
        if family(label) == "cutile":
            trials.rows += every["cutile"].rows
        if family(label) == "cutile" or not has_products:
            trials.cost(start)
            continue
        # Without tensor memory, a stage that is in registers needs no room.
        most = fitting_stages(name, sm) + (sm != 100 and not label.startswith(SPECIALISED))
        for stages in range(most, max(most - 3, 0), -1):
            if trials.cost(start | {"num_stages": stages}) < math.inf:
                break
    leader = min(space, key=lambda label: every[label].best()["microseconds"])
    if every[leader].share >= NEAR_THE_PEAK:
        return
    for label in dict.fromkeys((leader, *["cutile-tuned"] * (sm == 100 and has_products))):
        trials = every[label]
        for key, values in space[label].items():
            best = trials.best()["settings"]
            if key == "num_stages" and len(values) > 1:  # With half, there may be a second block.
                values = max(best[key] // 2, 1), best[key] + 1
            elif len(values) > 2 and best.get(key):
                values = tuple(x for x in values if x in (best[key] // 2, 2 * best[key]))
            for value in values:
                trials.cost({k: x for k, x in (best | {key: value}).items() if x is not None})


def winners(name: str, sm: int) -> dict[str, Row]:
    every = {label: Trials(label, name, sm) for label in ("cutile", *spaces(name, sm))}
    every["cutile"].cost({})  # With no hints.
    if case := relative(name, sm):
        search_briefly(every, name, sm, stored_peers(*case))
    else:
        for label, space in spaces(name, sm).items():
            search(every[label], space)
    return {label: trials.best() for label, trials in every.items() if trials.rows}


def store(case: str, found: dict[str, Row]) -> None:
    """With a line for each row, so that a change reads well as a diff."""
    parts = []
    for key, rows in sorted((json.loads(PEERS_FILE.read_text()) | {case: found}).items()):
        lines = (f"    {json.dumps(label)}: {json.dumps(row)}" for label, row in rows.items())
        parts.append(f"  {json.dumps(key)}: {{\n" + ",\n".join(lines) + "\n  }")
    PEERS_FILE.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_case_options(parser)
    for name, sm in chosen_cases(parser.parse_args()):
        store(f"{name} sm_{sm}", winners(name, sm))


if __name__ == "__main__":
    main()
