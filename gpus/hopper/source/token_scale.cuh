// The word that goes with a token staged as fp8.
//
// Usually it is a float32 that multiplies the token's sums: a power of two, or NaN if the token
// holds one. But a W4A4 token may have *strays*, blocks too far below its largest for e5m2. They
// are staged as zeros, and then the sign is set and the mantissa describes them:
//
//   sign | exponent | a bound on the strays' size, 8 bits | the token's largest block, 15 bits
#pragma once
#include "format.cuh"

constexpr int BLOCK_INDEX_BITS = 15;

// An octet's share in the size of the strays, whose sum stays below 2^23.
DEVICE u32 stray_units(int drop) { return 1 << max(MAX_DROP + 7 - drop, 0); }

struct TokenScale {
  u32 bits;

  DEVICE static u8* at(const Args& args, int token) {
    return args.token_scale + (i64)token * args.token_scale_stride;
  }

  DEVICE static TokenScale of(u32 exponent, u32 units, u32 top_block) {
    const u32 size = (__float_as_uint((float)units) + 0xFFFFF >> 20) - (127 << 3);  // rounded up
    return {exponent << 23 | (units ? 1u << 31 | size << BLOCK_INDEX_BITS | top_block : 0)};
  }

  DEVICE bool has_strays() const { return PRECISION == W4A4 && (int)bits < 0; }
  DEVICE float factor() const { return __uint_as_float(has_strays() ? bits & 0x7F800000 : bits); }
  DEVICE int top_block() const { return bits & (1 << BLOCK_INDEX_BITS) - 1; }

  // At least the sum of the strays' magnitudes. A unit is 8 values of 6 * 2^-7 times the factor.
  DEVICE float stray_size(float times) const {
    const float units = __uint_as_float((bits >> BLOCK_INDEX_BITS & 0xFF) + (127 << 3) << 20);
    return units * 0.375f * times * factor();
  }
};
