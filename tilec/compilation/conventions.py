"""Calling conventions. All lay parameters out alike; each version admits more kinds of them."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from tilec.compilation.constraints import (
    ArrayConstraint,
    ConstantConstraint,
    DataclassConstraint,
    ParameterConstraint,
    TupleConstraint,
)

VERSIONS = (1, 2, 3)


@dataclass(frozen=True, repr=False)
class CallingConvention:
    """How an exported kernel takes its parameters, and how its symbol is spelt.

    All lay the parameters out alike, and each later one admits more kinds of them.

    Example:
        ```python
        convention = ct.compilation.CallingConvention.cutile_python_v2()
        assert (convention.name, convention.code) == ("cutile_python_v2", "t2")
        ```
    """

    version: int

    @property
    def name(self) -> str:
        """Such as "cutile_python_v1"."""
        return f"cutile_python_v{self.version}"

    @property
    def code(self) -> str:
        """As it appears in a symbol."""
        return f"t{self.version}"

    def __repr__(self) -> str:
        return f"CallingConvention.{self.name}()"

    @staticmethod
    def cutile_python_v1() -> CallingConvention:
        """The convention for scalars, arrays, lists, and bool, int and float constants."""
        return CallingConvention(1)

    @staticmethod
    def cutile_python_v2() -> CallingConvention:
        """The convention that adds tuples and fixed extents."""
        return CallingConvention(2)

    @staticmethod
    def cutile_python_v3() -> CallingConvention:
        """The one that adds dataclasses, and None, strings, enum members and dtypes."""
        return CallingConvention(3)

    @staticmethod
    def from_code(code: str, /) -> CallingConvention:
        """Look a convention up by its `code`.

        Args:
            code: "t1", "t2" or "t3". Any other raises `ValueError`.

        Returns:
            The convention.

        Example:
            ```python
            assert ct.compilation.CallingConvention.from_code("t3").name == "cutile_python_v3"
            ```
        """
        for convention in map(CallingConvention, VERSIONS):
            if convention.code == code:
                return convention
        raise ValueError(f"no calling convention has the code {code!r}")


def first_version(constraint: ParameterConstraint) -> tuple[int, str]:
    """The version that brought in this kind of constraint, and the kind in words."""
    match constraint:
        case DataclassConstraint():
            return 3, "a dataclass"
        case ConstantConstraint(x) if isinstance(x, enum.Enum) or not isinstance(x, int | float):
            return 3, f"the constant {x!r}"
        case TupleConstraint():
            return 2, "a tuple"
        case ArrayConstraint(shape_constant=extents) if set(extents) - {None}:
            return 2, "a fixed extent"
    return 1, "this parameter"
