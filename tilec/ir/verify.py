"""Checks the invariants that every pass must keep. A failure is a fault in whoever wrote the IR."""

from collections.abc import Callable
from typing import Any

from tilec.ir import ops
from tilec.ir.core import Block, Kernel, Op, Value
from tilec.ir.errors import TileError, TileInternalError
from tilec.ir.types import ArrayType, ListType, TileType


def _one_of(*options: object) -> Callable[[Any], bool]:
    return lambda value: value in options


def _each(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, tuple) and all(map(test, value))


def _positive(value: Any) -> bool:
    return type(value) is int and value > 0


# The attributes that no type rule examines. Later stages add ops, for which these do not hold.
_OWN_OPS = {getattr(ops, name) for name in ops.__all__}
_ATTRIBUTES: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(
        ["ftz", "propagate_nan", "check_bounds", "allow_tma", "reverse"], _one_of(False, True)
    ),
    **dict.fromkeys(["texts", "formats"], _each(lambda value: isinstance(value, str))),
    "rounding": _one_of(None, "rn", "rz", "rm", "rp", "ra", "approx", "full"),
    "order": _one_of("weak", "relaxed", "acquire", "release", "acq_rel"),
    "scope": _one_of("none", "block", "cluster", "device", "sys"),
    "combine": _one_of("add", "min", "max", "and", "or", "xor", "xchg"),
    "action": _one_of("wait", "launch_dependents"),
    "latency": _one_of(None, *range(1, 11)),
    "axis": lambda value: type(value) is int and value >= 0,
    "padding": lambda value: isinstance(value, int | float),
    "divisor": _positive,
    "steps": _each(_positive),
}


def verify(kernel: Kernel) -> None:
    """Raise `TileInternalError`, with the line, unless `kernel` is well formed."""
    _check(len(kernel.params) == len(kernel.body.args), None, "parameters and arguments differ")
    _check(not kernel.body.results, None, "a kernel has no results")
    for param, arg in zip(kernel.params, kernel.body.args, strict=True):
        found = arg.type.element if isinstance(arg.type, ListType) else arg.type
        if isinstance(found, ArrayType) and (facts := param.facts):
            by_axis = facts.extents, facts.extent_divisors, facts.strides, facts.stride_divisors
            fits = all(len(entries) == found.ndim for entries in by_axis)
            _check(fits, None, f"the facts of {param.name} do not fit its rank")
    _Verifier().block(kernel.body, None)


def _check(condition: object, op: Op | None, problem: str) -> None:
    if not condition:
        where = f" at a {op.kind} op" if op else ""
        raise TileInternalError(f"invalid IR{where}: {problem}", op.loc if op else None)


class _Verifier:
    def __init__(self) -> None:
        self.visible: set[Value] = set()
        self.defined: set[Value] = set()

    def block(self, block: Block, owner: Op | None) -> None:
        for arg in block.args:
            self.define(arg, None, owner)
        for op in block.ops:
            _check(self.visible.issuperset(op.operands), op, "an operand is not defined before it")
            _check(op.kind is not ops.scratch or owner is None, op, "it is not at the top level")
            for inner in op.blocks:
                self.block(inner, op)
            _check_types(op)
            if op.kind is ops.reduce or op.kind is ops.scan:
                _check_combiner(op.blocks[0])
            for result in op.results:
                self.define(result, op, op)
        _check(self.visible.issuperset(block.results), owner, "a block's result is not defined")
        self.visible.difference_update(block.args, *(op.results for op in block.ops))

    def define(self, value: Value, producer: Op | None, op: Op | None) -> None:
        _check(value not in self.defined, op, "a value is defined twice")
        _check(value.producer is producer, op, "a value names the wrong producer")
        if isinstance(value.type, TileType):
            shape = value.type.shape
            legal = all(type(n) is int and n > 0 and n & (n - 1) == 0 for n in shape)
            _check(legal and type(shape) is tuple, op, "an extent is not a power of two")
        self.defined.add(value)
        self.visible.add(value)


def _check_types(op: Op) -> None:
    if op.kind in _OWN_OPS:
        for name, value in op.attrs.items():
            if name in _ATTRIBUTES and not _ATTRIBUTES[name](value):
                _check(False, op, f"{name} cannot be {value!r}")
    try:
        inferred = op.kind.infer(op)
    except TileError as error:
        raise TileInternalError(f"invalid IR: {error.message}", op.loc) from None
    expected = inferred if isinstance(inferred, list) else [inferred]
    if expected != [x.type for x in op.results]:
        _check(False, op, f"its results should be ({', '.join(map(str, expected))})")


def _check_combiner(combiner: Block) -> None:
    for op in combiner.ops:
        _check(not op.kind.effect and not op.blocks, op, "a combiner must be pure, with no branch")
        scalars = not any(getattr(x.type, "shape", ()) for x in op.results)
        _check(scalars, op, "a combiner works on scalars")
