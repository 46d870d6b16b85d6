"""Printing, assertions, and signals to other grids."""

from collections.abc import Sequence

from tilec.codegen.analysis.values import size_of
from tilec.codegen.layout.linear import dense_layout
from tilec.codegen.layout.shared import Buffer
from tilec.codegen.lower import promises
from tilec.codegen.lower.casts import cast
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.shared import write
from tilec.codegen.lower.values import SharedTile
from tilec.codegen.machine import ops as machine
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import ALL_GLOBAL_MEMORY, Reg
from tilec.codegen.thread.integers import Emitter
from tilec.ir import dtypes, ops
from tilec.ir.bits import axis_bits
from tilec.ir.core import Op, Value
from tilec.ir.ops.control import BAD_STEP, as_unsigned

MOST_ARGUMENTS = 32  # What one call of `vprintf` takes.


def _printf(f: Emitter, format: Reg, values: Sequence[Reg]) -> None:
    f.declarations["vprintf"] = "declare i32 @vprintf(ptr, ptr)"
    record = f"{{{{{', '.join(x.type for x in values)}}}}}"
    block = f.stack(record) if values else f.literal("ptr", "null")
    for i, x in enumerate(values):
        field = f.pure("ptr", "field", f"getelementptr {record}, ptr {{}}, i32 0, i32 {i}", block)
        f.pinned("void", f"store {x.type} {{}}, ptr {{}}", x, field)
    f.pinned("i32", "call i32 @vprintf(ptr {}, ptr {})", format, block)


def _promoted(cx: Context, x: Reg, dtype: dtypes.DType, conversion: str) -> tuple[str, Reg]:
    """A conversion and its argument, as C's `printf` wants them."""
    if conversion[-1] not in "diuoxX":
        return conversion, cast(cx.features, [x], dtype, dtypes.float64)[0]
    if dtype is dtypes.uint64 and conversion[-1] in "di":
        return as_unsigned(conversion), x
    if dtype.bitwidth == 64 or (dtype is dtypes.uint32 and conversion[-1] in "di"):
        return f"{conversion[:-1]}ll{conversion[-1]}", cx.f.resize(x, "i64", signed=False)
    return conversion, cast(cx.features, [x], dtype, dtypes.int32)[0]


@lowers(machine.print_)
def _print(cx: Context, op: Op) -> None:
    """The first thread prints everything, so a block's prints keep their order."""
    f, (first, *texts) = cx.f, (text.replace("%", "%%") for text in op.attrs["texts"])
    pending, values, buffers = first, list[Reg](), iter(op.attrs["buffers"])

    def flush() -> None:
        nonlocal pending
        if pending:
            f.branch(cx.is_first_copy(cx.everyone), lambda: _printf(f, f.string(pending), values))
        pending = ""
        values.clear()

    for x, conversion, text in zip(op.operands, op.attrs["formats"], texts, strict=True):
        pending += "[" * len(x.shape)
        if size_of(x) > 1:
            flush()
            _print_elements(cx, x, conversion, next(buffers))
        else:
            conversion, value = _promoted(cx, cx.scalar(x), x.dtype, conversion)
            pending += conversion
            values.append(value)
        pending += "]" * len(x.shape) + text
        if len(values) == MOST_ARGUMENTS:
            flush()
    flush()


def _print_elements(cx: Context, value: Value, conversion: str, buffer: Buffer) -> None:
    f, x, itemsize = cx.f, cx.tile(value), value.dtype.itemsize
    tile = SharedTile(buffer, dense_layout(x.size, itemsize), x.type)
    write(cx, tile, x)
    f.touch(tile.buffer, writes=False)

    def element(i: Reg) -> list[Reg]:
        code = f"ld.shared{packing.access_suffix(x.type, 1)} $0, [$1];"
        address = f.address_of(tile.buffer) + i * itemsize
        words = f.asm(code, address, gives=packing.word_types(x.type, 1), kind="read")
        spec, number = _promoted(cx, packing.unpack(words, x.type, 1)[0], value.dtype, conversion)
        # Each axis that ends at this element closes a bracket, and opens the next.
        format, ends = f.string(spec + ", "), 0
        for count, axis in enumerate(reversed(range(len(value.shape))), 1):
            ends |= sum(axis_bits(value.shape, axis))
            after = f"{']' * count}, {'[' * count}" if ends < x.size - 1 else ""
            format = f.select(f.compare("eq", i & ends, ends), f.string(spec + after), format)
        _printf(f, format, [number])
        return [f.compare("ne", i + 1, x.size), i + 1]

    def all_elements() -> None:
        f.repeat([f.i32(0)], element, unroll=False)

    f.branch(cx.is_first_copy(cx.everyone), all_elements)


@lowers(ops.assert_)
def _assert(cx: Context, op: Op) -> None:
    f, loc, layout = cx.f, op.loc, cx.layout_of(op["condition"])
    holds = f.all_of(cx.tile(op["condition"]).regs.values())
    if op.attrs["message"] == BAD_STEP:  # As in a `for`, since a call would serialise `wgmma`.
        promises.require_positive(f.select(holds, f.i32(1), 0), BAD_STEP, signed=False)
        return

    def report() -> None:
        f.declarations["__assertfail"] = "declare void @__assertfail(ptr, ptr, i32, ptr, i64)"
        texts = (
            op.attrs["message"] or "",
            loc.filename if loc else "",
            loc.function if loc else "",
        )
        message, file, function = map(f.string, texts)
        f.asm("")  # Carries the line.
        call = "call void @__assertfail(ptr {}, ptr {}, i32 {}, ptr {}, i64 1)"
        f.pinned("void", call, message, file, f.i32(loc.line if loc else 0), function)

    def fail() -> None:
        f.branch(cx.is_first_copy(layout), report)
        if layout == cx.everyone:  # The others stay behind, so a scalar's test guards what follows.
            f.barrier()

    f.branch(~holds, fail)


@lowers(ops.grid_dependency)
def _grid_dependency(cx: Context, op: Op) -> None:
    """Before sm_90 grids never overlap, so there is nothing to do."""
    if cx.features.use("grid dependencies"):
        if op.attrs["action"] == "launch_dependents":
            cx.f.touch(ALL_GLOBAL_MEMORY, writes=False)
        cx.f.asm(f"griddepcontrol.{op.attrs['action']};")
