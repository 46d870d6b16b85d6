"""What to tell someone who writes a kernel as NumPy, PyTorch or Triton would have it."""

import difflib
import sys
from collections.abc import Iterable

# Names that other libraries have, as functions or as methods, and how tilec says the same.
_OTHER_NAMES = {
    "jit": "@tilec.kernel",
    "constexpr": "tilec.Constant[int]",
    "program_id": "tilec.bid(axis)",
    "num_programs": "tilec.num_blocks(axis)",
    "static_range": "tilec.static_iter(range(n))",
    "multiple_of": "tilec.assume_divisible_by",
    "debug_barrier syncthreads": "nothing, as a block's accesses keep their order",
    "device_print": "print",
    "device_assert": "assert",
    "dot": "tilec.mma(a, b, acc), or a @ b",
    "to cast float half": ".astype(dtype)",
    "T trans swapaxes": "tilec.transpose",
    "view flatten ravel squeeze": "tilec.reshape",
    "unsqueeze": "tilec.expand_dims",
    "concatenate concat stack": "tilec.cat",
    "zeros_like empty_like empty": "tilec.zeros(shape, dtype)",
    "ones_like full_like": "tilec.full(shape, value, dtype)",
    "clamp": "tilec.clip",
    "relu": "tilec.maximum(x, 0)",
    "mean": "tilec.sum(x, axis) / n",
    "amax": "tilec.max",
    "amin": "tilec.min",
    "power": "x ** y",
    "rint": "tilec.round",
    "popc popcount bit_count": "tilec.bitwise_count",
    "asm inline_asm inline_asm_elementwise": "tilec.inline_ptx",
    "histogram": "tilec.bincount",
    "take take_along_dim": "tilec.take_along_axis",
    "logical_and logical_or logical_not": "&, | and ~",
    "rand": "tilec.random_uniform",
    "randn": "tilec.random_normal",
    "size numel": ".shape",
    "stride": ".strides",
    "bool int1": "tilec.bool_",
    "inf nan pi": "math.inf, math.nan or math.pi",
    "enumerate zip reversed sorted": "it inside tilec.static_iter(...)",
    "isinstance type hasattr getattr": "it inside tilec.static_eval(...)",
}
_INSTEAD = {name: text for names, text in _OTHER_NAMES.items() for name in names.split()}

# For calls whose arguments do not bind, where other libraries have other parameters.
USAGE = {
    "arange": "write arange(size, dtype=tilec.int32); it also takes start= and step=",
    "load": "write load(array, index, shape), with no mask; gather takes offsets and a mask",
    "store": "write store(array, index, tile), with no mask; scatter takes offsets and a mask",
    "mma": "write mma(x, y, acc), or x @ y where there is nothing to add",
    "zeros": "write zeros(shape, dtype), as in zeros((4, 8), tilec.float32)",
    "ones": "write ones(shape, dtype), as in ones((4, 8), tilec.float32)",
    "Tile.reshape": "give the shape as one tuple",
    "Tile.permute": "give the axes as one tuple",
    "min": "Python's min takes two operands, and tilec.min(x, axis, keepdims=...) reduces a tile",
    "max": "Python's max takes two operands, and tilec.max(x, axis, keepdims=...) reduces a tile",
}


def instead_of(name: str) -> str | None:
    """What to use for a function or a method of this name."""
    if name in vars(sys.modules["tilec"]).get("__all__", ()):  # It may still be loading.
        return f"use tilec.{name}"
    return f"use {_INSTEAD[name]}" if name in _INSTEAD else None


def closest(name: str, candidates: Iterable[str]) -> str | None:
    close = difflib.get_close_matches(name, list(candidates), 1)
    return f"did you mean {close[0]}?" if close else None
