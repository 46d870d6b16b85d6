"""The gradients of loads and stores, as accesses to the array's shadow.

A load adds to the shadow. A store takes what is there and leaves zero, so that an overwritten value
gets nothing and a repeated write counts once. Both use atomics, unless no other block can touch
the same elements.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from tilec.autodiff.errors import refuse
from tilec.autodiff.footprints import Footprints, indices, is_window, tile_shape
from tilec.autodiff.rules import gradient_dtype, widen
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.dtypes import DType
from tilec.ir.types import ListType


def _elements(op: Op, operands: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
    """The mask and the indices with which a gather would reach the elements of an access."""
    if not is_window(op):
        return operands[1], indices(op, operands)
    shape, found = tile_shape(op), []
    for axis, index in enumerate(indices(op, operands)):
        start = build.broadcast(build.cast(index, dtypes.int64) * op.attrs["steps"][axis], shape)
        found.append(start + build.cast(build.positions(shape, axis), dtypes.int64))
    return build.full(True, dtypes.bool_, shape), found


def reached(op: Op, operands: Sequence[Value]) -> Value:
    """Which elements of an access are inside the array, and not masked off."""
    mask, positions = _elements(op, operands)
    for axis, position in enumerate(positions):
        wide = build.cast(position, dtypes.int64)
        extent = build.cast(ops.extent(operands[0], axis=axis), dtypes.int64)
        mask &= (wide >= 0) & (wide < build.broadcast(extent, wide.shape))
    return mask


def _read(op: Op, operands: Sequence[Value], shadow: Value) -> Value:
    index, shape, checked = indices(op, operands), tile_shape(op), op.attrs["check_bounds"]
    if is_window(op):
        return ops.load(shadow, *index, shape=shape, steps=op.attrs["steps"], check_bounds=checked)
    zero = build.full(0, shadow.dtype, shape)
    return ops.gather(shadow, operands[1], zero, *index, check_bounds=checked)


def _write(op: Op, operands: Sequence[Value], shadow: Value, value: Value) -> None:
    index, checked = indices(op, operands), op.attrs["check_bounds"]
    if is_window(op):
        ops.store.emit(shadow, value, *index, steps=op.attrs["steps"], check_bounds=checked)
    else:
        ops.scatter.emit(shadow, operands[1], value, *index, check_bounds=checked)


def _atomic(op: Op, operands: Sequence[Value], shadow: Value, value: Value, combine: str) -> Value:
    mask, positions = _elements(op, operands)
    attrs = {"combine": combine, "order": "relaxed", "check_bounds": op.attrs["check_bounds"]}
    return ops.atomic(shadow, mask, value, *positions, **attrs)


def _is_sum(op: Op) -> bool:
    return op.kind is ops.atomic and op.attrs["combine"] == "add"


class Memory:
    def __init__(self, kernel: Kernel, wrt: Collection[int], grid_axes: Collection[int]) -> None:
        self.footprints, arrays = Footprints(kernel), Arrays(kernel)
        accesses = defaultdict(list)
        for op in arrays.accesses:
            for root in arrays.roots.get(op.operands[0], ()):
                accesses[root].append(op)
        viewed = {root for x, roots in arrays.roots.items() for root in roots - {x}}
        # Arrays of which each element is touched by one block at most.
        self._owned = {
            root
            for root, found in accesses.items()
            if root not in viewed and all(self.footprints.blocks_apart(found, a) for a in grid_axes)
        }
        # Outputs whose shadows need never be written, as no element is written twice.
        outputs = set(accesses) - viewed - {kernel.body.args[i] for i in wrt}
        self._final = {
            root
            for root in outputs
            if self._never_overwrite([op for op in accesses[root] if op in arrays.writes])
        }

    def _is_plain(self, op: Op) -> bool:
        return op.operands[0] in self._owned and self.footprints.is_distinct(op)

    def _never_overwrite(self, writes: list[Op]) -> bool:
        if all(map(_is_sum, writes)):
            return True
        store, loops = writes[0], self.footprints.flow.loops_around(writes[0])
        once = all(self.footprints.apart(store, store, loop) for loop in loops)
        return len(writes) == 1 and once and self._is_plain(store)

    def buffer_dtype(self, root: Value) -> DType:
        """A shadow that is only read can be the caller's own gradient, in the array's dtype."""
        dtype = root.type.element.dtype if isinstance(root.type, ListType) else root.dtype
        return dtype if root in self._final else gradient_dtype(dtype)

    def give(self, load: Op, operands: Sequence[Value], shadow: Value, gradient: Value) -> None:
        """Add the gradient of a load's result to the shadow."""
        if self._is_plain(load):
            _write(load, operands, shadow, _read(load, operands, shadow) + gradient)
        else:
            _atomic(load, operands, shadow, gradient, "add")

    def take(self, store: Op, operands: Sequence[Value], shadow: Value) -> Value:
        """The gradient of the value that `store` writes."""
        if store.results and not _is_sum(store):
            raise refuse(store, "of the atomics, only atomic_add has a gradient")
        if _is_sum(store) or store.operands[0] in self._final:
            return widen(_read(store, operands, shadow))
        zero = build.full(0, shadow.dtype, tile_shape(store))
        if not self._is_plain(store):
            return _atomic(store, operands, shadow, zero, "xchg")
        gradient = _read(store, operands, shadow)
        _write(store, operands, shadow, zero)
        return gradient
