"""Makes a segment's tensors fit for its kernels to read and write. Nearly all are so already."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilec.graph.model.index import span


@dataclass(frozen=True)
class Tensors:
    places: Sequence[int]  # Among the inputs. The next two count among the tensors.
    elsewhere: Sequence[int]  # On another device.
    written: Sequence[int]
    device: Any

    def readable(self, values: Sequence[Any]) -> tuple[Sequence[Any], list[Any]]:
        """The inputs, with copies of those that need one; and the tensors among them."""
        tensors = [values[i] for i in self.places]
        # Weights that are mapped from a file may start at any byte.
        odd = [i for i, x in enumerate(tensors) if x.data_ptr() % x.itemsize or x.is_neg()]
        if not (copied := {*odd, *self.elsewhere, *self._overwritten(tensors)}):
            return values, tensors
        given = list(values)
        for i in copied:
            given[self.places[i]] = tensors[i] = tensors[i].detach().to(self.device, copy=True)
        return given, tensors

    def write_back(self, values: Sequence[Any], given: Sequence[Any]) -> None:
        for i in () if given is values else self.written:
            if given[place := self.places[i]] is not values[place]:
                values[place].detach().copy_(given[place])

    def _overwritten(self, tensors: Sequence[Any]) -> list[int]:
        """Written tensors that may meet another. torch does not guard that a call has none."""
        if not self.written:
            return []
        # A storage that can be resized owns its memory. Others, such as NumPy's, may overlap.
        storages = [x.untyped_storage() for x in tensors]
        if len({x.data_ptr() for x in storages if x.resizable()}) == len(storages):
            return []
        found, reach, furthest = set(), 0, 0
        for start, end, i in sorted((*_extent(x), i) for i, x in enumerate(tensors) if x.numel()):
            if start < reach:
                found |= {i, furthest}
            if end > reach:
                reach, furthest = end, i
        return [i for i in self.written if i in found]


def _extent(x: Any) -> tuple[int, int]:
    return x.data_ptr(), x.data_ptr() + span(x.shape, x.stride()) * x.itemsize
