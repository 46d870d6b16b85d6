"""GPU memory that lasts until an `ExitStack` closes. The context must be current throughout."""

import functools
import sys
from contextlib import ExitStack
from typing import Any

from tilec.runtime.cuda import driver, streams
from tilec.runtime.cuda.driver import Context, api, call

POOL_BYTES_KEPT = 2**28


def allocate(size: int, cleanup: ExitStack) -> int:
    """The caller waits for all work on the memory before `cleanup` closes."""
    address = int(call("cuMemAlloc", size))
    cleanup.callback(api().cuMemFree, address)
    return address


def allocate_for_stream(context: Context, stream: int, size: int, cleanup: ExitStack) -> int:
    """The memory stays until `stream` has done what was queued before `cleanup` closed."""
    if (gpu := context.gpu).has_memory_pools:
        address = int(call("cuMemAllocFromPoolAsync", size, _pool(context), stream))
        cleanup.callback(api().cuMemFreeAsync, address, stream)
    else:
        streams.refuse_capture(stream, f"an allocation on {gpu.name}", "use smaller tiles")
        address = allocate(size, cleanup)
        cleanup.callback(call, "cuStreamSynchronize", stream)
    return address


def allocate_in_torch(device: Any, size: int, cleanup: ExitStack) -> int:
    """The same for torch's current stream. Its allocator holds most of the GPU's free memory."""
    torch = sys.modules["torch"]
    held = [torch.empty(size, dtype=torch.uint8, device=device)]
    cleanup.callback(held.clear)
    return int(held[0].data_ptr())


@functools.cache
def _pool(context: Context) -> Any:
    """The default pool gives its memory back at every synchronisation, and is not ours to set."""
    cuda = api()
    properties = cuda.CUmemPoolProps()
    properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = context.gpu.ordinal
    threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    with driver.beside_captures():
        pool = call("cuMemPoolCreate", properties)
        call("cuMemPoolSetAttribute", pool, threshold, cuda.cuuint64_t(POOL_BYTES_KEPT))
    return pool
