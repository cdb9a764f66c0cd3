// The way out for operands that e5m2 cannot hold: one warp redoes 8 tokens in bf16, from the
// original bytes. Slow, small, and right for any values below 2^128.
#pragma once
#include "activations.cuh"

// Lane (g, t) gets sums[i][j] of row lane_row + i and token first_token + 2t + j, over every
// `stride`-th step of [first_step, end_step).
template <int COUNT>
DEVICE void exact_sums(const Args& args, float (&sums)[COUNT][2], int first_token, int lane_row,
                       int first_step, int end_step, int stride) {
  constexpr int BATCH = 4 / COUNT;  // blocks in flight
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, blocks = args.k / 32;
  const int token = min(first_token + g, args.m - 1);
  UNROLL for (int i = 0; i < COUNT; i++)
    sums[i][0] = sums[i][1] = 0;
  NO_UNROLL for (int step = first_step; step < end_step; step += stride) {
    NO_UNROLL for (int first = step * 8; first < min(step * 8 + 8, blocks); first += BATCH) {
      RawOctet raw[BATCH];
      u32 codes[BATCH][COUNT], scales[BATCH][COUNT];
      UNROLL for (int b = 0; b < BATCH; b++) {
        raw[b] = OctetSource(args, token, (first + b) * 4 + t).load();
        UNROLL for (int i = 0; i < COUNT; i++) {
          const int row = min(lane_row + i, args.n - 1),
                    block = min(first + b, blocks - 1);
          codes[b][i] = load4(weight_piece(args, row, block) + 4 * t);
          scales[b][i] =
              load1(args.b_scale + shuffled_scale_offset(row, block, args.b_scale_stride));
        }
      }
      UNROLL for (int b = 0; b < BATCH; b++) {
        if (first + b >= blocks) break;
        const uint4 a = to_mma_operand(raw[b]);
        UNROLL for (int i = 0; i < COUNT; i += 2) {
          u32 upper[4], lower[4];
          decode_any_scale(codes[b][i], scales[b][i], upper);
          decode_any_scale(codes[b][i + 1], scales[b][i + 1], lower);
          mma_bf16(sums[i], upper, lower, a.x, a.y);
          mma_bf16(sums[i], upper + 2, lower + 2, a.z, a.w);
        }
      }
    }
  }
}
