"""The text form of machine IR. Layouts, buffers and the like are named, and defined at the top.

#layout1 = (2, 4, 128, 256, 512, 2048, 4096)
#buffer0 = {alignment=1024, from_start=True, size=98304}
...
    %21 = wgmma %18, %20, %14 {choice=#mma_choice0} : f32[128x128] in #layout1
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tilec.codegen.layout.atoms import Atom
from tilec.codegen.layout.linear import Layout
from tilec.codegen.machine.types import AddressesType, RegisterType, SharedType, TensorType
from tilec.codegen.schedule.explain import summary
from tilec.codegen.schedule.schedule import Schedule
from tilec.ir import ops
from tilec.ir.core import Kernel, Op, Value
from tilec.ir.dtypes import DType
from tilec.ir.text import Printer
from tilec.ir.types import ArrayFacts, ArrayType, ListType, TileType


def to_text(kernel: Kernel, schedule: Schedule) -> str:
    printer = _MachinePrinter()
    body = printer.kernel(kernel)
    return "\n".join([f"schedule: {summary(schedule)}", *printer.definitions, body])


class _MachinePrinter(Printer):
    def __init__(self) -> None:
        super().__init__(locations=False)
        self.definitions: list[str] = []
        self.literals: dict[Value, str] = {}
        self.known: dict[Any, str] = {}
        self.counts: Counter[str] = Counter()

    def facts(self, facts: ArrayFacts) -> str:
        return ""  # The accesses hold all that matters of them now.

    def op(self, op: Op, indent: str) -> None:
        if op.kind is ops.constant and not op.result.shape:  # It is written where it is used.
            self.literals[op.result] = repr(op.attrs["value"])
        else:
            attrs = {name: value for name, value in op.attrs.items() if name != "type"}
            super().op(dataclasses.replace(op, attrs=attrs), indent)

    def refer(self, values: Sequence[Value]) -> str:
        return ", ".join(self.literals.get(x) or Printer.refer(self, [x]) for x in values)

    def text(self, value: Any) -> str:
        if isinstance(value, RegisterType):
            return f"{value} in {self.text(value.layout)}"
        if isinstance(value, SharedType):
            return f"shared {value} in {self.text(value.layout)}"
        if isinstance(value, TensorType):
            return f"tensor {value} in {self.text(value.layout)}"
        if isinstance(value, AddressesType):
            return f"addresses of {value}"
        if isinstance(value, Atom):
            return f"{value.family.name} {value.shape}"
        if isinstance(value, tuple | frozenset):
            items = sorted(value) if isinstance(value, frozenset) else value
            return f"({', '.join(map(self.text, items))})"
        is_plain = isinstance(value, TileType | ArrayType | ListType | DType)
        return (
            self._name(value)
            if dataclasses.is_dataclass(value) and not is_plain
            else super().text(value)
        )

    def _name(self, value: Any) -> str:
        if value not in self.known:
            fields = [field for field in dataclasses.fields(value) if field.repr]
            own = {field.name: getattr(value, field.name) for field in fields}
            defaults = {field.name: field.default for field in fields}
            is_layout = isinstance(value, Layout)
            definition = self.text(value.columns) if is_layout else self.attributes(own, defaults)
            word = re.sub(r"(?<=.)([A-Z])", r"_\1", type(value).__name__).lower()
            self.known[value] = f"#{word}{self.counts[word]}"
            self.counts[word] += 1
            self.definitions.append(f"{self.known[value]} = {definition}")
        return self.known[value]
