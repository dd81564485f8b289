// The map for a first moment m that has a second moment beside it. It stores m / sqrt(v), linearly against the block's
// largest. That ratio has the same scale for every element whatever its gradient, so a neighbour can neither freeze an
// update nor blow it up.
#pragma once

#include "base/lanes.h"

namespace leanstep {

struct RatioGrid {
  static constexpr int kHeaderWords = 1;
  static constexpr float kLargestCode = 127;

  float spacing;

  // The lower bound keeps the reciprocal finite in a block of zeros.
  static LEANSTEP_INLINE RatioGrid up_to(float largest) {
    return {greater(largest * (1 / kLargestCode), 2 * kSmallestFloat)};
  }

  template <class Ints>
  LEANSTEP_INLINE auto decode(Ints code) const {
    return to_float(code) * spacing;
  }

  static LEANSTEP_INLINE bool bends() { return false; }
  LEANSTEP_INLINE float inverse_spacing() const { return divide(1.0F, spacing); }

  template <bool kMayBend, class Floats>
  LEANSTEP_INLINE Floats locate(const Floats& ratio, float inverse, const Floats& offset) const {
    return mul_add(ratio, inverse, offset);
  }
};

// The ratio is bounded only while beta1^2 < beta2, and near that edge its peaks are too high for 8 bits.
// python/leanstep/optim/settings.py repeats this line, where torch.compile has to see it.
inline bool ratio_is_bounded(double beta1, double beta2) {
  return 16 * (beta2 - beta1 * beta1) > beta2 * (1 - beta1 * beta1);
}

}  // namespace leanstep
