// *Staged* A: rounded as PRECISION says, in the form that wgmma.cu's tensor cores take.
//
//   staged       [lines, rows, 128 bytes]. A line is 128 fp8 or 64 16-bit values of a token,
//                and its 16-byte chunks are XORed with row % 8, which is wgmma's swizzle.
//   token_scale  for fp8: a word for each token (token_scale.cuh)
//
// No tile's size is part of it, so one staged A serves any weight. A stack's first GEMM gathers its
// rows, and so has them as [rows, staged_lines, 128 bytes].
#pragma once
#include "activations.cuh"

// 16 bits. Chunk j of a block holds pair j of its four octets, as `decode` pairs the weights. So
// the four lanes that hold a block transpose it first.
DEVICE void stage_wide_octet(bool wanted, u8* line, u32 row, u32 octet, const RawOctet& raw) {
  const uint4 operand = to_mma_operand(raw);
  u32 pairs[4] = {operand.x, operand.y, operand.z, operand.w};
  UNROLL for (int i = 0; i < 4; i++) {
    const int distance = 1 + i / 2, j = i % 2 * (3 - distance);
    const bool later = threadIdx.x & distance;
    u32 &first = pairs[j], &second = pairs[j + distance];
    const u32 received = __shfl_xor_sync(ALL_LANES, later ? first : second, distance);
    first = later ? received : first, second = later ? second : received;
  }
  store16_if(wanted, line + (octet ^ row) % 8 * 16, pairs[0], pairs[1], pairs[2], pairs[3]);
}

// fp8, under one scale for the token. W4A4's blocks are exact in e5m2. W4A8 is rounded to e4m3
// under the token's largest scale, which gives MXFP8's values down to 2^-14 of the largest.
constexpr bool IS_E4M3 = PRECISION == W4A8;
constexpr int LIFT = IS_E4M3 ? E5M2_TOP : 2 * E5M2_TOP;  // binades, of the weights and the tokens

// A bf16 whose exponent field is below 32 holds an e5m2 in bits 11 to 5, and one whose field is
// below 16 an e4m3 in bits 10 to 4, subnormals included.
DEVICE uint2 to_fp8(const Octet& q, int drop) {
  const u32 factor = (IS_E4M3 ? 7 : 15 + E5M2_TOP - drop) * (BOTH_HALVES << 7);
  u32 high_bytes[4];
  UNROLL for (int j = 0; j < 4; j++) {
    const u32 small = pair_mul(q.pairs[j], factor);
    high_bytes[j] = small << (IS_E4M3 ? 4 : 3) | small & 0x80008000;
  }
  return make_uint2(permute(high_bytes[0], high_bytes[1], 0x7531),
                    permute(high_bytes[2], high_bytes[3], 0x7531));
}

struct Sum {
  template <class T>
  DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Largest {
  DEVICE u32 operator()(u32 a, u32 b) const { return max(a, b); }
};

DEVICE u32 over_warp(u32 x, Largest) { return __reduce_max_sync(ALL_LANES, x); }
template <class T>
DEVICE T over_warp(T x, Sum) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2)
    x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

// A kernel may call this once for each Join and T.
template <class Join, class T>
DEVICE T over_block(T x) {
  __shared__ T of_warp[32];
  const int lane = threadIdx.x % 32;
  x = over_warp(x, Join());
  if (lane == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  return over_warp(lane < blockDim.x / 32 ? of_warp[lane] : T(0), Join());
}

// A block's view of one token of A. Each thread holds BATCH octets at a time.
struct TokenReader {
  int token;
  RawOctet raw[BATCH];

  DEVICE static int octet(int first, int i) { return first + i * blockDim.x + threadIdx.x; }

  DEVICE void warm(const Args& args, int first) const {
    UNROLL for (int i = 0; i < BATCH; i++)
      OctetSource(args, token, octet(first, i)).warm();
  }
  DEVICE void load(const Args& args, int first) {
    UNROLL for (int i = 0; i < BATCH; i++)
      raw[i] = OctetSource(args, token, octet(first, i)).load();
  }
};

// The reader holds the token's first batch. A row that is longer than that is read twice.
// KEEPS_FP4 also writes the token as `quantize` does, for callers that have no other copy.
template <bool KEEPS_FP4 = false>
DEVICE void stage_fp8(const Args& args, TokenReader& reader) {
  const int token = reader.token, octets = ceil_div(args.k, 256) * 32, stride = BATCH * blockDim.x;

  // The first pass ends on the batch with which the second begins.
  u32 largest = LIFT + 1 << BLOCK_INDEX_BITS;  // the least that keeps the factor a normal number
  int first = 0;
  NO_UNROLL for (;; reader.load(args, first += stride)) {
    UNROLL for (int i = 0; i < BATCH; i++) {
      const u32 block = min(reader.octet(first, i), octets - 1) / 4;
      largest = max(largest, own_scale(reader.raw[i]) << BLOCK_INDEX_BITS | block);
    }
    if (first + stride >= octets) break;
  }
  largest = over_block<Largest>(largest);
  const u32 top = largest >> BLOCK_INDEX_BITS;

  u32 units = 0;
  NO_UNROLL for (;; reader.load(args, first -= stride)) {
    UNROLL for (int i = 0; i < BATCH; i++) {
      const int octet = reader.octet(first, i);
      const Octet q = IS_E4M3 ? quantize_under(top, reader.raw[i]) : quantize_octet(reader.raw[i]);
      const int drop = top - q.scale;
      if (drop > MAX_DROP && (q.pairs[0] | q.pairs[1] | q.pairs[2] | q.pairs[3]) & 0x7FFF7FFF)
        units += stray_units(drop);
      const uint2 bytes = drop > MAX_DROP ? uint2{} : to_fp8(q, drop);
      u8* line = args.staged + line_at(args, token, octet / 16);
      store4_if(octet < octets, line + fp8_half_at(token, octet, 0), bytes.x);
      store4_if(octet < octets, line + fp8_half_at(token, octet, 1), bytes.y);
      if (!KEEPS_FP4 || octet >= args.k / 8) continue;
      store4_if(true, args.out + token * args.out_stride + 4 * octet, encode(q, reader.raw[i]));
      if (octet % 4 == 0) args.a_scale[token * args.a_scale_stride + octet / 4] = q.scale;
    }
    if (first == 0) break;
  }
  if (!IS_E4M3 && __syncthreads_or(units)) units = over_block<Sum>(units);
  const TokenScale scale = TokenScale::of(top - LIFT, units, largest - (top << BLOCK_INDEX_BITS));
  const u32 bits = top == NAN_SCALE ? 0x7FC00000 : scale.bits;
  store4_if(threadIdx.x == 0, TokenScale::at(args, token), bits);
}

// Stages a token, or at 16 bits the part of it that blockIdx.y names. Either is padded with zeros
// to 256 values.
DEVICE void stage_token(const Args& args, int token) {
  const int first = TOKEN_BITS == 8 ? 0 : blockIdx.y * BATCH * blockDim.x;
  TokenReader reader = {token};
  reader.warm(args, first);
  await_predecessor();
  reader.load(args, first);
  if (TOKEN_BITS == 8) stage_fp8(args, reader);
  UNROLL for (int i = 0; i < BATCH && TOKEN_BITS == 16; i++) {
    const int octet = reader.octet(first, i);
    u8* line = args.staged + line_at(args, token, octet / 8);
    stage_wide_octet(octet < ceil_div(args.k, 256) * 32, line, token, octet, reader.raw[i]);
  }
}
