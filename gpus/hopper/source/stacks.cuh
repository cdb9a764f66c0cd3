// Stacks of experts' weights, and the routing that chooses among them. A *slot* is one token's use
// of one expert: token * TOP_K + j.
#pragma once
#include "format.cuh"

// The arguments as a dense GEMM on that expert would have them.
DEVICE Args of_expert(Args args, int expert) {
  args.b += expert * args.b_step;
  args.b_scale += expert * args.b_scale_step;
  args.bias += expert * args.bias_step;
  return args;
}

// The slot's id, or -1 if that is negative or more than any map holds.
DEVICE int load_id(const Args& args, u32 slot) {
  const u8* id = args.ids + slot / TOP_K * args.ids_stride + slot % TOP_K * ID_BYTES;
  const int low = load4(id), high = ID_BYTES == 8 ? load4(id + 4) : 0;
  return high ? -1 : low;
}

// -1 for an id that names no expert here.
DEVICE int local_expert(const Args& args, int id) {
  if (args.map_length) id = (u32)id < args.map_length ? (int)load4(args.expert_map + 4ll * id) : -1;
  return (u32)id < args.experts ? id : -1;
}

DEVICE float routing_weight(const Args& args, int token, int j) {
  return load_float<ROUTING_TYPE>(args.routing + token * args.routing_stride, j);
}

// group.cu lists *groups*, each up to TOKENS sorted rows of one expert, in 16 bytes:
//
//   first row, expert << 16 | rows, the gate_up GEMM's warps that have finished with it, unused
//
// The list ends with empty ones. After `max_groups` come the two GEMMs' counts of claims.
DEVICE u8* group_at(const Args& args, u32 group) { return args.groups + 16ll * group; }
DEVICE u8* finished_warps(const Args& args, u32 group) { return group_at(args, group) + 8; }
DEVICE u8* claim_counter(const Args& args) { return group_at(args, args.max_groups) + 4 * IS_DOWN; }

// The first GEMM on a stack waits before it lets the next launch start. So by the time later
// launches run, the routing and its sorted form are complete, and they read both before their wait.
DEVICE void release_in_order() {
  if (STACKED && !IS_DOWN) await_predecessor();
  release_successor();
}
