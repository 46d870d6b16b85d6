"""`gather_nd` and `scatter_nd`, and their gradients."""

import math
from typing import Any

from tilec.ir import dtypes
from tilec.ir.dtypes import DType
from tilec.ops import checks, copies
from tilec.ops.kernels import indexing as kernels
from tilec.ops.kernels.common import accumulator
from tilec.ops.operation import apply
from tilec.ops.plan import Builder
from tilec.ops.tiling import count_tiles, fill
from tilec.runtime import TileArgumentError
from tilec.runtime.refs import Ref

MODES = "assign", "add", "mul", "min", "max"
DTYPES = (*checks.FLOATS, *dtypes.SIGNED.values(), *dtypes.UNSIGNED.values(), dtypes.bool_)
TILE_SIZE = 1024
LINKED_AT_ONCE = 128  # Each of so many entries is compared with all the others.
MAX_ENTRIES = 2**31 - 2 * TILE_SIZE  # Entries are numbered in int32, up to the end of a tile.


def gather_nd(data: Any, indices: Any, *, checked: bool = False) -> Any:
    """The slices `data[tuple(index)]`, for each `index` along the last axis of `indices`.

    Args:
        data: Floats, integers or bools. Floats have a gradient.
        indices: Integers, whose last axis has an entry for each of the leading axes of `data`. A
            negative one counts from the end.
        checked: Fail an assertion on an index out of range. By default it gives zeros.

    Returns:
        An array with the other axes of `indices`, and then those of `data` that are not indexed.

    Example:
        ```python
        data = np.arange(6, dtype=np.int32).reshape(3, 2)
        assert ct.ops.gather_nd(data, np.array([[-1], [7]])).tolist() == [[4, 5], [0, 0]]
        ```
    """
    return apply("gather_nd", (data, indices), checked=bool(checked))


def scatter_nd(
    data: Any,
    indices: Any,
    values: Any,
    reduce: str = "assign",
    *,
    unique_indices: bool = False,
    checked: bool = False,
) -> Any:
    """A copy of `data` in which `values` update the slices that `gather_nd` would read.

    Args:
        data: Floats, integers or bools. It stays as it is.
        indices: As for `gather_nd`.
        values: In the shape that `gather_nd` would give.
        reduce: "assign", where the last of repeated indices wins, or "add", "mul", "min" or "max",
            where they all take part with the old value.
        unique_indices: A promise that no index repeats, which saves the atomics.
        checked: Fail an assertion on an index out of range. By default it is dropped.

    Returns:
        An array with the shape and the dtype of `data`.

    Example:
        ```python
        indices, values = np.array([[2], [0], [2]]), np.array([1.0, 2.0, 3.0])
        assert ct.ops.scatter_nd(np.zeros(3), indices, values, "add").tolist() == [2, 0, 4]
        ```
    """
    if reduce not in MODES:
        raise TileArgumentError(f"reduce must be one of {', '.join(MODES)}, not {reduce!r}")
    options = {"reduce": reduce, "unique": bool(unique_indices), "checked": bool(checked)}
    return apply("scatter_nd", (data, indices, values), **options)


class _Indexing:
    """Checks the indices, and sees every array as a matrix."""

    def __init__(self, builder: Builder, name: str, data: Ref, indices: Ref, checked: bool) -> None:
        checks.one_dtype(name, DTYPES + checks.FLOAT8, data=data)
        checks.one_dtype(name, checks.INTEGERS, indices=indices)
        if not indices.ndim or indices.shape[-1] > data.ndim:
            raise TileArgumentError(
                f"{name} needs indices whose last axis has at most one entry for each axis of the "
                f"data, but the indices are {indices.shape} and the data is {data.shape}"
            )
        *batch, depth = indices.shape
        self.builder, self.checked, self.extents = builder, checked, data.shape[:depth]
        self.values_shape = (*batch, *data.shape[depth:])
        self.entries, self.rows = math.prod(batch), math.prod(self.extents)
        self.width = math.prod(data.shape[depth:])
        if self.entries > MAX_ENTRIES:
            raise TileArgumentError(f"{name} takes {MAX_ENTRIES} indices, not {self.entries}")
        self.indices = copies.reshaped(builder, indices, self.entries, depth)

    def by_row(self, x: Ref) -> Ref:
        return copies.reshaped(self.builder, x, self.rows, self.width)

    def by_entry(self, x: Ref) -> Ref:
        return copies.reshaped(self.builder, x, self.entries, self.width)

    def launch(self, kernel: Any, *arrays: Ref, mode: str | None = None, wide: bool = True) -> None:
        """Over every entry, and if `wide`, over every column too."""
        shape = self.entries, self.width if wide else 1
        tile = fill(shape, (1, 0), TILE_SIZE)
        lookup, modes = kernels.Lookup(self.extents, tile, self.checked), [mode] if mode else []
        self.builder.launch(kernel, count_tiles(shape, tile), self.indices, *arrays, lookup, *modes)

    def convert(self, kernel: Any, source: Ref, target: Ref, *constants: Any) -> None:
        tile = fill(target.shape, (1, 0), TILE_SIZE)
        blocks = count_tiles(target.shape, tile)
        self.builder.launch(kernel, blocks, source, target, tile, *constants)

    def zeros(self, shape: tuple[int, ...], dtype: DType = dtypes.int32) -> Ref:
        copies.clear(self.builder, new := self.builder.empty(shape, dtype))
        return new

    def copy(self, x: Ref, dtype: DType | None = None) -> Ref:
        copies.copy(self.builder, x, new := self.builder.empty(x.shape, dtype or x.dtype))
        return new

    def last_entries(self) -> Ref:
        self.launch(kernels.find_last, last := self.zeros((self.rows,)), wide=False)
        return last

    def chains(self, in_order: bool = False) -> tuple[Ref, Ref]:
        heads, links = self.zeros((self.rows,)), self.builder.empty((2, self.entries), dtypes.int32)
        if in_order or self.builder.deterministic:
            lookup = kernels.Lookup(self.extents, (LINKED_AT_ONCE, 1), self.checked)
            self.builder.launch(kernels.link_in_order, 1, self.indices, heads, links, lookup)
        else:
            self.launch(kernels.link, heads, links, wide=False)
        return heads, links


def plan_gather_nd(builder: Builder, data: Ref, indices: Ref, *, checked: bool) -> tuple[Ref]:
    job = _Indexing(builder, "gather_nd", data, indices, checked)
    out = builder.empty(job.values_shape, data.dtype)
    job.launch(kernels.gather, job.by_row(data), job.by_entry(out))
    return (out,)


def plan_scatter_nd(
    builder: Builder,
    data: Ref,
    indices: Ref,
    values: Ref,
    *,
    reduce: str,
    unique: bool,
    checked: bool,
) -> tuple[Ref]:
    job = _Indexing(builder, "scatter_nd", data, indices, checked)
    checks.one_dtype("scatter_nd", DTYPES, data=data, values=values)
    checks.same_shape("scatter_nd", "values", values, job.values_shape)
    values, work_dtype = job.by_entry(values), _work_dtype(data.dtype, reduce)
    # No GPU multiplies atomically, and atomic sums of floats round by their order.
    chained = reduce == "mul" or (reduce == "add" and data.dtype.is_float and builder.deterministic)
    if not (unique or chained or reduce == "assign") and work_dtype is not data.dtype:
        out = builder.empty(data.shape, data.dtype)
        work = builder.empty((job.rows, job.width), work_dtype)
        job.convert(kernels.encode, job.by_row(data), work, reduce)
        job.launch(kernels.update_atomically, values, work, mode=reduce)
        job.convert(kernels.decode, work, job.by_row(out))
        return (out,)
    rows = job.by_row(out := job.copy(data))
    if unique:
        job.launch(kernels.update_distinct, values, rows, mode=reduce)
    elif reduce == "assign":
        job.launch(kernels.assign, job.last_entries(), values, rows)
    elif chained:
        job.launch(kernels.update_by_chains, *job.chains(), values, rows, mode=reduce)
    else:
        job.launch(kernels.update_atomically, values, rows, mode=reduce)
    return (out,)


def _work_dtype(dtype: DType, reduce: str) -> DType:
    """The dtype in which atomics combine the elements."""
    if dtype.is_float and reduce == "add":
        return accumulator(dtype)
    if dtype.is_float or dtype.bitwidth < 32:
        return dtypes.SIGNED[max(dtype.bitwidth, 32)]
    return dtype


def plan_gather_nd_backward(
    builder: Builder, grad: Ref, data: Ref, indices: Ref, in_order: bool = False
) -> Ref:
    """With `in_order`, the sums repeat bit for bit, whatever the library's setting."""
    job = _Indexing(builder, "gather_nd", data, indices, False)
    if in_order or builder.deterministic:
        arrays = job.by_entry(grad), job.by_row(total := job.zeros(data.shape, data.dtype))
        job.launch(kernels.update_by_chains, *job.chains(in_order), *arrays, mode="add")
        return total
    total = job.zeros(data.shape, accumulator(data.dtype))
    job.launch(kernels.update_atomically, job.by_entry(grad), job.by_row(total), mode="add")
    return total if total.dtype is data.dtype else job.copy(total, data.dtype)


def plan_scatter_nd_backward(
    builder: Builder, grad: Ref, data: Ref, indices: Ref, values: Ref, reduce: str
) -> tuple[Ref, Ref]:
    """The gradients of the data and of the values."""
    job = _Indexing(builder, "scatter_nd", data, indices, False)
    grad_data = job.copy(grad)  # Rows that no index names pass it on.
    if reduce == "add":
        return grad_data, *plan_gather_nd(builder, grad_data, indices, checked=False)
    if reduce == "mul":
        wide = job.zeros(values.shape, accumulator(values.dtype))
        arrays = job.by_row(data), job.by_entry(values), job.by_row(grad_data), job.by_entry(wide)
        job.launch(kernels.multiply_backward, *job.chains(), *arrays)
        return grad_data, wide if wide.dtype is values.dtype else job.copy(wide, values.dtype)
    grad_values = builder.empty(values.shape, values.dtype)
    last, results = job.last_entries(), (job.by_row(grad_data), job.by_entry(grad_values))
    if reduce == "assign":
        job.launch(kernels.assign_backward, last, job.by_row(grad), *results)
        return grad_data, grad_values
    # Finding the extremes again is cheap, and leaves the caller free to change the result.
    (out,) = plan_scatter_nd(
        builder, data, indices, values, reduce=reduce, unique=False, checked=False
    )
    values, out, ties = job.by_entry(values), job.by_row(out), job.zeros((job.rows, job.width))
    job.launch(kernels.count_ties, values, out, ties)
    arrays = job.by_row(grad), job.by_row(data), values, out
    job.launch(kernels.extreme_backward, last, ties, *arrays, *results)
    return grad_data, grad_values
