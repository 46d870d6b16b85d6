"""Split PTX text into functions, declarations and statements.

Operands stay as text, because their meaning depends on the opcode. For example,
`@!%p1 ld.global.v2.b32 {%r1, %r2}, [%rd1+8];` becomes the guard `!%p1`, the opcode
`ld.global.v2.b32`, and the operands `{%r1,%r2}` and `[%rd1+8]`.
"""

import codecs
import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tilec.sim.errors import SimError, Site, Source
from tilec.sim.ptx.types import BITS


class Operation(NamedTuple):
    site: Site
    guard: str | None
    operands: list[str]
    message: str = ""  # of a promise


class Label(NamedTuple):
    name: str


class JumpTable(NamedTuple):
    name: str
    labels: list[str]


class Registers(NamedTuple):
    """A `.reg` declaration. A name such as `%r<8>` stands for `%r0` to `%r7`."""

    bits: int
    names: dict[str, int | None]  # each with the count in its angle brackets


class Brace(NamedTuple):
    opens: bool


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: str
    size: int  # in bytes; 0 for dynamic shared memory
    align: int
    initial: list[str]


Statement = Operation | Label | JumpTable | Registers | Brace | Variable


@dataclass(eq=False)
class Function:
    name: str
    is_entry: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]  # `.reqntid 128` and the like
    body: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class Module:
    sm: int = 0  # of the `.target`
    functions: dict[str, Function] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)


PROMISE = "// promise"  # the one comment that has a meaning here
MAX_BRACES = 256
MAX_ALIGNMENT = 1 << 16

# No pattern may go back over a long stretch of text, or reading could take quadratic time. So
# quantifiers are possessive, and a string, comment or bracket with no end takes all that is left.
# Groups are atomic, and not possessive: before 3.11.5, Python matches `(?:...)*+` wrongly.
_STRING = r'"(?>(?:[^"\\\n]|\\.)*)"?'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_FILE = re.compile(rf"\.file\s++(\d{{1,9}})\s++({_STRING})(?:[ \t]++({_STRING}))?")
_LINKAGE = r"(?>(?:\.(?:visible|extern|weak|common)\s++)*)"
_STATEMENT = re.compile(
    rf"""\s*+(?:
      (?P<operation>(?:@(?P<guard>!?[%\w$]++)\s++)?
          (?P<opcode>[a-z]\w*+(?>(?:\.\w++(?:::\w++)*){{0,24}}))(?![$.]|\s*+:)(?P<operands>[^;]*+);)
    | (?P<promise>(?P<test>//\ promise[.\w]{{0,40}}+)(?P<promised>[^;\n]*+);(?P<message>[^\n]*+))
    | \.loc\s++(?P<loc>\d++\s++\d++\s++\d++)[^\n]*
    | (?P<table>(?P<table_name>[%\w$]++)\s*+:\s*+\.branchtargets(?P<labels>[^;]*+);?)
    | (?P<label>[%\w$]++)\s*+:
    | (?P<brace>[{{}}])
    | \.reg\s++\.(?P<registers>[^;]*+);
    | \.target\s++sm_(?P<target>\d++)[^\n]*
    | (?P<ignored>\.(?:version|address_size\s++64|file)\b[^\n]*
          | \.pragma\s[^;]*+; | \.section\s[^{{]*+\{{[^}}]*+\}})
    | {_LINKAGE}\.(?P<function>(?:entry|func)\b[^{{;]*+[{{;])
    | {_LINKAGE}(?P<variable>\.(?:shared|local|const|global|param)\b[^;]*+);
    | (?P<unknown>\S[^\n]*)
    )""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"\[[^\]]*+\]?|\{[^}]*+\}?|\([^)]*+\)?[^,]*+|[^,]++")
_HEADER = re.compile(
    r"(entry|func)\s*+(?:\(([^)]*+)\))?\s*+([%\w$]++)\s*+(?:\(([^)]*+)\))?([^()]*+)"
)
_VARIABLE = re.compile(
    r"((?>(?:\.\w++(?:\s++\d++)?\s*+)+))([%\w$]++)\s*+((?>(?:\[\d*+\]\s*+){0,16}))(?:=(.*))?",
    re.DOTALL,
)
_DIRECTIVES = {"reqntid", "maxntid", "minnctapersm", "maxnctapersm", "maxnreg", "noreturn"}
_DIRECTIVES |= {"explicitcluster", "reqnctapercluster", "maxclusterrank"}


def parse(text: str) -> Module:
    text = _COMMENT.sub(_blank_comment, text)
    files = {int(number): _path(parts) for number, *parts in _FILE.findall(text)}
    module = Module()
    body: list[Statement] = []
    source: Source | None = None
    depth, line, position = 0, 1, 0
    for match in _STATEMENT.finditer(text.rstrip()):
        kind = match.lastgroup or ""
        start, content = match.start(kind), match[kind]
        line += text.count("\n", position, start)
        position = start
        try:
            if kind == "operation" and depth:
                site = Site(line, match["opcode"], source)
                body.append(Operation(site, match["guard"], split(match["operands"])))
            elif kind == "promise" and depth:
                site, message = Site(line, match["test"], source), match["message"].strip()
                body.append(Operation(site, None, split(match["promised"]), message))
            elif kind == "loc":
                file, row, column = map(_number, content.split())
                source = (files[file], row, column) if row and file in files else None
            elif kind == "target":
                module.sm = _number(content)
            elif kind == "label" and depth:
                body.append(Label(content))
            elif kind == "table" and depth:
                body.append(JumpTable(match["table_name"], split(match["labels"])))
            elif kind == "brace" and depth:
                depth += 1 if content == "{" else -1
                if depth > MAX_BRACES:
                    raise SimError(f"braces are nested more than {MAX_BRACES} deep")
                if depth:
                    body.append(Brace(content == "{"))
            elif kind == "registers" and depth:
                body.append(_registers(content))
            elif kind == "variable":
                (body if depth else module.variables).append(_variable(content))
            elif kind == "function" and not depth:
                if content.endswith("{"):
                    function = _function(content[:-1])
                    module.functions[function.name] = function
                    body, depth, source = function.body, 1, None
            elif kind != "ignored":
                raise SimError(f"cannot read `{content[:60].strip()}`")
        except SimError as error:
            raise error.at(Site(line, "", source)) from None
    if depth:
        raise SimError("the text ends inside a function", line)
    return module


def split(operands: str) -> list[str]:
    """Split at the commas outside brackets, and drop all spaces."""
    return _OPERAND.findall("".join(operands.split()))


def _number(digits: str) -> int:
    if len(digits) > 20:
        raise SimError(f"the number {digits[:20]}... is too large")
    return int(digits)


def _blank_comment(match: re.Match[str]) -> str:
    unclosed = match[0].startswith("/*") and not match[0].endswith("*/", 2)
    kept = unclosed or match[0].startswith(('"', f"{PROMISE}."))
    return match[0] if kept else "\n" * match[0].count("\n")


def _path(quoted: list[str]) -> str:
    """Join a `.file`'s folder and name. LLVM writes bytes outside ASCII as octal escapes."""
    text = "/".join(part[1:-1] for part in quoted if part)
    unescaped = codecs.decode(text.encode(errors="replace"), "unicode_escape", "replace")
    return unescaped.encode("latin-1", "replace").decode(errors="replace")


def _registers(text: str) -> Registers:
    match = re.fullmatch(r"(\w++)([%\w$<>,\s]++)", text)
    if not match or match[1] not in BITS:
        raise SimError(f"cannot read the register declaration `.{text[:60]}`")
    names = (name.rstrip(">").partition("<") for name in split(match[2]))
    counts = {name: _number(n) if n.isdecimal() else None for name, _, n in names}
    return Registers(BITS[match[1]], counts)


def _variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text.strip())
    attributes = re.findall(r"\.(\w+)(?:\s+(\d+))?", match[1]) if match else []
    types = [name for name, _ in attributes if BITS.get(name, 0) >= 8]
    if not match or len(types) != 1 or attributes[0][0] == "reg":
        raise SimError(f"cannot read the declaration `{text.strip()[:60]}`")
    names = dict(attributes)
    element = BITS[types[0]] // 8 * (4 if "v4" in names else 2 if "v2" in names else 1)
    initial = split(re.sub("[{}]", "", match[4] or ""))
    extents = re.findall(r"\[(\d*)\]", match[3])
    count = math.prod(_number(n) if n else len(initial) for n in extents)
    # After `.ptr`, the alignment is that of the memory pointed at.
    align = element if "ptr" in names else _number(names.get("align") or str(element))
    if align.bit_count() != 1 or align > MAX_ALIGNMENT:
        raise SimError(f"an alignment must be a power of two up to {MAX_ALIGNMENT}, not {align}")
    return Variable(match[2], attributes[0][0], types[0], element * count, align, initial)


def _function(header: str) -> Function:
    match = _HEADER.fullmatch(header)
    if not match:
        raise SimError("cannot read the function's header")
    kind, results, name, parameters, tail = match.groups("")
    directives = {}
    for directive, numbers in re.findall(r"\.(\w+)([\d,\s]*)", tail):
        if directive not in _DIRECTIVES:
            raise SimError(f"the directive .{directive} is not supported")
        directives[directive] = tuple(map(_number, re.findall(r"\d+", numbers)))
    outputs, inputs = (
        [_variable(item) for item in items.split(",") if item.strip()]
        for items in (results, parameters)
    )
    return Function(name, kind == "entry", outputs, inputs, directives)
