"""A launch that is settled but for its addresses and scalars.

A plan fixes the function, context, stream, grid, and each array's extents and strides. Parameters
live in a `Slot`, which the driver copies during the call. The driver takes a table of pointers, so
the slot is free to keep the values that vary at its front, where one `pack_into` sets them all:

    | 8 bytes for each leaf | the other parameters | tensor maps | table of pointers |

A plan holds no array, so keeping it keeps no memory alive.
"""

import contextlib
import struct
from collections.abc import Callable, Sequence
from typing import Any

from tilec.runtime import devices, parameters
from tilec.runtime.cuda import driver, streams, tensor_maps
from tilec.runtime.cuda.driver import Context, api, call
from tilec.runtime.cuda.loading import function_for
from tilec.runtime.cuda.tensor_maps import MAP_BYTES
from tilec.runtime.errors import TileDriverError
from tilec.runtime.parameters import POINTER, Grid, Leaf, views_in
from tilec.runtime.variants import Variant

CELL = 8  # Bytes for each parameter but a tensor map.
MAX_WORKSPACE_BYTES = 2**30
WRONG_CONTEXT = (201, 400)  # CUDA_ERROR_INVALID_CONTEXT and CUDA_ERROR_INVALID_HANDLE


class Slot:
    """The memory for the parameters of one launch at a time."""

    __slots__ = ("mapped", "maps", "memory", "table")

    def __init__(self, cells: bytes, order: Sequence[int], maps_at: int, map_count: int) -> None:
        maps_offset = -(-len(cells) // MAP_BYTES) * MAP_BYTES
        table_offset = maps_offset + map_count * MAP_BYTES
        buffer = parameters.host_buffer(table_offset + POINTER.size * (len(order) + map_count))
        base = buffer.ctypes.data
        self.memory = buffer.data
        self.memory[: len(cells)] = cells
        self.maps = [base + maps_offset + i * MAP_BYTES for i in range(map_count)]
        self.mapped = [0] * map_count  # The base address that each map now describes.
        pointers = [base + CELL * cell for cell in order]
        pointers[maps_at:maps_at] = self.maps
        struct.pack_into(f"{len(pointers)}Q", self.memory, table_offset, *pointers)
        self.table = base + table_offset if pointers else 0


class Plan:
    def __init__(
        self,
        context: Context,
        stream: int,
        grid: Grid,
        variant: Variant,
        leaves: Sequence[Leaf],
        overlap: bool = False,
    ) -> None:
        self.context, self.stream, self.overlap = context, stream, overlap
        self.program = variant.program(variant.options(devices.target_for(context.gpu)))
        self.function = function_for(self.program, context, stream)
        launched = parameters.launched_grid(self.program, grid, self._resident_blocks())
        self.config = self._configure(launched)
        self.workspace_bytes = launched[0] * self.program.workspace_bytes
        self._lay_out(variant, leaves, grid)

        self.encoders = [
            (recipe.param * CELL, tensor_maps.encoder(recipe, *views_in(leaves[recipe.param])))
            for recipe in self.program.tensor_maps
        ]
        self.list_tables = [
            (position * CELL, parameters.list_table(leaf))
            for position, leaf in enumerate(leaves)
            if isinstance(leaf, list)
        ]
        pending = {view.pending_on for leaf in leaves for view in views_in(leaf)}
        self.producers = [streams.handle_of(handle) for handle in pending - {None, stream}]
        # Whether the stream needs nothing but the launch itself.
        self.alone = not (self.list_tables or self.producers or self.workspace_bytes)
        # Threads take a slot from here and put it back, so no two ever fill the same one.
        self.free_slots: list[Slot] = []
        self._launch, self._get_context = api().cuLaunchKernelEx, api().cuCtxGetCurrent

    def _resident_blocks(self) -> int:
        program = self.program
        if not program.workspace_bytes:
            return 0
        with self.context.current():
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            each: int = call(query, self.function, program.threads, program.shared_bytes)
        affordable = MAX_WORKSPACE_BYTES // program.workspace_bytes
        return max(min(each * self.context.gpu.multiprocessors, affordable), 1)

    def _configure(self, grid: Grid) -> Any:
        config = api().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self.program.threads, 1, 1
        config.sharedMemBytes, config.hStream = self.program.shared_bytes, self.stream
        if self.overlap and self.context.gpu.sm >= 90:  # Elsewhere, kernels simply run in turn.
            attribute, names = api().CUlaunchAttribute(), api().CUlaunchAttributeID
            attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        return config

    def _lay_out(self, variant: Variant, leaves: Sequence[Leaf], grid: Grid) -> None:
        """Put each parameter in a cell; `_order` lists the cells as the entry takes them."""
        types = (value.type for value in variant.ir.body.args)
        packed = list(map(parameters.pack, leaves, types))
        cells = [fields[0] for fields in packed]
        self._order: list[int] = []
        for position, fields in enumerate(packed):
            self._order += [position, *range(len(cells), len(cells) + len(fields) - 1)]
            cells += fields[1:]
        self._maps_at, self._workspace_offset = len(self._order), len(cells) * CELL
        if self.workspace_bytes:
            fields = parameters.pack_workspace(0, grid)
            self._order += range(len(cells), len(cells) + len(fields))
            cells += fields
        self._cells = b"".join(cell.ljust(CELL, b"\0") for cell in cells)

    def new_slot(self) -> Slot:
        """A slot that holds the arguments from which this plan was made."""
        return Slot(self._cells, self._order, self._maps_at, len(self.encoders))

    def start(self, slot: Slot) -> None:
        """Queue the kernel, with the parameters that are in `slot`."""
        if int(self._get_context()[1] or 0) != self.context.handle:
            with self.context.current():
                return self.start(slot)
        if self.encoders:
            self._update_maps(slot)
        if not self.alone:
            return self._start_with_memory(slot)
        (status,) = self._launch(self.config, self.function, slot.table, 0)
        if status:
            raise self._failure(status)
        return None

    def _update_maps(self, slot: Slot) -> None:
        for i, (offset, encode) in enumerate(self.encoders):
            (address,) = POINTER.unpack_from(slot.memory, offset)
            if address != slot.mapped[i]:
                slot.mapped[i] = 0
                encode(slot.maps[i], address)
                slot.mapped[i] = address

    def _start_with_memory(self, slot: Slot) -> None:
        """Memory is allocated and freed in stream order, so launches never share or outlive it."""
        for producer in self.producers:
            streams.wait_for(producer, self.stream)
        with contextlib.ExitStack() as cleanup:

            def allocate(offset: int, size: int) -> int:
                address = int(call("cuMemAllocAsync", size, self.stream))
                cleanup.callback(api().cuMemFreeAsync, address, self.stream)
                POINTER.pack_into(slot.memory, offset, address)
                return address

            for offset, table in self.list_tables:
                streams.refuse_capture(self.stream, "a list of arrays", "pass them as a tuple")
                address = allocate(offset, table.nbytes)
                call("cuMemcpyHtoDAsync", address, table.ctypes.data, table.nbytes, self.stream)
            if self.workspace_bytes:
                allocate(self._workspace_offset, self.workspace_bytes)
            (status,) = self._launch(self.config, self.function, slot.table, 0)
        if status:
            raise self._failure(status)

    def bound(self, keep: object = None) -> Callable[[], None]:
        """A function that starts the launch from which this plan was made, and holds `keep`."""
        if not self.alone:
            return lambda _keep=keep: self.start(self.new_slot())  # type: ignore[misc]
        slot = self.new_slot()
        with self.context.current():
            self._update_maps(slot)
        launch, config, function, table = self._launch, self.config, self.function, slot.table

        def start(_keep: object = keep) -> None:
            # Asking for the context would cost a third of this call, and the driver refuses a
            # function from any other.
            if status := launch(config, function, table, 0)[0]:
                if status not in WRONG_CONTEXT:
                    raise self._failure(status)
                self.start(slot)

        return start

    def _failure(self, status: int) -> TileDriverError:
        return driver.failure(f"launching {self.program.symbol}", status)
