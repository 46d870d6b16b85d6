"""A convolution's options, and the check that they agree with its shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilec.ops import checks
from tilec.ops.convolution.layouts import Layout, find_layout
from tilec.ops.convolution.problem import Axis, Problem
from tilec.runtime import TileArgumentError

MAX_BYTES = 2**31


def integers(name: str, value: Any, depth: int = 1) -> Any:
    """An integer, or sequences of them nested so deep, in a form that can be hashed."""
    if depth and isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(integers(name, item, depth - 1) for item in value)
    return checks.integer(name, value)


def _padding(value: Any) -> Any:
    if not isinstance(value, str):
        return integers("padding", value, depth=2)
    if value not in ("same", "valid"):
        raise TileArgumentError(f"padding must be integers, 'same' or 'valid', not {value!r}")
    return value if value == "same" else 0


def _same(size: int, taps: int, stride: int, dilation: int) -> tuple[int, int]:
    after_last_start = (size - 1) % max(stride, 1)  # `Axis` refuses a stride below 1.
    total = max((taps - 1) * dilation - after_last_start, 0)
    return total // 2, total - total // 2


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `conv`, which all three directions share."""

    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    layout: str | None = None
    max_bytes: int = MAX_BYTES
    reference: bool = False
    tf32: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.layout, str | None):
            raise TileArgumentError(f"layout must be a name such as 'NHWGC', not {self.layout!r}")
        checked = {
            "stride": integers("stride", self.stride),
            "padding": _padding(self.padding),
            "dilation": integers("dilation", self.dilation),
            "groups": checks.integer("groups", self.groups, least=1),
            "max_bytes": min(checks.integer("max_bytes", self.max_bytes, least=1), MAX_BYTES),
            "reference": bool(self.reference),
            "tf32": bool(self.tf32),
        }
        for name, value in checked.items():  # torch 2.10 cannot trace `vars(self).update`.
            object.__setattr__(self, name, value)

    def problem(self, x: tuple[int, ...], w: tuple[int, ...]) -> tuple[Problem, Layout]:
        """The problem whose input and weights have these shapes."""
        layout = find_layout(self.layout, x)
        image, weights = layout.image, layout.weights
        given = f"the input is {x} as {image.letters}, and the weights are {w} as {weights.letters}"
        if (len(x), len(w)) != (len(image.letters), len(weights.letters)) or min(x + w) < 0:
            raise TileArgumentError(f"the shapes do not fit the layout: {given}")
        channels, filters, groups = image.extent(x, "C"), weights.extent(w, "K"), self.groups
        if "G" in image.letters:
            groups = image.extent(x, "G")
            if groups != weights.extent(w, "G") or self.groups not in (1, groups):
                raise TileArgumentError(f"the groups disagree: groups is {self.groups}, {given}")
        elif channels % groups or filters % groups:
            raise TileArgumentError(
                f"groups is {groups}, which must divide the {channels} input channels and the "
                f"{filters} output channels: {given}"
            )
        else:
            channels, filters = channels // groups, filters // groups
        if channels != weights.extent(w, "C"):
            raise TileArgumentError(
                f"with groups={groups} the input has {channels} channels in a group, but the "
                f"weights have {weights.extent(w, 'C')}: {given}"
            )
        axes = self._axes(image.spatial(x), weights.spatial(w))
        return Problem(image.extent(x, "N"), groups, channels, filters, axes), layout

    def _axes(self, sizes: tuple[int, ...], taps: tuple[int, ...]) -> tuple[Axis, ...]:
        def each(name: str) -> tuple[Any, ...]:
            value = getattr(self, name)
            if isinstance(value, tuple) and len(value) != len(sizes):
                hint = "write uneven padding as a (before, after) pair for each axis"
                raise TileArgumentError(
                    f"{name} is {value}, but needs one entry for each axis of an image of {sizes}",
                    hint=hint if name == "padding" else None,
                )
            return value if isinstance(value, tuple) else (value,) * len(sizes)

        pads = [pad if isinstance(pad, tuple) else (pad, pad) for pad in each("padding")]
        if self.padding == "same":
            pads = list(map(_same, sizes, taps, each("stride"), each("dilation")))
        if any(len(pad) != 2 for pad in pads):
            raise TileArgumentError(f"padding is {self.padding}, but an axis has only two ends")
        columns = zip(sizes, taps, each("stride"), each("dilation"), pads, strict=True)
        return tuple(Axis(size, f, s, d, *pad) for size, f, s, d, pad in columns)
