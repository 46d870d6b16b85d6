"""A kernel's signature: a constraint for each parameter, a calling convention and a symbol."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tilec.compilation import mangling
from tilec.compilation.constraints import ParameterConstraint, as_constraint, walk
from tilec.compilation.conventions import CallingConvention, first_version
from tilec.compilation.specs import to_constraint
from tilec.frontend.kernel import kernel as SourceKernel
from tilec.runtime.arguments import read_arguments


@dataclass(frozen=True, init=False)
class KernelSignature:
    """One way to compile a kernel ahead of time.

    In `parameters`, a plain constant, tuple or dataclass stands for its constraint. With no
    `symbol`, the exported entry gets the mangled name.
    """

    parameters: tuple[ParameterConstraint, ...]
    calling_convention: CallingConvention
    symbol: str | None

    def __init__(
        self,
        parameters: Sequence[Any],
        calling_convention: CallingConvention,
        symbol: str | None = None,
    ) -> None:
        if not isinstance(calling_convention, CallingConvention):
            raise TypeError(f"{calling_convention!r} is not a CallingConvention")
        constraints = tuple(map(as_constraint, parameters))
        for version, kind in map(first_version, walk(constraints)):
            if version > calling_convention.version:
                needed = CallingConvention(version).name
                raise ValueError(f"{kind} needs {needed}, not {calling_convention.name}")
        _check_groups(constraints)
        vars(self).update(
            parameters=constraints, calling_convention=calling_convention, symbol=symbol
        )

    def with_symbol(self, symbol: str | None) -> KernelSignature:
        return KernelSignature(self.parameters, self.calling_convention, symbol)

    def with_mangled_symbol(self, function_name: str) -> KernelSignature:
        return self.with_symbol(mangle_kernel_name(function_name, self))

    @staticmethod
    def from_kernel_args(
        kernel: SourceKernel,
        kernel_args: Sequence[Any],
        calling_convention: CallingConvention,
        *,
        symbol: str | None = None,
    ) -> KernelSignature:
        """What a launch with these arguments, which may be host arrays, would assume.

        That includes whatever alignment they happen to have, so read the result before shipping it.
        """
        specs = read_arguments(kernel, kernel_args).specs
        signature = KernelSignature(list(map(to_constraint, specs)), calling_convention, symbol)
        return signature.with_mangled_symbol(kernel.__name__) if symbol is None else signature


def _check_groups(constraints: Sequence[ParameterConstraint]) -> None:
    users: dict[str, list[type]] = {}
    for constraint in walk(constraints):
        for name in getattr(constraint, "alias_groups", ()):
            users.setdefault(name, []).append(type(constraint))
    for name, kinds in users.items():
        if len(kinds) == 1:
            raise ValueError(f"only one parameter is in the alias group {name!r}")
        if len(set(kinds)) > 1:
            raise ValueError(f"the alias group {name!r} holds both an array and a list's table")


def mangle_kernel_name(function_name: str, kernel_signature: KernelSignature) -> str:
    """The symbol that spells out a function's name and signature."""
    convention, parameters = kernel_signature.calling_convention, kernel_signature.parameters
    return mangling.mangle(function_name, convention, parameters)


def demangle_kernel_name(
    symbol: str,
    *,
    allowed_dataclasses: Iterable[type] = (),
    allowed_enums: Iterable[type[enum.Enum]] = (),
) -> tuple[str, KernelSignature]:
    """The function's name and signature. Any class that the symbol names must be allowed."""
    name, convention, parameters = mangling.demangle(symbol, allowed_dataclasses, allowed_enums)
    return name, KernelSignature(parameters, convention, symbol)
