"""Host memory that the stand-in counts as a GPU's, dressed as other libraries' GPU arrays."""

import contextlib
import ctypes
import weakref
from unittest import mock

import numpy as np
import torch

from tests.stand_in import GpuArray
from tilec.runtime import dlpack
from tilec.runtime.cuda import driver, streams

CUDA = 2  # As a DLPack device type.


class DlpackArray:
    """Offers only DLPack, and records the streams that it is asked to be ready for."""

    def __init__(self, host, ordinal=0):
        self.host, self.ordinal, self.streams = host, ordinal, []

    def __dlpack_device__(self):
        return CUDA, self.ordinal

    def __dlpack__(self, *, stream, **version):
        capsule = self.host.__dlpack__(**version)
        self.streams.append(stream)
        return capsule


class Library:
    """An array library, like CuPy, that queues all its work on a non-blocking stream of its own."""

    def __init__(self, gpu):
        self.gpu, self.stream = gpu, gpu.stream(blocking=False)

    def empty(self, size):
        return GpuArray(self.gpu.array(np.full(size, np.nan, np.float32)).host, stream=self.stream)

    def fill(self, array, value):
        self.gpu.enqueue(self.stream, lambda host=array.host: host.fill(value))
        return array

    def read(self, array):
        found = []
        self.gpu.enqueue(self.stream, lambda: found.extend(array.host.tolist()))
        self.gpu.synchronize(self.stream)
        return found

    def exported(self, size):
        """An array that offers only DLPack. It is freed when it and all its exports are gone."""
        memory = self.empty(size).host
        array = _Exporter(memory[:], self)
        array.freed = weakref.finalize(array.owner, self.gpu.free, memory)
        array.freed.atexit = False
        return array


class _Owner:
    def __init__(self, host):
        self.__array_interface__ = host.__array_interface__


class _Exporter:
    def __init__(self, host, library):
        self.host, self.owner, self.library = host, _Owner(host), library

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, *, stream, **version):
        with driver.context_for([], stream).current():
            streams.order(self.library.stream, [stream])
        return np.asarray(self.owner).__dlpack__(**version)


def as_cuda_tensor(host):
    """A tensor that torch itself holds to be on GPU 0. A CPU build can only describe it."""
    capsule = torch.from_numpy(host).__dlpack__()
    ctypes.c_int32.from_address(dlpack._capsule_pointer(capsule, b"dltensor") + 8).value = CUDA
    with mock.patch.object(torch.cuda, "_lazy_init"):
        return torch.from_dlpack(capsule)


def torch_allocating(gpu):
    """Within this context `torch.empty` gives bytes of the stand-in, which a CPU build cannot."""

    def empty(size, *, dtype, device):
        assert (dtype, device.type) == (torch.uint8, "cuda")
        return as_cuda_tensor(gpu.array(np.zeros(size, np.uint8)).host)

    return mock.patch.object(torch, "empty", empty)


@contextlib.contextmanager
def posing(gpu, current_stream):
    """Every tensor passes as one on GPU 0, since a CPU build of torch can allocate no other.

    `current_stream` stands for torch's own function of the GPU's ordinal.
    """
    adopted = set()

    def data_ptr(tensor):
        storage = tensor.untyped_storage()
        if storage.nbytes() and storage.data_ptr() not in adopted:
            adopted.add(storage.data_ptr())
            gpu.adopt(storage, storage.data_ptr(), storage.nbytes())
        return torch._C.TensorBase.data_ptr(tensor)

    answers = {"is_cuda": True, "is_cpu": False, "get_device": lambda _: 0}
    if gpu.simulate:
        answers["data_ptr"] = data_ptr
    with (
        mock.patch.multiple(torch.Tensor, **answers),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", current_stream, create=True),
    ):
        yield


LIBRARIES = {"interface": GpuArray, "dlpack": DlpackArray, "torch": as_cuda_tensor}
