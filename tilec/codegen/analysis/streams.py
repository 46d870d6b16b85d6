"""Which loads of a loop feed no pipeline of a product, and can be started an iteration early.

Each iteration would otherwise wait the whole latency of memory, and only other blocks on the SM
could hide that. Such a load is a *stream*. `cp.async` copies it into a pipeline where it can, and
`prepare.prefetch` carries the others in registers.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.order import holds_loads_back
from tilec.codegen.analysis.slices import LoopSlice
from tilec.codegen.analysis.values import bytes_of, size_of, through_views
from tilec.codegen.program import GridSize
from tilec.ir import dtypes, ops
from tilec.ir.analysis.affine import Forms, affine_forms
from tilec.ir.analysis.flow import controls, is_loop, nested
from tilec.ir.core import Effect, Op, Value

MOST_AHEAD = 7  # Iterations.


class Streams:
    """Of one loop."""

    def __init__(self, info: KernelInfo, loop: Op) -> None:
        self.info, self.loop, self.flow = info, loop, LoopSlice.of_loop(loop)
        self.body = loop.blocks[-1]
        self._writes = [op for op in self.flow.ops if op.kind.effect & Effect.WRITE]
        inner = (op for op in self.flow.ops[1:] if is_loop(op))
        # Registers that are held through an inner loop of accesses would hide little.
        is_innermost = not any(op in info.accesses for x in inner for op in nested(x))
        self._takes_tiles = is_innermost and not any(op.kind is ops.mma for op in self.flow.ops)

    @cached_property
    def loads(self) -> list[Op]:
        """Those that stand in the body itself."""
        return list(filter(self.can_fetch_early, self.body.ops))

    def slice_for(self, loads: Iterable[Op]) -> LoopSlice:
        """What decides where these loads go, and whether they run."""
        wanted = (x for op in loads for x in op.operands)
        tests = (x for op in loads for outer in self.flow.around(op) for x in controls(outer))
        return LoopSlice(self.loop, [*wanted, *tests], self.flow)

    def can_fetch_early(self, op: Op) -> bool:
        if op.kind not in (ops.load, ops.gather) or op.attrs["order"] != "weak":
            return False
        if size_of(op.result) > 1 and not self._takes_tiles:
            return False
        if set(self.flow.users[op.result]) <= {self.loop}:
            return False  # It is for the next iteration already.
        if self.flow.sources(op.operands).isdisjoint(self.body.args):
            return False  # It reads the same each time, from the L1 cache.
        needed = self.slice_for([op]).ops
        if op in needed or any(x.kind in (ops.reduce, ops.scan) for x in needed):
            return False  # The next address would be known no sooner.
        return self.info.can_be_repeated(needed) and self._sees_no_store(op)

    def _sees_no_store(self, load: Op) -> bool:
        """Whether the loop writes what `load` reads only later in the same iteration."""
        arrays, position = self.info.arrays, self.info.position
        regions = arrays.regions(load["array"])
        rivals = [op for op in self._writes if regions & arrays.regions(op["array"])]
        return all(position[op] > position[load] and self._in_step(load, op) for op in rivals)

    def _in_step(self, load: Op, store: Op) -> bool:
        """Whether both take the same place along an axis, and no nearby iteration takes that."""
        array = load["array"]
        is_fixed = array not in self.flow.inputs and array is store["array"]
        if not is_fixed or self.info.arrays.facts_of(array).self_overlap:
            return False
        if (load.kind is ops.load) != (store.kind is ops.store):
            return False  # One counts tiles, and the other elements.
        if load.kind is ops.load and load.attrs["steps"] != store.attrs["steps"]:
            return False
        return any(x is y and self._moves_on(x) for x, y in zip(load.rest, store.rest, strict=True))

    def _moves_on(self, index: Value) -> bool:
        if self.loop.kind is not ops.for_:
            return False
        counter, step = self.body.args[0], self.loop["step"].constant
        if through_views(index)[0] is counter:
            return True
        form = self._forms.of(index)
        if not form or any(x in self.flow.inputs for x in form.terms if x is not counter):
            return False
        factor = abs(form.terms.get(counter, 0))
        if step is None:  # The counter never wraps, so it never comes back.
            return factor == 1 and form.width == 0
        return bool(form.width < factor * step < 2**31 // MOST_AHEAD)

    @cached_property
    def _forms(self) -> Forms:
        return affine_forms(self.info.kernel.body)

    @cached_property
    def copied(self) -> list[Op]:
        """The loads that suit a pipeline. Products have those to themselves."""
        if self.info.products or not self.info.target.has("cp.async"):
            return []
        deciding = self.slice_for(self.loads).values
        found = [op for op in self.loads if op.result not in deciding and self._suits_a_copy(op)]
        if all(size_of(op.result) == 1 for op in found):
            return []  # Scalars alone are not worth a barrier.
        room = self.info.target.chip.shared_bytes(self.info.options.occupancy or 1)
        # Two stages must fit, and leave a third's worth for changes of layout.
        return found if 3 * sum(bytes_of(op.result) for op in found) <= room else []

    def _suits_a_copy(self, load: Op) -> bool:
        access, info = self.info.accesses[load], self.info
        is_wide = access.ragged_axis is None and (access.itemsize << access.vector) >= 4
        # Scattered elements would take a copy and a read each, in place of one load.
        is_scattered = load.kind is ops.gather and access.size > 1 and not access.run
        has_padding = padding_of(load) is not None
        is_yielded = any(through_views(x)[0] is load.result for x in self.body.results)
        fits = load.result.dtype is not dtypes.bool_ and bool(access.shape)
        is_late = is_yielded or info.is_released_before_use(load)
        outers = (x for user in info.real_users(load.result) for x in info.flow.around(user))
        in_combiner = any(op.kind in (ops.reduce, ops.scan) for op in outers)
        return is_wide and has_padding and fits and not (is_scattered or is_late or in_combiner)


def has_many_blocks(info: KernelInfo, loop: Op) -> bool:
    """Whether an SM is likely to have several blocks, each with few trips of this loop.

    A loop that shares its range out among the blocks is written for a grid that just fills the GPU.
    """
    makers = (x.producer for x in info.flow.sources(controls(loop)) if x.producer)
    is_shared_out = any(op.kind in (ops.bid, ops.num_blocks) for op in makers)
    return info.options.grid_size is GridSize.LARGE and not is_shared_out


def padding_of(load: Op) -> Any:
    """The number that a load or a gather gives outside its array, or None if that varies."""
    return load.attrs["padding"] if load.kind is ops.load else load["padding"].constant


def trip_count(loop: Op) -> int | None:
    bounds = [x.constant for x in controls(loop)]
    is_known = loop.kind is ops.for_ and None not in bounds and bounds[2] > 0
    return max(-((bounds[0] - bounds[1]) // bounds[2]), 0) if is_known else None


def streams_of(info: KernelInfo) -> list[Streams]:
    """For the loops that gain, and that no acquire or assertion holds back."""
    loops = filter(is_loop, info.flow.ops if info.target.has("loads ahead") else ())
    repeating = (loop for loop in loops if trip_count(loop) not in (0, 1))
    found = [Streams(info, x) for x in repeating if not any(map(holds_loads_back, nested(x)))]
    # Several passes over a row often have a trip or two each. Only other blocks can hide the wait
    # at the start of each, and a second copy of the tiles would leave room for fewer of those.
    passes = [x for x in found if has_many_blocks(info, x.loop) and x.loads]
    return found if len(passes) < 2 or info.products else [x for x in found if x not in passes]
