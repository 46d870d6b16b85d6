"""Plans the plain kernels that check the tuned ones. They never cut a problem or copy an array."""

from collections.abc import Callable
from typing import Any

from tilec.ops.convolution.problem import Axis, Problem
from tilec.ops.convolution.settings import Settings
from tilec.ops.kernels import plain_convolution as kernels
from tilec.ops.plan import Builder
from tilec.runtime.refs import Ref

MOST_BLOCKS = 2**20

Direction = Callable[..., None]


def _direction(kernel: Any, result: int) -> Direction:
    def plan(
        builder: Builder, problem: Problem, _: Settings, x: Ref, w: Ref, y: Ref, *bias: Ref
    ) -> None:
        missing = 3 - len(problem.axes)  # Every problem is made three-dimensional.
        axes = (Axis(1, 1),) * missing + problem.axes
        x, y = (image[(slice(None), *[None] * missing)] for image in (x, y))
        w = w[(slice(None), slice(None), *[None] * missing)]
        rules = [kernels.Rule(axis.stride, axis.dilation, axis.before) for axis in axes]
        count = (x, w, y)[result].size
        blocks = min((count + kernels.LANES - 1) // kernels.LANES, MOST_BLOCKS)
        builder.launch(kernel, blocks, x, w, y, count, *rules, *bias)

    return plan


backward_data = _direction(kernels.backward_data, result=0)
backward_weight = _direction(kernels.backward_weight, result=1)
forward = _direction(kernels.forward, result=2)
