"""Turn a kernel's statements into basic blocks of steps, once for each PTX text.

Calls are inlined. A step computes its result for all the threads of the batch, so when only some
are active, the old values of the others are put back at the end of the basic block. Most registers
never leave their block: they need no such merge, and are dropped after their last use.
"""

import functools
import gc
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tilec.sim.errors import SimError, Site
from tilec.sim.instructions.control import RETURN_LABEL, exit_threads
from tilec.sim.instructions.decoding import Instruction, Together, find_rule
from tilec.sim.instructions.names import UNDEFINED, RegisterFile, Scope, Symbol, Target
from tilec.sim.instructions.printing import call_parts
from tilec.sim.instructions.wgmma_hazards import hazard_check, watched_registers
from tilec.sim.lanes import WARP, Array
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.ptx.syntax import (
    PROMISE,
    Brace,
    Function,
    JumpTable,
    Label,
    Module,
    Operation,
    Registers,
    Statement,
    Variable,
    parse,
)
from tilec.sim.ptx.types import round_up

MAX_PARAMETER_BYTES = 32764
MAX_LOCAL_BYTES = 512 * 1024
MAX_CALL_DEPTH = 64
MAX_INLINED = 1 << 19  # statements, as calls can multiply the text
_DROP_INTERVAL = 16  # instructions between two sweeps of dead registers


@dataclass
class BasicBlock:
    sites: list[Site] = field(default_factory=list)
    steps: list[tuple[Site, Step]] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)  # the written registers that outlive it
    # The instruction with the widest need for convergence. The threads meet before the block.
    meeting: Instruction | None = None
    # The step that sends the threads on, and its guard; with none, they fall through.
    transfer: tuple[Site, Step, tuple[int, bool] | None] | None = None


@dataclass
class Program:
    module: Module
    kernel: Function
    blocks: list[BasicBlock]
    file: RegisterFile
    parameter_offsets: list[int]
    parameter_bytes: int
    local_bytes: int
    wgmma_registers: int

    @functools.cached_property
    def opcodes(self) -> frozenset[str]:
        """The first two parts of each."""
        whole = {site.opcode for block in self.blocks for site in block.sites}
        return frozenset(".".join(opcode.split(".")[:2]) for opcode in whole)


@functools.lru_cache(maxsize=32)
def load_program(ptx: str, entry: str | None) -> Program:
    # Decoding makes many objects and no garbage. The collector's full passes would double its
    # time in a process that holds a large library.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _decode(parse(ptx), entry)
    finally:
        if collecting:
            gc.enable()


def _decode(module: Module, entry: str | None) -> Program:
    kernels = {name: f for name, f in module.functions.items() if f.is_entry}
    if entry not in kernels and (entry is not None or len(kernels) != 1):
        raise SimError(
            f"`entry` must name one of the PTX's kernels: {', '.join(kernels) or 'none'}"
        )
    kernel = kernels[entry or next(iter(kernels))]

    decoder = _Decoder(module)
    scope, offsets, size = Scope(decoder.file, decoder.globals), [], 0
    for parameter in kernel.parameters:
        offsets.append(round_up(size, parameter.align))
        size = offsets[-1] + parameter.size
        if size > MAX_PARAMETER_BYTES:
            raise SimError(f"a kernel cannot have {size} bytes of parameters")
        scope.names[parameter.name] = Symbol("param", parameter, offsets[-1])
    decoder.function(kernel, scope, [])

    runs = [run for run in decoder.runs if run]
    watched = watched_registers([ins for run in runs for ins, _ in run])
    blocks = _make_blocks(runs, watched)
    last = runs[-1][-1][0].site if runs else Site(0, "exit")
    blocks.append(BasicBlock(transfer=(last, exit_threads, None)))
    return Program(
        module, kernel, blocks, decoder.file, offsets, size, decoder.local_bytes, len(watched)
    )


Run = list[tuple[Instruction, Step]]


class _Decoder:
    """Decodes statements into runs of instructions with one way in and one way out."""

    def __init__(self, module: Module):
        self.module, self.file = module, RegisterFile()
        self.globals = Scope(self.file)
        self.runs: list[Run] = [[]]
        self.local_bytes = self._stack_top = self._inlined = 0
        self._sizes: dict[Function, int] = {}
        for variable in module.variables:
            self._declare(variable, self.globals)

    def function(self, function: Function, scope: Scope, callers: list[Function]) -> None:
        end = scope.labels[RETURN_LABEL] = Target()
        open_scopes = [(scope, self._stack_top)]
        for statement, current in _with_scopes(function.body, scope):
            match statement:
                case Operation():
                    try:
                        self._operation(statement, current, [*callers, function])
                    except SimError as error:
                        raise error.at(statement.site) from None
                case Label(name):
                    self._place(current.labels[name])
                case JumpTable(name, labels):
                    current.jump_tables[name] = labels
                case Registers(bits, names):
                    for name, count in names.items():
                        current.declare_register(name, count, bits)
                case Variable():
                    self._declare(statement, current)
                case Brace(opens=True):
                    open_scopes.append((current, self._stack_top))
                case Brace():
                    self._stack_top = open_scopes.pop()[1]
        self._stack_top = open_scopes.pop()[1]
        self._place(end)

    def _declare(self, variable: Variable, scope: Scope) -> None:
        if variable.space in ("local", "param"):
            offset = round_up(self._stack_top, variable.align)
            self._stack_top = offset + variable.size
            if self._stack_top > MAX_LOCAL_BYTES:
                raise SimError(f"a thread cannot have {self._stack_top} bytes of local memory")
            self.local_bytes = max(self.local_bytes, self._stack_top)
            scope.names[variable.name] = Symbol("local", variable, offset)
        else:
            scope.names[variable.name] = Symbol(variable.space, variable)

    def _end_run(self) -> None:
        if self.runs[-1]:
            self.runs.append([])

    def _place(self, target: Target) -> None:
        self._end_run()
        target.block = len(self.runs) - 1

    def _operation(self, operation: Operation, scope: Scope, callers: list[Function]) -> None:
        ins = Instruction(operation, scope)
        if ins.name == "call" and call_parts(ins.texts)[1] in self.module.functions:
            self._inline(ins, callers)
            return
        step = find_rule(ins)(ins)
        ins.finish()
        if ins.members is not None:  # its mask is read before the run starts
            self._end_run()
        self.runs[-1].append((ins, step))
        if ins.transfers or ins.ends_block or ins.members is not None:
            self._end_run()

    def _inline(self, call: Instruction, callers: list[Function]) -> None:
        results, name, arguments = call_parts(call.texts)
        callee = self.module.functions[name]
        formal, actual = [*callee.results, *callee.parameters], [*results, *arguments]
        if callee in callers or len(callers) > MAX_CALL_DEPTH:
            raise SimError(f"the call to `{name}` is recursive or too deep, which is not supported")
        if len(callers) == 1:
            self._inlined += self._size(callee, 1)
        if self._inlined > MAX_INLINED:
            raise SimError(f"the calls expand to more than {MAX_INLINED} statements")
        if len(formal) != len(actual) or call.guard:
            raise SimError(f"the call to `{name}` is guarded, or does not match its declaration")
        scope = Scope(self.file, self.globals)
        for variable, text in zip(formal, actual, strict=True):
            scope.names[variable.name] = call.scope.find(text)
        self.function(callee, scope, callers)

    def _size(self, function: Function, depth: int) -> int:
        """The statements of a function once its calls are inlined, if they are legal."""
        if function not in self._sizes and depth <= MAX_CALL_DEPTH:
            size = self._sizes[function] = len(function.body)
            for each in function.body:
                if isinstance(each, Operation) and each.site.opcode.startswith("call"):
                    callee = self.module.functions.get(call_parts(each.operands)[1])
                    size += self._size(callee, depth + 1) if callee else 0
            self._sizes[function] = size
        return self._sizes.get(function, 0)


def _with_scopes(body: list[Statement], scope: Scope) -> Iterator[tuple[Statement, Scope]]:
    """Pair statements with their scopes, whose labels are all known in advance."""
    scopes = []
    for statement in body:
        if isinstance(statement, Brace):
            scope = Scope(scope.file, scope) if statement.opens else scope.parent or scope
        elif isinstance(statement, Label):
            scope.labels[statement.name] = Target()
        scopes.append(scope)
    return zip(body, scopes, strict=True)


def _make_blocks(runs: list[Run], watched: dict[int, int]) -> list[BasicBlock]:
    # A register is private to a run if that run alone uses it, and starts by overwriting it.
    owner: dict[int, int | None] = {}
    last_use: dict[int, Instruction] = {}
    for number, run in enumerate(runs):
        for ins, _ in run:
            for slot in ins.reads:
                if owner.get(slot) != number:
                    owner[slot] = None
                last_use[slot] = ins
            fresh = None if ins.guard or ins.transfers else number
            for slot in ins.writes:
                if owner.setdefault(slot, fresh) != number:
                    owner[slot] = None
                last_use[slot] = ins
    dying: dict[Instruction, list[int]] = {}
    for slot, ins in last_use.items():
        if owner[slot] is not None:
            dying.setdefault(ins, []).append(slot)

    blocks = []
    for run in runs:
        block = BasicBlock([ins.site for ins, _ in run if ins.name != PROMISE])
        dead: list[int] = []
        for position, (ins, step) in enumerate(run, 1):
            if ins.together:
                step = _in_order([_converge, step])
            if ins.together > (block.meeting.together if block.meeting else Together.NONE):
                block.meeting = ins
            if ins.transfers:
                whole = _in_order([*ins.before, _in_whole_warps(ins, step)])
                block.transfer = ins.site, whole, ins.guard
                break
            block.steps.append((ins.site, _complete(ins, step, watched)))
            dead += dying.get(ins, ())
            if position % _DROP_INTERVAL == 0 and dead:
                block.steps.append((ins.site, functools.partial(_drop, dead)))
                dead = []
        written = {slot for ins, _ in run if not ins.transfers for slot in ins.writes}
        block.outputs = [slot for slot in written if owner[slot] is None]
        blocks.append(block)
    return blocks


def _converge(batch: Batch) -> None:
    if batch.clocks:
        batch.clocks.converge(batch.lanes.warps)


def _drop(slots: list[int], batch: Batch) -> None:
    for slot in slots:
        batch.registers[slot] = batch.launch.registers[slot]


def _in_order(steps: list[Step]) -> Step:
    def step(batch: Batch) -> None:
        for part in steps:
            part(batch)

    return steps[0] if len(steps) == 1 else step


def _complete(ins: Instruction, step: Step, watched: dict[int, int]) -> Step:
    """Surround a step with its operand conversions, its hazard check and its guard."""
    if ins.before or ins.after:
        step = _in_order([*ins.before, step, *ins.after])
    if watched and (check := hazard_check(ins, watched)):
        step = _in_order([check, step])
    if ins.guard is None:
        return step
    (predicate, value), writes, inner = ins.guard, ins.writes, _in_whole_warps(ins, step)

    def guarded(batch: Batch) -> None:
        lanes = batch.lanes
        batch.lanes = chosen = lanes.where(batch.registers[predicate], value)
        if chosen is lanes:
            step(batch)
        elif chosen:
            old = [batch.registers[slot] for slot in writes]
            inner(batch)
            restore_inactive(batch, writes, old)
        batch.lanes = lanes

    return guarded


def _in_whole_warps(ins: Instruction, step: Step) -> Step:
    """Check that a guard leaves an aligned instruction whole warps, or whole warpgroups."""
    if ins.guard is None or ins.together < Together.WARP:
        return step
    team, size = ("warp", WARP) if ins.together == Together.WARP else ("warpgroup", 4 * WARP)

    def checked(batch: Batch) -> None:
        rows = batch.threads.existing.mask.reshape(-1, size), batch.lanes.mask.reshape(-1, size)
        if ((rows[0] != rows[1]).any(1) & rows[1].any(1)).any():
            raise SimError(f"`{batch.site.opcode}` is reached by only part of a {team}")
        step(batch)

    return checked


def restore_inactive(batch: Batch, slots: list[int], old: list[Array]) -> None:
    """Give the inactive threads back the values that they had in these registers."""
    registers, mask = batch.registers, batch.lanes.mask
    for slot, value in zip(slots, old, strict=True):
        if value is not registers[slot] and value is not UNDEFINED.get(8 * value.itemsize):
            registers[slot] = np.where(mask, registers[slot], value)
