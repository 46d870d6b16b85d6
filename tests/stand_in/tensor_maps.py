"""Reads the tensor maps that `libcuda/tensor_maps.c` writes."""

import ctypes

import ml_dtypes
import numpy as np

from tilec.sim import TensorMap

FIELDS = np.dtype(
    [
        *[("address", "u8"), ("reserved", "u8"), ("strides", "u8", 4)],
        *[(name, "u4", 5) for name in ("dims", "box", "steps")],
        *[(name, "u1") for name in ("type", "rank", "interleave", "swizzle", "l2", "fill")],
        *[("lower", "i2", 3), ("upper", "i2", 3), ("im2col", "u2")],
    ]
)
TFLOAT32, PADDED_FP4 = 11, 14
DTYPES = dict(enumerate(["u1", "u2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", ml_dtypes.bfloat16]))
DTYPES[TFLOAT32] = "f4"


def read_map(raw):
    """The simulator's map for the same array and box. Its axes are outermost first."""
    (fields,) = np.frombuffer(raw, FIELDS)
    rank, padded = int(fields["rank"]), fields["type"] == PADDED_FP4
    dtype = np.dtype("u1" if padded else DTYPES[fields["type"]])
    strides = [dtype.itemsize, *fields["strides"][: rank - 1].tolist()][::-1]
    shape, box, steps = (fields[name][:rank].tolist()[::-1] for name in ("dims", "box", "steps"))
    if padded:
        shape[-1] //= 2
    im2col = None
    if fields["im2col"]:
        im2col = {name: fields[name][: rank - 2][::-1] for name in ("lower", "upper")}
        im2col["steps"], box, steps = steps[1:-1], box[-2:], steps[:1]
    assert set(steps) == {1} and not fields["interleave"], "the simulator has no such map"
    first = np.frombuffer((ctypes.c_uint8 * 16).from_address(int(fields["address"])), dtype)
    form = {"padded_fp4": bool(padded), "im2col": im2col, "shape": shape, "strides": strides}
    form["rounds"] = fields["type"] == TFLOAT32
    return TensorMap(first, box, (0, 32, 64, 128)[fields["swizzle"]], **form)
