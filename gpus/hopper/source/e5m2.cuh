// Weights to e5m2, by table look-up: nine instructions an octet.
#pragma once
#include "format.cuh"

// `permute` is a table of eight bytes indexed by nibbles, which suits codes of three magnitude
// bits. A code with its sign bit set gives 0, as long as the entries' top bits are clear. So one
// look-up yields the positive values, and a second, with the signs flipped, the negative ones. The
// second table is stored halved, to keep those top bits clear, and the add that joins them doubles
// it.
struct E5m2Table {
  u32 positive[2], negative[2];

  // For a block `drop` binades below the reference scale. Entry 0 is right for any drop.
  DEVICE E5m2Table(u32 drop)
      : positive{0x72706C00 - drop * 0x04040400, 0x7A787674 - drop * 0x04040404},
        negative{0x79787640 - drop * 0x02020200, 0x7D7C7B7A - drop * 0x02020202} {}

  // Values 0 to 3 of the octet, and values 4 to 7.
  DEVICE void decode(u32 octet, u32& low, u32& high) const {
    const u32 flipped = octet ^ 0x88888888;
    low = look_up(octet, flipped);
    high = look_up(upper_half(octet), upper_half(flipped));
  }

  DEVICE u32 look_up(u32 codes, u32 flipped) const {
    return permute(positive[0], positive[1], codes) +
           2 * permute(negative[0], negative[1], flipped);
  }
};

// Sums stay within float32's range between these reference scales.
constexpr u32 MIN_REFERENCE = 16;
constexpr u32 MAX_REFERENCE = 190;

// The scales of two rows over one step, a row in each half of a register. Four neighbouring lanes
// bring blocks t and t + 4. The largest of a row's eight is its reference.
struct StepScales {
  u32 reference, drops[2];

  StepScales() = default;
  DEVICE StepScales(u32 first, u32 second) {
    reference = pair_max_u16(pair_max_u16(first, second), MIN_REFERENCE * BOTH_HALVES);
    reference = pair_max_u16(reference, __shfl_xor_sync(ALL_LANES, reference, 1));
    reference = pair_max_u16(reference, __shfl_xor_sync(ALL_LANES, reference, 2));
    drops[0] = reference - first;
    drops[1] = reference - second;
  }

  DEVICE u32 drop(int half, int row) const { return half_of(drops[half], row); }

  // Whether any drop is above the limit: its sum then carries into bit 8.
  DEVICE bool out_of_range() const {
    constexpr u32 ROOM = (255 - MAX_DROP) * BOTH_HALVES;
    return (drops[0] + ROOM | drops[1] + ROOM) & BOTH_HALVES << 8;
  }
};
