"""A Triton kernel with its arguments, and how to compile it without a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

Const = tl.constexpr
LOG2_E = Const(1.4426950408889634)
TYPES = {
    "float16": "fp16",
    "float32": "fp32",
    "float8_e4m3fn": "fp8e4nv",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
}
# The labels of a workload's forms. A persistent kernel may also ask for its loops to be fused.
POINTERS, TMA, SPECIALISED, FLAT = "triton", "triton-tma", "triton-ws", "-flat"
# From sm_100 this stands in for SPECIALISED, which then works with descriptors from the host.
ON_HOST = "triton-ws-host"


@dataclass(frozen=True)
class Descriptor:
    """Stands for a tensor descriptor built on the host."""

    array: Any
    block: tuple[int, ...]


class Call:
    def __init__(self, kernel: Any, *args: Any) -> None:
        self.kernel, self.args = kernel, args


Forms = dict[str, Call]


def arguments(call: Call, settings: dict[str, Any]) -> tuple[Any, ...]:
    """A last parameter named STAGES takes the setting of `num_stages`."""
    return (*call.args, *(settings["num_stages"] for p in call.kernel.params if p.name == "STAGES"))


def type_of(arg: Any) -> Any:
    if isinstance(arg, tuple):
        return tuple(map(type_of, arg))
    if isinstance(arg, Descriptor):
        return f"tensordesc<{TYPES[arg.array.dtype.name]}{list(arg.block)}>"
    if isinstance(arg, np.ndarray):
        return f"*{TYPES[arg.dtype.name]}"
    return "i32" if isinstance(arg, int) else "fp32"


def leaves(arg: Any, *path: int) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(arg, tuple):
        for i, part in enumerate(arg):
            yield from leaves(part, *path, i)
    else:
        yield path, arg


def specialisation(call: Call, settings: dict[str, Any]) -> tuple[dict[Any, Any], ...]:
    """The types, constants and alignments that the JIT would derive from the arguments."""
    signature, constants, hints = {}, {}, {}
    for param, arg in zip(call.kernel.params, arguments(call, settings), strict=True):
        if param.is_constexpr:
            signature[param.name], constants[param.name] = "constexpr", arg
            continue
        signature[param.name] = type_of(arg)
        for path, leaf in leaves(arg, param.num):
            value = leaf.ctypes.data if isinstance(leaf, np.ndarray) else leaf
            if isinstance(value, int) and value % 16 == 0:
                hints[path] = [["tt.divisibility", 16]]
    return signature, constants, hints


def compile_call(call: Call, sm: int, settings: dict[str, Any]) -> CompiledKernel:
    source = ASTSource(call.kernel, *specialisation(call, settings))
    options = settings | {"enable_fp_fusion": True}
    return triton.compile(source, target=GPUTarget("cuda", sm, 32), options=options)
