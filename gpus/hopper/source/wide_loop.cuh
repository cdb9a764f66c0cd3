// wgmma.cu's main loop on the 16-bit tensor cores, for W4A16.
//
// Weights are decoded with their scales applied (halves.cuh), so wgmma adds straight into the
// float32 sums. A *batch* is two blocks of one phase. One is decoded while the last is multiplied.
//
// The tensor cores want neighbouring values of K in a register, and the cheapest decoding pairs
// values that are 4 apart. So one operand has to be rearranged: the tokens by an earlier
// launch (STAGED), and otherwise the weights, by `decode_in_order`.
#pragma once
#include "halves.cuh"
#include "sums.cuh"

// The codes that a lane needs for a batch: word t of each of its four pieces, or all of them.
struct Codes {
  uint4 words[STAGED ? 1 : 4];

  DEVICE static u32 first_at(int lane_row) {
    if (!STAGED) return piece_at(lane_row, 0);
    const u32 lane = threadIdx.x % 32, warp_row = lane_row - lane / 4 * LANE_ROWS;
    return piece_at(warp_row + lane % 8 * LANE_ROWS + lane / 8 % 2, lane / 16);
  }

  DEVICE void load(u32 stage, u32 first_at, int phase, int first_block) {
    auto at = [&](int i) {
      return stage + (first_at ^ (2 * phase + i % 2) * 16) + (first_block + i / 2) * 256;
    };
    if (STAGED) words[0] = load_matrices(at(0));
    else UNROLL for (int i = 0; i < 4; i++) words[i] = load_shared16(at(i));
  }

  // The operands of two wgmmas, for the batch's first or second block. `factors` has each row's.
  DEVICE void decode_block(int block, u32 factors, u32 (*weights)[4]) const {
    UNROLL for (int row = 0; row < 2; row++) {
      const u32 factor = both_halves(factors, row);
      u32 pairs[4];
      if (STAGED) decode<TOKEN_TYPE>(word(words[0], 2 * block + row), factor, pairs);
      else decode_in_order<TOKEN_TYPE>(words[2 * block + row], threadIdx.x % 4, factor, pairs);
      UNROLL for (int j = 0; j < 4; j++)
        weights[j / 2][j % 2 * 2 + row] = pairs[j];
    }
  }
};

// fp16 holds weights exactly only under these scales, 2^-23 to 2^13. Other blocks are *strays*.
constexpr u32 MIN_FP16_SCALE = 104, MAX_FP16_SCALE = 140;

// All ones in each half whose scale suits fp16.
DEVICE u32 fitting(u32 scales) {
  return at_most(scales, MAX_FP16_SCALE) & ~at_most(scales, MIN_FP16_SCALE - 1);
}

// What multiplies a block as it is decoded, for a scale in each half. Strays become zeros.
DEVICE u32 first_factors(u32 scales) {
  const u32 folded = pair_min_u16(scales, MAX_FOLDED_SCALE * BOTH_HALVES);
  if (TOKEN_TYPE == BF16) return folded_factors<BF16>(folded);
  return folded_factors<FP16>(blend(folded, 98 * BOTH_HALVES, fitting(scales)));
}

// The rest of each scale that is above MAX_FOLDED_SCALE.
DEVICE u32 second_factors(u32 scales) {
  const u32 excess = scales - pair_min_u16(scales, MAX_FOLDED_SCALE * BOTH_HALVES);
  if (TOKEN_TYPE == FP16) return (pair_min_u16(excess, 15 * BOTH_HALVES) + 15 * BOTH_HALVES) << 10;
  return (excess + 127 * BOTH_HALVES) << 7 | ~at_most(scales, NAN_SCALE - 1);
}

struct MainLoop {
  static constexpr int HALVES = STEP_BLOCKS / 4, BATCHES = PHASES * STEP_BLOCKS / 2;
  // Whether a step waits for its last wgmma. If not, its stage is released during the next step.
  static constexpr bool DRAINS = TOKEN_TYPE == FP16 || (SLICES > 1 && STAGES < 3 * SLICES);
  static constexpr int AHEAD = STAGED ? 2 : 1;  // batches whose codes are in registers
  using Scales = u32[PHASES][HALVES];  // lane t has those of blocks t and t + 4
  int lane_row;
  u32 codes_at;
  LaneScales lane_scales;

  DEVICE MainLoop(int, int lane_row)
      : lane_row(lane_row),
        codes_at(Codes::first_at(lane_row)),
        lane_scales(lane_row, threadIdx.x % 4) {
    pin(codes_at);
  }

  DEVICE static u32 of_block(u32 held, int block) {
    return __shfl_sync(ALL_LANES, held, block % 4, 4);
  }

  // Ends in `finish(sums)`, whose type depends on their width.
  template <class Finish>
  DEVICE void run(const Args& args, Ring& ring, const Tile& tile, int first_step, int end_step,
                  Finish finish) const {
    at_width(args.m - tile.first_token, [&](auto width) {
      Sums<decltype(width)::value> sums = {};
      multiply(args, sums, ring, first_step, end_step);
      finish(sums);
    });
  }

  template <int WIDTH>
  DEVICE void multiply(const Args& args, Sums<WIDTH>& sums, Ring& ring, int first_step,
                       int end_step) const {
    u32 unreleased = 0;
    NO_UNROLL for (int step = first_step; step < end_step; step += SLICES) {
      ring.wait_until_full();
      const u32 stage = ring.stage();
      Codes codes[BATCHES];
      auto load = [&](int batch) {
        if (batch < BATCHES) codes[batch].load(stage, codes_at, batch % PHASES, batch / PHASES * 2);
      };
      UNROLL for (int batch = 0; batch < AHEAD; batch++)
        load(batch);
      Scales scales;
      const bool large = read_scales(args, stage, step, scales);

      UNROLL for (int batch = 0; batch < BATCHES; batch++) {
        const int phase = batch % PHASES, first = batch / PHASES * 2;
        u32 weights[4][4];
        decode_batch(codes[batch], scales[phase][first / 4], first, large, weights);
        load(batch + AHEAD);
        wgmma_fence();
        UNROLL for (int i = 0; i < 4; i++)
          wgmma_add<WIDTH>(sums.of_phase[phase], weights[i],
                           swizzled_operand(stage) + chunk_at(0, 4 * first + 2 * i) / 16);
        wgmma_commit();
        wgmma_wait<1>();
        if (!DRAINS && batch == 0 && unreleased) barrier_arrive(unreleased);
      }
      unreleased = ring.empty();
      if (DRAINS) {
        drain(sums);
        if (TOKEN_TYPE == FP16) add_strays(sums, stage, scales);
        barrier_arrive(unreleased);
      }
      ring.advance(SLICES);
    }
    if (DRAINS) return;
    drain(sums);
    if (unreleased) barrier_arrive(unreleased);
  }

  // `large` scales take a second multiply.
  DEVICE static void decode_batch(const Codes& codes, u32 scales, int first_block, bool large,
                                  u32 (&weights)[4][4]) {
    UNROLL for (int b = 0; b < 2; b++)
      codes.decode_block(b, of_block(first_factors(scales), first_block + b), weights + 2 * b);
    if (__builtin_expect(large, 0)) {
      pin(scales);  // or the common case would work the factors out too
      const u32 rest = second_factors(scales);
      const u32 of[2] = {of_block(rest, first_block), of_block(rest, first_block + 1)};
      UNROLL for (int i = 0; i < 16; i++) {
        u32& pair = weights[i / 4][i % 4];
        pair = times<TOKEN_TYPE>(pair, both_halves(of[i / 8], i % 2));
      }
    }
    UNROLL for (int i = 0; i < 16; i++)
      pin(weights[i / 4][i % 4]);
  }

  template <int WIDTH>
  DEVICE static void drain(Sums<WIDTH>& sums) {
    wgmma_wait();
    UNROLL for (auto& fragment : sums.of_phase)
      pin(fragment);
  }

  // Returns whether the warp has a scale above MAX_FOLDED_SCALE.
  DEVICE bool read_scales(const Args& args, u32 stage, int step, Scales& scales) const {
    const int blocks_left = args.k / 32 - STEP_BLOCKS * step - threadIdx.x % 4;
    u32 carries = 0;
    UNROLL for (int phase = 0; phase < PHASES; phase++) {
      const uint2 words = lane_scales.load(stage, phase);
      UNROLL for (int half = 0; half < HALVES; half++) {
        const u32 two =
            lane_scales.pick(words, HALVES == 1 ? step & 1 : half, blocks_left > 4 * half);
        scales[phase][half] = two;
        carries |= two + (255 - MAX_FOLDED_SCALE) * BOTH_HALVES;
      }
    }
    return __any_sync(ALL_LANES, carries & BOTH_HALVES << 8);
  }

  // The warp multiplies each block that has a stray again, unscaled, and scales the product in
  // float32. All-zero blocks need that only if their scale is NaN.
  template <int WIDTH>
  DEVICE void add_strays(Sums<WIDTH>& sums, u32 stage, const Scales& scales) const {
    UNROLL for (int phase = 0; phase < PHASES; phase++) {
      u32 all_fit = ~0u, blocks = 0;
      UNROLL for (u32 two : scales[phase])
        all_fit &= fitting(two);
      if (__builtin_expect(!__any_sync(ALL_LANES, ~all_fit), 1)) continue;
      UNROLL for (int i = 0; i < 2 * HALVES; i++) {
        const u32 two = scales[phase][i / 2], block = i / 2 * 4 + threadIdx.x % 4;
        const uint4 piece = load_shared16(stage + piece_at(lane_row + 2 * phase + i % 2, block));
        const bool counts = !is_zero(piece) || half_of(two, i % 2) == NAN_SCALE;
        blocks |= (counts && !half_of(fitting(two), i % 2)) << block;
      }
      NO_UNROLL for (blocks = __reduce_or_sync(ALL_LANES, blocks); blocks; blocks &= blocks - 1) {
        const int block = __ffs(blocks) - 1;
        const u32 two = of_block(block < 4 ? scales[phase][0] : scales[phase][HALVES - 1], block);
        auto factor = [&](int row) {
          const u32 bits = scale_pair(half_of(two, row)) << 16;
          return half_of(fitting(two), row) ? 0 : __uint_as_float(bits);
        };
        Codes codes;
        u32 weights[2][4];
        codes.load(stage, codes_at, phase, block & ~1);
        if (block % 2) codes.decode_block(1, folded_factors<FP16>(127 * BOTH_HALVES), weights);
        else codes.decode_block(0, folded_factors<FP16>(127 * BOTH_HALVES), weights);
        multiply_by_warp(sums.of_phase[phase], stage, 4 * block, weights, {factor(0), factor(1)});
      }
    }
  }
};
