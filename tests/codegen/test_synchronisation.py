"""Deletes each barrier, wait and fence of the products' PTX in turn, and expects the run to fail.

That shows both that the simulator's checks fire, and that the compiler emits nothing needless.
"""

import dataclasses
import re
from collections import Counter
from unittest import mock

import numpy as np
import pytest

import tilec as ct
from tests import workloads
from tests.workloads import Workload, blank, noise
from tilec.runtime.variants import Variant

SYNCHRONISATION = re.compile(
    r"\b(bar\.(warp\.)?sync|fence\.|wgmma\.(fence|commit|wait)|mbarrier\.(arrive|try_wait)"
    r"|cp\.async(\.bulk)?\.(commit|wait)|cp\.async\.mbarrier)[^;]*;"
)


def matmul(tn):
    """One block, with trips that fill every slot more than once, and end in the first."""
    inputs = noise((128, 832), (832, tn))
    return Workload(workloads.matmul, inputs, blank(128, tn), (128, tn, 64), (1,), np.matmul)


def attention(tn):
    shape = (1, 640, 128)
    inputs, reference = noise(shape, shape, shape), workloads.attention_reference
    tiles, scale = (128, tn, 128), (128**-0.5,)
    return Workload(workloads.attention, inputs, blank(*shape), tiles, (5, 1), reference, scale)


CASES = {
    "matmul_128x128": lambda: matmul(128),
    "matmul_128x256": lambda: matmul(256),
    "attention_128x128": lambda: attention(128),
    "attention_128x64": lambda: attention(64),
}


def fails(work, program, sm):
    with mock.patch.object(Variant, "program", return_value=program), ct.device(f"sim:sm_{sm}"):
        try:
            ct.launch(None, work.grid, work.kernel, work.args)
        except ct.TileRuntimeError:
            return True
    return False


def survivors(name, sm):
    """The instructions whose deletion goes unnoticed, each as its name and which one of those."""
    work = CASES[name]()
    program = ct.compile(work.kernel, work.args, arch=f"sm_{sm}").program
    assert not fails(work, program, sm)
    work.check()
    seen, missed = Counter(), []
    for match in SYNCHRONISATION.finditer(program.ptx):
        opcode = ".".join(match[0].split()[0].rstrip(";").split(".")[:3])
        seen[opcode] += 1
        # A deleted `try_wait` reports success at once.
        filler = "mov.pred done, 1;" if "try_wait" in opcode else "nanosleep.u32 0;"
        ptx = program.ptx[: match.start()] + filler + program.ptx[match.end() :]
        if not fails(work, dataclasses.replace(program, ptx=ptx), sm):
            missed.append(f"{opcode} #{seen[opcode]}")
    return missed


INIT_FENCE = {
    "fence.mbarrier_init.release #1": "within one block, the barrier after it orders as much",
}
NOT_REFILLED = "it frees a slot that the producer, which has no more tiles, never waits for"
QUERY = {
    "cp.async.commit_group #1": "`wait_all`, for the query, also waits for the prologue's copies",
    "cp.async.wait_all #1": "the query is in the first group, which the loops wait for too",
}
ROTATED = INIT_FENCE | {
    "wgmma.fence.sync #2": "the scores start from zero, so that product reads no register",
    "mbarrier.try_wait.parity #4": "it only keeps the next wait from moving above the softmax",
    "mbarrier.try_wait.parity #8": "the ring's first slot is empty from the start",
    "mbarrier.arrive.shared #4": NOT_REFILLED,
    "mbarrier.arrive.shared #5": NOT_REFILLED,
}
NEXT_PRODUCT = "the diagonal loop has a trip here, and its first wait covers this product too"
CANNOT_MATTER = {
    ("matmul_128x128", 80): {},
    ("matmul_128x256", 80): {},
    ("matmul_128x128", 90): INIT_FENCE | {"mbarrier.arrive.shared #2": NOT_REFILLED},
    ("matmul_128x256", 90): INIT_FENCE | {"mbarrier.arrive.shared #2": NOT_REFILLED},
    ("attention_128x64", 80): QUERY
    | {f"cp.async.commit_group #{n}": QUERY["cp.async.commit_group #1"] for n in (2, 3)}
    | {"bar.sync #4": "the last trip reads the second slot, and the epilogue reuses the first"},
    ("attention_128x128", 80): QUERY
    | {"cp.async.commit_group #4": "the diagonal loop has one trip, so this group is empty"},
    ("attention_128x64", 90): ROTATED,
    ("attention_128x128", 90): ROTATED
    | {
        "wgmma.commit_group.sync #4": NEXT_PRODUCT,
        "wgmma.wait_group.sync #4": NEXT_PRODUCT,
        "mbarrier.arrive.shared #3": NOT_REFILLED,
    },
}


@pytest.mark.parametrize(
    ("name", "sm"),
    [
        pytest.param(*case, marks=pytest.mark.long if case[0] == "attention_128x128" else ())
        for case in CANNOT_MATTER
    ],
)
def test_every_deletion_is_caught_or_explained(name, sm):
    assert set(survivors(name, sm)) == set(CANNOT_MATTER[name, sm])
