"""Calls. A built-in is run; a function of the user's is inlined by evaluating its body."""

import ast
import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from types import FunctionType
from typing import Any

from tilec.frontend import advice, language, source
from tilec.frontend.evaluator import syntax, values
from tilec.frontend.evaluator.branches import run_statements
from tilec.frontend.evaluator.frame import RESULT, Binding, F, Frame, Job, Path, usable
from tilec.frontend.evaluator.tasks import Task, run
from tilec.frontend.evaluator.values import Closure, Manager, Method, admit
from tilec.frontend.kernel import TILE_FUNCTIONS, kernel
from tilec.frontend.language import checks, creation, reductions
from tilec.frontend.language.memory import Slice
from tilec.frontend.language.tile import Tile, describe, number_of
from tilec.frontend.limits import MAX_CALL_DEPTH, spend
from tilec.frontend.watch import MISSING, package_of
from tilec.ir import dtypes
from tilec.ir.core import Builder
from tilec.ir.dtypes import DType
from tilec.ir.errors import (
    TileError,
    TileRecursionError,
    TileSyntaxError,
    TileTypeError,
    TileValueError,
)

Arguments = Sequence[Any]
Keywords = dict[str, Any]

_MANAGER_CODE = contextlib.contextmanager(iter).__code__
_TRACED_CALLS = 40  # A location names this many calls and the innermost, so that it stays small.
_INTRINSICS: dict[int, Callable[..., Any]] = {}


class UnsupportedCallError(TileError):
    """A call of something that cannot run in a kernel."""


def intrinsic(target: Any) -> Callable[[F], F]:
    """Give a Python function, such as `len`, a meaning. The rule takes the frame first."""

    def register(function: F) -> F:
        _INTRINSICS[id(target)] = function
        return function

    return register


def call(frame: Frame, callee: Any, args: Arguments, kwargs: Keywords | None = None) -> Any:
    """The result of a call, or a task that gives it."""
    kwargs = kwargs or {}
    if id(callee) in _INTRINSICS:
        return _run(frame, callee, partial(_INTRINSICS[id(callee)], frame), args, kwargs)
    if isinstance(callee, Method):
        if values.is_record(callee.owner):
            _watch_method(frame.job, type(callee.owner), callee.function)
        return call(frame, callee.function, [callee.owner, *args], kwargs)
    if isinstance(callee, DType):
        return _run(frame, callee, partial(_typed, callee), args, kwargs)
    if isinstance(callee, type) and issubclass(callee, Enum):
        return _run(frame, callee, partial(_member, callee), args, kwargs)
    if _is_builtin(callee):
        return _run(frame, callee, callee, args, kwargs)
    if isinstance(callee, FunctionType) and callee in TILE_FUNCTIONS:
        if TILE_FUNCTIONS[callee] is None:
            raise UnsupportedCallError(f"{describe(callee)} is marked with tile=False")
        return call(frame, TILE_FUNCTIONS[callee], args, kwargs)
    if isinstance(callee, FunctionType) and callee.__code__ is _MANAGER_CODE:
        return Manager(vars(callee)["__wrapped__"], tuple(args), kwargs)
    if isinstance(callee, Closure) or (
        isinstance(callee, FunctionType) and not _is_for_host(callee)
    ):
        return _inline(frame, callee, args, kwargs)
    if isinstance(callee, type) and dataclasses.is_dataclass(callee):
        return construct(frame, callee, args, kwargs)
    if method := special_method(callee, "__call__"):
        return call(frame, method, args, kwargs)
    raise _not_callable(callee)


def _watch_method(job: Job, cls: type, function: Any) -> None:
    """An operator finds its method without reading an attribute."""
    for base in cls.__mro__[:-1]:
        for name in [name for name, member in vars(base).items() if member is function]:
            job.watch_member(cls, name)


def _not_callable(callee: Any) -> TileError:
    message = f"{describe(callee)} cannot be called in a kernel"
    hints = {kernel: "remove its decorator to make it a helper", partial: "use a lambda"}
    hint = hints.get(type(callee)) or advice.instead_of(getattr(callee, "__name__", ""))
    if isinstance(callee, type) or inspect.isroutine(callee):
        hint = hint or "use a tilec built-in, or tilec.static_eval for constants"
        return UnsupportedCallError(message, hint=hint)
    return TileTypeError(message, hint=hint)


def _is_for_host(function: FunctionType) -> bool:
    """Inlining these would fail too, but on a line of the library."""
    return package_of(function.__globals__.get("__name__")) in ("numpy", "torch")


def _is_builtin(callee: Any) -> bool:
    home = callee.__globals__.get("__package__") if isinstance(callee, FunctionType) else None
    return home == language.__name__ or callee is Slice


def _bind(callee: Any, signature: inspect.Signature, args: Arguments, kwargs: Keywords) -> Keywords:
    try:
        return signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        bare = [inspect.Parameter(p.name, p.kind) for p in signature.parameters.values()]
        is_known = _is_builtin(callee) or id(callee) in _INTRINSICS
        usage = advice.USAGE.get(describe(callee)) if is_known else None
        hint = usage or f"its parameters are {inspect.Signature(bare)}"
        raise TileTypeError(f"in the call of {describe(callee)}: {error}", hint=hint) from None


def _run(
    frame: Frame, callee: Any, function: Callable[..., Any], args: Arguments, kwargs: Keywords
) -> Any:
    emitted = Builder.current().block.ops
    count = len(emitted)
    token = reductions.INLINE.set(lambda func, scalars: run(call(frame, func, scalars)))
    try:
        result = function(*args, **kwargs)
    except TypeError:
        _bind(callee, inspect.signature(function), args, kwargs)  # Slow, so only on failure.
        raise
    finally:
        reductions.INLINE.reset(token)
    spend(len(emitted) - count)
    return result


def _typed(dtype: DType, x: Any, /) -> Tile:
    if isinstance(x, Tile) and x.shape:
        checks.refuse(f"the argument of {dtype}", "a scalar", x, f"call .astype(tilec.{dtype})")
    if isinstance(x, str) and dtype is not dtypes.bool_:
        try:
            x = float(x) if dtype.is_float else int(x)
        except ValueError:
            raise TileTypeError(f"{describe(x)} does not spell a value of {dtype}") from None
    return creation.full((), x, dtype)


def _member(cls: type[Enum], value: Any, /) -> Enum:
    if not all(map(values.is_constant, values.leaves(value))):
        checks.refuse(f"the value of a {cls.__name__}", "a constant", value)
    try:
        return cls(number_of(value) if isinstance(value, Tile) else value)
    except ValueError:
        raise TileValueError(
            f"{cls.__name__} has no member with the value {describe(value)}"
        ) from None


def enter(caller: Frame, function: Any, args: Arguments, kwargs: Keywords) -> tuple[Frame, Any]:
    """A frame with the arguments bound, and the syntax tree to run in it."""
    if caller.depth >= MAX_CALL_DEPTH:
        raise TileRecursionError(
            f"calls are inlined more than {MAX_CALL_DEPTH} deep",
            hint="a recursion must end on a condition that is constant",
        )
    if isinstance(function, Closure):
        node, host, parent = function.node, function.host, function.scope
        captured = dict.fromkeys(sorted(function.own_names), function) | function.captured
    else:
        node, host, parent, captured = source.definition(function), function, None, {}
    outline = syntax.outline(node)
    given = _bind(function, outline.signature, args, kwargs)
    for name, parameter in outline.signature.parameters.items():
        if name not in given:
            given[name] = _default(caller.job, function, parameter)
    site = Builder.current().loc
    if site and caller.depth > _TRACED_CALLS:
        site = dataclasses.replace(site, call_site=caller.call_site and caller.call_site.call_site)
    variables = {name: Binding(x, node.lineno) for name, x in (captured | given).items()}
    name, names = getattr(node, "name", "<lambda>"), outline.locals.union(captured)
    frame = Frame(name, host, parent, names, Path(variables), caller.job, site, caller.depth + 1)
    frame.caller = caller
    return frame, node


def _default(job: Job, function: Any, parameter: inspect.Parameter) -> Any:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return ()
    if parameter.kind is parameter.VAR_KEYWORD:
        return {}
    if isinstance(function, Closure):
        return function.defaults[parameter.name]
    read = partial(_declared_default, function, parameter)
    return admit(job.watch(function.__globals__.get("__name__"), (id(function), parameter), read))


def _declared_default(function: Any, parameter: inspect.Parameter) -> Any:
    if parameter.kind is parameter.KEYWORD_ONLY:
        return (function.__kwdefaults__ or {}).get(parameter.name, MISSING)
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    pairs = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(pairs).get(parameter.name, MISSING)


def check_syntax(frame: Frame, node: source.Definition, is_manager: bool = False) -> None:
    if node not in frame.job.checked:
        for fault, what, hint in syntax.faults(node, frame.resolve, is_manager):
            raise TileSyntaxError(f"a kernel cannot use {what}", frame.loc(fault), hint=hint)
        frame.job.checked.add(node)


def _inline(caller: Frame, function: Any, args: Arguments, kwargs: Keywords) -> Task:
    site = Builder.current().loc
    if isinstance(function, FunctionType):  # Autoreload keeps a function, and swaps its code.
        read = partial(getattr, function, "__code__")
        caller.job.watch(function.__globals__.get("__name__"), id(function), read)
    frame, node = enter(caller, function, args, kwargs)
    check_syntax(frame, node)
    if isinstance(node, ast.Lambda):
        frame.leave((yield frame.evaluate(node.body)), node.lineno)
    else:
        yield run_statements(frame, [*node.body, partial(frame.leave, None, node.end_lineno or 0)])
    Builder.current().loc = site
    result = frame.path.kept.get(RESULT)  # There is none if the function never ends.
    return usable(result.value) if result else None


def special_method(value: Any, name: str) -> Method | None:
    """A method that the user wrote for a dataclass, such as `__add__`."""
    function = getattr(type(value), name, None) if values.is_record(value) else None
    return Method(function, value) if _is_written(function) else None


def _is_written(function: Any) -> bool:
    """Whether the user wrote a method, unlike those that `dataclass` generates."""
    if not isinstance(function, FunctionType):
        return False
    return not inspect.unwrap(function).__code__.co_qualname.startswith("__create_fn__.")


def construct(frame: Frame, cls: Any, args: Arguments, kwargs: Keywords) -> Task:
    values.require_frozen(cls)
    if _is_written(cls.__init__) or not cls.__dataclass_params__.init:
        raise TileTypeError(f"{cls.__name__} must have the __init__ that dataclass generates")
    signature = inspect.signature(cls)
    given, fields = _bind(cls, signature, args, kwargs), {}
    for field in dataclasses.fields(cls):
        value = given.get(field.name, MISSING)
        if value is MISSING and field.default_factory is not dataclasses.MISSING:
            value = yield call(frame, field.default_factory, ())
        fields[field.name] = admit(field.default) if value is MISSING else value
    record = values.bounded(values.assemble(cls, fields))
    if method := special_method(record, "__post_init__"):
        extra = [p for name, p in signature.parameters.items() if name not in fields]
        yield call(
            frame, method, [given[p.name] if p.name in given else admit(p.default) for p in extra]
        )
    return record
