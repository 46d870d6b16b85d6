"""Runs one case on random data, and judges the result."""

import math
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

import tilec
from tilec.cli.conv import on_cpu
from tilec.cli.conv.cases import DTYPES, Case
from tilec.cli.conv.on_cpu import Array
from tilec.ops.convolution import directions, pieces
from tilec.ops.convolution.settings import Settings
from tilec.ops.execute import call_for, plan_for
from tilec.ops.operation import apply
from tilec.ops.plan import Planner
from tilec.runtime.libraries import ArrayLibrary

# Each direction's planner, and which of the input, the weights and the output it reads.
_DIRECTIONS: dict[str, tuple[Planner, tuple[int, int]]] = {
    "forward": (directions.plan_conv, (0, 1)),
    "data": (directions.plan_conv_backward_data, (2, 1)),
    "weight": (directions.plan_conv_backward_weight, (0, 2)),
}


@dataclass(frozen=True)
class Outcome:
    failure: str | None
    error: float | None = None  # The largest difference, over the largest right value.
    split: tuple[int, ...] = ()  # Into how many ranges the batch and each axis were cut.
    tflops: float | None = None


def verify(case: Case, max_bytes: int, on_device: bool) -> Outcome:
    try:
        return _verify(case, max_bytes, on_device)
    except (tilec.TileError, MemoryError) as error:
        return Outcome(str(error) or "out of memory")


def _verify(case: Case, max_bytes: int, on_device: bool) -> Outcome:
    p, dtype, (planner, read) = case.problem, DTYPES[case.dtype], _DIRECTIONS[case.direction]
    shapes = (
        (p.batch, p.groups * p.channels, *p.image),
        (p.groups * p.filters, p.channels, *p.taps),
        (p.batch, p.groups * p.filters, *p.outputs),
    )
    padded = shapes[0][1], *(axis.before + axis.size + axis.after for axis in p.axes)
    if (largest := max(map(math.prod, shapes if on_device else (*shapes, padded)))) > 2**40:
        raise MemoryError(f"an array of {largest} elements cannot be allocated")
    # This scale keeps the operands and their sums within the range of every dtype.
    terms = p.flops // 2 // math.prod(shapes[3 - sum(read)])
    arrays = [_noise(shapes[i], case.channels_last[i], terms**-0.25, dtype.numpy, i) for i in read]
    stride, dilation = zip(*((axis.stride, axis.dilation) for axis in p.axes), strict=True)
    padding = [(axis.before, axis.after) for axis in p.axes]
    settings = Settings(stride, padding, dilation, p.groups, max_bytes=max_bytes)
    named = {"data": {"input_shape": shapes[0]}, "weight": {"weight_shape": shapes[1]}}
    name, shape = planner.__name__.removeprefix("plan_"), named.get(case.direction, {})

    found = apply(name, arrays, settings=settings, **shape)
    if on_device:
        wide = [array.astype(np.float32) for array in arrays]
        right = apply(name, wide, settings=replace(settings, reference=True), **shape)
    else:
        right = getattr(on_cpu, case.direction)(p, *arrays)
    split = pieces.count_cuts(p, dtype.itemsize, settings.max_bytes, case.direction == "data")
    outcome = replace(judge(found, right, terms), split=split)
    if tilec.current_device().name != "cuda":
        return outcome
    plan = plan_for(call_for(planner, arrays, settings=settings, **shape))
    launches = plan.on(ArrayLibrary().buffers(plan, arrays))
    seconds = sum(tilec.benchmark(None, x.grid, x.kernel, x.args) for x in launches)
    return replace(outcome, tflops=p.flops / seconds / 1e12)


def _noise(shape: tuple[int, ...], last: bool, scale: float, dtype: Any, seed: int) -> Array:
    stored = (shape[0], *shape[2:], shape[1]) if last else shape
    values = np.random.default_rng(seed).standard_normal(stored, np.float32)
    values *= scale
    return np.moveaxis(values.astype(dtype), -1, 1) if last else values.astype(dtype)


def judge(found: Array, right: Array, terms: int) -> Outcome:
    """Each element may be off by one rounding to its dtype, and by the noise of a float32 sum."""
    info, size = ml_dtypes.finfo(found.dtype), np.abs(right)
    largest = float(size.max())
    # Tensor cores may keep fewer bits than float32 while they sum 8-bit products.
    noise = 2**-23 * (4 + math.sqrt(terms)) + (2**-11 if found.itemsize == 1 else 0)
    allowed = float(info.eps) / 2 * size + float(info.smallest_subnormal) / 2 + noise * largest
    difference = np.abs(found.astype(right.dtype) - right)
    wrong, error = ~(difference <= allowed), float(difference.max()) / (largest or 1)
    if not wrong.any():
        return Outcome(None, error)
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    first = f"{at} is {float(found[at]):.6g} and should be {right[at]:.6g}"
    failure = f"{wrong.sum()} of {wrong.size} elements are wrong; {first}"
    return Outcome(failure, error if math.isfinite(error) else None)
