// The warpgroup tensor cores on MXFP4 weights, for every precision.
//
// One warpgroup produces: it copies tokens, weights and scales into a ring (ring.cuh). The others
// consume. The weights are wgmma's 64-row operand, which may come from registers, so each lane
// decodes its own and they never return to shared memory. A lane owns two neighbouring rows in each
// of a step's one or two PHASES. The main loop depends on how wide the tokens are. A STACKED kernel
// differs in its schedule, and for gate_up in gathering its tokens and in its epilogue.
#include "hidden.cuh"
#include "producer.cuh"
#if TOKEN_BITS == 8
#include "fp8_loop.cuh"
#else
#include "wide_loop.cuh"
#endif

// The output is made to begin at the lane's first token, which spares each store a 64-bit multiply.
template <int WIDTH>
DEVICE void store(Args args, Sums<WIDTH>& sums, int first_token, int column) {
  args.m -= first_token;
  args.out += first_token * args.out_stride, args.bias += first_token * args.bias_stride;
  sums.for_each_token(0, TOKENS, [&](int token, const RowSums& rows) {
    store_columns(args, token, column, rows.values);
  });
}

// With K cut, the block has only this tile, so the ring's memory is free.
template <int WIDTH>
DEVICE void reduce(const Args& args, Sums<WIDTH>& sums, u8* shared, const Tile& tile, int rank,
                   int slice, int lane_row) {
  const Reduction<CONSUMERS> reduction = {(float*)(shared + RING_AT),
                                          shared_address(shared) + INBOX_BARRIER_AT,
                                          min(args.m - tile.first_token, TOKENS)};
  reduction.open_inbox(args);
  reduction.sync();
  sums.for_each_token(0, TOKENS, [&](int token, const RowSums& rows) {
    token += lane_token();
    if (token < reduction.tokens) *(RowSums*)reduction.at(slice, token, lane_row) = rows;
  });
  reduction.finish(args, rank, tile.first_token, tile.first_row);
}

// A warp sets up one barrier at a time, with a fence, so the warps share them out.
DEVICE void set_up_barriers(u32 shared, int warp) {
  if (threadIdx.x % 32) return;
  NO_UNROLL for (int i = warp; i <= 2 * STAGES; i += CONSUMERS / 32) {
    // A bulk copy arrives on `full`, and so does a stack's posted tile.
    const int full = PRODUCERS + IN_BULK * LINES + STACKED, empty = ROW_WARPS * 32, inbox = 1;
    barrier_init(shared + 8 * i, i == 2 * STAGES ? inbox : i % 2 ? empty : full);
  }
  publish_barriers();
}

DEVICE void consume(const Args& all, u8* shared) {
  const int warp = warp_index(), slice = SLICES == 1 ? 0 : warp / ROW_WARPS;
  set_up_barriers(shared_address(shared), warp);
  meet_at_start();
  const int lane_row = (warp % ROW_WARPS * 8 + threadIdx.x % 32 / 4) * LANE_ROWS;
  ConsumerSchedule schedule(all);
  const int first_step = schedule.first_step + slice, end_step = schedule.end_step;
  const MainLoop loop(warp, lane_row);
  // The broadcast keeps the address in a register, where working it out again would stall.
  Ring ring = {__shfl_sync(ALL_LANES, shared_address(shared), 0), slice, 0};

  NO_UNROLL for (Tile tile; schedule.next(all, ring, tile);) {
    if (!STACKED) {
      tile.first_token = __shfl_sync(ALL_LANES, tile.first_token, 0);  // into uniform registers
      tile.first_row = __shfl_sync(ALL_LANES, tile.first_row, 0);
      await_predecessor();
    }
    const Args args = tile.view(all);
    RowSums bias;
    UNROLL for (int i = 0; i < LANE_ROWS && STACKED; i++)
      bias.values[i] = load_bias(args, 0, tile.first_row + lane_row + i);
    const bool cuts_k = !STACKED && (SLICES > 1 || args.splits > 1);

    loop.run(args, ring, tile, first_step, end_step, [&](auto& sums) {
      if (STACKED && BIAS_TYPE != NONE) sums.add(bias);
      if (GATE_RUN) stage_hidden(args, sums, shared, tile, lane_row);
      else if (cuts_k) reduce(args, sums, shared, tile, schedule.rank, slice, lane_row);
      else store(args, sums, tile.first_token + lane_token(), tile.first_row + lane_row);
    });
    if (cuts_k) return;
  }
}

// Grid: tiles * splits, in clusters of `splits`. If K is not cut at all, fewer blocks may share the
// tiles. A block takes no more registers than it needs, so that stage.cu's can run beside it.
extern "C" __global__ void __maxnreg__(LAUNCH_REGISTERS)
    f4gemm_wgmma(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) u8 shared[];
  if (!STACKED) release_successor();
  if (warp_index() >= CONSUMERS / 32) {
    give_up_registers<PRODUCER_REGISTERS>();
    if (IN_BULK) produce<BulkCopies>(args, shared_address(shared));
    else if (STAGED) produce<GatheredCopies>(args, shared_address(shared));
    else produce<DirectCopies>(args, shared_address(shared));
  } else {
    claim_registers<CONSUMER_REGISTERS>();
    consume(args, shared);
  }
}
