"""Reads the convolutions in a log of MIOpenDriver commands. Other lines are passed over."""

import re
from collections.abc import Iterator, Sequence

from tilec.cli.conv.cases import DIRECTIONS, BadRow, Case, Field
from tilec.ops.convolution.problem import Axis, Problem
from tilec.runtime import TileArgumentError

_COMMAND = re.compile(r"^(?!\s*#).*?MIOpenDriver(?:\.exe)?\s+(\w+)", re.IGNORECASE)
_DTYPES = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16"}
_AXES = {1: "w", 2: "hw", 3: "dhw"}
_PER_AXIS = {"in": 32, "fil": 3, "conv_stride": 1, "dilation": 1, "pad": 0, "trans_output_pad": 0}
_DEFAULTS = {
    "batchsize": 100, "group_count": 1, "in_channels": 3, "out_channels": 32,
    "forw": 0, "spatial_dim": 2, "mode": "conv", "pad_mode": "default",
    "in_layout": "", "fil_layout": "", "out_layout": "",
    **{f"{name}_{axis}": value for name, value in _PER_AXIS.items() for axis in "dhw"},
    # These steer the driver, and leave the convolution as it is.
    **dict.fromkeys(("time", "verify", "iter", "search", "solution", "wall", "bias"), 0),
}  # fmt: skip
_SHORT = {
    "n": "batchsize", "g": "group_count", "c": "in_channels", "k": "out_channels",
    "H": "in_h", "W": "in_w", "y": "fil_h", "x": "fil_w", "p": "pad_h", "q": "pad_w",
    "u": "conv_stride_h", "v": "conv_stride_w", "l": "dilation_h", "j": "dilation_w",
    "F": "forw", "m": "mode", "t": "time", "V": "verify", "i": "iter", "s": "search",
    "S": "solution", "w": "wall", "b": "bias",
}  # fmt: skip


def _plain(line: str) -> str:
    """With spaces in place of a terminal's colour codes, so that columns stay where they are."""
    return re.sub(r"\x1b\[[0-9;]*[mK]", lambda code: " " * len(code[0]), line)


def is_log(lines: Sequence[str]) -> bool:
    return any(_COMMAND.match(_plain(line)) for line in lines)


def read(lines: Sequence[str]) -> Iterator[Case | BadRow]:
    for number, line in enumerate(map(_plain, lines), 1):
        if (found := _COMMAND.match(line)) and found[1].lower().startswith("conv"):
            command = Field("the command", found[1], number, found.start(1) + 1)
            try:
                yield from _cases(command, _flags(command, line, found.end()))
            except BadRow as bad:
                yield bad


def _flags(command: Field, line: str, start: int) -> dict[str, Field]:
    number = command.line
    flags = {key: Field(f"--{key}", str(x), number, command.column) for key, x in _DEFAULTS.items()}
    words = re.compile(r"[^\s=]+").finditer(line, start)
    for word in words:
        if word[0].startswith("#"):
            break
        key = word[0][2:].lower() if word[0].startswith("--") else _SHORT.get(word[0][1:], "")
        if key not in flags or not word[0].startswith("-"):
            raise BadRow(number, word.start() + 1, f"{word[0][:40]!r} is not a known flag")
        if (value := next(words, None)) is None:
            raise BadRow(number, word.start() + 1, f"{word[0]} has no value")
        flags[key] = Field(word[0], value[0], number, value.start() + 1)
    return flags


def _one_of(field: Field, *choices: str) -> str:
    if field.text.lower() not in map(str.lower, choices):
        raise field.bad(f"must be {' or '.join(filter(None, choices))}, not {field.text[:40]!r}")
    return field.text.lower()


def _axis(flags: dict[str, Field], letter: str, transposed: bool) -> Axis:
    size, taps, stride, dilation, pad, extra = (
        flags[f"{name}_{letter}"].integer(least=min(default, 1))
        for name, default in _PER_AXIS.items()
    )
    if transposed:  # The size that a plain convolution would take down to the logged one.
        flags[f"trans_output_pad_{letter}"].integer(0, stride - 1)
        size = (size - 1) * stride + (taps - 1) * dilation + 1 - 2 * pad + extra
    try:
        return Axis(size, taps, stride, dilation, pad, pad)
    except TileArgumentError as error:
        raise flags[f"fil_{letter}"].bad(f"does not fit: {error}") from None


def _cases(command: Field, flags: dict[str, Field]) -> list[Case]:
    dtype = _DTYPES[_one_of(command, *_DTYPES)]
    transposed = _one_of(flags["mode"], "conv", "trans") == "trans"
    _one_of(flags["pad_mode"], "default")
    letters = _AXES[flags["spatial_dim"].integer(1, 3)]
    first, last = f"NC{letters.upper()}", f"N{letters.upper()}C"
    x, w, y = (
        _one_of(flags[f"{array}_layout"], "", first, last) == last.lower()
        for array in ("in", "fil", "out")
    )
    groups, per_group = flags["group_count"].integer(), []
    for field in flags["in_channels"], flags["out_channels"]:
        if field.integer() % groups:
            raise field.bad(f"is {field.text}, which the {groups} groups do not divide")
        per_group.append(field.integer() // groups)

    # A transposed convolution is backward-data, with the input and the output exchanged.
    (channels, filters), ways = per_group, DIRECTIONS
    if transposed:
        channels, filters, x, y, ways = filters, channels, y, x, ("data", "forward", "weight")
    axes = tuple(_axis(flags, letter, transposed) for letter in letters)
    problem = Problem(flags["batchsize"].integer(), groups, channels, filters, axes)
    mask = flags["forw"].integer(0, 7) or 7
    chosen = [way for bit, way in enumerate(ways) if mask >> bit & 1]
    return [Case(problem, way, dtype, (x, w, y), command.line) for way in chosen]
