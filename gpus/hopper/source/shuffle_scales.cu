// Plain weight scales [N, K / 32] to the shuffled layout, in which the GEMM kernels read them.
#include "format.cuh"

// Grid: (pad32(N), as many as cover out_stride).
extern "C" __global__ void f4gemm_shuffle_scales(const __grid_constant__ Args args) {
  release_successor();
  await_predecessor();
  const int row = blockIdx.x, block = blockIdx.y * blockDim.x + threadIdx.x;
  if (block >= args.out_stride) return;
  const bool real = row < args.n && block < args.k / 32;
  args.out[shuffled_scale_offset(row, block, args.out_stride)] =
      real ? load1(args.b_scale + row * args.b_scale_stride + block) : 0;
}
