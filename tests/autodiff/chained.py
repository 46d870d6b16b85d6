"""Kernels of chained products and running maxima, each with its function in torch."""

import math
from dataclasses import dataclass

import torch

import tilec as ct

Int = ct.Constant[int]
LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Style:
    """One of the ways in which authors write attention."""

    power: str = "exp"  # Or exp2, with the scale on the "scores", "maximum" or "difference".
    causal: bool = False
    cap: float = 0
    bias: bool = False
    guard: str = ""  # What protects a row with no key yet: a safe "level", or a "choice".
    skips: bool = False  # Whether a branch leaves out every third tile of keys.
    results: str = ""  # Beside the output: the "lse", or the "partial" sums with their maximum.


@ct.kernel
def attention(q, k, v, bias, out, stats, scale, TM: Int, TN: Int, D: Int, style: ct.Constant):
    i = ct.bid(0)
    query = ct.load(q, (i, 0), (TM, D))
    top, total = ct.full((TM, 1), -math.inf, ct.float32), ct.zeros((TM, 1), ct.float32)
    mixed, rows = ct.zeros((TM, D), ct.float32), i * TM + ct.arange(TM, dtype=ct.int32)[:, None]
    factor = scale * LOG2_E
    for j in range(ct.num_tiles(k, 0, (TN, D))):
        if not style.skips or j % 3 != 1:
            keys, values = ct.load(k, (j, 0), (TN, D)), ct.load(v, (j, 0), (TN, D))
            s = ct.mma(query, keys.transpose(), ct.zeros((TM, TN), ct.float32))
            if style.power == "exp":
                s *= scale
            if style.power == "scores":
                s *= factor
            if style.cap:
                s = ct.tanh(s / style.cap) * style.cap
            if style.bias:
                s += ct.load(bias, (i, j), (TM, TN)).astype(ct.float32)
            columns = j * TN + ct.arange(TN, dtype=ct.int32)[None, :]
            s = ct.where(columns < k.shape[0], s, -math.inf)
            if style.causal:
                s = ct.where(columns <= rows, s, -math.inf)
            peak = ct.max(s, 1, keepdims=True)
            higher = ct.maximum(top, peak * factor if style.power == "maximum" else peak)
            level = ct.where(higher == -math.inf, 0, higher) if style.guard == "level" else higher
            if style.power == "exp":
                p, decay = ct.exp(s - level), ct.exp(top - level)
            elif style.power == "difference":
                p, decay = ct.exp2(s * factor - level * factor), ct.exp2((top - level) * factor)
            else:
                p = ct.exp2((s * factor if style.power == "maximum" else s) - level)
                decay = ct.exp2(top - level)
            if style.guard == "choice":
                p, decay = ct.where(higher > -math.inf, p, 0), ct.where(top == -math.inf, 0, decay)
            total = total * decay + ct.sum(p, 1, keepdims=True)
            top, mixed = higher, ct.mma(p.astype(v.dtype), values, mixed * decay)
    if style.results == "partial":
        ct.store(out, (i, 0), mixed.astype(out.dtype))
        ct.store(stats, (i, 0), ct.cat((top, total), 1))
        return
    if style.guard:
        total = ct.where(total == 0, 1, total)
    ct.store(out, (i, 0), (mixed / total).astype(out.dtype))
    if style.results == "lse":
        unit = 1 if style.power == "exp" else scale if style.power == "difference" else 1 / LOG2_E
        ct.store(stats, (i, 0), top * unit + ct.log(total))


def attention_in_torch(q, k, v, bias, scale, tn, style):
    """The output, and the columns of `stats` that are written."""
    s, columns = q @ k.T * scale, torch.arange(len(k))
    s = torch.tanh(s / style.cap) * style.cap if style.cap else s
    s = s + bias if style.bias else s
    if style.causal:
        s = s.masked_fill(columns > torch.arange(len(q))[:, None], -math.inf)
    if style.skips:
        s = s.masked_fill(columns // tn % 3 == 1, -math.inf)
    if style.results == "partial":
        top = s.amax(1, keepdim=True)
        return (s - top).exp() @ v, torch.cat([top, (s - top).exp().sum(1, keepdim=True)], 1)
    is_dead = s.isneginf().all(1, keepdim=True)
    out = (s.masked_fill(is_dead, 0).softmax(1) @ v).masked_fill(is_dead, 0)
    return out, s.logsumexp(1, keepdim=True) if style.results == "lse" else s[:, :0]


@ct.kernel
def two_sums(a, b, x, y, out_x, out_y, TM: Int, TN: Int, D: Int):
    mine, other = ct.load(a, (ct.bid(0), 0), (TM, D)), ct.load(b, (ct.bid(0), 0), (TM, D))
    sum_x = sum_y = ct.zeros((TM, D), ct.float32)
    for j in range(ct.num_tiles(x, 0, (TN, D))):
        xs, ys = ct.load(x, (j, 0), (TN, D)), ct.load(y, (j, 0), (TN, D))
        gate = ct.maximum(ct.mma(mine, xs.transpose(), ct.zeros((TM, TN), ct.float32)), 0)
        sum_y = ct.mma(gate.astype(y.dtype), ys, sum_y)
        gated = gate * ct.mma(other, ys.transpose(), ct.zeros((TM, TN), ct.float32))
        sum_x = ct.mma(gated.astype(x.dtype), xs, sum_x)
    ct.store(out_x, (ct.bid(0), 0), sum_x.astype(out_x.dtype))
    ct.store(out_y, (ct.bid(0), 0), sum_y.astype(out_y.dtype))


def two_sums_in_torch(a, b, x, y):
    gate = (a @ x.T).relu()
    return (gate * (b @ y.T)) @ x, gate @ y


@ct.kernel
def mlp(x, up, down, out, TM: Int, TN: Int, D: Int, activation: ct.Constant):
    rows, total = ct.load(x, (ct.bid(0), 0), (TM, D)), ct.zeros((TM, D), ct.float32)
    for j in range(ct.num_tiles(down, 0, (TN, D))):
        hidden = ct.mma(rows, ct.load(up, (0, j), (D, TN)), ct.zeros((TM, TN), ct.float32))
        total = ct.mma(activation(hidden).astype(x.dtype), ct.load(down, (j, 0), (TN, D)), total)
    ct.store(out, (ct.bid(0), 0), total.astype(out.dtype))


ACTIVATIONS = {
    "relu": (lambda x: ct.maximum(x, 0), torch.relu),
    "silu": (lambda x: x * ct.sigmoid(x), torch.nn.functional.silu),
    "gelu": (lambda x: x * 0.5 * (1 + ct.erf(x * 0.5**0.5)), torch.nn.functional.gelu),
}


@ct.kernel
def long_softmax(x, out, N: Int):
    row, tiles = ct.bid(0), ct.num_tiles(x, 1, (1, N))
    top, total = ct.full((), -math.inf, x.dtype), ct.zeros((), x.dtype)
    for j in range(tiles):
        part = ct.load(x, (row, j), (1, N), padding_mode=ct.PaddingMode.NEG_INF)
        higher = ct.maximum(top, ct.max(part))
        top, total = higher, total * ct.exp(top - higher) + ct.sum(ct.exp(part - higher))
    for j in range(tiles):
        ct.store(out, (row, j), ct.exp(ct.load(x, (row, j), (1, N)) - top) / total)
