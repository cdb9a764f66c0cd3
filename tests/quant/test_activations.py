import math

import pytest
import torch

from f4gemm import Activation, ArgumentError
from f4gemm.quant.activations import gating
from f4gemm.quant.reference import gated


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (Activation("swiglu_oai", alpha=0, beta=-0.5), 2 * 0.5 * 2.5),
        (
            Activation("situ", beta=1, linear_beta=2),
            math.tanh(2) / (1 + math.exp(-2)) * 2 * math.tanh(1.5),
        ),
    ],
)
def test_constants_are_used(activation, expected):
    gate, up = torch.tensor([2.0, 3.0], dtype=torch.float64)
    assert gated(gate, up, gating(activation)).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gating("relu2"), "'silu', 'gelu_tanh', 'swiglu_oai', 'situ'"),
        (lambda: Activation("silu", alpha=1.702), "'silu' has no constant alpha"),
        (lambda: Activation("situ", beta=0), "beta is 0; pass a positive number"),
        (lambda: Activation("swiglu_oai", alpha=math.nan), "alpha is nan"),
        (lambda: gating("silu", 0), "limit is 0"),
        (lambda: gating("silu", "7"), "limit is '7'"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()
