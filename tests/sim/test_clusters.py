"""Clusters: what their instructions compute, and the checks between their blocks."""

import numpy as np
import pytest

from tests.sim.kernels import kernel, map_in_memory, run, words
from tilec.sim import SimError, run_ptx

# %rank, and in the next rank: %there, the thread's word, and %far, the mbarrier.
START = """.reg .b32 %rank, %next, %there, %far; .reg .pred %first;
    mov.u32 %rank, %cluster_ctarank; setp.eq.u32 %first, %rank, 0;
    add.u32 %next, %rank, 1; rem.u32 %next, %next, %cluster_nctarank;
    mapa.shared::cluster.u32 %there, %mine, %next;
    add.u32 %far, %s, 8192; mapa.shared::cluster.u32 %far, %far, %next;
    fence.proxy.tensormap::generic.acquire.sys [%arg1], 128;"""
SYNC = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
RELAXED = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
STORE, LOAD = "st.shared.u32 [%mine], %t;", "ld.shared.u32 %r0, [%mine];"
PUT, GET = "st.shared::cluster.u32 [%there], %b;", "ld.shared::cluster.u32 %r0, [%there];"
INIT = "@%thread0 mbarrier.init.shared.b64 [smem+8192], 64;"
FENCE_INIT = "@%thread0 fence.mbarrier_init.release.cluster;"
READY = INIT + SYNC
GLOBAL = "mad.lo.u32 %r1, {}, 64, %t; mad.wide.u32 %d0, %r1, 4, %arg0;"
GLOBAL_STORE = GLOBAL.format("%b") + "st.global.u32 [%d0], 1;"
GLOBAL_LOAD = "sub.u32 %r2, %b, %rank; add.u32 %r2, %r2, %next;" + GLOBAL.format("%r2")
GLOBAL_LOAD += "ld.global.u32 %r0, [%d0];"


def arrive(order=""):
    return f"mbarrier.arrive{order}.shared::cluster.b64 _, [%far];"


def wait(order="", at=8192, phase=0):
    test = f"mbarrier.try_wait.parity{order}.shared.b64 p, [smem+{at}], {phase};"
    return f"{{ .reg .pred p; W: {test} @!p bra W; }}"


RELEASE, ACQUIRE = arrive(".release.cluster"), wait(".acquire.cluster")
EXPECT = "mbarrier.arrive.expect_tx.shared.b64 _, [smem+8192], 4;"
POST = "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%there], %b, [%far];"
MULTICAST = """{ .reg .b16 all; .reg .b32 bits; .reg .pred issuer;
    shl.b32 bits, 1, %cluster_nctarank; sub.u32 bits, bits, 1; cvt.u16.u32 all, bits;
    and.pred issuer, %first, %thread0;
    @issuer cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster
        [smem], [%arg1, {0}], [smem+8192], all; }"""  # noqa: E501
FIRST_LAP = READY + EXPECT + MULTICAST + wait() + LOAD + "fence.proxy.async;"

# What comes before, the synchronisation that is needed, a weaker one, what follows, and the error.
HAZARDS = {
    "remote read": (SYNC + STORE, SYNC, "bar.sync 0;", GET + SYNC, "race in shared|has written"),
    "relaxed barrier": (STORE, SYNC, RELAXED, GET + SYNC, "race in shared|has written"),
    "fence and relaxed barrier": (
        STORE,
        "fence.acq_rel.cluster;",
        "fence.acq_rel.cta;",
        RELAXED + GET + SYNC,
        "at cluster scope",
    ),
    "write after remote read": (STORE + SYNC + GET, SYNC, "", STORE + SYNC, "by .* of rank"),
    "remote write after read": (STORE + SYNC + LOAD, SYNC, "", PUT + SYNC, "cluster barrier"),
    "read after remote write": (SYNC + PUT, SYNC, "", LOAD + SYNC, "race in shared|has written"),
    "atomics' scope": (
        STORE + SYNC + "red.shared.add.u32 [%mine], 1;",
        "red.cluster.shared::cluster.add.u32 [%there], 1;",
        "red.cta.shared::cluster.add.u32 [%there], 1;",
        SYNC,
        "race in shared",
    ),
    "start": ("", RELAXED, "bar.sync 0;", PUT + SYNC, "may not have started"),
    "init": (INIT + FENCE_INIT, RELAXED, "", arrive() + SYNC, "mbarrier"),
    "init's fence": (INIT, FENCE_INIT, "", RELAXED + arrive() + SYNC, "fence.mbarrier_init"),
    "exit after a read": (STORE + SYNC + GET, SYNC, RELAXED, "", "exits while `ld.shared"),
    "exit after a write": (SYNC + PUT, SYNC, "", "", "exits while `st.shared"),
    "exit after an arrival": (READY + arrive(), SYNC, "", "", "exits while `mbarrier.arrive"),
    "exit after an awaited arrival": (READY + arrive(), wait(), "", "", "exits while"),
    "exit after a later arrival": (
        INIT.replace("8192", "8200") + READY + arrive() + "add.u32 %far, %far, 8;",
        RELEASE,
        arrive(),
        wait(at=8200),
        "exits while `mbarrier.arrive",
    ),
    "exit with idle warps": (READY + "@%warp0 ret;" + arrive(), SYNC, "", "", "exits while"),
    "exit of the arriving warps": (READY + arrive() + "@%warp0 ret;", SYNC, "", "", "exits while"),
    "release's scope": (READY + PUT, RELEASE, arrive(), ACQUIRE + LOAD, "at cluster scope"),
    "acquire's scope": (READY + PUT + RELEASE, ACQUIRE, wait(), LOAD, "at cluster scope"),
    "any arrival frees a buffer": (
        STORE + READY + GET,
        arrive(),
        arrive(".relaxed.cluster"),
        wait() + STORE,
        "race in shared",
    ),
    "st.async": (READY + EXPECT + POST, wait(), "", LOAD + SYNC, "copy's mbarrier|has written"),
    "multicast": (READY + EXPECT + MULTICAST, wait(), SYNC, LOAD, "copy's mbarrier"),
    "multicast's exit": (READY + EXPECT + MULTICAST, wait(), SYNC, "", "ends while"),
    "multicast over a stage in use": (
        FIRST_LAP,
        SYNC,
        "bar.sync 0;",
        EXPECT + MULTICAST + wait(phase=1),
        "race in shared.*of rank|has written",
    ),
    "global memory": (GLOBAL_STORE, SYNC, RELAXED, GLOBAL_LOAD, "race in global"),
    "global memory's scope": (
        READY + GLOBAL_LOAD,
        RELEASE,
        arrive(),
        ACQUIRE + GLOBAL_STORE,
        "race in global.*cluster scope",
    ),
    "global atomics' scope": (
        "",
        "red.gpu.global.add.u32 [%arg0], 1;",
        "red.cta.global.add.u32 [%arg0], 1;",
        "",
        "race in global",
    ),
    "missing arrival": (READY, arrive(), "@%first " + arrive(), wait() + SYNC, "deadlock"),
    "missing wait": (
        "barrier.cluster.arrive;",
        "barrier.cluster.wait;",
        "",
        SYNC,
        "arrives at the cluster barrier again",
    ),
    "wait alone": ("", "barrier.cluster.arrive;", "", "barrier.cluster.wait;", "has not arrived"),
}


def run_cluster(body, ranks=2, clusters=2, data=None, **options):
    data = words(64 * ranks * clusters) if data is None else data
    tile = np.arange(64, dtype=np.uint32)
    options |= {"directives": f".explicitcluster .reqnctapercluster {ranks}", "memory": [tile]}
    return run(START + body, data, map_in_memory(tile, (64,)), blocks=ranks * clusters, **options)


@pytest.mark.parametrize("name", HAZARDS)
def test_hazard(name):
    before, needed, weaker, after, message = HAZARDS[name]
    for seed, ranks in enumerate((2, 3)):
        run_cluster(before + needed + after, ranks, seed=seed)
        with pytest.raises(SimError, match=message):
            run_cluster(before + weaker + after, ranks, seed=seed)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (SYNC + "ld.shared.u32 %r0, [%there];", "must be the block's own"),
        (READY + wait().replace("smem+8192", "%far"), "must be the block's own"),
        (READY + arrive().replace("_,", "%d0,"), "must be the block's own"),
        (SYNC + "mapa.shared::cluster.u32 %there, %s, 2;" + PUT, "rank 2, but the cluster has 2"),
        (READY + MULTICAST.replace("bits, bits, 1", "bits, bits, 0"), "multicast mask 0b100"),
        (READY + POST.replace("%there", "%mine"), "in the same block"),
        ("@%thread0 barrier.cluster.arrive.aligned;", "only part of a warp"),
        (READY + "@%warp0 bra END;" + SYNC + arrive() + "ret; END:" + wait(), "deadlock"),
        ("st.global.u32 [%arg0], %clusterid.x;", "race between blocks.*in cluster"),
    ],
)
def test_fault(body, message):
    with pytest.raises(SimError, match=message):
        run_cluster(body)


@pytest.mark.parametrize("ranks", [1, 2, 5, 16])
@pytest.mark.parametrize("send", [PUT + SYNC, EXPECT + POST + wait()], ids=["st", "st.async"])
def test_each_block_hears_from_the_one_before(ranks, send):
    out = words((3, ranks, 64))
    run_cluster(READY + send + LOAD + GLOBAL.format("%b") + "st.u32 [%d0], %r0;", ranks, 3, out)
    assert (out == np.roll(np.arange(3 * ranks).reshape(3, ranks, 1), 1, axis=1)).all()


def test_a_multicast_reaches_every_block_and_is_fetched_once():
    out = words((8, 64))
    counters = run_cluster(FIRST_LAP + GLOBAL.format("%b") + "st.u32 [%d0], %r0;", 4, 2, out)
    assert (out == np.arange(64)).all()
    assert counters.sectors == (out.nbytes + 2 * 256) // 32


def test_a_block_may_poll_its_peer_for_long():
    """The poller's own state repeats, yet it is in no endless loop."""
    body = f"""st.shared.u32 [%mine], 0; {SYNC} @%first bra POLL; mov.u32 %r1, 0;
        WORK: add.u32 %r1, %r1, 1; nanosleep.u32 0; setp.lt.u32 %p0, %r1, 200; @%p0 bra WORK;
        st.relaxed.cluster.shared::cluster.u32 [%there], 1; bra END;
        POLL: ld.relaxed.cluster.shared.u32 %r0, [%mine]; setp.eq.u32 %p0, %r0, 0; @%p0 bra POLL;
        END: {SYNC}"""
    run_cluster(body)
    with pytest.raises(SimError, match="deadlock"):
        run_cluster(body.replace("[%there], 1", "[%there], 0"))


@pytest.mark.parametrize(
    ("directives", "grid", "cluster", "message"),
    [
        (".reqnctapercluster 2", (3,), None, "no multiple"),
        (".reqnctapercluster 2", (4,), (4,), "but the kernel has .reqnctapercluster"),
        (".explicitcluster", (4,), None, "nothing gives"),
        (".maxclusterrank 2", (4,), (4,), "allows 2"),
        ("", (8, 4), (8, 4), "allows 16"),
    ],
)
def test_a_launch_must_fit_the_cluster(directives, grid, cluster, message):
    with pytest.raises(SimError, match=message):
        run_ptx(kernel("", 0, directives), grid=grid, block=(32,), args=[], cluster=cluster)


def test_the_launch_may_give_the_cluster():
    out = words(6)
    body = "mad.wide.u32 %d0, %b, 4, %arg0; st.u32 [%d0], %cluster_ctarank;"
    run(body, out, blocks=6, cluster=(3,))
    assert out.tolist() == [0, 1, 2, 0, 1, 2]
