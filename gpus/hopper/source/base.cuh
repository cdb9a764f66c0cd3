// Short names. NVRTC comes without CUDA's headers.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_TWICE _Pragma("unroll 2")
#define NO_UNROLL _Pragma("unroll 1")

constexpr u32 ALL_LANES = 0xFFFFFFFF;

DEVICE int ceil_div(u32 x, u32 y) { return (x + y - 1) / y; }
constexpr int clamp(int x, int low, int high) { return x < low ? low : x > high ? high : x; }
DEVICE u32 half_of(u32 pair, int i) { return i ? pair >> 16 : pair & 0xFFFF; }
DEVICE u32 word(const uint4& v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }

// The broadcast tells the compiler that the index is the same in every lane.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }
