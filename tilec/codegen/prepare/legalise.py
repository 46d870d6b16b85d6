"""Rewrites tile IR into the smaller set of ops that the later steps handle."""

import math
from collections.abc import Sequence

from tilec.codegen.analysis.values import is_float8
from tilec.codegen.layout.atoms import ATOMS, PTX_TYPES
from tilec.codegen.target import Target
from tilec.ir import build, dtypes, ops
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.rewrite import Rewriter


def legalise(kernel: Kernel, target: Target) -> Kernel:
    return _Legaliser(target).run(kernel)


class _Legaliser(Rewriter):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind is ops.cat:
            return [_cat(operands[0], operands[1], op.attrs["axis"])]
        if op.kind is ops.extract:
            return [_extract(operands[0], operands[1:], op.attrs["shape"])]
        if op.kind is ops.load and op.attrs["steps"] != (op.attrs["extents"] or op.attrs["shape"]):
            return _by_elements(op, operands[0], None, operands[1:])
        if op.kind is ops.store and op.attrs["steps"] != (op.attrs["extents"] or op["tile"].shape):
            return _by_elements(op, operands[0], operands[1], operands[2:])
        if op.kind is ops.mma and not op.rest:
            return [self._product(op, *operands)]
        return self.clone(op, operands).results

    def _product(self, op: Op, a: Value, b: Value, acc: Value) -> Value:
        """Products accumulate in 32 bits or more, and 8-bit floats widen where they must."""
        atoms = (atom for atom in ATOMS if self.target.has(atom.feature))
        native = {name for atom in atoms for name in atom.inputs}
        if is_float8(a) and PTX_TYPES[a.dtype] not in native:
            a, b = build.cast(a, dtypes.float16), build.cast(b, dtypes.float16)
        wide = build.cast(acc, dtypes.float32) if acc.dtype is dtypes.float16 else acc
        is_fast = op.attrs["fast"] or self.target.has("full float8 sums")
        if is_float8(a) and not is_fast and wide.constant != 0:
            # Tensor cores keep too few digits of these sums, so each product starts from zero.
            product = ops.mma(a, b, build.full(0, wide.dtype, wide.shape), **op.attrs)
            return build.cast(wide + product, acc.dtype)
        return build.cast(ops.mma(a, b, wide, **op.attrs), acc.dtype)


def _cat(x: Value, y: Value, axis: int) -> Value:
    """A choice along a new axis of 2. It costs nothing where that bit is a register bit."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    one, both = ((*before, n, x.shape[axis], *after) for n in (1, 2))
    x, y = (build.broadcast(build.reshape(v, one), both) for v in (x, y))
    joined = ops.where(build.positions(both, axis) < 1, x, y)
    return build.reshape(joined, (*before, 2 * one[axis + 1], *after))


def _extract(x: Value, index: list[Value], shape: tuple[int, ...]) -> Value:
    """Clears the other sub-tiles and combines the bits, which folds away for a constant index."""
    dtype, raw = x.dtype, dtypes.UNSIGNED[8 * x.dtype.itemsize]
    if dtype is not dtypes.bool_:
        x = ops.bitcast(x, dtype=raw)
    for axis, (i, n) in enumerate(zip(index, shape, strict=True)):
        if x.shape[axis] == n and i.constant == 0:
            continue
        split = (math.prod(x.shape[:axis]), x.shape[axis] // n, n * math.prod(x.shape[axis + 1 :]))
        i = build.cast(i, dtypes.int64 if i.dtype.bitwidth == 64 else dtypes.int32)
        wanted = ops.eq(build.cast(build.positions(split, 1), i.dtype), build.broadcast(i, split))
        kept = ops.where(wanted, build.reshape(x, split), build.full(0, x.dtype, split))
        x = build.reshape(
            build.reduce(kept, 1, ops.or_), (*shape[: axis + 1], *x.shape[axis + 1 :])
        )
    return x if dtype is dtypes.bool_ else ops.bitcast(x, dtype=dtype)


def _by_elements(op: Op, array: Value, tile: Value | None, index: list[Value]) -> list[Value]:
    """A window that does not step by its own size may start before the array, as a gather can."""
    shape = op.attrs["shape"] if tile is None else tile.shape
    indices = build.window_indices(array, index, op.attrs["steps"], shape)
    attrs = {key: op.attrs[key] for key in ops.gather.defaults}
    everywhere = build.full(True, dtypes.bool_, shape)
    if tile is not None:
        return ops.scatter.emit(array, everywhere, tile, *indices, **attrs).results
    padding = build.full(op.attrs["padding"], array.dtype, shape)
    return [ops.gather(array, everywhere, padding, *indices, **attrs)]
