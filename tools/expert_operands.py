"""Random stacks of experts, layers and routings for the commands, and their results in float64."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from f4gemm.launcher.experts.calls import Tensors
from f4gemm.launcher.experts.validate import ExpertsTensors, GroupedTensors, StackOptions
from f4gemm.quant import reference
from f4gemm.quant.activations import Gating
from f4gemm.quant.constants import WEIGHT_TILE_ROWS, Precision
from f4gemm.quant.evenness import is_uneven
from f4gemm.quant.format import quantize
from f4gemm.serving.weights import shuffled
from f4gemm.tables.shapes import Shape
from f4gemm.tools import timing
from f4gemm.tools.operands import random_matrix

# Of the relative error. A last bit of the intermediate can move its quantized value by a step.
LAYER_TOLERANCE: dict[Precision, float] = {"w4a16": 6e-3, "w4a8": 2e-2, "w4a4": 5e-2}

_ALL = slice(None)


class Routing(NamedTuple):
    ids: Tensor  # int32 [tokens, top_k]
    weights: Tensor  # float32


class Stack(NamedTuple):
    """As a checkpoint holds it: [experts, N, K / 2] and [experts, N, K / 32]."""

    values: Tensor
    scales: Tensor

    @property
    def experts(self) -> int:
        return len(self.values)

    @property
    def n(self) -> int:
        return self.values.shape[1]

    @property
    def k(self) -> int:
        return 2 * self.values.shape[2]

    @property
    def device(self) -> torch.device:
        return self.values.device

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

    def routed(self, routing: Routing) -> tuple[Tensor, ...]:
        """A grouped GEMM's rows are sorted by expert, so only the counts matter."""
        counts = torch.bincount(routing.ids.flatten(), minlength=self.experts)
        return (counts.cumsum(0).int(),)

    def tensors(self, a: Tensor, routed: Sequence[Tensor], shuffled: Sequence[Tensor]) -> Tensors:
        return GroupedTensors(a, *routed, *shuffled)

    def result(
        self, a: Tensor, routing: Routing, precision: Precision, rows: Tensor | slice
    ) -> Tensor:
        parts = torch.tensor_split(a, self.routed(routing)[0].tolist()[:-1])
        products = [self.product(part, e, precision) for e, part in enumerate(parts) if len(part)]
        return torch.cat(products)[rows]

    def product(self, a: Tensor, expert: int, precision: Precision) -> Tensor:
        values, scales = self.values[expert], self.scales[expert]
        return reference.quant_gemm(a, values, scales, precision=precision, dtype=torch.float64)


class Layer(NamedTuple):
    """SiLU, with no bias. All the gate's rows come first."""

    gate_up: Stack
    down: Stack

    @property
    def experts(self) -> int:
        return self.down.experts

    @property
    def k(self) -> int:
        return self.gate_up.k

    @property
    def n(self) -> int:
        """Of the result."""
        return self.down.n

    @property
    def device(self) -> torch.device:
        return self.down.device

    @property
    def nbytes(self) -> int:
        return self.gate_up.nbytes + self.down.nbytes

    def shuffled(self) -> tuple[Tensor, ...]:
        return *self.gate_up.alternating(WEIGHT_TILE_ROWS).shuffled(), *self.down.shuffled()

    def routed(self, routing: Routing) -> tuple[Tensor, ...]:
        return routing

    def tensors(self, x: Tensor, routed: Sequence[Tensor], shuffled: Sequence[Tensor]) -> Tensors:
        (ids, weights), (gate_up, gate_up_scale, down, down_scale) = routed, shuffled
        return ExpertsTensors(
            x, ids, weights, None, gate_up, gate_up_scale, None, down, down_scale, None
        )

    def result(
        self, x: Tensor, routing: Routing, precision: Precision, rows: Tensor | slice
    ) -> Tensor:
        x, ids, weights = x[rows], routing.ids[rows].cpu(), routing.weights[rows]
        total = torch.zeros_like(x, dtype=torch.float64)
        for expert in torch.unique(ids).tolist():
            token, slot = (index.to(x.device) for index in torch.where(ids == expert))
            gate, up = self.gate_up.product(x[token], expert, precision).chunk(2, -1)
            hidden = reference.gated(gate, up, Gating()).to(x.dtype)
            share = self.down.product(hidden, expert, precision)
            total.index_add_(0, token, share * weights[token, slot, None])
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


def random_weights(shape: Shape, device: torch.device) -> Layer | Stack:
    if shape.op == "experts":
        return random_layer(shape.experts, shape.n, shape.k, device)
    return random_stack(shape.experts, shape.n, shape.k, 1, device)


def cold_copies(weights: Layer | Stack, cold_bytes: int) -> list[tuple[Tensor, ...]]:
    count = timing.copy_count(weights.nbytes, cold_bytes, least=1)
    return list(zip(*(timing.copies_of(each, count) for each in weights.shuffled()), strict=True))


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


class Rotation:
    """Calls on random tokens. A turn is a copy of the weights and a routing.

    No two turns share an expert's bytes, so none finds them in a cache.
    """

    def __init__(
        self,
        weights: Layer | Stack,
        copies: Sequence[Sequence[Tensor]],
        tokens: int,
        top_k: int,
        skewed: bool = False,
    ) -> None:
        """`copies` are of `weights.shuffled()`."""
        device = weights.device
        self._weights, self._copies = weights, copies
        first = weights.gate_up if isinstance(weights, Layer) else weights
        self._uneven = is_uneven(first.scales)
        self._routings = random_routings(tokens, weights.experts, top_k, skewed, device)
        self._routed = [weights.routed(routing) for routing in self._routings]
        self.a = random_matrix(tokens, weights.k, 0, device)
        self.turns = len(copies) * len(self._routings)
        chosen = len(torch.unique(self._routings[0].ids))
        self.bytes_read = chosen * weights.nbytes // weights.experts

    def turn(self, turn: int) -> tuple[int, Routing]:
        routing, copy = divmod(turn, len(self._copies))
        return copy, self._routings[routing]

    def arguments(self, precision: Precision, turn: int) -> tuple[Tensors, StackOptions]:
        routing, copy = divmod(turn, len(self._copies))
        tensors = self._weights.tensors(self.a, self._routed[routing], self._copies[copy])
        return tensors, StackOptions(self._weights.n, precision, uneven=self._uneven)

    def buffers(self, turn: int) -> dict[str, Tensor]:
        """A Plan's inputs, by name."""
        tensors, _ = self.arguments("w4a16", turn)
        return {name: each for name, each in tensors._asdict().items() if each is not None}

    def exact(self, precision: Precision, turn: int, tokens: Tensor | slice = _ALL) -> Tensor:
        routing = self.turn(turn)[1]
        return self._weights.result(self.a, routing, precision, tokens)
