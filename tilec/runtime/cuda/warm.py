"""Repeats a launch at the least cost, through Python that is written for its argument types.

The generated code decides nothing. It gathers into a key everything on which the checked path's
outcome depends, finds the plan that was made under that key, and fills in addresses and scalars.
On any doubt it returns False, and the checked path runs. For `(array, 1.5, Constant 128)`:

    def repeat(stream, grid, args, overlap):
        try:
            a0, a1, a2, = args
            d0 = a0.__cuda_array_interface__
            p0, readonly0 = d0["data"]
            plan = plans[stream, grid, ..., d0["shape"], d0["typestr"], p0 & 15, a2]
            slot = ...
            pack(slot.memory, 0, p0, a1)
        except Exception:
            return False
        plan.start(slot)
        ...
"""

import struct
import weakref
from collections.abc import Callable, Sequence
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
from tilec.runtime import devices
from tilec.runtime.arguments import AnyKernel, Call, members
from tilec.runtime.arrays import LEGACY_STREAM, cuda_interface, is_torch, view_of
from tilec.runtime.cuda import driver, streams
from tilec.runtime.cuda.plan import CELL, Plan
from tilec.runtime.facts import VECTOR_BYTES

MAX_PLANS = 4096  # For one launcher. Past this they are all dropped, and made again when needed.

_warm_kernels: weakref.WeakSet[AnyKernel] = weakref.WeakSet()

_STRUCT_CODES = dict(
    zip(
        ("b8", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f32", "f64"),
        "?bhiqBHIQfd",
        strict=True,
    )
)

_TEMPLATE = """
def repeat(stream, grid, args, overlap):
    try:
        {reads}
        plan = plans[{key}]
        slots = plan.free_slots
        slot = slots.pop() if slots else plan.new_slot()
        pack(slot.memory, 0, {values})
    except Exception:
        return False
    plan.start(slot)
    slots.append(slot)
    return True

def key_of(stream, grid, args, overlap):
    {outdented_reads}
    return {key}
"""


class _Unsupported(Exception):
    """These arguments always take the checked path."""


class _Writer:
    """Collects the statements that read the arguments, the key's parts, and the varying values."""

    def __init__(self) -> None:
        self.reads: list[str] = []
        self.late_reads: list[str] = []  # Those that need the stream's handle.
        self.key = ["stream", "grid", "overlap", "entered()"]
        self.values: list[str] = []
        self.layout = "="
        self.addresses: list[str] = []
        self.default_stream = str(LEGACY_STREAM)

    def members(self, source: str, values: Sequence[Any], specs: Sequence[Spec]) -> None:
        names = [f"{source}_{i}" for i in range(len(values))]
        self.reads.append(f"[{', '.join(names)}] = {source}")
        for name, value, spec in zip(names, values, specs, strict=True):
            if source != "args":  # The outermost types have already selected this launcher.
                self.key.append(f"type({name})")
            self.argument(name, value, spec)

    def argument(self, name: str, value: Any, spec: Spec) -> None:
        if isinstance(spec, DataclassSpec):
            paths, values = zip(*members(value), strict=True) if spec.items else ((), ())
            self.reads.append(f"{name} = [{', '.join(name + path for path in paths)}]")
            self.members(name, values, spec.items)
        elif isinstance(spec, TupleSpec):
            self.members(name, value, spec.items)
        elif isinstance(spec, ConstantSpec):
            exact = type(value) in (int, bool, str) and name.count("_") == 1
            self.key.append(name if exact else f"exactly({name})")
        elif isinstance(spec, ScalarSpec) and spec.dtype.short in _STRUCT_CODES:
            self._value(name, _STRUCT_CODES[spec.dtype.short])  # Packing checks the range.
        elif isinstance(spec, ArraySpec):
            self._array(name, value)
        else:
            raise _Unsupported

    def _value(self, name: str, code: str) -> None:
        self.values.append(name)
        self.layout += f"{code}{CELL - struct.calcsize('=' + code)}x"

    def _array(self, name: str, value: Any) -> None:
        at, about = f"{name}_at", f"{name}_about"
        if is_torch(value):
            self.reads += [f"{at} = {name}.data_ptr()", f"{about} = {name}.get_device()"]
            self.key += [
                f"{name}.{x}" for x in ("shape", "stride()", "dtype", "is_cuda", "is_neg()")
            ]
            self.key.append(about)
            if self.default_stream == str(LEGACY_STREAM):
                self.default_stream = f"torch_stream({about})"
        elif cuda_interface(value) is not None:
            self.reads.append(f"{about} = {name}.__cuda_array_interface__")
            self.reads.append(f"{at}, {name}_readonly = {about}['data']")
            self.key += [f"{about}['shape']", f"{about}['typestr']", f"{name}_readonly"]
            self.key += [f"{about}.get('{entry}')" for entry in ("strides", "stream", "mask")]
            if len(driver.gpus()) > 1:
                self.key.append(f"ordinal_at({at})")
        else:
            self.late_reads.append(f"{about} = view_of({name}, '', stream or {LEGACY_STREAM})")
            self.late_reads.append(f"{at} = {about}.address")
            fields = ("shape", "strides", "dtype", "readonly", "on_gpu", "ordinal", "pending_on")
            self.key += [f"{about}.{field}" for field in fields]
        self.key.append(f"{at} and {at} % {VECTOR_BYTES} + 1")
        self.addresses.append(at)
        self._value(at, "Q")

    def source(self) -> str:
        handle = f"{self.default_stream} if stream is None else handle_of(stream)"
        reads = [*self.reads, f"if type(stream) is not int: stream = {handle}", *self.late_reads]
        key, addresses = self.key[:], ", ".join(self.addresses)
        if len(self.addresses) > 1:
            key.append(f"len({{{addresses}}}) == {len(self.addresses)} or sharing({addresses})")
        elif not self.addresses and len(driver.gpus()) > 1:
            raise _Unsupported  # No array says which GPU is meant.
        return _TEMPLATE.format(
            reads="\n        ".join(reads),
            outdented_reads="\n    ".join(reads),
            key=", ".join(key),
            values=", ".join(self.values),
        )


def _sharing(*addresses: int) -> tuple[int, ...]:
    return tuple(map(addresses.index, addresses))


def _exactly(value: Any) -> Any:
    """NumPy's scalars are read as Python's, whose zeros the key must tell apart."""
    return constant_key(value.item() if isinstance(value, np.generic) else value)


def _generate(source: str, layout: str) -> dict[str, Any]:
    scope = {
        "plans": {},
        "pack": struct.Struct(layout).pack_into,
        "entered": devices.entered.get,
        "exactly": _exactly,
        "handle_of": streams.handle_of,
        "ordinal_at": driver.ordinal_at,
        "sharing": _sharing,
        "torch_stream": streams.torch_stream,
        "view_of": view_of,
    }
    exec(compile(source, "<tilec launcher>", "exec"), scope)
    return scope


def remember(
    kernel: AnyKernel, call: Call, plan: Plan, stream: Any, grid: Any, args: Sequence[Any]
) -> None:
    """Let later launches that are like this one, which has just succeeded, reuse its plan."""
    writer = _Writer()
    try:
        writer.members("args", args, call.specs)
        source = writer.source()
    except _Unsupported:
        return
    # Tuples of one outer type may differ inside. The latest to take the checked path goes first.
    scopes = vars(kernel).setdefault("_launcher_scopes", {}).setdefault((*map(type, args),), {})
    scope = scopes.pop((source, writer.layout), None) or _generate(source, writer.layout)
    scopes[source, writer.layout] = scope
    if len(scope["plans"]) >= MAX_PLANS:
        scope["plans"].clear()
    try:
        scope["plans"][scope["key_of"](stream, grid, args, plan.overlap)] = plan
    except TypeError:  # A list as the grid or the shape cannot be part of a key.
        return
    _warm_kernels.add(kernel)
    launchers = [scope["repeat"] for scope in reversed(list(scopes.values()))]
    vars(kernel).setdefault("_launchers", {})[(*map(type, args),)] = _first_of(launchers)


def forget() -> None:
    """Drop every plan, so that the next launch of each kernel takes the checked path."""
    for kernel in list(_warm_kernels):
        vars(kernel).pop("_launchers", None)
        vars(kernel).pop("_launcher_scopes", None)


def _first_of(launchers: list[Callable[..., bool]]) -> Callable[..., bool]:
    if len(launchers) == 1:
        return launchers[0]
    return lambda *request: any(repeat(*request) for repeat in launchers)
