"""Times the likeliest tiles of a kernel, for `mode="max-autotune"`, and remembers the fastest."""

from collections.abc import Callable, Sequence
from operator import itemgetter

from tilec.graph.model.index import span
from tilec.graph.model.sizes import example
from tilec.graph.plan import FusedKernel
from tilec.graph.schedule.groups import Group
from tilec.graph.varying import evaluated
from tilec.ir import dtypes
from tilec.ops import tuner
from tilec.ops.plan import MOST_TUNED, GpuModel
from tilec.runtime import TileArgumentError, cache
from tilec.runtime.libraries import ArrayLibrary
from tilec.runtime.refs import Ref
from tilec.runtime.sequence import refs_in

Choose = Callable[[Sequence[object]], object]


def can_time_on_zeros(group: Group) -> bool:
    """Not if the data says how long its loops run, nor if zeros might fail an assertion."""
    by_data = {"ragged", "block", "is_wanted"}
    if any(by_data & {*x.attrs, *x.attrs.get("names", ())} for x in group.anchors):
        return False
    return not any(x.label in ("lookup", "check") for x in group.computes)


class Tuner:
    def __init__(self, library: ArrayLibrary) -> None:
        self._library = library  # For the zeros on which kernels are timed.
        self._found: dict[str, int] = {}

    def fastest(self, write: Callable[[Choose], FusedKernel], target: GpuModel) -> FusedKernel:
        """`write` makes the kernel with the tile that its argument picks from a list."""
        offered: list[object] = []

        def first(tiles: Sequence[object]) -> object:
            offered.extend(tiles[:MOST_TUNED])
            return tiles[0]

        usual = write(first)
        if len(offered) < 2:
            return usual
        key = cache.digest(usual.name, offered, target)
        if key not in self._found:
            if (stored := cache.read("choice", key)) is None:
                times = [self._time(write(itemgetter(i))) for i in range(len(offered))]
                cache.write("choice", key, stored := bytes([times.index(min(times))]))
            self._found[key] = stored[0]
        return write(itemgetter(self._found[key])) if self._found[key] else usual

    def _time(self, kernel: FusedKernel) -> float:
        launch, ends = evaluated(kernel._launch, example), dict[int, int]()
        for ref in refs_in(launch.args):
            end = (ref.offset + span(ref.shape, ref.strides)) * ref.dtype.itemsize
            ends[ref.buffer] = max(ends.get(ref.buffer, 0), end)
        buffers = [None] * (max(ends) + 1)
        for number, end in ends.items():
            buffers[number] = self._library.zeros(Ref.dense(number, dtypes.uint8, [end]))
        try:
            return tuner.microseconds(launch.on(buffers))
        except TileArgumentError:  # This tile cannot run here, though others may.
            return float("inf")
