"""What `len`, `range`, the functions of `operator` and the like mean in a kernel."""

import ast
import dataclasses
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tilec.frontend import advice
from tilec.frontend.evaluator import values
from tilec.frontend.evaluator.calls import call, construct, intrinsic, special_method
from tilec.frontend.evaluator.frame import Frame
from tilec.frontend.evaluator.operators import BINARY, UNARY, binary, subscript, truth, unary
from tilec.frontend.evaluator.tasks import Task
from tilec.frontend.language import arithmetic, checks, floats, logic
from tilec.frontend.language.arrays import Array, ArrayList
from tilec.frontend.language.promotion import cast
from tilec.frontend.language.tile import Tile, describe, number_of
from tilec.ir import dtypes
from tilec.ir.errors import TileTypeError, TileValueError


def _register_operators() -> None:
    """Let `operator.add` and the like stand for their syntax, as in a `reduce`."""

    def call_binary(kind: Any, frame: Frame, x: Any, y: Any, /) -> Any:
        return binary(frame, kind, x, y)

    def call_unary(kind: Any, frame: Frame, x: Any, /) -> Any:
        return unary(frame, kind, x)

    for kind, (name, _, _) in BINARY.items():
        intrinsic(getattr(operator, f"__{name}__", kind))(partial(call_binary, kind))
    for kind, (name, _) in (UNARY | {ast.Not: ("not", None)}).items():
        intrinsic(getattr(operator, f"__{name}__"))(partial(call_unary, kind))
    intrinsic(operator.is_)(partial(call_binary, ast.Is))
    intrinsic(operator.is_not)(partial(call_binary, ast.IsNot))
    intrinsic(abs)(partial(call_unary, abs))
    intrinsic(operator.getitem)(subscript)


_register_operators()
intrinsic(min)(lambda frame, x, y, /: arithmetic.minimum(x, y))
intrinsic(max)(lambda frame, x, y, /: arithmetic.maximum(x, y))
intrinsic(bool)(lambda frame, x=False, /: truth(frame, x))
intrinsic(tuple)(lambda frame, x=(), /: checks.instance(x, tuple, "the argument of tuple"))
intrinsic(slice)(lambda frame, start, stop, step, /: slice(start, stop, step))


@intrinsic(dict.get)
def _get(frame: Frame, keywords: dict[str, Any], key: Any, default: Any = None, /) -> Any:
    return keywords.get(checks.instance(key, str, "a key"), default)


@intrinsic(len)
def _len(frame: Frame, value: Any, /) -> Any:
    if method := special_method(value, "__len__"):
        return call(frame, method, ())
    if isinstance(value, ArrayList):
        return value.length()
    if not isinstance(value, tuple | dict):
        hint = "use .shape[0]" if isinstance(value, Tile | Array) else None
        raise TileTypeError(f"{describe(value)} has no len()", hint=hint)
    return len(value)


def _number(kind: type, frame: Frame, value: Any, /) -> Any:
    known = value if isinstance(value, str) else number_of(value)
    if known is None:
        hint = "convert a run-time value with .astype()"
        checks.refuse(f"the argument of {kind.__name__}", "a constant", value, hint)
    try:
        return checks.operand(kind(known))
    except (ValueError, OverflowError):
        raise TileValueError(f"{describe(known)} has no value as {kind.__name__}") from None


intrinsic(int)(partial(_number, int))
intrinsic(float)(partial(_number, float))


def _on_constants(function: Callable[..., Any], frame: Frame, *args: Any, **kwargs: Any) -> Any:
    """Let Python itself compute a function of numbers, or of tuples of them."""
    name = function.__name__

    def plain(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(plain, x))
        if x is not None and number_of(x) is None:
            checks.refuse(f"each argument of {name}", "a constant", x, advice.instead_of(name))
        return number_of(x)

    numbers = plain(args)
    if name in ("factorial", "comb", "perm") and _is_surely_huge(name, numbers):
        raise TileValueError(f"{name} of {describe(numbers)} does not fit in 64 bits")
    try:
        result = function(*numbers, **{key: plain(x) for key, x in kwargs.items()})
    except TypeError as error:
        raise TileTypeError(f"in the call of {name}: {error}") from None
    except (ValueError, ArithmeticError) as error:
        raise TileValueError(f"{name} of {describe(numbers)} has no value: {error}") from None
    found = tuple(map(checks.operand, checks.items(result)))
    return found if isinstance(result, tuple) else found[0]


def _is_surely_huge(name: str, numbers: tuple[Any, ...]) -> bool:
    """Python would take hours over some of these, only for the result to be refused."""
    if not numbers or not all(x is None or isinstance(x, int) for x in numbers):
        return False
    n, k = numbers[0] or 0, next((x for x in numbers[::-1] if x is not None), 0)
    return k <= n and (min(k, n - k) if name == "comb" else k) > 64


# The methods that a constant has, by its Python type.
NUMBER_METHODS: dict[type, dict[str, Callable[..., Any]]] = {
    int: {x.__name__: x for x in (int.bit_length, int.bit_count, int.as_integer_ratio)},
    float: {x.__name__: x for x in (float.is_integer, float.as_integer_ratio)},
}
for _function in (
    *(x for name, x in vars(math).items() if callable(x) and not name.startswith("_")),
    *(x for methods in NUMBER_METHODS.values() for x in methods.values()),
):
    intrinsic(_function)(partial(_on_constants, _function))


@intrinsic(round)
def _round(frame: Frame, number: Any, ndigits: Any = None) -> Any:
    """A tile keeps its dtype, as a NumPy scalar does when it is given `ndigits`."""
    if isinstance(number, Tile):
        return floats.round(number, 0 if ndigits is None else ndigits)
    if ndigits is not None:  # Further down, every number of 64 bits or fewer gives the same.
        ndigits = max(checks.integer(ndigits, "ndigits"), -400)
    return _on_constants(round, frame, number, ndigits)


def _quantifier(is_any: bool, frame: Frame, items: Any, /) -> Task:
    """Over all the elements of a tile, or over the conditions in a tuple."""
    if isinstance(items, Tile):
        return logic.any(items) if is_any else logic.all(items)
    if not isinstance(items, tuple):
        checks.refuse(f"the argument of {'any' if is_any else 'all'}", "a tile or a tuple", items)
    found: Any = not is_any
    for item in items:
        holds = yield truth(frame, item)
        if holds is is_any:
            return is_any
        if isinstance(holds, Tile):
            found = found | holds if is_any else found & holds
    return found


intrinsic(any)(partial(_quantifier, True))
intrinsic(all)(partial(_quantifier, False))


@intrinsic(range)
def _range(frame: Frame, first: Any, stop: Any = None, step: Any = 1, /) -> values.Range:
    given = (0, first, step) if stop is None else (first, stop, step)
    bounds = [checks.signed_scalar(x, "each argument of range") for x in given]
    if bounds[2].number == 0:
        checks.refuse("the step of a range", "positive or negative", 0)
    wide = any(x.dtype is dtypes.int64 for x in bounds)
    return values.Range(*(cast(x, dtypes.int64 if wide else dtypes.int32) for x in bounds))


@intrinsic(dataclasses.replace)
def _replace(frame: Frame, record: Any, /, **changes: Any) -> Any:
    if not values.is_record(record):
        checks.refuse("the first argument of replace", "a dataclass", record)
    fields = {f.name: getattr(record, f.name) for f in dataclasses.fields(record) if f.init}
    return construct(frame, type(record), (), fields | changes)


@intrinsic(super)
def _super(frame: Frame, /) -> values.Super:
    cls, code = frame.read_host("__class__"), frame.host.__code__
    if not isinstance(cls, type) or not code.co_argcount:
        raise TileTypeError("super() works only in a method")
    return values.Super(cls, frame.lookup(code.co_varnames[0]))
