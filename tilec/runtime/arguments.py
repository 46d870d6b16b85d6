"""Checks a launch's arguments against the kernel, and splits them in two.

The specs select a compiled variant, and the leaves are the run-time values that it receives:

    (x, (3, y), 128)  ->  specs:  array, tuple of int32 and array, the constant 128
                          leaves: x, 3, y
"""

import abc
import enum
import math
import numbers
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from types import FunctionType, NoneType
from typing import Any

import numpy as np

from tilec.frontend.kernel import Parameter
from tilec.frontend.kernel import kernel as SourceKernel
from tilec.frontend.signature import (
    Annotation,
    ArrayAnnotation,
    ArraySpec,
    ConstantSpec,
    DataclassSpec,
    ListSpec,
    ScalarSpec,
    Spec,
    TupleSpec,
)
from tilec.ir import dtypes
from tilec.ir.core import Kernel, Param
from tilec.ir.dtypes import DType
from tilec.ir.types import ArrayFacts, ArrayType, ListType, TileType, Type
from tilec.runtime import facts
from tilec.runtime.arrays import LEGACY_STREAM, View, is_array, view_of
from tilec.runtime.errors import TileArgumentError, bad_argument, brief
from tilec.runtime.parameters import Leaf, views_in

AnyKernel = SourceKernel | Kernel

MAX_NESTING = 64
MAX_MEMBERS = 2**16  # Of all the tuples and dataclasses in one launch.
_CONSTANT_ONLY = (NoneType, str, enum.Enum, DType, np.dtype, type, FunctionType)


@dataclass(frozen=True)
class Call:
    specs: tuple[Spec, ...]  # One for each parameter, though its argument was left out.
    leaves: list[Leaf]  # One for each parameter of the IR kernel.

    @property
    def views(self) -> list[View]:
        return [view for leaf in self.leaves for view in views_in(leaf)]


class Dispatcher(abc.ABC):
    """Stands for one of several IR kernels, depending on the arguments."""

    @abc.abstractmethod
    def select(self, args: Sequence[Any]) -> tuple[Kernel, Sequence[Any]]:
        """The kernel for `args`, and the arguments that it takes."""


class Tunable(abc.ABC):
    """Stands for one of several launches of a kernel, whose grid may depend on the choice."""

    @abc.abstractmethod
    def configure(self, stream: Any, grid: Any, args: Any) -> tuple[Any, SourceKernel, Any]:
        """The grid, the kernel and the arguments of the best launch. It may time several."""

    @abc.abstractmethod
    def configure_by_model(self, grid: Any, args: Any) -> tuple[Any, SourceKernel, Any]:
        """The same, for arrays that need have no memory. Nothing runs."""


def check_tuple(args: Any) -> None:
    if not isinstance(args, tuple | list):
        hint = "write (x,) for a single argument"
        raise TileArgumentError(f"the arguments must be a tuple, not {_kind(args)}", hint=hint)


def refuse_tuned(kernel: Any) -> None:
    if isinstance(kernel, Tunable):
        hint = "pass its .kernel, with the values of one configuration"
        raise TileArgumentError(f"{kernel!r} has several configurations", hint=hint)


def resolve(kernel: AnyKernel | Dispatcher, args: Any) -> tuple[AnyKernel, Any]:
    check_tuple(args)
    return kernel.select(args) if isinstance(kernel, Dispatcher) else (kernel, args)


def read_arguments(kernel: AnyKernel, args: Any, stream: int = LEGACY_STREAM) -> Call:
    if not isinstance(kernel, AnyKernel):
        refuse_tuned(kernel)
        hint = "decorate the function with @tilec.kernel" if callable(kernel) else None
        raise TileArgumentError(f"{brief(kernel)} is not a kernel", hint=hint)
    reader = _Reader(stream)
    if isinstance(kernel, Kernel):
        args = with_defaults(kernel.name, [param.name for param in kernel.params], (), args)
        specs = list(map(reader.typed, args, kernel.params, (x.type for x in kernel.body.args)))
        for i, param in enumerate(kernel.params if kernel.most_facts else ()):
            if isinstance(spec := specs[i], ArraySpec) and param.name in kernel.most_facts:
                specs[i] = replace(
                    spec, facts=facts.common(spec.facts, kernel.most_facts[param.name])
                )
    else:
        names = [p.name for p in kernel.parameters]
        args = with_defaults(kernel.__name__, names, kernel.defaults, args)
        pairs = zip(args, kernel.parameters, strict=True)
        specs = [reader.annotated(value, p.name, p.annotation) for value, p in pairs]
    groups = iter(facts.alias_groups(list(map(views_in, reader.leaves))))
    return Call(tuple(_with_groups(spec, groups) for spec in specs), reader.leaves)


def default_spec(parameter: Parameter) -> Spec:
    return _Reader(LEGACY_STREAM).annotated(parameter.default, parameter.name, parameter.annotation)


def with_defaults(
    kernel: str, names: Sequence[str], defaults: Sequence[Any], args: Sequence[Any]
) -> tuple[Any, ...]:
    """An argument for each of `names`, the last of which have `defaults`."""
    most, least = len(names), len(names) - len(defaults)
    if not least <= len(args) <= most:
        count = f"{least} to {most}" if defaults else str(most)
        takes = f"{count} argument{'s' * (count != '1')} ({', '.join(names)})"
        raise TileArgumentError(f"kernel {kernel} takes {takes}, but the launch passes {len(args)}")
    return *args, *defaults[len(args) - least :]


def _kind(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _with_groups(spec: Spec, groups: Iterator[tuple[int, ...]]) -> Spec:
    """Hand each leaf of `spec` its alias groups, which are known only once all are read."""
    if isinstance(spec, TupleSpec | DataclassSpec):
        return replace(spec, items=tuple(_with_groups(item, groups) for item in spec.items))
    if isinstance(spec, ListSpec):
        element = _with_groups(spec.element, groups)
        assert isinstance(element, ArraySpec)
        return ListSpec(element)
    if isinstance(spec, ConstantSpec) or not (own := next(groups)):
        return spec
    assert isinstance(spec, ArraySpec)
    return replace(spec, facts=replace(spec.facts, alias_groups=own))


class _Reader:
    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.leaves: list[Leaf] = []
        self.member_count = 0

    def annotated(self, value: Any, name: str, note: Annotation, depth: int = 0) -> Spec:
        """Read an argument of a decorated function, whose type follows from the value."""
        if isinstance(value, tuple) or is_record(value):
            return self._aggregate(value, name, note, depth)
        if note.constant or value is None:
            return ConstantSpec(_constant(value, name))
        if isinstance(value, list):
            _check_annotation(name, note, "a list", note.element)
            return ListSpec(_array_spec(self._list(value, name), note.element))
        if not isinstance(value, np.generic | type) and is_array(value):
            _check_annotation(name, note, "an array", note.array)
            return _array_spec([self._array(value, name)], note.array)
        dtype = _scalar_dtype(value, name, note)
        self.leaves.append(_scalar(value, name, dtype))
        return ScalarSpec(dtype)

    def _aggregate(self, value: Any, name: str, note: Annotation, depth: int) -> Spec:
        if depth == MAX_NESTING:
            raise bad_argument(name, f"is nested more than {MAX_NESTING} deep")
        is_tuple = isinstance(value, tuple)
        if not is_tuple and not value.__dataclass_params__.frozen:
            raise bad_argument(name, "is a mutable dataclass", "use @dataclass(frozen=True)")
        self.member_count += len(value if is_tuple else fields(value))
        if self.member_count > MAX_MEMBERS:
            problem = f"takes the launch past {MAX_MEMBERS} members of tuples and dataclasses"
            raise bad_argument(name, problem, "pass the values in an array")
        try:
            notes = note.members(len(value)) if is_tuple else note.fields(type(value))
            parts = members(value)
        except (AttributeError, TypeError) as error:
            raise bad_argument(name, f"does not fit: {error}") from None
        items = tuple(
            self.annotated(member, name + path, member_note, depth + 1)
            for (path, member), member_note in zip(parts, notes, strict=True)
        )
        return TupleSpec(items) if is_tuple else DataclassSpec(type(value), items)

    def typed(self, value: Any, param: Param, type: Type) -> Spec:
        """Read an argument of an IR kernel, whose type is settled."""
        name = param.name
        if isinstance(type, TileType):
            self.leaves.append(_scalar(value, name, type.dtype))
            return ScalarSpec(type.dtype)
        if isinstance(type, ListType):
            if not isinstance(value, list):
                raise bad_argument(name, f"must be a list of arrays, not {_kind(value)}")
            return ListSpec(_typed_array_spec(self._list(value, name), type.element, param.facts))
        return _typed_array_spec([self._array(value, name)], type, param.facts)

    def _view(self, value: Any, name: str) -> View:
        if not is_array(value):
            raise bad_argument(name, f"must be an array, not {_kind(value)}")
        return view_of(value, name, self.stream)

    def _array(self, value: Any, name: str) -> View:
        self.leaves.append(view := self._view(value, name))
        return view

    def _list(self, values: list[Any], name: str) -> list[View]:
        if not values:
            raise bad_argument(name, "is an empty list, so its arrays have no type")
        views = [self._view(value, f"{name}[{i}]") for i, value in enumerate(values)]
        for view in views:
            _check_type(view, views[0].dtype, len(views[0].shape), f"like {name}[0]")
        self.leaves.append(views)
        return views


def is_record(value: object) -> bool:
    return is_dataclass(value) and not isinstance(value, type | DType) and not is_array(value)


def members(value: Any) -> list[tuple[str, Any]]:
    """The parts of a tuple or dataclass, each with the Python that selects it."""
    if isinstance(value, tuple):
        return [(f"[{i}]", item) for i, item in enumerate(value)]
    return [(f".{field.name}", getattr(value, field.name)) for field in fields(value)]


def _check_annotation(name: str, note: Annotation, kind: str, fitting: object) -> None:
    """An annotation that asks only for other kinds of value is a mistake, not a no-op."""
    if not fitting and note != Annotation():
        raise bad_argument(name, f"is {kind}, which its annotation does not allow")


def _constant(value: Any, name: str) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if not (isinstance(value, (int, float, *_CONSTANT_ONLY)) and isinstance(value, Hashable)):
        problem = f"is marked Constant, so it cannot be {_kind(value)}"
        raise bad_argument(name, problem, "pass a number, string, None, enum member or dtype")
    return value


def _scalar_dtype(value: Any, name: str, note: Annotation) -> DType:
    if isinstance(value, _CONSTANT_ONLY):
        problem = f"is {_kind(value)}, which exists only at compile time"
        raise bad_argument(name, problem, "annotate the parameter with tilec.Constant")
    if not (_is_real(value) or isinstance(value, np.bool_)):
        hint = "pass an array, a number, a list of arrays, a tuple or a frozen dataclass"
        raise bad_argument(name, f"is {_kind(value)}, which a kernel cannot take", hint)
    _check_annotation(name, note, "a number", note.scalar)
    if isinstance(value, bool | np.bool_):
        return dtypes.bool_
    return (note.scalar or dtypes.int32) if isinstance(value, numbers.Integral) else dtypes.float32


def _is_real(value: object) -> bool:
    """`numbers.Real` lacks the floats of ml_dtypes, and includes NumPy's durations."""
    dtype = dtypes.FROM_NUMPY.get(value.dtype) if isinstance(value, np.generic) else None
    if dtype is not None and dtype.is_float:
        return True
    return isinstance(value, numbers.Real) and not isinstance(value, np.timedelta64)


def _scalar(value: Any, name: str, dtype: DType) -> np.generic:
    if dtype is dtypes.bool_:
        fits = isinstance(value, bool | np.bool_)
    else:
        fits = _is_real(value) and (dtype.is_float or isinstance(value, numbers.Integral))
    if not fits:
        raise bad_argument(name, f"must be a scalar of type {dtype}, not {_kind(value)}")
    if dtype.is_integer and not dtype.limits[0] <= int(value) <= dtype.limits[1]:
        hint = "annotate the parameter with tilec.ScalarInt64" if dtype is dtypes.int32 else None
        raise bad_argument(name, f"is {brief(int(value))}, which does not fit in {dtype}", hint)
    try:
        number = float(value) if dtype.is_float else int(value)
    except OverflowError:
        raise bad_argument(name, f"is too large to convert to {dtype}") from None
    with np.errstate(all="ignore"):
        scalar: np.generic = dtype.numpy.type(number)
    if dtype.is_float and _is_lost(value, float(scalar.item())):
        hint = "pass it in a float64 array, or annotate the parameter with tilec.Constant"
        problem = f"is {brief(value)}, which does not fit in {dtype}: it would become {scalar}"
        raise bad_argument(name, problem, hint)
    return scalar


def _is_lost(value: Any, rounded: float) -> bool:
    """Whether rounding took a number out of range, or took all of it."""
    return (rounded == 0 or not math.isfinite(rounded)) and value == value and value != rounded


def _check_type(view: View, dtype: DType, ndim: int, reason: str) -> None:
    if (view.dtype.numpy, len(view.shape)) != (dtype.numpy, ndim):
        has = f"has dtype {view.dtype} and rank {len(view.shape)}"
        raise bad_argument(view.name, f"{has}, but needs {dtype} and rank {ndim} {reason}")


def _check_index_range(views: Sequence[View], index_dtype: DType) -> None:
    for view in views:
        if (largest := max(view.shape + view.strides, default=0)) > index_dtype.limits[1]:
            problem = f"has an extent or stride of {largest}, which does not fit in {index_dtype}"
            raise bad_argument(view.name, problem, "annotate it with tilec.IndexedWithInt64")


def _array_spec(views: Sequence[View], note: ArrayAnnotation | None) -> ArraySpec:
    first, index_dtype = views[0], note.index_dtype if note else dtypes.int32
    _check_index_range(views, index_dtype)
    type, known = ArrayType(first.dtype, len(first.shape), index_dtype), facts.facts_of(views)
    if note is None:
        return ArraySpec(type, known)
    try:
        shape_axes, stride_axes = note.static_axes(type.ndim)
    except TypeError as error:
        raise bad_argument(first.name, f"does not fit: {error}") from None
    fixed = replace(
        ArrayFacts.unknown(type),
        extents=tuple(n if i in shape_axes else None for i, n in enumerate(first.shape)),
        strides=tuple(n if i in stride_axes else None for i, n in enumerate(first.strides)),
    )
    return ArraySpec(type, _with_promises(known, fixed, views), shape_axes, stride_axes)


def _typed_array_spec(
    views: Sequence[View], type: ArrayType, promised: ArrayFacts | None
) -> ArraySpec:
    _check_type(views[0], type.dtype, type.ndim, "for this kernel")
    _check_index_range(views, type.index_dtype)
    known = facts.facts_of(views)
    return ArraySpec(type, _with_promises(known, promised, views) if promised else known)


def _with_promises(known: ArrayFacts, promised: ArrayFacts, views: Sequence[View]) -> ArrayFacts:
    """Check `promised` against the arrays, and add it to what is `known` of them."""
    for view in views:
        if expected := facts.broken_promise(promised, view):
            raise bad_argument(view.name, f"must have {expected}")

    def values(new: tuple[int | None, ...], old: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return tuple(b if a is None else a for a, b in zip(new, old, strict=True))

    return replace(
        known,
        extents=values(promised.extents, known.extents),
        strides=values(promised.strides, known.strides),
        extent_divisors=tuple(map(math.lcm, promised.extent_divisors, known.extent_divisors)),
        stride_divisors=tuple(map(math.lcm, promised.stride_divisors, known.stride_divisors)),
        alignment=max(promised.alignment, known.alignment),
    )
