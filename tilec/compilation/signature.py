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

    Args:
        parameters: A constraint for each of the kernel's parameters. A plain constant, tuple or
            dataclass stands for its constraint, and None for an array that is left out. It may stop
            short of the last ones if they have defaults.
        calling_convention: One that admits all of those.
        symbol: The name of the exported entry. By default it is the mangled one.

    Raises:
        ValueError: A parameter needs a later convention, or is alone in an alias group.

    Example:
        ```python
        from tilec.compilation import CallingConvention, KernelSignature, ScalarConstraint

        parameters = [ScalarConstraint(ct.float32), 256]
        signature = KernelSignature(parameters, CallingConvention.cutile_python_v1())
        ```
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
        """Name the entry.

        Args:
            symbol: A name that PTX can spell, or None for the mangled one.

        Returns:
            A copy of this signature with that symbol.

        Example:
            ```python
            from tilec.compilation import CallingConvention, KernelSignature

            signature = KernelSignature([256], CallingConvention.cutile_python_v1())
            assert signature.with_symbol("scale_256").symbol == "scale_256"
            ```
        """
        return KernelSignature(self.parameters, self.calling_convention, symbol)

    def with_mangled_symbol(self, function_name: str) -> KernelSignature:
        """Name the entry as `mangle_kernel_name` does.

        Args:
            function_name: The kernel's.

        Returns:
            A copy of this signature with that symbol.

        Example:
            ```python
            from tilec.compilation import CallingConvention, KernelSignature

            signature = KernelSignature([256], CallingConvention.cutile_python_v1())
            assert signature.with_mangled_symbol("scale").symbol == "scale_Kt1_I256"
            ```
        """
        return self.with_symbol(mangle_kernel_name(function_name, self))

    @staticmethod
    def from_kernel_args(
        kernel: SourceKernel,
        kernel_args: Sequence[Any],
        calling_convention: CallingConvention,
        *,
        symbol: str | None = None,
    ) -> KernelSignature:
        """What a launch with these arguments would assume.

        That includes whatever alignment they happen to have, so read it before shipping it.

        Args:
            kernel: The kernel.
            kernel_args: As for `launch`. They may be host arrays.
            calling_convention: One that admits all of them.
            symbol: The name of the entry. By default it is the mangled one.

        Returns:
            The signature.

        Example:
            ```python
            from tilec.compilation import CallingConvention, KernelSignature

            @ct.kernel
            def clear(x):
                ct.store(x, 0, ct.zeros(4, x.dtype))

            args, convention = (np.ones(4, np.float32),), CallingConvention.cutile_python_v1()
            (x,) = KernelSignature.from_kernel_args(clear, args, convention).parameters
            assert x.stride_constant == (1,)
            ```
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
    """Spell out a function's name and signature as one symbol.

    Args:
        function_name: The kernel's.
        kernel_signature: Its own `symbol` is ignored.

    Returns:
        The symbol, which `demangle_kernel_name` reads.

    Example:
        ```python
        from tilec import compilation as aot

        parameters = [aot.ScalarConstraint(ct.float32), 256]
        signature = aot.KernelSignature(parameters, aot.CallingConvention.cutile_python_v1())
        assert aot.mangle_kernel_name("scale", signature) == "scale_Kt1_Sf32_I256"
        ```
    """
    convention, parameters = kernel_signature.calling_convention, kernel_signature.parameters
    return mangling.mangle(function_name, convention, parameters)


def demangle_kernel_name(
    symbol: str,
    *,
    allowed_dataclasses: Iterable[type] = (),
    allowed_enums: Iterable[type[enum.Enum]] = (),
) -> tuple[str, KernelSignature]:
    """Read a symbol that `mangle_kernel_name` made. Nothing is imported on its say.

    Args:
        symbol: The symbol.
        allowed_dataclasses: The dataclasses that it may name.
        allowed_enums: The enums that it may name.

    Returns:
        The function's name, and its signature.

    Raises:
        ValueError: It is no such symbol, or names a class that is not allowed.

    Example:
        ```python
        name, signature = ct.compilation.demangle_kernel_name("scale_Kt1_Sf32_I256")
        assert name == "scale" and signature.parameters[1].value == 256
        ```
    """
    name, convention, parameters = mangling.demangle(symbol, allowed_dataclasses, allowed_enums)
    return name, KernelSignature(parameters, convention, symbol)
