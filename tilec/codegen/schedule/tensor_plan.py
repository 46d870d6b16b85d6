"""Plans `tcgen05` products: what passes between the warp that multiplies and those that compute.

Each sum grows from zero in a stage of tensor memory, and is read from there when it is needed. Each
operand that is computed goes the other way: A through tensor memory, and B through shared memory.
Attention has three such pipelines, beside those of its loads:

    mma -> compute    the scores          compute -> mma    the weights
    mma -> compute    weights @ values, which the warps add to the rescaled sum in their registers

Where registers are short, that last sum stays in its one stage instead, and the warps rescale it
there. Two blocks then fit on an SM, and the softmax of each runs beside the other's products.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.sums import RescaledSum, Sum, rescaled_sums, sums_of
from tilec.codegen.analysis.values import size_of, through_views, to_root, viewed
from tilec.codegen.layout.atoms import TCGEN05, WARPGROUP_COLUMNS, Atom, Product
from tilec.codegen.layout.descriptors import describe_operand
from tilec.codegen.layout.linear import Layout
from tilec.codegen.layout.shared import SwizzledLayout
from tilec.codegen.layout.tensor_memory import LANE, columns_of, scale_bits, scale_layout
from tilec.codegen.schedule.boxes import layout_for
from tilec.codegen.schedule.schedule import (
    Handoff,
    Job,
    MmaChoice,
    Pipeline,
    Schedule,
    StageTile,
    TensorPlan,
    Total,
)
from tilec.codegen.target import LEAST_COLUMNS, TENSOR_COLUMNS
from tilec.ir.core import Op, Value

ALIGNMENT = 1024  # Enough for any swizzle.
Products = dict[Op, MmaChoice]
Which = Literal["none", "computed", "reread too"]  # The A operands that go to tensor memory.


@dataclass(eq=False)
class _Ring:
    """A pipeline that is being planned. Uses that never overlap take turns in it."""

    producer: Job
    in_tensor_memory: bool
    size: int  # Of a stage, in columns or bytes.
    busy_until: float
    is_refilled: bool
    stages: int = 1
    keeps_its_sum: bool = False  # From one use to the next, so it has just one stage.


def tensor_plan(info: KernelInfo, schedule: Schedule) -> TensorPlan | None:
    """None if tensor memory is too small."""
    own = {op: choice for op, choice in schedule.products.items() if choice.family is TCGEN05}
    staged = {op: tile for op, (_, tile) in schedule.staged.items() if op}
    room = TENSOR_COLUMNS >> (schedule.blocks_per_sm - 1).bit_length()
    kept = rescaled_sums(info, own) if schedule.rescales else []
    sums = [*kept, *sums_of(info, own.keys() - {op for one in kept for op in one.products})]
    plans = (_Planner(info, own, staged, x).plan(sums, room) for x in ("computed", "none"))
    plan = next(filter(None, plans), None)
    # Shared memory is the busier, so an A that a loop reads again and again leaves it, if the sums
    # lose no stage by that.
    if plan and any(_is_reread(info, op) for op in own):
        other = _Planner(info, own, staged, "reread too").plan(sums, room)
        if other and [x.stages for _, x in other.totals] == [x.stages for _, x in plan.totals]:
            return other
    return plan


def _is_reread(info: KernelInfo, op: Op) -> bool:
    maker, loops = through_views(op["a"])[0].producer, info.flow.loops_around(op)
    return bool(maker and loops and loops[0] not in info.flow.around(maker))


def _is_read_in_place(op: Op, name: str, atom: Atom | None, layout: Layout, pair: bool) -> bool:
    assert atom is not None
    return bool(
        describe_operand(Product(op), atom, name, Layout(()), layout, op[name].dtype.itemsize, pair)
    )


class _Planner:
    def __init__(
        self, info: KernelInfo, products: Products, staged: dict[Op, StageTile], which: Which
    ) -> None:
        self.info, self.products, self.staged, self.which = info, products, staged, which
        self.pair = any(tile.in_pairs for tile in staged.values())
        self.rings: list[_Ring] = []

    def plan(self, sums: list[Sum], room: int) -> TensorPlan | None:
        totals = [self._total(one) for one in sums]
        handed = [pair for group in self._travelling_together() for pair in self._hand_over(group)]
        in_tensor_memory = [ring for ring in self.rings if ring.in_tensor_memory]
        free = room - sum(ring.size for ring in in_tensor_memory)
        if free < 0:
            return None
        for ring in self.rings:  # With a second stage, each side can be one use ahead.
            size = ring.size * ring.in_tensor_memory
            if ring.is_refilled and size <= free and not ring.keeps_its_sum:
                ring.stages, free = 2, free - size
        pipelines, column = {}, 0
        for ring in self.rings:
            pipelines[ring] = _pipeline(ring, column)
            column += ring.stages * ring.size * ring.in_tensor_memory
        return TensorPlan(
            tuple(pipelines.values()),
            tuple((total, pipelines[ring]) for total, ring in totals),
            tuple((handoff, pipelines[ring]) for handoff, ring in handed),
            columns=max(1 << (column - 1).bit_length(), LEAST_COLUMNS),
            in_pairs=self.pair,
        )

    def _ring(
        self, producer: Job, in_tensor_memory: bool, size: int, first: Op, end: float
    ) -> _Ring:
        for ring in self.rings:
            is_alike = (ring.producer, ring.in_tensor_memory) == (producer, in_tensor_memory)
            if is_alike and ring.busy_until < self.info.position[first]:
                ring.size, ring.busy_until, ring.is_refilled = max(ring.size, size), end, True
                return ring
        repeats = bool(self.info.flow.loops_around(first))
        self.rings.append(_Ring(producer, in_tensor_memory, size, end, repeats))
        return self.rings[-1]

    def _beside(self, op: Op, block: object) -> Op | None:
        """`op`, or the op round it that stands in `block`."""
        flow = self.info.flow
        return next((x for x in (op, *flow.around(op)) if flow.block_of[x] is block), None)

    def _total(self, one: Sum) -> tuple[Total, _Ring]:
        info, choice = self.info, self.products[one.products[0]]
        assert choice.atom is not None
        block = info.flow.block_of[one.first]
        users = filter(None, (self._beside(user, block) for user in info.flow.users[one.total]))
        reader = min(users, key=info.position.__getitem__, default=None)
        end = info.position[reader] - 0.5 if reader else info.end_of(block.ops[-1]) + 0.5
        columns = columns_of(one.total.shape, 4, choice.atom.rows)
        if isinstance(one, RescaledSum):
            self.rings.append(_Ring("mma", True, columns, math.inf, True, keeps_its_sum=True))
            return Total(one, reader, choice), self.rings[-1]
        return Total(one, reader, choice), self._ring("mma", True, columns, one.first, end)

    def _travelling_together(self) -> list[list[tuple[Handoff, int]]]:
        """Operands in tensor memory that live equally long need only one signal each way."""
        groups = defaultdict[object, list[tuple[Handoff, int]]](list)
        for x, size in sorted(self._handoffs(), key=lambda pair: self.info.position[pair[0].first]):
            groups[x if x.swizzled else (x.first, x.last)].append((x, size))
        return list(groups.values())

    def _hand_over(self, group: list[tuple[Handoff, int]]) -> list[tuple[Handoff, _Ring]]:
        handoffs, sizes = zip(*group, strict=True)
        *columns, size = accumulate(sizes, initial=0)
        one = handoffs[0]
        end = self.info.end_of(one.last)
        ring = self._ring("compute", one.swizzled is None, size, one.first, end)
        return [(replace(x, column=n), ring) for x, n in zip(handoffs, columns, strict=True)]

    def _handoffs(self) -> Iterator[tuple[Handoff, int]]:
        """With the size of each. Products that need a tile in the same form share it."""
        uses: dict[tuple[Value, SwizzledLayout | MmaChoice | Layout], list[tuple[Op, str]]] = {}
        for op, choice in self.products.items():
            for name in "ab":
                if key := self._form(op, name, choice):
                    uses.setdefault(key, []).append((op, name))
            for name, scales in zip(("of_a", "of_b"), op.rest, strict=False):
                places = scale_layout(*scale_bits(Product(op), name))
                uses.setdefault((scales, places), []).append((op, name))
        flow = self.info.flow
        owners = {x: block for op in flow.ops for block in op.blocks for x in block.args}
        for (tile, form), users in uses.items():
            block = flow.block_of[tile.producer] if tile.producer else owners[tile]
            first, last = (self._beside(users[i][0], block) for i in (0, -1))
            assert first and last
            if isinstance(form, SwizzledLayout):
                size = form.bytes + -form.bytes % ALIGNMENT
                yield Handoff(tile, tuple(users), first, last, form), size
            else:
                size = (
                    form.mask % LANE + 1
                    if isinstance(form, Layout)
                    else columns_of(tile.shape, tile.dtype.itemsize, 128)
                )
                yield Handoff(tile, tuple(users), first, last, None), size + -size % 8

    def _form(
        self, op: Op, name: str, choice: MmaChoice
    ) -> tuple[Value, SwizzledLayout | MmaChoice] | None:
        """The tile to hand over and how, unless the instruction reads the operand's own stage."""
        operand, itemsize = op[name], op[name].dtype.itemsize
        root, views = through_views(operand)

        def is_readable(swizzled: SwizzledLayout) -> bool:
            return _is_read_in_place(
                op, name, choice.atom, viewed(swizzled.layout, views), self.pair
            )

        fits = name == "a" and not op.rest and choice.atom and choice.atom.rows == 128
        if fits and self.which == "reread too" and not self.pair and _is_reread(self.info, op):
            return operand, choice
        if root.producer in self.staged and is_readable(self.staged[root.producer].swizzled):
            return None
        if fits and self.which != "none":
            return operand, choice
        # It is written fastest in the order in which it was loaded.
        loads = (x.producer for x in self.info.feeding(root) if x.shape == root.shape)
        for load in (x for x in loads if x in self.info.accesses and size_of(root) > 1):
            natural = replace(layout_for(self.info.accesses[load]), itemsize=itemsize)
            natural = natural.holding(self.info.demand[root])
            if is_readable(natural):
                return root, natural
        if itemsize == 2 and root.shape[-1:] > (1,):
            plain = SwizzledLayout.along(len(root.shape) - 1, root.shape, itemsize)
            plain = plain.holding(self.info.demand[root])
            if not self.info.is_dequantised(operand) and is_readable(plain):
                return root, plain
        depth_axis = len(operand.shape) - (2 if name == "b" else 1)
        along_k = SwizzledLayout.along(depth_axis, operand.shape, itemsize)
        return operand, along_k.holding(self.info.demand[operand])


def _pipeline(ring: _Ring, column: int) -> Pipeline:
    return Pipeline(
        "mbarrier",
        ring.producer,
        "compute" if ring.producer == "mma" else "mma",
        methods=frozenset(),
        stage_bytes=ring.size,
        alignment=ALIGNMENT,
        is_refilled=ring.is_refilled,
        fills=(),
        stages=ring.stages,
        column=column if ring.in_tensor_memory else None,
        keeps_its_sum=ring.keeps_its_sum,
    )


def for_a_pair(info: KernelInfo, staged: dict[Op, StageTile]) -> dict[Op, StageTile] | None:
    """The stages with which two blocks do each product together, if they have the same B.

    Each then holds only half of B's columns, and neither may need the operands for anything else.
    Other loads, such as scales, stay each block's own.
    """
    if info.split.blocks != 2 or info.split.are_neighbours or not info.target.has("tcgen05 pairs"):
        return None
    found = {}
    for op in info.products:
        atom = next(iter(info.atoms[op]), None)
        if not (atom and atom.rows == 128 and 32 <= op.result.shape[-1] <= WARPGROUP_COLUMNS):
            return None
        for name in "ab":
            root, views = through_views(op[name])
            if not (load := root.producer) or info.real_users(root) != [op] or load not in staged:
                return None
            tile, boxes = staged[load], staged[load].boxes
            if boxes and name == "b":
                half = to_root(op[name])(Product(op).along("b", "n")[-1])
                boxes = boxes.halved(half) if half and info.alike_ranks(load) else None
            if boxes is None:
                return None
            if not _is_read_in_place(op, name, atom, viewed(boxes.swizzled.layout, views), True):
                return None
            found[load] = replace(tile, swizzled=boxes.swizzled, boxes=boxes, in_pairs=True)
    return staged | found if found else None
