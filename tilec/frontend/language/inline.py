"""Inline PTX."""

from typing import Any

from tilec.frontend.language import checks
from tilec.frontend.language.promotion import broadcast_together
from tilec.frontend.language.tile import DTypeLike, Operand, Tile
from tilec.frontend.limits import STEPS_PER_CHARACTER, spend
from tilec.ir import build, ops
from tilec.ir.build import part
from tilec.ir.core import Value
from tilec.ir.ops.inline import PACKS


def inline_ptx(
    text: str, dtype: DTypeLike | tuple[DTypeLike, ...], /, *tiles: Operand, pack: int = 1
) -> Any:
    """Run PTX of your own on each element.

    The text may only compute: any thread may run it, more than once, and on values that the kernel
    then discards. Memory, other threads, calls, `ret` and directives other than `.reg` are refused.
    So is every name that it does not declare, special registers such as `%laneid` included. Its
    registers and labels are its own in each copy, and a loop in it must end for any operands.

    `ptxas` checks it for the target, and the kernel's PTX version rises if it must. Without
    `ptxas`, only the instructions that the simulator knows pass. The simulator runs it. The
    interpreter refuses it, and so does a gradient that would pass through it.

    Args:
        text: Instructions in which `%0`, `%1` and so on are the registers of the results, and then
            those of `tiles`. `%%` stands for `%`. A bool is a predicate. Any other element has a
            register of its own width, or the low half of 16 bits if it is a byte.
        dtype: That of the result, or a tuple for several results.
        *tiles: One operand or more, which broadcast together. A loose number is int32 or float32.
        pack: How many neighbours along the last axis the text takes and gives at once: a power of
            two up to 16 that divides that extent. Elements of 8 or 16 bits then share registers of
            32 bits, lowest first, or one of 16 bits for two bytes. Other elements take `pack`
            registers in a row.

    Returns:
        A tile in the operands' shape, or a tuple of them for a tuple of dtypes.

    Example:
        ```python
        @ct.kernel
        def square(x, high, halves):
            t = ct.load(x, 0, 4)
            ct.store(high, 0, ct.inline_ptx("mul.hi.u32 %0, %1, %1;", ct.uint32, t))
            h = ct.load(halves, 0, 4)
            ct.store(halves, 0, ct.inline_ptx("mul.f16x2 %0, %1, %1;", ct.float16, h, pack=2))

        x, high = np.full((2, 4), 2**17, np.uint32)
        halves = np.arange(4, dtype=np.float16)
        with ct.device("sim"):
            ct.launch(None, (1,), square, (x, high, halves))
        assert high[0] == 4 and halves.tolist() == [0, 1, 4, 9]
        ```
    """
    checks.instance(text, str, "text")
    made = tuple(map(checks.dtype, checks.items(dtype)))
    if not made or not tiles:
        checks.refuse("dtype and tiles", "at least one each", (dtype, tiles))
    inputs = broadcast_together(*(checks.tile(x, "each of tiles") for x in tiles))
    count, shape = checks.integer(pack, "pack"), inputs[0].shape
    if count not in PACKS or (shape or (1,))[-1] % count:
        checks.refuse("pack", f"one of {PACKS} that divides the last extent of {shape}", count)
    spend(len(text) * STEPS_PER_CHARACTER)
    operands = [column for x in inputs for column in _columns(x.ir, count)]
    columns = [
        ops.inline_ptx(*operands, text=text, dtypes=made, pack=count, element=i)
        for i in range(len(made) * count)
    ]
    groups = (columns[i : i + count] for i in range(0, len(columns), count))
    results = tuple(Tile(build.reshape(build.joined(x, len(shape)), shape)) for x in groups)
    return results if isinstance(dtype, tuple) else results[0]


def _columns(x: Value, count: int) -> list[Value]:
    """The first element of every group, the second, and so on. Within a thread this is free."""
    if count == 1:
        return [x]
    groups = build.reshape(x, (*x.shape[:-1], x.shape[-1] // count, count))
    return [part(groups, len(x.shape), i) for i in range(count)]
