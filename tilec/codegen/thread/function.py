"""Builds a thread's program.

A pure instruction is made once, and placed outside the loops that it does not depend on. One
that nothing uses is never printed. So a lowering may ask for an address or a bounds test wherever
it needs one, and LLVM's middle end need not run.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilec.codegen.layout.shared import Buffer
from tilec.codegen.thread.code import (
    INTEGER_BITS,
    Barrier,
    Branch,
    Loop,
    Reg,
    Scope,
    Touch,
)
from tilec.ir.errors import Loc, TileValueError

CONSTRAINTS = {
    "i1": "b",
    "i16": "h",
    "i32": "r",
    "i64": "l",
    "float": "f",
    "double": "d",
    "ptr": "l",
}
MAX_INSTRUCTIONS = 250_000  # Of one thread, after unrolling. It bounds the time of LLVM and ptxas.
Code = Callable[[], Sequence[Reg] | None]


class Function:
    def __init__(self, root: Scope) -> None:
        self.root = self.scope = root
        self.params: list[str] = []
        self.declarations: dict[str, str] = {}  # Module-level LLVM, by name.
        self.libdevice: dict[str, int] = {}  # How often each of its functions is called.
        self.loc: Loc | None = None
        self._known: dict[Hashable, Reg] = {}
        self._instructions = 0
        self._tested: list[Reg] = []  # The conditions that hold in the code being built.

    def const(self, type: str, value: Any) -> Reg:
        """A float must be one that its type holds exactly."""
        if bits := INTEGER_BITS.get(type):
            half = 2 ** (bits - 1)
            value = int(value) & 1 if bits == 1 else (int(value) + half) % (2 * half) - half
            text = str(value)
        else:
            text = "0x" + struct.pack(">d", value).hex()
        if (found := self._known.get((type, text))) is None:
            found = self._known[type, text] = Reg(type, "constant", text, (), self.root)
            found.value = value
            if bits:
                found.low = found.high = value
        return found

    def literal(self, type: str, text: str) -> Reg:
        """An operand that no instruction makes, such as a global's address."""
        return self._known.setdefault((type, text), Reg(type, "literal", text, (), self.root))

    def param(self, type: str, attributes: str = "") -> Reg:
        name = f"%p{len(self.params)}"
        self.params.append(f"{type} {attributes} {name}")
        return self.literal(type, name)

    def pure(self, type: str, op: str, text: str, *args: Reg, value: Any = None) -> Reg:
        found = self._known.get((text, args))
        if found is not None and found.scope.is_open:
            return found
        scope = self.scope
        if scope.outside_loops:
            depth = max((x.scope.depth for x in args), default=0)
            for outer in scope.outside_loops:
                if outer.depth >= depth:
                    scope = outer
        reg = self._known[text, args] = Reg(type, op, text, args, scope)
        reg.value = value
        return self._append(reg)

    def _append(self, reg: Reg) -> Reg:
        self._instructions += max(reg.text.count(";"), 1)  # Inline PTX may hold many.
        if self._instructions > MAX_INSTRUCTIONS:
            raise TileValueError(
                f"the kernel needs more than {MAX_INSTRUCTIONS:,} instructions in each thread",
                hint="loop with `range` in place of `static_iter`, or use smaller tiles",
            )
        reg.scope.items.append(reg)
        return reg

    def is_invariant(self, x: Reg) -> bool:
        """Whether `x` is made outside the loop that is being built, if there is one."""
        outside = self.scope.outside_loops
        return bool(outside) and x.scope.depth <= outside[0].depth

    def pinned(self, type: str, text: str, *args: Reg, effect: bool = True) -> Reg:
        """An instruction that stays where it is. Without an `effect`, it goes if it is unused."""
        reg = Reg(type, "effect" if effect else "pinned", text, args, self.scope)
        reg.loc = self.loc
        return self._append(reg)

    def call(self, type: str, name: str, *args: Reg) -> Reg:
        """Call a pure intrinsic or libdevice function."""
        listed = ", ".join(f"{x.type} {{}}" for x in args)
        return self.pure(type, "call", f"call {type} @{name}({listed})", *args)

    def asm(
        self,
        code: str,
        *inputs: Reg,
        gives: Sequence[str] = (),
        updates: Sequence[Reg] = (),
        kind: str = "effect",
        when: Reg | None = None,
    ) -> list[Reg]:
        """Inline PTX. `$0`, `$1`, ... are what it `gives` or `updates`, and then the inputs.

        `kind` is "effect", "read" (stays in order, but goes if unused) or "pure". With `when`, the
        code is one instruction, and runs only in the threads where that is true.
        """
        outputs = [*gives, *(x.type for x in updates)]
        if when is not None and not (when.is_constant and when.value):
            code, inputs = f"@${len(outputs) + len(inputs)} {code}", (*inputs, when)
        constraints = [
            *("=" + CONSTRAINTS[t] for t in outputs),
            *(CONSTRAINTS[x.type] for x in inputs),
            *(str(len(gives) + i) for i in range(len(updates))),
        ]
        args = (*inputs, *updates)
        type = self._struct(outputs) if len(outputs) > 1 else outputs[0] if outputs else "void"
        code = code.replace("{", "{{").replace("}", "}}").replace("\n", "\\0A\\09")
        listed = ", ".join(f"{x.type} {{}}" for x in args)
        # Without `convergent`, LLVM may copy a barrier or a shuffle into both arms of a branch.
        flag = "" if kind == "pure" else "sideeffect "
        text = f'call {type} asm {flag}"{code}", "{",".join(constraints)}"({listed}) convergent'
        if kind == "pure":
            call = self.pure(type, "asm", text, *args)
        else:
            call = self.pinned(type, text, *args, effect=kind == "effect")
        if len(outputs) < 2:
            return [call][: len(outputs)]
        return [
            self.pure(t, "field", f"extractvalue {type} {{}}, {i}", call)
            for i, t in enumerate(outputs)
        ]

    def compute(self, type: str, code: str, *inputs: Reg) -> Reg:
        """One pure PTX instruction with one result."""
        return self.asm(code, *inputs, gives=[type], kind="pure")[0]

    def _struct(self, types: list[str]) -> str:
        """Naming the type of a 128-register result makes the text several times shorter."""
        name = f"%{types[0]}x{len(types)}" if len(set(types)) == 1 else "%" + ".".join(types)
        self.declarations[name] = f"{name} = type {{{', '.join(types)}}}"
        return name

    def string(self, text: str) -> Reg:
        """The generic address of a NUL-terminated copy of `text`."""
        data = text.encode(errors="backslashreplace") + b"\0"
        name, escaped = f"@tilec_text{len(self.declarations)}", "".join(f"\\{b:02X}" for b in data)
        self.declarations[name] = (
            f'{name} = private addrspace(1) constant [{len(data)} x i8] c"{escaped}"'
        )
        return self.literal("ptr", f"addrspacecast (ptr addrspace(1) {name} to ptr)")

    def stack(self, type: str) -> Reg:
        """Local memory for one value, reserved on entry."""
        self.root.items.insert(0, reg := Reg("ptr", "pinned", f"alloca {type}", (), self.root))
        return reg

    def address_of(self, buffer: Buffer) -> Reg:
        """A buffer's shared address; its offset is filled in when the text is written."""
        if (found := self._known.get(buffer)) is None:
            found = self._known[buffer] = Reg("i32", "buffer", "", (), self.root)
            found.value, found.low, found.high = buffer, 0, 1 << 24
            self.root.items.append(found)
        return found

    def touch(
        self, memory: Buffer | frozenset[Hashable], *, writes: bool, owner: Hashable = None
    ) -> None:
        self.scope.items.append(Touch(memory, writes, owner))

    def finish(self, buffer: Buffer, *, writes: bool, owner: Hashable = None) -> None:
        self.scope.items.append(Touch(buffer, writes, owner, finishes=True))

    def barrier(self) -> None:
        self.scope.items.append(self.scope.barrier)

    def _nested(self, outside_loops: tuple[Scope, ...], barrier: Barrier | None = None) -> Scope:
        outer = self.scope
        return Scope(outer.emitter, barrier or outer.barrier, outer.depth + 1, outside_loops)

    def _run(self, scope: Scope, code: Code) -> Sequence[Reg]:
        outer, self.scope = self.scope, scope
        results = code()
        self.scope, scope.is_open = outer, False
        return results or ()

    def branch(
        self,
        condition: Reg,
        then: Code,
        otherwise: Code = tuple,
        barriers: Sequence[Barrier | None] = (None, None),
    ) -> list[Reg]:
        """With `barriers`, whole warps take each side, and meet at a barrier of their own."""
        if condition in self._tested:
            condition = self.const("i1", True)
        if condition.is_constant:
            return list((then if condition.value else otherwise)() or ())
        scopes = [self._nested(self.scope.outside_loops, barrier) for barrier in barriers]
        self._tested.append(condition)
        if_true = self._run(scopes[0], then)
        self._tested.pop()
        pairs = zip(if_true, self._run(scopes[1], otherwise), strict=True)
        results, phis = [], []
        for x, y in pairs:
            if x is not y:
                phis.append(phi := Reg(x.type, "phi", "", (x, y), self.scope))
                phi.low, phi.high = min(x.low, y.low), max(x.high, y.high)
            results.append(x if x is y else phis[-1])
        self.scope.items.append(Branch(condition, scopes, phis))
        return results

    def repeat(
        self,
        first: Sequence[Reg],
        body: Callable[..., Sequence[Reg]],
        *,
        hoist: bool = True,
        unroll: bool = True,
    ) -> list[Reg]:
        """A loop of at least one trip. `body` returns (again, *next), and the last next is given.

        `hoist=False` keeps invariant code inside, where it holds no register across inner loops.
        """
        scope = self._nested((self.scope, *self.scope.outside_loops) if hoist else ())
        phis = [Reg(x.type, "phi", "", (), scope) for x in first]
        again, *following = self._run(scope, lambda: body(*phis))
        for phi, start, then in zip(phis, first, following, strict=True):
            phi.args = (start, then)
        self.scope.items.append(Loop(again, [scope], phis, unroll))
        # A new name, so that code after the loop does not see the inside of a closed scope.
        return [
            x if x.scope.is_open else Reg(x.type, "alias", "", (x,), self.scope) for x in following
        ]
