"""Searches a call's tile sizes on request, and keeps the winner in the cache."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from tilec.ir.dtypes import DType
from tilec.ops.plan import OpCall
from tilec.runtime import TileArgumentError, cache
from tilec.runtime.libraries import ArrayLibrary
from tilec.runtime.sequence import Launch
from tilec.tune import exhaustive_search

# Of a stored choice and of its key, which holds the names of planners and of their options too.
# A change to any of them needs a migration.
FORMAT = 1
# By class, the name and the fields with which a key spells a record. "a:b" spells field b as a.
RECORDS = {
    "Ref": ("Ref", "buffer dtype shape strides offset"),
    "Operation": ("Operation", "name:planner_name present options"),
    "Settings": ("Settings", "stride padding dilation groups layout max_bytes reference tf32"),
}

_on = ContextVar("tuning", default=False)
_found: dict[OpCall, str] = {}  # This process's results, which hold even with the cache off.


@contextlib.contextmanager
def tuning() -> Iterator[None]:
    """Inside this block, an operation first times each of its candidate tile sizes.

    The fastest is stored, and serves every later call with the same shapes, strides, dtypes and
    options on the same model of GPU, in any process.

    Example:
        ```python
        x = np.zeros((2, 4), np.float32)
        with ct.ops.tuning():
            assert (ct.ops.softmax(x) == 0.25).all()
        ```
    """
    token = _on.set(True)
    try:
        yield
    finally:
        _on.reset(token)


is_on = _on.get


def _key(call: OpCall) -> str:
    where = call.target
    target = f"Target(name={where.name!r}, sm={where.sm}, multiprocessors={where.multiprocessors})"
    # The last array of attention's gradient, `peaks`, is like the one before it, and has no place.
    is_attention = getattr(dict(call.options).get("operation"), "name", None) == "attention"
    parts = _text(call.inputs[:-1] if is_attention else call.inputs), _text(call.options), target
    return cache.digest(FORMAT, f"{call.planner.__name__}({', '.join(parts)})")


def _text(value: Any) -> str:
    """A value as a key spells it, whatever its class is called today."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))}{',' if len(value) == 1 else ''})"
    if type(value).__name__ not in RECORDS:
        return value.name if isinstance(value, DType) else repr(value)
    name, fields = RECORDS[type(value).__name__]
    labels = [x.split(":") for x in fields.split()]
    return f"{name}({', '.join(f'{x[0]}={_text(getattr(value, x[-1]))}' for x in labels)})"


def stored_choice(call: OpCall) -> str | None:
    return _found.get(call) or (cache.read("tuning", _key(call)) or b"").decode() or None


def search(call: OpCall, library: ArrayLibrary, arrays: Sequence[Any]) -> bool:
    """Whether it has made a new choice."""
    if stored_choice(call) is not None or len(choices := call.choices()) < 2:
        return False
    times, reason = {}, ""
    for choice in choices:
        try:
            plan = call.plan(choice)
            times[choice] = sum(map(microseconds, plan.on(library.buffers(plan, arrays))))
        except TileArgumentError as error:  # This candidate cannot run here, though others may.
            reason = str(error)
    if times:
        _found[call] = best = min(times, key=times.__getitem__)
        cache.write("tuning", _key(call), best.encode())
    else:
        warnings.warn(f"tilec could time no tile size, so it tuned nothing: {reason}", stacklevel=2)
    return bool(times)


def microseconds(launch: Launch) -> float:
    kernel: Any = launch.kernel
    result = exhaustive_search(
        [launch], None, lambda x: x.grid, kernel, lambda x: x.args, quiet=True
    )
    return result.best.mean_us
