"""The workloads at sizes that fill a GPU, each with the torch call that does the same work.

torch's call is both the reference for the values and the library that is timed beside the kernel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional

from benchmarks.workloads import ALL
from tests.workloads import Workload


@dataclass(frozen=True)
class Problem:
    work: Workload  # Its arrays are tensors.
    library: str  # What torch calls on a GPU.
    baseline: Callable[[], Any]
    flops: int = 0  # Zero for a streaming kernel, whose rate is in bytes.

    @property
    def bytes_moved(self) -> int:
        return sum(x.nbytes for x in (*self.work.inputs, self.work.out))


class Maker:
    """Builds one workload's problem. `size` is a matrix's side, and a multiple of 128."""

    def __init__(self, name: str, size: int, device: str, multiprocessors: int) -> None:
        self.name, self.size, self.device, self.blocks = name, size, device, multiprocessors
        self.example = ALL[name]()
        self.tiles = self.example.tiles
        self.random = torch.Generator(device).manual_seed(0)

    def problem(self) -> Problem:
        for kind in ("grouped", "matmul", "attention", "conv"):
            if kind in self.name:
                return getattr(self, kind)()
        return self.streaming()

    def noise(self, *shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
        return torch.randn(shape, device=self.device, generator=self.random).to(dtype)

    def blank(self, *shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
        return torch.full(shape, math.nan, dtype=dtype, device=self.device)

    def work(self, inputs: tuple[Any, ...], out: Any, *grid: int) -> Workload:
        return replace(self.example, inputs=inputs, out=out, grid=grid)

    def streaming(self) -> Problem:
        rows, width, (tile,) = max(self.size**2 // 1024, 16), 4096, self.tiles
        if self.name == "add":
            x, y = (self.noise(rows * width, dtype=torch.float32) for _ in range(2))
            work = self.work((x, y), self.blank(len(x), dtype=x.dtype), len(x) // tile)
            return Problem(work, "torch", lambda: x + y)
        x, out = self.noise(rows, width), self.blank(rows, width)
        if self.name == "transpose":
            work = self.work((x,), self.blank(width, rows), math.ceil(rows / tile), width // tile)
            return Problem(work, "torch", x.T.contiguous)
        if self.name == "silu_and_multiply":
            work = self.work((x,), self.blank(rows, width // 2), rows, width // 2 // tile)
            gate, up = x.chunk(2, dim=1)
            return Problem(work, "torch", lambda: functional.silu(gate) * up)
        if self.name == "layer_norm":
            gain, bias = self.noise(width), self.noise(width)
            work = self.work((x, gain, bias), out, rows)
            return Problem(work, "torch", lambda: functional.layer_norm(x, (width,), gain, bias))
        return Problem(self.work((x,), out, rows), "torch", lambda: x.softmax(dim=1))

    def matmul(self) -> Problem:
        n, (tm, tn, _), fp8 = self.size, self.tiles, self.name == "fp8_matmul"
        a, b = (self.noise(n, n, dtype=torch.float8_e4m3fn if fp8 else torch.half) for _ in "ab")
        tiles = math.ceil(n / tm) * math.ceil(n / tn)
        blocks = self.blocks if self.name == "persistent_matmul" else tiles
        work = self.work((a, b), self.blank(n, n), blocks)
        if not fp8:
            return Problem(work, "cuBLAS", lambda: a @ b, 2 * n**3)
        scales = [torch.tensor(x, device=self.device) for x in (*work.scalars, 1.0)]
        options = {"out_dtype": torch.float16, "use_fast_accum": True}
        return Problem(
            work, "cuBLAS", lambda: torch._scaled_mm(a, b.T, *scales, **options), 2 * n**3
        )

    def grouped(self) -> Problem:
        heights, n = [self.size // part for part in (1, 2, 4, 8)], self.size // 2
        lefts, rights = [self.noise(m, n) for m in heights], [self.noise(n, n) for _ in heights]
        work = self.work((lefts, rights), [self.blank(m, n) for m in heights], self.blocks)
        flops = 2 * sum(heights) * n * n
        return Problem(work, "cuBLAS", lambda: [*map(torch.matmul, lefts, rights)], flops)

    def attention(self) -> Problem:
        (tm, _, d), causal, keys = self.tiles, self.name != "decode_attention", self.size
        heads, queries = (self.size // 128, keys) if causal else (self.size // 16, tm)
        q, k, v = (self.noise(heads, rows, d) for rows in (queries, keys, keys))
        grid = (queries // tm, heads) if causal else (heads,)

        def baseline() -> torch.Tensor:
            batches = q[None], k[None], v[None]
            return functional.scaled_dot_product_attention(*batches, is_causal=causal)[0]

        flops = (2 if causal else 4) * heads * queries * keys * d
        work = self.work((q, k, v), self.blank(*q.shape), *grid)
        return Problem(work, "torch attention", baseline, flops)

    def conv(self) -> Problem:
        torch.backends.cudnn.benchmark = True
        images, side, channels = self.size // 128, min(self.size // 8, 56), min(self.size, 256)
        x, w = self.noise(images, side, side, channels), self.noise(9, channels, channels)
        pixels, (tm, tn, _) = images * side * side, self.tiles
        # Channels last, the layout in which cuDNN's tensor-core kernels need no transposes.
        filters = w.reshape(3, 3, channels, channels).permute(3, 2, 0, 1)
        filters = filters.contiguous(memory_format=torch.channels_last)

        def baseline() -> torch.Tensor:
            out = functional.conv2d(x.permute(0, 3, 1, 2), filters, padding=1)
            return out.permute(0, 2, 3, 1).reshape(pixels, channels)

        work = self.work(
            (x, w), self.blank(pixels, channels), math.ceil(pixels / tm), channels // tn
        )
        return Problem(work, "cuDNN", baseline, 2 * pixels * 9 * channels**2)


def check(got: Any, want: Any) -> None:
    """Both sides round to 16 bits, so an element may be off by a hundredth of its row's largest."""
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            check(*pair)
        return
    limit = want.float().abs().amax(dim=-1, keepdim=True) / 100
    wrong = int((~((got.float() - want.float()).abs() <= limit)).sum())
    if wrong:
        raise AssertionError(f"{wrong} of {want.numel()} values differ from torch's")
