"""Instructions through which the lanes of a warp exchange values. None orders memory."""

import functools
from collections.abc import Callable

import numpy as np

from tilec.sim.errors import SimError
from tilec.sim.instructions.decoding import REDUCTIONS, Instruction, rule
from tilec.sim.lanes import WARP, Array, ballot
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.ptx.types import integer_dtype

_LANES = np.arange(WARP, dtype=np.int32)


def _members(ins: Instruction, text: str) -> Callable[[Batch], Array]:
    """Decode a member mask. The result gives, for each thread, the lanes that take part."""
    ins.need("sync")
    ins.converge(text)
    slot = ins.source(text, "b32")

    def taking_part(batch: Batch) -> Array:
        return np.asarray(batch.registers[slot] & batch.lanes.ballots.repeat(WARP))

    return taking_part


@rule("shfl")
def shuffle(ins: Instruction) -> Step:
    mode, t = ins.need("up", "down", "bfly", "idx"), ins.need("b32")
    ins.need("sync")
    names, *texts, mask = ins.operands(5)
    ins.converge(mask)
    value, distance, limits = (ins.source(text, t) for text in texts)
    target, *valid = map(ins.target, names.split("|"), (t, "pred"))

    def step(batch: Batch) -> None:
        b, c = batch.registers[distance], batch.registers[limits]
        if len(b) == len(c) == 1:
            source, in_range = _uniform_shuffle(mode, int(b[0]), int(c[0]), batch.size)
        else:
            b, c = (batch.full(slot).astype(np.int64) for slot in (distance, limits))
            source, in_range = _shuffle_sources(mode, b, c, batch.size)
        result = batch.full(value).take(source)
        if not batch.lanes.whole_warps:  # a lane that does not take part gives an undefined value
            result[~batch.lanes.mask.take(source)] = 2**32 - 1
        batch.registers[target] = result
        for slot in valid:
            batch.registers[slot] = in_range

    return step


def _shuffle_sources(mode: str, b: Array, c: Array, threads: int) -> tuple[Array, Array]:
    """The thread that each thread reads, and whether that lies within its segment of the warp."""
    thread = np.arange(threads)
    own, b, segment = thread % WARP, b & 31, (c >> 8) & 31
    first = own & segment
    last = first | (c & 31 & ~segment)
    lane = {"up": own - b, "down": own + b, "bfly": own ^ b, "idx": first | (b & ~segment)}[mode]
    in_range = lane >= last if mode == "up" else lane <= last
    return np.where(in_range, thread - own + lane, thread), in_range


_uniform_shuffle = functools.lru_cache(maxsize=256)(_shuffle_sources)


@rule("vote")
def vote(ins: Instruction) -> Step:
    mode = ins.need("all", "any", "uni", "ballot")
    t = ins.need("b32" if mode == "ballot" else "pred")
    name, source, mask = ins.operands(3)
    members = _members(ins, mask)
    predicate, target = ins.source(source, "pred"), ins.target(name, t)

    def step(batch: Batch) -> None:
        voters = members(batch)
        ayes = ballot(batch.full(predicate)).repeat(WARP) & voters
        results = {"all": ayes == voters, "any": ayes != 0, "ballot": ayes}
        batch.registers[target] = results.get(mode, results["all"] | ~results["any"])

    return step


@rule("redux")
def reduce(ins: Instruction) -> Step:
    kind, t = ins.need(*REDUCTIONS), ins.need("u32", "s32", "b32", "f32")
    name, source, mask = ins.operands(3)
    members, value, target = _members(ins, mask), ins.source(source, t), ins.target(name, t)
    if t == "f32" and kind not in ("min", "max"):
        raise SimError("redux.sync takes only the least or the greatest of floats")
    dtype = integer_dtype("s32" if t == "f32" else t)
    encode, decode = _ordered_floats(ins, kind) if t == "f32" else (np.asarray, np.asarray)

    def step(batch: Batch) -> None:
        lanes = batch.lanes
        teams = (lanes.warp << 32) | lanes.pick(members(batch))
        order = np.argsort(teams, kind="stable")
        _, starts, team = np.unique(teams[order], return_index=True, return_inverse=True)
        values = encode(batch.pick(value).view(dtype))
        result = np.empty_like(values)
        result[order] = REDUCTIONS[kind].reduceat(values[order], starts, dtype=dtype)[team]
        batch.registers[target] = lanes.spread(decode(result).view(np.uint32))

    return step


def _ordered_floats(ins: Instruction, kind: str) -> tuple[Callable[[Array], Array], ...]:
    """From the bits of floats to integers in the same order, and back. NaN loses unless `.NaN`."""
    is_absolute, most = ins.flag("abs"), np.int32(2**31 - 1)
    of_nan = most if ins.flag("NaN") == (kind == "max") else ~most

    def encode(bits: Array) -> Array:
        keys = bits & most if is_absolute else np.where(bits < 0, bits ^ most, bits)
        return np.where(np.isnan(bits.view(np.float32)), of_nan, keys)

    def decode(keys: Array) -> Array:
        return np.where(keys == of_nan, most, np.where(keys < 0, keys ^ most, keys))

    return encode, decode


@rule("elect")
def elect(ins: Instruction) -> Step:
    names, mask = ins.operands(2)
    if names.count("|") != 1:
        raise SimError("elect.sync gives a lane and a predicate, as in `%r|%p`")
    members = _members(ins, mask)
    leader, elected = map(ins.target, names.split("|"), ("b32", "pred"))

    def step(batch: Batch) -> None:
        voters = members(batch)
        lowest = np.bitwise_count(~voters & (voters - 1)).astype(np.uint32)
        batch.registers[leader] = lowest
        batch.registers[elected] = (lowest.reshape(-1, WARP) == _LANES).ravel()

    return step


@rule("activemask")
def active_mask(ins: Instruction) -> Step:
    target = ins.target(ins.operands(1)[0], ins.need("b32"))

    def step(batch: Batch) -> None:
        batch.registers[target] = batch.lanes.ballots.repeat(WARP)

    return step
