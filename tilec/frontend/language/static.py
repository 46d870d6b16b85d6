"""The forms that run ordinary Python at compile time.

They are keywords more than functions: the evaluator recognises each, and hands the arguments of
most to Python unevaluated. The bodies here run only if one is called in some other way.
"""

from collections.abc import Iterable
from typing import Any, NoReturn, TypeVar

from tilec.ir.errors import TileStaticEvalError

T = TypeVar("T")


def _misused(name: str) -> NoReturn:
    raise TileStaticEvalError(f"{name} works only when a kernel's own code calls it by name")


def static_eval(expr: T, /) -> T:
    """Evaluate any Python expression at compile time.

    It sees the kernel's variables. Tiles show their shape and dtype and take arithmetic, but
    memory may not be touched. The result must be a value that a kernel can hold.
    """
    _misused("static_eval")


def static_assert(condition: Any, message: Any = None, /) -> None:
    """Refuse to compile unless `condition` is True. Both arguments are as in `static_eval`."""
    _misused("static_assert")


def static_iter(iterable: Iterable[T]) -> Iterable[T]:
    """Unroll a `for` loop, or a `tuple(...)` comprehension, over any Python iterable."""
    _misused("static_iter")


def static_exception(exc: BaseException, /) -> BaseException:
    """`raise static_exception(error)` fails the compilation of any path that reaches it."""
    _misused("static_exception")


def ensure_constant(value: T, /) -> T:
    """Give back `value`, and refuse to compile unless it is known at compile time."""
    _misused("ensure_constant")


UNEVALUATED = (static_eval, static_assert, static_iter, static_exception)
