// `rms_norm_quantize` and `silu_mul_quantize`: a block holds one token, and stages it for the GEMM.
// At W4A16 it writes plain rows.
#include "gating.cuh"
#include "staging.cuh"

template <int TYPE>
DEVICE RawOctet load_part(const Args& args, const u8* row, int i) {
  const int octet = TokenReader::octet(0, i);
  return octet < args.k / 8 ? load_octet<TYPE>(row + octet * OCTET_BYTES<TYPE>) : RawOctet{};
}

DEVICE void store_part(const Args& args, u8* row, int i, const RawOctet& raw) {
  const int octet = TokenReader::octet(0, i);
  UNROLL for (int half = 0; half < OCTET_BYTES<A_TYPE> / 16; half++) {
    const uint4& v = half ? raw.high : raw.low;
    u8* place = row + octet * OCTET_BYTES<A_TYPE> + 16 * half;
    store16_if(octet < args.k / 8, place, v.x, v.y, v.z, v.w);
  }
}

// The octet of `value(0)` to `value(7)`, rounded to A's type.
template <class Value>
DEVICE RawOctet computed(Value value) {
  float x[8];
  UNROLL for (int j = 0; j < 8; j++)
    x[j] = value(j);
  return rounded(x);
}

DEVICE u8* residual_row(const Args& args) {
  return args.residual + blockIdx.x * args.residual_stride;
}

DEVICE void normalize(const Args& args, TokenReader& x) {
  u8* residual = residual_row(args);
  RawOctet earlier[BATCH], gains[BATCH];
  UNROLL for (int i = 0; i < BATCH; i++) {
    if (HAS_RESIDUAL) earlier[i] = load_part<A_TYPE>(args, residual, i);
    gains[i] = load_part<GAIN_TYPE>(args, args.gain, i);
  }
  float squares = 0;
  UNROLL for (int i = 0; i < BATCH; i++) {
    RawOctet& own = x.raw[i];
    if (HAS_RESIDUAL) {
      own = computed([&](int j) { return value_of(own, j) + value_of(earlier[i], j); });
      store_part(args, residual, i, own);
    }
    UNROLL for (int j = 0; j < 8; j++)
      squares = fmaf(value_of(own, j), value_of(own, j), squares);
  }
  const float factor = rsqrtf(over_block<Sum>(squares) / args.k + args.eps);
  UNROLL for (int i = 0; i < BATCH; i++) {
    if (x.octet(0, i) >= args.k / 8) continue;  // padding stays zero, whatever the factor
    x.raw[i] = computed([&](int j) {
      return value_of(x.raw[i], j) * factor * (value_of<GAIN_TYPE>(gains[i], j) + args.gain_offset);
    });
  }
}

DEVICE void silu_mul(const Args& args, TokenReader& x) {
  const u8* up_row = args.a + x.token * args.a_stride + args.k / 8 * OCTET_BYTES<A_TYPE>;
  RawOctet up[BATCH];
  UNROLL for (int i = 0; i < BATCH; i++)
    up[i] = load_part<A_TYPE>(args, up_row, i);
  UNROLL for (int i = 0; i < BATCH; i++)
    x.raw[i] =
        computed([&](int j) { return gated(args, value_of(x.raw[i], j), value_of(up[i], j)); });
}

// Grid: tokens. Few enough registers that the GEMM's blocks can start beside it.
extern "C" __global__ void __maxnreg__(A_TYPE == FP32 || BATCH > 2 ? 64 : 24 + 12 * BATCH)
    f4gemm_produce(const __grid_constant__ Args args) {
  release_successor();
  TokenReader x = {(int)blockIdx.x};
  x.warm(args, 0);
  UNROLL for (int i = 0; i < BATCH && GAIN_TYPE != NONE && x.octet(0, i) < args.k / 8; i++) {
    prefetch(args.gain + x.octet(0, i) * OCTET_BYTES<GAIN_TYPE>);
    if (HAS_RESIDUAL) prefetch(residual_row(args) + x.octet(0, i) * OCTET_BYTES<A_TYPE>);
  }
  await_predecessor();
  x.load(args, 0);
  if (GAIN_TYPE != NONE) normalize(args, x);
  else silu_mul(args, x);
  if (PRECISION != W4A16) stage_fp8<PRECISION == W4A4>(args, x);
  UNROLL for (int i = 0; i < BATCH && PRECISION == W4A16; i++)
    store_part(args, args.out + x.token * args.out_stride, i, x.raw[i]);
}
