"""`argsort` and `topk`: bitonic networks on keys that carry their own positions.

So no two keys are equal, and ties keep their order. A key and its position share one integer if
they fit 64 bits. To find the first k, the network sorts runs of k, and then halves the tile again
and again: of a rising and a falling run, the lesser of each pair are the first k of both.
A very few are cheaper to find one by one.
"""

from typing import Any

from tilec.frontend.language import checks
from tilec.frontend.language.promotion import arithmetic_operand
from tilec.frontend.language.tile import Tile
from tilec.ir import build, dtypes, ops
from tilec.ir.bits import log2, padded
from tilec.ir.build import part, replaced
from tilec.ir.core import Value, build_block
from tilec.ir.errors import TileValueError
from tilec.ir.types import TileType

Keys = list[Value]  # The words of each key, the most significant first.
MOST_ONE_BY_ONE = 4


def argsort(x: Tile, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tile:
    """The positions that would put the elements in order.

    NaN counts as the greatest, and -0.0 as equal to 0.0. `take_along_axis` applies the result to
    any tile.

    Args:
        x: A tile.
        axis: A constant. A negative one counts from the last.
        descending: Put the greatest first.
        stable: It has no effect: equal elements always keep their order, in either direction.

    Returns:
        An int32 tile with the shape of `x`.

    Example in a kernel:
        ```python
        x = ct.astile((3, 1, 3), dtype=ct.int32)
        print(ct.argsort(x), ct.argsort(x, descending=True))  # [1, 0, 2] [0, 2, 1]
        ```
    """
    a = checks.tile(arithmetic_operand(x, "argsort"))
    along = checks.axis(axis, a.ndim)
    checks.flag(stable, "stable")
    return Tile(_first(a.ir, along, a.shape[along], checks.flag(descending, "descending")))


def topk(
    x: Tile,
    /,
    k: int,
    axis: int | None = None,
    largest: bool = True,
    sorted: bool = True,
    *,
    dim: int | None = None,
) -> tuple[Tile, Tile]:
    """The `k` greatest elements, greatest first, and their positions.

    NaN counts as the greatest, and of equal elements the earlier comes first.

    Args:
        x: A tile.
        k: A constant from 1 to the axis's extent. The smaller it is, the less this costs.
        axis: A constant. By default it is the last.
        largest: With False, they are the least elements, least first.
        sorted: It has no effect: the result is always in order.
        dim: torch's name for `axis`. Give only one of the two.

    Returns:
        The values and their int32 positions, each with extent `k` along `axis`.

    Example in a kernel:
        ```python
        values, positions = ct.topk(ct.astile((4, 9, 1, 9, 7), dtype=ct.int32), 3)
        print(values, positions)  # [9, 9, 7] [1, 3, 4]
        ```
    """
    a, count = checks.tile(arithmetic_operand(x, "topk")), checks.integer(k, "k")
    if axis is not None and dim is not None:
        checks.refuse("dim, beside axis,", "left out", dim)
    along = checks.axis(next(i for i in (axis, dim, -1) if i is not None), a.ndim)
    checks.flag(sorted, "sorted")
    if not 1 <= count <= a.shape[along]:
        raise TileValueError(
            f"k must be from 1 to the axis's extent, {a.shape[along]}, not {count}"
        )
    find = _one_by_one if count <= MOST_ONE_BY_ONE else _first
    index = find(a.ir, along, count, checks.flag(largest, "largest"))
    return Tile(ops.take(a.ir, index, axis=along)), Tile(index)


def _first(x: Value, axis: int, count: int, descending: bool) -> Value:
    """The positions of the first `count` elements in sorted order."""
    keys, run = _keys(x, axis, descending), padded(count)
    extent = keys[0].shape[axis]
    for size in (2 << i for i in range(log2(run))):
        keys = _merged(keys, axis, size, extent // 2 if size == run < extent else size)
    while extent > run:
        keys, extent = _lesser_half(keys, axis), extent // 2
        keys = _merged(keys, axis, run, max(extent // 2, run))
    index = build.cast(keys[-1], dtypes.int32) & ((1 << _position_bits(x, axis)) - 1)
    return part(index, axis, 0, count) if count < run else index


def _one_by_one(x: Value, axis: int, count: int, descending: bool) -> Value:
    """Find the least key, and then the first position that has it, and strike that one out."""
    key, position = _ordinal(x, descending), build.positions(x.shape, axis)
    key = key if key.dtype.bitwidth >= 32 else build.cast(key, dtypes.int32)
    last, nowhere = (build.full(v.dtype.limits[1], v.dtype, x.shape) for v in (key, position))
    shape = replaced(x.shape, axis, count)
    found = slots = build.positions(shape, axis)
    for slot in range(count):
        least = build.broadcast(build.reduce(key, axis, ops.minimum), x.shape)
        first = build.reduce(ops.where(ops.eq(key, least), position, nowhere), axis, ops.minimum)
        found = ops.where(slots >= slot, build.broadcast(first, shape), found)
        is_taken = ops.eq(position, build.broadcast(first, x.shape))
        key, position = ops.where(is_taken, last, key), ops.where(is_taken, nowhere, position)
    return found


def _ordinal(x: Value, descending: bool) -> Value:
    """Integers or bools, whose rising order is the one that is wanted."""
    key = ops.order_key(x) if x.dtype.is_float else x
    return ~key if descending else key


def _position_bits(x: Value, axis: int) -> int:
    return (x.shape[axis] - 1).bit_length()


def _keys(x: Value, axis: int, descending: bool) -> Keys:
    """Padded to a power of two. The padding has the last positions, so it loses every tie."""
    key = _ordinal(x, descending)
    width, bits = 8 * key.dtype.itemsize, _position_bits(x, axis)
    if missing := (1 << bits) - x.shape[axis]:
        last = build.full(key.dtype.limits[1], key.dtype, replaced(x.shape, axis, missing))
        key = ops.cat(key, last, axis=axis)
    position = build.positions(key.shape, axis)
    if width == 64:
        return [key, position]
    words = dtypes.SIGNED if key.dtype.is_signed else dtypes.UNSIGNED
    dtype, shift = (words[32], bits) if width + bits <= 32 else (words[64], 32)
    return [(build.cast(key, dtype) << shift) | build.cast(position, dtype)]


def _precedes(a: Keys, b: Keys) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (ops.eq(a[0], b[0]) & (a[1] < b[1]))


def _pairs(shape: tuple[int, ...], axis: int, step: int) -> tuple[int, ...]:
    """A shape whose next axis after `axis` runs through two elements that lie `step` apart."""
    return (*shape[:axis], shape[axis] // (2 * step), 2, step, *shape[axis + 1 :])


def _has_bit(shape: tuple[int, ...], axis: int, bit: int) -> Value:
    """Whether each position has this bit. Made so, it costs a thread one test at most."""
    if bit >= shape[axis]:
        return build.full(False, dtypes.bool_, shape)
    return build.reshape(build.positions(_pairs(shape, axis, bit), axis + 1) > 0, shape)


def _merged(keys: Keys, axis: int, run: int, falling: int) -> Keys:
    """Sort bitonic runs. Those whose positions have the bit `falling` fall, and the rest rise."""
    shape = keys[0].shape
    for step in (run >> i for i in range(1, log2(run) + 1)):
        pairs = _pairs(shape, axis, step)
        swapped = (ops.flip(build.reshape(x, pairs), axis=axis + 1) for x in keys)
        partners = [build.reshape(x, shape) for x in swapped]
        wants_later = _has_bit(shape, axis, step) ^ _has_bit(shape, axis, falling)
        stays = _precedes(keys, partners) ^ wants_later
        keys = [ops.where(stays, *pair) for pair in zip(keys, partners, strict=True)]
    return keys


def _lesser_half(keys: Keys, axis: int) -> Keys:
    """At each place in the two halves of the axis, the lesser key."""
    shape, words = keys[0].shape, len(keys)
    left = shape[axis] // 2

    def lesser(*both: Any) -> Keys:
        if words == 1:
            return [ops.minimum(*both)]
        first = _precedes([*both[:words]], [*both[words:]])
        return [ops.where(first, *both[i::words]) for i in range(words)]

    combiner = build_block([TileType(x.dtype) for x in keys] * 2, lesser)
    cut = [build.reshape(x, _pairs(shape, axis, left)) for x in keys]
    found = ops.reduce.emit(*cut, blocks=[combiner], axis=axis + 1).results
    return [build.reshape(x, replaced(shape, axis, left)) for x in found]
