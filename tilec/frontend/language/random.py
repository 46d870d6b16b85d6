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
    """Four random uint32 tiles from four 32-bit counter words and two key words."""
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
    """A random uint32 for each offset. The seed and the offsets are integers of up to 64 bits."""
    return _draw(seed, offset)[0]


def random_uniform(seed: Operand, offset: Operand, /) -> Tile:
    """A random float32 in [0, 1) for each offset."""
    return _unit(random_bits(seed, offset))


def random_normal(seed: Operand, offset: Operand, /) -> Tile:
    """A float32 from the standard normal distribution for each offset."""
    first, second, *_ = _draw(seed, offset)
    radius = maths.sqrt(-2.0 * maths.log(1.0 - _unit(first)))  # The Box-Muller transform.
    return checks.tile(radius * maths.cos(math.tau * _unit(second)))
