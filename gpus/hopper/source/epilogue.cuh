// From float32 sums to the output: alpha, bias and rounding.
#pragma once
#include "args.cuh"

DEVICE float load_bias(const Args& args, int token, int column) {
  const u8* row = args.bias + token * args.bias_stride;
  if (BIAS_TYPE == FP32) return __uint_as_float(load4(row + column * 4ll));
  const u32 bits = load2(row + column * 2ll);
  return BIAS_TYPE == BF16 ? __uint_as_float(bits << 16) : from_fp16(bits);
}

DEVICE u32 round_pair(float first, float second) {
  return OUT_TYPE == BF16 ? to_bf16_pair(first, second) : to_fp16_pair(first, second);
}

// out[token, column : column + COUNT], as far as it exists, for a COUNT of 2 or 4. There are no
// branches, so that the many calls of an unrolled epilogue overlap.
template <int COUNT>
DEVICE void store_columns(const Args& args, int token, int column, const float (&sums)[COUNT]) {
  float x[4] = {};
  UNROLL for (int i = 0; i < COUNT; i++) {
    x[i] = __fmul_rn(sums[i], args.alpha);
    if (BIAS_TYPE != NONE)
      x[i] = fmaf(args.beta, load_bias(args, min(token, args.m - 1), min(column + i, args.n - 1)),
                  x[i]);
  }
  constexpr int SIZE = OUT_TYPE == FP32 ? 4 : 2;
  u8* out = args.out + (i64)column * SIZE + token * args.out_stride;
  const int width = token < args.m ? args.n - column : 0;
  if (OUT_IN_FOURS) {
    auto packed = [&](int i) {
      return SIZE == 4 ? __float_as_uint(x[i]) : round_pair(x[2 * i % 4], x[2 * i % 4 + 1]);
    };
    if (COUNT * SIZE == 4) store4_if(width > 0, out, packed(0));
    else if (COUNT * SIZE == 8) store8_if(width > 0, out, packed(0), packed(1));
    else store16_if(width > 0, out, packed(0), packed(1), packed(2), packed(3));
  } else {
    UNROLL for (int i = 0; i < COUNT; i++) {
      if (SIZE == 4) store4_if(width > i, out + 4 * i, __float_as_uint(x[i]));
      else store2_if(width > i, out + 2 * i, round_pair(x[i], 0));
    }
  }
}
