"""Starts a loop's loads an iteration early, and carries their tiles in registers.

    for i in range(n):                  x = load(0)
        use(load(i))                    for i in range(n): y = load(i + 1); use(x); x = y

This serves the streams that get no pipeline: scalars, indices, narrow or ragged rows, and all of
them where there is no `cp.async`. A load for an iteration that does not exist reads nothing.
"""

from collections.abc import Callable, Sequence

from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.pressure import Pressure
from tilec.codegen.analysis.streams import Streams, streams_of
from tilec.codegen.analysis.values import bytes_of, size_of
from tilec.codegen.prepare.lookahead import Lookahead, Replay, Values, load_if
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.flow import Flow
from tilec.ir.core import Block, Kernel, Op, Value
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.rewrite import Rewriter
from tilec.ir.types import TileType

MOST_WORDS = 40 * 1024  # Of a block's tiles. With more, a second copy of one would spill.


def unguard_streams(info: KernelInfo) -> Kernel | None:
    """Loads under an `if` move before it, masked by its condition, so that they can be streams."""
    moved = {
        op: found
        for streams in streams_of(info)
        for op in streams.body.ops
        if op.kind is ops.if_ and (found := _guarded(streams, op))
    }
    return eliminate_dead_code(_Unguarder(moved).run(info.kernel)) if moved else None


def _guarded(streams: Streams, branch: Op) -> set[Op]:
    """The streams inside a branch, and the ops there that they need."""
    found: set[Op] = set()
    inside = Flow(Block(ops=[branch]))
    for op in inside.ops:
        if all(x.kind is ops.if_ for x in inside.around(op)) and streams.can_fetch_early(op):
            sources = inside.sources(streams.info.deciders(op))
            needed = {op, *(x.producer for x in sources if x.producer in inside.parent)}
            if not any(x.blocks or x.kind is ops.list_item for x in needed):
                found |= needed
    return found


class _Unguarder(Rewriter):
    def __init__(self, moved: dict[Op, set[Op]]) -> None:
        super().__init__()
        self.moved, self.done = moved, set[Op]()

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.done:
            return [self[x] for x in op.results]
        if op in self.moved:
            self._lift(op, self.moved[op], build.full(True, dtypes.bool_))
        return self.clone(op, operands).results

    def _lift(self, branch: Op, moved: set[Op], reached: Value) -> None:
        condition = self[branch["condition"]]
        for block, holds in zip(branch.blocks, (condition, ~condition), strict=True):
            replay = Replay({x for op in moved for x in op.results}, self.values, reached & holds)
            for op in block.ops:
                if op in moved:
                    replay.ops([op])
                    self.done.add(op)
                elif not moved.isdisjoint(x for inner in op.blocks for x in inner.walk()):
                    self._lift(op, moved, replay.exists)


def prefetch_indices(info: KernelInfo) -> Kernel | None:
    """First the loads that say where others go, so that those find them ready."""

    def deciding(streams: Streams) -> list[Op]:
        needed = streams.slice_for(streams.loads).values
        return [op for op in streams.loads if op.result in needed]

    return _prefetch(info, deciding)


def prefetch_streams(info: KernelInfo) -> Kernel | None:
    return _prefetch(info, lambda streams: [x for x in streams.loads if x not in streams.copied])


def _prefetch(info: KernelInfo, choose: Callable[[Streams], list[Op]]) -> Kernel | None:
    chosen: dict[Op, list[Op]] = {}
    for streams in streams_of(info):
        if loads := choose(streams):
            room = MOST_WORDS - Pressure(info).words(streams.copied, ())
            for op in sorted(loads, key=lambda op: bytes_of(op.result)):
                room -= max(
                    bytes_of(op.result) // 4, size_of(op.result) >> info.accesses[op].vector
                )
                if room >= 0 or not op.result.shape:
                    chosen.setdefault(streams.loop, []).append(op)
    return eliminate_dead_code(_Rotator(info, chosen).run(info.kernel)) if chosen else None


class _Rotator(Rewriter):
    def __init__(self, info: KernelInfo, chosen: dict[Op, list[Op]]) -> None:
        super().__init__()
        self.info, self.chosen, self.fetched = info, chosen, dict[Op, Value]()

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self.fetched:
            return [self.fetched[op]]
        if op not in self.chosen:
            return self.clone(op, operands).results
        loads = self.chosen[op]

        def fetch(replay: Replay) -> Values:
            tiles = (load_if(replay.exists, x, [replay[y] for y in x.operands]) for x in loads)
            return [_as_carried(x, type) for x, type in zip(tiles, types, strict=True)]

        types = list(map(self._carried_type, loads))
        ahead = Lookahead(op, (x for load in loads for x in load.operands), fetch, types)

        def iteration(args: Values, extra: Values) -> Values:
            state, tiles = ahead.in_loop(self, extra[len(loads) :], args, 1)
            self.fetched |= {x: _as_loaded(y, x) for x, y in zip(loads, extra, strict=False)}
            return [*self.inline(op.blocks[-1], args), *tiles, *state]

        always = build.full(True, dtypes.bool_)
        state, tiles = ahead.before_loop(self, ahead.first_state(self, always), 0, always)
        return ahead.rebuild(self, operands, [*tiles, *state], iteration)

    def _carried_type(self, load: Op) -> TileType:
        """To pack elements that are loaded one by one into words would be to wait for them."""
        access, dtype = self.info.accesses[load], load.result.dtype
        is_single = not access.vector and access.size > 1 and dtype.bitwidth in (8, 16)
        widens = is_single and dtype is not dtypes.bool_
        return TileType(dtypes.uint32 if widens else dtype, access.shape)


def _as_carried(x: Value, type: TileType) -> Value:
    if x.type == type:
        return x
    return build.cast(ops.bitcast(x, dtype=dtypes.UNSIGNED[x.dtype.bitwidth]), type.dtype)


def _as_loaded(x: Value, load: Op) -> Value:
    if x.type == load.result.type:
        return x
    dtype = load.result.dtype
    return ops.bitcast(build.cast(x, dtypes.UNSIGNED[dtype.bitwidth]), dtype=dtype)
