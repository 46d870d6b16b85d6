"""Runs a planner on real arrays. Every operation goes through `run`, and nothing else does I/O.

arrays -> OpCall (descriptions) -> LaunchSequence (buffers and launches) -> new arrays
"""

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilec.ops import tuner
from tilec.ops.plan import GpuModel, Keywords, OpCall, Plan, Planner
from tilec.runtime import TileArgumentError, devices
from tilec.runtime.arrays import is_torch
from tilec.runtime.cuda import driver, warm
from tilec.runtime.libraries import ArrayLibrary, Torch


def library_of(arrays: Sequence[Any]) -> ArrayLibrary:
    """The one library of all the arrays. Any but the first may be None."""
    kinds = [_library_type(x) for i, x in enumerate(arrays) if x is not None or i == 0]
    if len(set(kinds)) > 1:
        names = ", ".join(kind.name for kind in kinds)
        raise TileArgumentError(f"the arrays must be of one library, but are of {names}")
    return kinds[0](arrays) if kinds else ArrayLibrary()


def _library_type(array: Any) -> type[ArrayLibrary]:
    if isinstance(array, np.ndarray):
        return ArrayLibrary
    if is_torch(array):
        return Torch
    if "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array):
        from tilec.jax.ffi import Jax

        return Jax
    kind = "None" if array is None else f"a value of type {type(array).__name__}"
    raise TileArgumentError(f"an operation takes NumPy, torch or JAX arrays, not {kind}")


def current_model(ordinal: int | None = None) -> GpuModel:
    """Where a launch would run now, for arrays on the host or on the GPU with this ordinal."""
    device, level = devices.current_device(), devices.max_opt_level()
    if device.kind != "cuda":
        return GpuModel("estimate", device.sm, device.multiprocessors, level)
    gpu = driver.default_gpu() if ordinal is None else driver.gpus()[ordinal]
    return GpuModel(gpu.name, devices.target_for(gpu), gpu.multiprocessors, level)


def call_for(planner: Planner, arrays: Sequence[Any], **options: Any) -> OpCall:
    """Describe a call. It touches no memory, and each option must be hashable."""
    library, numbers = library_of(arrays), itertools.count()
    target = current_model(library.gpu())
    inputs = tuple(None if x is None else library.describe(x, next(numbers)) for x in arrays)
    return OpCall(planner, inputs, tuple(options.items()), target, library.is_deterministic())


@functools.lru_cache(maxsize=1024)
def plan_for(call: OpCall, only_first: bool = False) -> Plan:
    """With the tile sizes that tuning has stored for this call, if there are any."""
    return call.plan(tuner.stored_choice(call), only_first)


def run(
    library: ArrayLibrary,
    planner: Planner,
    arrays: Sequence[Any],
    options: Keywords,
    only_first: bool = False,
) -> list[Any]:
    """Plan, allocate and launch. Gives all the planner's results, or `only_first`."""
    purpose, is_tuning = (planner, options, only_first), tuner.is_on()
    if not is_tuning and (found := library.repeat(purpose, arrays)):
        return found
    arrays = [None if x is None else library.accept(x) for x in arrays]
    call = call_for(planner, arrays, **dict(options))
    plan = plan_for(call, only_first)
    _check_values(library, plan, [x for x in arrays if x is not None])
    if is_tuning and (real := library.in_memory(arrays)) and tuner.search(call, *real):
        plan_for.cache_clear()
        warm.sequences.clear()
        plan = plan_for(call, only_first)
    return library.run(plan, arrays, purpose=purpose)


def _check_values(library: ArrayLibrary, plan: Plan, buffers: Sequence[Any]) -> None:
    """Only on the host: to read a GPU's memory would be to wait for all its work."""
    for check, numbers in plan.checks:
        given = [None if i is None else buffers[i] for i in numbers]
        if library.in_memory(()) and all(x is None or _is_on_host(x) for x in given):
            check(*(x if x is None else np.asarray(x) for x in given))


def _is_on_host(array: Any) -> bool:
    if is_torch(array):
        return bool(array.device.type == "cpu" and not array.is_cuda)
    if isinstance(array, np.ndarray):
        return True
    is_traced = isinstance(array, sys.modules["jax"].core.Tracer)
    return not is_traced and all(device.platform == "cpu" for device in array.devices())
