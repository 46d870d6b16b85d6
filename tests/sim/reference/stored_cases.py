"""Reference cases whose PTX is stored, so that they need no compiler.

Each `.cu` file gives the nvcc command for its `.ptx`, and `make_old_targets.py` writes the others.
"""

from pathlib import Path

import numpy as np

from tests.sim.reference.case import F16, F32, I32, Case, blank, random, wide
from tilec.sim import TensorMap


def stored_ptx(name):
    return Path(__file__).with_name(f"{name}.ptx").read_text()


def divergent_case(name, rng):
    seeds = rng.integers(1, 500, (3, 8, 16)).astype(I32)
    v, steps = seeds.copy(), np.zeros_like(seeds)
    while (v != 1).any():
        steps += v != 1
        v = np.where(v == 1, 1, np.where(v % 2, 3 * v + 1, v // 2))
    args = [seeds, blank((3, 16, 8), I32), np.zeros(1, I32)]
    expected = {1: steps.transpose(0, 2, 1), 2: steps.sum()}
    return Case(name, stored_ptx("collatz"), (3,), (16, 8), 0, args, expected, 0)


def gathered_case(name, rng):
    steps = 5
    a, b = random(rng, (100, 64 * steps), F16), random(rng, (8, 64 * steps), F16)
    rows = rng.integers(0, 100, (2, 64)).astype(I32)
    args = [a, rows, TensorMap(b, (8, 64), 128), blank((2, 64, 8), F32), steps]
    expected = {3: wide(a[rows]) @ wide(b).T}
    return Case(name, stored_ptx("gathered_ring"), (2,), (256,), 0, args, expected, 1e-5)


def library_case(name, rng):
    x = np.concatenate([rng.uniform(0.5, 9, 60), [1e6, 1e15, 0.5, 2.5]])
    y = rng.uniform(0.1, 3, 64)
    bits = rng.integers(0, 2**32, 64).astype(np.uint32)
    small = np.minimum(x, 9)
    rows = [
        np.sin(x),
        np.exp(small),
        np.log(x),
        np.tanh(x),
        small**y,
        np.fmod(x, y),
        np.arctan2(x, y),
    ]
    rows += [np.floor(x + 0.5), np.cbrt(x), 1 / np.sqrt(x)]
    want = np.array(rows)
    warps = bits.reshape(2, 32)
    odd = (warps & 1).astype(np.int64)
    words = [warps.sum(1, np.uint32), warps.min(1), (odd << np.arange(32)).sum(1), [odd.sum()] * 2]
    args = [x, y, bits, blank(want.shape, np.float64), want, np.zeros((4, 2), np.uint32)]
    expected = {3: np.ones_like(want), 5: np.array(words, np.float64)}
    return Case(name, stored_ptx("library"), (1,), (64,), 0, args, expected, 1e-15)


def old_target_case(name, rng):
    a, b = random(rng, (32, 16), F16), random(rng, (32, 16), F16)
    args = [x.T.copy() if name.endswith("mmajor") else x for x in (a, b)] + [blank((32, 32), F32)]
    return Case(name, stored_ptx(name), (1,), (128,), 8192, args, {2: wide(a) @ wide(b).T}, 1e-6)


def old_target_bytes_case(name, rng):
    a, b = rng.integers(-128, 128, (2, 32, 32), np.int8)
    args = [a, b, blank((32, 32), I32)]
    return Case(name, stored_ptx(name), (1,), (128,), 8192, args, {2: wide(a) @ wide(b).T}, 0)


def byte_product_case(name, rng):
    entry = name.removeprefix("cute_")
    instruction, *types = entry.split("_")[:3]
    rows, threads = (64, 128) if instruction == "wgmma" else (16, 32)
    a, b = (
        rng.integers(0, 256, (n, 32), np.uint8).view({"u8": np.uint8, "s8": np.int8}[kind])
        for n, kind in zip((rows, 8), types, strict=True)
    )
    args, expected = [a, b, blank((rows, 8), I32)], {2: wide(a) @ wide(b).T}
    ptx = stored_ptx("library_fragments")
    return Case(name, ptx, (1,), (threads,), 0, args, expected, 0, {"entry": entry})


def single_matrix_case(name, rng):
    x, options = random(rng, (8, 8), F16), {"entry": name.removeprefix("cute_")}
    args, ptx = [x, blank(x.shape, F16)], stored_ptx("library_fragments")
    return Case(name, ptx, (1,), (32,), 0, args, {1: wide(x)}, 0, options)


def map_in_memory_case(name, rng):
    arrays = [random(rng, (6, 16), F32) for _ in range(3)]
    room = np.zeros(4 * 128, np.uint8)
    table = room[-room.ctypes.data % 128 :][: 3 * 128]
    table[:] = list(b"".join(bytes(TensorMap(x, (4, 8))) for x in arrays))
    args, expected = [table, blank((3, 4, 8), F32)], {1: wide(np.stack(arrays)[:, 1:5, 4:12])}
    ptx = stored_ptx("map_in_memory")
    return Case(name, ptx, (3,), (32,), 0, args, expected, 0, {"memory": arrays})


def neighbours_case(name, rng):
    x = random(rng, (4, 6, 64), I32)  # a grid of 6 by 4 blocks
    row, column = np.indices((4, 6))
    sender = (row % 2 * 2 + column % 2 - 1) % 4
    block = (row // 2 * 2 + sender // 2) * 6 + column // 2 * 2 + sender % 2
    places = np.stack([block, sender, sender % 2, sender // 2, column // 2, row // 2], -1)
    sums = x.reshape(2, 2, 3, 2, 64).sum((1, 3))[row // 2, column // 2]
    args = [x, blank(places.shape, I32), blank(sums.shape, I32)]
    return Case(name, stored_ptx("neighbours"), (6, 4), (64,), 0, args, {1: places, 2: sums}, 0)


def halves_case(name, rng):
    x = random(rng, (2, 5, 16, 32), I32)  # clusters, steps, rows, columns
    want = np.stack([x.sum((1, 2)), (x * np.arange(1, 17)[:, None]).sum((1, 2))], 1)
    args = [TensorMap(x.reshape(-1, 32), (8, 32)), blank(want.shape, I32), 5]
    return Case(name, stored_ptx("halves"), (4,), (32,), 0, args, {1: want[:, ::-1]}, 0)


def fenced_case(name, rng):
    a, b = random(rng, (128, 16), F16), random(rng, (16, 16), F16)
    return Case(
        name,
        stored_ptx("fenced"),
        (1,),
        (128,),
        0,
        [a, b, blank(a.shape, F32)],
        {2: wide(a) @ wide(b).T},
        1e-5,
    )


CASES = {
    **{
        f"cute_{form.format(types)}": byte_product_case
        for form in ("mma_{}", "wgmma_{}", "wgmma_{}_held")
        for types in ("u8_u8", "u8_s8", "s8_u8")
    },
    **{
        f"cute_{way}matrix_x1{order}": single_matrix_case
        for way in ("ld", "st")
        for order in ("", "_trans")
    },
    "nvcc_map_in_memory": map_in_memory_case,
    "mma_sm70_kmajor": old_target_case,
    "mma_sm70_mmajor": old_target_case,
    "mma_sm75": old_target_case,
    "mma_sm75_int8": old_target_bytes_case,
    "nvcc_divergent": divergent_case,
    "nvcc_gathered_ring": gathered_case,
    "cluster_nvcc": neighbours_case,
    "cluster_halves": halves_case,
    "tc_fenced": fenced_case,
    "nvcc_library": library_case,
}


def build(name):
    return CASES[name](name, np.random.default_rng(0))
