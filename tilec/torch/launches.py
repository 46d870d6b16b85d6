"""`tilec.launch` inside a function under `torch.compile`.

Dynamo traces `launch` below, which puts one call of `_node` in its graph, or else breaks the graph.
AOTAutograd then runs `_node` on fake tensors. That asks the front end which tensors the kernel
writes, and leaves a custom op that declares them as mutated:

    tilec.launch(None, (4,), scale, (x, out, n, 256))
      ->  _node(name, [4], x, out, n, 256)
      ->  torch.ops.tilec.launch(site, [4], written=[out], read=[x], sizes=[n])
"""

import enum
import itertools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.exc import Unsupported
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import is_fake

from tilec.frontend.kernel import kernel as SourceKernel
from tilec.frontend.signature import (
    ArraySpec,
    ConstantSpec,
    DataclassSpec,
    ListSpec,
    Spec,
    TupleSpec,
)
from tilec.interop import trees
from tilec.ir import dtypes
from tilec.ir.errors import TileError
from tilec.runtime import TileArgumentError, launching
from tilec.runtime.arguments import Call, members, read_arguments
from tilec.runtime.arrays import element_dtype, is_torch
from tilec.runtime.parameters import views_in
from tilec.runtime.refs import Ref
from tilec.runtime.variants import revision_of, variant_for
from tilec.torch.forms import SYMBOLS, Form, fixed, split


@dataclass(frozen=True)
class _Guarded:
    """What Dynamo's guards fix of a launch."""

    kernel: SourceKernel
    form: Form
    dependent_launch: bool

    def launch(self, grid: Sequence[int], operands: Sequence[Any]) -> None:
        args, early = self.form.args(operands), self.dependent_launch
        launching.launch(None, tuple(grid), self.kernel, args, programmatic_dependent_launch=early)

    def analyse(self, operands: Sequence[Any]) -> tuple[Call, set[int]]:
        """The arguments as the front end sees them, and the numbers of the written operands."""
        examples = [_example(i, x) if is_torch(x) else _hint(x) for i, x in enumerate(operands)]
        call = read_arguments(self.kernel, self.form.args(examples))
        written = variant_for(self.kernel, call.specs).written
        return call, {view.owner.buffer for i in written for view in views_in(call.leaves[i])}


def _example(number: int, tensor: Any) -> Ref:
    shape, strides = tuple(map(_hint, tensor.shape)), tuple(map(_hint, tensor.stride()))
    return Ref(number, element_dtype(tensor), shape, strides)


@dataclass
class _Site:
    """One op in a graph. Each operand is fixed here, or comes from one of the op's three lists."""

    guarded: _Guarded
    sources: list[tuple[str, int]]  # "fixed", "written", "read" or "sizes", and a place there.
    fixed: list[Any]
    revision: int | None  # Of the kernel, when `sources` were last known to be right.

    def run(self, grid: Sequence[int], **lists: Sequence[Any]) -> None:
        lists["fixed"] = self.fixed
        operands = [lists[source][place] for source, place in self.sources]
        if (revision := revision_of(self.guarded.kernel)) != self.revision:
            if any(self.sources[i][0] != "written" for i in self.guarded.analyse(operands)[1]):
                name = self.guarded.kernel.__name__
                problem = f"kernel {name} now writes a tensor that it only read when it was traced"
                raise TileArgumentError(problem, hint="call torch.compiler.reset()")
            self.revision = revision
        self.guarded.launch(grid, operands)


_launches: dict[str, _Guarded] = {}
_names: dict[Any, str] = {}
_sites: dict[int, _Site] = {}
_site_numbers = itertools.count()


def _hint(value: Any) -> Any:
    """A symbol's value in this call, with no guard. One that depends on data has none."""
    if not isinstance(value, SYMBOLS):
        return value
    return value.node.pytype(1) if value.node.hint is None else value.node.hint


def launch(stream: Any, grid: Any, kernel: Any, args: Any, dependent_launch: bool) -> None:
    """Dynamo traces this, so it stays plain."""
    values: list[Any] = []
    structure = trees.flatten(args, values)
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    if (
        isinstance(kernel, SourceKernel)
        and isinstance(args, (tuple, list))
        and isinstance(grid, (tuple, list))
        and all(isinstance(n, (int, torch.SymInt)) for n in grid)
        and all(_fits_graph(x) for x in values)
        and len(tensors) > 0
        and _is_graph_s_own(stream, tensors)
    ):
        kinds, operands = split(values)
        name = kernel._name_form(id(kernel), structure, kinds, dependent_launch)  # type: ignore[attr-defined]
        _node(name, list(grid), *operands)
    else:
        outside_graph(
            launching.launch,
            stream,
            grid,
            kernel,
            args,
            programmatic_dependent_launch=dependent_launch,
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def outside_graph(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return function(*args, **options)


def _fits_graph(value: Any) -> bool:
    """Another library's array does not, for one."""
    if isinstance(value, FunctionType):  # Dynamo guards only on its code, so it may hold no values.
        return not (value.__code__.co_freevars or value.__defaults__ or value.__kwdefaults__)
    kinds = (torch.Tensor, int, float, *SYMBOLS, str, enum.Enum, dtypes.DType, type)
    return value is None or isinstance(value, kinds)


def _is_graph_s_own(stream: Any, tensors: list[Any]) -> bool:
    """A graph runs on torch's current stream. With host tensors, every stream acts alike."""
    if isinstance(stream, torch.Stream):
        return bool(stream == torch.cuda.current_stream(stream.device))
    return stream is None or (isinstance(stream, int) and all(x.is_cpu for x in tensors))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_form(
    kernel: SourceKernel, _id: int, structure: Any, kinds: Any, dependent_launch: bool
) -> str:
    """torch keeps traced graphs on disk under their text, so no process repeats another's name."""
    form = Form(structure, kinds)
    key = kernel, form.key, dependent_launch
    name = _names.setdefault(key, f"{kernel.__name__} {uuid.uuid4().hex}")
    _launches[name] = _Guarded(kernel, form, dependent_launch)
    return name


# Dynamo hands a constant function an object only as its `self`, and guards on it only for its id.
SourceKernel._name_form = _name_form  # type: ignore[attr-defined]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _node(name: str, grid: list[Any], *given: Any) -> None:
    guarded = _launches[name]
    if not any(map(is_fake, given)):  # The back end runs Dynamo's graph as it is.
        return guarded.launch(grid, given)
    try:
        revision: int | None = revision_of(guarded.kernel)
        call, numbers = guarded.analyse(given)
        for value, spec in zip(guarded.form.args(given), call.specs, strict=False):
            _guard(value, spec)
    except TileError:  # Dynamo would bury it in an error of its own, so the op raises it instead.
        revision, numbers = None, set()
    written: list[Any] = []
    for x in (given[i] for i in sorted(numbers)):
        written += [x] if _place_among(written, x) is None else []
    lists: dict[str, list[Any]] = {"written": written, "read": [], "sizes": [], "fixed": []}

    def source(x: Any) -> tuple[str, int]:
        if is_torch(x) and (place := _place_among(written, x)) is not None:
            return "written", place
        kind = "read" if is_torch(x) else "sizes" if isinstance(x, torch.SymInt) else "fixed"
        lists[kind].append(fixed(x) if kind == "fixed" else x)
        return kind, len(lists[kind]) - 1

    number = next(_site_numbers)
    _sites[number] = _Site(guarded, list(map(source, given)), lists["fixed"], revision)
    with torch.no_grad():  # Autograd records no launch outside a graph either.
        if written:
            _launch(number, grid, written, lists["read"], lists["sizes"])
        else:
            _launch_without_writes(number, grid, lists["read"], lists["sizes"])
    return None


def _place_among(written: list[Any], x: Any) -> int | None:
    """Where `x` is in `written`, as itself or as an equal view.

    A kernel may read through one argument what it wrote through another that starts at the same
    address. A back end may give each of an op's tensors its own memory, so the op takes equal views
    as one tensor, and unequal ones break the graph.
    """
    for place, y in enumerate(written):
        if x is y:
            return place
        starts = [z.storage_offset() * z.dtype.itemsize for z in (x, y)]
        if torch._C._is_alias_of(x, y) and starts[0] == starts[1]:
            if (x.dtype, x.shape, x.stride()) != (y.dtype, y.shape, y.stride()):
                raise Unsupported("a kernel takes two views of a tensor that it writes")
            return place
    return None


def _guard(value: Any, spec: Spec) -> None:
    """Make torch guard on the symbols that the front end reads: they may decide what is written."""
    if isinstance(spec, TupleSpec | DataclassSpec):
        for (_, member), item in zip(members(value), spec.items, strict=True):
            _guard(member, item)
    elif isinstance(spec, ListSpec):
        for tensor in value:
            _guard(tensor, spec.element)
    elif isinstance(spec, ArraySpec):
        for axis in spec.static_shape_dims:
            fixed(value.shape[axis])
        for axis in spec.static_stride_dims:
            fixed(value.stride(axis))
    elif isinstance(spec, ConstantSpec):
        fixed(value)


@torch.library.custom_op("tilec::launch", mutates_args=["written"])  # type: ignore[untyped-decorator]
def _launch(
    site: int,
    grid: list[int],
    written: list[torch.Tensor],
    read: list[torch.Tensor],
    sizes: list[int],
) -> None:
    _sites[site].run(grid, written=written, read=read, sizes=sizes)


@torch.library.custom_op("tilec::launch_without_writes", mutates_args=())  # type: ignore[untyped-decorator]
def _launch_without_writes(
    site: int, grid: list[int], read: list[torch.Tensor], sizes: list[int]
) -> None:
    _sites[site].run(grid, read=read, sizes=sizes)


# Such a kernel prints or asserts, and would be dropped as dead code.
_launch_without_writes.register_effect(EffectType.ORDERED)
_launch_without_writes.register_fake(lambda *_: None)

# After a graph break the real `launch` runs. Dynamo must not compile it, or anything that it calls.
set_code_exec_strategy(
    launching.launch.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
)
