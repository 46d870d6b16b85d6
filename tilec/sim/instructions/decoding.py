"""The tools with which a rule turns one instruction into a step.

A rule takes the modifiers that it understands, and any that are left make the instruction an
error. It then asks for its operands as slots, which always have the width that it asked for.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilec.sim.errors import SimError
from tilec.sim.instructions.names import Register, Scope, Symbol
from tilec.sim.lanes import Array
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.ptx.syntax import Operation, split
from tilec.sim.ptx.types import BITS, UNSIGNED, integer, integer_dtype, literal

SHARED = {"shared": "shared", "shared::cta": "shared", "shared::cluster": "cluster"}
"""The modifiers for shared memory, and the spaces that they name."""


# The operations that a modifier names, on integers.
LOGIC: dict[str, Any] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
REDUCTIONS: dict[str, Any] = {"add": np.add, "min": np.minimum, "max": np.maximum, **LOGIC}


class Modifiers:
    """The dotted parts of an opcode that no rule has taken yet."""

    def __init__(self, opcode: str):
        self.opcode = opcode
        self.name, *self.left = opcode.split(".")

    def take(self, *choices: str) -> str | None:
        for part in self.left:
            if part in choices:
                self.left.remove(part)
                return part
        return None

    def need(self, *choices: str) -> str:
        part = self.take(*choices)
        if part is None:
            raise self.unknown()
        return part

    def need_all(self, *parts: str) -> None:
        for part in parts:
            self.need(part)

    def flag(self, name: str) -> bool:
        return self.take(name) is not None

    def unknown(self) -> SimError:
        return SimError(f"unknown instruction `{self.opcode}`")

    def finish(self) -> None:
        if self.left:
            raise SimError(f"unknown modifier .{self.left[0]} in `{self.opcode}`")


class Together(enum.IntEnum):
    """Which threads must reach an instruction before any of them executes it."""

    NONE = 0
    MEMBERS = 1  # those of a member mask that have not exited
    WARP = 2
    WARPGROUP = 3


class Address(NamedTuple):
    space: str
    slot: int
    offset: int

    def of(self, batch: Batch) -> Array:
        """The address in each active thread."""
        base = batch.pick(self.slot)
        if self.space == "param":
            return base.astype(np.int64) + (batch.launch.parameters.ctypes.data + self.offset)
        if base.itemsize == 4 or self.space in ("shared", "cluster"):  # these have 32 bits
            return (base.astype(np.uint32, copy=False) + self.offset % 2**32).astype(np.int64)
        return base.view(np.int64) + self.offset if self.offset else base.view(np.int64)


class Instruction(Modifiers):
    """One instruction while it is decoded, with the facts that the scheduler needs about it."""

    together = Together.NONE
    members: int | None = None  # the slot of a member mask, unless it is the whole warp
    ends_block = False  # other threads may be waiting for its effect
    transfers = False  # its step says where the threads go next
    product: tuple[list[int], list[int]] | None = None  # a wgmma's D and A registers

    def __init__(self, operation: Operation, scope: Scope):
        self.site, guard, self.texts, self.message = operation
        super().__init__(self.site.opcode)
        self.scope, self.file = scope, scope.file
        self.reads: list[int] = []
        self.writes: list[int] = []
        self.before: list[Step] = []
        self.after: list[Step] = []
        self.guard = (self.source(guard.lstrip("!"), "pred"), guard[0] != "!") if guard else None

    def operands(self, least: int, most: int | None = None) -> list[str]:
        if not least <= len(self.texts) <= (most or least):
            wanted = f"{least} to {most}" if most else least
            raise SimError(f"`{self.opcode}` takes {wanted} operands, not {len(self.texts)}")
        return self.texts

    def source(self, text: str, type_name: str) -> int:
        bits, first = BITS[type_name], text[:1]
        if first in "0123456789-(~":
            return self.file.constant(literal(text, type_name), bits)
        if first == "!" and bits == 1 and text[1:2] != "!":
            return self._derived(self.source(text[1:], "pred"), np.invert, bits)
        found = self.scope.names.get(text) or self.scope.find(text)
        if isinstance(found, Symbol):
            return self._address_of(found, bits)
        self.reads.append(found.slot)
        if found.bits == bits:
            return found.slot
        self._check_width(text, found, type_name)
        return self._derived(found.slot, lambda wide: wide.astype(UNSIGNED[bits]), bits)

    def target(self, text: str, type_name: str) -> int:
        bits = BITS[type_name]
        if text == "_":
            return self.file.hidden("sink", bits)
        found = self.scope.find(text)
        if isinstance(found, Symbol) or text in self.file.specials:
            raise SimError(f"`{text}` cannot be written")
        slot = found.slot
        self.writes.append(slot)
        if found.bits != bits:
            self._check_width(text, found, type_name)
            narrow, wide = integer_dtype(type_name), UNSIGNED[found.bits]
            self.after.append(apply(lambda x: x.view(narrow).astype(wide), [slot], [slot]))
        return slot

    def sources(self, text: str, type_name: str, count: int) -> list[int]:
        return [self.source(item, type_name) for item in elements(text, count)]

    def targets(self, text: str, type_name: str, count: int) -> list[int]:
        return [self.target(item, type_name) for item in elements(text, count)]

    def address(self, text: str, space: str) -> Address:
        base, offset = self.base_and_offset(text)
        found = None if base[:1] in "0123456789-" else self.scope.find(base)
        if isinstance(found, Symbol) and space in ("generic", "param"):
            space = found.space
        if isinstance(found, Register) and found.bits not in (32, 64):
            raise SimError(f"`{base}` is too narrow or too wide for an address")
        slot = self.source(base, f"b{found.bits}" if isinstance(found, Register) else "b64")
        return Address(space, slot, offset)

    def base_and_offset(self, text: str) -> tuple[str, int]:
        if text[0] != "[" or text[-1] != "]":
            raise SimError(f"expected an address in brackets, not `{text}`")
        base, _, offset = text[1:-1].partition("+")
        return base, (integer(offset) + 2**63) % 2**64 - 2**63 if offset else 0

    def space(self, *choices: str) -> str:
        """Take the state space; with none, the address is generic."""
        shared = self.take(*SHARED)
        return SHARED[shared] if shared else self.take(*choices) or "generic"

    def converge(self, member_mask: str) -> None:
        """Mark a `.sync` instruction, which waits for the lanes of a mask."""
        self.together = Together.MEMBERS
        slot = self.source(member_mask, "b32")
        if slot != self.file.constant(2**32 - 1, 32):
            self.members = slot

    def _address_of(self, symbol: Symbol, bits: int) -> int:
        if bits not in (32, 64) or (bits == 32 and symbol.space in ("global", "const")):
            raise SimError(f"the address of `{symbol.variable.name}` needs a wider type")
        if symbol.offset is not None:
            return self.file.constant(symbol.offset, bits)
        return self.file.address(symbol.variable, bits)

    def _derived(self, slot: int, function: Callable[[Array], Array], bits: int) -> int:
        result = self.file.hidden(f"operand {len(self.before)}", bits)
        self.before.append(apply(function, [result], [slot]))
        return result

    def _check_width(self, text: str, register: Register, type_name: str) -> None:
        relaxed = self.name in ("ld", "ldu", "st", "cvt") or text in self.file.specials
        if not relaxed or not 1 < BITS[type_name] < register.bits <= 64:
            raise SimError(f"`{text}` has {register.bits} bits, which does not fit .{type_name}")


def elements(text: str, count: int) -> list[str]:
    items = split(text[1:-1]) if text[:1] == "{" else [text]
    if len(items) != count:
        raise SimError(f"expected {count} registers, not the {len(items)} of `{text[:40]}`")
    return items


def apply(function: Callable[..., Any], targets: Sequence[int], sources: Sequence[int]) -> Step:
    """A step that maps whole registers. With several targets, `function` returns one for each."""
    if len(targets) == 1 and len(sources) == 2:  # most instructions, so worth the shortcut
        (d,), (a, b) = targets, sources

        def binary(batch: Batch) -> None:
            registers = batch.registers
            registers[d] = function(registers[a], registers[b])

        return binary

    def general(batch: Batch) -> None:
        registers = batch.registers
        results = function(*[registers[slot] for slot in sources])
        if len(targets) == 1:
            registers[targets[0]] = results
        else:
            for slot, result in zip(targets, results, strict=True):
                registers[slot] = result

    return general


def nothing(batch: Batch) -> None:
    """The step of a hint."""


Rule = Callable[[Instruction], Step]
RULES: dict[str, Rule] = {}


def find_rule(ins: Instruction) -> Rule:
    if ins.left and f"{ins.name}.{ins.left[0]}" in RULES:
        return RULES[f"{ins.name}.{ins.left.pop(0)}"]
    if ins.name not in RULES:
        raise ins.unknown()
    return RULES[ins.name]


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for opcodes that start with one of these names, of one or two parts."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


class Form(NamedTuple):
    """An instruction that maps each thread's operand bits to result bits."""

    function: Callable[..., Any]
    result: str
    operands: Sequence[str]


@functools.lru_cache(maxsize=4096)
def _form(maker: Callable[[Modifiers], Form], opcode: str) -> Form:
    modifiers = Modifiers(opcode)
    form = maker(modifiers)
    modifiers.finish()
    return form


def elementwise(ins: Instruction, maker: Callable[[Modifiers], Form]) -> Step:
    """Decode by a form, which depends on the opcode alone and so is made once."""
    function, result, types = _form(maker, ins.opcode)
    ins.left.clear()
    target, *texts = ins.operands(1 + len(types))
    sources = list(map(ins.source, texts, types))
    return apply(function, [ins.target(target, result)], sources)


def form(*names: str) -> Callable[[Callable[[Modifiers], Form]], Callable[[Modifiers], Form]]:
    """Register the maker of a form as the rule of these opcodes."""

    def register(maker: Callable[[Modifiers], Form]) -> Callable[[Modifiers], Form]:
        rule(*names)(lambda ins: elementwise(ins, maker))
        return maker

    return register
