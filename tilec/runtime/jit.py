"""Compiles a small part of Python to the host's machine code, so that tilec needs no C compiler.

Every value is one 64-bit word: a signed integer or an address. The language has:

    assignment, if, for over range, return    as in Python
    + - * & ^ >>                              on words, wrapping round
    and, or, not, one comparison              in a condition
    assert, except AssertionError, raise      as in Python, across calls too, but with no message
    p[i]                                      word number i at the address p
    p.name                                    the word that a record class declares as `name`
    stack(n)                                  the address of n words, until the function returns
    f(...)                                    a call of a compiled function or of a C function

An expression with no variable or call in it is evaluated once, by Python. It gives an integer, the
address of a C function, or the address of any other object, for the C API of CPython.
"""

import ast
import ctypes
import functools
import inspect
import sys
from collections.abc import Callable, Container, Iterable
from types import ModuleType
from typing import Any, NamedTuple, Self

from tilec.runtime import cache

Word = Any
WORD = 8
_FAILED = -(2**63)  # What a function returns after a failed `assert`.
_ARITHMETIC = {"Add": "add", "Sub": "sub", "Mult": "mul", "BitAnd": "and", "BitXor": "xor"}
_ARITHMETIC |= {"RShift": "ashr"}
_COMPARISONS = {"Eq": "eq", "NotEq": "ne", "Lt": "slt", "LtE": "sle", "Gt": "sgt", "GtE": "sge"}
_COMPARISONS |= {"Is": "eq", "IsNot": "ne"}
_FAST_CALL = 0x80  # CPython's METH_FASTCALL: the function takes `self`, an array and its length.
_in_use: list[Any] = []  # The machine code, and the objects whose addresses it holds.

# Only compiled code calls these. `int32` widens the result of a C function that returns an `int`.
stack: Any = None
int32: Any = None


class Block(bytes):
    """Words for compiled code to read, such as a record's fields. None is 0, and a tuple or a list
    becomes the address of a block of its own. It keeps alive all that it points to.
    """

    values: list[Any]

    def __new__(cls, values: Iterable[Any]) -> Self:
        values = [cls(x) if isinstance(x, tuple | list) else 0 if x is None else x for x in values]
        block = super().__new__(cls, pack(map(_word, values)))
        block.values = values
        return block


def pack(words: Iterable[int]) -> bytes:
    return b"".join([int(x).to_bytes(WORD, sys.byteorder, signed=x < 0) for x in words])


def _word(value: Any) -> int:
    if isinstance(value, Block | ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return ctypes.cast(value, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
    return int(value) if isinstance(value, int) else id(value)


def compile_modules(*modules: ModuleType, **names: Any) -> Callable[[str, Any], Callable[..., Any]]:
    """Compile every function of `modules`, with `names` among their globals. Classes are records.

    The result makes a Python function of one that takes `(self, args, count)`, given its `self`.
    """
    import llvmlite.binding as ll

    nodes = [(node, x) for x in modules for node in ast.parse(inspect.getsource(x)).body]
    records = [getattr(x, node.name) for node, x in nodes if isinstance(node, ast.ClassDef)]
    numbered = [pair for record in records for pair in enumerate(inspect.get_annotations(record))]
    functions = {node.name: (node, x) for node, x in nodes if isinstance(node, ast.FunctionDef)}
    shared = _Module({}, {name: number for number, name in numbered}, functions, {})
    assert len(shared.fields) == len(numbered), "two records have a field of one name"
    lines = [
        _Function(node, shared._replace(scope=vars(x) | names)).text
        for node, x in functions.values()
    ]
    for symbol, value in shared.symbols.items():
        lines.append(f'@"{symbol}" = external global [0 x i8]')
        ll.add_symbol(symbol, _word(value))

    ll.initialize_native_target()
    ll.initialize_native_asmprinter()
    machine = ll.Target.from_triple(ll.get_process_triple()).create_target_machine(jit=True)
    context, text = ll.create_context(), "\n".join(lines)
    key = cache.digest(text, machine.triple, ll.llvm_version_info)
    if (code := cache.read("launcher", key)) is None:
        parsed = ll.parse_assembly(text, context)
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        passes = ll.create_pass_builder(machine, ll.create_pipeline_tuning_options(2))
        passes.getModulePassManager().run(parsed, passes)
        cache.write("launcher", key, code := machine.emit_object(parsed))
    engine = ll.create_mcjit_compiler(ll.parse_assembly("", context), machine)
    engine.add_object_file(ll.ObjectFileRef.from_data(code))
    engine.finalize_object()

    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, *[ctypes.py_object] * 2)
    new_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))

    @functools.cache
    def definition(name: str) -> Block:
        """A PyMethodDef, with an empty name."""
        return Block([[0], engine.get_function_address(f"tilec.{name}"), _FAST_CALL, None])

    _in_use.append((context, shared, definition))
    return lambda name, self: new_function(definition(name), self, __name__)


class _Module(NamedTuple):
    scope: dict[str, Any]
    fields: dict[str, int]
    functions: Container[str]
    symbols: dict[str, Any]  # Addresses differ by process, so the code only names what has one.


class _Function:
    """Writes one function as LLVM text. Each variable is a word on the stack."""

    def __init__(self, node: ast.FunctionDef, module: _Module) -> None:
        self.module = module
        parameters = [arg.arg for arg in node.args.args]
        self.variables = module.scope[node.name].__code__.co_varnames
        self.allocations = [f"%{name} = alloca i64" for name in self.variables]
        self.lines = [f"store i64 %{name}.given, ptr %{name}" for name in parameters]
        self.on_failure = ".failed"  # The label of the innermost `except`.
        self.run(node.body[1:] if ast.get_docstring(node) else node.body)
        linkage = "" if parameters[1:] == ["args", "count"] else "internal"
        given = ", ".join(f"i64 %{name}.given" for name in parameters)
        head = f"define {linkage} i64 @tilec.{node.name}({given}) {{"
        ends = ["ret i64 0", ".failed:", f"ret i64 {_FAILED}", "}"]
        self.text = "\n".join([head, *self.allocations, *self.lines, *ends])

    def emit(self, instruction: str) -> str:
        self.lines.append(f"%.{len(self.lines)} = {instruction}")
        return f"%.{len(self.lines) - 1}"

    def labels(self, *names: str) -> list[str]:
        self.lines.append(f"; {' '.join(names)}")  # No later label can have this line's number.
        return [f".{name}{len(self.lines)}" for name in names]

    def jump(self, target: str, then: str) -> None:
        """End this basic block, and begin the one named `then`."""
        self.lines += [f"br label %{target}", f"{then}:"]

    def branch(self, test: ast.expr, yes: str, no: str, then: str) -> None:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                self.branch(operand, no, yes, then)
            case ast.BoolOp(op, [first, *rest]) if rest:
                (undecided,) = self.labels("next")
                targets = (undecided, no) if isinstance(op, ast.And) else (yes, undecided)
                self.branch(first, *targets, undecided)
                self.branch(ast.BoolOp(op, rest) if rest[1:] else rest[0], yes, no, then)
            case ast.Compare(left, [op], [right]):
                condition = _COMPARISONS[type(op).__name__]
                self.compare(
                    f"{condition} i64 {self.value(left)}, {self.value(right)}", yes, no, then
                )
            case _:
                self.compare(f"ne i64 {self.value(test)}, 0", yes, no, then)

    def compare(self, comparison: str, yes: str, no: str, then: str) -> None:
        holds = self.emit(f"icmp {comparison}")
        self.lines += [f"br i1 {holds}, label %{yes}, label %{no}", f"{then}:"]

    def store(self, word: str, target: ast.expr) -> None:
        self.lines.append(f"store i64 {word}, ptr {self.pointer(target)}, align 1")

    def run(self, body: list[ast.stmt]) -> None:
        for node in body:
            first, second, end = self.labels("first", "second", "end")
            match node:
                case ast.Assign([target], value):
                    self.store(self.value(value), target)
                case ast.AugAssign(target, op, value):
                    self.store(self.value(ast.BinOp(target, op, value)), target)
                case ast.AnnAssign(value=None):
                    pass
                case ast.Expr(value):
                    self.value(value)
                case ast.Return(value) if value:
                    self.lines += [f"ret i64 {self.value(value)}", f"{end}:"]
                case ast.Assert(test):
                    self.branch(test, end, self.on_failure, end)
                case ast.Raise(None):
                    self.jump(self.on_failure, end)
                case ast.If(test, taken, otherwise):
                    self.branch(test, first, second, first)
                    self.run(taken)
                    self.jump(end, second)
                    self.run(otherwise)
                    self.jump(end, end)
                case ast.For(counter, ast.Call(ast.Name("range"), bounds), repeated, []):
                    given = [self.value(bound) for bound in bounds]
                    start, stop, step = ["0", *given, "1"] if len(given) == 1 else [*given, "1"][:3]
                    self.store(start, counter)
                    self.jump(first, first)
                    self.compare(f"slt i64 {self.value(counter)}, {stop}", second, end, second)
                    self.run(repeated)
                    self.store(self.emit(f"add i64 {self.value(counter)}, {step}"), counter)
                    self.jump(first, end)
                case ast.Try(tried, [handler], [], []):
                    outer, self.on_failure = self.on_failure, second
                    self.run(tried)
                    self.on_failure = outer
                    self.jump(end, second)
                    self.run(handler.body)
                    self.jump(end, end)
                case _:
                    raise SyntaxError(f"cannot compile {ast.unparse(node)}")

    def pointer(self, node: ast.expr) -> str:
        match node:
            case ast.Name(name):
                return f"%{name}"
            case ast.Attribute(base, name):
                index = str(self.module.fields[name])
            case ast.Subscript(base, number):
                index = self.value(number)
            case _:
                raise SyntaxError(f"cannot compile {ast.unparse(node)}")
        return self.emit(f"getelementptr i64, ptr {self.address(base)}, i64 {index}")

    def address(self, node: ast.expr) -> str:
        return self.emit(f"inttoptr i64 {self.value(node)} to ptr")

    def varies(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self.variables
        return isinstance(node, ast.Call) or any(map(self.varies, ast.iter_child_nodes(node)))

    def value(self, node: ast.expr) -> str:
        if not self.varies(node):
            source = ast.unparse(node)
            if isinstance(constant := eval(source, self.module.scope), int):
                return str(int(constant))
            symbol = f"{self.module.scope['__name__']}: {source}"
            self.module.symbols.setdefault(symbol, constant)
            return f'ptrtoint (ptr @"{symbol}" to i64)'
        match node:
            case ast.BinOp(left, op, right):
                instruction = _ARITHMETIC[type(op).__name__]
                return self.emit(f"{instruction} i64 {self.value(left)}, {self.value(right)}")
            case ast.Call(ast.Name("stack"), [count]):
                memory = f"%.memory{len(self.allocations)}"
                self.allocations.append(f"{memory} = alloca i64, i64 {self.value(count)}")
                return self.emit(f"ptrtoint ptr {memory} to i64")
            case ast.Call(ast.Name("int32"), [word]):
                return self.emit(
                    f"sext i32 {self.emit(f'trunc i64 {self.value(word)} to i32')} to i64"
                )
            case ast.Call(function, args):
                return self.call(function, ", ".join(f"i64 {self.value(arg)}" for arg in args))
        return self.emit(f"load i64, ptr {self.pointer(node)}, align 1")

    def call(self, function: ast.expr, args: str) -> str:
        if not (isinstance(function, ast.Name) and function.id in self.module.functions):
            return self.emit(f"call i64 {self.address(function)}({args})")
        result = self.emit(f"call i64 @tilec.{function.id}({args})")
        (passed,) = self.labels("passed")
        self.compare(f"ne i64 {result}, {_FAILED}", passed, self.on_failure, passed)
        return result
