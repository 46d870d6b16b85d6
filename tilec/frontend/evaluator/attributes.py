"""Reading an attribute. Properties and methods of the user's classes are inlined like any call."""

import dataclasses
from enum import Enum
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tilec.frontend import advice
from tilec.frontend.evaluator import values
from tilec.frontend.evaluator.calls import call
from tilec.frontend.evaluator.frame import Frame
from tilec.frontend.evaluator.python_functions import NUMBER_METHODS
from tilec.frontend.evaluator.values import Method, Super, admit
from tilec.frontend.language import checks
from tilec.frontend.language.arrays import Array, ForeignPointer
from tilec.frontend.language.memory import Slice
from tilec.frontend.language.raw_memory import RawArrayMemory
from tilec.frontend.language.tile import Tile, describe, number_of
from tilec.frontend.language.tiled_view import TiledView
from tilec.frontend.uses import Attribute
from tilec.frontend.watch import MISSING
from tilec.ir.dtypes import DType
from tilec.ir.errors import TileTypeError

# What kernels see of the language's own classes, besides their public methods.
_PROPERTIES: dict[type, tuple[str, ...]] = {
    Tile: ("dtype", "shape", "ndim"),
    Array: ("dtype", "shape", "strides", "ndim", "foreign_pointer"),
    ForeignPointer: ("dtype", "shape", "ndim"),
    TiledView: ("dtype", "tile_shape", "traversal_steps"),
    RawArrayMemory: ("dtype",),
    Slice: ("start", "length"),
    DType: ("name", "bitwidth"),
}


def _visible(cls: type) -> list[str]:
    methods = [name for name, x in vars(cls).items() if isinstance(x, FunctionType)]
    return [*_PROPERTIES[cls], *(name for name in methods if not name.startswith("_"))]


_VISIBLE = {cls: _visible(cls) for cls in _PROPERTIES}


def attribute(frame: Frame, owner: Any, name: str) -> Any:
    """The value of `owner.name`, or a task that gives it."""
    for kind, methods in NUMBER_METHODS.items():
        if name in methods and isinstance(number_of(owner), kind):
            return Method(methods[name], owner)
    if type(owner) in (bool, int, float):
        owner = checks.tile(owner)
    candidates = _VISIBLE.get(type(owner), [])
    if name in candidates:
        found = getattr(owner, name)
        return Method(found.__func__, owner) if isinstance(found, MethodType) else found
    if isinstance(owner, dict) and name == "get":
        return Method(dict.get, owner)
    if isinstance(owner, ModuleType | type | Enum | Super) or values.is_record(owner):
        found = _member(frame, owner, name)
        if found is not MISSING:
            return found
        candidates = dir(owner)
    label = f"the module {owner.__name__}" if isinstance(owner, ModuleType) else describe(owner)
    is_ours = isinstance(owner, Tile | Array) or label == "the module tilec"
    if isinstance(owner, Array) and name in _VISIBLE[Tile]:
        raise TileTypeError(f"{name} is a method of tiles, not of {label}", hint=checks.LOAD_HINT)
    hint = (advice.instead_of(name) if is_ours else None) or advice.closest(name, candidates)
    raise TileTypeError(f"{label} has no attribute {name}", hint=hint)


def _member(frame: Frame, owner: Any, name: str) -> Any:
    if values.is_record(owner) and any(f.name == name for f in dataclasses.fields(owner)):
        return getattr(owner, name)
    after = owner.cls if isinstance(owner, Super) else None
    owner = owner.owner if after else owner
    cls = owner if isinstance(owner, type) else type(owner)
    found = frame.job.watch_member(cls, name, after)
    if found is MISSING and isinstance(owner, ModuleType) and name in vars(owner):
        frame.job.watch(owner.__name__, (id(owner), name), partial(vars(owner).get, name, MISSING))
    elif not after and _is_computed(found):
        frame.job.reach.use(owner, (Attribute(name),))
    if isinstance(found, classmethod):
        return Method(found.__func__, cls)
    if isinstance(found, staticmethod):
        return found.__func__
    if isinstance(found, property) and owner is not cls:
        return call(frame, found.fget, [owner])
    if isinstance(found, FunctionType):
        return found if owner is cls else Method(found, owner)
    found = found if after else getattr(owner, name, MISSING)
    return found if found is MISSING else admit(found)


def _is_computed(found: Any) -> bool:
    """Whether Python itself must get an attribute, given what the class has under its name."""
    is_inlined = isinstance(found, FunctionType | property | classmethod | staticmethod)
    return found is MISSING or (hasattr(type(found), "__get__") and not is_inlined)
