"""Times a kernel on a GPU with CUDA events."""

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from tilec.runtime.arguments import AnyKernel, Tunable
from tilec.runtime.arrays import View
from tilec.runtime.cuda import driver, memory, staging, streams
from tilec.runtime.cuda.driver import Context, api, call
from tilec.runtime.cuda.launcher import Launcher
from tilec.runtime.errors import TileArgumentError
from tilec.runtime.launching import GridOrFunction, Request, prepare
from tilec.runtime.parameters import map_views, views_in

MIN_RUNS, MAX_RUNS = 5, 200
BUDGET_SECONDS = 0.05  # Of kernel time, for all the runs together.


def benchmark(
    stream: Any, grid: GridOrFunction, kernel: AnyKernel | Tunable, kernel_args: Sequence[Any], /
) -> float:
    """Time a launch on the GPU, by CUDA events, starting each run with a cold L2 cache.

    Compiling and copying host arrays are not counted, and every array ends as it began.

    Args:
        stream: As for `launch`. It must not be capturing a CUDA graph.
        grid: As for `launch`, but not empty.
        kernel: As for `launch`.
        kernel_args: As for `launch`.

    Returns:
        The median seconds of several runs.

    Raises:
        TileArgumentError: The device is no GPU. `CompiledKernel.estimate` needs none.

    Example:
        ```python
        @ct.kernel
        def clear(x):
            ct.store(x, ct.bid(0), ct.zeros(1024, x.dtype))

        if ct.current_device().name == "cuda":
            seconds = ct.benchmark(None, (1024,), clear, (np.ones(2**20, np.float32),))
        ```
    """
    return statistics.median(time_runs(prepare(stream, grid, kernel, kernel_args), flush_l2=True))


def time_runs(request: Request, flush_l2: bool, limit: float = math.inf) -> list[float]:
    """The seconds of each of several runs, which all start from the same array contents.

    If a first run takes longer than `limit` seconds, there are no more.
    """
    if request.device.kind != "cuda":
        raise TileArgumentError(f"only a GPU can be timed, but the device is {request.device.name}")
    if 0 in request.grid:
        raise TileArgumentError("an empty grid cannot be timed")
    stream, variant = request.stream, request.variant
    context = driver.context_for(request.call.views, stream)
    with context.current(), contextlib.ExitStack() as cleanup:
        streams.refuse_capture(stream, "a timing", "time or tune the kernel before the capture")
        leaves = cleanup.enter_context(staging.on_gpu(context, stream, request.call.leaves, ()))
        # Every run is waited for, so no other stream needs ordering, and no export holding.
        leaves = map_views(leaves, View.unordered)
        start = Launcher(context, stream, request.grid, variant, leaves).bound()
        call("cuCtxSynchronize")  # Other streams may still be producing the arrays.
        spans = {
            (v.address, v.span) for i in variant.written for v in views_in(leaves[i]) if v.span
        }
        restore = _snapshot(spans, stream, cleanup)
        flush = _flusher(context, stream, cleanup) if flush_l2 else lambda: None
        before, after = (call("cuEventCreate", 0) for _ in range(2))
        cleanup.callback(api().cuEventDestroy, before)
        cleanup.callback(api().cuEventDestroy, after)

        def run() -> float:
            flush()  # It also keeps the GPU busy while the launch is queued.
            call("cuEventRecord", before, stream)
            start()
            call("cuEventRecord", after, stream)
            restore()
            call("cuStreamSynchronize", stream)
            return driver.seconds_between(before, after)

        warm_up = max(run(), 1e-9)
        if warm_up > limit:
            raise TimeoutError(f"a run took {warm_up:.3g} s, and the limit is {limit} s")
        return [run() for _ in range(min(max(int(BUDGET_SECONDS / warm_up), MIN_RUNS), MAX_RUNS))]


def _snapshot(
    spans: set[tuple[int, int]], stream: int, cleanup: contextlib.ExitStack
) -> Callable[[], None]:
    """Copy each (address, size), and return a function that puts the copies back."""
    copies = [(address, memory.allocate(size, cleanup), size) for address, size in spans]
    for address, copy, size in copies:
        call("cuMemcpyDtoDAsync", copy, address, size, stream)

    def restore() -> None:
        for address, copy, size in copies:
            call("cuMemcpyDtoDAsync", address, copy, size, stream)

    return restore


def _flusher(context: Context, stream: int, cleanup: contextlib.ExitStack) -> Callable[[], None]:
    size = 2 * context.gpu.l2_bytes
    address = memory.allocate(size, cleanup)
    return lambda: call("cuMemsetD8Async", address, 0, size, stream)
