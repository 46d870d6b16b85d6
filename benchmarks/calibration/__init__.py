"""Holds the model of time to published timings. `python -m benchmarks.calibration` prints them."""
