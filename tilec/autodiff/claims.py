"""Finds which of several stores to one element won, by comparing them with the forward result.

Where two lanes or two blocks may store to one element, the hardware picks the winner. So a kernel
runs before the adjoint and replays those stores. Each makes a *claim*, of how near its value is to
the result and of who it is, and the greatest claim stays. Only its maker takes the gradient.

Nearness stands in for equality, as a replay may round otherwise than the forward kernel did.
"""

import math
from collections.abc import Collection, Sequence

from tilec.autodiff.accesses import atomic, elements, is_sum, read
from tilec.autodiff.activity import written_value
from tilec.autodiff.errors import refuse
from tilec.autodiff.footprints import Footprints
from tilec.autodiff.numbers import convert, like, only, widest
from tilec.autodiff.replay import Replay
from tilec.autodiff.shadows import Shadows, add_shadows, element_dtype
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.ops.memory import tile_shape

CLAIM = dtypes.int64  # Zero stands for none.
_MAKER_BITS = 40  # The nearness is above them.
_MAKER, _NEAREST = (1 << _MAKER_BITS) - 1, (1 << (63 - _MAKER_BITS)) - 1


def _stores(arrays: Arrays) -> dict[Value, list[Op]]:
    stores = (op for op in arrays.writes if not op.results and op["array"].dtype.is_float)
    return arrays.by_root(stores)


def contested_arrays(kernel: Kernel, grid_axes: Collection[int]) -> set[int]:
    """The positions of the float arrays in which two lanes or blocks may store to one element."""
    footprints, stores = Footprints(kernel), _stores(Arrays(kernel))

    def is_contested(root: Value, stores: list[Op]) -> bool:
        is_direct = all(op["array"] is root for op in stores)
        apart = footprints.axes_apart(stores) if is_direct else set()
        collide = not apart.issuperset(grid_axes) or not all(map(footprints.is_distinct, stores))
        return collide and any(written_value(op).constant is None for op in stores)

    return {i for i, x in enumerate(kernel.body.args) if x in stores and is_contested(x, stores[x])}


class Claims:
    """The stores of a kernel that make claims. `arrays` has the array of claims for each view."""

    def __init__(self, kernel: Kernel, arrays: Shadows) -> None:
        self.arrays, self.footprints, views = arrays, Footprints(kernel), Arrays(kernel)
        stores = [op for op in views.writes if not op.results and op["array"] in arrays]
        self.stores = set(stores)
        crowded = [op for op in stores if not self.footprints.is_distinct(op)]
        self.lanes = max((math.prod(tile_shape(op)) for op in crowded), default=1)
        summed = views.regions_of(filter(is_sum, views.writes))
        for op in crowded:
            if summed & views.regions(op["array"]) and written_value(op).constant is None:
                reason = "atomic_add to the same array hides which value won this scatter"
                raise refuse(op, reason, "add to another array")
        self.lone = {  # The stores that a block cannot follow with another.
            found[0]
            for root, found in _stores(views).items()
            if [op["array"] for op in found] == [root]
            and not self.footprints.flow.loops_around(found[0])
        }

    def block(self, shape: Sequence[int]) -> Value:
        """The maker that stands for this block's first lane."""
        number = build.full(0, CLAIM)
        for axis in 2, 1, 0:
            count, index = ops.num_blocks(axis=axis), ops.bid(axis=axis)
            number = number * build.cast(count, CLAIM) + build.cast(index, CLAIM)
        return build.broadcast((number * self.lanes) & _MAKER, shape)

    def maker(self, store: Op) -> Value:
        shape = tile_shape(store)
        if self.footprints.is_distinct(store):
            return self.block(shape)
        lane = build.cast(build.reshape(ops.iota(size=math.prod(shape)), shape), CLAIM)
        return self.block(shape) + lane

    def won(self, store: Op, operands: Sequence[Value], claims: Value) -> Value:
        """Which elements of a store have the claim that stayed."""
        claim = read(store, operands, claims)
        return (claim > 0) & ops.eq(claim & _MAKER, self.maker(store))


def claiming_kernel(kernel: Kernel, positions: Sequence[int], recorded: Sequence[int]) -> Kernel:
    """It takes the forward arguments, the claims for each position, and then each one's result."""
    types = {i: element_dtype(kernel.body.args[i]) for i in positions}
    groups = {"claims": dict.fromkeys(positions, CLAIM), "result": types}
    kernel, (claims, results) = add_shadows(kernel, groups)
    written = Arrays(kernel).views_of(kernel.body.args[i] for i in recorded)
    body = _Claimer(Claims(kernel, claims), results, written).block(kernel.body)
    return Kernel(f"{kernel.name}_claims", kernel.params, body)


def _nearness(x: Value, y: Value) -> Value:
    x, y = (convert(v, widest(v.dtype)) for v in (x, y))
    is_same = ops.eq(x, y) | (ops.ne(x, x) & ops.ne(y, y))
    bits = ops.bitcast(convert(x - y, dtypes.float64), dtype=CLAIM)
    distance = (bits >> _MAKER_BITS) & _NEAREST
    distance = ops.minimum(distance, like(_NEAREST - 2, distance)) + 1
    return _NEAREST - only(~is_same, distance)


class _Claimer(Replay):
    def __init__(self, claims: Claims, results: Shadows, written: Collection[Value]) -> None:
        super().__init__(written)
        self.claims, self.results = claims, results

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op not in self.claims.stores:
            return super().visit(op, operands)
        claims, maker = self[self.claims.arrays[op["array"]]], self.claims.maker(op)
        if op not in self.claims.lone:
            self._withdraw(op, operands, claims)
        result = read(op, operands, self[self.results[op["array"]]])
        claim = (_nearness(self[written_value(op)], result) << _MAKER_BITS) | maker
        atomic(op, operands, claims, claim, "max")
        return super().visit(op, operands)

    def _withdraw(self, store: Op, operands: list[Value], claims: Value) -> None:
        """Within a block the later store wins, whatever the values."""
        (mask, positions), none = elements(store, operands), build.full(0, CLAIM, tile_shape(store))
        claim = atomic(store, operands, claims, none, "max")
        is_own = ops.eq(claim & (_MAKER & -self.claims.lanes), self.claims.block(claim.shape))
        attrs = {"order": "relaxed", "check_bounds": store.attrs["check_bounds"]}
        ops.atomic_cas(claims, mask & is_own, claim, none, *positions, **attrs)
