"""Rewrites a kernel with some of its dimensions cut, so that its ops work on pieces of tiles."""

from collections.abc import Sequence
from itertools import islice

from tilec.ir import build, ops
from tilec.ir.analysis.flow import controls
from tilec.ir.core import Block, Builder, Kernel, Op, Value, build_block
from tilec.ir.ops.memory import is_window, tile_shape
from tilec.ir.passes import tidy
from tilec.ir.passes.dimensions import Axes, Dimension, Dimensions
from tilec.ir.passes.pieces import Shape, combine_tiles, pieces, recomputed, window
from tilec.ir.rewrite import Rewriter
from tilec.ir.types import TileType

Counts = dict[Dimension, int]  # Into how many pieces each is cut.


def cut_shape(shape: Shape, axes: Axes, counts: Counts) -> Shape:
    pairs = zip(shape, axes, strict=True)
    return tuple(n if axis is None else n // counts.get(axis, 1) for n, axis in pairs)


class Cutter(Rewriter):
    """The new kernel holds `held` pieces of each tile that is cut, and these are numbered."""

    def __init__(self, dimensions: Dimensions, counts: Counts, held: int) -> None:
        super().__init__()
        self.dimensions, self.counts, self.held = dimensions, counts, held
        self.pieces: dict[tuple[Value, int], Value] = {}

    def position(self, dimension: Dimension, number: int) -> Value:
        """Where a piece lies along a dimension, counted in pieces."""
        raise NotImplementedError

    def all_parts(self, dimension: Dimension, own: list[list[Value]]) -> list[list[Value]]:
        """The results of a reduction for every piece, given those for the pieces held."""
        return own

    def run(self, kernel: Kernel) -> Kernel:
        return tidy(super().run(kernel))

    def is_cut(self, axes: Axes) -> bool:
        return any(axis in self.counts for axis in axes)

    def piece(self, old: Value, axes: Axes, number: int) -> Value:
        if not self.is_cut(axes):
            return self[old]
        if old in self.dimensions.free:
            shape = cut_shape(old.shape, axes, self.counts)
            return pieces([recomputed(old, self)], self._index(axes, number), shape)[0]
        if (old, number) not in self.pieces:  # It was put off until now.
            assert old.producer is not None
            self.pieces[old, number] = self.emit_piece(old.producer, number)[0]
        return self.pieces[old, number]

    def _index(self, axes: Axes, number: int) -> list[Value]:
        return [
            self.position(x, number) if x is not None and x in self.counts else build.full(0)
            for x in axes
        ]

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        signature, joined = self.dimensions.signature(op), self.dimensions.joined_by(op)
        if controls(op):
            self._control(op, operands)
        elif not any(map(self.is_cut, signature)):
            return self.uncut(op, operands)
        elif joined is not None and joined in self.counts:
            self._bind(op.results, self.join(op, joined))
        else:
            self.cut(op)
        return [self[x] for x in op.results]

    def uncut(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        return self.clone(op, operands).results

    def cut(self, op: Op) -> None:
        for number in range(self.held):
            results = self.emit_piece(op, number)
            self.pieces.update(zip(((x, number) for x in op.results), results, strict=False))

    def join(self, op: Op, dimension: Dimension) -> list[Value]:
        """A reduction along a dimension that is cut."""
        own = [self.emit_piece(op, number) for number in range(self.held)]
        total, *others = self.all_parts(dimension, own)
        for part in others:
            total = combine_tiles(self.block(op.blocks[0]), [*total, *part])
        return total

    def emit_piece(self, op: Op, number: int) -> list[Value]:
        signature, attrs = self.dimensions.signature(op), op.attrs
        with Builder(Builder.current().block, op.loc):
            pairs = zip(op.operands, signature, strict=False)
            operands = [self.piece(x, axes, number) for x, axes in pairs]
            if is_window(op) and self.is_cut(axes := self.dimensions.accessed_by(op)):
                whole, named = tile_shape(op), len(op.kind.operands)
                piece = self._index(axes, number), cut_shape(whole, axes, self.counts)
                operands[named:], attrs = window(op, operands[0], operands[named:], whole, *piece)
            if "shape" in attrs and self.is_cut(signature[-1]):
                attrs = attrs | {"shape": cut_shape(op.result.shape, signature[-1], self.counts)}
            return op.kind.emit(*operands, blocks=list(map(self.block, op.blocks)), **attrs).results

    def _count(self, old: Value) -> int:
        return self.held if self.is_cut(self.dimensions.of(old)) else 1

    def _bind(self, olds: Sequence[Value], news: Sequence[Value]) -> None:
        rest = iter(news)
        for old in olds:
            if self.is_cut(self.dimensions.of(old)):
                self.pieces.update(((old, i), x) for i, x in enumerate(islice(rest, self.held)))
            else:
                self.values[old] = next(rest)

    def _control(self, op: Op, operands: list[Value]) -> None:
        """Each variable of a branch or a loop becomes one for each of its pieces."""

        def spread(sources: Sequence[Value]) -> list[Value]:
            pairs = zip(sources, op.results, strict=False)
            of = self.dimensions.of
            return [
                self.piece(x, of(name), i) for x, name in pairs for i in range(self._count(name))
            ]

        def copy(old: Block) -> Block:
            def body(*args: Value) -> list[Value]:
                self._bind(old.args, args)
                self.ops(old.ops)
                is_test = op.kind is ops.while_ and old is op.blocks[0]
                return [self[old.results[0]]] if is_test else spread(old.results)

            types = []
            for x in old.args:
                axes = self.dimensions.of(x)
                cut = self.is_cut(axes) and TileType(x.dtype, cut_shape(x.shape, axes, self.counts))
                types += [cut or x.type] * self._count(x)
            return build_block(types, body)

        first = [*operands[: len(op.kind.operands)], *spread(op.rest)]
        self._bind(op.results, op.kind.emit(*first, blocks=list(map(copy, op.blocks))).results)
