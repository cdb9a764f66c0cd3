// Reads A an octet at a time, quantizing it if it is floating point. Four neighbouring lanes
// must take the four octets of one block, and whole warps must call.
#pragma once
#include "format.cuh"

struct RawOctet {
  uint4 low, high;  // fp32 fills both; fp4 has its codes in low.x and its scale in low.y
};

struct Octet {
  u32 pairs[4];  // values (0, 1) to (6, 7) as bf16, each one of 0, 0.5, ... 6 with a sign
  u32 scale;
};

// Where an octet lies. Those past the end of the row are zeros.
struct OctetSource {
  const u8* values;
  const u8* scale;
  bool present;

  OctetSource() = default;
  DEVICE OctetSource(const Args& args, int token, int octet) : present(octet < args.k / 8) {
    constexpr int BYTES = A_TYPE == FP4 ? 4 : A_TYPE == FP32 ? 32 : 16;
    values = args.a + token * args.a_stride + octet * BYTES;
    scale = args.a_scale + (A_SCALES_SHUFFLED
                                ? shuffled_scale_offset(token, octet / 4, args.a_scale_stride)
                                : token * args.a_scale_stride + octet / 4);
  }

  // Also keeps the compiler from putting off the address until after `await_predecessor`.
  DEVICE void warm() const {
    if (present) prefetch(values);
  }

  DEVICE RawOctet load() const {
    RawOctet raw = {};
    if (!present) return raw;
    if (A_TYPE == FP4) raw.low.x = load4(values), raw.low.y = load1(scale);
    else raw.low = load16(values);
    if (A_TYPE == FP32) raw.high = load16(values + 16);
    return raw;
  }
};

// Rounds to odd: the last bit remembers that something was cut, so that rounding again, to fp4 or
// to a scale, gives what rounding the original would.
DEVICE u32 sticky_bf16_pair(u32 first, u32 second) {
  return permute(first, second, 0x7632) | (first & 0xFFFF ? 1 : 0) |
         (second & 0xFFFF ? 0x10000 : 0);
}

DEVICE u32 bf16_pair(const RawOctet& raw, int j) {
  if (A_TYPE == FP32) {
    const uint4& half = j < 2 ? raw.low : raw.high;
    return sticky_bf16_pair(word(half, j % 2 * 2), word(half, j % 2 * 2 + 1));
  }
  const u32 pair = word(raw.low, j);
  if (A_TYPE == BF16) return pair;
  return sticky_bf16_pair(__float_as_uint(from_fp16(pair)), __float_as_uint(from_fp16(pair >> 16)));
}

// The scale that this octet would have alone. It grows with the magnitude, so the scale of a block
// or of a row is the largest of its octets'.
DEVICE u32 own_scale(const RawOctet& raw) {
  if (A_TYPE == FP4) return raw.low.y;
  u32 top = pair_max_magnitude(pair_max_magnitude(bf16_pair(raw, 0), bf16_pair(raw, 1)),
                               pair_max_magnitude(bf16_pair(raw, 2), bf16_pair(raw, 3)));
  top = pair_max_magnitude(top, top >> 16) & 0x7FFF;
  // Carries into the exponent from a mantissa of 1.75 (even) or above 1.5 (up).
  constexpr u32 CARRY = ROUNDING == EVEN ? 0x20 : ROUNDING == UP ? 0x3F : 0;
  return top >= 0x7F80 ? NAN_SCALE : max((int)(top + CARRY >> 7) - 2, 0);
}

// Adding 96 * 2^e leaves a bf16 only the bits down to 2^(e - 1), which is fp4's spacing at 2^e,
// and the adder's ties-to-even does the rounding. Below 1 the spacing is that of 1.
DEVICE u32 round_to_fp4(u32 pair) {
  const u32 binade = pair_max(pair & 0x7F807F80, 0x3F803F80);
  const u32 rounded = pair_fma(binade, 0xC2C0C2C0, pair_fma(binade, 0x42C042C0, pair));
  return ROUNDING == FLOOR ? pair_clamp(rounded, 0x40C040C0) : rounded;  // the others stay below 7
}

DEVICE Octet quantize_octet(const RawOctet& raw) {
  Octet q;
  q.scale = own_scale(raw);
  if (A_TYPE == FP4) {
    u32 strided[4];
    decode_to_bf16(raw.low.x, folded_factor(127), strided);
    UNROLL for (int j = 0; j < 4; j++)
      q.pairs[j] = permute(strided[j % 2 * 2], strided[j % 2 * 2 + 1], j < 2 ? 0x5410 : 0x7632);
    return q;
  }
  q.scale = max(q.scale, __shfl_xor_sync(ALL_LANES, q.scale, 1));
  q.scale = max(q.scale, __shfl_xor_sync(ALL_LANES, q.scale, 2));
  const u32 inverse = (254 - q.scale) * (BOTH_HALVES << 7);
  UNROLL for (int j = 0; j < 4; j++)
    q.pairs[j] = round_to_fp4(pair_mul(bf16_pair(raw, j), inverse));
  return q;
}

// The octet's true values, paired as `decode_to_bf16` pairs the weights.
DEVICE uint4 to_mma_operand(const Octet& q) {
  const u32 scale = scale_pair(q.scale);
  return make_uint4(pair_mul(permute(q.pairs[0], q.pairs[2], 0x5410), scale),
                    pair_mul(permute(q.pairs[0], q.pairs[2], 0x7632), scale),
                    pair_mul(permute(q.pairs[1], q.pairs[3], 0x5410), scale),
                    pair_mul(permute(q.pairs[1], q.pairs[3], 0x7632), scale));
}
