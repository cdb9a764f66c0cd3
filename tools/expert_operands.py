"""Random expert layers and routings for the commands, and their result in float64."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from f4gemm.quant import reference
from f4gemm.quant.activations import Gating
from f4gemm.quant.constants import WEIGHT_TILE_ROWS, Precision
from f4gemm.quant.format import quantize
from f4gemm.serving.weights import shuffled
from f4gemm.tools.operands import random_matrix


class Routing(NamedTuple):
    ids: Tensor  # int32 [tokens, top_k]
    weights: Tensor  # float32


class Stack(NamedTuple):
    """As a checkpoint holds it: [experts, N, K / 2] and [experts, N, K / 32]."""

    values: Tensor
    scales: Tensor

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def alternating(self, run: int) -> "Stack":
        """From all the gate's rows first, to `run` of the gate's and `run` of up's in turn."""
        runs = (torch.unflatten(each, 1, (2, -1, run)) for each in self)
        return Stack(*(each.transpose(1, 2).flatten(1, 3) for each in runs))

    def shuffled(self) -> tuple[Tensor, Tensor]:
        weight = shuffled(*self)
        return weight._values, weight._scales

    def product(self, a: Tensor, expert: int, precision: Precision) -> Tensor:
        values, scales = self.values[expert], self.scales[expert]
        return reference.quant_gemm(a, values, scales, precision=precision, dtype=torch.float64)


class Layer(NamedTuple):
    """SiLU, with no bias. All the gate's rows come first."""

    gate_up: Stack
    down: Stack

    @property
    def experts(self) -> int:
        return len(self.down.values)

    @property
    def nbytes(self) -> int:
        return self.gate_up.nbytes + self.down.nbytes

    def shuffled(self) -> tuple[Tensor, ...]:
        return *self.gate_up.alternating(WEIGHT_TILE_ROWS).shuffled(), *self.down.shuffled()

    def result(self, x: Tensor, routing: Routing, precision: Precision) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float64)
        ids = routing.ids.cpu()
        for expert in torch.unique(ids).tolist():
            token, slot = (index.to(x.device) for index in torch.where(ids == expert))
            gate, up = self.gate_up.product(x[token], expert, precision).chunk(2, -1)
            hidden = reference.gated(gate, up, Gating()).to(x.dtype)
            share = self.down.product(hidden, expert, precision)
            total.index_add_(0, token, share * routing.weights[token, slot, None])
        return total


def random_stack(experts: int, n: int, k: int, seed: int, device: torch.device) -> Stack:
    """Normal, with a variance of 1 / K.

    Each expert is another window of one matrix's rows, so that gigabytes take no time to make.
    """
    rows = quantize(random_matrix(n + experts - 1, k, seed, device) / math.sqrt(k))
    windows = (each.unfold(0, n, 1).mT for each in rows)
    return Stack(*(each.clone(memory_format=torch.contiguous_format) for each in windows))


def random_layer(experts: int, n: int, k: int, device: torch.device) -> Layer:
    """`n` is the intermediate size, and `k` the hidden."""
    return Layer(random_stack(experts, 2 * n, k, 1, device), random_stack(experts, k, n, 2, device))


def random_routings(
    tokens: int, experts: int, top_k: int, skewed: bool, device: torch.device
) -> list[Routing]:
    """One draw, repeated on as many disjoint sets of experts as the layer has room for.

    With `skewed`, the i-th most popular expert is drawn with a weight of 1 / i.
    """
    draw = torch.Generator().manual_seed(0)
    popularity = torch.arange(1.0, experts + 1) ** (-1 if skewed else 0)
    drawn = torch.multinomial(popularity.expand(tokens, -1), top_k, generator=draw)
    chosen, places = torch.unique(drawn, return_inverse=True)
    weights = torch.rand(tokens, top_k, generator=draw).softmax(-1).to(device)
    sets = torch.split(torch.randperm(experts, generator=draw).int(), len(chosen))
    return [Routing(ids[places].to(device), weights) for ids in sets if len(ids) == len(chosen)]
