"""The state of lowering one partition, and the table of rules.

A rule takes the context and an op, and returns what stands for each result. It chooses nothing:
each tile comes in the layout that its type names, and each buffer has its place already.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tilec.codegen.layout.linear import LANE_BITS, Layout, in_every_thread
from tilec.codegen.lower.values import ArrayRef, Fragment, SharedTile
from tilec.codegen.machine.types import RegisterType
from tilec.codegen.program import Options, Parameter, TensorMapRecipe
from tilec.codegen.target import UsedFeatures
from tilec.codegen.thread.code import Reg
from tilec.codegen.thread.integers import Emitter
from tilec.ir.analysis.aliasing import Arrays
from tilec.ir.analysis.flow import Flow
from tilec.ir.core import Block, Kernel, Op, OpDef, Value
from tilec.ir.errors import TileError

T = TypeVar("T")
Rule = TypeVar("Rule", bound=Callable[..., Any])
# A rule gives one result or a list of them. A `Reg` stands for a scalar.
RULES: dict[OpDef, Callable[[Context, Op], Any]] = {}


def lowers(*kinds: OpDef) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


@dataclass
class Module:
    """What the partitions of a kernel have in common."""

    kernel: Kernel
    f: Emitter
    features: UsedFeatures
    options: Options
    arrays: Arrays
    flow: Flow
    recipes: tuple[TensorMapRecipe, ...]
    split: int  # The launched blocks for each of the user's.
    values: dict[Value, object] = field(default_factory=dict)
    params: tuple[Parameter, ...] = ()
    tensor_maps: dict[TensorMapRecipe, Reg] = field(default_factory=dict)  # The parameters.
    grid: list[Reg] = field(default_factory=list)  # The user's, when blocks share it out.
    workspace: Reg | None = None
    workspace_bytes: int = 0
    workspace_offsets: dict[Op, int] = field(default_factory=dict)


class Context:
    """`thread` and `warp` count from the partition's first, and it has `count` threads."""

    def __init__(self, module: Module, thread: Reg, warp: Reg, count: int) -> None:
        self.module, self.f, self.features = module, module.f, module.features
        self.values, self.flow = module.values, module.flow
        self.thread, self.warp, self.count = thread, warp, count
        self.everyone = in_every_thread(count)  # The layout of a scalar.
        self._is_alone = False

    def run(self, block: Block) -> None:
        for op in block.ops:
            self.f.loc = op.loc
            try:
                found = (RULES.get(op.kind) or RULES[op.kind.base])(self, op)
            except TileError as error:
                error.loc = error.loc or op.loc
                raise
            if op.results:
                self.bind(op.results, found if isinstance(found, list) else [found])

    def bind(self, values: Sequence[Value], lowered: Sequence[object]) -> None:
        for value, x in zip(values, lowered, strict=True):
            self.values[value] = self._kept(x, value) if isinstance(x, Fragment) else x

    def _kept(self, x: Fragment, value: Value) -> Fragment | Reg:
        """Whatever computes a register of padding is then unused, and the builder drops it."""
        if not (isinstance(value.type, RegisterType) and (trim := value.type.trim)):
            return x.regs[0] if x.size == 1 else x
        zero = self.f.const(x.type, 0)
        regs = {key: reg if trim.keeps(key) else zero for key, reg in x.regs.items()}
        return replace(x, regs=regs, trim=trim)

    def held(self, value: Value, kind: type[T]) -> T:
        found = self.values[value]
        assert isinstance(found, kind)
        return found

    def scalar(self, value: Value) -> Reg:
        return self.held(value, Reg)

    def array(self, value: Value) -> ArrayRef:
        return self.held(value, ArrayRef)

    def shared(self, value: Value) -> SharedTile:
        return self.held(value, SharedTile)

    def tile(self, value: Value) -> Fragment:
        """A tile in registers. A scalar is a tile of one element."""
        if isinstance(found := self.values[value], Reg):
            return Fragment(self.everyone, 1, {0: found})
        return self.held(value, Fragment)

    def layout_of(self, value: Value) -> Layout:
        return value.type.layout if isinstance(value.type, RegisterType) else self.everyone

    def is_first_copy(self, layout: Layout) -> Reg:
        return self.f.compare("eq", self.thread & layout.copies, 0)

    def is_first_lane(self) -> Reg:
        return self.f.compare("eq", self.thread & (2**LANE_BITS - 1), 0)

    def as_one_thread(self, code: Callable[[], object], *, of_each_warp: bool) -> None:
        """Run code in one elected thread. Under `elect`, ptxas issues TMA with no loop round it."""

        def alone() -> None:
            self._is_alone = True
            code()
            self._is_alone = False

        def elect() -> None:
            self.f.branch(self.f.asm("elect.sync _|$0, -1;", gives=["i1"])[0], alone)

        if self._is_alone:
            code()
        elif of_each_warp:
            elect()
        else:
            self.f.branch(self.f.compare("eq", self.warp, 0), elect)
