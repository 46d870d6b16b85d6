"""Encodes the 128-byte descriptors through which TMA sees an array.

The driver wants a 64-byte-aligned destination, which the bindings' wrapper does not supply, so the
function is called through ctypes, straight into a launch's parameter memory.
"""

import ctypes
import functools
from collections.abc import Callable

from tilec.codegen.program import TensorMapRecipe
from tilec.runtime.arrays import View
from tilec.runtime.cuda import driver

MAP_BYTES = 128
_FUNCTION = "cuTensorMapEncodeTiled"
_ELEMENT_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # The unsigned type of each size: copies move only bits.
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


@functools.cache
def _encode() -> Callable[..., int]:
    number, pointer = ctypes.c_int, ctypes.c_void_p
    prototype = ctypes.CFUNCTYPE(number, pointer, *[number] * 2, *[pointer] * 5, *[number] * 4)
    return prototype(int(driver.call("cuGetProcAddress", _FUNCTION.encode(), 12000, 0)))


def encoder(recipe: TensorMapRecipe, view: View) -> Callable[[int, int], None]:
    """A function of (destination, base address), for any array that is laid out like `view`."""
    axes, rank, itemsize = recipe.axes[::-1], len(recipe.axes), view.dtype.itemsize
    # The driver asks for aligned strides even where an extent of 1 leaves them unused.
    strides = [view.strides[axis] * itemsize if view.shape[axis] > 1 else 16 for axis in axes[1:]]
    head = (_ELEMENT_TYPES[itemsize], rank)
    tail = (
        (ctypes.c_uint64 * rank)(*(view.shape[axis] for axis in axes)),
        (ctypes.c_uint64 * rank)(*strides),
        (ctypes.c_uint32 * rank)(*recipe.box[::-1]),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        _NO_INTERLEAVE,
        _SWIZZLES[recipe.swizzle],
        _PROMOTE_128_BYTES,
        _FILL_WITH_ZEROS,
    )
    encode, name = _encode(), view.name

    def write(destination: int, address: int) -> None:
        if status := encode(destination, *head, address, *tail):
            hint = "set TILEC_MAX_OPT_LEVEL=2, which uses no TMA"
            raise driver.failure(f"{_FUNCTION} for argument '{name}'", status, hint=hint)

    return write
