// Stages A for wgmma.cu.
#include "staging.cuh"

// Grid: (tokens, parts of a token).
extern "C" __global__ void __maxnreg__(A_TYPE == FP32 ? 64 : BATCH * 4 + 24)
    f4gemm_stage(const __grid_constant__ Args args) {
  release_successor();
  stage_token(args, blockIdx.x);
}
