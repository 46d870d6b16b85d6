"""Making tiles from scalars."""

from typing import Any

from tilec.frontend.language import checks
from tilec.frontend.language.promotion import apply, broadcast, cast
from tilec.frontend.language.shapes import cat, expand_dims
from tilec.frontend.language.tile import DTypeLike, Operand, Shape, Tile
from tilec.frontend.limits import MAX_LENGTH
from tilec.ir import dtypes, ops


def full(shape: Shape, fill_value: Operand, dtype: DTypeLike) -> Tile:
    """A tile filled with one value.

    Args:
        shape: A tuple of positive constants, or one for a vector. `()` makes a scalar.
        fill_value: A number or a run-time scalar, which is converted as by `astype`.
        dtype: A dtype of tilec, NumPy or PyTorch.

    Returns:
        A tile of that shape and dtype.

    Example in a kernel:
        ```python
        print(ct.full((2, 1), float("-inf"), ct.float32))  # [[-inf], [-inf]]
        ```
    """
    extents = checks.shape(shape)
    return broadcast(cast(checks.scalar(fill_value, "fill_value"), checks.dtype(dtype)), extents)


def zeros(shape: Shape, dtype: DTypeLike) -> Tile:
    """A tile of zeros. Start a sum with this, as a loop's variable must keep one type.

    Args:
        shape: A tuple of positive constants, or one for a vector. `()` makes a scalar.
        dtype: A dtype of tilec, NumPy or PyTorch.

    Returns:
        A tile of that shape and dtype.

    Example in a kernel:
        ```python
        total = ct.zeros(3, ct.int32)
        for i in range(4):
            total += i
        print(total)  # [6, 6, 6]
        ```
    """
    return full(shape, 0, dtype)


def ones(shape: Shape, dtype: DTypeLike) -> Tile:
    """A tile of ones.

    Args:
        shape: A tuple of positive constants, or one for a vector. `()` makes a scalar.
        dtype: A dtype of tilec, NumPy or PyTorch.

    Returns:
        A tile of that shape and dtype.

    Example in a kernel:
        ```python
        print(ct.ones((2, 3), ct.int32))  # [[1, 1, 1], [1, 1, 1]]
        ```
    """
    return full(shape, 1, dtype)


def arange(size: int, /, *, dtype: DTypeLike, start: Operand = 0, step: Operand = 1) -> Tile:
    """The vector `start + step * i`, for each `i` below `size`.

    Unlike NumPy's, it takes the length, as a tile's shape is constant. Integers wrap. A narrow
    float is computed as float32 and rounded once.

    Args:
        size: The length: a positive constant.
        dtype: A dtype of tilec, NumPy or PyTorch.
        start: The first value: a number or a run-time scalar.
        step: The difference between neighbours, likewise.

    Returns:
        A tile of shape `(size,)`.

    Example in a kernel:
        ```python
        print(ct.arange(4, dtype=ct.int32))  # [0, 1, 2, 3]
        print(ct.arange(3, dtype=ct.float32, start=1, step=-0.5))  # [1, 0.5, 0]
        ```
    """
    (count,), target = checks.shape(checks.integer(size, "size"), "size"), checks.dtype(dtype)
    # A narrow float cannot count far, so the sum is taken in a wider one and rounded once.
    work = target if target.is_integer or target is dtypes.float64 else dtypes.float32
    values: Operand = cast(Tile(ops.iota(size=count)), work)
    for op, scalar, what, neutral in ((ops.mul, step, "step", 1), (ops.add, start, "start", 0)):
        term = cast(checks.scalar(scalar, what), work)
        if term.number != neutral:
            values = apply(op, work, values, term)
    return cast(values, target)


def astile(value: Any, /, *, dtype: DTypeLike) -> Tile:
    """A tile of the given elements.

    Args:
        value: A scalar, or nested tuples with one length at each depth. The elements may be numbers
            or run-time scalars, up to 65,536 of them.
        dtype: What each is converted to, as by `astype`.

    Returns:
        A tile with an axis for each depth of the tuples.

    Example in a kernel:
        ```python
        print(ct.astile(((1, 2), (3, ct.bid(0))), dtype=ct.int32))  # [[1, 2], [3, 0]]
        ```
    """
    shape: list[int] = []
    level = [value]
    while isinstance(level[0], tuple):
        shape += checks.shape(len(level[0]), "the length of each tuple")
        if any(not isinstance(row, tuple) or len(row) != shape[-1] for row in level):
            checks.refuse("value", "made of tuples with one length at each depth", value)
        if len(level) * shape[-1] > MAX_LENGTH:
            checks.refuse("value", f"at most {MAX_LENGTH} scalars", value)
        level = [item for row in level for item in row]
    target = checks.dtype(dtype)
    pieces = [expand_dims(cast(checks.scalar(x, "each element"), target), 0) for x in level]
    return cat(tuple(pieces), 0).reshape(tuple(shape))
