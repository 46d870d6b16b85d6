"""`atom` and `red`. Threads that hit one address take effect one after another."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilec.sim.instructions.decoding import REDUCTIONS, Instruction, rule
from tilec.sim.instructions.memory import Ordering, cache_hints, vector_length
from tilec.sim.lanes import Array
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.ptx.floats import FORMATS
from tilec.sim.ptx.types import BITS, integer_dtype

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **REDUCTIONS,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}
_FLOAT_OPERATIONS: dict[str, Callable[..., Any]] = {"add": np.add, "min": np.fmin, "max": np.fmax}
_TYPES = ("b16", "b32", "b64", "u32", "u64", "s32", "s64")
_FLOAT_TYPES = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f64")


@rule("atom", "red")
def atomic(ins: Instruction) -> Step:
    t, count, space = ins.need(*_TYPES, *_FLOAT_TYPES), vector_length(ins), ins.space("global")
    operations = _FLOAT_OPERATIONS if t in FORMATS else _OPERATIONS
    name = ins.need(*operations)
    ordering = Ordering.take(ins, ins.take("relaxed", "acquire", "release", "acq_rel") or "relaxed")
    dtype, size = FORMATS[t].dtype if t in FORMATS else integer_dtype(t), BITS[t] // 8 * count
    if t in _FLOAT_TYPES[:4]:
        ins.need("noftz")
    returns, arity = ins.name == "atom", 2 if name == "cas" else 1
    texts = ins.operands(returns + 1 + arity + cache_hints(ins))
    where = ins.address(texts[returns], space)
    sources = [ins.sources(text, t, count) for text in texts[returns + 1 :][:arity]]
    targets = ins.targets(texts[0], t, count) if returns else []
    flushes = t == "f32" and name == "add" and space not in ("shared", "cluster")

    def step(batch: Batch) -> None:
        def update(threads: Array, location: Array, held: Array) -> tuple[Array, Array, Array]:
            operands = [
                np.stack([batch.full(s)[threads] for s in slots], 1).view(dtype)
                for slots in sources
            ]
            turn = np.arange(len(threads))
            if batch.launch.shuffle:
                batch.launch.shuffle.shuffle(turn)
            order = turn[np.argsort(location[turn], kind="stable")]
            old, operation = held.view(dtype), operations[name]
            if flushes and (_is_tiny(old) or _is_tiny(operands[0])):
                operation = _add_flushing
            seen, left = _in_turn(operation, order, location, old, operands)
            return seen.view(np.uint8), left.view(np.uint8), order

        address = where.of(batch)
        ordering.before_write(batch)
        seen = batch.spaces[where.space].update(batch.site, batch.lanes, address, size, update)
        ordering.wrote(batch, address)
        if targets:
            batch.put_all(targets, seen.view(f"u{BITS[t] // 8}").T)
            ordering.read(batch, address)

    return step


def reduce_rows(name: str, t: str, location: Array, held: Array, data: Array) -> Array:
    """What rows of global memory are left with, once each row of `data` has been applied."""
    dtype = FORMATS[t].dtype if t in FORMATS else integer_dtype(t)
    operation = (_FLOAT_OPERATIONS if t in FORMATS else _OPERATIONS)[name]
    if t == "f32":  # which can only be added
        operation = _add_flushing
    order = np.argsort(location, kind="stable")
    _, left = _in_turn(operation, order, location, held.view(dtype), [data.view(dtype)])
    return left.view(np.uint8)


def _add_flushing(old: Array, value: Array) -> Array:
    """In global memory, float32 addition flushes subnormal operands and results."""
    flush = FORMATS["f32"].flush
    return flush(flush(old) + flush(value))


def _is_tiny(values: Array) -> bool:
    """Whether a sum could be subnormal. Larger values are multiples of the least normal one."""
    return bool(((np.abs(values) < 2.0**-103) & (values != 0)).any())


def _in_turn(
    operation: Callable[..., Any], order: Array, location: Array, held: Array, operands: list[Array]
) -> tuple[Array, Array]:
    """Apply an operation in `order`, which is sorted by location.

    Returns the value that each thread saw, and the one that its location is left with.
    """
    starts = np.flatnonzero(np.diff(location[order], prepend=-1))
    lengths = np.diff(starts, append=len(order))
    current, seen = held[order[starts]], np.empty_like(held)
    if isinstance(operation, np.ufunc) and len(starts) < lengths.max():  # few, long queues
        for queue, rows in enumerate(np.split(order, starts[1:])):
            values = np.concatenate([current[queue : queue + 1], operands[0][rows]])
            running = operation.accumulate(values, dtype=held.dtype)
            seen[rows], current[queue] = running[:-1], running[-1]
    else:
        for turn in range(lengths.max()):
            queues = np.flatnonzero(lengths > turn)
            rows = order[starts[queues] + turn]
            seen[rows] = current[queues]
            current[queues] = operation(current[queues], *(x[rows] for x in operands))
    left = np.empty_like(held)
    left[order] = current.repeat(lengths, axis=0)
    return seen, left
