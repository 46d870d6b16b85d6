"""Checks the invariants that every pass must keep. A failure is a fault in whoever wrote the IR.

The type rules trust their caller to pass attributes and types of the right kind. IR from a file has
no such caller, so everything that a later stage takes for granted is checked here.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilec.ir import dtypes, numerics, ops
from tilec.ir.core import Block, Kernel, Op, Param, Value
from tilec.ir.errors import TileError, TileInternalError
from tilec.ir.types import ArrayFacts, ArrayType, ListType, TileType

# Above what the front end accepts, and within what NumPy and the later stages can take.
MAX_RANK = 48
MAX_TILE_SIZE = 1 << 28

Test = Callable[[Any], bool]


def _one_of(*options: object) -> Test:
    return lambda value: any(type(value) is type(x) and value == x for x in options)


def _each(test: Test) -> Test:
    return lambda value: type(value) is tuple and all(map(test, value))


def _integer(least: int, most: int = 2**63 - 1) -> Test:
    return lambda value: type(value) is int and least <= value <= most


def _optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _instance(kind: Any) -> Test:
    return lambda value: isinstance(value, kind)


_FLAG = _instance(bool)
_FACTS: dict[str, Test] = {
    **dict.fromkeys(["extents", "strides"], _each(_optional(_integer(0)))),
    **dict.fromkeys(["extent_divisors", "stride_divisors"], _each(_integer(1))),
    **dict.fromkeys(["self_overlap", "small", "nonempty"], _FLAG),
    "alignment": _integer(1),
    "alias_groups": _each(_integer(0)),
}
_ATTRIBUTES: dict[str, Test] = {
    **dict.fromkeys(["ftz", "propagate_nan", "check_bounds", "allow_tma", "reverse"], _FLAG),
    **dict.fromkeys(["texts", "formats"], _each(_instance(str))),
    "fast": _FLAG,
    "rounding": _one_of(None, "rn", "rz", "rm", "rp", "ra", "approx", "full"),
    "order": _one_of("weak", "relaxed", "acquire", "release", "acq_rel"),
    "scope": _one_of("none", "block", "cluster", "device", "sys"),
    "combine": _one_of("add", "min", "max", "and", "or", "xor", "xchg"),
    "action": _one_of("wait", "launch_dependents"),
    "message": _optional(_instance(str)),
    "eviction": _one_of(None, "evict_first", "evict_last"),
    "latency": _optional(_integer(1, 10)),
    "axis": _integer(0),
    "axes": _each(_integer(0)),
    "shape": _each(_integer(0)),
    "padding": _instance(int | float),
    "dtype": _instance(dtypes.DType),
    "dtypes": _each(_instance(dtypes.DType)),
    **dict.fromkeys(["pack", "element"], _integer(0)),
    "divisor": _integer(1, 2**64),
    "steps": _each(_integer(1)),
}
_WITH_BLOCKS = (ops.if_, ops.for_, ops.while_, ops.reduce, ops.scan)


def verify(kernel: Kernel) -> None:
    """Raise `TileInternalError`, with the line, unless `kernel` is well formed tile IR."""
    check(len(kernel.params) == len(kernel.body.args), None, "parameters and arguments differ")
    check(not kernel.body.results, None, "a kernel has no results")
    Verifier().block(kernel.body, None)
    for op in (inner for outer in kernel.body.ops for x in outer.blocks for inner in x.walk()):
        check(op.kind is not ops.scratch, op, "it is not at the top level")
    for op in kernel.body.walk():
        check(op.attrs.get("extents") is None, op, "only code generation may trim it")
    for param, arg in zip(kernel.params, kernel.body.args, strict=True):
        check(isinstance(param, Param) and isinstance(param.name, str), None, "a bad parameter")
        found = arg.type.element if isinstance(arg.type, ListType) else arg.type
        if isinstance(found, ArrayType):
            fits = _facts_fit(param.facts, found.ndim)
            check(fits, None, f"the facts of {param.name} do not fit its rank")
        else:
            check(not found.shape and not param.facts, None, f"{param.name} must be a scalar")


def _facts_fit(facts: object, rank: int) -> bool:
    if not isinstance(facts, ArrayFacts):
        return facts is None
    by_axis = facts.extents, facts.extent_divisors, facts.strides, facts.stride_divisors
    valid = all(test(getattr(facts, name)) for name, test in _FACTS.items())
    return valid and all(len(entries) == rank for entries in by_axis)


def _is_type(found: object) -> bool:
    if isinstance(found, ListType):
        return isinstance(found.element, ArrayType) and _is_type(found.element)
    if not isinstance(found, TileType | ArrayType) or not isinstance(found.dtype, dtypes.DType):
        return False
    if isinstance(found, ArrayType):
        return _integer(0, 64)(found.ndim) and found.index_dtype in (dtypes.int32, dtypes.int64)
    return _each(_integer(1))(found.shape) and len(found.shape) <= MAX_RANK


def check(condition: object, op: Op | None, problem: str) -> None:
    if not condition:
        where = f" at a {op.kind} op" if op else ""
        raise TileInternalError(f"invalid IR{where}: {problem}", op.loc if op else None)


class Verifier:
    """Checks that each value is defined once and before its uses, and each op by `op`."""

    def __init__(self) -> None:
        self.visible: set[Value] = set()
        self.defined: set[Value] = set()

    def block(self, block: Block, owner: Op | None) -> None:
        for arg in block.args:
            self.define(arg, None, owner)
        for op in block.ops:
            check(self.visible.issuperset(op.operands), op, "an operand is not defined before it")
            for inner in op.blocks:
                self.block(inner, op)
            for result in op.results:
                self.define(result, op, op)
            self.op(op)
        check(self.visible.issuperset(block.results), owner, "a block's result is not defined")
        self.visible.difference_update(block.args, *(op.results for op in block.ops))

    def op(self, op: Op) -> None:
        _check_declaration(op)
        _check_types(op)
        if op.kind.base in (ops.reduce, ops.scan):
            _check_combiner(op.blocks[0])
        if op.kind.base in ops.ALL:
            _check_attributes(op)
            _check_meaning(op)

    def define(self, value: Value, producer: Op | None, op: Op | None) -> None:
        check(value not in self.defined, op, "a value is defined twice")
        check(value.producer is producer, op, "a value names the wrong producer")
        check(_is_type(value.type), op, "a value has no legal type")
        if isinstance(value.type, TileType):
            check(value.type.padded.size <= MAX_TILE_SIZE, op, "a tile is too large")
        self.defined.add(value)
        self.visible.add(value)


def _check_types(op: Op) -> None:
    try:
        inferred = op.kind.infer(op)
    except TileError as error:
        raise TileInternalError(f"invalid IR: {error.message}", op.loc) from None
    expected = inferred if isinstance(inferred, list) else [inferred]
    if expected != [x.type for x in op.results]:
        check(False, op, f"its results should be ({', '.join(map(str, expected))})")


def _check_declaration(op: Op) -> None:
    kind = op.kind
    if kind.attributes != op.attrs.keys():
        check(False, op, f"its attributes should be ({', '.join(sorted(kind.attributes))})")
    check(len(op.operands) >= len(kind.operands), op, "an operand is missing")
    check(kind.has_rest or not op.rest, op, "stray operands")


def _check_attributes(op: Op) -> None:
    for name, value in op.attrs.items():
        if name in _ATTRIBUTES and not _ATTRIBUTES[name](value):
            check(False, op, f"{name} cannot be {value!r:.60}")
    check(not op.blocks or op.kind.base in _WITH_BLOCKS, op, "it takes no blocks")


def _check_meaning(op: Op) -> None:
    """What ties an op's attributes to its types."""
    kind, attrs = op.kind.base, op.attrs
    first: Any = op.operands[0].type if op.operands else None
    if "axis" in attrs:
        rank = len(first.shape) if isinstance(first, TileType) else first.ndim if first else 3
        check(attrs["axis"] < rank, op, f"there is no axis {attrs['axis']}")
    if kind is ops.constant or kind is ops.load:
        check(isinstance(op.result.type, TileType), op, "it gives a tile")
        number = attrs["value" if kind is ops.constant else "padding"]
        check(_holds(op.result.dtype, number), op, f"{op.result.dtype} cannot hold its number")
    if kind is ops.if_:
        check(not any(block.args for block in op.blocks), op, "a branch takes no arguments")
    if kind is ops.list_length:
        check(isinstance(first, ListType), op, "it needs a list")
    if kind is ops.assert_ or kind is ops.print_:
        check(all(isinstance(x.type, TileType) for x in op.operands), op, "it needs tiles")
    if kind is ops.atomic and op.result.dtype.is_float:
        check(attrs["combine"] not in ("and", "or", "xor"), op, "it needs integers")
    if attrs.get("rounding") in ("approx", "full"):
        check(kind in (ops.div, ops.sqrt, ops.exp, ops.tanh), op, "it has no approximate form")


def _holds(dtype: dtypes.DType, number: float) -> bool:
    if dtype.is_float:
        special = isinstance(number, float) and not math.isfinite(number)
        return special or not number or float(numerics.convert(float(number), dtype)) == number
    limits = np.iinfo(dtype.numpy) if dtype.is_integer else None
    return (limits.min <= number <= limits.max if limits else 0 <= number <= 1) and not number % 1


def _check_combiner(combiner: Block) -> None:
    for op in combiner.ops:
        check(not op.kind.effect and not op.blocks, op, "a combiner must be pure, with no branch")
        scalars = not any(getattr(x.type, "shape", ()) for x in op.results)
        check(scalars, op, "a combiner works on scalars")
