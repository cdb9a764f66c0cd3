// The warpgroup tensor cores on MXFP4 weights, for every precision.
//
// One warpgroup produces: it copies tokens, weights and scales into a ring (ring.cuh). The others
// consume. The weights are wgmma's 64-row operand, which may come from registers, so each lane
// decodes its own and they never return to shared memory. A lane owns two neighbouring rows in each
// of a step's one or two PHASES. The main loop depends on how wide the tokens are.
#include "producer.cuh"
#if TOKEN_BITS == 8
#include "fp8_loop.cuh"
#else
#include "wide_loop.cuh"
#endif

DEVICE void consume(const Args& args, u8* shared) {
  const int warp = warp_index(), slice = SLICES == 1 ? 0 : warp / ROW_WARPS;
  const int lane_row = (warp % ROW_WARPS * 8 + threadIdx.x % 32 / 4) * LANE_ROWS;
  const Schedule schedule(args);
  const int first_step = schedule.first_step + slice, end_step = schedule.end_step;
  const MainLoop loop(warp, lane_row);
  // The broadcast keeps the address in a register, where working it out again would stall.
  Ring ring = {__shfl_sync(ALL_LANES, shared_address(shared), 0), slice, 0};

  NO_UNROLL for (int tile = schedule.first_tile; tile < schedule.tiles(); tile += schedule.stride) {
    const int2 corner = schedule.corner(tile);
    await_predecessor();
    Sums sums = {};
    loop.run(args, sums, ring, corner, first_step, end_step);

    if (SLICES == 1 && args.splits == 1) {
      sums.for_each_token([&](int token, const RowSums& rows) {
        store_columns(args, corner.x + token, corner.y + lane_row, rows.values);
      });
      continue;
    }
    // With K cut, the block has only this tile, so the ring's memory is free.
    const Reduction<CONSUMERS> reduction = {(float*)(shared + RING_AT),
                                            ring.base + INBOX_BARRIER_AT,
                                            min(args.m - corner.x, TOKENS)};
    reduction.open_inbox(args);
    reduction.sync();
    sums.for_each_token([&](int token, const RowSums& rows) {
      if (token < reduction.tokens) *(RowSums*)reduction.at(slice, token, lane_row) = rows;
    });
    reduction.finish(args, schedule.rank, corner.x, corner.y);
    return;
  }
}

// Grid: tiles * splits, in clusters of `splits`. If K is not cut at all, fewer blocks may share the
// tiles. A block takes no more registers than it needs, so that stage.cu's can run beside it.
extern "C" __global__ void __maxnreg__(LAUNCH_REGISTERS)
    f4gemm_wgmma(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) u8 shared[];
  release_successor();
  if (threadIdx.x < STAGES) {
    const Ring ring = {shared_address(shared), (int)threadIdx.x, 0};
    barrier_init(ring.full(), PRODUCERS + STAGED);
    barrier_init(ring.empty(), ROW_WARPS * 32);
    if (threadIdx.x == 0) barrier_init(ring.base + INBOX_BARRIER_AT, 1);
    publish_barriers();
  }
  __syncthreads();
  if (warp_index() >= CONSUMERS / 32) {
    give_up_registers<PRODUCER_REGISTERS>();
    if (STAGED) produce<StagedCopies>(args, shared_address(shared));
    else produce<DirectCopies>(args, shared_address(shared));
  } else {
    claim_registers<CONSUMER_REGISTERS>();
    consume(args, shared);
  }
}
