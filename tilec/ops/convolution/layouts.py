"""Turns arrays of each named layout into the views that kernels take, and shapes back again.

A form spells an array's axes, with S for all the spatial ones. Where it has no G, the groups are
the outer part of a channel axis: of C in an image, and of K in the weights.
"""

import math
from dataclasses import dataclass

from tilec.runtime import TileArgumentError
from tilec.runtime.refs import Ref

_WEIGHTS_FOR = {"NCS": "KCS", "NSC": "KSC", "NSGC": "GKSC", "GNSC": "GKSC", "NGCS": "GKSC"}
_SPATIAL = {1: "W", 2: "HW", 3: "DHW"}


@dataclass(frozen=True)
class Form:
    """One array's axes, a letter each, and the order in which kernels take them."""

    letters: str
    canonical: str
    shared: str  # The axis that also holds the groups, if there is no G.

    def extent(self, shape: tuple[int, ...], letter: str) -> int:
        return shape[self.letters.index(letter)]

    def spatial(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(n for letter, n in zip(self.letters, shape, strict=True) if letter in "DHW")

    def view(self, ref: Ref, groups: int) -> Ref:
        letters = self.letters
        if "G" not in letters:
            at = letters.index(self.shared)
            letters = letters.replace(self.shared, "G" + self.shared)
            halves = groups, ref.shape[at] // groups
            ref = ref.reshape(*ref.shape[:at], *halves, *ref.shape[at + 1 :])
        return ref.permute(*map(letters.index, self.canonical))

    def shape(self, canonical_shape: tuple[int, ...]) -> tuple[int, ...]:
        extents = dict(zip(self.canonical, canonical_shape, strict=True))
        if "G" not in self.letters:
            extents[self.shared] *= extents["G"]
        return tuple(extents[letter] for letter in self.letters)


@dataclass(frozen=True)
class Layout:
    image: Form  # Of the input and of the output.
    weights: Form

    def memory_order(self, like: Ref) -> tuple[int, ...] | None:
        """With PyTorch's shapes, a result has its channels last in memory if `like` does."""
        if self.image.letters.startswith("NC") and like.size and math.prod(like.shape[2:]) > 1:
            return (0, *range(2, like.ndim), 1) if like.order[-1] == 1 else None
        return None


def _layout(image: str, spatial: str) -> Layout:
    return Layout(
        Form(image.replace("S", spatial), f"N{spatial}GC", "C"),
        Form(_WEIGHTS_FOR[image].replace("S", spatial), f"GK{spatial}C", "K"),
    )


LAYOUTS = {
    image.replace("S", spatial): _layout(image, spatial)
    for spatial in _SPATIAL.values()
    for image in _WEIGHTS_FOR
}


def find_layout(name: str | None, shape: tuple[int, ...]) -> Layout:
    """`shape` is the input's. With no name, its rank picks among PyTorch's layouts."""
    if name is None:
        if len(shape) - 2 not in _SPATIAL:
            raise TileArgumentError(
                f"a convolution's input has a batch, channels and 1 to 3 more axes, not {shape}"
            )
        name = f"NC{_SPATIAL[len(shape) - 2]}"
    if name not in LAYOUTS:
        hint = f"choose from {', '.join(LAYOUTS)}"
        raise TileArgumentError(f"there is no layout named {name!r}", hint=hint)
    return LAYOUTS[name]
