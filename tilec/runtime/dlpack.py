"""Decodes a DLPack capsule. The capsule is left unconsumed, so dropping it frees the export."""

import ctypes
import struct
from typing import Any, NamedTuple

from tilec.ir import dtypes
from tilec.ir.dtypes import DType

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_CUDA = 2
_CUDA_DEVICES = (_CUDA, 13)  # kDLCUDA, kDLCUDAManaged
_READ_ONLY, _IS_COPY = 1, 2
_VERSIONED_HEAD = struct.Struct("IIPPQ")  # major, minor, context, deleter, flags
_TENSOR = struct.Struct("PiiiBBHPPQ")
_EXCHANGE_TABLE = struct.Struct("IIPPPPP")  # From major to dltensor_from_py_object_no_sync.

# By DLDataTypeCode and bits.
_DTYPES: dict[tuple[int, int], DType] = {
    **{(0, bits): dtype for bits, dtype in dtypes.SIGNED.items()},
    **{(1, bits): dtype for bits, dtype in dtypes.UNSIGNED.items()},
    **{(2, d.bitwidth): d for d in (dtypes.float16, dtypes.float32, dtypes.float64)},
    (4, 16): dtypes.bfloat16,
    (6, 8): dtypes.bool_,
    (10, 8): dtypes.float8_e4m3fn,
    (12, 8): dtypes.float8_e5m2,
    (14, 8): dtypes.float8_e8m0fnu,
}
_PACKED = {(17, 4, 2): dtypes.uint8}  # With lanes: a pair of float4_e2m1fn is a byte to a kernel.

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(NamedTuple):
    capsule: object
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: DType
    readonly: bool
    on_gpu: bool
    ordinal: int | None  # Managed memory has none: DLPack puts 0 there, whatever the GPU.


def read(value: Any, stream: int) -> Tensor:
    """Export `value`, ready for use on `stream`."""
    device, ordinal = value.__dlpack_device__()
    if device not in _HOST_DEVICES + _CUDA_DEVICES:
        raise BufferError(f"its device type, {int(device)}, is neither the CPU nor CUDA")
    on_gpu = device in _CUDA_DEVICES
    try:
        capsule = value.__dlpack__(stream=stream if on_gpu else None, max_version=(1, 1))
    except TypeError:  # A producer from before version 1.
        capsule = value.__dlpack__(stream=stream if on_gpu else None)

    name = _capsule_name(capsule)
    at, flags = _capsule_pointer(capsule, name), 0
    if name == b"dltensor_versioned":
        major, _, _, _, flags = _unpack(_VERSIONED_HEAD, at)
        if major != 1:
            raise BufferError(f"it uses version {major} of the protocol")
        at += _VERSIONED_HEAD.size
    elif name != b"dltensor":
        raise BufferError("its capsule holds no tensor")
    if on_gpu and flags & _IS_COPY:
        raise BufferError("it exports a copy, which would be freed before the kernel has run")

    data, _, _, ndim, code, bits, lanes, shape, strides, offset = _unpack(_TENSOR, at)
    dtype = _DTYPES.get((code, bits)) if lanes == 1 else _PACKED.get((code, bits, lanes))
    if dtype is None:
        raise BufferError(f"kernels do not support its dtype (code {code}, {lanes} x {bits} bits)")
    if ndim < 0 or (ndim and not shape):
        raise BufferError("its tensor has no shape")
    axes = struct.Struct(f"{ndim}q")
    return Tensor(
        capsule,
        data + offset,
        _unpack(axes, shape) if ndim else (),
        _unpack(axes, strides) if ndim and strides else None,
        dtype,
        bool(flags & (_READ_ONLY | _IS_COPY)),  # A store into a copy would be lost.
        on_gpu,
        int(ordinal) if device == _CUDA else None,
    )


def describer(kind: type) -> int:
    """The C function that describes an array of this class and exports nothing, or else 0."""
    if (capsule := getattr(kind, "__dlpack_c_exchange_api__", None)) is None:
        return 0
    table = _capsule_pointer(capsule, b"dlpack_exchange_api")
    major, *_, function = _unpack(_EXCHANGE_TABLE, table)
    return int(function) if major == 1 else 0


def _unpack(layout: struct.Struct, address: int) -> tuple[Any, ...]:
    return layout.unpack(ctypes.string_at(address, layout.size))
