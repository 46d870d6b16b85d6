"""What operations, plans and wrapped kernels ask of an array library. JAX's is `tilec.jax.ffi`.

Whoever holds a tensor has loaded torch, so it is never imported here.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from sys import modules
from typing import Any

import numpy as np

from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.runtime.arrays import torch_dtypes
from tilec.runtime.cuda import reruns
from tilec.runtime.errors import TileArgumentError
from tilec.runtime.parameters import host_buffer
from tilec.runtime.refs import Ref
from tilec.runtime.sequence import LaunchSequence


def read_dtype(dtype: Any) -> DType:
    """From the dtype of any library."""
    try:
        if "torch" in modules and isinstance(dtype, modules["torch"].dtype):
            return torch_dtypes()[dtype]
        return dtypes.FROM_NUMPY[np.dtype(getattr(dtype, "numpy", dtype))]
    except (KeyError, TypeError):
        raise TileArgumentError(f"kernels do not support the dtype {dtype}") from None


class ArrayLibrary:
    """The library of one call's `arrays`, of which any but the first may be None.

    This one is NumPy, and the others override what differs.
    """

    name = "NumPy"

    def __init__(self, arrays: Sequence[Any] = ()) -> None:
        self.arrays = arrays

    def gpu(self) -> int | None:
        """The ordinal of the GPU that holds the arrays, if the library can tell."""
        return None

    def is_deterministic(self) -> bool:
        """Whether the user has asked the library for the same bits in every run."""
        return False

    def is_traced(self) -> bool:
        """Whether the library is making a program of the call. No tracer can see a launch."""
        return False

    def has_values(self) -> bool:
        """Whether `in_memory` would give the arrays."""
        return True

    def accept(self, array: Any) -> Any:
        """The array in a form that kernels can read, which is a copy only if it must be."""
        if isinstance(array, np.ma.MaskedArray):
            raise TileArgumentError("an array is masked", hint="pass its .filled() values")
        odd = any(step < 0 or step % array.itemsize for step in array.strides)
        if odd or not (array.flags.aligned and array.dtype.isnative):
            return np.array(array, array.dtype.newbyteorder("="), order="C")
        return array

    def describe(self, array: Any, number: int) -> Ref:
        """Only its shape, strides and dtype are read, so a tracer will do."""
        strides = tuple(step // array.itemsize for step in array.strides)
        return Ref(number, read_dtype(array.dtype), array.shape, strides)

    def in_memory(self, arrays: Sequence[Any]) -> tuple[ArrayLibrary, Sequence[Any]] | None:
        """The arrays in a library whose buffers `launch` takes. None if they have no values."""
        return self, arrays

    def adopt(self, array: Any) -> Any:
        """Undoes `in_memory`."""
        return array

    def empty(self, ref: Ref) -> Any:
        strides = [step * ref.dtype.itemsize for step in ref.strides]
        flat = host_buffer(ref.nbytes).view(ref.dtype.numpy)
        return np.ndarray(ref.shape, flat.dtype, flat, strides=strides)

    def zeros(self, ref: Ref) -> Any:
        buffer = self.empty(ref)
        buffer[...] = 0
        return buffer

    def convert(self, array: Any, dtype: DType, *, copy: bool = False) -> Any:
        """Row-major, in this dtype. With `copy`, a launch may write the result."""
        return array.astype(dtype.numpy, order="C", copy=copy)

    def run(
        self,
        sequence: LaunchSequence,
        given: Sequence[Any],
        updated: Sequence[int] = (),
        purpose: Hashable = None,
    ) -> list[Any]:
        """The given buffers with the numbers `updated`, and then the outputs, after the launches.

        No other given buffer is written, and an updated one overlaps none. If none is updated,
        some may be None, and have no number. `purpose` stands for the sequence in `repeat`.
        """
        buffers = self.buffers(sequence, given)
        sequence.launch(None, buffers)
        return [buffers[i] for i in (*updated, *(ref.buffer for ref in sequence.outputs))]

    def buffers(self, sequence: LaunchSequence, given: Sequence[Any]) -> list[Any]:
        return [*(x for x in given if x is not None), *map(self.empty, sequence.allocations)]

    @staticmethod
    def repeat(purpose: Hashable, given: Sequence[Any]) -> list[Any] | None:
        """The outputs, if `run` has had this purpose and arrays just like these, and is quick."""
        return None


class Torch(ArrayLibrary):
    """Buffers come from torch's allocator, and launches go on its current stream."""

    name = "torch"

    @functools.cached_property
    def device(self) -> Any:
        places = list(dict.fromkeys(x.device for x in self.arrays if x is not None))
        if len(places) > 1:
            names = " and ".join(map(str, places))
            raise TileArgumentError(f"the tensors must be on one device, but are on {names}")
        return places[0] if places else None

    def gpu(self) -> int | None:
        return self.arrays[0].get_device() if self.device and self.arrays[0].is_cuda else None

    def is_deterministic(self) -> bool:
        return bool(modules["torch"].are_deterministic_algorithms_enabled())

    def is_traced(self) -> bool:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        return modules["torch"].jit.is_tracing() or get_proxy_mode() is not None

    def accept(self, array: Any) -> Any:
        if not is_strided(array):
            raise TileArgumentError("a tensor is sparse or nested", hint="pass a dense one")
        tensor = array.detach().resolve_neg()
        try:
            address = tensor.data_ptr()
        except RuntimeError:  # It has no memory, which the launch will say.
            return tensor
        # Weights that are mapped from a file may start at any byte.
        return tensor.clone() if address % tensor.element_size() else tensor

    def describe(self, array: Any, number: int) -> Ref:
        shape, strides = tuple(map(int, array.shape)), tuple(map(int, array.stride()))
        return Ref(number, read_dtype(array.dtype), shape, strides)

    def empty(self, ref: Ref) -> Any:
        options = {"dtype": torch_dtype(ref.dtype), "device": self.device}
        return modules["torch"].empty_strided(ref.shape, ref.strides, **options)

    def zeros(self, ref: Ref) -> Any:
        return self.empty(ref).zero_()

    def convert(self, array: Any, dtype: DType, *, copy: bool = False) -> Any:
        options = {"copy": copy, "memory_format": modules["torch"].contiguous_format}
        return self.accept(array).to(self.device, torch_dtype(dtype), **options).contiguous()

    def run(
        self,
        sequence: LaunchSequence,
        given: Sequence[Any],
        updated: Sequence[int] = (),
        purpose: Hashable = None,
    ) -> list[Any]:
        purpose = purpose or sequence
        outputs = self.repeat(purpose, given)
        if outputs is None and given[0].is_cuda:
            reruns.remember(purpose, given, sequence, self.buffers(sequence, given))
            outputs = self.repeat(purpose, given)
        if outputs is None:
            return super().run(sequence, given, updated)
        return [*(given[i] for i in updated), *outputs]

    repeat = staticmethod(reruns.repeat)


def torch_dtype(dtype: DType) -> Any:
    return getattr(modules["torch"], dtype.name.rstrip("_"))


def is_strided(tensor: Any) -> bool:
    return tensor.layout is modules["torch"].strided and not tensor.is_nested


def are_tensors(arrays: Sequence[Any]) -> bool:
    """Any but the first may be None."""
    tensor = modules["torch"].Tensor if "torch" in modules else ()
    for x in arrays:
        if x is not None and not isinstance(x, tensor):
            return False
    return len(arrays) > 0 and arrays[0] is not None


def is_watched(tensors: Sequence[Any]) -> bool:
    """Whether torch must see a call, to trace it, differentiate it or hand it to a subclass."""
    torch = modules["torch"]
    if (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._has_torch_function(tensors)
        or torch.utils._python_dispatch.is_in_torch_dispatch_mode()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return True
    return bool(torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors))
