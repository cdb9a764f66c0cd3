// The float32 sums that a lane of wgmma.cu holds, and what becomes of them after the last step.
#pragma once
#include "exact.cuh"
#include "phase.cuh"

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

DEVICE float token_scale(const Args& args, int token) {
  return __uint_as_float(load4(args.token_scale + 4ll * token));
}

// The scales that stage.cu gave a tile's tokens, dealt out over the lanes.
struct TokenScales {
  static constexpr bool FIT_EARLY = TOKENS <= 96;  // beside the sums, while those are worked out
  float held[(TOKENS + 31) / 32];

  DEVICE static void warm(const Args& args, int first_token) {
    const int token = first_token + min((int)threadIdx.x % 32 * 8, TOKENS - 1);
    prefetch_near(args.token_scale + 4ll * token);
  }

  DEVICE void load(const Args& args, int first_token) {
    UNROLL for (int i = 0; 32 * i < TOKENS; i++) {
      held[i] = token_scale(args, first_token + min(32 * i + (int)threadIdx.x % 32, TOKENS - 1));
    }
  }

  DEVICE void apply(Sums& sums) const {
    UNROLL for (int i = 0; i < 2 * CHUNKS; i++) {
      const int c = i / 2, j = i % 2, lane = c % 4 * 8 + threadIdx.x % 4 * 2 + j;
      const float scale = __shfl_sync(ALL_LANES, held[c / 4], lane);
      UNROLL for (int row = 0; row < LANE_ROWS; row++)
        sums.at(c, row, j) *= scale;
    }
  }

  DEVICE bool any_lost() const {
    bool lost = false;
    UNROLL for (float scale : held)
      lost |= scale < 0;
    return lost;
  }
};

// Replaces the sums that e5m2 got wrong, and no others, so that a sum's bits depend only on its own
// row and token. `lost` has a bit for each of the lane's rows.
DEVICE void redo_lost_sums(const Args& args, Sums& sums, u32 lost, int first_token, int lane_row,
                           int first_step, int end_step) {
  lost |= __shfl_xor_sync(ALL_LANES, lost, 1);
  lost |= __shfl_xor_sync(ALL_LANES, lost, 2);
  NO_UNROLL for (int chunk = 0; chunk < CHUNKS && first_token + 8 * chunk < args.m; chunk++) {
    const int token = first_token + 8 * chunk + threadIdx.x % 4 * 2;
    const u32 redo[2] = {token_scale(args, token) < 0 ? ~0u : lost,
                         token_scale(args, token + 1) < 0 ? ~0u : lost};
    if (!__any_sync(ALL_LANES, redo[0] | redo[1])) continue;
    float exact[LANE_ROWS][2];
    exact_sums(args, exact, first_token + 8 * chunk, lane_row, first_step, end_step, SLICES);
    // Registers have no run-time index.
    UNROLL for (int c = 0; c < CHUNKS; c++) {
      UNROLL for (int i = 0; i < 2 * LANE_ROWS; i++) {
        if (c == chunk && redo[i % 2] >> i / 2 & 1) sums.at(c, i / 2, i % 2) = exact[i / 2][i % 2];
      }
    }
  }
}
