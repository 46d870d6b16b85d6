"""The comparison is fair only if Triton's versions compute the same values as tilec's."""

import pytest

from benchmarks.builds import family
from benchmarks.rows import stored_settings
from benchmarks.workloads import CASES, EVERY, padded
from tests.peers import import_peer
from tests.workloads import arrays_in
from tilec.sim import TensorMap, run_ptx

import_peer("triton")

from benchmarks.twins import forms  # noqa: E402
from benchmarks.twins.calls import Descriptor, arguments, compile_call, leaves  # noqa: E402

QUICK = [("silu_and_multiply", 90), ("expert_matmul", 90)]
ROWS = [
    pytest.param(name, sm, label, marks=[] if (name, sm) in QUICK else pytest.mark.long)
    for name, sm in CASES
    for label in stored_settings(name, sm)
    if family(label) == "triton"
]


def parameters(call, settings, metadata):
    layouts, args = iter(metadata.tensordesc_meta or ()), []
    for param, whole in zip(call.kernel.params, arguments(call, settings), strict=True):
        for _, arg in () if param.is_constexpr else leaves(whole):
            if isinstance(arg, Descriptor):
                layout, array = next(layouts), arg.array
                swizzle = (0, 32, 64, 128)[layout["swizzle"]]
                args.append(TensorMap(array, tuple(layout["block_size"]), swizzle))
                args += [*array.shape, *(stride // array.itemsize for stride in array.strides)]
            else:
                args.append(arg)
    return [*args, 0, 0]  # Two scratch pointers, which go unused.


@pytest.mark.parametrize(("name", "sm", "label"), ROWS)
def test_a_triton_row_passes_the_workload_s_check(name, sm, label):
    # The source is what is checked, and it is the same with a cluster as without.
    work, settings = padded(EVERY[name]().filled()), stored_settings(name, sm)[label]
    if settings.get("num_ctas", 1) > 1:  # One block has no room for a cluster's stages.
        settings = settings | {"num_ctas": 1, "num_stages": 2}
    call = forms(name, work, sm)[label]
    # The simulator reads no A of 64 rows from tensor memory, which this one has on sm_100.
    compiled = compile_call(call, 90 if (name, sm) == ("linear_attention", 100) else sm, settings)
    if compiled.metadata.global_scratch_size:
        # The simulator builds no tensor maps on the device. For sm_89, Triton uses none.
        compiled = compile_call(call, 89, {"num_warps": 8, "num_stages": 2})
    run_ptx(
        compiled.asm["ptx"],
        grid=work.grid,
        block=(32 * compiled.metadata.num_warps,),
        args=parameters(call, settings, compiled.metadata),
        shared_bytes=compiled.metadata.shared,
        memory=arrays_in(*work.inputs, *work.outputs),
        check=False,  # Only the values matter here.
    )
    work.check()
