// The activation between an expert's two GEMMs. In a tile, GATE_RUN rows of the gate and as many of
// the up projection take turns.
#pragma once
#include "args.cuh"

constexpr u32 RUN = GATE_RUN ? GATE_RUN : 1;  // kernels with no gate compile this too

// The column of the intermediate result that a gate's row gives, and back.
DEVICE u32 hidden_column(u32 row) { return row / (2 * RUN) * RUN + row % RUN; }
DEVICE u32 gate_row(u32 column) { return column / RUN * (2 * RUN) + column % RUN; }

DEVICE float times_sigmoid(float x, float of) {
  constexpr float LOG2_E = 1.442695041f;
  return __fdividef(x, 1 + fast_exp2(of * -LOG2_E));
}

DEVICE float gated(const Args& args, float gate, float up) {
  const float first = args.gating_first, second = args.gating_second;
  gate = clamp_above(gate, args.limit), up = clamp_magnitude(up, args.limit);
  switch (ACTIVATION) {
    case GELU_TANH:  // (1 + tanh(x)) / 2 is sigmoid(2x)
      return times_sigmoid(gate, gate * (1.5957691f + 0.07135482f * gate * gate)) * up;
    case SWIGLU_OAI:
      return times_sigmoid(gate, first * gate) * (up + second);
    case SITU:
      return times_sigmoid(first * tanhf(gate / first), gate) * second * tanhf(up / second);
    default:
      return times_sigmoid(gate, gate) * up;
  }
}
