"""tilec and cuTile, as a black box, on the same source: names, acceptance, types and errors."""

import enum
import functools
import inspect
import io
import random
import re
from pathlib import Path

import numpy as np
import pytest

import tilec
from tests.frontend import snippets
from tests.frontend.helpers import define, kernel_text
from tilec.frontend import build_ir
from tilec.frontend.signature import ArraySpec, ListSpec, ScalarSpec
from tilec.ir.types import ArrayFacts, ArrayType
from tilec.ir.verify import verify

cutile = pytest.importorskip("cuda.tile", reason="cuda-tile is not installed")
compilation = pytest.importorskip("cuda.tile.compilation", reason="cuda-tile is not installed")

REFERENCE = " ".join((Path(__file__).parents[2] / "docs" / "language.md").read_text().split())
ERRORS = """StaticException TileStaticEvalError TileStaticAssertionError TileSyntaxError
TileTypeError TileValueError TileRecursionError TileUnsupportedFeatureError TileInternalError"""
CRASH = "a crash"
LATE = (CRASH, "TileUnsupportedFeatureError")


def is_omitted(name):
    return "multicast" in name.lower()


def parameters(function):
    """But for the one keyword that tilec adds to accesses."""
    return [
        (p.name, p.kind, p.default.name if isinstance(p.default, enum.Enum) else repr(p.default))
        for p in inspect.signature(function).parameters.values()
        if (p.name, p.kind, p.default) != ("eviction_policy", p.KEYWORD_ONLY, None)
    ]


@pytest.mark.parametrize("name", [n for n in cutile.__all__ if not is_omitted(n)])
def test_public_name_has_the_same_parameters(name):
    theirs, ours = getattr(cutile, name), getattr(tilec, name)
    assert name in tilec.__all__ or inspect.ismodule(ours)
    if inspect.isfunction(theirs):
        assert parameters(ours) == parameters(theirs)
    elif isinstance(theirs, enum.EnumType):
        assert [(m.name, m.value) for m in ours] == [(m.name, m.value) for m in theirs]
    elif isinstance(theirs, cutile.DType):
        assert (ours.name, ours.bitwidth) == (theirs.name, theirs.bitwidth)
    elif isinstance(theirs, type) and issubclass(theirs, Exception):
        for base in ERRORS.split():
            assert issubclass(ours, getattr(tilec, base)) == issubclass(
                theirs, getattr(cutile, base)
            )
    elif isinstance(theirs, type):
        check_class(ours, theirs)


def check_class(ours, theirs):
    if inspect.isfunction(theirs.__init__):
        names = [[p[:2] for p in parameters(cls.__init__)] for cls in (ours, theirs)]
        extra = [("schedule", inspect.Parameter.KEYWORD_ONLY)] if ours is tilec.kernel else []
        assert names[0] == names[1] + extra
    for name, member in vars(theirs).items():
        if not name.startswith("_") and not is_omitted(name):
            assert hasattr(ours, name) or name in ours.__annotations__
            if inspect.isfunction(member) or getattr(member, "__text_signature__", None):
                assert parameters(getattr(ours, name)) == parameters(member)


@functools.cache
def prelude(ct):
    return define(snippets.PRELUDE, {"ct": ct, "__name__": "__main__"})


def compile_with_tilec(kernel, arrays):
    types = [ArrayType(dtype, ndim) for dtype, ndim in arrays]
    specs = [ArraySpec(t, ArrayFacts.unknown(t)) for t in types]
    verify(build_ir(kernel, [ScalarSpec(tilec.int32), ListSpec(specs[0]), *specs]))


def compile_with_cutile(kernel, arrays, output="tileir_bytecode"):
    facts = {"stride_lower_bound_incl": 0, "alias_groups": (), "may_alias_internally": False}
    specs = [compilation.ArrayConstraint(*x, index_dtype=cutile.int32, **facts) for x in arrays]
    many = compilation.ListConstraint(specs[0], alias_groups=(), elements_may_alias=False)
    convention = compilation.CallingConvention.cutile_python_v2()
    signature = compilation.KernelSignature(
        [compilation.ScalarConstraint(cutile.int32), many, *specs], convention
    )
    compilation.export_kernel(
        kernel, [signature], io.BytesIO(), gpu_code="sm_100", output_format=output
    )


def show(ct, value):
    if isinstance(value, tuple):
        return tuple(show(ct, item) for item in value)
    if isinstance(value, ct.Tile):
        return f"{value.dtype.name}{list(value.shape)}"
    if isinstance(value, float):  # cuTile rounds a loose float at once.
        return repr(np.float32(value))
    return value.name if isinstance(value, ct.DType | enum.Enum) else repr(value)


def verdict(ct, body, **options):
    """Either ("accepted", the types of r) or ("refused", the kind of error)."""
    seen, scope = [], prelude(ct)
    scope["see"] = lambda value: seen.append(show(ct, value))
    arrays = {"a": (ct.float32, 1), "m": (ct.float32, 2)}
    arrays |= {f"of_{name}": (scope[name], 1) for name in re.findall(r"\bof_(\w+)", body)}
    # The probe follows each assignment on its own line, so that it is inside the same loop.
    body = re.sub(r"(?m)\br = .*", r"\g<0>; ct.static_eval(see(r))", body)
    function = define(kernel_text(body, ", ".join(["n", "arrays", *arrays])), scope)["k"]
    try:
        compiler = compile_with_tilec if ct is tilec else compile_with_cutile
        compiler(ct.kernel(function), arrays.values(), **options)
    except ct.TileError as error:
        public = (name for name in ERRORS.split() if isinstance(error, getattr(ct, name)))
        kind = next(public, type(error).__name__)
        assert ct is cutile or error.loc.line > 0
        return "refused", CRASH if kind == "TileInternalError" else kind
    except Exception:
        if ct is tilec:
            raise
        return "refused", CRASH
    return "accepted", seen[-1:]


def disagreements(bodies):
    found = []
    for body in bodies:
        ours, theirs = verdict(tilec, body), verdict(cutile, body)
        if (ours[0], theirs[0]) == ("refused", "accepted"):
            # cuTile leaves some checks to its back end, which sees only the values that are used.
            use = "\nct.store(a, 0, r.astype(f32))" if body.startswith("r = ") else ""
            late = verdict(cutile, body + use, output="cubin")
            theirs = ("refused", CRASH) if late[1] in LATE else theirs
        # Where cuTile stumbles over an illegal program, any proper refusal will do.
        excused = theirs[1] == CRASH and ours[0] == "refused"
        if ours[1] == CRASH or not (ours == theirs or excused):
            found.append(f"{body!r}: tilec {ours}, cuTile {theirs}")
    return found


def test_written_snippets():
    assert disagreements(snippets.written()) == []


def test_foreign_pointers():
    views = """(4, 4), (4, 1); (n, 4), (4, n); (ct.int64(n), 4), (4, 1); (2**32, 4), (4, 1); (), ()
    (ct.int8(n),), (1,); (ct.uint32(n),), (1,); 4, 1; (4,), (1, 1); (-4,), (1,); (4,), (-1,)
    (0,), (0,); (4.0,), (1,); (True,), (1,)"""
    uses = """p.dtype; p.shape; p.ndim; p.dtype == ct.foreign_pointer_dtype(np.float32); p + 1
    p.astype(i64); ct.bitcast(p, i64); ct.bitcast(ct.int64(n), p.dtype); ct.zeros((), p.dtype)
    p == p; ct.store(of_i64, 0, p); ct.foreign_pointer_dtype(3)
    ct.where(n > 0, p, m.foreign_pointer).dtype; (p if n else arrays[n].foreign_pointer).dtype
    (p if n else of_i32.foreign_pointer).dtype; ct.Array.from_foreign(a, (4,), (1,))
    ct.Array.from_foreign(pointer=p, shape=(4,), strides=(1,)).dtype"""
    made = [f"ct.Array.from_foreign(p, {x.strip()})" for x in re.split("[;\n]", views)]
    results = [f"{x}.ndim, {x}.dtype" for x in made] + [f"{x}.shape" for x in made[1:3]]
    results += [x.strip() for x in re.split("[;\n]", uses)]
    assert disagreements([f"p = a.foreign_pointer\nr = {x}" for x in results]) == []


def test_a_slice_of_every_builtin_with_every_dtype():
    assert disagreements(random.Random(0).sample(snippets.generated(), 300)) == []


@pytest.mark.long
def test_every_builtin_with_every_dtype():
    assert disagreements(snippets.generated()) == []


@pytest.mark.parametrize("phrase", snippets.ONLY_IN_TILEC)
def test_a_deliberate_difference_is_real_and_documented(phrase):
    for body in snippets.ONLY_IN_TILEC[phrase]:
        assert (verdict(tilec, body)[0], verdict(cutile, body)[0]) == ("accepted", "refused"), body
    assert phrase in REFERENCE
