"""Replays a run of launches as one CUDA graph, when it comes again with the same addresses.

torch's allocator hands a steady loop the same memory in every step. So nothing is copied into
fixed buffers, and no result is overwritten by the next call.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from tilec.runtime.cuda import streams
from tilec.runtime.cuda.driver import Context, api, call

GRAPHS_KEPT, SIGHTINGS_KEPT = 16, 256


def _captured(queue: Callable[[int], None]) -> Any:
    """On a stream of its own, as the caller's may be the default one, which cannot capture."""
    cuda = api()
    with contextlib.ExitStack() as cleanup:
        stream = call("cuStreamCreate", cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        cleanup.callback(cuda.cuStreamDestroy, stream)
        call(
            "cuStreamBeginCapture", stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        try:
            queue(int(stream))
        except BaseException:
            cuda.cuStreamEndCapture(stream)
            raise
        cleanup.callback(cuda.cuGraphDestroy, graph := call("cuStreamEndCapture", stream))
        return call("cuGraphInstantiate", graph, 0)


class Replays:
    def __init__(self, context: Context) -> None:
        self._context, self._lock = context, threading.Lock()
        self._graphs: dict[Hashable, Any] = {}  # The one that was used last comes last.
        self._seen: set[Hashable] = set()
        weakref.finalize(self, _close_all, self._graphs).atexit = False

    def run(self, key: Hashable, stream: int, queue: Callable[[int], None]) -> None:
        """`queue(stream)` makes the launches, and `key` stands for all their arguments."""
        with self._lock, self._context.current():
            if streams.is_capturing(stream):  # They belong in the caller's own graph.
                return queue(stream)
            if (graph := self._graphs.pop(key, None)) is None:
                if key not in self._seen:
                    if len(self._seen) >= SIGHTINGS_KEPT:
                        self._seen.clear()
                    self._seen.add(key)
                    return queue(stream)
                self._seen.remove(key)
                graph = _captured(queue)
            self._graphs[key] = graph
            if len(self._graphs) > GRAPHS_KEPT:
                api().cuGraphExecDestroy(self._graphs.pop(next(iter(self._graphs))))
            call("cuGraphLaunch", graph, stream)
        return None


def _close_all(graphs: dict[Hashable, Any]) -> None:
    for graph in graphs.values():
        api().cuGraphExecDestroy(graph)  # One that is in flight goes when it has ended.
