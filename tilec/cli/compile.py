"""Show any stage of a kernel's compilation, for any target. No GPU is needed.

Describe each argument with a Python expression. f16[512,64] is a row-major array (the dtypes are
b8, i8 to i64, u8 to u64, f16, bf16, f32, f64, f8m3fn, f8m2, f8m0fnu, f8m3fnu and f4m1fn), and
f16[64,512].T is a column-major one. Numbers, tuples, lists and the names in the file stand for
themselves.

    tilec compile samples/matmul.py:matmul 'f16[512,512]' 'f16[512,512]' 'f16[512,512]' 128 128 64
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tilec
from tilec.cli.scripts import executed
from tilec.frontend.kernel import kernel as Kernel
from tilec.ir import dtypes
from tilec.runtime import CompiledKernel, TileArgumentError
from tilec.runtime.libraries import ArrayLibrary
from tilec.runtime.refs import Ref
from tilec.tune import TunedKernel

STAGES = {
    "ir": lambda compiled: compiled.ir,
    "schedules": lambda compiled: "\n".join(f"{i}: {x}" for i, x in enumerate(compiled.schedules)),
    "passes": lambda compiled: "\n".join(
        f"after {k}:\n{v}" for k, v in compiled.machine_ir.items()
    ),
    "machine": lambda compiled: compiled.machine_ir["allocate"],
    "llvm": lambda compiled: compiled.llvm_ir,
    "ptx": lambda compiled: compiled.ptx,
    "report": CompiledKernel.report,
}


class ArrayMaker:
    """What a name such as f16 stands for. Only an array that is to be run on gets memory."""

    def __init__(self, dtype: dtypes.DType, numbers: Iterator[int], with_memory: bool) -> None:
        self.dtype, self.numbers, self.with_memory = dtype, numbers, with_memory

    def __getitem__(self, extents: Any) -> Any:
        shape = extents if isinstance(extents, tuple) else (extents,)
        if not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError("an extent must be a whole number")
        ref = Ref.dense(next(self.numbers), self.dtype, shape)
        return ArrayLibrary().zeros(ref) if self.with_memory else ref


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kernel", metavar="FILE[:KERNEL]", help="a file's only kernel needs no name"
    )
    parser.add_argument("arguments", metavar="ARGUMENT", nargs="*")
    parser.add_argument("--arch", help="a target such as sm_80 (default: the current device's)")
    parser.add_argument("--emit", choices=STAGES, default="report", help="(default: report)")
    parser.add_argument("--opt-level", type=int, choices=range(4), help="overrides the kernel's")
    parser.add_argument("--schedule", type=int, metavar="N", help="see --emit schedules")
    parser.add_argument(
        "--profile",
        metavar="BLOCKS",
        type=int,
        nargs="+",
        help="also simulate this grid on arrays of zeros, and show memory traffic by line",
    )


def run(options: argparse.Namespace) -> None:
    file, _, name = options.kernel.rpartition(":")
    if not (file and name.isidentifier()):
        file, name = options.kernel, ""
    with executed(Path(file), "__tilec_compile__") as module:
        kernel = _find_kernel(vars(module), file, name)
        hints = {"opt_level": options.opt_level, "schedule": options.schedule}
        kernel = kernel.replace_hints(**{name: x for name, x in hints.items() if x is not None})
        settings = itertools.count(), bool(options.profile)
        makers = {x.short: ArrayMaker(x, *settings) for x in dtypes.FROM_NUMPY.values()}
        args = [_evaluate(text, vars(module) | makers) for text in options.arguments]
        compiled = tilec.compile(kernel, args, options.arch)
    sys.stdout.write(STAGES[options.emit](compiled).rstrip("\n") + "\n")
    if options.profile:
        with tilec.profile(f"sim:sm_{compiled.options.sm}") as simulator:
            tilec.launch(None, tuple(options.profile), kernel, args)
        sys.stdout.write(simulator.report() + "\n")


def _find_kernel(names: dict[str, Any], file: str, name: str) -> Kernel:
    plain = {key: x.kernel if isinstance(x, TunedKernel) else x for key, x in names.items()}
    kernels = {key: value for key, value in plain.items() if isinstance(value, Kernel)}
    if name in kernels or (not name and len(kernels) == 1):
        return kernels[name or next(iter(kernels))]
    if not kernels:
        raise TileArgumentError(f"{file} defines no kernel", hint="decorate one with tilec.kernel")
    problem = f"has no kernel named {name}" if name else "has several kernels"
    choices = ", ".join(f"{file}:{key}" for key in kernels)
    raise TileArgumentError(f"{file} {problem}", hint=f"choose from {choices}")


def _evaluate(text: str, names: dict[str, Any]) -> Any:
    try:
        return eval(text, {"tilec": tilec, **names})
    except Exception as error:
        hint = "write an array as 'f16[512,64]', and a string in quotes of its own"
        raise TileArgumentError(f"cannot read the argument {text!r}: {error}", hint=hint) from None
