"""The benchmark's workloads: the ten that the tests share, and five further ones.

One source serves cuTile and tilec (see `tests.workloads`), and none of it gives a hint.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tests.workloads import (
    LOG2_E,
    WORKLOADS,
    ZERO,
    Int,
    Workload,
    attend,
    blank,
    ct,
    grouped_tile,
    noise,
    softmax_reference,
)


@ct.kernel
def silu_and_multiply(x, out, TILE: Int) -> None:
    """Each row of x holds the gates, then as many values. The arithmetic is the fast kind."""
    row, col = ct.bid(0), ct.bid(1) * TILE + ct.arange(TILE, dtype=ct.int32)
    gate = ct.gather(x, (row, col)).astype(ct.float32)
    up = ct.gather(x, (row, col + out.shape[1])).astype(ct.float32)
    e = ct.exp2(gate * -LOG2_E, flush_to_zero=True)
    silu = ct.truediv(gate, 1.0 + e, rounding_mode=ct.RoundingMode.APPROX, flush_to_zero=True)
    ct.scatter(out, (row, col), (silu * up).astype(out.dtype))


@ct.kernel
def decode(q, k, v, out, scale, TM: Int, TN: Int, D: Int) -> None:
    """At most TM queries for each head attend to all of its keys."""
    head, length = ct.bid(0), k.shape[1]
    query = ct.load(q, (head, 0, 0), (1, TM, D), padding_mode=ZERO).reshape((TM, D))
    scale = scale * LOG2_E
    state = (
        ct.full((TM, 1), -math.inf, ct.float32),
        ct.zeros((TM, 1), ct.float32),
        ct.zeros((TM, D), ct.float32),
    )
    whole = length // TN
    for j in range(whole):
        state = attend(query, k, v, state, head, j, scale, None, TN, D)
    if whole * TN < length:
        cols = whole * TN + ct.arange(TN, dtype=ct.int32)[None, :]
        state = attend(query, k, v, state, head, whole, scale, cols < length, TN, D)
    _, total, acc = state
    ct.store(out, (head, 0, 0), (acc * (1.0 / total)).astype(out.dtype).reshape((1, TM, D)))


def product_tile(a, b, out, i, j, TM: Int, TN: Int, TK: Int) -> None:
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        left = ct.load(a, (i, k), (TM, TK), padding_mode=ZERO)
        right = ct.load(b, (k, j), (TK, TN), padding_mode=ZERO)
        acc = ct.mma(left, right, acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


@ct.kernel
def persistent_matmul(a, b, out, TM: Int, TN: Int, TK: Int) -> None:
    rows, cols = ct.cdiv(a.shape[0], TM), ct.cdiv(b.shape[1], TN)
    for tile in range(ct.bid(0), rows * cols, ct.num_blocks(0)):
        i, j = grouped_tile(tile, rows, cols)
        product_tile(a, b, out, i, j, TM, TN, TK)


@ct.kernel
def grouped_matmul(lefts, rights, outs, TM: Int, TN: Int, TK: Int) -> None:
    """The blocks share out the tiles of all the products, which are numbered in one sequence."""
    tile, first = ct.bid(0), 0
    for group in range(len(lefts)):
        a, b, out = lefts[group], rights[group], outs[group]
        cols = ct.cdiv(b.shape[1], TN)
        end = first + ct.cdiv(a.shape[0], TM) * cols
        while tile < end:
            product_tile(a, b, out, (tile - first) // cols, (tile - first) % cols, TM, TN, TK)
            tile += ct.num_blocks(0)
        first = end


@ct.kernel
def fp8_matmul(a, b, out, scale, TM: Int, TN: Int, TK: Int) -> None:
    """out = scale * a @ b.T, with both operands contiguous along K, as fp8 tensor cores need."""
    i, j = grouped_tile(ct.bid(0), ct.cdiv(a.shape[0], TM), ct.cdiv(b.shape[0], TN))
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        left = ct.load(a, (i, k), (TM, TK), padding_mode=ZERO)
        right = ct.load(b, (j, k), (TN, TK), padding_mode=ZERO)
        acc = ct.mma(left, ct.transpose(right), acc, use_fast_acc=True)
    ct.store(out, (i, j), (acc * scale).astype(out.dtype))


@dataclass(frozen=True)
class ListWorkload(Workload):
    """Each input and the output is a list, and the reference applies to each position."""

    inputs: tuple[Any, ...]
    out: Any

    def check(self) -> None:
        for *inputs, out in zip(*self.inputs, self.out, strict=True):
            Workload(self.kernel, tuple(inputs), out, self.tiles, self.grid, self.reference).check()


def silu_reference(x: np.ndarray) -> np.ndarray:
    gate, up = np.split(x, 2, axis=1)
    return gate / (1 + np.exp(-gate)) * up


def decode_reference(q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float) -> np.ndarray:
    return softmax_reference(q @ k.transpose(0, 2, 1) * scale) @ v


def fp8_reference(a: np.ndarray, b: np.ndarray, scale: float) -> np.ndarray:
    return a @ b.T * scale


def silu_workload() -> Workload:
    inputs, out, traffic = noise((16, 2 * 2816)), blank(16, 2816), (3 * 2048, 2 * 2048)
    return Workload(silu_and_multiply, inputs, out, (1024,), (16, 3), silu_reference, (), *traffic)


def decode_workload() -> Workload:
    queries, keys = (4, 16, 128), (4, 592, 128)
    inputs, out = noise(queries, keys, keys), blank(*queries)
    return Workload(decode, inputs, out, (16, 128, 128), (4,), decode_reference, (128**-0.5,))


def persistent_workload() -> Workload:
    m, n, k = 272, 304, 336
    inputs = noise((m, k), (k, n))
    return Workload(persistent_matmul, inputs, blank(m, n), (128, 256, 64), (2,), np.matmul)


def grouped_workload() -> Workload:
    sizes = [(144, 272, 336), (48, 128, 64), (256, 80, 208)]
    arrays = noise(*(shape for m, n, k in sizes for shape in ((m, k), (k, n))))
    inputs, outs = (list(arrays[::2]), list(arrays[1::2])), [blank(m, n) for m, n, _ in sizes]
    return ListWorkload(grouped_matmul, inputs, outs, (128, 128, 64), (4,), np.matmul)


def fp8_workload() -> Workload:
    m, n, k = 272, 304, 672
    inputs = noise((m, k), (n, k), dtype=ml_dtypes.float8_e4m3fn)
    # A GPU's fast fp8 accumulation keeps fewer bits than float32.
    return Workload(
        fp8_matmul, inputs, blank(m, n), (128, 256, 128), (6,), fp8_reference, (0.25,), atol=0.05
    )


FURTHER: dict[str, Callable[[], Workload]] = {
    "silu_and_multiply": silu_workload,
    "decode_attention": decode_workload,
    "persistent_matmul": persistent_workload,
    "grouped_matmul": grouped_workload,
    "fp8_matmul": fp8_workload,
}
ALL = WORKLOADS | FURTHER
# Every workload with every target that has its instructions.
CASES = [(name, sm) for sm in (80, 90) for name in ALL if (name, sm) != ("fp8_matmul", 80)]
