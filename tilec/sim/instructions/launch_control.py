"""`clusterlaunchcontrol`: a running cluster takes over the work of one that has not started."""

import numpy as np

from tilec.sim.errors import SimError
from tilec.sim.instructions.decoding import Instruction, rule
from tilec.sim.instructions.mbarriers import deliver, mbarriers_at, shared_address
from tilec.sim.lanes import Array
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.ptx.types import UNSIGNED

# An answer is four words: the first block's x, y and z, and whether there is one. They are
# scrambled, because the real ones are opaque.
_KEY = np.array([0x6A09E667, 0x3C6EF372, 0x510E527F, 0x1F83D9AB], np.uint32)
_AXES = {f"get_first_ctaid::{name}": [axis] for axis, name in enumerate("xyz")}
_AXES["get_first_ctaid"] = [0, 1, 2, 3]


@rule("clusterlaunchcontrol.try_cancel")
def try_cancel(ins: Instruction) -> Step:
    ins.need_all("async", "mbarrier::complete_tx::bytes", "b128")
    space, everyone = ins.space(), ins.flag("multicast::cluster::all")
    operands = [ins.address(text, space) for text in ins.operands(2)]
    ins.ends_block = True

    def step(batch: Batch) -> None:
        lanes = batch.lanes
        if batch.refused[batch.blocks.of(lanes.warp)].any():
            raise SimError("the block asks for more work after it has seen a refusal")
        answers = np.array([_answer(batch) for _ in range(lanes.count)]).view(np.uint8)
        place, signal = (
            batch.shared.resolve(lanes.warp, shared_address(batch, x), False)[1] for x in operands
        )
        for shift in range(batch.blocks.per_cluster if everyone else 1):
            for use in mbarriers_at(batch, lanes, signal, shift):
                mine = lanes.pick(use.lanes.mask)
                deliver(batch, use, place[mine], answers[mine], async_proxy=True)

    return step


def _answer(batch: Batch) -> Array:
    cluster, first = np.array(batch.launch.claim(1)), np.zeros(1, int)
    if not len(cluster):
        return _KEY ^ np.array([-1, -1, -1, 0]).astype(np.uint32)
    position = [batch.launch.block_index(cluster, first, axis)[0] for axis in range(3)]
    return _KEY ^ np.array([*position, 1], np.uint32)


@rule("clusterlaunchcontrol.query_cancel")
def query_cancel(ins: Instruction) -> Step:
    ins.need("b128")
    what, (target, source) = ins.need("is_canceled", *_AXES), ins.operands(2)
    answer = ins.source(source, "b128")
    if what == "is_canceled":
        slots = [ins.target(target, ins.need("pred"))]
    else:
        if what == "get_first_ctaid":
            ins.need("v4")
        slots = ins.targets(target, ins.need("b32"), len(_AXES[what]))

    def step(batch: Batch) -> None:
        words = batch.pick(answer).view(UNSIGNED[32]).reshape(-1, 4).T ^ _KEY[:, None]
        if (words[3] > 1).any():
            raise SimError("the operand is no answer of clusterlaunchcontrol.try_cancel")
        if what == "is_canceled":
            batch.refused[batch.blocks.of(batch.lanes.warp[words[3] == 0])] = True
        batch.put_all(slots, words[3:] == 1 if what == "is_canceled" else words[_AXES[what]])

    return step
