// Quantizes A and stages it for wgmma.cu, as fp8 under one scale per token.
//
// W4A4's blocks are exact in e5m2. W4A8 is rounded to e4m3 under the token's largest scale, which
// gives MXFP8's values down to 2^-14 of the largest, and coarser ones below.
//
//   staged       [token tiles, K / 128, TOKENS, 128 bytes]: what shared memory will hold
//   token_scale  float32 [padded M]: multiplies the token's sums. NaN if the token holds one.
//                Negative if its blocks span more than e5m2 holds: then its bytes are of no use.
//
// Among 128 bytes, values stand in the order in which wgmma.cu's lanes decode the weights. Lane t
// decodes block t, and one pair of wgmmas takes two of its words w: first their low halves, then
// their high ones. So half h of word w of block t is bytes 4t to 4t + 3 of 16-byte chunk
// 4 * (w / 2) + 2h + w % 2. The chunk's number is then XORed with token % 8, wgmma's swizzle.
#include "activations.cuh"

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

DEVICE u32 block_max(u32 x) {
  __shared__ u32 of_warp[32];
  x = __reduce_max_sync(ALL_LANES, x);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  return __reduce_max_sync(ALL_LANES,
                           threadIdx.x % 32 < blockDim.x / 32 ? of_warp[threadIdx.x % 32] : 0);
}

// Grid: (token tiles, TOKENS), a block for each token. Padding repeats the last one. A thread holds
// BATCH octets, and a row that is longer than all threads hold is read twice.
extern "C" __global__ void __maxnreg__(A_TYPE == FP32 ? 64 : BATCH * 4 + 24)
    f4gemm_stage(const __grid_constant__ Args args) {
  release_successor();
  const int token = blockIdx.x * gridDim.y + blockIdx.y, octets = ceil_div(args.k, 256) * 32;
  const int stride = BATCH * blockDim.x, t = threadIdx.x / 4 % 4, w = threadIdx.x % 4;
  u8* row = args.staged + ((i64)blockIdx.x * (octets / 16) * gridDim.y + blockIdx.y) * 128 + 4 * t;
  const int chunk = (4 * (w / 2) + w % 2) ^ token % 8;
  auto source = [&](int first, int i) {
    return OctetSource(args, min(token, args.m - 1), first + i * blockDim.x + threadIdx.x);
  };
  RawOctet raw[BATCH];
  auto load_batch = [&](int first) {
    UNROLL for (int i = 0; i < BATCH; i++)
      raw[i] = source(first, i).load();
  };
  UNROLL for (int i = 0; i < BATCH; i++)
    source(0, i).warm();
  await_predecessor();
  load_batch(0);

  // The first pass ends on the batch with which the second begins.
  u32 top = LIFT + 1;  // the least that keeps token_scale a normal number
  int first = 0;
  NO_UNROLL for (;; load_batch(first += stride)) {
    UNROLL for (int i = 0; i < BATCH; i++)
      top = max(top, own_scale(raw[i]));
    if (first + stride >= octets) break;
  }
  top = block_max(top);

  bool lost = false;
  NO_UNROLL for (;; load_batch(first -= stride)) {
    UNROLL for (int i = 0; i < BATCH; i++) {
      const int octet = first + i * blockDim.x + threadIdx.x;
      const Octet q = IS_E4M3 ? quantize_under(top, raw[i]) : quantize_octet(raw[i]);
      const int drop = top - q.scale;
      lost |= drop > MAX_DROP && (q.pairs[0] | q.pairs[1] | q.pairs[2] | q.pairs[3]) & 0x7FFF7FFF;
      const uint2 bytes = to_fp8(q, min(drop, MAX_DROP));
      u8* line = row + (i64)(octet / 16) * (gridDim.y * 128);
      store4_if(octet < octets, line + chunk * 16, bytes.x);
      store4_if(octet < octets, line + (chunk ^ 2) * 16, bytes.y);
    }
    if (first == 0) break;
  }
  if (!IS_E4M3) lost = __syncthreads_or(lost);
  const u32 scale = (top - LIFT) << 23 | (u32)lost << 31;
  if (threadIdx.x == 0) ((u32*)args.token_scale)[token] = top == NAN_SCALE ? 0x7FC00000 : scale;
}
