// The fp8 tensor cores on MXFP4 weights, for A that stage.cu has prepared.
//
// One warpgroup produces: it copies tokens, weights and scales into a ring (ring.cuh). The others
// consume. The weights are wgmma's 64-row operand, which may come from registers, so each lane
// decodes its own pieces to e5m2 (e5m2.cuh) and they never return to shared memory. A lane owns
// two neighbouring rows in each of a step's one or two PHASES (phase.cuh):
//
//   scales -> tables -> decode -> 8 wgmmas -> sums += product * row's scale
//
// While one warpgroup is at either end of that line, another has the tensor cores. The last stage
// does two jobs. The fp8 accumulator keeps only about 14 bits, so float32 must take over often. And
// it lets each row choose a new reference scale at each step, so e5m2 need only span 8 blocks.
// A warp that meets operands which still do not fit redoes those sums in bf16 (exact.cuh).
#include "sums.cuh"

// Returns the bits of the lane's rows that are lost.
DEVICE u32 multiply(const Args& args, Sums& sums, Ring& ring, const Lane& lane, const Turns& turns,
                    int first_step, int end_step) {
  u32 lost = 0;
  int blocks_left = args.k / 32 - 8 * first_step - threadIdx.x % 4;
  NO_UNROLL for (int step = first_step; step < end_step; step += SLICES) {
    barrier_wait(ring.full(), ring.parity);
    StepScales scales = lane.step_scales(ring.stage(), 0, blocks_left);
    UNROLL for (int phase = 0; phase < PHASES; phase++) {
      const bool suspect = __any_sync(ALL_LANES, scales.out_of_range());
      Product product;
      product.start(ring.stage(), lane, phase, scales, turns);
      if (phase + 1 < PHASES) scales = lane.step_scales(ring.stage(), phase + 1, blocks_left);
      product.finish();
      product.add_to(sums.of_phase[phase]);
      if (__builtin_expect(suspect, 0)) lost |= lost_rows(ring.stage(), lane, phase, blocks_left);
    }
    barrier_arrive(ring.empty());
    ring.advance(SLICES);
    blocks_left -= 8 * SLICES;
  }
  return lost;
}

DEVICE void consume(const Args& args, u8* shared) {
  const int warp = warp_index(), slice = SLICES == 1 ? 0 : warp / ROW_WARPS;
  const int lane_row = (warp % ROW_WARPS * 8 + threadIdx.x % 32 / 4) * LANE_ROWS;
  const Schedule schedule(args);
  const int first_step = schedule.first_step + slice, end_step = schedule.end_step;
  const Lane lane(lane_row, threadIdx.x % 4);
  const Turns turns(warp / 4);
  // The broadcast keeps the address in a register, where working it out again would stall.
  Ring ring = {__shfl_sync(ALL_LANES, shared_address(shared), 0), slice, 0};

  NO_UNROLL for (int tile = schedule.first_tile; tile < schedule.tiles(); tile += schedule.stride) {
    const int2 corner = schedule.corner(tile);
    TokenScales scales;
    await_predecessor();
    if (TokenScales::FIT_EARLY) scales.load(args, corner.x);
    else scales.warm(args, corner.x);
    Sums sums = {};
    u32 lost = multiply(args, sums, ring, lane, turns, first_step, end_step);
    if (!TokenScales::FIT_EARLY) scales.load(args, corner.x);
    scales.apply(sums);

    lost &= (1 << clamp(args.n - corner.y - lane_row, 0, LANE_ROWS)) - 1;  // not for padding rows
    if (__builtin_expect(__any_sync(ALL_LANES, lost || scales.any_lost()), 0))
      redo_lost_sums(args, sums, lost, corner.x, corner.y + lane_row, first_step, end_step);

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
    barrier_init(ring.full(), PRODUCERS + 1);
    barrier_init(ring.empty(), ROW_WARPS * 32);
    if (threadIdx.x == 0) barrier_init(ring.base + INBOX_BARRIER_AT, 1);
    publish_barriers();
  }
  __syncthreads();
  if (warp_index() >= CONSUMERS / 32) {
    give_up_registers<PRODUCER_REGISTERS>();
    produce(args, shared_address(shared));
  } else {
    claim_registers<CONSUMER_REGISTERS>();
    consume(args, shared);
  }
}
