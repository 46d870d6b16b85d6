"""Each workload's Triton kernels with their arguments, and how to compile them without a GPU.

A workload has up to three forms, keyed by the label of their rows: with pointers, with TMA, and
with TMA and warp specialisation. Only the shapes of its arrays are read, which must be contiguous.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from benchmarks import triton_kernels as kernels
from tests.workloads import Workload

TYPES = {"float16": "fp16", "float32": "fp32", "float8_e4m3fn": "fp8e4nv", "int64": "i64"}
POINTERS, TMA, SPECIALISED = "triton", "triton-tma", "triton-ws"


@dataclass(frozen=True)
class Descriptor:
    """Stands for a tensor descriptor built on the host."""

    array: Any
    block: tuple[int, ...]


class Call:
    def __init__(self, kernel: Any, *args: Any) -> None:
        self.kernel, self.args = kernel, args


def forms(name: str, work: Workload, flatten: bool = False) -> dict[str, Call]:
    """`flatten` asks Triton to fuse the two loops of a persistent kernel."""
    if name == "grouped_matmul":
        return _grouped(work)
    if "matmul" in name:
        return _matmuls(name, work, flatten)
    if "attention" in name:
        return _attentions(name, work)
    x, out = work.inputs[0], work.out
    n = x.shape[-1]
    sizes = {
        "add": (n,),
        "transpose": (*x.shape, n, len(x)),
        "conv3x3": (len(out), *x.shape[1:], out.shape[-1]),
        "silu_and_multiply": (out.shape[-1], n, out.shape[-1]),
    }.get(name, (n, n, n))
    kernel = getattr(kernels, name)
    return {POINTERS: Call(kernel, *work.inputs, out, *sizes, *work.scalars, *work.tiles)}


def _matmuls(name: str, work: Workload, flatten: bool) -> dict[str, Call]:
    arrays, (tm, tn, tk), (m, n) = (*work.inputs, work.out), work.tiles, work.out.shape
    k, ldb = (x.shape[1] for x in work.inputs)
    right = (tn, tk) if name == "fp8_matmul" else (tk, tn)
    plain = (*arrays, m, n, k, k, ldb, n, *work.scalars, tm, tn, tk)
    described = (*map(Descriptor, arrays, ((tm, tk), right, (tm, tn))), m, n, k, *work.scalars)
    if name == "fp8_matmul":
        return {
            POINTERS: Call(kernels.fp8, *plain),
            TMA: Call(kernels.fp8_tma, *described, tm, tn, tk, False),
            SPECIALISED: Call(kernels.fp8_ws, *plain),
        }
    if name == "persistent_matmul":
        return {
            POINTERS: Call(kernels.persistent, *plain, flatten),
            TMA: Call(kernels.persistent_tma, *described, tm, tn, flatten),
            SPECIALISED: Call(kernels.persistent_ws, *plain),
        }
    return {
        POINTERS: Call(kernels.matmul, *plain),
        TMA: Call(kernels.matmul_tma, *described, tm, tn),
        SPECIALISED: Call(kernels.matmul_ws, *plain),
    }


def _attentions(name: str, work: Workload) -> dict[str, Call]:
    arrays, (tm, tn, d) = (*work.inputs, work.out), work.tiles
    m, n, rest = arrays[0].shape[1], arrays[1].shape[1], (*work.scalars, *work.tiles)
    described = (*map(Descriptor, arrays, [(1, rows, d) for rows in (tm, tn, tn, tm)]), n, *rest)
    if name == "decode_attention":  # Warp specialisation needs `wgmma`, and so 64 queries.
        return {
            POINTERS: Call(kernels.decode, *arrays, m, n, m * d, n * d, d, *rest),
            TMA: Call(kernels.decode_tma, *described),
        }
    plain = (*arrays, n, n * d, d, *rest)
    return {
        POINTERS: Call(kernels.attention, *plain),
        TMA: Call(kernels.attention_tma, *described),
        SPECIALISED: Call(kernels.attention_ws, *plain),
    }


def _address(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


def _grouped(work: Workload) -> dict[str, Call]:
    rows = []
    for a, b, out in zip(*work.inputs, work.out, strict=True):
        (m, k), n = a.shape, b.shape[1]
        rows.append([*map(_address, (a, b, out)), m, n, k, k, n, n])
    args = (np.array(rows, np.int64), len(rows), *work.tiles)
    return {POINTERS: Call(kernels.grouped, *args, False), TMA: Call(kernels.grouped, *args, True)}


def compile_call(call: Call, sm: int, num_warps: int, num_stages: int) -> CompiledKernel:
    """Compile with the specialisation that the JIT would derive from the arguments."""
    signature: dict[str, str] = {}
    constants: dict[str, Any] = {}
    hints: dict[tuple[int], list[list[Any]]] = {}
    for i, (param, arg) in enumerate(zip(call.kernel.params, call.args, strict=True)):
        aligned = False
        if param.is_constexpr:
            kind, constants[param.name] = "constexpr", arg
        elif isinstance(arg, Descriptor):
            kind = f"tensordesc<{TYPES[arg.array.dtype.name]}{list(arg.block)}>"
        elif isinstance(arg, np.ndarray):
            kind, aligned = f"*{TYPES[arg.dtype.name]}", arg.ctypes.data % 16 == 0
        elif isinstance(arg, int):
            kind, aligned = "i32", arg % 16 == 0
        else:
            kind = "fp32"
        signature[param.name] = kind
        if aligned:
            hints[i,] = [["tt.divisibility", 16]]
    options = {"num_warps": num_warps, "num_stages": num_stages, "enable_fp_fusion": True}
    source = ASTSource(call.kernel, signature, constants, hints)
    return triton.compile(source, target=GPUTarget("cuda", sm, 32), options=options)
