"""Compiles a kernel ahead of time, to PTX, a cubin or serialised IR. No GPU is needed."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Literal

from tilec import frontend
from tilec.codegen.program import Options, Parameter, Program, TensorMapRecipe
from tilec.compilation import archive
from tilec.compilation.constraints import group_numbers
from tilec.compilation.linking import link
from tilec.compilation.signature import KernelSignature
from tilec.compilation.specs import to_constraint, to_spec
from tilec.frontend.kernel import kernel as SourceKernel
from tilec.ir.core import Kernel
from tilec.runtime import ptxas
from tilec.runtime.arguments import default_spec, refuse_tuned
from tilec.runtime.devices import read_arch
from tilec.runtime.variants import Variant


@dataclass(frozen=True)
class ExportedEntry:
    """What a host program needs in order to launch one entry of exported PTX or a cubin.

    Attributes:
        symbol: The entry's name.
        threads: Those of a block, all along x.
        shared_bytes: Dynamic shared memory. Above 48 KiB, the function must opt in to it.
        workspace_bytes: Global memory for each block. If it is not zero, the entry takes four more
            parameters.
        params: Each parameter's `kind`, its `source` among the run-time values, its axis as
            `index`, and its `offset` and `size` in bytes.
        tensor_maps: How to encode each `CUtensorMap` that the entry takes.
    """

    symbol: str
    threads: int
    shared_bytes: int
    workspace_bytes: int
    params: tuple[Parameter, ...] = field(default=(), repr=False, compare=False)
    tensor_maps: tuple[TensorMapRecipe, ...] = field(default=(), repr=False, compare=False)


def export_kernel(
    kernel: SourceKernel,
    signatures: Sequence[KernelSignature],
    output_file: IO[bytes] | str | bytes | os.PathLike[Any],
    *,
    gpu_code: str | None = None,
    output_format: Literal["cubin", "ptx", "tileir_bytecode"],
    bytecode_version: str | None = None,
    debug_info: Literal["full", "line", "none"] = "line",
    tensor_maps: bool = False,
) -> tuple[ExportedEntry, ...]:
    """Compile a kernel ahead of time, once for each signature, into one file. It needs no GPU.

    Args:
        kernel: A plain kernel. Of a tuned one, pass its `kernel`.
        signatures: One or more, with different symbols.
        output_file: A path or a binary file. Nothing is written until everything has compiled.
        gpu_code: A target such as "sm_90", which "ptx" and "cubin" need.
        output_format: "cubin", "ptx", or "tileir_bytecode", which is tilec's own IR for any target,
            and which `load_kernel` reads.
        bytecode_version: It is ignored, as the IR carries its own version.
        debug_info: "line" keeps the source lines, "none" leaves them out, and "full" also compiles
            at `opt_level` 0.
        tensor_maps: Let the entries use TMA. The host must then encode the maps that each
            describes.

    Returns:
        How to launch each entry of PTX or a cubin. For the IR, an empty tuple.

    Example:
        ```python
        from tilec import compilation as aot

        @ct.kernel
        def clear(x):
            ct.store(x, 0, ct.zeros(4, x.dtype))

        args, convention = (np.ones(4, np.float32),), aot.CallingConvention.cutile_python_v1()
        signature = aot.KernelSignature.from_kernel_args(clear, args, convention, symbol="clear")
        (entry,) = aot.export_kernel(
            clear, [signature], "clear.ptx", gpu_code="sm_80", output_format="ptx"
        )
        assert entry.symbol == "clear" and entry.threads % 32 == 0
        ```
    """
    refuse_tuned(kernel)
    if not isinstance(kernel, SourceKernel):
        raise TypeError(f"{kernel!r} is not a function decorated with tilec.kernel")
    _check_choice("output_format", output_format, ("cubin", "ptx", "tileir_bytecode"))
    _check_choice("debug_info", debug_info, ("full", "line", "none"))
    if gpu_code is None and output_format != "tileir_bytecode":
        raise ValueError(f"the format {output_format} needs gpu_code, such as 'sm_90'")
    sm = 0 if gpu_code is None else read_arch(gpu_code)
    entries = [(s, _build(kernel, s, debug_info != "none")) for s in _named(kernel, signatures)]

    programs = []
    if output_format == "tileir_bytecode":
        data = archive.dumps(kernel.__name__, kernel.hints, entries, kernel.defaults)
    else:
        for signature, ir in entries:
            variant = Variant(_with_no_empty_array(ir) if tensor_maps else ir, kernel.hints)
            options = _options(variant, sm, signature, debug_info)
            programs.append(variant.program(replace(options, tensor_maps=tensor_maps)))
        data = _image(programs, output_format, debug_info)

    # Nothing is written until everything has compiled.
    if hasattr(output_file, "write"):
        output_file.write(data)
    else:
        Path(os.fsdecode(output_file)).write_bytes(data)
    return tuple(
        ExportedEntry(
            p.symbol, p.threads, p.shared_bytes, p.workspace_bytes, p.params, p.tensor_maps
        )
        for p in programs
    )


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _named(kernel: SourceKernel, signatures: Sequence[KernelSignature]) -> list[KernelSignature]:
    """The signatures, each with a symbol of its own that PTX can spell."""
    if not signatures or not all(isinstance(s, KernelSignature) for s in signatures):
        raise ValueError("signatures must be a sequence of one or more KernelSignature")
    named: dict[str, KernelSignature] = {}
    for signature in signatures:
        signature = _with_defaults(kernel, signature)
        if signature.symbol is None:
            signature = signature.with_mangled_symbol(kernel.__name__)
        signature = signature.with_symbol(_ascii(str(signature.symbol)))
        symbol = str(signature.symbol)
        if not re.fullmatch(r"[A-Za-z]\w*|_\w+", symbol, re.ASCII):
            raise ValueError(f"PTX cannot spell the symbol {symbol!r}; set one with with_symbol")
        if symbol in named:
            raise ValueError(f"two signatures have the symbol {symbol}")
        named[symbol] = signature
    return list(named.values())


def _with_defaults(kernel: SourceKernel, signature: KernelSignature) -> KernelSignature:
    missing = kernel.parameters[len(signature.parameters) :]
    if not 0 < len(missing) <= len(kernel.defaults):
        return signature
    constraints = [*signature.parameters, *(to_constraint(default_spec(p)) for p in missing)]
    return KernelSignature(constraints, signature.calling_convention, signature.symbol)


def _ascii(symbol: str) -> str:
    return "".join(c if c.isascii() else f"_u{ord(c):x}_" for c in symbol)


def _build(kernel: SourceKernel, signature: KernelSignature, locations: bool) -> Kernel:
    constraints = signature.parameters
    if len(constraints) != len(kernel.parameters):
        counts = f"{len(kernel.parameters)} parameters, but the signature has {len(constraints)}"
        raise TypeError(f"kernel {kernel.__name__} has {counts}")
    specs, groups = [], group_numbers(constraints)
    for constraint, parameter in zip(constraints, kernel.parameters, strict=True):
        try:
            specs.append(to_spec(constraint, parameter.annotation, groups))
        except (TypeError, ValueError) as error:
            raise type(error)(f"parameter '{parameter.name}' does not fit: {error}") from None
    ir = frontend.build_ir(kernel, specs)
    if not locations:
        for op in ir.body.walk():
            op.loc = None
    return ir


def _with_no_empty_array(ir: Kernel) -> Kernel:
    """A tensor map cannot describe one."""
    params = [replace(x, facts=x.facts and replace(x.facts, nonempty=True)) for x in ir.params]
    return Kernel(ir.name, params, ir.body)


def _options(variant: Variant, sm: int, signature: KernelSignature, debug_info: str) -> Options:
    options = replace(variant.options(sm), plain_grid=True, symbol=signature.symbol)
    return replace(options, opt_level=0) if debug_info == "full" else options


def _image(programs: Sequence[Program], output_format: str, debug_info: str) -> bytes:
    ptx, target = link(programs)
    if output_format == "ptx":
        return ptx.encode()
    flags = () if debug_info == "none" else ("--generate-line-info",)
    return ptxas.assemble(ptx, target, flags).cubin
