"""The state of the evaluator: variables and their scopes, and the table of rules."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from tilec.frontend.evaluator.syntax import free_names
from tilec.frontend.evaluator.values import Closure, admit, map_closures
from tilec.frontend.limits import MAX_NESTING, spend
from tilec.frontend.reach import Reach, cell_contents
from tilec.frontend.watch import MISSING, Readings, package_of
from tilec.ir.core import Block, Builder
from tilec.ir.errors import Loc, TileSyntaxError, TileTypeError, TileValueError

F = TypeVar("F", bound=Callable[..., Any])
RESULT = "return value"  # Not an identifier, so no variable has this name.

_RULES: dict[type, Callable[[Frame, Any], Any]] = {}


def rule(*kinds: type) -> Callable[[F], F]:
    def register(function: F) -> F:
        _RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


class Unusable:
    """Stands in a variable that has no one type, or no value, on all paths. Reading it fails."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        self.message, self.hint = message, hint

    def __eq__(self, other: object) -> bool:
        """So that two closures that hold one, and never read it, have the same type."""
        return isinstance(other, Unusable)


@dataclass(eq=False)
class Entry:
    """The value that a variable has at the top of a loop's body."""

    value: Any
    is_read: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Binding:
    value: Any
    line: int
    entries: frozenset[Entry] = frozenset()  # Those that the value may still be.


@dataclass
class Path:
    """What is known at one point of a function.

    `break`, `continue` and `return` clear flags, and the code after them runs only if `running`.
    A flag is a Python bool until run-time paths disagree on it, so other code shows no trace.
    """

    variables: dict[str, Binding]  # They mean nothing where `running` is false.
    kept: dict[str, Binding] = field(default_factory=dict)  # What an exit hands to its target.
    running: Any = True
    looping: Any = True  # Whether the innermost loop goes on.
    returned: Any = False  # Tracked only inside loops.

    def fork(self) -> Path:
        return replace(self, variables=dict(self.variables), kept=dict(self.kept))


@dataclass
class Job:
    """What all frames of one kernel share."""

    nesting: int = 0
    checked: set[ast.AST] = field(default_factory=set)  # Functions whose syntax has passed.
    admitted: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # Globals, by identity.
    warned: dict[Any, Any] = field(default_factory=dict)  # So that unrolling repeats no warning.
    readings: Readings = field(default_factory=dict)  # Of the names that the kernel's code reads.
    reach: Reach = field(default_factory=Reach)  # Of compile-time Python.
    has_breakpoints: bool = False

    def watch(self, module: str | None, key: Hashable, read: Callable[[], Any]) -> Any:
        """Read a name that belongs to `module`, and note that the IR depends on its value."""
        value = read()
        is_import = isinstance(value, ModuleType) and _is_settled(value.__name__)
        if not (is_import or _is_settled(module)):
            self.readings.setdefault(key, (read, value))
        return value

    def watch_member(self, cls: type, name: str, after: type | None = None) -> Any:
        """Find a name in a class or its bases. Those that lack it are watched too."""
        bases = cls.__mro__[cls.__mro__.index(after) + 1 :] if after else cls.__mro__
        if not any(name in vars(base) for base in bases):
            return MISSING
        reads = ((base, partial(vars(base).get, name, MISSING)) for base in bases)
        found = (self.watch(base.__module__, (id(base), name), read) for base, read in reads)
        return next(value for value in found if value is not MISSING)


@dataclass(eq=False)
class Frame:
    """One inlined call, or one comprehension."""

    name: str
    host: FunctionType  # Its file holds the code, and its globals and closure are visible.
    parent: Frame | None  # The frame around a nested function or a comprehension.
    locals: frozenset[str]
    path: Path
    job: Job
    call_site: Loc | None = None
    depth: int = 0
    caller: Frame | None = None
    loop: Any = None  # The innermost loop around the current statement.
    resume: Callable[[Any], Any] | None = None  # In a context manager, runs the body of its `with`.
    ended_managers: list[Frame] = field(default_factory=list)  # Those that yielded closures to it.

    def evaluate(self, node: ast.AST) -> Any:
        """The value of a node, or a task that gives it."""
        spend(1)
        if type(node) not in _RULES:
            raise TileSyntaxError(f"a kernel cannot use {type(node).__name__}", self.loc(node))
        return _RULES[type(node)](self, node)

    def loc(self, node: Any) -> Loc:
        end = node.end_col_offset if node.end_lineno == node.lineno else 0
        filename = self.host.__code__.co_filename
        return Loc(filename, node.lineno, node.col_offset, end, self.name, self.call_site)

    def locate(self, node: ast.AST) -> None:
        """Make `node` the place of the ops and errors that follow."""
        Builder.current().loc = self.loc(node)

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Build the body of a run-time branch or loop."""
        if self.job.nesting >= MAX_NESTING:
            raise TileValueError(f"run-time branches and loops nest more than {MAX_NESTING} deep")
        self.job.nesting += 1
        with Builder(block):
            yield
        self.job.nesting -= 1

    def leave(self, value: Any, line: int) -> None:
        """Carry out a `return`."""
        self.path.kept[RESULT] = Binding(self.detach(value), line)
        self.path.running, self.path.looping, self.path.returned = False, False, True

    def detach(self, value: Any, within: tuple[Closure, ...] = ()) -> Any:
        """Make the closures in a value independent of this frame, which is about to end."""

        def capture(original: Closure, closure: Closure) -> Closure:
            if closure.scope is not self:
                return closure
            captured, own_names = dict(closure.captured), closure.own_names
            for name in free_names(closure.node):
                if name not in self.locals or name in captured or name in own_names:
                    continue
                outer = self.read(name)
                if outer is MISSING:
                    captured[name] = Unusable(f"{name} had no value when {self.name} returned")
                elif outer is original:
                    own_names |= {name}
                elif any(outer is other for other in within):
                    captured[name] = Unusable(
                        f"{name} and {closure!r} call each other after {self.name} has returned",
                        "define them outside the kernel",
                    )
                else:
                    captured[name] = self.detach(outer, (original, *within))
            return replace(closure, scope=self.parent, captured=captured, own_names=own_names)

        return map_closures(capture, value)

    def scope_of(self, name: str) -> Frame | None:
        frame: Frame | None = self
        while frame is not None and name not in frame.locals:
            frame = frame.parent
        return frame

    def read(self, name: str) -> Any:
        """The value of a local variable, which may be `Unusable` or `MISSING`."""
        binding = self.path.variables.get(name)
        if binding is None:
            return MISSING
        for entry in binding.entries:
            entry.is_read = True
        return binding.value

    def lookup(self, name: str) -> Any:
        scope = self.scope_of(name)
        value = scope.read(name) if scope else self.read_host(name)
        if value is MISSING:
            state = "is read before it is assigned" if scope else "is not defined"
            raise TileSyntaxError(f"the name {name} {state}")
        if scope:
            return usable(value)
        if id(value) not in self.job.admitted:
            self.job.admitted[id(value)] = value, admit(value)
        return self.job.admitted[id(value)][1]

    def read_host(self, name: str, *, watch: bool = True) -> Any:
        """A name from outside the kernel, as Python has it now, or `MISSING`."""
        free, space = self.host.__code__.co_freevars, self.host.__globals__
        if name in free:
            cell = (self.host.__closure__ or ())[free.index(name)]
            owner, read = id(cell), partial(cell_contents, cell)
        elif name in space:
            owner, read = id(space), partial(space.get, name, MISSING)
        else:
            return vars(builtins).get(name, MISSING)
        return self.job.watch(space.get("__name__"), (owner, name), read) if watch else read()

    def resolve(self, node: ast.expr) -> Any:
        """The object that a name like `ct.static_eval` means, found without evaluating code."""
        attributes = []
        while isinstance(node, ast.Attribute):
            attributes.append(node.attr)
            node = node.value
        if not isinstance(node, ast.Name) or self.scope_of(node.id):
            return MISSING
        value = self.read_host(node.id, watch=False)
        for name in reversed(attributes):
            value = vars(value).get(name, MISSING) if isinstance(value, ModuleType) else MISSING
        return value


def _is_settled(module: str | None) -> bool:
    """Nobody assigns the names of these packages, which spares each launch a look at them."""
    return package_of(module) in ("tilec", "math", "operator", "numpy", "torch")


def usable(value: Any) -> Any:
    if isinstance(value, Unusable):
        raise TileTypeError(value.message, hint=value.hint)
    return value
