"""`run_ptx`: check a launch against its kernel, lay out its memory, and run it."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tilec.sim.counters import Counters, Meter
from tilec.sim.errors import SimError
from tilec.sim.grid import run_grid
from tilec.sim.lanes import Array
from tilec.sim.machine.batch import Dim3, Launch
from tilec.sim.machine.host_memory import HostMemory
from tilec.sim.program import Program, load_program
from tilec.sim.ptx.floats import FORMATS
from tilec.sim.ptx.syntax import Variable
from tilec.sim.ptx.types import UNSIGNED
from tilec.sim.tensor_map import TensorMap
from tilec.sim.variables import Variables, aligned_zeros

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK, MAX_THREADS = (1024, 1024, 64), 1024
MAX_CLUSTER = 16  # blocks; more than 8 are not portable
MAX_SHARED_BYTES = 227 * 1024  # the most that any GPU gives a block


def run_ptx(
    ptx: str,
    *,
    grid: Sequence[int],
    block: Sequence[int],
    args: Sequence[Any],
    shared_bytes: int = 0,
    check: bool = True,
    seed: int = 0,
    entry: str | None = None,
    cluster: Sequence[int] | None = None,
    resident: int | None = None,
    memory: Iterable[Array] = (),
) -> Counters:
    """Run any compiler's PTX on the CPU, and check it for faults and races.

    Args:
        ptx: The module's text.
        grid: One to three sizes, in blocks.
        block: One to three sizes, in threads, which must agree with `.reqntid` and `.maxntid`.
        args: One per parameter. A NumPy array is passed as its address and updated in place; it may
            be strided, read-only, empty, or overlap another. A scalar is converted to the
            parameter's type, and a float for an untyped one to a float of its width. `bytes` are
            the parameter's raw bytes, and a `TensorMap` fills one of 128.
        shared_bytes: Dynamic shared memory per block.
        check: Whether to look for races and missing waits. Bounds are always checked.
        seed: 0 runs the warps in step. Any other value shuffles them, at the start and after each
            barrier, and the order of atomics. A loop of many hundred trips goes on in step.
        entry: The kernel's name, if the module has several.
        cluster: The shape of a cluster, in blocks, for a kernel with no `.reqnctapercluster`. The
            grid must be a multiple of it.
        resident: How many clusters start together; no more run at once. A kernel with
            `clusterlaunchcontrol.try_cancel` gets a third of its grid by default, up to 256, so
            that it has work to take over.
        memory: Further arrays that the kernel may reach, through addresses in raw bytes or in other
            arrays.

    Returns:
        What the run cost.

    Raises:
        SimError: The PTX cannot be read, the launch does not fit it, or it met a fault.

    Example:
        ```python
        ptx = '''.version 8.0
        .target sm_80
        .address_size 64
        .entry count(.param .u64 total) {
          .reg .b64 %at;
          ld.param.u64 %at, [total];
          red.global.add.u32 [%at], 1;
          ret;
        }'''
        total = np.zeros(1, np.uint32)
        ct.sim.run_ptx(ptx, grid=(2,), block=(32,), args=[total])
        assert total[0] == 64
        ```
    """
    program = load_program(ptx, entry)
    grid3, block3 = _shape("grid", grid, MAX_GRID), _shape("block", block, MAX_BLOCK)
    _check_block(program, block3)
    cluster3 = _cluster_shape(program, cluster, grid3)
    if resident is not None and resident < 1:
        raise SimError(f"`resident` must be at least 1, not {resident}")
    parameters, arrays = _pack_parameters(program, args)
    arrays += [(f"memory[{i}]", array) for i, array in enumerate(memory)]

    variables = Variables(program)
    total_shared = (
        variables.dynamic_start + shared_bytes if shared_bytes else variables.static_bytes
    )
    if shared_bytes < 0 or total_shared > MAX_SHARED_BYTES:
        raise SimError(f"a block cannot have {total_shared} bytes of shared memory")
    registers = program.file.initial.copy()
    for (variable, bits), slot in program.file.addresses.items():
        registers[slot] = np.array([variables.address(variable)], UNSIGNED[bits])

    launch = Launch(
        sm=program.module.sm,
        grid=grid3,
        block=block3,
        cluster=cluster3,
        dynamic_shared_bytes=shared_bytes,
        shared_bytes=total_shared,
        local_bytes=program.local_bytes,
        max_registers=next(iter(program.kernel.directives.get("maxnreg", ())), None),
        wgmma_registers=program.wgmma_registers,
        opcodes=program.opcodes,
        registers=registers,
        shared_addresses=[n for (x, _), n in program.file.addresses.items() if x.space == "shared"],
        parameters=parameters,
        constants=[parameters, *(x for _, x in variables.arrays if not x.flags.writeable)],
        host=HostMemory([("the parameters", parameters), *arrays, *variables.arrays]),
        meter=Meter(),
        check=check,
        shuffle=np.random.default_rng(seed) if seed else None,
    )
    with np.errstate(all="ignore"):  # overflow and NaN are ordinary results on a GPU
        executed = run_grid(program, launch, resident)
    counts = [(b.sites, warps) for b, warps in zip(program.blocks, executed, strict=True) if warps]
    return Counters(counts, launch.meter.traffic)


def _shape(name: str, sizes: Sequence[int], limits: Dim3) -> Dim3:
    fits = all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=False))
    if not (1 <= len(sizes) <= 3 and fits):
        raise SimError(f"the {name} must be one to three sizes from 1 to {limits}, not {sizes}")
    x, y, z, *_ = (*map(int, sizes), 1, 1)
    return x, y, z


def _check_block(program: Program, block: Dim3) -> None:
    directives = program.kernel.directives
    if "reqntid" in directives and (*directives["reqntid"], 1, 1)[:3] != block:
        raise SimError(f"the block is {block}, but the kernel has .reqntid {directives['reqntid']}")
    limit = min(math.prod(directives.get("maxntid", [MAX_THREADS])), MAX_THREADS)
    if math.prod(block) > limit:
        raise SimError(f"the block is {block}, but .maxntid or the hardware allows {limit} threads")


def _cluster_shape(program: Program, given: Sequence[int] | None, grid: Dim3) -> Dim3:
    directives, limits = program.kernel.directives, (MAX_CLUSTER,) * 3
    required = directives.get("reqnctapercluster")
    if "explicitcluster" in directives and not (given or required):
        raise SimError("the kernel has .explicitcluster, but nothing gives the cluster's shape")
    shape = _shape("cluster", given or required or (1,), limits)
    if required and _shape("cluster", required, limits) != shape:
        raise SimError(f"the cluster is {shape}, but the kernel has .reqnctapercluster {required}")
    most = min(
        [MAX_CLUSTER if program.module.sm >= 90 else 1, *directives.get("maxclusterrank", ())]
    )
    if math.prod(shape) > most:
        raise SimError(f"the cluster is {shape}, but .maxclusterrank or the target allows {most}")
    if any(n % size for n, size in zip(grid, shape, strict=True)):
        raise SimError(f"the grid {grid} counts blocks, and is no multiple of the cluster {shape}")
    return shape


def _pack_parameters(
    program: Program, args: Sequence[Any]
) -> tuple[Array, list[tuple[str, Array]]]:
    """The bytes of all the parameters, and the arrays among the arguments."""
    declared = program.kernel.parameters
    if len(args) != len(declared):
        raise SimError(f"`{program.kernel.name}` takes {len(declared)} arguments, not {len(args)}")
    packed, arrays = aligned_zeros(program.parameter_bytes, 128), []
    for i, (arg, parameter) in enumerate(zip(args, declared, strict=True)):
        if isinstance(arg, np.ndarray | TensorMap):
            arrays.append((f"argument {i}", arg.array if isinstance(arg, TensorMap) else arg))
        data = _argument_bytes(arg, parameter)
        if data is None or len(data) != parameter.size:
            shown = repr(arg) if isinstance(arg, numbers.Number) else f"a {type(arg).__name__}"
            raise SimError(
                f"argument {i} is {shown}, which does not fit the parameter `{parameter.name}` "
                f"(.{parameter.type}, {parameter.size} bytes)"
            )
        packed[program.parameter_offsets[i] :][: len(data)] = np.frombuffer(data, np.uint8)
    packed.flags.writeable = False
    return packed, arrays


def _argument_bytes(arg: Any, parameter: Variable) -> bytes | None:
    size = parameter.size
    if isinstance(arg, bytes | bytearray | TensorMap):
        return bytes(arg)
    if isinstance(arg, np.ndarray):
        return int(arg.ctypes.data).to_bytes(8, "little")
    whole = isinstance(arg, int | np.integer | np.bool_)
    if not whole and not isinstance(arg, float | np.generic):
        return None
    if parameter.type in FORMATS:
        return bytes(FORMATS[parameter.type].encode(np.array([arg], np.float64)).tobytes())
    if whole:
        fits = -(256**size) // 2 <= int(arg) < 256**size
        return (int(arg) % 256**size).to_bytes(size, "little") if fits else None
    # LLVM declares a float parameter by its width alone.
    if isinstance(arg, np.generic) and arg.itemsize == size:
        return arg.tobytes()
    return np.array(arg, f"f{size}").tobytes() if size in (2, 4, 8) else None
