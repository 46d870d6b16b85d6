"""A tile's elements, numbered in row-major order, seen bit by bit.

Once extents are padded to powers of two, each axis owns some bits of the element number. In a 4x8
tile the columns own bits 1, 2 and 4, and the rows 8 and 16. A reshape changes nothing, a
permutation reorders the bits, and a broadcast adds some. Bits are always written as masks.
"""

import functools
import math

FREE_UNIT = 16  # Tensor cores and wide accesses do no work for the padding of its multiples.


@functools.cache
def axis_bits(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """The bits of one axis, lowest first."""
    axis %= len(shape)
    unit = math.prod(shape[axis + 1 :])
    return tuple(unit << i for i in range(shape[axis].bit_length() - 1))


def bits_of(mask: int) -> list[int]:
    return [1 << i for i in range(mask.bit_length()) if (mask >> i) & 1]


def log2(power: int) -> int:
    return power.bit_length() - 1


def lowest_bit(n: int) -> int:
    return n & -n


def is_power_of_two(n: int) -> bool:
    return n > 0 and n.bit_count() == 1


def padded(extent: int) -> int:
    """The least power of two that holds an extent."""
    return 1 << (extent - 1).bit_length()


def padded_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(padded, shape))


def rounded_up(extent: int, unit: int) -> int:
    """To a multiple of `unit`, but never past the padding."""
    return min(extent + -extent % unit, padded(extent))


@functools.cache
def permuted_bits(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    """For each bit of a permuted tile, the bit of the original, which has `shape`."""
    return tuple(bit for axis in reversed(axes) for bit in axis_bits(shape, axis))


@functools.cache
def stretched_bits(small: tuple[int, ...], large: tuple[int, ...]) -> tuple[int, ...]:
    """For each bit of a broadcast tile, the bit of the original, or 0 if it is new."""
    found: list[int] = []
    for axis in reversed(range(len(large))):
        found += axis_bits(small, axis) or [0] * log2(large[axis])
    return tuple(found)
