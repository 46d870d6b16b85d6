"""Estimate the time of `tilec.ops` at real sizes, over the least that the card could take.

    python -m benchmarks.ops_speed [--arch sm_90] [--only TEXT]

A row's time is that of all the launches of its plan, each estimated from its cubin. The least time
is the largest of three: the useful flops at 80% of the tensor cores' peak, the arguments and the
results at 90% of DRAM's, and 3 microseconds. All arrays are bfloat16. The exit status is 1 if a bar
is missed.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

import tilec as ct
from tilec.codegen.target import CARDS
from tilec.codegen.timing import Estimate
from tilec.ops import rowwise
from tilec.ops.attention import plan_attention
from tilec.ops.convolution.directions import plan_conv
from tilec.ops.convolution.settings import Settings
from tilec.ops.plan import GpuModel, OpCall, Planner
from tilec.ops.products import plan_matmul
from tilec.runtime.estimates import estimate_launch
from tilec.runtime.refs import Ref
from tilec.runtime.sequence import LaunchSequence

TENSOR_SHARE, DRAM_SHARE, LEAST_US = 0.8, 0.9, 3.0
MEAN_BAR, WORST_BAR = 1.2, 1.6

# Llama 3 8B: each layer's outputs and inputs, and the heads of queries and of keys.
LAYERS = {"qkv": (6144, 4096), "out": (4096, 4096), "up": (28672, 4096), "down": (4096, 14336)}
HEADS, KEY_HEADS, FEATURES = 32, 8, 128
TOKENS = (1, 16, 64, 200, 640, 2048, 16384)
KEYS = (128, 1024, 4096, 32768, 131072)
ROWS = ((65536, 128), (16384, 1024), (16384, 4096), (4096, 12288), (2048, 32768), (16, 4096))
LOGITS = ((8, 131072), (1024, 131072), (2048, 50257))
# ResNet-50's distinct layers: the input's side, channels, filters, the filter's side, the stride.
CONVOLUTIONS = (
    (224, 3, 64, 7, 2),
    *((56, c, k, 1, 1) for c, k in ((64, 64), (64, 256), (256, 64))),
    (56, 64, 64, 3, 1),
    *(
        layer
        for side, width in ((28, 128), (14, 256), (7, 512))
        for layer in (
            (2 * side, 2 * width, width, 1, 1),
            (2 * side, width, width, 3, 2),
            (2 * side, 2 * width, 4 * width, 1, 2),
            (side, width, 4 * width, 1, 1),
            (side, 4 * width, width, 1, 1),
            (side, width, width, 3, 1),
        )
    ),
)


@dataclass(frozen=True)
class Case:
    family: str
    name: str
    planner: Planner
    inputs: tuple[Ref | None, ...]
    options: dict[str, Any]
    flops: float = 0
    unread_bytes: int = 0  # Of the inputs, which a stride skips.
    only_first: bool = True

    def plan(self, sm: int) -> LaunchSequence:
        target = GpuModel(CARDS[sm].name, sm, CARDS[sm].multiprocessors)
        call = OpCall(self.planner, self.inputs, tuple(self.options.items()), target)
        return call.plan(only_first=self.only_first)


@dataclass(frozen=True)
class Row:
    case: Case
    sm: int
    launches: list[Estimate]
    least_us: float

    @property
    def microseconds(self) -> float:
        return sum(x.microseconds for x in self.launches)

    @property
    def ratio(self) -> float:
        return self.microseconds / self.least_us

    def __str__(self) -> str:
        bounds = " + ".join(f"{x.microseconds:,.1f} us ({x.bound})" for x in self.launches)
        return f"sm_{self.sm} {self.case.family:11} {self.case.name:34} {self.ratio:5.2f}  {bounds}"


def _arrays(*shapes: tuple[int, ...]) -> tuple[Ref, ...]:
    return tuple(Ref.dense(i, ct.bfloat16, shape) for i, shape in enumerate(shapes))


def matmul(name: str, m: int, n: int, k: int) -> Case:
    x, weights = _arrays((m, k), (n, k))
    return Case("matmul", f"{name} {m}x{n}x{k}", plan_matmul, (x, weights.T), {}, 2 * m * n * k)


def attention(name: str, batch: int, queries: int, keys: int, *, causal: bool = False) -> Case:
    inputs = _arrays((batch, HEADS, queries, FEATURES), *[(batch, KEY_HEADS, keys, FEATURES)] * 2)
    flops = 4 * batch * HEADS * queries * keys * FEATURES / (2 if causal else 1)
    options = {"causal": causal, "scale": None}
    return Case("attention", f"{name} {batch}x{keys}", plan_attention, inputs, options, flops)


def row_ops(shape: tuple[int, int], *, norms: bool) -> Iterator[Case]:
    def case(name: str, planner: Planner, inputs: tuple[Any, ...], **options: Any) -> Case:
        label = f"{name} {shape[0]}x{shape[1]}"
        return Case("rows", label, planner, inputs, options, only_first=False)

    yield case("softmax", rowwise.plan_softmax, _arrays(shape), axis=-1)
    yield case("softmax backward", rowwise.plan_softmax_backward, _arrays(shape, shape), axis=-1)
    for name, centre in (("layer_norm", True), ("rms_norm", False)) if norms else ():
        vectors, absent = [shape[1:]] * (1 + centre), [None] * (not centre)
        forward, backward = ((*_arrays(*[shape] * n, *vectors), *absent) for n in (1, 2))
        yield case(name, rowwise.plan_norm, forward, eps=1e-5, centre=centre)
        name += " backward"
        yield case(name, rowwise.plan_norm_backward, backward, eps=1e-5, centre=centre)


def convolution(batch: int, side: int, channels: int, filters: int, taps: int, stride: int) -> Case:
    x, w = _arrays((batch, side, side, channels), (filters, taps, taps, channels))
    name = f"{batch}x{side}x{side}x{channels} to {filters}, {taps}x{taps}/{stride}"
    options = {"settings": Settings(stride=stride, padding=taps // 2, layout="NHWC")}
    flops = 2 * batch * (side // stride) ** 2 * w.size
    unread = x.nbytes - x.nbytes // stride**2 if taps == 1 else 0
    return Case("convolution", name, plan_conv, (x, w), options, flops, unread)


def cases() -> Iterator[Case]:
    for (name, sizes), tokens in itertools.product(LAYERS.items(), TOKENS):
        yield matmul(name, tokens, *sizes)
    for keys in KEYS:
        batch = max(16384 // keys, 1)
        yield attention("full", batch, keys, keys)
        yield attention("causal", batch, keys, keys, causal=True)
        yield from (attention("decoding", n, 1, keys) for n in (1, 32))
    for shape in ROWS + LOGITS:
        yield from row_ops(shape, norms=shape in ROWS)
    yield from (convolution(batch, *layer) for batch in (1, 128) for layer in CONVOLUTIONS)


def measure(case: Case, sm: int) -> Row:
    plan, card = case.plan(sm), CARDS[sm]
    launches = [estimate_launch(x.kernel, x.grid, x.args, f"sm_{sm}") for x in plan.launches]
    moved = sum(x.nbytes for x in (*case.inputs, *plan.outputs) if x) - case.unread_bytes
    flops_per_us = 2 * card.tensor_fmas * card.multiprocessors * card.mhz
    least = case.flops / (TENSOR_SHARE * flops_per_us), moved / (DRAM_SHARE * card.dram_gb_s * 1e3)
    return Row(case, sm, launches, max(*least, LEAST_US))


def rows(sms: Sequence[int] = (80, 90), only: str = "") -> Iterator[Row]:
    chosen = [case for case in cases() if only in f"{case.family} {case.name}"]
    return (measure(case, sm) for sm in sms for case in chosen)


def bars(found: Sequence[Row] | None = None) -> list[tuple[str, float, float, bool]]:
    """Each measure, its figure, its bar, and whether the figure must be at least that."""
    found, table = list(rows()) if found is None else found, []
    for family in dict.fromkeys(row.case.family for row in found):
        ratios = [row.ratio for row in found if row.case.family == family]
        label = f"`ops`, {family}: estimated time over the least possible"
        table.append((f"{label}, mean", geometric_mean(ratios), MEAN_BAR, False))
        table.append((f"{label}, worst row", max(ratios), WORST_BAR, False))
    for label, case, bar in (
        ("`ops.matmul` of 4096³", matmul("square", 4096, 4096, 4096), 750),
        ("`ops.attention` of 16K", attention("full", 1, 16384, 16384), 620),
    ):
        rate = case.flops / measure(case, 90).microseconds / 1e6
        table.append((f"{label} on an H100: estimated TFLOP/s", rate, bar, True))
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--arch", choices=[f"sm_{sm}" for sm in (80, 90, 100, 120)], help="default: the first two"
    )
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    args, found = parser.parse_args(), []
    for row in rows([int(args.arch[3:])] if args.arch else (80, 90), args.only):
        print(row, flush=True)
        found.append(row)
    missed = False
    for label, figure, bar, at_least in bars(found):
        met = figure >= bar if at_least else figure <= bar
        print(f"{label}: {figure:.2f} (bar {bar}{'' if met else ', missed'})")
        missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
