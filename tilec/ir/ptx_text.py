"""Reads the text of inline PTX, and refuses what is not a pure function of its operands.

The compiler may compute an element in any thread, in several, early, or not at all. So the text may
only compute, with its operands and the registers and labels that it declares. What passes is
written anew from its tokens, without comments, so nothing else of it reaches LLVM. Whether each
instruction is well formed is left to the assembler.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tilec.ir.errors import TileSyntaxError

MAX_LENGTH, MAX_DEPTH, MAX_REGISTERS = 65536, 64, 4096
# Each result is an op that takes every input, so the work grows with the square.
MAX_OPERANDS = 256
OPERAND = "%tilec_operand"  # With its number, the register that stands for each operand.

_ARITHMETIC = """abs add addc and bfe bfi bfind bmsk brev clz cnot copysign cos cvt div dp2a dp4a
    ex2 fma fns lg2 lop3 mad mad24 madc max min mov mul mul24 neg not or popc prmt rcp rem rsqrt sad
    selp set setp shf shl shr sin slct sqrt sub subc szext tanh testp vmad vshl vshr xor"""
_VIDEO = "vadd vsub vavrg vabsdiff vmin vmax vset"
PURE = {"bra", *_ARITHMETIC.split(), *(x + n for x in _VIDEO.split() for n in ("", "2", "4"))}

_NAME = r"(?:[A-Za-z][\w$]*+|[_$%][\w$]++)"
_COMMENT = re.compile(r"//[^\n]*+|/\*.*?\*/|(?P<open>/\*.*)", re.DOTALL)
_STATEMENT = re.compile(
    rf"""\s*+(?:
      (?P<brace>[{{}}])
    | (?P<label>{_NAME})\s*+:(?!:)
    | \.reg\s*+(?P<type>(?:\.\w++\s*+){{1,2}})(?P<names>[^;]*+);
    | (?P<guard>@\s*+!?\s*+[%\w$]++\s*+)?(?P<opcode>[a-z]\w*+(?>(?:\.\w++(?:::\w++)*)*))
      (?P<operands>[^;]*+);
    | (?P<unknown>\S[^\n]*+)
    )""",
    re.VERBOSE | re.ASCII,
)
_DECLARED = re.compile(rf"\s*+({_NAME})\s*+(?:<\s*+(\d{{1,9}})\s*+>\s*+)?", re.ASCII)
_BALANCED = re.compile(r"(?>(?:[^{}]|\{[^{}]*+\})*)")
_FIRST_OPERAND = re.compile(r"\A(?>(?:[^{},]|\{[^{}]*+\})*)")
_TOKEN = re.compile(
    rf"%(?P<operand>\d{{1,9}})(?![\w$])|\d[\w.]*+|\.\w++|(?P<name>{_NAME})|[-+*/~!&|^<>=?:,(){{}}_@]"
    r"|(?P<stray>\S)",
    re.ASCII,
)


@dataclass
class _Scope:
    """What one pair of braces declares and uses."""

    declared: set[str] = field(default_factory=set)
    used: dict[str, None] = field(default_factory=dict)  # In order.


def _refuse(problem: str, hint: str | None = None) -> TileSyntaxError:
    return TileSyntaxError(f"the inline PTX {problem}", hint=hint)


def _quoted(text: str) -> str:
    return ascii(" ".join(text.split())[:60])


def _statements(text: str, results: int, inputs: int) -> tuple[str, ...]:
    """The checked text, in which each operand has become an `OPERAND`."""
    if len(text) > MAX_LENGTH:
        raise _refuse(f"has more than {MAX_LENGTH:,} characters")
    if results + inputs > MAX_OPERANDS:
        raise _refuse(f"has more than {MAX_OPERANDS} registers as results and inputs")
    if any(comment["open"] for comment in _COMMENT.finditer(text)):
        raise _refuse("has a comment that never ends")
    reader = _Reader(results + inputs)
    found = tuple(reader.read(_COMMENT.sub(" ", text).replace("%%", "%")))
    if unwritten := set(range(results)) - reader.written:
        hint = "results come first, and then inputs"
        raise _refuse(f"never writes its result %{min(unwritten)}", hint)
    return found


@functools.lru_cache(maxsize=256)
def wrapped(text: str, results: tuple[str, ...], inputs: tuple[str, ...]) -> str:
    """The text in a scope of its own, between copies from and to `$0`, `$1` and so on.

    `results` and `inputs` are types, such as "b32". Thanks to the copies, the text may overwrite an
    input, or write a result before it has read every input. A result starts as zero.
    """
    own, lines = _statements(text, len(results), len(inputs)), ["{"]
    for i, type in enumerate([*results, *inputs]):
        first = "0" if i < len(results) else f"${i}"
        lines += [f".reg .{type} {OPERAND}{i};", f"mov.{type} {OPERAND}{i}, {first};"]
    lines += ["{", *(line.replace("$", "$$") for line in own), "}"]
    lines += [f"mov.{type} ${i}, {OPERAND}{i};" for i, type in enumerate(results)]
    return "\n".join([*lines, "}"])


class _Reader:
    def __init__(self, operands: int) -> None:
        self.operands, self.registers = operands, 0
        self.written: set[int] = set()
        self.scopes, self.has_carry = [_Scope()], False

    def read(self, text: str) -> Iterator[str]:
        for match in _STATEMENT.finditer(text.rstrip(" \t\n\r\f\v")):
            if match["brace"]:
                self._brace(match["brace"] == "{")
                yield match["brace"]
            elif match["label"]:
                self._declare(match["label"])
                yield f"{match['label']}:"
            elif match["type"]:
                names = ", ".join(map(self._register, match["names"].split(",")))
                yield f".reg {' '.join(match['type'].split())} {names};"
            elif match["opcode"]:
                yield self._instruction(match["guard"] or "", match["opcode"], match["operands"])
            elif (rest := match["unknown"]).startswith(".") and not rest.startswith(".reg"):
                raise _refuse(f"has the directive {_quoted(rest)}", "it may use only .reg")
            else:
                raise _refuse(f"cannot be read at {_quoted(rest)}", "end each statement with ;")
        if len(self.scopes) > 1:
            raise _refuse("has a { that it never closes")
        if undeclared := self._close():
            raise _refuse(
                f"uses {undeclared[0][:60]}, which it does not declare",
                "declare a register with .reg; special registers such as %laneid are refused, as "
                "any thread may compute an element",
            )

    def _brace(self, opens: bool) -> None:
        if opens and len(self.scopes) > MAX_DEPTH:
            raise _refuse(f"nests braces more than {MAX_DEPTH} deep")
        if opens:
            self.scopes.append(_Scope())
        elif len(self.scopes) == 1:
            raise _refuse("has a } that it never opened")
        else:
            outer = self._close()
            self.scopes[-1].used |= dict.fromkeys(outer)

    def _close(self) -> list[str]:
        """End a scope, and give the names that it takes from outside."""
        scope = self.scopes.pop()
        return [name for name in scope.used if name not in scope.declared]

    def _declare(self, name: str) -> None:
        if name.startswith(OPERAND) or re.match(r"%\d", name):
            raise _refuse(f"declares {name[:60]}, which is the name of an operand")
        self.scopes[-1].declared.add(name)

    def _register(self, text: str) -> str:
        if not (match := _DECLARED.fullmatch(text)):
            raise _refuse(
                f"declares {_quoted(text)}, which is no name", "end each statement with ;"
            )
        name, count = match.groups()
        self.registers += int(count or 1)
        if self.registers > MAX_REGISTERS:
            raise _refuse(f"declares more than {MAX_REGISTERS:,} registers")
        for each in [name] if count is None else (f"{name}{i}" for i in range(int(count))):
            if each in self.scopes[-1].used:  # Until here, it would have meant something outside.
                raise _refuse(f"uses {each[:60]} before it declares it")
            self._declare(each)
        return name if count is None else f"{name}<{count}>"

    def _instruction(self, guard: str, opcode: str, operands: str) -> str:
        name, *modifiers = opcode.split(".")
        if name not in PURE:
            hint = "it may not touch memory, wait for or talk to other threads, call or return"
            raise _refuse(f"has {name[:60]}, which is not an instruction that only computes", hint)
        if name in ("addc", "subc", "madc") and not self.has_carry:
            raise _refuse(f"has {name}, but has set no carry flag before it")
        self.has_carry |= "cc" in modifiers
        if not _BALANCED.fullmatch(operands):
            raise _refuse(
                f"has unmatched braces in {_quoted(operands)}", "end each statement with ;"
            )
        targets = _FIRST_OPERAND.findall(operands)[0]
        self.written.update(map(int, re.findall(r"%(\d{1,9})", targets)))
        condition, arguments = (
            " ".join(_TOKEN.sub(self._token, x).split()) for x in (guard, operands)
        )
        return f"{condition} {opcode} {arguments};".lstrip()

    def _token(self, match: re.Match[str]) -> str:
        if match["stray"]:
            hint = "operands are written %0, %1 and so on, and memory is out of reach"
            raise _refuse(f"has a stray {match[0]!a}", hint)
        if match["operand"]:
            if (number := int(match["operand"])) >= self.operands:
                raise _refuse(f"uses %{number}, but its operands are %0 to %{self.operands - 1}")
            return f"{OPERAND}{number}"
        if match["name"] and match["name"] != "WARP_SZ":
            self.scopes[-1].used[match["name"]] = None
        return match[0]
