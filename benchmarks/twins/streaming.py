"""The kernels that only move memory, in Triton."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from benchmarks.twins.calls import LOG2_E, POINTERS, Call, Const, Forms
from tests.workloads import Workload


@triton.jit
def add(x, y, out, n, TILE: Const):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def transpose(x, out, m, n, ldx, ldo, TILE: Const):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    j = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside = (i < m) & (j < n)
    tl.store(out + j * ldo + i, tl.load(x + i * ldx + j, inside), inside)


@triton.jit
def softmax(x, out, n, ldx, ldo, WIDTH: Const):
    row, j = tl.program_id(0), tl.arange(0, WIDTH)
    v = tl.load(x + row * ldx + j, j < n, -float("inf")).to(tl.float32)
    e = tl.exp(v - tl.max(v))
    tl.store(out + row * ldo + j, e / tl.sum(e), j < n)


@triton.jit
def softmax_fast(x, out, n, ldx, ldo, WIDTH: Const):
    row, j = tl.program_id(0), tl.arange(0, WIDTH)
    v = tl.load(x + row * ldx + j, j < n, -float("inf")).to(tl.float32)
    e = tl.exp2((v - tl.max(v)) * LOG2_E)
    tl.store(out + row * ldo + j, e * (1.0 / tl.sum(e)), j < n)


@triton.jit
def layer_norm(x, gain, bias, out, n, ldx, ldo, eps, WIDTH: Const):
    row, j = tl.program_id(0), tl.arange(0, WIDTH)
    v = tl.load(x + row * ldx + j, j < n, 0.0).to(tl.float32)
    centred = tl.where(j < n, v - tl.sum(v) / n, 0.0)
    variance = tl.sum(centred * centred) / n
    g = tl.load(gain + j, j < n).to(tl.float32)
    b = tl.load(bias + j, j < n).to(tl.float32)
    tl.store(out + row * ldo + j, centred * tl.rsqrt(variance + eps) * g + b, j < n)


@triton.jit
def silu_and_multiply(x, out, n, ldx, ldo, TILE: Const):
    row, j = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(x + row * ldx + j, j < n).to(tl.float32)
    up = tl.load(x + row * ldx + n + j, j < n).to(tl.float32)
    silu = libdevice.fast_dividef(gate, 1.0 + tl.exp2(gate * -LOG2_E))
    tl.store(out + row * ldo + j, silu * up, j < n)


def loop_free_forms(work: Workload, name: str) -> Forms:
    x, out = work.inputs[0], work.out
    n = x.shape[-1]
    sizes = {
        "add": (n,),
        "transpose": (*x.shape, n, len(x)),
        "silu_and_multiply": (out.shape[-1], n, out.shape[-1]),
    }.get(name, (n, n, n))
    return {POINTERS: Call(globals()[name], *work.inputs, out, *sizes, *work.scalars, *work.tiles)}


@triton.jit
def norm_backward(
    x, dy, gain, means, rstds, dx, dgain, dbias, m, n, ld, WIDTH: Const, STAGES: Const
):
    block, j = tl.program_id(0), tl.arange(0, WIDTH)
    g = tl.load(gain + j, j < n, 0.0).to(tl.float32)
    gain_sum, bias_sum = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.float32)
    # A loop without a product is pipelined only if it names its own stages.
    for row in tl.range(block, m, tl.num_programs(0), num_stages=STAGES):
        v = tl.load(x + row * ld + j, j < n, 0.0).to(tl.float32)
        d = tl.load(dy + row * ld + j, j < n, 0.0).to(tl.float32)
        mean, rstd = tl.load(means + row), tl.load(rstds + row)
        normed, scaled = (v - mean) * rstd, d * g
        slope, shift = tl.sum(normed * scaled) / n, tl.sum(scaled) / n
        tl.store(dx + row * ld + j, (scaled - normed * slope - shift) * rstd, j < n)
        gain_sum += d * normed
        bias_sum += d
    tl.store(dgain + block * ld + j, gain_sum, j < n)
    tl.store(dbias + block * ld + j, bias_sum, j < n)


def norm_backward_forms(work: Workload) -> Forms:
    m, n = work.inputs[0].shape
    return {POINTERS: Call(norm_backward, *work.inputs, *work.out, m, n, n, *work.tiles)}
