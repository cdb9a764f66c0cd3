// MXFP4 as the kernels see it. A *block* is 32 values of one row under one scale byte; its codes
// are one 16-byte *piece*, and a 32-bit word of that holds an *octet* of values.
#pragma once
#include "args.cuh"

constexpr u32 NAN_SCALE = 255;
constexpr u32 BOTH_HALVES = 0x00010001;

// Shuffled scales come in 256-byte tiles of 32 rows by 8 blocks. `stride` is bytes per row.
DEVICE i64 shuffled_scale_offset(int row, int block, i64 stride) {
  return (row & ~31) * stride +
         (block / 8 * 256 + block % 4 * 64 + row % 16 * 4 + block / 4 % 2 * 2 + row / 16 % 2);
}

// Shuffled weights keep the pieces of 16 rows side by side, block after block.
constexpr int BLOCK_PITCH = B_SHUFFLED ? 256 : 16;

DEVICE const u8* weight_piece(const Args& args, int row, int block) {
  if (B_SHUFFLED) return args.b + (row & ~15) * args.b_stride + block * BLOCK_PITCH + row % 16 * 16;
  return args.b + row * args.b_stride + block * BLOCK_PITCH;
}

// All ones in each half whose byte is within the limit. Any other carries into bit 8.
DEVICE u32 at_most(u32 bytes, u32 limit) {
  return (~(bytes + (255 - limit) * BOTH_HALVES) >> 8 & BOTH_HALVES) * 0xFFFF;
}

DEVICE bool is_zero(const uint4& piece) {
  return !((piece.x | piece.y | piece.z | piece.w) & 0x77777777);
}

// 2^(scale - 127) in both halves of a bf16 pair. Bit 6 makes 0 a subnormal and 255 a NaN.
DEVICE u32 scale_pair(u32 scale) {
  return (scale << 7 | (scale - 1 >= NAN_SCALE - 1 ? 0x40 : 0)) * BOTH_HALVES;
}

// e5m2 holds every e2m1 value times 2^13 down to 2^-13 as a normal number. So a group of blocks
// is exact in it if the largest scale is taken as 2^13 and none drops further than this below.
constexpr int E5M2_TOP = 13;
constexpr int MAX_DROP = 26;
