"""The Hopper kernels: every tile, and the data that strains bf16 and fp8.

Tests that take `device` also run without a GPU, on the kernels' source compiled for the CPU.
"""

import math
from typing import NamedTuple

import pytest
import torch

import f4gemm
from f4gemm.gpus import HOPPER
from f4gemm.gpus.hopper import launches
from f4gemm.gpus.hopper.family import FAMILIES
from f4gemm.launcher import calls
from f4gemm.launcher.backends import driver_for
from f4gemm.launcher.bind import bind
from f4gemm.launcher.options import Options
from f4gemm.plan.config import Config
from f4gemm.plan.launches import Plan
from f4gemm.quant import format, layouts
from support.operands import Case, Guards, exact_product


class Route(NamedTuple):
    kernel: str
    splits: int
    precision: str = "w4a4"
    dtype: torch.dtype = torch.bfloat16

    def __str__(self):
        return f"{self.kernel}-{self.precision}-{str(self.dtype).removeprefix('torch.')}"

    @property
    def tile(self):
        return HOPPER.resolve(self.kernel)[0].parse(self.kernel)

    def options(self, **others):
        return Options(kernel=self.kernel, splits=self.splits, precision=self.precision, **others)

    def case(self, m, n, k, device):
        return Case(m, n, k, device, dtype=self.dtype, precision=self.precision)

    def exact(self, a, codes, scales):
        return exact_product(a.to(self.dtype), codes, scales, self.precision)


# Between them: each main loop, both ways of cutting K, and the epilogue of one phase and of two.
ROUTES = [
    Route("fused_16x64_k8_d2", 2),
    Route("wgmma_32x128_k2_d8", 3),
    Route("wgmma_24x192_k1_d3", 1),
    Route("wgmma_112x256_k1_d3", 1),
    Route("wgmma_32x128_k2_d8", 1, "w4a8", torch.float16),
    Route("fused_16x64_k4_d1", 2, "w4a16", torch.float16),
    Route("wide_16x64_k3_d12", 2, "w4a16", torch.float16),
    Route("direct_128x256_k1_d4", 1, "w4a16"),
    Route("direct_64x128_k1_d8", 3, "w4a16", torch.float16),
]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def integers(low, high, *shape, seed=0):
    return torch.randint(low, high + 1, shape, generator=torch.Generator().manual_seed(seed))


def weights(n, k):
    return format.quantize(normal(n, k, seed=1), "even")


@pytest.fixture(params=ROUTES, ids=str)
def route(request):
    return request.param


@pytest.fixture
def run(route, device):
    def multiply(a, codes, scales):
        operands = a.to(route.dtype), layouts.shuffle_weight(codes), layouts.shuffle_scales(scales)
        a, b, b_scale = (tensor.to(device) for tensor in operands)
        return calls.gemm(a, None, b, b_scale, None, None, route.options()).cpu()

    return multiply


@pytest.fixture
def exact(route):
    return route.exact


def relative_error(result, expected):
    return (result.double() - expected).norm() / expected.norm()


def check_ragged_shapes(route, device):
    tokens = route.tile.tokens
    for m, n, k, splits in [(1, 4, 32, 1), (tokens + 3, 300, 1312, 1), (5, 132, 4384, 7)]:
        case, guards = route.case(m, n, k, device), Guards()
        out = guards.place(case.out(), gap=-n % 8, output=True)
        a, b, b_scale = guards.place(case.a, gap=8), *map(guards.place, case.floats[1:])
        calls.gemm(a, None, b, b_scale, None, out, route._replace(splits=splits).options())
        case.check(out)
        guards.check()


def test_ragged_shapes(device, route):
    check_ragged_shapes(route, device)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "route",
    [
        Route(tile.name, 1, precision)
        for family in FAMILIES
        for tile in family.tiles
        for precision in family.precisions
        if tile.kind != "wide" or precision == "w4a16"  # the others differ only in their staging
    ],
    ids=str,
)
def test_every_tile(route):
    check_ragged_shapes(route, "cuda")


@pytest.mark.parametrize(
    "route",
    [
        Route("fused_16x64_k4_d1", 1, "w4a8"),
        Route("fused_16x64_k4_d1", 1, "w4a16", torch.float32),
        Route("wide_32x192_k1_d5", 1, "w4a16", torch.float32),
        Route("wgmma_32x128_k2_d8", 1, "w4a8", torch.float32),
        Route("wide_96x128_k1_d6", 1, "w4a4", torch.float16),
    ],
    ids=str,
)
def test_other_input_types(device, route):
    check_ragged_shapes(route, device)


def test_every_option_at_once(device, route):
    case = route.case(19, 75, 800, device)
    out, bias = case.out(torch.float32), normal(19, 75).half().to(device)
    options = route.options(b_shuffled=False, scales_shuffled=False, alpha=0.3, beta=-2.0)
    a = (case.packed, case.plain_a_scale) if route.precision == "w4a4" else (case.a, None)
    plain = *a, case.plain_b, case.plain_b_scale
    case.check(calls.gemm(*plain, bias, out, options), alpha=0.3, beta=-2.0, bias=bias)


@pytest.mark.parametrize(("kind", "precision"), [("wgmma", "w4a4"), ("direct", "w4a16")])
def test_blocks_that_take_several_tiles(device, kind, precision):
    tokens, n = (128, 2576) if device == "cuda" else (8, 272)
    route = Route(f"{kind}_{tokens}x256_k1_d3", 1, precision)
    case = route.case(17 * tokens - 5, n, 544, device)  # two bands of tiles
    case.check(calls.gemm(case.a, None, case.b, case.b_scale, None, None, route.options()))


@pytest.mark.parametrize("outliers", [0, 1, 8, 40, 400])
def test_activation_outliers(run, exact, outliers):
    a, b = normal(64, 4096), weights(256, 4096)
    a[:, integers(0, 4095, outliers)] *= 1000
    assert relative_error(run(a, *b), exact(a, *b)) < 2e-3


@pytest.mark.parametrize("varies", [(256, 1), (1, 64), (256, 64)], ids=["row", "column", "block"])
def test_weight_scales_over_40_binades(run, exact, varies):
    a, (codes, _) = normal(40, 2048), weights(256, 2048)
    scales = integers(107, 147, *varies).expand(256, 64).to(torch.uint8)
    assert relative_error(run(a, codes, scales), exact(a, codes, scales)) < 2e-3


@pytest.mark.parametrize("span", [12, 13, 14, 100])
def test_small_blocks_count_when_the_other_operand_is_large(run, exact, route, span):
    """Every block adds as much as any other, so none can be dropped. e5m2 ends at a span of 13."""
    if route.dtype == torch.float16:
        span = min(span, 13)
    if (route.precision, route.tile.kind) == ("w4a8", "wgmma"):
        span = min(span // 3, 4)  # a token has one scale, under which e4m3 spans 2^14
    shift = integers(-span, span, 1, 32)
    a = (normal(40, 32, 32) * torch.exp2(-shift.float()).unsqueeze(-1)).flatten(1)
    codes, scales = weights(256, 1024)
    scales = (scales + shift).to(torch.uint8)
    assert relative_error(run(a, codes, scales), exact(a, codes, scales)) < 2e-3


@pytest.mark.parametrize("route", ROUTES[1:4], ids=str)
def test_tiny_activation_blocks_are_left_out_only_where_they_cannot_show(run, exact):
    """Token 1 spans 200 binades. Token 2's large block meets zeros, and token 3's in some rows."""
    a, w = normal(20, 1024), normal(80, 1024, seed=1)
    a[:, 256:384] *= 2e-9
    a[1] *= torch.exp2(integers(-100, 100, 32).float()).repeat_interleave(32)
    a[2, 32:64] *= 2.0**40
    a[3, 992:] *= 2.0**40
    w[:, 32:64], w[:40, 992:] = 0, 0
    b = format.quantize(w, "even")
    result, expected = run(a, *b).double(), exact(a, *b)
    typical = expected.square().mean(1, keepdim=True).sqrt()
    assert ((result - expected).abs() <= 2**-8 * expected.abs() + 2**-9 * typical).all()
    assert relative_error(result[3, :32], expected[3, :32]) < 4e-3


@pytest.mark.parametrize(("cancel", "fp8_share"), [(True, 2**-10), (False, 2**-5)])
def test_errors_beside_outliers_are_within_the_stated_bound(run, exact, route, cancel, fp8_share):
    """The fp8 tensor cores cut each product off 14 bits below the largest that they have met.

    That shows where outliers cancel, and most of all where the small products have one sign.
    """
    a, w = normal(24, 1024), normal(128, 1024, seed=1)
    if cancel:
        a[:, 5], a[:, 200] = 1000, -1000
        w[:, 192:224] = w[:, :32].roll(3, 1)
    else:
        a, w = a.abs(), w.abs()
        a[:, ::256] = torch.exp2(torch.arange(24) % 8 + 8.0)[:, None]
    b = format.quantize(w, "even")
    expected, sizes = exact(a, *b), exact(a.abs(), b[0] & 0x77, b[1])
    share = fp8_share if route.tile.kind == "wgmma" else 2**-15
    assert ((run(a, *b) - expected).abs() <= 2**-8 * expected.abs() + share * sizes).all()


def test_every_weight_scale(run, exact):
    """One-hot tokens pick single weights out, so every result is exact."""
    codes = weights(256, 768)[0]
    scales = (torch.arange(256)[:, None] % 253).expand(256, 24).to(torch.uint8)
    a = torch.eye(768)[::19]
    result = run(a, codes, scales)
    assert torch.equal(result.double(), exact(a, codes, scales))


def test_every_activation_scale(run, exact, route):
    low, high = (-24, 13) if route.dtype == torch.float16 else (-128, 122)
    if route.precision == "w4a8":
        low = max(low, -100)  # a token's scale is at least 2^-113
    a = normal(high - low, 768) * torch.exp2(torch.arange(low, high))[:, None]
    if route.precision == "w4a8":  # within 2^14 of the token's largest
        a = a.where(a.abs() > a.abs().amax(1, keepdim=True) / 2**13, 0)
    codes = format.quantize(torch.eye(768)[::3], "even")
    result = run(a, *codes)
    assert torch.equal(result, exact(a, *codes).bfloat16())


def test_nan_reaches_its_row_or_column_and_nothing_else(run, exact, route):
    a, (codes, scales) = normal(20, 1024), weights(256, 1024)
    expected = exact(a, codes, scales)
    a[3, 700], a[9, 0] = math.nan, -math.inf
    codes[40, 80:96], scales[40, 5], scales[255, 31] = 0, 255, 255
    result = run(a, codes, scales)
    poisoned = torch.zeros(20, 256, dtype=torch.bool)
    poisoned[[3, 9]] = poisoned[:, [40, 255]] = True
    if route.precision == "w4a16":  # which leaves an infinity as it is
        result[9] = result[9].where(result[9].isfinite(), math.nan)
    assert torch.equal(result.isnan(), poisoned)
    assert relative_error(result[~poisoned], expected[~poisoned]) < 2e-3


def test_all_zero_blocks(run, exact):
    a, w = normal(20, 1024), normal(256, 1024, seed=1)
    a[:, 64:128], a[7], w[:, 512:544], w[100] = 0, 0, 0, 0
    b = format.quantize(w, "even")
    result = run(a, *b)
    assert relative_error(result, exact(a, *b)) < 2e-3
    assert not result[7].any() and not result[:, 100].any()


@pytest.mark.hopper
def test_the_same_bits_on_every_run(route):
    a = (normal(48, 4096) * normal(48, 4096, seed=2).exp()).to("cuda", route.dtype)
    b = weights(2048, 4096)
    b, b_scale = layouts.shuffle_weight(b[0]).cuda(), layouts.shuffle_scales(b[1]).cuda()
    options = route.options(out_dtype=torch.float32)
    results = [calls.gemm(a, None, b, b_scale, None, None, options) for _ in range(50)]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.hopper
def test_a_call_waits_for_the_one_that_feeds_it(route):
    """Kernels start early, and a graph lets them. Each must still see its predecessor's output."""
    codes, scales = format.quantize(normal(1024, 1024) / 32, "even")
    b, b_scale = layouts.shuffle_weight(codes).cuda(), layouts.shuffle_scales(scales).cuda()
    first, options = normal(16, 1024).to("cuda", route.dtype), route.options(out_dtype=route.dtype)

    def chain(between):
        x = first
        for _ in range(12):
            x = calls.gemm(x, None, b, b_scale, None, None, options)
            between()
        return x

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, expected)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("between", "early_starts"),
    [(lambda x: x, 2), (torch.neg, 0), (torch.clone, 0)],
    ids=["nothing", "a kernel", "a copy"],
)
def test_in_a_graph_a_short_call_starts_early_only_behind_ours(between, early_starts):
    from cuda.bindings import driver

    x = torch.randn(4, 512, dtype=torch.bfloat16, device="cuda")
    weight = f4gemm.pack(torch.randn(512, 512, device="cuda") / 20)

    def chain(x):
        for _ in range(3):
            x = f4gemm.linear(between(x), weight)
        return x

    expected, graph = chain(x), torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        result = chain(x)
    edges_of = getattr(driver, "cuGraphGetEdges_v2", driver.cuGraphGetEdges)
    *_, edges, count = edges_of(graph.raw_cuda_graph(), 8)
    assert sum(edge.type for edge in edges[:count]) == early_starts
    graph.replay()
    assert torch.equal(result, expected)


@pytest.mark.parametrize("rounding", ["even", "up", "floor"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_quantize_equals_torch_byte_for_byte(device, dtype, rounding):
    bits = torch.arange(-32768, 32768, dtype=torch.int32)
    if dtype == torch.float32:  # on, just above and well above each bf16
        every = torch.cat([(bits << 16 | low) for low in (0, 1, 0x8000)]).view(dtype)
    else:
        every = bits.short().view(dtype)
    # In order, neighbours share a block; interleaved, a block spans four binades.
    blocks = every.view(-1, 32), every.view(-1, 32, 16).transpose(1, 2).reshape(-1, 32)
    alone = torch.nn.functional.pad(every[:, None], (0, 31))
    x = torch.cat([*blocks, alone])[:: 1 if device == "cuda" else 13]
    x = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % 11)).view(-1, 11 * 32)
    codes, scales = format.quantize(x, rounding)
    for shuffle in (False, True) if device == "cuda" else (rounding == "even",):
        got = f4gemm.quantize(x.to(device), shuffle=shuffle, rounding=rounding)
        assert torch.equal(got[0].cpu(), codes)
        assert torch.equal(got[1].cpu(), layouts.shuffle_scales(scales) if shuffle else scales)


@pytest.mark.hopper
def test_a_refused_launch_names_the_kernel_and_the_cause():
    too_many_threads = launches.launch("read_floor", {}, {}, lambda _: (1, 1, 1), 2048)
    driver = driver_for(torch.empty(0, device="cuda").device)
    run = bind(Plan(Config("read_floor"), range(1, 2), {}, {}, (too_many_threads,)), driver)
    with pytest.raises(f4gemm.Error, match=r"launching f4gemm_read_floor failed with CUDA_ERROR_"):
        run(1, ())
