"""Products with 4-bit weights, and with the weights of an expert, in Triton."""

import triton
import triton.language as tl

from benchmarks.twins.calls import POINTERS, SPECIALISED, TMA, Call, Const, Descriptor, Forms
from benchmarks.twins.products import grouped_tile
from benchmarks.workloads import products
from tests.workloads import Workload

WEIGHTS_PER_SCALE = Const(products.WEIGHTS_PER_SCALE)
EXPERTS_PER_TOKEN = Const(products.EXPERTS_PER_TOKEN)


@triton.jit
def dequantised(nibbles, scale):
    return ((nibbles & 15) - 8).to(tl.float16) * scale


@triton.jit
def unpacked(words, TN: Const, TK: Const):
    return (words[:, None, :] >> 4 * tl.arange(0, 8)[None, :, None]).reshape(TK, TN)


@triton.jit
def int4(a, packed, scales, out, m, n, k, TM: Const, TN: Const, TK: Const, REPEAT: Const):
    """With REPEAT, each weight loads its whole word. K is a multiple of WEIGHTS_PER_SCALE."""
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    rows, cols = i * TM + tl.arange(0, TM)[:, None], j * TN + tl.arange(0, TN)[None, :]
    depth = tl.arange(0, TK)
    a += rows % m * k + depth[None, :]
    packed += (depth // 8 if REPEAT else tl.arange(0, TK // 8))[:, None] * n + cols % n
    scales += cols % n
    acc = tl.zeros((TM, TN), tl.float32)
    for step in range(tl.cdiv(k, TK)):
        words, scale = tl.load(packed), tl.load(scales + step // (WEIGHTS_PER_SCALE // TK) * n)
        nibbles = words >> depth[:, None] % 8 * 4 if REPEAT else unpacked(words, TN, TK)
        acc = tl.dot(tl.load(a), dequantised(nibbles, scale), acc)
        a += TK
        packed += TK // 8 * n
    tl.store(out + rows * n + cols, acc, (rows < m) & (cols < n))


@triton.jit
def int4_tma(a, packed, scales, out, m, n, k, TM: Const, TN: Const, TK: Const, SPLIT: Const):
    if SPLIT:
        a = tl.make_tensor_descriptor(a, [m, k], [k, 1], [TM, TK])
        packed = tl.make_tensor_descriptor(packed, [k // 8, n], [n, 1], [TK // 8, TN])
        scales = tl.make_tensor_descriptor(scales, [k // WEIGHTS_PER_SCALE, n], [n, 1], [1, TN])
        out = tl.make_tensor_descriptor(out, [m, n], [n, 1], [TM, TN])
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    acc = tl.zeros((TM, TN), tl.float32)
    for step in tl.range(tl.cdiv(k, TK), warp_specialize=SPLIT):
        nibbles = unpacked(packed.load([step * (TK // 8), j * TN]), TN, TK)
        scale = scales.load([step // (WEIGHTS_PER_SCALE // TK), j * TN])
        acc = tl.dot(a.load([i * TM, step * TK]), dequantised(nibbles, scale), acc)
    out.store([i * TM, j * TN], acc.to(tl.float16))


def int4_forms(work: Workload) -> Forms:
    arrays, (tm, tn, tk) = (*work.inputs, work.out), work.tiles
    sizes = (*work.out.shape, arrays[0].shape[1], *work.tiles)
    descriptors = map(Descriptor, arrays, ((tm, tk), (tk // 8, tn), (1, tn), (tm, tn)))
    return {
        POINTERS: Call(int4, *arrays, *sizes, False),
        POINTERS + "-repeat": Call(int4, *arrays, *sizes, True),
        TMA: Call(int4_tma, *descriptors, *sizes, False),
        SPECIALISED: Call(int4_tma, *arrays, *sizes, True),
    }


@triton.jit
def expert(
    x, w, gates, choices, experts, out, count, n, k, TM: Const, TN: Const, TK: Const, TMA: Const
):
    columns = tl.cdiv(n, TN)
    i, j = grouped_tile(tl.program_id(0), tl.num_programs(0) // columns, columns)
    choice, owner = tl.load(choices + i * TM + tl.arange(0, TM))[:, None], tl.load(experts + i)
    cols, depth = j * TN + tl.arange(0, TN)[None, :], tl.arange(0, TK)
    # The padding reads the first token, which keeps its check out of the loop.
    x += tl.where(choice < count, choice // EXPERTS_PER_TOKEN, 0) * k + depth[None, :]
    if not TMA:
        w += owner.to(tl.int64) * n * k + cols % n * k + depth[:, None]
    acc = tl.zeros((TM, TN), tl.float32)
    for step in range(tl.cdiv(k, TK)):
        live = depth < k - step * TK
        rows = tl.load(x, live[None, :], 0.0)
        x += TK
        if TMA:
            weights = w.load([owner, j * TN, step * TK]).reshape(TN, TK).T
        else:
            weights = tl.load(w, live[:, None], 0.0)
            w += TK
        acc = tl.dot(rows, weights, acc)
    acc *= tl.load(gates + choice, choice < count)
    tl.store(out + choice * n + cols, acc, (choice < count) & (cols < n))


def expert_forms(work: Workload) -> Forms:
    (x, w, *tables), (_, tn, tk) = work.inputs, work.tiles
    rest = (*tables, work.out, *work.out.shape, x.shape[1], *work.tiles)
    return {
        POINTERS: Call(expert, x, w, *rest, False),
        TMA: Call(expert, x, Descriptor(w, (1, tn, tk)), *rest, True),
    }
