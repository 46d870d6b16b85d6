"""`matmul` and `grouped_matmul`, as users call them. `torch.compile` traces this code."""

import numbers
from typing import Any

from tilec.ops import checks
from tilec.ops.operation import apply
from tilec.runtime import TileArgumentError


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    zero_point: Any = None,
    weight_bits: int | None = None,
    block_size: int | None = None,
    tf32: bool = False,
) -> Any:
    """`(a * scale_a) @ ((b - zero_point) * scale_b) + bias`, summed in at least float32.

    Vectors and batches follow NumPy's rules. The operands are two floats of one dtype; two 8-bit
    floats or two 8-bit integers, of either kind; or a wider float `a` with weights `b` of 8 or 4
    bits, which are converted on the way in. Every float array but `zero_point` has a gradient.

    Args:
        a: (..., m, k), with any strides.
        b: (..., k, n). For the weights of a linear layer, pass `weight.T`.
        bias: Floats that broadcast to the result.
        out_dtype: That of the result, from any library. By default it is that of `a`. For 8-bit
            operands it is float32, except that plain integers give int32 and plain floats of one
            dtype keep it, and so saturate.
        scale_a: A number, or an array with a float for each block of `a`. For `a` of (m, k), a
            shape of (m, 1) or (m,) scales each row, and (m, k / 128) each 128 elements of a row.
            A batch takes (..., m, 1) to scale each row of each member.
        scale_b: The same for `b` of (k, n): (1, n) or (n,) by column, (k / 128, n) by group, or
            (k / 128, n / 128) by square.
        zero_point: For integer weights: an integer, or an array by blocks like `scale_b`. By
            default it is 8 for 4 bits, and otherwise 0.
        weight_bits: With 4, each integer of `b` packs unsigned weights that follow each other along
            k, the first in its lowest bits. So uint8 gives (k / 2, n), and int32 (k / 8, n).
        block_size: The side of a block, where shapes do not tell: a block divides its axis, or is a
            power of two and the last one is cut short.
        tf32: Let float32 inputs be rounded to 10 bits of fraction, to use tensor cores.

    Returns:
        (..., m, n).

    Example:
        ```python
        from tilec import ops

        a, b = np.int8([[100, 100]]), np.int8([[100, 1], [100, 2]])
        assert ops.matmul(a, b).tolist() == [[20000, 300]]
        assert ops.matmul(a, b, scale_b=np.float32([0.5, 2])).tolist() == [[10000, 600]]
        ```
    """
    if bias is out_dtype is scale_a is scale_b is zero_point is weight_bits is block_size is None:
        return apply("matmul", (a, b), tf32=bool(tf32))
    options = _options(tf32, out_dtype, weight_bits, block_size)
    return _apply("matmul", (a, b, bias), (scale_a, scale_b), zero_point, None, options)


def grouped_matmul(
    a: Any,
    b: Any,
    offs: Any,
    *,
    bias: Any = None,
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    zero_point: Any = None,
    weight_bits: int | None = None,
    block_size: int | None = None,
    tf32: bool = False,
) -> Any:
    """A product for each group, as torch's `grouped_mm`. The host never needs the groups' sizes.

    With `a` of (rows, k) and `b` of (groups, k, n), each group of rows has its own weights, as in a
    mixture of experts. The result is (rows, n), with zeros after the last group. With `a` of (m, k)
    and `b` of (k, n), the groups lie along k, and the result is (groups, m, n).

    Args:
        a: A matrix, with any strides.
        b: (groups, k, n) or (k, n). The dtypes are `matmul`'s.
        offs: The end of each group, which is the running sum of their sizes. A group may be empty.
        bias: (groups, n) or (n,). This, scales and zero points are only for groups of rows.
        out_dtype: As in `matmul`.
        scale_a: As in `matmul`, but a block spans one row or all of them.
        scale_b: (n,) or (groups, n) by column, or by blocks as in `matmul` with a first axis for
            the groups, which may be 1.
        zero_point: The same.
        weight_bits: As in `matmul`.
        block_size: As in `matmul`.
        tf32: As in `matmul`.

    Returns:
        (rows, n), or for groups along k, (groups, m, n).

    Example:
        ```python
        from tilec import ops

        tokens, experts = np.ones((3, 1), np.float32), np.float32([5, 7]).reshape(2, 1, 1)
        assert ops.grouped_matmul(tokens, experts, np.array([2, 3])).ravel().tolist() == [5, 5, 7]
        ```
    """
    if offs is None:
        raise TileArgumentError("grouped_matmul needs offs, not None")
    options = _options(tf32, out_dtype, weight_bits, block_size)
    return _apply("grouped_matmul", (a, b, bias), (scale_a, scale_b), zero_point, offs, options)


def _options(tf32: Any, out_dtype: Any, weight_bits: Any, block_size: Any) -> dict[str, Any]:
    options = {"tf32": bool(tf32), "out_dtype": out_dtype}
    if weight_bits is not None:
        options["weight_bits"] = checks.integer("weight_bits", weight_bits)
    if block_size is not None:
        options["block_size"] = checks.integer("block_size", block_size, least=1)
    return options


def _apply(
    name: str, arrays: Any, scales: Any, zero_point: Any, offs: Any, options: dict[str, Any]
) -> Any:
    """A scale or a zero point that is a number becomes an option."""
    for label, scale in zip(("scale_a", "scale_b"), scales, strict=True):
        if isinstance(scale, numbers.Real):
            options["factor"] = options.get("factor", 1.0) * checks.number(label, scale)
    if isinstance(zero_point, numbers.Real):
        options["zero"] = checks.integer("zero_point", zero_point)
    others = (None if isinstance(x, numbers.Real) else x for x in (*scales, zero_point))
    return apply(name, (*arrays, *others, offs), **options)
