"""Finds the driver and its GPUs, and turns its result codes into errors."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilec.runtime.arrays import View
from tilec.runtime.errors import TileArgumentError, TileDriverError, bad_argument

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
LAST_DEFAULT_STREAM = 2  # Handles up to this one mean a stream of the current context.
_started_in: int | None = None  # The process that initialised the driver.


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    name: str
    sm: int
    multiprocessors: int
    max_shared_bytes: int  # For one block.
    l2_bytes: int


@dataclass(frozen=True)
class Context:
    gpu: Gpu
    handle: int
    id: int  # Unlike a handle, it is never reused.

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's context for a while; a new thread has none."""
        call("cuCtxPushCurrent", self.handle)
        try:
            yield
        finally:
            api().cuCtxPopCurrent()


@functools.cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


def call(function: str, *args: Any) -> Any:
    """Call the driver, and return the function's one output, if it has any."""
    status, *outputs = getattr(api(), function)(*args)
    if status:
        raise failure(function, status)
    return outputs[0] if outputs else None


def failure(function: str, status: int, log: str = "", hint: str | None = None) -> TileDriverError:
    code = api().CUresult(status)
    if _started_in != os.getpid():
        hint = "CUDA does not survive a fork; use multiprocessing's 'spawn' start method"
    elif 700 <= status <= 719:
        hint = "an earlier kernel may be at fault; with TILEC_DEVICE=sim, a fault names its line"
    message = f"{function} failed with {code.name} ({int(code)})"
    return TileDriverError(f"{message}:\n{log}" if log else message, hint=hint)


@functools.cache
def absence() -> str | None:
    """Why there is no GPU, or None if there is one."""
    global _started_in
    try:
        ctypes.CDLL(LIBRARY)  # Fails far sooner than the bindings import.
        (status,) = api().cuInit(0)
    except OSError:
        return "no CUDA driver is installed"
    except (ImportError, RuntimeError) as error:
        return f"cuda-python cannot use the driver: {error}"
    _started_in = os.getpid()
    return f"the driver reports {status.name}" if status else None


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    return () if absence() else tuple(map(_describe, range(call("cuDeviceGetCount"))))


def _describe(ordinal: int) -> Gpu:
    device = call("cuDeviceGet", ordinal)

    def attribute(name: str) -> int:
        which = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", which, device))

    return Gpu(
        ordinal,
        call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(),
        attribute("COMPUTE_CAPABILITY_MAJOR") * 10 + attribute("COMPUTE_CAPABILITY_MINOR"),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        attribute("L2_CACHE_SIZE"),
    )


def version() -> tuple[int, int]:
    """The newest CUDA release that the driver knows, such as (12, 9)."""
    number = call("cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


def default_gpu() -> Gpu:
    """The GPU of this thread's context, or else the first."""
    if not gpus():
        hint = "use host arrays and TILEC_DEVICE=sim to run without one"
        raise TileDriverError(f"this launch needs a GPU, but {absence()}", hint=hint)
    has_context = int(call("cuCtxGetCurrent"))
    return gpus()[int(call("cuCtxGetDevice")) if has_context else 0]


def ordinal_at(address: int) -> int | None:
    """The GPU whose memory holds `address`, or None if CUDA does not know the address."""
    which = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, ordinal = api().cuPointerGetAttribute(which, address)
    if status not in (0, api().CUresult.CUDA_ERROR_INVALID_VALUE):
        raise failure("cuPointerGetAttribute", status)
    return None if status else int(ordinal)


def context_for(views: Sequence[View], stream: int) -> Context:
    """The stream's context; for a default stream, the primary one of the arrays' GPU."""
    gpu = default_gpu()
    found = _gpu_of(views)
    if stream <= LAST_DEFAULT_STREAM:
        return _primary_context((found or gpu).ordinal)
    context = _describe_context(int(call("cuStreamGetCtx", stream)))
    if found and found != context.gpu:
        where = f"GPU {context.gpu.ordinal}, but the arrays are on GPU {found.ordinal}"
        raise TileArgumentError(f"the stream is on {where}")
    return context


def _gpu_of(views: Sequence[View]) -> Gpu | None:
    first, found = "", None
    for view in views:
        if not view.on_gpu or (view.ordinal is None and not view.address):
            continue
        ordinal = ordinal_at(view.address) if view.ordinal is None else view.ordinal
        if ordinal is None:
            raise bad_argument(
                view.name, "claims to be on a GPU, but CUDA does not know its memory"
            )
        if found is None:
            first, found = view.name, ordinal
        elif ordinal != found:
            raise bad_argument(view.name, f"is on GPU {ordinal}, but '{first}' is on GPU {found}")
    return None if found is None else gpus()[found]


@functools.cache
def _primary_context(ordinal: int) -> Context:
    return _describe_context(int(call("cuDevicePrimaryCtxRetain", ordinal)))


def _describe_context(handle: int) -> Context:
    call("cuCtxPushCurrent", handle)
    try:
        return Context(gpus()[int(call("cuCtxGetDevice"))], handle, call("cuCtxGetId", handle))
    finally:
        api().cuCtxPopCurrent()
