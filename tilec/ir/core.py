"""The shape of the IR: typed SSA values, one `Op` class, and blocks nested inside ops.

A block has arguments, ordered ops and results, with no terminator. It sees every value defined
before it in the blocks around it. What an op means is in its `OpDef`.

    with Builder(block):
        x = ops.load(array, i, shape=(128,), steps=(128,))
        ops.store(array, x * 2.0, i, steps=(128,))
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tilec.ir.dtypes import DType
from tilec.ir.errors import Loc, TileError
from tilec.ir.types import ArrayFacts, ArrayType, TileType, Type


class Effect(enum.Flag):
    """What an op does besides computing its results. Memory effects are on operand 0."""

    NONE = 0
    READ = enum.auto()
    WRITE = enum.auto()
    OTHER = enum.auto()  # Seen from outside in some other way, as a print is.


OPS: dict[str, OpDef] = {}


class OpDef:
    """The meaning of one kind of op. Calling it adds such an op to the block being built.

    `declaration` names the op, its operands and the attributes that it must be given, as in
    "store(array, tile, *index; steps)". Those in `defaults` may be left out.
    """

    def __init__(
        self,
        declaration: str,
        infer: Callable[[Op], Any],
        evaluate: Callable[..., Any] | None = None,
        effect: Effect = Effect.NONE,
        *,
        elementwise: bool = False,
        pinned: bool = False,
        defaults: dict[str, Any] | None = None,
        base: OpDef | None = None,
    ) -> None:
        self.name, _, inside = declaration.removesuffix(")").partition("(")
        operands, _, attributes = inside.replace(",", " ").partition(";")
        self.operands = [name for name in operands.split() if not name.startswith("*")]
        self.has_rest = "*" in operands  # Any number of operands may follow the named ones.
        self.defaults = defaults or {}
        self.attributes = {*attributes.split(), *self.defaults}
        self.infer = infer  # Checks an op; returns the type of its result, or a list of them.
        self.evaluate = evaluate  # (op, *operands), on NumPy values.
        self.effect, self.elementwise = effect, elementwise
        self.pinned = pinned  # It has no effect, yet must not leave its loop.
        self.base = base or self  # For an op of a later stage, the one of tile IR that it is like.
        assert self.name not in OPS, f"two ops are named {self.name}"
        OPS[self.name] = self

    def refined(self, name: str, *attributes: str) -> OpDef:
        """An op of the same meaning whose further attributes say how to compute it."""
        kind = copy.copy(self)
        kind.name, kind.attributes = name, {*self.attributes, *attributes}
        return kind

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Value, **attrs: Any) -> Value:
        """Add an op that has one result, and return that."""
        (result,) = self.emit(*operands, **attrs).results
        return result

    def emit(self, *operands: Value, blocks: Sequence[Block] = (), **attrs: Any) -> Op:
        builder = Builder.current()
        op = Op(self, list(operands), self.defaults | attrs, list(blocks), builder.loc)
        try:
            types = self.infer(op)
        except TileError as error:
            error.loc = error.loc or op.loc
            raise
        op.results = [Value(t, op) for t in (types if isinstance(types, list) else [types])]
        builder.block.ops.append(op)
        return op


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        if not isinstance(other, Value):
            other = OPS["constant"](value=other, type=self.type)
        return OPS[name](other, self) if reflected else OPS[name](self, other)

    return apply


class Value:
    """An SSA value, compared by identity. Operators take a value of the same type, or a number."""

    __slots__ = ("producer", "type")

    def __init__(self, type: Type, producer: Op | None = None) -> None:
        self.type, self.producer = type, producer

    def __repr__(self) -> str:
        return f"<{self.producer.kind if self.producer else 'argument'}: {self.type}>"

    @property
    def dtype(self) -> DType:
        assert isinstance(self.type, TileType | ArrayType)
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        assert isinstance(self.type, TileType)
        return self.type.shape

    @property
    def constant(self) -> Any:
        """The number that fills this tile, or None if it is not a constant."""
        op = self.producer
        return op.attrs["value"] if op and op.kind.name == "constant" else None

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __mod__ = _operator("floordiv"), _operator("mod")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("lt", True), _operator("le", True)

    def __neg__(self) -> Value:
        return OPS["neg"](self)

    def __invert__(self) -> Value:
        return OPS["not"](self)


@dataclass(eq=False, repr=False, slots=True)
class Op:
    kind: OpDef
    operands: list[Value]
    attrs: dict[str, Any]  # Hashable constants.
    blocks: list[Block]
    loc: Loc | None
    results: list[Value] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{self.kind} op at {self.loc}>"

    def __getitem__(self, operand: str) -> Value:
        """An operand, by the name that the op's declaration gives it."""
        return self.operands[self.kind.operands.index(operand)]

    @property
    def rest(self) -> list[Value]:
        """The operands after the named ones, such as the indices of an access."""
        return self.operands[len(self.kind.operands) :]

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def evaluate(self, *operands: Any, **extra: Any) -> Any:
        """Compute the op on NumPy values."""
        assert self.kind.evaluate is not None, f"{self.kind} has no meaning of its own"
        return self.kind.evaluate(self, *operands, **extra)


@dataclass(eq=False, repr=False, slots=True)
class Block:
    args: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every op in program order, each before the ops nested in it."""
        pending = self.ops[::-1]
        while pending:
            op = pending.pop()
            yield op
            for block in reversed(op.blocks):
                pending += reversed(block.ops)

    def with_inner(self) -> list[Block]:
        """This block, and every block within it."""
        return [self, *(block for op in self.walk() for block in op.blocks)]


@dataclass(frozen=True)
class Param:
    """Describes one argument of a kernel's body. Arrays and lists have facts."""

    name: str
    facts: ArrayFacts | None = None


@dataclass(eq=False, slots=True)
class Derived:
    """What later stages have made from a kernel. It is dropped with the kernel."""

    variants: dict[Any, Any] = field(default_factory=dict)  # By specs: see `runtime.variants`.
    forms: dict[Any, Any] = field(default_factory=dict)  # Of launches: see `runtime.cuda.warm`.
    repeat: Callable[..., bool] | None = None  # Launches again in one of those forms.
    adjoints: dict[Any, Any] = field(default_factory=dict)  # These three are `interop`'s.
    rival_stores: dict[Any, bool] = field(default_factory=dict)
    general_forms: dict[Any, Kernel] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a kernel starts afresh."""
        return Derived, ()


@dataclass(eq=False)
class Kernel:
    """The program of one block of the grid. `params` runs parallel to `body.args`."""

    name: str
    params: list[Param]
    body: Block
    debugged: Block | None = field(default=None, repr=False)  # The body with its breakpoints.
    hints: Any = field(default=None, init=False, repr=False)  # The front end's `Hints`.
    # By parameter, the most that a launch may assume of an array whose sizes are known to vary.
    most_facts: dict[str, ArrayFacts] = field(default_factory=dict, init=False, repr=False)
    usual_blocks: int = field(default=0, init=False, repr=False)  # If so, they stand for any grid.
    derived: Derived = field(default_factory=Derived, init=False, repr=False)


class Builder:
    """Within `with Builder(block)`, new ops go to the end of `block` and are located at `loc`."""

    _current: ContextVar[Builder | None] = ContextVar("builder", default=None)

    def __init__(self, block: Block, loc: Loc | None = None) -> None:
        outer = self._current.get()
        self.block = block
        self.loc: Loc | None = loc or (outer.loc if outer else None)

    @classmethod
    def current(cls) -> Builder:
        builder = cls._current.get()
        if builder is None:
            raise TileError("tile operations work only inside a kernel", hint="use tilec.launch")
        return builder

    def __enter__(self) -> Builder:
        self._token = self._current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._current.reset(self._token)


def build_block(types: Sequence[Type], body: Callable[..., Sequence[Value]]) -> Block:
    """Make a block by calling `body` with its arguments; `body` returns its results."""
    block = Block([Value(t) for t in types])
    with Builder(block):
        block.results = list(body(*block.args))
    return block
