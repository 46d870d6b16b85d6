"""For each form in `published.toml`, the launches that stand for a published kernel."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

import tilec as ct
from benchmarks.calibration import hopper_kernels, plain_kernels, problems
from tilec.codegen import timing
from tilec.codegen.target import CARDS, SHARED_RATE, Card
from tilec.codegen.timing import Stretch, Work
from tilec.runtime.estimates import problem_of, read_cubin
from tilec.runtime.refs import Ref
from tilec.speed.sass import Binary
from tilec.speed.work import L2_SHARE, describe

TARGETS = {card.name: sm for sm, card in CARDS.items()}


@dataclass(frozen=True)
class Launches:
    works: list[Work]
    flops: float = 0  # What the source divides by the time,
    bytes: float = 0  # or else this.


@functools.cache
def _compile(kernel: Any, card: Card, warps: int, stages: int, *args: Any) -> Binary:
    """Each of `args` is the name of a type, or a constant. Addresses and sizes are aligned."""
    pairs = list(zip(kernel.arg_names, args, strict=True))
    signature = {name: x if isinstance(x, str) else "constexpr" for name, x in pairs}
    constants = {name: x for name, x in pairs if not isinstance(x, str)}
    aligned = [i for i, x in enumerate(args) if x == "i32" or str(x).startswith("*")]
    hints = {(i,): [["tt.divisibility", 16]] for i in aligned}
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(
        kernel, signature, constants, hints
    )
    target = GPUTarget("cuda", TARGETS.get(card.name, 90), 32)
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    compiled = triton.compile(source, target, options)
    return read_cubin(compiled.asm["cubin"], None, compiled.metadata.shared)


def _descriptor(rows: int, columns: int) -> str:
    return f"tensordesc<fp16[{rows}, {columns}],{gl.NVMMASharedLayout(min(2 * columns, 128), 16)}>"


def _arrays(*shapes: tuple[int, ...], dtype: Any = ct.float16) -> Iterator[Ref]:
    return (Ref.dense(number, dtype, shape) for number, shape in enumerate(shapes))


def matmul(
    card: Card,
    m: int,
    n: int,
    k: int,
    tile: list[int],
    warps: int,
    stages: int,
    producer: bool = False,
    in_flight: int = 1,
    persistent: bool = False,
    tma_store: bool = True,
    band: int | None = None,
    in_runs: bool = False,
    multicast: bool = False,
) -> Launches:
    tm, tn, tk = tile
    kernel = hopper_kernels.matmul_with_producer if producer else hopper_kernels.matmul
    types = (_descriptor(tm, tk), _descriptor(tk, tn), _descriptor(tm, tn), "*fp16", *["i32"] * 4)
    constants = stages, min(in_flight, stages - 1), persistent, tma_store
    binary = _compile(kernel, card, warps, 1, *types, *constants)
    blocks = card.multiprocessors if persistent else m // tm * (n // tn)
    args = (*_arrays((m, k), (k, n), (m, n)), tm, tn, tk, band or m // tm, in_runs)
    problem = problem_of(problems.matmul, (blocks,), args)
    work = describe(binary, problem, card=card)
    if producer:  # Gluon puts a barrier before each arrival, which the published kernels lack.
        work = replace(work, stretches=[replace(x, pace="free") for x in work.stretches])
    if multicast:  # Two blocks share each tile of B.
        saved = blocks * problem.total("widest_load") / 2
        work = replace(work, cluster=2, l2_bytes=work.l2_bytes - saved)
    return Launches([work], 2 * m * n * k, 2 * (m * k + k * n + m * n))


def plain_matmul(card: Card, size: int, band: int) -> Launches:
    binary = _compile(plain_kernels.matmul, card, 8, 3, *["*fp16"] * 3, "i32")
    args = (*_arrays(*[(size, size)] * 3), 128, 256, 64, band, False)
    problem = problem_of(problems.matmul, (size**2 // (128 * 256),), args)
    return Launches([describe(binary, problem, card=card)], 2 * size**3)


def tma_matmul(
    card: Card,
    m: int,
    n: int,
    k: int,
    columns: int,
    stages: int,
    warps: int,
    roles: bool,
    band: int,
) -> Launches:
    shapes = (128, 64), (64, columns), (128, columns)
    types = (f"tensordesc<fp16{list(shape)}>" for shape in shapes)
    binary = _compile(plain_kernels.matmul_by_tma, card, warps, stages, *types, "i32", roles)
    args = (*_arrays((m, k), (k, n), (m, n)), 128, columns, 64, band, False)
    problem = problem_of(problems.matmul, (m // 128 * (n // columns),), args)
    return Launches([describe(binary, problem, card=card)], 2 * m * n * k)


def paired_matmul(card: Card, m: int, n: int, k: int) -> Launches:
    """A description, with no cubin: persistent pairs, 256x256x64, six stages, and two sums."""
    args = (*_arrays((m, k), (k, n), (m, n)), 256, 256, 64, 8, False)
    problem = problem_of(problems.matmul, (card.multiprocessors // 2,), args)
    tiles, cycles, stage = m * n / 256**2 / problem.blocks, 128 * 256 * 64 / card.tensor_fmas, 32768
    busy = {timing.ISSUED: cycles, timing.SHARED: 2 * stage / SHARED_RATE}
    stretches = [
        Stretch(tiles * k / 64, cycles, busy, loaded=stage, waits=1 / 5, apart=0, copies=True),
        Stretch(1, 1000, waits=1, stored=65536),
    ]
    l2 = problem.blocks * (problem.total("read") + problem.total("written"))
    dram = problem.dram_bytes(problem.blocks, L2_SHARE * card.l2_mb * 2**20)
    lengths = [length for length in problem.lengths for _ in range(2)]
    return Launches([Work(stretches, 2 * problem.blocks, 1, l2, dram, 2, lengths)], 2 * m * n * k)


def _attention(
    card: Card, binary: Binary, queries: tuple[int, int], keys: tuple[int, int], tm: int, tn: int
) -> Launches:
    """The queries and the keys each have a number of heads, and a length."""
    arrays = _arrays(*[(*shape, 128) for shape in (queries, keys, keys, queries)])
    grid = ct.cdiv(queries[1], tm), queries[0]
    problem = problem_of(problems.attention, grid, (*arrays, tm, tn))
    flops = 4 * queries[0] * queries[1] * keys[1] * 128
    return Launches([describe(binary, problem, card=card)], flops)


def hopper_attention(
    card: Card,
    heads: int,
    length: int,
    overlap: bool = False,
    turns: bool = False,
    producer: bool = True,
) -> Launches:
    mine, theirs = _descriptor(64 if producer else 128, 128), _descriptor(128, 128)
    types, constants = (mine, theirs, theirs, mine, "i32", "fp32"), (overlap, turns, producer)
    warps = 4 if producer else 8
    binary = _compile(hopper_kernels.attention, card, warps, 1, *types, *map(int, constants))
    return _attention(card, binary, (heads, length), (heads, length), 128, 128)


def _plain_attention(card: Card, warps: int, stages: int, rows: int) -> Binary:
    return _compile(
        plain_kernels.attention, card, warps, stages, *["*fp16"] * 4, "i32", "fp32", rows
    )


def plain_attention(card: Card, heads: int, length: int, stages: int = 3) -> Launches:
    binary = _plain_attention(card, 8, stages, 128)
    return _attention(card, binary, (heads, length), (heads, length), 128, 64)


def decoding(card: Card, batch: int, length: int, split: bool = False) -> Launches:
    if not split:
        binary = _plain_attention(card, 8, 3, 128)
        return _attention(card, binary, (16 * batch, 1), (2 * batch, length), 128, 64)
    parts = 2 * batch * length // 256
    binary = _plain_attention(card, 4, 2, 16)
    (first,) = _attention(card, binary, (parts, 8), (parts, 256), 16, 64).works
    size = parts * 8 * 128 * 4
    merge = Stretch(1, 500, loaded=size / (16 * batch), waits=2)
    return Launches([first, Work([merge], 16 * batch, 16, size, 0)])


def softmax(card: Card, length: int, warps: int, cluster: int = 1, piece: int = 0) -> Launches:
    rows, width = 16384, piece or length // cluster
    kernel = plain_kernels.softmax_in_two_passes if piece else plain_kernels.softmax
    binary = _compile(kernel, card, warps, 1, "*fp32", "*fp32", "i32", width)
    args = (*_arrays((rows, length), (rows, length), dtype=ct.float32), piece or length)
    problem = problem_of(problems.two_passes if piece else problems.one_pass, (rows,), args)
    work = describe(replace(binary, cluster=cluster), problem, cluster, card)
    return Launches([work], bytes=8 * rows * length)


def triad(card: Card, kb: float) -> Launches:
    n = 2**26
    binary = _compile(plain_kernels.triad, card, 1, 1, *["*fp64"] * 4)
    problem = problem_of(problems.triad, (n // 32,), (*_arrays(*[(n,)] * 4, dtype=ct.float64),))
    work = replace(describe(binary, problem, card=card), resident=round(kb * 1024 / (24 * 32)))
    return Launches([work], bytes=32 * n)
