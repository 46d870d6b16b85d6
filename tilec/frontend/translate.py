"""The entry point: a kernel and a spec for each argument give a tile IR kernel."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from tilec.frontend import files
from tilec.frontend.evaluator import breakpoints, calls, values
from tilec.frontend.evaluator.branches import run_statements
from tilec.frontend.evaluator.frame import Frame, Job, Path
from tilec.frontend.evaluator.tasks import Task, run
from tilec.frontend.kernel import kernel as KernelFunction
from tilec.frontend.language.arrays import Array, ArrayList
from tilec.frontend.language.tile import Tile
from tilec.frontend.limits import STEPS, holding
from tilec.frontend.signature import (
    ArraySpec,
    ConstantSpec,
    DataclassSpec,
    Leaf,
    ScalarSpec,
    Spec,
    TupleSpec,
    leaves,
)
from tilec.frontend.stack import stack_room
from tilec.ir.core import Block, Builder, Kernel, Param, Value
from tilec.ir.errors import Loc, TileError
from tilec.ir.types import ListType, TileType


def build_ir(kernel: KernelFunction, specs: Sequence[Spec]) -> Kernel:
    """Translate a kernel, given a spec for each of its parameters.

    The IR's parameters are the arguments' leaves that are not constant, as `signature.leaves`
    names and orders them.
    """
    names, function = [p.name for p in kernel.parameters], kernel._pyfunc
    if len(specs) != len(names):
        raise TypeError(
            f"kernel {function.__name__} takes {len(names)} arguments, not {len(specs)}"
        )
    flat = [leaf for name, spec in zip(names, specs, strict=True) for leaf in leaves(name, spec)]
    parts = [_parameter(name, spec) for name, spec in flat]
    body = Block([leaf.ir for _, leaf in parts])
    code = function.__code__
    job, loc = Job(), Loc(code.co_filename, code.co_firstlineno, function=code.co_name)
    kernel.watch.revision()  # A change before this translation must not pass for its own.
    with Builder(body, loc), holding(STEPS, [0.0]), stack_room():
        run(_evaluate(kernel, specs, (leaf for _, leaf in parts), job))
    try:
        kernel.watch.add(job.readings, job.reach.readings())
    except TileError as error:
        error.loc = loc
        raise
    if job.reach.may_read_files and files.start_listening():
        return build_ir(kernel, specs)
    ir = Kernel(function.__name__, [param for param, _ in parts], body)
    with stack_room():
        return breakpoints.set_apart(ir) if job.has_breakpoints else ir


def inline(function: Any, *args: Any) -> Any:
    """Call a function of the tile language from Python that is itself writing IR."""
    host = Frame("", function, None, frozenset(), Path({}), Job())
    with stack_room():
        return run(calls.call(host, function, args))


def _parameter(name: str, spec: Leaf) -> tuple[Param, Any]:
    if isinstance(spec, ScalarSpec):
        return Param(name), Tile(Value(TileType(spec.dtype)))
    array = spec if isinstance(spec, ArraySpec) else spec.element
    shape, strides = (
        tuple(n if axis in static else None for axis, n in enumerate(known))
        for known, static in [
            (array.facts.extents, array.static_shape_dims),
            (array.facts.strides, array.static_stride_dims),
        ]
    )
    if array is spec:
        return Param(name, array.facts), Array(Value(array.type), shape, strides)
    return Param(name, array.facts), ArrayList(Value(ListType(array.type)), shape, strides)


def _argument(spec: Spec, inputs: Iterator[Any]) -> Any:
    if isinstance(spec, ConstantSpec):
        return values.admit(spec.value)
    if isinstance(spec, TupleSpec):
        return tuple(_argument(item, inputs) for item in spec.items)
    if isinstance(spec, DataclassSpec):
        pairs = zip(fields(spec.cls), spec.items, strict=True)
        return values.assemble(spec.cls, {f.name: _argument(item, inputs) for f, item in pairs})
    return next(inputs)


def _evaluate(
    kernel: KernelFunction, specs: Sequence[Spec], inputs: Iterator[Any], job: Job
) -> Task:
    function = kernel._pyfunc
    given = {p.name: _argument(s, inputs) for p, s in zip(kernel.parameters, specs, strict=True)}
    args = [given.pop(p.name) for p in kernel.parameters if not p.is_keyword_only]
    host = Frame("", function, None, frozenset(), Path({}), job, depth=-1)
    frame, node = calls.enter(host, function, args, given)
    frame.call_site = None
    calls.check_syntax(frame, node)
    if isinstance(node, ast.Lambda):
        return (yield frame.evaluate(ast.copy_location(ast.Return(node.body), node.body)))
    return (yield run_statements(frame, node.body))
