"""What goes into the code generator and what comes out, as plain data that needs no LLVM."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from tilec.ir.types import ArrayType, ListType, Type

MAP_BYTES = 128
RAGGED_EXTENT = 2**30


class GridSize(IntEnum):
    """How much of the GPU a grid fills, at one block on each SM. Each size is compiled apart."""

    QUARTER = 0
    HALF = 1
    WHOLE = 2
    LARGE = 3

    @staticmethod
    def limits(multiprocessors: int) -> tuple[int, ...]:
        """The most blocks of each size but the last."""
        return multiprocessors // 4, multiprocessors // 2, multiprocessors

    @staticmethod
    def of(blocks: int, multiprocessors: int) -> "GridSize":
        return GridSize(sum(blocks > limit for limit in GridSize.limits(multiprocessors)))

    def blocks(self, multiprocessors: int) -> int:
        """Of a grid that stands for its size."""
        return max((*GridSize.limits(multiprocessors), 12 * multiprocessors)[self], 1)


@dataclass(frozen=True)
class Options:
    """The target and the hints. Hints never change what a kernel computes."""

    sm: int  # 80 for sm_80.
    opt_level: int = 3
    occupancy: int | None = None
    num_worker_warps: int | None = None
    num_ctas: int | None = None
    plain_grid: bool = False  # Whether the launcher starts just one block for each of the grid.
    schedule: int | None = None  # The candidate to try first, counting from the cheapest.
    grid_size: GridSize = GridSize.LARGE
    tensor_maps: bool = True  # False if the launcher passes none, as with exported kernels.
    bounded_waits: bool = False  # Trap instead of waiting for ever on an mbarrier.
    symbol: str | None = None  # The entry's name, if not derived from the kernel's.


@dataclass(frozen=True)
class TensorMapRecipe:
    """How the launcher describes an array, or a list, to TMA. Outside the array, it reads zeros.

    One map serves every slice along a `ragged_axis`. There it has `RAGGED_EXTENT` rows, and a
    kernel aims at the last of them, as many as its slice has, so TMA tests the slice's end. Two
    further axes lead to the true rows: one adds the slice's end, and one takes `RAGGED_EXTENT` rows
    off again, by a stride that makes the address wrap round at 2**64.
    """

    param: int  # Position among the IR kernel's parameters.
    axes: tuple[int, ...]  # All of the array's axes, outermost first; the last has a stride of 1.
    box: tuple[int, ...]  # Elements per copy, in the order of `axes`.
    swizzle: int  # 0, 32, 64 or 128 bytes.
    ragged_axis: int | None = None
    # For im2col: the lower corner, the upper corner and the stride of each axis but the first and
    # the last. The last two numbers of `box` are then its pixels and channels.
    windows: tuple[tuple[int, int, int], ...] = ()
    rounds: bool = False  # Whether it has the type TFLOAT32. Never so for an exported kernel.

    def dimensions(
        self, shape: Sequence[int], strides: Sequence[int], itemsize: int
    ) -> list[tuple[int, int, int]]:
        """The extent, the stride in bytes and the box for each axis of the map, outermost first."""
        # The driver asks for aligned strides even where an extent of 1 leaves them unused.
        steps = [step * itemsize if n > 1 else 16 for n, step in zip(shape, strides, strict=True)]
        steps[self.axes[-1]] = itemsize
        found = [
            (RAGGED_EXTENT if axis == self.ragged_axis else shape[axis], steps[axis], n)
            for axis, n in zip(self.axes, self.box, strict=True)
        ]
        if self.ragged_axis is None:
            return found
        step, extent = steps[self.ragged_axis], RAGGED_EXTENT + 1
        return [(extent, 2**64 // RAGGED_EXTENT - step, 1), (extent, step, 1), *found]


Kind = Literal[
    "scalar",  # As its dtype. A bool is one byte.
    "address",
    "extent",
    "stride",  # In elements.
    # A list's table holds each array's address, extents and strides as 64-bit words. From the next
    # multiple of 128 bytes follow its tensor maps: for each recipe in turn, a map per array.
    "table",
    "length",
    "tensor map",
    "workspace",
    # The user's, for a persistent kernel: any number of blocks along x share it out.
    "grid",
]


@dataclass(frozen=True)
class Parameter:
    """One parameter of the PTX entry."""

    kind: Kind
    source: int | None  # The parameter of the IR kernel that it comes from, if any.
    index: int  # The axis of an extent, a stride or the grid; or a map's place among the recipes.
    offset: int  # In a block where each parameter is aligned to its size.
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


def lay_out(
    types: Sequence[Type],
    recipes: Iterable[TensorMapRecipe] = (),
    has_workspace: bool = False,
    is_persistent: bool = False,
) -> tuple[Parameter, ...]:
    """The calling convention. For a vector and a float32:

    kind     address  extent  stride  scalar
    source   0        0       0       1
    offset   0        8       12      16
    """
    params: list[Parameter] = []

    def add(kind: Kind, source: int | None, size: int, indices: Iterable[int] = (0,)) -> None:
        for index in indices:
            end = params[-1].end if params else 0
            params.append(Parameter(kind, source, index, end + -end % size, size))

    for source, type in enumerate(types):
        if isinstance(type, ArrayType):
            add("address", source, 8)
            add("extent", source, type.index_dtype.itemsize, range(type.ndim))
            add("stride", source, type.index_dtype.itemsize, range(type.ndim))
        elif isinstance(type, ListType):
            add("table", source, 8)
            add("length", source, 4)
        else:
            add("scalar", source, type.dtype.itemsize)
    for number, recipe in enumerate(recipes):
        if isinstance(types[recipe.param], ArrayType):
            add("tensor map", recipe.param, MAP_BYTES, [number])
    if has_workspace:
        add("workspace", None, 8)
    if is_persistent:
        add("grid", None, 4, range(3))
    return tuple(params)


@dataclass(frozen=True)
class Remark:
    """One choice of the compiler, or one optimisation that it declined, with the reason."""

    text: str
    filename: str | None = None
    line: int | None = None
    declined: bool = False


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


@dataclass(frozen=True)
class Program:
    symbol: str
    target: str  # As in the PTX, such as "sm_90a".
    ptx: str
    llvm_ir: str
    threads: int
    shared_bytes: int  # All of it dynamic.
    params: tuple[Parameter, ...] = ()
    tensor_maps: tuple[TensorMapRecipe, ...] = ()
    workspace_bytes: int = 0  # For each launched block.
    # With warp specialisation, the registers per thread that the loaded function must start with.
    # With fewer, `setmaxnreg` would wait for ever.
    entry_registers: int | None = None
    remarks: tuple[Remark, ...] = ()
    split: int = 1  # The blocks that are launched along x for each of the grid.
    cluster: int = 1  # `split` if they are a cluster, which the PTX says itself.
    are_neighbours: bool = False  # If so, the `split` blocks stand for as many of the grid.

    @property
    def is_persistent(self) -> bool:
        return any(param.kind == "grid" for param in self.params)
