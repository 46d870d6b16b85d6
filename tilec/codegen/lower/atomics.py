"""Atomic updates. What a target lacks is done by a compare-and-swap loop."""

from tilec.codegen.analysis.order import ACQUIRES
from tilec.codegen.lower.addresses import Place
from tilec.codegen.lower.arithmetic import float_op
from tilec.codegen.lower.casts import ptx_name
from tilec.codegen.lower.context import Context, lowers
from tilec.codegen.lower.memory import in_order, pieces, scope_name
from tilec.codegen.lower.values import Fragment
from tilec.codegen.machine import ops as machine
from tilec.codegen.target import FEATURES
from tilec.codegen.thread import packing
from tilec.codegen.thread.code import Reg
from tilec.codegen.thread.packing import as_integer, bitcast
from tilec.ir import dtypes
from tilec.ir.analysis.aliasing import divisor_of
from tilec.ir.core import Op
from tilec.ir.errors import TileUnsupportedFeatureError
from tilec.ir.types import ArrayFacts

FLOAT_ADDS = {
    dtypes.float16: ("add.noftz.f16", "float16 atomic add"),
    dtypes.bfloat16: ("add.noftz.bf16", "bfloat16 atomic add"),
    dtypes.float64: ("add.f64", "float64 atomic add"),
}
VECTOR_ADDS = {
    dtypes.float32: ("", "f32"),
    dtypes.float16: (".noftz", "f16x2"),
    dtypes.bfloat16: (".noftz", "bf16x2"),
}


@lowers(machine.atomic, machine.atomic_cas)
def _atomic(cx: Context, op: Op) -> Fragment:
    layout, combine = cx.layout_of(op.result), op.attrs.get("combine", "cas")
    values = [
        cx.tile(op[name]) for name in (["expected", "desired"] if combine == "cas" else ["tile"])
    ]
    operation, regs = _operation(cx, op, combine), dict(values[0].regs)
    watched = bool(cx.flow.users[op.result]) or op.attrs["order"] in ACQUIRES
    with in_order(cx, op, layout):
        for keys, place in pieces(cx, op, layout, op.attrs["access"], once=True):
            key, xs = keys[0], [x.regs[key] for x in values for key in keys]
            if len(keys) > 1:
                regs.update(zip(keys, _add_vector(cx, op, place, xs, watched), strict=True))
            elif operation is None:
                regs[key] = _by_swapping(cx, op, place, xs[0])
            elif watched or combine in ("cas", "xchg"):
                regs[key] = _update(cx, op, operation, place, *xs)
            else:
                code = f"red{_qualifiers(cx, op)}.{operation} [$0+{place.offset}], $1;"
                cx.f.asm(code, place.pointer, _operand(xs[0]), when=place.inside)
                regs[key] = xs[0]
    return Fragment(layout, values[0].size, regs)


def _require(cx: Context, feature: str, what: str) -> None:
    if not cx.features.use(feature):
        lowest = FEATURES[feature].sm
        raise TileUnsupportedFeatureError(
            f"{what} needs sm_{lowest}, but the target is sm_{cx.features.target.sm}"
        )


def _operation(cx: Context, op: Op, combine: str) -> str | None:
    """The end of the instruction's name, or None if there is no such instruction."""
    dtype = op.result.dtype
    if dtype.itemsize < 4:
        if dtype.itemsize == 1 or not dtype.is_float or combine in ("cas", "xchg"):
            raise TileUnsupportedFeatureError(f"no GPU has an atomic {combine} on {dtype}")
        if not _words_are_whole(cx.array(op["array"]).facts):
            _require(
                cx, "float16 atomic add", f"an atomic on {dtype} rows of odd length or address"
            )
    if combine not in ("add", "min", "max"):
        return f"{combine.replace('xchg', 'exch')}.b{dtype.bitwidth}"
    if not dtype.is_float:
        return f"{combine}.{f'u{dtype.bitwidth}' if combine == 'add' else ptx_name(dtype)}"
    name, feature = FLOAT_ADDS.get(dtype, ("add.f32", None))
    return name if combine == "add" and (feature is None or cx.features.use(feature)) else None


def _words_are_whole(facts: ArrayFacts) -> bool:
    """Whether the other half of a 16-bit element's aligned word is in the array too."""
    extents = map(divisor_of, facts.extents, facts.extent_divisors)
    strides = list(map(divisor_of, facts.strides, facts.stride_divisors))
    axes = list(zip(facts.strides, extents, strides, facts.extents, strict=True))
    paired = any(fixed == 1 and extent % 2 == 0 for fixed, extent, _, _ in axes)
    odd = [stride for _, _, stride, extent in axes if stride % 2 and extent != 1]
    return paired and odd == [1] and facts.alignment % 4 == 0


def _qualifiers(cx: Context, op: Op) -> str:
    scope = scope_name(cx, op)
    if scope == "sys":
        _require(cx, "scoped atomics", "an atomic with system scope")
    order = ".relaxed" if cx.features.has("memory orders") else ""
    return f"{order}.{scope}.global" if cx.features.has("scoped atomics") else ".global"


def _operand(x: Reg) -> Reg:
    return as_integer(x) if x.type in ("half", "bfloat") else x


def _update(cx: Context, op: Op, operation: str, place: Place, *xs: Reg) -> Reg:
    inputs = ", ".join(f"${2 + i}" for i in range(len(xs)))
    code = f"atom{_qualifiers(cx, op)}.{operation} $0, [$1+{place.offset}], {inputs};"
    operands = list(map(_operand, xs))
    (old,) = cx.f.asm(code, place.pointer, *operands, updates=operands[:1], when=place.inside)
    return bitcast(old, xs[0].type)


def _add_vector(cx: Context, op: Op, place: Place, xs: list[Reg], watched: bool) -> list[Reg]:
    """Each element is updated atomically, though not all of them at once."""
    cx.features.use("vector atomics")
    words = packing.pack(xs)
    count, (flag, type) = len(words), VECTOR_ADDS[op.result.dtype]
    name = f"{_qualifiers(cx, op)}.add{flag}{f'.v{count}' if count > 1 else ''}.{type}"
    if not watched:
        code = f"red{name} [$0+{place.offset}], {packing.operand_list(1, count)};"
        cx.f.asm(code, place.pointer, *words, when=place.inside)
        return xs
    old, added = packing.operand_list(0, count), packing.operand_list(count + 1, count)
    code = f"atom{name} {old}, [${count}+{place.offset}], {added};"
    found = cx.f.asm(code, place.pointer, *words, updates=words, when=place.inside)
    return packing.unpack(found, xs[0].type, len(xs))


def _by_swapping(cx: Context, op: Op, place: Place, x: Reg) -> Reg:
    f, dtype = cx.f, op.result.dtype
    name = {"min": "minimum", "max": "maximum"}.get(op.attrs["combine"], "add")
    bits, shift = as_integer(x), None
    word = bits.type
    if word == "i16" and not cx.features.use("float16 atomic add"):  # Swap the word that holds it.
        address, word = place.pointer + place.offset, "i32"
        shift = (f.resize(address, word, signed=False) & 2) * 8
        place = Place(address & -4, 0, place.inside)

    def element(whole: Reg) -> Reg:
        return f.resize(whole >> shift, bits.type, signed=False) if shift else whole

    def attempt(expected: Reg) -> list[Reg]:
        old = bitcast(element(expected), x.type)
        new = as_integer(float_op(cx.features, name, dtype, {"propagate_nan": False}, old, x))
        if shift:
            new = expected ^ (f.resize(new ^ element(expected), word, signed=False) << shift)
        always = Place(place.pointer, place.offset, f.true)
        found = _update(cx, op, f"cas.b{word[1:]}", always, expected, new)
        return [f.compare("ne", found, expected), found]

    # The first attempt guesses zero, and so doubles as the first read.
    (old,) = f.branch(
        place.inside, lambda: [element(*f.repeat([f.const(word, 0)], attempt))], lambda: [bits]
    )
    return bitcast(old, x.type)
