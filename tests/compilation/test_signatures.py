"""Signatures and symbols, against cuTile's where it is installed."""

import contextlib
import enum
import inspect
import random
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tilec
from tests.mutation import cpu_limit, mutated_text
from tests.peers import import_peer
from tilec.compilation import (
    ArrayConstraint,
    CallingConvention,
    ConstantConstraint,
    DataclassConstraint,
    KernelSignature,
    ListConstraint,
    ScalarConstraint,
    demangle_kernel_name,
    mangle_kernel_name,
)
from tilec.ir import dtypes
from tilec.runtime.parameters import host_buffer

V1, V2, V3 = (CallingConvention.from_code(f"t{n}") for n in (1, 2, 3))
SEEDED = settings(derandomize=True, max_examples=120, deadline=None)


class Mode(enum.Enum):
    FAST = 1
    très_lent = 2


@dataclass(frozen=True)
class Pair:
    first: object
    second: object


CLASSES = {"allowed_dataclasses": [Pair], "allowed_enums": [Mode]}
UNSPELT = (dtypes.float4_e2m1fn, dtypes.float8_e5m3fnu)  # cuTile has no symbols for these.
DTYPES = st.sampled_from([dtype.name for dtype in dtypes.ALL if dtype not in UNSPELT])


@st.composite
def arrays(draw):
    ndim = draw(st.integers(0, 6))

    def per_axis(*choices):
        return draw(st.lists(st.sampled_from(choices), min_size=ndim, max_size=ndim))

    facts = {
        "shape_constant": per_axis(None, None, 0, 48, 96),
        "shape_divisible_by": per_axis(1, 3, 16),
        "stride_constant": per_axis(None, None, 16, 4096),
        "stride_divisible_by": per_axis(1, 8, 16),
        "stride_lower_bound_incl": per_axis(None, 0, -3, 16),
        "base_addr_divisible_by": draw(st.sampled_from([1, 16])),
        "may_alias_internally": draw(st.booleans()),
        "alias_groups": draw(st.sampled_from([[], [], ["x"], ["y"]])),
    }
    return "array", draw(DTYPES), ndim, draw(st.sampled_from(["int32", "uint32", "int64"])), facts


CONSTANTS = st.one_of(
    st.booleans(), st.integers(), st.floats(), st.none(), st.text(), st.sampled_from(Mode)
)
# Plain descriptions, from which either library's constraints are built.
PARAMETERS = st.recursive(
    st.one_of(
        arrays(),
        st.tuples(st.just("list"), arrays(), st.booleans()),
        st.tuples(st.sampled_from(["scalar", "dtype"]), DTYPES),
        st.tuples(st.just("constant"), CONSTANTS),
    ),
    lambda inner: (
        st.tuples(st.just("tuple"), st.lists(inner, max_size=3))
        | st.tuples(st.just("pair"), st.tuples(inner, inner))
    ),
    max_leaves=4,
)


def constraint(ct, description):
    match description:
        case "array", dtype, ndim, index, facts:
            index_dtype = getattr(ct, index)
            return ct.compilation.ArrayConstraint(
                getattr(ct, dtype), ndim, index_dtype=index_dtype, **facts
            )
        case "list", element, overlap:
            return ct.compilation.ListConstraint(
                constraint(ct, element), alias_groups=[], elements_may_alias=overlap
            )
        case "scalar", dtype:
            return ct.compilation.ScalarConstraint(getattr(ct, dtype))
        case "dtype", dtype:
            return getattr(ct, dtype)
        case "tuple", items:
            return tuple(constraint(ct, item) for item in items)
        case "pair", items:
            return ct.compilation.DataclassConstraint(Pair, [constraint(ct, x) for x in items])
    return description[1]


def signature(ct, descriptions, version=3):
    # Each parameter is there twice, so that no alias group has a single member.
    parameters = [constraint(ct, description) for description in descriptions * 2]
    convention = ct.compilation.CallingConvention.from_code(f"t{version}")
    return ct.compilation.KernelSignature(parameters, convention)


def test_symbols_and_refusals_equal_cutile_s():
    cutile = import_peer("cuda.tile")

    def symbol(ct, descriptions, version):
        try:
            return ct.compilation.mangle_kernel_name("f", signature(ct, descriptions, version))
        except ValueError:
            return None
        except KeyError:  # cuTile cannot spell an alias group that only dataclass fields are in.
            assume(ct is tilec)
            raise

    @SEEDED
    @given(st.lists(PARAMETERS, max_size=3), st.sampled_from([3, 3, 3, 2, 1]))
    def check(descriptions, version):
        assert symbol(tilec, descriptions, version) == symbol(cutile, descriptions, version)

    check()


@SEEDED
@given(st.sampled_from(["f", "a_Kt1_b", "größe"]), st.lists(PARAMETERS, max_size=3))
def test_symbols_demangle_back(name, descriptions):
    original = signature(tilec, descriptions).with_mangled_symbol(name)
    found, read = demangle_kernel_name(original.symbol, **CLASSES)
    renamed = repr(read)
    for order in ("xy", "yx"):  # A symbol keeps only the numbers of the alias groups.
        if renamed.replace("'group0'", repr(order[0])).replace("'group1'", repr(order[1])) == repr(
            original
        ):
            break
    else:
        pytest.fail(f"{read} is not {original}")
    assert found == name


@pytest.mark.parametrize("symbols", [20, pytest.param(400, marks=pytest.mark.long)])
def test_a_damaged_symbol_raises_only_value_errors(symbols):
    @settings(SEEDED, max_examples=symbols)
    @given(st.lists(PARAMETERS, min_size=1, max_size=2))
    def check(descriptions):
        symbol = mangle_kernel_name("f", signature(tilec, descriptions))
        rng = random.Random(symbol)
        for _ in range(50):
            damaged = mutated_text(rng, symbol, token="[0-9]+|.")
            with cpu_limit(5), contextlib.suppress(ValueError):
                name, read = demangle_kernel_name(damaged, **CLASSES)
                assert read.symbol == damaged and damaged.startswith(name)

    check()


@pytest.mark.parametrize("piece", ["T1", "T999999999", "_Kt3", "Cs___", "9", "g1", "_1s1"])
@pytest.mark.parametrize("start", ["", "A99f32", "I", "Cs_"])
def test_a_huge_symbol_is_refused_quickly(start, piece):
    with cpu_limit(5), pytest.raises(ValueError):
        demangle_kernel_name(f"f_Kt3_{start}{piece * 5000}?")


@pytest.mark.parametrize(
    ("symbol", "problem"),
    [
        ("plain", "not a kernel's mangled name"),
        ("f_Kt9", "no calling convention"),
        ("f_Kt1_A1f32_2i16", "mask 2 does not fit 1 axes"),
        ("f_Kt2_" + "T1" * 5000, "too deep"),
        (mangle_kernel_name("f", KernelSignature([Mode.FAST], V3)), "not among allowed_enums"),
    ],
    ids=range(5),
)
def test_a_bad_symbol_is_explained(symbol, problem):
    with pytest.raises(ValueError, match=problem):
        demangle_kernel_name(symbol)


def array(**facts):
    plain = {"stride_lower_bound_incl": 0, "alias_groups": (), "may_alias_internally": False}
    return ArrayConstraint(tilec.float16, 2, **{"index_dtype": tilec.int32, **plain, **facts})


def test_a_known_symbol():
    matrix = array(shape_constant=(None, 64), index_dtype=tilec.int64)
    known = KernelSignature([matrix, (ScalarConstraint(tilec.int32), True)], V2)
    assert mangle_kernel_name("foo", known) == "foo_Kt2_A2f16_2s64_3l0_w_T2Si32B1"


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: array(shape_constant=(8, None), shape_divisible_by=16), "not a multiple of 16"),
        (lambda: array(stride_constant=(-1, 1)), "below its bound 0"),
        (lambda: array(stride_divisible_by=(8,)), "has 1 entries"),
        (lambda: array(base_addr_divisible_by=0), "least allowed is 1"),
        (lambda: array(alias_groups="x"), "sequence of strings"),
        (lambda: KernelSignature([array(alias_groups=["x"])], V1), "only one parameter"),
        (lambda: KernelSignature([(1,)], V1), "a tuple needs cutile_python_v2"),
        (lambda: KernelSignature([[1]], V1), "not a constraint"),
        (lambda: DataclassConstraint.create(Pair, first=1), "has the fields"),
    ],
)
def test_a_contradictory_constraint_is_refused(make, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        make()


def test_a_signature_from_host_arguments():
    Fixed = Annotated[tilec.Array, tilec.ArrayAnnotation(static_shape_dims=(-1,))]

    @tilec.kernel
    def k(x: Fixed, rest, flag: tilec.Constant[bool]):
        pass

    x = host_buffer(32 * 24 * 2).view(np.float16).reshape(32, 24)
    found = KernelSignature.from_kernel_args(k, (x, ([x[:0]], 2.0), True), V2)
    matrix, (many, number), flag = (
        found.parameters[0],
        found.parameters[1].items,
        found.parameters[2],
    )
    assert matrix == array(
        shape_constant=(None, 24),
        shape_divisible_by=(16, 1),
        stride_constant=(None, 1),
        stride_divisible_by=(8, 1),
        base_addr_divisible_by=16,
    )
    assert isinstance(many, ListConstraint) and number == ScalarConstraint(tilec.float32)
    assert flag == ConstantConstraint(True) != ConstantConstraint(1)
    assert found.symbol == mangle_kernel_name("k", found)


OUR_OWN = [("tensor_maps", inspect.Parameter.KEYWORD_ONLY, False)]


def parameters(thing):
    return [(p.name, p.kind, p.default) for p in inspect.signature(thing).parameters.values()]


@pytest.mark.parametrize("package", ["compilation", "tune"])
def test_every_public_name_of_cutile_exists_with_the_same_parameters(package):
    theirs, ours = getattr(import_peer("cuda.tile"), package), getattr(tilec, package)
    compared = 0
    for name in set(theirs.__all__) - {"MulticastArrayConstraint"}:
        assert name in ours.__all__
        pairs = [(getattr(theirs, name), getattr(ours, name))]
        if inspect.isclass(pairs[0][0]):
            members = [member for member in vars(pairs[0][0]) if not member.startswith("_")]
            instance = V1 if name == "CallingConvention" else pairs[0][1]
            pairs += [(getattr(pairs[0][0], m), getattr(instance, m)) for m in members]
        for their_thing, our_thing in pairs:
            try:
                expected = parameters(their_thing)
            except (TypeError, ValueError):  # Not callable, or native code with no signature.
                continue
            found = [x for x in parameters(our_thing) if x not in OUR_OWN]
            assert found == expected, their_thing
            compared += 1
    assert compared >= 4
