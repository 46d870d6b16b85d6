"""Writes the tables by which `native.repeat` does again what the checked path has done once.

`launch(None, (n,), kernel, (x, 1.5, 128))`, with a tensor and a last parameter that is Constant,
has these steps. Their offsets come from the program's parameters.

    CONSTANT  None, converted to torch's current stream
    MEMBERS   a tuple of 1:   INTEGER  from 1 to 2**31 - 1
    MEMBERS   a tuple of 3:   TENSOR,  FLOAT,  CONSTANT
    CONSTANT  whether the kernel may start early

New addresses and scalars need no new launcher. A new shape does only if its facts are new, and a
new grid only if its `GridSize` is.
"""

import functools
import operator
import struct
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from tilec.frontend.signature import (
    ArraySpec,
    ConstantSpec,
    DataclassSpec,
    ScalarSpec,
    Spec,
    TupleSpec,
    constant_key,
)
from tilec.ir.dtypes import DType
from tilec.runtime import arrays, dlpack, jit, parameters
from tilec.runtime.arguments import AnyKernel, Call, members
from tilec.runtime.arrays import View
from tilec.runtime.cuda import driver, exports, native, streams
from tilec.runtime.cuda.launcher import Launcher, compiled, numbers
from tilec.runtime.cuda.native import CONSTANT, GRID_BYTES, INTEGER, MEMBERS, Step
from tilec.runtime.facts import VECTOR_BYTES, facts_of
from tilec.runtime.variants import Variant, revision_of

# Past these go a kernel's oldest form; a form's launchers, or all sequences; and all geometries.
MAX_FORMS, MAX_LAUNCHERS, MAX_GEOMETRIES = 32, 4096, 2**15

_FLOATS = {"f16": struct.Struct("<e6x"), "f32": struct.Struct("<f4x"), "f64": struct.Struct("<d")}
_HANDLE_IN_TORCH = operator.attrgetter("cuda_stream")
_warm_kernels: weakref.WeakSet[AnyKernel] = weakref.WeakSet()
_geometries: dict[bytes, bytes] = {}  # By description. All kernels share them.
_facts: dict[Hashable, int] = {}
_array_types: set[type] = set()  # Descriptions hold their addresses, so they must stay.
sequences: dict[Hashable, Any] = {}  # Bound sequences of launches, by all that they depend on.


class _Unsupported(Exception):
    """These arguments always take the checked path."""


class _Form:
    """The launchers that one table of steps leads to."""

    def __init__(
        self,
        steps: Sequence[Step],
        argument_types: Sequence[type],
        revision: Callable[[], int] | None,
        grid_limits: tuple[int, ...],
    ) -> None:
        # By key. None is ever replaced, as `native.recall` may have its address.
        self.launchers = launchers = dict[bytes, jit.Block]()
        writes_tensors = any(step.kind == native.TENSOR and step.is_written for step in steps)
        form = native.Form(
            steps=steps,
            argument_count=len(argument_types),
            argument_types=argument_types,
            number=next(numbers),
            constants={},
            find_table=lambda key, _: key + launchers[key] if key in launchers else None,
            find_geometry=_geometry,
            revision=revision,
            limit_count=len(grid_limits),
            grid_limits=grid_limits,
            mark_written=arrays.version_raiser() if writes_tensors else None,
            has_several_gpus=len(driver.gpus()) > 1,
        )
        self.table = jit.Block(form)

    def learn(self, launcher: Launcher, key: bytes, block: bytes) -> None:
        """Only if both paths read the same, which a subclass of an array may prevent."""
        params = [p for p in launcher.program.params if p.source is not None]
        params = [p for p in params if p.kind != "tensor map"]
        ours, theirs = (parameters.split(params, x[GRID_BYTES:]) for x in (block, launcher.block))
        if ours == theirs:
            self.launchers.setdefault(key, jit.Block([launcher.table]))


def _geometry(description: bytes, array: Any) -> bytes:
    if (entry := _geometries.get(description)) is None:
        view = (arrays.view_of if arrays.is_torch(array) else arrays.from_cuda_interface)(array, "")
        sizes = view.shape + view.strides
        fits_int32 = max(sizes, default=0) < 2**31
        facts = view.dtype, not view.span, fits_int32, replace(facts_of([view]), alignment=0)
        serial = next(numbers)
        geometry = native.Geometry(
            _facts.setdefault(facts, serial), serial, view.span, len(view.shape)
        )
        if len(_geometries) >= MAX_GEOMETRIES:
            _geometries.clear()
        entry = _geometries[description] = description + jit.pack([*geometry, *sizes])
    return entry


class _Writer:
    """Lists the steps for one launch, which has passed every check."""

    def __init__(self, variant: Variant, call: Call, launcher: Launcher) -> None:
        self.steps: list[Step] = []
        self.leaves, self.written = enumerate(call.leaves), variant.written
        self.offsets: list[list[int]] = [[] for _ in call.leaves]
        for param in launcher.program.params:
            if param.source is not None and param.kind != "tensor map":
                self.offsets[param.source].append(GRID_BYTES + param.offset)

    def stream(self, stream: Any, views: Sequence[View]) -> None:
        convert: Callable[[Any], int] | None = None if type(stream) is int else streams.handle_of
        if stream is None and (tensors := [view for view in views if view.tensor is not None]):
            convert = _torch_stream(tensors[0].ordinal)
        elif stream is not None and streams.is_torch_stream(stream):
            convert = _HANDLE_IN_TORCH
        self.steps.append(Step(CONSTANT, type(stream), convert))

    def grid(self, grid: Any) -> None:
        if type(grid) is not list and not isinstance(grid, tuple):
            raise _Unsupported
        self._members(grid, len(grid))
        for axis, (extent, limit) in enumerate(zip(grid, parameters.GRID_LIMITS, strict=False)):
            self.steps.append(Step(INTEGER, type(extent), None, 1, (axis * jit.WORD,), 1, limit))

    def arguments(
        self, args: Sequence[Any], defaults: tuple[Any, ...], specs: Sequence[Spec]
    ) -> None:
        """`defaults` is the kernel's own tuple, which outlives its steps."""
        self._members(args, len(args))
        first = len(defaults) - (len(specs) - len(args))
        if defaults[first:]:
            self.steps[-1] = self.steps[-1]._replace(defaults=id(defaults), first_default=first)
        for value, spec in zip((*args, *defaults[first:]), specs, strict=True):
            self.argument(value, spec)

    def argument(self, value: Any, spec: Spec) -> None:
        if isinstance(spec, TupleSpec | DataclassSpec):
            self._members(value, len(spec.items))
            for (_, member), item in zip(members(value), spec.items, strict=True):
                self.argument(member, item)
        elif isinstance(spec, ConstantSpec):
            self.constant(value)
        else:
            source, leaf = next(self.leaves)
            if isinstance(spec, ScalarSpec):
                step = _scalar(value, spec.dtype)
            elif isinstance(spec, ArraySpec) and isinstance(leaf, View):
                step = _array(value, spec, leaf)._replace(is_written=source in self.written)
            else:
                raise _Unsupported
            offsets = tuple(self.offsets[source])
            self.steps.append(step._replace(length=len(offsets), offsets=offsets))

    def constant(self, value: Any) -> None:
        convert = _exactly if isinstance(value, float | np.generic) else None
        self.steps.append(Step(CONSTANT, type(value), convert))

    def _members(self, value: Any, count: int) -> None:
        kind: Any = type(value)
        convert = tuple if issubclass(kind, tuple | list) else _fields_of(kind)
        self.steps.append(Step(MEMBERS, kind, None if kind is tuple else convert, count))


def _scalar(value: Any, dtype: DType) -> Step:
    if dtype.short in _FLOATS and not isinstance(value, np.longdouble):  # It may round to 0 or inf.
        mask = 2 ** (dtype.bitwidth - 1) - 1
        return Step(native.FLOAT, type(value), _FLOATS[dtype.short].pack, bits=mask)
    if dtype.is_float:
        raise _Unsupported
    if not dtype.is_integer:
        return Step(INTEGER, type(value), bool, most=1)
    return Step(INTEGER, type(value), least=dtype.limits[0], most=min(dtype.limits[1], 2**63 - 1))


def _array(value: Any, spec: ArraySpec, view: View) -> Step:
    # Static axes, and an IR kernel's own facts, hold only for these very extents and strides.
    is_exact = replace(spec.facts, alias_groups=()) != facts_of([view])
    mask = max(VECTOR_BYTES, spec.facts.alignment) - 1
    _array_types.add(type(value))
    step = Step(native.INTERFACE, type(value), bits=mask, is_exact=is_exact)
    if view.tensor is None:
        return step._replace(export=None if view.exporter is None else exports.export)
    if not (describe := dlpack.describer(type(value))):
        raise _Unsupported
    return step._replace(kind=native.TENSOR, describe=describe, is_negated=type(value).is_neg)


@functools.cache
def _torch_stream(ordinal: int) -> Callable[[None], int]:
    return lambda _: streams.torch_stream(ordinal)


@functools.cache
def _fields_of(record: type) -> Callable[[Any], tuple[Any, ...]]:
    names = [field.name for field in fields(record)]
    return lambda value: tuple([getattr(value, name) for name in names])


def _exactly(value: Any) -> Any:
    """NumPy's scalars are read as Python's, whose zeros the key must tell apart."""
    return constant_key(value.item() if isinstance(value, np.generic) else value)


def remember(
    kernel: AnyKernel, variant: Variant, call: Call, launcher: Launcher, given: tuple[Any, ...]
) -> None:
    """Let later launches reuse `launcher`. `given` is the stream, grid, args and early start."""
    stream, grid, args, dependent_launch = given
    writer = _Writer(variant, call, launcher)
    try:
        writer.stream(stream, call.views)
        writer.grid(grid)
        writer.arguments(args, getattr(kernel, "defaults", ()), call.specs)
        writer.constant(dependent_launch)
    except _Unsupported:
        return
    # With no array to name it, the GPU is that of the thread's context.
    is_gpu_named = len(driver.gpus()) == 1 or any(view.address for view in call.views)
    if len(writer.steps) > native.MAX_STEPS or not is_gpu_named:
        return
    watch = getattr(kernel, "watch", None)
    revision = watch.revision if watch else None
    identity = tuple(writer.steps), tuple(map(type, args)), revision, launcher.grid_limits
    forms = dict(kernel.derived.forms)  # Replaced and never changed, as threads may race here.
    form = forms.pop(identity, None)
    if form is None or len(form.launchers) >= MAX_LAUNCHERS:
        form = _Form(*identity)

    def learn(key: bytes, block: bytes) -> None:
        if variant.revision == revision_of(kernel):  # Another thread may have changed a global.
            form.learn(launcher, key, block)

    compiled()("repeat", (form.table,))(*given, learn)
    newest_first = [(identity, form), *forms.items()][:MAX_FORMS]
    kernel.derived.forms = dict(newest_first)
    kernel.derived.repeat = compiled()("repeat", tuple(x.table for _, x in newest_first))
    _warm_kernels.add(kernel)


def keep(key: Hashable, sequence: Any) -> None:
    if len(sequences) >= MAX_LAUNCHERS:
        sequences.clear()
    sequences[key] = sequence


def forget() -> None:
    """Drop every launcher, so that the next launch of each kernel takes the checked path."""
    sequences.clear()
    for kernel in list(_warm_kernels):
        kernel.derived.forms, kernel.derived.repeat = {}, None
