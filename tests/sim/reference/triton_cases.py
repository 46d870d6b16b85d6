"""Reference cases whose PTX Triton compiles, with no GPU.

The simulator has no part in the PTX or in the expected values, so a disagreement points at it.
"""

import math
import re
from dataclasses import dataclass
from functools import partial

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource

from tests.sim.reference import triton_kernels as kernels
from tests.sim.reference.case import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    I32,
    U8,
    Case,
    blank,
    random,
    wide,
)
from tilec.sim import TensorMap

TRITON_TYPES = {
    F16: "fp16",
    F32: "fp32",
    F64: "fp64",
    I8: "i8",
    U8: "u8",
    I32: "i32",
    BF16: "bf16",
    E4M3: "fp8e4nv",
    E5M2: "fp8e5",
}


@dataclass
class Descriptor:
    """A Triton tensor-descriptor argument; the compiler chooses the real box."""

    array: np.ndarray
    block: tuple
    layout: object = None  # the shared-memory layout, which only Gluon kernels state
    im2col: dict | None = None

    def type(self):
        kind, fields = "tensordesc", f"{TRITON_TYPES[self.array.dtype.type]}{list(self.block)}"
        if self.im2col:
            kind, fields = "tensordesc_im2col", f"{fields},input_rank={self.array.ndim}"
        return f"{kind}<{fields},{self.layout!r}>" if self.layout else f"{kind}<{fields}>"

    def parameters(self, chosen):
        array, swizzle = self.array, (0, 32, 64, 128)[chosen["swizzle"]]
        options = {"im2col": self.im2col, "padded_fp4": bool(chosen["fp4_padded"])}
        strides = [stride // array.itemsize for stride in array.strides]
        return [TensorMap(array, chosen["block_size"], swizzle, **options), *array.shape, *strides]


def triton_case(
    name, kernel, sm, grid, values, constants, expected, tolerance, warps=4, stages=3, ctas=1
):
    """Compile `kernel` and lay `values` out as its parameters. `grid` counts clusters of `ctas`."""
    signature, attrs = {}, {}
    for position, (arg, value) in enumerate(zip(kernel.arg_names, values, strict=False)):
        if isinstance(value, Descriptor):
            signature[arg] = value.type()
        elif isinstance(value, np.ndarray):
            signature[arg] = "*" + TRITON_TYPES[value.dtype.type]
        else:
            signature[arg] = "i32" if isinstance(value, int) else "fp32"
        if isinstance(value, np.ndarray) or (isinstance(value, int) and value % 16 == 0):
            attrs[(position,)] = [["tt.divisibility", 16]]
    signature.update(dict.fromkeys(constants, "constexpr"))
    compiled = triton.compile(
        (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, attrs),
        target=GPUTarget("cuda", sm, 32),
        options={
            "num_warps": warps,
            "num_stages": stages,
            "num_ctas": ctas,
            "enable_fp_fusion": True,
        },
    )
    meta = compiled.metadata
    assert meta.global_scratch_size == 0 and meta.profile_scratch_size == 0
    layouts = iter(meta.tensordesc_meta or ())
    args, positions = [], []
    for value in values:
        positions.append(len(args))
        args += value.parameters(next(layouts)) if isinstance(value, Descriptor) else [value]
    args += [0, 0]  # global and profiling scratch pointers
    expected = {positions[i]: want for i, want in expected.items()}
    return Case(
        name,
        compiled.asm["ptx"],
        (grid[0] * ctas, *grid[1:]),
        (32 * meta.num_warps,),
        meta.shared,
        args,
        expected,
        tolerance,
    )


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def add_case(name, rng):
    x, y = random(rng, 1000, F32), random(rng, 1000, F32)
    return triton_case(
        name,
        kernels.add_kernel,
        80,
        (4,),
        [x, y, blank(1000, F32), 1000],
        {"BLOCK": 256},
        {2: x + y},
        0,
    )


def eviction_case(name, rng):
    x, y = random(rng, 1000, F32), random(rng, 1000, F32)
    values = [x, y, blank(1000, F32), 1000]
    case = triton_case(
        name, kernels.eviction_kernel, 80, (4,), values, {"BLOCK": 256}, {2: x + y}, 0
    )
    assert "createpolicy.fractional.L2::evict_last" in case.ptx and "L2::cache_hint" in case.ptx
    return case


def softmax_case(name, rng):
    x = random(rng, (8, 781), F32)
    values = [x, blank(x.shape, F32), 781]
    return triton_case(
        name, kernels.softmax_kernel, 80, (8,), values, {"BLOCK": 1024}, {1: softmax(wide(x))}, 1e-6
    )


def cumsum_case(name, rng):
    x = random(rng, (4, 1024), I32)
    return triton_case(
        name,
        kernels.cumsum_kernel,
        80,
        (4,),
        [x, blank(x.shape, I32)],
        {"BLOCK": 1024},
        {1: x.cumsum(1)},
        0,
    )


def vector_atomics_case(name, rng):
    x, first = (rng.integers(-9, 9, (3, 1024)) for _ in range(2))
    values = [x.astype(F32), np.zeros(1024, F32), first.astype(F16), np.zeros((3, 1024), F16)]
    kernel, expected = kernels.vector_atomics_kernel, {1: x.sum(0), 2: first + x, 3: first}
    case = triton_case(name, kernel, 90, (3,), values, {"BLOCK": 1024}, expected, 0)
    assert re.search(r"add\.v4\.f32", case.ptx) and re.search(r"add\.noftz\.v\d\.f16", case.ptx)
    return case


def atomics_case(name, rng):
    keys, weights = rng.integers(0, 13, 1000).astype(I32), random(rng, 1000, F32)
    values = [keys, weights, np.zeros(13, I32), np.zeros(13, F32), np.zeros(13, I32), 1000]
    peaks = np.array([np.flatnonzero(keys == key).max() for key in range(13)])
    expected = {2: np.bincount(keys), 3: np.bincount(keys, weights), 4: peaks}
    return triton_case(
        name, kernels.atomics_kernel, 80, (4,), values, {"BLOCK": 256}, expected, 1e-5
    )


def scalars_case(name, rng):
    a, b = random(rng, 256, F32), random(rng, 256, F32)
    p, q = rng.integers(-(2**31), 2**31, 256), rng.integers(1, 999, 256) * rng.choice([-1, 1], 256)
    rows = [
        np.trunc(p / q),
        np.fmod(p, q),
        p >> (q & 31),
        (p % 2**32).astype("u8") * (q % 2**32).astype("u8") >> 32,
        np.minimum(p, q),
        abs(p),
        p * q >> 9,
        p.astype(I8),
        np.trunc(a * 64),
        np.floor(a),
        p.astype(F32),
        a != b,
        a / b,
        np.sqrt(abs(a)),
        a.astype(F16) * b.astype(F16),
        a.astype(BF16) + b.astype(BF16),
        a.astype(E4M3),
        a.astype(E5M2),
    ]
    want = np.array([wide(row) for row in rows])
    values = [a, b, p.astype(I32), q.astype(I32), blank(want.shape, F64)]
    return triton_case(name, kernels.scalars_kernel, 90, (1,), values, {"N": 256}, {4: want}, 0)


def transpose_case(name, rng):
    x = random(rng, (64, 64), F16)
    return triton_case(
        name,
        kernels.transpose_kernel,
        90,
        (1,),
        [x, blank(x.shape, F16)],
        {"N": 64},
        {1: wide(x.T)},
        0,
    )


def window_case(name, rng, columns):
    x = random(rng, (20, columns - 8), F16)
    values = [Descriptor(x, (32, columns)), blank((32, columns), F16), -3, -8]
    want = np.pad(wide(x), ((3, 9), (8, 0)))
    return triton_case(
        name,
        kernels.window_kernel,
        90,
        (1,),
        values,
        {"ROWS": 32, "COLUMNS": columns},
        {1: want},
        0,
    )


def unswizzled_case(name, rng):
    a, b = random(rng, (64, 64), F16), random(rng, (64, 64), F16)
    values = [a, b, blank((64, 64), F32)]
    return triton_case(
        name, kernels.unswizzled_kernel, 90, (1,), values, {}, {2: wide(a) @ wide(b)}, 1e-5
    )


def specialised_case(name, rng):
    (M, N, K), layout = (150, 168, 328), gl.NVMMASharedLayout(128, 16, 2)
    a, b, c = random(rng, (M, K), F16), random(rng, (K, N), F16), blank((M, N), F16)
    values = [
        Descriptor(a, (128, 64), layout),
        Descriptor(b, (64, 128), layout),
        Descriptor(c, (128, 128), layout),
        6,
    ]
    return triton_case(
        name,
        kernels.specialised_kernel,
        90,
        (2, 2),
        values,
        {"STAGES": 2},
        {2: wide(a) @ wide(b)},
        1e-3,
        warps=8,
    )


def matmul_case(
    name,
    rng,
    sm,
    dtype,
    tile,
    a_k=True,
    b_k=False,
    out=F32,
    shape=(144, 176, 208),
    warps=4,
    acc=tl.float32,
    precision=None,
    b_dtype=None,
):
    M, N, K = shape
    a, b = random(rng, (M, K), dtype), random(rng, (K, N), b_dtype or dtype)
    values = [a if a_k else a.T.copy(), b.T.copy() if b_k else b, blank((M, N), out), M, N, K]
    constants = dict(zip(("BM", "BN", "BK"), tile, strict=True), A_K_MAJOR=a_k, B_K_MAJOR=b_k)
    constants |= {"ACC": tl.int32 if out is I32 else acc, "PRECISION": precision}
    tolerance = {
        I32: 0,
        F16: 1e-3,
        F32: 2e-3 if dtype is F32 and not precision else 1e-5,
        F64: 1e-14,
    }[out]
    tolerance *= 4 if acc is tl.float16 else 1
    grid = (triton.cdiv(M, tile[0]), triton.cdiv(N, tile[1]))
    return triton_case(
        name,
        kernels.matmul_kernel,
        sm,
        grid,
        values,
        constants,
        {2: wide(a) @ wide(b)},
        tolerance,
        warps,
    )


def mixed_float8_case(name, rng, **options):
    case = matmul_case(name, rng, tile=(64, 64, 64), b_k=True, shape=(64, 64, 128), **options)
    family, a, b = name.split("_")
    assert re.search(rf"\b{family}\.\S*\.f32\.{a}\.{b}", case.ptx)
    return case


def tma_case(name, rng, tile, b_k=False, specialise=False, shape=(150, 168, 328), warps=4, sm=90):
    (M, N, K), (BM, BN, BK) = shape, tile
    a, b = random(rng, (M, K), F16), random(rng, (K, N), F16)
    b_desc = Descriptor(b.T.copy(), (BN, BK)) if b_k else Descriptor(b, (BK, BN))
    values = [Descriptor(a, (BM, BK)), b_desc, Descriptor(blank((M, N), F16), (BM, BN)), K]
    constants = {"BM": BM, "BN": BN, "BK": BK, "B_K_MAJOR": b_k, "SPECIALISE": specialise}
    grid = (triton.cdiv(M, BM), triton.cdiv(N, BN))
    return triton_case(
        name,
        kernels.tma_matmul_kernel,
        sm,
        grid,
        values,
        constants,
        {2: wide(a) @ wide(b)},
        1e-3,
        warps,
    )


def transposed_store_case(name, rng):
    a, b = random(rng, (64, 64), F16), random(rng, (64, 64), F16)
    values = [Descriptor(array, (64, 64)) for array in (a, b, blank((64, 64), F16))]
    return triton_case(
        name,
        kernels.transposed_store_kernel,
        90,
        (1,),
        values,
        {},
        {2: (wide(a) @ wide(b)).T},
        1e-3,
    )


def attention_case(name, rng, sm, S=256, BM=64):
    heads, D = 2, 64
    q, k, v = (random(rng, (heads, S, D), F16) for _ in range(3))
    scores = wide(q) @ wide(k).transpose(0, 2, 1) * D**-0.5
    want = softmax(np.where(np.tri(S, dtype=bool), scores, -np.inf)) @ wide(v)
    values = [q, k, v, blank(q.shape, F16), S, D**-0.5]
    constants = {"BM": BM, "BN": 64, "D": D}
    return triton_case(
        name, kernels.attention_kernel, sm, (S // BM, heads), values, constants, {3: want}, 1e-3
    )


def batched_case(name, rng):
    a, b = random(rng, (3, 50, 64), F16), random(rng, (3, 64, 40), F16)
    values = [Descriptor(array, (1, 64, 64)) for array in (a, b, blank((3, 50, 40), F16))]
    return triton_case(
        name, kernels.batched_kernel, 90, (3,), values, {}, {2: wide(a) @ wide(b)}, 1e-3
    )


def box_case(name, rng, shape, box, corner):
    x = random(rng, shape, F16)
    window = tuple(slice(start, start + size) for start, size in zip(corner, box, strict=True))
    stored = np.zeros_like(x)
    stored[window] = x[window] + 1
    loaded = np.pad(x, [(0, size) for size in box])[window]
    values = [Descriptor(x, box), Descriptor(np.zeros_like(x), box), blank(box, F16)]
    constants, expected = (
        {"CORNER": corner, "SIZE": math.prod(box)},
        {1: wide(stored), 2: wide(loaded)},
    )
    return triton_case(name, kernels.box_kernel, 90, (1,), values, constants, expected, 0)


def fragment_case(name, rng, store, transposed):
    x = random(rng, (16, 8), F16)
    constants = {"COLUMNS": 8, "STORE": store, "ORDER": (0, 1) if transposed else (1, 0)}
    values = [x, blank(x.shape, F16)]
    case = triton_case(
        name, kernels.fragment_kernel, 90, (1,), values, constants, {1: wide(x)}, 0, warps=1
    )
    opcode = f"{'st' if store else 'ld'}matrix.sync.aligned.m8n8.x2{'.trans' * transposed}.shared"
    assert opcode in case.ptx
    return case


BIG = (512, 512, 512)
CASES = {
    "add": add_case,
    "eviction": eviction_case,
    "softmax": softmax_case,
    "cumsum": cumsum_case,
    "atomics": atomics_case,
    "vector_atomics": vector_atomics_case,
    "scalars": scalars_case,
    "transpose": transpose_case,
    "mma_f16": partial(matmul_case, sm=80, dtype=F16, tile=(64, 64, 32), out=F16),
    "mma_bf16_kmajor": partial(matmul_case, sm=80, dtype=BF16, tile=(64, 64, 32), b_k=True),
    "mma_tf32": partial(matmul_case, sm=80, dtype=F32, tile=(64, 64, 32)),
    "mma_int8": partial(matmul_case, sm=80, dtype=I8, tile=(64, 64, 64), b_k=True, out=I32),
    "mma_e4m3": partial(matmul_case, sm=89, dtype=E4M3, tile=(64, 64, 64), b_k=True),
    "wgmma_kmajor_128": partial(
        matmul_case, sm=90, dtype=F16, tile=(64, 64, 64), b_k=True, out=F16
    ),
    "wgmma_kmajor_64": partial(matmul_case, sm=90, dtype=F16, tile=(64, 64, 32), b_k=True),
    "wgmma_kmajor_32": partial(matmul_case, sm=90, dtype=F16, tile=(64, 64, 16), b_k=True),
    "wgmma_nmajor_128": partial(matmul_case, sm=90, dtype=F16, tile=(128, 128, 64), warps=8),
    "wgmma_nmajor_64": partial(matmul_case, sm=90, dtype=F16, tile=(64, 32, 32)),
    "wgmma_nmajor_32": partial(matmul_case, sm=90, dtype=F16, tile=(64, 16, 32)),
    "wgmma_mmajor_bf16": partial(matmul_case, sm=90, dtype=BF16, tile=(128, 64, 32), a_k=False),
    "wgmma_unswizzled": unswizzled_case,
    "wgmma_tf32": partial(matmul_case, sm=90, dtype=F32, tile=(64, 64, 32), b_k=True),
    "wgmma_int8": partial(matmul_case, sm=90, dtype=I8, tile=(64, 64, 64), b_k=True, out=I32),
    "wgmma_e4m3": partial(matmul_case, sm=90, dtype=E4M3, tile=(64, 64, 128), b_k=True),
    "wgmma_e5m2": partial(matmul_case, sm=90, dtype=E5M2, tile=(64, 64, 64), b_k=True),
    "mma_e4m3_e5m2": partial(mixed_float8_case, sm=89, dtype=E4M3, b_dtype=E5M2),
    "mma_e5m2_e4m3": partial(mixed_float8_case, sm=89, dtype=E5M2, b_dtype=E4M3),
    "wgmma_e4m3_e5m2": partial(mixed_float8_case, sm=90, dtype=E4M3, b_dtype=E5M2),
    "wgmma_e5m2_e4m3": partial(mixed_float8_case, sm=90, dtype=E5M2, b_dtype=E4M3),
    "tma_128": partial(tma_case, tile=(128, 128, 64)),
    "tma_64": partial(tma_case, tile=(64, 32, 32), b_k=True),
    "tma_32": partial(tma_case, tile=(64, 16, 16)),
    "tma_transposed_store": transposed_store_case,
    "tma_window_128": partial(window_case, columns=64),
    "tma_window_64": partial(window_case, columns=32),
    "tma_window_32": partial(window_case, columns=16),
    "specialised_ring": specialised_case,
    "specialised_auto": partial(tma_case, tile=(64, 64, 64), b_k=True, specialise=True),
    "attention_sm80": partial(attention_case, sm=80),
    "attention_sm90": partial(attention_case, sm=90),
    "mma_f16_accumulator": partial(
        matmul_case, sm=80, dtype=F16, tile=(32, 32, 32), out=F16, acc=tl.float16
    ),
    "wgmma_f16_accumulator": partial(
        matmul_case, sm=90, dtype=F16, tile=(64, 32, 32), out=F16, acc=tl.float16
    ),
    "mma_f64_sm80": partial(
        matmul_case, sm=80, dtype=F64, tile=(32, 32, 16), out=F64, acc=tl.float64
    ),
    "mma_f64_sm90": partial(
        matmul_case, sm=90, dtype=F64, tile=(32, 32, 16), out=F64, acc=tl.float64
    ),
    "tma_3d_unit_axis": batched_case,
    "tma_1d": partial(box_case, shape=(56,), box=(64,), corner=(8,)),
    "tma_3d": partial(box_case, shape=(3, 11, 40), box=(2, 8, 32), corner=(2, 5, 16)),
    "tma_4d": partial(box_case, shape=(3, 4, 9, 24), box=(1, 2, 8, 16), corner=(1, 3, 2, 16)),
    "tma_5d": partial(
        box_case, shape=(2, 3, 3, 9, 72), box=(2, 1, 2, 8, 64), corner=(1, 2, 0, 4, 16)
    ),
    "ldmatrix_x2": partial(fragment_case, store=False, transposed=False),
    "ldmatrix_x2_trans": partial(fragment_case, store=False, transposed=True),
    "stmatrix_x2": partial(fragment_case, store=True, transposed=False),
    "stmatrix_x2_trans": partial(fragment_case, store=True, transposed=True),
    "big_mma": partial(matmul_case, sm=80, dtype=F16, tile=(128, 128, 32), out=F16, shape=BIG),
    "big_wgmma": partial(
        matmul_case, sm=90, dtype=F16, tile=(128, 128, 64), out=F16, shape=BIG, warps=8
    ),
    "big_fma": partial(
        matmul_case, sm=80, dtype=F32, tile=(64, 64, 16), shape=BIG, precision="ieee"
    ),
    "big_tma": partial(tma_case, tile=(128, 128, 64), shape=BIG),
}


def build(name: str, seed: int = 0) -> Case:
    return CASES[name](name, np.random.default_rng(seed))
