"""Python's operators, subscripts and assignment, for every kind of value.

On tiles and numbers they call the language's built-ins, and on a dataclass its own methods.
"""

import ast
import dataclasses
import operator
from enum import Enum
from typing import Any

from tilec.frontend.evaluator import values
from tilec.frontend.evaluator.calls import call, special_method
from tilec.frontend.evaluator.frame import Binding, Frame
from tilec.frontend.evaluator.tasks import Task
from tilec.frontend.language import arithmetic, bitwise, checks, comparison, output, products
from tilec.frontend.language.arrays import Array, ArrayList
from tilec.frontend.language.promotion import to_bool
from tilec.frontend.language.tile import Tile, describe
from tilec.frontend.limits import spend
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileTypeError, TileValueError

# By syntax: the name of its method, that of the reflected method, and the built-in.
BINARY: dict[Any, tuple[str, str, Any]] = {
    ast.Add: ("add", "radd", arithmetic.add),
    ast.Sub: ("sub", "rsub", arithmetic.sub),
    ast.Mult: ("mul", "rmul", arithmetic.mul),
    ast.Div: ("truediv", "rtruediv", arithmetic.truediv),
    ast.FloorDiv: ("floordiv", "rfloordiv", arithmetic.floordiv),
    ast.Mod: ("mod", "rmod", arithmetic.mod),
    ast.Pow: ("pow", "rpow", arithmetic.pow),
    ast.MatMult: ("matmul", "rmatmul", products.matmul),
    ast.BitAnd: ("and", "rand", bitwise.bitwise_and),
    ast.BitOr: ("or", "ror", bitwise.bitwise_or),
    ast.BitXor: ("xor", "rxor", bitwise.bitwise_xor),
    ast.LShift: ("lshift", "rlshift", bitwise.bitwise_lshift),
    ast.RShift: ("rshift", "rrshift", bitwise.bitwise_rshift),
    ast.Lt: ("lt", "gt", comparison.less),
    ast.LtE: ("le", "ge", comparison.less_equal),
    ast.Gt: ("gt", "lt", comparison.greater),
    ast.GtE: ("ge", "le", comparison.greater_equal),
    ast.Eq: ("eq", "eq", comparison.equal),
    ast.NotEq: ("ne", "ne", comparison.not_equal),
    divmod: ("divmod", "rdivmod", arithmetic.divmod),
}
UNARY: dict[Any, tuple[str, Any]] = {
    ast.USub: ("neg", arithmetic.negative),
    ast.UAdd: ("pos", arithmetic.positive),
    ast.Invert: ("invert", bitwise.invert),
    abs: ("abs", arithmetic.abs),
}
_NUMERIC = Tile | int | float


def binary(frame: Frame, kind: Any, x: Any, y: Any, in_place: bool = False) -> Any:
    """Apply a binary operator or a comparison, given as its class of syntax node."""
    if kind in (ast.Is, ast.IsNot):
        return _identical(x, y) == (kind is ast.Is)
    if kind in (ast.In, ast.NotIn):
        return _contains(frame, y, x, kind is ast.In)
    if isinstance(x, _NUMERIC) and isinstance(y, _NUMERIC):
        return call(frame, BINARY[kind][2], (x, y))
    return _binary_on_objects(frame, kind, x, y, in_place)


def _binary_on_objects(frame: Frame, kind: Any, x: Any, y: Any, in_place: bool) -> Task:
    name, reflected, builtin = BINARY[kind]
    attempts = [(x, f"i{name}", y), (x, name, y), (y, reflected, x)]
    for owner, method_name, other in attempts if in_place else attempts[1:]:
        if method := special_method(owner, f"__{method_name}__"):
            result = yield call(frame, method, [other])
            if result is not NotImplemented:
                return result
    if kind is ast.Eq:
        return (yield _equal(frame, x, y))
    if kind is ast.NotEq:
        return comparison.logical_not((yield binary(frame, ast.Eq, x, y)))
    if kind is ast.Add and isinstance(x, tuple) and isinstance(y, tuple):
        return values.bounded(x + y)
    if kind is ast.Mult and any(isinstance(v, tuple | str) for v in (x, y)):
        hint = "write it inside tilec.static_eval(...)"
        raise TileTypeError("a kernel cannot repeat a tuple or a string with *", hint=hint)
    if kind is ast.Add and all(isinstance(v, str | output.FormattedString) for v in (x, y)):
        return output.concatenate([x, y])
    if name in ("lt", "le", "gt", "ge") and isinstance(x, str) and isinstance(y, str):
        return getattr(operator, name)(x, y)
    return builtin(x, y)  # It names the operand that is wrong.


def _identical(x: Any, y: Any) -> bool:
    if x is None or y is None or all(isinstance(v, Enum | DType | bool) for v in (x, y)):
        return x is y
    raise TileTypeError(
        f"`is` compares with None, or two enums, dtypes or constant bools, "
        f"not {describe(x)} and {describe(y)}",
        hint="use ==",
    )


def _equal(frame: Frame, x: Any, y: Any) -> Task:
    if x is None or y is None:
        return x is y
    if any(isinstance(x, kind) and isinstance(y, kind) for kind in (str, Enum, DType)):
        return bool(x == y)
    if values.is_record(x) and values.is_record(y):
        if type(x) is not type(y):
            return False
        if not x.__dataclass_params__.eq:
            raise TileTypeError(f"{type(x).__name__} has eq=False, and a kernel tracks no identity")
        names = [field.name for field in dataclasses.fields(x) if field.compare]
        x, y = (tuple(getattr(record, name) for name in names) for record in (x, y))
    if not (isinstance(x, tuple) and isinstance(y, tuple)):
        raise TileTypeError(f"{describe(x)} and {describe(y)} cannot be compared")
    result: Any = len(x) == len(y)
    for a, b in zip(x, y, strict=False):
        if result is False:
            break
        spend(3)
        result = _both(result, (yield truth(frame, (yield binary(frame, ast.Eq, a, b)))))
    return result


def _both(a: Any, b: Any) -> Any:
    if isinstance(a, bool) or isinstance(b, bool):
        return (a and b) if isinstance(a, bool) else (b and a)
    return a & b


def _contains(frame: Frame, container: Any, item: Any, wanted: bool) -> Task:
    absent: Any = True
    if method := special_method(container, "__contains__"):
        absent = comparison.logical_not((yield truth(frame, (yield call(frame, method, [item])))))
    elif isinstance(container, dict):
        absent = checks.instance(item, str, "a key") not in container
    elif isinstance(container, tuple):
        spend(3 * len(container))  # As for an `==` and its operands.
        for member in container:
            if absent is not False:
                differs = yield binary(frame, ast.NotEq, item, member)
                absent = _both(absent, (yield truth(frame, differs)))
    else:
        checks.refuse("what follows `in`", "a tuple", container)
    return comparison.logical_not(absent) if wanted else absent


def unary(frame: Frame, kind: Any, x: Any) -> Task:
    if kind is ast.Not:
        return comparison.logical_not(x if isinstance(x, Tile) else (yield truth(frame, x)))
    name, builtin = UNARY[kind]
    if method := special_method(x, f"__{name}__"):
        return (yield call(frame, method, ()))
    return builtin(x)


def truth(frame: Frame, value: Any, node: ast.AST | None = None) -> Task:
    """A condition as a Python bool if it is known, and otherwise as a bool scalar."""
    if node:
        frame.locate(node)
    if method := special_method(value, "__bool__") or special_method(value, "__len__"):
        value = yield call(frame, method, ())
    if isinstance(value, Tile) and value.shape:
        hint = "choose by element with tilec.where, combine masks with & and |, or use tilec.any"
        checks.refuse("a condition", "a scalar", value, hint)
    if isinstance(value, Array | ArrayList | values.Range):
        checks.refuse("a condition", "a scalar", value, "to test for None, write `is not None`")
    return to_bool(value) if isinstance(value, Tile) and value.number is None else bool(value)


def subscript(frame: Frame, container: Any, key: Any) -> Any:
    if method := special_method(container, "__getitem__"):
        return call(frame, method, [key])
    if isinstance(container, _NUMERIC):
        return checks.tile(container)[key]
    if isinstance(container, ArrayList):
        return container[key]
    if isinstance(container, dict):
        if checks.instance(key, str, "a key") not in container:
            raise TileTypeError(f"there is no key {key!r} among {list(container)}")
        return container[key]
    if not isinstance(container, tuple):
        hint = "use tilec.load or tilec.gather" if isinstance(container, Array) else None
        raise TileTypeError(f"{describe(container)} takes no subscript", hint=hint)
    if isinstance(key, slice):
        key = checks.constant_slice(key, "a slice's bound")
        if key.step == 0:
            raise TileValueError("the step of a slice cannot be zero")
        return values.bounded(container[key])
    if isinstance(key, Tile) and key.number is None:
        hint = "a loop's index is a constant only in tilec.static_iter(range(...))"
        checks.refuse("an index into a tuple", "a constant integer", key, hint)
    index = checks.integer(key, "an index into a tuple")
    if not -len(container) <= index < len(container):
        raise TileTypeError(f"index {index} is outside a tuple of length {len(container)}")
    return container[index]


def assign(frame: Frame, target: ast.expr, value: Any) -> Task:
    if isinstance(target, ast.Name):
        frame.path.variables[target.id] = Binding(value, target.lineno)
    elif isinstance(target, ast.Subscript):
        container, key = (yield frame.evaluate(target.value)), (yield frame.evaluate(target.slice))
        yield set_item(frame, target, container, key, value)
    else:
        assert isinstance(target, ast.Tuple | ast.List)
        frame.locate(target)
        items = checks.instance(value, tuple, "a value that is unpacked")
        if len(items) != len(target.elts):
            raise TileValueError(f"{len(items)} values cannot go into {len(target.elts)} targets")
        for part, item in zip(target.elts, items, strict=True):
            yield assign(frame, part, item)


def set_item(frame: Frame, node: ast.Subscript, container: Any, key: Any, value: Any) -> Any:
    frame.locate(node)
    if method := special_method(container, "__setitem__"):
        return call(frame, method, [key, value])
    hints = {Tile: "use tilec.insert or tilec.where", Array: "use tilec.store or tilec.scatter"}
    message = f"an item of {describe(container)} cannot be assigned"
    raise TileTypeError(message, hint=hints.get(type(container)))
