"""Compare the machine code of `tilec.ops`' convolution with Triton's, in each direction.

    python -m benchmarks.convolution [--arch sm_90] [--stage 2]

The layer is a channels-last 3x3 of ResNet-50 in float16, at a batch of 128. tilec's row is the
launch that the operation plans for an A100 or an H100. Triton gets the same tile, and its row is
the best of its forms, warps and stages. It exits with 1 if tilec misses a bar.
"""

import argparse
import itertools
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

from benchmarks.builds import Build, build_tilec, build_triton
from benchmarks.rows import Row, counts, instruction_count
from benchmarks.twins import convolution as kernels
from benchmarks.twins.calls import Call, Descriptor
from tilec.ops.convolution import directions
from tilec.ops.convolution.settings import Settings
from tilec.ops.execute import call_for
from tilec.ops.plan import GpuModel
from tilec.runtime.sequence import Launch

DIRECTIONS = ("forward", "backward_data", "backward_weight")
TARGETS = {80: GpuModel("A100", 80, 108), 90: GpuModel("H100", 90, 132)}
STAGES = {1: (56, 64), 2: (28, 128), 3: (14, 256), 4: (7, 512)}  # Image side, and channels.
BATCH = 128


def planned(direction: str, sm: int, side: int, channels: int) -> tuple[Launch, tuple[int, ...]]:
    """The launch that does the products, and its tile."""
    image = np.empty((BATCH, side, side, channels), np.float16)
    weights = np.empty((channels, 3, 3, channels), np.float16)
    planner, arrays, shape = {
        "forward": (directions.plan_conv, (image, weights), {}),
        "backward_data": (
            directions.plan_conv_backward_data,
            (image, weights),
            {"input_shape": image.shape},
        ),
        "backward_weight": (
            directions.plan_conv_backward_weight,
            (image, image.copy()),
            {"weight_shape": weights.shape},
        ),
    }[direction]
    call = call_for(planner, arrays, settings=Settings(padding=1, layout="NHWC"), **shape)
    plan = replace(call, target=TARGETS[sm]).plan()
    launch = plan.launches[0]
    given = dict(zip((p.name for p in launch.kernel.parameters), launch.args, strict=True))
    if direction == "backward_weight":
        return launch, (given["TM"], math.prod(given["LANES"]), math.prod(given["BOX"]))
    return launch, (given["TM"], given["TN"], math.prod(given["LANES"]))


def triton_forms(
    direction: str, sm: int, image: Any, other: Any, out: Any, tile: tuple[int, ...]
) -> Iterator[tuple[str, Call]]:
    """`image` is (batch, side, side, channels). `other` is the weights or dy, as a matrix."""
    (tm, tn, tk), (_, side, _, channels) = tile, image.shape
    sizes = [image.size // channels, side, channels, *tile]
    if direction == "backward_weight":
        kernel, modes, block = kernels.weight_gradient, (0, math.gcd(side, 8)), (tk, tm)
    else:
        backward = direction == "backward_data"
        sizes.insert(1, 9 * channels // tk)
        kernel, modes, block = kernels.correlate, (backward,), (tk, tn) if backward else (tn, tk)
    for mode in modes:
        label = "triton-box" if mode and direction == "backward_weight" else "triton"
        yield label, Call(kernel, image, other, out, *sizes, mode, False)
    if sm >= 90:
        yield (
            "triton-tma",
            Call(kernel, image, Descriptor(other, block), out, *sizes, modes[0], True),
        )


def measured(label: str, direction: str, sm: int, built: Build) -> Row:
    return {"arch": f"sm_{sm}", "workload": direction, "compiler": label} | counts(built)


def compare(direction: str, sm: int, side: int, channels: int) -> tuple[Row, Row]:
    """tilec's row, and Triton's best."""
    launch, tile = planned(direction, sm, side, channels)
    ours = measured("tilec", direction, sm, build_tilec(launch, sm))

    image = np.empty((BATCH, side, side, channels), np.float16)
    out = np.empty(16, np.float32 if direction == "backward_weight" else np.float16)
    forms = triton_forms(direction, sm, image, np.empty((16, 16), np.float16), out, tile)
    rows = []
    for (label, call), warps, stages in itertools.product(forms, (4, 8), (3, 4)):
        built = build_triton(call, sm, {"num_warps": warps, "num_stages": stages})
        rows.append(measured(f"{label}-w{warps}-s{stages}", direction, sm, built))
    return ours, min((row for row in rows if row["blocks_per_sm"]), key=instruction_count)


def misses(ours: Row, theirs: Row) -> list[str]:
    bars = {
        "uses no pipeline": {"LDGSTS", "UTMALDG"} & set(ours["features"]),
        "spills in its hot loop": not ours["loop"]["spill_accesses"],
        "spends more other instructions than Triton": instruction_count(ours)
        <= instruction_count(theirs),
    }
    return [f"{ours['workload']} on {ours['arch']} {miss}" for miss, met in bars.items() if not met]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--arch", choices=("sm_80", "sm_90"), help="default: both")
    parser.add_argument("--stage", type=int, choices=STAGES, default=2, help="(default: 2, 28x28)")
    options = parser.parse_args()
    targets = [sm for sm in TARGETS if options.arch in (None, f"sm_{sm}")]
    pairs = [compare(d, sm, *STAGES[options.stage]) for sm in targets for d in DIRECTIONS]
    missed = [miss for pair in pairs for miss in misses(*pair)]
    table = Table("arch", "direction", "compiler", "other/MFLOP", "loop spills", "uses", box=None)
    for row in itertools.chain(*pairs):
        shown = (
            f"{instruction_count(row):.0f}",
            str(row["loop"]["spill_accesses"]),
            " ".join(row["features"]),
        )
        table.add_row(row["arch"], row["workload"], row["compiler"], *shown)
    Console(width=200).print(table, *missed, sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
