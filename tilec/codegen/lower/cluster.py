"""The blocks of a cluster: their ranks, their barrier, and each other's shared memory."""

from tilec.codegen.analysis.cluster import alike_if, rank_bit
from tilec.codegen.layout.linear import LANE_BITS, Layout, span
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.shared import apply
from tilec.codegen.machine import ops as machine
from tilec.codegen.target import GRID_LIMITS
from tilec.codegen.thread.code import Reg
from tilec.ir.bits import bits_of, log2
from tilec.ir.core import Op


@lowers(machine.rank)
def _rank(cx: Context, op: Op | None = None) -> Reg:
    """In a cluster this is `%cluster_ctarank`, as its blocks lie along x."""
    return cx.f.special("ctaid.x", GRID_LIMITS[0]) & (cx.module.split - 1)


def first_peer(cx: Context, bits: int) -> Reg:
    """The lowest rank that differs from this block's only in `bits`."""
    return _rank(cx) & (cx.module.split - 1 - bits)


def in_block(cx: Context, address: Reg, rank: Reg) -> Reg:
    return cx.f.compute("i32", "mapa.shared::cluster.u32 $0, $1, $2;", address, rank)


@lowers(rank_bit)
def _rank_bit(cx: Context, op: Op) -> Reg:
    return (_rank(cx) >> log2(op.attrs["bit"])) & 1


@lowers(alike_if)
def _alike_if(cx: Context, op: Op) -> Reg:
    return cx.scalar(op["index"])


@lowers(machine.cluster_arrive, machine.cluster_wait)
def _barrier(cx: Context, op: Op) -> None:
    cx.features.use("clusters")
    if op.kind is machine.cluster_wait:
        step = "wait"
    else:
        step = "arrive.relaxed" if op.attrs["relaxed"] else "arrive"
    cx.f.asm(f"barrier.cluster.{step}.aligned;")


@lowers(machine.arrive_at_peers)
def _arrive_at_peers(cx: Context, op: Op) -> None:
    bits, lane = op.attrs["ranks"], cx.thread & (2**LANE_BITS - 1)
    peer = first_peer(cx, bits) | apply(Layout(tuple(bits_of(bits))), lane)
    count = 1 if op.attrs["only_first"] else 1 << bits.bit_count()
    when = cx.f.compare("ult", lane, count) & cx.scalar(op["enabled"])
    remote = in_block(cx, cx.scalar(op["mbarrier"]), peer)
    cx.f.asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", remote, when=when)


@lowers(machine.arrive_at_others)
def _arrive_at_others(cx: Context, op: Op) -> None:
    for difference in span(tuple(bits_of(op.attrs["ranks"])))[1:]:
        remote = in_block(cx, cx.scalar(op["mbarrier"]), _rank(cx) ^ difference)
        cx.f.asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", remote)


@lowers(machine.send)
def _send(cx: Context, op: Op) -> None:
    x, itemsize, bits = cx.tile(op["x"]), op["x"].dtype.itemsize, op.attrs["ranks"]
    name = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{8 * itemsize}"
    own = cx.scalar(op["address"]) + apply(x.layout, cx.thread) * itemsize

    def write() -> None:
        for peer in (first_peer(cx, bits) + n for n in span(tuple(bits_of(bits)))):
            target, mbarrier = (in_block(cx, y, peer) for y in (own, cx.scalar(op["mbarrier"])))
            for key, word in x.regs.items():
                cx.f.asm(f"{name} [$0+{key * itemsize}], $1, [$2];", target, word, mbarrier)

    cx.f.branch(cx.is_first_copy(x.layout), write)
