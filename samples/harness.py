"""What the samples share: example data, and a launch that is checked, and timed on a GPU."""

import numpy as np

import tilec as ct

RANDOM = np.random.default_rng(0)


def on_gpu():
    return ct.current_device().name == "cuda"


def size(*, gpu, cpu):
    """A problem that keeps a GPU busy would keep the simulator busy for hours."""
    return gpu if on_gpu() else cpu


def noise(*shape, dtype=np.float16):
    return RANDOM.standard_normal(shape, np.float32).astype(dtype)


def blank(*shape, dtype=np.float16):
    """NaNs, so that an element which the kernel leaves out fails the check."""
    return np.full(shape, np.nan, dtype)


def check(title, out, expected, tolerance):
    np.testing.assert_allclose(out.astype(np.float32), expected, rtol=tolerance, atol=tolerance)
    print(f"{title}: matches NumPy, on {ct.current_device().name}")


def print_rate(grid, kernel, args, *, flops=0, bytes_moved=0):
    if on_gpu():
        seconds = ct.benchmark(None, grid, kernel, args)
        rate, unit = (flops / 1e12, "TFLOP/s") if flops else (bytes_moved / 1e9, "GB/s")
        print(f"  {seconds * 1e6:.1f} us, {rate / seconds:.1f} {unit}")
