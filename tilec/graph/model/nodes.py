"""The few kinds of node from which every op is composed. A node is an array.

    input, constant   an argument of the plan; an array that the graph holds
    full, iota        one number or `Size` everywhere; each element's own position
    view              elements of its operand, chosen by a `Mapping`
    lookup            (table, *positions): elements that other nodes choose
    apply             an element-wise op of tile IR, on operands of its own shape, or "check",
                      which gives its first operand and asserts its second
    random            (seed, offsets): uniform numbers
    copy              its operand, in memory of its own
    reduce, scan      along `axes`, which keep an extent of 1; along the last axis
    sort              (rows, length): the first elements of each row, in order
    result            a further result of its operand's kernel, such as the positions of a sort
    product           (batch, m, k) by (batch, k, n), giving the accumulator's dtype
    attention         and its "query gradient" and "key gradient", whose operands have `names`
    tile              what the main loop of one of those holds at each step
    scatter           (copy, values, *positions): writes into the memory of the copy. The
                      positions are below `extents`, and `target` maps them into the copy.

So a convolution is the product of two views, and pooling is the reduction of a view.
"""

from __future__ import annotations

import hashlib
import linecache
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from tilec.graph.model.index import Index, Lookup, Position, bind, of_atom
from tilec.graph.model.sizes import Size, Sizes
from tilec.ir.dtypes import DType
from tilec.ir.errors import Loc, TileTypeError

Shape = tuple[int, ...]
Guard = tuple[Index, int]  # Holds where 0 <= index < limit.

_PACKAGE = f"{__name__.partition('.')[0]}."
_NUMPY = str(Path(np.__file__).parent)


@dataclass(frozen=True)
class Mapping:
    """Where an element of a view lies in its operand, in terms of the view's `coordinates`."""

    position: Position
    guards: tuple[Guard, ...] = ()  # Where one fails, the element is `fill`.
    fill: float = 0
    inverse: Position | None = None  # For a view that shows each element exactly once.

    def __str__(self) -> str:
        tests = " and ".join(f"0 <= {index} < {limit}" for index, limit in self.guards)
        return f"{list(self.position)}" + (f" if {tests} else {self.fill}" if tests else "")


@dataclass(eq=False, repr=False)
class Node:
    owner: Nodes
    number: int  # Greater than those of its operands.
    kind: str
    label: str  # What the user would call it, such as "reshape" for a view.
    operands: tuple[Node, ...]
    shape: Shape
    dtype: DType
    attrs: dict[str, Any]
    loc: Loc | None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> str:
        return f"{self.dtype.short}[{'x'.join(map(str, self.shape))}]"

    def __repr__(self) -> str:
        return f"%{self.number}"

    def reads(self, at: Position) -> list[tuple[Node, Position]]:
        """The elements of operands from which the element `at` is computed.

        This is for the kinds that compute each element by itself.
        """
        if self.kind == "view":
            values = bind(at)
            inner = tuple(index.substitute(values) for index in self.attrs["mapping"].position)
            return [(self.operands[0], inner)]
        if self.kind == "lookup":
            table, *choosers = self.operands
            inner = tuple(
                at[x.attrs["axis"]] if x.kind == "iota" else of_atom(Lookup(x, at, n))
                for x, n in zip(choosers, table.shape, strict=True)
            )
            return [*((x, at) for x in choosers if x.kind != "iota"), (table, inner)]
        return [(x, at) for x in self.operands]


@dataclass(eq=False)
class Nodes:
    """The nodes of one graph, operands first. A node that is asked for twice is made once."""

    all: list[Node] = field(default_factory=list)
    loc: Loc | None = None  # For new nodes, in place of the line that Python is running.
    # Whose values to give where tile IR defines none: "numpy", or torch's on "cpu" or "cuda".
    follows: str = "numpy"
    sizes: Sizes = field(default_factory=Sizes)
    updated: set[Node] = field(default_factory=set)  # The inputs that the plan will write.
    _known: dict[Any, Node] = field(default_factory=dict)

    def add(
        self,
        kind: str,
        label: str,
        operands: Sequence[Node],
        shape: Sequence[int],
        dtype: DType,
        **attrs: Any,
    ) -> Node:
        if any(x.owner is not self for x in operands):
            self.refuse(f"{label} got a value of another graph")
        # The text tells -0.0 from 0.0, which equality does not.
        unique = kind in ("input", "constant", "copy")
        key = len(self.all) if unique else (kind, *operands, tuple(shape), dtype, repr(attrs))
        if key not in self._known:
            fields = kind, label, tuple(operands), tuple(shape), dtype, attrs
            self.all.append(Node(self, len(self.all), *fields, self.loc or users_line()))
            self._known[key] = self.all[-1]
        return self._known[key]

    def full(self, value: Any, shape: Sequence[int], dtype: DType) -> Node:
        with np.errstate(all="ignore"):
            exact = value if isinstance(value, Size) else np.array(value).astype(dtype.numpy).item()
        return self.add("full", "full", (), shape, dtype, value=exact)

    def constant(self, array: np.ndarray[Any, Any], dtype: DType) -> Node:
        """It keeps `array`, which is row-major. Equal arrays give one node."""
        key = array.shape, dtype, hashlib.sha256(array.tobytes()).digest()
        if key not in self._known:
            self._known[key] = self.add("constant", "constant", (), array.shape, dtype, array=array)
        return self._known[key]

    def refuse(self, message: str, hint: str | None = None) -> NoReturn:
        raise TileTypeError(message, self.loc or users_line(), hint=hint) from None


def users_line() -> Loc | None:
    """The innermost call that is neither tilec's nor NumPy's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        is_ours = str(frame.f_globals.get("__name__")).startswith(_PACKAGE)
        if not is_ours and not code.co_filename.startswith(_NUMPY):
            return whole_line(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    return None


def whole_line(filename: str, line: int, function: str) -> Loc:
    text = linecache.getline(filename, line)
    return Loc(filename, line, len(text) - len(text.lstrip()), function=function)


def needed_for(outputs: Sequence[Node]) -> list[Node]:
    """The nodes on which the outputs depend, operands first. An empty node needs nothing."""
    found, pending = set(outputs), list(outputs)
    while pending:
        node = pending.pop()
        fresh = {x for x in node.operands if node.size} - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda node: node.number)
