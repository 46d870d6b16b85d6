"""Starts one compiled kernel in one context, given a block that holds its grid and parameters.

`native` makes the call to the driver. Whatever else a launch needs in its stream is done here. A
launcher holds no array, so keeping it keeps no memory alive.
"""

import contextlib
import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from tilec.codegen.program import GridSize, Parameter
from tilec.runtime import devices, forking, jit, parameters
from tilec.runtime.arrays import View, exported_among, view_of
from tilec.runtime.cuda import driver, exports, memory, native, streams, tensor_maps
from tilec.runtime.cuda.driver import Context, api, call
from tilec.runtime.cuda.loading import function_for
from tilec.runtime.cuda.native import GRID_BYTES
from tilec.runtime.parameters import POINTER, Grid, Leaf, views_in
from tilec.runtime.variants import Variant

MAX_WORKSPACE_BYTES = 2**30
MAPS_KEPT = 1024  # For one tensor map of one launcher.
GRID = struct.Struct("3Q")
# Each user of `native.recall` begins its keys with a number of its own.
numbers = itertools.count(len(native.KINDS))


@functools.cache
def compiled() -> Callable[[str, Any], Callable[..., Any]]:
    """Gives a function of `native`, by its name and its first argument."""
    with forking.generating:
        return jit.compile_modules(*native.MODULES, cuda=ctypes.CDLL(driver.LIBRARY))


class Launcher:
    def __init__(
        self,
        context: Context,
        stream: int,
        grid: Grid,
        variant: Variant,
        leaves: Sequence[Leaf],
        dependent_launch: bool = False,
    ) -> None:
        self.context, self.stream = context, stream
        gpu = context.gpu
        options = variant.options(devices.target_for(gpu), grid, gpu.multiprocessors)
        if options.sm != gpu.sm and options.sm >= 90:  # Level 3 has forms for one chip alone.
            options = replace(options, opt_level=min(options.opt_level, 2))
        self.program = program = variant.program(options)
        # It serves the grids that lie between the same two of these numbers of blocks.
        self.grid_limits = GridSize.limits(gpu.multiprocessors) if variant.minds_the_grid else ()
        self.function = function_for(program, context, stream)
        # That of the launch from which it is made.
        self.block = GRID.pack(*grid) + parameters.pack(program, leaves, grid)
        self._resident_blocks = self._count_resident_blocks()
        self._list_tables = {p: self._list_table(p, leaves) for p in self._params("table")}
        views = [view for leaf in leaves for view in views_in(leaf)]
        # The copy of a host tensor is on the GPU too, but torch's allocator for it is the host's.
        tensors = [v.tensor for v in views if v.tensor is not None and v.tensor.is_cuda]
        self._tensor_device = tensors[0].device if tensors else None
        self._other_streams = {
            v.own_stream: v.name for v in views if v.own_stream and v.own_stream != stream
        }
        # Whether the stream needs nothing but the launch itself.
        self.is_alone = not (
            self._list_tables
            or self._other_streams
            or program.workspace_bytes
            or exported_among(views)
        )
        # Programmatic dependent launch. Memory from the stream's pool may be the very memory that
        # the kernel ahead still uses, so then, as before sm_90, kernels simply run in turn.
        self._config = self._configure(dependent_launch and self.is_alone and context.gpu.sm >= 90)
        maps = [self._map(param, leaves) for param in self._params("tensor map")]
        table = native.Table(
            context=context.handle,
            function=int(self.function),
            config=self._config.getPtr(),
            its_stream=stream,
            block_bytes=len(self.block),
            param_count=len(program.params),
            param_offsets=[GRID_BYTES + param.offset for param in program.params],
            split=program.split,
            resident=max(self._resident_blocks // program.split, 1),
            grid_offset=next((GRID_BYTES + param.offset for param in self._params("grid")), 0),
            map_count=len(maps),
            maps=maps,
            fail=self._fail,
            start_in_python=None if self.is_alone else self._start_again,
        )
        self.table = jit.Block(table)
        self._queue = compiled()("start", self.table)

    def _params(self, kind: str) -> list[Parameter]:
        return [param for param in self.program.params if param.kind == kind]

    def _count_resident_blocks(self) -> int:
        program = self.program
        if not program.is_persistent:
            return 0
        with self.context.current():
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            each: int = call(query, self.function, program.threads, program.shared_bytes)
        affordable = MAX_WORKSPACE_BYTES // max(program.workspace_bytes, 1)
        return max(min(each * self.context.gpu.multiprocessors, affordable), 1)

    def _configure(self, starts_early: bool) -> Any:
        """All but the grid and the stream."""
        config = api().CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = self.program.threads, 1, 1
        config.sharedMemBytes = self.program.shared_bytes
        if starts_early:
            attribute, names = api().CUlaunchAttribute(), api().CUlaunchAttributeID
            attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        return config

    def _list_table(self, param: Parameter, leaves: Sequence[Leaf]) -> Any:
        with self.context.current():
            return parameters.list_table(self.program, param, leaves, tensor_maps.encode)

    def _map(self, param: Parameter, leaves: Sequence[Leaf]) -> native.Map:
        recipe = self.program.tensor_maps[param.index]
        (view,) = views_in(leaves[recipe.param])
        name, dtype, rank = view.name, view.dtype, len(view.shape)
        fields = [
            p for p in self.program.params if p.source == recipe.param and p.kind != param.kind
        ]
        first, size = fields[0].offset, fields[-1].end - fields[0].offset

        @functools.lru_cache(MAPS_KEPT)
        def encode(key: bytes, _: None) -> bytes:
            given = bytes(first) + key[-size:]  # The key ends with this part of the parameters.
            address, *sizes = (int.from_bytes(x, "little") for x in parameters.split(fields, given))
            array = View(name, address, tuple(sizes[:rank]), tuple(sizes[rank:]), dtype, None)
            return key + tensor_maps.encode(recipe, array)

        offsets = GRID_BYTES + param.offset, GRID_BYTES + first
        return native.Map(next(numbers), *offsets, size // jit.WORD, encode)

    def start(
        self,
        block: bytes,
        moves: bytes,
        stream: int,
        addresses: tuple[int, ...],
        exported: Sequence[View] = (),
    ) -> None:
        """As `native.start`. The kernel takes its turn in each array's own stream, with its tables
        and workspace, and `exported` is kept until it has run.
        """
        with self.context.current():
            for own, name in self._other_streams.items():
                streams.wait_for(own, stream, name)
            with contextlib.ExitStack() as cleanup:
                self._queue(self._with_memory(block, stream, cleanup), moves, stream, addresses)
            if exported:
                exports.hold(exported, self.context.handle, stream)
            if self._other_streams:
                streams.order(stream, self._other_streams)

    def _with_memory(self, given: bytes, stream: int, cleanup: contextlib.ExitStack) -> bytes:
        """The block, with the addresses of tables and a workspace that last for one launch."""
        block = bytearray(given)

        def allocate(param: Parameter, size: int) -> int:
            if self._tensor_device and stream == streams.torch_stream(self.context.gpu.ordinal):
                address = memory.allocate_in_torch(self._tensor_device, size, cleanup)
            else:
                address = memory.allocate_for_stream(self.context, stream, size, cleanup)
            POINTER.pack_into(block, GRID_BYTES + param.offset, address)
            return address

        for param, table in self._list_tables.items():
            streams.refuse_capture(stream, "a list of arrays", "pass them as a tuple")
            address = allocate(param, table.nbytes)
            call("cuMemcpyHtoDAsync", address, table.ctypes.data, table.nbytes, stream)
        for param in self._params("workspace"):
            grid: Any = GRID.unpack_from(block)
            launched = parameters.launched_grid(self.program, grid, self._resident_blocks)
            allocate(param, launched[0] * self.program.workspace_bytes)
        return bytes(block)

    def _start_again(self, block: bytes, arrays: list[Any]) -> None:
        exported = exported_among([x for x in arrays if isinstance(x, View)])
        self.start(block, b"", self.stream, (), exported)

    def bound(self, views: Sequence[View] = ()) -> Callable[[], None]:
        """A function that starts the launch from which this was made, and holds `views`."""
        exported = exported_among(views)

        def start(_keep: object = views) -> None:
            for view in exported:  # Only a new export makes its library order its latest work.
                view_of(view.exporter, view.name, self.stream)
            self.start(self.block, b"", self.stream, (), exported)

        def start_alone(_keep: object = views) -> None:
            self._queue(self.block, b"", self.stream, ())

        return start_alone if self.is_alone else start

    def on_buffers(self, places: Sequence[tuple[int, int]]) -> Callable[[int, Any], None]:
        """A function of a stream and buffers' addresses, given each array's buffer and offset."""
        return functools.partial(self.starter, self.block, self.moves(places))

    def moves(self, places: Sequence[tuple[int, int]]) -> bytes:
        pairs = zip(self._params("address"), places, strict=True)
        return jit.pack(n for param, place in pairs for n in (GRID_BYTES + param.offset, *place))

    @property
    def starter(self) -> Callable[..., None]:
        """The quickest function that does what `start` does."""
        return self._queue if self.is_alone else self.start

    def _fail(self, status: int) -> NoReturn:
        raise driver.failure(f"launching {self.program.symbol}", status)
