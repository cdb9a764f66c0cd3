// From float32 sums to the output: alpha, bias and rounding.
#pragma once
#include "format.cuh"

DEVICE float load_bias(const Args& args, int token, int column) {
  if (BIAS_TYPE == NONE) return 0;
  return load_float<BIAS_TYPE>(args.bias + token * args.bias_stride,
                               stored_row(args, min(column, args.n - 1)));
}

// out[token, column : column + COUNT], as far as it exists, for a COUNT of 2 or 4. There are no
// branches, so that the many calls of an unrolled epilogue overlap. On a stack, the sums have their
// bias already.
template <int COUNT>
DEVICE void store_columns(const Args& args, int token, int column, const float (&sums)[COUNT]) {
  float x[4] = {};
  UNROLL for (int i = 0; i < COUNT; i++) {
    x[i] = STACKED ? sums[i] : __fmul_rn(sums[i], args.alpha);
    if (BIAS_TYPE != NONE && !STACKED)
      x[i] = fmaf(args.beta, load_bias(args, min(token, args.m - 1), column + i), x[i]);
  }
  constexpr int SIZE = OUT_TYPE == FP32 ? 4 : 2;
  u8* out = args.out + (i64)column * SIZE + token * args.out_stride;
  const int width = token < args.m ? args.n - column : 0;
  if (OUT_IN_FOURS) {
    auto packed = [&](int i) {
      if (SIZE == 4) return __float_as_uint(x[i]);
      return round_pair<OUT_TYPE>(x[2 * i % 4], x[2 * i % 4 + 1]);
    };
    if (COUNT * SIZE == 4) store4_if(width > 0, out, packed(0));
    else if (COUNT * SIZE == 8) store8_if(width > 0, out, packed(0), packed(1));
    else store16_if(width > 0, out, packed(0), packed(1), packed(2), packed(3));
  } else {
    UNROLL for (int i = 0; i < COUNT; i++) {
      if (SIZE == 4) store4_if(width > i, out + 4 * i, __float_as_uint(x[i]));
      else store2_if(width > i, out + 2 * i, round_pair<OUT_TYPE>(x[i], 0));
    }
  }
}
