"""Both host devices format numbers as C does, where Python's `%` would not."""

import numpy as np
import pytest

import tilec as ct


@pytest.mark.parametrize("device", ["interpreter", "sim:sm_80"])
def test_formats_are_those_of_c(device, capsys):
    @ct.kernel
    def show(reals, wholes):
        x, n = ct.load(reals, 0, 4), ct.load(wholes, 0, 2)
        ct.printf("%a\n%.1A\n%+012.2a\n%06.1f\n", x, x, x, x)
        ct.printf("%#o %#x %.0d %+u\n", n, n, n, n)

    with ct.device(device):
        reals = np.array([1.0, -0.0, 0.1, -np.inf], np.float32)
        ct.launch(None, (1,), show, (reals, np.array([0, -8], np.int32)))
    assert capsys.readouterr().out.splitlines() == [
        "[0x1p+0, -0x0p+0, 0x1.99999ap-4, -inf]",
        "[0X1.0P+0, -0X0.0P+0, 0X1.AP-4, -INF]",
        "[+0x001.00p+0, -0x000.00p+0, +0x001.9ap-4,         -inf]",
        "[0001.0, -000.0, 0000.1,   -inf]",
        "[0, 037777777770] [0, 0xfffffff8] [, -8] [0, 4294967288]",
    ]
