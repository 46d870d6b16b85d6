import re

import numpy as np
import pytest

import tilec as ct
from tests.codegen.helpers import run, whole_numbers


@pytest.mark.parametrize(
    ("sm", "loads", "stores"),
    [(50, {".cs", ""}, {".cs", ""}), (80, {".L2::cache_hint"}, {".L2::cache_hint"})],
)
def test_accesses_by_threads(sm, loads, stores):
    def kernel(x, y, z):
        at = ct.arange(256, dtype=ct.int32)
        first = ct.load(x, 0, 256, eviction_policy="evict_first")
        last = ct.gather(x, 199 - at, eviction_policy="evict_last")
        ct.store(y, 0, first + last, eviction_policy="evict_first")
        ct.scatter(z, at, first, eviction_policy="evict_last")

    x, y, z = (whole_numbers(200, seed=seed) for seed in range(3))
    compiled, _ = run(kernel, x, y, z, sm=sm)
    assert (y == x + x[::-1]).all() and (z == x).all() and compiled.assembly.cubin
    for verb, expected in ("ld", loads), ("st", stores):
        found = re.findall(rf"{verb}\.global(?:\.nc)?(\.cs|\.L2::cache_hint|)", compiled.ptx)
        assert set(found) == expected
    policies = set(re.findall(r"createpolicy\.fractional\.L2::(\w+)", compiled.ptx))
    assert policies == ({"evict_first", "evict_last"} if sm >= 80 else set())


@pytest.mark.parametrize("sm", [80, 90, 100])
def test_copies_take_it_by_tma_but_not_by_cp_async(sm):
    def kernel(a, b, out):
        acc = ct.zeros((128, 128), ct.float32)
        for k in range(ct.cdiv(a.shape[1], 64)):
            weights = ct.load(b, (k, 0), (64, 128), eviction_policy="evict_first")
            acc = ct.mma(ct.load(a, (0, k), (128, 64)), weights, acc)
        ct.store(out, (0, 0), acc.astype(out.dtype), eviction_policy="evict_last")

    a, b, out = whole_numbers(128, 128), whole_numbers(128, 128, seed=1), whole_numbers(128, 128)
    compiled, _ = run(kernel, a, b, out, sm=sm)
    assert (out == a.astype(float) @ b).all() and not compiled.assembly.notes
    copies = re.findall(r"cp\.async\.(?:cg|bulk\.tensor)\S*", compiled.ptx)
    hinted = {"cache_hint" in x for x in copies if "bulk_group" not in x}
    assert hinted == ({False} if sm == 80 else {False, True})
    stores = re.findall(r"(?:st\.global|cp\.async\.bulk\.tensor\.2d\.global)\S*", compiled.ptx)
    assert {"cache_hint" in x for x in stores} == {True}


def test_an_unknown_policy_is_refused():
    def kernel(x):
        ct.store(x, 0, 1.0, eviction_policy="evict_never")

    with pytest.raises(ct.TileTypeError, match='"evict_first", "evict_last" or None'):
        run(kernel, np.zeros(1))
