"""Makes one gather of loads that `cat` joins into an operand, as it does the pages of a cache.

A pipeline can then copy each page to its place in one tile. Otherwise every page would be read
into registers, only to be written to shared memory again.
"""

from collections.abc import Sequence

from tilec.codegen.analysis.values import VIEWS
from tilec.ir import build, dtypes, ops
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.analysis.flow import Flow
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.passes.dce import eliminate_dead_code
from tilec.ir.passes.pieces import keeps_axes
from tilec.ir.rewrite import Rewriter


def gather_pages(kernel: Kernel) -> Kernel:
    if not any(op.kind is ops.cat for op in kernel.body.walk()):
        return kernel
    flow, arrays, found = Flow(kernel.body), Arrays(kernel), {}
    if any(
        op.attrs.get("order", "weak") != "weak" or op.kind is ops.grid_dependency for op in flow.ops
    ):
        return kernel  # The loads could not move down to the `cat`.
    for operand in (op[name] for op in flow.ops if op.kind is ops.mma for name in "ab"):
        while operand.producer and operand.producer.kind in (*VIEWS, ops.cast):
            operand = operand.producer["x"]
        if (op := operand.producer) and op.kind is ops.cat:
            pages = _pages(operand, op.attrs["axis"])
            if _are_alike(pages) and not arrays.is_written(pages[0]["array"]):
                found[op] = pages
    return eliminate_dead_code(_Gatherer(found).run(kernel)) if found else kernel


def _pages(tile: Value, axis: int) -> list[Op]:
    """The ops that make its parts, in order. A part that no op makes is left as the `cat`."""
    op = tile.producer
    assert op is not None
    if op.kind is ops.cat and op.attrs["axis"] == axis and all(x.producer for x in op.operands):
        return [page for x in op.operands for page in _pages(x, axis)]
    while op.kind is ops.reshape and keeps_axes(op) and op["x"].producer:
        op = op["x"].producer
    return [op]


def _are_alike(pages: list[Op]) -> bool:
    first = pages[0]
    return all(
        op.kind is ops.load
        and op["array"] is first["array"]
        and repr(op.attrs) == repr(first.attrs)
        and op.attrs["allow_tma"]
        and all(x.dtype is dtypes.int32 for x in op.rest)
        for op in pages
    )


class _Gatherer(Rewriter):
    def __init__(self, pages: dict[Op, list[Op]]) -> None:
        super().__init__()
        self.pages = pages

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op not in self.pages:
            return self.clone(op, operands).results
        pages, shape, joined = self.pages[op], op.result.shape, op.attrs["axis"]
        first, rows = pages[0], shape[joined] // len(pages)
        line = tuple(n if axis == joined else 1 for axis, n in enumerate(shape))
        number = build.positions(line, joined) // rows
        # The axes of the result along which a page has several elements.
        spread = (axis for axis, n in enumerate(shape) if (rows if axis == joined else n) > 1)
        indices = []
        for axis, (n, step) in enumerate(
            zip(first.attrs["shape"], first.attrs["steps"], strict=True)
        ):
            starts = _of_each_page([self[page.rest[axis]] for page in pages], number)
            index = build.broadcast(build.cast(starts, dtypes.int64) * step, shape)
            if n > 1:
                within = build.positions(shape, along := next(spread))
                index += build.cast(within % n if along == joined else within, dtypes.int64)
            indices.append(index)
        padding = build.full(first.attrs["padding"], op.result.dtype, shape)
        everywhere = build.full(True, dtypes.bool_, shape)
        attrs = {name: first.attrs[name] for name in ops.gather.defaults}
        return [ops.gather(self[first["array"]], everywhere, padding, *indices, **attrs)]


def _of_each_page(scalars: list[Value], number: Value, first: int = 0) -> Value:
    """A tile like `number`, which counts pages, with the scalar of each element's page."""
    if len(set(scalars)) == 1:
        return build.broadcast(scalars[0], number.shape)
    half = len(scalars) // 2
    low, high = (
        _of_each_page(scalars[:half], number, first),
        _of_each_page(scalars[half:], number, first + half),
    )
    return ops.where(number < first + half, low, high)
