import os

import pytest

from tilec import device, uint8
from tilec.ops.execute import plan_for
from tilec.ops.tiles import attention, rows
from tilec.ops.tiling import count_tiles
from tilec.runtime.libraries import ArrayLibrary, Torch


@pytest.fixture(autouse=True)
def on_the_simulator(monkeypatch):
    """With TILEC_TEST_SM=100, say, that target stands in for sm_90 on the simulator."""
    monkeypatch.setenv("TILEC_DEVICE", "sim")
    if sm := os.environ.get("TILEC_TEST_SM"):

        def choose(self, name, plain=device.__init__, **options):
            plain(self, f"sim:sm_{sm}" if name in ("sim", "sim:sm_90") else name, **options)

        monkeypatch.setattr(device, "__init__", choose)


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """New buffers hold NaN, so an element that a plan leaves out, or reads early, shows."""
    for library in (ArrayLibrary, Torch):

        def empty(self, ref, plain=library.empty):
            buffer = plain(self, ref)
            if ref.dtype.is_float or ref.dtype is uint8:  # Temporaries are bytes.
                buffer[...] = float("nan") if ref.dtype.is_float else 0xFF
            return buffer

        monkeypatch.setattr(library, "empty", empty)


@pytest.fixture
def in_ranges(monkeypatch):
    """Small problems are cut as large ones are: keys in three ranges, and rows in up to four."""

    def cut_keys(builder, problem):
        blocks = problem.heads * -(-problem.queries // 16)
        return attention.Tiling((16, 16), blocks=blocks, ranges=3)

    def cut_rows(x, kind, target):
        tile = (2, 32, 4)[: x.ndim]
        along = -(-x.shape[1] // 32)
        pieces = -(-along // 4)
        blocks = count_tiles(x.shape, tile) // along
        return rows.Tiling(tile, blocks, ranges=-(-along // pieces), pieces=pieces)

    monkeypatch.setattr(attention, "choose", cut_keys)
    monkeypatch.setattr(rows, "choose", cut_rows)
    plan_for.cache_clear()
    yield
    plan_for.cache_clear()
