// The warpgroup of wgmma.cu that fills the ring.
#pragma once
#include "ring.cuh"

// One thread's part of a tile's weights: one piece in every ROUND rows, and 16 scale bytes.
struct WeightCopies {
  static constexpr int ROUND = PRODUCERS / STEP_BLOCKS;
  const u8* pieces;
  const u8* scales;
  i64 round_pitch;
  int row, block;
  int rounds, piece_steps;  // how many rounds, and how many steps, have this piece
  bool has_scales;

  DEVICE WeightCopies(const Args& args, int first_row, u32 thread)
      : row(thread / (16 * STEP_BLOCKS) * 16 + thread % 16), block(thread / 16 % STEP_BLOCKS) {
    const int scale_row = first_row + thread / 16 * 32;
    pieces = weight_piece(args, first_row + row, block);
    scales = args.b_scale + scale_row * args.b_scale_stride + thread % 16 * 16;
    round_pitch = ROUND * args.b_stride;
    rounds = (u32)(args.n - first_row - row + ROUND - 1) / ROUND;
    piece_steps = (u32)(args.k / 32 - block + STEP_BLOCKS - 1) / STEP_BLOCKS;
    has_scales = thread < ROWS / 2 && scale_row < args.n;
  }

  DEVICE const u8* first_piece(u32 step) const {
    return pieces + step * (STEP_BLOCKS * BLOCK_PITCH);
  }
  DEVICE const u8* step_scales(u32 step) const { return scales + step / (8 / STEP_BLOCKS) * 256; }

  DEVICE void warm(int step) const {
    const u8* piece = first_piece(step);
    UNROLL for (int round = 0; round < ROWS / ROUND; round++, piece += round_pitch)
      if (round < rounds && step < piece_steps) prefetch(piece);
    if (has_scales) prefetch(step_scales(step));
  }

  // Pieces past N or K become zeros.
  DEVICE void start(u32 stage, int step, int thread) const {
    const u8* piece = first_piece(step);
    const int present = step < piece_steps ? rounds : 0;
    const u32 even = piece_at(row, block), odd = piece_at(row + ROUND, block);
    UNROLL for (int round = 0; round < ROWS / ROUND; round++, piece += round_pitch)
      copy16(stage + (round % 2 ? odd : even) + round / 2 * 4096, piece, round < present);
    if (thread < ROWS / 2) copy16(stage + SCALES_AT + thread * 16, step_scales(step), has_scales);
  }
};
static_assert(ROWS / 2 <= PRODUCERS, "one thread copies 16 scale bytes");

// A step of staged A is one run of bytes.
struct StagedCopies {
  const u8* tokens;

  DEVICE StagedCopies(const Args& args, int first_token, u32)
      : tokens(args.staged + (i64)first_token * ceil_div(args.k, 32 * STEP_BLOCKS) * TOKEN_BYTES) {}

  DEVICE void start(const Ring& ring, int step, int thread) const {
    if (thread) return;
    expect_bytes(ring.full(), WEIGHTS_AT);
    copy_bulk(ring.stage(), tokens + (i64)step * WEIGHTS_AT, WEIGHTS_AT, ring.full());
  }
};

// A as the caller gave it. A thread takes one octet of every ROUND-th token.
struct DirectCopies {
  static constexpr int OCTETS = 4 * STEP_BLOCKS, ROUND = PRODUCERS / OCTETS;
  const u8* octets;
  i64 round_pitch;
  int rounds, octet_steps;

  DEVICE DirectCopies(const Args& args, int first_token, u32 thread) {
    const int token = first_token + thread / OCTETS;
    octets = args.a + token * args.a_stride + thread % OCTETS * 16;
    round_pitch = ROUND * args.a_stride;
    rounds = (u32)(args.m - token + ROUND - 1) / ROUND;
    octet_steps = (args.k / 8 - thread % OCTETS + OCTETS - 1) / OCTETS;
  }

  // Octets past M or K become zeros.
  DEVICE void start(const Ring& ring, int step, u32 thread) const {
    const u8* octet = octets + (i64)step * TOKEN_BYTES;
    const int present = step < octet_steps ? rounds : 0;
    const u32 even = chunk_at(thread / OCTETS, thread % OCTETS);
    const u32 odd = chunk_at(thread / OCTETS + ROUND, thread % OCTETS);
    UNROLL for (int round = 0; round < TOKENS / ROUND; round++, octet += round_pitch)
      copy16(ring.stage() + (round % 2 ? odd : even) + round / 2 * ROUND * 256, octet,
             round < present);
  }
};

template <class TokenCopies>
DEVICE void produce(const Args& args, u32 shared) {
  const int thread = threadIdx.x - CONSUMERS;
  const Schedule schedule(args);
  int warm_end = min(schedule.end_step, schedule.first_step + args.prefetch_steps);
  Ring ring = {shared, 0, 1};  // on the first lap, the wait for parity 1 returns at once
  NO_UNROLL for (int tile = schedule.first_tile; tile < schedule.tiles(); tile += schedule.stride) {
    const int2 corner = schedule.corner(tile);
    const WeightCopies weights(args, corner.y, thread);
    const TokenCopies tokens(args, corner.x, thread);
    NO_UNROLL for (int step = schedule.first_step; step < warm_end; step++)
      weights.warm(step);
    warm_end = 0;
    await_predecessor();  // only now, so that the copies follow at once
    NO_UNROLL for (int step = schedule.first_step; step < schedule.end_step;
                   step++, ring.advance(1)) {
      barrier_wait(ring.empty(), ring.parity);
      if (STAGED) tokens.start(ring, step, thread);
      weights.start(ring.stage(), step, thread);
      if (!STAGED) tokens.start(ring, step, thread);
      arrive_after_copies(ring.full());
    }
  }
  finish_copies();
}
