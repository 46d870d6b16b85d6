"""Loops of several products that feed each other in any way, with memory traffic in between.

Pipelines, warp specialisation and late waits follow from such data flow. Every matrix is square,
so that any of them may stand in any place of a product.
"""

from tests.random_kernels import effects
from tests.random_kernels.products import (
    ACCUMULATOR,
    FIRST,
    depth_steps,
    epilogue,
    operand,
    output_tiles,
    visible,
)
from tests.random_kernels.writer import SMALL, Counter, Tile

INPUTS = ["float16"] * 6 + ["bfloat16", "bfloat16", "tfloat32", "int8", "float8_e4m3fn", "float32"]
REACH = 2**21  # Of a sum: no kernel here adds more than 2**11 products to one.


class _Chain:
    def __init__(self, w, row):
        self.w, self.row, self.dtype = w, row, w.choose(*INPUTS)
        self.total = ACCUMULATOR.get(self.dtype, "float32")
        self.size = w.near(w.choose(16, 32, 64, 64, 64, 64, 128 if "16" in self.dtype else 32))
        self.shape = (self.size, self.size)
        self.sums = [
            self._variable(self._zeros(), self.total, REACH) for _ in range(w.choose(1, 2))
        ]
        self.kept = [
            self._variable(self._fresh(FIRST), self.dtype, SMALL) for _ in range(w.choose(0, 1, 2))
        ]
        self.walker = w.name("walker")
        w.line(f"{self.walker} = ct.int32(0)")
        self.step, self.at_hand = FIRST, []

    def _zeros(self):
        return f"ct.zeros({self.shape}, ct.{self.total})"

    def _variable(self, value, dtype, bound):
        """Reassigned as the kernel runs, so it is kept from the writer's own choices."""
        variable = Tile(self.w.name("v"), dtype, self.shape, bound)
        self.w.line(f"{variable} = {value}")
        return variable

    def _fresh(self, step):
        return operand(
            self.w, self.dtype, self.shape, self.w.choose((self.row, step), (step, FIRST))
        )

    def _narrowed(self, text):
        w = self.w
        return w.cast(w.tamed(w.let(text, self.total, self.shape, REACH), SMALL), self.dtype)

    def factor(self):
        w, kind = self.w, self.w.rng.randrange(12)
        if kind < 4 and (known := self.at_hand + self.kept):
            x = w.choose(*known)
            return w.choose(x, x, x, f"ct.transpose({x})")
        if kind == 4:
            x = self._narrowed(str(w.choose(*self.sums)))
        elif kind == 5:
            x = self._narrowed(f"ct.mma({self.factor()}, {self.factor()}, {self._zeros()})")
        elif kind == 6:
            x = self._fresh(Counter(self.walker, 3))
        elif kind == 7 and self.dtype != "tfloat32":
            x = self._through_memory()
        else:
            x = self._fresh(self.step)
        self.at_hand.append(x)
        return x

    def _through_memory(self):
        w = self.w
        array = w.array(self.dtype, w.values(self.dtype, (self.size * w.blocks, self.size)))
        store, stores_first = f"ct.store({array}, (b, 0), {self.factor()})", w.chance(0.5)
        if stores_first:
            w.line(store)
        x = w.let(f"ct.load({array}, (b, 0), {self.shape})", self.dtype, self.shape, SMALL)
        if not stores_first:
            w.line(store)
        return x

    # Statements

    def accumulate(self):
        w, a, b = self.w, self.factor(), self.factor()
        start = target = w.choose(*self.sums)
        if w.chance(0.15):
            start = w.choose(f"-{target}", w.choose(*self.sums), self._zeros())
        text = f"ct.mma({a}, {b}, {start})"
        if w.chance(0.15):
            text = f"ct.where({visible(w, self.shape, self.row, self.step)}, {text}, {target})"
        w.line(f"{target} = {text}")

    def keep(self):
        """As in a pipeline that is written by hand."""
        if self.kept:
            value = self.factor()
            self.w.line(f"{self.w.choose(*self.kept)} = {value}")

    def swap(self):
        pair = self.w.choose(self.sums, self.kept)
        if len(pair) == 2:
            self.w.line(f"{pair[0]}, {pair[1]} = {pair[1]}, {pair[0]}")

    def walk(self):
        """The next tile's index follows from the last one, from memory or from a product."""
        w = self.w
        table = w.array("int32", w.numbers.integers(0, 3, 3))
        from_sum = f"ct.sum(ct.astype({w.choose(*self.sums)}, ct.int32) % 2)"
        following = w.choose("{} + 1", "{} + 2", f"ct.load({table}, ({{}},), ())", from_sum)
        w.line(f"{self.walker} = ({following.format(self.walker)}) % 3")

    def snapshot(self):
        self.w.store(self.w.choose(*self.sums, *self.at_hand))

    def branch(self):
        w = self.w
        for header in [f"if {w.condition()}:", "else:"][: w.choose(1, 2)]:
            outside = list(self.at_hand)
            with w.indented(header):
                w.choose(self.accumulate, self.accumulate, self.keep, self.walk)()
            self.at_hand = outside

    def effect(self):
        self.w.choose(*effects.EFFECTS)(self.w)

    def body(self):
        others = [self.keep, self.keep, self.swap, self.walk, self.snapshot, self.branch]
        others += [self.accumulate] * 3 + [self.effect] * self.w.chance(0.3)
        statements = [self.accumulate, *self.w.rng.choices(others, k=self.w.choose(0, 1, 1, 2, 3))]
        self.w.rng.shuffle(statements)
        for statement in statements:
            statement()


def chain(w):
    with output_tiles(w) as (row, column):
        state = _Chain(w, row)
        for _ in range(w.choose(1, 1, 2)):
            with depth_steps(w) as state.step:
                state.body()
            state.at_hand = []
        for x in state.sums:
            epilogue(w, x, (row, column))
