// One phase of fp8_loop.cuh: a warpgroup multiplies 64 rows by the tile's tokens over one step.
#pragma once
#include "e5m2.cuh"
#include "sums.cuh"

using Fragment = Sums<TOKENS>::Fragment;

// The pieces that a lane decodes: blocks t and t + 4, the *halves* of a step, of its two rows.
struct Pieces {
  u32 first;  // the lane's first piece
  int phase;

  DEVICE u32 at(u32 stage, int half, int row) const {
    return stage + (first ^ (2 * phase + row) * 16) + half * 1024;
  }
  DEVICE uint4 load(u32 stage, int half, int row) const {
    return load_shared16(at(stage, half, row));
  }
};

// Two words of one row's piece go into the operands of two wgmmas.
DEVICE void decode_words(const E5m2Table& table, const uint2& words, int row, u32 (*weights)[4]) {
  UNROLL for (int w = 0; w < 2; w++) {
    u32 &low = weights[0][2 * w + row], &high = weights[1][2 * w + row];
    table.decode(w ? words.y : words.x, low, high);
    pin(low), pin(high);
  }
}

DEVICE float2 powers_of_two(u32 scales) {
  return {__uint_as_float(scales << 23), __uint_as_float(scales >> 16 << 23)};
}

// Warpgroups that issue together also finish together, and then the tensor cores idle while all of
// them decode. Taking turns keeps them apart.
struct Turns {
  static constexpr int GROUPS = CONSUMERS / 128;
  static constexpr bool NEEDED = SLICES == 1 && GROUPS > 1;
  int group;

  DEVICE Turns(int group) : group(group) {
    if (group == GROUPS - 1) pass();
  }
  DEVICE void take() const {
    if (NEEDED) named_sync(TURN_BARRIERS + group, 256);
  }
  DEVICE void pass() const {
    if (NEEDED) named_arrive(TURN_BARRIERS + (group + 1) % GROUPS, 256);
  }
};

// A *stray* block lies too far below its row's reference for e5m2. The warp multiplies its strays
// apart, under references of their own, and leaves zeros in their place. All-zero blocks are fine
// under any scale, and checkpoints do hold them.
DEVICE void take_out_strays(Fragment& sums, u32 stage, const Pieces& pieces,
                            const StepScales& scales) {
  u32 left[2] = {};  // for each half, all ones in the place of a row that has a stray
  UNROLL for (int i = 0; i < 4; i++)
    if (!is_zero(pieces.load(stage, i / 2, i % 2)) && scales.drop(i / 2, i % 2) > MAX_DROP)
      left[i / 2] |= 0xFFFFu << i % 2 * 16;
  while (__any_sync(ALL_LANES, left[0] | left[1])) {
    const StepScales lower(scales.reference - scales.drops[0] & left[0],
                           scales.reference - scales.drops[1] & left[1]);
    NO_UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      const int half = quarter / 2;
      const u32 drops = half ? lower.drops[1] : lower.drops[0];
      const u32 taken = (half ? left[1] : left[0]) & at_most(drops, MAX_DROP);
      if (!__any_sync(ALL_LANES, taken)) continue;
      u32 weights[2][4];
      UNROLL for (int row = 0; row < 2; row++) {
        const u32 at = pieces.at(stage, half, row);
        const uint2 words = half_of(taken, row) ? load_shared8(at + quarter % 2 * 8) : uint2{};
        if (half_of(taken, row) && quarter % 2) store_shared16(at, {});
        decode_words(E5m2Table(half_of(drops, row)), words, row, weights);
      }
      multiply_by_warp(sums, stage, 4 * quarter, weights, powers_of_two(lower.reference));
    }
    UNROLL for (int half = 0; half < 2; half++)
      left[half] &= ~at_most(lower.drops[half], MAX_DROP);
  }
}

// What the tensor cores found in one phase, in units of each row's reference scale.
template <int WIDTH>
struct Product {
  float values[WIDTH / 2];
  u32 reference;

  // Decodes all the weights first, so that the eight wgmmas run back to back. Decoding beside
  // them measured no faster.
  DEVICE void start(u32 stage, const Pieces& pieces, const StepScales& scales, const Turns& turns) {
    u32 weights[8][4];
    UNROLL for (int i = 0; i < 4; i++) {
      const int half = i / 2, row = i % 2;
      const uint4 piece = pieces.load(stage, half, row);
      const E5m2Table table(scales.drop(half, row));
      decode_words(table, {piece.x, piece.y}, row, weights + 4 * half);
      decode_words(table, {piece.z, piece.w}, row, weights + 4 * half + 2);
    }
    reference = scales.reference;
    const u64 tokens = swizzled_operand(stage);
    turns.take();
    wgmma_fence();
    wgmma_set<WIDTH>(values, weights[0], tokens);
    UNROLL for (int i = 1; i < 8; i++)
      wgmma_add<WIDTH>(values, weights[i], tokens + chunk_at(0, 2 * i) / 16);
    wgmma_commit();
    turns.pass();
  }

  DEVICE void finish() {
    wgmma_wait();
    pin(values);
  }

  DEVICE void add_to(Fragment& sums) const {
    add_scaled<WIDTH / 2>(sums, values, powers_of_two(reference));
  }
};
