"""Inline PTX."""

from typing import Any

from tilec.frontend.language import checks
from tilec.frontend.language.promotion import broadcast_together
from tilec.frontend.language.tile import DTypeLike, Operand, Tile
from tilec.ir import build, ops
from tilec.ir.build import part
from tilec.ir.core import Value
from tilec.ir.ops.inline import PACKS


def inline_ptx(
    text: str, dtype: DTypeLike | tuple[DTypeLike, ...], /, *tiles: Operand, pack: int = 1
) -> Any:
    """Run the PTX `text` on each element of `tiles`, which broadcast together.

    The result is a tile of `dtype`, or a tuple of tiles for a tuple of dtypes. In the text, `%0`,
    `%1` and so on are the registers of the results, and then those of `tiles`:

        high = inline_ptx("mul.hi.u32 %0, %1, %2;", uint32, x, y)

    A bool is a predicate. Any other element has a register of its own width, or the low half of 16
    bits if it is a byte. A loose number is int32 or float32.

    With `pack`, a power of two up to 16, the text takes and gives so many neighbours along the last
    axis at once. Elements of 8 or 16 bits then share registers of 32 bits, lowest first, or one of
    16 bits for two bytes. Other elements take `pack` registers in a row:

        pairs = inline_ptx("cvt.rn.f16x2.f32 %0, %2, %1;", float16, x, pack=2)

    The text may only compute: any thread may run it, more than once, and on values that the kernel
    then discards. It may declare registers with `.reg` and branch to its own labels, if it always
    ends. Memory, other threads, and special registers such as `%laneid` are refused. `%%` is `%`.

    The simulator runs it. The interpreter does not, and it has no gradient.
    """
    checks.instance(text, str, "text")
    made = tuple(map(checks.dtype, checks.items(dtype)))
    if not made or not tiles:
        checks.refuse("dtype and tiles", "at least one each", (dtype, tiles))
    inputs = broadcast_together(*(checks.tile(x, "each of tiles") for x in tiles))
    count, shape = checks.integer(pack, "pack"), inputs[0].shape
    if count not in PACKS or (shape or (1,))[-1] % count:
        checks.refuse("pack", f"one of {PACKS} that divides the last extent of {shape}", count)
    operands = [column for x in inputs for column in _columns(x.ir, count)]
    columns = [
        ops.inline_ptx(*operands, text=text, dtypes=made, pack=count, element=i)
        for i in range(len(made) * count)
    ]
    results = tuple(Tile(_joined(columns[i * count :][:count], shape)) for i in range(len(made)))
    return results if isinstance(dtype, tuple) else results[0]


def _columns(x: Value, count: int) -> list[Value]:
    """The first element of every group, the second, and so on. Within a thread this is free."""
    if count == 1:
        return [x]
    groups = build.reshape(x, (*x.shape[:-1], x.shape[-1] // count, count))
    return [part(groups, len(x.shape), i) for i in range(count)]


def _joined(columns: list[Value], shape: tuple[int, ...]) -> Value:
    while len(columns) > 1:
        pairs = zip(columns[::2], columns[1::2], strict=True)
        columns = [ops.cat(x, y, axis=len(shape)) for x, y in pairs]
    return build.reshape(columns[0], shape)
