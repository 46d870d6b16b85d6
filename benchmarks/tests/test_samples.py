"""Each sample, written plainly, is estimated to be about as fast as its twin in `tilec.ops`."""

import pytest

from benchmarks import samples as benchmark
from tilec.cli.sample import samples


def test_every_sample_is_measured():
    assert {problem.sample for problem in benchmark.PROBLEMS.values()} == set(samples())


def test_a_row_is_printed_and_a_miss_fails(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["samples", "--arch", "sm_80", "--only", "vector"])
    monkeypatch.setattr(benchmark, "BAR", 0.5)
    assert benchmark.main() == 1
    (row,) = capsys.readouterr().out.splitlines()
    assert "vector add" in row and row.endswith("(bar 0.5, missed)")


@pytest.mark.long
@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("name", benchmark.PROBLEMS)
def test_a_sample_meets_the_bar(name, sm):
    assert 0 < benchmark.measure(name, sm).ratio <= benchmark.BAR
