"""A launch's grid and arguments as the PTX entry takes them, by the table `Program.params`.

The GPU and the simulator both receive what this module makes.
"""

import itertools
import math
import operator
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from tilec.codegen.program import MAP_BYTES, Parameter, Program, TensorMapRecipe, lay_out
from tilec.ir.types import Type
from tilec.runtime.arrays import View
from tilec.runtime.errors import TileArgumentError, brief

# One run-time argument, parallel to a parameter of the IR kernel.
Leaf = np.generic | View | list[View]
Grid = tuple[int, int, int]

GRID_LIMITS = (2**31 - 1, 65535, 65535)
# Every GPU takes 4096 bytes of parameters. The rest is kept for those of a workspace.
MAX_PARAMETER_BYTES = 4064
POINTER = struct.Struct("Q")
ALIGNMENT = 256  # Of the memory that CUDA allocates.


def read_grid(grid: Any) -> Grid:
    try:
        extents = [operator.index(n) for n in itertools.islice(grid, 4)]
        # An empty iterator has more likely been used up than meant as one block.
        fits = len(extents) <= 3 and (bool(extents) or isinstance(grid, tuple | list))
    except TypeError:
        fits = False
    is_ordered = isinstance(grid, tuple) or not isinstance(grid, Set | Mapping | bytes)
    if not (fits and is_ordered):
        wanted = "() or a tuple of one to three integers"
        hint: str | None = "write (n,) for n blocks, and count them with tilec.cdiv or //"
        raise TileArgumentError(f"the grid must be {wanted}, not {brief(grid)}", hint=hint)
    x, y, z = *extents, *[1] * (3 - len(extents))
    for axis, (extent, limit) in enumerate(zip((x, y, z), GRID_LIMITS, strict=True)):
        if not 0 <= extent <= limit:
            problem = f"axis {axis} of the grid is {brief(extent)}, outside 0 to {limit}"
            hint = "put the longest extent on axis 0" if axis and extent > 0 else None
            raise TileArgumentError(problem, hint=hint)
    return x, y, z


def views_in(leaf: Leaf) -> list[View]:
    return [leaf] if isinstance(leaf, View) else leaf if isinstance(leaf, list) else []


def map_views(leaves: Sequence[Leaf], change: Callable[[View], Any]) -> list[Any]:
    def apply(leaf: Leaf) -> Any:
        if isinstance(leaf, list):
            return [change(view) for view in leaf]
        return change(leaf) if isinstance(leaf, View) else leaf

    return [apply(leaf) for leaf in leaves]


def list_table(
    program: Program,
    param: Parameter,
    leaves: Sequence[Any],
    encode: Callable[[TensorMapRecipe, View], bytes],
) -> np.ndarray[Any, Any]:
    """The memory that a list parameter points to: the arrays' fields, then their tensor maps."""
    views = leaves[param.source or 0]
    fields = np.array([(v.address, *v.shape, *v.strides) for v in views], np.uint64).tobytes()
    maps = [
        encode(r, view) for r in program.tensor_maps if r.param == param.source for view in views
    ]
    contents = b"".join([fields, bytes(-len(fields) % MAP_BYTES), *maps])
    table = host_buffer(len(contents))
    table[:] = np.frombuffer(contents, np.uint8)
    return table


def pack(program: Program, leaves: Sequence[Any], grid: Grid) -> bytes:
    """The parameters at their offsets. Tables, maps and a workspace are left to the device."""
    block = b""
    for param in program.params:
        leaf: Any = None if param.source is None else leaves[param.source]
        match param.kind:
            case "scalar":
                number = int.from_bytes(leaf.tobytes(), "little")
            case "address":
                number = leaf.address
            case "extent":
                number = leaf.shape[param.index]
            case "stride":
                number = leaf.strides[param.index]
            case "length":
                number = len(leaf)
            case "grid":
                number = grid[param.index]
            case _:
                number = 0
        block = block.ljust(param.offset, b"\0") + number.to_bytes(param.size, "little")
    return block


def split(params: Iterable[Parameter], block: bytes) -> list[bytes]:
    return [block[param.offset : param.end] for param in params]


def room_left(kernel: str, types: Iterable[Type]) -> int:
    """The bytes that parameters of these types leave free."""
    total = max((param.end for param in lay_out(list(types))), default=0)
    if total > MAX_PARAMETER_BYTES:
        raise TileArgumentError(
            f"the arguments of kernel {kernel} take {total} bytes, "
            f"but a launch can pass {MAX_PARAMETER_BYTES}",
            hint="pass many arrays as a list instead of a tuple, and many numbers as an array",
        )
    return MAX_PARAMETER_BYTES - total


def launched_grid(program: Program, grid: Grid, resident_blocks: int) -> Grid:
    """Of a persistent kernel, only as many blocks start as can run at once."""
    most = max(resident_blocks // program.split, 1)
    x, y, z = (min(math.prod(grid), most), 1, 1) if program.is_persistent else grid
    return x * program.split, y, z


def host_buffer(size: int, phase: int = 0) -> np.ndarray[Any, Any]:
    """`size` bytes whose address is `phase` past a multiple of `ALIGNMENT`."""
    raw = np.empty(size + ALIGNMENT, np.uint8)
    return raw[(phase - raw.ctypes.data) % ALIGNMENT :][:size]
