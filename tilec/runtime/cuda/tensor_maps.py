"""Encodes the 128-byte descriptors through which TMA sees an array.

The driver wants a 64-byte-aligned destination, which the bindings' wrapper does not supply, so the
function is called through ctypes.
"""

import ctypes

from tilec.codegen.program import MAP_BYTES, TensorMapRecipe
from tilec.runtime.arrays import View
from tilec.runtime.cuda import driver

_Room = ctypes.c_char * (2 * MAP_BYTES)
_ELEMENT_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # The unsigned type of each size: copies move only bits.
_TFLOAT32 = 11
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


def encode(recipe: TensorMapRecipe, array: View) -> bytes:
    itemsize = array.dtype.itemsize
    dimensions = recipe.dimensions(array.shape, array.strides, itemsize)
    (extents, strides, box), rank = zip(*dimensions[::-1], strict=True), len(dimensions)
    wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    number, pointer = ctypes.c_int, ctypes.c_void_p
    name = "cuTensorMapEncodeTiled"
    types: list[type] = [pointer] * 2
    form: tuple[object, ...] = narrow(*box), narrow(*[1] * rank)
    if recipe.windows:
        (lower, upper, steps), corner = zip(*recipe.windows[::-1], strict=True), number * (rank - 2)
        name, types = "cuTensorMapEncodeIm2col", [pointer, pointer, number, number, pointer]
        form = corner(*lower), corner(*upper), *box[:2], narrow(1, *steps, 1)
    sizes = wide(*extents), wide(*strides[1:]), *form
    modes = _NO_INTERLEAVE, _SWIZZLES[recipe.swizzle], _PROMOTE_128_BYTES, _FILL_WITH_ZEROS
    room = _Room()
    aligned = ctypes.addressof(room) + -ctypes.addressof(room) % MAP_BYTES
    types = [pointer, number, number, *[pointer] * 3, *types, *[number] * 4]
    function = driver.entry_point(name, 12000, *types)
    element = _TFLOAT32 if recipe.rounds else _ELEMENT_TYPES[itemsize]
    if status := function(aligned, element, rank, array.address, *sizes, *modes):
        hint = "set TILEC_MAX_OPT_LEVEL=2, which uses no TMA"
        raise driver.failure(f"{name} for argument '{array.name}'", status, hint=hint)
    return ctypes.string_at(aligned, MAP_BYTES)
