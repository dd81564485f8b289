// The noise that makes rounding unbiased.
//
// Each element has a phase in [0, 1) that advances by an irrational fraction every step, so its rounding errors cancel
// within a few steps instead of adding up as white noise would. Such a sequence resonates with data of certain
// periods, so all phases are drawn anew every kEpochSteps steps. A phase depends on the seed, the parameter's key, the
// step and the element's place (in its block for state, in the unsharded tensor for weights), and on nothing else.
#pragma once

#include "base/lanes.h"

namespace leanstep {

// Phases are fixed-point fractions of kBits bits.
template <int kBits, uint32_t kPerStep, int32_t kPerElement>
struct Phases {
  static constexpr int64_t kEpochSteps = 64;
  static constexpr uint32_t kMask = (1U << kBits) - 1;

  static LEANSTEP_INLINE uint64_t scramble(uint64_t x) {
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93ULL;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93ULL;
    return x ^ (x >> 32);
  }

  // The phase of a tensor's first element.
  static LEANSTEP_INLINE uint32_t of_tensor(uint64_t seed, uint64_t key, int64_t step) {
    const uint64_t epoch =
        scramble(scramble(scramble(seed + kPerStep) + key) + static_cast<uint64_t>(step / kEpochSteps));
    return static_cast<uint32_t>(epoch) + static_cast<uint32_t>(step % kEpochSteps) * kPerStep;
  }

  static LEANSTEP_INLINE uint32_t advance(uint32_t phase, int64_t elements) {
    return phase + static_cast<uint32_t>(elements) * static_cast<uint32_t>(kPerElement);
  }

  // The phases of one slot of a block that starts at `phase`. Bits above kBits are junk.
  template <class Team>
  static LEANSTEP_INLINE auto of_slot(const Team& team, uint32_t phase, int slot) {
    return team.template ramp<kPerElement>(slot) + static_cast<int32_t>(phase & kMask);
  }
};

// State and weights advance by different fractions (the golden ratio and the root of 2). A weight's update depends on
// how its momentum was rounded, so one sequence for both would bias the weight.
using StatePhases = Phases<23, 5184445, 2056239>;
using WeightPhases = Phases<16, 27145, 37345>;

// Noise for state codes: uniform over (-0.5, 0.5) in 2^15 steps, so that adding it to a code below 256 is exact. It
// depends on an element's place in its block, and so is computed once for many blocks.
template <class Team>
LEANSTEP_INLINE void fill_with_noise(const Team& team, typename Team::Array& noise, uint32_t phase) {
  LEANSTEP_UNROLL
  for (int slot = 0; slot < Team::kSlots; ++slot) {
    noise.set(slot, team.keep(as_float((StatePhases::of_slot(team, phase, slot) & 0x7fff00) | 0x3f800080) - 1.5F));
  }
}

}  // namespace leanstep
