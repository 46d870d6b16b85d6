"""Copies of whole tiles by the tensor memory accelerator, which tests the bounds itself."""

from tilec.codegen.layout.linear import span
from tilec.codegen.lower import promises
from tilec.codegen.lower.addresses import origin
from tilec.codegen.lower.cluster import first_peer, in_block
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.eviction import with_policy
from tilec.codegen.lower.values import ListRef
from tilec.codegen.machine import ops as machine
from tilec.codegen.program import MAP_BYTES
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.ir.bits import bits_of
from tilec.ir.core import Op


def _map_address(cx: Context, op: Op) -> Reg:
    f, module, recipe, item = cx.f, cx.module, op.attrs["map"], op["array"].producer
    cx.features.use("tma")
    if item is None:
        parameter = module.tensor_maps[recipe]
        return f.opaque(f.pure("i64", "address", "ptrtoint ptr {} to i64", parameter))
    # The maps of a list follow its table: see `program.Kind`.
    items, index = cx.held(item["list"], ListRef), cx.scalar(item["index"])
    length = f.resize(items.length, "i64", signed=False)
    table_bytes = (length * (8 + 16 * len(recipe.axes)) + (MAP_BYTES - 1)) & -MAP_BYTES
    earlier = [other for other in module.recipes if other.param == recipe.param].index(recipe)
    number = length * earlier + f.resize(index, "i64", signed=False)
    return items.table + table_bytes + number * MAP_BYTES


@lowers(machine.prefetch_maps)
def _prefetch(cx: Context, op: Op) -> None:
    first = cx.f.compare("eq", cx.thread, 0)
    for tensor_map in cx.module.tensor_maps.values():
        cx.f.asm("prefetch.tensormap [$0];", tensor_map, when=first)


@lowers(machine.acquire_map)
def _acquire(cx: Context, op: Op) -> None:
    cx.features.use("tensor maps in memory")
    cx.f.asm(f"fence.proxy.tensormap::generic.acquire.sys [$0], {MAP_BYTES};", _map_address(cx, op))


@lowers(machine.window_start)
def _window_start(cx: Context, op: Op) -> Reg:
    extent = cx.f.resize(cx.scalar(op["extent"]), "i32", signed=False)
    return origin(cx, op["index"], op.attrs["size"], extent)


@lowers(machine.promise_below)
def _promise(cx: Context, op: Op) -> None:
    promises.inside(*map(cx.scalar, op.operands))


@lowers(machine.tma_load)
def _load(cx: Context, op: Op) -> None:
    rank, numbers = len(op.rest) - len(op.attrs["map"].windows), list(map(cx.scalar, op.rest))
    corner, offsets = numbers[:rank][::-1], numbers[rank:][::-1]
    inputs = [cx.scalar(op["target"]), _map_address(cx, op), cx.scalar(op["mbarrier"]), *corner]
    is_own = not (op.attrs["multicast"] or op.attrs["in_pairs"])
    space = "cta" if is_own and cx.features.use("tma to own block") else "cluster"
    name = f"cp.async.bulk.tensor.{rank}d.shared::{space}.global{'.im2col' if offsets else ''}"
    name += ".mbarrier::complete_tx::bytes"
    if op.attrs["in_pairs"]:
        name, inputs[2] = f"{name}.cta_group::2", in_block(cx, inputs[2], cx.f.i32(0))
    operands = f"[$0], [$1, {packing.operand_list(3, rank, braces=True)}], [$2]"
    if offsets:
        operands += f", {packing.operand_list(len(inputs), len(offsets), braces=True)}"
        inputs += [cx.f.resize(x, "i16", signed=False) for x in offsets]
    if bits := op.attrs["multicast"]:
        cx.features.use("multicast")
        name, operands = f"{name}.multicast::cluster", f"{operands}, ${len(inputs)}"
        receivers = cx.f.i32(sum(1 << x for x in span(tuple(bits_of(bits)))))
        inputs.append(cx.f.resize(receivers << first_peer(cx, bits), "i16", signed=False))
    hint, last, policy = with_policy(cx, op, len(inputs))
    cx.f.asm(f"{name}{hint} {operands}{last};", *inputs, *policy, when=cx.scalar(op["enabled"]))


@lowers(machine.tma_store)
def _store(cx: Context, op: Op) -> None:
    f, corner = cx.f, [cx.scalar(x) for x in reversed(op.rest)]
    name = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group"
    hint, last, policy = with_policy(cx, op, 2 + len(corner))
    code = f"{name}{hint} [$0, {packing.operand_list(2, len(corner), braces=True)}], [$1]{last};"
    source = f.address_of(cx.shared(op["tile"]).buffer) + cx.scalar(op["offset"])
    allowed = f.all_of(f.compare("sle", f.i32(0), x) for x in corner)
    f.asm(code, _map_address(cx, op), source, *corner, *policy, when=allowed)
