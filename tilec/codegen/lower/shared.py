"""Reads and writes tiles in shared memory, with the instruction that their layouts allow."""

from collections import defaultdict
from collections.abc import Sequence

from tilec.codegen.layout.linear import Layout, span
from tilec.codegen.layout.shared import Transfer, plan_transfer
from tilec.codegen.layout.trim import Trim
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.pairs import paired_first
from tilec.codegen.lower.values import Fragment, SharedTile
from tilec.codegen.machine import ops as machine
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.ir.bits import bits_of, log2
from tilec.ir.core import Op


def apply(layout: Layout, number: Reg) -> Reg:
    """Evaluate a layout at run time. Bits that move by the same distance move together."""
    masks: defaultdict[int, int] = defaultdict(int)
    for i, column in enumerate(layout.columns):
        if number.low < 0 or (1 << i) <= number.high:
            for bit in bits_of(column):
                masks[log2(bit) - i] |= 1 << i
    result = number & 0
    for distance, mask in sorted(masks.items()):
        is_whole = number.low >= 0 and mask == 2 ** number.high.bit_length() - 1
        part = number if is_whole else number & mask
        result ^= (part << distance) if distance >= 0 else (part >> -distance)
    return result


def is_kept(trim: Trim, layout: Layout, thread: Reg, key: int) -> Reg:
    """Whether this thread's element at `key` lies within a trim."""
    f = thread.scope.emitter
    tests = (
        f.compare("slt", apply(layout.without(~mask), thread), limit - (key & mask))
        for mask, limit in trim.axes
        if (layout.mask | key) & mask >= limit
    )
    return f.all_of(tests)


def is_stored(cx: Context, tile: SharedTile, layout: Layout, key: int) -> Reg:
    return is_kept(tile.trim, layout.then(tile.layout), cx.thread, tile.layout(key))


def addresses(
    cx: Context,
    tile: SharedTile,
    layout: Layout,
    keys: Sequence[int],
    moved: tuple[Reg, int] | None = None,
) -> list[tuple[Reg, int]]:
    """A register and an immediate for each key. `moved` is a further offset and its mask.

    A key's offset is combined by XOR only in the bits that the thread's may have too. A thread
    whose element is padding, and is not stored, gets the address of one that is.
    """
    own = layout.then(tile.layout)
    start, mask = apply(own, cx.thread), own.mask
    if moved:
        start, mask = start ^ moved[0], mask | moved[1]
    fixed = [cx.f.address_of(tile.buffer)]
    if tile.stage is not None:
        fixed.append(tile.stage * tile.unit)
    found = []
    for x in map(tile.layout, keys):
        first = start
        if tile.trim.cut & own.mask:
            is_there = is_kept(tile.trim, own, cx.thread, x)
            first = cx.f.select(is_there, start, start & ~(tile.trim.cut & own.mask))
        found.append((cx.f.total([*fixed, first ^ (x & mask)]), tile.offset + (x & ~mask)))
    return found


def _transfer(
    cx: Context, tile: SharedTile, layout: Layout, bits: Sequence[int], matrix: str
) -> Transfer:
    # Rows of a stored matrix must be distinct, and a matrix store takes no predicate.
    is_even = not layout.copies and not layout.then(tile.layout).mask & tile.trim.cut
    allowed = cx.features.has(matrix) and (matrix == "ldmatrix" or is_even)
    whole = [bit for bit in bits if not tile.layout(bit) & tile.trim.cut]
    move = plan_transfer(layout, tile.layout, packing.size_of(tile.type), whole, allowed)
    if move.form != "vector":
        cx.features.use(matrix)
    return move


def read(
    cx: Context,
    tile: SharedTile,
    layout: Layout,
    bits: Sequence[int] | None = None,
    start: int = 0,
    moved: tuple[Reg, int] | None = None,
) -> dict[int, Reg]:
    """Read `start` plus each combination of `bits`: by default, all of a thread's elements.

    The earlier of `bits` are the likelier to share an instruction, and a register.
    """
    bits = bits_of(layout.register_mask(tile.size)) if bits is None else bits
    move = _transfer(cx, tile, layout, bits, "ldmatrix")
    keys = [start | key for key in span(tuple(bit for bit in bits if bit not in move.bits))]
    inner = span(move.bits)
    types = _word_types(move, tile.type)
    name = _instruction(move, "ld", tile.type, len(types))
    operands = packing.operand_list(0, len(types), move.form != "vector")
    cx.f.touch(tile.buffer, writes=False, owner=tile.owner)
    found: dict[int, Reg] = {}
    for key, (address, offset) in zip(
        keys, addresses(cx, tile, move.addresses, keys, moved), strict=True
    ):
        code = f"{name} {operands}, [${len(types)}+{offset}];"
        if tile.trim.keeps(tile.layout(key)):
            words = cx.f.asm(code, address, gives=types, kind="read")
            elements = packing.unpack(words, tile.type, len(inner))
        else:
            elements = [cx.f.const(tile.type, 0)] * len(inner)
        found.update(zip((key | x for x in inner), elements, strict=True))
    return found


def write(cx: Context, tile: SharedTile, x: Fragment, fixed: int = 0, start: int = 0) -> None:
    """Write the elements whose `fixed` register bits equal `start`. Copies are written once."""
    bits = bits_of(x.layout.register_mask(x.size) & ~fixed)
    move = _transfer(cx, tile, x.layout, bits, "stmatrix")
    keys = [start | key for key in span(tuple(bit for bit in bits if bit not in move.bits))]
    keys = [key for key in keys if tile.trim.keeps(tile.layout(key))]
    count = len(_word_types(move, tile.type))
    name = _instruction(move, "st", tile.type, count)
    operands = packing.operand_list(1, count, move.form != "vector")
    cx.f.touch(tile.buffer, writes=True, owner=tile.owner)
    for key, (address, offset) in zip(keys, addresses(cx, tile, move.addresses, keys), strict=True):
        words = packing.pack([x.regs[key | inner] for inner in span(move.bits)])
        if move.form != "vector":
            words = list(map(packing.as_integer, words))
        code = f"{name} [$0+{offset}], {operands};"
        when = cx.is_first_copy(x.layout) & is_stored(cx, tile, x.layout, key)
        cx.f.asm(code, address, *words, when=when)


def _word_types(move: Transfer, type: str) -> list[str]:
    types = packing.word_types(type, 1 << len(move.bits))
    return types if move.form == "vector" else ["i32"] * len(types)


def _instruction(move: Transfer, verb: str, type: str, words: int) -> str:
    if move.form == "vector":
        return f"{verb}.shared{packing.access_suffix(type, 1 << len(move.bits))}"
    transposed = ".trans" if move.form == "transposed matrix" else ""
    return f"{verb}matrix.sync.aligned.m8n8.x{words}{transposed}.shared.b16"


@lowers(machine.from_shared)
def _from_shared(cx: Context, op: Op) -> Fragment:
    tile, layout = cx.shared(op["x"]), cx.layout_of(op.result)
    return Fragment(layout, tile.size, read(cx, tile, layout, paired_first(cx, op.result)))


@lowers(machine.to_shared)
def _to_shared(cx: Context, op: Op) -> SharedTile:
    x = cx.tile(op["x"])
    swizzled, buffer, owner = (op.attrs[name] for name in ("swizzled", "buffer", "owner"))
    tile = SharedTile(buffer, swizzled.layout, x.type, owner=owner, trim=swizzled.offset_trim)
    write(cx, tile, x)
    if op.attrs["fence"]:
        cx.f.asm("fence.proxy.async.shared::cta;")
    return tile


@lowers(machine.write_stage)
def _write_stage(cx: Context, op: Op) -> None:
    write(cx, cx.shared(op["target"]), cx.tile(op["x"]))
