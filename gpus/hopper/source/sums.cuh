// The float32 sums that a lane of wgmma.cu holds.
#pragma once
#include "schedule.cuh"
#include "wgmma_instruction.cuh"

constexpr int CHUNKS = TOKENS / 8;

struct alignas(4 * LANE_ROWS) RowSums {
  float values[LANE_ROWS];
};

DEVICE int lane_token() { return threadIdx.x % 4 * 2; }

// A lane's sums: its rows by 2 tokens of every chunk of 8 tokens, from `lane_token` on.
template <int WIDTH>
struct Sums {
  using Fragment = float[WIDTH / 2];  // [8 tokens][2 rows][2 tokens]
  Fragment of_phase[PHASES];

  DEVICE float& at(int chunk, int row, int token) {
    return of_phase[row / 2][chunk * 4 + row % 2 * 2 + token];
  }

  // Calls `put(token, the sums of the lane's rows)` for each of the lane's tokens in a range of
  // whole chunks. `token` counts from `lane_token`, and so is a constant.
  template <class Put>
  DEVICE void for_each_token(int first, int end, Put put) {
    UNROLL for (int i = first / 4; i < min(end, WIDTH) / 4; i++) {
      RowSums rows;
      UNROLL for (int row = 0; row < LANE_ROWS; row++)
        rows.values[row] = at(i / 2, row, i % 2);
      put(i / 2 * 8 + i % 2, rows);
    }
  }

  DEVICE void add(const RowSums& rows) {
    UNROLL for (int i = 0; i < WIDTH / 4 * LANE_ROWS; i++)
      at(i / 2 / LANE_ROWS, i / 2 % LANE_ROWS, i % 2) += rows.values[i / 2 % LANE_ROWS];
  }
};

// An expert's last tile is seldom full, so the tensor cores' work comes in WIDTHS widths, a quarter
// apart. This calls `work` with the narrowest that holds the tokens. A token's sums are the
// same in each.
template <int N>
struct Width {
  static constexpr int value = N;
};

template <int NARROWEST = TOKENS - (WIDTHS - 1) * TOKENS / 4, class Work>
DEVICE void at_width(int tokens, Work work) {
  if constexpr (NARROWEST == TOKENS) work(Width<TOKENS>());
  else if (tokens <= NARROWEST) work(Width<NARROWEST>());
  else at_width<NARROWEST + TOKENS / 4>(tokens, work);
}

template <int COUNT>
DEVICE void pin(float (&values)[COUNT]) {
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
template <int COUNT>
DEVICE void multiply_by_warp(float (&sums)[COUNT], u32 stage, int first_chunk,
                             const u32 (&weights)[2][4], const float2& factors) {
  constexpr auto mma = TOKEN_TYPE == FP16 ? mma_fp16 : TOKEN_TYPE == E4M3 ? mma_e4m3 : mma_e5m2;
  const u32 lane = threadIdx.x % 32, first = stage + chunk_at(lane % 8, first_chunk + lane / 8);
  UNROLL for (int c = 0; c < COUNT / 4; c++) {
    const uint4 tokens = load_matrices(first + c * 1024);
    float product[4] = {};
    UNROLL for (int i = 0; i < 2; i++) {
      const u32 upper[2] = {weights[i][0], weights[i][2]};
      const u32 lower[2] = {weights[i][1], weights[i][3]};
      mma(product, upper, lower, word(tokens, 2 * i), word(tokens, 2 * i + 1));
    }
    add_scaled<4>(sums + 4 * c, product, factors);
  }
}
