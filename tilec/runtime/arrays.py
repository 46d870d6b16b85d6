"""Reads an array of any library into one description, a `View`.

A view that exists is usable: its dtype is the language's, its base is aligned to its elements,
and its strides are whole, non-negative numbers of elements.
"""

from __future__ import annotations

import functools
import itertools
import operator
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.runtime import dlpack
from tilec.runtime.errors import bad_argument
from tilec.runtime.refs import Ref

LEGACY_STREAM = 1  # CUDA's default stream; what 0 means depends on the environment.
MAX_RANK = 64  # As in NumPy.
_INTERFACE = "__cuda_array_interface__"
_meta_buffers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_meta_numbers = itertools.cycle(range(2**14))  # Each makes an address of 63 bits.


@dataclass(slots=True)
class View:
    name: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    dtype: DType
    owner: Any  # Keeps the memory alive.
    readonly: bool = False
    on_gpu: bool = False
    ordinal: int | None = None  # Which GPU, if the library says.
    own_stream: int | None = None  # Where its library queues work on it, if the library says.
    tensor: Any = None  # The torch tensor that it describes, if any.
    exporter: Any = None  # The array on a GPU whose DLPack export `owner` is, if any.

    @property
    def span(self) -> int:
        """Bytes from the base to the end of the last element."""
        if 0 in self.shape:
            return 0
        last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """A warm launch reads a DLPack export through this."""
        return {
            "data": (self.address, self.readonly),
            "shape": self.shape,
            "strides": tuple(step * self.dtype.itemsize for step in self.strides),
            "typestr": self.dtype.numpy.name,  # Unlike `str`, it tells the narrow floats apart.
            "stream": self.own_stream,
        }

    def unordered(self) -> View:
        """For a caller that orders the array's stream and holds its export itself."""
        return replace(self, own_stream=None, exporter=None)

    def numpy(self) -> np.ndarray[Any, Any]:
        """The same host memory as a NumPy array."""
        if not self.span:
            return np.empty(self.shape, self.dtype.numpy)
        interface = self.__cuda_array_interface__ | {"typestr": f"<u{self.dtype.itemsize}"}
        holder = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        return np.asarray(holder).view(self.dtype.numpy)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    # The class is asked first, as the interface is often a property that may raise.
    return (
        isinstance(value, Ref)
        or hasattr(value, "__dlpack__")
        or hasattr(type(value), _INTERFACE)
        or hasattr(value, _INTERFACE)
    )


def view_of(value: Any, name: str, stream: int = LEGACY_STREAM) -> View:
    """Describe `value`. A DLPack producer orders its pending work before `stream`."""
    if isinstance(value, np.ndarray):
        return _from_numpy(value, name)
    if is_torch(value):
        return _from_torch(value, name)
    if isinstance(value, Ref):
        return _from_ref(value, name, stream)
    interface = _interface_beside_dlpack(value)
    if _interface_serves(value, interface):
        return from_cuda_interface(value, name)
    view = _from_dlpack(value, name, stream)
    # A capsule from before version 1 has no flags, so JAX says this only in its other interface.
    view.readonly |= bool(interface.get("data", (0, False))[1])
    view.own_stream = _declared_stream(interface, name)  # DLPack has no word for it.
    return view


def exported_among(views: Sequence[View]) -> list[View]:
    """Those whose GPU memory is ours only for as long as we hold their DLPack export."""
    return [view for view in views if view.exporter is not None]


def mark_written(tensors: Sequence[Any]) -> None:
    """Raise each torch tensor's version, so that autograd notices if it had saved the values."""
    if tensors:
        version_raiser()(tensors)


def version_raiser() -> Any:
    """What `torch.autograd.graph.increment_version` calls, at a third of its cost."""
    return sys.modules["torch"]._C._increment_version


def _interface_beside_dlpack(value: Any) -> dict[str, Any]:
    try:
        return dict(getattr(value, _INTERFACE, ())) if hasattr(value, "__dlpack__") else {}
    except Exception:  # Each library has its own way to say that this array has none.
        return {}


def _interface_serves(value: Any, interface: dict[str, Any]) -> bool:
    """It is quicker to read than DLPack, but it cannot name a bfloat16, and before its version 3
    it cannot say that the array is still being computed.
    """
    is_enough = interface.get("version", 0) >= 3 and "V" not in interface.get("typestr", "V")
    return is_enough or not hasattr(value, "__dlpack__")


def _from_ref(ref: Ref, name: str, stream: int) -> View:
    if ref.memory is None:  # To be compiled for, a buffer needs only an aligned address of its own.
        base = View(name, (ref.buffer + 1) << 48, (), (), ref.dtype, ref, on_gpu=True)
    else:
        base = ref.memory if isinstance(ref.memory, View) else view_of(ref.memory, name, stream)
    view = replace(base, name=name, dtype=ref.dtype, shape=ref.shape)
    view.address += ref.offset * ref.dtype.itemsize
    view.strides = _strides(name, ref.shape, ref.strides)
    return _aligned(view)


def _from_numpy(array: np.ndarray[Any, Any], name: str) -> View:
    if isinstance(array, np.ma.MaskedArray):
        raise bad_argument(name, "is a masked array", "pass its .filled() values")
    dtype = _dtype(array.dtype, name)
    strides = _strides(name, array.shape, array.strides, dtype.itemsize)
    readonly = not array.flags.writeable
    return _aligned(View(name, array.ctypes.data, array.shape, strides, dtype, array, readonly))


@functools.cache
def torch_dtypes() -> dict[Any, DType]:
    torch = sys.modules["torch"]
    return {getattr(torch, d.name.rstrip("_"), None): d for d in dtypes.ALL}


def element_dtype(tensor: Any, name: str = "") -> DType:
    """A packed pair of 4-bit floats is a byte to a kernel, as it is one element to torch."""
    if tensor.dtype is sys.modules["torch"].float4_e2m1fn_x2:
        return dtypes.uint8
    if tensor.dtype not in torch_dtypes():
        raise bad_argument(name, f"has the dtype {tensor.dtype}, which kernels do not support")
    return torch_dtypes()[tensor.dtype]


def _from_meta(tensor: Any, name: str) -> View:
    """Views of one storage are windows on one buffer, so the compiler learns that they alias."""
    buffer = _meta_buffers.setdefault(tensor.untyped_storage(), next(_meta_numbers))
    layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return _from_ref(Ref(buffer, element_dtype(tensor, name), *layout), name, LEGACY_STREAM)


def _from_torch(tensor: Any, name: str) -> View:
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        raise bad_argument(name, "is a sparse or nested tensor", "pass a dense one")
    if tensor.is_meta:
        return _from_meta(tensor, name)
    if not (tensor.is_cuda or tensor.is_cpu):
        raise bad_argument(name, f"is on the device '{tensor.device}'", "move it to cuda or cpu")
    dtype = element_dtype(tensor, name)
    try:
        # The storage outlives a change of the tensor's `data`, as in `module.half()`.
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
    except (RuntimeError, ValueError) as error:
        raise bad_argument(name, f"has no memory of its own: {error}") from None
    if tensor.is_neg():
        raise bad_argument(name, "is a lazily negated tensor", "pass its .resolve_neg()")
    shape = tuple(tensor.shape)
    strides = _strides(name, shape, tensor.stride())
    view = View(name, address, shape, strides, dtype, storage, tensor=tensor)
    if view.span and tensor.storage_offset() * view.dtype.itemsize + view.span > storage.nbytes():
        raise bad_argument(name, "reaches past the end of its storage, which was freed or shrunk")
    if tensor.is_cuda:
        view.on_gpu, view.ordinal = True, tensor.get_device()
    return _aligned(view)


def from_cuda_interface(value: Any, name: str) -> View:
    try:
        interface = getattr(value, _INTERFACE)
        pointer, readonly = interface["data"]
        address, shape = _unsigned(pointer or 0), tuple(map(operator.index, interface["shape"]))
        numpy_dtype = np.dtype(interface["typestr"])
        steps = interface.get("strides")
        steps = None if steps is None else tuple(map(operator.index, steps))
    except Exception as error:
        raise bad_argument(name, f"has an unusable CUDA array interface ({error!r})") from error
    if interface.get("mask") is not None:
        raise bad_argument(name, "is a masked array")
    dtype = _dtype(numpy_dtype, name)
    strides = _strides(name, shape, steps, dtype.itemsize)
    view = View(name, address, shape, strides, dtype, value, bool(readonly), on_gpu=True)
    view.own_stream = _declared_stream(interface, name)
    return _aligned(view)


def _declared_stream(interface: dict[str, Any], name: str) -> int | None:
    stream = interface.get("stream")
    try:
        # The protocol forbids 0. Producers that send it anyway mean the legacy stream.
        return None if stream is None else _unsigned(stream) or LEGACY_STREAM
    except (TypeError, ValueError) as error:
        raise bad_argument(name, f"has an unusable CUDA array interface ({error!r})") from error


def _unsigned(pointer: Any) -> int:
    if not 0 <= (number := operator.index(pointer)) < 2**64:
        raise ValueError("a pointer does not fit in 64 unsigned bits")
    return number


def _from_dlpack(value: Any, name: str, stream: int) -> View:
    try:
        tensor = dlpack.read(value, stream)
    except Exception as error:
        raise bad_argument(name, f"cannot be read through DLPack: {error}") from error
    strides = _strides(name, tensor.shape, tensor.strides)
    view = View(name, tensor.address, tensor.shape, strides, tensor.dtype, tensor, tensor.readonly)
    if tensor.on_gpu:
        view.on_gpu, view.ordinal, view.exporter = True, tensor.ordinal, value
    return _aligned(view)


def _dtype(dtype: np.dtype[Any], name: str) -> DType:
    if not dtype.isnative:
        raise bad_argument(name, "is byte-swapped", "convert it to the machine's byte order")
    if dtype not in dtypes.FROM_NUMPY:
        raise bad_argument(name, f"has the dtype {dtype}, which kernels do not support")
    return dtypes.FROM_NUMPY[dtype]


def _strides(
    name: str, shape: Sequence[int], given: Sequence[int] | None, unit: int = 1
) -> tuple[int, ...]:
    """Strides in elements, from ones that count `unit` for each element; None means row-major."""
    if min(shape, default=0) < 0 or (given is not None and len(given) != len(shape)):
        raise bad_argument(name, f"has the impossible shape {shape} with strides {given}")
    if len(shape) > MAX_RANK:
        raise bad_argument(name, f"has {len(shape)} axes, but an array may have {MAX_RANK}")
    strides, dense = [], 1
    for axis in reversed(range(len(shape))):
        step, rest = (dense, 0) if given is None else divmod(given[axis], unit)
        if (shape[axis] == 1 or 0 in shape) and (step <= 0 or rest):
            # No address depends on it, and libraries leave any number there. This one fits int32.
            step = dense if dense < 2**31 else 2**30
        elif step < 0 or rest:
            problem = "a negative stride" if step < 0 else "a stride that splits its elements"
            raise bad_argument(name, f"has {problem} on axis {axis}", "pass a contiguous copy")
        strides.append(step)
        dense = max(step * shape[axis], dense)
    return tuple(reversed(strides))


def _aligned(view: View) -> View:
    if 0 in view.shape:
        view.address = 0
    elif not view.address:
        raise bad_argument(view.name, "has elements but no memory")
    elif view.address % view.dtype.itemsize:
        problem = f"is misaligned: its address is not a multiple of {view.dtype.itemsize}"
        raise bad_argument(view.name, problem, "pass a copy")
    return view
