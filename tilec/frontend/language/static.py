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
    """Evaluate any Python expression while the kernel compiles.

    Args:
        expr: It sees the kernel's variables. Tiles show their shape and dtype and take arithmetic,
            but memory may not be touched. If anything that it read changes, the next launch
            compiles the kernel again.

    Returns:
        Its value, which must be one that a kernel can hold, such as a number, a dtype or a tuple.

    Raises:
        StaticException: The expression raised.

    Example in a kernel:
        ```python
        x = ct.zeros((2, 8), ct.int32)
        print(ct.static_eval(tuple(sorted(x.shape, reverse=True))))  # (8, 2)
        ```
    """
    _misused("static_eval")


def static_assert(condition: Any, message: Any = None, /) -> None:
    """Refuse to compile unless a condition holds. It costs nothing at run time.

    Args:
        condition: Python as in `static_eval`, which must give a constant bool.
        message: What the error says, likewise. It is evaluated only if the condition is false.

    Raises:
        TileStaticAssertionError: The condition is false.

    Example in a kernel:
        ```python
        # Given a = np.zeros((4, 4), np.float32)
        ct.static_assert(a.ndim == 2, f"a has rank {a.ndim}")
        ```
    """
    _misused("static_assert")


def static_iter(iterable: Iterable[T]) -> Iterable[T]:
    """Unroll a `for` loop, or a comprehension in `tuple`, `any` or `all`.

    The body is compiled once for each item, which is a constant there, so types and shapes may
    differ between trips. It cannot `break`, `continue` or `return`.

    Args:
        iterable: Python as in `static_eval`, which gives at most 1,000 items. They may hold tiles.

    Returns:
        The items, for that `for` alone.

    Example in a kernel:
        ```python
        for n in ct.static_iter(range(1, 3)):
            print(ct.ones(n, ct.int32), end=" ")  # [1] [1, 1]
        ```
    """
    _misused("static_iter")


def static_exception(exc: BaseException, /) -> BaseException:
    """Refuse to compile, when written as `raise static_exception(error)`.

    It fires if the compiler reaches it: under a run-time condition too, but not on the dead side of
    a constant one.

    Args:
        exc: Python as in `static_eval`, which gives an exception.

    Returns:
        Something to `raise`. The launch then raises `StaticException`, with the error's message.

    Example in a kernel:
        ```python
        # Given a = np.zeros(4, np.float32)
        if a.dtype != ct.float32:
            raise ct.static_exception(TypeError(f"no kernel for {a.dtype}"))
        ```
    """
    _misused("static_exception")


def ensure_constant(value: T, /) -> T:
    """Refuse to compile unless a value is known at compile time.

    Args:
        value: Any value of the kernel. All the members of a tuple must be constant.

    Returns:
        `value`, unchanged.

    Raises:
        TileStaticAssertionError: It is a run-time value.

    Example in a kernel:
        ```python
        x = ct.zeros((2, 8), ct.int32)
        print(ct.ensure_constant(x.shape[1] // 2))  # 4
        ```
    """
    _misused("ensure_constant")


UNEVALUATED = (static_eval, static_assert, static_iter, static_exception)
