"""TMA's modes beyond the plain tile: im2col, rows by index, padded fp4 and reductions."""

import ctypes

import numpy as np
import pytest

from tests.sim.kernels import aligned, map_in_memory, run
from tests.stand_in import StandIn, Unavailable, library
from tests.stand_in.tensor_maps import PADDED_FP4, read_map
from tilec.runtime.cuda import driver
from tilec.sim import SimError, TensorMap

ACQUIRE = "fence.proxy.tensormap::generic.acquire.sys [%arg1], 128;"


def braces(numbers):
    return "{" + ", ".join(map(str, numbers)) + "}"


def load(array, box, coordinates, mode="tile", taps=(), size=512, **options):
    """The first 512 bytes of shared memory after one copy, of which `size` bytes are expected."""
    body = f"""{ACQUIRE} @%thread0 mbarrier.init.shared.b64 [smem+8192], 1; bar.sync 0;
        @%thread0 mbarrier.arrive.expect_tx.shared.b64 _, [smem+8192], {size};
        @%thread0 cp.async.bulk.tensor.{array.ndim}d.shared::cta.global.{mode}.mbarrier::complete_tx::bytes
            [smem], [%arg1, {braces(coordinates)}], [smem+8192] {f", {braces(taps)}" if taps else ""};
        W: mbarrier.try_wait.parity.shared.b64 %p0, [smem+8192], 0; @!%p0 bra W;
        ld.shared.u32 %r0, [%mine]; st.global.u32 [%at0], %r0;"""  # noqa: E501
    out = np.zeros(512, np.uint8)
    run(body, out, map_in_memory(array, box, **options), threads=128, memory=[array])
    return out.view(array.dtype)


def store(array, box, coordinates, opcode, blocks=1):
    """Send the numbers from 0, as words, out of each block."""
    body = f"""{ACQUIRE} st.shared.u32 [%mine], %t; fence.proxy.async; bar.sync 0;
        @%thread0 {opcode}.global.shared::cta.bulk_group [%arg1, {braces(coordinates)}], [smem];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    run(body, array, map_in_memory(array, box), blocks=blocks)


@pytest.mark.parametrize("seed", range(12))
def test_im2col_gives_the_patches_of_a_convolution(seed):
    rng, axes = np.random.default_rng(seed), 1 + seed % 3
    sizes, pads, steps, filters = (rng.integers(low, low + 3, axes) for low in (3, 0, 1, 1))
    x = rng.integers(1, 1000, (3, *sizes, 4)).astype(np.int32)
    padded = np.pad(x, [(0, 0), *zip(pads, pads, strict=True), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, filters, tuple(range(1, axes + 1)))
    tap = rng.integers(filters)
    patches = patches[:, *(slice(None, None, step) for step in steps), :, *tap]
    first = rng.integers(patches[..., 0].size)
    image, *place = np.unravel_index(first, patches.shape[:-1])
    im2col = {"lower": -pads, "upper": pads - (filters - 1), "steps": steps}
    corner = [0, *(place * steps - pads)[::-1], image]
    got = load(x, (32, 4), corner, "im2col", tuple(tap[::-1]), im2col=im2col)
    want = np.pad(patches.reshape(-1, 4), ((0, 32), (0, 0)))[first:][:32]
    assert (got.reshape(32, 4) == want).all()


IMAGES = aligned(np.ones((2, 5, 6, 4), np.int32))
WINDOWS = {"lower": (-1, -2), "upper": (-1, 0), "steps": (1, 2)}
BAD_IM2COL = {
    "1 to 1024 pixels": ((1025, 4), {}),
    "1 to 256": ((32, 260), {}),
    "multiple of 16 bytes": ((32, 3), {}),
    "from -128 to 127": ((32, 4), {"lower": (-129, 0)}),
    "steps must be": ((32, 4), {"steps": (1, 9)}),
    "enclose a pixel": ((32, 4), {"upper": (-6, 0)}),
}


@pytest.mark.parametrize("message", BAD_IM2COL)
def test_an_im2col_map_has_limits(message):
    box, change = BAD_IM2COL[message]
    with pytest.raises(SimError, match=message):
        TensorMap(IMAGES, box, im2col=WINDOWS | change)


def encode_im2col(box, windows):
    """The stand-in driver's status, and its map."""

    def inner_first(values, kind=ctypes.c_int):
        return (kind * len(values))(*values[::-1])

    out, number, pointer = aligned(np.zeros(128, np.uint8), 64), ctypes.c_int, ctypes.c_void_p
    types = pointer, number, number, *[pointer] * 5, number, number, pointer, *[number] * 4
    sizes = [inner_first(x, ctypes.c_uint64) for x in (IMAGES.shape, IMAGES.strides[:-1])]
    corners = [inner_first(windows[name]) for name in ("lower", "upper")]
    steps = inner_first([1, *windows["steps"], 1])
    encode = driver.entry_point("cuTensorMapEncodeIm2col", 12000, *types)
    head = out.ctypes.data, 3, 4, IMAGES.ctypes.data
    return encode(*head, *sizes, *corners, *box[::-1], steps, 0, 0, 0, 0), out.tobytes()


@pytest.fixture
def gpu():
    try:
        library()
    except Unavailable as reason:
        pytest.skip(str(reason))
    with StandIn("100"), driver.context_for([], 0).current():
        yield


def test_the_stand_in_driver_encodes_and_refuses_the_same_im2col_maps(gpu):
    status, raw = encode_im2col((32, 4), WINDOWS)
    assert status == 0
    assert bytes(read_map(raw)) == bytes(TensorMap(IMAGES, (32, 4), im2col=WINDOWS))
    for box, change in BAD_IM2COL.values():
        assert encode_im2col(box, WINDOWS | change)[0] == 1  # an invalid value


def test_the_stand_in_driver_counts_padded_fp4_in_elements(gpu):
    packed, out = aligned(np.zeros((4, 128), np.uint8)), aligned(np.zeros(128, np.uint8), 64)
    number, pointer, wide = ctypes.c_int, ctypes.c_void_p, ctypes.c_uint64 * 2
    types = pointer, number, number, *[pointer] * 5, *[number] * 4
    encode = driver.entry_point("cuTensorMapEncodeTiled", 12000, *types)
    head = out.ctypes.data, PADDED_FP4, 2, packed.ctypes.data, wide(256, 4), wide(128)
    for width, status in ((64, 1), (128, 0)):
        assert encode(*head, (number * 2)(width, 4), (number * 2)(1, 1), 0, 3, 0, 0) == status
    want = TensorMap(packed, (4, 128), 128, padded_fp4=True)
    assert bytes(read_map(out.tobytes())) == bytes(want)


@pytest.mark.parametrize(
    ("corner", "mode", "taps", "message"),
    [
        ((0, -3, 0, 0), "im2col", (0, 0), "between the map's corners"),
        ((0, 0, 4, 0), "im2col", (0, 0), "between the map's corners"),
        ((0, 0, 0, 0), "im2col", (256, 0), "offsets must be below 256"),
        ((0, 0, 0, 0), "tile", (), "not encoded for the mode"),
    ],
)
def test_im2col_faults(corner, mode, taps, message):
    with pytest.raises(SimError, match=message):
        load(IMAGES, (32, 4), corner, mode, taps, im2col=WINDOWS)


def test_padded_fp4_takes_twice_the_room_that_its_mbarrier_counts():
    packed = aligned(np.arange(4 * 128).astype(np.uint8).reshape(4, 128))
    got = load(packed, (4, 128), (128, 0), size=256, padded_fp4=True)
    assert (got.reshape(4, 8, 16)[..., :8] == packed[:, 64:].reshape(4, 8, 8)).all()
    with pytest.raises(SimError, match="multiple of 128 elements"):
        load(packed, (4, 128), (64, 0), size=256, padded_fp4=True)
    with pytest.raises(SimError, match="128 elements wide"):
        TensorMap(packed, (4, 64), padded_fp4=True)


def test_four_rows_are_scattered():
    out = np.zeros((6, 16), np.int32)
    store(out, (1, 16), (0, 4, 9, 0, 2), "cp.async.bulk.tensor.2d.tile::scatter4")
    assert (out[[4, 0, 2]] == np.arange(64).reshape(4, 16)[[0, 2, 3]]).all()
    assert not out[1::2].any()


@pytest.mark.parametrize(
    ("name", "want"),
    [
        ("add", np.arange(64) * 3 - 9),
        ("min", -9),
        ("max", np.arange(64)),
        ("xor", np.arange(64) ^ -9),
    ],
)
def test_reductions_of_several_blocks_all_count(name, want):
    out = np.full(64, -9, np.int32)
    store(out, (64,), (0,), f"cp.reduce.async.bulk.tensor.1d.{name}", blocks=3)
    assert (out == want).all()


def test_a_reduction_must_suit_the_map_s_type():
    with pytest.raises(SimError, match=r"type \.f32 by \.max"):
        store(np.zeros(64, np.float32), (64,), (0,), "cp.reduce.async.bulk.tensor.1d.max")
