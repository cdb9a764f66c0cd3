// The whole job in one launch, for few tokens and a short K, where latency is all that counts.
//
// A block computes TOKENS x ROWS of the output over one slice of K. It asks for its first weights,
// quantizes its part of A into shared memory while they travel, and then runs without a barrier:
// each warp streams 32 rows of weights from global memory straight into registers, DEPTH units
// ahead, decodes them to bf16 and multiplies. A *unit* is 128 values of K.
//
// The order of K within a dot product is free, so the weights need no rearranging. Lane (g, t)
// takes whole pieces, and finds the matching octets of A where the quantizing pass put them:
//
//                block t=0   t=1     t=2     t=3          one unit of one token in shared memory
//   row g        [w0..w3] [w0..w3] [w0..w3] [w0..w3]        w0: t0 t1 t2 t3 | w1: t0 t1 t2 t3 | ...
//   row g + 8      the same, and so rows g + 16, g + 24
//
// bf16 has the range of an e8m0 scale, so every value below 2^128 is exact here.
//
// It also runs a few tokens through a layer of experts, with no sorting. In the gate_up GEMM a
// block takes one slot. In the down GEMM it takes one token, and its slices share out that token's
// slots, so that the reduction is also the sum over the experts.
#include "activations.cuh"
#include "reduction.cuh"
#include "stacks.cuh"

constexpr int ROW_WARPS = ROWS / 32;
constexpr int THREADS = ROW_WARPS * SLICES * 32;
constexpr int SHARES = IS_DOWN ? TOP_K : 1, K_SLICES = SLICES / SHARES;
// fp16 has more digits than bf16 and too little range for the weights, so it is cut into two bf16.
constexpr int TERMS = PRECISION == W4A16 && A_TYPE == FP16 ? 2 : 1;
constexpr int UNIT_BYTES = 256 * TERMS;  // of one token

struct Unit {
  uint4 pieces[4];  // rows g + 8i
  u32 scales[2];    // byte i / 2 of scales[i % 2]
};

// One lane's walk along K. Rows past N repeat the last one, and their sums are never stored.
struct WeightStream {
  const u8* pieces[4];
  const u8* scales;
  int lane_units;  // how many units have this lane's block

  WeightStream() = default;
  DEVICE WeightStream(const Args& args, int first_row, int g, int t) {
    UNROLL for (int i = 0; i < 4; i++)
      pieces[i] = weight_piece(args, min(first_row + g + 8 * i, args.n - 1), t);
    scales = weight_scale(args, min(first_row, args.n - 1 & ~31) + g, t);
    lane_units = (args.k / 32 - t + 3) / 4;
  }

  DEVICE const u8* piece(int i, u32 unit) const { return pieces[i] + unit * (4 * BLOCK_PITCH); }
  DEVICE const u8* scale(int i, u32 unit) const {
    return scales + (unit / 2 * 256 + unit % 2 * 2) + 32 * i;
  }

  DEVICE void warm(int unit) const {
    if (unit >= lane_units) return;
    UNROLL for (int i = 0; i < 4; i++)
      prefetch(piece(i, unit));
    UNROLL for (int i = 0; i < 2; i++)
      prefetch(scale(i, unit));
  }

  // Past the end of K, `into` keeps stale codes under scale 0, and they meet zeros in A.
  DEVICE void load(Unit& into, int unit) const {
    into.scales[0] = into.scales[1] = 0;
    if (unit >= lane_units) return;
    UNROLL for (int i = 0; i < 2; i++)
      into.scales[i] = load2(scale(i, unit));
    UNROLL for (int i = 0; i < 4; i++)
      into.pieces[i] = load16_once(piece(i, unit));
  }
};

// The first 8 bits of each fp16's 11, or the last 3. An infinity is all in the first term.
DEVICE u32 bf16_term(u32 pair, int term) {
  u32 bits[2];
  UNROLL for (int i = 0; i < 2; i++) {
    const float x = from_fp16(pair >> 16 * i);
    const float first = __uint_as_float(__float_as_uint(x) & 0xFFFF0000);
    bits[i] = __float_as_uint(term == 0 ? x : x == first ? 0 : x - first);
  }
  return TERMS == 1 ? pair : permute(bits[0], bits[1], 0x7632);
}

// Brings the block's part of A into shared memory. Half a warp takes one unit at a time, and keeps
// to one token. The tokens count as a power of two, which spares a division.
struct Quantizer {
  static constexpr int HALF_WARPS = THREADS / 16;
  // Units in flight: those of a K of 512, where the wait for them is most of the time, or of a
  // hidden size of 3072. The down GEMM has its weights in registers already, and little room.
  static constexpr int IN_FLIGHT =
      IS_DOWN ? DEPTH : STACKED ? 3 : clamp(4 * TOKENS / HALF_WARPS, 1, 4);

  int token, first_octet, units, unit, stride;
  u8* place;
  OctetSource sources[IN_FLIGHT];
  RawOctet raw[IN_FLIGHT];

  DEVICE Quantizer(u8* staged, int pitch, int first_token, int tokens, int first_unit, int all) {
    const int bits = 32 - __clz(tokens - 1), half = threadIdx.x / 16, octet = threadIdx.x % 16;
    const int own = half & (1 << bits) - 1;
    token = first_token + own, first_octet = first_unit * 16 + octet;
    unit = half >> bits, stride = HALF_WARPS >> bits;
    units = own < tokens && unit < stride ? all : 0;
    place = staged + own * pitch + octet % 4 * 64 + octet / 4 * 16;
  }

  DEVICE void locate(const Args& args) {
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      sources[i] = OctetSource(args, token, first_octet + (unit + i * stride) * 16);
      sources[i].present &= unit + i * stride < units;
    }
  }

  DEVICE void load() {
    UNROLL for (int i = 0; i < IN_FLIGHT; i++)
      raw[i] = sources[i].load();
  }

  // The first batch is already on its way.
  DEVICE void finish(const Args& args) {
    NO_UNROLL for (;; locate(args), load()) {
      uint4 operands[IN_FLIGHT];
      UNROLL for (int i = 0; i < IN_FLIGHT; i++)
        operands[i] = to_mma_operand(raw[i]);
      UNROLL for (int i = 0; i < IN_FLIGHT; i++, unit += stride) {
        const uint4& v = operands[i];
        UNROLL for (int j = 0; j < TERMS && unit < units; j++)
          *(uint4*)(place + unit * UNIT_BYTES + j * 256) = make_uint4(
              bf16_term(v.x, j), bf16_term(v.y, j), bf16_term(v.z, j), bf16_term(v.w, j));
      }
      if (!__any_sync(ALL_LANES, unit < units)) return;
    }
  }
};

using Sums = float[2][TOKENS / 8][4];  // [16 rows][8 tokens][fragment]

template <bool FOLDED>
DEVICE void multiply(Sums& sums, const Unit& unit, const u8* const (&operands)[TOKENS / 8],
                     int offset) {
  UNROLL for (int w = 0; w < 4; w++) {
    u32 weights[4][4];
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 scale = i < 2 ? unit.scales[i] & 0xFF : unit.scales[i - 2] >> 8;
      const u32 octet = word(unit.pieces[i], w);
      if (FOLDED) decode<BF16>(octet, folded_factors<BF16>(scale * BOTH_HALVES), weights[i]);
      else decode_any_scale(octet, scale, weights[i]);
    }
    UNROLL for (int part = 0; part < TOKENS / 8 * TERMS; part++) {
      const int c = part / TERMS;
      const uint4 a = *(const uint4*)(operands[c] + offset + part % TERMS * 256 + w * 64);
      UNROLL for (int i = 0; i < 4; i++) {
        const int r = i % 2, j = i / 2 * 2;
        mma_bf16(sums[r][c], weights[2 * r] + j, weights[2 * r + 1] + j, word(a, j),
                 word(a, j + 1));
      }
    }
  }
}

DEVICE bool scales_fold(const Unit& unit) {
  const u32 both = permute(unit.scales[0], unit.scales[1], 0x5410);
  static_assert(MAX_FOLDED_SCALE == 128, "a byte above it has its top bit and another set");
  return !__any_sync(ALL_LANES, both & ((both & 0x7F7F7F7F) + 0x7F7F7F7F) & 0x80808080);
}

// A block's rows of A, and of the result.
struct Tokens {
  int first_in, in, first_out, out;

  DEVICE static Tokens of(const Args& args, int tile) {
    if (GATE_RUN) return {tile / TOP_K, 1, tile, 1};
    if (IS_DOWN) return {tile * TOP_K, TOP_K, tile, 1};
    const int count = min(args.m - tile * TOKENS, TOKENS);
    return {tile * TOKENS, count, tile * TOKENS, count};
  }
};

// Grid: (token tiles * splits, row tiles), in clusters of `splits`. Shared memory holds a barrier,
// then A, then the reduction's sums.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    f4gemm_fused(const __grid_constant__ Args args) {
  extern __shared__ __align__(16) u8 shared[];
  const int warp = warp_index(), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int slice = warp / ROW_WARPS, warp_row = warp % ROW_WARPS * 32;
  const int share = slice % SHARES, k_slice = slice / SHARES;
  const int token_tile = per_split(args, blockIdx.x), rank = blockIdx.x - token_tile * args.splits;
  const int first_row = blockIdx.y * ROWS;
  const Tokens tokens = Tokens::of(args, token_tile);
  const int all_units = ceil_div(args.k, 128), first_unit = split_start(args, all_units, rank);
  const int block_units = split_start(args, all_units, rank + 1) - first_unit;

  int units = block_units;  // none for a slot that is skipped
  WeightStream stream;
  Unit ring[DEPTH] = {};
  Sums sums = {};
  auto fill_ring = [&] {
    UNROLL for (int d = 0, unit = k_slice; d < DEPTH; d++, unit += K_SLICES)
      if (unit < units) stream.load(ring[d], first_unit + unit);
  };
  // The bias starts one slice's sums.
  auto open_slot = [&](int slot) {
    const int expert = __shfl_sync(ALL_LANES, local_expert(args, load_id(args, slot)), 0);
    const Args own = of_expert(args, max(expert, 0));
    if (expert < 0) units = 0;
    stream = WeightStream(own, first_row + warp_row, g, t);
    fill_ring();
    UNROLL for (int i = 0; i < 4 && expert >= 0 && k_slice + rank == 0; i++)
      sums[i / 2][0][i % 2 * 2] = load_bias(own, 0, first_row + warp_row + g + 8 * i);
    return expert;
  };

  if (!STACKED) {
    stream = WeightStream(args, first_row + warp_row, g, t);
    NO_UNROLL for (int unit = slice; unit < min(units, args.prefetch_steps); unit += SLICES)
      stream.warm(first_unit + unit);
  }
  float weight = 1;
  if (IS_DOWN) {  // ahead of the wait: see `release_in_order`
    weight = routing_weight(args, token_tile, share);
    if (open_slot(tokens.first_in + share) < 0) weight = 0;
  }

  // The same in all the cluster's blocks, and so is their inbox's address. The 64 makes
  // neighbouring tokens start in different banks.
  const int pitch = per_split(args, all_units + args.splits - 1) * UNIT_BYTES + 64;
  u8* staged = shared + 16;
  Quantizer quantizer(staged, pitch, tokens.first_in, tokens.in, first_unit, block_units);
  quantizer.locate(args);
  const Reduction<THREADS> reduction = {(float*)(staged + tokens.in * pitch),
                                        shared_address(shared), tokens.out};
  if (args.splits > 1 && threadIdx.x == 0) barrier_init(reduction.barrier, 1), publish_barriers();
  reduction.open_inbox(args);
  await_predecessor();
  release_successor();

  quantizer.load();
  if (GATE_RUN) open_slot(token_tile);
  if (!STACKED) fill_ring();
  quantizer.finish(args);
  const u8* operands[TOKENS / 8];
  UNROLL for (int c = 0; c < TOKENS / 8; c++)
    operands[c] = staged + (STACKED ? share : min(8 * c + g, tokens.in - 1)) * pitch + t * 16;
  __syncthreads();

  NO_UNROLL for (int round = k_slice; round < units; round += DEPTH * K_SLICES) {
    UNROLL for (int d = 0; d < DEPTH; d++) {
      const int unit = round + d * K_SLICES, next = unit + DEPTH * K_SLICES;
      if (unit >= units) break;
      if (__builtin_expect(scales_fold(ring[d]), 1))
        multiply<true>(sums, ring[d], operands, unit * UNIT_BYTES);
      else multiply<false>(sums, ring[d], operands, unit * UNIT_BYTES);
      if (next < units) stream.load(ring[d], first_unit + next);
    }
  }

  UNROLL for (int c = 0; c < TOKENS / 8; c++) {
    UNROLL for (int i = 0; i < 8; i++) {
      const int token = 8 * c + 2 * t + i % 2;
      if (token < tokens.out)
        *reduction.at(slice, token, warp_row + g + i / 2 * 8) = sums[i / 4][c][i % 4] * weight;
    }
  }
  reduction.finish(args, rank, tokens.first_out, first_row);
}
