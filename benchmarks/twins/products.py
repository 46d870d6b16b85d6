"""The matrix products and the convolution, in Triton."""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from benchmarks.twins.calls import (
    FLAT,
    ON_HOST,
    POINTERS,
    SPECIALISED,
    TMA,
    Call,
    Const,
    Descriptor,
    Forms,
)
from tests.workloads import Workload

GROUP_ROWS = Const(8)


@triton.jit
def grouped_tile(block, rows, cols):
    top = block // (GROUP_ROWS * cols) * GROUP_ROWS
    height = tl.minimum(rows - top, GROUP_ROWS)
    within = block - top * cols
    return top + within % height, within // height


@triton.jit
def product_tile(a, b, out, i, j, m, n, k, lda, ldb, ldo, TM: Const, TN: Const, TK: Const):
    rows, cols, depth = i * TM + tl.arange(0, TM), j * TN + tl.arange(0, TN), tl.arange(0, TK)
    # Wrapping the outer indices keeps their bounds checks out of the loop.
    a += (rows % m)[:, None] * lda + depth[None, :]
    b += depth[:, None] * ldb + (cols % n)[None, :]
    acc = tl.zeros((TM, TN), tl.float32)
    for step in range(tl.cdiv(k, TK)):
        live = depth < k - step * TK
        acc = tl.dot(tl.load(a, live[None, :], 0.0), tl.load(b, live[:, None], 0.0), acc)
        a += TK
        b += TK * ldb
    inside = (rows < m)[:, None] & (cols < n)[None, :]
    tl.store(out + rows[:, None] * ldo + cols[None, :], acc, inside)


@triton.jit
def product_tile_tma(a, b, out, i, j, k, SPLIT: Const):
    TM: tl.constexpr = out.block_shape[0]
    TN: tl.constexpr = out.block_shape[1]
    TK: tl.constexpr = a.block_shape[1]
    acc = tl.zeros((TM, TN), tl.float32)
    for step in tl.range(tl.cdiv(k, TK), warp_specialize=SPLIT):
        acc = tl.dot(a.load([i * TM, step * TK]), b.load([step * TK, j * TN]), acc)
    out.store([i * TM, j * TN], acc.to(out.dtype))


@triton.jit
def described(a, b, out, m, n, k, lda, ldb, ldo, TM: Const, TN: Const, TK: Const):
    return (
        tl.make_tensor_descriptor(a, [m, k], [lda, 1], [TM, TK]),
        tl.make_tensor_descriptor(b, [k, n], [ldb, 1], [TK, TN]),
        tl.make_tensor_descriptor(out, [m, n], [ldo, 1], [TM, TN]),
    )


@triton.jit
def matmul(a, b, out, m, n, k, lda, ldb, ldo, TM: Const, TN: Const, TK: Const):
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    product_tile(a, b, out, i, j, m, n, k, lda, ldb, ldo, TM, TN, TK)


@triton.jit
def matmul_tma(a, b, out, m, n, k, TM: Const, TN: Const):
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    product_tile_tma(a, b, out, i, j, k, False)


@triton.jit
def matmul_ws(a, b, out, m, n, k, lda, ldb, ldo, TM: Const, TN: Const, TK: Const):
    # Triton 3.9 fails to warp-specialise this for sm_90 with descriptors built on the host.
    a, b, out = described(a, b, out, m, n, k, lda, ldb, ldo, TM, TN, TK)
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    product_tile_tma(a, b, out, i, j, k, True)


@triton.jit
def matmul_on_host(a, b, out, m, n, k, TM: Const, TN: Const):
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    product_tile_tma(a, b, out, i, j, k, True)


def matmul_arguments(work: Workload, transposed: bool = False) -> tuple[tuple[Any, ...], ...]:
    """With pointers, and with descriptors."""
    arrays, (tm, tn, tk), (m, n) = (*work.inputs, work.out), work.tiles, work.out.shape
    k, ldb = (x.shape[1] for x in work.inputs)
    blocks = (tm, tk), (tn, tk) if transposed else (tk, tn), (tm, tn)
    plain = (*arrays, m, n, k, k, ldb, n, *work.scalars, tm, tn, tk)
    return plain, (*map(Descriptor, arrays, blocks), m, n, k, *work.scalars, tm, tn)


def matmul_forms(work: Workload) -> Forms:
    """Triton multiplies float32 as tf32 by default."""
    plain, with_descriptors = matmul_arguments(work)
    return {
        POINTERS: Call(matmul, *plain),
        TMA: Call(matmul_tma, *with_descriptors),
        SPECIALISED: Call(matmul_ws, *plain),
        ON_HOST: Call(matmul_on_host, *with_descriptors),
    }


@triton.jit
def persistent(a, b, out, m, n, k, lda, ldb, ldo, TM: Const, TN: Const, TK: Const, FLATTEN: Const):
    rows, cols = tl.cdiv(m, TM), tl.cdiv(n, TN)
    for tile in tl.range(tl.program_id(0), rows * cols, tl.num_programs(0), flatten=FLATTEN):
        i, j = grouped_tile(tile, rows, cols)
        product_tile(a, b, out, i, j, m, n, k, lda, ldb, ldo, TM, TN, TK)


@triton.jit
def persistent_tma(a, b, out, m, n, k, TM: Const, TN: Const, FLATTEN: Const):
    rows, cols = tl.cdiv(m, TM), tl.cdiv(n, TN)
    for tile in tl.range(tl.program_id(0), rows * cols, tl.num_programs(0), flatten=FLATTEN):
        i, j = grouped_tile(tile, rows, cols)
        product_tile_tma(a, b, out, i, j, k, False)


@triton.jit
def persistent_ws(a, b, out, m, n, k, lda, ldb, ldo, TM: Const, TN: Const, TK: Const):
    a, b, out = described(a, b, out, m, n, k, lda, ldb, ldo, TM, TN, TK)
    rows, cols = tl.cdiv(m, TM), tl.cdiv(n, TN)
    for tile in tl.range(tl.program_id(0), rows * cols, tl.num_programs(0), warp_specialize=True):
        i, j = grouped_tile(tile, rows, cols)
        product_tile_tma(a, b, out, i, j, k, False)


@triton.jit
def persistent_on_host(a, b, out, m, n, k, TM: Const, TN: Const):
    rows, cols = tl.cdiv(m, TM), tl.cdiv(n, TN)
    first, step = tl.program_id(0), tl.num_programs(0)
    for tile in tl.range(first, rows * cols, step, flatten=True, warp_specialize=True):
        i, j = grouped_tile(tile, rows, cols)
        product_tile_tma(a, b, out, i, j, k, False)


def persistent_forms(work: Workload) -> Forms:
    plain, with_descriptors = matmul_arguments(work)
    return {
        POINTERS: Call(persistent, *plain, False),
        POINTERS + FLAT: Call(persistent, *plain, True),
        TMA: Call(persistent_tma, *with_descriptors, False),
        TMA + FLAT: Call(persistent_tma, *with_descriptors, True),
        SPECIALISED: Call(persistent_ws, *plain),
        ON_HOST: Call(persistent_on_host, *with_descriptors),
    }


@triton.jit
def table_entry(table, index: Const):
    """Triton specialises on no value that it loads, so its alignment is promised here."""
    return tl.multiple_of(tl.load(table + index).to(tl.int32), 16)


@triton.jit
def table_pointer(table, index: Const):
    return tl.multiple_of(tl.load(table + index).to(tl.pointer_type(tl.float16)), 16)


@triton.jit
def grouped(table, groups, TM: Const, TN: Const, TK: Const, TMA: Const):
    """A row of `table` has three addresses, then m, n and k, then three row strides."""
    tile, first = tl.program_id(0), 0
    for group in range(groups):
        row = table + 9 * group
        a, b, out = table_pointer(row, 0), table_pointer(row, 1), table_pointer(row, 2)
        m, n, k = table_entry(row, 3), table_entry(row, 4), table_entry(row, 5)
        lda, ldb, ldo = table_entry(row, 6), table_entry(row, 7), table_entry(row, 8)
        cols = tl.cdiv(n, TN)
        end = first + tl.cdiv(m, TM) * cols
        if TMA:
            left, right, result = described(a, b, out, m, n, k, lda, ldb, ldo, TM, TN, TK)
        while tile < end:
            i, j = (tile - first) // cols, (tile - first) % cols
            if TMA:
                product_tile_tma(left, right, result, i, j, k, False)
            else:
                product_tile(a, b, out, i, j, m, n, k, lda, ldb, ldo, TM, TN, TK)
            tile += tl.num_programs(0)
        first = end


def address(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


def grouped_forms(work: Workload) -> Forms:
    rows = []
    for a, b, out in zip(*work.inputs, work.out, strict=True):
        (m, k), n = a.shape, b.shape[1]
        rows.append([*map(address, (a, b, out)), m, n, k, k, n, n])
    args = (np.array(rows, np.int64), len(rows), *work.tiles)
    return {POINTERS: Call(grouped, *args, False), TMA: Call(grouped, *args, True)}


# For sm_90, Triton's fp8 `dot` keeps the whole sum in the tensor cores, as `use_fast_acc` does.
@triton.jit
def fp8(a, b, out, m, n, k, lda, ldb, ldo, scale, TM: Const, TN: Const, TK: Const):
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    rows, cols, depth = i * TM + tl.arange(0, TM), j * TN + tl.arange(0, TN), tl.arange(0, TK)
    a += (rows % m)[:, None] * lda + depth[None, :]
    b += (cols % n)[None, :] * ldb + depth[:, None]
    acc = tl.zeros((TM, TN), tl.float32)
    for step in range(tl.cdiv(k, TK)):
        live = depth < k - step * TK
        acc = tl.dot(tl.load(a, live[None, :], 0.0), tl.load(b, live[:, None], 0.0), acc)
        a += TK
        b += TK
    inside = (rows < m)[:, None] & (cols < n)[None, :]
    tl.store(out + rows[:, None] * ldo + cols[None, :], acc * scale, inside)


@triton.jit
def fp8_tma(a, b, out, m, n, k, scale, TM: Const, TN: Const, TK: Const, SPLIT: Const):
    i, j = grouped_tile(tl.program_id(0), tl.cdiv(m, TM), tl.cdiv(n, TN))
    acc = tl.zeros((TM, TN), tl.float32)
    for step in tl.range(tl.cdiv(k, TK), warp_specialize=SPLIT):
        acc = tl.dot(a.load([i * TM, step * TK]), b.load([j * TN, step * TK]).T, acc)
    out.store([i * TM, j * TN], (acc * scale).to(tl.float16))


@triton.jit
def fp8_ws(a, b, out, m, n, k, lda, ldb, ldo, scale, TM: Const, TN: Const, TK: Const):
    a = tl.make_tensor_descriptor(a, [m, k], [lda, 1], [TM, TK])
    b = tl.make_tensor_descriptor(b, [n, k], [ldb, 1], [TN, TK])
    out = tl.make_tensor_descriptor(out, [m, n], [ldo, 1], [TM, TN])
    fp8_tma(a, b, out, m, n, k, scale, TM, TN, TK, True)


def fp8_forms(work: Workload) -> Forms:
    plain, with_descriptors = matmul_arguments(work, transposed=True)
    return {
        POINTERS: Call(fp8, *plain),
        TMA: Call(fp8_tma, *with_descriptors, work.tiles[2], False),
        SPECIALISED: Call(fp8_ws, *plain),
        ON_HOST: Call(fp8_tma, *with_descriptors, work.tiles[2], True),
    }


@triton.jit
def conv3x3(x, w, out, pixels, height, width, c, f, TM: Const, TN: Const, TK: Const):
    pixel = tl.program_id(0) * TM + tl.arange(0, TM)[:, None]
    filters, depth = tl.program_id(1) * TN + tl.arange(0, TN)[None, :], tl.arange(0, TK)
    row, col = pixel // width % height, pixel % width
    x += pixel * c + depth[None, :]
    w += depth[:, None] * f + filters
    acc = tl.zeros((TM, TN), tl.float32)
    for step in range(9 * tl.cdiv(c, TK)):
        first, tap = step // 9 * TK, step % 9
        dy, dx, live = tap // 3 - 1, tap % 3 - 1, depth < c - first
        # One unsigned comparison checks both ends of a range.
        inside = ((row + dy).to(tl.uint32) < height) & ((col + dx).to(tl.uint32) < width)
        inside &= (pixel < pixels) & live[None, :]
        patch = tl.load(x + ((dy * width + dx) * c + first), inside, 0.0)
        taps = tl.load(w + (tap * c + first) * f, live[:, None] & (filters < f), 0.0)
        acc = tl.dot(patch, taps, acc)
    tl.store(out + pixel * f + filters, acc, (pixel < pixels) & (filters < f))


def conv_forms(work: Workload) -> Forms:
    (x, w), (pixels, filters) = work.inputs, work.out.shape
    return {POINTERS: Call(conv3x3, x, w, work.out, pixels, *x.shape[1:], filters, *work.tiles)}
