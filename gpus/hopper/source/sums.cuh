// The float32 sums that a lane of wgmma.cu holds.
#pragma once
#include "ring.cuh"
#include "wgmma_instruction.cuh"

constexpr int CHUNKS = TOKENS / 8;
using Fragment = float[CHUNKS * 4];  // [8 tokens][2 rows][2 tokens]

struct alignas(4 * LANE_ROWS) RowSums {
  float values[LANE_ROWS];
};

// A lane's sums: its rows by 2 tokens of every chunk of 8 tokens.
struct Sums {
  Fragment of_phase[PHASES];

  DEVICE float& at(int chunk, int row, int token) {
    return of_phase[row / 2][chunk * 4 + row % 2 * 2 + token];
  }

  // Calls `put(token, the sums of the lane's rows)` for each of the lane's tokens.
  template <class Put>
  DEVICE void for_each_token(Put put) {
    UNROLL for (int i = 0; i < 2 * CHUNKS; i++) {
      RowSums rows;
      UNROLL for (int row = 0; row < LANE_ROWS; row++)
        rows.values[row] = at(i / 2, row, i % 2);
      put(i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, rows);
    }
  }
};

DEVICE void pin(Fragment& values) {
  UNROLL for (float& value : values)
    pin(value);
}

// `factors` are those of a fragment's two rows.
template <int COUNT>
DEVICE void add_scaled(float* sums, const float* values, const float2& factors) {
  UNROLL for (int i = 0; i < COUNT; i++)
    sums[i] = fmaf(values[i], i / 2 % 2 ? factors.y : factors.x, sums[i]);
}

// What two wgmmas would do with the stage's tokens from `first_chunk` on, times a factor for each
// row. `mma.sync` has the same layouts and needs no other warp, so this suits what is rare.
DEVICE void multiply_by_warp(Fragment& sums, u32 stage, int first_chunk, const u32 (&weights)[2][4],
                             const float2& factors) {
  constexpr auto mma = TOKEN_TYPE == FP16 ? mma_fp16 : TOKEN_TYPE == E4M3 ? mma_e4m3 : mma_e5m2;
  const u32 lane = threadIdx.x % 32, first = stage + chunk_at(lane % 8, first_chunk + lane / 8);
  UNROLL for (int c = 0; c < CHUNKS; c++) {
    const uint4 tokens = load_matrices(first + c * 1024);
    float product[4] = {};
    UNROLL for (int i = 0; i < 2; i++) {
      const u32 upper[2] = {weights[i][0], weights[i][2]}, lower[2] = {weights[i][1], weights[i][3]};
      mma(product, upper, lower, word(tokens, 2 * i), word(tokens, 2 * i + 1));
    }
    add_scaled<4>(sums + 4 * c, product, factors);
  }
}
