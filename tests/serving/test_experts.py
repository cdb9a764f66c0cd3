"""`Experts` against a float64 loop that shares no code with it."""

import copy
import pickle

import pytest
import torch

import f4gemm
from f4gemm import Activation, ArgumentError, Experts
from support.experts import BACKENDS, Layer, random_routing
from support.serving import fake_quant, randn

backends = pytest.mark.parametrize("backend", BACKENDS, indirect=True)


def run(module, layer, tokens=5, dtype=torch.bfloat16):
    given = layer.tokens(tokens, dtype), *random_routing(tokens, len(layer.down), 2)
    result = module(*(each.to(module.shuffled_down.device) for each in given))
    layer.check(result, *given)
    return result


@backends
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("hidden", "size"), [(96, 64), (50, 21)])
def test_from_float(backend, precision, interleaved, hidden, size):
    settings = {"precision": precision, "activation": "swiglu_oai", "limit": 1.5}
    layer = Layer.random(3, hidden, size, bias=True, **settings)
    run(layer.module(backend.device, interleaved=interleaved), layer)


def test_rounding_reaches_the_weights_and_the_activations():
    gate_up, down, x = randn(1, 64, 64, seed=1), randn(1, 64, 32, seed=2), randn(3, 64).float()
    routing = torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1)
    gate, up = (fake_quant(x, "floor") @ fake_quant(gate_up[0], "floor").T).chunk(2, -1)
    hidden = fake_quant((gate * gate.sigmoid() * up).float(), "floor")
    result = Experts.from_float(gate_up, down, rounding="floor")(x, *routing)
    torch.testing.assert_close(result, (hidden @ fake_quant(down[0], "floor").T).float())


@pytest.mark.parametrize(
    "form",
    [
        lambda values, scales: (values, scales),
        lambda values, scales: (values.view(torch.int8), scales.view(torch.float8_e8m0fnu)),
        lambda values, scales: (values.view(torch.float4_e2m1fn_x2), scales),
        lambda values, scales: (values.unflatten(2, (-1, 16)), scales),
    ],
    ids=["uint8", "deepseek", "fp4", "gpt-oss"],
)
def test_from_packed_takes_its_own_copy_of_each_form(form):
    layer = Layer.random(3, 96, 64, bias=True)
    sources = [*f4gemm.quantize(layer.gate_up), *f4gemm.quantize(layer.down)]
    biases = {"gate_up_bias": layer.gate_up_bias.clone(), "down_bias": layer.down_bias.clone()}
    packed = *form(*sources[:2]), *form(*sources[2:])
    module = Experts.from_packed(*packed, **biases, precision="w4a16")
    for source in (*sources, *biases.values()):
        source.zero_()
    run(module, layer)


@backends
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0)])
def test_leading_dimensions_and_float64_weights(backend, leading):
    layer, tokens = Layer.random(3, 50, 32), torch.Size(leading).numel()
    x, (ids, weights) = layer.tokens(tokens), random_routing(tokens, 3, 2)
    shaped = [t.view(*leading, t.shape[1]).to(backend.device) for t in (x, ids, weights.double())]
    result = layer.module(backend.device)(*shaped)
    assert result.shape == (*leading, 50)
    layer.check(result.view(x.shape), x, ids, weights)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_stored_format_is_what_from_packed_takes(interleaved):
    given = dict(
        zip(("gate_up", "gate_up_scale"), f4gemm.pack(randn(2, 42, 50)).unpack(), strict=True)
    )
    given |= zip(("down", "down_scale"), f4gemm.pack(randn(2, 50, 21)).unpack(), strict=True)
    given |= {"gate_up_bias": randn(2, 42), "down_bias": randn(2, 50).float()}
    given["expert_map"] = torch.tensor([1, -1, 0], dtype=torch.int32)
    state = Experts.from_packed(**given, interleaved=interleaved).state_dict()
    torch.testing.assert_close(dict(state), given, rtol=0, atol=0)
    assert all(
        t.is_contiguous() and t.untyped_storage().nbytes() == t.nbytes for t in state.values()
    )


def test_loading_is_in_place_or_assigns():
    layer = Layer.random(3, 50, 21, bias=True)
    state = torch.nn.Sequential(layer.module()).state_dict()
    model = torch.nn.Sequential(Experts(3, 50, 21, True, precision="w4a16"))
    addresses = [buffer.data_ptr() for buffer in model.buffers()]
    model.load_state_dict(state)
    assert [buffer.data_ptr() for buffer in model.buffers()] == addresses
    run(model[0], layer)
    model.to("meta")
    with pytest.raises(RuntimeError, match="assign=True"), pytest.warns(UserWarning, match="meta"):
        model.load_state_dict(state)
    model.load_state_dict(state, assign=True)
    run(model[0], layer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"down_scale": None}, "down_scale is missing"),
        ({"down": torch.zeros(3, 64, 32)}, "down has dtype torch.float32"),
        ({"down_scale": torch.zeros(3, 64, 8).byte()}, r"down_scale has shape.*\[3, 64, 1\]"),
    ],
)
def test_a_bad_state_dict_leaves_the_weights_alone(change, message):
    layer = Layer.random(3, 64, 32)
    module, state = layer.module(), Experts(3, 64, 32).state_dict() | change
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict({k: v for k, v in state.items() if v is not None}, strict=False)
    run(module, layer)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_whole_and_separate(duplicate):
    layer = Layer.random(3, 64, 32, activation="situ", limit=2.0)
    module = layer.module(activation=Activation("situ"))
    twin = duplicate(module)
    module.shuffled_down.zero_()
    run(twin, layer)


def test_to_casts_only_the_biases_and_moves_everything():
    layer = Layer.random(3, 64, 32, bias=True, expert_map=torch.tensor([2, 0, 1]))
    module = layer.module().to(torch.float16)
    kinds = [*[torch.uint8] * 4, torch.float16, torch.float16, torch.int32]
    assert [buffer.dtype for buffer in module.buffers()] == kinds
    run(module, layer, dtype=torch.float16)
    assert all(buffer.is_meta for buffer in module.to("meta").buffers())


def test_settings_changed_later_take_effect():
    layer = Layer.random(3, 64, 32)
    run(module := layer.module(), layer)
    for each in (layer, module):
        each.precision, each.activation, each.limit = "w4a4", "gelu_tanh", 0.5
    layer.down_bias = torch.ones(3, 64)
    module.down_bias = torch.nn.Parameter(layer.down_bias, requires_grad=False)
    run(module, layer)
    with pytest.raises(ArgumentError, match="limit is -1"):
        module.limit = -1
    assert "activation='gelu_tanh', limit=0.5" in repr(module)


def test_a_layer_holds_its_weights_once():
    held = sum(b.untyped_storage().nbytes() for b in Experts(4, 512, 256).buffers())
    assert held == 4 * 3 * 512 * 256 * 17 // 32


@backends
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_batch(backend, compiler):
    torch.compiler.reset()
    # Ragged sizes add a padding, for which Inductor would need a C++ compiler.
    layer = Layer.random(3, 50 if compiler == "aot_eager" else 64, 32, bias=True)
    module = layer.module(backend.device)
    compiled = torch.compile(module, backend=compiler, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 9, 40):
            given = layer.tokens(4 * tokens), *random_routing(4 * tokens, 3, 2)
            given = [each.view(4, tokens, -1).to(backend.device).clone() for each in given]
            assert torch.equal(compiled(*given), module(*given))


def test_export():
    layer = Layer.random(3, 64, 32, activation="swiglu_oai", limit=1.5)
    program = torch.export.export(layer.module(), (layer.tokens(5), *random_routing(5, 3, 2)))
    given = layer.tokens(5, seed=1), *random_routing(5, 3, 2, seed=1)
    layer.check(program.module()(*given), *given)


@backends
def test_a_batch_invariant_token_has_the_same_bits_in_any_batch(backend, precision):
    layer = Layer.random(4, 288, 64, precision=precision)
    module = layer.module(backend.device, batch_invariant=True)
    given = [
        t.to(backend.device) for t in (layer.tokens(40, torch.float32), *random_routing(40, 4, 2))
    ]
    whole = module(*given)
    for rows in (slice(39, 40), slice(3, 20)):
        assert torch.equal(module(*(each[rows] for each in given)), whole[rows])


GATE_UP, DOWN = randn(3, 64, 96), randn(3, 96, 32)
PACKED = *f4gemm.quantize(GATE_UP), *f4gemm.quantize(DOWN)
X, (IDS, WEIGHTS) = randn(6, 96), random_routing(6, 3, 2)


def made(gate_up=GATE_UP, down=DOWN, **options):
    return Experts.from_float(gate_up, down, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: made(GATE_UP[0]), r"gate_up has shape \[64, 96\]"),
        (lambda: made(GATE_UP[:, :63]), "gate_up has shape.*2I rows"),
        (lambda: made(GATE_UP.mT, DOWN.mT), r"gate_up has shape \[3, 96, 64\]; for E = 3, H = 32"),
        (lambda: made(down=DOWN[:2]), r"down has shape \[2, 96, 32\].*must be \[3, 96, 32\]"),
        (lambda: made(down=PACKED[2]), "down has dtype torch.uint8"),
        (lambda: made(down=DOWN.to("meta")), "down is on the meta device"),
        (lambda: made(down=None), "down is a NoneType"),
        (lambda: made(gate_up_bias=randn(64)), r"gate_up_bias has shape \[64\].*\[3, 64\]"),
        (lambda: made(down_bias=[0.0]), "down_bias is a list"),
        (lambda: made(activation="relu2"), "activation is 'relu2'; pass one of 'silu'"),
        (lambda: made(limit=0), "limit is 0"),
        (lambda: made(interleaved="no"), "interleaved is 'no'"),
        (lambda: made(precision="fp8"), "'w4a4', 'w4a8', 'w4a16'"),
        (lambda: made(precision="w4a8", rounding="nearest"), "rounding is 'nearest'"),
        (lambda: made(expert_map=torch.tensor([0, 3])), "expert_map holds 3"),
        (lambda: made(expert_map=torch.ones(3).bool()), "expert_map has dtype torch.bool"),
        (lambda: made(expert_map=IDS), "expert_map has shape"),
        (lambda: setattr(made(), "gate_up_bias", randn(3, 64)), "gate_up_bias cannot be assigned"),
        (lambda: Experts(1025, 32, 32), "num_experts is 1025"),
        (lambda: Experts.from_packed(GATE_UP, *PACKED[1:]), "gate_up has dtype torch.bfloat16"),
        (lambda: Experts.from_packed(*PACKED[:3], None), "down_scale is a NoneType"),
        (lambda: Experts.from_packed(*PACKED[:3], PACKED[1]), r"down_scale has shape \[3, 64, 3\]"),
        (lambda: made()(X[:, :90], IDS, WEIGHTS), r"x has shape \[6, 90\].*\[\.\.\., 96\]"),
        (lambda: made()(X, WEIGHTS, IDS), "topk_ids has dtype torch.float32"),
        (lambda: made()(X, IDS.tolist(), WEIGHTS), "topk_ids is a list"),
        (lambda: made()(X, IDS[:, 0], WEIGHTS), r"topk_ids has shape \[6\]"),
        (lambda: made()(X.view(2, 3, 96), IDS.view(3, 2, 2), WEIGHTS), r"topk_ids has shape \[3"),
        (lambda: made()(X, IDS, WEIGHTS[:5]), r"topk_weights has shape \[5, 2\]"),
        (lambda: made().to("meta")(X, IDS, WEIGHTS), "is on meta"),
        (lambda: f4gemm.warmup(made(), top_k=17), "top_k is 17"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
