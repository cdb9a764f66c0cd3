// Weights to bf16 or fp16, by moving their bits: 15 instructions an octet.
//
// A code `s e e m` laid into a bf16 as `s 000000ee m000000` is its value times 2^-126, the
// subnormal 0.5 included. In an fp16, `s 000ee m000000000` is its value times 2^-14. One multiply
// undoes that and applies the block's scale.
#pragma once
#include "format.cuh"

template <int TYPE>
constexpr u32 CODE_BITS = TYPE == BF16 ? 0x81C081C0 : 0x8E008E00;

template <int TYPE>
DEVICE u32 times(u32 pair, u32 factor) {
  return TYPE == BF16 ? pair_mul(pair, factor) : pair_mul_fp16(pair, factor);
}

// Up to this scale the factor is finite, in both types.
constexpr u32 MAX_FOLDED_SCALE = 128;

// Of a scale in each half. For fp16 they must be at least 98.
template <int TYPE>
DEVICE u32 folded_factors(u32 scales) {
  return TYPE == BF16 ? (scales + 126 * BOTH_HALVES) << 7 : (scales - 98 * BOTH_HALVES) << 10;
}

// Pair j holds values j and j + 4 of the octet. Signs and magnitudes move by different distances,
// and one blend joins them for two pairs at once.
template <int TYPE>
DEVICE void decode(u32 octet, u32 factor, u32 (&pairs)[4]) {
  if (TYPE == BF16) {
    pairs[1] = blend(octet << 2, octet << 8, 0x01FF01FF), pairs[0] = pairs[1] << 4;
    pairs[3] = blend(octet >> 6, octet, 0x01FF01FF), pairs[2] = pairs[3] << 4;
  } else {
    pairs[2] = blend(octet << 1, octet << 4, 0x0E0E0E0E), pairs[0] = pairs[2] << 8;
    pairs[3] = blend(octet >> 3, octet, 0x0E0E0E0E), pairs[1] = pairs[3] << 8;
  }
  UNROLL for (u32& pair : pairs)
    pair = times<TYPE>(pair & CODE_BITS<TYPE>, factor);
}

// Pair j holds the two values of byte t of the piece's word j. That is what the tensor cores want
// of lane t if A is left in its own order, and it takes 20 instructions.
template <int TYPE>
DEVICE void decode_in_order(const uint4& piece, int t, u32 factor, u32 (&pairs)[4]) {
  const u32 twice_each = 0x4400 + t * 0x1111;
  const u32 bytes[2] = {permute(piece.x, piece.y, twice_each),
                        permute(piece.z, piece.w, twice_each)};
  if (TYPE == BF16) {
    UNROLL for (int j = 0; j < 4; j++) {
      const u32 second = blend(bytes[j / 2] << 2, bytes[j / 2], 0x01FF01FF);
      pairs[j] = permute(second << 4, second, j % 2 ? 0x7632 : 0x5410);
    }
  } else {
    const u32 all = permute(bytes[0], bytes[1], 0x6420);
    const u32 first = blend(all << 1, all << 4, 0x0E0E0E0E);
    const u32 second = blend(all >> 3, all, 0x0E0E0E0E);
    UNROLL for (int j = 0; j < 4; j++)
      pairs[j] = permute(first, second, 0x4000 + j * 0x1010);
  }
  UNROLL for (u32& pair : pairs)
    pair = times<TYPE>(pair & CODE_BITS<TYPE>, factor);
}

template <int TYPE>
DEVICE void decode_unscaled(u32 octet, u32 (&pairs)[4]) {
  decode<TYPE>(octet, folded_factors<TYPE>(127 * BOTH_HALVES), pairs);
}

DEVICE void decode_any_scale(u32 octet, u32 scale, u32 (&pairs)[4]) {
  decode_unscaled<BF16>(octet, pairs);
  UNROLL for (u32& pair : pairs)
    pair = pair_mul(pair, scale_pair(scale));
}
