"""The gradient of each operation, as `Rule` describes it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from tilec.ops import indexing, losses, rowwise
from tilec.ops.attention import plan_attention, plan_attention_backward
from tilec.ops.convolution.directions import (
    plan_conv,
    plan_conv_backward_bias,
    plan_conv_backward_data,
    plan_conv_backward_weight,
)
from tilec.ops.operation import RULES, Rule
from tilec.ops.plan import Builder, Planner
from tilec.ops.products import plan_matmul
from tilec.ops.products.backward import plan_matmul_backward
from tilec.runtime.refs import Ref

Wanted = Sequence[bool]
Gradients = Sequence[Ref | None]
F = TypeVar("F", bound=Callable[..., Gradients])


def gradient_of(name: str, planner: Planner, **traits: Any) -> Callable[[F], F]:
    def register(backward: F) -> F:
        RULES[name] = Rule(planner, backward, **traits)
        return backward

    return register


def _each_if(wanted: Wanted, *plans: Callable[[], tuple[Ref]]) -> Gradients:
    return [plan()[0] if flag else None for flag, plan in zip(wanted, plans, strict=True)]


gradient_of("matmul", plan_matmul)(plan_matmul_backward)
gradient_of("grouped_matmul", plan_matmul)(plan_matmul_backward)


@gradient_of("attention", plan_attention, keeps_results=True)
@gradient_of("varlen_attention", plan_attention, keeps_results=True)
def _attention(
    builder: Builder, wanted: Wanted, grad: Ref, *saved: Any, **options: Any
) -> Gradients:
    (q, k, v, *others), results = saved[:-3], saved[-3:]
    found = plan_attention_backward(
        builder, grad, q, k, v, *results, others=others, wants_mask=wanted[3], **options
    )
    return [*found, *[None] * (len(wanted) - len(found))]


@gradient_of("attention_with_lse", plan_attention, keeps_results=True, returned=2)
@gradient_of("varlen_attention_with_lse", plan_attention, keeps_results=True, returned=2)
def _attention_with_lse(
    builder: Builder, wanted: Wanted, grad: Ref, lse_grad: Ref, *saved: Any, **options: Any
) -> Gradients:
    return _attention(builder, wanted, grad, *saved[:-3], *saved[-2:], lse_grad=lse_grad, **options)


@gradient_of("softmax", rowwise.plan_softmax, keeps_results=True)
@gradient_of("log_softmax", rowwise.plan_softmax, keeps_results=True)
def _softmax(
    builder: Builder, wanted: Wanted, grad: Ref, x: Ref, out: Ref, **options: Any
) -> Gradients:
    return rowwise.plan_softmax_backward(builder, grad, out, **options)


@gradient_of("cross_entropy", losses.plan_cross_entropy, keeps_results=True)
def _cross_entropy(builder: Builder, wanted: Wanted, *arrays: Any, **options: Any) -> Gradients:
    return losses.plan_cross_entropy_backward(builder, *arrays, **options), None, None


@gradient_of("layer_norm", rowwise.plan_norm)
@gradient_of("rms_norm", rowwise.plan_norm)
def _norm(
    builder: Builder, wanted: Wanted, grad: Ref, x: Ref, *vectors: Ref | None, **options: Any
) -> Gradients:
    weight, bias = vectors
    found = iter(rowwise.plan_norm_backward(builder, grad, x, weight, bias, **options))
    return [array and next(found) for array in (x, weight, bias)]


def _convolution(
    builder: Builder, wanted: Wanted, *arrays: Ref, names: str, **options: Any
) -> Gradients:
    """A convolution ties x, w and y together linearly, so its directions are each other's
    gradients. `names` says which of the three the result and each input are. A bias is b.
    """
    x, w, y = (arrays[names.index(name)] for name in "xwy")
    settings = options["settings"]
    plans = {
        "x": lambda: plan_conv_backward_data(builder, y, w, input_shape=x.shape, settings=settings),
        "w": lambda: plan_conv_backward_weight(
            builder, x, y, weight_shape=w.shape, settings=settings
        ),
        "y": lambda: plan_conv(builder, x, w, settings=settings),
        "b": lambda: plan_conv_backward_bias(builder, y, arrays[3], settings=settings),
    }
    return _each_if(wanted, *(plans[name] for name in names[1:]))


gradient_of("conv", plan_conv)(partial(_convolution, names="yxwb"))
gradient_of("conv_backward_data", plan_conv_backward_data)(partial(_convolution, names="xyw"))
gradient_of("conv_backward_weight", plan_conv_backward_weight)(partial(_convolution, names="wxy"))


@gradient_of("gather_nd", indexing.plan_gather_nd)
def _gather_nd(builder: Builder, wanted: Wanted, *arrays: Ref, checked: bool) -> Gradients:
    grad, data, indices = arrays
    return indexing.plan_gather_nd_backward(builder, grad, data, indices), None


@gradient_of("scatter_nd", indexing.plan_scatter_nd)
def _scatter_nd(builder: Builder, wanted: Wanted, *arrays: Ref, **options: Any) -> Gradients:
    grad, data, indices, values = arrays
    found = indexing.plan_scatter_nd_backward(
        builder, grad, data, indices, values, options["reduce"]
    )
    return found[0], None, found[1]
