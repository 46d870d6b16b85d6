"""A block's place in the grid, promises to the compiler, and the order of launches."""

from tilec.frontend.language import checks
from tilec.frontend.language.promotion import dtype_of
from tilec.frontend.language.tile import Operand, Result, Tile, number_of
from tilec.ir import ops
from tilec.ir.errors import TileTypeError


def _grid_axis(axis: int) -> int:
    found = checks.integer(axis, "axis")
    if found not in (0, 1, 2):
        checks.refuse("an axis of the grid", "0, 1 or 2", found)
    return found


def bid(axis: int) -> Tile:
    """This block's index in the grid.

    Args:
        axis: The constant 0, 1 or 2. An axis that the launch left out gives 0.

    Returns:
        An int32 scalar, from 0 to below `num_blocks(axis)`.

    Example:
        ```python
        @ct.kernel
        def number(out):
            ct.store(out, (ct.bid(0), ct.bid(1)), 10 * ct.bid(0) + ct.bid(1))

        out = np.zeros((2, 3), np.int32)
        ct.launch(None, (2, 3), number, (out,))
        assert out.tolist() == [[0, 1, 2], [10, 11, 12]]
        ```
    """
    return Tile(ops.bid(axis=_grid_axis(axis)))


def num_blocks(axis: int) -> Tile:
    """The extent of the grid that was launched.

    Args:
        axis: The constant 0, 1 or 2. An axis that the launch left out gives 1.

    Returns:
        An int32 scalar.

    Example:
        ```python
        @ct.kernel
        def take_turns(out):
            for i in range(ct.bid(0), out.shape[0], ct.num_blocks(0)):
                ct.store(out, i, ct.bid(0))

        out = np.zeros(5, np.int32)
        ct.launch(None, (2,), take_turns, (out,))
        assert out.tolist() == [0, 1, 0, 1, 0]
        ```
    """
    return Tile(ops.num_blocks(axis=_grid_axis(axis)))


def assume_divisible_by(x: Operand, divisor: int) -> Result:
    """Promise that an integer is a multiple of `divisor`, so that accesses made with it can widen.

    A GPU does not check the promise, and may fault or give wrong values if it is broken. The
    simulator and the interpreter report that, and a constant is checked at once.

    Args:
        x: An integer scalar.
        divisor: A positive constant.

    Returns:
        `x`. Only this result carries the promise.

    Example in a kernel:
        ```python
        # Given starts = np.array([4], np.int32)
        # Given a = np.arange(8, dtype=np.int32)
        start = ct.assume_divisible_by(ct.load(starts, 0, ()), 4)
        print(ct.gather(a, start + ct.arange(4, dtype=ct.int32)))  # [4, 5, 6, 7]
        ```
    """
    value, factor = checks.scalar(x, "x"), checks.integer(divisor, "divisor")
    if not dtype_of(value).is_integer:
        checks.refuse("x", "an integer", value)
    if factor <= 0:
        checks.refuse("divisor", "positive", factor)
    known = number_of(value)
    if known is None:
        return Tile(ops.assume(checks.tile(value).ir, divisor=factor))
    if known % factor:
        raise TileTypeError(f"{known} is assumed to be divisible by {factor}, and is not")
    return value


def grid_dependency_control_wait() -> None:
    """Wait until the kernel ahead in the stream has ended, and its writes are visible.

    A kernel that is launched with `programmatic_dependent_launch=True` must call this before it
    touches what that kernel reads or writes. In any other launch, and before sm_90, it does
    nothing.

    Example:
        ```python
        @ct.kernel
        def increment(x):
            ct.grid_dependency_control_wait()
            ct.store(x, 0, ct.load(x, 0, 4) + 1)

        x = np.zeros(4, np.int32)
        for _ in range(2):
            ct.launch(None, (1,), increment, (x,), programmatic_dependent_launch=True)
        assert (x == 2).all()
        ```
    """
    ops.grid_dependency.emit(action="wait")


def grid_dependency_control_launch_dependents() -> None:
    """Let the next kernel in the stream start, once every block has called this or has ended.

    That kernel must be launched with `programmatic_dependent_launch=True`. This makes no write
    visible to it: its own `grid_dependency_control_wait` does. Before sm_90 it does nothing.

    Example in a kernel:
        ```python
        # Given a = np.zeros(4, np.int32)
        ct.grid_dependency_control_launch_dependents()
        ct.store(a, 0, ct.ones(4, ct.int32))
        ```
    """
    ops.grid_dependency.emit(action="launch_dependents")
