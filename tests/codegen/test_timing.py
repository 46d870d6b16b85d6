"""The core of the model, on launches whose time can be worked out by hand."""

from dataclasses import replace

import pytest

from tilec.codegen import timing
from tilec.codegen.target import CARDS, CHIPS, Card
from tilec.codegen.timing import TENSOR, Fitted, Stretch, Work

CARD = Card("plain", 100, 1000, 1000, 10, tensor_fmas=1000, dram_cycles=500, l2_rate=40)
IDEAL = Fitted(block_cycles=0, tensor_issue=0, queueing=0, dram_share=1, copy_cycles=0)
PRODUCTS = Stretch(100, 1000, {TENSOR: 1000})


def estimate(*stretches, blocks=100, resident=1, l2=0, dram=0, fitted=IDEAL, **rest):
    found = timing.estimate(Work(stretches, blocks, resident, l2, dram, **rest), CARD, fitted)
    return pytest.approx(found.microseconds - timing.LAUNCH_US, rel=2e-3), found.bound


def time(*stretches, **launch):
    return estimate(*stretches, **launch)[0].expected


def test_every_target_has_a_card():
    assert CARDS.keys() == CHIPS.keys()


def test_the_last_wave_takes_as_long_as_a_full_one():
    assert estimate(PRODUCTS, blocks=200) == (200, TENSOR)
    assert estimate(PRODUCTS, blocks=101) == (200, "idle SMs")
    assert estimate(PRODUCTS, blocks=100, cluster=8)[0] == 200


def test_long_blocks_should_come_first():
    lengths = [0.75] * 200 + [2.0] * 50
    assert estimate(PRODUCTS, blocks=250, lengths=lengths)[0] == 350
    assert estimate(PRODUCTS, blocks=250, lengths=lengths[::-1])[0] == 275


def test_bandwidth_bounds():
    assert estimate(PRODUCTS, l2=8e8) == (200, "L2")
    assert estimate(PRODUCTS, l2=8e8, dram=3e8) == (300, "DRAM")


def test_fetching_ahead_hides_latency():
    plain = Stretch(100, 100, waits=1)
    assert estimate(plain) == (60, "the latency of memory")
    assert estimate(replace(plain, waits=1 / 2, apart=0))[0] == 25
    assert estimate(replace(plain, waits=1 / 8, apart=0))[0] == 10


def test_memory_answers_later_as_it_fills():
    """With a queueing of 1, t = 50 / (1 - 50 / t) has the root 100."""
    fitted = replace(IDEAL, queueing=1)
    assert estimate(Stretch(100, 0, waits=1), dram=5e7, fitted=fitted)[0] == 100


def test_warps_overlap_by_their_pace():
    half_busy = Stretch(100, 2000, {TENSOR: 2000}, warps=2)
    lockstep, free, turns = (time(replace(half_busy, pace=x)) for x in timing.OVERLAP)
    assert lockstep == pytest.approx(300) and 200 < turns < 215 < free < 260


def test_a_second_block_hides_an_epilogue_and_so_does_a_store_behind():
    epilogue = Stretch(1, 0, stored=32 * 50_000)
    assert estimate(PRODUCTS, epilogue, blocks=200)[0] == 300
    assert 200 < time(PRODUCTS, epilogue, blocks=200, resident=2) < 230
    assert estimate(PRODUCTS, replace(epilogue, stores_behind=True), blocks=200)[0] == 200


def test_a_card_sustains_only_its_share_of_the_peak():
    work = Work([replace(PRODUCTS, trips=1e5)], 100, 1, 0, 0, tensor_flops=2e13)
    found = timing.estimate(work, replace(CARD, sustained_share=0.8), IDEAL)
    assert (found.share, found.peak) == (pytest.approx(0.8, rel=1e-3), "the tensor cores")
