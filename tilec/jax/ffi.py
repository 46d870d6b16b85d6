"""Runs Python on XLA's own buffers and stream, as one foreign call, on CUDA or on the CPU.

The call names its work by content, so a program that another process compiled means the same
here. XLA runs the handler on a thread of its own, so the device is chosen when the call is traced.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tilec.ir import dtypes
from tilec.jax import abi
from tilec.runtime import devices
from tilec.runtime.arrays import View

TARGET = "tilec_launch"


class Buffer:
    """Memory that XLA lends for the length of a call. On a GPU, a launch takes it as it is."""

    def __init__(
        self, address: int, shape: Any, strides: Any, dtype: np.dtype[Any], on_gpu: bool
    ) -> None:
        self.address, self.shape, self.dtype, self.on_gpu = address, shape, dtype, on_gpu
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "strides": strides and tuple(step * dtype.itemsize for step in strides),
            "typestr": dtype.name,  # Unlike `str`, it tells the narrow floats apart.
        }

    def view(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Any:
        """An array that a launch takes. `strides` and `offset` count elements."""
        address = self.address + offset * self.dtype.itemsize
        if self.on_gpu:
            return Buffer(address, tuple(shape), tuple(strides), self.dtype, True)
        dtype = dtypes.FROM_NUMPY[self.dtype]
        return View("", address, tuple(shape), tuple(strides), dtype, None).numpy()

    def whole(self) -> Any:
        if self.on_gpu:
            return self
        size = int(np.prod(self.shape, dtype=np.int64))
        return self.view((size,), (1,)).reshape(self.shape)


Work = Callable[[int | None, list[Buffer]], None]  # Takes the stream, and a buffer for each array.


@dataclass(frozen=True)
class _Entry:
    work: Work
    arrays: list[tuple[tuple[int, ...], np.dtype[Any]]]
    places: list[int]  # Where each array is among the call's operands followed by its results.
    device: devices.device | None


_entries: dict[str, _Entry] = {}


def call(identity: str, work: Work, arrays: Sequence[Any], results: Sequence[int]) -> list[Any]:
    """Do `work`, which `identity` describes in full, and return the arrays at `results`.

    A result may be given as a `ShapeDtypeStruct`, and then starts with no values.
    """
    _register()
    given = [i for i, x in enumerate(arrays) if not isinstance(x, jax.ShapeDtypeStruct)]
    places = {i: place for place, i in enumerate([*given, *results])}
    device = devices.chosen_device()
    settings = device and (device.name, device.max_opt_level, device.seed, device.check)
    key = f"{identity} {given} {list(results)} {settings}"
    types = [(tuple(x.shape), np.dtype(x.dtype)) for x in arrays]
    _entries[key] = _Entry(work, types, [places[i] for i in range(len(arrays))], device)
    function = jax.ffi.ffi_call(
        TARGET,
        [jax.ShapeDtypeStruct(*types[i]) for i in results],
        input_output_aliases={given.index(i): n for n, i in enumerate(results) if i in given},
        vmap_method="sequential",  # Each launch sees one example, so any grid is right.
    )
    operands = [arrays[i] for i in given]
    axes = varying_axes(operands)
    return [vary(x, axes) for x in function(*(vary(x, axes) for x in operands), launch=key)]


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
    buffers = [
        Buffer(addresses[place] or 0, shape, None, dtype, on_gpu)
        for place, (shape, dtype) in zip(entry.places, entry.arrays, strict=True)
    ]
    with entry.device or contextlib.nullcontext():
        entry.work(stream, buffers)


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
