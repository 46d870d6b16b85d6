"""A kernel's IR for several signatures in one file, which launches without the Python source.

Format 1 is an `Envelope` around one line of JSON, followed by each signature's serialised IR:

    {"name": ..., "hints": {...}, "entries": [{"symbol": ..., "arguments": [...], "size": ...}]}

An argument is null for a run-time value, a constant's mangled code, or [class code, members...],
with an empty class code for a tuple. An entry whose last arguments may be left out also has
"defaults": for each of those arguments, the run-time numbers in its default.
"""

import io
import json
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from tilec.compilation.constraints import (
    ConstantConstraint,
    ConstantValue,
    DataclassConstraint,
    ParameterConstraint,
    TupleConstraint,
)
from tilec.compilation.mangling import class_code, constant_code
from tilec.compilation.signature import KernelSignature
from tilec.frontend.kernel import ByTarget, Hints
from tilec.frontend.stack import stack_room
from tilec.ir import serialise
from tilec.ir.core import Kernel
from tilec.ir.envelope import Envelope
from tilec.ir.errors import TileError
from tilec.ir.types import TileType
from tilec.runtime.arguments import MAX_NESTING, Dispatcher, is_record, members, read_arguments
from tilec.runtime.errors import TileArgumentError

ENVELOPE = Envelope(b"tilec kernels\0", version=1, noun="file of kernels")
MAX_OPS = 1 << 21  # In all the entries together.


@stack_room()
def dumps(
    name: str,
    hints: Hints,
    entries: Sequence[tuple[KernelSignature, Kernel]],
    defaults: Sequence[Any] = (),
) -> bytes:
    # A schedule's number would name another schedule in a later release.
    lasting = {key: hint for key, hint in vars(hints).items() if key != "schedule"}
    bodies = [serialise.dumps(ir) for _, ir in entries]
    index = {
        "name": name,
        "hints": {key: getattr(hint, "values", hint) for key, hint in lasting.items()},
        "entries": [
            _describe(s, defaults) | {"size": len(body)}
            for (s, _), body in zip(entries, bodies, strict=True)
        ],
    }
    return ENVELOPE.seal(json.dumps(index).encode() + b"\n" + b"".join(bodies))


def _describe(signature: KernelSignature, defaults: Sequence[Any]) -> dict[str, Any]:
    patterns, stored = list(map(_pattern, signature.parameters)), list[list[Any]]()
    for pattern, default in zip(reversed(patterns), reversed(defaults), strict=False):
        try:
            values = _flatten(pattern, default, "")
        except TileArgumentError:  # This entry is for another constant.
            break
        if not all(isinstance(x, int | float) for x in values):
            break
        stored.insert(0, values)
    entry = {"symbol": signature.symbol, "arguments": patterns}
    return entry | {"defaults": stored} if stored else entry


def _pattern(constraint: ParameterConstraint) -> Any:
    match constraint:
        case ConstantConstraint(value):
            return constant_code(value)
        case TupleConstraint(items):
            return ["", *map(_pattern, items)]
        case DataclassConstraint(cls, fields):
            return [class_code(cls), *map(_pattern, fields)]
    return None


@dataclass(frozen=True)
class _Entry:
    symbol: str
    arguments: list[Any]
    defaults: list[list[Any]]
    ir: Kernel

    def values(self, args: Sequence[Any]) -> list[Any]:
        """The run-time values of a launch, with those of the arguments that it leaves out."""
        least = len(self.arguments) - len(self.defaults)
        count = max(len(args), least)
        given = _flatten(["", *self.arguments[:count]], tuple(args), "args")
        return given + [x for default in self.defaults[count - least :] for x in default]


class LoadedKernel(Dispatcher):
    """Exported IR, which `load_kernel` gives.

    Launch or compile it with the arguments that the original kernel took, constants included. The
    first signature that they satisfy is used, and if none does, the error says why for each.

    Attributes:
        name: The original kernel's.
        symbols: That of each signature.
    """

    def __init__(self, name: str, entries: Sequence[_Entry]) -> None:
        self.name, self._entries = name, entries
        self.symbols = tuple(entry.symbol for entry in entries)

    def __repr__(self) -> str:
        return f"<loaded kernel {self.name}>"

    def select(self, args: Sequence[Any]) -> tuple[Kernel, Sequence[Any]]:
        reasons = []
        for entry in self._entries:
            try:
                values = entry.values(args)
                read_arguments(entry.ir, values)
                _check_scalar_kinds(entry.ir, values)
            except TileArgumentError as error:
                reasons.append(f"\n  {entry.symbol}: {error.message}")
            else:
                return entry.ir, values
        raise TileArgumentError(f"no signature of {self.name} fits:{''.join(reasons)}")


def _flatten(pattern: Any, value: Any, name: str) -> list[Any]:
    """The run-time values inside `value`, which must have the stored structure and constants."""
    if pattern is None:
        return [value]
    if isinstance(pattern, str):
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, ConstantValue) or constant_code(value) != pattern:
            raise TileArgumentError(f"{name} is {value!r}, not the constant {pattern}")
        return []
    kind = "" if isinstance(value, tuple) else is_record(value) and class_code(type(value))
    if kind != pattern[0] or len(members(value)) != len(pattern) - 1:
        wanted = f"the dataclass {pattern[0]}" if pattern[0] else f"a tuple of {len(pattern) - 1}"
        raise TileArgumentError(f"{name} must be {wanted}")
    pairs = zip(pattern[1:], members(value), strict=True)
    return [x for inner, (path, member) in pairs for x in _flatten(inner, member, name + path)]


def _check_scalar_kinds(ir: Kernel, values: Sequence[Any]) -> None:
    """An int must not select the signature that was compiled for a float."""
    for param, arg, value in zip(ir.params, ir.body.args, values, strict=True):
        is_float = isinstance(arg.type, TileType) and arg.dtype.is_float
        if is_float and isinstance(value, numbers.Integral):
            raise TileArgumentError(f"argument '{param.name}' must be a float, not {value}")


def load_kernel(file: IO[bytes] | str | bytes | os.PathLike[Any]) -> LoadedKernel:
    """Read a kernel that `export_kernel` wrote as "tileir_bytecode", in this or an earlier release.

    Args:
        file: A path or a binary file.

    Returns:
        A kernel that launches on any device, without its Python source.

    Raises:
        TileValueError: The file is damaged, or has more than 256 MiB once inflated, 2²¹ ops or 200
            nested blocks.

    Example:
        ```python
        from tilec import compilation as aot

        @ct.kernel
        def clear(x):
            ct.store(x, 0, ct.zeros(4, x.dtype))

        x, convention = np.ones(4, np.float32), aot.CallingConvention.cutile_python_v1()
        signature = aot.KernelSignature.from_kernel_args(clear, (x,), convention)
        aot.export_kernel(clear, [signature], "clear.tile", output_format="tileir_bytecode")
        ct.launch(None, (1,), aot.load_kernel("clear.tile"), (x,))
        assert not x.any()
        ```
    """
    data = file.read() if hasattr(file, "read") else Path(os.fsdecode(file)).read_bytes()
    contents = io.BytesIO(ENVELOPE.open(data))
    try:
        return _read(contents)
    except TileError as error:
        raise ENVELOPE.damaged(error.message) from None
    except (
        AttributeError,
        LookupError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise ENVELOPE.damaged(str(error)[:200]) from None


@stack_room()
def _read(contents: IO[bytes]) -> LoadedKernel:
    index, entries, op_count = serialise.read_json(contents.readline()), [], 0
    hints = Hints(
        **{k: ByTarget(**v) if isinstance(v, dict) else v for k, v in index["hints"].items()}
    )
    for entry in index["entries"]:
        ir, symbol = serialise.loads(contents.read(entry["size"])), entry["symbol"]
        if (op_count := op_count + sum(1 for _ in ir.body.walk())) > MAX_OPS:
            raise ValueError(f"it has more than {MAX_OPS} ops")
        if not isinstance(symbol, str) or _leaves(["", *entry["arguments"]], 0) != len(ir.params):
            raise ValueError("an entry's symbol or arguments do not fit its kernel")
        ir.hints = hints
        arguments, defaults = list(entry["arguments"]), list(map(list, entry.get("defaults", ())))
        counts = [_leaves(x, 1) for x in arguments[len(arguments) - len(defaults) :]]
        if counts != list(map(len, defaults)):
            raise ValueError("an entry's defaults do not fit its arguments")
        entries.append(_Entry(symbol, arguments, defaults, ir))
    if not entries or contents.read(1) or not isinstance(index["name"], str):
        raise ValueError("its index does not fit its contents")
    return LoadedKernel(index["name"], entries)


def _leaves(pattern: Any, depth: int) -> int:
    """Check a stored argument, and count the run-time values in it."""
    match pattern:
        case None | str():
            return pattern is None
        case [str(), *inner] if depth <= MAX_NESTING + 1:
            return sum(_leaves(member, depth + 1) for member in inner)
    raise ValueError("an argument is neither a value, a constant nor an aggregate")
