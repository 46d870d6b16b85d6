"""`flip`, `take` and `scatter_add`, by the routes of `layout.indexing`."""

import functools

from tilec.codegen.analysis.values import size_of
from tilec.codegen.layout.indexing import Lookup, flipped_warp_bits, to_line
from tilec.codegen.layout.linear import Layout, dense_layout, span
from tilec.codegen.layout.shared import VECTOR_BYTES
from tilec.codegen.lower.abreast import to_the_end
from tilec.codegen.lower.arithmetic import native_op
from tilec.codegen.lower.casts import constant
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.convert import shuffle, through_shared
from tilec.codegen.lower.shared import addresses, apply, read, write
from tilec.codegen.lower.values import Fragment, SharedTile, register_type
from tilec.codegen.machine import ops as machine
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.codegen.thread.integers import known_divisor
from tilec.ir.bits import axis_bits, bits_of, log2
from tilec.ir.core import Op, Value

SUMS = {"i32": "u32", "i64": "u64", "float": "f32", "double": "f64"}


@lowers(machine.flip)
def _flip(cx: Context, op: Op) -> Fragment:
    x, axis = cx.tile(op["x"]), sum(axis_bits(op["x"].shape, op.attrs["axis"]))
    layout, keys = x.layout, x.layout.registers(x.size)
    for buffer in op.attrs["buffers"]:
        x = to_the_end(through_shared(cx, x, layout, buffer, flipped_warp_bits(op, layout)))
    regs = [x.regs[key] for key in keys]
    if lanes := sum(1 << i for i, bit in enumerate(layout.lanes) if bit & axis):
        words = (shuffle(word, "bfly", cx.f.i32(lanes)) for word in packing.to_carry(regs))
        regs = packing.from_carried(words, x.type, len(keys))
    moved = (key ^ (axis & ~layout.mask) for key in keys)
    return Fragment(layout, x.size, dict(zip(moved, regs, strict=True)))


def _in_row_major(op: Op, x: Value) -> SharedTile:
    offsets = dense_layout(size_of(x), x.dtype.itemsize)
    return SharedTile(op.attrs["buffers"][0], offsets, register_type(x.dtype))


@lowers(machine.take)
def _take(cx: Context, op: Op) -> Fragment:
    x, index = cx.tile(op["x"]), cx.tile(op["index"])
    lookup = Lookup(op, x.layout, index.layout)
    along = Layout(lookup.along)
    steps = {key: apply(along, i) for key, i in index.regs.items()}  # This keeps them inside.
    if not op.attrs["buffers"]:
        # A broadcast index repeats its registers.
        found = functools.cache(functools.partial(_from_registers, cx, x, lookup))
        regs = {key: found(lookup.to_line(key), step) for key, step in steps.items()}
        return Fragment(index.layout, index.size, regs)

    tile, itemsize = _in_row_major(op, op["x"]), op.result.dtype.itemsize
    write(cx, tile, x)
    cx.f.touch(tile.buffer, writes=False)

    vector = _adjacent_bits(lookup, index, VECTOR_BYTES // itemsize)
    count = 1 << len(vector)

    @functools.cache
    def elements(line: int, step: Reg) -> list[Reg]:
        ((start, offset),) = addresses(cx, tile, lookup.lines, [line])
        address, types = start + step * itemsize, packing.word_types(x.type, count)
        name = f"ld.shared{packing.access_suffix(x.type, count)}"
        code = f"{name} {packing.operand_list(0, len(types))}, [${len(types)}+{offset}];"
        return packing.unpack(cx.f.asm(code, address, gives=types, kind="read"), x.type, count)

    regs = {}
    for key in (key for key in steps if not key & sum(vector)):
        keys = (key | inner for inner in span(vector))
        regs.update(zip(keys, elements(lookup.to_line(key), steps[key]), strict=True))
    return Fragment(index.layout, index.size, regs)


def _adjacent_bits(lookup: Lookup, index: Fragment, most: int) -> tuple[int, ...]:
    """The register bits that count through one aligned vector of the table, as in a slice."""
    found: list[int] = []
    for bit in bits_of(index.layout.register_mask(index.size))[: log2(most)]:
        distance, firsts = 1 << len(found), [key for key in index.regs if not key & (2 * bit - 1)]
        # Either the bit leads to the next line, or the index follows it.
        moves = distance if lookup.to_line(bit) != distance else 0
        if moves and (lookup.to_line(bit) or distance not in lookup.along or lookup.along[0] > 1):
            break
        pairs = ((index.regs[key], index.regs[key | bit]) for key in index.regs if not key & bit)
        if any(first + moves is not second for first, second in pairs):
            break
        if moves and any(known_divisor(index.regs[key]) <= distance for key in firsts):
            break
        found.append(bit)
    return tuple(found)


def _from_registers(cx: Context, x: Fragment, lookup: Lookup, line: int, step: Reg) -> Reg:
    """Fetch each register that may hold the element from the lane that does, and choose."""
    number, choices = (apply(lookup.lines, cx.thread) | step) | line, bits_of(lookup.choices)
    known = line & ~x.layout.mask
    found = [x.regs[known | key] for key in span(tuple(choices))]
    if not lookup.stays_in_lane:
        lane = apply(Layout(x.layout.lanes).inverse(x.size), number)
        found = [shuffle(reg, "idx", lane) for reg in found]
    for bit in choices:
        upper = cx.f.compare("ne", number & bit, 0)
        found = [cx.f.select(upper, b, a) for a, b in zip(found[::2], found[1::2], strict=True)]
    return found[0]


@lowers(machine.scatter_add)
def _scatter_add(cx: Context, op: Op) -> Fragment:
    f, x, index = cx.f, cx.tile(op["x"]), cx.tile(op["index"])
    tile, layout, size = _in_row_major(op, op.result), cx.layout_of(op.result), size_of(op.result)
    shape, axis, zero = op.result.shape, op.attrs["axis"], constant(f, op.result.dtype, 0)
    write(cx, tile, Fragment(layout, size, dict.fromkeys(layout.registers(size), zero)))
    lines = to_line(op["x"].shape, shape, axis)
    unit = tile.layout(min(axis_bits(shape, axis), default=0))
    f.touch(tile.buffer, writes=True)
    for key, i in index.regs.items():
        ((start, offset),) = addresses(cx, tile, x.layout.then(lines), [lines(key)])
        counts = cx.is_first_copy(x.layout) & f.compare("ult", i, shape[axis])
        if x.type == "double" and not cx.features.use("float64 atomic add"):
            f.branch(
                counts, functools.partial(_add_by_swapping, start + i * unit + offset, x.regs[key])
            )
        else:
            code = f"red.shared.add.{SUMS[x.type]} [$0+{offset}], $1;"
            f.asm(code, start + i * unit, x.regs[key], when=counts)
    return Fragment(layout, size, read(cx, tile, layout))


def _add_by_swapping(address: Reg, x: Reg) -> None:
    f = x.scope.emitter

    def attempt(expected: Reg) -> list[Reg]:
        total = packing.as_integer(native_op("add", packing.bitcast(expected, x.type), x))
        code = "atom.shared.cas.b64 $0, [$1], $2, $3;"
        (found,) = f.asm(code, address, expected, total, gives=["i64"])
        return [f.compare("ne", found, expected), found]

    f.repeat([f.const("i64", 0)], attempt)
