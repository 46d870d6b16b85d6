"""Finds the fastest of several configurations of a kernel."""

from tilec.tune.results import Measurement, TuningResult
from tilec.tune.search import exhaustive_search

__all__ = ["Measurement", "TuningResult", "exhaustive_search"]
