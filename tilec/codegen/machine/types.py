"""The types that machine IR adds to tile IR. A plain `TileType` is a scalar, or not yet placed."""

from dataclasses import dataclass

from tilec.codegen.analysis.values import size_of
from tilec.codegen.layout.linear import Layout
from tilec.codegen.layout.shared import SwizzledLayout
from tilec.codegen.layout.trim import UNTRIMMED, Trim
from tilec.codegen.schedule.schedule import Pipeline
from tilec.ir.core import Value
from tilec.ir.dtypes import DType
from tilec.ir.types import TileType


@dataclass(frozen=True, kw_only=True)
class RegisterType(TileType):
    """A tile in registers, in a thread layout. Registers beyond its `trim` are never read."""

    layout: Layout
    trim: Trim = UNTRIMMED


@dataclass(frozen=True, kw_only=True)
class SharedType(TileType):
    """A tile in shared memory, in a shared layout: in a stage of a pipeline, or on its own."""

    layout: Layout
    pipeline: Pipeline | None = None
    trim: Trim = UNTRIMMED  # Of byte offsets. The rest are not there.

    @staticmethod
    def of(
        dtype: DType, swizzled: SwizzledLayout, pipeline: Pipeline | None = None
    ) -> "SharedType":
        layout, trim = swizzled.layout, swizzled.offset_trim
        return SharedType(dtype, swizzled.shape, layout=layout, pipeline=pipeline, trim=trim)


@dataclass(frozen=True, kw_only=True)
class TensorType(TileType):
    """A tile in tensor memory. `layout` gives the address of each element's word."""

    layout: Layout


@dataclass(frozen=True)
class AddressesType(TileType):
    """Where a thread's part of a tile comes from and goes to, for `cp.async`."""


def is_unplaced(value: Value) -> bool:
    return type(value.type) is TileType and size_of(value) > 1


def shared_type(value: Value) -> SharedType | None:
    return value.type if isinstance(value.type, SharedType) else None


def pipeline_of(value: Value) -> Pipeline | None:
    return value.type.pipeline if isinstance(value.type, SharedType) else None
