"""Exported PTX is launched here as a C program would launch it: by the calling convention alone."""

import io
import re
import struct

import numpy as np
import pytest

import tilec as ct
from tests.workloads import WORKLOADS
from tilec.compilation import CallingConvention, KernelSignature, export_kernel
from tilec.sim import TensorMap, run_ptx

V2 = CallingConvention.cutile_python_v2()


@ct.kernel
def wave(pair, TILE: ct.Constant[int], shift):
    x, out = pair
    tile = ct.load(x, (0,), (TILE,))
    ct.printf("tiles of %d\n", TILE)
    ct.store(out, (0,), ct.sin(tile) + ct.sum(tile) + shift)


def export(kernel, examples, output_format, **options):
    signatures = [KernelSignature.from_kernel_args(kernel, args, V2) for args in examples]
    file = io.BytesIO()
    entries = export_kernel(kernel, signatures, file, output_format=output_format, **options)
    assert [entry.symbol for entry in entries] == [s.symbol for s in signatures]
    return file.getvalue(), entries


def fields(array):
    return [array, *array.shape, *(step // array.itemsize for step in array.strides)]


def run(ptx, entry, grid, args):
    block, shared = (entry.threads,), entry.shared_bytes
    run_ptx(
        ptx.decode(), grid=grid, block=block, args=args, shared_bytes=shared, entry=entry.symbol
    )


def examples():
    inputs = [
        np.linspace(0, 1, n, dtype=dtype) for n, dtype in [(512, "f4"), (1024, "f4"), (256, "f8")]
    ]
    return [((x, np.zeros_like(x)), len(x), 0.5) for x in inputs]


def test_several_signatures_share_one_module(capfd):
    cases = examples()
    ptx, entries = export(wave, cases, "ptx", gpu_code="sm_80")
    for ((x, out), size, shift), entry in zip(cases, entries, strict=True):
        run(ptx, entry, (1,), [*fields(x), *fields(out), shift])
        np.testing.assert_allclose(out, np.sin(x) + x.sum() + shift, rtol=1e-5)
        assert capfd.readouterr().out == f"tiles of {size}\n"


def test_an_entry_lists_its_parameters_where_the_assembler_puts_them():
    @ct.kernel
    def mixed(flag, x, xs, n: ct.ScalarInt64, TILE: ct.Constant[int]):
        ct.store(x, (0, 0), ct.load(xs[0], 0, ()) + n + flag)

    args = True, np.zeros((2, 2), "f4"), [np.zeros(2, "f4")], 5, 8
    cubin, (entry,) = export(mixed, [args], "cubin", gpu_code="sm_80")
    assert [(p.kind, p.source, p.index) for p in entry.params] == [
        ("scalar", 0, 0),
        ("address", 1, 0),
        *((kind, 1, axis) for kind in ("extent", "stride") for axis in (0, 1)),
        ("table", 2, 0),
        ("length", 2, 0),
        ("scalar", 3, 0),
    ]
    # A cubin has a record for each parameter, with its number and its offset.
    records = re.findall(rb"(?s)\x04\x17\x0c\0\0\0\0\0(....)", cubin)
    found = dict(struct.unpack("<HH", record) for record in records)
    assert found == {number: param.offset for number, param in enumerate(entry.params)}


@pytest.mark.parametrize("debug_info", ["line", "full", "none"])
def test_a_cubin_holds_every_symbol(debug_info):
    cubin, entries = export(wave, examples(), "cubin", gpu_code="sm_90", debug_info=debug_info)
    assert cubin.startswith(b"\x7fELF")
    assert all(f".text.{entry.symbol}\0".encode() in cubin for entry in entries)
    assert (b"test_export.py" in cubin) == (debug_info != "none")


def test_an_exported_matmul_needs_no_tensor_maps():
    work = WORKLOADS["matmul_128x128"]()
    ptx, (entry,) = export(work.kernel, [work.args], "ptx", gpu_code="sm_90")
    run(ptx, entry, work.grid, [x for array in (*work.inputs, work.out) for x in fields(array)])
    work.check()


def test_the_host_may_encode_tensor_maps():
    work = WORKLOADS["matmul_128x128"]()
    ptx, (entry,) = export(work.kernel, [work.args], "ptx", gpu_code="sm_90", tensor_maps=True)
    arrays, maps = (*work.inputs, work.out), []
    for recipe in entry.tensor_maps:
        array = arrays[recipe.param]
        shape, strides, box = zip(
            *recipe.dimensions(array.shape, fields(array)[3:], 2), strict=True
        )
        maps.append(TensorMap(array, box, recipe.swizzle, shape=shape, strides=strides))
    run(ptx, entry, work.grid, [*(x for array in arrays for x in fields(array)), *maps])
    work.check()
    assert b"cp.async.bulk.tensor" in ptx and b"cp.async.c" not in ptx


def test_a_name_outside_ascii_is_escaped():
    @ct.kernel
    def größe():
        pass

    signatures = [KernelSignature([], V2)]
    (entry,) = export_kernel(
        größe, signatures, io.BytesIO(), gpu_code="sm_80", output_format="cubin"
    )
    assert entry.symbol == "gr_uf6__udf_e_Kt2"


def test_machine_code_needs_a_target_and_a_symbol_that_ptx_can_spell():
    with pytest.raises(ValueError, match="needs gpu_code"):
        export(wave, examples(), "cubin")
    signature = KernelSignature.from_kernel_args(wave, examples()[0], V2, symbol="a b")
    with pytest.raises(ValueError, match="cannot spell"):
        export_kernel(wave, [signature], io.BytesIO(), gpu_code="sm_80", output_format="ptx")
