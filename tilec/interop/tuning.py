"""A wrapped kernel under `autotune`: each call becomes a call of a plain kernel.

A call and its gradient must use one configuration, as a kernel's random numbers may follow its
tiles. So a choice, once made for some shapes, stays on whatever device they next run.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from tilec.interop import trees
from tilec.interop.options import WrapperOptions
from tilec.interop.outputs import InputOutput
from tilec.runtime import TileArgumentError, launching
from tilec.runtime.launching import Request
from tilec.runtime.libraries import ArrayLibrary
from tilec.tune.tuned import remember

Call = tuple[WrapperOptions, Sequence[Any]]


class Configurations:
    """For an untuned kernel, each method gives the call as it is."""

    def __init__(
        self, options: WrapperOptions, is_array: Callable[[Any], bool], library: type[ArrayLibrary]
    ) -> None:
        self.options, self.is_array, self.library = options, is_array, library
        self.numbers: dict[Hashable, int] = {}  # By exact key.

    def first(self, args: Sequence[Any]) -> Call:
        """Any will do for the shapes of the results."""
        return self._call(0, args) if self.options.tuned else (self.options, args)

    def latest(self, args: Sequence[Any]) -> Call:
        """What `chosen` gave for such arguments, with no search."""
        if not (tuned := self.options.tuned):
            return self.options, args
        return self._call(self.numbers.get(tuned.exact_key(self._untuned(args)), 0), args)

    def chosen(self, args: Sequence[Any]) -> Call:
        if not (tuned := self.options.tuned):
            return self.options, args
        untuned = self._untuned(args)
        if (number := self.numbers.get(key := tuned.exact_key(untuned))) is None:
            self._check_results(args, len(tuned.configs))
            library = self.library(trees.leaves_of(args, self.is_array))
            describe, run = self._requests(args, library)
            number = tuned.choose(untuned, describe, run if library.has_values() else None)
            if library.has_values():
                remember(self.numbers, key, number)
        return self._call(number, args)

    def _call(self, number: int, args: Sequence[Any]) -> Call:
        options, tuned, given = self.options, self.options.tuned, iter(args)
        assert tuned is not None
        names = [p.name for p in options.kernel.parameters if p.name not in options.outputs]
        config = tuned.configs[number]
        whole = tuple(config[x] if x in tuned.tuned_names else next(given) for x in names)
        return replace(options, kernel=tuned.kernels[number], tuned=None), whole

    def _untuned(self, args: Sequence[Any]) -> list[Any]:
        """As a launch would have them, with a shape and a dtype for each output."""
        assert self.options.tuned is not None
        options, whole = self._call(0, args)
        pairs = zip(options.kernel.parameters, options.marked(whole, self.is_array), strict=True)
        kept = (x for p, x in pairs if p.name not in self.options.tuned.tuned_names)
        return [x.array if isinstance(x, InputOutput) else x for x in kept]

    def _check_results(self, args: Sequence[Any], count: int) -> None:
        calls = (self._call(number, args) for number in range(count))
        if len({tuple(x.shape for x in o.results(given, self.is_array)) for o, given in calls}) > 1:
            name = self.options.kernel.__name__
            raise TileArgumentError(f"the output_dims of {name} depend on its configuration")

    def _requests(self, args: Sequence[Any], library: ArrayLibrary) -> tuple[Any, Any]:
        buffers: list[Any] = []  # All configurations share them.

        @functools.cache
        def task(number: int) -> Any:
            options, whole = self._call(number, args)
            return options.task(whole, self.is_array)[0]

        def describe(number: int) -> Request:
            step = task(number).step
            return launching.describe(step.grid, step.kernel, step.args, library.gpu())

        def run(number: int) -> Request:
            if not buffers:
                found = library.in_memory(library.arrays)
                assert found is not None
                buffers.extend(task(number).arrays(*found))
            launch = task(number).step.on(buffers)
            return launching.prepare(None, launch.grid, launch.kernel, launch.args)

        return describe, run
