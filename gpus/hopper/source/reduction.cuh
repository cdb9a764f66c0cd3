// Adds up a tile whose K is cut: into SLICES over the block's warps, and into args.splits over the
// blocks of a cluster. Both are added in a fixed order, so the same input gives the same bits.
//
//   partial  [SLICES, tokens, ROWS + 4]   what this block's warps found
//   inbox    [runs, 32 lanes, 4]          what the cluster's blocks found for this block's share
//
// A *run* is the 128 neighbouring sums that one warp adds at a time. Runs are dealt round the
// blocks, and each block sends its sum of a run to the owner. So the sums cross the cluster once,
// and no block waits for another to read it.
#pragma once
#include "async.cuh"
#include "epilogue.cuh"
#include "gating.cuh"

constexpr int MAX_SPLITS = 8;  // the largest portable cluster

// x / args.splits, for x below 2^28 or a single split.
DEVICE u32 per_split(const Args& args, u32 x) { return (u64)x * args.split_reciprocal >> 31; }

// The part of `count` things that falls to the block of this rank begins here.
DEVICE int split_start(const Args& args, int count, int rank) {
  return per_split(args, count * rank);
}

DEVICE void operator+=(float4& sum, const float4& x) {
  sum.x += x.x, sum.y += x.y, sum.z += x.z, sum.w += x.w;
}

// For the block's first THREADS threads; any others must exit.
template <int THREADS>
struct Reduction {
  static constexpr int PITCH = ROWS + 4;  // spreads a fragment's tokens over the banks
  static constexpr int RUN_BYTES = 512;
  float* partial;
  u32 barrier;  // the inbox's, set up for one arrival
  int tokens;

  DEVICE float* at(int slice, int token, int row) const {
    return partial + (slice * tokens + token) * PITCH + row;
  }
  DEVICE float4* inbox() const { return (float4*)at(SLICES, 0, 0); }
  DEVICE static void sync() { named_sync(1, THREADS); }

  // From here on, other blocks may write to the inbox. This fences nothing, so the caller must
  // already have used all that it loaded from that memory.
  DEVICE void open_inbox(const Args& args) const {
    if (args.splits > 1) cluster_arrive();
  }

  DEVICE void finish(const Args& args, int rank, int first_token, int first_row) const {
    const int lane = threadIdx.x % 32, fours = tokens * (ROWS / 4), runs = ceil_div(fours, 32);
    // For whole warps, since a gate's sums meet the up projection's in a shuffle.
    auto store = [&](u32 four, const float4& sum) {
      float x[4] = {sum.x, sum.y, sum.z, sum.w};
      int column = first_row + four % (ROWS / 4) * 4;
      if (GATE_RUN) {
    UNROLL for (float& value : x)
          value = gated(args, value, __shfl_xor_sync(ALL_LANES, value, RUN / 4));
        column = column < args.n && column / RUN % 2 == 0 ? hidden_column(column) : args.n;
      }
      if (four < fours) store_columns<4>(args, first_token + four / (ROWS / 4), column, x);
    };
    sync();
    if (args.splits == 1) {
      UNROLL_TWICE for (int four = threadIdx.x; four - lane < fours; four += THREADS)
        store(four, over_slices(min(four, fours - 1)));
      return;
    }

    const int own_runs = per_split(args, runs - rank + args.splits - 1);
    if (threadIdx.x == 0) expect_bytes(barrier, own_runs * args.splits * RUN_BYTES);
    cluster_wait();
    UNROLL_TWICE for (int run = warp_index(); run < runs; run += THREADS / 32) {
      const int round = per_split(args, run) * args.splits;
      send(run - round, shared_address(inbox() + (round + rank) * 32 + lane),
           over_slices(min(run * 32 + lane, fours - 1)), barrier);
    }

    barrier_wait_for_cluster(barrier, 0);
    NO_UNROLL for (int own = warp_index(); own < own_runs; own += THREADS / 32) {
      const int round = own * args.splits, four = (round + rank) * 32 + lane;
      const float4* received = inbox() + round * 32 + lane;
      float4 sum = received[0];
      UNROLL for (int block = 1; block < MAX_SPLITS; block++)
        if (block < args.splits) sum += received[block * 32];
      store(four, sum);
    }
  }

  DEVICE float4 over_slices(u32 four) const {
    const int token = four / (ROWS / 4), row = four % (ROWS / 4) * 4;
    float4 sum = *(float4*)at(0, token, row);
    UNROLL for (int slice = 1; slice < SLICES; slice++)
      sum += *(float4*)at(slice, token, row);
    return sum;
  }
};
