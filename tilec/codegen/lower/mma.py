"""Matrix products by `mma.sync` or by FMA."""

from collections.abc import Callable

from tilec.codegen.layout.atoms import PTX_TYPES, Atom, Product
from tilec.codegen.layout.linear import Layout, span
from tilec.codegen.lower.arithmetic import native_op
from tilec.codegen.lower.casts import cast
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.shared import apply
from tilec.codegen.lower.values import Fragment
from tilec.codegen.lower.wgmma import async_product
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.ir import ops
from tilec.ir.bits import bits_of, log2
from tilec.ir.core import Op, Value

FMAS_PER_TRIP = 256  # Enough to hide the loop, and few enough to compile quickly.


@lowers(ops.mma)
def _mma(cx: Context, op: Op) -> Fragment:
    atom: Atom | None = op.attrs["atom"]
    acc = cx.get(op.operands[2], op.attrs["layout"])
    if atom is None:
        return _by_fma(cx, op, acc)
    cx.target.use(atom.feature)
    return async_product(cx, op, atom, acc) if atom.is_async else _by_warps(cx, op, atom, acc)


def _steps(cx: Context, op: Op, atom: Atom, name: str) -> Callable[[int], dict[int, Reg]]:
    """Reads an operand one step of K at a time, so that only a slice is ever in registers."""
    product, value = Product(op), op.operands["ab".index(name)]
    layout, tile = product.operand_layout(atom, name, op.attrs["layout"]), cx.shared(value)
    if tile is None:
        whole = cx.get(value, layout).regs
        return lambda start: whole
    own = [bit for bit in product.register_bits(atom, name) if bit]
    depth = product.along(name, "k")
    rest = [bit for bit in bits_of(layout.register_mask(tile.size)) if bit not in (*own, *depth)]
    return lambda start: cx.read(tile, layout, own + rest, start)


def _by_warps(cx: Context, op: Op, atom: Atom, acc: Fragment) -> Fragment:
    product, regs = Product(op), dict(acc.regs)
    a_keys, b_keys, c_keys = (span(product.register_bits(atom, name)) for name in "abc")
    a_type, b_type, c_type = (PTX_TYPES[x.dtype] for x in op.operands)
    name = f"mma.sync.aligned.{atom.shape}.row.col.{c_type}.{a_type}.{b_type}.{c_type}"
    readers = [_steps(cx, op, atom, operand) for operand in "ab"]
    starts = [span(product.along(operand, "k")[log2(atom.depth) :]) for operand in "ab"]
    to_a, to_b = product.carry("c", "a"), product.carry("c", "b")
    corners = [key for key in acc.layout.registers(acc.size) if not key & max(c_keys)]

    for a_start, b_start in zip(*starts, strict=True):
        a, b = readers[0](a_start), readers[1](b_start)
        for corner in corners:
            left = packing.operand_words([a[a_start | to_a(corner) | key] for key in a_keys])
            right = packing.operand_words([b[b_start | to_b(corner) | key] for key in b_keys])
            old = [regs[corner | key] for key in c_keys]
            lists, first = [], 0
            for part in (old, left, right, old):
                lists.append(packing.operand_list(first, len(part), braces=True))
                first += len(part)
            code = f"{name} {', '.join(lists)};"
            new = cx.f.asm(code, *left, *right, *old, gives=[x.type for x in old], kind="read")
            regs.update(zip((corner | key for key in c_keys), new, strict=True))
        cx.catch_up()  # Copies issue while the tensor cores work on the first step.
    return Fragment(acc.layout, acc.size, regs)


def _by_fma(cx: Context, op: Op, acc: Fragment) -> Fragment:
    """A loop over K, which reads a few columns of A and rows of B on each trip."""
    f, product, dtype = cx.f, Product(op), op.result.dtype
    keys = acc.layout.registers(acc.size)
    unrolled = log2(min(product.k, max(FMAS_PER_TRIP // len(keys), 1), 16))
    trips = product.k >> unrolled
    cx.catch_up()

    def read(name: str, value: Value, trip: Reg) -> list[list[Reg]]:
        """For each k of the trip, the factor that goes with each of `keys`."""
        tile, depth = cx.shared(value), product.along(name, "k")
        assert tile is not None
        layout, carry = product.operand_layout(None, name, acc.layout), product.carry("c", name)
        bits = [
            bit for bit in bits_of(layout.register_mask(tile.size)) if bit not in depth[unrolled:]
        ]
        moves = Layout(depth[unrolled:]).then(tile.layout)
        found = cx.read(tile, layout, bits, moved=(apply(moves, trip), moves.mask))
        wide = {key: cast(cx.target, [x], value.dtype, dtype)[0] for key, x in found.items()}
        return [[wide[k | carry(key)] for key in keys] for k in span(depth[:unrolled])]

    def body(trip: Reg, *first: Reg) -> list[Reg]:
        sums = list(first)
        for xs, ys in zip(
            read("a", op.operands[0], trip), read("b", op.operands[1], trip), strict=True
        ):
            terms = zip(xs, ys, sums, strict=True)
            sums = [native_op("fma", x, y, z) if dtype.is_float else x * y + z for x, y, z in terms]
        return [f.compare("ne", trip + 1, trips), trip + 1, *sums]

    first = [f.i32(0), *(acc.regs[key] for key in keys)]
    last = body(*first)[2:] if trips == 1 else f.repeat(first, body, unroll=False)[1:]
    return Fragment(acc.layout, acc.size, dict(zip(keys, last, strict=True)))
