// The warpgroup of wgmma.cu that fills the ring.
#pragma once
#include "schedule.cuh"

// One thread's part of a tile's weights: one piece in every ROUND rows, and 16 scale bytes.
struct WeightCopies {
  static constexpr int ROUND = PRODUCERS / STEP_BLOCKS;
  // Few blocks read each weight, so it need not push the tokens and the code out of L2.
  static constexpr bool STREAMED = TOKENS <= 128;
  const u8* pieces;
  const u8* scales;
  int row, block;
  int rounds, piece_steps;  // how many rounds, and how many steps, have this piece
  bool has_scales;

  DEVICE WeightCopies(const Args& args, int first_row, u32 thread)
      : row(thread / (16 * STEP_BLOCKS) * 16 + thread % 16), block(thread / 16 % STEP_BLOCKS) {
    const int scale_row = first_row + thread / 16 * 32;
    pieces = weight_piece(args, first_row + row, block);
    scales = weight_scale(args, scale_row, 0) + thread % 16 * 16;
    rounds = (u32)(args.n - first_row - row + ROUND - 1) / ROUND;
    piece_steps = (u32)(args.k / 32 - block + STEP_BLOCKS - 1) / STEP_BLOCKS;
    has_scales = thread < ROWS / 2 && scale_row < args.n;
  }

  DEVICE static i64 pitch_after(const Args& args, int round) {
    return (stored_row(args, (round + 1) * ROUND) - stored_row(args, round * ROUND)) *
           args.b_stride;
  }
  DEVICE const u8* first_piece(u32 step) const {
    return pieces + step * (STEP_BLOCKS * BLOCK_PITCH);
  }
  DEVICE const u8* step_scales(u32 step) const { return scales + step / (8 / STEP_BLOCKS) * 256; }

  DEVICE void warm(const Args& args, int step) const {
    const u8* piece = first_piece(step);
    UNROLL for (int round = 0; round < ROWS / ROUND; piece += pitch_after(args, round++))
      if (round < rounds && step < piece_steps) prefetch(piece);
    if (has_scales) prefetch(step_scales(step));
  }

  // Pieces past N or K become zeros.
  DEVICE void start(const Args& args, u32 stage, int step, int thread) const {
    const u8* piece = first_piece(step);
    const int present = step < piece_steps ? rounds : 0;
    auto at = [&](u32 offset) { return STREAMED ? unfoldable_sum(stage, offset) : stage + offset; };
    constexpr auto copy = STREAMED ? stream16 : copy16;
    const u32 even = at(piece_at(row, block)), odd = at(piece_at(row + ROUND, block));
    UNROLL for (int round = 0; round < ROWS / ROUND; piece += pitch_after(args, round++))
      copy((round % 2 ? odd : even) + round / 2 * 4096, piece, round < present, true);
    copy(at(SCALES_AT + thread * 16), step_scales(step), has_scales, thread < ROWS / 2);
  }
};
static_assert(ROWS / 2 <= PRODUCERS, "one thread copies 16 scale bytes");

constexpr int LINES = TOKEN_BYTES / 128;  // of a token, in a step

// A tile's part of a line of staged A is one run of bytes. Here and in GatheredCopies, tokens past
// the end keep stale bytes, which reach only their own sums.
//
// With few rows, the slowest producer warp sets the pace. So each line has a warp of its own,
// counted from the last, since the first ones copy the scales.
struct BulkCopies {
  int line;
  const u8* tokens;
  u32 rows, bytes;

  DEVICE BulkCopies(const Args& args, int first_token, u32)
      : line((CONSUMERS + PRODUCERS) / 32 - 1 - warp_index()),
        rows(IS_DOWN ? args.m - first_token : args.m),  // see hidden.cuh
        bytes(min(args.m - first_token, TOKENS) * 128) {
    const i64 first_line = (i64)first_token * (IS_DOWN ? args.staged_lines : 1);
    tokens = args.staged + (first_line + (i64)line * rows) * 128;
  }

  DEVICE void start(const Args&, const Ring& ring, u32 step, int) const {
    if (line >= LINES || !elected()) return;
    expect_bytes(ring.full(), bytes);
    const u8* source = tokens + (u64)(step * TOKEN_BYTES) * rows;
    copy_bulk(ring.stage() + line * LINE_PITCH, source, bytes, ring.full());
  }
};
static_assert(LINES <= PRODUCERS / 32, "one warp copies a line");

// Any rows of staged A. A thread takes one chunk of each line, of every ROUND-th token.
struct GatheredCopies {
  static constexpr int ROUND = PRODUCERS / 8, ROUNDS = (TOKENS + ROUND - 1) / ROUND;
  u32 chunks[ROUNDS];  // in the first line
  int rounds;

  DEVICE GatheredCopies(const Args& args, int first_token, u32 thread) {
    const int token = first_token + thread / 8;
    rounds = (args.m - token + ROUND - 1) / ROUND;
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      const u32 row = source_token(args, token + round * ROUND);
      chunks[round] = row * args.staged_lines * 8 + (thread ^ row) % 8;
    }
  }

  DEVICE void start(const Args& args, const Ring& ring, int step, u32 thread) const {
    const u32 first = ring.stage() + chunk_at(thread / 8, thread % 8);
    const u8* lines = args.staged + step * TOKEN_BYTES;
    UNROLL for (int i = 0; i < ROUNDS * LINES; i++) {
      const int round = i / LINES, line = i % LINES;
      copy16(first + line * LINE_PITCH + round * ROUND * 128,
             lines + chunks[round] * 16ull + line * 128, true, round < rounds);
    }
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
  DEVICE void start(const Args&, const Ring& ring, int step, u32 thread) const {
    const u8* octet = octets + (i64)step * TOKEN_BYTES;
    const int present = step < octet_steps ? rounds : 0;
    const u32 even = chunk_at(thread / OCTETS, thread % OCTETS);
    const u32 odd = chunk_at(thread / OCTETS + ROUND, thread % OCTETS);
    UNROLL for (int round = 0; round < TOKENS / ROUND; round++, octet += round_pitch)
      copy16(ring.stage() + (round % 2 ? odd : even) + round / 2 * ROUND * 256, octet,
             round < present);
  }
};

// The consumers set the barriers up meanwhile, so a dense block's first copies are ready to go.
template <class TokenCopies>
DEVICE void produce(const Args& all, u32 shared) {
  const int thread = threadIdx.x - CONSUMERS;
  ProducerSchedule schedule(all);
  Ring ring = {shared, 0, 1};  // on the first lap, the wait for parity 1 returns at once
  bool waited = STACKED;
  if (STACKED) meet_at_start();
  NO_UNROLL for (Tile tile; schedule.next(all, ring, tile);) {
    const Args args = tile.view(all);
    const WeightCopies weights(args, tile.first_row, thread);
    const TokenCopies tokens(args, tile.first_token, thread);
    if (!waited) {
      const int warm_end = min(schedule.end_step, schedule.first_step + args.prefetch_steps);
      NO_UNROLL for (int step = schedule.first_step; step < warm_end; step++)
        weights.warm(args, step);
      meet_at_start();
      await_predecessor();
      waited = true;
    }
    NO_UNROLL for (int step = schedule.first_step; step < schedule.end_step;
                   step++, ring.advance(1)) {
      barrier_wait(ring.empty(), ring.parity);
      if (IN_BULK) tokens.start(args, ring, step, thread);
      weights.start(args, ring.stage(), step, thread);
      if (!IN_BULK) tokens.start(args, ring, step, thread);
      arrive_after_copies(ring.full());
      if (STACKED && thread == 0) ClaimedSchedule::post(ring, tile);
    }
  }
  if (STACKED) {
    barrier_wait(ring.empty(), ring.parity);
    arrive_after_copies(ring.full());
    if (IN_BULK && thread < LINES) barrier_arrive(ring.full());
    if (thread == 0) ClaimedSchedule::post(ring, {});
    await_predecessor();  // or later launches could overtake it
  }
  finish_copies();
}
