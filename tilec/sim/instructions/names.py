"""What the names in a kernel stand for: register slots, addresses of variables, and labels.

Every operand becomes a slot of the register file, constants too, so a step needs no cases.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilec.sim.errors import SimError
from tilec.sim.lanes import Array
from tilec.sim.machine.batch import SPECIAL_REGISTERS
from tilec.sim.ptx.syntax import Variable
from tilec.sim.ptx.types import UNSIGNED

UNDEFINED = {
    bits: np.full(dtype.itemsize, 0xFF, np.uint8).view(dtype) for bits, dtype in UNSIGNED.items()
}
UNDEFINED[1] = np.ones(1, bool)
"""What a register holds before its first write: all ones, which is NaN in every float type."""


class Register(NamedTuple):
    slot: int
    bits: int


class Symbol(NamedTuple):
    """A variable. The parameters of calls live in the `local` space."""

    space: str
    variable: Variable
    offset: int | None = None  # within its space, where that is known before the launch


@dataclass
class Target:
    """A label, and the basic block that starts there."""

    block: int = -1


class RegisterFile:
    """Hands out slots, and records what each holds when a batch starts."""

    def __init__(self) -> None:
        self.initial: list[Array] = []
        self.specials: dict[str, Register] = {}
        self.addresses: dict[tuple[Variable, int], int] = {}  # slots that the launch fills
        self._constants: dict[tuple[int, int], int] = {}
        self._scratch: dict[tuple[str, int], int] = {}

    def new(self, bits: int) -> Register:
        self.initial.append(UNDEFINED[bits])
        return Register(len(self.initial) - 1, bits)

    def constant(self, value: int, bits: int) -> int:
        if (value, bits) not in self._constants:
            self._constants[value, bits] = len(self.initial)
            self.initial.append(np.array([value], UNSIGNED[bits]))
        return self._constants[value, bits]

    def address(self, variable: Variable, bits: int) -> int:
        if (variable, bits) not in self.addresses:
            self.addresses[variable, bits] = self.new(bits).slot
        return self.addresses[variable, bits]

    def special(self, name: str) -> Register:
        if name not in self.specials:
            self.specials[name] = self.new(32)
        return self.specials[name]

    def hidden(self, name: str, bits: int) -> int:
        """A register that PTX cannot name, such as the carry flag."""
        if (name, bits) not in self._scratch:
            self._scratch[name, bits] = self.new(bits).slot
        return self._scratch[name, bits]


class Scope:
    """The names declared between one pair of braces."""

    def __init__(self, file: RegisterFile, parent: Scope | None = None):
        self.file, self.parent = file, parent
        self.names: dict[str, Register | Symbol] = {}
        self.labels: dict[str, Target] = {}
        self.jump_tables: dict[str, list[str]] = parent.jump_tables if parent else {}
        self._ranges: dict[str, tuple[int, int]] = {}  # `%r<8>`: prefix to count and bits

    def declare_register(self, name: str, count: int | None, bits: int) -> None:
        if count is None:
            self.names[name] = self.file.new(bits)
        else:
            self._ranges[name] = count, bits

    def find(self, name: str) -> Register | Symbol:
        if found := self.names.get(name):
            return found
        prefix = name.rstrip("0123456789")
        count, bits = self._ranges.get(prefix, (0, 0))
        if prefix != name and len(name) < 99 and int(name[len(prefix) :]) < count:
            found = self.names[name] = self.file.new(bits)
            return found
        if self.parent:
            return self.parent.find(name)
        if name in SPECIAL_REGISTERS:
            return self.file.special(name)
        raise SimError(f"`{name[:60]}` is not declared")

    def label(self, name: str) -> Target:
        if name in self.labels:
            return self.labels[name]
        if self.parent:
            return self.parent.label(name)
        raise SimError(f"the label `{name[:60]}` is not defined")
