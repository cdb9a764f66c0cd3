"""The Hopper kernels for experts, by name. tests/launcher/test_experts.py tries the selector's."""

import math
from typing import NamedTuple

import pytest
import torch

import f4gemm
from f4gemm.gpus.hopper.experts.family import FAMILIES
from f4gemm.launcher.experts import ops
from f4gemm.launcher.experts.validate import GroupedTensors, StackOptions
from support.experts import Layer, as_multiplied, random_routing, random_stack


class Route(NamedTuple):
    kernel: str
    precision: str
    dtype: torch.dtype = torch.bfloat16
    gate_first: bool = False
    activation: str = "silu"

    def __str__(self):
        return f"{self.kernel}-{self.precision}-{str(self.dtype).removeprefix('torch.')}"

    def layer(self, *sizes, **settings):
        settings |= {"precision": self.precision, "activation": self.activation, "limit": 2.5}
        return Layer.random(*sizes, bias=True, **settings)

    def on(self, layer, device):
        return layer.on(device, kernel=self.kernel, gate_first=self.gate_first)

    def check(self, layer, device, ids, weights):
        x = layer.tokens(len(ids), self.dtype)
        layer.check(self.on(layer, device)(x, ids, weights), x, ids, weights)


# Between them: each main loop with one phase and with two, and each order of the gate's rows.
SORTED = [
    Route("sorted16_8x64_k1_d3", "w4a4", gate_first=True, activation="situ"),
    Route("sorted16_128x256_k1_d4", "w4a16", torch.float16, activation="swiglu_oai"),
    Route("sorted8_96x256_k1_d3", "w4a8", torch.float32, gate_first=True),
]
SLOTS = [
    Route("slots_8x64_k4_d2", "w4a16", torch.float16, gate_first=True, activation="gelu_tanh"),
    Route("slots_8x32_k8_d2", "w4a8"),
]


def lopsided(tokens, experts, top_k):
    """The first experts fill several tiles, the next take each width, and the last get nothing."""
    draw, popularity = torch.Generator().manual_seed(0), 0.55 ** torch.arange(experts - 1.0)
    ids = torch.multinomial(popularity, tokens * top_k, True, generator=draw).view(tokens, top_k)
    return ids.int(), random_routing(tokens, experts, top_k)[1]


@pytest.mark.parametrize("route", SORTED, ids=str)
def test_sorted_tiles_of_every_width(device, route):
    tokens = 40 if "_8x" in route.kernel else 190
    route.check(route.layer(7, 288, 96), device, *lopsided(tokens, 7, 2))


@pytest.mark.parametrize("route", SLOTS, ids=str)
def test_slots(device, route):
    ids, weights = random_routing(2, 12, 9)
    ids[0, 4], weights[0, 4] = -1, math.nan
    route.check(route.layer(12, 1056, 160), device, ids, weights)


@pytest.mark.hopper
@pytest.mark.parametrize(
    "route",
    [Route(t.name, precision) for f in FAMILIES for t in f.tiles for precision in f.precisions[1:]],
    ids=str,
)
def test_every_tile(route):
    tokens = 5 if route.kernel.startswith("slots") else 700
    route.check(route.layer(9, 1312, 416), "cuda", *lopsided(tokens, 9, 3))


@pytest.mark.parametrize("route", [SORTED[0], SLOTS[1]], ids=str)
def test_many_experts_behind_a_map(device, route):
    """More experts than a block has threads, and more slots if they are sorted."""
    expert_map = torch.randperm(330, generator=torch.Generator().manual_seed(0)).int() - 20
    ids, weights = random_routing(2 if route in SLOTS else 140, 350, 2)
    ids = ids.long() // 9 * 9
    ids[0, 0] += 1 << 32
    route.check(route.layer(290, 32, 32, expert_map=expert_map), device, ids, weights)


@pytest.mark.parametrize("route", SORTED[::2], ids=str)
def test_a_grouped_gemm(device, route):
    ends, weight = [5, -1, 5, 120, 60, 131], random_stack(6, 70, 288, 0)
    a = torch.randn(140, 288, generator=torch.Generator().manual_seed(0)).to(route.dtype)
    expected, values = torch.zeros(140, 70).double(), as_multiplied(a, route.precision)
    for expert, rows in ((0, slice(5)), (3, slice(5, 120)), (5, slice(120, 131))):
        expected[rows] = values[rows] @ weight[expert].double().T
    w = f4gemm.pack(weight)
    tensors = a, torch.tensor(ends).int(), w._values, w._scales
    tensors = GroupedTensors(*(each.to(device) for each in tensors))
    result = ops.grouped(tensors, StackOptions(70, route.precision, kernel=route.kernel)).cpu()
    assert (result - expected).norm() < 2e-3 * expected.norm()
    assert not result[131:].any()


@pytest.mark.hopper
@pytest.mark.parametrize("route", SORTED + SLOTS, ids=str)
def test_a_graph_of_layers_follows_new_routing_with_the_same_bits(route):
    """Launches start early, and some read the routing early. Rows are sorted by atomics."""
    layer, tokens = route.layer(8, 512, 256), 3 if route in SLOTS else 300
    call = route.on(layer, "cuda")
    first = layer.tokens(tokens, route.dtype).cuda()
    scores = torch.empty(6, tokens, 8, device="cuda")

    def chain(between):
        x = first
        for each in scores.normal_() if between else scores:
            weights, ids = each.topk(3)
            x = call(x, ids, weights)
            between and between()
        return x

    chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(None)
    for _ in range(10):
        expected = chain(torch.cuda.synchronize)
        graph.replay()
        assert expected.isfinite().all() and torch.equal(result, expected)


@pytest.mark.hopper
@pytest.mark.parametrize("tokens", [1, 200])
def test_an_expert_past_four_gigabytes(tokens):
    layer, experts = Layer.random(1, 4096, 2048), 600
    one = layer.module("cuda")
    stacks = [each.cuda() for w in (layer.gate_up, layer.down) for each in f4gemm.pack(w).unpack()]
    wide = [torch.cat([each.new_zeros(experts - 1, *each.shape[1:]), each]) for each in stacks]
    many = f4gemm.Experts.from_packed(*wide, precision=layer.precision)
    x, ids = layer.tokens(tokens).cuda(), torch.zeros(tokens, 1, dtype=torch.int32, device="cuda")
    weights = torch.ones(tokens, 1, device="cuda")
    torch.testing.assert_close(
        many(x, ids + experts - 1, weights), one(x, ids, weights), rtol=2**-7, atol=2e-2
    )
