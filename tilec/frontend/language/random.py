"""Counter-based random numbers: Philox4x32, from Salmon et al., SC 2011.

A number depends only on the seed and its own offset, so it is the same for any tile shape, grid
or GPU, and a backward pass can make the forward pass's numbers again.
"""

import math
from typing import Any

from tilec.frontend.language import checks, maths
from tilec.frontend.language.promotion import broadcast_together, cast, dtype_of
from tilec.frontend.language.tile import Operand, Tile
from tilec.ir import build, ops
from tilec.ir.core import Value
from tilec.ir.dtypes import DType, float32, uint32, uint64

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def _integer(value: Any, dtype: DType, what: str) -> Tile:
    x = checks.operand(value, what)
    if not dtype_of(x).is_integer:
        checks.refuse(what, "an integer", x)
    return cast(x, dtype)


def _words(value: Any, count: int, what: str) -> list[Tile]:
    if not isinstance(value, tuple) or len(value) != count:
        checks.refuse(what, f"a tuple of {count} integers", value)
    return [_integer(word, uint32, f"each word of {what}") for word in value]


def _multiply(x: Value, factor: int) -> tuple[Value, Value]:
    """The high and the low word of a product."""
    product = ops.cast(x, dtype=uint64) * factor
    return build.cast(product >> 32, uint32), build.cast(product, uint32)


def philox(
    counter: tuple[Operand, ...], key: tuple[Operand, ...], /, *, rounds: int = 10
) -> tuple[Tile, ...]:
    """The Philox4x32 generator, on which the other random numbers are built.

    Call it directly to use all four words of a draw.

    Args:
        counter: A tuple of four integer tiles or numbers. Each is cut to its low 32 bits.
        key: A tuple of two more. All six broadcast together.
        rounds: A constant from 1 to 16. Fewer than 10 are quicker, and less random.

    Returns:
        A tuple of four uint32 tiles.

    Example in a kernel:
        ```python
        first, _, _, _ = ct.philox((0, 0, 0, 0), (0, 0))
        print(f"{first:x}")  # 6627e8d5
        ```
    """
    count = checks.integer(rounds, "rounds")
    if not 1 <= count <= 16:
        checks.refuse("rounds", "from 1 to 16", count)
    keys = _words(key, 2, "key")
    a, b, c, d = (x.ir for x in broadcast_together(*_words(counter, 4, "counter"), *keys)[:4])
    for i in range(count):
        k0, k1 = (
            build.broadcast(k.ir + i * step % 2**32, a.shape)
            for k, step in zip(keys, _KEY_STEPS, strict=True)
        )
        (high0, low0), (high1, low1) = map(_multiply, (a, c), _MULTIPLIERS)
        a, b, c, d = high1 ^ b ^ k0, low1, high0 ^ d ^ k1, low0
    return tuple(map(Tile, (a, b, c, d)))


def _draw(seed: Any, offset: Any) -> tuple[Tile, ...]:
    key, counter = _integer(seed, uint64, "seed"), _integer(offset, uint64, "offset")
    return philox((counter, counter >> 32, 0, 0), (key, key >> 32))


def _unit(bits: Tile) -> Tile:
    return cast(bits >> 8, float32) * 2.0**-24


def random_bits(seed: Operand, offset: Operand, /) -> Tile:
    """32 random bits for each offset.

    They depend only on the seed and the offset. So any tile shape, grid or GPU draws the same bits,
    and a backward pass can draw those of the forward pass again.

    Args:
        seed: An integer of up to 64 bits, which may be a run-time value or a tile.
        offset: An integer tile of up to 64 bits, such as each element's index in the whole array.

    Returns:
        A uint32 tile, in the shape to which the two broadcast.

    Example in a kernel:
        ```python
        many = ct.random_bits(42, ct.arange(8, dtype=ct.int32))
        print(many[5] == ct.random_bits(42, 5))  # 1
        ```
    """
    return _draw(seed, offset)[0]


def random_uniform(seed: Operand, offset: Operand, /) -> Tile:
    """A random float from 0 to below 1 for each offset: the top 24 of its `random_bits`.

    Args:
        seed: An integer of up to 64 bits, which may be a run-time value or a tile.
        offset: An integer tile of up to 64 bits, such as each element's index in the whole array.

    Returns:
        A float32 tile, in the shape to which the two broadcast.

    Example:
        ```python
        @ct.kernel
        def dropout(x, seed, rate):
            i = ct.bid(0) * 256 + ct.arange(256, dtype=ct.int32)
            kept = ct.random_uniform(seed, i) >= rate
            ct.scatter(x, i, ct.where(kept, ct.gather(x, i) / (1 - rate), 0))

        x = np.ones(1000, np.float32)
        ct.launch(None, (4,), dropout, (x, 42, 0.5))
        assert set(x.tolist()) == {0, 2} and 0.9 < x.mean() < 1.1
        ```
    """
    return _unit(random_bits(seed, offset))


def random_normal(seed: Operand, offset: Operand, /) -> Tile:
    """A number from the standard normal distribution for each offset.

    It is always finite, and within 5.8 of zero. It comes from the same draw as `random_uniform`, so
    give the two different seeds or offsets if they must be independent.

    Args:
        seed: An integer of up to 64 bits, which may be a run-time value or a tile.
        offset: An integer tile of up to 64 bits, such as each element's index in the whole array.

    Returns:
        A float32 tile, in the shape to which the two broadcast.

    Example in a kernel:
        ```python
        x = ct.random_normal(42, ct.arange(1024, dtype=ct.int32))
        print(ct.round(ct.sum(x * x) / 1024))  # 1
        ```
    """
    first, second, *_ = _draw(seed, offset)
    radius = maths.sqrt(-2.0 * maths.log(1.0 - _unit(first)))  # The Box-Muller transform.
    return checks.tile(radius * maths.cos(math.tau * _unit(second)))
