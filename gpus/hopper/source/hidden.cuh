// The epilogue of a gate_up GEMM in wgmma.cu: the activation, and the staging of its result for the
// down GEMM.
//
// Each group of tokens (stacks.cuh) is staged as a dense A of its own, which the copy engine can
// fetch.
//
// A block of 32 intermediate values comes from 64 rows, which lie in several warps. So a warpgroup
// passes its sums through shared memory, some tokens at a time, and each thread takes one octet.
#pragma once
#include "gating.cuh"
#include "staging.cuh"
#include "sums.cuh"

constexpr int GROUP_ROWS = 64 * PHASES, GROUP_OCTETS = GROUP_ROWS / 16;  // of a warpgroup
constexpr int PASS_TOKENS = clamp(128 / GROUP_OCTETS, 8, TOKENS);
constexpr int PASS_PITCH = GROUP_ROWS + 4;  // spreads a fragment's tokens over the banks

// Where the group's first token has this octet's line.
DEVICE u8* hidden_line(const Args& args, const Tile& tile, u32 octet) {
  return args.out + tile.first_token * args.out_stride + octet / 8 * tile.tokens() * 128ull;
}

// Zeros up to the next 256 values.
DEVICE void pad_hidden(const Args& args, const Tile& tile) {
  const u32 octets = args.n / 16, octet = octets / 32 * 32 + threadIdx.x % 32;
  if (tile.first_row + ROWS < args.n || octets % 32 == 0) return;
  u8* line = hidden_line(args, tile, octet);
  NO_UNROLL for (int token = warp_index(); token < tile.tokens(); token += CONSUMERS / 32)
    store16_if(octet >= octets, line + token * 128 + (octet ^ token) % 8 * 16, 0, 0, 0, 0);
}

template <int WIDTH>
DEVICE void stage_hidden(const Args& args, Sums<WIDTH>& sums, u8* shared, const Tile& tile,
                         int lane_row) {
  const int warpgroup = warp_index() / 4, thread = threadIdx.x % 128;
  const int barrier = GROUP_BARRIERS + warpgroup;
  float* passed = (float*)(shared + RING_END) + warpgroup * PASS_TOKENS * PASS_PITCH;
  float* own_sums = passed + lane_token() * PASS_PITCH + lane_row % GROUP_ROWS;
  const int own = thread / GROUP_OCTETS, first_of_warp = warp_index() % 4 * 32 / GROUP_OCTETS;
  const int octet = (tile.first_row + warpgroup * GROUP_ROWS) / 16 + thread % GROUP_OCTETS;
  const float* gate =
      passed + min(own, PASS_TOKENS - 1) * PASS_PITCH + gate_row(thread % GROUP_OCTETS * 8);

  const int tokens = tile.tokens();
  u8* line = hidden_line(args, tile, octet);
  NO_UNROLL for (int first = 0; first < tokens; first += PASS_TOKENS) {
    named_sync(barrier, 128);
    // Registers have no run-time index.
    UNROLL for (int pass = 0; pass < WIDTH; pass += PASS_TOKENS) {
      if (pass != first) continue;
      sums.for_each_token(pass, pass + PASS_TOKENS, [&](int token, const RowSums& rows) {
        *(RowSums*)(own_sums + (token - pass) * PASS_PITCH) = rows;
      });
    }
    named_sync(barrier, 128);
    if (first + first_of_warp >= tokens) continue;
    float values[8];
    UNROLL for (int i = 0; i < 8; i += 4) {
      const float4 g = *(float4*)(gate + i), u = *(float4*)(gate + i + RUN);
      values[i] = gated(args, g.x, u.x), values[i + 1] = gated(args, g.y, u.y);
      values[i + 2] = gated(args, g.z, u.z), values[i + 3] = gated(args, g.w, u.w);
    }
    const int token = first + own;
    const bool exists = token < tokens && octet < args.n / 16;
    stage_wide_octet(exists, line + token * 128, token, octet, rounded(values));
  }
  pad_hidden(args, tile);
  if (!WAITS_BY_GROUP) return;
  publish_to_bulk_copies();
  __syncwarp();
  if (threadIdx.x % 32 == 0) count_releasing(finished_warps(args, tile.group));
}
