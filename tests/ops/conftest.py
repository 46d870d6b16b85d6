import pytest

from tilec.ops.libraries import NumPy, Torch


@pytest.fixture(autouse=True)
def on_the_simulator(monkeypatch):
    monkeypatch.setenv("TILEC_DEVICE", "sim")


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """New buffers hold NaN, so an element that a plan leaves out, or reads early, shows."""
    for library in (NumPy, Torch):

        def allocate(self, ref, like, plain=library.allocate):
            buffer = plain(self, ref, like)
            if ref.dtype.is_float:
                buffer[...] = float("nan")
            return buffer

        monkeypatch.setattr(library, "allocate", allocate)
