"""Spells out the scales of block-scaled products, for whatever has no instruction for them."""

from collections.abc import Callable, Sequence

from tilec.ir import build, dtypes, ops
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.rewrite import Rewriter


def is_scaled(op: Op) -> bool:
    return op.kind is ops.mma and bool(op.rest)


def apply_scales(kernel: Kernel, keeps: Callable[[Op], bool] = lambda op: False) -> Kernel:
    """Each product that is not kept multiplies its operands by their scales, in bfloat16."""
    chosen = {op for op in kernel.body.walk() if is_scaled(op) and not keeps(op)}
    return _Scaler(chosen).run(kernel) if chosen else kernel


class _Scaler(Rewriter):
    def __init__(self, chosen: set[Op]) -> None:
        super().__init__()
        self.chosen = chosen

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op not in self.chosen:
            return self.clone(op, operands).results
        a, b, acc, of_a, of_b = operands
        return [
            ops.mma(_scaled(a, of_a, len(a.shape) - 1), _scaled(b, of_b, len(b.shape) - 2), acc)
        ]


def _scaled(x: Value, scale: Value, axis: int) -> Value:
    """Each product of an element and its scale fits in bfloat16's 8 bits."""
    if x.dtype is dtypes.uint8:
        pairs = (*x.shape[: axis + 1], 2, *x.shape[axis + 1 :])
        shifts = build.cast(build.positions(pairs, axis + 1) * 4, x.dtype)
        single = build.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
        halves = ops.bitcast(
            (build.broadcast(single, pairs) >> shifts) & 15, dtype=dtypes.float4_e2m1fn
        )
        x = build.reshape(halves, [2 * n if i == axis else n for i, n in enumerate(x.shape)])
    before, blocks, after = x.shape[:axis], scale.shape[axis], x.shape[axis + 1 :]
    groups = (*before, blocks, x.shape[axis] // blocks, *after)
    factors = build.reshape(build.cast(scale, dtypes.float32), (*before, blocks, 1, *after))
    product = build.reshape(build.cast(x, dtypes.float32), groups) * build.broadcast(
        factors, groups
    )
    return build.cast(build.reshape(product, x.shape), dtypes.bfloat16)
