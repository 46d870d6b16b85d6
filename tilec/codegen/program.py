"""What goes into the code generator and what comes out, as plain data that needs no LLVM.

The parameters of the PTX entry are, in order:

- for each parameter of the IR kernel: a scalar as its dtype (a bool is one byte); an array as its
  base pointer, extents and strides in elements; a list as a pointer and an int32 length, where the
  pointer addresses those same array fields, each widened to 64 bits;
- 128 bytes for each of `tensor_maps` that describes an array. Those that describe a list follow
  its table instead, from the next multiple of 128 bytes: for each recipe in turn, a map per array;
- if `workspace_bytes` is not zero, a pointer to that many bytes for each launched block, then the
  three extents of the user's grid as int32. The launch is then one-dimensional, with any number
  of blocks, and they share out the grid among themselves.
"""

from dataclasses import dataclass

MAP_BYTES = 128


@dataclass(frozen=True)
class Options:
    """The target and the hints. Hints never change what a kernel computes."""

    sm: int  # 80 for sm_80.
    opt_level: int = 3
    occupancy: int | None = None
    num_worker_warps: int | None = None
    tensor_maps: bool = True  # False if the launcher passes none, as with exported kernels.
    bounded_waits: bool = False  # Trap instead of waiting for ever on an mbarrier.
    symbol: str | None = None  # The entry's name, if not derived from the kernel's.


@dataclass(frozen=True)
class TensorMapRecipe:
    """How the launcher describes an array, or a list, to TMA. Outside the array, it reads zeros."""

    param: int  # Position among the IR kernel's parameters.
    axes: tuple[int, ...]  # All of the array's axes, outermost first; the last has a stride of 1.
    box: tuple[int, ...]  # Elements per copy, in the order of `axes`.
    swizzle: int  # 0, 32, 64 or 128 bytes.


@dataclass(frozen=True)
class Remark:
    """One choice of the compiler, or one optimisation that it declined, with the reason."""

    text: str
    filename: str | None = None
    line: int | None = None
    declined: bool = False


@dataclass(frozen=True)
class Program:
    symbol: str
    target: str  # As in the PTX, such as "sm_90a".
    ptx: str
    llvm_ir: str
    threads: int
    shared_bytes: int  # All of it dynamic.
    tensor_maps: tuple[TensorMapRecipe, ...] = ()
    workspace_bytes: int = 0
    # With warp roles, the registers per thread that the loaded function must have at entry.
    # With fewer, `setmaxnreg` would wait for ever.
    entry_registers: int | None = None
    remarks: tuple[Remark, ...] = ()
