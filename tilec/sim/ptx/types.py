"""PTX's types and literals. A value of any type is stored as unsigned bits of its width."""

import ast
import functools
import operator
import re
from typing import Any

import numpy as np

from tilec.sim.errors import SimError

INTEGERS = tuple(f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64))
BITS = {name: int(name[1:]) for name in INTEGERS} | {
    "pred": 1,
    "f16": 16,
    "bf16": 16,
    "e4m3x2": 16,
    "e5m2x2": 16,
    "f16x2": 32,
    "bf16x2": 32,
    "tf32": 32,
    "f32": 32,
    "f32x2": 64,
    "f64": 64,
    "b128": 128,
}
UNSIGNED: dict[int, np.dtype[Any]] = {1: np.dtype(bool)} | {
    bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)
}
UNSIGNED[128] = np.dtype("V16")  # such a value is only ever moved

_INTEGER = re.compile(r"-?(?:0[xX][0-9a-fA-F]+|0[bB][01]+|(0[0-7]*)|[1-9]\d*)U?")
_HEX_FLOAT = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.Invert: operator.invert,
    ast.USub: operator.neg,
}
_DECIMAL = re.compile(r"-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?")


def round_up(size: int, multiple: int) -> int:
    return size + (-size % multiple)


def integer_dtype(name: str) -> np.dtype[Any]:
    """The NumPy type that orders and extends the bits of `name` as PTX does."""
    return np.dtype(f"i{BITS[name] // 8}") if name[0] == "s" else UNSIGNED[BITS[name]]


def integer(text: str) -> int:
    match = _INTEGER.fullmatch(text)
    if not match or len(text) > 70:
        raise SimError(f"expected an integer constant, not `{text}`")
    return int(text.rstrip("U"), 8 if match[1] else 0)


def _expression(text: str) -> int:
    """A constant such as `(0xF0 & 0xCC) | 0xAA`. These operators bind alike in C and in Python."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number % 2**64
            case ast.UnaryOp(op, x):
                return int(_OPERATORS[type(op)](value(x))) % 2**64
            case ast.BinOp(x, op, y):
                return int(_OPERATORS[type(op)](value(x), value(y))) % 2**64
        raise KeyError(node)

    if _INTEGER.fullmatch(text) or len(text) > 200:
        return integer(text)
    try:
        decimal = re.sub(r"[^-+*&|^<~()]+", lambda match: str(integer(match[0])), text)
        return value(ast.parse(decimal, mode="eval").body)
    except (SyntaxError, KeyError):
        raise SimError(f"expected an integer constant, not `{text}`") from None


@functools.lru_cache(maxsize=4096)
def literal(text: str, type_name: str) -> int:
    """The bits of a constant used as a `type_name`."""
    bits = BITS[type_name]
    if bits > 64:
        raise SimError(f"there are no constants of type .{type_name}")
    if _HEX_FLOAT.fullmatch(text):
        raw, width = int(text[2:], 16), 4 * (len(text) - 2)
        if width == bits:
            return raw
        value = float(np.array(raw, UNSIGNED[width]).view(f"f{width // 8}"))
    elif type_name in ("f32", "f64") and _DECIMAL.fullmatch(text):
        value = float(text)
    else:
        return _expression(text) != 0 if bits == 1 else _expression(text) % (1 << bits)
    if bits < 32:
        raise SimError(f"`{text}` is not a constant of type .{type_name}")
    return int(np.array(value, f"f{bits // 8}").view(UNSIGNED[bits]))
