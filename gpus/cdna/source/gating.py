"""The gated activations, as `quant/activations.py` defines them. One is chosen at run time."""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from f4gemm.gpus.cdna.source import hardware
from f4gemm.quant.activations import Gating

SILU = gl.constexpr(Gating("silu").code)
GELU_TANH = gl.constexpr(Gating("gelu_tanh").code)
SWIGLU_OAI = gl.constexpr(Gating("swiglu_oai").code)
SITU = gl.constexpr(Gating("situ").code)

LOG2_E = gl.constexpr(math.log2(math.e))
GELU_SLOPE = gl.constexpr(2 * math.sqrt(2 / math.pi))


@gluon.jit
def gated(gate, up, activation, first, second, limit):
    # Comparisons keep a NaN, which `minimum` would replace with the limit.
    gate = gl.where(gate > limit, limit, gate)
    up = gl.where(up > limit, limit, gl.where(up < -limit, -limit, up))
    # Each activation is `gate * sigmoid(switch) * up`, after its own changes to the three.
    switch = gate
    if activation == GELU_TANH:
        switch = GELU_SLOPE * (gate + 0.044715 * gate * gate * gate)
    elif activation == SWIGLU_OAI:
        switch, up = first * gate, up + second
    elif activation == SITU:
        gate, up = _bounded(gate, first), _bounded(up, second)
    return gate * _sigmoid(switch) * up


@gluon.jit
def _sigmoid(x):
    return hardware.reciprocal(1 + hardware.exp2(x * -LOG2_E))


@gluon.jit
def _bounded(x, bound):
    """`bound * tanh(x / bound)`. Near 0 the sigmoid's form cancels, so a series takes over."""
    ratio = x * hardware.reciprocal(gl.zeros_like(x) + bound)
    square = ratio * ratio
    series = x * (1 + square * (square * (2 / 15) - 1 / 3))
    return gl.where(square < 1 / 64, series, bound * (2 * _sigmoid(2 * ratio) - 1))
