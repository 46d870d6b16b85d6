"""`conv` and its two gradients: the checks and allocations that come before any kernel."""

from typing import Any

from tilec.ops import checks, copies
from tilec.ops.convolution import reference, tuned
from tilec.ops.convolution.layouts import Layout, find_layout
from tilec.ops.convolution.problem import Problem
from tilec.ops.convolution.settings import MAX_BYTES, Settings, integers
from tilec.ops.operation import apply
from tilec.ops.plan import Builder
from tilec.runtime import TileArgumentError
from tilec.runtime.refs import Ref

DTYPES = checks.FLOATS + checks.FLOAT8


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str | None = None,
    max_bytes: int = MAX_BYTES,
    reference: bool = False,
    tf32: bool = False,
) -> Any:
    """Grouped convolution in 1, 2 or 3 dimensions, as `torch.nn.functional.conv2d` defines it.

    Args:
        x: (batch, channels, *image), with any strides.
        w: (filters, channels // groups, *taps).
        bias: (filters,), of any float dtype. It is added before the result is rounded.
        stride: One integer, or one for each axis of the image.
        padding: The same, and an axis may have a pair, (before, after). "valid" is none. "same"
            gives `ceil(size / stride)` outputs, with any odd one of padding at the end.
        dilation: The distance between taps, given as `stride` is.
        groups: How many independent convolutions share out the channels and the filters.
        layout: Names another order of the axes, such as "NHWC", "NHWGC", "GNHWC" or "NGCHW".
        max_bytes: A larger input or output is done in pieces.
        reference: Use slow, plain kernels, to check the others on the device.
        tf32: Let float32 inputs be rounded to 10 bits of fraction, to use tensor cores.

    Returns:
        (batch, filters, *outputs), with the channels last in memory if those of `x` are.

    Example:
        ```python
        from tilec import ops

        x, w = np.float32([[[1, 2, 3]]]), np.ones((1, 1, 3), np.float32)
        assert ops.conv(x, w, np.float32([10]), padding="same").tolist() == [[[13, 16, 15]]]
        ```
    """
    settings = Settings(stride, padding, dilation, groups, layout, max_bytes, reference, tf32)
    return apply("conv", (x, w) if bias is None else (x, w, bias), settings=settings)


def conv_backward_data(grad: Any, w: Any, input_shape: Any, **options: Any) -> Any:
    """The gradient of `conv`'s input, from that of its result.

    Args:
        grad: It has the shape of `conv`'s result.
        w: The weights.
        input_shape: That of `conv`'s input, which a stride would leave open.
        options: The keywords of `conv`, from `stride` on.

    Returns:
        An array of `input_shape`. It is also the transposed convolution of `grad`.

    Example:
        ```python
        from tilec import ops

        grad, w = np.float32([[[1, 10]]]), np.float32([[[1, 2]]])
        assert ops.conv_backward_data(grad, w, (1, 1, 3)).tolist() == [[[1, 12, 20]]]
        ```
    """
    shape, settings = _shape("input_shape", input_shape), Settings(**options)
    return apply("conv_backward_data", (grad, w), input_shape=shape, settings=settings)


def conv_backward_weight(x: Any, grad: Any, weight_shape: Any, **options: Any) -> Any:
    """The gradient of `conv`'s weights, from that of its result.

    Args:
        x: The input.
        grad: It has the shape of `conv`'s result.
        weight_shape: That of the weights.
        options: The keywords of `conv`, from `stride` on.

    Returns:
        An array of `weight_shape`.

    Example:
        ```python
        from tilec import ops

        x, grad = np.float32([[[1, 2, 3]]]), np.float32([[[1, 10]]])
        assert ops.conv_backward_weight(x, grad, (1, 1, 2)).tolist() == [[[21, 32]]]
        ```
    """
    shape, settings = _shape("weight_shape", weight_shape), Settings(**options)
    return apply("conv_backward_weight", (x, grad), weight_shape=shape, settings=settings)


def _shape(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(shape := integers(name, value), tuple):
        raise TileArgumentError(f"{name} must be a tuple of integers, not {value!r}")
    return shape


def plan_conv(
    builder: Builder, x: Ref, w: Ref, bias: Ref | None = None, *, settings: Settings
) -> tuple[Ref]:
    dtype = checks.one_dtype("conv", DTYPES, x=x, w=w)
    problem, layout = settings.problem(x.shape, w.shape)
    y = builder.empty(layout.image.shape(problem.output_shape), dtype, layout.memory_order(x))
    if not bias:
        return _plan(builder, "forward", problem, layout, settings, (x, w, y), y)
    checks.one_dtype("conv", DTYPES, bias=bias)
    checks.same_shape("conv", "bias", bias, (problem.groups * problem.filters,))
    by_group = bias.reshape(problem.groups, problem.filters)
    return _plan(builder, "forward", problem, layout, settings, (x, w, y), y, by_group)


def plan_conv_backward_bias(
    builder: Builder, grad: Ref, bias: Ref, *, settings: Settings
) -> tuple[Ref]:
    result = builder.empty(bias.shape, bias.dtype)
    view = find_layout(settings.layout, grad.shape).image.view(grad, 1)
    copies.sum_to(builder, view, result.reshape(*view.shape[-2:]))
    return (result,)


def plan_conv_backward_data(
    builder: Builder, grad: Ref, w: Ref, *, input_shape: tuple[int, ...], settings: Settings
) -> tuple[Ref]:
    dtype = checks.one_dtype("conv_backward_data", DTYPES, grad=grad, w=w)
    problem, layout = settings.problem(input_shape, w.shape)
    checks.same_shape("conv_backward_data", "grad", grad, layout.image.shape(problem.output_shape))
    dx = builder.empty(input_shape, dtype, layout.memory_order(grad))
    return _plan(builder, "backward_data", problem, layout, settings, (dx, w, grad), dx)


def plan_conv_backward_weight(
    builder: Builder, x: Ref, grad: Ref, *, weight_shape: tuple[int, ...], settings: Settings
) -> tuple[Ref]:
    name = "conv_backward_weight"
    dtype = checks.one_dtype(name, DTYPES, x=x, grad=grad)
    problem, layout = settings.problem(x.shape, weight_shape)
    checks.same_shape(name, "grad", grad, layout.image.shape(problem.output_shape))
    dw = builder.empty(weight_shape, dtype, layout.memory_order(x))
    return _plan(builder, "backward_weight", problem, layout, settings, (x, dw, grad), dw)


def _plan(
    builder: Builder,
    direction: str,
    problem: Problem,
    layout: Layout,
    settings: Settings,
    arrays: tuple[Ref, Ref, Ref],
    result: Ref,
    *bias: Ref,
) -> tuple[Ref]:
    if all(array.size for array in arrays):
        forms = layout.image, layout.weights, layout.image
        views = (form.view(x, problem.groups) for form, x in zip(forms, arrays, strict=True))
        planner = getattr(reference if settings.reference else tuned, direction)
        planner(builder, problem, settings, *views, *bias)
    elif bias and result.size:
        view = layout.image.view(result, problem.groups)
        copies.copy(builder, copies.broadcast(bias[0], view.shape), view)
    else:
        copies.clear(builder, result)
    return (result,)
