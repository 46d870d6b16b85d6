"""`Tensor` stands for an array while a graph is built, and records what NumPy is asked to do.

An op in place gives the tensor a new node. That is only right if no view shares its memory, so
tensors remember their views, and such a change is refused. NumPy's scalars never change, so `+=`
on one makes another, where an array with no axes is updated.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from tilec.graph.model import maths, views
from tilec.graph.model.nodes import Node
from tilec.graph.tracing.functions import FUNCTIONS
from tilec.graph.tracing.promotion import SEE_LIST, refusing
from tilec.graph.tracing.subscripts import assign, is_basic, subscript
from tilec.graph.tracing.ufuncs import UFUNCS, call_ufunc

_METHODS = """
    sum prod max min any all mean var std argmax argmin cumsum cumprod
    ravel swapaxes squeeze repeat diagonal astype copy round clip take dot
"""
_GIVE_VIEWS = """
    reshape ravel transpose matrix_transpose swapaxes moveaxis expand_dims squeeze flip
    broadcast_to split sliding_window_view diagonal einsum
"""
# A result with no axes is a scalar. But the first give an array, and the second what they took.
_GIVE_ARRAYS = "zeros_like ones_like empty_like full_like where tensordot broadcast_to pad tile"
_KEEP_KIND = "reshape transpose moveaxis squeeze astype copy"
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


class Tensor(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for an array while a graph is built, and records what is done with it.

    It has an array's `shape`, `dtype`, operators and methods, and NumPy's functions take it. It has
    no values, so it cannot be a condition.

    Example:
        ```python
        x = ct.graph.ComputationGraph().input("x", (2, 3), np.float32)
        assert np.exp(x.T @ x).shape == (3, 3)
        ```
    """

    def __init__(self, node: Node, base: "Tensor | None" = None, *, scalar: bool = False) -> None:
        self.node = node
        self._is_scalar = scalar and not node.ndim
        # The living tensors that NumPy would keep in the same memory.
        self._sharers: weakref.WeakValueDictionary[int, Tensor] = (
            weakref.WeakValueDictionary() if base is None or self._is_scalar else base._sharers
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
            owner.refuse(f"the function {name} cannot be traced", SEE_LIST)
        with refusing(owner, name):
            result = FUNCTIONS[name](owner, *args, **options)
        name = name.rpartition(".")[2]
        is_view = name in _GIVE_VIEWS.split() and (name != "einsum" or len(args) == 2)
        base = self if is_view or options.get("copy") is False else None
        if isinstance(result, list):
            return [Tensor(node, base) for node in result]
        scalar = self._is_scalar if name in _KEEP_KIND.split() else name not in _GIVE_ARRAYS.split()
        return Tensor(result, base, scalar=scalar) if isinstance(result, Node) else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # The module matters: `np.linalg.diagonal` is not `np.diagonal`.
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return self._call(name, *args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        owner, name = self.node.owner, ufunc.__name__
        if method == "reduce" and name in _REDUCTIONS:
            return self._call(_REDUCTIONS[name], *inputs, **({"axis": 0} | options))
        (out,) = options.pop("out", (None,))[:1]
        if method != "__call__" or name not in UFUNCS or options:
            form = name if method == "__call__" else f"{name}.{method}"
            given = f" with {', '.join(options)}" if options else ""
            owner.refuse(f"the function {form}{given} cannot be traced", SEE_LIST)
        result = call_ufunc(owner, ufunc, inputs)
        if out is None or (isinstance(out, Tensor) and out._is_scalar):
            return Tensor(result, scalar=True)
        if not isinstance(out, Tensor):
            owner.refuse(f"{name} cannot write into a NumPy array", "write a = a + b for a += b")
        if not np.can_cast(result.dtype.numpy, out.dtype, "same_kind"):
            owner.refuse(f"{name} cannot write {result.dtype} into an array of {out.dtype}")
        out._become(views.broadcast(maths.cast(result, out.node.dtype), out.shape), name)
        return out

    def __pow__(self, exponent: Any) -> Any:
        """An array takes `** 2` for `square`, whose dtype for bools is not that of `power`."""
        is_square = type(exponent) is int and exponent == 2 and not self._is_scalar
        return np.square(self) if is_square else super().__pow__(exponent)

    def _become(self, node: Node, op: str) -> None:
        if len(self._sharers) > 1:
            hint = "make a new array, as in a = a + b"
            node.owner.refuse(f"{op} cannot change an array that shares memory with a view", hint)
        self.node = node

    def __getitem__(self, key: Any) -> "Tensor":
        with refusing(self.node.owner, "a subscript"):
            result = subscript(self.node, key)
        entries = key if isinstance(key, tuple) else (key,)
        base = self if all(map(is_basic, entries)) else None
        return Tensor(result, base, scalar=not any(entry is ... for entry in entries))

    def __setitem__(self, key: Any, value: Any) -> None:
        with refusing(self.node.owner, "an assignment"):
            self._become(assign(self.node, key, value), "an assignment")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor with no axes has no length")
        return self.node.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return self._call("reshape", self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return self._call("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, *args: Any, **options: Any) -> Any:
        return self.ravel(*args, **options).copy()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        if name not in _METHODS.split():
            self.node.owner.refuse(f"an array's {name} cannot be traced", SEE_LIST)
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
