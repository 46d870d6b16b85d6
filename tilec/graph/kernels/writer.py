"""Computes any element-wise node, view or load of one kernel at any position, as tile IR.

An access whose address is linear in the tiled variables becomes a `load` or a `store` on a strided
window that the plan passes as an argument, so that TMA can serve it. Any other becomes a `gather`
or a `scatter` on the flat buffer.
"""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from tilec.frontend.language.random import random_uniform
from tilec.frontend.language.tile import Tile
from tilec.graph.kernels.scope import Axis, Scalars, Scope, choose, combine, index_dtype, together
from tilec.graph.model.index import (
    Atom,
    Index,
    Lookup,
    Position,
    Variable,
    bind,
    coordinates,
    of_atom,
    offset,
    span,
)
from tilec.graph.model.nodes import Guard, Node
from tilec.graph.model.sizes import Size, divides
from tilec.graph.schedule.groups import Group, Use, names_in
from tilec.ir import build, dtypes, ops
from tilec.ir.core import OPS, Builder, Value
from tilec.ir.types import ArrayType
from tilec.runtime.facts import VECTOR_BYTES
from tilec.runtime.refs import Ref

Padding = tuple[tuple[Guard, ...], float]  # The value that stands where a guard fails.


def shared_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Those that several ops use, directly or through views. `nodes` has operands first."""
    users = Counter[Node]()
    for node in reversed(nodes):
        for x in set(node.operands):
            users[x] += max(users[node], 1) if node.kind in ("view", "copy") else 1
    return {node for node, count in users.items() if count > 1}


class Writer:
    def __init__(self, group: Group, refs: Mapping[Node, Ref], shared: Container[Node]) -> None:
        self.group, self.refs, self.shared = group, refs, shared
        self.arguments: dict[Ref, Value] = {}
        self.scalars = Scalars()

    def results(self) -> dict[str, Node]:
        """The further results of the kernel's anchor that are needed."""
        return {x.label: x for x in self.group.computes if x.kind == "result"}

    def value(self, scope: Scope, node: Node, at: Position) -> Value:
        """The elements `at` of a node. A template must first put its anchors in `scope.known`."""
        pending = [(node, at)]
        while pending:  # Not by recursion, as a chain may be long.
            if (use := pending[-1]) in scope.known:
                pending.pop()
            elif missing := [x for x in self._needs(*use) if x not in scope.known]:
                pending += missing[::-1]
            else:
                builder = Builder.current()
                builder.loc = use[0].loc or builder.loc
                scope.known[use] = self._compute(scope, *use)
        return scope.known[node, at]

    def operand(self, scope: Scope, node: Node, batch: Sequence[Index], *axes: Axis) -> Value:
        """A whole tile of one matrix of a batch, which is zero past the extents of its two axes."""
        at, shape = (*batch, *(axis.index for axis in axes)), _shape(axes)
        base, inner, paddings = self._behind_views(node, at)
        if base in self.group.loads and all(fill == 0 for _, fill in paddings):
            return build.broadcast(self._load(scope, base, inner, paddings, axes), shape)
        inside = scope.mask([axis.guard for axis in axes])
        return build.broadcast(choose(inside, self.value(scope, node, at), 0), shape)

    def is_plainly_loaded(self, node: Node) -> bool:
        """Whether a matrix lies in memory as rows of whole, aligned vectors, which TMA can copy."""
        base, at, paddings = self._behind_views(node, coordinates(node.shape))
        if paddings or base not in self.group.loads:
            return False
        address, vector = offset(at, self.refs[base].strides), VECTOR_BYTES // node.dtype.itemsize
        steps = [k for k in address.terms.values() if k != 1]
        is_linear = all(
            isinstance(x, Variable) or names_in([of_atom(x)]) == {"i0"} for x in address.terms
        )
        is_aligned = all(divides(vector, k) for k in (address.constant, *steps))
        return is_linear and is_aligned and len(steps) < len(address.terms)

    def _behind_views(self, node: Node, at: Position) -> tuple[Node, Position, list[Padding]]:
        paddings = []
        while node.kind == "view" and node not in self.group.loads:
            mapping, values = node.attrs["mapping"], bind(at)
            guards = [(index.substitute(values), limit) for index, limit in mapping.guards]
            if kept := tuple(guard for guard in guards if not guard[0].stays_within(guard[1])):
                paddings.append((kept, mapping.fill))
            ((node, at),) = node.reads(at)
        return node, at, paddings

    def _is_one_load(self, base: Node, paddings: Sequence[Padding]) -> bool:
        return base in self.group.loads and len({repr(fill) for _, fill in paddings}) <= 1

    def _needs(self, node: Node, at: Position) -> list[Use]:
        base, inner, paddings = self._behind_views(node, at)
        if self._is_one_load(base, paddings):
            return []
        if base is not node:
            return [(base, inner)]
        assert node.kind in ("full", "iota", "apply", "copy", "random", "lookup"), node.kind
        # A lookup's table is read later, when the positions have been checked.
        return node.reads(at)[: -1 if node.kind == "lookup" else None]

    def _compute(self, scope: Scope, node: Node, at: Position) -> Value:
        base, inner, paddings = self._behind_views(node, at)
        if self._is_one_load(base, paddings):
            return self._load(scope, base, inner, paddings)
        if base is not node:
            found = scope.known[base, inner]
            for own, fill in reversed(paddings):
                found = choose(scope.mask(own), found, fill)
            return found
        if node.kind == "lookup":
            table, inner = node.reads(at)[-1]
            for chooser, limit in zip(node.operands[1:], table.shape, strict=True):
                if chooser.kind != "iota":
                    self.check_positions(scope, chooser, at, limit)
            return self.value(scope, table, inner)
        operands = [scope.known[use] for use in node.reads(at)]
        match node.kind:
            case "full" if isinstance(node.attrs["value"], Size):
                return self.scalars(node.attrs["value"], node.dtype)
            case "full":
                return build.full(node.attrs["value"], node.dtype)
            case "iota":
                return build.cast(scope.index(at[node.attrs["axis"]]), node.dtype)
            case "copy":
                return operands[0]
            case "random":
                return random_uniform(*map(Tile, operands)).ir
        attrs = dict(node.attrs)
        name = attrs.pop("op")
        if name == "check":
            _check(scope, node, at, operands[1], attrs["message"])
            return operands[0]
        if name == "mul" and node.dtype.is_float and node in self.shared:
            # Each loop computes it anew. Were one to fuse it with a sum, they would disagree, and
            # a softmax could subtract a maximum that is too small.
            attrs["rounding"] = "rn"
        return combine(OPS[name], *operands, **({"dtype": node.dtype} if name == "cast" else attrs))

    def check_positions(self, scope: Scope, chooser: Node, at: Position, limit: int) -> Index:
        """Assert that the elements of `chooser` are below `limit`, and give them as an index."""
        given = build.cast(self.value(scope, chooser, at), dtypes.int64)
        atom = Lookup(chooser, at, limit)
        is_legal = (given >= 0) & combine(ops.lt, given, self.scalars(limit, given.dtype))
        axis = "its axis" if isinstance(limit, Size) else f"an axis of extent {limit}"
        _check(scope, chooser, at, is_legal, f"a position is outside {axis}")
        scope.known[atom] = build.cast(choose(is_legal, given, 0), index_dtype(limit))
        return of_atom(atom)

    def argument(self, ref: Ref) -> Value:
        type = ArrayType(ref.dtype, ref.ndim, index_dtype(*ref.shape, *ref.strides))
        return self.arguments.setdefault(ref, Value(type))

    def _window(
        self, scope: Scope, node: Node, at: Position, axes: Sequence[Axis]
    ) -> tuple[Value, list[Value], list[Axis | None]] | None:
        """If the access is to a window: an array, the tile's index, and each axis's tiling."""
        ref = self.refs[node]
        address = offset(at, ref.strides)
        tiled: dict[Atom, Axis] = {axis.variable: axis for axis in axes}
        # An axis of one element moves no address, but its other lanes must still be left out.
        terms = {x: 0 for x, axis in tiled.items() if axis.extent == 1} | address.terms
        is_plain = all(index.stays_within(n) for index, n in zip(at, node.shape, strict=True))
        is_inside = (
            is_plain and address.constant >= 0 and address.high < span(ref.shape, ref.strides)
        )
        if not (is_inside and terms and terms.keys() >= tiled.keys()):
            return None
        for atom, stride in address.terms.items():
            if stride < 0 or atom.low < 0 or (atom not in tiled and scope.tiled([of_atom(atom)])):
                return None
        shape = tuple(atom.high + 1 for atom in terms)
        window = replace(ref, shape=shape, strides=tuple(terms.values()), offset=address.constant)
        index = [scope.blocks[tiled[x]] if x in tiled else scope.index(of_atom(x)) for x in terms]
        array, own = self.argument(window), [tiled.get(atom) for atom in terms]
        for place, axis in enumerate(own):
            if axis and (part := scope.parts.get(axis)):
                start, length = (build.cast(x, index_dtype(*shape, *window.strides)) for x in part)
                array = ops.slice_(array, start, start + length, axis=place)
        return array, index, own

    def indexed(
        self, scope: Scope, node: Node, at: Position, guards: Sequence[Guard], value: Value
    ) -> list[Value]:
        """The operands of a gather, a scatter or an atomic, with a mask that covers its bounds."""
        ref = self.refs[node]
        outside = [(i, n) for i, n in zip(at, node.shape, strict=True) if not i.stays_within(n)]
        mask = scope.mask([*guards, *outside]) or build.full(True, dtypes.bool_)
        flat = self.argument(replace(ref, shape=(span(ref.shape, ref.strides),), strides=(1,)))
        return [flat, *together(mask, value, scope.index(offset(at, ref.strides)))]

    def _load(
        self, scope: Scope, node: Node, at: Position, pads: list[Padding], also: Sequence[Axis] = ()
    ) -> Value:
        """The paddings have one fill. Lanes past the extents of the axes `also` are left out."""
        axes = list(dict.fromkeys([*scope.tiled(at), *also]))
        if pads or not (window := self._window(scope, node, at, axes)):
            guards = [guard for own, _ in pads for guard in own] + [axis.guard for axis in axes]
            fill = pads[0][1] if pads else 0
            operands = self.indexed(scope, node, at, guards, build.full(fill, node.dtype))
            return ops.gather(*operands, check_bounds=False)
        array, index, own = window
        shape = tuple(axis.size if axis else 1 for axis in own)
        tile = ops.load(
            array, *index, shape=shape, steps=shape, check_bounds=_is_ragged(scope, axes)
        )
        dims = [axis.dim for axis in own if axis]
        if dims == [1, 0]:
            return ops.permute(build.reshape(tile, _shape(axes)[::-1]), axes=(1, 0))
        return build.reshape(tile, _shape(axes) if dims else ())

    def store(self, scope: Scope, node: Node, at: Position) -> None:
        tile = self.value(scope, node, at)
        sides = tile.shape or (1, 1)
        wide = [x for x in scope.axes.values() if x.size > 1 and sides[x.dim] > 1]
        axes = list(dict.fromkeys([*scope.tiled(at), *wide]))
        if not (window := self._window(scope, node, at, axes)):
            operands = self.indexed(scope, node, at, [axis.guard for axis in axes], tile)
            ops.scatter.emit(*operands, check_bounds=False)
            return
        array, index, own = window
        tile = build.broadcast(tile, _shape(axes))
        if [axis.dim for axis in own if axis] == [1, 0]:
            tile = ops.permute(tile, axes=(1, 0))
        shape = tuple(axis.size if axis else 1 for axis in own)
        tile = build.reshape(tile, shape)
        ops.store.emit(array, tile, *index, steps=shape, check_bounds=_is_ragged(scope, axes))


def _check(scope: Scope, node: Node, at: Position, is_legal: Value, message: str) -> None:
    """An assertion about the elements `at` of a node, except where they are padding."""
    guards = [*zip(at, node.shape, strict=True), *(axis.guard for axis in scope.tiled(at))]
    ops.assert_.emit(choose(scope.mask(guards), is_legal, True), message=message)


def _shape(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(math.prod(axis.size for axis in axes if axis.dim == dim) for dim in (0, 1))


def _is_ragged(scope: Scope, axes: Sequence[Axis]) -> bool:
    return any(axis in scope.parts or not divides(axis.size, axis.extent) for axis in axes)
