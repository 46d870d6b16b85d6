"""The state of the evaluator, and the loop that drives it.

A rule gives the value of one kind of syntax node. Where it needs that of another node, it is a
generator and asks with `value = yield frame.evaluate(node)`. `run` keeps the waiting generators
on its own stack, so no depth of expression or of inlining can overflow Python's.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FunctionType, GeneratorType, ModuleType
from typing import Any, TypeVar

from tilec.frontend.evaluator.syntax import free_names
from tilec.frontend.evaluator.values import Closure, admit, map_closures, size
from tilec.frontend.limits import MAX_NESTING, MAX_STEPS
from tilec.ir.core import Block, Builder
from tilec.ir.errors import (
    Loc,
    TileError,
    TileInternalError,
    TileSyntaxError,
    TileTypeError,
    TileValueError,
)

Task = Generator[Any, Any, Any]
F = TypeVar("F", bound=Callable[..., Any])
MISSING: Any = object()
RESULT = "return value"  # Not an identifier, so no variable has this name.

_RULES: dict[type, Callable[[Frame, Any], Any]] = {}


def rule(*kinds: type) -> Callable[[F], F]:
    def register(function: F) -> F:
        _RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def run(task: Any) -> Any:
    """Drive a task, and those it waits for, to its result. Anything else is its own result."""
    stack: list[Task] = []
    value = task
    try:
        while True:
            if isinstance(value, GeneratorType):
                stack.append(value)
                value = None
            if not stack:
                return value
            try:
                value = stack[-1].send(value)
            except StopIteration as done:
                stack.pop()
                value = done.value
    except TileError as error:
        error.loc = error.loc or Builder.current().loc
        raise
    except RecursionError:
        raise TileValueError("a value is nested too deeply", Builder.current().loc) from None
    except Exception as error:
        message = f"tilec failed on this line with {type(error).__name__}: {error}"
        raise TileInternalError(message, Builder.current().loc) from error
    finally:
        for waiting in reversed(stack):
            waiting.close()  # This leaves the blocks that they had entered.


class Unusable:
    """Stands in a variable that has no one type, or no value, on all paths. Reading it fails."""

    def __init__(self, message: str, hint: str) -> None:
        self.message, self.hint = message, hint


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
    """What all frames of one kernel share: its use of the limits, and work not to repeat."""

    steps: int = 0
    nesting: int = 0
    checked: set[ast.AST] = field(default_factory=set)  # Functions whose syntax has passed.
    admitted: dict[int, tuple[Any, Any]] = field(default_factory=dict)  # Globals, by identity.

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise TileValueError(
                f"the kernel takes more than {MAX_STEPS} steps to unroll and inline",
                hint="use a range loop in place of static_iter or recursion",
            )

    def hold(self, value: Any) -> Any:
        """Pay for making a tuple or a dataclass, and give it back."""
        self.spend(size(value) // 4)
        return value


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
    loop: Any = None  # The innermost loop around the current statement.

    def evaluate(self, node: ast.AST) -> Any:
        """The value of a node, or a task that gives it."""
        self.job.spend(1)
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

        def capture(closure: Closure) -> Closure:
            if closure.scope is not self:
                return closure
            captured, is_recursive = dict(closure.captured), closure.is_recursive
            for name in free_names(closure.node):
                outer = MISSING if name in captured else self.read(name)
                if isinstance(outer, Closure) and any(
                    outer.node is c.node for c in (closure, *within)
                ):
                    is_recursive |= outer.node is closure.node
                elif outer is not MISSING:
                    captured[name] = self.detach(outer, (closure, *within))
            return replace(closure, scope=self.parent, captured=captured, is_recursive=is_recursive)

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
        value = scope.read(name) if scope else self.host_value(name)
        if value is MISSING:
            state = "is read before it is assigned" if scope else "is not defined"
            raise TileSyntaxError(f"the name {name} {state}")
        if scope:
            return usable(value)
        if id(value) not in self.job.admitted:
            self.job.admitted[id(value)] = value, admit(value)
        return self.job.admitted[id(value)][1]

    def host_value(self, name: str) -> Any:
        """A name from outside the kernel, as Python has it now, or `MISSING`."""
        free = self.host.__code__.co_freevars
        if name not in free:
            return self.host.__globals__.get(name, vars(builtins).get(name, MISSING))
        try:
            return (self.host.__closure__ or ())[free.index(name)].cell_contents
        except ValueError:
            return MISSING

    def resolve(self, node: ast.expr) -> Any:
        """The object that a name like `ct.static_eval` means, found without evaluating code."""
        attributes = []
        while isinstance(node, ast.Attribute):
            attributes.append(node.attr)
            node = node.value
        if not isinstance(node, ast.Name) or self.scope_of(node.id):
            return MISSING
        value = self.host_value(node.id)
        for name in reversed(attributes):
            value = vars(value).get(name, MISSING) if isinstance(value, ModuleType) else MISSING
        return value


def usable(value: Any) -> Any:
    if isinstance(value, Unusable):
        raise TileTypeError(value.message, hint=value.hint)
    return value
