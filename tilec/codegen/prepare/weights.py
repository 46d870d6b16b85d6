"""Turns a product round, so that its quantised weights become the A of `wgmma`.

Only A can come from registers. As B, the converted weights would be written to shared memory and
read again, with a barrier between. The transposes are views: `a @ w` is `(w.T @ a.T).T`.
"""

from collections.abc import Sequence

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.products import atoms_for_dtype
from tilec.codegen.analysis.values import through_views
from tilec.codegen.layout.atoms import WARPGROUP_ROWS
from tilec.ir import ops
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.rewrite import Rewriter


def weights_first(info: KernelInfo) -> Kernel | None:
    turned = {op for op in info.products if _gains(info, op)}
    return _Turner(turned).run(info.kernel) if turned else None


def _gains(info: KernelInfo, op: Op) -> bool:
    if op.rest:
        return False
    shape, depth = op.result.shape, op["a"].shape[-1]
    if not any(x.family.async_proxy and x.depth <= depth for x in atoms_for_dtype(info.target, op)):
        return False
    fits = len(shape) == 2 and shape[0] >= 8 and shape[1] >= WARPGROUP_ROWS
    is_loaded = through_views(op["a"])[0].producer in info.accesses and op["a"].dtype.itemsize == 2
    is_free = shape not in info.needs_whole_rows
    return fits and is_loaded and is_free and info.is_dequantised(op["b"])


class _Turner(Rewriter):
    def __init__(self, turned: set[Op]) -> None:
        super().__init__()
        self.turned = turned

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op not in self.turned:
            return self.clone(op, operands).results
        a, b, acc = (ops.permute(x, axes=(1, 0)) for x in operands)
        return [ops.permute(ops.mma(b, a, acc, **op.attrs), axes=(1, 0))]
