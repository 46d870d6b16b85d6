"""The rules for expressions."""

import ast
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilec.frontend.evaluator import operators, static, syntax, values
from tilec.frontend.evaluator.attributes import attribute
from tilec.frontend.evaluator.branches import choose
from tilec.frontend.evaluator.calls import call
from tilec.frontend.evaluator.frame import Frame, Path, rule, usable
from tilec.frontend.evaluator.operators import truth
from tilec.frontend.evaluator.tasks import Task
from tilec.frontend.language import checks
from tilec.frontend.language.static import UNEVALUATED, static_iter
from tilec.frontend.language.tile import describe, number_of
from tilec.frontend.limits import STEPS_PER_ITEM, spend
from tilec.frontend.source import Definition
from tilec.ir import dtypes
from tilec.ir.errors import TileError, TileSyntaxError, TileTypeError


@rule(ast.Constant)
def _constant(frame: Frame, node: ast.Constant) -> Any:
    if type(node.value) is int and node.value < 2**64:
        return node.value
    frame.locate(node)
    value = values.admit(node.value)
    return checks.operand(value) if isinstance(value, int) else value


@rule(ast.Name)
def _name(frame: Frame, node: ast.Name) -> Any:
    try:
        return frame.lookup(node.id)
    except TileError:
        frame.locate(node)  # Names are common and emit nothing, so only a failure pays for this.
        raise


@rule(ast.Attribute)
def _attribute(frame: Frame, node: ast.Attribute) -> Task:
    owner = yield frame.evaluate(node.value)
    frame.locate(node)
    return (yield attribute(frame, owner, node.attr))


def _items(frame: Frame, nodes: Sequence[ast.expr]) -> Task:
    items: list[Any] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            items += checks.instance((yield frame.evaluate(node.value)), tuple, "what follows *")
        else:
            items.append((yield frame.evaluate(node)))
    spend(len(items) * STEPS_PER_ITEM)
    return tuple(items)


@rule(ast.Tuple)
def _tuple(frame: Frame, node: ast.Tuple) -> Task:
    return values.bounded((yield _items(frame, node.elts)))


@rule(ast.Slice)
def _slice(frame: Frame, node: ast.Slice) -> Task:
    bounds = []
    for bound in (node.lower, node.upper, node.step):
        bounds.append((yield frame.evaluate(bound)) if bound else None)
    return slice(*bounds)


@rule(ast.Subscript)
def _subscript(frame: Frame, node: ast.Subscript) -> Task:
    container, key = (yield frame.evaluate(node.value)), (yield frame.evaluate(node.slice))
    frame.locate(node)
    return (yield operators.subscript(frame, container, key))


@rule(ast.BinOp)
def _binary(frame: Frame, node: ast.BinOp) -> Task:
    x, y = (yield frame.evaluate(node.left)), (yield frame.evaluate(node.right))
    frame.locate(node)
    return (yield operators.binary(frame, type(node.op), x, y))


@rule(ast.UnaryOp)
def _unary(frame: Frame, node: ast.UnaryOp) -> Task:
    x = yield (tested if isinstance(node.op, ast.Not) else Frame.evaluate)(frame, node.operand)
    frame.locate(node)
    return (yield operators.unary(frame, type(node.op), x))


def tested(frame: Frame, node: ast.expr) -> Any:
    """The value of an expression of which only the truth matters."""
    if not isinstance(node, ast.BoolOp):
        return frame.evaluate(node)
    return _short_circuit(frame, node, partial(condition, frame))


def condition(frame: Frame, node: ast.expr) -> Task:
    return (yield truth(frame, (yield tested(frame, node)), node))


def _short_circuit(frame: Frame, node: ast.BoolOp, test: Callable[[ast.expr], Any]) -> Task:
    """Test each operand only while none before it has decided the result."""
    result = isinstance(node.op, ast.And)
    for operand in node.values:
        if isinstance(node.op, ast.And):
            result = yield choose(frame, result, partial(test, operand), lambda: False)
        else:
            result = yield choose(frame, result, lambda: True, partial(test, operand))
    return result


@rule(ast.BoolOp)
def _and_or(frame: Frame, node: ast.BoolOp) -> Task:
    """As in cuTile this is a bool, so warn where Python would give something else."""

    def test(operand: ast.expr) -> Task:
        value = yield frame.evaluate(operand)
        holds = yield truth(frame, value, operand)
        may_be_result = operand is node.values[-1] or (
            isinstance(node.op, ast.Or) and holds is not False
        )
        is_bool = number_of(value) in (0, 1) or getattr(value, "dtype", None) is dtypes.bool_
        if may_be_result and not is_bool:
            warnings.warn_explicit(
                f"in a kernel, `and` and `or` give a bool, and never {describe(value)} itself; "
                "write `a if a else b` for an operand, or bool(a) to confirm",
                SyntaxWarning,
                frame.host.__code__.co_filename,
                operand.lineno,
                registry=frame.job.warned,
            )
        return holds

    return _short_circuit(frame, node, test)


@rule(ast.Compare)
def _compare(frame: Frame, node: ast.Compare) -> Task:
    def compare_from(i: int, left: Any) -> Task:
        right = yield frame.evaluate(node.comparators[i])
        frame.locate(node)
        result = yield operators.binary(frame, type(node.ops[i]), left, right)
        if len(node.ops) > 1:
            result = yield truth(frame, result)
        if i + 1 == len(node.ops):
            return result
        rest = partial(compare_from, i + 1, right)
        return (yield choose(frame, result, rest, lambda: False))

    return (yield compare_from(0, (yield frame.evaluate(node.left))))


@rule(ast.IfExp)
def _conditional(frame: Frame, node: ast.IfExp) -> Task:
    test = yield condition(frame, node.test)
    then, otherwise = (partial(frame.evaluate, side) for side in (node.body, node.orelse))
    frame.locate(node)
    return usable((yield choose(frame, test, then, otherwise)))


@rule(ast.Call)
def _call(frame: Frame, node: ast.Call) -> Task:
    named = frame.resolve(node.func)
    if any(named is form for form in UNEVALUATED):
        return static.call_form(frame, node, named)
    collects = named is tuple or named is any or named is all
    if collects and not node.keywords and list(map(type, node.args)) == [ast.GeneratorExp]:
        return (yield call(frame, named, [(yield _comprehension(frame, node.args[0]))]))
    callee, args = (yield frame.evaluate(node.func)), (yield _items(frame, node.args))
    kwargs: dict[str, Any] = {}
    for keyword in node.keywords:
        value = yield frame.evaluate(keyword.value)
        more = (
            {keyword.arg: value} if keyword.arg else checks.instance(value, dict, "what follows **")
        )
        if repeated := kwargs.keys() & more.keys():
            raise TileTypeError(f"the argument {min(repeated)} is given twice", frame.loc(keyword))
        kwargs |= more
    frame.locate(node)
    return (yield call(frame, callee, args, kwargs))


@rule(ast.GeneratorExp)
def _generator(frame: Frame, node: ast.AST) -> None:
    raise TileSyntaxError(
        "a comprehension must have the form tuple(... for x in tilec.static_iter(...))",
        frame.loc(node),
    )


def _comprehension(outer: Frame, node: Any) -> Task:
    names = frozenset(syntax.assigned_names(clause.target for clause in node.generators))
    frame, items = replace(outer, parent=outer, locals=names, path=Path({}), loop=None), []

    def expand(depth: int) -> Task:
        if depth == len(node.generators):
            items.append((yield frame.evaluate(node.elt)))
            return
        clause = node.generators[depth]
        scope = frame if depth else outer
        if not static.is_form(scope, clause.iter, static_iter):
            _generator(frame, clause.iter)
        for item in static.items(scope, clause.iter):
            yield operators.assign(frame, clause.target, item)
            for test in clause.ifs:
                if not checks.flag((yield condition(frame, test)), "a comprehension's condition"):
                    break
            else:
                yield expand(depth + 1)

    yield expand(0)
    return frame.detach(values.bounded(tuple(items)))


@rule(ast.Lambda)
def closure(frame: Frame, node: Definition) -> Task:
    defaults = {}
    for name, expression in syntax.default_expressions(node).items():
        defaults[name] = yield frame.evaluate(expression)
    return values.Closure(node, frame.host, frame, defaults, {})
