"""`breakpoint()` in a kernel, which only the interpreter honours.

It becomes an op that takes every run-time variable in sight, and `set_apart` leaves that op in a
body of the interpreter's own. So no pass, gradient or stored file ever meets one.

The op stops in real Python frames: one for each inlined call, with its file, line and variables.
Any debugger can then list the source, print a variable and walk up the stack.
"""

import ast
import builtins
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from tilec.frontend.evaluator import values
from tilec.frontend.evaluator.calls import intrinsic
from tilec.frontend.evaluator.frame import Frame, Unusable
from tilec.frontend.language.arrays import Handle
from tilec.frontend.language.tile import Tile
from tilec.ir.core import Builder, Kernel, Op, OpDef, Value
from tilec.ir.errors import Loc
from tilec.ir.rewrite import Rewriter

Shown = Callable[[Sequence[Any]], Any]  # Makes a Python value from the op's operands.
_CALLEE = "the next call"

stop = OpDef("breakpoint(*variables; enter)", lambda op: [], lambda op, *xs: op.attrs["enter"](xs))


@intrinsic(builtins.breakpoint)
def _breakpoint(frame: Frame, /, *args: Any, **kwargs: Any) -> None:
    operands: list[Value] = []
    hook_arguments, frames = _shown((args, kwargs), operands), list(_stack(frame))
    places = [Builder.current().loc, *(inner.call_site for inner in frames)]
    calls = [
        (own.host.__globals__, loc, _shown(_variables(own), operands))
        for own, loc in zip(frames, places, strict=False)
        if loc
    ]

    def enter(given: Sequence[Any]) -> None:
        args, kwargs = hook_arguments(given)
        call = partial(builtins.breakpoint, *args, **kwargs)  # A partial adds no frame.
        for scope, loc, variables in calls:
            call = _from_frame(call, scope, loc, variables(given))
        call()

    frame.job.has_breakpoints = True
    stop.emit(*operands, enter=enter)


def _stack(frame: Frame | None) -> Iterator[Frame]:
    """From the innermost call to the kernel."""
    while frame and frame.depth >= 0:
        yield frame
        frame = frame.caller


def _variables(frame: Frame) -> dict[str, Any]:
    """Its own, and those of the functions around it. Looking does not count as reading them."""
    # A context manager may have ended in a block whose values are out of sight by now.
    outer = _variables(frame.parent) if frame.parent and not frame.parent.resume else {}
    own = {name: binding.value for name, binding in frame.path.variables.items()}
    found = {name: x for name, x in outer.items() if name not in frame.locals} | own
    return {name: x for name, x in found.items() if not isinstance(x, Unusable)}


def _shown(value: Any, operands: list[Value]) -> Shown:
    if isinstance(value, Tile | Handle):
        operands.append(value.ir)
        place = len(operands) - 1
        # A tile is copied, as other values may share its memory.
        return lambda given: np.array(given[place]) if isinstance(value, Tile) else given[place]
    if isinstance(value, tuple):
        items = [_shown(item, operands) for item in value]
        return lambda given: tuple(item(given) for item in items)
    if isinstance(value, dict):
        entries = {name: _shown(item, operands) for name, item in value.items()}
        return lambda given: {name: entry(given) for name, entry in entries.items()}
    if values.is_record(value):
        members = _shown({f.name: getattr(value, f.name, None) for f in fields(value)}, operands)
        return lambda given: values.assemble(type(value), members(given))
    return lambda given: value


def _from_frame(
    callee: Callable[[], Any], scope: dict[str, Any], loc: Loc, variables: dict[str, Any]
) -> partial[Any]:
    """A function that calls `callee` from `loc`, with these as its only local variables."""
    # Before Python 3.13, pdb stops when a line next begins. The loop makes that this same line.
    text = f"def call({', '.join(variables)}):\n for () in [()]: {_CALLEE!r}.__call__()"
    tree = ast.parse(text)
    for node in ast.walk(tree):
        vars(node).update(lineno=loc.line, end_lineno=loc.line, col_offset=0, end_col_offset=0)
    code = compile(tree, loc.filename, "exec").co_consts[0]
    constants = tuple(callee if x == _CALLEE else x for x in code.co_consts)
    code = code.replace(co_consts=constants, co_name=loc.function, co_qualname=loc.function)
    return partial(FunctionType(code, scope), *variables.values())


class _Remover(Rewriter):
    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        return () if op.kind is stop else self.clone(op, operands).results


def set_apart(kernel: Kernel) -> Kernel:
    """The kernel without its breakpoints, which stay in its `debugged` body."""
    plain = _Remover().run(kernel)
    plain.debugged = kernel.body
    return plain


def places(kernel: Kernel) -> list[Loc]:
    """Where the breakpoints that were set apart stand, with each line once."""
    found = (op.loc for op in kernel.debugged.walk() if op.kind is stop) if kernel.debugged else ()
    return list({str(loc): loc for loc in found if loc}.values())
