// One phase of wgmma.cu's loop: a warpgroup multiplies 64 rows by the tile's tokens over one step.
#pragma once
#include "e5m2.cuh"
#include "ring.cuh"
#include "wgmma_instruction.cuh"

constexpr int CHUNKS = TOKENS / 8;
using Fragment = float[CHUNKS * 4];  // [8 tokens][2 rows][2 tokens]

// Where a lane finds its operands in any stage.
struct Lane {
  u32 pieces, scales, scale_selector;

  DEVICE Lane(int row, int t)
      : pieces(WEIGHTS_AT + row / 16 * 2048 + t * 256 + staggered(row % 16, t) * 16),
        scales(SCALES_AT + row / 32 * 256 + t * 64 + row % 16 * 4),
        scale_selector(0x0400 + row / 16 % 2 * 0x0101) {
    pin(pieces), pin(scales), pin(scale_selector);  // or they are worked out again in every step
  }

  DEVICE uint4 piece(u32 stage, int row, int half) const {
    return load_shared16(stage + (pieces ^ row * 16) + half * 1024);
  }

  // `blocks_left` counts from the lane's first. The scale bytes past it are padding.
  DEVICE StepScales step_scales(u32 stage, int phase, int blocks_left) const {
    const uint2 words = load_shared8(stage + scales + phase * 8);
    auto of_half = [&](int half) {
      const u32 bytes = permute(words.x, words.y, scale_selector + half * 0x0202);
      return blocks_left > 4 * half ? bytes & 0x00FF00FF : 0;
    };
    return StepScales(of_half(0), of_half(1));
  }
};

// Warpgroups that issue together also finish together, and then the tensor cores idle while all of
// them decode. Taking turns keeps them apart.
struct Turns {
  static constexpr int GROUPS = CONSUMERS / 128, FIRST_NAME = 2;
  static constexpr bool NEEDED = SLICES == 1 && GROUPS > 1;
  int group;

  DEVICE Turns(int group) : group(group) {
    if (group == GROUPS - 1) pass();
  }
  DEVICE void take() const {
    if (NEEDED) named_sync(FIRST_NAME + group, 256);
  }
  DEVICE void pass() const {
    if (NEEDED) named_arrive(FIRST_NAME + (group + 1) % GROUPS, 256);
  }
};

// A bit for each of the lane's rows that e5m2 gets wrong in this phase. All-zero blocks are fine
// under any scale, and checkpoints do hold them.
DEVICE u32 lost_rows(u32 stage, const Lane& lane, int phase, int blocks_left) {
  const StepScales scales = lane.step_scales(stage, phase, blocks_left);
  u32 lost = 0;
  NO_UNROLL for (int i = 0; i < 4; i++) {
    const int row = i % 2, half = i / 2;
    const uint4 piece = lane.piece(stage, 2 * phase + row, half);
    const u32 drop = (half ? scales.drops[1] : scales.drops[0]) >> 16 * row & 0xFFFF;
    const bool too_small = drop > MAX_DROP && (piece.x | piece.y | piece.z | piece.w) & 0x77777777;
    lost |= (too_small || scales.reference_of(row) > MAX_REFERENCE) << (2 * phase + row);
  }
  return lost;
}

// What the tensor cores found in one phase, in units of each row's reference scale.
struct Product {
  Fragment values;
  u32 reference;

  DEVICE void add_to(Fragment& sums) const {
    const float factors[2] = {__uint_as_float(reference << 23),
                              __uint_as_float(reference >> 16 << 23)};
    UNROLL for (int i = 0; i < CHUNKS * 4; i++)
      sums[i] = fmaf(values[i], factors[i / 2 % 2], sums[i]);
  }

  // Decodes all the weights first, so that the eight wgmmas run back to back.
  DEVICE void start(u32 stage, const Lane& lane, int phase, const StepScales& scales,
                    const Turns& turns) {
    u32 weights[8][4];
    UNROLL for (int i = 0; i < 4; i++) {
      const int row = i % 2, half = i / 2;
      const uint4 piece = lane.piece(stage, 2 * phase + row, half);
      const E5m2Table table(scales.drop(half, row));
      UNROLL for (int w = 0; w < 4; w++) {
        u32& low = weights[4 * half + w / 2 * 2][w % 2 * 2 + row];
        u32& high = weights[4 * half + w / 2 * 2 + 1][w % 2 * 2 + row];
        table.decode(word(piece, w), low, high);
        pin(low), pin(high);
      }
    }
    reference = scales.reference;
    const u64 tokens = swizzled_operand(stage);
    turns.take();
    wgmma_fence();
    wgmma_set(values, weights[0], tokens);
    UNROLL for (int i = 1; i < 8; i++)
      wgmma_add(values, weights[i], tokens + (i / 4 * TOKENS * 128 + i % 4 * 32) / 16);
    wgmma_commit();
    turns.pass();
  }

  DEVICE void finish() {
    wgmma_wait();
    UNROLL for (float& value : values)
      pin(value);
  }
};
