"""Random expert layers, and their result by a float64 loop that shares no code with the calls."""

import math
from dataclasses import dataclass

import pytest
import torch

import f4gemm
from f4gemm.launcher.experts import ops
from f4gemm.launcher.experts.validate import ExpertsTensors, StackOptions
from f4gemm.quant.activations import gating
from support.serving import activations

# "hip" would run the emulator again on the same bytes; tests/gpus/cdna/test_experts.py covers it.
BACKENDS = ["reference", "emulator", pytest.param("cuda", marks=pytest.mark.hopper)]


def _sigmoid(x):
    return 1 / (1 + torch.exp(-x))


FORMULAS = {
    "silu": lambda g, u: g * _sigmoid(g) * u,
    "gelu_tanh": lambda g, u: (
        g / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) * u
    ),
    "swiglu_oai": lambda g, u: g * _sigmoid(1.702 * g) * (u + 1),
    "situ": lambda g, u: 4 * torch.tanh(g / 4) * _sigmoid(g) * 25 * torch.tanh(u / 25),
}


def random_stack(experts, n, k, seed):
    """Float weights that MXFP4 holds exactly, with scales that differ from block to block."""
    draw = torch.Generator().manual_seed(seed)
    spread = 2.0 ** torch.randint(-1, 2, (experts, n, -(-k // 32)), generator=draw)
    floats = torch.randn(experts, n, k, generator=draw) * spread.repeat_interleave(32, 2)[..., :k]
    return f4gemm.pack(floats / math.sqrt(k)).dequantize()


def as_multiplied(rows, precision):
    """The float64 values that a GEMM at `precision` sees."""
    return activations(rows, precision).to(rows.device)


def random_routing(tokens, experts, top_k, seed=0):
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(seed))
    weights, ids = scores.topk(top_k)
    return ids.int(), weights.softmax(-1)


@dataclass
class Layer:
    gate_up: torch.Tensor  # [E, 2I, H], the gate first
    down: torch.Tensor  # [E, H, I]
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    precision: str = "w4a16"
    activation: str = "silu"
    limit: float | None = None
    expert_map: torch.Tensor | None = None

    @classmethod
    def random(cls, experts, hidden, intermediate, *, bias=False, **settings):
        gate_up = random_stack(experts, 2 * intermediate, hidden, 1)
        down = random_stack(experts, hidden, intermediate, 2)
        draw = torch.Generator().manual_seed(3)
        biases = [torch.randn(w.shape[:2], generator=draw).bfloat16() for w in (gate_up, down)]
        return cls(gate_up, down, *biases * bias, **settings)

    def tokens(self, count, dtype=torch.bfloat16, seed=4):
        draw = torch.Generator().manual_seed(seed)
        return torch.randn(count, self.down.shape[1], generator=draw).to(dtype)

    def expected(self, x, ids, weights, shortfall=0):
        local = ids.long()
        if self.expert_map is not None:
            known = dict(enumerate(self.expert_map.tolist()))
            local = local.clone().apply_(lambda each: known.get(each, -1))
        total = torch.zeros(x.shape, dtype=torch.float64)
        for expert in range(len(self.down)):
            token, slot = torch.where(local == expert)
            both = as_multiplied(x[token], self.precision) @ self.gate_up[expert].double().T
            if self.gate_up_bias is not None:
                both += self.gate_up_bias[expert]
            gate, up = both.chunk(2, -1)
            if self.limit is not None:
                gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
            hidden = (FORMULAS[self.activation](gate, up) * (1 - shortfall)).to(x.dtype)
            result = as_multiplied(hidden, self.precision) @ self.down[expert].double().T
            if self.down_bias is not None:
                result += self.down_bias[expert]
            total.index_add_(0, token, result * weights[token, slot, None].double())
        return total

    def packed(self, gate_first=False):
        """The launcher's tensors from `expert_map` to `down_bias`."""

        def rows(stack):
            runs = stack.unflatten(1, (2, -1, 16))
            return (runs if gate_first else runs.transpose(1, 2)).flatten(1, 3)

        first, second = f4gemm.pack(rows(self.gate_up)), f4gemm.pack(self.down)
        bias = None if self.gate_up_bias is None else rows(self.gate_up_bias)
        held = self.expert_map, first._values, first._scales, bias
        return *held, second._values, second._scales, self.down_bias

    def on(self, device, *, gate_first=False, **options):
        """The launcher's call, as a function of `x`, ids and weights, which it moves there."""

        def moved(tensor):
            return None if tensor is None else tensor.to(device)

        held = [*map(moved, self.packed(gate_first))]
        settings = StackOptions(
            self.down.shape[1],
            self.precision,
            gate_first=gate_first,
            gating=gating(self.activation, self.limit),
            **options,
        )
        return lambda *given: ops.experts(ExpertsTensors(*map(moved, given), *held), settings)

    def module(self, device="cpu", *, interleaved=False, **options):
        """The public layer."""

        def rows(stack):
            if stack is None or not interleaved:
                return stack
            return torch.stack(stack.chunk(2, 1), 2).flatten(1, 2)

        for name in ("down_bias", "precision", "activation", "limit", "expert_map"):
            options.setdefault(name, getattr(self, name))
        options |= {"gate_up_bias": rows(self.gate_up_bias), "interleaved": interleaved}
        return f4gemm.Experts.from_float(rows(self.gate_up), self.down, **options).to(device)

    def check(self, actual, x, ids, weights):
        """In norm, since a last bit of the intermediate can move its quantized value by a step."""
        assert (actual.shape, actual.dtype) == (x.shape, x.dtype)
        expected = self.expected(x, ids, weights)
        error = actual.cpu().double() - expected
        if actual.is_cuda and self.precision == "w4a8":
            # fp8 tensor cores cut sums off at 14 bits, which decides a near tie the other way.
            other = actual.cpu().double() - self.expected(x, ids, weights, 2**-14)
            error = error.where((error.norm(dim=1) <= other.norm(dim=1))[:, None], other)
        whole, each = {"w4a16": (4e-3, 6e-3), "w4a8": (6e-3, 3e-2), "w4a4": (1e-2, 1e-1)}[
            self.precision
        ]
        assert error.norm() <= whole * expected.norm()
        assert (error.norm(dim=1) <= each * expected.norm(dim=1)).all()
