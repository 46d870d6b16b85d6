"""What an exported kernel assumes about each of its parameters.

Constraints are kept in a normal form, so two that assume the same are equal.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilec.frontend.signature import HoldsConstant
from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.runtime.arguments import is_record, members

ConstantValue = bool | int | float | str | None | enum.Enum | DType
"""What an exported kernel can have as a constant."""


def _require(value: Any, kind: Any, name: str) -> None:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise TypeError(f"{name} must be of type {getattr(kind, '__name__', kind)}, not {value!r}")


def _set(constraint: object, **values: Any) -> None:
    vars(constraint).update(values)  # The classes are frozen.


def _per_axis(value: Any, ndim: int, name: str, least: int | None, optional: bool) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value] * ndim
    if len(values) != ndim:
        raise ValueError(f"{name} has {len(values)} entries, but the array has {ndim} axes")
    for entry in values:
        if entry is not None or not optional:
            _require(entry, int, f"each entry of {name}")
            if least is not None and entry < least:
                raise ValueError(f"{name} holds {entry}, but the least allowed is {least}")
    return values


def _groups(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"alias_groups must be a sequence of strings, not {names!r}")
    if len(set(names)) != len(names):
        raise ValueError(f"alias_groups names a group twice: {names!r}")
    return tuple(names)


@dataclass(frozen=True)
class ScalarConstraint:
    """A number that is passed at run time.

    Args:
        dtype: Its type in the kernel, and in the entry's parameters.

    Example:
        ```python
        factor = ct.compilation.ScalarConstraint(ct.float32)
        ```
    """

    dtype: DType

    def __post_init__(self) -> None:
        _require(self.dtype, DType, "dtype")


@dataclass(frozen=True, init=False)
class ArrayConstraint:
    """An array. Whoever launches the exported kernel must keep each of these promises.

    Strides count elements. A bound or a divisor is one number for all axes, or one for each. The
    widest accesses need a last stride of 1, and an address and other strides that are multiples of
    16 bytes.

    Args:
        dtype: That of its elements.
        ndim: Its rank.
        index_dtype: That of its extents and strides: int32, uint32 or int64.
        stride_lower_bound_incl: The least that a stride can be, usually 0. None promises nothing.
        alias_groups: Any names. Two parameters may overlap only if they share one.
        may_alias_internally: Whether two of its elements may share memory, as by a stride of 0.
        stride_constant: For each axis, its stride, or None to leave it open.
        shape_constant: For each axis, its extent, or None. It needs `cutile_python_v2`.
        stride_divisible_by: What the strides are multiples of.
        shape_divisible_by: What the extents are multiples of.
        base_addr_divisible_by: What the address is a multiple of, in bytes.

    Example:
        ```python
        matrix = ct.compilation.ArrayConstraint(
            ct.float16,
            2,
            index_dtype=ct.int32,
            stride_lower_bound_incl=0,
            alias_groups=(),
            may_alias_internally=False,
            stride_constant=(None, 1),
            stride_divisible_by=(8, 1),
            base_addr_divisible_by=16,
        )
        ```
    """

    dtype: DType
    ndim: int
    index_dtype: DType
    stride_lower_bound_incl: tuple[int | None, ...]
    alias_groups: tuple[str, ...]
    may_alias_internally: bool
    stride_constant: tuple[int | None, ...]
    shape_constant: tuple[int | None, ...]
    stride_divisible_by: tuple[int, ...]
    shape_divisible_by: tuple[int, ...]
    base_addr_divisible_by: int

    def __init__(
        self,
        dtype: DType,
        ndim: int,
        *,
        index_dtype: DType,
        stride_lower_bound_incl: Sequence[int | None] | int | None,
        alias_groups: Sequence[str],
        may_alias_internally: bool,
        stride_constant: Sequence[int | None] | None = None,
        shape_constant: Sequence[int | None] | None = None,
        stride_divisible_by: Sequence[int] | int = 1,
        shape_divisible_by: Sequence[int] | int = 1,
        base_addr_divisible_by: int = 1,
    ) -> None:
        _require(dtype, DType, "dtype")
        _require(may_alias_internally, bool, "may_alias_internally")
        _per_axis([ndim], 1, "ndim", 0, optional=False)
        _per_axis([base_addr_divisible_by], 1, "base_addr_divisible_by", 1, optional=False)
        if index_dtype not in (dtypes.int32, dtypes.uint32, dtypes.int64):
            raise ValueError(f"index_dtype must be int32 or int64, not {index_dtype!r}")
        bounds = _per_axis(stride_lower_bound_incl, ndim, "stride_lower_bound_incl", None, True)
        strides = _per_axis(stride_constant, ndim, "stride_constant", None, optional=True)
        extents = _per_axis(shape_constant, ndim, "shape_constant", 0, optional=True)
        stride_divisors = _per_axis(stride_divisible_by, ndim, "stride_divisible_by", 1, False)
        extent_divisors = _per_axis(shape_divisible_by, ndim, "shape_divisible_by", 1, False)
        for axis, (stride, bound) in enumerate(zip(strides, bounds, strict=True)):
            if stride is not None and bound is not None and stride < bound:
                raise ValueError(f"axis {axis} has the stride {stride}, below its bound {bound}")
        _set(
            self,
            dtype=dtype,
            ndim=ndim,
            index_dtype=index_dtype,
            stride_lower_bound_incl=_unless_fixed(bounds, strides, None),
            alias_groups=_groups(alias_groups),
            may_alias_internally=may_alias_internally,
            stride_constant=tuple(strides),
            shape_constant=tuple(extents),
            stride_divisible_by=_divisors("stride", stride_divisors, strides),
            shape_divisible_by=_divisors("extent", extent_divisors, extents),
            base_addr_divisible_by=base_addr_divisible_by,
        )


def _unless_fixed(values: list[Any], fixed: list[int | None], nothing: Any) -> tuple[Any, ...]:
    """A fixed value leaves nothing more to say about its axis."""
    return tuple(v if known is None else nothing for v, known in zip(values, fixed, strict=True))


def _divisors(word: str, divisors: list[int], fixed: list[int | None]) -> tuple[int, ...]:
    for axis, (divisor, value) in enumerate(zip(divisors, fixed, strict=True)):
        if value is not None and value % divisor:
            raise ValueError(f"axis {axis} has the {word} {value}, not a multiple of {divisor}")
    return _unless_fixed(divisors, fixed, 1)


@dataclass(frozen=True, init=False)
class ListConstraint:
    """A list of arrays, which is passed as a table.

    Args:
        element: What holds for each array.
        alias_groups: Those of the list's own table, not of its arrays.
        elements_may_alias: Whether two of the arrays may overlap.

    Example:
        ```python
        options = {"stride_lower_bound_incl": 0, "alias_groups": (), "may_alias_internally": False}
        vector = ct.compilation.ArrayConstraint(ct.float32, 1, index_dtype=ct.int32, **options)
        vectors = ct.compilation.ListConstraint(vector, alias_groups=(), elements_may_alias=False)
        ```
    """

    element: ArrayConstraint
    alias_groups: tuple[str, ...]
    elements_may_alias: bool

    def __init__(
        self, element: ArrayConstraint, *, alias_groups: Sequence[str], elements_may_alias: bool
    ) -> None:
        _require(element, ArrayConstraint, "element")
        _require(elements_may_alias, bool, "elements_may_alias")
        groups = _groups(alias_groups)
        _set(self, element=element, alias_groups=groups, elements_may_alias=elements_may_alias)


@dataclass(frozen=True, init=False)
class TupleConstraint:
    """A tuple, whose members are passed in turn. It needs `cutile_python_v2`.

    Args:
        items: A constraint for each member.

    Example:
        ```python
        pair = ct.compilation.TupleConstraint([ct.compilation.ScalarConstraint(ct.int32), 64])
        assert pair.items[1] == ct.compilation.ConstantConstraint(64)
        ```
    """

    items: tuple[ParameterConstraint, ...]

    def __init__(self, items: Sequence[Any]) -> None:
        _set(self, items=tuple(map(as_constraint, items)))


@dataclass(frozen=True, init=False)
class DataclassConstraint:
    """A frozen dataclass, whose fields are passed in turn. It needs `cutile_python_v3`.

    Args:
        cls: The class.
        fields: A constraint for each field, in the order of their declaration.

    Example:
        ```python
        from dataclasses import make_dataclass

        Tiles = make_dataclass("Tiles", ["m", "n"], frozen=True)
        tiles = ct.compilation.DataclassConstraint(Tiles, [128, 64])
        ```
    """

    cls: type
    fields: tuple[ParameterConstraint, ...]

    def __init__(self, cls: type, fields: Sequence[Any]) -> None:
        names = _field_names(cls)
        if len(fields) != len(names):
            raise TypeError(f"{cls.__name__} has {len(names)} fields, not {len(fields)}")
        _set(self, cls=cls, fields=tuple(map(as_constraint, fields)))

    @staticmethod
    def create(cls: type, /, **fields: Any) -> DataclassConstraint:
        """The same, with the fields given by name.

        Args:
            cls: The class.
            **fields: A constraint for every one of its fields.

        Returns:
            The constraint.

        Example:
            ```python
            from dataclasses import make_dataclass

            Tiles = make_dataclass("Tiles", ["m", "n"], frozen=True)
            tiles = ct.compilation.DataclassConstraint.create(Tiles, n=64, m=128)
            assert tiles.fields[0].value == 128
            ```
        """
        names = _field_names(cls)
        if set(fields) != set(names):
            raise TypeError(f"{cls.__name__} has the fields {names}, not {list(fields)}")
        return DataclassConstraint(cls, [fields[name] for name in names])


def _field_names(cls: Any) -> list[str]:
    params = getattr(cls, "__dataclass_params__", None)
    if not (isinstance(cls, type) and params and params.frozen):
        raise TypeError(f"{cls!r} is not a frozen dataclass")
    return [field.name for field in dataclasses.fields(cls)]


@dataclass(frozen=True, eq=False)
class ConstantConstraint(HoldsConstant):
    """A value that is compiled in, and is not passed.

    Args:
        value: A bool, an int or a float, of which `True`, `1` and `1.0` differ. None, a string, an
            enum member or a dtype needs `cutile_python_v3`.

    Example:
        ```python
        assert ct.compilation.ConstantConstraint(1) != ct.compilation.ConstantConstraint(1.0)
        ```
    """

    value: ConstantValue

    def __post_init__(self) -> None:
        _require(self.value, ConstantValue, "a constant")


ParameterConstraint = (
    ScalarConstraint
    | ArrayConstraint
    | ListConstraint
    | TupleConstraint
    | DataclassConstraint
    | ConstantConstraint
)
"""Any constraint. A plain constant, tuple or dataclass stands for its own, wherever one goes."""


def as_constraint(value: Any) -> ParameterConstraint:
    """A plain constant, tuple or dataclass stands for its constraint."""
    if isinstance(value, ParameterConstraint):
        return value
    if isinstance(value, ConstantValue):
        return ConstantConstraint(value)
    if isinstance(value, tuple):
        return TupleConstraint(value)
    if is_record(value):
        return DataclassConstraint(type(value), [member for _, member in members(value)])
    raise TypeError(f"{value!r} is not a constraint, a constant, a tuple or a frozen dataclass")


def walk(constraints: Sequence[ParameterConstraint]) -> Iterator[ParameterConstraint]:
    """Each constraint, followed by those inside it."""
    for constraint in constraints:
        yield constraint
        match constraint:
            case TupleConstraint(inner) | DataclassConstraint(_, inner):
                yield from walk(inner)
            case ListConstraint(element):
                yield element


def group_numbers(constraints: Sequence[ParameterConstraint]) -> dict[str, int]:
    """Numbers the alias groups in order of first mention."""
    names = (name for each in walk(constraints) for name in getattr(each, "alias_groups", ()))
    return {name: number for number, name in enumerate(dict.fromkeys(names))}
