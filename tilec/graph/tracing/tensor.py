"""`Tensor` stands for an array while a graph is built, and records what NumPy is asked to do.

An op in place gives the tensor a new node. That is only right if no view shares its memory, so
tensors remember their views, and such a change is refused.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from tilec.graph.model import maths, products, views, windows
from tilec.graph.model.nodes import Node, Nodes
from tilec.graph.tracing.functions import FUNCTIONS, assign, subscript
from tilec.graph.tracing.promotion import as_node, node_in, promoted
from tilec.graph.tracing.ufuncs import UFUNCS, call_ufunc

_METHODS = """
    sum prod max min any all mean var std argmax argmin cumsum cumprod
    ravel swapaxes squeeze repeat diagonal astype copy round clip take dot
"""
_GIVE_VIEWS = """
    reshape ravel transpose matrix_transpose swapaxes moveaxis expand_dims squeeze flip
    broadcast_to split sliding_window_view diagonal einsum
"""
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_SEE_LIST = "the manual's page on graphs lists what can be traced"


class Tensor(np.lib.mixins.NDArrayOperatorsMixin):
    """It has an array's shape, dtype, operators and methods, and NumPy's functions take it."""

    def __init__(self, node: Node, base: "Tensor | None" = None) -> None:
        self.node = node
        # The living tensors that NumPy would keep in the same memory.
        self._sharers: weakref.WeakValueDictionary[int, Tensor] = (
            weakref.WeakValueDictionary() if base is None else base._sharers
        )
        self._sharers[id(self)] = self

    shape = property(lambda self: self.node.shape)
    ndim = property(lambda self: self.node.ndim)
    size = property(lambda self: self.node.size)
    dtype = property(lambda self: self.node.dtype.numpy)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self._call("matrix_transpose", self))

    def __repr__(self) -> str:
        return f"<tensor {self.node!r}: {self.node.type}>"

    def _call(self, name: str, /, *args: Any, **options: Any) -> Any:
        owner = self.node.owner
        if name not in FUNCTIONS:
            owner.refuse(f"the function {name} cannot be traced", _SEE_LIST)
        try:
            result = FUNCTIONS[name](owner, *args, **options)
        except (TypeError, ValueError) as error:
            owner.refuse(f"{name} cannot be traced with these arguments: {error}", _SEE_LIST)
        is_view = name in _GIVE_VIEWS.split() and (name != "einsum" or len(args) == 2)
        base = self if is_view or options.get("copy") is False else None
        if isinstance(result, list):
            return [Tensor(node, base) for node in result]
        return Tensor(result, base) if isinstance(result, Node) else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._call(function.__name__, *args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        owner, name = self.node.owner, ufunc.__name__
        if method == "reduce" and name in _REDUCTIONS:
            return self._call(_REDUCTIONS[name], *inputs, **({"axis": 0} | options))
        (out,) = options.pop("out", (None,))[:1]
        if method != "__call__" or name not in UFUNCS or options:
            form = (
                name
                + f".{method}" * (method != "__call__")
                + f" with {', '.join(options)}" * bool(options)
            )
            owner.refuse(f"the function {form} cannot be traced", _SEE_LIST)
        result = call_ufunc(owner, ufunc, inputs)
        # What has no axes is a scalar in NumPy, and `+=` on one makes another.
        if out is None or (isinstance(out, Tensor) and not out.ndim):
            return Tensor(result)
        if not isinstance(out, Tensor):
            owner.refuse(f"{name} cannot write into a NumPy array", "write a = a + b for a += b")
        if not np.can_cast(result.dtype.numpy, out.dtype, "same_kind"):
            owner.refuse(f"{name} cannot write {result.dtype} into an array of {out.dtype}")
        out._become(views.broadcast(maths.cast(result, out.node.dtype), out.shape), name)
        return out

    def _become(self, node: Node, op: str) -> None:
        if len(self._sharers) > 1:
            hint = "make a new array, as in a = a + b"
            node.owner.refuse(f"{op} cannot change an array that shares memory with a view", hint)
        self.node = node

    def __getitem__(self, key: Any) -> "Tensor":
        result = subscript(self.node, key)
        return Tensor(result, None if result.kind == "lookup" else self)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._become(assign(self.node, key, value), "an assignment")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor with no axes has no length")
        return self.node.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def reshape(self, *shape: Any) -> Any:
        return self._call("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return self._call("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Any:
        return self.ravel().copy()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        if name not in _METHODS.split():
            self.node.owner.refuse(f"an array's {name} cannot be traced", _SEE_LIST)
        return lambda *args, **options: self._call(name, self, *args, **options)

    def _has_no_data(self, what: str, hint: str) -> NoReturn:
        message = f"{what} depends on the data of {self.node.label}, which tracing does not have"
        self.node.owner.refuse(message, hint)

    def __bool__(self) -> bool:
        self._has_no_data("this branch", "compute both sides, and choose with np.where")

    def __index__(self) -> int:
        self._has_no_data("this Python number", "keep it as an array")

    __int__ = __float__ = __index__

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        hint = "to index a NumPy array by a tensor, pass the array as an argument of the function"
        self._has_no_data("this NumPy array", hint)


def _owner(op: str, *arrays: Any) -> Nodes:
    if (node := next(filter(None, map(node_in, arrays)), None)) is None:
        Nodes().refuse(f"tilec.graph.{op} works on the tensors of a graph", "call it within trace")
    return node.owner


def _require_space(op: str, x: Node) -> None:
    if x.ndim < 3:
        x.owner.refuse(f"{op} needs the axes (batch, channels, *space), but got shape {x.shape}")


def conv(
    x: Any,
    w: Any,
    *,
    stride: windows.PerAxis = 1,
    padding: windows.PerAxis = 0,
    dilation: windows.PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Tensor:
    """Convolve (batch, channels, *space) with (filters, channels per group, *taps), as torch does.

    `channels_last` is for arrays with that order in memory. It changes no shape and no value.
    """
    image, filters = promoted(_owner("conv", x, w), [x, w])
    _require_space("conv", image)
    if filters.ndim != image.ndim:
        image.owner.refuse(f"conv cannot match the shapes {image.shape} and {filters.shape}")
    own = windows.slide(
        image, "conv", image.shape[2:], filters.shape[2:], stride, padding, dilation
    )
    return Tensor(maths.cast(windows.conv(image, filters, own, groups, channels_last), image.dtype))


def _pooled(
    op: str, x: Any, size: Any, stride: Any, padding: Any
) -> tuple[Node, list[windows.Window]]:
    image = as_node(_owner(op, x), x)
    _require_space(op, image)
    return image, windows.slide(
        image, op, image.shape[2:], size, size if stride is None else stride, padding
    )


def max_pool(
    x: Any,
    size: windows.PerAxis,
    *,
    stride: windows.PerAxis | None = None,
    padding: windows.PerAxis = 0,
) -> Tensor:
    """The greatest of each window of (batch, channels, *space). `stride` defaults to `size`."""
    return Tensor(windows.max_pool(*_pooled("max_pool", x, size, stride, padding))[0])


def avg_pool(
    x: Any,
    size: windows.PerAxis,
    *,
    stride: windows.PerAxis | None = None,
    padding: windows.PerAxis = 0,
) -> Tensor:
    """The mean of each window, in which padding counts as zeros."""
    image, own = _pooled("avg_pool", x, size, stride, padding)
    return Tensor(windows.avg_pool(image, own, windows.window_sizes(image, own, True)))


def attention(
    q: Any, k: Any, v: Any, *, bias: Any = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    """`softmax(q @ k.mT * scale + bias) @ v` in one kernel, for (..., heads, length, features).

    If `causal`, query i sees keys 0 to i. `scale` is `1 / sqrt(features)` by default.
    """
    owner = _owner("attention", q, k, v, bias)
    query, keys, values = promoted(owner, [q, k, v])
    factor = max((*query.shape[-1:], 1)) ** -0.5 if scale is None else float(scale)
    added = None if bias is None else as_node(owner, bias)
    if added and not added.dtype.is_float:
        owner.refuse(
            f"attention needs a bias of floats, not {added.dtype}", "use np.where(mask, 0, -np.inf)"
        )
    found = products.attention(query, keys, values, added, bool(causal), factor)
    return Tensor(maths.cast(found, query.dtype))


def erf(x: Any) -> Tensor:
    """The error function, which NumPy lacks."""
    return Tensor(maths.apply("erf", as_node(_owner("erf", x), x)))
