"""Statements with an effect that is not on memory, which the compiler must keep in its place."""

from tests.random_kernels.writer import INTEGERS


def printed(w):
    """Only one block prints, as blocks have no order."""
    shape = w.factors(w.choose(1, 2, 8, 64), w.choose(1, 2, 3))
    x = w.tile(w.choose(*INTEGERS), w.choose(shape, shape, ()))
    w.printers.append(w.rng.randrange(w.blocks))
    with w.indented(f"if b == {w.printers[0]}:"):
        w.line(f"ct.print({w.name('line')!r}, {x}, {w.counter().text})")


def asserted(w):
    x = w.tamed(w.pick(INTEGERS), 50)
    w.line(f"ct.assert_({x} <= ct.astype({w.scalar(50)}, ct.{x.dtype}))")


def grid_dependency(w):
    w.line(f"ct.grid_dependency_control_{w.choose('wait', 'launch_dependents')}()")


EFFECTS = [printed, asserted, grid_dependency]
