"""The gradients of loads and stores, as accesses to the array's shadow.

A load adds to the shadow. A store takes what is there and leaves zero, so that an overwritten value
gets nothing. Both use atomics, unless no other block can touch the same elements. Where stores may
collide, `claims` says which of them takes.
"""

from collections.abc import Collection, Sequence

from tilec.autodiff.accesses import atomic, elements, is_sum, read, write
from tilec.autodiff.errors import refuse
from tilec.autodiff.footprints import Footprints
from tilec.autodiff.numbers import only, widest
from tilec.autodiff.shadows import element_dtype
from tilec.ir import build, ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.build import part
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.dtypes import DType
from tilec.ir.ops.memory import tile_shape


class Memory:
    """With `in_order`, no gradient is added atomically: see `turns` for the `shared` arrays."""

    def __init__(
        self, kernel: Kernel, wrt: Collection[int], grid_axes: Collection[int], in_order: bool
    ) -> None:
        self.footprints, self.in_order, arrays = Footprints(kernel), in_order, Arrays(kernel)
        accesses, writes = arrays.by_root(arrays.accesses), set(arrays.writes)
        for op in arrays.accesses:  # All that follows takes other indices for other elements.
            array = op["array"]
            if arrays.facts_of(array).self_overlap and (in_order or arrays.is_written(array)):
                reason = "this array's strides may put two of its elements in one place"
                raise refuse(op, reason, "give from_foreign constant strides")
        viewed = {root for x, roots in arrays.roots.items() for root in roots - {x}}
        # Arrays of which each element is touched by one block at most.
        self._owned = {
            root
            for root, found in accesses.items()
            if root not in viewed and self.footprints.axes_apart(found).issuperset(grid_axes)
        }
        # Arrays to whose shadows several blocks may add.
        self.shared = {
            root
            for root, found in accesses.items()
            if grid_axes and root not in self._owned and not writes.issuperset(found)
        }
        # Outputs whose shadows need never be written, as no block writes an element twice.
        outputs = set(accesses) - viewed - {kernel.body.args[i] for i in wrt}
        self._final = {
            root
            for root in outputs
            if self._never_overwrite([op for op in accesses[root] if op in writes])
        }

    def _is_plain(self, op: Op) -> bool:
        return op["array"] in self._owned and self.footprints.is_distinct(op)

    def _never_overwrite(self, writes: list[Op]) -> bool:
        if all(map(is_sum, writes)):
            return True
        store, loops = writes[0], self.footprints.flow.loops_around(writes[0])
        once = all(self.footprints.apart(store, store, loop) for loop in loops)
        return len(writes) == 1 and once

    def buffer_dtype(self, root: Value) -> DType:
        """A shadow that is only read can be the caller's own gradient, in the array's dtype."""
        return element_dtype(root) if root in self._final else widest(element_dtype(root))

    def give(self, load: Op, operands: Sequence[Value], shadow: Value, gradient: Value) -> None:
        """Add the gradient of a load's result to the shadow."""
        gradient, crowded = build.cast(gradient, shadow.dtype), self.footprints.crowded_axes(load)
        if self.in_order and crowded:
            mask, positions = elements(load, operands)
            _add_in_order(load, shadow, [mask, gradient, *positions], crowded)
        elif self.in_order or self._is_plain(load):
            write(load, operands, shadow, read(load, operands, shadow) + gradient)
        else:
            atomic(load, operands, shadow, gradient, "add")

    def take(self, store: Op, operands: Sequence[Value], shadow: Value, won: Value | None) -> Value:
        """The gradient of the value that `store` writes. `won` is for a store that has rivals."""
        if store.results and not is_sum(store):
            raise refuse(store, "of the atomics, only atomic_add has a gradient")
        if is_sum(store) or store["array"] in self._final:
            gradient = read(store, operands, shadow)
            return only(won, build.cast(gradient, widest(shadow.dtype))) if won else gradient
        zero = build.full(0, shadow.dtype, tile_shape(store))
        if won:
            (mask, positions), checked = elements(store, operands), store.attrs["check_bounds"]
            gradient = ops.gather(shadow, mask & won, zero, *positions, check_bounds=checked)
            ops.scatter.emit(shadow, mask & won, zero, *positions, check_bounds=checked)
            return gradient
        if not self._is_plain(store):
            return atomic(store, operands, shadow, zero, "xchg")
        gradient = read(store, operands, shadow)
        write(store, operands, shadow, zero)
        return gradient


def _add_in_order(load: Op, shadow: Value, tiles: Sequence[Value], axes: Sequence[int]) -> None:
    """Add one slice along `axes` after another. `tiles` are a scatter's, from its mask on."""
    mask, gradient, *positions = tiles
    if not axes:
        zero, checked = build.full(0, shadow.dtype, mask.shape), load.attrs["check_bounds"]
        total = ops.gather(shadow, mask, zero, *positions, check_bounds=checked) + gradient
        ops.scatter.emit(shadow, mask, total, *positions, check_bounds=checked)
        return
    axis, *rest = axes

    def add_slice(number: Value) -> list[Value]:
        _add_in_order(load, shadow, [part(x, axis, number) for x in tiles], rest)
        return []

    build.loop(build.full(0), build.full(mask.shape[axis]), [], add_slice)
