"""Roughly what the ops of tile IR will ask of an SM, before any of them is lowered.

A `Pass` follows one warp through a run of ops, as `speed.warp` follows it through instructions.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from tilec.codegen import timing
from tilec.codegen.analysis.cluster import all_gather
from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.products import is_only_accumulated
from tilec.codegen.analysis.sums import RescaledSum
from tilec.codegen.analysis.values import size_of, through_views, viewed
from tilec.codegen.layout.atoms import TCGEN05, WGMMA, Product
from tilec.codegen.layout.descriptors import describe_operand
from tilec.codegen.layout.linear import LANE_BITS
from tilec.codegen.schedule.schedule import Schedule
from tilec.codegen.target import SCHEDULERS, SHARED_RATE, WARP
from tilec.ir import ops
from tilec.ir.bits import axis_bits
from tilec.ir.core import Op, Value

# In cycles, with the instructions around each.
SHUFFLE, BARRIER, WGMMA_WAIT, STAGE_WAIT, MAILBOX = 35, 60, 110, 30, 500
SPECIAL_OPS = {ops.exp2: 0, ops.rsqrt: 0, ops.exp: 7, ops.div: 8, ops.sqrt: 8, ops.log2: 20}
SPECIAL_OPS |= dict.fromkeys(
    (ops.log, ops.log1p, ops.expm1, ops.tanh, ops.erf, ops.sin, ops.cos), 20
)
DIVISIONS = (ops.floordiv, ops.mod, ops.cdiv)
FLOAT_OPS = ("add", "sub", "mul", "fma", "summed_mul")
FREE_OPS = {ops.bitcast, ops.assume, ops.neg, ops.abs_}


class Pass:
    def __init__(self, info: KernelInfo, schedule: Schedule) -> None:
        self.info, self.schedule, self.card = info, schedule, info.target.card
        self.warps = schedule.partition("compute").warps
        self.now = self.tensor_free = 0.0
        self.ready: dict[Value, float] = {}  # The results of `wgmma`s that may still run.
        self.busy: defaultdict[str, float] = defaultdict(float)
        self.barriers = 0

    def run(self, code: Sequence[Op]) -> float:
        """Returns the cycles. `busy` and `barriers` are for this run alone."""
        start, self.busy, self.barriers = self.now, defaultdict(float), 0
        for op in code:
            for x in op.operands[:2] if op.kind is ops.mma else op.operands:
                if x in self.ready:
                    self.now = max(self.now, self.ready[x])
            if op.kind is ops.mma:
                self._product(op)
            elif op in self.info.accesses:
                self._access(op)
            elif op.kind in (ops.reduce, ops.scan):
                self._reduce(op)
            elif op.kind in (ops.flip, ops.take, ops.scatter_add):
                self._exchange(op["x"])
                self._move(self.info.demand.bytes(op.result) / self.warps, op.result.dtype.itemsize)
            elif op.kind is all_gather:
                self.now += MAILBOX
                self._barrier()
            elif op.kind.elementwise and op.kind not in FREE_OPS:
                self._elementwise(op)
        # Only a sum may stay in flight until the next trip, and only beside a producer.
        is_fed = len(self.schedule.partitions) > 1
        for op in (x for x in code if x in self.schedule.products):
            if not (is_fed and is_only_accumulated(self.info.flow, op)):
                self.now = max(self.now, self.ready.get(op.result, 0))
        products = self.busy[timing.TENSOR] + self.busy[timing.ISSUED]
        return max(self.now - start, products / max(self.warps / SCHEDULERS, 1))

    def _each(self, x: Value) -> float:
        """The elements of a tile that one thread holds."""
        return max(self.info.demand.size(x) / (WARP * self.warps), 1)

    def _issue(self, unit: str | None, count: float, cycles: float = 1) -> None:
        """Each warp issues `count` instructions, and each holds `unit` for `cycles`."""
        self.busy[timing.ISSUE] += count * self.warps / SCHEDULERS
        if unit == timing.SHARED:
            self.busy[unit] += count * cycles * self.warps
            cycles *= min(self.warps, SCHEDULERS)
        elif unit:
            self.busy[unit] += count * cycles * self.warps / SCHEDULERS
        self.now += count * cycles

    def _move(self, each_warp: float, width: int = 16) -> None:
        """So many bytes to or from shared memory or L1, `width` for each thread at a time."""
        self._issue(timing.SHARED, each_warp / (WARP * width), max(width, 4) * WARP / SHARED_RATE)

    def _barrier(self) -> None:
        self.barriers += 1
        self.now += BARRIER

    def _exchange(self, x: Value) -> None:
        """A tile goes to shared memory, for other warps to read."""
        self._move(self.info.demand.bytes(x) / self.warps)
        self._barrier()

    def _elementwise(self, op: Op) -> None:
        result, count = op.result, self._each(op.result)
        if op.kind in DIVISIONS and size_of(result) > 1 and op.operands[1].constant is None:
            self._issue(timing.SPECIAL, count, 8)
            self._issue(timing.INTEGER, 12 * count, 2)
        elif size_of(result) == 1 or result in self.info.rematerialised:  # Most of it folds away.
            self._issue(timing.INTEGER, count / 4, 2)
        elif op.kind is ops.cast and op["x"].dtype.is_float != result.dtype.is_float:
            self._issue(timing.SPECIAL, count, 4)  # Some have a faster form.
        elif op.kind in SPECIAL_OPS and result.dtype.is_float:
            self._issue(timing.SPECIAL, count, 8)
            self._issue(timing.FLOAT, count * SPECIAL_OPS[op.kind], self.card.float32_cycles)
        elif result.dtype.is_float and result.dtype.itemsize == 8:
            self._issue(timing.DOUBLE, count, self.card.float64_cycles)
        elif op.kind.name in FLOAT_OPS and result.dtype.itemsize == 4:
            self._issue(timing.FLOAT, count, self.card.float32_cycles)
        else:  # Narrow elements go in pairs.
            unit = timing.FLOAT if op.kind.name in FLOAT_OPS else timing.INTEGER
            self._issue(unit, count / (2 if result.dtype.itemsize < 4 else 1), 2)

    def _reduce(self, op: Op) -> None:
        x, kept = op.rest[0], size_of(op.results[0])
        self._issue(timing.INTEGER, self._each(x) * len(op.blocks[0].ops), 1.5)
        products = [p for p in self.schedule.products if p.result.shape == x.shape]
        if products and op.attrs["axis"] == len(x.shape) - 1:
            lanes = self.schedule.products[products[0]].accumulator.columns[:LANE_BITS]
            shuffles = 2 if lanes[0] < x.shape[-1] else 0
            across = self._splits(products[0])["n"] > 1
        else:
            shuffles, across = (
                LANE_BITS,
                self.warps > 1 and (kept < self.warps or op.attrs["axis"] == 0),
            )
        self._move(4 * WARP * shuffles * max(kept / (8 * self.warps), 1), 4)
        self.now += shuffles * SHUFFLE
        if across:
            self.now += 2 * SHUFFLE
            self._barrier()

    def _splits(self, op: Op) -> dict[str, int]:
        """Into how many parts the warps divide each axis of a product's result."""
        bits = set(self.schedule.products[op].accumulator.columns[LANE_BITS:])
        shape = (1, *op.result.shape)[-3:]
        return {x: 1 << len(bits & {*axis_bits(shape, axis)}) for axis, x in enumerate("zmn")}

    def _access(self, op: Op) -> None:
        access, schedule = self.info.accesses[op], self.schedule
        size, width = access.bytes, access.itemsize << access.vector
        if op in schedule.tma_stores:
            self._move(size / self.warps)
            self.busy[timing.SHARED] += size / SHARED_RATE
            self.now += 2 * BARRIER
        elif op in schedule.staged:
            pipeline, tile = schedule.staged[op]
            if tile.method == "TMA":
                self.busy[timing.SHARED] += size / SHARED_RATE
            elif pipeline.producer == "load":  # Its warps issue the copies and their addresses.
                self.busy[timing.SHARED] += size / SHARED_RATE
                self.busy[timing.ISSUE] += 6 * size / (WARP * width * SCHEDULERS)
            else:
                self._global(op, size, width, overlaps=True)
            if pipeline.producer == "load":
                self._issue(None, STAGE_WAIT / 2)
            elif any(op is fill.loads[0] for fill in pipeline.fills):
                self._barrier()
            if any(user.kind is not ops.mma for user in self.info.real_users(op.result)):
                self._move(size / self.warps)
        else:
            if not op.results and schedule.products and access.size > WARP * self.warps:
                self._exchange(op["tile"])
                self._move(size / self.warps)
            self._global(op, size, width, overlaps=False)

    def _global(self, op: Op, size: float, width: int, *, overlaps: bool) -> None:
        start, count = self.now, max(size / (WARP * self.warps * width), 1)
        self._issue(timing.INTEGER, count * (2 if op.kind in (ops.load, ops.store) else 4), 2)
        self._move(count * WARP * width, width)
        if overlaps:  # The assembler spreads these among the products.
            self.now = (start + self.now) / 2

    def _product(self, op: Op) -> None:
        choice, parts = self.schedule.products[op], self._splits(op)
        if choice.family is TCGEN05:
            self._in_tensor_memory(op)
            return
        batch, m, n, k = Product(op).covered(choice.atom).values()
        itemsize, depth = op["a"].dtype.itemsize, math.ceil(batch / parts["z"]) * k
        # Those of the warp that has the most.
        rows, columns = 16 * math.ceil(m / 16 / parts["m"]), 8 * math.ceil(n / 8 / parts["n"])
        read = {"a": rows * depth * itemsize, "b": columns * depth * itemsize}
        for name in "ab":
            source = through_views(op[name])[0]
            if source.producer in self.schedule.staged:
                if name == "a" and choice.family is WGMMA and not self._is_a_read_in_place(op):
                    self.now = max(self.now, self.ready.get(op.result, 0))  # That held registers.
                    self._move(read["a"], itemsize)
                    read["a"] = 0
                continue
            if name == "a" and parts["n"] == 1 and "a" not in choice.family.from_shared:
                is_loaded = source.producer in self.info.accesses
                read[name] *= is_loaded and choice.family is not WGMMA
            elif self.info.flow.block_of.get(source.producer or op) is self.info.flow.block_of[op]:
                self.now = max(self.now, self.ready.get(op.result, 0))  # That read the same buffer.
                self._exchange(source)
        if choice.atom is None:
            fmas = batch * m * n * k / (WARP * self.warps)
            is_double = itemsize == 8
            each = self.card.float64_cycles if is_double else self.card.float32_cycles
            self._issue(timing.DOUBLE if is_double else timing.FLOAT, fmas, each)
            self._move(fmas / 4 * WARP * itemsize)
            return
        cycles = rows * columns * depth * itemsize / 2 * SCHEDULERS / self.card.tensor_fmas
        if itemsize == 8:
            cycles = rows * columns * depth / WARP * self.card.float64_cycles / 2
        if choice.family is WGMMA:  # A warpgroup reads B once, and each of its 64 rows again.
            shared = (read["a"] + read["b"] * rows / 16 / SCHEDULERS) / SHARED_RATE
            self.busy[timing.SHARED] += shared * self.warps
            self.busy[timing.TENSOR] += cycles * self.warps / SCHEDULERS
            self.tensor_free = max(self.tensor_free, self.now) + max(cycles, shared * SCHEDULERS)
            self.ready[op.result] = self.tensor_free + WGMMA_WAIT
            self._issue(None, 4 * rows / 16 * depth / choice.atom.depth)
            return
        start, count = self.now, rows * columns * depth / (16 * 8 * choice.atom.depth)
        self._move(read["a"] + read["b"], 16 if itemsize == 2 else 8)
        loading, self.now = self.now - start, start
        self._issue(timing.TENSOR, count, cycles / self.card.mma_sync_share / count)
        self.now = start + (loading**3 + (self.now - start) ** 3) ** (1 / 3) + SHUFFLE

    def _is_a_read_in_place(self, op: Op) -> bool:
        (source, views), choice = through_views(op["a"]), self.schedule.products[op]
        assert choice.atom is not None
        layout = viewed(self.schedule.staged[source.producer][1].swizzled.layout, views)
        form = choice.atom, "a", choice.accumulator, layout, source.dtype.itemsize
        return bool(describe_operand(Product(op), *form))

    def _in_tensor_memory(self, op: Op) -> None:
        """Another warp issues it. These only hand operands over, and read results."""
        _, m, n, k = Product(op).covered(self.schedule.products[op].atom).values()
        plan, bytes_of = self.schedule.tensor, self.info.demand.bytes
        assert plan is not None
        handed = {name: x for x, _ in plan.handoffs for user, name in x.users if user is op}
        read = 0.0
        for name in "ab":
            handoff = handed.get(name)
            if handoff and self.info.flow.block_of[handoff.first] is self.info.flow.block_of[op]:
                self._move(bytes_of(op[name]) / self.warps / (1 if handoff.swizzled else 4))
                self.now += STAGE_WAIT
            if handoff is None or handoff.swizzled:
                times = 1 if name == "a" else max(m / 128, 1) / (2 if plan.in_pairs else 1)
                read += bytes_of(op[name]) * times / SHARED_RATE
        # An instruction of 64 rows takes as long as one of 128.
        depth = k * op["a"].dtype.itemsize / 2
        cycles = max(m, 128) * n * depth / self.card.tensor_fmas
        self.busy[timing.SHARED] += read
        self.busy[timing.ISSUED] += cycles
        self.tensor_free = max(self.tensor_free, self.now) + max(cycles, read)
        if not is_only_accumulated(self.info.flow, op) or op["acc"].producer is not None:
            self._issue(None, self._each(op.result) / 8)
            if any(isinstance(x.sum, RescaledSum) and op in x.sum.products for x, _ in plan.totals):
                self.now += self._each(op.result) + STAGE_WAIT  # It is written back.
            self.now += WGMMA_WAIT
