"""The whole expert layer and the grouped GEMM, on each backend, against float64."""

import math

import pytest
import torch

import f4gemm
from f4gemm.plan import experts as limits
from f4gemm.quant.activations import ACTIVATIONS
from f4gemm.quant.constants import PRECISIONS
from support.experts import BACKENDS, Layer, as_multiplied, random_routing, random_stack
from support.operands import adjoining

pytestmark = pytest.mark.parametrize("backend", BACKENDS, indirect=True)
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


def run(backend, layer, x, ids, weights, **options):
    result = layer.on(backend.device, **options)(x, ids, weights)
    layer.check(result, x, ids, weights)
    return result.cpu()


@each_precision
@pytest.mark.parametrize("tokens", [1, 3, 21, 70])
@pytest.mark.parametrize("gate_first", [False, True])
def test_the_layer(backend, precision, tokens, gate_first):
    layer = Layer.random(4, 160, 96, bias=gate_first, precision=precision)
    run(backend, layer, layer.tokens(tokens), *random_routing(tokens, 4, 2), gate_first=gate_first)


@pytest.mark.parametrize("limit", [None, 1.5])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(backend, activation, limit):
    layer = Layer.random(2, 64, 32, bias=True, activation=activation, limit=limit)
    run(backend, layer, layer.tokens(5) * 3, *random_routing(5, 2, 2))


@each_precision
@pytest.mark.parametrize(
    ("dtype", "ids_dtype", "weights_dtype"),
    [
        (torch.float16, torch.int64, torch.float16),
        (torch.float32, torch.int32, torch.bfloat16),
        (torch.bfloat16, torch.int64, torch.bfloat16),
    ],
    ids=str,
)
def test_dtypes(backend, precision, dtype, ids_dtype, weights_dtype):
    layer, (ids, weights) = Layer.random(3, 64, 64, precision=precision), random_routing(9, 3, 2)
    run(backend, layer, layer.tokens(9, dtype), ids.to(ids_dtype), weights.to(weights_dtype))


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("mapped", [False, True])
def test_an_id_out_of_range_adds_nothing_whatever_its_weight(backend, tokens, mapped):
    expert_map = torch.tensor([-1, 2, 9, 0, 1], dtype=torch.int32) if mapped else None
    layer = Layer.random(3, 64, 32, bias=True, expert_map=expert_map)
    ids, weights = random_routing(tokens, 5, 4)
    ids = ids.long()
    ids[0] = torch.tensor([-1, 5, (1 << 32) + 1, -(1 << 63)])
    ids[1, 1], weights[0], weights[1, 1] = 1 << 20, math.nan, math.inf
    assert not run(backend, layer, layer.tokens(tokens), ids, weights)[0].any()


@pytest.mark.parametrize("tokens", [1, 50])
def test_every_slot_on_one_expert(backend, tokens):
    layer, (ids, weights) = Layer.random(8, 64, 32), random_routing(tokens, 8, 3)
    run(backend, layer, layer.tokens(tokens), torch.full_like(ids, 5), weights)


def test_the_most_experts_and_slots(backend):
    layer = Layer.random(1024, 32, 32)
    run(backend, layer, layer.tokens(3), *random_routing(3, 1024, 16))


def test_no_tokens(backend):
    layer = Layer.random(2, 64, 32)
    assert layer.on(backend.device)(layer.tokens(0), *random_routing(0, 2, 2)).shape == (0, 64)


@each_precision
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_token_spoils_only_itself(backend, precision, poison):
    layer = Layer.random(2, 64, 32, precision=precision, limit=7.0)
    x, routing, call = layer.tokens(6), random_routing(6, 2, 2), layer.on(backend.device)
    clean = call(x, *routing)
    x[2, 5] = poison
    result, others = call(x, *routing), [0, 1, 3, 4, 5]
    assert result[2].isnan().all()
    assert torch.equal(result[others], clean[others])


def test_views(backend):
    layer, (ids, weights) = Layer.random(4, 64, 32), random_routing(7, 4, 3)
    x, call = layer.tokens(14), layer.on(backend.device)
    x, ids, weights = (each.to(backend.device) for each in (x, ids, weights))
    for views in (
        (x[::2], ids[:, :2], weights[:, :2]),
        (x[:6], ids[1:], weights[1:]),
        (x[:7].T.contiguous().T, ids.T.contiguous().T, weights[:1].expand(7, 3)),
    ):
        assert torch.equal(call(*views), call(*(view.contiguous().clone() for view in views)))


@each_precision
def test_batch_invariance(backend, precision):
    layer = Layer.random(4, 288, 64, bias=True, precision=precision)
    given = layer.tokens(70), *random_routing(70, 4, 2)
    call = layer.on(backend.device, batch_invariant=True)
    whole = call(*given)
    for rows in (slice(69, 70), slice(8, 12), slice(16, 50)):
        assert torch.equal(call(*(each[rows] for each in given)), whole[rows])


def test_one_bound_call_serves_a_range_of_tokens(backend):
    layer = Layer.random(3, 64, 32)
    call = layer.on(backend.device)
    for tokens in (36, 33, 35):
        given = layer.tokens(tokens, seed=tokens), *random_routing(tokens, 3, 2, seed=tokens)
        layer.check(call(*given), *given)


def test_a_long_input_runs_in_chunks(backend, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SLOTS", 64)
    layer = Layer.random(3, 64, 32)
    run(backend, layer, layer.tokens(37), *random_routing(37, 3, 3))


def test_the_layer_compiles_to_one_graph_for_any_batch(backend):
    layer = Layer.random(3, 64, 32, activation="swiglu_oai", limit=7.0)
    call = layer.on(backend.device)
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9):
        given = layer.tokens(tokens), *random_routing(tokens, 3, 2)
        assert torch.equal(compiled(*given), call(*given))


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda x: x[:, :32], "gate_up has shape"),
        (0, torch.Tensor.double, "x has dtype"),
        (1, torch.Tensor.float, "topk_ids has dtype"),
        (1, lambda ids: ids[1:], r"topk_ids has shape \[3, 2\]"),
        (1, lambda ids: ids.repeat(1, 9), "top_k from 1 to 16"),
        (2, lambda weights: weights[:, :1], "topk_weights has shape"),
        (2, torch.Tensor.int, "topk_weights has dtype"),
    ],
)
def test_a_wrong_argument_is_named_even_after_a_right_call(backend, position, change, message):
    layer = Layer.random(3, 64, 32)
    call, given = layer.on(backend.device), [layer.tokens(4), *random_routing(4, 3, 2)]
    call(*given)
    given[position] = change(given[position])
    with pytest.raises(f4gemm.ArgumentError, match=message):
        call(*given)


def grouped(backend, ends, m, precision="w4a16", n=50, k=72, out=None):
    """The result, and the float64 one."""
    weight, draw = random_stack(len(ends), n, k, 0), torch.Generator().manual_seed(1)
    a, bias = (
        torch.randn(m, k, generator=draw).bfloat16(),
        torch.randn(len(ends), n, generator=draw),
    )
    expected, start = torch.zeros(m, n, dtype=torch.float64), 0
    for expert, end in enumerate(ends):
        rows = slice(start, start := max(start, end))
        expected[rows] = (
            as_multiplied(a[rows], precision) @ weight[expert].double().T + bias[expert]
        )
    given = a, f4gemm.pack(weight), torch.tensor(ends, dtype=torch.int32), bias
    given = [each.to(backend.device) for each in given]
    return f4gemm.grouped_linear(*given, precision=precision, out=out), expected


@each_precision
@pytest.mark.parametrize(
    "ends", [[3, 3, 40, 75], [0, 0, 0, 0], [9, 20, 30, 60], [-5, 30, 10, 1 << 30]], ids=str
)
def test_grouped_linear(backend, precision, ends):
    actual, expected = grouped(backend, ends, 75, precision)
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=2**-8, atol=2e-3)


def test_grouped_linear_into_a_view(backend):
    wide = torch.full((20, 57), 7.0, device=backend.device)
    for first in (0, 3):
        actual, expected = grouped(backend, [4, 20], 20, out=wide[:, first : first + 50])
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-4, atol=1e-4)
    assert (wide[:, 53:] == 7).all()


def test_grouped_linear_compiles(backend):
    w = f4gemm.pack(random_stack(2, 32, 64, 0)).to(backend.device)
    a = torch.ones(6, 64, dtype=torch.bfloat16, device=backend.device)
    ends = torch.tensor([2, 6], dtype=torch.int32, device=backend.device)
    compiled = torch.compile(f4gemm.grouped_linear, fullgraph=True, backend="aot_eager")
    expected, out = f4gemm.grouped_linear(a, w, ends), torch.empty_like(a[:, :32])
    assert torch.equal(compiled(a, w, ends), expected)
    assert torch.equal(compiled(a, w, ends, out=out), expected)
    assert torch.equal(out, expected)


def test_grouped_linear_names_a_wrong_argument(backend):
    w = f4gemm.pack(random_stack(2, 64, 64, 0)).to(backend.device)
    a = torch.ones(6, 64, device=backend.device)
    ends = torch.tensor([2, 6], dtype=torch.int32, device=backend.device)
    right = {"a": a, "w": w, "offsets": ends}
    for wrong, message in (
        ({"a": a[:, :32]}, r"a has shape \[6, 32\]"),
        ({"w": f4gemm.pack(a)}, r"w has shape \[6, 64\]"),
        ({"offsets": ends.long()}, "offsets has dtype"),
        ({"offsets": [2, 6]}, "offsets is a list"),
        ({"offsets": ends[:1]}, r"it must be \[2\]"),
        ({"bias": a[0]}, r"bias has shape \[64\]"),
        ({"out": a}, "out overlaps a"),
        ({"precision": "w8a8"}, "'w4a4', 'w4a8', 'w4a16'"),
    ):
        with pytest.raises(f4gemm.ArgumentError, match=message):
            f4gemm.grouped_linear(**right | wrong)


@pytest.mark.parametrize("name", ["a", "offsets", "bias"])
@pytest.mark.parametrize("end", ["first", "last"])
def test_an_overlap_is_refused_on_a_cache_hit(backend, name, end):
    w = f4gemm.pack(random_stack(4, 32, 64, 0)).to(backend.device)
    given = {"a": torch.ones(6, 64), "offsets": torch.arange(3, 7).int(), "bias": torch.ones(4, 32)}
    given = {key: tensor.to(backend.device) for key, tensor in given.items()}
    expected = f4gemm.grouped_linear(w=w, **given)
    given[name], touching, overlapping = adjoining(given[name], expected, end)
    assert torch.equal(f4gemm.grouped_linear(w=w, **given, out=touching), expected)
    with pytest.raises(f4gemm.ArgumentError, match=f"out overlaps {name} in memory"):
        f4gemm.grouped_linear(w=w, **given, out=overlapping)
