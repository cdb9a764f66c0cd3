// wgmma.cu's tiles, its ring of stages in shared memory, and the producer that fills the ring.
//
// A stage holds one *step*, 256 values of K:
//
//   tokens   [2, TOKENS, 128 bytes]           one bulk copy of what stage.cu wrote
//   weights  [ROWS / 16, 8 blocks, 16 rows]   16-byte pieces, with the rows `staggered`
//   scales   [ROWS / 32, 256 bytes]           as they lie in memory
#pragma once
#include "format.cuh"
#include "reduction.cuh"

constexpr int LANE_ROWS = 2 * PHASES;
constexpr int ROW_WARPS = ROWS / (8 * LANE_ROWS);  // side by side; SLICES of them follow along K
constexpr int CONSUMERS = ROW_WARPS * SLICES * 32;
constexpr int PRODUCERS = 128;

constexpr int INBOX_BARRIER_AT = STAGES * 16;  // after the ring's own
constexpr int RING_AT = 1024;                  // wgmma's swizzle repeats at this distance
constexpr int WEIGHTS_AT = TOKENS * 256;
constexpr int SCALES_AT = WEIGHTS_AT + ROWS * 128;
constexpr int STAGE_BYTES = SCALES_AT + (ROWS * 8 + 1023) / 1024 * 1024;
static_assert(STAGES % SLICES == 0, "a barrier's parity misleads a consumer that skips a lap");

// Where a row's piece stands among the 16 of its block. Eight lanes that read together, two rows
// of four blocks, then use different banks.
DEVICE int staggered(int row, int block) {
  return row ^ (PHASES == 2 ? block % 4 : block % 2 + block / 2 % 2 * 4);
}

// A position in the ring. `full` completes when a stage has landed, `empty` when it has been used.
struct Ring {
  u32 base;
  int slot;
  u32 parity;

  DEVICE u32 stage() const { return base + RING_AT + slot * STAGE_BYTES; }
  DEVICE u32 full() const { return base + slot * 16; }
  DEVICE u32 empty() const { return full() + 8; }

  DEVICE void advance(int slots) {
    slot += slots;
    if (slot >= STAGES) slot -= STAGES, parity ^= 1;
  }
};

// The block's share of the work: steps [first_step, end_step) of every `stride`-th tile.
struct Schedule {
  int first_tile, rank, stride, token_tiles, row_tiles, steps, first_step, end_step;

  DEVICE Schedule(const Args& args)
      : first_tile(per_split(args, blockIdx.x)),
        rank(blockIdx.x - first_tile * args.splits),
        stride(per_split(args, gridDim.x)),
        token_tiles(ceil_div(args.m, TOKENS)),
        row_tiles(ceil_div(args.n, ROWS)),
        steps(ceil_div(args.k, 256)),
        first_step(split_start(args, steps, rank)),
        end_step(split_start(args, steps, rank + 1)) {}

  DEVICE int tiles() const { return token_tiles * row_tiles; }

  // (first token, first row). Tiles that run together form a patch, which shares operands in L2.
  DEVICE int2 corner(int tile) const {
    constexpr int BAND = 16;
    if (token_tiles == 1) return make_int2(0, tile * ROWS);
    const u32 band = (u32)tile / (BAND * row_tiles), within = tile - band * BAND * row_tiles;
    const u32 height = min(BAND, token_tiles - (int)band * BAND);
    return make_int2((band * BAND + within % height) * TOKENS, within / height * ROWS);
  }
};

// One producer thread's part of a tile's weights: one piece in every 16 rows, and 16 scale bytes.
struct WeightCopies {
  const u8* pieces;
  const u8* scales;
  i64 group_pitch;
  int groups, piece_steps;  // how many groups of 16 rows, and how many steps, have this piece
  bool has_scales;

  DEVICE WeightCopies(const Args& args, int first_row, int thread) {
    const int row = first_row + thread % 16, block = thread / 16,
              scale_row = first_row + block * 32;
    pieces = weight_piece(args, row, block);
    scales = args.b_scale + scale_row * args.b_scale_stride + thread % 16 * 16;
    group_pitch = 16 * args.b_stride;
    groups = (args.n - row + 15) >> 4;
    piece_steps = (args.k / 32 - block + 7) / 8;
    has_scales = block < ROWS / 32 && scale_row < args.n;
  }

  DEVICE void warm(int step) const {
    const u8* piece = pieces + (u32)step * (8 * BLOCK_PITCH);
    UNROLL for (int group = 0; group < ROWS / 16; group++, piece += group_pitch)
      if (group < groups && step < piece_steps) prefetch(piece);
    if (has_scales) prefetch(scales + (u32)step * 256);
  }

  // Pieces past N or K become zeros.
  DEVICE void start(u32 stage, int step, int thread) const {
    const u8* piece = pieces + (u32)step * (8 * BLOCK_PITCH);
    const u32 place = stage + WEIGHTS_AT + staggered(thread, thread / 16) * 16;
    const int present = step < piece_steps ? groups : 0;
    UNROLL for (int group = 0; group < ROWS / 16; group++, piece += group_pitch)
      copy16(place + group * 2048, piece, group < present);
    if (thread < ROWS / 2)
      copy16(stage + SCALES_AT + thread * 16, scales + (u32)step * 256, has_scales);
  }
};
static_assert(ROWS / 2 <= PRODUCERS, "one thread copies 16 scale bytes");

DEVICE void produce(const Args& args, u32 shared) {
  const int thread = threadIdx.x - CONSUMERS;
  const Schedule schedule(args);
  int warm_end = min(schedule.end_step, schedule.first_step + args.prefetch_steps);
  Ring ring = {shared, 0, 1};  // on the first lap, the wait for parity 1 returns at once
  NO_UNROLL for (int tile = schedule.first_tile; tile < schedule.tiles(); tile += schedule.stride) {
    const int2 corner = schedule.corner(tile);
    const WeightCopies copies(args, corner.y, thread);
    const u8* tokens = args.staged + (i64)corner.x * schedule.steps * 256;
    NO_UNROLL for (int step = schedule.first_step; step < warm_end; step++)
      copies.warm(step);
    warm_end = 0;
    await_predecessor();  // only now, so that the copies follow at once
    NO_UNROLL for (int step = schedule.first_step; step < schedule.end_step;
                   step++, ring.advance(1)) {
      barrier_wait(ring.empty(), ring.parity);
      if (thread == 0) {
        expect_bytes(ring.full(), WEIGHTS_AT);
        copy_bulk(ring.stage(), tokens + (i64)step * WEIGHTS_AT, WEIGHTS_AT, ring.full());
      }
      copies.start(ring.stage(), step, thread);
      arrive_after_copies(ring.full());
    }
  }
  finish_copies();
}
