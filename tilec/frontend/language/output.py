"""Printing and run-time assertions, for debugging."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from tilec.frontend.language import checks
from tilec.frontend.language.promotion import cast
from tilec.frontend.language.tile import Compound, Operand, Tile, describe, number_of
from tilec.frontend.limits import MAX_LENGTH, STEPS_PER_CHARACTER, STEPS_PER_ITEM, spend
from tilec.ir import dtypes, ops
from tilec.ir.errors import TileTypeError, TileValueError
from tilec.ir.ops.control import pads_before_sign

_PYTHON_SPEC = re.compile(
    r"(?P<align>[<>])?(?P<flags>[-+ ]?#?0?)"
    r"(?P<size>[0-9]{0,3}(\.[0-9]{1,3})?)(?P<kind>[diuoxXeEfFgGaA])?"
)
_C_SPEC = re.compile(
    r"%(?P<style>[-+ #0]*[0-9]{0,3}(?:\.[0-9]{0,3})?)"  # Not \d, which takes any script.
    r"(?:hh|h|ll|l|L|j|z|t)?(?P<kind>.?)"
)


@dataclass(frozen=True)
class Field(Compound):
    """A value to print, and its C conversion."""

    varying = ("value",)

    value: Tile
    conversion: str


@dataclass(frozen=True)
class FormattedString(Compound):
    """An f-string with numbers in it, which only `print` can use."""

    varying = ("parts",)

    parts: tuple[str | Field, ...]


def _field(value: Any, style: str, kind: str | None) -> Field:
    x = checks.operand(value, "a formatted value")
    tile = cast(x, dtypes.float64) if isinstance(x, float) else checks.tile(x)
    if tile.dtype.restricted:
        tile = cast(tile, dtypes.float32)
    kind = kind or ("f" if tile.dtype.is_float else "d")
    if (kind in "aAeEfFgG") != tile.dtype.is_float:
        raise TileTypeError(f"the format {kind!r} does not suit {describe(value)}")
    kind = kind.replace("F", "f")  # A GPU's printf has no %F.
    if kind in "di" and tile.dtype.kind == "uint":
        if not {"+", " "} & set(style):  # C prints a sign only for a signed conversion.
            kind = "u"
        elif tile.dtype is dtypes.uint64 and pads_before_sign(style):
            raise TileValueError(
                "a uint64 cannot be printed with both a sign and spaces on its left",
                hint="align it to the left, pad it with zeros, or convert it to int64",
            )
    return Field(tile, f"%{style}{kind}")


def format_number(value: Any, spec: str) -> Field:
    """What `f"{value:spec}"` prints."""
    match = _PYTHON_SPEC.fullmatch(spec)
    if match is None:
        wanted = "made of < or >, a sign, #, 0, a width, a precision and one of diuoxXeEfFgGaA"
        checks.refuse("a format spec", wanted, spec, "a width or a precision is below 1000")
    style = ("-" if match["align"] == "<" else "") + match["flags"].lstrip("-") + match["size"]
    return _field(value, style, match["kind"])


def _parts(value: Any) -> tuple[str | Field, ...]:
    if isinstance(value, FormattedString):
        return value.parts
    if isinstance(value, Tile | int | float):
        return (_field(value, "", None),)
    return (value if isinstance(value, Field) else str(value),)


def check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise TileValueError(f"a string has at most {MAX_LENGTH} characters")


def concatenate(values: Iterable[Any]) -> str | FormattedString:
    """The texts of strings, tiles and other simple values, in a row."""
    found, length = [], 0
    for part in chain.from_iterable(map(_parts, values)):
        found.append(part)
        length += len(part) if isinstance(part, str) else 1
        check_length(length)
    spend(len(found) * STEPS_PER_ITEM)
    texts = [part for part in found if isinstance(part, str)]
    return "".join(texts) if len(texts) == len(found) else FormattedString(tuple(found))


def known_text(text: str | FormattedString) -> str:
    """A message, with its constants filled in and a ? for each run-time number."""

    def show(field: Field) -> str:
        number = number_of(field.value)
        if number is None:
            return "?"
        is_hex_float = field.conversion[-1] in "aA"  # Python's % lacks these.
        return str(number.hex() if is_hex_float else field.conversion % number)

    pieces = [part if isinstance(part, str) else show(part) for part in _parts(text)]
    spend(len(pieces))
    return "".join(pieces)


def _for_device(text: str) -> str:
    """A GPU's strings are UTF-8 and end at a NUL. Each is copied into the kernel's code."""
    if found := re.search("[\0\ud800-\udfff]", text):
        raise TileValueError(f"a kernel cannot print the character {found[0]!r}")
    spend(len(text) * STEPS_PER_CHARACTER)
    return text


def _write(values: Iterable[Any]) -> None:
    texts, fields = [""], []
    for part in _parts(concatenate(values)):
        if isinstance(part, str):
            texts[-1] += part
        else:
            fields.append(part)
            texts.append("")
    formats = tuple(field.conversion for field in fields)
    ops.print_.emit(
        *(field.value.ir for field in fields), texts=tuple(map(_for_device, texts)), formats=formats
    )


def print(*args: Any, sep: str = " ", end: str = "\n") -> None:
    """Print once from each block, in program order. In a kernel, Python's `print` is this too.

    Bools print as 0 and 1, and floats with six decimals. In an f-string, a format such as
    `{x:8.2f}` applies to each element. It may hold `<` or `>`, a sign, `#`, `0`, a width, a
    precision and one of `diuoxXeEfFgGaA`.

    On a GPU, output appears when the stream is next synchronised, and the driver keeps only the
    latest megabyte or so. A tile is printed one element at a time, so print from one block, or the
    blocks' elements will mix. On sm_90, a kernel that prints runs its tensor-core instructions one
    at a time, so remove the call before timing it.

    Args:
        *args: Tiles, numbers, strings and f-strings. Text may be in any script, but holds no NUL.
        sep: A constant string to put between them.
        end: One to put after them.

    Example in a kernel:
        ```python
        x = ct.arange(2, dtype=ct.float32) / 3
        if ct.bid(0) == 0:
            ct.print("thirds:", f"{x:.2f}")  # thirds: [0.00, 0.33]
        ```
    """
    between, last = checks.instance(sep, str, "sep"), checks.instance(end, str, "end")
    separated = [item for value in args for item in (between, value)]
    _write([*separated[1:], last])


def printf(format: str, *args: Operand) -> None:
    r"""Print with a C format, once from each block. See `print` for how a GPU's output arrives.

    Args:
        format: A constant string. Each conversion is one of `diuoxXeEfFgGaA`, with C's flags, width
            and precision, and formats a whole tile. `%%` is a `%`. No newline is added.
        *args: A tile or a number for each conversion. Floats need a float's conversion, and
            integers and bools an integer's.

    Example in a kernel:
        ```python
        ct.printf("block %d: %x\n", ct.bid(0), ct.arange(2, dtype=ct.int32) + 10)  # block 0: [a, b]
        ```
    """
    parts: list[str | Field] = []
    position, used = 0, 0
    for match in _C_SPEC.finditer(checks.instance(format, str, "format")):
        parts.append(format[position : match.start()])
        position = match.end()
        if match[0] == "%%":
            parts.append("%")
        elif not match["kind"] or match["kind"] not in "diuoxXeEfFgGaA":
            hint = "use one of diuoxXeEfFgGaA, a width and a precision below 1000, and %% for a %"
            raise TileTypeError(f"printf has no conversion {match[0]!r}", hint=hint)
        else:
            parts += [_field(x, match["style"], match["kind"]) for x in args[used : used + 1]]
            used += 1
    if used != len(args):
        raise TileTypeError(f"the format has {used} conversions, but {len(args)} values follow it")
    _write([*parts, format[position:]])


def assert_(cond: Operand, /, message: str | None = None) -> None:
    """Stop the kernel unless every element is true. Python's `assert` does the same in a kernel.

    Nothing after a scalar's failed check runs in that block. The simulator and the interpreter
    raise `TileRuntimeError` with the line. On a GPU the launch faults, and CUDA then fails every
    call until the process ends. On sm_90 it slows tensor cores as `print` does.

    Args:
        cond: A bool tile or scalar.
        message: A constant string to report. That of an `assert` statement may be an f-string, in
            which a run-time number shows as `?`.

    Example:
        ```python
        @ct.kernel
        def check(x):
            ct.assert_(ct.load(x, 0, 4) >= 0, "a negative length")

        try:
            ct.launch(None, (1,), check, (np.array([1, -1], np.int32),))
        except ct.TileRuntimeError as error:
            print("a negative length" in error.message)  # True
        ```
    """
    tile = checks.tile(cond, "cond")
    if tile.dtype is not dtypes.bool_:
        checks.refuse("cond", "of dtype bool_", tile)
    text = "" if message is None else checks.instance(message, str, "message")
    if tile.number is not True:
        ops.assert_.emit(tile.ir, message=_for_device(text))
