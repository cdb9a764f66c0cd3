// wgmma.cu's main loop on the fp8 tensor cores, for A that stage.cu has prepared.
//
// Each lane decodes whole pieces to e5m2 (e5m2.cuh), in each phase of a step (phase.cuh):
//
//   scales -> tables -> decode -> 8 wgmmas -> sums += product * row's scale
//
// While one warpgroup is at either end of that line, another has the tensor cores. The last stage
// does two jobs. The fp8 accumulator keeps only about 14 bits, so float32 must take over often. And
// it lets each row choose a new reference scale at each step, so e5m2 need only span 8 blocks.
// A W4A4 token that e5m2 cannot hold, or a row with a huge or NaN scale, is *lost*: its warps redo
// its sums in bf16 (exact.cuh).
#pragma once
#include "exact.cuh"
#include "phase.cuh"

DEVICE float token_scale(const Args& args, int token) {
  return __uint_as_float(load4(args.token_scale + 4ll * token));
}

// The scales that stage.cu gave a tile's tokens, dealt out over the lanes.
struct TokenScales {
  static constexpr bool FIT_EARLY = TOKENS <= 96;  // beside the sums, while those are worked out
  float held[(TOKENS + 31) / 32];

  DEVICE static void warm(const Args& args, int first_token) {
    const int token = first_token + min((int)threadIdx.x % 32 * 8, TOKENS - 1);
    prefetch_near(args.token_scale + 4ll * token);
  }

  DEVICE void load(const Args& args, int first_token) {
    UNROLL for (int i = 0; 32 * i < TOKENS; i++) {
      held[i] = token_scale(args, first_token + min(32 * i + (int)threadIdx.x % 32, TOKENS - 1));
    }
  }

  DEVICE void apply(Sums& sums) const {
    UNROLL for (int i = 0; i < 2 * CHUNKS; i++) {
      const int c = i / 2, j = i % 2, lane = c % 4 * 8 + threadIdx.x % 4 * 2 + j;
      const float scale = __shfl_sync(ALL_LANES, held[c / 4], lane);
      UNROLL for (int row = 0; row < LANE_ROWS; row++)
        sums.at(c, row, j) *= scale;
    }
  }

  DEVICE bool any_lost() const {
    bool lost = false;
    UNROLL for (float scale : held)
      lost |= scale < 0;
    return lost;
  }
};

// Replaces the sums that e5m2 got wrong, and no others, so that a sum's bits depend only on its own
// row and token. `lost` has a bit for each of the lane's rows.
DEVICE void redo_lost_sums(const Args& args, Sums& sums, u32 lost, int first_token, int lane_row,
                           int first_step, int end_step) {
  NO_UNROLL for (int chunk = 0; chunk < CHUNKS && first_token + 8 * chunk < args.m; chunk++) {
    const int token = first_token + 8 * chunk + threadIdx.x % 4 * 2;
    const u32 redo[2] = {token_scale(args, token) < 0 ? ~0u : lost,
                         token_scale(args, token + 1) < 0 ? ~0u : lost};
    if (!__any_sync(ALL_LANES, redo[0] | redo[1])) continue;
    float exact[LANE_ROWS][2];
    exact_sums(args, exact, first_token + 8 * chunk, lane_row, first_step, end_step, SLICES);
    // Registers have no run-time index.
    UNROLL for (int c = 0; c < CHUNKS; c++) {
      UNROLL for (int i = 0; i < 2 * LANE_ROWS; i++) {
        if (c == chunk && redo[i % 2] >> i / 2 & 1) sums.at(c, i / 2, i % 2) = exact[i / 2][i % 2];
      }
    }
  }
}

struct MainLoop {
  int lane_row;
  u32 pieces_at;
  LaneScales lane_scales;
  Turns turns;

  DEVICE MainLoop(int warp, int lane_row)
      : lane_row(lane_row),
        pieces_at(piece_at(lane_row, threadIdx.x % 4)),
        lane_scales(lane_row, threadIdx.x % 4),
        turns(warp / 4) {
    pin(pieces_at);
  }

  DEVICE void run(const Args& args, Sums& sums, Ring& ring, int2 corner, int first_step,
                  int end_step) const {
    TokenScales scales;
    if (TokenScales::FIT_EARLY) scales.load(args, corner.x);
    else scales.warm(args, corner.x);
    u32 lost = multiply(args, sums, ring, first_step, end_step);
    if (!TokenScales::FIT_EARLY) scales.load(args, corner.x);
    scales.apply(sums);

    lost &= (1 << clamp(args.n - corner.y - lane_row, 0, LANE_ROWS)) - 1;  // not for padding rows
    if (__builtin_expect(__any_sync(ALL_LANES, lost || scales.any_lost()), 0))
      redo_lost_sums(args, sums, lost, corner.x, corner.y + lane_row, first_step, end_step);
  }

  // Returns the bits of the lane's rows that are lost. A step's scales are read while the last
  // step's product is added, and the inner loop ends ahead of a step that may have strays. So the
  // common case has no branch between its loads and its wgmmas.
  DEVICE u32 multiply(const Args& args, Sums& sums, Ring& ring, int step, int end_step) const {
    u32 lost = 0;
    StepScales scales[PHASES];
    bool suspect = open_step(args, ring, step, end_step, scales);
    NO_UNROLL while (step < end_step) {
      UNROLL for (int phase = 0; phase < PHASES && suspect; phase++) {
        take_out_strays(sums.of_phase[phase], ring.stage(), {pieces_at, phase}, scales[phase]);
        UNROLL for (int row = 0; row < 2; row++)
          lost |= (half_of(scales[phase].reference, row) > MAX_REFERENCE) << (2 * phase + row);
      }
      NO_UNROLL do {
        UNROLL for (int phase = 0; phase < PHASES; phase++) {
          Product product;
          product.start(ring.stage(), {pieces_at, phase}, scales[phase], turns);
          product.finish();
          if (phase + 1 == PHASES) {
            barrier_arrive(ring.empty());
            ring.advance(SLICES);
            suspect = open_step(args, ring, step += SLICES, end_step, scales);
          }
          product.add_to(sums.of_phase[phase]);
        }
      } while (step < end_step && !suspect);
    }
    return lost;
  }

  // Waits for the step, if there is one. Returns whether the warp has a scale out of range.
  DEVICE bool open_step(const Args& args, const Ring& ring, int step, int end_step,
                        StepScales (&scales)[PHASES]) const {
    uint2 words[PHASES] = {};
    if (step < end_step) {
      barrier_wait(ring.full(), ring.parity);
      UNROLL for (int phase = 0; phase < PHASES; phase++)
        words[phase] = lane_scales.load(ring.stage(), phase);
    }
    const int blocks_left = args.k / 32 - 8 * step, t = threadIdx.x % 4;
    bool out_of_range = false;
    UNROLL for (int phase = 0; phase < PHASES; phase++) {
      scales[phase] = StepScales(lane_scales.pick(words[phase], 0, t < blocks_left),
                                 lane_scales.pick(words[phase], 1, t < blocks_left - 4));
      out_of_range |= scales[phase].out_of_range();
    }
    return __any_sync(ALL_LANES, out_of_range);
  }
};
