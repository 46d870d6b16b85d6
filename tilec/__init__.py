"""tilec compiles tile kernels written in Python to PTX.

A name is public if it is imported here as itself, which is the form that type checkers export.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from tilec.autodiff import TileGradientError as TileGradientError
from tilec.cutile import replace_cutile as replace_cutile
from tilec.frontend.advice import instead_of as _instead_of
from tilec.frontend.kernel import ByTarget as ByTarget
from tilec.frontend.kernel import function as function
from tilec.frontend.kernel import kernel as kernel
from tilec.frontend.language.arithmetic import abs as abs
from tilec.frontend.language.arithmetic import add as add
from tilec.frontend.language.arithmetic import cdiv as cdiv
from tilec.frontend.language.arithmetic import clip as clip
from tilec.frontend.language.arithmetic import divmod as divmod
from tilec.frontend.language.arithmetic import floordiv as floordiv
from tilec.frontend.language.arithmetic import maximum as maximum
from tilec.frontend.language.arithmetic import minimum as minimum
from tilec.frontend.language.arithmetic import mod as mod
from tilec.frontend.language.arithmetic import mul as mul
from tilec.frontend.language.arithmetic import negative as negative
from tilec.frontend.language.arithmetic import pow as pow
from tilec.frontend.language.arithmetic import sub as sub
from tilec.frontend.language.arithmetic import truediv as truediv
from tilec.frontend.language.arithmetic import wrapping_add as wrapping_add
from tilec.frontend.language.arithmetic import wrapping_mul as wrapping_mul
from tilec.frontend.language.arithmetic import wrapping_sub as wrapping_sub
from tilec.frontend.language.arrays import Array as Array
from tilec.frontend.language.arrays import foreign_pointer_dtype as foreign_pointer_dtype
from tilec.frontend.language.atomics import atomic_add as atomic_add
from tilec.frontend.language.atomics import atomic_and as atomic_and
from tilec.frontend.language.atomics import atomic_cas as atomic_cas
from tilec.frontend.language.atomics import atomic_max as atomic_max
from tilec.frontend.language.atomics import atomic_min as atomic_min
from tilec.frontend.language.atomics import atomic_or as atomic_or
from tilec.frontend.language.atomics import atomic_xchg as atomic_xchg
from tilec.frontend.language.atomics import atomic_xor as atomic_xor
from tilec.frontend.language.bitwise import bitwise_and as bitwise_and
from tilec.frontend.language.bitwise import bitwise_count as bitwise_count
from tilec.frontend.language.bitwise import bitwise_lshift as bitwise_lshift
from tilec.frontend.language.bitwise import bitwise_not as bitwise_not
from tilec.frontend.language.bitwise import bitwise_or as bitwise_or
from tilec.frontend.language.bitwise import bitwise_rshift as bitwise_rshift
from tilec.frontend.language.bitwise import bitwise_xor as bitwise_xor
from tilec.frontend.language.comparison import equal as equal
from tilec.frontend.language.comparison import greater as greater
from tilec.frontend.language.comparison import greater_equal as greater_equal
from tilec.frontend.language.comparison import less as less
from tilec.frontend.language.comparison import less_equal as less_equal
from tilec.frontend.language.comparison import not_equal as not_equal
from tilec.frontend.language.comparison import where as where
from tilec.frontend.language.conversion import astype as astype
from tilec.frontend.language.conversion import bitcast as bitcast
from tilec.frontend.language.conversion import pack_to_bytes as pack_to_bytes
from tilec.frontend.language.conversion import unpack_from_bytes as unpack_from_bytes
from tilec.frontend.language.creation import arange as arange
from tilec.frontend.language.creation import astile as astile
from tilec.frontend.language.creation import full as full
from tilec.frontend.language.creation import ones as ones
from tilec.frontend.language.creation import zeros as zeros
from tilec.frontend.language.enums import MemoryOrder as MemoryOrder
from tilec.frontend.language.enums import MemoryScope as MemoryScope
from tilec.frontend.language.enums import PaddingMode as PaddingMode
from tilec.frontend.language.enums import RoundingMode as RoundingMode
from tilec.frontend.language.floats import ceil as ceil
from tilec.frontend.language.floats import copysign as copysign
from tilec.frontend.language.floats import floor as floor
from tilec.frontend.language.floats import fma as fma
from tilec.frontend.language.floats import isfinite as isfinite
from tilec.frontend.language.floats import isinf as isinf
from tilec.frontend.language.floats import isnan as isnan
from tilec.frontend.language.floats import round as round
from tilec.frontend.language.floats import trunc as trunc
from tilec.frontend.language.grid import assume_divisible_by as assume_divisible_by
from tilec.frontend.language.grid import bid as bid
from tilec.frontend.language.grid import (
    grid_dependency_control_launch_dependents as grid_dependency_control_launch_dependents,
)
from tilec.frontend.language.grid import (
    grid_dependency_control_wait as grid_dependency_control_wait,
)
from tilec.frontend.language.grid import num_blocks as num_blocks
from tilec.frontend.language.indexing import bincount as bincount
from tilec.frontend.language.indexing import flip as flip
from tilec.frontend.language.indexing import take_along_axis as take_along_axis
from tilec.frontend.language.inline import inline_ptx as inline_ptx
from tilec.frontend.language.logic import all as all
from tilec.frontend.language.logic import any as any
from tilec.frontend.language.maths import atan2 as atan2
from tilec.frontend.language.maths import cos as cos
from tilec.frontend.language.maths import cosh as cosh
from tilec.frontend.language.maths import erf as erf
from tilec.frontend.language.maths import exp as exp
from tilec.frontend.language.maths import exp2 as exp2
from tilec.frontend.language.maths import expm1 as expm1
from tilec.frontend.language.maths import log as log
from tilec.frontend.language.maths import log1p as log1p
from tilec.frontend.language.maths import log2 as log2
from tilec.frontend.language.maths import rsqrt as rsqrt
from tilec.frontend.language.maths import sigmoid as sigmoid
from tilec.frontend.language.maths import sin as sin
from tilec.frontend.language.maths import sinh as sinh
from tilec.frontend.language.maths import sqrt as sqrt
from tilec.frontend.language.maths import tan as tan
from tilec.frontend.language.maths import tanh as tanh
from tilec.frontend.language.memory import Slice as Slice
from tilec.frontend.language.memory import gather as gather
from tilec.frontend.language.memory import load as load
from tilec.frontend.language.memory import load_advanced_indexing as load_advanced_indexing
from tilec.frontend.language.memory import num_tiles as num_tiles
from tilec.frontend.language.memory import scatter as scatter
from tilec.frontend.language.memory import store as store
from tilec.frontend.language.memory import store_advanced_indexing as store_advanced_indexing
from tilec.frontend.language.output import assert_ as assert_
from tilec.frontend.language.output import print as print
from tilec.frontend.language.output import printf as printf
from tilec.frontend.language.products import matmul as matmul
from tilec.frontend.language.products import mma as mma
from tilec.frontend.language.products import mma_scaled as mma_scaled
from tilec.frontend.language.random import philox as philox
from tilec.frontend.language.random import random_bits as random_bits
from tilec.frontend.language.random import random_normal as random_normal
from tilec.frontend.language.random import random_uniform as random_uniform
from tilec.frontend.language.ranking import argsort as argsort
from tilec.frontend.language.ranking import topk as topk
from tilec.frontend.language.reductions import argmax as argmax
from tilec.frontend.language.reductions import argmin as argmin
from tilec.frontend.language.reductions import cumprod as cumprod
from tilec.frontend.language.reductions import cumsum as cumsum
from tilec.frontend.language.reductions import max as max
from tilec.frontend.language.reductions import min as min
from tilec.frontend.language.reductions import prod as prod
from tilec.frontend.language.reductions import reduce as reduce
from tilec.frontend.language.reductions import scan as scan
from tilec.frontend.language.reductions import sum as sum
from tilec.frontend.language.shapes import broadcast_to as broadcast_to
from tilec.frontend.language.shapes import cat as cat
from tilec.frontend.language.shapes import expand_dims as expand_dims
from tilec.frontend.language.shapes import extract as extract
from tilec.frontend.language.shapes import insert as insert
from tilec.frontend.language.shapes import permute as permute
from tilec.frontend.language.shapes import reshape as reshape
from tilec.frontend.language.shapes import transpose as transpose
from tilec.frontend.language.sorting import sort as sort
from tilec.frontend.language.static import ensure_constant as ensure_constant
from tilec.frontend.language.static import static_assert as static_assert
from tilec.frontend.language.static import static_eval as static_eval
from tilec.frontend.language.static import static_exception as static_exception
from tilec.frontend.language.static import static_iter as static_iter
from tilec.frontend.language.tile import Scalar as Scalar
from tilec.frontend.language.tile import Tile as Tile
from tilec.frontend.language.tiled_view import TiledView as TiledView
from tilec.frontend.signature import ArrayAnnotation as ArrayAnnotation
from tilec.frontend.signature import Constant as Constant
from tilec.frontend.signature import ConstantAnnotation as ConstantAnnotation
from tilec.frontend.signature import IndexedWithInt64 as IndexedWithInt64
from tilec.frontend.signature import ListAnnotation as ListAnnotation
from tilec.frontend.signature import ScalarInt64 as ScalarInt64
from tilec.interop.showing import compile_adjoint as compile_adjoint
from tilec.ir.dtypes import DType as DType
from tilec.ir.dtypes import bfloat16 as bfloat16
from tilec.ir.dtypes import bool_ as bool_
from tilec.ir.dtypes import float4_e2m1fn as float4_e2m1fn
from tilec.ir.dtypes import float8_e4m3fn as float8_e4m3fn
from tilec.ir.dtypes import float8_e5m2 as float8_e5m2
from tilec.ir.dtypes import float8_e5m3fnu as float8_e5m3fnu
from tilec.ir.dtypes import float8_e8m0fnu as float8_e8m0fnu
from tilec.ir.dtypes import float16 as float16
from tilec.ir.dtypes import float32 as float32
from tilec.ir.dtypes import float64 as float64
from tilec.ir.dtypes import int8 as int8
from tilec.ir.dtypes import int16 as int16
from tilec.ir.dtypes import int32 as int32
from tilec.ir.dtypes import int64 as int64
from tilec.ir.dtypes import tfloat32 as tfloat32
from tilec.ir.dtypes import uint8 as uint8
from tilec.ir.dtypes import uint16 as uint16
from tilec.ir.dtypes import uint32 as uint32
from tilec.ir.dtypes import uint64 as uint64
from tilec.ir.errors import StaticException as StaticException
from tilec.ir.errors import TileCompilerExecutionError as TileCompilerExecutionError
from tilec.ir.errors import TileCompilerTimeoutError as TileCompilerTimeoutError
from tilec.ir.errors import TileError as TileError
from tilec.ir.errors import TileInternalError as TileInternalError
from tilec.ir.errors import TileRecursionError as TileRecursionError
from tilec.ir.errors import TileRuntimeError as TileRuntimeError
from tilec.ir.errors import TileStaticAssertionError as TileStaticAssertionError
from tilec.ir.errors import TileStaticEvalError as TileStaticEvalError
from tilec.ir.errors import TileSyntaxError as TileSyntaxError
from tilec.ir.errors import TileTypeError as TileTypeError
from tilec.ir.errors import TileUnsupportedFeatureError as TileUnsupportedFeatureError
from tilec.ir.errors import TileValueError as TileValueError
from tilec.runtime import CompiledKernel as CompiledKernel
from tilec.runtime import TileArgumentError as TileArgumentError
from tilec.runtime import TileDriverError as TileDriverError
from tilec.runtime import benchmark as benchmark
from tilec.runtime import bind as bind
from tilec.runtime import compile as compile
from tilec.runtime import compiler_timeout as compiler_timeout
from tilec.runtime import current_device as current_device
from tilec.runtime import device as device
from tilec.runtime import launch as launch
from tilec.runtime import profile as profile
from tilec.tune import autotune as autotune
from tilec.version import __version__ as __version__

# These load on first use, as some of them import large libraries.
_SUBPACKAGES = ("compilation", "graph", "jax", "ops", "sim", "torch", "tune")


if TYPE_CHECKING:  # Editors see the subpackages, and flag a name that is not here.
    from tilec import compilation as compilation
    from tilec import jax as jax
    from tilec import ops as ops
    from tilec import sim as sim
    from tilec import torch as torch
    from tilec import tune as tune

    graph: ModuleType  # Not imported, as `ops` imports this module and may not depend on `graph`.
else:
    __all__ = ["__version__"] + [
        name
        for name, value in globals().copy().items()
        if not (name.startswith("_") or isinstance(value, ModuleType))
        and name not in ("ModuleType", "TYPE_CHECKING")
    ]

    def __getattr__(name):
        if name not in _SUBPACKAGES:
            message, hint = f"module 'tilec' has no attribute {name!r}", _instead_of(name)
            raise AttributeError(f"{message}; {hint}" if hint else message)
        return importlib.import_module(f"tilec.{name}")
