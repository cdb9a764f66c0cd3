// The benchmark's floor: reads a weight's codes and scales, and does nothing with them.
#include "args.cuh"

constexpr int IN_FLIGHT = 4;  // loads in flight

// The strides hold the two lengths in bytes. The grid covers their sum.
extern "C" __global__ void f4gemm_read_floor(const __grid_constant__ Args args) {
  uint4 loaded[IN_FLIGHT] = {};
  UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
    const i64 at = (((i64)blockIdx.x * IN_FLIGHT + i) * blockDim.x + threadIdx.x) * 16;
    if (at < args.b_stride + args.b_scale_stride)
      loaded[i] =
          load16_once(at < args.b_stride ? args.b + at : args.b_scale + (at - args.b_stride));
  }
  u32 digest = 0;
  UNROLL for (const uint4& v : loaded)
    digest ^= v.x ^ v.y ^ v.z ^ v.w;
  if (digest == 0x5EED5EED && args.m) *args.out = 0;  // m is 0, which the compiler cannot know
}
