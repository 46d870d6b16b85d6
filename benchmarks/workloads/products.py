"""Matrix products beyond the plain one: persistent, grouped, gathered, and of other types."""

import ml_dtypes
import numpy as np

from tests.workloads import (
    ZERO,
    Int,
    Workload,
    cdiv,
    ct,
    empties,
    empty,
    grouped_tile,
    product_tile,
    table,
)

WEIGHTS_PER_SCALE = 128
EXPERTS_PER_TOKEN = 2


@ct.kernel
def persistent_matmul(a, b, out, TM: Int, TN: Int, TK: Int) -> None:
    rows, cols = ct.cdiv(a.shape[0], TM), ct.cdiv(b.shape[1], TN)
    for tile in range(ct.bid(0), rows * cols, ct.num_blocks(0)):
        i, j = grouped_tile(tile, rows, cols)
        product_tile(a, b, out, i, j, TM, TN, TK)


def persistent_workload(m: int = 272, n: int = 304, k: int = 336, blocks: int = 2) -> Workload:
    inputs, tiles, flops = empties((m, k), (k, n)), (128, 256, 64), 2 * m * n * k
    return Workload(
        persistent_matmul, inputs, empty(m, n), tiles, (blocks,), np.matmul, flops=flops
    )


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


def grouped_reference(lefts: list[np.ndarray], rights: list[np.ndarray]) -> list[np.ndarray]:
    return [*map(np.matmul, lefts, rights)]


def grouped_workload(
    sizes: tuple[tuple[int, int, int], ...] = ((144, 272, 336), (48, 128, 64), (256, 80, 208)),
    blocks: int = 4,
) -> Workload:
    inputs = [empty(m, k) for m, _, k in sizes], [empty(k, n) for _, n, k in sizes]
    outs, flops = [empty(m, n) for m, n, _ in sizes], sum(2 * m * n * k for m, n, k in sizes)
    return Workload(
        grouped_matmul, inputs, outs, (128, 128, 64), (blocks,), grouped_reference, flops=flops
    )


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


def fp8_reference(a: np.ndarray, b: np.ndarray, scale: float) -> np.ndarray:
    return a @ b.T * scale


def fp8_workload(m: int = 272, n: int = 304, k: int = 672) -> Workload:
    inputs, out = empties((m, k), (n, k), dtype=ml_dtypes.float8_e4m3fn), empty(m, n)
    tiles, grid, flops = (128, 256, 128), (cdiv(m, 128) * cdiv(n, 256),), 2 * m * n * k
    # A GPU's fast fp8 accumulation keeps fewer bits than float32.
    return Workload(fp8_matmul, inputs, out, tiles, grid, fp8_reference, (0.25,), flops, atol=0.05)


@ct.kernel
def tf32_matmul(a, b, out, TM: Int, TN: Int, TK: Int) -> None:
    i, j = grouped_tile(ct.bid(0), ct.cdiv(a.shape[0], TM), ct.cdiv(b.shape[1], TN))
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        left = ct.load(a, (i, k), (TM, TK), padding_mode=ZERO).astype(ct.tfloat32)
        right = ct.load(b, (k, j), (TK, TN), padding_mode=ZERO).astype(ct.tfloat32)
        acc = ct.mma(left, right, acc)
    ct.store(out, (i, j), acc)


def tf32_workload(m: int = 272, n: int = 304, k: int = 176) -> Workload:
    a, b, out = empties((m, k), (k, n), (m, n), dtype=np.float32)
    tiles, grid, flops = (128, 128, 32), (cdiv(m, 128) * cdiv(n, 128),), 2 * m * n * k
    return Workload(tf32_matmul, (a, b), out, tiles, grid, np.matmul, flops=flops, atol=0.05)


@ct.kernel
def int4_matmul(a, packed, scales, out, TM: Int, TN: Int, TK: Int) -> None:
    """Each int32 of `packed` holds eight weights along K, with 8 added to each."""
    i, j = grouped_tile(ct.bid(0), ct.cdiv(a.shape[0], TM), ct.cdiv(packed.shape[1], TN))
    shifts = 4 * ct.arange(8, dtype=ct.int32)[None, :, None]
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        words = ct.load(packed, (k, j), (TK // 8, TN), padding_mode=ZERO)
        scale = ct.load(scales, (k // (WEIGHTS_PER_SCALE // TK), j), (1, TN), padding_mode=ZERO)
        nibbles = ((words[:, None, :] >> shifts) & 15).reshape((TK, TN))
        weights = (nibbles - 8).astype(a.dtype) * scale
        acc = ct.mma(ct.load(a, (i, k), (TM, TK), padding_mode=ZERO), weights, acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


def int4_reference(a: np.ndarray, packed: np.ndarray, scales: np.ndarray) -> np.ndarray:
    nibbles = np.stack([(packed >> shift) & 15 for shift in range(0, 32, 4)], axis=1)
    weights = (nibbles.reshape(a.shape[1], -1) - 8) * scales.repeat(WEIGHTS_PER_SCALE, axis=0)
    return a @ weights.astype(np.float16)


def draw_weights(a: np.ndarray, packed: np.ndarray, scales: np.ndarray) -> None:
    packed[...] = np.random.default_rng(1).integers(-(2**31), 2**31, packed.shape, np.int32)
    scales /= 16


def int4_workload(tm: int, tn: int, tk: int, m: int = 144, n: int = 208, k: int = 640) -> Workload:
    inputs = empty(m, k), empty(k // 8, n, dtype=np.int32), empty(k // WEIGHTS_PER_SCALE, n)
    grid, rest = (cdiv(m, tm) * cdiv(n, tn),), {"flops": 2 * m * n * k, "adjust": draw_weights}
    return Workload(int4_matmul, inputs, empty(m, n), (tm, tn, tk), grid, int4_reference, **rest)


@ct.kernel
def expert_matmul(x, w, gates, choices, experts, out, TM: Int, TN: Int, TK: Int) -> None:
    """Each token has chosen EXPERTS_PER_TOKEN experts, and each choice has a gate and a row of out.

    `choices` lists them by expert, padded to whole tiles with a number past the end. `experts`
    has each tile's expert, whose weights are w[expert].T.
    """
    i, j = grouped_tile(ct.bid(0), experts.shape[0], ct.cdiv(w.shape[1], TN))
    choice, expert = ct.load(choices, (i,), (TM,))[:, None], ct.load(experts, (i,), ())
    token, depth = choice // EXPERTS_PER_TOKEN, ct.arange(TK, dtype=ct.int32)[None, :]
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(x.shape[1], TK)):
        rows = ct.gather(x, (token, k * TK + depth))
        weights = ct.load(w, (expert, j, k), (1, TN, TK), padding_mode=ZERO).reshape((TN, TK))
        acc = ct.mma(rows, ct.transpose(weights), acc)
    cols = j * TN + ct.arange(TN, dtype=ct.int32)[None, :]
    ct.scatter(out, (choice, cols), (acc * ct.gather(gates, choice)).astype(out.dtype))


def expert_workload(tokens: int = 200, experts: int = 3, n: int = 144, k: int = 208) -> Workload:
    tm, tn, _ = tiles = 128, 128, 64
    ranks = np.random.default_rng(1).random((tokens, experts)).argsort(axis=1)
    chosen = ranks[:, :EXPERTS_PER_TOKEN].ravel()
    groups = [np.flatnonzero(chosen == expert) for expert in range(experts)]
    padded = [np.pad(g, (0, -len(g) % tm), constant_values=len(chosen)) for g in groups]
    owners = np.repeat(range(experts), [len(group) // tm for group in padded])

    def reference(x, w, gates, *_):
        return np.array([w[e] @ x[c // EXPERTS_PER_TOKEN] * gates[c] for c, e in enumerate(chosen)])

    gates, out = empty(len(chosen), dtype=np.float32), empty(len(chosen), n)
    inputs = *empties((tokens, k), (experts, n, k)), gates, table(np.hstack(padded)), table(owners)
    grid = (len(owners) * cdiv(n, tn),)
    return Workload(expert_matmul, inputs, out, tiles, grid, reference, flops=2 * out.size * k)
