// Reads A an octet at a time, and rounds it as PRECISION says. This is all that tells the three
// precisions apart.
#pragma once
#include "halves.cuh"
#include "token_scale.cuh"

// fp32 fills both. fp4 and e4m3 come quantized, with their codes in `low` and the scale in high.x.
struct RawOctet {
  uint4 low, high;
};
constexpr bool COMES_QUANTIZED = A_TYPE == FP4 || A_TYPE == E4M3;

struct Octet {
  u32 pairs[4];  // values (0, 1) to (6, 7) as bf16, each an e2m1 (W4A4) or an e4m3 (W4A8)
  u32 scale;
};

template <int TYPE>
constexpr int OCTET_BYTES = TYPE == FP4    ? 4
                            : TYPE == FP32 ? 32
                                           : 16;

template <int TYPE>
DEVICE RawOctet load_octet(const u8* values) {
  return {load16(values), TYPE == FP32 ? load16(values + 16) : uint4{}};
}

// Where a line of staged A begins: see staging.cuh.
DEVICE i64 line_at(const Args& args, int row, int line) {
  return (STACKED ? (i64)row * args.staged_lines + line : (i64)line * args.m + row) * 128;
}

// In a line of fp8, values stand in the order in which wgmma.cu's lanes decode the weights. Lane t
// decodes block t, and one pair of wgmmas takes two of its words w: first their low halves, then
// their high ones. So half h of word w of block t is bytes 4t to 4t + 3 of chunk
// 4 * (w / 2) + 2h + w % 2.
DEVICE u32 fp8_half_at(u32 row, u32 octet, u32 h) {
  const u32 t = octet / 4 % 4, w = octet % 4;
  return (4 * (w / 2) + 2 * h + w % 2 ^ row % 8) * 16 + 4 * t;
}

// Where an octet lies. Those past the end of the row are zeros. An A of e4m3 is a staged one.
struct OctetSource {
  const u8* values;
  const u8* scale;
  int to_second_half;
  bool present;

  OctetSource() = default;
  DEVICE OctetSource(const Args& args, int token, int octet) : present(octet < args.k / 8) {
    values = args.a + token * args.a_stride + octet * OCTET_BYTES<A_TYPE>;
    scale = args.a_scale + (A_SCALES_SHUFFLED
                                ? shuffled_scale_offset(token, octet / 4, args.a_scale_stride)
                                : token * args.a_scale_stride + octet / 4);
    if (A_TYPE != E4M3) return;
    values = args.a + line_at(args, token, octet / 16) + fp8_half_at(token, octet, 0);
    scale = TokenScale::at(args, token);
    to_second_half = fp8_half_at(token, octet, 1) - fp8_half_at(token, octet, 0);
  }

  // Also keeps the compiler from putting off the address until after `await_predecessor`.
  DEVICE void warm() const {
    if (present) prefetch(values);
  }

  DEVICE RawOctet load() const {
    RawOctet raw = {};
    if (!present) return raw;
    if (A_TYPE == FP4) raw.low.x = load4(values), raw.high.x = load1(scale);
    if (A_TYPE == E4M3) {
      raw.low.x = load4(values), raw.low.y = load4(values + to_second_half);
      raw.high.x = min((load4(scale) >> 23) + E5M2_TOP, NAN_SCALE);
    }
    return COMES_QUANTIZED ? raw : load_octet<A_TYPE>(values);
  }
};

template <int TYPE = A_TYPE>
DEVICE float value_of(const RawOctet& raw, int i) {
  if (TYPE == FP32) return __uint_as_float(word(i < 4 ? raw.low : raw.high, i % 4));
  const u32 bits = half_of(word(raw.low, i / 2), i % 2);
  return TYPE == BF16 ? __uint_as_float(bits << 16) : from_fp16(bits);
}

// What storing the values as A and loading them would give.
DEVICE RawOctet rounded(const float (&x)[8]) {
  auto of = [&](int i) {
    return A_TYPE == FP32 ? __float_as_uint(x[i])
                          : round_pair<A_TYPE>(x[2 * i % 8], x[2 * i % 8 + 1]);
  };
  return {{of(0), of(1), of(2), of(3)}, {of(4), of(5), of(6), of(7)}};
}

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
  if (COMES_QUANTIZED) return raw.high.x;
  u32 top = pair_max_magnitude(pair_max_magnitude(bf16_pair(raw, 0), bf16_pair(raw, 1)),
                               pair_max_magnitude(bf16_pair(raw, 2), bf16_pair(raw, 3)));
  top = pair_max_magnitude(top, top >> 16) & 0x7FFF;
  // Carries into the exponent from a mantissa above 1.75 (W4A8), of 1.75 (even) or above 1.5 (up).
  constexpr u32 CARRY = PRECISION == W4A8  ? 0x1F
                        : ROUNDING == EVEN ? 0x20
                        : ROUNDING == UP   ? 0x3F
                                           : 0;
  constexpr int TOP_BINADE = PRECISION == W4A8 ? 8 : 2;
  return top >= 0x7F80 ? NAN_SCALE : max((int)(top + CARRY >> 7) - TOP_BINADE, 0);
}

// Adding 96 * 2^e leaves a bf16 only the bits down to 2^(e - 1), which is e2m1's spacing at 2^e,
// and the adder's ties-to-even does the rounding. For e4m3 it is 24 * 2^e. Subnormals have the
// spacing of the lowest binade, 1 or 2^-6.
DEVICE u32 round_to_elements(u32 pair) {
  constexpr u32 LOWEST = PRECISION == W4A8 ? 0x3C803C80 : 0x3F803F80;
  constexpr u32 OFFSET = PRECISION == W4A8 ? 0x41C041C0 : 0x42C042C0;
  const u32 binade = pair_max(pair & 0x7F807F80, LOWEST);
  const u32 rounded = pair_fma(binade, OFFSET | 0x80008000, pair_fma(binade, OFFSET, pair));
  constexpr bool SATURATES = PRECISION == W4A4 && ROUNDING == FLOOR;
  return SATURATES ? pair_clamp(rounded, 0x40C040C0) : rounded;
}

DEVICE Octet quantize_under(u32 scale, const RawOctet& raw) {
  Octet q = {{}, scale};
  if (A_TYPE == FP4) {
    u32 strided[4];
    decode_unscaled<BF16>(raw.low.x, strided);
  UNROLL for (int j = 0; j < 4; j++)
      q.pairs[j] = permute(strided[j % 2 * 2], strided[j % 2 * 2 + 1], j < 2 ? 0x5410 : 0x7632);
    return q;
  }
  if (A_TYPE == E4M3) {  // laid into a bf16, it is its value times 2^-120
    UNROLL for (int j = 0; j < 4; j++) {
      const u32 high_bytes = permute(word(raw.low, j / 2), 0, j % 2 ? 0x3424 : 0x1404);
      q.pairs[j] = pair_mul(high_bytes >> 4 & 0x07F007F0 | high_bytes & 0x80008000, 0x7B807B80);
    }
    return q;
  }
  const u32 inverse = (254 - scale) * (BOTH_HALVES << 7);
  UNROLL for (int j = 0; j < 4; j++)
    q.pairs[j] = round_to_elements(pair_mul(bf16_pair(raw, j), inverse));
  return q;
}

// Four neighbouring lanes must take the four octets of one block, and whole warps must call.
DEVICE u32 block_scale(const RawOctet& raw) {
  u32 scale = own_scale(raw);
  if (COMES_QUANTIZED || PRECISION == W4A16) return scale;
  scale = max(scale, __shfl_xor_sync(ALL_LANES, scale, 1));
  return max(scale, __shfl_xor_sync(ALL_LANES, scale, 2));
}

DEVICE Octet quantize_octet(const RawOctet& raw) { return quantize_under(block_scale(raw), raw); }

// Times 2^-126, a value's three magnitude bits are bits 8 to 6 (see halves.cuh). The sign
// comes from the input, since rounding loses that of a zero.
DEVICE u32 encode(const Octet& q, const RawOctet& raw) {
  u32 codes = 0;
  UNROLL for (int j = 0; j < 4; j++) {
    const u32 two =
        pair_mul(q.pairs[j], 0x00800080) >> 6 & 0x00070007 | bf16_pair(raw, j) >> 12 & 0x00080008;
    codes |= ((two | two >> 12) & 0xFF) << 8 * j;
  }
  return q.scale == NAN_SCALE ? 0 : codes;
}

// The values that are multiplied, with j and j + 4 paired as `decode` pairs the weights. They are
// fp16 if W4A16 is given that, and otherwise bf16. As `block_scale`, this is for whole warps.
DEVICE uint4 to_mma_operand(const RawOctet& raw) {
  u32 pairs[4];
  const Octet q = quantize_octet(raw);
  UNROLL for (int j = 0; j < 4; j++) {
    const uint4& half = j < 2 ? raw.low : raw.high;
    if (PRECISION != W4A16) pairs[j] = pair_mul(q.pairs[j], scale_pair(q.scale));
    else if (A_TYPE != FP32) pairs[j] = word(raw.low, j);
    else
      pairs[j] = to_bf16_pair(__uint_as_float(word(half, j % 2 * 2)),
                              __uint_as_float(word(half, j % 2 * 2 + 1)));
  }
  return make_uint4(permute(pairs[0], pairs[2], 0x5410), permute(pairs[0], pairs[2], 0x7632),
                    permute(pairs[1], pairs[3], 0x5410), permute(pairs[1], pairs[3], 0x7632));
}
