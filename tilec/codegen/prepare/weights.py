"""Turns a product round, so that a B which the threads must handle becomes the A.

That is so for quantised weights, and for tfloat32 that is not contiguous along K. Only A can come
from registers or tensor memory. As B, it would be written to shared memory and read again, with a
barrier between. The transposes are views: `a @ w` is `(w.T @ a.T).T`.
Turning also serves a product of 96x128: `wgmma` takes any multiple of 8 columns, but 64 rows.
"""

from collections.abc import Sequence

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.products import atoms_for_dtype
from tilec.codegen.analysis.sums import Sum, sums_of
from tilec.codegen.analysis.values import through_views, to_root
from tilec.codegen.layout.atoms import WARPGROUP_ROWS, WGMMA, Product
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Block, Builder, Kernel, Op, Value
from tilec.ir.rewrite import Rewriter
from tilec.ir.types import TileType


def weights_first(info: KernelInfo) -> Kernel | None:
    turned = {op for op in info.products if _gains(info, op) or _fills_warpgroups(info, op)}
    return _Turner(info, turned).run(info.kernel) if turned else None


def _gains(info: KernelInfo, op: Op) -> bool:
    if op.rest:
        return False
    shape, depth = op.result.shape, op["a"].shape[-1]
    families = [x.family for x in atoms_for_dtype(info.target, op) if x.depth <= depth]
    fits = len(shape) == 2 and shape[0] >= 8 and shape[1] >= WARPGROUP_ROWS
    wastes_rows = Product(op).covered(None)["n"] % WARPGROUP_ROWS
    if not (families and fits) or wastes_rows or shape in info.needs_whole_rows:
        return False
    if op["a"].dtype is dtypes.tfloat32:  # With `mma.sync` too, as its rows can then be spread.
        return _is_loaded_along(info, op, "a", "k") and _is_loaded_along(info, op, "b", "n")
    is_loaded = through_views(op["a"])[0].producer in info.accesses and op["a"].dtype.itemsize == 2
    return is_loaded and families[0].async_proxy and info.is_dequantised(op["b"])


def _is_loaded_along(info: KernelInfo, op: Op, name: str, axis: str) -> bool:
    root, _ = through_views(op[name])
    if not root.producer or not (access := info.accesses.get(root.producer)):
        return False
    return tuple(map(to_root(op[name]), Product(op).along(name, axis)[:1])) == access.order[:1]


def _transposed(x: Value) -> Value:
    return ops.permute(x, axes=(1, 0))


def _with_rows_spread(x: Value) -> Value:
    """Bits 2 and 4 of a row's number trade places. That is its own inverse.

    Of a tfloat32 A that is contiguous along M, eight neighbouring rows by four steps along K would
    lie in only half of the banks.
    """
    rows, columns = x.shape
    bits = build.reshape(x, (rows // 32, 2, 2, 2, 4 * columns))
    return build.reshape(ops.permute(bits, axes=(0, 3, 2, 1, 4)), x.shape)


def _fills_warpgroups(info: KernelInfo, op: Op) -> bool:
    """Whether it does so only when it is turned."""
    _, m, n, k = op.attrs["extents"] or (1, 0, 0, 0)
    has_wgmma = any(x.family is WGMMA and x.depth <= k for x in atoms_for_dtype(info.target, op))
    is_free = len(op.result.shape) == 2 and op.result.shape not in info.needs_whole_rows
    is_uneven = m > WARPGROUP_ROWS // 2 and m % WARPGROUP_ROWS != 0
    return has_wgmma and is_free and is_uneven and n % WARPGROUP_ROWS == 0


class _Turner(Rewriter):
    """A sum stays turned from its first product to its last, also as a loop's variable."""

    def __init__(self, info: KernelInfo, turned: set[Op]) -> None:
        super().__init__()
        self.turned, self.sums = turned, sums_of(info, turned)
        self.variables = {x for one in self.sums for x in one.values}
        words = {op for op in turned if op["b"].dtype is dtypes.tfloat32 and _gains(info, op)}
        self.spread = [one for one in self.sums if words.issuperset(one.products)]

    def _rows(self, x: Value, one: Sum) -> Value:
        return _with_rows_spread(x) if one in self.spread else x

    def block(self, old: Block) -> Block:
        types = (
            TileType(x.dtype, x.shape[::-1]) if x in self.variables else x.type for x in old.args
        )
        new = Block(list(map(Value, types)))
        with Builder(new):
            new.results = self.inline(old, new.args)
        return new

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        for one in (one for one in self.sums if one.first is op):
            start = _transposed(operands[one.operand])
            operands[one.operand] = self._rows(start, one)
        if op in self.turned:
            a, b, acc = operands
            extents = op.attrs["extents"] and tuple(op.attrs["extents"][i] for i in (0, 2, 1, 3))
            (one,) = (one for one in self.sums if op in one.products)
            a, b = self._rows(_transposed(b), one), _transposed(a)
            results = [ops.mma(a, b, acc, **op.attrs | {"extents": extents})]
        else:
            results = (self.copy if op.blocks else self.clone)(op, operands).results
        for one in (one for one in self.sums if one.total in op.results):
            i = op.results.index(one.total)
            total = _transposed(self._rows(results[i], one))
            results = [*results[:i], total, *results[i + 1 :]]
        return results
