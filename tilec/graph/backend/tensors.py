"""Makes a segment's tensors fit for its kernels to read and write. Nearly all are so already."""

import operator
from collections.abc import Mapping, Sequence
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
        # Storages may overlap too, as those of two slices of one NumPy array do.
        storages = [x.untyped_storage() for x in tensors]
        suspects = _meeting({i: (x.data_ptr(), x.nbytes()) for i, x in enumerate(storages)})
        if suspects.isdisjoint(self.written):
            return []
        found = _meeting({i: (tensors[i].data_ptr(), _bytes_spanned(tensors[i])) for i in suspects})
        return [i for i in self.written if i in found]


def _meeting(ranges: Mapping[int, tuple[int, int]]) -> set[int]:
    """The keys of the ranges that meet another. Each is a start and a length."""
    found, reach, furthest = set[int](), 0, 0
    for i, (start, length) in sorted(ranges.items(), key=operator.itemgetter(1)):
        if length and start < reach:
            found |= {i, furthest}
        if start + length > reach:
            reach, furthest = start + length, i
    return found


def _bytes_spanned(x: Any) -> int:
    return span(x.shape, x.stride()) * x.itemsize if x.numel() else 0
