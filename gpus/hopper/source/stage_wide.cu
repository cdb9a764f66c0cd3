// Stages A for W4A16 in wgmma.cu: 16-bit values, paired as `decode` pairs the weights.
//
//   staged   [token tiles, K / 64, TOKENS, 128 bytes]: what shared memory will hold
//
// A thread takes one block of one token. Its 16-byte chunk j gets pair j of the four octets.
#include "activations.cuh"

// Grid: (token tiles * as many as cover a token's blocks, TOKENS). Padding repeats the last token.
extern "C" __global__ void f4gemm_stage_wide(const __grid_constant__ Args args) {
  release_successor();
  const int blocks = ceil_div(args.k, 32 * STEP_BLOCKS) * STEP_BLOCKS;
  const int parts = ceil_div(blocks, blockDim.x), tile = blockIdx.x / parts;
  const int block = blockIdx.x % parts * blockDim.x + threadIdx.x;
  const int token = tile * gridDim.y + blockIdx.y;
  u8* line = args.staged + (((i64)tile * blocks + block) / 2 * gridDim.y + blockIdx.y) * 128;
  OctetSource sources[4];
  UNROLL for (int w = 0; w < 4; w++)
    sources[w] = OctetSource(args, min(token, args.m - 1), 4 * block + w);
  sources[0].warm();
  await_predecessor();

  uint4 octets[4];
  UNROLL for (int w = 0; w < 4; w++)
    octets[w] = to_mma_operand(sources[w].load());
  UNROLL for (int j = 0; j < 4; j++)
    store16_if(block < blocks, line + (block % 2 * 4 + j ^ token % 8) * 16, word(octets[0], j),
               word(octets[1], j), word(octets[2], j), word(octets[3], j));
}
