"""Products without tensor cores: a loop over K that reads a few columns of A and rows of B."""

from tilec.codegen.layout.atoms import Product
from tilec.codegen.layout.linear import Layout, span
from tilec.codegen.lower.arithmetic import native_op
from tilec.codegen.lower.casts import cast
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.shared import apply, read
from tilec.codegen.lower.values import Fragment
from tilec.codegen.machine import ops as machine
from tilec.codegen.thread.code import Reg
from tilec.ir.bits import bits_of, log2, lowest_bit
from tilec.ir.core import Op

FMAS_PER_ITERATION = 256  # Enough to hide the loop, and few enough to compile quickly.


@lowers(machine.mma_fma)
def _product(cx: Context, op: Op) -> Fragment:
    f, product, dtype, acc = cx.f, Product(op), op.result.dtype, cx.tile(op["acc"])
    keys = product.trim(None, "c").kept(acc.layout.register_mask(acc.size))
    k = product.covered(None)["k"]
    unrolled = log2(min(lowest_bit(k), max(FMAS_PER_ITERATION // len(keys), 1), 16))
    iterations = k >> unrolled

    def factors(name: str, iteration: Reg) -> list[list[Reg]]:
        """For each k of the iteration, the factor that goes with each of `keys`."""
        tile, depth = cx.shared(op[name]), product.along(name, "k")
        layout, carry = product.operand_layout(None, name, acc.layout), product.carry("c", name)
        bits = bits_of(layout.register_mask(tile.size) & ~sum(depth[unrolled:]))
        moves = Layout(depth[unrolled:]).then(tile.layout)
        found = read(cx, tile, layout, bits, moved=(apply(moves, iteration), moves.mask))
        wide = {key: cast(cx.features, [x], op[name].dtype, dtype)[0] for key, x in found.items()}
        return [[wide[k | carry(key)] for key in keys] for k in span(depth[:unrolled])]

    def body(iteration: Reg, *first: Reg) -> list[Reg]:
        sums = list(first)
        for xs, ys in zip(factors("a", iteration), factors("b", iteration), strict=True):
            terms = zip(xs, ys, sums, strict=True)
            sums = [native_op("fma", x, y, z) if dtype.is_float else x * y + z for x, y, z in terms]
        return [f.compare("ne", iteration + 1, iterations), iteration + 1, *sums]

    first = [f.i32(0), *(acc.regs[key] for key in keys)]
    last = body(*first)[2:] if iterations == 1 else f.repeat(first, body, unroll=False)[1:]
    return Fragment(acc.layout, acc.size, acc.regs | dict(zip(keys, last, strict=True)))
