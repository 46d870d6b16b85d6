"""Loops that walk through arrays with no product in them, so that their loads may run ahead."""

import contextlib

from tests.random_kernels import arithmetic, effects
from tests.random_kernels.control import loop, maybe_leave
from tests.random_kernels.writer import FLOATS, INTEGERS, NUMBERS, SMALL, Counter, Tile, group

TRIPS = [0, 1, 2, 3, 5, 8, 9, 12]
REACH = 2**20  # Of the sum.


class _Stream:
    def __init__(self, w):
        self.w, self.shape = w, w.shape(w.choose(1, 2, 2))
        self.total = Tile(w.name("v"), "float32", self.shape, REACH)
        self.walker = Counter(w.name("walker"), 5)
        w.line(f"{self.total} = ct.zeros({self.shape}, ct.float32)")
        w.line(f"{self.walker.text} = ct.int32(0)")

    def _place(self, step):
        """An index that follows from the step: at once, through memory, or by a carried value."""
        w, kind = self.w, self.w.rng.randrange(8)
        if kind < 2:
            table = w.array("int32", w.numbers.integers(0, 4, step.count))
            unchecked = ", check_bounds=False" * w.chance(0.3)
            place = Counter(f"ct.load({table}, ({step.text},), (){unchecked})", 4)
            return self._place(place) if w.chance(0.2) else place
        if kind == 2:
            return Counter(f"(ct.assume_divisible_by({step.text} * 2, 2) // 2)", step.count)
        return self.walker if kind == 3 else step

    def _add(self, x):
        w = self.w
        x = w.tamed(w.cast(x, "float32"), 50)
        if w.chance(0.3):
            x = w.let(f"{x} - ct.max({x}, axis=-1, keepdims=True)", "float32", x.shape, 100)
        w.line(f"{self.total} = {self.total} + {x}")

    def _window(self, shape, place):
        """An index, and the extents that it reaches."""
        axis = self.w.rng.randrange(len(shape))
        index = [place if a == axis else Counter("0", 1) for a in range(len(shape))]
        return group(i.text for i in index), [
            n * i.count for n, i in zip(shape, index, strict=True)
        ]

    def load(self, step):
        w, dtype = self.w, self.w.choose(*NUMBERS)
        shape = tuple(1 if w.chance(0.25) else n for n in self.shape)
        index, whole = self._window(shape, self._place(step))
        array, options = w.readable(dtype, whole, SMALL)
        padding = w.choose("ZERO", "NEG_INF", "POS_INF") if dtype in FLOATS else "ZERO"
        options += f", padding_mode=ct.PaddingMode.{padding}{w.access_hints()}"
        bound = SMALL if padding == "ZERO" else float("inf")
        self._add(w.let(f"ct.load({array}, {index}, {shape}{options})", dtype, shape, bound))

    def gather(self, step):
        w, dtype, shape = self.w, self.w.choose(*NUMBERS), self.shape
        lines, place = [w.positions(shape, axis) for axis in range(len(shape))], self._place(step)
        lines[0], whole = f"{place.text} * {shape[0]} + {lines[0]}", list(shape)
        whole[0] *= place.count
        if w.chance(0.4):
            table = w.array("int32", w.numbers.integers(-1, whole[0] + 1, whole[0]))
            lines[0] = f"ct.gather({table}, {lines[0]})"
        options = f", mask={arithmetic.mask(w, shape)}" if w.chance(0.2) else ""
        options += f", padding_value={w.choose(0, 2)}"
        text = f"ct.gather({w.source(dtype, w.extents(whole))}, {group(lines)}{options})"
        self._add(w.let(text, dtype, shape, SMALL))

    def update(self, step):
        """Each block rewrites tiles of its own, which a later iteration may or may not read."""
        w, dtype, shape = self.w, self.w.choose(*INTEGERS), self.shape
        count, rest = step.count + 1, range(1, len(shape))
        array = w.array(dtype, w.values(dtype, [w.blocks * count * shape[0], *shape[1:]]))
        source, target = (w.choose(*[step.text] * 4, f"{step.text} + 1", "1") for _ in range(2))

        def at(place, tiled):
            first = f"(b * {count} + {place})"
            lines = [f"{first} * {shape[0]} + {w.positions(shape, 0)}"]
            lines += [w.positions(shape, axis) for axis in rest]
            return group([first, *["0" for _ in rest]] if tiled else lines)

        tiled = w.chance(0.7)
        read = f"ct.load({array}, {{}}, {shape})" if tiled else f"ct.gather({array}, {{}})"
        x = w.let(read.format(at(source, tiled)), dtype, shape, float("inf"))
        w.line(f"ct.{'store' if tiled else 'scatter'}({array}, {at(target, tiled)}, {x} + 1)")
        self._add(x)

    def walk(self, step):
        self.w.line(f"{self.walker.text} = ({self.walker.text} + {self._place(step).text} + 1) % 5")

    def snapshot(self, step):
        self.w.store(self.total)

    def effect(self, step):
        self.w.choose(*effects.EFFECTS)(self.w)

    def statement(self, step):
        w = self.w
        with contextlib.ExitStack() as stack:
            while w.chance(0.2):
                stack.enter_context(w.indented(f"if {w.condition()}:"))
            choices = [self.load] * 5 + [self.gather, self.update] * 2 + [self.walk, self.snapshot]
            w.choose(*choices, *[self.effect] * w.chance(0.3))(step)


def stream(w):
    state = _Stream(w)
    for _ in range(w.choose(1, 1, 2)):
        with contextlib.ExitStack() as stack:
            if w.chance(0.2):
                stack.enter_context(loop(w, w.choose(1, 2, 3)))
            step = stack.enter_context(loop(w, w.choose(*TRIPS)))
            for _ in range(w.choose(1, 2, 3)):
                maybe_leave(w, 0.1)
                state.statement(step)
    w.store(state.total)
