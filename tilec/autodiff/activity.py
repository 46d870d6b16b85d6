"""Which values have a gradient: those on a path from a chosen input to a float that is stored.

Comparisons, rounding and conversion to an integer are flat almost everywhere, so they end a path.
A path that goes through the bits of a float is neither flat nor smooth, so it is refused.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from tilec.autodiff.errors import refuse
from tilec.autodiff.standins import reroute
from tilec.ir import ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.analysis.flow import merges, reachable
from tilec.ir.core import Effect, Kernel, Op, Value
from tilec.ir.types import TileType

FLAT = {ops.floor, ops.ceil, ops.trunc, ops.rint, ops.order_key, ops.lt, ops.le, ops.eq, ops.ne}


def written_value(op: Op) -> Value:
    """The tile that a store, a scatter or an atomic puts into memory."""
    return op["desired" if op.kind is ops.atomic_cas else "tile"]


class Activity:
    """Loads must see only the first contents of arrays, but for the `recorded` parameters."""

    def __init__(self, kernel: Kernel, wrt: Collection[int], recorded: Collection[int]) -> None:
        arrays, args, self.recorded = Arrays(kernel), kernel.body.args, recorded
        self.kernel, self.arrays = kernel, arrays
        inputs = {args[i] for i in wrt}
        self.edges = edges = [edge for op in kernel.body.walk() for edge in _edges(op)]
        contents: dict[Value, Value] = {}  # For each view of a recorded array, all that it holds.
        for i in recorded:
            contents |= dict.fromkeys(arrays.views_of([args[i]]), Value(TileType(args[i].dtype)))
        rereads = {}
        for op in arrays.accesses:
            if (content := contents.get(op["array"])) and op.results:
                edges.append((content, op.result))
                rereads[op] = content
            elif content:
                edges.append((written_value(op), content))
        self.loads = {  # Those that may read an input.
            op
            for op in arrays.accesses
            if op.kind.effect is Effect.READ and inputs & arrays.roots.get(op["array"], set())
        }
        writes = [op for op in arrays.writes if op["array"].dtype.is_float]
        varied = downstream((op.result for op in self.loads), edges)
        self.loads |= {op for op, content in rereads.items() if content in varied}
        self.written = list(map(written_value, writes))
        useful = downstream(self.written, [(b, a) for a, b in edges])
        self.values = varied & useful
        targets = arrays.by_root(op for op in writes if written_value(op) in varied)
        # The positions of the parameters whose final contents depend on an input.
        self.outputs = {i for i, value in enumerate(args) if value in targets}
        for op in kernel.body.walk():
            if op.kind is ops.bitcast and op.result in self.values:
                reason = "a result depends on the bits of a float, which have no derivative"
                raise refuse(op, reason, "use arithmetic instead of bitcast")
            if op.kind is ops.inline_ptx and op.result in self.values:
                reason = "a result depends on inline PTX, whose derivative is not known"
                raise refuse(op, reason, "write that step with built-ins")
            if op.kind is ops.scratch:
                raise refuse(op, "it keeps values in a scratch array")

    def __contains__(self, value: Value) -> bool:
        return value in self.values


def _edges(op: Op) -> Iterator[tuple[Value, Value]]:
    """Pairs in which a small change of the first value may move the second."""
    if op.kind is ops.reduce or op.kind is ops.scan:
        combiner, count = op.blocks[0], len(op.operands)
        for i, sources in enumerate(zip(op.operands, combiner.results, strict=True)):
            for target in (op.results[i], *combiner.args[i::count]):
                yield from ((source, target) for source in sources)
    elif op.blocks:
        yield from ((x, name) for names, put in merges(op) for name in names for x in put)
    elif op.kind is reroute:
        yield op["stand_in"], op.result
    elif op.kind is ops.gather:
        yield op["padding"], op.result
    elif not op.kind.effect and isinstance(op.result.type, TileType) and not _is_flat(op):
        is_steered = op.kind in (ops.extract, ops.take, ops.scatter_add, ops.copysign)
        data = [op["x"]] if is_steered else op.operands
        yield from ((x, op.result) for x in data)


def _is_flat(op: Op) -> bool:
    if op.kind is ops.cast and not op.result.dtype.is_float:
        return op["x"].dtype.is_float or op.result.dtype.kind == "bool"
    return op.kind in FLAT


def downstream(starts: Iterable[Value], edges: Iterable[tuple[Value, Value]]) -> set[Value]:
    successors = defaultdict(list)
    for source, target in edges:
        successors[source].append(target)
    return reachable(starts, successors)
