import itertools
import math
import os
import shutil
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import tilec as ct
from tests.ops import test_attention
from tests.ops.convolution import oracle
from tests.ops.helpers import TRACERS, apply, assert_close, noise, takes_its_stored_choice
from tilec import ops
from tilec.ops import execute, plan, tuner
from tilec.ops.execute import call_for, plan_for
from tilec.ops.products import plan_matmul
from tilec.ops.rowwise import plan_norm_backward
from tilec.runtime.refs import Ref

only_on_sm_90 = pytest.mark.skipif("TILEC_TEST_SM" in os.environ, reason="it stores sm_90's choice")


def test_numpy_arrays_of_any_layout():
    a = np.arange(24, dtype=np.float32).reshape(4, 6)
    with ct.device("interpreter"):
        for left in (a[::-1], a.astype(">f4"), np.asfortranarray(a), np.broadcast_to(a[0], (4, 6))):
            found = ops.matmul(left, a.T)
            assert type(found) is np.ndarray and found.flags.c_contiguous and found.flags.writeable
            np.testing.assert_array_equal(found, left @ a.T)
        assert ops.softmax(a.astype(ml_dtypes.bfloat16)).dtype == ml_dtypes.bfloat16


def test_a_tensor_may_start_at_any_byte():
    x = torch.frombuffer(bytearray(b"!" + bytes(16)), dtype=torch.float32, offset=1)
    with ct.device("interpreter"):
        assert x.data_ptr() % 4 and ops.softmax(x).tolist() == [0.25] * 4


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.parametrize("record", TRACERS)
def test_torch_s_tracers_record_the_operation(record):
    x, y = noise(2, 3, 4, dtype=torch.float32)
    with ct.device("interpreter"):
        assert_close(record(lambda x: ops.softmax(x), x)(y), y.double().softmax(-1))


def test_a_scale_that_rounds_to_zero_keeps_the_mask():
    x = noise(1, 5, 8, dtype=torch.float32)
    with ct.device("interpreter"):
        found = ops.attention(x, x, x, causal=True, scale=1e-50)
    assert_close(found, x.double().cumsum(1) / torch.arange(1, 6)[:, None])


def test_jax_arrays_give_jax_arrays():
    jax = pytest.importorskip("jax", reason="jax is not installed")
    a = jax.numpy.arange(12, dtype="bfloat16").reshape(3, 4)
    with ct.device("interpreter"):
        found = ops.matmul(a, a.T)
    assert isinstance(found, jax.Array) and found.dtype == a.dtype and (found == a @ a.T).all()


def test_tracers_and_fake_tensors_get_the_plan_of_real_arrays():
    jax = pytest.importorskip("jax", reason="jax is not installed")
    real, calls = call_for(plan_matmul, (np.empty((3, 4), np.float32), np.empty(4, np.float32))), []
    with FakeTensorMode():
        calls.append(call_for(plan_matmul, (torch.empty(3, 4), torch.empty(4))))
    jax.jit(lambda *x: calls.append(call_for(plan_matmul, x)))(
        np.ones((3, 4), "f"), np.ones(4, "f")
    )
    assert calls == [real, real] and real.plan().outputs[0].shape == (3,)


def test_through_the_cuda_driver(stand_in):
    stand_in("80")
    a, b = noise(3, 700), noise(700, 24)
    assert execute.current_model().sm == 80
    assert_close(ops.matmul(a, b), a.double() @ b.double())


@only_on_sm_90
def test_tuning_stores_its_choice_for_later_processes(monkeypatch):
    a, b = noise(128, 64), noise(64, 96)
    call = call_for(plan_matmul, (a, b), tf32=False)
    unlikeliest = call.plan(call.choices()[-1]).launches[0].args[3]
    monkeypatch.setattr(tuner, "microseconds", lambda launch: launch.args[3] != unlikeliest)
    assert plan_for(call).launches[0].args[3] != unlikeliest
    with ops.tuning(), ct.device("interpreter"):
        assert_close(ops.matmul(a, b), a.double() @ b.double())

    monkeypatch.setattr(tuner, "_found", {})
    plan_for.cache_clear()
    assert plan_for(call).launches[0].args[3] == unlikeliest


@only_on_sm_90
def test_a_stored_choice_of_format_1_is_still_taken(monkeypatch, tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "cache")
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path / "cache"))
    with ct.device("sim:sm_90"):
        call = call_for(plan_matmul, (noise(144, 64), noise(64, 112)), tf32=False)
    assert takes_its_stored_choice(call)


def test_tuning_takes_jax_arrays_that_have_values(monkeypatch):
    jax = pytest.importorskip("jax", reason="jax is not installed")
    a, timed = jax.numpy.ones((96, 24), "float16"), []
    monkeypatch.setattr(tuner, "microseconds", lambda launch: timed.append(launch) or 1)
    with ops.tuning(), ct.device("interpreter"):
        assert (jax.jit(ops.matmul)(a, a.T) == 24).all() and not timed
        assert (ops.matmul(a, a.T) == 24).all() and timed


def test_tuning_measures_each_candidate_once():
    a, b = noise(80, 32), noise(32, 32)
    with mock.patch.object(tuner, "exhaustive_search", wraps=tuner.exhaustive_search) as search:
        for _ in range(2):
            with ops.tuning():
                assert_close(ops.matmul(a, b), a.double() @ b.double())
    assert search.call_count == len(call_for(plan_matmul, (a, b)).choices()) > 1


def test_every_kernel_takes_indices_of_64_bits(monkeypatch):
    monkeypatch.setattr(plan, "_fits_int32", lambda ref: False)
    monkeypatch.setattr(execute, "plan_for", lambda call, only_first: call.plan(None, only_first))
    x, b = noise(2, 3, 20000, dtype=torch.float32), noise(2, 20000, 5, dtype=torch.float32)
    with ct.device("interpreter"):
        assert_close(
            ops.matmul(x[..., :600], b[:, :600]), x[..., :600].double() @ b[:, :600].double()
        )
        assert_close(ops.softmax(x), x.double().softmax(-1))
        assert_close(ops.layer_norm(x), torch.layer_norm(x.double(), (20000,)))
        *_, to_bias = apply(plan_norm_backward, (x, x, None, x[0, 0]), eps=0.1, centre=True)
        assert_close(to_bias, x.double().sum((0, 1)))
        test_attention.check(*test_attention.inputs((2,), 2, 1, 9, 9, 8, 8, torch.float32), True)
        for width in (2, 8):
            oracle.check((2, width, 5, 5), (width, width, 3, 3), torch.float32)


def test_a_ref_reshapes_exactly_when_numpy_needs_no_copy():
    base = np.arange(4 * 6 * 4, dtype=np.int8).reshape(4, 6, 4)
    whole = Ref(0, ct.int8, base.shape, base.strides)
    slices = (slice(None), slice(1, None, 2), slice(2, 3))
    orders = itertools.permutations(range(3))
    for index, order in itertools.product(itertools.product(slices, repeat=3), orders):
        array, ref = base[index].transpose(order), whole[index].permute(*order)
        for shape in itertools.product((1, 2, 3, 4, 6, 24), repeat=2):
            if array.size % math.prod(shape) == 0:
                expected = array.reshape(*shape, -1)
                found = ref.try_reshape(*expected.shape)
                assert (found is not None) == np.shares_memory(expected, base)
                if found:
                    view = np.ndarray(found.shape, np.int8, base, found.offset, found.strides)
                    assert (view == expected).all()
