"""Finds the fastest of several configurations of a kernel."""

from tilec.tune.results import Measurement, TuningResult
from tilec.tune.search import exhaustive_search
from tilec.tune.tuned import TunedKernel, autotune

__all__ = ["Measurement", "TunedKernel", "TuningResult", "autotune", "exhaustive_search"]
