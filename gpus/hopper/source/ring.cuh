// wgmma.cu's tiles, and its ring of stages in shared memory.
//
// A stage holds one *step* of K, which is STEP_BLOCKS blocks:
//
//   tokens   [lines, TOKENS, 128 bytes]          16-byte chunks XORed with token % 8, for wgmma
//   weights  [ROWS / 16, STEP_BLOCKS, 16 rows]   16-byte pieces, with the rows `staggered`
//   scales   [ROWS / 32, 256 bytes]              as they lie in memory, always for 8 blocks
#pragma once
#include "async.cuh"
#include "stacks.cuh"

constexpr int LANE_ROWS = 2 * PHASES;
constexpr int ROW_WARPS = ROWS / (8 * LANE_ROWS);  // side by side; SLICES of them follow along K
constexpr int CONSUMERS = ROW_WARPS * SLICES * 32;
constexpr int PRODUCERS = 128;
constexpr bool IN_BULK = STAGED && (!STACKED || IS_DOWN);  // the copy engine brings the tokens

// Named barriers. The first two begin sets, with one for each warpgroup of consumers.
constexpr int TURN_BARRIERS = 2, GROUP_BARRIERS = 6, PRODUCER_BARRIER = 10;

// Shared memory begins with two barriers for each stage, and what schedule.cuh passes on.
constexpr int INBOX_BARRIER_AT = STAGES * 16;
constexpr int CLAIMS_AT = INBOX_BARRIER_AT + 16, POSTED_AT = CLAIMS_AT + 32;
constexpr int RING_AT = 1024;  // wgmma's swizzle repeats at this distance
constexpr int TOKEN_BYTES = STEP_BLOCKS * 4 * TOKEN_BITS;
constexpr int LINE_PITCH = TOKENS * 128;
constexpr int WEIGHTS_AT = TOKENS * TOKEN_BYTES;
constexpr int SCALES_AT = WEIGHTS_AT + ROWS * STEP_BLOCKS * 16;
constexpr int STAGE_BYTES = SCALES_AT + (ROWS * 8 + 1023) / 1024 * 1024;
constexpr int RING_END = RING_AT + STAGES * STAGE_BYTES;
static_assert(STAGES % SLICES == 0, "a barrier's parity misleads a consumer that skips a lap");

// Where a row's piece stands among the 16 of its block, so that the eight pieces that are read
// together use different banks: two rows of four blocks for fp8, and else eight rows of one.
DEVICE int staggered(int row, int block) {
  if (TOKEN_BITS == 16) return row % 16 ^ row / 8 % LANE_ROWS;
  return row % 16 ^ (PHASES == 2 ? block % 4 : block % 2 + block / 2 % 2 * 4);
}

// These two count from the start of a stage.
DEVICE u32 piece_at(u32 row, u32 block) {
  return WEIGHTS_AT + (row / 16 * STEP_BLOCKS + block) * 256 + staggered(row, block) * 16;
}
DEVICE u32 chunk_at(u32 token, u32 chunk) {
  return chunk / 8 * LINE_PITCH + token * 128 + (chunk ^ token) % 8 * 16;
}

// Reads a lane's scales: those of block t, in either half of the eight, for two rows.
struct LaneScales {
  u32 at, selector;

  DEVICE LaneScales(int row, int t)
      : at(SCALES_AT + row / 32 * 256 + t * 64 + row % 16 * 4),
        selector(0x0400 + row / 16 % 2 * 0x0101) {
    pin(at), pin(selector);  // or they are worked out again in every step
  }
  DEVICE uint2 load(u32 stage, int phase) const { return load_shared8(stage + at + phase * 8); }

  // A row in each half of the result. Bytes past the end of K are padding, and count as 0.
  DEVICE u32 pick(const uint2& words, int half, bool present) const {
    return present ? permute(words.x, words.y, selector + half * 0x0202) & 0x00FF00FF : 0;
  }
};

// Once, for the whole block. After it the barriers are set up.
DEVICE void meet_at_start() {
  named_sync(0, CONSUMERS + PRODUCERS);
  if (STACKED) release_in_order();
}

// A position in the ring. `full` completes when a stage has landed, `empty` when it has been used.
struct Ring {
  u32 base;
  int slot;
  u32 parity;

  DEVICE u32 stage() const { return base + RING_AT + slot * STAGE_BYTES; }
  DEVICE u32 full() const { return base + slot * 16; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE u32 posted() const { return full() + POSTED_AT; }

  DEVICE void wait_until_full() const {
    barrier_wait(full(), parity);
    if (!IN_BULK) publish_to_wgmma();
  }

  DEVICE void advance(int slots) {
    slot += slots;
    if (slot >= STAGES) slot -= STAGES, parity ^= 1;
  }
};
