// Which tiles, and which steps of K, a block of wgmma.cu takes.
#pragma once
#include "reduction.cuh"
#include "ring.cuh"
#include "stacks.cuh"

struct Tile {
  int first_token, first_row;
  int end_token, expert;  // these three are for a stack
  u32 group;

  DEVICE int tokens() const { return end_token - first_token; }

  // With these, the rest of the kernel sees a dense GEMM.
  DEVICE Args view(Args args) const {
    if (!STACKED) return args;
    args.m = end_token;
    return of_expert(args, expert);
  }
};

DEVICE int steps_of(const Args& args) { return ceil_div(args.k, 32 * STEP_BLOCKS); }

// The row of A that a tile's token stands for. Those past the end repeat the last.
DEVICE int source_token(const Args& args, int token) {
  token = min(token, args.m - 1);
  return GATE_RUN ? load4(args.sources + 4ll * token) : token;
}

// Steps [first_step, end_step) of every `stride`-th tile. The producer and the consumers each work
// that out.
struct FixedSchedule {
  u32 index, stride, token_tiles, row_tiles;
  int rank, first_step, end_step;

  DEVICE FixedSchedule(const Args& args)
      : index(per_split(args, blockIdx.x)),
        stride(per_split(args, gridDim.x)),
        token_tiles(ceil_div(args.m, TOKENS)),
        row_tiles(ceil_div(args.n, ROWS)),
        rank(blockIdx.x - index * args.splits),
        first_step(split_start(args, steps_of(args), rank)),
        end_step(split_start(args, steps_of(args), rank + 1)) {}

  // Tiles that run together form a patch, which shares operands in L2.
  DEVICE bool next(const Args&, const Ring&, Tile& tile) {
    constexpr u32 BAND = 16;
    if (index >= token_tiles * row_tiles) return false;
    tile = {0, (int)index * ROWS};
    if (token_tiles > 1) {
      const u32 band = index / (BAND * row_tiles);
      const u32 within = index - band * BAND * row_tiles,
                height = min(BAND, token_tiles - band * BAND);
      tile = {(int)(band * BAND + within % height) * TOKENS, (int)(within / height) * ROWS};
    }
    index += stride;
    return true;
  }
};

// On a stack, tiles differ in their tokens and multiprocessors in their share of memory's speed. So
// a producer *claims* a run of one group's tiles whenever it has none left, and posts each to its
// consumers beside the tile's first stage.
//
// The down GEMM's blocks start as the gate_up GEMM's end. With narrow tiles they wait only for the
// group that they claim, so memory stays busy between the two. That cannot deadlock, since by then
// every block of the gate_up GEMM has started. Wide tiles would lose more to the counting's fences.
constexpr bool WAITS_BY_GROUP = WIDTHS == 1;

struct ClaimedSchedule {
  static constexpr int rank = 0, first_step = 0;
  int end_step;
  u32 claims = 0;
  int end_row = 0;

  DEVICE ClaimedSchedule(const Args& args) : end_step(steps_of(args)) {}

  DEVICE bool next(const Args& args, const Ring& ring, Tile& tile) {
    if (claims && (tile.first_row += ROWS) < end_row) return true;
    u32 claim = blockIdx.x;
    if (claims++) {
      const u32 shared = ring.base + CLAIMS_AT + claims % 2 * 16;
      if (threadIdx.x == CONSUMERS) store_shared16(shared, {take_ticket(claim_counter(args))});
      named_sync(PRODUCER_BARRIER, PRODUCERS);
      claim = gridDim.x + load_shared16(shared).x;
    }
    const u32 of_group = ceil_div(args.n, args.claimed_rows), group = claim / of_group;
    if (group >= args.max_groups) return false;
    const uint2 listed = load8(group_at(args, group));
    if (!listed.y) return false;
    if (IS_DOWN && !WAITS_BY_GROUP) await_predecessor();
    if (IS_DOWN && WAITS_BY_GROUP)
      while (load_acquiring(finished_warps(args, group)) < args.warps_per_group)
        pause();
    const int first_row = claim % of_group * args.claimed_rows;
    tile = {(int)listed.x, first_row, (int)(listed.x + (listed.y & 0xFFFF)), (int)(listed.y >> 16),
            group};
    end_row = min(first_row + args.claimed_rows, args.n);
    return true;
  }

  // One thread calls this for every stage. A tile with no tokens ends the schedule.
  DEVICE static void post(const Ring& ring, const Tile& tile) {
    store_shared16(ring.posted(), {(u32)tile.first_token, (u32)tile.first_row,
                                   tile.expert << 16 | (u32)tile.tokens(), tile.group});
    barrier_arrive(ring.full());
  }
};

struct PostedSchedule : ClaimedSchedule {
  using ClaimedSchedule::ClaimedSchedule;

  DEVICE bool next(const Args&, const Ring& ring, Tile& tile) const {
    barrier_wait(ring.full(), ring.parity);
    const uint4 posted = load_shared16(ring.posted());
    // The broadcasts tell the compiler that all lanes take the same branches.
    const int first = __shfl_sync(ALL_LANES, posted.x, 0),
              both = __shfl_sync(ALL_LANES, posted.z, 0);
    tile = {first, (int)posted.y, first + (both & 0xFFFF), both >> 16, posted.w};
    return both;
  }
};

#if STACKED
using ProducerSchedule = ClaimedSchedule;
using ConsumerSchedule = PostedSchedule;
#else
using ProducerSchedule = FixedSchedule;
using ConsumerSchedule = FixedSchedule;
#endif
