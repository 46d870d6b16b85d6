"""Ranks numbered configurations: by the model of time, and then on the GPU for the best few.

A ranking is stored whole, beside the timings that it rests on, so a later process compiles only
the winner. Format 1 is this JSON, in which a row is a number, microseconds, samples and a margin:

    {"ranked": [row, ...], "pruned": [row, ...], "failures": [[number, error class, message], ...]}
"""

import builtins
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import astuple

from tilec.ir import errors
from tilec.ir.errors import TileError
from tilec.runtime import cache
from tilec.runtime import errors as launch_errors
from tilec.runtime.cuda import driver, streams
from tilec.runtime.launching import Request
from tilec.tune.results import Measurement, PrunedResult
from tilec.tune.search import measure, options_for

RequestFor = Callable[[int], Request]
Ranking = PrunedResult[int]
# These say more of the moment than of a configuration.
_PASSING = launch_errors.TileDriverError, errors.TileCompilerTimeoutError, MemoryError, OSError


def rank(request_for: RequestFor, count: int, timed: int) -> Ranking:
    """Time `timed` of `count` configurations, or with none, only estimate them all.

    If all fail, the first one's error is raised.
    """
    failures: dict[int, Exception] = {}
    requests, estimated = {}, []
    for number in range(count):
        try:
            requests[number] = request = request_for(number)
            estimated.append(_estimate(number, request, is_needed=timed < count))
        except Exception as error:
            failures[number] = error
    estimated.sort(key=lambda x: x.mean_us)
    ranked, pruned = ([], []) if timed else (estimated, [])
    for guess in estimated if timed else ():
        if len(ranked) >= timed and guess.mean_us < math.inf:
            pruned.append(guess)
            continue
        _refuse_capture(request := requests[guess.config])
        try:
            ranked.append(Measurement(config=guess.config, **measure(request, timed=True)))
        except Exception as error:
            failures[guess.config] = error
    if not ranked:
        raise all_failed([failures[number] for number in range(count)])
    ranked.sort(key=lambda x: x.mean_us)
    reasons = [(number, type(error), str(error)) for number, error in sorted(failures.items())]
    return PrunedResult(best=ranked[0], successes=ranked, failures=reasons, pruned=pruned)


def _estimate(number: int, request: Request, is_needed: bool) -> Measurement[int]:
    """Its time is infinite if the model has nothing to say, as on a machine with no `ptxas`."""
    unknown = Measurement(config=number, mean_us=math.inf, num_samples=0, error_margin_us=0.0)
    if not is_needed or request.device.kind == "interpreter":
        return unknown
    request.variant.program(options_for(request))  # An error here is the configuration's own.
    try:
        return Measurement(config=number, **measure(request, timed=False))
    except TileError:
        return unknown


def _refuse_capture(request: Request) -> None:
    with driver.context_for(request.call.views, request.stream).current():
        streams.refuse_capture(request.stream, "a search", "launch once before the capture")


def all_failed(failures: Sequence[Exception]) -> Exception:
    if len(failures) > 1:
        failures[0].add_note(f"All {len(failures)} configurations failed. This is the first error.")
    return failures[0]


def store(kind: str, key: str, ranking: Ranking) -> None:
    """Unless another day may well give another result."""
    if ranking.best.mean_us == math.inf or any(
        issubclass(x[1], _PASSING) for x in ranking.failures
    ):
        return
    record = {
        "ranked": list(map(astuple, ranking.successes)),
        "pruned": list(map(astuple, ranking.pruned)),
        "failures": [(number, error.__name__, text) for number, error, text in ranking.failures],
    }
    cache.write(kind, key, json.dumps(record).encode())


def load(kind: str, key: str) -> Ranking | None:
    if not (stored := cache.read(kind, key)):
        return None
    record, classes = json.loads(stored), vars(builtins) | vars(errors) | vars(launch_errors)
    ranked, pruned = (
        [
            Measurement(config=number, mean_us=mean, num_samples=samples, error_margin_us=margin)
            for number, mean, samples, margin in record[name]
        ]
        for name in ("ranked", "pruned")
    )
    failures = [(n, classes.get(name, Exception), text) for n, name, text in record["failures"]]
    return PrunedResult(best=ranked[0], successes=ranked, failures=failures, pruned=pruned)
