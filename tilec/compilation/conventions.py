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
    """How an exported kernel takes its parameters, and how its symbol is spelt."""

    version: int

    @property
    def name(self) -> str:
        return f"cutile_python_v{self.version}"

    @property
    def code(self) -> str:
        """As it appears in a symbol."""
        return f"t{self.version}"

    def __repr__(self) -> str:
        return f"CallingConvention.{self.name}()"

    @staticmethod
    def cutile_python_v1() -> CallingConvention:
        """Scalars, arrays, lists, and bool, int and float constants."""
        return CallingConvention(1)

    @staticmethod
    def cutile_python_v2() -> CallingConvention:
        """Adds tuples and fixed extents."""
        return CallingConvention(2)

    @staticmethod
    def cutile_python_v3() -> CallingConvention:
        """Adds dataclasses, and None, strings, enum members and dtypes as constants."""
        return CallingConvention(3)

    @staticmethod
    def from_code(code: str, /) -> CallingConvention:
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
