"""Moves, conversions between types, and conversions between address spaces."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from tilec.sim.errors import SimError
from tilec.sim.instructions.decoding import Form, Instruction, Modifiers, apply, form, rule
from tilec.sim.instructions.floating import MODES, clamps
from tilec.sim.machine.batch import Batch, Step
from tilec.sim.machine.spaces import WINDOW_SHIFT, WINDOWS
from tilec.sim.ptx.floats import FORMATS, ROUNDERS, Floats, two_sum
from tilec.sim.ptx.types import BITS, UNSIGNED, integer, integer_dtype

_TO_INTEGER = ("rni", "rzi", "rmi", "rpi")


@rule("mov")
def move(ins: Instruction) -> Step:
    t = ins.need(*BITS)
    target, source = ins.operands(2)
    if vector := next((text for text in (target, source) if text[0] == "{"), None):
        return _pack_or_unpack(ins, t, vector.count(",") + 1)
    if "+" in source and t != "b128" and source[0] not in "0123456789-":
        name, offset = source.split("+", 1)
        sources = [ins.source(name, t), ins.file.constant(integer(offset) % 2 ** BITS[t], BITS[t])]
        return apply(np.add, [ins.target(target, t)], sources)
    a, d = ins.source(source, t), ins.target(target, t)

    def step(batch: Batch) -> None:
        batch.registers[d] = batch.registers[a]

    return step


def _pack_or_unpack(ins: Instruction, t: str, count: int) -> Step:
    target, source = ins.texts
    width = BITS[t] // count
    if count not in (1, 2, 4) or width < 8:
        raise SimError(f"cannot divide .{t} into {count} registers")
    whole, part, shifts = UNSIGNED[BITS[t]], UNSIGNED[width], range(width, BITS[t], width)

    def pack(first: Any, *others: Any) -> Any:
        for value, shift in zip(others, shifts, strict=True):
            first = first | (value.astype(whole) << shift)
        return first

    def unpack(value: Any) -> Any:
        return [value.astype(part), *((value >> shift).astype(part) for shift in shifts)]

    def join(*parts: Any) -> Any:
        return np.stack(np.broadcast_arrays(*parts), 1).view(whole).ravel()

    def cut(value: Any) -> Any:
        return list(value.view(part).reshape(-1, count).T.copy())

    if source[0] == "{":
        function = join if t == "b128" else pack
        return apply(function, [ins.target(target, t)], ins.sources(source, f"b{width}", count))
    sources = [ins.source(source, t)]
    return apply(
        (cut if t == "b128" else unpack) if shifts else pack,
        ins.targets(target, f"b{width}", count),
        sources,
    )


@rule("cvta")
def convert_address(ins: Instruction) -> Step:
    to_space, t = ins.flag("to"), ins.need("u64")
    space = ins.space("global", "local", "const", "param")
    if space == "generic":
        raise ins.unknown()
    space = space.replace("cluster", "shared")  # one window holds every rank
    target, source = ins.operands(2)
    name, _, offset = source.partition("+")
    a, d, extra = ins.source(name, t), ins.target(target, t), integer(offset or "0")

    def step(batch: Batch) -> None:
        window = batch.launch.parameters.ctypes.data if space == "param" else WINDOWS.get(space, 0)
        batch.registers[d] = (
            batch.registers[a] + (extra + (-window if to_space else window)) % 2**64
        )

    return step


@form("isspacep")
def is_in_space(m: Modifiers) -> Form:
    window = WINDOWS[m.need(*WINDOWS)] >> WINDOW_SHIFT
    return Form(lambda address: (address >> WINDOW_SHIFT) == window, "pred", ["u64"])


@form("cvt")
def convert(m: Modifiers) -> Form:
    if m.flag("pack"):
        return _saturate_and_pack(m)
    if "e2m1x2" in m.left:
        return _of_4_bit_floats(m)
    result, source = m.need(*BITS), m.need(*BITS)
    if {"pred", "b128"} & {result, source}:
        raise m.unknown()
    if source not in FORMATS:
        maker = _integer_to_float if result in FORMATS else _integer_to_integer
        return Form(maker(m, result, source), result, [source])
    if result not in FORMATS:
        return Form(_float_to_integer(m, result, source), result, [source])
    pair = FORMATS[result].count > FORMATS[source].count
    return Form(_float_to_float(m, result, source), result, [source, source] if pair else [source])


def _saturate_and_pack(m: Modifiers) -> Form:
    """The first operand goes above the second. Above two bytes comes the low half of a third."""
    t = m.need("u8", "s8", "u16", "s16")
    m.need_all("sat", "s32", *["b32"] * (BITS[t] == 8))
    narrow, width = _integer_to_integer(Modifiers("cvt.sat"), t, "s32"), BITS[t]

    def function(a: Any, b: Any, c: Any = 0) -> Any:
        return (c << 16) | (narrow(a).astype(np.uint32) << width) | narrow(b)

    return Form(function, "b32", ["b32"] * (3 if width == 8 else 2))


def _of_4_bit_floats(m: Modifiers) -> Form:
    """Two to a byte. As with every pair, the first operand goes to the upper half."""
    narrows = m.left.index("e2m1x2") < len(m.left) - 1
    m.need_all("rn", "e2m1x2", *(["satfinite", "f32"] if narrows else ["f16x2"]))
    least = 0 if m.flag("relu") else -6

    def code(bits: Any) -> Any:
        value = np.nan_to_num(bits.view(np.float32), nan=6)
        value = np.where(value <= least, least, np.minimum(value, 6))
        return value.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)

    def halves(byte: Any) -> Any:
        values = np.stack([byte & 15, byte >> 4], 1).view(ml_dtypes.float4_e2m1fn).astype("f2")
        return np.where(values <= least, least, values).view(np.uint32).ravel()

    if narrows:
        return Form(lambda a, b: (code(a) << 4) | code(b), "b8", ["f32", "f32"])
    return Form(halves, "b32", ["b8"])


def _integer_to_integer(m: Modifiers, result: str, source: str) -> Callable[..., Any]:
    old, new = integer_dtype(source), UNSIGNED[BITS[result]]
    if m.flag("sat"):
        limits = np.iinfo(old), np.iinfo(integer_dtype(result))
        low, high = max(x.min for x in limits), min(x.max for x in limits)
        return lambda bits: np.clip(bits.view(old), low, high).astype(new)
    return lambda bits: bits.view(old).astype(new)


def _integer_to_float(m: Modifiers, result: str, source: str) -> Callable[..., Any]:
    fmt, old, mode, saturate = FORMATS[result], integer_dtype(source), m.need(*MODES), m.flag("sat")
    m.flag("ftz")  # no integer is subnormal
    if fmt.count > 1:
        raise m.unknown()

    def function(bits: Any) -> Any:
        value = np.clip(bits.view(old), 0, 1) if saturate else bits.view(old)
        if BITS[source] < 64:
            return fmt.encode(value.astype(np.float64), mode)
        high, low = (value >> 32) * 2.0**32, (value & (2**32 - 1)).astype(np.float64)
        return fmt.encode_exact(two_sum(high, low), mode)

    return function


def _float_to_integer(m: Modifiers, result: str, source: str) -> Callable[..., Any]:
    fmt, rounder = FORMATS[source], ROUNDERS[m.need(*_TO_INTEGER)[:2]]
    ftz, new = m.flag("ftz") and source == "f32", integer_dtype(result)
    m.flag("sat")  # the conversion always saturates
    if fmt.count > 1:
        raise m.unknown()
    limits = np.iinfo(new)
    # NaN gives 0, except that the top bit alone is set if either side has 64 bits.
    from_nan = 1 << (BITS[result] - 1) if 64 in (BITS[source], BITS[result]) else 0

    def function(bits: Any) -> Any:
        value = fmt.decode(bits)
        value = rounder(fmt.flush(value) if ftz else value).astype(np.float64)
        converted = np.maximum(value, limits.min).astype(new)
        converted[value >= limits.max] = limits.max
        converted = converted.view(UNSIGNED[BITS[result]])
        converted[np.isnan(value)] = from_nan
        return converted

    return function


def _float_to_float(m: Modifiers, result: str, source: str) -> Callable[..., Any]:
    old, new = FORMATS[source], FORMATS[result]
    if old.count > new.count:
        raise m.unknown()
    mode = m.take(*MODES, "rna")
    if not mode and new.fraction_bits < old.fraction_bits and BITS[source] > 16:
        raise SimError(f"`{m.opcode}` loses precision, so it needs a rounding mode")
    ftz = m.flag("ftz")
    before: list[Callable[[Floats], Floats]] = [old.flush] if ftz and source == "f32" else []
    if whole := m.take(*_TO_INTEGER):
        before.append(ROUNDERS[whole[:2]])
    before += clamps(m)
    if m.flag("satfinite"):
        before.append(lambda x: np.clip(x, -new.largest, new.largest))

    def function(*bits: Any) -> Any:
        if len(bits) == 2:  # the first operand goes to the upper half
            high, low = (function(half) for half in bits)
            return (high.astype(new.storage) << (BITS[result] // 2)) | low
        value = old.decode(bits[0])
        for step in before:
            value = step(value)
        converted = (new if old.count == new.count else new.single).encode(value, mode or "rn")
        if ftz and result == "f32":
            return new.encode(new.flush(new.decode(converted)))
        return converted

    return function
