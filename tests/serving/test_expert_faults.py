"""Faults that other libraries' expert layers have had, each by its public report.

vllm#56770, a weight-only checkpoint that ran as W4A4, is in test_expert_models.py.
"""

import pytest
import torch

from f4gemm import Experts
from f4gemm.launcher.experts import calls
from f4gemm.plan.experts import ExpertsProblem
from f4gemm.quant.format import dequantize_mxfp8
from support.experts import BACKENDS, Layer, random_routing
from support.operands import Guards

backends = pytest.mark.parametrize("backend", BACKENDS, indirect=True)


def run(backend, layer, x, ids, weights, module=None):
    module = module or layer.module(backend.device)
    result = module(*(each.to(backend.device) for each in (x, ids, weights)))
    layer.check(result, x, ids, weights)
    return result.cpu()


def constant(backend, gate, up, interleaved=False, **options):
    """What the activation makes of one gate and up value."""
    both = torch.tensor([[gate] * 32, [up] * 32])
    bias = (both.T if interleaved else both).reshape(1, 64)
    weights = torch.zeros(1, 64, 32), torch.eye(32)[None]
    options |= {"gate_up_bias": bias, "interleaved": interleaved, "precision": "w4a16"}
    module = Experts.from_float(*weights, **options).to(backend.device)
    given = torch.ones(1, 32).half(), torch.zeros(1, 1).int(), torch.ones(1, 1)
    return module(*(each.to(backend.device) for each in given)).unique().item()


@backends
@pytest.mark.parametrize("size", [128, 384, 640])
def test_aiter_5233_down_scales_when_the_intermediate_is_off_256(backend, precision, size):
    layer = Layer.random(2, 64, size, precision=precision)
    run(backend, layer, layer.tokens(3), *random_routing(3, 2, 2))


@backends
@pytest.mark.parametrize("interleaved", [False, True])
def test_sglang_26884_both_row_orders_give_one_result(backend, interleaved):
    assert constant(backend, 1.0, 2.0, interleaved) == pytest.approx(1.4621, rel=1e-3)


@backends
def test_vllm_34270_global_ids_are_not_used_on_local_weights(backend):
    layer = Layer.random(2, 64, 32, expert_map=torch.tensor([-1, -1, 0, 1]))
    x, weights = layer.tokens(1), torch.tensor([[0.5, 0.25]])
    result = run(backend, layer, x, torch.tensor([[0, 3]]), weights)
    layer.expert_map = None
    layer.check(result, x, torch.tensor([[1]]), weights[:, 1:])


@backends
def test_vllm_52051_the_result_has_the_true_width(backend):
    layer = Layer.random(2, 2880, 32, expert_map=torch.tensor([1, -1, 0]))
    result = run(backend, layer, layer.tokens(2), *random_routing(2, 3, 2))
    assert result.shape == (2, 2880) and result.is_contiguous()


@backends
@pytest.mark.parametrize("size", [96, 70])
def test_lvllm_110_padding_is_never_uninitialized(backend, precision, size):
    layer = Layer.random(2, 72, size, bias=True, precision=precision)
    module = Experts(2, 72, size, True, "meta", precision=precision)
    for buffer in module.to_empty(device=backend.device).buffers():
        buffer.view(torch.uint8).fill_(0xFF)
    module.load_state_dict(layer.module().state_dict())
    run(backend, layer, layer.tokens(3), *random_routing(3, 2, 2), module)


@backends
def test_aiter_2644_a_tiles_unused_rows_are_not_gathered(backend, precision):
    """The emulator faults on a read outside x. A GPU would read NaN."""
    layer, guards = Layer.random(4, 64, 32, precision=precision), Guards()
    x, routing = layer.tokens(1), random_routing(1, 4, 2)
    placed = [guards.place(each.to(backend.device)) for each in (x, *routing)]
    layer.check(layer.module(backend.device)(*placed), x, *routing)
    guards.check()


def test_sglang_4727_no_plan_has_rows_past_32_bit_offsets():
    whole = ExpertsProblem.dense(56_000, 2048, 7168, 256, 8)
    assert whole.m * whole.top_k * whole.k > 2**31
    chunk = whole.first_chunk()
    assert chunk.m * chunk.top_k * chunk.k * 4 < 2**31


@backends
def test_sglang_38773_an_empty_batch_launches_nothing(backend, monkeypatch):
    monkeypatch.delattr(calls, "bind")
    layer = Layer.random(2, 64, 32)
    assert run(backend, layer, layer.tokens(0), *random_routing(0, 2, 2)).shape == (0, 64)


@backends
def test_vllm_ascend_14363_the_clamp_reaches_the_experts(backend):
    assert constant(backend, 20.0, 20.0, limit=10) == pytest.approx(99.995, rel=1e-3)
    assert constant(backend, 20.0, 20.0) == 400


@backends
def test_aiter_3807_fp8_is_not_read_as_the_other_kind(backend):
    """0x38 is 1 in OCP's e4m3 and 0.5 in FNUZ, so a mix-up would halve each GEMM's result."""
    codes, scales = torch.full((1, 32), 0x38).byte(), torch.full((1, 1), 127).byte()
    x, eye = dequantize_mxfp8(codes, scales, torch.bfloat16), torch.eye(32)
    module = Experts.from_float(torch.cat((32 * eye, eye))[None], eye[None], precision="w4a8")
    given = x, torch.zeros(1, 1).int(), torch.ones(1, 1)
    assert (module.to(backend.device)(*(each.to(backend.device) for each in given)) == 32).all()
