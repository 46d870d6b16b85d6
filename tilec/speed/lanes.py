"""Evaluates single elements of a kernel's values, for many blocks and trips at once.

A *lane* is one visit of one block of the grid to a piece of code. A value is computed only when it
is asked for, as a NumPy array with an entry for each lane. None stands for one that cannot be known
without running the kernel, such as a sum over a tile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilec.ir import ops
from tilec.ir.core import Block, Op, Value
from tilec.ir.numerics import Array


@dataclass(frozen=True)
class Argument:
    """An array that a launch is given. Strides count elements."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # Gives its memory from the first element to the last. It is called only if the values steer.
    contents: Callable[[], Array] | None = None


@dataclass(frozen=True)
class Arrays:
    """An array in each lane: part of the argument numbered `source`, or scratch memory at -1."""

    source: Array
    offset: Array
    shape: Array  # With the lanes along its first axis, as are the strides.
    strides: Array

    def __getitem__(self, lanes: Any) -> Arrays:
        return Arrays(
            self.source[lanes], self.offset[lanes], self.shape[lanes], self.strides[lanes]
        )

    def locate(self, index: Sequence[Array]) -> tuple[Array, Array]:
        """The offset of an element, and whether it is inside."""
        offset, inside = self.offset, np.ones(len(self.offset), bool)
        for axis, i in enumerate(index):
            offset = offset + i.astype(np.int64) * self.strides[:, axis]
            inside &= (i >= 0) & (i < self.shape[:, axis])
        return offset, inside


class Launch:
    """What all lanes share. `args` has a number, an `Argument` or a list of them for each."""

    def __init__(self, body: Block, grid: Sequence[int], args: Sequence[Any]) -> None:
        self.grid = tuple(grid)
        self.sources: list[Argument] = []
        self.given: dict[Value, Any] = {}
        self.home = {x: body for op in body.ops for x in op.results}
        for op in body.walk():
            for block in op.blocks:
                self.home.update({x: block for inner in block.ops for x in inner.results})
                self.home.update(dict.fromkeys(block.args, block))
        for x, arg in zip(body.args, args, strict=True):
            self.home[x] = body
            self.given[x] = self._number(arg) if isinstance(arg, Argument | list) else arg

    def _number(self, arg: Argument | list[Argument]) -> Arrays:
        items, first = arg if isinstance(arg, list) else [arg], len(self.sources)
        self.sources += items
        shapes, strides = [x.shape for x in items], [x.strides for x in items]
        numbers = first + np.arange(len(items))
        return Arrays(numbers, 0 * numbers, np.array(shapes, np.int64), np.array(strides, np.int64))

    def read(self, arrays: Arrays, index: Sequence[Array], padding: Array) -> Array | None:
        offset, inside = arrays.locate(index)
        result = padding.copy()
        for number in np.unique(arrays.source):
            if number < 0 or (contents := self.sources[number].contents) is None:
                return None
            chosen = inside & (arrays.source == number)
            result[chosen] = contents()[offset[chosen]]
        return result


class Lanes:
    """The visits to one block of the IR. Lane i continues lane `picked[i]` of `outer`."""

    def __init__(
        self, launch: Launch, block: Block, blocks: Array, outer: Lanes | None, picked: Any = None
    ) -> None:
        self.launch, self.block, self.outer, self.picked = launch, block, outer, picked
        self.blocks, self.count = blocks, len(blocks)  # The number of each lane's block.
        self.known: dict[tuple[Value, int], Any] = {}

    def enter(self, block: Block, picked: Array, args: Sequence[Any] = ()) -> Lanes:
        inner = Lanes(self.launch, block, self.blocks[picked], self, picked)
        for x, value in zip(block.args, args, strict=False):
            inner.set(x, value)
        return inner

    def set(self, x: Value, value: Any) -> None:
        self.known[x, 0] = value

    def get(self, x: Value, at: int = 0) -> Any:
        """The element of `x` with the row-major number `at`; or `Arrays`."""
        if (x, at) not in self.known:
            if self.outer and self.launch.home[x] is not self.block:
                found = self.outer.get(x, at)
                self.known[x, at] = None if found is None else found[self.picked]
            elif x.producer:
                self.known[x, at] = self._compute(x.producer, at)
            else:
                self.known[x, at] = self._argument(x)
        return self.known[x, at]

    def _argument(self, x: Value) -> Any:
        given = self.launch.given.get(x)
        if isinstance(given, Arrays):
            return given[np.zeros(self.count, int)]
        return None if given is None else np.full(self.count, given, x.dtype.numpy)

    def _compute(self, op: Op, at: int) -> Any:
        kind = op.kind
        if kind in (ops.reshape, ops.broadcast, ops.permute):
            return self.get(op["x"], _source_of_view(op, at))
        if kind in (ops.list_item, ops.list_length):
            return self._from_list(op)
        if kind is ops.scratch:
            shape = np.tile(op.attrs["shape"], (self.count, 1))
            strides = np.cumprod(shape[:, ::-1], axis=1)[:, ::-1] // shape
            return Arrays(np.full(self.count, -1), np.zeros(self.count, int), shape, strides)
        if kind is ops.bid:
            return np.unravel_index(self.blocks, self.launch.grid, order="F")[
                op.attrs["axis"]
            ].astype(np.int32)
        if kind in (ops.constant, ops.iota, ops.num_blocks):
            grid = self.launch.grid
            number = grid[op.attrs["axis"]] if kind is ops.num_blocks else op.attrs.get("value", at)
            return np.full(self.count, number, op.result.dtype.numpy)
        if kind is ops.inline_ptx or not (kind.elementwise or kind in _ON_ARRAYS):
            return None
        operands = [self.get(x, at if _is_tile(x) else 0) for x in op.operands]
        if any(x is None for x in operands):
            return None
        if kind.elementwise:
            with np.errstate(all="ignore"):
                return op.evaluate(*operands)
        return self._on_array(op, at, *operands)

    def _from_list(self, op: Op) -> Any:
        items = self.launch.given.get(op["list"])
        if items is None:
            return None
        if op.kind is ops.list_length:
            return np.full(self.count, len(items.source), np.int32)
        index = self.get(op["index"])
        if index is None or not len(items.source):
            return None
        return items[np.clip(index, 0, len(items.source) - 1)]

    def _on_array(self, op: Op, at: int, arrays: Arrays, *rest: Array) -> Any:
        axis = op.attrs.get("axis")
        if op.kind in (ops.extent, ops.stride):
            table = arrays.shape if op.kind is ops.extent else arrays.strides
            return table[:, axis].astype(op.result.dtype.numpy)
        if op.kind is ops.slice_:
            start, stop = (np.clip(x, 0, arrays.shape[:, axis]) for x in rest)
            shape = arrays.shape.copy()
            shape[:, axis] = np.maximum(stop - start, 0)
            return replace(
                arrays, offset=arrays.offset + start * arrays.strides[:, axis], shape=shape
            )
        if op.kind is ops.flatten:
            span = ((arrays.shape - 1) * arrays.strides).sum(axis=1, keepdims=True) + 1
            return replace(arrays, shape=span, strides=np.ones_like(span))
        if op.kind is ops.strided:
            sizes = np.array(rest, np.int64).reshape(len(rest), self.count).T
            shape, strides = np.split(sizes, 2, axis=1)
            return replace(arrays, shape=shape, strides=strides)
        if op.kind is ops.gather:
            mask, padding, *index = rest
            found = self.launch.read(arrays, index, padding)
            return None if found is None else np.where(mask, found, padding)
        within = np.unravel_index(at, op.attrs["shape"]) if rest else ()
        starts = zip(rest, op.attrs["steps"], within, strict=True)
        padding = np.full(self.count, op.attrs["padding"], op.result.dtype.numpy)
        return self.launch.read(arrays, [i.astype(np.int64) * n + j for i, n, j in starts], padding)


_ON_ARRAYS = (ops.extent, ops.stride, ops.slice_, ops.flatten, ops.strided, ops.load, ops.gather)


def _is_tile(x: Value) -> bool:
    return bool(getattr(x.type, "shape", ()))


def _source_of_view(op: Op, at: int) -> int:
    shape = op["x"].shape
    if op.kind is ops.reshape or not at:
        return at
    place = np.unravel_index(at, op.result.shape)
    if op.kind is ops.permute:
        place = tuple(place[axis] for axis in np.argsort(op.attrs["axes"]))
    return int(np.ravel_multi_index(place, shape, mode="clip"))
