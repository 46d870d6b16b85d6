"""`compile_adjoint`: the kernel that the frameworks derive, compiled so that it can be read."""

import itertools
from collections.abc import Sequence
from typing import Any

from tilec.frontend.kernel import kernel as SourceKernel
from tilec.interop import trees
from tilec.interop.adjoints import adjoint_steps
from tilec.interop.options import as_grid, as_names, check_kernel
from tilec.interop.steps import step_for
from tilec.runtime import CompiledKernel, TileArgumentError, compile
from tilec.runtime.arguments import check_tuple
from tilec.runtime.arrays import is_array, view_of
from tilec.runtime.refs import Ref


def compile_adjoint(
    kernel: SourceKernel,
    args: Sequence[Any],
    *,
    wrt: str | Sequence[str],
    grid: Sequence[int],
    arch: str | None = None,
) -> CompiledKernel:
    """Compile the kernel that gives a launch's gradient, so that it can be read. It needs no GPU.

    Args:
        kernel: The forward kernel.
        args: Those of its launch. Only the arrays' shapes and dtypes matter.
        wrt: The names of the float arrays whose gradients are wanted. A member of a tuple is named
            like `pair[0]`.
        grid: That of the launch.
        arch: A target such as "sm_90". By default it is the current device's.

    Returns:
        The adjoint, as `compile` would give it.

    Raises:
        TileGradientError: The kernel has no derived gradient.

    Example:
        ```python
        @ct.kernel
        def square(x, out):
            ct.store(out, 0, ct.load(x, 0, 4) ** 2)

        x, out = np.zeros((2, 4), np.float32)
        assert "square_adjoint" in ct.compile_adjoint(square, (x, out), wrt="x", grid=(1,)).ptx
        ```
    """
    check_kernel(kernel)
    check_tuple(args)
    numbers = itertools.count()

    def ref(array: Any) -> Ref:
        view = view_of(array, "args")
        return Ref.dense(next(numbers), view.dtype, view.shape)

    leaves: list[Any] = []
    structure = trees.flatten(args, leaves)
    leaves = [ref(x) if is_array(x) and not isinstance(x, type) else x for x in leaves]
    step = step_for(kernel, as_grid(grid), structure, leaves)
    names, chosen = [p.name for p in step.kernel.params], as_names(wrt)
    if unknown := [name for name in chosen if name not in names]:
        raise TileArgumentError(f"wrt has {unknown[0]!r}, but may name {', '.join(names)}")
    step = adjoint_steps(step, list(map(names.index, chosen))).step
    return compile(step.kernel, step.args, arch, grid=step.grid)
