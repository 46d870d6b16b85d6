"""Decompositions of the `_foreach` ops, with which optimisers update lists of tensors."""

import functools
from typing import Any

import torch

_OWN = {
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "copy": lambda x, source, *_: torch.ops.aten.copy(x, source),
    "zero": torch.zeros_like,
    "powsum": lambda x, ord=2, dtype=None: (x.to(dtype or x.dtype).abs() ** ord).sum(),
    "addcmul": lambda x, y, z, value: _plus(x, y, z, value, torch.mul),
    "addcdiv": lambda x, y, z, value: _plus(x, y, z, value, torch.div),
}


def _plus(x: Any, y: Any, z: Any, factor: Any, function: Any) -> Any:
    """16-bit floats are rounded only once."""
    dtype = torch.promote_types(x.dtype, torch.result_type(y, z))
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return (x.to(wide) + factor * function(y.to(wide), z.to(wide))).to(dtype)


def _each(function: Any, *args: Any, **options: Any) -> list[Any]:
    """An argument that is not a list goes to every call."""
    count = len(next(x for x in args if isinstance(x, list | tuple)))
    columns = [x if isinstance(x, list | tuple) else [x] * count for x in args]
    return [function(*row, **options) for row in zip(*columns, strict=True)]


def _with_factors(function: Any, x: Any, y: Any, z: Any, value: Any = 1) -> list[Any]:
    """Here a tensor holds a factor for each member."""
    return _each(function, x, y, z, value.unbind() if isinstance(value, torch.Tensor) else value)


def foreach_decompositions() -> dict[Any, Any]:
    found = {}
    for name in [*(x.removeprefix("_foreach_") for x in dir(torch) if "_foreach_" in x), *_OWN]:
        function = _OWN.get(name) or getattr(torch, name, None)
        packet = getattr(torch.ops.aten, f"_foreach_{name}", None)
        spread = _with_factors if name.startswith("addc") else _each
        for op in (getattr(packet, x) for x in packet.overloads()) if packet and function else ():
            if not op._schema.is_mutable:
                found[op] = functools.partial(spread, function)
    return found
