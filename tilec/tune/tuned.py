"""`autotune`: a kernel that picks one of its configurations for each launch.

exact key of the arguments  ->  a configuration, in a dict     every warm launch
their bucket, and the GPU   ->  a ranking, in a dict           each new shape
those, and the kernel's IR  ->  a ranking, on disk             each new process
otherwise a search
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilec.frontend.kernel import UNSPECIFIED, trailing_defaults
from tilec.frontend.kernel import kernel as SourceKernel
from tilec.frontend.stack import stack_room
from tilec.ir.core import Derived, Kernel, Param
from tilec.ir.text import to_text
from tilec.runtime import cache, devices, launching
from tilec.runtime.arguments import Tunable, check_tuple, with_defaults
from tilec.runtime.launching import Request
from tilec.tune import keys, ranking
from tilec.tune.keys import Part
from tilec.tune.ranking import Ranking, RequestFor
from tilec.tune.results import PrunedResult
from tilec.tune.search import FORMAT, machine_of

Config = dict[str, Any]
Key = str | Iterable[str] | Callable[..., Any] | None
MAX_EXACT_KEYS = 2**14  # Past this, all are forgotten and found again in the rankings.


def autotune(
    configs: Iterable[Mapping[str, Any]], key: Key = None, *, timed: int | None = 8
) -> Callable[[SourceKernel], TunedKernel]:
    """Goes over `@kernel`, and makes each launch use the fastest of several configurations.

    The first launch searches, and restores the arrays that the search wrote. With no GPU, estimates
    decide. The result is stored, so a later process compiles only the winner.

    There is one search for each GPU, combination of dtypes and constants, and bucket of the `key`,
    in which every size counts as the next power of two.

    Args:
        configs: Dicts of hints, and of values for parameters, which a launch then leaves out. All
            must compute the same result: nothing compares them. One that fails is skipped.
        key: The names of the arrays and integers whose sizes matter, or a function of the launch's
            arguments that gives sizes. By default it is every array.
        timed: How many configurations are timed: those with the lowest estimates. None times all.

    Returns:
        A decorator that makes a `TunedKernel`.

    Example:
        ```python
        @ct.autotune([{"TILE": 256}, {"TILE": 1024, "occupancy": 2}], key="x")
        @ct.kernel
        def double(x, TILE: ct.Constant[int]):
            ct.store(x, ct.bid(0), ct.load(x, ct.bid(0), TILE) * 2)

        x = np.ones(1000, np.float32)
        ct.launch(None, lambda config: (ct.cdiv(len(x), config["TILE"]),), double, (x,))
        assert (x == 2).all()
        ```
    """
    if isinstance(configs, Mapping | SourceKernel) or not isinstance(configs, Iterable):
        raise TypeError("autotune takes a list of configurations, such as [{'TILE': 128}, ...]")
    if timed is not None and (type(timed) is not int or timed < 1):
        raise ValueError(f"timed must be None or a number from 1, not {timed!r}")
    return functools.partial(TunedKernel, configs=list(configs), key=key, timed=timed)


class _Choice(NamedTuple):
    config: Config
    kernel: SourceKernel
    rest: tuple[Any, ...]  # The defaults that the launch leaves out, and the tuned values.


class TunedKernel(Tunable):
    """What `autotune` makes.

    `launch`, `bind`, `benchmark`, `compile` with a `grid`, `torch_kernel` and `jax_kernel` take it.
    Anything else takes its plain `kernel`.

    Attributes:
        kernel: The kernel that was decorated.
        configs: The configurations, each with a value for every tuned parameter.

    Example:
        ```python
        @ct.autotune([{"TILE": 2}, {"TILE": 4}])
        @ct.kernel
        def clear(x, TILE: ct.Constant[int]):
            ct.store(x, 0, ct.zeros(TILE, x.dtype))

        x = np.ones(4, np.int32)
        ct.launch(None, (1,), clear.kernel, (x, 3))  # No search, and any TILE.
        assert x.tolist() == [0, 0, 0, 1]
        ```
    """

    __name__: str

    def __init__(
        self, kernel: SourceKernel, configs: Sequence[Any], key: Key, timed: int | None
    ) -> None:
        if not isinstance(kernel, SourceKernel):
            raise TypeError(f"autotune goes over @tilec.kernel, but it was given {kernel!r}")
        functools.update_wrapper(self, kernel._pyfunc, updated=())
        self.kernel, self.configs = kernel, _read_configs(kernel, configs)
        self.tuned_names = [p.name for p in kernel.parameters if p.name in self.configs[0]]
        self.kernels = [
            kernel.replace_hints(**{k: v for k, v in config.items() if k not in self.tuned_names})
            for config in self.configs
        ]
        given = [p for p in kernel.parameters if p.name not in self.tuned_names]
        self._names, self._defaults = [p.name for p in given], trailing_defaults(given)
        places = [[*self._names, *self.tuned_names].index(p.name) for p in kernel.parameters]
        self._in_order = None if places == sorted(places) else operator.itemgetter(*places)
        self._key = key if callable(key) else None
        keyed, others = self._keyed_names(key), Part.SHAPES if key is None else Part.TYPE
        self._parts = [
            Part.VALUE if p.annotation.constant else Part.SIZES if p.name in keyed else others
            for p in given
        ]
        self._timed = timed or len(self.configs)
        self._readers: dict[tuple[type, ...], Any] = {}
        self._choices: dict[Hashable, _Choice] = {}
        self._rankings: dict[Hashable, Ranking] = {}
        self._working = 0  # A configuration that the front end accepted last time.
        self.derived = Derived(repeat=self._launch)  # `launch` tries this before all else.

    def _keyed_names(self, key: Key) -> list[str]:
        launched = f"{self.__name__} is launched with {', '.join(self._names)}"
        if inspect.isfunction(key):
            try:
                inspect.signature(key).bind(*self._names)
            except TypeError:
                raise TypeError(f"key takes {inspect.signature(key)}, but {launched}") from None
        if key is None or callable(key):
            return []
        names = list(key) if isinstance(key, Iterable) and not isinstance(key, str) else [key]
        for name in names:
            if name not in self._names:
                raise ValueError(f"key has {name!r}, but {launched}")
        return names

    def tune(self, stream: Any, grid: Any, args: Sequence[Any], /) -> PrunedResult[Config]:
        """Search as a launch would, or recall the search, but leave every array as it was.

        Call it before capturing a CUDA graph, inside which nothing can be timed.

        Args:
            stream: As for `launch`.
            grid: A tuple, or a function of the configuration that gives one.
            args: Those of a launch, without the tuned parameters.

        Returns:
            A `TuningResult`, whose `pruned` also has the estimates of what was not worth timing.

        Example:
            ```python
            @ct.autotune([{"TILE": 0}, {"TILE": 4}])
            @ct.kernel
            def clear(x, TILE: ct.Constant[int]):
                ct.store(x, 0, ct.zeros(TILE, x.dtype))

            result = clear.tune(None, (1,), (np.ones(4, np.int32),))
            assert result.best.config == {"TILE": 4} and len(result.failures) == 1
            ```
        """
        args = self._completed(args)
        prepare = self._requests(functools.partial(launching.prepare, stream), grid, args)
        found, configs = self._ranking(args, prepare, prepare), self.configs
        ranked, pruned = (
            [replace(x, config=configs[x.config]) for x in part]  # type: ignore[arg-type]
            for part in (found.successes, found.pruned)
        )
        failures = [(configs[number], *reason) for number, *reason in found.failures]
        return PrunedResult(best=ranked[0], successes=ranked, failures=failures, pruned=pruned)  # type: ignore[arg-type]

    def _launch(self, stream: Any, grid: Any, args: Any, early: bool) -> bool:
        grid, kernel, args = self.configure(stream, grid, args)
        repeat = kernel.derived.repeat
        if not (repeat and repeat(stream, grid, args, early)):
            launching.launch(stream, grid, kernel, args, programmatic_dependent_launch=early)
        return True

    def configure(self, stream: Any, grid: Any, args: Any) -> tuple[Any, SourceKernel, Any]:
        if type(args) is not tuple:
            check_tuple(args)
        key = self.exact_key(args), devices.entered.get()
        if (choice := self._choices.get(key)) is None:
            whole = self._completed(args)
            prepare = self._requests(functools.partial(launching.prepare, stream), grid, whole)
            choice = self._choice(self.choose(whole, prepare, prepare), whole[len(args) :])
            remember(self._choices, key, choice)
        return self._applied(choice, grid, args)

    def configure_by_model(self, grid: Any, args: Any) -> tuple[Any, SourceKernel, Any]:
        args = self._completed(args)
        number = self.choose(args, self._requests(launching.describe, grid, args), None)
        return self._applied(self._choice(number), grid, args)

    def _completed(self, args: Any) -> tuple[Any, ...]:
        check_tuple(args)
        return with_defaults(self.__name__, self._names, self._defaults, args)

    def _choice(self, number: int, defaults: Sequence[Any] = ()) -> _Choice:
        config = self.configs[number]
        values = (config[name] for name in self.tuned_names)
        return _Choice(config, self.kernels[number], (*defaults, *values))

    def _applied(self, choice: _Choice, grid: Any, args: Any) -> tuple[Any, SourceKernel, Any]:
        config, kernel, rest = choice
        args = self._in_order((*args, *rest)) if self._in_order else (*args, *rest)
        return grid(config) if callable(grid) else grid, kernel, args

    def _requests(self, make: Callable[..., Request], grid: Any, args: Any) -> RequestFor:
        return functools.cache(lambda n: make(*self._applied(self._choice(n), grid, args)))

    def exact_key(self, args: Sequence[Any]) -> Hashable:
        types = (*map(type, args),)
        if (readers := self._readers.get(types)) is None:
            self._completed(args)
            readers = self._readers[types] = list(map(keys.exact_reader, args, self._parts))
        sizes = self._key and keys.bucket_of_sizes(self._key(*self._completed(args)))
        return types, sizes, *map(operator.call, readers, args)

    def choose(self, args: Sequence[Any], describe: RequestFor, run: RequestFor | None) -> int:
        """The number of the best configuration that takes `args`, one for each untuned parameter.

        Both functions give a configuration's launch. Only those from `run` need to have memory.
        """
        number, request = self._first_accepted([self._working], describe)
        if 0 in request.grid:  # Nothing runs, so nothing could be learnt.
            return number
        found = self._ranking(args, describe, run)
        # The winner may refuse another size of its bucket.
        order = [x.config for x in (*found.successes, *found.pruned)]
        self._working = number = self._first_accepted(order, describe)[0]
        return number

    def _first_accepted(self, first: Sequence[int], describe: RequestFor) -> tuple[int, Request]:
        failures = {}
        for number in dict.fromkeys([*first, *range(len(self.configs))]):
            try:
                return number, describe(number)
            except Exception as error:
                failures[number] = error
        raise ranking.all_failed([failures[number] for number in sorted(failures)])

    def _ranking(
        self, args: Sequence[Any], describe: RequestFor, run: RequestFor | None
    ) -> Ranking:
        _, request = self._first_accepted([self._working], describe)
        sizes = self._key and keys.bucket_of_sizes(self._key(*args))
        bucket = sizes, *map(keys.bucket, args, self._parts)
        is_gpu, machine = request.device.kind == "cuda", machine_of(request)
        can_time = is_gpu and run is not None
        # Timings serve a call that could not make them, but estimates never stand in for timings.
        usable = {"tuning": is_gpu, "estimate": not can_time}
        for kind in (name for name, is_usable in usable.items() if is_usable):
            known = bucket, machine, kind
            if found := self._rankings.get(known):
                return found
            key = self._stored_key(known, describe)
            if found := ranking.load(kind, key):
                return self._rankings.setdefault(known, found)
        found = ranking.rank(run or describe, len(self.configs), self._timed if can_time else 0)
        ranking.store(kind, key, found)
        return self._rankings.setdefault(known, found)

    @stack_room()
    def _stored_key(self, known: tuple[Any, ...], describe: RequestFor) -> str:
        """The IR stands for the source. It is without facts, which differ within a bucket."""
        ir = self._first_accepted([], describe)[1].variant.ir
        code = to_text(Kernel(ir.name, [Param(param.name) for param in ir.params], ir.body))
        hints = [{k: v for k, v in vars(x.hints).items() if v is not None} for x in self.kernels]
        values = [keys.spelt(self._choice(number).rest) for number in range(len(self.configs))]
        # An estimate, and the number of a schedule, hold for one build of the compiler alone.
        lasts = known[-1] == "tuning" and not any("schedule" in x for x in hints)
        build = None if lasts else cache.compiler_digest()
        return cache.digest(FORMAT, "ranking", code, values, hints, self._timed, known, build)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.kernel()

    def __getitem__(self, grid: Any) -> Any:
        return self.kernel()

    def __reduce__(self) -> str:
        """Like a function, it is its own copy, and is pickled by its name."""
        return self.kernel._pyfunc.__qualname__

    def __repr__(self) -> str:
        return f"<tilec.autotune {self.__name__}>"


def remember(known: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(known) >= MAX_EXACT_KEYS:
        known.clear()
    known[key] = value


def _read_configs(kernel: SourceKernel, configs: Sequence[Any]) -> list[Config]:
    """Copies, each of which has every tuned parameter."""
    if not configs:
        raise ValueError(f"autotune has no configuration for {kernel.__name__}")
    legal = [*(p.name for p in kernel.parameters), *vars(kernel.hints)]
    for config in configs:
        if not isinstance(config, Mapping):
            raise TypeError(f"a configuration is a dict such as {{'TILE': 128}}, not {config!r}")
        for name in config:
            if name not in legal:
                problem = f"a configuration has {name!r}, which is no parameter or hint"
                raise ValueError(f"{problem}; {kernel.__name__} has {', '.join(legal)}")
    tuned = {p.name: p.default for p in kernel.parameters if any(p.name in x for x in configs)}
    found = [tuned | dict(config) for config in configs]
    for given, config in zip(configs, found, strict=True):
        if missing := [name for name, value in config.items() if value is UNSPECIFIED]:
            raise ValueError(f"the configuration {given} lacks {missing[0]}, which has no default")
    return found
