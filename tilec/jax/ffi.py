"""Runs a sequence on XLA's own buffers and stream, as one foreign call, on CUDA or on the CPU.

The call names its work by content, so a program that another process compiled means the same
here. XLA runs the handler on a thread of its own, so the device is chosen when the call is traced.
"""

import contextlib
import ctypes
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilec.ir import dtypes
from tilec.ir.core import Kernel
from tilec.ir.dtypes import DType
from tilec.ir.text import to_text
from tilec.jax import abi
from tilec.runtime import cache, devices
from tilec.runtime.arrays import View
from tilec.runtime.cuda import streams, warm
from tilec.runtime.facts import VECTOR_BYTES
from tilec.runtime.libraries import ArrayLibrary, read_dtype
from tilec.runtime.refs import Ref
from tilec.runtime.sequence import LaunchSequence

TARGET = "tilec_launch"


@dataclass(frozen=True)
class _Entry:
    sequence: LaunchSequence
    places: list[int]  # Where each buffer is among the call's operands followed by its results.
    device: devices.device | None


_entries: dict[str, _Entry] = {}


class Jax(ArrayLibrary):
    """Its arrays are immutable and row-major. XLA copies one that is written and still needed."""

    name = "JAX"

    def is_traced(self) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in self.arrays)

    def has_values(self) -> bool:
        return not self.is_traced()

    def accept(self, array: Any) -> Any:
        return array

    def describe(self, array: Any, number: int) -> Ref:
        return Ref.dense(number, read_dtype(array.dtype), array.shape)

    def in_memory(self, arrays: Sequence[Any]) -> tuple[ArrayLibrary, Sequence[Any]] | None:
        if Jax(arrays).is_traced():
            return None
        return ArrayLibrary(), [x if x is None else np.asarray(x, order="C") for x in arrays]

    def adopt(self, array: Any) -> Any:
        return jax.device_put(array, min(self.arrays[0].devices(), key=lambda device: device.id))

    def empty(self, ref: Ref) -> Any:
        assert ref.try_reshape(ref.size)  # It is row-major.
        if jax.dtypes.canonicalize_dtype(ref.dtype.numpy) != ref.dtype.numpy:
            raise ValueError(f"an output of dtype {ref.dtype} needs JAX's option jax_enable_x64")
        return jax.ShapeDtypeStruct(ref.shape, ref.dtype.numpy)

    def zeros(self, ref: Ref) -> Any:
        return jnp.zeros(ref.shape, self.empty(ref).dtype)

    def convert(self, array: Any, dtype: DType, *, copy: bool = False) -> Any:
        return array.astype(dtype.numpy)

    def run(
        self,
        sequence: LaunchSequence,
        given: Sequence[Any],
        updated: Sequence[int] = (),
        purpose: Hashable = None,
    ) -> list[Any]:
        _register()
        buffers = self.buffers(sequence, given)
        read = [i for i, x in enumerate(buffers) if not isinstance(x, jax.ShapeDtypeStruct)]
        written = [*updated, *(ref.buffer for ref in sequence.allocations)]
        places = {i: place for place, i in enumerate([*read, *written])}
        device = devices.chosen_device()
        settings = device and (device.name, device.max_opt_level, device.seed, device.check)
        key = f"{_identity(sequence)} {read} {written} {settings}"
        _entries[key] = _Entry(sequence, [places[i] for i in range(len(buffers))], device)
        function = jax.ffi.ffi_call(
            TARGET,
            [jax.ShapeDtypeStruct(buffers[i].shape, buffers[i].dtype) for i in written],
            input_output_aliases={read.index(i): n for n, i in enumerate(written) if i in read},
            vmap_method="sequential",  # Each launch sees one example, so any grid is right.
        )
        operands = [buffers[i] for i in read]
        axes = varying_axes(operands)
        results = function(*(vary(x, axes) for x in operands), launch=key)
        return [vary(x, axes) for x in results[: len(updated) + len(sequence.outputs)]]


@functools.lru_cache(maxsize=1024)
def _identity(sequence: LaunchSequence) -> str:
    """Equal for equal sequences, in any process. Only built-in kernels come here untranslated."""
    name, parts = "", []
    for launch in reversed(sequence.launches):
        if isinstance(kernel := launch.kernel, Kernel):
            name, code = kernel.name, to_text(kernel, locations=True)
        else:
            name, code = kernel.__name__, kernel._pyfunc.__module__
        parts.append((name, code, kernel.hints, launch.grid, launch.args))
    return f"{name}:{cache.digest(parts)}"


def varying_axes(arrays: Sequence[Any]) -> set[Any]:
    """Under `shard_map`, the axes of the mesh along which some of the arrays differ."""
    return {axis for x in arrays for axis in jax.typeof(x).manual_axis_type.varying}


def vary(array: Any, axes: set[Any]) -> Any:
    missing = tuple(sorted(axes - varying_axes([array]), key=str))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def _run(frame: Any, stream: int | None, on_gpu: bool) -> None:
    span = frame.attrs.attrs[0][0]
    key = ctypes.string_at(span.ptr, span.len).decode()
    if key not in _entries:
        name = key.partition(":")[0]
        raise LookupError(f"this process has not traced that call of the tilec kernel {name}")
    entry = _entries[key]
    addresses = [frame.args.args[i][0].data for i in range(frame.args.size)]
    addresses += [frame.rets.rets[i][0].data for i in range(frame.rets.size)]
    with entry.device or contextlib.nullcontext():
        _launch(entry.sequence, stream, tuple(addresses[i] or 0 for i in entry.places), on_gpu)


def _launch(sequence: LaunchSequence, given: Any, addresses: tuple[int, ...], on_gpu: bool) -> None:
    stream = streams.handle_of(given)
    key = sequence, stream, devices.entered.get(), *(x % VECTOR_BYTES for x in addresses)
    if not on_gpu or (starts := warm.sequences.get(key)) is None:
        buffers = [View("", x, (), (), dtypes.uint8, None, on_gpu=on_gpu) for x in addresses]
        if not on_gpu or (starts := sequence.bind(stream, buffers)) is None:
            sequence.launch(stream, buffers)
            return
        warm.keep(key, starts)
    for start in starts:
        start(stream, addresses)


def _handle(on_gpu: bool, pointer: Any) -> int | None:
    frame = pointer[0]
    extension = frame.extension_start
    if extension and extension[0].extension_base.type == abi.METADATA_EXTENSION:
        metadata = extension[0].metadata[0]
        metadata.api_version.major_version, metadata.api_version.minor_version = abi.VERSION
        metadata.traits = 0
        return None
    request = abi.StreamArgs(ctypes.sizeof(abi.StreamArgs), None, frame.ctx, None)
    failure: int | None = frame.api[0].XLA_FFI_Stream_Get(request) if on_gpu else None
    try:
        if not failure:
            _run(frame, request.stream, on_gpu)
    except BaseException as error:  # Nothing may unwind through XLA.
        message = f"{type(error).__name__}: {error}".encode(errors="replace")
        report = abi.ErrorArgs(ctypes.sizeof(abi.ErrorArgs), None, message, abi.INVALID_ARGUMENT)
        failure = frame.api[0].XLA_FFI_Error_Create(report)
    return failure


# XLA holds only their addresses, so they must live as long as the process.
HANDLERS = {
    platform: abi.Handler(functools.partial(_handle, platform == "CUDA"))
    for platform in ("cpu", "CUDA")
}


@functools.cache
def _register() -> None:
    for platform, handler in HANDLERS.items():
        capsule = jax.ffi.pycapsule(ctypes.cast(handler, ctypes.c_void_p).value)
        jax.ffi.register_ffi_target(TARGET, capsule, platform=platform)
