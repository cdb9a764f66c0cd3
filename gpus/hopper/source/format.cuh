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

// 2^(scale - 127) in both halves of a bf16 pair. Bit 6 makes 0 a subnormal and 255 a NaN.
DEVICE u32 scale_pair(u32 scale) {
  return (scale << 7 | (scale - 1 >= NAN_SCALE - 1 ? 0x40 : 0)) * BOTH_HALVES;
}

// A code `s e e m` laid into a bf16 as `s 000000ee m000000` is its value times 2^-126, the
// subnormal 0.5 included. One integer multiply puts a copy of the nibble under each of the two
// fields. Pair j holds values j and j + 4 of the octet, times 2^-126 * factor.
DEVICE void decode_to_bf16(u32 octet, u32 factor, u32 (&pairs)[4]) {
  UNROLL for (int j = 0; j < 4; j++) {
    const u32 codes = j < 2 ? octet : octet >> 8;
    const u32 copies = j % 2 ? (codes & 0x00F000F0) * 0x0104 : (codes & 0x000F000F) * 0x1040;
    pairs[j] = pair_mul(copies & 0x81C081C0, factor);
  }
}

// Up to this scale, 2^126 times it is a bf16, and decoding needs a single multiply.
constexpr u32 MAX_FOLDED_SCALE = 128;
DEVICE u32 folded_factor(u32 scale) { return (scale + 126) * (BOTH_HALVES << 7); }

DEVICE void decode_any_scale(u32 octet, u32 scale, u32 (&pairs)[4]) {
  decode_to_bf16(octet, folded_factor(127), pairs);
  UNROLL for (int j = 0; j < 4; j++)
    pairs[j] = pair_mul(pairs[j], scale_pair(scale));
}

// e5m2 holds every e2m1 value times 2^13 down to 2^-13 as a normal number. So a group of blocks
// is exact in it if the largest scale is taken as 2^13 and none drops further than this below.
constexpr int E5M2_TOP = 13;
constexpr int MAX_DROP = 26;
