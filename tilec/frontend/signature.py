"""What a kernel's annotations ask for, and what a launch knows of each argument.

A launch combines a parameter's `Annotation` with the argument to make a `Spec`. Specs are
hashable, and equal specs give equal IR.
"""

from __future__ import annotations

import inspect
import struct
import typing
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar

from tilec.ir.dtypes import DType, int32, int64
from tilec.ir.types import ArrayFacts, ArrayType


@dataclass(frozen=True)
class ConstantAnnotation:
    """In `typing.Annotated`, what `Constant` stands for.

    Example:
        ```python
        from typing import Annotated

        assert ct.Constant[int] == Annotated[int, ct.ConstantAnnotation()]
        ```
    """


@dataclass(frozen=True)
class ScalarAnnotation:
    """In `typing.Annotated`, gives the dtype of an integer parameter."""

    dtype: DType


@dataclass(frozen=True, kw_only=True)
class ArrayAnnotation:
    """In `typing.Annotated`, widens an array's indices, or fixes some extents or strides.

    What is fixed is a typed constant in the kernel, so it can be a tile's extent. The kernel is
    compiled once for each value.

    Args:
        index_dtype: That of the array's `shape` and `strides`: int32 or int64.
        static_shape_dims: The axes whose extents are fixed. A negative one counts from the last.
        static_stride_dims: The axes whose strides are.

    Example:
        ```python
        from typing import Annotated

        @ct.kernel
        def row_sums(x: Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(1,))], out):
            ct.store(out, ct.bid(0), ct.sum(ct.load(x, (ct.bid(0), 0), (1, x.shape[1]))))

        out = np.zeros(2, np.float32)
        ct.launch(None, (2,), row_sums, (np.ones((2, 5), np.float32), out))
        assert (out == 5).all()
        ```
    """

    index_dtype: DType = int32
    static_shape_dims: tuple[int, ...] = ()
    static_stride_dims: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.index_dtype not in (int32, int64):
            raise ValueError(f"index_dtype must be int32 or int64, not {self.index_dtype!r}")
        for name in ("static_shape_dims", "static_stride_dims"):
            axes = getattr(self, name)
            if not isinstance(axes, tuple | list) or any(type(a) is not int for a in axes):
                raise TypeError(f"{name} must be a tuple of integers, not {axes!r}")
            object.__setattr__(self, name, tuple(axes))

    def static_axes(self, ndim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The axes with a fixed extent and those with a fixed stride, counted from zero."""
        for axis in self.static_shape_dims + self.static_stride_dims:
            if not -ndim <= axis < ndim:
                raise TypeError(f"its annotation names axis {axis}, but it has rank {ndim}")
        return (
            tuple(sorted({axis % ndim for axis in self.static_shape_dims})),
            tuple(sorted({axis % ndim for axis in self.static_stride_dims})),
        )


@dataclass(frozen=True, kw_only=True)
class ListAnnotation:
    """In `typing.Annotated`, applies an `ArrayAnnotation` to each array of a list.

    Args:
        element: An `ArrayAnnotation`, or a type that carries one, such as `IndexedWithInt64`.

    Example:
        ```python
        from typing import Annotated

        @ct.kernel
        def check(arrays: Annotated[list, ct.ListAnnotation(element=ct.IndexedWithInt64)]):
            print(arrays[1].shape[0].dtype)  # int64

        ct.launch(None, (1,), check, ([np.zeros(2), np.zeros(3)],))
        ```
    """

    element: Any

    def __post_init__(self) -> None:
        element = self.element
        if not isinstance(element, ArrayAnnotation):
            element = parse_annotation(element).array
        if element is None:
            raise TypeError(f"element must carry an ArrayAnnotation, but is {self.element!r}")
        object.__setattr__(self, "element", element)


T = TypeVar("T")
Constant = Annotated[T, ConstantAnnotation()]
"""Annotates a parameter whose value is compiled in, as in `TILE: ct.Constant[int]`.

Shapes, axes and options must be constants. The kernel is compiled once for each value, and `True`,
`1` and `1.0` differ. It may be a number, a string, an enum member, a dtype, a function, or a tuple
or frozen dataclass of those. The type in brackets is not enforced.
"""
ScalarInt64 = Annotated[T, ScalarAnnotation(int64)]
"""Annotates an integer parameter that is int64 in the kernel, not int32."""
IndexedWithInt64 = Annotated[T, ArrayAnnotation(index_dtype=int64)]
"""Annotates an array whose extents and strides are int64, as they must be from 2³¹ up."""


@dataclass(frozen=True)
class Annotation:
    """The parsed annotation of a parameter. The default one asks for nothing."""

    constant: bool = False
    scalar: DType | None = None  # Of an integer argument.
    array: ArrayAnnotation | None = None
    element: ArrayAnnotation | None = None  # Of the arrays in a list.
    items: tuple[Annotation, ...] | None = None  # From `tuple[A, B]`; the lengths must agree.
    each: Annotation | None = None  # From `tuple[A, ...]`.

    def members(self, count: int) -> tuple[Annotation, ...]:
        """The annotations of the members of a tuple argument."""
        if self.items is None:
            return (self.each or self,) * count
        if len(self.items) != count:
            raise TypeError(f"it is annotated with {len(self.items)} members, but has {count}")
        return self.items

    def fields(self, cls: type) -> tuple[Annotation, ...]:
        """The annotations of the fields of a dataclass argument, in `dataclasses.fields` order."""
        if self.constant:
            return (self,) * len(fields(cls))
        hints = {}
        for base in reversed(cls.__mro__):
            scope = getattr(getattr(base, "__init__", None), "__globals__", {})
            for name, hint in inspect.get_annotations(base).items():
                hints[name] = parse_annotation(hint, scope)
        return tuple(hints.get(field.name, Annotation()) for field in fields(cls))


def parse_annotation(hint: Any, scope: dict[str, Any] | None = None) -> Annotation:
    """Read a type hint. Strings are evaluated in `scope`; hints of other kinds are ignored."""
    hint, _ = without_none(hint, scope)
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple and args[1:] == (...,):
        return Annotation(each=parse_annotation(args[0], scope))
    if origin is tuple and args:
        return Annotation(items=tuple(parse_annotation(arg, scope) for arg in args))
    if origin is not Annotated:
        return Annotation()
    marks: dict[type, Any] = {type(mark): mark for mark in args[1:]}
    scalar, array, many = map(marks.get, (ScalarAnnotation, ArrayAnnotation, ListAnnotation))
    if ConstantAnnotation in marks:
        if scalar or array or many:
            raise TypeError(f"Constant cannot be combined with {scalar or array or many}")
        return Annotation(constant=True)
    if not (scalar or array or many):
        return parse_annotation(args[0], scope)
    return Annotation(False, scalar and scalar.dtype, array, many and many.element)


def without_none(hint: Any, scope: dict[str, Any] | None = None) -> tuple[Any, bool]:
    """`X` from `X | None` or `Optional[X]`, and whether the hint allows None."""
    if isinstance(hint, typing.ForwardRef):
        hint = hint.__forward_arg__
    if isinstance(hint, str):
        return without_none(_evaluate(hint, scope or {}), scope)
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return hint, NoneType in typing.get_args(args[0])
    if origin not in (typing.Union, UnionType) or NoneType not in args:
        return hint, False
    first, *more = (arg for arg in args if arg is not NoneType)
    return hint if more else without_none(first, scope)[0], True


def _evaluate(hint: str, scope: dict[str, Any]) -> Any:
    try:
        return eval(hint, dict(scope))
    except Exception as error:
        raise TypeError(f"cannot resolve the annotation {hint!r}: {error}") from None


@dataclass(frozen=True)
class ScalarSpec:
    dtype: DType


@dataclass(frozen=True)
class ArraySpec:
    """`facts` has a value for each static axis. The language sees no other fact."""

    type: ArrayType
    facts: ArrayFacts
    static_shape_dims: tuple[int, ...] = ()  # As `ArrayAnnotation.static_axes` gives them.
    static_stride_dims: tuple[int, ...] = ()


@dataclass(frozen=True)
class ListSpec:
    """The element's facts hold for every array of the list."""

    element: ArraySpec


def constant_key(value: Any) -> Any:
    """A key that tells apart what `==` does not: True, 1 and 1.0, or the signs of zero and NaN."""
    if isinstance(value, float):
        return type(value), struct.pack("d", value)
    if isinstance(value, tuple):
        return type(value), *map(constant_key, value)
    if is_dataclass(value) and not isinstance(value, type | DType):
        return type(value), *(constant_key(getattr(value, f.name)) for f in fields(value))
    return type(value), value


class HoldsConstant:
    """Two of one class are equal if their values have the same `constant_key`."""

    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        return bool(constant_key(self.value) == constant_key(other.value))

    def __hash__(self) -> int:
        return hash(constant_key(self.value))


@dataclass(frozen=True, eq=False)
class ConstantSpec(HoldsConstant):
    value: Any


@dataclass(frozen=True)
class TupleSpec:
    items: tuple[Spec, ...]


@dataclass(frozen=True)
class DataclassSpec:
    cls: type
    items: tuple[Spec, ...]  # In the order of `dataclasses.fields`.


Spec = ScalarSpec | ArraySpec | ListSpec | ConstantSpec | TupleSpec | DataclassSpec
Leaf = ScalarSpec | ArraySpec | ListSpec


def leaves(name: str, spec: Spec) -> Iterator[tuple[str, Leaf]]:
    """The IR parameters that an argument becomes, with names like `x`, `pair[0]` or `cfg.n`."""
    if isinstance(spec, TupleSpec):
        for i, item in enumerate(spec.items):
            yield from leaves(f"{name}[{i}]", item)
    elif isinstance(spec, DataclassSpec):
        for field, item in zip(fields(spec.cls), spec.items, strict=True):
            yield from leaves(f"{name}.{field.name}", item)
    elif not isinstance(spec, ConstantSpec):
        yield name, spec
