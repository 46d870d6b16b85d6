"""Arrays and lists as registers: their fields, their views, and the grid."""

import math
from collections.abc import Sequence

from tilec.codegen.analysis.cluster import user_grid
from tilec.codegen.lower import promises
from tilec.codegen.lower.context import Context, Module, lowers
from tilec.codegen.lower.values import ArrayRef, ListRef, register_type
from tilec.codegen.target import GRID_LIMITS
from tilec.codegen.thread.code import Reg
from tilec.codegen.thread.integers import within
from tilec.ir import ops
from tilec.ir.bits import log2
from tilec.ir.core import Op, Value
from tilec.ir.types import ArrayType, ListType, Type


def field_types(type: Type) -> list[str]:
    """The registers of an array or a list, in the order of the calling convention."""
    if isinstance(type, ArrayType):
        return ["i64", *[register_type(type.index_dtype)] * (2 * type.ndim)]
    return ["i64", "i32"]


def from_fields(module: Module, value: Value, fields: Sequence[Reg]) -> ArrayRef | ListRef:
    """What the facts fix becomes a constant."""
    if isinstance(value.type, ListType):
        return ListRef(*fields)
    assert isinstance(value.type, ArrayType)
    facts, ndim = module.arrays.facts_of(value), value.type.ndim
    sizes = [
        x if fixed is None else module.f.const(x.type, fixed)
        for x, fixed in zip(fields[1:], facts.extents + facts.strides, strict=True)
    ]
    if facts.small and facts.nonempty:
        for extent in sizes[:ndim]:
            within(extent, 0, min(2**31 // value.dtype.itemsize, extent.high))
    return ArrayRef(value.type, facts, fields[0], tuple(sizes[:ndim]), tuple(sizes[ndim:]))


def never_negative(fields: Sequence[Reg]) -> list[Reg]:
    """For the fields of an array that the launcher has checked."""
    return [fields[0], *(within(x, 0, x.high) for x in fields[1:])]


@lowers(ops.extent, ops.stride)
def _size(cx: Context, op: Op) -> Reg:
    array = cx.array(op["array"])
    return (array.extents if op.kind is ops.extent else array.strides)[int(op.attrs["axis"])]


@lowers(ops.slice_)
def _slice(cx: Context, op: Op) -> ArrayRef | ListRef:
    f, array, axis = cx.f, cx.array(op["array"]), op.attrs["axis"]
    start, stop = cx.scalar(op["start"]), cx.scalar(op["stop"])
    start = f.extreme("smax", start, 0)
    stop = f.extreme("smax", f.extreme("smin", stop, array.extents[axis]), start)
    skipped = f.resize(start, "i64", signed=True) * f.resize(
        array.strides[axis], "i64", signed=True
    )
    fields = array.fields
    fields[0] += skipped * array.type.dtype.itemsize
    fields[1 + axis] = f.extreme("smax", stop - start, 0)  # Its range then says so too.
    return from_fields(cx.module, op.result, fields)


@lowers(ops.flatten)
def _flatten(cx: Context, op: Op) -> ArrayRef | ListRef:
    f, array = cx.f, cx.array(op["array"])
    extents, strides = (
        [f.resize(x, "i64", signed=True) for x in xs] for xs in (array.extents, array.strides)
    )
    last = f.total(((n - 1) * step for n, step in zip(extents, strides, strict=True)), "i64")
    length = f.select(f.all_of(f.compare("ne", n, 0) for n in extents), last + 1, 0)
    return from_fields(cx.module, op.result, [array.base, length, f.const("i64", 1)])


@lowers(ops.strided)
def _strided(cx: Context, op: Op) -> ArrayRef | ListRef:
    sizes = [cx.f.extreme("smax", cx.scalar(x), 0) for x in op.rest]
    return from_fields(cx.module, op.result, [cx.array(op["array"]).base, *sizes])


@lowers(ops.list_length)
def _list_length(cx: Context, op: Op) -> Reg:
    return cx.held(op["list"], ListRef).length


@lowers(ops.list_item)
def _list_item(cx: Context, op: Op) -> ArrayRef | ListRef:
    f, types, index = cx.f, field_types(op.result.type), op["index"]
    position = f.resize(cx.scalar(index), "i64", signed=index.dtype.is_signed)
    length = f.resize(cx.held(op["list"], ListRef).length, "i64", signed=False)
    promises.require_below(position, length, "the index is outside the list of arrays")
    entry = cx.held(op["list"], ListRef).table + position * (8 * len(types))
    fields = [
        f.asm(f"ld.global.nc.b{type[1:]} $0, [$1+{8 * i}];", entry, gives=[type], kind="read")[0]
        for i, type in enumerate(types)
    ]
    return from_fields(cx.module, op.result, never_negative(fields))


def scratch_bytes(op: Op) -> int:
    size: int = math.prod(op.attrs["shape"]) * op.attrs["dtype"].itemsize
    return size + -size % 128


@lowers(ops.scratch)
def _scratch(cx: Context, op: Op) -> ArrayRef | ListRef:
    f, module = cx.f, cx.module
    assert module.workspace is not None
    base = module.workspace + module.workspace_offsets[op]
    unknown = [f.const(type, 0) for type in field_types(op.result.type)[1:]]
    return from_fields(module, op.result, [base, *unknown])


def no_array(cx: Context, value: Value) -> ArrayRef | ListRef:
    return from_fields(cx.module, value, [cx.f.const(type, 0) for type in field_types(value.type)])


@lowers(ops.bid)
def _bid(cx: Context, op: Op) -> Reg:
    axis = op.attrs["axis"]
    block = cx.f.special("ctaid." + "xyz"[axis], GRID_LIMITS[axis])
    return block if axis else block >> log2(cx.module.split)


@lowers(ops.num_blocks)
def _num_blocks(cx: Context, op: Op) -> Reg:
    axis = op.attrs["axis"]
    count = cx.f.special("nctaid." + "xyz"[axis], GRID_LIMITS[axis] + 1)
    count = count if axis else count >> log2(cx.module.split)
    return within(count, 1, count.high)


@lowers(user_grid)
def _user_grid(cx: Context, op: Op) -> Reg:
    return cx.module.grid[int(op.attrs["axis"])]
