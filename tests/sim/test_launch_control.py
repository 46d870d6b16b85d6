"""Clusters that cancel others, and do their work."""

import pytest

from tests.sim.kernels import run, words
from tilec.sim import SimError

WAIT = "W: mbarrier.try_wait.parity.shared.b64 %p0, [smem+16], %r2; @!%p0 bra W;"
LEAVE = "@!%p1 ret;"
WORKER = f""".reg .b128 %answer; mov.u32 %r1, %b; mov.u32 %r2, 0;
    mbarrier.init.shared.b64 [smem+16], 1; red.global.add.u32 [%arg1], 1;
    NEXT: mad.wide.u32 %d0, %r1, 4, %arg0; red.global.add.u32 [%d0], 1;
    mbarrier.arrive.expect_tx.shared.b64 _, [smem+16], 16;
    clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128
        [smem], [smem+16];
    {WAIT} xor.b32 %r2, %r2, 1; ld.shared.b128 %answer, [smem]; fence.proxy.async;
    clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p1, %answer; {LEAVE}
    clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {{%r1, _, _, _}}, %answer;
    bra NEXT;"""


@pytest.mark.parametrize(("resident", "started"), [(9, 9), (290, 290), (999, 300), (None, 100)])
def test_every_block_s_work_is_done_once(resident, started):
    done, workers = words(300), words(1)
    run(WORKER, done, workers, threads=1, blocks=300, shared=32, resident=resident)
    assert set(done.tolist()) == {1} and workers[0] == started


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (LEAVE, "@!%p1 bra NEXT;", "after it has seen a refusal"),
        (WAIT, "", "race in shared memory.*mbarrier"),
        ("fence.proxy.async;", "", "needs fence.proxy.async"),
        ("ld.shared.b128 %answer, [smem]", "mov.b128 %answer, {%arg0, %arg0}", "no answer"),
    ],
)
def test_fault(old, new, message):
    with pytest.raises(SimError, match=message):
        run(WORKER.replace(old, new), words(), words(), threads=1, blocks=6)
