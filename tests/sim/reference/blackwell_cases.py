"""Triton's cases for clusters (sm_90), tcgen05 (sm_100) and block scaling (sm_100, sm_120)."""

import re
from functools import partial

import ml_dtypes
import numpy as np
from triton.experimental.gluon import language as gl

from tests.sim.kernels import aligned
from tests.sim.reference import blackwell_kernels as kernels
from tests.sim.reference import triton_kernels
from tests.sim.reference.case import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    I8,
    I32,
    U8,
    Case,
    blank,
    random,
    wide,
)
from tests.sim.reference.triton_cases import (
    Descriptor,
    attention_case,
    matmul_case,
    softmax,
    tma_case,
    triton_case,
)

E2M1 = ml_dtypes.float4_e2m1fn


def swizzled(bits, **options):
    return gl.NVMMASharedLayout(128, bits, 2, **options)


def cluster_softmax_case(name, rng):
    x = random(rng, (3, 3001), F32)
    values, want = [x, blank(x.shape, F32), 3001], {1: softmax(wide(x))}
    return triton_case(
        name, triton_kernels.softmax_kernel, 90, (3,), values, {"BLOCK": 4096}, want, 1e-6, ctas=2
    )


def multicast_case(name, rng):
    """Seven steps take a ring of three into its third lap.

    The last block's rows all lie outside A and C.
    """
    M, N, K = 150, 168, 400
    a, b, c = random(rng, (M, K), F16), random(rng, (K, N), F16), blank((M, N), F16)
    by_rows, copied = swizzled(16, cga_layout=[[1, 0]]), swizzled(16, cga_layout=[[0, 0]])
    values = [
        Descriptor(a, (128, 64), by_rows),
        Descriptor(b, (64, 128), copied),
        Descriptor(c, (128, 128), by_rows),
        7,
    ]
    return triton_case(
        name,
        kernels.multicast_kernel,
        90,
        (2, 2),
        values,
        {"STAGES": 3},
        {2: wide(a) @ wide(b)},
        1e-3,
        ctas=2,
    )


def split_k_case(name, rng):
    a, b, c = random(rng, (100, 160), F16), random(rng, (160, 72), F16), random(rng, (100, 72), F32)
    values, want = [Descriptor(array, (64, 64)) for array in (a, b, c)], wide(a) @ wide(b) + c
    return triton_case(
        name,
        kernels.split_k_kernel,
        90,
        (2, 2, 3),
        values,
        {"BM": 64, "BN": 64, "BK": 64},
        {2: want},
        1e-5,
    )


def im2col_case(name, rng):
    """Height and width differ in every respect.

    The last 6 pixels and the last 8 channels lie outside the array.
    """
    x, steps, pads = random(rng, (3, 10, 16, 56), F16), (2, 3), (1, 2)
    padded = np.pad(wide(x), ((0, 0), (pads[0], pads[0]), (pads[1], pads[1]), (0, 8)))
    taps = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[
        :, :: steps[0], :: steps[1]
    ]
    want = np.pad(taps.reshape(90, 64, 9).transpose(2, 0, 1), ((0, 0), (0, 6), (0, 0)))
    im2col = {
        "lower": tuple(-pad for pad in pads),
        "upper": tuple(pad - 2 for pad in pads),
        "steps": steps,
    }
    values = [
        Descriptor(x, (32, 64), swizzled(16), im2col),
        blank(want.shape, F16),
        *taps.shape[1:3],
    ]
    return triton_case(
        name,
        kernels.im2col_kernel,
        90,
        (3, 9),
        values,
        {"STEPS": steps, "LOWER": im2col["lower"]},
        {1: want},
        0,
    )


def gather_case(name, rng):
    table, picks = random(rng, (50, 36), F32), rng.permutation(64).astype(I32) - 7
    want = np.pad(wide(table), ((7, 7), (0, 4)))[picks + 7, 8:]
    values = [Descriptor(table, (1, 32)), picks, blank(want.shape, F32)]
    return triton_case(name, kernels.gather_kernel, 100, (2,), values, {"ROWS": 32}, {2: want}, 0)


def shapes_case(name, rng):
    x, halves = random(rng, (128, 32), F32), random(rng, (128, 32), F16)
    want = np.concatenate([x, x, x, x[:64]])
    values = [x, halves, blank(want.shape, F32), blank(halves.shape, F16)]
    return triton_case(
        name, kernels.shapes_kernel, 100, (1,), values, {}, {2: wide(want), 3: wide(halves)}, 0
    )


def copied_operand_case(name, rng):
    a, b, c = (
        random(rng, (128, 32), F32),
        random(rng, (64, 32), F32),
        blank((128, 64), F32),
    )  # Gluon copies only 32-bit types
    values = [Descriptor(array, array.shape, swizzled(32)) for array in (a, b, c)]
    return triton_case(
        name, kernels.copied_operand_kernel, 100, (1,), values, {}, {2: wide(a) @ wide(b).T}, 2e-3
    )


def persistent_case(name, rng):
    M, N, K = 300, 168, 328
    a, b, c = random(rng, (M, K), F16), random(rng, (N, K), F16), blank((M, N), F16)
    values = [
        Descriptor(a, (128, 64)),
        Descriptor(b, (128, 64)),
        Descriptor(c, (128, 128)),
        M,
        N,
        K,
    ]
    constants = {"BM": 128, "BN": 128, "BK": 64}
    return triton_case(
        name,
        kernels.persistent_kernel,
        100,
        (2,),
        values,
        constants,
        {2: wide(a) @ wide(b).T},
        1e-3,
    )


def pair_case(name, rng, rows, pairs, paired=True):
    """With two pairs, each has its own rows, and B is multicast to both."""
    (M, N, K), more = (rows + 40, 168, 200), [[2, 0]] * (pairs - 1)
    a, b, c = random(rng, (M, K), F16), random(rng, (K, N), F16), blank((M, N), F16)
    by_rows, by_columns = (
        swizzled(16, cga_layout=[[1, 0], *more]),
        swizzled(16, cga_layout=[[0, int(paired)], *[[0, 0]] * len(more)]),
    )
    values = [
        Descriptor(a, (rows, 64), by_rows),
        Descriptor(b, (64, 128), by_columns),
        Descriptor(c, (rows, 128), by_rows),
        4,
    ]
    return triton_case(
        name,
        kernels.pair_kernel,
        100,
        (2, 2),
        values,
        {"PAIRED": paired},
        {2: wide(a) @ wide(b)},
        1e-3,
        ctas=2 * pairs,
    )


def pair_ring_case(name, rng):
    """Three tiles of four steps reuse the first accumulator, and go round the ring four times."""
    M, N, K = 296, 360, 200
    a, b, c = random(rng, (M, K), F16), random(rng, (K, N), F16), blank((M, N), F16)
    by_rows, by_columns = swizzled(16, cga_layout=[[1, 0]]), swizzled(16, cga_layout=[[0, 1]])
    values = [
        Descriptor(a, (256, 64), by_rows),
        Descriptor(b, (64, 128), by_columns),
        Descriptor(c, (256, 128), by_rows),
        3,
        4,
    ]
    return triton_case(
        name,
        kernels.pair_ring_kernel,
        100,
        (2,),
        values,
        {"STAGES": 3},
        {2: wide(a) @ wide(b)},
        1e-3,
        ctas=2,
    )


def pack_scales(scales):
    """Blocks of 128 rows by 4 scales, in which `(r, k)` is byte `r % 32 * 16 + r // 32 * 4 + k`."""
    rows, columns = scales.shape
    blocks = scales.reshape(rows // 128, 4, 32, columns // 4, 4).transpose(0, 3, 2, 1, 4)
    return blocks.reshape(rows // 128, columns // 4, 2, 256).copy()


def scaled_operand(rng, shape, dtype, group, tile):
    """Descriptors of a K-major operand and of its scales, and the values that they stand for."""
    (rows, depth), (tile_rows, tile_depth) = shape, tile
    elements = (2 * rng.standard_normal(shape)).astype(dtype)
    if group == 16:
        scales = rng.uniform(0.25, 4, (rows, depth // group)).astype(E4M3)
        factors = wide(scales)
    else:
        scales = rng.integers(125, 130, (rows, depth // group)).astype(U8)
        factors = 2.0 ** (wide(scales) - 127)
    stored = (
        elements.view(U8)[:, ::2] | elements.view(U8)[:, 1::2] << 4 if dtype is E2M1 else elements
    )
    operand = Descriptor(aligned(stored), (tile_rows, tile_depth * stored.shape[1] // depth))
    packed = Descriptor(pack_scales(scales), (tile_rows // 128, tile_depth // group // 4, 2, 256))
    return operand, packed, wide(elements) * factors.repeat(group, 1)


def scaled_case(name, rng, sm, dtypes, group, columns=128, depth=128):
    M, N, K = 256, 256, 3 * depth
    a, a_scales, x = scaled_operand(rng, (M, K), dtypes[0], group, (128, depth))
    b, b_scales, y = scaled_operand(rng, (N, K), dtypes[-1], group, (columns, depth))
    names = {E4M3: "e4m3", E5M2: "e5m2", E2M1: "e2m1"}
    values = [a, b, a_scales, b_scales, blank((M, N), F32), N, 3]
    constants = {"A": names[dtypes[0]], "B": names[dtypes[-1]], "SCALES": depth // group}
    return triton_case(
        name,
        kernels.scaled_kernel,
        sm,
        (2, N // columns),
        values,
        constants,
        {4: x @ y.T},
        1e-5,
        stages=2,
    )


def scaled_pair_case(name, rng):
    (a, a_scales, x), (b, b_scales, y) = (
        scaled_operand(rng, (256, 128), E2M1, 16, (256, 128)) for _ in range(2)
    )
    a.layout = b.layout = gl.NVMMASharedLayout(64, 8, 2, cga_layout=[[1, 0]])
    a_scales.layout, b_scales.layout = (
        gl.NVMMASharedLayout(0, 8, 4, cga_layout=[[split, 0, 0, 0]]) for split in (1, 0)
    )
    c = Descriptor(blank((256, 256), F32), (256, 256), swizzled(32, cga_layout=[[1, 0]]))
    return triton_case(
        name,
        kernels.scaled_pair_kernel,
        100,
        (1,),
        [a, b, a_scales, b_scales, c],
        {},
        {4: x @ y.T},
        1e-5,
        ctas=2,
    )


def stealing_case(name, rng, ctas):
    """Only two programs of twelve may start, so the case fails unless they steal the rest."""
    x = random(rng, (3, 4, 256), I32)
    values, layout = (
        [x, np.zeros_like(x), np.zeros(1, I32)],
        gl.BlockedLayout([1], [32], [4], [0], [[1]] * (ctas - 1)),
    )
    case = triton_case(
        name,
        kernels.stealing_kernel,
        100,
        (4, 3),
        values,
        {"layout": layout},
        {1: x, 2: np.array([2])},
        0,
        ctas=ctas,
    )
    case.options = {"resident": 2}
    return case


def word(descriptor):
    """An instruction descriptor, as Triton writes it."""
    return rf"mov.b32\s+%r\d+, {descriptor};"


A_IN_TENSOR_MEMORY = r"tcgen05.mma\S+ \[[^]]+\], \["

# Each case, and regular expressions for what it is there to confirm. `build` refuses PTX that lacks
# one.
CASES = {
    "cluster_softmax": (
        cluster_softmax_case,
        ["mapa.shared::cluster", "ld.shared::cluster", "barrier.cluster.wait"],
    ),
    "cluster_multicast": (
        multicast_case,
        ["multicast::cluster", "mbarrier.arrive.shared::cluster", "wgmma", "setmaxnreg"],
    ),
    "tma_reduce": (split_k_case, ["cp.reduce.async.bulk.tensor"]),
    "tma_im2col": (im2col_case, ["global.im2col"]),
    "tma_gather": (gather_case, ["tile::gather4"]),
    "tmem_shapes": (
        shapes_case,
        ["32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2", r"\.pack::16b", "unpack::16b"],
    ),
    "tc_f16": (
        partial(matmul_case, sm=100, dtype=F16, tile=(128, 128, 64), out=F16),
        ["kind::f16", word(0x08210010)],
    ),
    "tc_bf16_m64": (
        partial(matmul_case, sm=100, dtype=BF16, tile=(64, 64, 32), a_k=False, b_k=True),
        [word(0x04108490)],
    ),
    "tc_tf32": (
        partial(matmul_case, sm=100, dtype=F32, tile=(128, 64, 32), warps=8),
        ["kind::tf32", word(0x08100910)],
    ),
    "tc_fp8": (
        partial(matmul_case, sm=100, dtype=E4M3, b_dtype=E5M2, tile=(128, 64, 64)),
        ["kind::f8f6f4", word(0x08110410)],
    ),
    "tc_fp8_e5m2_first": (
        partial(matmul_case, sm=100, dtype=E5M2, b_dtype=E4M3, tile=(128, 64, 64)),
        ["kind::f8f6f4", word(0x08110090)],
    ),
    "tc_int8": (
        partial(matmul_case, sm=100, dtype=I8, tile=(128, 32, 32), b_k=True, out=I32),
        ["kind::i8", word(0x080804A0)],
    ),
    "tc_copied_a": (copied_operand_case, ["tcgen05.cp.cta_group::1.128x256b", A_IN_TENSOR_MEMORY]),
    "tc_attention": (partial(attention_case, sm=100, S=384, BM=128), [A_IN_TENSOR_MEMORY]),
    "tc_persistent": (persistent_case, ["tcgen05.mma", "setmaxnreg", "cp.async.bulk.tensor"]),
    "tc_pair_m128": (partial(pair_case, rows=128, pairs=1), ["mma.cta_group::2", word(0x08210010)]),
    "tc_pair_m256": (
        partial(pair_case, rows=512, pairs=2),
        [r"tensor.2d.cta_group::2\S*multicast", word(0x10210010)],
    ),
    "tc_multicast": (
        partial(pair_case, rows=256, pairs=1, paired=False),
        [r"commit.cta_group::1\S*multicast", r"tensor.2d\S*multicast"],
    ),
    "tc_pair_ring": (
        pair_ring_case,
        ["mma.cta_group::2", "setmaxnreg", "mbarrier.arrive.shared::cluster"],
    ),
    "tc_mxfp8": (
        partial(scaled_case, sm=100, dtypes=[E5M2, E4M3], group=32),
        ["mxf8f6f4.block_scale", "warpx4.32x128b"],
    ),
    "tc_mxfp8_fp4": (
        partial(scaled_case, sm=100, dtypes=[E4M3, E2M1], group=32),
        ["mxf8f6f4", word(0x68A01430)],
    ),
    "tc_mxfp4": (
        partial(scaled_case, sm=100, dtypes=[E2M1], group=32, depth=256),
        ["mxf4.block_scale.block32"],
    ),
    "tc_nvfp4": (
        partial(scaled_case, sm=100, dtypes=[E2M1], group=16, columns=256),
        ["mxf4nvf4.block_scale.block16"],
    ),
    "tc_nvfp4_pair": (scaled_pair_case, ["cp.cta_group::2", "mma.cta_group::2.kind::mxf4nvf4"]),
    "stealing": (partial(stealing_case, ctas=1), ["try_cancel", "get_first_ctaid::y"]),
    "stealing_cluster": (partial(stealing_case, ctas=2), [r"try_cancel\S*multicast::cluster::all"]),
    "sm120_tma": (
        partial(tma_case, tile=(128, 64, 64), sm=120),
        ["cp.async.bulk.tensor.2d.shared::cta", "mma.sync.aligned.m16n8k16"],
    ),
    "sm120_mxfp8": (
        partial(scaled_case, sm=120, dtypes=[E4M3], group=32),
        [r"m16n8k32\S*scale_vec::1X"],
    ),
    "sm120_mxfp4": (
        partial(scaled_case, sm=120, dtypes=[E2M1], group=32),
        [r"m16n8k64\S*scale_vec::2X\S*ue8m0"],
    ),
    "sm120_nvfp4": (
        partial(scaled_case, sm=120, dtypes=[E2M1], group=16),
        [r"m16n8k64\S*scale_vec::4X\S*ue4m3"],
    ),
}


def build(name: str, seed: int = 0) -> Case:
    make, forms = CASES[name]
    case = make(name, np.random.default_rng(seed))
    if missing := [form for form in forms if not re.search(form, case.ptx)]:
        raise ValueError(f"the PTX of {name} lacks {missing}")
    return case
