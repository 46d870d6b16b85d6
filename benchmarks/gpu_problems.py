"""The workloads with tensors for arrays, each with the torch code that does the same work.

torch's code is both the reference for the values and the library that is timed beside the kernel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.workloads.products import EXPERTS_PER_TOKEN, WEIGHTS_PER_SCALE
from tests.workloads import LOG2_E, Workload, arrays_in, cdiv

Baseline = Callable[[], Any]


@dataclass(frozen=True)
class Problem:
    work: Workload  # Its arrays are tensors.
    library: str  # What torch calls on a GPU.
    baseline: Baseline


def problem(name: str, work: Workload, device: str) -> Problem:
    """`work` need not be filled: the device draws noise much faster than NumPy does."""
    random = torch.Generator(device).manual_seed(0)

    def tensor(x: Any, is_input: bool) -> Any:
        if isinstance(x, list | tuple):
            return type(x)(tensor(part, is_input) for part in x)
        dtype = getattr(torch, x.dtype.name)
        if not is_input:
            return torch.full(x.shape, math.nan, dtype=dtype, device=device)
        if work.adjust or x.dtype == np.int32:
            return torch.from_numpy(x).to(device)
        return torch.randn(x.shape, device=device, generator=random).to(dtype)

    if work.adjust:
        work.filled()
    tensors = replace(work, inputs=tensor(work.inputs, True), out=tensor(work.out, False))
    library, make = BASELINES[name]
    return Problem(tensors, library, make(tensors))


def plain(function: Callable[..., Any]) -> Callable[[Workload], Baseline]:
    """For a function of the inputs and scalars that needs nothing prepared."""
    return lambda work: partial(function, *work.inputs, *work.scalars)


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    return functional.layer_norm(x, gain.shape, gain, bias, eps)


def silu_and_multiply(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    return functional.silu(gate) * up


def norm_backward(work: Workload) -> Baseline:
    (x, dy, gain, means, rstds), (blocks,) = work.inputs, work.grid

    def baseline() -> tuple[Tensor, ...]:
        normed, scaled = (x - means[:, None]) * rstds[:, None], dy.float() * gain
        slope, shift = (t.mean(dim=1, keepdim=True) for t in (normed * scaled, scaled))
        terms = (functional.pad(t, (0, 0, 0, -len(x) % blocks)) for t in (dy * normed, dy.float()))
        sums = (t.unflatten(0, (-1, blocks)).sum(0) for t in terms)
        return (scaled - normed * slope - shift) * rstds[:, None], *sums

    return baseline


def fp8_matmul(work: Workload) -> Baseline:
    a, b = work.inputs
    scales = [torch.tensor(x, device=a.device) for x in (*work.scalars, 1.0)]
    return partial(torch._scaled_mm, a, b.T, *scales, out_dtype=torch.half, use_fast_accum=True)


def tf32_matmul(work: Workload) -> Baseline:
    torch.backends.cuda.matmul.allow_tf32 = work.out.is_cuda
    return partial(torch.matmul, *work.inputs)


def int4_matmul(work: Workload) -> Baseline:
    a, packed, scales = work.inputs
    nibbles = torch.stack([(packed >> shift) & 15 for shift in range(0, 32, 4)], dim=1)
    weights = (nibbles.flatten(0, 1) - 8) * scales.repeat_interleave(WEIGHTS_PER_SCALE, dim=0)
    return partial(torch.matmul, a, weights)


def expert_matmul(work: Workload) -> Baseline:
    x, w, gates, choices, experts = work.inputs
    owners, is_choice = experts.repeat_interleave(work.tiles[0]), choices < len(gates)
    groups = [choices[is_choice & (owners == expert)].long() for expert in range(len(w))]

    def baseline() -> Tensor:
        out = torch.empty_like(work.out)
        for group, weights in zip(groups, w, strict=True):
            out[group] = (x[group // EXPERTS_PER_TOKEN] @ weights.T * gates[group, None]).half()
        return out

    return baseline


def conv3x3(work: Workload) -> Baseline:
    torch.backends.cudnn.benchmark = True
    x, w = work.inputs
    # Channels last, the layout in which cuDNN's tensor-core kernels need no transposes.
    filters = w.unflatten(0, (3, 3)).permute(3, 2, 0, 1)
    filters = filters.contiguous(memory_format=torch.channels_last)

    def baseline() -> Tensor:
        out = functional.conv2d(x.permute(0, 3, 1, 2), filters, padding=1)
        return out.permute(0, 2, 3, 1).flatten(0, 2)

    return baseline


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, **options: Any) -> Tensor:
    return scaled_dot_product_attention(q[None], k[None], v[None], scale=scale, **options)[0]


def windowed_attention(work: Workload) -> Baseline:
    (q, *cache), (scale, window) = work.inputs, work.scalars
    k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in cache)
    mask = q.new_ones(q.shape[1], q.shape[1], dtype=torch.bool).tril().triu(1 - window)
    return partial(attention, q, k, v, scale, attn_mask=mask)


def packed_attention(work: Workload) -> Baseline:
    *arrays, bounds = work.inputs
    parts = [[x[a:b].transpose(0, 1) for x in arrays] for a, b in pairwise(bounds.tolist())]
    causal = partial(attention, scale=work.scalars[0], is_causal=True)
    return lambda: torch.cat([causal(*part).transpose(0, 1) for part in parts])


def attention_backward(work: Workload) -> Baseline:
    inputs = [x.detach().requires_grad_() for x in work.inputs[:3]]
    out = attention(*inputs, *work.scalars, is_causal=True)
    return partial(torch.autograd.grad, out, inputs, work.inputs[3], retain_graph=True)


def linear_attention(q: Tensor, k: Tensor, v: Tensor, gates: Tensor, scale: float) -> Tensor:
    def head(q: Tensor, k: Tensor, v: Tensor, so_far: Tensor) -> Tensor:
        return (q @ k.T * torch.exp2(so_far[:, None] - so_far)).tril() @ v * scale

    return torch.stack([*map(head, q.float(), k.float(), v.float(), gates.cumsum(dim=1))])


def latent_decode(work: Workload) -> Baseline:
    (q, cache, pages, lengths), (_, page, d, _) = work.inputs, work.tiles
    sizes, parts = lengths.tolist(), work.grid[1]

    def baseline() -> tuple[Tensor, ...]:
        out, lse = map(torch.empty_like, work.out)
        for i, length in enumerate(sizes):
            keys = cache[pages[i]].flatten(0, 1)[:length].float()
            for j, part in enumerate(keys.split(cdiv(cdiv(length, page), parts) * page)):
                scores = q[i].float() @ part.T * work.scalars[0]
                out[i, j] = scores.softmax(dim=1) @ part[:, :d]
                lse[i, j] = scores.logsumexp(dim=1) * LOG2_E
        return out, lse

    return baseline


SOFTMAX = "torch", plain(partial(torch.softmax, dim=1))
MATMUL = "cuBLAS", plain(torch.matmul)
ATTENTION = "torch attention", plain(partial(attention, is_causal=True))
BASELINES: dict[str, tuple[str, Callable[[Workload], Baseline]]] = {
    "add": ("torch", plain(torch.add)),
    "transpose": ("torch", plain(lambda x: x.T.contiguous())),
    "softmax": SOFTMAX,
    "softmax_fast": SOFTMAX,
    "layer_norm": ("torch", plain(layer_norm)),
    "silu_and_multiply": ("torch", plain(silu_and_multiply)),
    "norm_backward": ("torch, unfused", norm_backward),
    "matmul_128x256": MATMUL,
    "matmul_128x128": MATMUL,
    "matmul_64x128": MATMUL,
    "persistent_matmul": MATMUL,
    "grouped_matmul": ("cuBLAS", plain(lambda *lists: [*map(torch.matmul, *lists)])),
    "fp8_matmul": ("cuBLAS", fp8_matmul),
    "tf32_matmul": ("cuBLAS", tf32_matmul),
    "int4_matmul_16": ("cuBLAS, 16-bit weights", int4_matmul),
    "int4_matmul_128": ("cuBLAS, 16-bit weights", int4_matmul),
    "expert_matmul": ("torch, unfused", expert_matmul),
    "conv3x3": ("cuDNN", conv3x3),
    "attention_128x128": ATTENTION,
    "attention_128x64": ATTENTION,
    "windowed_attention": ("torch attention, masked", windowed_attention),
    "packed_attention": ("torch attention", packed_attention),
    "attention_backward": ("torch attention", attention_backward),
    "linear_attention": ("torch, quadratic", plain(linear_attention)),
    "decode_attention": ("torch attention", plain(attention)),
    "latent_decode": ("torch, unfused", latent_decode),
}


def check(work: Workload, expected: Any) -> None:
    """Both sides round to 16 bits, so an element may be off by a hundredth of its row's largest.

    A row that should be all zeros is allowed a hundredth of the array's mean.
    """
    wanted = arrays_in(*expected) if isinstance(expected, tuple) else arrays_in(expected)
    for got, want in zip(arrays_in(*work.outputs), wanted, strict=True):
        size = want.float().abs()
        limit = size.amax(dim=-1, keepdim=True).maximum(size.mean()) / 100
        if wrong := int((~((got.float() - want.float()).abs() <= limit)).sum()):
            raise AssertionError(f"{wrong} of {want.numel()} values differ from torch's")
