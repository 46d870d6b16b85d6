"""The sizes of a convolution. On each axis, output o and tap f meet the input

    i = o * stride + f * dilation - before

which reads as zero outside the image. A `Problem` that exists is consistent.
"""

import math
from dataclasses import dataclass

from tilec.runtime import TileArgumentError

LONGEST_REACH = 2**28  # Of a stride, a padding or a dilated filter, so that coordinates fit int32.


@dataclass(frozen=True)
class Axis:
    size: int  # Of the input.
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def __post_init__(self) -> None:
        least = {"size": 0, "taps": 1, "stride": 1, "dilation": 1, "before": 0, "after": 0}
        labels = {"size": "an image's size", "taps": "a filter's size"}
        for name, value in vars(self).items():
            if value < least[name]:
                label = labels.get(name, name if least[name] else "padding")
                raise TileArgumentError(f"{label} must be at least {least[name]}, not {value}")
        if (reach := max(self.span, self.stride, self.before, self.after)) > LONGEST_REACH:
            raise TileArgumentError(
                f"a stride, a padding or a dilated filter is at most {LONGEST_REACH}, not {reach}"
            )
        if self.outputs < 1:
            raise TileArgumentError(
                f"a filter of {self.taps} with dilation {self.dilation} spans {self.span}, but the "
                f"input has only {self.size} with padding {self.before} and {self.after}"
            )

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.size + self.before + self.after - self.span) // self.stride + 1

    def inputs_of(self, outputs: range) -> range:
        """The inputs that these outputs read, padding included."""
        first = outputs.start * self.stride - self.before
        return range(first, first + (len(outputs) - 1) * self.stride + self.span)

    def outputs_of(self, inputs: range) -> range:
        """The outputs that read any of these inputs, if the output went on for ever both ways."""
        first = (inputs.start + self.before - self.span) // self.stride + 1
        return range(first, (inputs.stop - 1 + self.before) // self.stride + 1)


@dataclass(frozen=True)
class Problem:
    batch: int
    groups: int
    channels: int  # Of the input, in each group.
    filters: int  # Channels of the output, in each group.
    axes: tuple[Axis, ...]

    @property
    def image(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(axis.taps for axis in self.axes)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(axis.outputs for axis in self.axes)

    @property
    def flops(self) -> int:
        """Of one direction."""
        sizes = self.batch, self.groups, self.channels, self.filters, *self.taps, *self.outputs
        return 2 * math.prod(sizes)

    # Kernels see every layout as these views, whose strides may be anything.

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.batch, *self.image, self.groups, self.channels

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.groups, self.filters, *self.taps, self.channels

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch, *self.outputs, self.groups, self.filters
