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

// Where a tile's row is stored. If the gate's rows all come first, a tile takes 32 of them and 32
// of the up projection's in turn.
DEVICE int stored_row(const Args& args, u32 row) {
  return GATE_RUN == 32 ? row / 64 * 32 + row % 32 + row / 32 % 2 * (args.n / 2) : row;
}

DEVICE const u8* weight_scale(const Args& args, int row, int block) {
  return args.b_scale + shuffled_scale_offset(stored_row(args, row), block, args.b_scale_stride);
}

DEVICE const u8* weight_piece(const Args& args, int row, int block) {
  row = stored_row(args, row);
  if (B_SHUFFLED) return args.b + (row & ~15) * args.b_stride + block * BLOCK_PITCH + row % 16 * 16;
  return args.b + row * args.b_stride + block * BLOCK_PITCH;
}

template <int TYPE>
DEVICE float load_float(const u8* values, int i) {
  if (TYPE == FP32) return __uint_as_float(load4(values + i * 4ll));
  const u32 bits = load2(values + i * 2ll);
  return TYPE == BF16 ? __uint_as_float(bits << 16) : from_fp16(bits);
}

template <int TYPE>
DEVICE u32 round_pair(float first, float second) {
  return TYPE == BF16 ? to_bf16_pair(first, second) : to_fp16_pair(first, second);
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
