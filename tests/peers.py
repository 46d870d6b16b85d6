"""Triton and cuTile, which tests compare with. They install only beside torch's CPU build."""

import pytest


def import_peer(name):
    reason = f"{name} is not installed; the peers conflict with torch's default Linux build"
    return pytest.importorskip(name, reason=reason)
