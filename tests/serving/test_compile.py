"""The operators, and the public calls under torch.compile and torch.export."""

import itertools

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import f4gemm
from f4gemm import Linear, aiter
from f4gemm.launcher.options import Options
from support.operands import Case
from support.serving import float_linear, randn

N, K = 96, 640
SIZES = (5, 2, 32, 33, 300)  # on and off every padding

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])


@pytest.fixture(autouse=True)
def compiling_twice_is_an_error():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def mlp(device, precision="w4a4"):
    up, down = float_linear(K, K, device=device), float_linear(N, K, device=device, seed=2)
    return f4gemm.quantize_model(nn.Sequential(up, nn.ReLU(), down), precision=precision)


@devices
def test_opcheck(device):
    case, op = Case(5, N, K, device, padding=0), torch.ops.f4gemm
    floats, packed = (case.a, None), (case.packed, case.a_scale)
    weights = case.b, case.b_scale
    for operator, arguments in [
        (op.linear, (case.a, *weights, case.bias, N, "even", False)),
        (op.linear, (case.a, *weights, None, N, "even", True, "w4a16")),
        (op.gemm, (*floats, *weights, case.bias)),
        (op.gemm, (*packed, *weights, None)),
        (op.gemm_into, (*floats, *weights, case.bias, case.out().zero_())),
        (op.quantize, (case.a, True, "up")),
        (op.quantize, (case.a.view(5, 1, K), False, "even")),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_opcheck_with_every_option_and_a_gradient():
    case = Case(5, 90, K)
    a = case.a.view(1, 5, K).requires_grad_()
    options = "up", None, None, torch.float16, 90, False, False, 0.5, 2.0, True
    arguments = a, None, case.plain_b, case.plain_b_scale, case.bias, *options
    report = torch.library.opcheck(torch.ops.f4gemm.gemm.default, arguments)
    assert set(report.values()) == {"SUCCESS"}


def test_the_schema_follows_options():
    declared = {a.name: a.default_value for a in torch.ops.f4gemm.gemm.default._schema.arguments}
    fields = [item for item in Options._field_defaults.items() if item[0] != "names"]
    assert list(declared.items())[5:] == fields


@devices
def test_one_graph_serves_every_m(device, precision):
    model = mlp(device, precision)
    fast = compiled(model, dynamic=True)
    for m in SIZES:
        x = randn(m, K, seed=m, device=device)
        assert torch.equal(fast(x), model(x))


def test_inductor_calls_the_kernels(emulated):
    """With nothing between the layers, Inductor needs no C++ compiler."""
    model = mlp("cpu")[::2]
    fast = compiled(model, "inductor", dynamic=True)
    for m in (5, 33):
        x, before = randn(m, K), len(emulated.executed)
        result = fast(x)
        assert len(emulated.executed) >= before + 2
        assert torch.equal(result, model(x))


@pytest.mark.hopper
def test_inductor_with_its_own_kernels_and_cuda_graphs():
    model, options = mlp("cuda"), {"triton.cudagraphs": True, "compile_threads": 1}
    fast = compiled(model, "inductor", dynamic=True, options=options)
    with torch.no_grad():
        for seed, m in enumerate((5, 5, 5, 33, 33, 33, 5)):  # warms, records, replays
            x = randn(m, K, seed=seed, device="cuda")
            assert torch.equal(fast(x), model(x))


def quantize_then_gemm(x, case):
    values, scales = aiter.get_hip_quant(aiter.QuantType.per_1x32)(x, shuffle=True)
    stale = x.new_empty((len(x) + 31) // 32 * 32, N)
    return aiter.gemm_a4w4(values, case.b.view(values.dtype), scales, case.b_scale, stale)


def into_padded_out(x, case):
    values, scales = f4gemm.quantize(x, shuffle=True)
    out = x.new_zeros(len(x) + 3, N)
    return f4gemm.gemm_a4w4_asm(values, case.b, scales, case.b_scale, out, "", case.bias, 0.5, 2.0)


def unshuffled(x, case):
    values, scales = aiter.dynamic_mxfp4_quant(x)
    y = x.new_empty(len(x), N)
    aiter.gemm_afp4wfp4(values, case.plain_b, scales, case.plain_b_scale, x.dtype, y)
    return y


def with_options(x, case):
    out = x.new_empty(len(x), N - 3, dtype=torch.float32)
    return f4gemm.quant_gemm(x, case.b, case.b_scale, case.bias[:-3], out=out, rounding="floor")


@pytest.mark.parametrize("call", [quantize_then_gemm, into_padded_out, unshuffled, with_options])
def test_calls_compile_whole_and_once(call):
    case = Case(1, N, K)
    fast = compiled(call, dynamic=True)
    for m in SIZES:
        x = randn(m, K, seed=m)
        assert torch.equal(fast(x, case), call(x, case))


def test_an_unbacked_m_serves_one_row_too():
    layer = Linear.from_float(float_linear(25, 50))
    fast = compiled(layer)
    for m in (4, 1, 7):
        x = randn(m, 50)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        assert torch.equal(fast(x), layer(x))


def test_a_recompilation_would_be_noticed():
    fast = compiled(Linear(64, 16), "eager", dynamic=False)
    fast(randn(4, 64))
    with pytest.raises(torch._dynamo.exc.RecompileError):
        fast(randn(5, 64))


def test_an_ignored_bias_warns_without_breaking_the_graph():
    case = Case(4, N, K)
    fast = compiled(f4gemm.gemm_a4w4)
    with pytest.warns(f4gemm.F4gemmWarning, match="beta is 0"):
        case.check(fast(*case.quantized, case.bias))


def test_a_bad_argument_is_still_our_error():
    case = Case(4, N, K)
    fast = compiled(f4gemm.quant_gemm)
    with pytest.raises(f4gemm.ArgumentError, match="b_scale has shape"):
        fast(case.a, case.b, case.plain_b_scale)


def test_make_fx_records_the_layer_and_not_its_result():
    model = mlp("cpu")
    graph = make_fx(model)(randn(5, K))
    assert torch.equal(graph(randn(5, K, seed=9)), model(randn(5, K, seed=9)))


def test_export(precision):
    model, rows = mlp("cpu", precision), torch.export.Dim("rows")
    program = torch.export.export(model, (randn(5, K),), dynamic_shapes=[{0: rows}])
    assert torch.equal(program.module()(randn(40, K)), model(randn(40, K)))


class Holder(nn.Module):
    """Multiplies by the weight that it is given, or else by its own."""

    def __init__(self, w=None):
        super().__init__()
        self.w = w

    def forward(self, x, w=None):
        return f4gemm.linear(x, w or self.w, precision="w4a16")


@devices
@pytest.mark.parametrize(("n", "k"), [(N, K), (25, 50)])
def test_linear_compiles_whole_and_once(device, n, k):
    first, second = (f4gemm.pack(randn(n, k, seed=seed, device=device)) for seed in (1, 2))
    bias = randn(n, device=device)

    def into(x):
        out = x.new_empty(len(x), n, dtype=torch.float32)
        return f4gemm.linear(x, first, bias, precision="w4a8", out=out)

    for call, arguments in (
        (f4gemm.linear, [[first], [second]]),
        (Holder(first), [[]]),
        (into, [[]]),
    ):
        fast = compiled(call, dynamic=True)
        for m, rest in itertools.product(SIZES, arguments):
            x = randn(m, k, seed=m, device=device)
            assert torch.equal(fast(x, *rest), call(x, *rest))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("as_argument", [False, True])
def test_linear_exports_and_the_program_can_be_saved(as_argument, strict, tmp_path):
    w, other = (f4gemm.pack(randn(25, 50, seed=seed)) for seed in (1, 2))
    model, x, shapes = (
        Holder(None if as_argument else w),
        randn(5, 50),
        torch.export.ShapesCollection(),
    )
    shapes[x] = {0: torch.export.Dim("rows")}
    inputs = (x, w) if as_argument else (x,)
    program = torch.export.export(model, inputs, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "program.pt2")
    inputs = (randn(40, 50), other)[: len(inputs)]
    assert torch.equal(
        torch.export.load(tmp_path / "program.pt2").module()(*inputs), model(*inputs)
    )


def test_a_name_first_used_inside_a_compiled_function(monkeypatch):
    monkeypatch.delitem(vars(f4gemm), "quantize", raising=False)  # as before its lazy import
    fast = compiled(lambda x: f4gemm.quantize(x))
    assert fast(torch.ones(1, 32))[1].item() == 125


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["dense", "grouped"])
def test_a_missing_gradient_gets_one_warning_and_inference_none(kind, compiled, recwarn):
    weight, ends = torch.randn(2, 32, 32), torch.tensor([1, 3], dtype=torch.int32)
    one, stack = f4gemm.pack(weight[0]), f4gemm.pack(weight)

    def block(h):
        return h + (
            f4gemm.linear(h, one) if kind == "dense" else f4gemm.grouped_linear(h, stack, ends)
        )

    def warnings_so_far():
        return sum("requires a gradient" in str(each.message) for each in recwarn)

    run = torch.compile(block, backend="aot_eager", fullgraph=True) if compiled else block
    h = torch.randn(3, 32, requires_grad=True)
    with torch.no_grad():
        expected = run(h)
    assert warnings_so_far() == 0
    torch._dynamo.reset()
    for _ in range(2):
        result = run(h)
        result.sum().backward()
    assert warnings_so_far() == 1
    assert torch.equal(result, expected) and torch.equal(h.grad, torch.full_like(h, 2))
