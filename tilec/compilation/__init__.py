"""Ahead-of-time compilation: signatures, symbols, and export to PTX, a cubin or serialised IR."""

from tilec.compilation.archive import LoadedKernel, load_kernel
from tilec.compilation.constraints import (
    ArrayConstraint,
    ConstantConstraint,
    ConstantValue,
    DataclassConstraint,
    ListConstraint,
    ParameterConstraint,
    ScalarConstraint,
    TupleConstraint,
)
from tilec.compilation.conventions import CallingConvention
from tilec.compilation.export import ExportedEntry, export_kernel
from tilec.compilation.signature import KernelSignature, demangle_kernel_name, mangle_kernel_name

__all__ = [
    "ArrayConstraint",
    "CallingConvention",
    "ConstantConstraint",
    "ConstantValue",
    "DataclassConstraint",
    "ExportedEntry",
    "KernelSignature",
    "ListConstraint",
    "LoadedKernel",
    "ParameterConstraint",
    "ScalarConstraint",
    "TupleConstraint",
    "demangle_kernel_name",
    "export_kernel",
    "load_kernel",
    "mangle_kernel_name",
]
