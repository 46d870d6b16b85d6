"""What a lowering knows of one call of an ATen op, and the table in which lowerings are found."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from tilec.graph.backend.traced import by_name, line_of, name_of
from tilec.graph.model import maths, sizes
from tilec.graph.model.nodes import Node, Nodes
from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileUnsupportedFeatureError
from tilec.ops.checks import FLOAT8
from tilec.runtime.arrays import torch_dtypes
from tilec.runtime.libraries import torch_dtype

Lowering = TypeVar("Lowering", bound=Callable[..., Any])
# By the name of an op, for all its overloads. Each takes an `AtenCall`, then the op's own arguments
# with nodes for tensors. Its results are cast to the dtypes that torch says they have.
LOWERINGS: dict[str, Callable[..., Any]] = {}


class Declined(Exception):
    """This use of an op has no lowering. The message says what is in the way."""


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def lowers_by_name(names: str) -> Callable[[Lowering], Lowering]:
    """For a rule that takes the `AtenCall`, and the op's arguments as `by_name` gives them."""

    def register(function: Lowering) -> Lowering:
        @lowers(names)
        def bind(call: AtenCall, *args: Any, **kwargs: Any) -> Any:
            return function(call, by_name(call.fx_node.target, args, kwargs))

        return function

    return register


def dtype_for(dtype: Any) -> DType:
    found = torch_dtypes().get(dtype)
    if found is None or (found.restricted and found not in FLOAT8):
        raise Declined(f"with {dtype}")
    return found


@functools.cache
def _overflowed(dtype: DType) -> float:
    """It depends on torch's release."""
    with torch.utils._python_dispatch._disable_current_modes():
        return float(torch.tensor(1e6).to(torch_dtype(dtype)).item())


def cast(x: Node, dtype: DType) -> Node:
    """As torch does it. Kernels saturate an 8-bit float, where torch may give inf or NaN."""
    if dtype not in FLOAT8 or x.dtype is dtype:
        return maths.cast(
            maths.widen(x) if x.dtype in FLOAT8 and x.dtype is not dtype else x, dtype
        )
    wide, limits = maths.cast(x, dtypes.float32), dtype.finfo
    beyond = _overflowed(dtype)
    found = maths.cast(wide, dtype)
    if math.isfinite(beyond):
        return found
    # The tie above the greatest value goes to the even side.
    tie = float(limits.max) + 2.0 ** (int(limits.maxexp) - 2) * float(limits.eps)
    test = "lt" if math.isnan(beyond) else "le"
    for sign in (1, -1):
        is_beyond = maths.apply(test, tie, maths.mul(wide, sign))
        found = maths.where(is_beyond, beyond * sign, found)
    return found


def hint(size: Any) -> Any:
    """The value that a symbolic size had when the graph was traced, without guarding on it."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    if size.node.hint is None:
        raise Declined("with a value that depends on data")
    return size.node.hint


def order_in_memory(example: Any) -> list[int]:
    """The axes from the slowest to the fastest. An axis of one element may stand anywhere."""
    steps = [(hint(s), hint(n)) for s, n in zip(example.stride(), example.shape, strict=True)]
    return sorted(range(len(steps)), key=steps.__getitem__, reverse=True)


def has_gaps(example: Any) -> bool:
    """Whether a tensor's storage holds more than its elements. No result of a plan does."""
    stored, size = hint(example.untyped_storage().nbytes()), hint(example.numel())
    return bool(size and stored != size * example.element_size())


def report(declined: Mapping[str, Any], fallback: bool) -> None:
    """Warn of the ops that have no lowering, or refuse them. Each comes with its first call."""
    places = {op: line_of(fx_node) for op, fx_node in declined.items()}
    if places and not fallback:
        raise TileUnsupportedFeatureError(
            f"tilec has no lowering for {', '.join(places)}",
            next(iter(places.values())),
            hint='without options={"fallback": False}, such ops run in torch',
        )
    if places:
        listed = ", ".join(f"{op} at {loc}" if loc else op for op, loc in places.items())
        warnings.warn(
            f"tilec has no lowering for these ops, so they run in torch: {listed}", stacklevel=1
        )


@dataclass(frozen=True)
class AtenCall:
    owner: Nodes
    fx_node: Any
    seed: Callable[[], Node]  # Gives a scalar that differs for each call, and on each run.

    @property
    def name(self) -> str:
        return name_of(self.fx_node.target)

    @property
    def example(self) -> Any:
        """A fake tensor like the result, or a sequence of them. Sizes may be symbolic."""
        return self.fx_node.meta.get("val")

    @property
    def dtype(self) -> DType:
        """That of the first result."""
        first = self.example[0] if isinstance(self.example, tuple | list) else self.example
        return dtype_for(first.dtype)

    def common_dtype(self, *xs: Any) -> DType:
        """A tensor with no axes yields to one with some, and a number yields to both."""
        examples = (
            torch.empty([1][: x.ndim], dtype=torch_dtype(x.dtype), device="meta")
            if isinstance(x, Node)
            else sizes.example(x)
            for x in xs
        )
        return dtype_for(torch.result_type(*examples))

    def node(self, x: Any, dtype: DType | None = None) -> Node:
        """A tensor or a number, in this dtype or else the result's."""
        dtype = dtype or self.dtype
        return cast(x, dtype) if isinstance(x, Node) else self.owner.full(x, (), dtype)

    def wide(self, x: Any) -> Node:
        """In the dtype in which torch computes the result: float32 for a 16-bit float."""
        return self.node(x, maths.widen(self.node(0)).dtype)
