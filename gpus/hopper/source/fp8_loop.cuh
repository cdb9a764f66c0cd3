// wgmma.cu's main loop on the fp8 tensor cores, for A that stage.cu has prepared.
//
// Each lane decodes whole pieces to e5m2 (e5m2.cuh), in each phase of a step (phase.cuh):
//
//   scales -> tables -> decode -> 8 wgmmas -> sums += product * row's scale
//
// While one warpgroup is at either end of that line, another has the tensor cores. The last stage
// does two jobs. The fp8 accumulator keeps only about 14 bits, so float32 must take over often. And
// it lets each row choose a new reference scale at each step, so e5m2 need only span 8 blocks.
// What e5m2 cannot hold even so is mended afterwards (exact.cuh).
#pragma once
#include "exact.cuh"
#include "phase.cuh"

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

  template <class Finish>
  DEVICE void run(const Args& args, Ring& ring, const Tile& tile, int first_step, int end_step,
                  Finish finish) const {
    // The token scales are loaded first if they fit beside the sums.
    constexpr bool EARLY = TOKENS <= 96 || STACKED;
    const int first_token = tile.first_token, row = tile.first_row + lane_row;
    TokenScales scales;
    if (EARLY) scales.load(args, first_token);
    else
      prefetch_near(TokenScale::at(args, min(first_token + (int)threadIdx.x % 32 * 8, args.m - 1)));
    Sums<TOKENS> sums = {};
    RowTops tops = multiply(args, sums, ring, args.m - first_token, first_step, end_step);
    if (!EARLY) scales.load(args, first_token);
    scales.apply(sums);

    UNROLL for (int phase = 0; phase < PHASES; phase++) {
      const int rows = args.n - row - 2 * phase;  // the scales of padding rows may be anything
      u32& top = tops.of_phase[phase];
      top = max(rows > 0 ? half_of(top, 0) : 0, rows > 1 ? half_of(top, 1) : 0);
    }
    if (__builtin_expect(__any_sync(ALL_LANES, tops.any_too_large() || scales.any_strays()), 0))
      repair_sums(args, sums, scales, tops, first_token, row, first_step, end_step);
    finish(sums);
  }

  // Returns the largest scales, a row in each half. A step's scales are read while the last step's
  // product is added, and the inner loop ends ahead of a step that may have strays. So the common
  // case has no branch between its loads and its wgmmas.
  DEVICE RowTops multiply(const Args& args, Sums<TOKENS>& sums, Ring& ring, int tokens, int step,
                          int end_step) const {
    RowTops tops = {};
    StepScales scales[PHASES];
    bool suspect = open_step(args, ring, step, end_step, scales);
    NO_UNROLL while (step < end_step) {
      UNROLL for (int phase = 0; phase < PHASES && suspect; phase++)
        take_out_strays(sums.of_phase[phase], ring.stage(), {pieces_at, phase}, scales[phase]);
      at_width(tokens, [&](auto width) {
        NO_UNROLL do {
          UNROLL for (int phase = 0; phase < PHASES; phase++) {
            Product<decltype(width)::value> product;
            product.start(ring.stage(), {pieces_at, phase}, scales[phase], turns);
            tops.of_phase[phase] = pair_max_u16(tops.of_phase[phase], product.reference);
            product.finish();
            if (phase + 1 == PHASES) {
              barrier_arrive(ring.empty());
              ring.advance(SLICES);
              suspect = open_step(args, ring, step += SLICES, end_step, scales);
            }
            product.add_to(sums.of_phase[phase]);
          }
        } while (step < end_step && !suspect);
      });
    }
    return tops;
  }

  // Waits for the step, if there is one. Returns whether the warp has a scale out of range.
  DEVICE bool open_step(const Args& args, const Ring& ring, int step, int end_step,
                        StepScales (&scales)[PHASES]) const {
    uint2 words[PHASES] = {};
    if (step < end_step) {
      ring.wait_until_full();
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
