"""Makes a kernel *persistent*: as many blocks start as can run at once, and they share the grid.

A workspace then stays small. And a producer loads the next tile's operands during this one's
epilogue, which with one block on each SM nothing else would overlap.

Blocks may also go through the grid in clusters of two *neighbours*. Each works out where the other
is, and a tile that both load can then be multicast, whatever the kernel's order of tiles.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from tilec.codegen.analysis.cluster import alike_if, rank_bit, user_grid
from tilec.codegen.analysis.info import KernelInfo
from tilec.codegen.analysis.values import size_of
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.flow import Flow, controls, is_loop, nested, reachable, reads
from tilec.ir.core import Block, Builder, Effect, Kernel, Op, Value, build_block
from tilec.ir.rewrite import Rewriter
from tilec.ir.types import TileType

Position = Sequence[Value]  # Along x, y and z, as uint32.


def has_equal_blocks(info: KernelInfo) -> bool:
    """Whether all blocks take the same steps, and may run in any order. Equal shares then fit."""
    if info.has_order or any(_knows_of_others(info, op) for op in info.flow.ops):
        return False
    varying = _varying(info.flow)
    round_products = (outer for op in info.products for outer in info.flow.around(op))
    steering = {*round_products, *filter(is_loop, info.flow.ops)}
    return all(varying.isdisjoint(controls(op)) for op in steering)


def _knows_of_others(info: KernelInfo, op: Op) -> bool:
    watches = op.attrs.get("order") == "relaxed" and any(map(info.flow.users.get, op.results))
    return watches or op.kind is ops.num_blocks or Effect.OTHER in op.kind.effect


def _varying(flow: Flow) -> set[Value]:
    """All that depends on the block's place in the grid."""
    followers = defaultdict[Value, list[Value]](list)
    for value, inputs in flow.inputs.items():
        for x in inputs:
            followers[x].append(value)
    return reachable((op.result for op in flow.ops if op.kind is ops.bid), followers)


def loop_over_grid(kernel: Kernel, *, with_a_neighbour: bool = False) -> Kernel:
    body, together = Block([Value(x.type) for x in kernel.body.args]), 1 + with_a_neighbour
    with Builder(body):
        extents = [user_grid(axis=axis) for axis in range(3)]
        x, y, z = (build.cast(n, dtypes.uint32) for n in extents)
        first, step = (
            build.cast(kind(axis=0), x.dtype) * together for kind in (ops.bid, ops.num_blocks)
        )
        start, stride = ([n % x, n // x % y, n // x // y] for n in (first, step))

        def moved(position: Position, by: Sequence[Value | int]) -> list[Value]:
            """As a mixed-radix number, since to divide in 64 bits is slow."""
            found = [p + n for p, n in zip(position, by, strict=True)]
            for axis, extent in enumerate((x, y)):
                wraps = found[axis] >= extent
                found[axis] = ops.where(wraps, found[axis] - extent, found[axis])
                found[axis + 1] += build.cast(wraps, x.dtype)
            return found

        def one_block(_: Value, *position: Value) -> list[Value]:
            if with_a_neighbour:
                # Past the grid's end, a block does the same as its neighbour but writes nothing.
                following = moved(position, (1, 0, 0))
                exists, is_second = following[2] < z, ops.eq(rank_bit(bit=1), build.full(1))
                second = _chosen(exists, following, position)
                mine, other = (
                    _chosen(is_second, second, position),
                    _chosen(is_second, position, second),
                )
                _Neighbour(kernel, mine, other, exists | ~is_second).inline(kernel.body, body.args)
            else:
                _Relocator(position, extents).inline(kernel.body, body.args)
            return moved(position, stride)

        first, step, x64, y64, z64 = (build.cast(n, dtypes.int64) for n in (first, step, x, y, z))
        block = build_block([first.type, *(p.type for p in start)], one_block)
        ops.for_.emit(first, x64 * y64 * z64, step, *start, blocks=[block])
    return Kernel(kernel.name, kernel.params, body)


def _chosen(condition: Value, a: Position, b: Position) -> Position:
    return [ops.where(condition, *pair) for pair in zip(a, b, strict=True)]


class _Relocator(Rewriter):
    def __init__(self, position: Position, extents: Sequence[Value] = ()) -> None:
        super().__init__()
        signed = [build.cast(p & (2**31 - 1), dtypes.int32) for p in position]
        self.replacements = {ops.bid: signed, ops.num_blocks: extents}

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.kind in self.replacements:
            return [self.replacements[op.kind][op.attrs["axis"]]]
        return self.clone(op, operands).results


class _Neighbour(_Relocator):
    """Tells each load in a loop whether the other block has the same indices for it."""

    def __init__(self, kernel: Kernel, mine: Position, other: Position, writes: Value) -> None:
        super().__init__(mine)
        self.flow, self.writes, self.other = Flow(kernel.body), writes, _Relocator(other)
        self.varying = _varying(self.flow)
        # For a load, an operand's position and what replaces it.
        self.marked: dict[Op, tuple[int, Value]] = {}

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if is_loop(op) and not self.flow.around(op):
            for load in (x for x in nested(op) if x.kind is ops.load and size_of(x.result) > 1):
                self._compare(load, op)
        if op in self.marked:
            position, index = self.marked[op]
            operands[position] = index
        if op.kind.effect & Effect.WRITE:
            build.branch(self.writes, lambda: self.clone(op, operands).results[:0])
            return op.results
        return super().visit(op, operands)

    def _compare(self, load: Op, loop: Op) -> None:
        fixed = [i for i, x in enumerate(load.operands) if i and x in self.values]
        sources = self.flow.sources(load.operands) & self.varying
        given = [x for x in dict.fromkeys(reads(loop)) if x in sources and x in self.values]
        makers = {x.producer for x in self.flow.sources(given) & self.varying}
        is_plain = all(op and not op.blocks for op in makers)
        if not (fixed and is_plain and all(map(_is_whole_number, given))):
            return
        self.other.values = self.values | {
            x: y for x, y in self.other.values.items() if x in self.varying
        }
        self.other.ops([op for op in self.flow.ops if op in makers])
        equal = (ops.eq(self[x], self.other[x]) for x in given)
        same = reduce(ops.and_, equal, build.full(True, dtypes.bool_))
        self.marked[load] = fixed[0], alike_if(self[load.operands[fixed[0]]], same)


def _is_whole_number(x: Value) -> bool:
    return isinstance(x.type, TileType) and not x.shape and not x.dtype.is_float
