"""A stand-in GPU: the real `cuda.bindings` over a stand-in `libcuda` that feeds the simulator.

    with StandIn("90") as gpu:
        x = gpu.array(np.ones(8))
        tilec.launch(None, (1,), kernel, (x,))

The simulator receives only what reached the driver: the module, and the bytes of each parameter.
With `late=seed`, streams run as `queues` describes, so a missing wait or an early free shows.
"""

import ctypes
import functools
import importlib.util
import json
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock

import numpy as np

from tests.stand_in.queues import LEGACY, PER_THREAD, Queues, Stream
from tilec.runtime import ptxas
from tilec.runtime.cuda import driver, exports, warm
from tilec.runtime.parameters import host_buffer

HOOK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)
LAUNCH_FAILED = 719


class Unavailable(Exception):
    """The stand-in cannot be used on this machine."""


@functools.cache
def library():
    """Build and load it. Later requests for libcuda.so.1 in this process then get this one."""
    try:
        ctypes.CDLL(driver.LIBRARY)
    except OSError:
        pass
    else:
        raise Unavailable("a real CUDA driver is installed, and a process can hold only one")
    nvidia = importlib.util.find_spec("nvidia")
    roots = nvidia.submodule_search_locations if nvidia else ()
    headers = [path for root in roots for path in Path(root).glob("cu13/include/cuda.h")]
    if not headers:
        raise Unavailable("cuda.h is missing; it comes with the package nvidia-cuda-runtime")
    built = Path(_folder().name, driver.LIBRARY)
    source = Path(__file__).with_name("libcuda") / "libcuda.c"
    flags = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{driver.LIBRARY}", "-Wl,-Bsymbolic"]
    command = ["cc", *flags, f"-I{headers[0].parent}", source, "-o", built, "-ldl", "-lpthread"]
    subprocess.run(command, check=True)
    loaded = ctypes.CDLL(str(built))
    loaded.fakeCudaAdopt.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    loaded.fakeCudaDescribe.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int
    loaded.fakeCudaRelease.argtypes = ctypes.c_void_p, ctypes.c_int
    loaded.fakeCudaIsLive.argtypes = ctypes.c_void_p, ctypes.c_size_t
    for function in (
        loaded.fakeCudaStreamDevice,
        loaded.fakeCudaStreamBlocks,
        loaded.fakeCudaStamp,
    ):
        function.argtypes = (ctypes.c_void_p,)
    loaded.folder = built.parent
    return loaded


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="tilec-stand-in-")


def _memory(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def _gpu_memory(address, size):
    assert library().fakeCudaIsLive(address, size), "memory was freed before its stream used it"
    return _memory(address, size)


class GpuArray:
    """An array that offers only the CUDA array interface. `host` is the same memory."""

    def __init__(self, host, **entries):
        self.host = host
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (host.ctypes.data if host.size else 0, not host.flags.writeable),
            "shape": host.shape,
            "strides": None if host.flags.c_contiguous else host.strides,
            "typestr": host.dtype.str,
            **entries,
        }

    def __getitem__(self, index):
        return GpuArray(self.host[index])


class StandIn:
    """One GPU for each compute capability in `capabilities`, for the length of a `with` block.

    `events` lists what the driver saw. `refuse` maps a kind of call to an error code to return.
    The bindings look their functions up once, so only a process's first `version` limits those.
    """

    def __init__(self, capabilities="90", version=13000, simulate=True, late=None):
        self.capabilities, self.version, self.simulate = capabilities, version, simulate
        self.events, self.refuse, self.faults = [], {}, []
        self._queues = None if late is None else Queues(late)
        self._recorded = {}  # By event, the task of its latest record.
        self._captures, self._graphs = {}, {}  # Lists of launches, by stream and by graph.
        self.registers = None  # Overrides the count that ptxas gives a loaded function.
        self._modules, self._sources, self._arrays = {}, {}, []
        self._hook, self._running = HOOK(self._on_call), threading.Lock()
        self._assemble = ptxas.assemble
        self._patch = mock.patch.object(ptxas, "assemble", self._record_assembly)

    def __enter__(self):
        self._configure(self.capabilities)
        library().fakeCudaSetHook(self._hook)
        library().fakeCudaSetLate(self._queues is not None)
        self._patch.start()
        assert driver.gpus() or not self.capabilities
        return self

    def __exit__(self, *exception):
        try:
            if self._queues:
                self._queues.finish_all()
        except Exception as fault:
            self.faults.append(fault)
        finally:
            self._queues = None
            library().fakeCudaSetLate(False)
            exports.release_finished()
            self._patch.stop()
            library().fakeCudaSetHook(None)
            self.version = 13000  # An older one would go on limiting the choice of `ptxas`.
            self._configure("")  # The library cannot be unloaded, so it reports no GPU from now on.
        if self.faults:
            raise self.faults[0]

    def _configure(self, capabilities):
        library().fakeCudaConfigure(capabilities.encode(), self.version)
        for remembered in (driver.absence, driver.gpus, driver._primary_context):
            remembered.cache_clear()
        warm.forget()

    def adopt(self, owner, address, size, ordinal=0):
        """Count some host memory as a GPU's."""
        self._arrays.append(owner)
        library().fakeCudaAdopt(address, size, ordinal)

    def array(self, values, ordinal=0):
        """A copy of `values` in a GPU's memory."""
        buffer = host_buffer(values.nbytes)
        self.adopt(buffer, buffer.ctypes.data, buffer.size, ordinal)
        copy = buffer.view(values.dtype).reshape(values.shape)
        copy[...] = values
        return GpuArray(copy)

    def free(self, host):
        """Take back the memory of an array from `array`, so that any later use of it is a fault."""
        assert not library().fakeCudaRelease(host.ctypes.data, False)

    def stream(self, ordinal=0, blocking=True):
        with driver._primary_context(ordinal).current():
            return int(driver.call("cuStreamCreate", int(not blocking)))

    def enqueue(self, stream, action):
        """Queue a function on a late stream, as another library would queue a kernel."""
        with driver.context_for([], stream).current():
            self._queues.add(_stream(stream), action)

    def synchronize(self, stream=None):
        """Wait for one stream, or for the whole of the first GPU."""
        with driver.context_for([], stream or LEGACY).current():
            driver.call(*(("cuStreamSynchronize", stream) if stream else ("cuCtxSynchronize",)))

    def seen(self, call):
        return [event for event in self.events if event["call"] == call]

    def regions(self):
        """All the memory that is now allocated or adopted."""
        table = (ctypes.c_size_t * 4096)()
        count = library().fakeCudaRegions(table, len(table) // 2)
        return [_memory(table[2 * i], table[2 * i + 1]) for i in range(count) if table[2 * i + 1]]

    def _record_assembly(self, ptx, *args):
        assembly = self._assemble(ptx, *args)
        self._sources[assembly.cubin] = ptx, assembly.registers
        return assembly

    def _on_call(self, text):
        event = json.loads(text)
        if event["call"] == "query":  # Another thread polls, which must not change the order.
            task = self._recorded.get(event["event"])
            return driver.NOT_READY if task and not task.done else 0
        self.events.append(event)
        if code := self.refuse.get(event["call"]):
            return code
        try:
            if event["call"] == "load":
                self._load(event)
            else:
                self._queue(event)
        except BaseException as fault:  # It cannot pass through C, so `__exit__` raises it.
            self.faults.append(fault)
            return LAUNCH_FAILED
        return 0

    def _queue(self, event):
        match event:
            case {"call": "begin capture", "stream": stream}:
                self._captures[stream] = []
            case {"call": "end capture", "stream": stream, "graph": graph}:
                self._graphs[graph] = self._captures.pop(stream)
            case {"call": "launch", "stream": stream} if stream in self._captures:
                self._captures[stream].append(event)
            case {"call": "replay", "stream": stream, "graph": graph}:
                for launch in self._graphs[graph]:
                    self._queue(launch | {"stream": stream})
            case _ if self._queues:
                self._defer(event)
            case {"call": "launch"}:
                self._launch(event)

    def _defer(self, event):
        queues = self._queues
        stream = None if event.get("stream") is None else _stream(event["stream"])
        match event:
            case {"call": "launch"}:
                queues.add(stream, lambda: self._launch(event))
            case {"call": "record", "event": handle}:
                self._recorded[handle] = queues.add(stream, lambda: library().fakeCudaStamp(handle))
            case {"call": "wait", "event": handle} if handle in self._recorded:
                queues.add(stream, after=[self._recorded[handle]])
            case {"call": "sync", "event": handle} if handle in self._recorded:
                queues.finish(self._recorded[handle])
            case {"call": "sync", "stream": None}:
                queues.finish_all(_stream(LEGACY).device)
            case {"call": "sync", "stream": _}:
                queues.finish(queues.add(stream))
            case {"call": "free", "address": address}:
                queues.add(stream, lambda: library().fakeCudaRelease(address, True))
            case {"call": "set", "to": to, "value": value, "bytes": size}:
                queues.add(stream, lambda: _gpu_memory(to, size).fill(value))
            case {"call": "copy", "kind": "HtoD", "to": to, "from": source, "bytes": size}:
                staged = _memory(source, size).copy()
                queues.add(stream, lambda: np.copyto(_gpu_memory(to, size), staged))
            case {"call": "copy", "kind": "DtoD", "to": to, "from": source, "bytes": size}:
                queues.add(stream, lambda: np.copyto(*(_gpu_memory(x, size) for x in (to, source))))
            case {"call": "copy", "kind": "DtoH", "to": to, "from": source, "bytes": size}:
                queues.finish(queues.add(stream))
                np.copyto(_memory(to, size), _gpu_memory(source, size))

    def _launch(self, event):
        if self.simulate:
            with self._running:
                self._run(event)

    def _load(self, event):
        if event["kind"] == "ptx":
            ptx, registers = ctypes.string_at(event["image"]).decode(), 0
            if "setmaxnreg" in ptx:  # A real driver would assemble it; only here does that show.
                registers = self._assemble(ptx, "sm_90a").registers
        else:
            # The header holds the offsets of the last tables, so it vouches for the length.
            header = ctypes.string_at(event["image"], 64)
            sources = [
                source
                for cubin, source in list(self._sources.items())
                if cubin[:64] == header and cubin == ctypes.string_at(event["image"], len(cubin))
            ]
            if not sources:  # Another compiler's; it loads, but cannot be simulated.
                return
            ((ptx, registers),) = sources
        self._modules[event["module"]] = ptx
        library().fakeCudaDescribe(event["module"], ptx.encode(), self.registers or registers)

    def _run(self, event):
        from tests.stand_in.tensor_maps import read_map
        from tilec import sim
        from tilec.sim.tensor_map import decode_map

        def decode(raw):
            """The driver's maps may be in parameters or in memory, so they are read on use."""
            return decode_map(bytes(read_map(raw)))

        with mock.patch("tilec.sim.instructions.tma.decode_map", decode):
            sim.run_ptx(
                self._modules[event["module"]],
                grid=tuple(event["grid"]),
                block=tuple(event["block"]),
                cluster=tuple(event["cluster"]),
                args=list(map(bytes.fromhex, event["params"])),
                shared_bytes=event["shared"],
                entry=event["kernel"],
                memory=self.regions(),
            )


def _stream(handle):
    """What a handle means to this thread, in its current context."""
    device, blocks = library().fakeCudaStreamDevice(handle), library().fakeCudaStreamBlocks(handle)
    thread = threading.get_ident() if handle == PER_THREAD else None
    return Stream(device, handle or LEGACY, bool(blocks), thread)
