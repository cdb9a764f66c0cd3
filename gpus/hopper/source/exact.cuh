// What fp8_loop.cuh does about operands that e5m2 cannot hold: a token with strays
// (token_scale.cuh), and a row with a huge or NaN scale.
//
// Strays are at least 2^26 below their token's largest block, so they seldom matter. They are left
// out of a sum if that provably changes it by less than 2^-9 of the root mean square of the token's
// sums. Otherwise the warp works the sum out again in bf16, from the original bytes, which is slow.
// Each decision rests on the token and on a fixed group of rows, so not on the tile or the batch.
#pragma once
#include "activations.cuh"
#include "e5m2.cuh"
#include "sums.cuh"

using ChunkSums = float[LANE_ROWS][2];

// Lane (g, t) gets sums[i][j] of row lane_row + i and token first_token + 2t + j. After each step
// of 8 blocks it skips those of the other slices.
DEVICE void exact_sums(const Args& args, ChunkSums& sums, int first_token, int lane_row, int first,
                       int end) {
  constexpr int IN_FLIGHT = 4 / LANE_ROWS;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int token = source_token(args, first_token + g);
  UNROLL for (int i = 0; i < LANE_ROWS; i++)
    sums[i][0] = sums[i][1] = 0;
  NO_UNROLL for (; first < end; first += IN_FLIGHT, first += first % 8 ? 0 : 8 * (SLICES - 1)) {
    RawOctet raw[IN_FLIGHT];
    u32 codes[IN_FLIGHT][LANE_ROWS], scales[IN_FLIGHT][LANE_ROWS];
    UNROLL for (int b = 0; b < IN_FLIGHT; b++) {
      const int block = min(first + b, end - 1);
      raw[b] = OctetSource(args, token, block * 4 + t).load();
      UNROLL for (int i = 0; i < LANE_ROWS; i++) {
        const int row = min(lane_row + i, args.n - 1);
        codes[b][i] = load4(weight_piece(args, row, block) + 4 * t);
        scales[b][i] = load1(weight_scale(args, row, block));
      }
    }
    UNROLL for (int b = 0; b < IN_FLIGHT && first + b < end; b++) {
      const uint4 a = to_mma_operand(raw[b]);
      UNROLL for (int i = 0; i < LANE_ROWS; i += 2) {
        u32 upper[4], lower[4];
        decode_any_scale(codes[b][i], scales[b][i], upper);
        decode_any_scale(codes[b][i + 1], scales[b][i + 1], lower);
        mma_bf16(sums[i], upper, lower, a.x, a.y);
        mma_bf16(sums[i], upper + 2, lower + 2, a.z, a.w);
      }
    }
  }
}

DEVICE TokenScale load_token_scale(const Args& args, int token) {
  return {load4(TokenScale::at(args, source_token(args, token)))};
}

// The scales of a tile's tokens, dealt out over the lanes.
struct TokenScales {
  TokenScale held[(TOKENS + 31) / 32];

  DEVICE void load(const Args& args, int first_token) {
    UNROLL for (int i = 0; 32 * i < TOKENS; i++) {
      const int token = min(32 * i + (int)threadIdx.x % 32, TOKENS - 1);
      held[i] = load_token_scale(args, first_token + token);
    }
  }

  // Of the lane's token j in a chunk.
  DEVICE static int lane_of(int chunk, int j) { return chunk % 4 * 8 + lane_token() + j; }

  DEVICE void apply(Sums<TOKENS>& sums) const {
    UNROLL for (int i = 0; i < 2 * CHUNKS; i++) {
      const float factor = __shfl_sync(ALL_LANES, held[i / 8].factor(), lane_of(i / 2, i % 2));
      UNROLL for (int row = 0; row < LANE_ROWS; row++)
        sums.at(i / 2, row, i % 2) *= factor;
    }
  }

  DEVICE bool any_strays() const {
    bool any = false;
    UNROLL for (const TokenScale& scale : held)
      any |= scale.has_strays();
    return any;
  }
};

// The larger scale of each of the lane's pairs of rows, over its steps.
struct RowTops {
  u32 of_phase[PHASES];

  DEVICE bool any_too_large() const {
    return max(of_phase[0], of_phase[PHASES - 1]) > MAX_REFERENCE;
  }

  // Whether the fp8 sum will do. `witness` is the size of another of the token's sums, or of a part
  // of one. The root mean square of N sums is at least 1 / sqrt(N) of any.
  DEVICE bool accept(const Args& args, int phase, TokenScale token, float witness) const {
    const float weight = 6 * __uint_as_float(of_phase[phase] << 23);
    const float needed = token.stray_size(512 * sqrtf(max(args.n, 4096))) * weight;
    if (of_phase[phase] > MAX_REFERENCE) return false;
    return !token.has_strays() || (needed <= witness && witness < __uint_as_float(0x7F800000));
  }
};

// A bit for each chunk in which the lane's token j has a sum that its own pair of rows cannot
// vouch for.
DEVICE u32 doubted_chunks(const Args& args, Sums<TOKENS>& sums, const TokenScales& scales,
                          const RowTops& tops, int phase, int j) {
  u32 chunks = 0;
  UNROLL for (int c = 0; c < CHUNKS; c++) {
    const u32 bits = __shfl_sync(ALL_LANES, scales.held[c / 4].bits, scales.lane_of(c, j));
    const float first = sums.at(c, 2 * phase, j), second = sums.at(c, 2 * phase + 1, j);
    chunks |= (u32)!tops.accept(args, phase, {bits}, fmaxf(fabsf(first), fabsf(second))) << c;
  }
  return chunks;
}

// A second witness, which a slice of K may not hold: the token's largest block times 16 rows.
DEVICE float top_block_witness(const Args& args, int token, int block, int lane_row) {
  ChunkSums part;
  exact_sums(args, part, token, lane_row, block, block + 1);
  float largest = 0;
  UNROLL for (int i = 0; i < LANE_ROWS; i++)
    largest = fmaxf(largest, fabsf(part[i][0]));
  UNROLL for (int distance = 4; distance < 32 / PHASES; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
  return __shfl_sync(ALL_LANES, largest, 0, 4);
}

DEVICE void repair_sums(const Args& args, Sums<TOKENS>& sums, const TokenScales& scales,
                        const RowTops& tops, int first_token, int lane_row, int first_step,
                        int end_step) {
  u32 doubted[LANE_ROWS], any = 0;  // by phase and j
  UNROLL for (int i = 0; i < LANE_ROWS; i++)
    any |= doubted[i] = doubted_chunks(args, sums, scales, tops, i / 2, i % 2);

  NO_UNROLL for (any = __reduce_or_sync(ALL_LANES, any); any; any &= any - 1) {
    const int chunk = __ffs(any) - 1, first = first_token + 8 * chunk, t = threadIdx.x % 4;
    if (first >= args.m) break;
    u32 redo = 0;  // a bit for each phase and token of the chunk
    UNROLL for (int i = 0; i < LANE_ROWS; i++)
      redo |= (doubted[i] >> chunk & 1) << i / 2 * 8 + 2 * t + i % 2;
    u32 tokens = PRECISION == W4A4 ? __reduce_or_sync(ALL_LANES, redo | redo >> 8) & 0xFF : 0;
    NO_UNROLL for (; tokens; tokens &= tokens - 1) {
      const int own = __ffs(tokens) - 1;
      const TokenScale token = load_token_scale(args, first + own);
      const float witness = top_block_witness(args, first + own, token.top_block(), lane_row);
      UNROLL for (int phase = 0; phase < PHASES; phase++)
        if (tops.accept(args, phase, token, witness)) redo &= ~(1 << 8 * phase + own);
    }
    if (!__any_sync(ALL_LANES, redo)) continue;

    ChunkSums exact;
    exact_sums(args, exact, first, lane_row, 8 * first_step, min(8 * end_step, args.k / 32));
    // Registers have no run-time index.
    UNROLL for (int c = 0; c < CHUNKS; c++) {
      UNROLL for (int i = 0; i < 2 * LANE_ROWS; i++) {
        if (c == chunk && redo >> i / 4 * 8 + 2 * t + i % 2 & 1)
          sums.at(c, i / 2, i % 2) = exact[i / 2][i % 2];
      }
    }
  }
}
