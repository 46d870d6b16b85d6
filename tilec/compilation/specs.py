"""Converts between constraints, which users write, and specs, which the front end compiles."""

import math

from tilec.compilation.constraints import (
    ArrayConstraint,
    ConstantConstraint,
    DataclassConstraint,
    ListConstraint,
    ParameterConstraint,
    ScalarConstraint,
    TupleConstraint,
)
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
from tilec.ir.types import ArrayFacts, ArrayType


def to_constraint(spec: Spec) -> ParameterConstraint:
    match spec:
        case ScalarSpec(dtype):
            return ScalarConstraint(dtype)
        case ConstantSpec(value):
            return ConstantConstraint(value)
        case ArraySpec():
            return _array_constraint(spec)
        case ListSpec(element):
            return ListConstraint(
                _array_constraint(element), alias_groups=(), elements_may_alias=True
            )
        case TupleSpec(items):
            return TupleConstraint([to_constraint(item) for item in items])
        case DataclassSpec(cls, items):
            return DataclassConstraint(cls, [to_constraint(item) for item in items])


def _array_constraint(spec: ArraySpec) -> ArrayConstraint:
    facts = spec.facts
    return ArrayConstraint(
        spec.type.dtype,
        spec.type.ndim,
        index_dtype=spec.type.index_dtype,
        stride_lower_bound_incl=0,
        alias_groups=[f"group{number}" for number in facts.alias_groups],
        may_alias_internally=facts.self_overlap,
        stride_constant=facts.strides,
        # An extent that merely happens to be 1 is not promised.
        shape_constant=[
            n if i in spec.static_shape_dims else None for i, n in enumerate(facts.extents)
        ],
        stride_divisible_by=facts.stride_divisors,
        shape_divisible_by=facts.extent_divisors,
        base_addr_divisible_by=facts.alignment,
    )


def to_spec(constraint: ParameterConstraint, note: Annotation, groups: dict[str, int]) -> Spec:
    """Raises TypeError or ValueError if the constraint contradicts the annotation `note`."""
    match constraint:
        case TupleConstraint(items):
            pairs = zip(items, note.members(len(items)), strict=True)
            return TupleSpec(tuple(to_spec(item, own, groups) for item, own in pairs))
        case DataclassConstraint(cls, fields):
            pairs = zip(fields, note.fields(cls), strict=True)
            return DataclassSpec(cls, tuple(to_spec(item, own, groups) for item, own in pairs))
        case ConstantConstraint(value):
            return ConstantSpec(value)
        case _ if note.constant:
            raise TypeError(f"it is marked Constant, but has a {type(constraint).__name__}")
        case ScalarConstraint(dtype):
            if note.scalar and dtype.is_integer and dtype is not note.scalar:
                raise TypeError(f"it is annotated as {note.scalar}, but constrained to {dtype}")
            return ScalarSpec(dtype)
        case ListConstraint(element, _, overlap):
            return ListSpec(_array_spec(element, note.element, groups, overlap))
        case ArrayConstraint():
            return _array_spec(constraint, note.array, groups, False)


def _array_spec(
    array: ArrayConstraint, note: ArrayAnnotation | None, groups: dict[str, int], overlap: bool
) -> ArraySpec:
    if array.index_dtype is dtypes.uint32:
        raise ValueError("its index_dtype must be int32 or int64")
    if note and note.index_dtype is dtypes.int64 and array.index_dtype is not dtypes.int64:
        raise TypeError("it is annotated with int64 indices, but constrained to int32")
    for fixed, bound in zip(array.stride_constant, array.stride_lower_bound_incl, strict=True):
        least = bound if fixed is None else fixed
        if least is None or least < 0:
            raise ValueError("its strides may be negative; set stride_lower_bound_incl=0")
    shape_axes, stride_axes = (note or ArrayAnnotation()).static_axes(array.ndim)
    for field, axes in (("shape_constant", shape_axes), ("stride_constant", stride_axes)):
        for axis in axes:
            if getattr(array, field)[axis] is None:
                raise TypeError(f"its annotation makes axis {axis} static, so {field} must fix it")
    facts = ArrayFacts(
        extents=array.shape_constant,
        extent_divisors=array.shape_divisible_by,
        strides=array.stride_constant,
        stride_divisors=array.stride_divisible_by,
        alignment=max(math.gcd(array.base_addr_divisible_by, 256), array.dtype.itemsize),
        alias_groups=tuple(groups[name] for name in array.alias_groups),
        self_overlap=array.may_alias_internally or overlap,
    )
    static_extents = tuple(i for i, n in enumerate(array.shape_constant) if n is not None)
    type = ArrayType(array.dtype, array.ndim, array.index_dtype)
    return ArraySpec(type, facts, static_extents, stride_axes)
