"""Estimate the time of each sample at its size for a GPU, over that of its twin in `tilec.ops`.

    python -m benchmarks.samples [--arch sm_90] [--only TEXT]

Both are called as a user would, on arrays that are never touched, and each of their launches is
estimated from its cubin. A sample that only moves data has no twin, and is held to its bytes at 90%
of DRAM's peak. The exit status is 1 if a sample misses the bar.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np

import tilec as ct
from benchmarks.ops_speed import DRAM_SHARE
from tilec import ops
from tilec.cli.sample import samples
from tilec.cli.scripts import executed
from tilec.codegen.target import CARDS
from tilec.runtime import devices, estimates, host

BAR = 1.15


@dataclass(frozen=True)
class Problem:
    sample: str
    kernel: str
    # From the sample's sizes: the arguments of its `configure`.
    inputs: Callable[..., tuple[Any, ...]]
    twin: Callable[..., Any] | None  # Of the same arguments.


def halves(*shapes: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    return tuple(np.empty(shape, np.float16) for shape in shapes)


def product(*sizes: int) -> tuple[Any, ...]:
    *batch, m, n, k = sizes
    return halves((*batch, m, k), (*batch, k, n), (*batch, m, n))


def heads(*shape: int) -> tuple[Any, ...]:
    return halves(*[shape] * 4)


def images(count: int, side: int, channels: int, filters: int) -> tuple[Any, ...]:
    x, w = halves((count, side, side, channels), (filters, 3, 3, channels))
    return x, w, *halves((count * side**2, filters)), 1, 1


def pages(sequences: int, each: int, key_heads: int, d: int) -> tuple[Any, ...]:
    q, out = halves(*[(sequences, key_heads, 4, d)] * 2)
    k, v = halves(*[(sequences * each, key_heads, 64, d)] * 2)
    table = np.random.default_rng(0).permutation(len(k)).astype(np.int32).reshape(sequences, each)
    return q, k, v, table, np.full(sequences, 64 * each - 1, np.int32), out


def paged_twin(q: Any, k: Any, v: Any, table: Any, lengths: Any, _: Any) -> Any:
    queries = q.reshape(len(q), -1, 1, q.shape[-1])
    return ops.attention(queries, k, v, seqused_k=lengths, block_table=table)


def weights(m: int, n: int, k: int) -> tuple[Any, ...]:
    a, scales, out = halves((m, k), (k // 128, n), (m, n))
    return a, np.empty((k // 8, n), np.int32), scales, out


def scaled(m: int, n: int, k: int) -> tuple[Any, ...]:
    parts = (k, ml_dtypes.float8_e4m3fn), (k // 32, ml_dtypes.float8_e8m0fnu)
    operands = (np.empty((rows, cols), dtype) for rows in (m, n) for cols, dtype in parts)
    return *operands, *halves((m, n))


def scaled_twin(a: Any, a_scales: Any, b: Any, b_scales: Any, out: Any) -> Any:
    return ops.matmul(a, b.T, scale_a=a_scales, scale_b=b_scales.T, out_dtype=out.dtype)


def matmul_twin(a: Any, b: Any, *_: Any) -> Any:
    return ops.matmul(a, b)


def attention_twin(q: Any, k: Any, v: Any, _: Any, causal: bool = False) -> Any:
    return ops.attention(q[None], k[None], v[None], causal=causal)


PROBLEMS = {
    "vector add": Problem("vector_add", "vector_add", lambda n: (*np.empty((3, n), "f4"),), None),
    "transpose": Problem("transpose", "transpose", lambda m, n: halves((m, n), (n, m)), None),
    "layer norm": Problem(
        "layer_norm",
        "norm",
        lambda rows, n: halves((rows, n), (n,), (n,), (rows, n)),
        lambda x, gain, bias, _: ops.layer_norm(x, gain, bias),
    ),
    "matmul": Problem("matmul", "matmul", product, matmul_twin),
    "batched matmul": Problem("batched_matmul", "matmul", product, matmul_twin),
    "persistent matmul": Problem(
        "persistent_matmul",
        "persistent_matmul",
        lambda *sizes: (*product(*sizes), ct.current_device().multiprocessors),
        matmul_twin,
    ),
    "4-bit matmul": Problem(
        "int4_matmul",
        "int4_matmul",
        weights,
        lambda a, packed, scales, _: ops.matmul(a, packed, scale_b=scales, weight_bits=4),
    ),
    "block-scaled matmul": Problem("scaled_matmul", "scaled_matmul", scaled, scaled_twin),
    "convolution": Problem(
        "convolution",
        "correlate",
        images,
        lambda x, w, _, stride, pad: ops.conv(x, w, stride=stride, padding=pad, layout="NHWC"),
    ),
    "full attention": Problem("fmha", "attention", lambda *n: (*heads(*n), False), attention_twin),
    "causal attention": Problem("fmha", "attention", lambda *n: (*heads(*n), True), attention_twin),
    "tuned attention": Problem(
        "autotuned_fmha", "attention", heads, lambda *arrays: attention_twin(*arrays, causal=True)
    ),
    "short attention": Problem("short_attention", "attention", heads, attention_twin),
    "paged decoding": Problem("paged_decoding", "decode", pages, paged_twin),
}


@dataclass(frozen=True)
class Row:
    name: str
    sm: int
    microseconds: float
    twin_microseconds: float

    @property
    def ratio(self) -> float:
        return self.microseconds / self.twin_microseconds

    def __str__(self) -> str:
        times = f"{self.microseconds:8,.1f} us over {self.twin_microseconds:8,.1f}"
        verdict = f"bar {BAR}{'' if self.ratio <= BAR else ', missed'}"
        return f"sm_{self.sm:<4}{self.name:20}{times} = {self.ratio:.2f} ({verdict})"


def estimated(run: Callable[[], Any]) -> float:
    """The microseconds of all that `run` launches on the simulator, none of which runs."""
    times = []

    def record(device: ct.device, variant: Any, grid: Any, leaves: Any, *_: Any) -> None:
        options, args = variant.options(device.sm, grid), estimates.arguments(variant, leaves)
        times.append(estimates.estimate_variant(variant, options, grid, args)[0].microseconds)

    with mock.patch.object(host, "run", record):
        run()
    return sum(times)


def launch(sample: ModuleType, problem: Problem, inputs: Sequence[Any]) -> None:
    grid, args = sample.configure(*inputs)
    ct.launch(None, grid, getattr(sample, problem.kernel), args)


def measure(name: str, sm: int) -> Row:
    problem, card = PROBLEMS[name], CARDS[sm]
    with (
        executed(samples()[problem.sample], problem.sample) as sample,
        ct.device(f"sim:sm_{sm}"),
        mock.patch.object(devices, "HOST_MULTIPROCESSORS", card.multiprocessors),
    ):
        inputs = problem.inputs(*sample.ON_GPU)
        own = estimated(lambda: launch(sample, problem, inputs))
        if problem.twin:
            return Row(name, sm, own, estimated(lambda: problem.twin(*inputs)))
    return Row(name, sm, own, sum(x.nbytes for x in inputs) / (DRAM_SHARE * card.dram_gb_s * 1e3))


def rows(sms: Sequence[int] = (80, 90), only: str = "") -> Iterator[Row]:
    return (measure(name, sm) for sm in sms for name in PROBLEMS if only in name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--arch", choices=[f"sm_{sm}" for sm in (80, 90, 100, 120)], help="default: the first two"
    )
    parser.add_argument("--only", default="", help="the rows whose names hold this text")
    args, missed = parser.parse_args(), False
    for row in rows([int(args.arch[3:])] if args.arch else (80, 90), args.only):
        print(row, flush=True)
        missed |= row.ratio > BAR
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
