"""The `kernel` and `function` decorators, and the hints that a kernel carries."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from types import FunctionType
from typing import Any, Generic, TypeVar, overload
from weakref import WeakKeyDictionary

from tilec.frontend import source
from tilec.frontend.signature import Annotation, parse_annotation, without_none
from tilec.frontend.watch import Watch
from tilec.ir.core import Derived

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
UNSPECIFIED: Any = inspect.Parameter.empty


class ByTarget(Generic[T]):
    """A hint whose value depends on the GPU.

    Args:
        default: The value on every target that is not named. If it is left out, so is the hint.
        **value_by_target: A value for each of some targets, such as `sm_90=2`. A name covers just
            that target, and no later one.

    Example:
        ```python
        @ct.kernel(occupancy=ct.ByTarget(sm_90=2, default=1))
        def clear(x):
            ct.store(x, 0, ct.zeros(256, x.dtype))
        ```
    """

    def __init__(self, *, default: T = UNSPECIFIED, **value_by_target: T) -> None:
        for name in value_by_target:
            if not re.fullmatch(r"sm_[0-9]{2,3}", name):
                raise ValueError(f"a target is named like sm_90, but ByTarget got {name!r}")
        self.values = dict(sorted(value_by_target.items()))
        if default is not UNSPECIFIED:
            self.values["default"] = default

    def __repr__(self) -> str:
        return f"ByTarget({', '.join(f'{k}={v!r}' for k, v in self.values.items())})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByTarget) and self.values == other.values

    def __hash__(self) -> int:
        return hash(tuple(self.values.items()))

    def resolve(self, sm: int, fallback: Any = None) -> Any:
        return self.values.get(f"sm_{sm}", self.values.get("default", fallback))


_LEGAL_HINTS: dict[str, tuple[Any, str]] = {
    "num_ctas": ((1, 2, 4, 8, 16), "a power of two up to 16"),
    "occupancy": (range(1, 33), "from 1 to 32"),
    "opt_level": (range(4), "from 0 to 3"),
    "num_worker_warps": ((1, 2, 4, 8, 16, 32), "a power of two up to 32"),
    "schedule": (range(2**31), "a number from 0"),
}


@dataclass(frozen=True)
class Hints:
    """Advice to the code generator, which never changes what a kernel means."""

    num_ctas: int | ByTarget[int] | None = None
    occupancy: int | ByTarget[int] | None = None
    opt_level: int | ByTarget[int] | None = 3
    num_worker_warps: int | ByTarget[int] | None = None
    schedule: int | ByTarget[int] | None = None

    def __post_init__(self) -> None:
        for name, (legal, description) in _LEGAL_HINTS.items():
            hint = getattr(self, name)
            for value in hint.values.values() if isinstance(hint, ByTarget) else [hint]:
                if value is not None and (type(value) is not int or value not in legal):
                    raise ValueError(f"{name} must be {description}, not {value!r}")

    def for_target(self, sm: int) -> dict[str, Any]:
        """Each hint's value on, say, sm 90. It is None where unset, but `opt_level` is then 3."""
        found = {}
        for own in fields(self):
            hint = getattr(self, own.name)
            value = hint.resolve(sm) if isinstance(hint, ByTarget) else hint
            found[own.name] = own.default if value is None else value
        return found


@dataclass(frozen=True)
class Parameter:
    """One of a kernel's. With no docstring, Python 3.11.2 would fail to make one from `default`."""

    name: str
    annotation: Annotation
    is_keyword_only: bool = False  # A launch gives it by position all the same.
    default: Any = field(default=UNSPECIFIED, compare=False)
    is_number: bool = False  # Whether its annotation or its default says that it is no array.
    is_optional: bool = False  # Whether either says that it may be None.


def trailing_defaults(parameters: Sequence[Parameter]) -> tuple[Any, ...]:
    """The defaults of the last parameters, as far back as each has one."""
    backwards = (parameter.default for parameter in reversed(parameters))
    return tuple(itertools.takewhile(lambda x: x is not UNSPECIFIED, backwards))[::-1]


class kernel:
    """Marks a function as the program that each block of a grid runs. `launch` starts it.

    Use it bare, or with hints. A hint never changes what a kernel means, bends to what fits, and
    may be a `ByTarget`. The compiler chooses whatever is left out.

    Any parameter may be given None, which `is None` tests at compile time. A launch may leave out
    the last arguments if their parameters have defaults.

    Args:
        function: A plain function whose source is readable. It returns nothing, and has no `*args`
            or `**kwargs`. It is compiled at its first launch.
        num_ctas: From sm_90, how many blocks of a cluster share each block's tiles: a power of two
            up to 16.
        occupancy: How many blocks an SM should hold at once, from 1 to 32.
        opt_level: From 0 to 3. 2 turns off TMA, `wgmma`, `tcgen05`, clusters and warp
            specialisation, and 0 leaves only plain code.
        num_worker_warps: The warps that compute: a power of two up to 32.
        schedule: A position in `CompiledKernel.schedules`, for tuning and tests.

    Raises:
        ValueError: A hint is out of range.

    Example:
        ```python
        @ct.kernel
        def scale(x, factor, TILE: ct.Constant[int] = 4):
            ct.store(x, ct.bid(0), ct.load(x, ct.bid(0), TILE) * factor)

        x = np.ones(6, np.float32)
        ct.launch(None, (2,), scale, (x, 3.0))
        assert (x == 3).all()
        ```
    """

    __name__: str

    def __new__(cls, function: Any = None, /, **kwargs: Any) -> Any:
        if unknown := kwargs.keys() - _LEGAL_HINTS.keys():
            raise TypeError(f"a kernel's hints are {', '.join(_LEGAL_HINTS)}, not {min(unknown)}")
        if function is None:
            Hints(**kwargs)  # A bad hint is reported on the decorator's line.
            return functools.partial(cls, **kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        function: Any = None,
        /,
        *,
        num_ctas: int | ByTarget[int] | None = None,
        occupancy: int | ByTarget[int] | None = None,
        opt_level: int | ByTarget[int] = 3,
        num_worker_warps: int | ByTarget[int] | None = None,
        schedule: int | ByTarget[int] | None = None,
    ) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"kernel decorates a plain Python function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._pyfunc = function
        self.hints = Hints(num_ctas, occupancy, opt_level, num_worker_warps, schedule)
        self.parameters = _parameters(function)
        self.defaults = trailing_defaults(self.parameters)
        self.watch, self.derived = Watch(), Derived()
        self._variants = {self.hints: self}  # Shared by all that `replace_hints` derives.
        source.capture(function)

    def replace_hints(self, **hints: Any) -> kernel:
        """This kernel with some hints changed. It stays as it is itself.

        Args:
            **hints: Any that `kernel` takes. None hands a choice back to the compiler.

        Returns:
            A kernel. Equal hints give the same object, so calling this at every launch compiles
            once.

        Example:
            ```python
            @ct.kernel
            def clear(x):
                ct.store(x, 0, ct.zeros(256, x.dtype))

            assert clear.replace_hints(occupancy=2) is clear.replace_hints(occupancy=2)
            ```
        """
        wanted = replace(self.hints, **hints)
        if wanted not in self._variants:
            variant = type(self)(self._pyfunc, **vars(wanted))
            variant._variants = self._variants
            self._variants.setdefault(wanted, variant)
        return self._variants[wanted]

    def __copy__(self) -> kernel:
        """Like a function, a kernel is its own copy, so the copy shares what has been compiled."""
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> kernel:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Like a function, a kernel is pickled by its name. Nothing that was compiled is kept."""
        name = self._pyfunc.__qualname__
        named: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            named = getattr(named, part, None)
        if named is self:
            return name
        is_relative = isinstance(named, kernel) and named._pyfunc is self._pyfunc
        return _with_hints, (named if is_relative else self._pyfunc, vars(self.hints))

    # Type checkers take `kernel(occupancy=2)` for an instance, so to them this is its decorating.
    def __call__(self, *args: Any, **kwargs: Any) -> kernel:
        name = self.__name__
        raise TypeError(f"{name} is a kernel; run it with tilec.launch(stream, grid, {name}, args)")

    def __getitem__(self, grid: Any) -> kernel:
        """Triton and Numba launch by `kernel[grid](...)`."""
        return self()

    def __repr__(self) -> str:
        return f"<tilec.kernel {self.__name__}>"


def _with_hints(origin: kernel | FunctionType, hints: dict[str, Any]) -> kernel:
    """Stored pickles name this function, so it must keep its name and its parameters."""
    return origin.replace_hints(**hints) if isinstance(origin, kernel) else kernel(origin, **hints)


def _parameters(function: FunctionType) -> tuple[Parameter, ...]:
    found = []
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    for name, parameter in inspect.signature(function).parameters.items():
        where = f"parameter {name} of kernel {function.__name__}"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{where} is {parameter.kind.description}, which a launch cannot pass")
        try:
            hint, allows_none = without_none(parameter.annotation, scope)
            note = parse_annotation(hint, scope)
        except TypeError as error:
            raise TypeError(f"{where}: {error}") from None
        default, by_keyword = parameter.default, parameter.kind is parameter.KEYWORD_ONLY
        is_number = hint in (int, float, bool) or isinstance(default, int | float)
        kinds = bool(is_number or note.constant or note.scalar), allows_none or default is None
        found.append(Parameter(name, note, by_keyword, default, *kinds))
    return tuple(found)


@overload
def function(func: F, /, *, host: bool = False, tile: bool = True) -> F: ...
@overload
def function(*, host: bool = False, tile: bool = True) -> Callable[[F], F]: ...
def function(func: Any = None, /, *, host: bool = False, tile: bool = True) -> Any:
    """Marks a helper of kernels, and says where it may be called.

    A kernel can call any plain function, so this is optional. Every call is inlined.

    Args:
        func: The helper. Use the decorator bare, or with options.
        host: Whether ordinary Python may call it too.
        tile: Whether a kernel may call it.

    Returns:
        The helper, which raises where it may not be called.

    Example:
        ```python
        @ct.function(host=True)
        def round_up(n, multiple):
            return ct.cdiv(n, multiple) * multiple

        assert round_up(100, 16) == 112
        ```
    """
    if func is None:
        return functools.partial(function, host=host, tile=tile)

    @functools.wraps(func)
    def on_host(*args: Any, **kwargs: Any) -> Any:
        if not host:
            raise RuntimeError(f"{func.__name__} runs only inside a kernel, as it lacks host=True")
        return func(*args, **kwargs)

    TILE_FUNCTIONS[on_host] = func if tile else None
    return on_host


# What a kernel inlines in place of each result of `function`.
TILE_FUNCTIONS: WeakKeyDictionary[Callable[..., Any], Any] = WeakKeyDictionary()
