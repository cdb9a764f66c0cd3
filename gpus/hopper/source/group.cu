// The first launch on a stack of experts. Most blocks stage A. The first few list the tiles, and if
// ids are given, sort the slots by expert:
//
//   groups     see stacks.cuh
//   sources    int32 [slots]: the token of each sorted row
//   positions  int32 [slots]: the sorted row of each slot, or -1
//
// The order within an expert changes from run to run. A row's sums do not depend on its place.
#include "epilogue.cuh"
#include "stacks.cuh"
#include "staging.cuh"

// Joins `value` over the experts before this one. A warp takes 32 experts in a row and goes over
// all earlier ones itself, which spares a barrier.
template <class Join, class Value>
DEVICE u32 over_earlier(const Args& args, int expert, Value value) {
  const int lane = threadIdx.x % 32;
  const Join join = {};
  u32 of_warps = 0, of_lanes = lane && expert <= args.experts ? value(expert - 1) : 0;
  NO_UNROLL for (int earlier = lane; earlier < expert - lane; earlier += 32)
    of_warps = join(of_warps, value(earlier));
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const u32 below = __shfl_sync(ALL_LANES, of_lanes, max(lane - distance, 0));
    if (lane >= distance) of_lanes = join(of_lanes, below);
  }
  return join(over_warp(of_warps, join), of_lanes);
}

// Calls `visit(expert)` in whole warps, up to and including the number of experts.
template <class Visit>
DEVICE void for_each_expert(const Args& args, Visit visit) {
  NO_UNROLL for (int expert = threadIdx.x; (expert & ~31) <= args.experts; expert += blockDim.x)
    visit(expert);
}

// Cuts the expert's rows into tiles. The warp that comes to the last expert also ends the list.
template <class Count>
DEVICE void list_groups(const Args& args, int expert, u32 start, Count count) {
  const u32 tiles = over_earlier<Sum>(args, expert, [&](int e) -> u32 {
    return ceil_div(count(e), TOKENS);
  });
  const int rows = expert < args.experts ? count(expert) : 0;
  NO_UNROLL for (int i = 0; i * TOKENS < rows; i++)
    store16_if(true, group_at(args, tiles + i), start + i * TOKENS,
               expert << 16 | min(rows - i * TOKENS, TOKENS), 0, 0);
  if (expert / 32 != args.experts / 32) return;
  const int all = __shfl_sync(ALL_LANES, tiles, args.experts % 32);
  NO_UNROLL for (int i = all + threadIdx.x % 32; i <= args.max_groups; i += 32)
    store16_if(true, group_at(args, i), 0, 0, 0, 0);
}

// A counting sort in which each thread places one slot. Every block counts all the slots, apart by
// whether they come before its own, among them or after, so the blocks need not meet.
DEVICE void sort_slots(const Args& args, u32* counts) {
  constexpr int IN_FLIGHT = 8;
  const int slots = args.m * TOP_K, experts = args.experts;
  const int own_slot = blockIdx.x * blockDim.x + threadIdx.x;
  u32* firsts = counts + 3 * experts;
  NO_UNROLL for (int i = threadIdx.x; i < 3 * experts; i += blockDim.x)
    counts[i] = 0;
  __syncthreads();
  await_predecessor();

  int own_expert = -1, rank = 0;
  NO_UNROLL for (int first = threadIdx.x; first < slots; first += IN_FLIGHT * blockDim.x) {
    int chosen[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      chosen[i] = first + i * blockDim.x < slots ? load_id(args, first + i * blockDim.x) : -1;
    UNROLL for (int& id : chosen)
      id = local_expert(args, id);
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      const int slot = first + i * blockDim.x, part = (slot >= own_slot) + (slot > own_slot);
      if (chosen[i] < 0) continue;
      const u32 earlier = atomicAdd(counts + part * experts + chosen[i], 1);
      if (slot == own_slot) own_expert = chosen[i], rank = earlier;
    }
  }
  __syncthreads();

  auto count = [&](int e) { return counts[e] + counts[experts + e] + counts[2 * experts + e]; };
  for_each_expert(args, [&](int expert) {
    const u32 start = over_earlier<Sum>(args, expert, count);
    if (expert < experts) firsts[expert] = start + counts[expert];
    if (blockIdx.x == 0) list_groups(args, expert, start, count);
  });
  __syncthreads();
  const int position = own_expert < 0 ? -1 : (int)firsts[own_expert] + rank;
  store4_if(own_slot < slots, args.positions + 4ll * own_slot, position);
  store4_if(position >= 0, args.sources + 4ll * position, own_slot / TOP_K);
}

// Without ids the rows come sorted, and `offsets` has each expert's end.
DEVICE u32 end_row(const Args& args, int expert) {
  return clamp(load4(args.offsets + 4 * expert), 0, args.m);
}

DEVICE void list_from_offsets(const Args& args, u32* counts) {
  u32* starts = counts + args.experts;
  await_predecessor();
  for_each_expert(args, [&](int expert) {
    const u32 start = over_earlier<Largest>(args, expert, [&](int e) { return end_row(args, e); });
    if (expert >= args.experts) return;
    starts[expert] = start, counts[expert] = max(start, end_row(args, expert)) - start;
  });
  __syncthreads();
  for_each_expert(args, [&](int expert) {
    const u32 start = starts[min(expert, args.experts - 1)];
    list_groups(args, expert, start, [&](int e) { return counts[e]; });
  });
}

DEVICE void clear_if_in_no_group(const Args& args, int row) {
  if (row < end_row(args, args.experts - 1)) return;
  u32 end = 0;
  NO_UNROLL for (int expert = threadIdx.x % 32; expert < args.experts; expert += 32)
    end = max(end, end_row(args, expert));
  if (row < __reduce_max_sync(ALL_LANES, end)) return;
  NO_UNROLL for (int column = 4 * threadIdx.x; column < args.n; column += 4 * blockDim.x)
    store_columns<4>(args, row, column, {});
}

// Grid: (blocks that sort + tokens, parts of a token). Shared memory holds 4 words for each expert.
extern "C" __global__ void __maxnreg__(A_TYPE == FP32 || BATCH > 2 ? 64 : 40)
    f4gemm_group(const __grid_constant__ Args args) {
  extern __shared__ __align__(16) u8 shared[];
  release_successor();
  const int token = blockIdx.x - (gridDim.x - args.m);
  if (token >= 0) {
    stage_token(args, token);
    if (!ID_BYTES && blockIdx.y == 0) clear_if_in_no_group(args, token);
  } else if (blockIdx.y == 0) {
    if (ID_BYTES) sort_slots(args, (u32*)shared);
    else list_from_offsets(args, (u32*)shared);
  }
}
