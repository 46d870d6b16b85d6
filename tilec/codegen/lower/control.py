"""Branches and loops. With no data race, all threads agree on every scalar, and take one path."""

from collections.abc import Sequence
from functools import partial

from tilec.codegen.analysis.values import size_of
from tilec.codegen.lower import promises
from tilec.codegen.lower.arrays import field_types, from_fields
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.values import ArrayRef, Fragment, ListRef, register_type
from tilec.codegen.machine import ops as machine
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.codegen.thread.integers import within
from tilec.ir import ops
from tilec.ir.analysis.flow import is_loop, nested
from tilec.ir.core import Block, Op, Value
from tilec.ir.ops.control import BAD_STEP
from tilec.ir.types import TileType

# A loop with one of these does enough in each iteration, and unrolling it only adds code.
HEAVY = (*machine.PRODUCTS, machine.stage, machine.tma_load)


def _flatten(cx: Context, values: Sequence[Value]) -> list[Reg]:
    """The registers in which variables cross a branch or a back edge."""
    regs = []
    for value in values:
        if isinstance(held := cx.values[value], ArrayRef | ListRef):
            regs += held.fields
        else:
            x = cx.tile(value)
            regs += packing.to_carry([x.regs[key] for key in x.layout.registers(x.size)])
    return regs


def _unflatten(cx: Context, variables: Sequence[Value], regs: Sequence[Reg]) -> list[object]:
    found, rest = list[object](), iter(regs)
    for variable in variables:
        if isinstance(variable.type, TileType):
            layout, size = cx.layout_of(variable), size_of(variable)
            keys = layout.registers(size)
            elements = packing.from_carried(rest, register_type(variable.dtype), len(keys))
            found.append(Fragment(layout, size, dict(zip(keys, elements, strict=True))))
        else:
            fields = [next(rest) for _ in field_types(variable.type)]
            found.append(from_fields(cx.module, variable, fields))
    return found


def _run(cx: Context, block: Block) -> list[Reg]:
    cx.run(block)
    return _flatten(cx, block.results)


@lowers(ops.if_)
def _if(cx: Context, op: Op) -> list[object]:
    then, otherwise = (partial(_run, cx, block) for block in op.blocks)
    return _unflatten(cx, op.results, cx.f.branch(cx.scalar(op["condition"]), then, otherwise))


def _loop_options(op: Op) -> dict[str, bool]:
    inside = list(nested(op))[1:]
    # Products both in branches and beside them have too many addresses to keep in registers.
    beside = sum(x.kind in machine.PRODUCTS for x in op.blocks[-1].ops)
    is_crowded = 0 < beside < sum(x.kind in machine.PRODUCTS for x in inside)
    return {
        "hoist": not is_crowded and not any(map(is_loop, inside)),
        "unroll": not any(x.kind in HEAVY for x in inside),
    }


@lowers(ops.for_)
def _for(cx: Context, op: Op) -> list[object]:
    f, (body,), signed = cx.f, op.blocks, op["start"].dtype.is_signed
    start, stop, step = (cx.scalar(op[name]) for name in ("start", "stop", "step"))
    first = _flatten(cx, op.rest)
    promises.require_positive(step, BAD_STEP, signed=signed)

    def iteration(index: Reg, *regs: Reg) -> list[Reg]:
        if (signed or min(start.low, stop.low) >= 0) and start.low < stop.high:
            within(index, start.low, stop.high - 1)
        cx.bind(body.args, [index, *_unflatten(cx, op.results, regs)])
        following = _run(cx, body)
        if step.is_constant and step.value == 1:
            again = f.compare("ne", index + 1, stop)
        else:  # The next index may wrap, but the distance to the end cannot.
            again = f.compare("ult", step, stop - index)
        return [again, index + step, *following]

    def whole_loop() -> list[Reg]:
        return f.repeat([start, *first], iteration, **_loop_options(op))[1:]

    last = f.branch(f.compare("slt" if signed else "ult", start, stop), whole_loop, lambda: first)
    return _unflatten(cx, op.results, last)


@lowers(ops.while_)
def _while(cx: Context, op: Op) -> list[object]:
    f, (test, body) = cx.f, op.blocks

    def iteration(*regs: Reg) -> list[Reg]:
        variables = _unflatten(cx, op.results, regs)
        cx.bind(test.args, variables)
        cx.bind(body.args, variables)
        cx.run(test)
        again, unchanged = cx.scalar(test.results[0]), _flatten(cx, test.args)
        return [again, *f.branch(again, partial(_run, cx, body), lambda: unchanged)]

    last = f.repeat(_flatten(cx, op.rest), iteration, **_loop_options(op))
    return _unflatten(cx, op.results, last)
