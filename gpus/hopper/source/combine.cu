// Adds up each token's shares under their routing weights, in the order of its slots. `a` holds
// the shares, in sorted rows.
#include "activations.cuh"
#include "epilogue.cuh"
#include "stacks.cuh"

// Grid: (tokens, as many as cover a row's octets).
extern "C" __global__ void f4gemm_combine(const __grid_constant__ Args args) {
  release_successor();
  const int token = blockIdx.x, octet = blockIdx.y * blockDim.x + threadIdx.x;
  // The routing needs no wait: see `release_in_order`.
  const int own_slot = min((int)threadIdx.x % 32, TOP_K - 1);
  const int position = load4(args.positions + 4ll * (token * TOP_K + own_slot));
  const float weight = routing_weight(args, token, own_slot);
  await_predecessor();

  constexpr int IN_FLIGHT = 8;
  float sums[2][4] = {};
  UNROLL for (int first = 0; first < TOP_K; first += IN_FLIGHT) {
    RawOctet shares[IN_FLIGHT];
    UNROLL for (int j = first; j < min(first + IN_FLIGHT, TOP_K); j++) {
      const int row = __shfl_sync(ALL_LANES, position, j);
      OctetSource source(args, row, octet);
      source.present &= row >= 0;
      shares[j - first] = source.load();
    }
    UNROLL for (int j = first; j < min(first + IN_FLIGHT, TOP_K); j++) {
      const float factor = __shfl_sync(ALL_LANES, position < 0 ? 0.f : weight, j);
      UNROLL for (int i = 0; i < 8; i++)
        sums[i / 4][i % 4] = fmaf(factor, value_of(shares[j - first], i), sums[i / 4][i % 4]);
    }
  }
  UNROLL for (int half = 0; half < 2; half++)
    store_columns<4>(args, token, 8 * octet + 4 * half, sums[half]);
}
