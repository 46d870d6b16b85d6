"""Makes a kernel *persistent*: as many blocks start as can run at once, and they share the grid.

A workspace then stays small. And a producer loads the next tile's operands during this one's
epilogue, which with one block on each SM nothing else would overlap.
"""

from collections.abc import Sequence

from tilec.codegen.prepare.ops import user_grid
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Block, Builder, Kernel, Op, Value, build_block
from tilec.ir.rewrite import Rewriter


def loop_over_grid(kernel: Kernel) -> Kernel:
    """The position steps on like a mixed-radix number, as to divide in 64 bits is slow."""
    body = Block([Value(x.type) for x in kernel.body.args])
    with Builder(body):
        extents = [user_grid(axis=axis) for axis in range(3)]
        x, y, z = (build.cast(n, dtypes.uint32) for n in extents)
        first, step = (
            build.cast(kind(axis=0), dtypes.uint32) for kind in (ops.bid, ops.num_blocks)
        )
        start, stride = ([n % x, n // x % y, n // x // y] for n in (first, step))

        def one_block(_: Value, *position: Value) -> list[Value]:
            signed = [build.cast(p & (2**31 - 1), dtypes.int32) for p in position]
            _Relocator(signed, extents).inline(kernel.body, body.args)
            following = [p + s for p, s in zip(position, stride, strict=True)]
            for axis, extent in enumerate((x, y)):
                wraps = following[axis] >= extent
                following[axis] = ops.where(wraps, following[axis] - extent, following[axis])
                following[axis + 1] += build.cast(wraps, dtypes.uint32)
            return following

        first, step, x64, y64, z64 = (build.cast(n, dtypes.int64) for n in (first, step, x, y, z))
        block = build_block([first.type, *(p.type for p in start)], one_block)
        ops.for_.emit(first, x64 * y64 * z64, step, *start, blocks=[block])
    return Kernel(kernel.name, kernel.params, body)


class _Relocator(Rewriter):
    def __init__(self, position: list[Value], extents: list[Value]) -> None:
        super().__init__()
        self.replacements = {ops.bid: position, ops.num_blocks: extents}

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind in self.replacements:
            return [self.replacements[op.kind][op.attrs["axis"]]]
        return self.clone(op, operands).results
